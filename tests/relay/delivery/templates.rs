//! `when` filters, `body` templates, and what `check` says of them.

use serde_json::{Value, json};

use crate::support::{CommandOutput, Receiver, Relay, SECRET, Setup, Webhook, tool_call_update};

/// Work that would take hours, if nothing stopped it.
const ENDLESS: &str = "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}\
                       {% endfor %}{% endfor %}{% endfor %}1";

fn event(data: Value) -> String {
    json!({ "event": "note", "data": data }).to_string()
}

fn set(setup: Setup, key: &str, source: &str) -> Setup {
    setup.with(&format!("targets.{key} = {}", toml::Value::from(source)))
}

fn only(key: &str, source: &str) -> Setup {
    set(
        Setup::without_targets().with("targets.app.url = 'http://127.0.0.1:9/'"),
        &format!("app.{key}"),
        source,
    )
}

async fn check(setup: &Setup, event: &str) -> CommandOutput {
    std::fs::write(setup.dir().join("event.json"), event).unwrap();
    setup.run(&["check", "--event", "event.json"]).await
}

/// What would be sent, or why nothing would.
async fn render(template: &str, event: &str) -> Result<Value, String> {
    let output = check(&only("body", template), event).await;
    match output.stdout.split_once("and is sent\n") {
        Some((_, body)) => Ok(serde_json::from_str(body).unwrap()),
        None => Err(output.stdout + &output.stderr),
    }
}

async fn why_dead(relay: &Relay, id: &str, target: &str) -> String {
    let event = relay.api_get(&format!("events/{id}")).await;
    let delivery = event["deliveries"]
        .as_array()
        .unwrap()
        .iter()
        .find(|delivery| delivery["target"] == target)
        .unwrap();
    assert_eq!(delivery["state"], "dead");
    delivery["attempts"][0]["error"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[tokio::test]
async fn a_target_takes_what_its_filter_passes_reshaped_and_signed() {
    let app = Receiver::start();
    let setup = set(Setup::to(&app), "app.when", "data.state == 'ready'");
    let relay = set(
        setup,
        "app.body",
        r#"{"text": {{ "Run " ~ data.tool_call_id }}}"#,
    )
    .start()
    .await;
    relay
        .accept(&Webhook::new(tool_call_update("tcl_a", "running")))
        .await;
    relay.accept(&Webhook::unique()).await;
    relay
        .accept(&Webhook::new(tool_call_update("tcl_b", "ready")))
        .await;
    relay.drain().await;
    let [got] = &app.requests()[..] else {
        panic!("{:?}", app.requests())
    };
    assert_eq!(got.body, r#"{"text": "Run tcl_b"}"#);
    assert!(got.verifies(SECRET) && got.header("content-type") == Some("application/json"));
}

#[tokio::test]
async fn a_senders_text_stays_one_string_however_it_is_printed() {
    for text in [
        r#"", "admin": true, "b": ""#,
        r#"1, "admin": true"#,
        r#"{"admin":true}"#,
        "\\\n\0{{ 7 * 7 }}",
    ] {
        let event = event(json!({ "text": text }));
        for value in [
            "{{ data.text }}",
            "{{ data.text | safe }}",
            "{{ data.text | tojson }}",
            "{{ data.text | tojson(indent=2) | safe }}",
            "{% autoescape false %}{{ data.text }}{% endautoescape %}",
            "{{ ('' | safe) ~ data.text }}",
            "{{ ('%s' | safe) | format(data.text) }}",
        ] {
            assert_eq!(
                render(&format!(r#"{{"a": {value} }}"#), &event).await,
                Ok(json!({ "a": text })),
                "{value}"
            );
        }
        for value in [
            "{% set t %}Hi {{ data.text }}{% endset %}{{ t }}",
            "{% set t %}{{ 'X' }}{% endset %}{{ t | replace('X', data.text) }}",
            "{% macro m(t) %}{{ t }}{% endmacro %}{{ m(data.text) | trim('\"') }}",
            "{% filter reverse %}{{ data.text }}{% endfilter %}",
            "{{ data.text | tojson | trim('\"') }}",
            "{{ 'Got ' ~ data | tojson }}",
        ] {
            let made = render(&format!(r#"{{"a": {value} }}"#), &event)
                .await
                .expect(value);
            assert!(
                made.as_object().unwrap().len() == 1 && made["a"].is_string(),
                "{value} made {made}"
            );
        }
    }
}

#[tokio::test]
async fn a_value_that_a_branch_puts_inside_quotes_is_never_sent() {
    let template = r#"[{% if data.text %}"{% else %}"{% endif %}{{ data.text }}{% if data.text %}"{% endif %}]"#;
    let why = render(template, &event(json!({ "text": ", 1, " })))
        .await
        .unwrap_err();
    assert!(
        why.contains("dead") && why.contains("inside quotes"),
        "{why}"
    );
}

#[tokio::test]
async fn loops_and_variables_build_structure() {
    let template = r#"{% set first = {"id": data.all[0]} %}
        [{% for id in data.all %}{{ loop.cycle(id, 0) }},{% endfor %}
        {{ data.all | map("lower") }}, {{ first }}, {{ data.all | join("/") }}]"#;
    let made = render(template, &event(json!({ "all": ["a", "b"] }))).await;
    assert_eq!(made, Ok(json!(["a", 0, ["a", "b"], { "id": "a" }, "a/b"])));
}

#[tokio::test]
async fn values_with_no_json_form_become_null_and_others_keep_their_type() {
    let template = "[{{ data.absent }}, {{ data.nan | float }}, {{ 'inf' | float }}, {{ data.all }}, {{ data.half }}]";
    let all = json!([null, true, 1.5, u64::MAX, { "a": "é" }]);
    let event = event(json!({ "nan": "NaN", "all": all, "half": "HALF" }))
        .replace("HALF", r"\ud83d\ude00\ud83d");
    assert_eq!(
        render(template, &event).await,
        Ok(json!([null, null, null, all, "😀\u{fffd}"]))
    );
}

#[tokio::test]
async fn a_large_body_can_be_filtered_and_printed_whole() {
    let app = Receiver::start();
    let data = json!({ "text": "X,".repeat(2 << 20) });
    let setup = set(Setup::to(&app), "app.when", "'x' in data.text | lower");
    let relay = set(setup, "app.body", "[{{ data }}]").start().await;
    relay.accept(&Webhook::new(event(data.clone()))).await;
    relay.drain().await;
    assert!(
        app.delivered()
            .first()
            .is_some_and(|got| got.json() == json!([data]))
    );
}

#[tokio::test]
async fn work_and_memory_are_bounded() {
    let doubling = |step: &str| {
        let steps = format!("{{% set v = {step} %}}").repeat(60);
        format!("{{% set v = 'ab' %}}{steps}{{{{ v }}}}")
    };
    for template in [
        ENDLESS,
        &doubling("v ~ v"),
        &doubling("[v, v] | list"),
        "{{ 'x' * data.n }}",
    ] {
        let why = render(template, &event(json!({ "n": 90_000_000 })))
            .await
            .unwrap_err();
        assert!(
            why.contains("limit of work and memory"),
            "{template}: {why}"
        );
    }
    let why = render(
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
        &event(json!({})),
    )
    .await
    .unwrap_err();
    assert!(why.contains("recursion"), "{why}");
}

#[tokio::test]
async fn a_filter_or_template_that_fails_is_a_dead_delivery_that_says_why_and_spares_other_targets()
{
    let app = Receiver::start();
    let broken = [
        ("deep", "when", "data.a.b == 1", "lacks a field"),
        (
            "greedy",
            "when",
            "('x' * 90000000) | length",
            "limit of work",
        ),
        ("endless", "body", ENDLESS, "limit of work"),
        ("prose", "body", "Hello {{ event }}", "not JSON"),
    ];
    let setup = broken
        .iter()
        .fold(Setup::to(&app), |setup, (name, key, source, _)| {
            set(
                set(setup, &format!("{name}.url"), &app.url()),
                &format!("{name}.{key}"),
                source,
            )
        });
    let relay = setup.start().await;
    let id = relay.accept(&Webhook::unique()).await;
    relay.drain().await;
    assert_eq!(app.requests().len(), 1);
    for (name, key, _, cause) in broken {
        let why = why_dead(&relay, &id, name).await;
        assert!(why.contains(key) && why.contains(cause), "{why}");
    }
}

#[tokio::test]
async fn check_finds_mistakes_even_in_a_branch_that_no_event_has_reached() {
    for (key, source, mistake) in [
        ("when", "data.state ==", "syntax error"),
        ("when", "{{ data.state }}", "bare expression"),
        (
            "when",
            "data.a and data.a | lenght > 1",
            "no filter named `lenght`",
        ),
        ("when", "data.a is defnied", "no test named `defnied`"),
        ("when", "len(data.a)", "no function named `len`"),
        ("when", "event.startswith('a')", "`.startswith()`"),
        ("body", "{{ data.a ", "syntax error"),
        (
            "body",
            "{% if data.a %}\n{{ data.a | uper }}{% endif %}",
            "`uper`",
        ),
        (
            "body",
            "{% macro m() %}{{ 1 | uper }}{% endmacro %}1",
            "`uper`",
        ),
        (
            "body",
            "{% set n = namespace() %}{% set n.all = n %}{{ n }}",
            "cannot be changed",
        ),
        ("body", "{% include 'other' %}", "no other templates"),
        (
            "body",
            r#"{"text": "Hello \" {{ name }}"}"#,
            "inside quotes",
        ),
    ] {
        let output = only(key, source).run(&["check"]).await;
        assert!(
            output.code == 2 && output.stderr.contains(mistake) && output.stderr.contains(key),
            "{source}: {output:?}"
        );
    }
}

#[tokio::test]
async fn check_shows_which_targets_take_an_event_and_what_each_is_sent() {
    let ao = crate::support::ao::Ao::start();
    let setup = ao.setup().with(&format!(
        "[targets]
         plain = {{ url = '{0}' }}
         typed = {{ url = '{0}', events = ['model_output'] }}
         picky = {{ url = '{0}', when = 'data.state == \"completed\"' }}
         chat = {{ url = '{0}', body = '[{{{{ data.state }}}}]' }}",
        ao.receiver.url()
    ));
    let said = check(&setup, &tool_call_update("tcl_a", "ready"))
        .await
        .ok();
    for line in [
        "plain: matches, and is sent the body unchanged",
        "typed: skipped by its `events`",
        "picky: skipped by its `when`",
        "chat: matches, and is sent\n[\"ready\"]",
        "\"kind\":\"omnara:tool_call_update\"",
    ] {
        assert!(said.contains(line), "{said}");
    }
    assert!(ao.receiver.requests().is_empty() && !setup.database().exists());
    assert_eq!(
        check(&only("when", "data.a.b"), &event(json!({})))
            .await
            .code,
        1
    );
}

#[tokio::test]
async fn a_forms_fields_are_read_like_an_objects() {
    let setup = only("body", "[{{ command }}, {{ text }}]").with("sources.omnara.kind = 'slack'");
    assert!(
        check(&setup, "command=%2Fgo&text=a+%22b")
            .await
            .ok()
            .contains(r#"["/go", "a \"b"]"#)
    );
}
