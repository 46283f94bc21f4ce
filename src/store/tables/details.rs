//! The column `details` of `queue` and `outcomes`. It is a JSON object of the fields that are rarely set and not indexed.
//!
//! A column costs time in every row that is read or written, even where it is NULL. So the object leaves out each field that
//! has its default, and the usual delivery has no object at all.

use serde::{Deserialize, Serialize};

use crate::model::{CallStage, EarlyRetry, GiveUp, RunId};
use crate::store::error::{Error, Result};
use crate::store::rules::delivery::Routing;
use crate::store::sql::{Column, Value};
use crate::time::Timestamp;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

macro_rules! details {
    ($($name:ident: $type:ty;)*) => {
        /// The names of the fields, and of their types' variants, are part of the storage format.
        #[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
        #[serde(default)]
        pub struct Details {
            $(#[serde(skip_serializing_if = "is_default")] pub $name: $type,)*
        }
    };
}

details! {
    urgent: bool;
    routing: Routing;
    generation: i64;
    new_id: Option<String>;
    replayed_at: Option<Timestamp>;
    scheduled_at: Option<Timestamp>;

    failures: i64;
    failing_since: Option<Timestamp>;
    retry_at: Option<Timestamp>;
    not_before: Option<Timestamp>;
    early_retry: EarlyRetry;
    was_unavailable: bool;
    gave_up: Option<GiveUp>;

    gap_wait_ms: Option<i64>;
    order_expression: Option<u32>;

    leased_at: Option<Timestamp>;
    leased_until: Option<Timestamp>;

    stage: CallStage;
    runs: i64;
    is_closed: bool;
    run_id: Option<RunId>;
    is_last_run: bool;
    heard_at: Option<Timestamp>;
}

/// Makes an SQL expression that reads a field of `details`, on either store. `detail!(name)` gives the field's number, or NULL
/// if the field has its default value. `detail!(has name)` is true if the field does not have its default value.
/// A name that is not a field does not compile.
macro_rules! detail {
    (has $name:ident) => {
        $crate::store::tables::details::detail!("(" $name " IS NOT NULL)")
    };
    ($name:ident) => {
        $crate::store::tables::details::detail!("CAST(" $name " AS BIGINT)")
    };
    ($before:literal $name:ident $after:literal) => {{
        let _ = std::mem::offset_of!($crate::store::tables::details::Details, $name);
        concat!($before, "jsonb(details) ->> '", stringify!($name), "'", $after)
    }};
}
pub(in crate::store) use detail;

impl Details {
    /// The value of the column.
    pub fn to_json(&self) -> Result<Option<String>> {
        let json = (!is_default(self)).then(|| serde_json::to_string(self));
        json.transpose()
            .map_err(|_| Error::unexpected("detail of a delivery"))
    }
}

impl Column<'_> for Details {
    fn read(value: Value) -> Option<Self> {
        match value {
            Value::Null => Some(Self::default()),
            Value::Text(json) => serde_json::from_str(json).ok(),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Renaming a field or a variant would make stored rows unreadable, or silently drop a value.
    #[test]
    fn every_stored_name_is_read_and_written_back() {
        let all = r#"{"urgent":true,"routing":"forced","generation":1,"new_id":"a\"b","replayed_at":2,"scheduled_at":3,
            "failures":4,"failing_since":5,"retry_at":6,"not_before":7,"early_retry":"used","was_unavailable":true,
            "gave_up":"permanent","gap_wait_ms":0,"order_expression":4294967295,"leased_at":8,"leased_until":9,
            "stage":"accepted","runs":10,"is_closed":true,"run_id":-9223372036854775807,"is_last_run":true,"heard_at":0}"#;
        let variants = [
            ("routing", "filter_failed"),
            ("early_retry", "scheduled"),
            ("stage", "answered skipped"),
            (
                "gave_up",
                "status failed_too_long max_attempts max_age timed_out result_refused no_answer interrupted unserved
                 canceled erased other_project not_posted too_late",
            ),
        ];
        let mut objects = vec![all.split_whitespace().collect::<String>()];
        for (field, names) in variants {
            let object = |name| format!(r#"{{"{field}":"{name}"}}"#);
            objects.extend(names.split_whitespace().map(object));
        }
        for json in objects {
            let details = Details::read(Value::Text(&json)).expect(&json);
            assert_eq!(details.to_json().unwrap(), Some(json));
        }
        assert_eq!(Details::default().to_json().unwrap(), None);
    }
}
