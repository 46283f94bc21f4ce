//! Crashes the binary again and again under a mixed load, by `kill -9` and by power cuts.
//!
//! Each store lives through ten crashes. After each one, a copy of its files is checked, and the next relay
//! recovers from the files as the crash left them. After the tenth, every target must get every event.
//!
//! `SOAK_KILLS`, `SOAK_POWER_CUTS` and `SOAK_OUTAGES` set the number of crashes.
//! `SOAK_SEED` sets the first store's random
//! choices, but the timing of threads still differs from run to run.

#[cfg(target_os = "linux")]
mod disk;
mod history;
mod kills;
mod load;
mod outages;
#[cfg(target_os = "linux")]
mod power_cuts;
mod scene;
mod snapshot;
mod unreliable_tools;

const CRASHES_PER_STORE: u64 = 10;

/// One seed for each store that the number of crashes in `variable` needs.
fn seeds(variable: &str) -> std::ops::Range<u64> {
    let number = |name, default| {
        std::env::var(name).map_or(default, |text| text.parse().expect("not a number"))
    };
    let first = number("SOAK_SEED", 0);
    first..first + u64::div_ceil(number(variable, 20), CRASHES_PER_STORE)
}
