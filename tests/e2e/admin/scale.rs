//! The API with 100,000 open transactions, which come straight from the wire so as to need no database.

use std::time::Instant;

use rescind_proto::{
    ClientMessage, Context, Hello, LockSet, Register, WIRE_VERSION, Xid, client_message::Body,
    coordinator_client::CoordinatorClient, server_message,
};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::*;

const TRANSACTIONS: u64 = 100_000;
const IN_FLIGHT: u64 = 1000;

/// With `--nocapture` it prints how long each answer took.
#[tokio::test]
async fn answers_stay_small_and_exact_with_100_000_transactions() {
    let cluster = Cluster::start_with(1, &[("RESCIND_LEASE_TIMEOUT", "10min")]).await;
    cluster.leader().await;
    let (requests, stream) = tokio::sync::mpsc::unbounded_channel();
    let send = |id, body| requests.send(ClientMessage { id, body: Some(body) }).unwrap();
    send(0, Body::Hello(Hello { wire_version: WIRE_VERSION, service: "load".into(), lease: None }));
    let mut client = CoordinatorClient::connect(format!("http://{}", cluster.address(0))).await.unwrap();
    let mut answers = client.session(UnboundedReceiverStream::new(stream)).await.unwrap().into_inner();
    let mut next = async || answers.message().await.unwrap().unwrap().body.unwrap();
    let server_message::Body::Welcome(welcome) = next().await else { panic!("no welcome") };
    let lease = welcome.lease.unwrap();
    let xid = |sequence| Xid { lease: lease.id, sequence, deadline_at_ms: welcome.now_ms + 3_600_000 };
    for n in 0..TRANSACTIONS + IN_FLIGHT {
        if n < TRANSACTIONS {
            let name = format!("job-{}", n % 10);
            let mut context =
                Context { xid: Some(xid(n)), name, began_at_ms: welcome.now_ms, ..Context::default() };
            context.seal(&lease.secret);
            let locks = vec![LockSet {
                table: format!("t{}", n % 4),
                keys: vec![2 * n, 2 * n + 1],
                ..LockSet::default()
            }];
            send(
                n + 1,
                Body::Register(Register {
                    context: Some(context),
                    database: "db".into(),
                    locks,
                    branch: None,
                }),
            );
        }
        if n >= IN_FLIGHT {
            let answer = next().await;
            assert!(matches!(answer, server_message::Body::Done(_)), "{answer:?}");
        }
    }

    let api = Api::new(cluster.http_address(0), ADMIN_TOKEN);
    let last = xid(TRANSACTIONS - 1).to_string();
    for (path, pointer, expected) in [
        ("overview", "/counts/open", json!(100_000)),
        ("databases", "/items/0/locks", json!(200_000)),
        ("transactions", "/total", json!(100_000)),
        ("transactions?offset=99999", "/items/0/xid", json!(last)),
        ("transactions?name=JOB-7", "/total", json!(10_000)),
        (&format!("transactions?id={last}"), "/total", json!(1)),
        (&format!("transactions/{last}"), "/locks", json!(2)),
        ("locks", "/total", json!(200_000)),
        ("locks?table=t3&offset=49999", "/items/0/holders/0/xid", json!(last)),
    ] {
        let started = Instant::now();
        let answer = api.get(path).await;
        println!("{:>10.1?}  {path}", started.elapsed());
        assert_eq!(answer.pointer(pointer), Some(&expected), "{path}");
        assert!(answer.to_string().len() < 32 << 10, "{path}");
    }
    assert_eq!(api.get("transactions?limit=100000").await["items"].as_array().unwrap().len(), 1000);
}
