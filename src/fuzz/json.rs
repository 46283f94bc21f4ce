//! The JSON field picker. It must accept exactly the valid JSON, and find what a full parser finds.

use http::HeaderMap;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::json;
use crate::source::Locator;

const NAMES: [&str; 4] = ["a", "id", "é", ""];

pub fn check(input: &[u8]) {
    let text = json::text(input);
    let fields = json::fields(&text, NAMES);
    let mut elements = Vec::new();
    let list = json::for_each_element(&text, |_, element| elements.push(element));

    let is_valid = json::validate(&text).is_ok();
    let starts_with = |bracket| text.trim_start().starts_with(bracket);
    assert_eq!(fields.is_some(), is_valid && starts_with('{'));
    assert_eq!(list.is_some(), is_valid && starts_with('['));
    for value in fields.into_iter().flatten().flatten() {
        let is_string = value.get().starts_with('"');
        assert_eq!(json::string(Some(value)).is_some(), is_string);
    }

    fn texts(found: [Option<&RawValue>; 3]) -> [Option<&str>; 3] {
        found.map(|value| value.map(RawValue::get))
    }
    let [parent, others @ ..] = NAMES;
    let in_two_passes = fields.and_then(|[parent, outer @ ..]| {
        Some([outer, json::fields(parent?.get(), others)?].map(texts))
    });
    let at_once = json::fields_and_inner(&text, others, parent, others);
    assert_eq!(
        at_once.map(|(outer, inner)| [outer, inner].map(texts)),
        in_two_passes
    );

    // The full parser refuses some valid JSON, such as `1e999`, and gives one key of its own a special meaning.
    let Ok(whole) = serde_json::from_str::<Value>(&text) else {
        return;
    };
    if text.contains("serde_json") {
        return;
    }
    for (name, found) in NAMES.into_iter().zip(fields.into_iter().flatten()) {
        assert_same(found, whole.get(name));
    }
    assert_eq!(elements.len(), whole.as_array().map_or(0, Vec::len));
    for (index, element) in elements.into_iter().enumerate() {
        assert_same(Some(element), whole.get(index));
    }
    for path in ["a.id", "a.a.0", "1.a", "a.1.id"] {
        let headers = HeaderMap::new();
        let found = Locator::body(path).find(&headers, &|| Some(&*text));
        match whole.pointer(&format!("/{}", path.replace('.', "/"))) {
            Some(Value::String(string)) if !string.is_empty() => {
                assert_eq!(found.as_deref(), Some(&**string));
            }
            Some(number @ Value::Number(_)) => assert_eq!(parse(&found.unwrap()), *number),
            _ => assert_eq!(found, None),
        }
    }
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn assert_same(found: Option<&RawValue>, expected: Option<&Value>) {
    assert_eq!(found.map(|raw| parse(raw.get())).as_ref(), expected);
    assert_eq!(
        json::string(found).as_deref(),
        expected.and_then(Value::as_str)
    );
    // The full parser reads `-0` as a float.
    if found.is_none_or(|raw| raw.get() != "-0") {
        assert_eq!(json::integer(found), expected.and_then(Value::as_i64));
    }
}
