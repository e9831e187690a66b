//! The gRPC port: the services' streams, the peers' streams, and health.

mod peer;
mod pulse;
mod session;

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
pub(crate) use pulse::Pulse;
use rescind_proto::{
    MAX_MESSAGE_BYTES, ServerMessage,
    coordinator_server::{self, CoordinatorServer},
};
pub(crate) use session::Outlet;
use tokio::net::TcpListener;
use tonic::{Request, Status, transport::server::TcpIncoming};
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::{
    leader::SessionId,
    node::{Envelope, Network},
    otlp::Exporter,
    security::{Security, Tokens},
    server::Handle,
    state::{State, Transaction},
};

const WINDOW_BYTES: u32 = 4 << 20;
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(2);
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn serve(listener: TcpListener, handle: Handle, security: Security) -> Result<()> {
    let mut server = tonic::transport::Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(2 * WINDOW_BYTES)
        .max_concurrent_streams(64)
        .http2_keepalive_interval(Some(KEEP_ALIVE_INTERVAL))
        .http2_keepalive_timeout(Some(KEEP_ALIVE_TIMEOUT));
    if let Some(tls) = &security.tls {
        server = server.tls_config(tls.grpc_server())?;
    }
    let (reporter, health) = tonic_health::server::health_reporter();
    let sessions = session::Sessions::new(handle.clone(), security.service_tokens);
    let serving = server
        .add_service(CoordinatorServer::new(sessions).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(peer::service(handle.clone(), security.peer_tokens))
        .add_service(health)
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)));
    tokio::select! {
        biased;
        () = report_health(handle, reporter) => Ok(()),
        served = serving => Ok(served?),
    }
}

/// The server as a whole is healthy while it knows of a leader; the Coordinator service, only on the leader.
async fn report_health(handle: Handle, reporter: HealthReporter) {
    let mut readiness = handle.readiness();
    loop {
        let node = *readiness.borrow_and_update();
        for (service, is_up) in [("", node.has_leader), (coordinator_server::SERVICE_NAME, node.is_serving)] {
            reporter
                .set_service_status(
                    service,
                    if is_up { ServingStatus::Serving } else { ServingStatus::NotServing },
                )
                .await;
        }
        if readiness.changed().await.is_err() {
            return;
        }
    }
}

/// The request's bearer token, if it is good for this role. With no tokens set, as on loopback, any is.
fn authenticate<T>(request: &Request<T>, tokens: &Tokens, role: &str) -> Result<String, Status> {
    let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
    let token = header.and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default();
    if tokens.is_empty() || tokens.accepts(token) {
        return Ok(token.to_owned());
    }
    Err(Status::unauthenticated(format!(
        "the {role} token is {}",
        if token.is_empty() { "missing" } else { "wrong" }
    )))
}

/// The node's way out: a bounded queue for each stream and each peer.
pub(crate) struct Sockets {
    sessions: HashMap<SessionId, Outlet, foldhash::fast::FixedState>,
    links: peer::Links,
    pub pulse: Pulse,
    exporter: Option<Exporter>,
    /// Set whenever something is queued.
    pub has_sent: bool,
}

impl Sockets {
    pub(crate) fn new(security: Security, exporter: Option<Exporter>) -> Self {
        Self {
            sessions: HashMap::default(),
            links: peer::Links::new(security),
            pulse: Pulse::new(),
            exporter,
            has_sent: false,
        }
    }

    pub(crate) fn open(&mut self, session: SessionId, outlet: Outlet) {
        self.sessions.insert(session, outlet);
    }

    pub(crate) fn is_open(&self, session: SessionId) -> bool {
        self.sessions.contains_key(&session)
    }
}

impl Network for Sockets {
    fn to_peer(&mut self, address: &str, envelope: Envelope) -> bool {
        self.has_sent = true;
        self.pulse.note_message(address, &envelope);
        self.links.send(address, envelope)
    }

    fn to_session(&mut self, session: SessionId, message: ServerMessage) {
        self.has_sent = true;
        if self.sessions.get(&session).is_some_and(|outlet| !outlet.send(message)) {
            self.close(session);
        }
    }

    fn close(&mut self, session: SessionId) {
        self.sessions.remove(&session);
    }

    fn trace(&mut self, state: &State, transaction: &Transaction) {
        if let Some(exporter) = &self.exporter {
            exporter.export(state, transaction);
        }
    }
}
