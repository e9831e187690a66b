//! Where settings come from, and the health and trace exports that they turn on.

use std::{fs, net::TcpStream};

use axum::{Json, Router, routing::post};
use rescind_tests::{Cluster, eventually, free_address, program};
use serde_json::Value;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{
    Process, Site, assert_refused,
    wire::{Access, Client},
};

#[tokio::test]
async fn flags_beat_variables_which_beat_the_file() {
    let site = Site::new();
    let [in_file, in_variable] = [free_address(), free_address()];
    fs::create_dir(site.path("etc")).unwrap();
    let text = format!(
        "\u{feff}listen = '{in_file}'\r\nhttp = '{in_file}'\r\ndata-dir = 'here'\r\nid = 7\r\njoin = false\r\ntoken = ['one', 'two']\r\n"
    );
    fs::write(site.path("etc/rescind.toml"), text).unwrap();
    let mut command = program("rescind");
    command.current_dir(site.path("")).args([
        "serve",
        "--config",
        "etc/rescind.toml",
        "--listen",
        &site.address,
    ]);
    let node =
        Process::start(command.env("RESCIND_LISTEN", in_variable).env("RESCIND_HTTP", &site.http)).await;

    Client::connect(&site.address, Access::token("two")).await;
    assert!(TcpStream::connect(&site.http).is_ok());
    assert!(fs::read_to_string(site.path("etc/here/node.toml")).unwrap().contains("node = 7"));
    let made = fs::read_to_string(site.path("etc/here/admin-token")).unwrap();
    assert!(made.len() > 32 && !node.log().contains(made.trim()));
}

#[tokio::test]
async fn a_bad_file_is_refused_with_the_key_or_the_line_and_no_secret() {
    let site = Site::new();
    for (text, words) in [
        ("lisen = 'x'", "unknown key \"lisen\""),
        ("data_dir = 'x'", "unknown key \"data_dir\""),
        ("[tls]\ncert = 'x'", "unknown key \"tls\""),
        ("id = 'seven'", "--id"),
        ("id = [1]", "id cannot be a TOML array"),
        ("peers = ['1=nowhere']", "HOST:PORT"),
        ("mutual-tls = true", "--tls-cert"),
        ("election-timeout = '1ms'", "election-timeout must be"),
        ("otlp-endpoint = 'localhost:4318'", "otlp-endpoint must"),
        ("id = 1\ntoken = \"hunter2", "line 2"),
    ] {
        fs::write(site.path("bad.toml"), text).unwrap();
        let log = assert_refused(&mut site.serve(&["--config", "bad.toml"]), &[words]).await;
        assert!(!log.contains("hunter2") && !log.contains("panicked"), "{log}");
    }
    assert!(!site.path("data").exists());
}

#[tokio::test]
async fn peers_that_make_no_cluster_are_refused() {
    let site = Site::new();
    let (own, other) = (&site.address, free_address());
    for (peers, words) in [
        (format!("2={own},3={other}"), "must name this node"),
        (format!("1={own},1={other}"), "an id twice"),
        (format!("1={own},2={own}"), "an address twice"),
    ] {
        assert_refused(&mut site.serve(&["--peers", &peers]), &[words]).await;
    }
}

#[tokio::test]
async fn the_documented_settings_are_the_real_ones() {
    let help = super::run(program("rescind").args(["serve", "--help"])).await;
    let manual = include_str!("../../../docs/configuration.md");
    let flags = help.lines().filter_map(|line| line.trim().strip_prefix("--")?.split(' ').next());
    let documented = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split('|').next());
    let mut documented: Vec<&str> =
        documented.flat_map(|cell| cell.split(['`', ',', ' '])).filter(|key| !key.is_empty()).collect();
    let mut flags: Vec<&str> = flags.collect();
    flags.sort_unstable();
    documented.sort_unstable();
    assert_eq!(flags, documented);
    assert!(
        flags.iter().all(|flag| help.contains(&format!("RESCIND_{}", flag.to_uppercase().replace('-', "_"))))
    );
}

async fn health(address: &str, service: &str) -> ServingStatus {
    let (channel, request) =
        Access::default().grpc(address, HealthCheckRequest { service: service.into() }).await.unwrap();
    HealthClient::new(channel).check(request).await.unwrap().into_inner().status()
}

#[tokio::test]
async fn grpc_health_follows_the_quorum_and_names_the_leader() {
    let mut cluster = Cluster::start(3).await;
    let leader = cluster.leader().await;
    let follower = (leader + 1) % 3;
    let is = async |address: &str, service, status| {
        eventually("health", async || health(address, service).await == status).await
    };
    is(cluster.address(follower), "", ServingStatus::Serving).await;
    is(cluster.address(follower), "rescind.v1.Coordinator", ServingStatus::NotServing).await;
    is(cluster.address(leader), "rescind.v1.Coordinator", ServingStatus::Serving).await;
    (0..3).filter(|&node| node != follower).for_each(|node| cluster.kill(node));
    is(cluster.address(follower), "", ServingStatus::NotServing).await;
}

#[tokio::test]
async fn a_traced_transaction_is_exported_to_the_collector() {
    let (exports, mut exported) = tokio::sync::mpsc::unbounded_channel();
    let collector = Router::new()
        .route("/v1/traces", post(async move |Json(body): Json<Value>| exports.send(body).unwrap()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, collector).into_future());

    let site = Site::new();
    let _node = Process::start(&mut site.serve(&["--otlp-endpoint", &endpoint])).await;
    let context = Client::connect(&site.address, Access::default()).await.transact([1]).await;
    let body = tokio::time::timeout(rescind_tests::PATIENCE, exported.recv()).await.unwrap().unwrap();
    let span = &body["resourceSpans"][0]["scopeSpans"][0]["spans"][0];
    assert_eq!(span["traceId"], hex::encode(&context.trace_id));
    assert_eq!(span["attributes"][0]["value"]["stringValue"], context.xid.unwrap().to_string());
    let events: Vec<&Value> = span["events"].as_array().unwrap().iter().map(|event| &event["name"]).collect();
    assert_eq!(events, ["branch", "commit"]);
}
