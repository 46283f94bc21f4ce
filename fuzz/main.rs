//! The libFuzzer entry point. `fuzz/run` builds it, and names the target in `FUZZ_TARGET`.

#![no_main]

use std::sync::LazyLock;

use hookhold::fuzz::{Check, TARGETS};

static CHECK: LazyLock<Check> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    match TARGETS.iter().find(|(name, _)| *name == wanted) {
        Some(&(_, check)) => check,
        None => {
            let names = TARGETS.map(|(name, _)| name).join(", ");
            eprintln!("FUZZ_TARGET names no target: set it to one of {names}");
            std::process::exit(2)
        }
    }
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK(input));
