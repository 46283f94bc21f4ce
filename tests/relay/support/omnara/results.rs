//! Takes the result of a tool call, after checking it as Omnara does.

use serde_json::{Value, json};

use super::Project;
use super::api::error;
use crate::support::Received;

const MAX_BYTES_WITHOUT_MEDIA: usize = 1 << 20;
const MAX_MEDIA_BLOCKS: usize = 20;
const MAX_MEDIA_BYTES: usize = 10 << 20;
const MAX_MEDIA_BYTES_IN_ALL: usize = 24 << 20;

impl Project {
    pub(super) fn take_result(&mut self, call: &Value, request: &Received) -> (u16, Value) {
        if let Some((status, code)) = self.result_fault {
            return error(status, code);
        }
        if self.failing_results.iter().any(|id| call["id"] == *id) {
            return error(500, "internal_error");
        }
        let is_json = request.header("content-type") == Some("application/json");
        let result = serde_json::from_slice(&request.body)
            .ok()
            .filter(|result| is_json && is_result(result));
        let Some(result): Option<Value> = result else {
            return error(400, "invalid_request");
        };
        let blocks = result["content_blocks"].as_array().unwrap();
        let counted = blocks.iter().filter(|block| block["type"] != "media");
        if counted.map(|block| block.to_string().len()).sum::<usize>() > MAX_BYTES_WITHOUT_MEDIA {
            return error(413, "request_too_large");
        }
        let media = blocks.iter().filter_map(|block| block["data"].as_str());
        let sizes: Vec<_> = media.map(|base64| base64.len() / 4 * 3).collect();
        if sizes.len() > MAX_MEDIA_BLOCKS
            || sizes.iter().any(|&size| size > MAX_MEDIA_BYTES)
            || sizes.iter().sum::<usize>() > MAX_MEDIA_BYTES_IN_ALL
        {
            return error(400, "invalid_request");
        }
        if result.to_string().contains("\\u0000") {
            return error(422, "unprocessable");
        }
        match call["state"].as_str().unwrap() {
            "ready" if call["type"] == "custom" => {}
            "completed" if !self.is_old => return error(409, "tool_call_already_completed"),
            _ => return error(409, "conflict"),
        }
        let id = call["id"].as_str().unwrap();
        self.complete(id, result["outcome"].as_str().unwrap());
        self.results.insert(id.into(), result);
        (201, json!({ "tool_call_id": id }))
    }
}

fn is_result(result: &Value) -> bool {
    let has_fields = |value: &Value, count| {
        value
            .as_object()
            .is_some_and(|object| object.len() == count)
    };
    let is_block = |block: &Value| match block["type"].as_str() {
        Some("text") => has_fields(block, 2) && block["text"].is_string(),
        Some("structured_data") => has_fields(block, 2) && block.get("value").is_some(),
        Some("media") => {
            has_fields(block, 3) && block["media_type"].is_string() && block["data"].is_string()
        }
        _ => false,
    };
    has_fields(result, 2)
        && matches!(result["outcome"].as_str(), Some("succeeded" | "failed"))
        && result["content_blocks"]
            .as_array()
            .is_some_and(|blocks| blocks.iter().all(is_block))
}
