//! The positions that clients send back to the API: page cursors, event ids, pull receipts and times.
//! Whatever is accepted must mean the same when the relay prints it and reads it again.

use crate::json;
use crate::model::{EventId, Receipt};
use crate::ops::paging::parse_cursor;
use crate::time::Timestamp;

pub fn check(input: &[u8]) {
    let text = json::text(input);
    check_page_cursor::<1>(&text);
    check_page_cursor::<2>(&text);
    check_page_cursor::<3>(&text);

    if let Some(receipt) = Receipt::parse(&text) {
        assert_eq!(Receipt::parse(&receipt.to_string()), Some(receipt));
    }
    if let (Some(id), Some(time)) = (EventId::from_public(&text), EventId::time_in_public(&text)) {
        let printed = id.to_public(time);
        assert_eq!(EventId::from_public(&printed), Some(id));
        assert_eq!(EventId::time_in_public(&printed), Some(time));
    }
    if let Some(time) = Timestamp::parse(&text) {
        assert_eq!(Timestamp::parse(&time.to_string()), Some(time));
    }
}

fn check_page_cursor<const N: usize>(text: &str) {
    let parse = |text: &str| parse_cursor::<N>(&Some(text.into())).ok();
    match parse(text) {
        Some(Some(numbers)) => {
            assert!(numbers.iter().all(|&number| number >= 0));
            assert_eq!(text.matches('.').count(), N - 1);
            let printed = numbers.map(|number| number.to_string()).join(".");
            assert_eq!(parse(&printed), Some(Some(numbers)));
        }
        // Ignoring a damaged cursor would start the list again from its beginning.
        Some(None) => assert!(text.trim().is_empty()),
        None => {}
    }
}
