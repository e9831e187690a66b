//! Exports a span for each finished transaction that has a trace id, as OTLP's JSON over HTTP.
//!
//! The span is made from the replicated record, so it is whole even if the leader changed meanwhile.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use reqwest::Url;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::{
    admin::client_builder,
    security::crypto_provider,
    state::{State, Transaction},
};

/// Spans beyond this are dropped: a slow collector slows no transaction.
const QUEUE_SPANS: usize = 8192;
const BATCH_SPANS: usize = 1024;
const BATCH_PAUSE: Duration = Duration::from_millis(200);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_EVENTS: usize = 128;
const STATUS_ERROR: u8 = 2;

/// Takes spans for the collector.
pub(crate) struct Exporter(mpsc::Sender<Value>);

fn attributes<const N: usize>(pairs: [(&str, &str); N]) -> Value {
    pairs.iter().map(|(key, value)| json!({ "key": key, "value": { "stringValue": value } })).collect()
}

impl Exporter {
    /// Starts a task that lasts as long as the exporter does.
    pub(crate) fn start(endpoint: &str) -> Result<Self> {
        let url = Url::parse(&format!("{}/v1/traces", endpoint.trim_end_matches('/')))
            .context("otlp-endpoint is not a URL")?;
        ensure!(
            ["http", "https"].contains(&url.scheme()),
            "otlp-endpoint must begin with http:// or https://"
        );
        let _ = crypto_provider().install_default();
        let client = client_builder().timeout(EXPORT_TIMEOUT).build()?;
        let (sender, mut queue) = mpsc::channel(QUEUE_SPANS);
        tokio::spawn(async move {
            let resource = json!({ "attributes": attributes([("service.name", "rescind")]) });
            let (mut spans, mut was_failing) = (Vec::new(), false);
            while queue.recv_many(&mut spans, BATCH_SPANS).await > 0 {
                let is_full = spans.len() == BATCH_SPANS;
                let scope = json!({ "scope": { "name": "rescind" }, "spans": std::mem::take(&mut spans) });
                let body = json!({ "resourceSpans": [{ "resource": resource, "scopeSpans": [scope] }] });
                let error = client
                    .post(url.clone())
                    .json(&body)
                    .send()
                    .await
                    .and_then(|reply| reply.error_for_status())
                    .err();
                if !std::mem::replace(&mut was_failing, error.is_some())
                    && let Some(error) = error
                {
                    tracing::warn!("dropping spans until the collector answers: {}", error.without_url());
                }
                if !is_full {
                    tokio::time::sleep(BATCH_PAUSE).await;
                }
            }
        });
        Ok(Self(sender))
    }

    /// Exports a transaction that has finished just now.
    pub(crate) fn export(&self, state: &State, transaction: &Transaction) {
        let Ok(room) = self.0.try_reserve() else { return };
        let unix_now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let unix_ns = |at_ms: u64| {
            unix_now
                .saturating_sub(Duration::from_millis(state.now_ms.saturating_sub(at_ms)))
                .as_nanos()
                .to_string()
        };
        let event = |name: &str, at_ms, attributes| json!({ "name": name, "timeUnixNano": unix_ns(at_ms), "attributes": attributes });
        let decision = if transaction.cause.is_none() { "commit" } else { "rollback" };
        let steps = transaction.parts.iter().flat_map(|part| {
            let database = ("rescind.database", state.databases[part.database].label.as_str());
            let branches = part.branches.iter().map(move |branch| {
                event(
                    "branch",
                    branch.registered_at_ms,
                    attributes([database, ("rescind.service", &branch.service)]),
                )
            });
            let ending = if transaction.cause.is_some() { "undone" } else { "confirmed" };
            branches.chain(part.undone_at_ms.map(|at_ms| event(ending, at_ms, attributes([database]))))
        });
        let decided = transaction.decided_at_ms.map(|at_ms| event(decision, at_ms, attributes([])));
        let status = transaction
            .cause
            .as_ref()
            .map(|cause| json!({ "code": STATUS_ERROR, "message": cause.kind().as_str_name() }));
        room.send(json!({
            "traceId": hex::encode(&transaction.context.trace_id),
            "spanId": format!("{:016x}", rand::random_range(1..=u64::MAX)),
            "name": format!("coordinate {}", transaction.context.name),
            "startTimeUnixNano": unix_ns(transaction.context.began_at_ms),
            "endTimeUnixNano": unix_ns(state.now_ms),
            "attributes": attributes([("rescind.xid", &transaction.xid().to_string()), ("rescind.decision", decision)]),
            "events": steps.take(MAX_EVENTS).chain(decided).collect::<Value>(),
            "status": status.unwrap_or_else(|| json!({})),
        }));
    }
}
