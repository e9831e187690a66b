//! Spans and trace context. Each test has one thread, so its subscriber sees all of its services.

use std::{io, sync::Arc};

use opentelemetry::trace::{TraceContextExt, TracerProvider};
use parking_lot::Mutex;
use tracing::Instrument;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{fmt::format::FmtSpan, prelude::*};

use super::{layers::Pair, *};

const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// While only one subscriber exists, a span first met on a thread without it is cached as never wanted.
fn install(subscriber: impl tracing::Subscriber + Send + Sync) -> impl Sized {
    let second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    (second, tracing::subscriber::set_default(subscriber))
}

#[tokio::test]
async fn spans_carry_the_ids_and_no_log_holds_a_secret() {
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_span_events(FmtSpan::NEW);
    let _installed = install(
        subscriber.with_max_level(tracing::Level::TRACE).with_writer(move || writer.clone()).finish(),
    );

    let pair = Pair::start().await;
    let traceparent = format!("00-{TRACE_ID}-b7ad6b7169203331-01");
    let options = rescind::TransactionOptions::new("pay").traceparent(&traceparent);
    let (first, second) =
        (pair.here.rescind.begin_with(options).await.unwrap(), pair.here.rescind.begin("b").await.unwrap());
    let (xids, context) = ([first.xid(), second.xid()], first.context());
    first.scope(pair.here.add(1, 987_654_321)).await.unwrap();
    let seen_there = first.scope(pair.call("write")).await.unwrap().text().await.unwrap();
    assert!(seen_there.contains(TRACE_ID), "{seen_there}");
    let builder = Rescind::builder("127.0.0.1:1").token("hunter2");
    let joined = pair.here.rescind.join(&context).unwrap();
    tracing::info!(
        "{builder:?} {:?} {first:?} {joined:?} {:?} {:?}",
        builder.clone().build(),
        pair.http,
        pair.here.pool
    );

    let text = || String::from_utf8(log.0.lock().clone()).unwrap();
    let waits = async {
        eventually("the second waits", async || text().contains("rescind.lock_wait")).await;
        first.rollback().await.unwrap();
    };
    tokio::join!(second.scope(pair.here.add(1, 1)), waits).0.unwrap();

    let text = text();
    for span in ["transaction", "participant", "branch", "undo"] {
        assert!(text.contains(&format!("rescind.{span}{{xid={}", xids[0])), "no {span} span");
    }
    assert!(text.contains(&format!("rescind.lock_wait{{xid={}", xids[1])));
    assert!(text.contains(&format!("rescind.undo{{xid={} trace_id=\"{TRACE_ID}\"", xids[0])));
    for secret in [&context, "hunter2", "987654321", "987654421", &pair.here.db.url] {
        assert_eq!(text.lines().find(|line| line.contains(secret)), None);
    }
}

#[tokio::test]
async fn the_opentelemetry_trace_in_hand_crosses_services() {
    let provider = opentelemetry_sdk::trace::SdkTracerProvider::builder().build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let _installed = install(tracing_subscriber::registry().with(layer));

    let pair = Pair::start().await;
    let request = tracing::info_span!("request");
    let trace_id = request.context().span().span_context().trace_id().to_string();
    let pay =
        pair.here.rescind.transaction("pay", async { anyhow::Ok(pair.call("write").await?.text().await?) });
    let seen_there = pay.instrument(request).await.unwrap();
    assert!(seen_there.contains(&trace_id), "{seen_there} lacks {trace_id}");
}
