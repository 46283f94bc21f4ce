//! An app whose tools sometimes fail, and the count of how often each call ran.

use std::collections::HashSet;

use crate::support::omnara::Omnara;
use crate::support::{Receiver, Reply};

const NOT_RUN: u16 = 503;

pub fn serve(app: &Receiver) {
    let mut random = fastrand::Rng::with_seed(fastrand::u64(..));
    app.reply(move |request| match random.u8(..20) {
        0 => Reply::hang_up(),
        1 => Reply::from(500),
        2 => Reply::from(NOT_RUN),
        _ => Reply::from(200).body(format!("the answer to {}", request.id())),
    });
}

/// Checks that no call ran twice, and that each one that ran has its own answer, or a failure that says that it may have
/// run. Returns how many were interrupted by a crash.
pub fn check(app: &Receiver, omnara: &Omnara) -> usize {
    let mut ran = HashSet::new();
    let mut interrupted = 0;
    for request in app
        .requests()
        .iter()
        .filter(|request| request.status != NOT_RUN)
    {
        let id = request.id();
        assert!(ran.insert(id.to_owned()), "{id} ran twice");
        let result = omnara.result(&request.json()).unwrap();
        let text = result["content_blocks"][0]["text"].as_str().unwrap();
        let was_interrupted = text.contains("interrupted");
        let is_explained =
            text.contains("may have done its work") && (was_interrupted || request.status != 200);
        assert!(
            is_explained || text == format!("the answer to {id}"),
            "{id} got {result}"
        );
        interrupted += usize::from(was_interrupted);
    }
    interrupted
}
