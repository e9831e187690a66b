//! The doom rules, over real HTTP and gRPC connections.

use std::sync::Arc;

use axum::{
    Router,
    extract::{Path, State},
    http::{HeaderMap, Request, StatusCode},
    response::{IntoResponse, Redirect, Response},
    routing::any,
};
use rescind::{CONTEXT_HEADER, HttpClient, HttpError, Outcome, Propagate, PropagateLayer};
use tokio::{net::TcpListener, sync::Notify};
use tower::{Layer, ServiceExt};

use super::*;

/// An initiator, and a participant behind the server layer whose paths say how it behaves.
pub(super) struct Pair {
    pub here: Bank,
    pub there: Bank,
    pub url: String,
    pub http: HttpClient,
    wrote: Arc<Notify>,
    _coordinator: Embedded,
}

impl Pair {
    pub async fn start() -> Self {
        let (coordinator, here) = Bank::embedded().await;
        let there = Bank::at(coordinator.address()).await;
        let wrote = Arc::new(Notify::new());
        let joined = Router::new().route("/{how}", any(handle)).layer(there.rescind.layer());
        let bare = Router::new()
            .route("/bare/echo", any(async |headers: HeaderMap| format!("{headers:?}")))
            .route("/bare/gateway-timeout", any(StatusCode::GATEWAY_TIMEOUT));
        let url = serve(joined.with_state((there.pool.clone(), wrote.clone())).merge(bare)).await;
        Self { here, there, http: client(&url), url, wrote, _coordinator: coordinator }
    }

    pub async fn call(&self, path: &str) -> Result<reqwest::Response, HttpError> {
        self.http.send(self.http.plain().post(format!("{}/{path}", self.url))).await
    }

    /// Writes here, makes the call, ignores how that went, and tries to commit.
    async fn careless(&self, call: impl Future) -> Result<()> {
        let work = async {
            self.here.add(1, -5).await?;
            call.await;
            Ok(())
        };
        self.here.rescind.transaction("pay", work).await
    }

    async fn assert_rolled_back(&self, result: Result<()>, cause: &str) {
        let error = error_of(result);
        assert!(error.kind() == ErrorKind::RolledBack && error.to_string().contains(cause), "{error}");
        self.here.settles_at(UNTOUCHED).await;
        self.there.settles_at(UNTOUCHED).await;
    }

    async fn call_with(&self, context: &str) -> reqwest::Response {
        self.http
            .plain()
            .post(format!("{}/write", self.url))
            .header(CONTEXT_HEADER, context)
            .send()
            .await
            .unwrap()
    }
}

async fn handle(
    State((pool, wrote)): State<(SqlitePool, Arc<Notify>)>,
    Path(how): Path<String>,
    headers: HeaderMap,
) -> Response {
    assert!(!headers.contains_key(CONTEXT_HEADER), "a handler could log it");
    match how.as_str() {
        "decline" => return StatusCode::PAYMENT_REQUIRED.into_response(),
        "write-in-a-task" => {
            rescind::spawn(async move {
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
                add(&pool, 1, 5).await
            });
            return StatusCode::ACCEPTED.into_response();
        }
        _ => {}
    }
    if let Err(error) = add(&pool, 1, 5).await {
        return (StatusCode::CONFLICT, format!("{:?}", kind_of::<()>(Err(error)))).into_response();
    }
    wrote.notify_one();
    match how.as_str() {
        "write-then-500" => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        "write-then-grpc-error" => tonic::Status::aborted("no").into_http::<axum::body::Body>(),
        "write-then-panic" => panic!("on purpose"),
        "write-then-hang" => std::future::pending().await,
        _ => format!("{:?}", headers.get("traceparent")).into_response(),
    }
}

async fn serve(router: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

pub(super) fn reqwest_builder() -> reqwest::ClientBuilder {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it needs only a C compiler")]
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().no_proxy().tls_certs_only([])
}

fn client(service: &str) -> HttpClient {
    HttpClient::new(reqwest_builder(), [service]).unwrap()
}

#[tokio::test]
async fn a_participant_commits_and_rolls_back_with_its_caller() {
    let pair = Pair::start().await;
    let transaction = pair.here.rescind.begin("pay").await.unwrap();
    assert_eq!(transaction.scope(pair.call("write")).await.unwrap().status(), StatusCode::OK);
    assert_eq!(pair.there.balances().await, "105, 100");
    transaction.rollback().await.unwrap();
    assert_eq!(pair.there.balances().await, UNTOUCHED);

    pair.careless(pair.call("write")).await.unwrap();
    pair.here.settles_at("95, 100").await;
    pair.there.settles_at("105, 100").await;
}

#[tokio::test]
async fn a_handler_that_wrote_and_failed_dooms_a_caller_that_ignores_it() {
    let pair = Pair::start().await;
    for path in ["write-then-500", "write-then-grpc-error"] {
        pair.assert_rolled_back(pair.careless(pair.call(path)).await, "wrote and then failed").await;
    }
}

#[tokio::test]
async fn a_handler_that_failed_without_writing_leaves_the_choice_to_its_caller() {
    let pair = Pair::start().await;
    pair.careless(pair.call("decline")).await.unwrap();
    assert_eq!(pair.here.balances().await, "95, 100");
}

#[tokio::test]
async fn a_handler_that_panics_dooms_the_transaction_by_itself() {
    let pair = Pair::start().await;
    let transaction = pair.here.rescind.begin("pay").await.unwrap();
    let uncounted = pair.http.plain().post(format!("{}/write-then-panic", pair.url));
    uncounted.header(CONTEXT_HEADER, transaction.context()).send().await.unwrap_err();
    let doomed = async || pair.here.rescind.outcome(transaction.xid()).await.unwrap() == Outcome::RolledBack;
    eventually("it is rolled back", doomed).await;
    pair.assert_rolled_back(transaction.commit().await.map_err(Into::into), "panicked").await;
}

#[tokio::test]
async fn a_call_with_no_reply_dooms_the_transaction() {
    let pair = Pair::start().await;
    let gives_up = async {
        tokio::select! {
            _ = pair.call("write-then-hang") => panic!("it replied"),
            () = pair.wrote.notified() => {}
        }
    };
    // The dropped handler's doom may reach the coordinator first.
    pair.assert_rolled_back(pair.careless(gives_up).await, "").await;
    pair.assert_rolled_back(pair.careless(pair.call("bare/gateway-timeout")).await, "no reply").await;
}

#[tokio::test]
async fn a_reply_waits_for_the_handler_s_tasks() {
    let pair = Pair::start().await;
    pair.careless(pair.call("write-in-a-task")).await.unwrap();
    assert_eq!(pair.there.balances().await, "105, 100");
}

#[tokio::test]
async fn a_nested_transaction_answers_for_what_its_calls_wrote() {
    let pair = Pair::start().await;
    let inner = pair.here.rescind.transaction::<(), anyhow::Error>("inner", async {
        pair.call("write").await?;
        anyhow::bail!("ignored")
    });
    pair.assert_rolled_back(pair.careless(inner).await, "a nested transaction").await;
}

#[tokio::test]
async fn a_grpc_channel_follows_the_same_rules() {
    let pair = Pair::start().await;
    let channel = tonic::transport::Endpoint::from_shared(pair.url.clone()).unwrap().connect_lazy();
    let call = |path| {
        Propagate::channel(channel.clone()).oneshot(Request::post(path).body(Default::default()).unwrap())
    };
    pair.assert_rolled_back(pair.careless(call("/write-then-grpc-error")).await, "wrote and then failed")
        .await;
    pair.careless(call("/write")).await.unwrap();
    assert_eq!(pair.there.balances().await, "105, 100");
}

#[tokio::test]
async fn late_altered_malformed_and_missing_contexts_write_nothing() {
    let pair = Pair::start().await;
    let (committed, rolled_back) =
        (pair.here.rescind.begin("a").await.unwrap(), pair.here.rescind.begin("b").await.unwrap());
    let contexts = [committed.context(), rolled_back.context()];
    committed.commit().await.unwrap();
    rolled_back.rollback().await.unwrap();
    let open = pair.here.rescind.begin("open").await.unwrap();
    let mut altered = open.context();
    let in_the_tag = altered.len() - 5;
    altered.replace_range(
        in_the_tag..=in_the_tag,
        if &altered[in_the_tag..=in_the_tag] == "A" { "B" } else { "A" },
    );

    for (context, kind) in
        [(&contexts[0], "TooLate"), (&contexts[1], "RolledBack"), (&altered, "InvalidContext")]
    {
        assert_eq!(pair.call_with(context).await.text().await.unwrap(), kind);
    }
    for malformed in ["", "nonsense", &"A".repeat(10_000)] {
        assert_eq!(pair.call_with(malformed).await.status(), StatusCode::BAD_REQUEST);
    }
    let grpc =
        pair.http.plain().post(format!("{}/write", pair.url)).header("content-type", "application/grpc");
    assert_eq!(grpc.header(CONTEXT_HEADER, "nonsense").send().await.unwrap().headers()["grpc-status"], "3");
    assert_eq!(pair.call("write").await.unwrap().text().await.unwrap(), "NoTransaction");
    assert_eq!(pair.there.balances().await, UNTOUCHED);

    // Nor can an altered context doom the transaction that it was made from.
    let doom = pair.there.rescind.join(&altered).unwrap().doom("mischief").await;
    assert_eq!(doom.unwrap_err().kind(), ErrorKind::InvalidContext);
    open.commit().await.unwrap();
}

#[tokio::test]
async fn the_context_goes_only_to_named_services_even_by_redirect() {
    let pair = Pair::start().await;
    let echo = format!("{}/bare/echo", pair.url);
    let to_echo = Redirect::temporary(&echo);
    let redirector = serve(Router::new().route("/", any(async move || to_echo))).await;
    let other = client(&redirector);
    let through_tower =
        PropagateLayer::to([&redirector]).unwrap().layer(tower::service_fn(async |request: Request<()>| {
            anyhow::Ok(axum::http::Response::new(request.headers().contains_key(CONTEXT_HEADER)))
        }));
    let carried = async |url: &str| {
        through_tower.clone().oneshot(Request::get(url).body(()).unwrap()).await.unwrap().into_body()
    };
    let work = async {
        assert!(pair.call("bare/echo").await.unwrap().text().await.unwrap().contains(CONTEXT_HEADER));
        assert!(
            !other
                .send(other.plain().get(&echo))
                .await
                .unwrap()
                .text()
                .await
                .unwrap()
                .contains(CONTEXT_HEADER)
        );
        assert!(carried(&redirector).await && !carried(&echo).await);
        assert_eq!(
            other.send(other.plain().get(&redirector)).await.unwrap().status(),
            StatusCode::TEMPORARY_REDIRECT
        );
    };
    let transaction = pair.here.rescind.begin("pay").await.unwrap();
    transaction.scope(work).await;
}
