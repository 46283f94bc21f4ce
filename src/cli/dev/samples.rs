//! Sample events in the formats that Omnara sends, for `send` and `demo`.

use serde_json::json;

use crate::model::{TIMELINE_TYPES, TOOL_CALL_UPDATE};
use crate::time::Clock;

pub const TYPES: [&str; 5] = [
    TIMELINE_TYPES[0],
    TIMELINE_TYPES[1],
    TIMELINE_TYPES[2],
    TIMELINE_TYPES[3],
    TOOL_CALL_UPDATE,
];

/// Generates a random id in Omnara's format.
pub fn id(prefix: &str) -> String {
    let letters = std::iter::repeat_with(|| {
        fastrand::choice("abcdefghijklmnopqrstuvwxyz234567".as_bytes())
            .map_or('a', |&byte| byte.into())
    });
    format!("{prefix}_{}", letters.take(26).collect::<String>())
}

pub fn event(event_type: &str, agent: &str, sequence: usize) -> String {
    let text = |text: &str| json!([{ "type": "text", "text": text }]);
    let mut data = match event_type {
        "agent_input" => {
            json!({ "agent_input_id": id("ain"), "input_kind": "content", "content_blocks": text("Has order 1042 shipped?") })
        }
        "model_output" => {
            json!({ "model_call_context_id": id("mcc"), "stop_reason": "end_turn", "content_blocks": text("It left the warehouse this morning.") })
        }
        "tool_result" => {
            json!({ "tool_call_id": id("tcl"), "outcome": "succeeded", "content_blocks": text("Order 1042: shipped at 08:15.") })
        }
        "context_checkpoint" => {
            json!({ "context_checkpoint_id": id("ccp"), "summarized_through_event_sequence": sequence.max(2) - 1, "summary": "The customer asked about order 1042." })
        }
        _ => {
            json!({ "tool_call_id": id("tcl"), "state": "ready", "name": "look_up_order", "input": { "order": 1042 } })
        }
    };
    let mut common = vec![json!({
        "org_id": id("org"), "project_id": id("proj"), "agent_id": agent,
        "agent_profile_id": null, "parent_agent_id": null, "root_agent_id": agent,
    })];
    common.extend((event_type != TOOL_CALL_UPDATE).then(|| {
        json!({
            "id": id("evt"), "turn_id": id("trn"), "turn_sequence": 1, "is_opening_event": event_type == "agent_input" && sequence == 1,
            "sequence": sequence, "event_kind": event_type, "created_at": Clock::default().timestamp().to_string(),
        })
    }));
    for (name, value) in common
        .iter()
        .filter_map(|fields| fields.as_object())
        .flatten()
    {
        data[name] = value.clone();
    }
    format!(r#"{{"event":{},"data":{data}}}"#, json!(event_type))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_agents_first_input_opens_a_turn() {
        for event_type in TIMELINE_TYPES {
            let body: serde_json::Value =
                serde_json::from_str(&event(event_type, "agt_a", 1)).unwrap();
            assert_eq!(
                body["data"]["is_opening_event"],
                event_type == "agent_input"
            );
        }
    }
}
