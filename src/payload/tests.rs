//! Tests that each encoding of a body gives the same fields.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

fn form(text: &str) -> Value {
    let body = Body {
        bytes: text.as_bytes(),
        content_type: Some("application/x-www-form-urlencoded"),
        content_encoding: None,
    };
    serde_json::from_str(&body.decode().unwrap().text).unwrap()
}

#[test]
fn a_form_loses_no_value() {
    assert_eq!(
        form("a=1&a=2&a=3&b=x+y%21&c"),
        json!({ "a": ["1", "2", "3"], "b": "x y!", "c": "" })
    );
    assert_eq!(
        form("d%5Bid%5D=7&d[e][f]=8&tags[]=x"),
        json!({ "d": { "id": "7", "e": { "f": "8" } }, "tags": ["x"] })
    );
    assert_eq!(form("a=1&a[b]=2"), json!({ "a": "1", "a[b]": "2" }));
    assert_eq!(
        form("payload=plain&b=1"),
        json!({ "payload": "plain", "b": "1" })
    );
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn no_body_causes_a_panic_and_every_form_becomes_json(
        text in "([a\\[\\]=&%+0{\"é]|--b\r\n|\r\n|content-disposition: form-data; name=\"a\"){0,30}",
        noise in prop::collection::vec(any::<u8>(), 0..4),
        content_type in "|application/x-www-form-urlencoded(; charset=(latin1|x))?|multipart/form-data; boundary=b|application/jsonl",
        content_encoding in prop::option::weighted(0.2, "gzip|deflate|br|,"),
    ) {
        let bytes = [&noise, text.as_bytes()].concat();
        let body = Body { bytes: &bytes, content_type: Some(&content_type), content_encoding: content_encoding.as_deref() };
        if let Ok(document) = body.decode() {
            prop_assert!(!document.is_form || crate::json::validate(&document.text).is_ok());
        }
    }
}

#[test]
fn a_payload_that_is_cut_short_is_an_error() {
    let body = Body {
        bytes: br#"payload={"ref":"main","note":"a&b"}"#,
        content_type: Some("application/x-www-form-urlencoded"),
        content_encoding: None,
    };
    assert!(matches!(body.decode(), Err(Error::InvalidPayloadField(_))));
}

#[test]
fn a_charset_is_found_however_the_type_is_spaced() {
    for content_type in [
        "text/plain;charset=latin1",
        "Text/Plain ;\tCharset = \"LATIN1\" ; a=b;",
    ] {
        let media_type = MediaType::parse(Some(content_type));
        assert_eq!(
            (
                media_type.essence(),
                &*media_type.decode(b"\xe9").unwrap().text
            ),
            ("text/plain", "é")
        );
    }
}
