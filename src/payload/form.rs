//! Converts URL-encoded and multipart forms to JSON objects.
//!
//! A repeated name becomes a list, and a name such as `data[id]` or `tags[]` becomes a nested value, as in PHP and Rails.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::FutureExt;
use percent_encoding::percent_decode;
use serde_json::{Map, Value, json};

use super::error::Error;
use super::media_type::{MediaType, Text};

const MAX_FIELDS: usize = 50_000;
const MAX_DEPTH: usize = 5;

#[derive(Default)]
pub struct Form {
    pub fields: Map<String, Value>,
    pub is_lossy: bool,
    count: usize,
}

impl Form {
    pub fn urlencoded(body: &str, media_type: &MediaType) -> Result<Self, Error> {
        let encoding = media_type.form_encoding();
        let mut is_lossy = false;
        let mut decode = |text: &str| {
            let bytes: Vec<u8> =
                percent_decode(&encoding.encode(&text.replace('+', " ")).0).collect();
            let (text, had_errors) = encoding.decode_without_bom_handling(&bytes);
            is_lossy |= had_errors;
            text.into_owned()
        };
        let mut form = Self::default();
        for pair in body
            .trim_end_matches(['\r', '\n'])
            .split('&')
            .filter(|pair| !pair.is_empty())
        {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            form.add(&decode(name), decode(value).into())?;
        }
        Ok(Self { is_lossy, ..form })
    }

    /// A file that is not text is represented by its name, type and size.
    pub fn multipart(body: &[u8], content_type: &str) -> Result<Self, Error> {
        let invalid = |_| Error::InvalidMultipart;
        let boundary = multer::parse_boundary(content_type).map_err(invalid)?;
        let whole = futures_util::stream::iter([Ok::<_, Infallible>(Bytes::copy_from_slice(body))]);
        let mut parts = multer::Multipart::new(whole, boundary);
        let read = async {
            let mut form = Self::default();
            while let Some(part) = parts.next_field().await.map_err(invalid)? {
                let name = part.name().unwrap_or_default().to_owned();
                let filename = part.file_name().map(String::from);
                let content_type = part
                    .content_type()
                    .map(ToString::to_string)
                    .unwrap_or_default();
                let bytes = part.bytes().await.map_err(invalid)?;
                let value = match MediaType::parse(Some(&content_type)).decode(&bytes)? {
                    Text { text, is_lossy }
                        if filename.is_some() && (is_lossy || text.contains('\0')) =>
                    {
                        json!({ "filename": filename, "content_type": content_type, "size": bytes.len() })
                    }
                    Text { text, is_lossy } => {
                        form.is_lossy |= is_lossy;
                        text.into()
                    }
                };
                form.add(&name, value)?;
            }
            Ok(form)
        };
        // The parser is asynchronous, but it never has to wait for input that is already in memory.
        read.now_or_never()
            .unwrap_or_else(|| Err(invalid(multer::Error::IncompleteStream)))
    }

    fn add(&mut self, name: &str, value: Value) -> Result<(), Error> {
        self.count += 1;
        if self.count > MAX_FIELDS {
            return Err(Error::TooManyFields(MAX_FIELDS));
        }
        let is_list = name.ends_with("[]");
        let name = name.strip_suffix("[]").unwrap_or(name);
        let mut path = match name.strip_suffix(']').and_then(|name| name.split_once('[')) {
            Some((first, rest)) => [first]
                .into_iter()
                .chain(rest.splitn(MAX_DEPTH, "]["))
                .collect::<Vec<_>>(),
            None => vec![name],
        };
        let last = path.pop().unwrap_or_default();
        // If a parent is already a plain value, the field keeps its whole name so that neither is lost.
        match nested_object(&mut self.fields, &path) {
            Some(parent) => append(parent, last, value, is_list),
            None => append(&mut self.fields, name, value, is_list),
        }
        Ok(())
    }
}

fn nested_object<'a>(
    root: &'a mut Map<String, Value>,
    path: &[&str],
) -> Option<&'a mut Map<String, Value>> {
    path.iter().try_fold(root, |object, name| {
        object
            .entry(*name)
            .or_insert_with(|| json!({}))
            .as_object_mut()
    })
}

fn append(object: &mut Map<String, Value>, name: &str, value: Value, is_list: bool) {
    match object.get_mut(name) {
        Some(Value::Array(values)) => values.push(value),
        Some(first) => *first = Value::Array(vec![first.take(), value]),
        None => {
            _ = object.insert(
                name.into(),
                if is_list {
                    Value::Array(vec![value])
                } else {
                    value
                },
            )
        }
    }
}
