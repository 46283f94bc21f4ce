//! Named tokens, their reloading, and the dashboard's sessions.
//!
//! `src/relay/access_tests.rs` tries every route with every role.

use std::time::Duration;

use ::http::Request;
use hookhold::Clock;

use crate::support::http::{HttpResponse, send};
use crate::support::*;

on_both_stores!(
    a_worker_posts_results_only_for_the_calls_of_its_own_targets,
    logging_out_ends_a_copied_cookie_for_good_and_no_other_session
);

const TOKENS: &str = "admin.token = 'token-of-admin'
    admin.tokens.dev = { token = 'token-of-dev', role = 'read' }";

async fn call(relay: &Relay, route: &str, header: (&str, &str), form: &str) -> HttpResponse {
    let (method, path) = route.split_once(' ').unwrap();
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(header.0, header.1.as_bytes())
        .header("content-type", "application/x-www-form-urlencoded");
    send(relay.admin, request.body(form.to_owned().into()).unwrap()).await
}

fn cookie_of(response: &HttpResponse) -> String {
    let cookie = response.headers["set-cookie"].to_str().unwrap();
    cookie.split(';').next().unwrap().into()
}

async fn log_in(relay: &Relay, token: &str) -> String {
    let form = format!("token={token}");
    cookie_of(&call(relay, "POST /login", ("cookie", ""), &form).await)
}

async fn status_with(relay: &Relay, route: &str, cookie: &str) -> u16 {
    call(relay, route, ("cookie", cookie), "").await.status
}

async fn logging_out_ends_a_copied_cookie_for_good_and_no_other_session(store: Store) {
    let setup = Setup::without_targets().with(TOKENS).on(&store);
    let relay = setup.start().await;
    let replica = match store {
        Store::Sqlite => None,
        Store::Postgres(_) => Some(setup.start().await),
    };
    let other = replica.as_ref().unwrap_or(&relay);
    let copied = log_in(&relay, "token-of-dev").await;
    let kept = log_in(&relay, "token-of-dev").await;
    assert_eq!(status_with(other, "GET /", &copied).await, 200);

    assert_eq!(status_with(&relay, "POST /logout", &copied).await, 303);
    assert_eq!(status_with(other, "GET /", &copied).await, 401);

    drop(relay);
    let relay = setup.start().await;
    assert_eq!(status_with(&relay, "GET /", &copied).await, 401);
    assert_eq!(status_with(&relay, "GET /", &kept).await, 200);
}

#[tokio::test]
async fn two_relays_on_one_host_keep_their_sessions_apart_even_with_the_same_token() {
    let first = Setup::without_targets().with(TOKENS).start().await;
    let second = Setup::without_targets().with(TOKENS).start().await;
    let of_first = log_in(&first, "token-of-dev").await;
    let of_second = log_in(&second, "token-of-dev").await;
    let (first_name, first_value) = of_first.split_once('=').unwrap();
    let (second_name, _) = of_second.split_once('=').unwrap();
    assert_ne!(first_name, second_name);
    let renamed = format!("{second_name}={first_value}");
    assert_eq!(status_with(&second, "GET /", &renamed).await, 401);

    let both = format!("{of_first}; theme=é; {of_second}");
    let logged_out = call(&second, "POST /logout", ("cookie", &both), "").await;
    assert_eq!(cookie_of(&logged_out), format!("{second_name}="));
    assert_eq!(status_with(&first, "GET /", &both).await, 200);
    assert_eq!(status_with(&second, "GET /", &both).await, 401);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_session_follows_its_tokens_role_and_ends_with_the_token_or_after_twelve_hours() {
    let clock = Clock::default();
    let setup = Setup::to(&Receiver::stopped()).with(TOKENS);
    let relay = setup.start_on(&clock).await;
    let dev = log_in(&relay, "token-of-dev").await;
    let admin = log_in(&relay, "token-of-admin").await;
    let pause = "POST /targets/app/pause";
    assert_eq!(status_with(&relay, pause, &dev).await, 403);
    let forged = dev.replace("=dev.", "=admin.");
    assert_eq!(status_with(&relay, pause, &forged).await, 401);

    let setup = setup.with("admin.tokens.dev.role = 'operate'");
    relay.reload(&setup).await;
    assert_eq!(status_with(&relay, pause, &dev).await, 303);

    let setup = setup.with("admin.tokens.dev.token = 'another-token'");
    relay.reload(&setup).await;
    assert_eq!(status_with(&relay, "GET /", &dev).await, 401);
    let dev = log_in(&relay, "another-token").await;
    relay.reload(&setup.without("admin.tokens.dev")).await;
    assert_eq!(status_with(&relay, "GET /", &dev).await, 401);
    let bearer = ("authorization", "Bearer another-token");
    assert_eq!(call(&relay, "GET /", bearer, "").await.status, 401);

    assert_eq!(status_with(&relay, "GET /", &admin).await, 200);
    clock.advance(Duration::from_hours(12));
    assert_eq!(status_with(&relay, "GET /", &admin).await, 401);
}

#[tokio::test]
async fn a_page_has_no_control_that_the_role_may_not_use() {
    let app = Receiver::start();
    app.reply_with(422);
    let config = "targets.app = { events = ['model_output'], retry.give_up_on = [422] }";
    let relay = Setup::to(&app).with(TOKENS).with(config).start().await;
    let dead = relay.accept(&Webhook::unique()).await;
    let unrouted = Webhook::new(tool_call_update("tcl_1", "ready"));
    let unrouted = relay.accept(&unrouted).await;
    relay.wait_for("/targets/app/dead", 1).await;
    relay.post(&Webhook::unique().secret("d3Jvbmc=")).await;
    relay.wait_for("/sources/omnara/kept_rejections", 1).await;
    relay.cli(&["drain", "--stop-ingest"]).await.ok();

    for (path, control) in [
        ("/".into(), "/pause"),
        ("/".into(), "/ingest/resume"),
        ("/".into(), "/actions/reload"),
        ("/dead".into(), "/dead/replay"),
        ("/rejections".into(), "/rejections/recover"),
        (format!("/events/{dead}"), "/erase"),
        (format!("/events/{dead}"), "/cancel"),
        (format!("/events/{unrouted}"), "/replay"),
    ] {
        let page = async |token: &str| {
            let bearer = ("authorization", &*format!("Bearer {token}"));
            call(&relay, &format!("GET {path}"), bearer, "")
                .await
                .text()
        };
        assert!(page("token-of-admin").await.contains(control), "{path}");
        let read_only = page("token-of-dev").await;
        assert!(read_only.contains("dev (read)") && !read_only.contains(control));
        // The one form that remains is the logout.
        assert_eq!(read_only.matches("method=\"post\"").count(), 1, "{path}");
    }

    let mut pause = relay.command(&["pause", "app"]);
    let refused = run(pause.env("HOOKHOLD_ADMIN_TOKEN", "token-of-dev")).await;
    let explained = refused.stderr.contains("\"dev\" has the role read");
    assert!(refused.code == 1 && explained, "{refused:?}");
    let refusals = "hookhold_admin_requests_refused_total{reason=\"forbidden\"}";
    assert_eq!(relay.metric(refusals).await, Some(1.0));
    let mut status = relay.command(&["status"]);
    let status = run(status.env("HOOKHOLD_ADMIN_TOKEN", "token-of-dev")).await;
    assert!(status.ok().contains("Token: dev, with the role read"));
}

#[tokio::test]
async fn a_mistake_in_a_token_is_refused_with_its_remedy() {
    let setup = Setup::to(&Receiver::stopped()).with(TOKENS);
    for (mistake, remedy) in [
        ("dev.role = 'root'", "`read`, `operate`, `admin`, `worker`"),
        ("dev.role = 'worker'", "add targets"),
        ("dev.targets = ['app']", "change the role"),
        ("dev = { role = 'worker', targets = ['ap'] }", "has: app"),
        ("dev.token = 'token-of-admin'", "the same value"),
        ("dev.token = ' '", "is empty"),
        ("admin = { role = 'read', token = 'x' }", "another"),
    ] {
        let setup = setup.clone().with(&format!("admin.tokens.{mistake}"));
        let output = setup.run(&["check"]).await;
        assert!(
            output.code == 2 && output.stderr.contains(remedy),
            "{output:?}"
        );
        assert!(!output.stderr.contains("token-of-"), "{output:?}");
    }
}

async fn a_worker_posts_results_only_for_the_calls_of_its_own_targets(store: Store) {
    let nowhere = Receiver::stopped();
    let url = nowhere.url();
    let mut setup = Setup::without_targets().with(TOKENS).on(&store);
    for name in ["omnara", "second"] {
        setup = setup.with(&format!(
            "sources.{name} = {{ kind = 'omnara', secrets = ['{SECRET}'] }}
             admin.tokens.{name} = {{ token = 'token-of-{name}', role = 'worker', targets = ['{name}'] }}
             [targets.{name}]
             kind = 'omnara-tools'
             url = '{url}'
             sources = ['{name}']
             omnara = {{ api_url = '{url}', token = 'key', org = 'org_1', project = 'proj_{name}' }}"
        ));
    }
    let relay = setup.start().await;
    let ready = Webhook::new(tool_call_update("tcl_1", "ready"));
    relay.accept(&ready).await;

    let post_as = async |token: &str| {
        let request = Request::post("/api/v1/tool-calls/tcl_1/result")
            .header("authorization", format!("Bearer {token}"))
            .body(r#"{"outcome": "succeeded", "content_blocks": []}"#.into());
        send(relay.admin, request.unwrap()).await
    };
    assert_eq!(post_as("token-of-second").await.status, 404);
    assert_eq!(post_as("token-of-dev").await.status, 403);
    assert_eq!(post_as("token-of-omnara").await.json()["duplicate"], false);
    assert_eq!(post_as("token-of-admin").await.json()["duplicate"], true);
}
