//! The HTTP port: the dashboard, the JSON API behind it, metrics and health probes.
//!
//! Any node takes a request and checks its token, and the leader answers it. Reads come from the leader's
//! memory with no round of raft, so a leader that has just been cut off may show a few seconds' old state.
//! Actions go through the log. Row values pass through from a service to an admin, and are never kept.

mod access;
mod act;
mod assets;
pub mod error;
mod forward;
mod history;
mod metrics;
pub mod model;
mod read;
mod view;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    middleware,
    response::IntoResponse,
    routing::{get, post},
};
use error::{ApiError, Code};
pub use forward::client_builder;
use history::History;
use parking_lot::Mutex;
use view::View;

use crate::{node::Failure, security::Security, server::Handle};

type Answer<T> = Result<Json<T>, ApiError>;

#[derive(Clone)]
struct Admin {
    node: Handle,
    security: Security,
    history: Arc<Mutex<History>>,
    client: reqwest::Client,
}

impl Admin {
    /// Fails unless this node leads.
    async fn look<T: Send + 'static>(
        &self,
        role: model::Role,
        look: impl FnOnce(&View) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let seen =
            self.node.read(move |node| Some(look(&View::new(node.state, node.leader?, node.now_ms, role))));
        Ok(seen.await?.ok_or(Failure::NotLeader)?)
    }
}

/// Also starts the charts' sampler, which ends with the node.
pub fn router(node: Handle, security: Security) -> anyhow::Result<Router> {
    let client = forward::client(security.tls.as_ref())?;
    let admin = Admin { node, security, history: Arc::default(), client };
    tokio::spawn(history::sample(admin.node.clone(), admin.history.clone()));
    let api = Router::new()
        .route("/overview", get(read::overview))
        .route("/transactions", get(read::transactions))
        .route("/transactions/{xid}", get(read::transaction))
        .route("/transactions/{xid}/undo", get(read::undo))
        .route("/transactions/{xid}/rollback", post(act::roll_back))
        .route("/transactions/{xid}/retry", post(act::retry))
        .route("/transactions/{xid}/skip", post(act::skip))
        .route("/transactions/{xid}/resolve", post(act::resolve))
        .route("/transactions/{xid}/commit", post(act::commit))
        .route("/locks", get(read::locks))
        .route("/databases", get(read::databases))
        .route("/databases/{name}/abandon", post(act::abandon))
        .route("/audit", get(read::audit))
        .route("/cluster", get(read::cluster))
        .route("/cluster/nodes", post(act::add_node))
        .route("/cluster/nodes/{id}/remove", post(act::remove_node))
        .route("/cluster/leader", post(act::move_leader))
        .route("/cluster/backup", post(act::back_up))
        .route_layer(middleware::from_fn_with_state(admin.clone(), forward::to_leader))
        .route("/session", get(read::session))
        .method_not_allowed_fallback(async || Code::NotFound.because("that path takes no such method"))
        .fallback(async || Code::NotFound.because("the API has no such path"))
        .layer(middleware::from_fn_with_state(admin.clone(), access::authenticate));
    let router = assets::routes()
        .nest("/api/v1", api)
        .route("/metrics", get(scrape))
        .route("/livez", get(live))
        .route("/readyz", get(ready))
        .layer(middleware::map_response(access::harden));
    Ok(router.with_state(admin))
}

async fn scrape(State(admin): State<Admin>) -> Result<impl IntoResponse, ApiError> {
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], admin.node.read(metrics::render).await?))
}

/// Goes through the node's thread, so that one stuck on its disk does not pass.
async fn live(State(admin): State<Admin>) -> Result<&'static str, ApiError> {
    Ok(admin.node.read(|_| "ok\n").await?)
}

async fn ready(State(admin): State<Admin>) -> (StatusCode, &'static str) {
    match admin.node.readiness().borrow().has_leader {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "this node knows of no leader\n"),
    }
}
