//! Drives a real Chromium browser over the WebDriver protocol.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use http::Request;
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::{self as client, Connection};
use super::port::reserve_port;
use super::{eventually, until};

const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";
pub const ENTER: &str = "\u{e007}";
pub const TAB: &str = "\u{e004}";

pub struct Browser {
    driver: Child,
    address: SocketAddr,
    /// The path prefix of this session's commands.
    session: String,
    home: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let home = tempfile::tempdir().unwrap();
        let (_port, address) = reserve_port();
        let driver = Command::new("chromedriver")
            .arg(format!("--port={}", address.port()))
            .env("TMPDIR", home.path())
            .stdout(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("chromedriver is not on the PATH: install chromium and chromium-driver");
        let mut browser = Self {
            driver,
            address,
            session: "/session".into(),
            home,
        };
        until("chromedriver listens", async || {
            Connection::open(address).await.is_ok()
        })
        .await;

        let profile = format!(
            "--user-data-dir={}",
            browser.home.path().join("profile").display()
        );
        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--window-size=1280,900",
            &profile,
        ];
        // Chromium will not start as root with its sandbox on.
        args.extend(geteuid().is_root().then_some("--no-sandbox"));
        let capabilities = json!({ "goog:chromeOptions": { "args": args }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let session = browser
            .command(
                "",
                json!({ "capabilities": { "alwaysMatch": capabilities } }),
            )
            .await
            .unwrap();
        browser.session = format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    async fn command(&self, path: &str, body: Value) -> Result<Value, Value> {
        let request =
            Request::post(format!("{}{path}", self.session)).body(body.to_string().into());
        let response = client::send(self.address, request.unwrap()).await;
        let value = response.json()["value"].take();
        if response.status == 200 {
            Ok(value)
        } else {
            Err(value)
        }
    }

    pub async fn open(&self, url: &str) {
        self.command("/url", json!({ "url": url })).await.unwrap();
    }

    /// Retries until the action succeeds, because the page may be loading or may have just replaced the
    /// element.
    async fn on_element(&self, xpath: &str, action: &str, body: Value) {
        eventually(&format!("{xpath} takes a {action}"), async || {
            let found = self
                .command("/element", json!({ "using": "xpath", "value": xpath }))
                .await
                .ok()?;
            self.command(
                &format!("/element/{}/{action}", found[ELEMENT].as_str()?),
                body.clone(),
            )
            .await
            .ok()
        })
        .await;
    }

    /// Clicks the link, button or summary with this text.
    pub async fn click(&self, text: &str) {
        self.on_element(
            &format!("(//a|//button|//summary)[normalize-space()='{text}']"),
            "click",
            json!({}),
        )
        .await;
    }

    pub async fn type_into(&self, field: &str, keys: &str) {
        self.on_element(
            &format!("//input[@name='{field}']"),
            "value",
            json!({ "text": keys }),
        )
        .await;
    }

    /// Evaluates JavaScript in the page. Returns null if it throws.
    pub async fn evaluate(&self, expression: &str) -> Value {
        let script = json!({ "script": format!("return {expression}"), "args": [] });
        self.command("/execute/sync", script)
            .await
            .unwrap_or_default()
    }

    /// Waits until a JavaScript expression is true.
    pub async fn wait_until(&self, expression: &str) {
        until(expression, async || self.evaluate(expression).await == true).await;
    }

    pub async fn focus(&self, selector: &str) {
        let element = format!("document.querySelector('{selector}')");
        self.wait_until(&format!(
            "{element}.focus(), {element} === document.activeElement"
        ))
        .await;
    }

    /// Presses a key on whatever has the focus.
    pub async fn press(&self, key: &str) {
        let strokes = ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        let actions =
            json!({ "actions": [{ "type": "key", "id": "keyboard", "actions": strokes }] });
        self.command("/actions", actions).await.unwrap();
    }

    /// Sends `back` or `refresh`.
    pub async fn navigate(&self, command: &str) {
        self.command(&format!("/{command}"), json!({}))
            .await
            .unwrap();
    }

    /// Sends a command of the Chrome DevTools Protocol.
    pub async fn devtools(&self, command: &str, params: Value) {
        self.command(
            "/goog/cdp/execute",
            json!({ "cmd": command, "params": params }),
        )
        .await
        .unwrap();
    }

    pub async fn emulate_phone(&self) {
        let screen = json!({ "width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": true });
        self.devtools("Emulation.setDeviceMetricsOverride", screen)
            .await;
    }

    /// Returns the handle of a new tab, without switching to it.
    pub async fn new_tab(&self) -> Value {
        self.command("/window/new", json!({ "type": "tab" }))
            .await
            .unwrap()["handle"]
            .take()
    }

    pub async fn switch_to(&self, tab: &Value) {
        self.command("/window", json!({ "handle": tab }))
            .await
            .unwrap();
    }

    /// The rules of axe-core that the page breaks, each with the elements that break it.
    pub async fn accessibility_violations(&self) -> Value {
        let path = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/.ci/web/node_modules/axe-core/axe.min.js"
        );
        let axe =
            std::fs::read_to_string(path).expect("axe-core is missing: run `npm ci` in .ci/web");
        let report = "it => it.violations.map(rule => [rule.id, rule.nodes.map(node => node.failureSummary + node.html)])";
        let script =
            json!({ "script": format!("{axe};return axe.run().then({report})"), "args": [] });
        self.command("/execute/sync", script).await.unwrap()
    }

    pub async fn wait_for_text(&self, selector: &str, text: &str) {
        let shown = format!("document.querySelector('{selector}').innerText");
        let is_shown = async || {
            self.evaluate(&shown)
                .await
                .as_str()
                .is_some_and(|shown| shown.contains(text))
        };
        until(&format!("{selector} says {text:?}"), is_shown).await;
    }

    /// The errors in the console, including everything that the content security policy blocked.
    pub async fn errors(&self) -> Value {
        self.command("/se/log", json!({ "type": "browser" }))
            .await
            .unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}
