//! The admin API, the CLI, the metrics and the dashboard, on real nodes and real databases.

mod access;
mod api;
mod browser;
mod cli;
mod metrics;
mod scale;
mod steps;

use std::{process::Stdio, time::Duration};

use reqwest::{Method, RequestBuilder, StatusCode};
use rescind_tests::{ADMIN_TOKEN, Cluster, Engine, PATIENCE, Shell, TestDb, eventually, program};
use serde_json::{Value, json};

const VIEWER_TOKEN: &str = "test-viewer-token-0123456789abcdef012345678";

/// A key that nothing else spells, so that it can be looked for where it must not be.
const SKU: &str = "sku-7731";

/// One node's HTTP port, with one token.
struct Api {
    address: String,
    token: String,
    client: reqwest::Client,
}

impl Api {
    fn new(address: &str, token: &str) -> Self {
        #[expect(deprecated, reason = "reqwest needs some provider, and these tests use no TLS")]
        let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
        let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).tls_certs_only([]);
        Self { address: address.into(), token: token.into(), client: client.build().unwrap() }
    }

    fn bare(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.address))
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.bare(method, &format!("/api/v1/{path}")).bearer_auth(&self.token)
    }

    async fn try_get(&self, path: &str) -> (StatusCode, Value) {
        answer(self.request(Method::GET, path)).await
    }

    /// Waits out an election.
    async fn get(&self, path: &str) -> Value {
        let mut last = (StatusCode::OK, Value::Null);
        eventually("there is a leader", async || {
            last = self.try_get(path).await;
            last.0 != StatusCode::SERVICE_UNAVAILABLE
        })
        .await;
        assert_eq!(last.0, StatusCode::OK, "{path}: {}", last.1);
        last.1
    }

    async fn try_post(&self, path: &str, body: Value) -> (StatusCode, Value) {
        answer(self.request(Method::POST, path).json(&body)).await
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        let (status, answer) = self.try_post(path, body).await;
        assert_eq!(status, StatusCode::OK, "{path}: {answer}");
        answer
    }

    /// Polls until the value at a JSON pointer is as wanted, and returns the whole answer.
    async fn until(&self, path: &str, pointer: &str, wanted: impl Into<Value>) -> Value {
        let (wanted, mut last) = (wanted.into(), Value::Null);
        eventually(&format!("{pointer} of {path} is {wanted}"), async || {
            last = self.try_get(path).await.1;
            last.pointer(pointer) == Some(&wanted)
        })
        .await;
        last
    }
}

async fn answer(request: RequestBuilder) -> (StatusCode, Value) {
    let response = request.send().await.unwrap();
    (response.status(), response.json().await.expect("every answer of the API is JSON"))
}

fn why() -> Value {
    json!({"reason": "a test"})
}

/// A cluster, and a database whose row `SKU` has 10 in stock, and `sku-2` to `sku-4` 20 to 40.
struct Site {
    cluster: Cluster,
    db: TestDb,
    admin: Api,
    viewer: Api,
}

impl Site {
    async fn new(nodes: usize, engine: Engine) -> Self {
        let setup = [
            "create table stock (sku varchar(20) primary key, qty integer not null, note varchar(200))"
                .to_owned(),
            format!(
                "insert into stock values ('{SKU}', 10, 'old'), ('sku-2', 20, 'old'), ('sku-3', 30, 'old'), ('sku-4', 40, 'old')"
            ),
        ];
        Self::on(nodes, TestDb::new(engine, &setup).await).await
    }

    async fn on(nodes: usize, db: TestDb) -> Self {
        let cluster = Cluster::start_with(nodes, &[("RESCIND_VIEWER_TOKEN", VIEWER_TOKEN)]).await;
        // A follower if there is one, so that every request is forwarded.
        let address = cluster.http_address((cluster.leader().await + 1) % nodes);
        Self { admin: Api::new(address, ADMIN_TOKEN), viewer: Api::new(address, VIEWER_TOKEN), cluster, db }
    }

    async fn service(&self) -> Shell {
        Shell::start(&self.cluster.addresses(), &self.db.url, &[]).await
    }

    /// Begins a transaction that takes one from stock, and writes a note.
    async fn open(&self, service: &mut Shell, sku: &str) -> String {
        let xid = service.begin().await["xid"].as_str().unwrap().to_owned();
        service.sql(&format!("update stock set qty = qty - 1, note = 'new' where sku = '{sku}'")).await;
        xid
    }

    /// Rolls such a transaction back after an outside writer has set the stock to 99.
    async fn stopped(&self, service: &mut Shell, sku: &str) -> String {
        let xid = self.open(service, sku).await;
        self.db.run(&format!("update stock set qty = 99 where sku = '{sku}'")).await;
        assert_eq!(service.try_op("rollback").await.unwrap_err().kind, "dirty_write");
        xid
    }

    async fn row(&self, sku: &str) -> String {
        self.db.rows(&format!("select qty, note from stock where sku = '{sku}'")).await
    }

    /// Runs `rescind`, and gives what it printed: `Ok` from stdout, or on failure `Err` from stderr.
    async fn cli_as(&self, token: &str, arguments: &[&str]) -> Result<String, String> {
        let mut command = tokio::process::Command::from(program("rescind"));
        command.args(arguments).args(["--http", &self.admin.address]).env("RESCIND_ADMIN_TOKEN", token);
        let output = command.stdin(Stdio::null()).output().await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    async fn cli(&self, line: &str) -> Result<String, String> {
        self.cli_as(ADMIN_TOKEN, &line.split(' ').collect::<Vec<_>>()).await
    }

    /// A service that waits for as long as it takes for the row, which must be locked.
    async fn queue_for(&self, sku: &str) -> tokio::task::JoinHandle<()> {
        let rescind = rescind::Rescind::builder(self.cluster.addresses())
            .service("queuer")
            .lock_wait(PATIENCE)
            .build()
            .unwrap();
        let pool = rescind.wrap(self.db.pool::<sqlx::Sqlite>().await);
        let sku = sku.to_owned();
        let task = tokio::spawn(async move {
            let options =
                rescind::TransactionOptions::new("restock").timeout(PATIENCE + Duration::from_secs(60));
            let restock =
                sqlx::query("update stock set qty = qty + 100 where sku = ?").bind(sku).execute(&pool);
            rescind.transaction(options, restock).await.unwrap();
        });
        self.admin.until("overview", "/counts/waiters", 1).await;
        task
    }
}
