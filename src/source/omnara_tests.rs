//! Tests how an Omnara source verifies and describes a request.

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::model::{TIMELINE_TYPES, TOOL_CALL_UPDATE};

/// All that decides whether two events are one, the webhook id apart.
fn identity(body: &str) -> Option<String> {
    let meta = describe(body, true).unwrap();
    meta.keys.unique.clone().or_else(|| position_key(&meta))
}

fn timeline() -> impl Strategy<Value = (String, i64, &'static str)> {
    (
        "[a1 :]{1,2}",
        1..12i64,
        prop::sample::select(&TIMELINE_TYPES[..2]),
    )
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn timeline_events_are_one_exactly_when_agent_sequence_and_type_agree(a in timeline(), b in timeline(), same: bool, noise: String) {
        let b = if same { a.clone() } else { b };
        let plain = json!({ "event": a.2, "data": { "agent_id": a.0, "sequence": a.1 } });
        let noisy = json!({ "data": { "sequence": b.1, "nested": { "agent_id": noise, "sequence": 1 }, "agent_id": b.0 }, "event": b.2 });
        let plain = identity(&plain.to_string());
        let noisy = identity(&format!("{noisy:#}"));
        prop_assert!(plain.is_some());
        prop_assert_eq!(plain == noisy, a == b);
    }

    #[test]
    fn only_ready_is_keyed_on_its_call(call in "[a-z_]{1,9}", state in "ready|running|waiting|completed|awaiting_[a-z]{1,9}") {
        let update = |call: &str, state: &str| json!({ "event": TOOL_CALL_UPDATE, "data": { "tool_call_id": call, "state": state } }).to_string();
        let keys = describe(&update(&call, &state), true).unwrap().keys;
        let ready = identity(&update(&call, "ready"));
        prop_assert_eq!(keys.unique.is_some(), state == "ready");
        prop_assert_eq!([&keys.unique, &keys.also].contains(&&ready), state == "ready");
        prop_assert_ne!(ready, identity(&update(&format!("{call}x"), "ready")));
    }

    #[test]
    fn an_id_that_could_be_mistaken_for_two_makes_no_key(before in "[a-z]{0,5}", after in "[a-z]{0,5}") {
        let data = json!({ "tool_call_id": format!("{before}\n{after}"), "state": "ready" });
        prop_assert_eq!(identity(&json!({ "event": TOOL_CALL_UPDATE, "data": data }).to_string()), None);
    }
}
