//! The relay's behaviour, through real sockets, a real database and the real binary.

mod support;

mod ao_source;
mod ao_target;
mod backfill;
mod browser;
mod crashes;
mod dashboard;
mod dedupe;
mod delivery;
mod first_run;
mod gaps;
mod access;
mod admin;
mod cli;
mod ingest;
mod limits;
mod model;
mod order;
mod outages;
mod pasted;
mod providers;
mod reload;
mod shipped;
mod storage;
mod templates;
mod tls;
mod upgrade;
mod migrate;
mod postgres;
mod replicas;
