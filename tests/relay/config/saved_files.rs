//! Error messages for the mistakes that typing or pasting leaves in a file.

use crate::support::{Setup, hookhold, run};

#[tokio::test]
async fn a_no_break_space_in_the_config_is_named_in_the_error() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(
        dir.path().join("hookhold.toml"),
        "[store]\nretention =\u{a0}\"7d\"\n",
    )
    .unwrap();
    let output = run(&mut hookhold(dir.path(), &["check"])).await;
    assert!(
        output.code == 2
            && output.stderr.contains("hookhold.toml:2:")
            && output.stderr.contains("U+00A0"),
        "{output:?}"
    );
}

#[tokio::test]
async fn send_names_the_line_at_which_a_file_is_not_json() {
    let setup = Setup::without_targets();
    let relay = setup.start().await;
    std::fs::write(
        setup.dir().join("event.json"),
        "{\"event\": \"x\",\n\"data\": {},}",
    )
    .unwrap();
    let to = format!("http://{}/webhooks/omnara", relay.ingest);
    let output = setup
        .run(&["send", "--file", "event.json", "--to", &to])
        .await;
    assert!(
        output.code == 1 && output.stderr.contains("not JSON") && output.stderr.contains("line 2"),
        "{output:?}"
    );
}
