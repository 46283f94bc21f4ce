//! The web dashboard, rendered on the server from [`crate::ops`].
//!
//! Every page works without JavaScript; the scripts only refresh it, and add a few conveniences. Every change is
//! a form's POST, followed by a redirect. Templates escape all values, because senders and targets control much
//! of the text.

mod agents;
mod audit;
mod events;
mod login;
mod overview;
mod rejections;
mod ui;

use std::sync::Arc;

use http::header::CONTENT_TYPE;

use crate::ops::access::Permission::{Admin, Operate, Read};
use crate::ops::route::{PUBLIC, Route};
pub use overview::history::History;
pub use ui::error::{PageError, no_such_page, wrong_method};

/// `ingest_url` is the scheme and the address of the ingest listener.
pub fn routes(history: Arc<History>, ingest_url: String) -> Vec<Route> {
    let asset = |path, content_type: &'static str, text: &'static str| {
        Route::get(path, PUBLIC, ([(CONTENT_TYPE, content_type)], text))
    };
    let script = |path, text| asset(path, "text/javascript; charset=utf-8", text);
    vec![
        Route::get("/", Read, |ops, layout| {
            overview::home::show(ops, layout, history, ingest_url)
        }),
        Route::post("/targets/{name}/pause", Operate, overview::actions::pause),
        Route::post("/targets/{name}/resume", Operate, overview::actions::resume),
        Route::post("/ingest/resume", Admin, overview::actions::resume_ingest),
        Route::post("/config/reload", Admin, overview::actions::reload),
        Route::post("/alerts/test", Operate, overview::actions::test_alerts),
        Route::get("/events", Read, events::list::list),
        Route::get("/find", Read, events::find::find),
        Route::get("/events/{id}", Read, events::detail::show),
        Route::post("/events/{id}/{action}", Operate, events::actions::apply),
        Route::get("/events/{id}/erase", Admin, events::erase::confirm),
        Route::post("/events/{id}/erase", Admin, events::erase::apply),
        Route::get("/dead", Read, events::list::list_dead),
        Route::get("/dead/{action}", Operate, events::confirm::show),
        Route::post("/dead/{action}", Operate, events::confirm::apply),
        Route::get("/rejections", Read, rejections::list),
        Route::get("/rejections/recover", Operate, rejections::confirm),
        Route::post("/rejections/recover", Operate, rejections::recover),
        Route::get("/gaps", Read, agents::gaps::list),
        Route::post("/gaps/dismiss", Operate, agents::gaps::dismiss),
        Route::get("/agents", Read, agents::list::list),
        Route::get("/agent", Read, agents::detail::show),
        Route::get("/audit", Read, audit::list),
        Route::get("/session", Read, login::check_session),
        Route::get("/login", PUBLIC, login::show),
        Route::post("/login", PUBLIC, login::log_in),
        Route::post("/logout", PUBLIC, login::log_out),
        asset(
            "/assets/style.css",
            "text/css; charset=utf-8",
            include_str!("assets/style.css"),
        ),
        asset(
            "/assets/icon.svg",
            "image/svg+xml",
            include_str!("assets/icon.svg"),
        ),
        script("/assets/live.js", include_str!("assets/live.js")),
        script("/assets/morph.js", include_str!("assets/morph.js")),
        script("/assets/controls.js", include_str!("assets/controls.js")),
        script(
            "/assets/idiomorph.js",
            include_str!("assets/vendor/idiomorph.min.js"),
        ),
    ]
}
