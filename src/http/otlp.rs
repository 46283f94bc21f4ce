//! Sends traces to an OpenTelemetry collector as OTLP over HTTP, with the relay's own client.

use std::fmt;
use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use http::{Request, Response};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::client::Client;
use super::endpoint::Endpoint;

const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
const TRACES_ENDPOINT: &str = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT";
const CERTIFICATE: &str = "OTEL_EXPORTER_OTLP_CERTIFICATE";
const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_RESPONSE: usize = 64 << 10;

static LAST_FAILURE: Mutex<Option<String>> = Mutex::new(None);

/// Why the last export failed, if it did.
pub fn export_failure() -> Option<String> {
    LAST_FAILURE.lock().clone()
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .filter(|value| !value.trim().is_empty())
}

/// Returns `None` unless the standard variables name a collector. The exporter reads the rest of them itself.
///
/// A platform often sets these variables for every program. One that cannot be used therefore turns traces off, and
/// shows as a failed export.
pub fn exporter() -> Option<SpanExporter> {
    build_exporter().unwrap_or_else(|cause| {
        *LAST_FAILURE.lock() = Some(cause.to_string());
        None
    })
}

fn build_exporter() -> anyhow::Result<Option<SpanExporter>> {
    let named = [TRACES_ENDPOINT, ENDPOINT]
        .into_iter()
        .find_map(|name| Some((name, variable(name)?)));
    let is_off = variable("OTEL_SDK_DISABLED")
        .is_some_and(|value| value.eq_ignore_ascii_case("true"))
        || variable("OTEL_TRACES_EXPORTER").is_some_and(|value| value == "none");
    let Some((name, url)) = named.filter(|_| !is_off) else {
        return Ok(None);
    };
    let endpoint = Endpoint::new(url.trim())
        .map_err(|_| anyhow!("{name} is not a URL such as http://127.0.0.1:4318"))?;
    let roots = variable(CERTIFICATE);
    let collector = Collector {
        client: Client::new(endpoint, roots.as_deref().map(AsRef::as_ref), CERTIFICATE)?,
        runtime: Handle::current(),
    };
    let exporter = SpanExporter::builder()
        .with_http()
        .with_protocol(Protocol::HttpBinary);
    let exporter = exporter.with_http_client(collector).build();
    exporter
        .map(Some)
        .map_err(|cause| anyhow!("an OTEL_EXPORTER_OTLP variable cannot be used: {cause}"))
}

struct Collector {
    client: Client,
    runtime: Handle,
}

impl fmt::Debug for Collector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.client.endpoint)
    }
}

#[async_trait::async_trait]
impl HttpClient for Collector {
    /// The SDK calls this on its own thread, which has no runtime.
    async fn send_bytes(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        *request.uri_mut() = request
            .uri()
            .path_and_query()
            .map_or("/", |path| path.as_str())
            .parse()?;
        let client = self.client.clone();
        let exchange = async move {
            let mut response = client.send(|| request.clone(), TIMEOUT).await?;
            let mut body = Vec::new();
            response.read(&mut body, LONGEST_RESPONSE, TIMEOUT).await?;
            Ok::<_, HttpError>(Response::from_parts(response.head, Bytes::from(body)))
        };
        let result = self.runtime.spawn(exchange).await?;
        let collector = &self.client.endpoint;
        *LAST_FAILURE.lock() = match &result {
            Ok(response) if response.status().is_success() => None,
            Ok(response) => Some(format!("{collector} answered {}", response.status())),
            Err(cause) => Some(format!("{collector}: {cause}")),
        };
        result
    }
}
