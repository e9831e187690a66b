//! Delays, failed deliveries, and what an admin does about the messages that were given up.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use rescind::{Delivery, Message};
use rescind_tests::{Cluster, Engine, eventually, on_every_engine, run_program};
use serde_json::{Value, json};
use sqlx::Sqlite;

use super::{A_DAY, Seen, TOPIC, left, news};
use crate::service::{Db, Service, client};

on_every_engine!(a_schedule_ends_and_an_admin_resends_while_the_others_flow<DB>);

const BRIEFLY: Duration = Duration::from_millis(20);

async fn a_schedule_ends_and_an_admin_resends_while_the_others_flow<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let Service { pool, db, .. } = Service::<DB>::start(engine, client(&cluster)).await;
    let (pool, seen, mended) = (pool.allow_lone_writes(), Seen::default(), Arc::new(AtomicBool::new(false)));
    let shared = (seen.clone(), mended.clone());
    let handler = move |delivery: Delivery| {
        let (payload, attempt) = (delivery.payload.clone(), delivery.attempt);
        let mended = shared.1.load(Ordering::SeqCst);
        shared.0.0.lock().push(delivery);
        async move {
            match &*payload {
                b"fails" if !mended => Err(anyhow!("503 \0\u{1b}{}", "é".repeat(900))).context("no luck"),
                b"panics" => panic!("on purpose"),
                b"hangs" => std::future::pending().await,
                b"recovers" if attempt == 1 => Err(anyhow!("not yet")),
                _ => Ok(()),
            }
        }
    };
    pool.relay(TOPIC).poll_every(A_DAY).timeout(A_DAY).spawn(handler).unwrap();

    let sent = Instant::now();
    pool.send(news("soon").after(Duration::from_millis(300))).await.unwrap();
    seen.expect(&["soon"]).await;
    assert!(sent.elapsed() >= Duration::from_millis(299));

    pool.send(news("tomorrow").after(A_DAY)).await.unwrap();
    pool.send(news("hangs")).await.unwrap();
    let fails = pool.send(news("fails").retries([BRIEFLY; 2])).await.unwrap();
    let panics = pool.send(news("panics").retries([])).await.unwrap();
    let patient = pool.send(news("panics").retries([A_DAY])).await.unwrap();
    pool.send(news("recovers")).await.unwrap();
    let tried =
        seen.expect(&["fails", "fails", "fails", "hangs", "panics", "panics", "recovers", "recovers"]).await;
    assert_eq!(
        tried[..3].iter().map(|one| (&one.id, one.attempt)).collect::<Vec<_>>(),
        [1, 2, 3].map(|n| (&fails, n))
    );

    let outbox = pool.outbox();
    let counts = async || {
        outbox.counts().await.unwrap().iter().map(|of| (of.due, of.later, of.given_up)).eq([(0, 3, 2)])
    };
    eventually("two are given up", counts).await;
    let given_up = outbox.given_up(None, 9).await.unwrap();
    let failed = given_up.iter().find(|message| message.id == fails).unwrap();
    assert_eq!((&*failed.topic, &*failed.payload, failed.attempts), (TOPIC, &b"fails"[..], 3));
    assert!(failed.last_error.starts_with("no luck: 503") && failed.last_error.len() <= 1000);
    assert_eq!(outbox.given_up(Some(TOPIC), 1).await.unwrap().len(), 1);
    assert_eq!(outbox.given_up(Some("other"), 9).await.unwrap().len(), 0);

    assert!(!outbox.resend(&patient).await.unwrap() && !outbox.discard(&patient).await.unwrap());
    assert!(outbox.discard(&panics).await.unwrap());
    assert_eq!(outbox.resend_topic(TOPIC).await.unwrap(), 1);
    seen.expect(&["fails"; 3]).await;
    mended.store(true, Ordering::SeqCst);
    eventually("it is given up again", async || outbox.resend(&fails).await.unwrap()).await;
    assert_eq!(
        seen.expect(&["fails"]).await.iter().map(|one| (&one.id, one.attempt)).next(),
        Some((&fails, 1))
    );
    left(&db, 3).await;

    pool.send(Message::new("brief", []).retries([])).await.unwrap();
    let relay = pool.relay("brief").timeout(BRIEFLY).poll_every(A_DAY);
    let relay = relay.spawn(|_| std::future::pending::<anyhow::Result<()>>()).unwrap();
    let timed_out = async || {
        let given_up = outbox.given_up(Some("brief"), 9).await.unwrap();
        given_up.iter().any(|message| message.last_error == "the handler took longer than 20ms")
    };
    eventually("it times out", timed_out).await;
    relay.stop().await;
    seen.spawn(pool.relay("brief").keep_given_up(BRIEFLY).poll_every(A_DAY));
    left(&db, 3).await;
    seen.expect(&[""; 0]).await;
}

#[tokio::test]
async fn the_shell_shows_resends_and_discards_given_up_messages() {
    let cluster = Cluster::start(1).await;
    let Service { pool, db, .. } = Service::<Sqlite>::start(Engine::Sqlite, client(&cluster)).await;
    let mut ids = Vec::new();
    for payload in [&b"\x1b[2J"[..], b"\xff", b"third"] {
        ids.push(pool.allow_lone_writes().send(news(payload).retries([])).await.unwrap());
    }
    let relay = pool.relay(TOPIC).spawn(async |_| Err("refused\nbluntly")).unwrap();
    eventually("all are given up", async || pool.outbox().given_up(None, 9).await.unwrap().len() == 3).await;
    relay.stop().await;
    let coordinator = cluster.addresses();
    let shell = async |arguments: &[&str]| {
        run_program(
            "rescind-sql",
            &[arguments, &["--db", &db.url, "--coordinator", &coordinator]].concat(),
            "",
        )
        .await
    };

    let shown = shell(&["messages"]).await.stdout;
    for words in ["| news  | 0   | 0     | 3        |", &ids[0], r"\u{1b}[2J", "x'ff'", r"refused\nbluntly"] {
        assert!(shown.contains(words) && !shown.contains('\u{1b}'), "{shown}");
    }
    let listed: Value =
        serde_json::from_str(&shell(&["messages", "--json", "--topic", TOPIC]).await.stdout).unwrap();
    assert_eq!(listed["topics"], json!([{"topic": TOPIC, "due": 0, "later": 0, "given_up": 3}]));
    let binary =
        listed["given_up"].as_array().unwrap().iter().find(|message| message["id"] == *ids[1]).unwrap();
    assert_eq!((&binary["payload"], &binary["attempts"]), (&json!({"hex": "ff"}), &json!(1)));

    assert_eq!(shell(&["discard", &ids[1]]).await.stdout, "discarded 1 message\n");
    let partly = shell(&["resend", &ids[1], &ids[2]]).await;
    assert!(
        !partly.ok && partly.stdout == "resent 1 message\n" && partly.stderr.contains(&ids[1]),
        "{partly:?}"
    );
    assert!(!shell(&["resend"]).await.ok);
    assert_eq!(shell(&["resend", "--topic", TOPIC, "--json"]).await.stdout, "{\"resent\":1}\n");
    Seen::by(&pool).expect(&["\x1b[2J", "third"]).await;
}
