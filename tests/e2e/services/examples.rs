//! The example programs, run as a person would run them, and the code that the docs quote from them.

use std::{fs, path::Path, process::Stdio};

use rescind_tests::{free_address, program};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use super::{layers::reqwest_builder, *};

/// The shop's four processes.
struct Shop {
    launcher: Child,
    url: String,
    http: reqwest::Client,
}

impl Shop {
    async fn start(command: &mut Command, http: reqwest::ClientBuilder) -> Self {
        command.args(["--listen", &free_address()]).stdout(Stdio::piped()).kill_on_drop(true);
        let mut launcher = command.spawn().unwrap();
        let mut lines = BufReader::new(launcher.stdout.as_mut().unwrap()).lines();
        let url = lines.next_line().await.unwrap().unwrap().strip_prefix("order").unwrap().trim().to_owned();
        Self { launcher, url, http: http.build().unwrap() }
    }

    async fn checkout(&self, customer: i64, item: i64, quantity: i64) -> (u16, Value) {
        let basket = json!({"customer": customer, "item": item, "quantity": quantity});
        let response = self.http.post(format!("{}/checkout", self.url)).json(&basket).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    /// Checkouts that commit, fail at each service and race, and then a graceful stop.
    async fn trade(mut self) {
        let (status, receipt) = self.checkout(1, 1, 2).await;
        assert_eq!((status, &receipt["paid"]), (200, &json!(60)), "{receipt}");
        assert_eq!(self.checkout(1, 2, 1).await, (402, json!({"error": "customer 1 can't pay 500"})));
        assert_eq!(self.checkout(2, 1, 9).await.0, 409);
        assert_eq!(self.checkout(2, 1, -1).await.0, 400);
        let race = futures_util::future::join_all((0..4).map(|_| self.checkout(2, 2, 1))).await;
        assert_eq!(race.iter().filter(|(status, _)| *status == 200).count(), 2, "{race:?}");

        let rows: Value = self.http.get(&self.url).send().await.unwrap().json().await.unwrap();
        let wanted = json!({"orders_by_item": {"1": 1, "2": 2}, "stock": {"1": 8, "2": 1}, "balances": {"1": 40, "2": 0}});
        assert_eq!(rows, wanted);

        drop(self.http);
        let id = self.launcher.id().unwrap().to_string();
        assert!(Command::new("kill").args(["-s", "TERM", &id]).status().await.unwrap().success());
        assert!(self.launcher.wait().await.unwrap().success());
    }
}

#[tokio::test]
async fn the_shop_s_services_start_with_one_command() {
    Shop::start(&mut program("shop-services").into(), reqwest_builder()).await.trade().await;
}

/// Three nodes made by `rescind init`, which ask every client for a token and a certificate.
fn secure_cluster(folder: &Path) -> (String, Vec<Child>) {
    let addresses = [(); 3].map(|()| free_address()).join(",");
    assert!(
        program("rescind").args(["init", &addresses, "--out"]).arg(folder).output().unwrap().status.success()
    );
    let serve = |id| {
        let mut command = Command::from(program("rescind"));
        command.args(["serve", "--mutual-tls", "--http", &free_address(), "--log", "error", "--config"]);
        command.arg(folder.join(format!("node{id}/rescind.toml"))).kill_on_drop(true).spawn().unwrap()
    };
    (addresses.clone(), (1..=3).map(serve).collect())
}

fn secure_client(addresses: &str, folder: &Path) -> rescind::Builder {
    let file = |name| folder.join("service").join(name);
    patient(addresses)
        .token_file(file("service-token"))
        .tls_ca(file("ca.pem"))
        .tls_identity(file("cert.pem"), file("key.pem"))
}

#[tokio::test]
async fn a_client_needs_the_right_authority_and_a_certificate() {
    let (folder, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (addresses, _nodes) = secure_cluster(folder.path());
    drop(secure_cluster(other.path()));
    let good = secure_client(&addresses, folder.path());
    good.clone().build().unwrap().transaction("empty", async { anyhow::Ok(()) }).await.unwrap();

    let theirs = |name| other.path().join("service").join(name);
    let bad = [
        good.clone().tls_ca(theirs("ca.pem")),
        good.clone().tls_identity(theirs("cert.pem"), theirs("key.pem")),
        good.plaintext(),
    ];
    for builder in bad {
        let rescind = builder.quorum_wait(std::time::Duration::from_secs(1)).build().unwrap();
        assert_eq!(rescind.begin("pay").await.unwrap_err().kind(), ErrorKind::Unavailable);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and MySQL, with TLS"]
async fn a_checkout_crosses_three_services_over_tls_on_postgres_and_on_mysql() {
    let folder = tempfile::tempdir().unwrap();
    let (addresses, _nodes) = secure_cluster(folder.path());
    let probe = secure_client(&addresses, folder.path()).build().unwrap();
    probe.transaction("empty", async { anyhow::Ok(()) }).await.unwrap();

    let mut command = Command::from(program("shop-services"));
    let mut databases = Vec::new();
    for (flag, engine) in
        [("--order-db", Engine::Postgres), ("--stock-db", Engine::MySql), ("--account-db", Engine::Postgres)]
    {
        let db = TestDb::empty(engine).await;
        let mut url = url::Url::parse(&db.url).unwrap();
        url.set_query(Some(engine.pick("sslmode=require", "ssl-mode=required", "")));
        command.args([flag, url.as_str()]);
        databases.push(db);
    }
    // A node's certificate names 127.0.0.1, so it will do for the services too.
    let files = [
        ("RESCIND_TOKEN_FILE", "service/service-token"),
        ("RESCIND_TLS_CA", "service/ca.pem"),
        ("RESCIND_CLIENT_CERT", "service/cert.pem"),
        ("RESCIND_CLIENT_KEY", "service/key.pem"),
        ("SHOP_TLS_CA", "service/ca.pem"),
        ("SHOP_TLS_CERT", "node1/cert.pem"),
        ("SHOP_TLS_KEY", "node1/key.pem"),
    ];
    command
        .env("RESCIND_COORDINATOR", &addresses)
        .envs(files.map(|(name, file)| (name, folder.path().join(file))));
    let authority =
        reqwest::Certificate::from_pem(&fs::read(folder.path().join("service/ca.pem")).unwrap()).unwrap();
    let shop = Shop::start(&mut command, reqwest_builder().tls_certs_only([authority])).await;
    assert!(shop.url.starts_with("https://"));
    shop.trade().await;

    assert_eq!(databases[0].number("select count(*) from purchases").await, 3);
    assert_eq!(databases[1].rows("select id, quantity from items order by id").await, "1 8, 2 1");
    assert_eq!(databases[2].rows("select id, balance from customers order by id").await, "1 40, 2 0");
    for db in &databases {
        assert_eq!(db.undo_records().await, 0, "the services drain as they stop");
    }
}

#[tokio::test]
async fn the_readme_s_example_prints_what_the_guide_says() {
    let (coordinator, folder) = (rescind_coordinator::embed().await.unwrap(), tempfile::tempdir().unwrap());
    let mut command = Command::from(program("readme"));
    let output = command
        .env("RESCIND_COORDINATOR", coordinator.address())
        .current_dir(&folder)
        .output()
        .await
        .unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert_eq!(
        printed,
        "committed: 9 left\nrolled back (not enough money): 9 left\n",
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(read("docs/guide.md").contains(&printed));
}

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

#[test]
fn the_readme_and_the_guide_quote_code_that_is_compiled() {
    let squeeze = |text: &str| text.split_whitespace().collect::<String>();
    let shop = ["order", "stock", "account"].map(|name| format!("examples/src/bin/shop-services/{name}.rs"));
    let others = [
        "examples/src/bin/readme.rs",
        "examples/src/bin/shop/till.rs",
        "tests/e2e/steps/endings.rs",
        "tests/e2e/services/own_tests.rs",
    ];
    let compiled: String =
        shop.iter().map(String::as_str).chain(others).map(|path| squeeze(&read(path))).collect();
    for page in ["README.md", "docs/guide.md", "docs/steps.md"] {
        let text = read(page);
        let blocks: Vec<_> =
            text.split("```rust\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
        assert!(!blocks.is_empty(), "{page} shows no code");
        for block in blocks {
            assert!(compiled.contains(&squeeze(block)), "{page} has code that no example has:\n{block}");
        }
    }
}
