//! Passes a request on to the leader, with the caller's own token, which the leader checks again.

use std::time::Duration;

use axum::{
    body::{Body, Bytes},
    extract::{OriginalUri, Request, State},
    http::{StatusCode, header, request::Parts},
    middleware::Next,
    response::Response,
};
use tokio::time::{Instant, sleep};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::{
    Admin,
    error::{ApiError, Code},
};
use crate::{
    node::{Failure, View},
    security::{Tls, crypto_provider},
};

/// Marks a request that must go no further.
const FORWARDED: &str = "rescind-forwarded";
const MAX_BODY_BYTES: usize = 64 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a request waits for a leader, and for the old leader's answer once there is a new one.
const ELECTION_WAIT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(50);

/// A client that takes a token only where it is sent: through no proxy, and after no redirect.
pub fn client_builder() -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT);
    builder.no_proxy().redirect(reqwest::redirect::Policy::none())
}

/// Without TLS of its own, a node calls no other over TLS, and trusts no certificate.
pub fn client(tls: Option<&Tls>) -> anyhow::Result<reqwest::Client> {
    let builder = ClientConfig::builder_with_provider(crypto_provider().into());
    let distrustful =
        builder.with_safe_default_protocol_versions()?.with_root_certificates(RootCertStore::empty());
    let config = tls.map_or_else(|| distrustful.with_no_client_auth(), Tls::client_config);
    Ok(client_builder().tls_backend_preconfigured(config).build()?)
}

#[derive(PartialEq)]
enum Whereabouts {
    Here,
    At(String),
    /// The leader's HTTP port is not open to other hosts.
    Closed(u64),
    Unknown,
}

fn whereabouts(view: &View) -> Whereabouts {
    match view.raft.leader.filter(|&id| id != view.id && view.state.members.contains_key(&id)) {
        _ if view.leader.is_some() => Whereabouts::Here,
        Some(id) => view
            .leader_http_address()
            .map_or(Whereabouts::Closed(id), |address| Whereabouts::At(address.into())),
        None => Whereabouts::Unknown,
    }
}

pub async fn to_leader(
    State(admin): State<Admin>,
    OriginalUri(uri): OriginalUri,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (parts, body) = request.into_parts();
    let too_long = |_| {
        Code::Invalid.because(format!("the body is cut short, or over the limit of {MAX_BODY_BYTES} bytes"))
    };
    let body = axum::body::to_bytes(body, MAX_BODY_BYTES).await.map_err(too_long)?;
    let scheme = if admin.security.tls.is_some() { "https" } else { "http" };
    let path = uri.path_and_query().map_or("/", |path| path.as_str());
    let deadline = Instant::now() + ELECTION_WAIT;
    loop {
        let trouble = match admin.node.read(whereabouts).await? {
            Whereabouts::Here => break,
            Whereabouts::At(address) if !parts.headers.contains_key(FORWARDED) => {
                let answer = tokio::select! {
                    answer = relay(&admin, &parts, format!("{scheme}://{address}{path}"), body.clone()) => answer,
                    () = deposed(&admin, Whereabouts::At(address.clone())) => return Err(Failure::Unknown.into()),
                };
                match answer {
                    Ok(response) if response.status() == StatusCode::UNAUTHORIZED => {
                        return Err(Code::Forbidden.because(format!(
                            "the leader, at {address}, does not know this token: give every node the same RESCIND_ADMIN_TOKEN and RESCIND_VIEWER_TOKEN"
                        )));
                    }
                    Ok(response) => return Ok(response),
                    // An action that may have arrived is never sent twice.
                    Err(error) if !error.is_connect() && !parts.method.is_safe() => {
                        return Err(Failure::Unknown.into());
                    }
                    Err(_) => Code::NoQuorum.because(format!("the leader does not answer at {address}")),
                }
            }
            Whereabouts::Closed(id) => Code::NoQuorum
                .because(format!("node {id} leads, but serves HTTP only on its own loopback: ask it there")),
            Whereabouts::At(_) | Whereabouts::Unknown => Failure::NotLeader.into(),
        };
        if Instant::now() >= deadline {
            // What this node knows of the cluster is most wanted when there is no leader.
            if parts.uri.path() == "/cluster" {
                break;
            }
            return Err(trouble);
        }
        sleep(POLL).await;
    }
    Ok(next.run(Request::from_parts(parts, Body::from(body))).await)
}

async fn relay(admin: &Admin, parts: &Parts, url: String, body: Bytes) -> reqwest::Result<Response> {
    let mut request = admin.client.request(parts.method.clone(), url).header(FORWARDED, "1").body(body);
    for name in [header::AUTHORIZATION, header::CONTENT_TYPE] {
        if let Some(value) = parts.headers.get(&name) {
            request = request.header(name, value);
        }
    }
    let answer = request.send().await?;
    let (status, kind) = (answer.status(), answer.headers().get(header::CONTENT_TYPE).cloned());
    let mut response = Response::new(Body::from(answer.bytes().await?));
    *response.status_mut() = status;
    response.headers_mut().extend(kind.map(|kind| (header::CONTENT_TYPE, kind)));
    Ok(response)
}

/// A frozen leader never answers, and its connection never breaks.
async fn deposed(admin: &Admin, leader: Whereabouts) {
    loop {
        sleep(4 * POLL).await;
        if !admin.node.read(whereabouts).await.is_ok_and(|now| now == leader) {
            return sleep(ELECTION_WAIT).await;
        }
    }
}
