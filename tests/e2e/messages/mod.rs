//! Reliable messages. These relays poll once a day, so whatever arrives was brought by a commit or a due time.

mod backlog;
mod broker;
mod retries;

use std::{sync::Arc, time::Duration};

use anyhow::ensure;
use futures_util::future::join_all;
use parking_lot::Mutex;
use rescind::{Delivery, ErrorKind, IdempotencyKey, Message, Pool, Relay, WrapOptions};
use rescind_tests::{
    ADMIN_TOKEN, Cluster, Engine, TestDb, eventually, on_engines, on_every_engine, on_every_server, program,
    run_program,
};
use sqlx::{Sqlite, pool::PoolOptions};
use tokio::sync::Semaphore;

use crate::service::{ACCOUNTS, Db, Service, add, client, execute};

on_every_engine!(
    a_message_goes_out_if_and_only_if_it_commits<DB>,
    relays_in_several_services_share_the_committed_messages<DB>,
);
on_every_server!(printed_tables_serve_a_role_with_few_rights_and_a_list<DB>);
on_engines!([mariadb mysql] times_are_the_databases_whatever_its_zone);

const A_DAY: Duration = Duration::from_secs(24 * 3600);
const TOPIC: &str = "news";

/// What relays have been handed.
#[derive(Clone, Default)]
struct Seen(Arc<Mutex<Vec<Delivery>>>);

impl Seen {
    fn by<DB: Db>(pool: &Pool<DB>) -> Self {
        let seen = Self::default();
        seen.spawn(pool.relay(TOPIC).poll_every(A_DAY));
        seen
    }

    fn spawn(&self, relay: Relay) {
        let seen = self.clone();
        let note = move |delivery| {
            seen.0.lock().push(delivery);
            async { anyhow::Ok(()) }
        };
        relay.spawn(note).unwrap();
    }

    /// Waits for as many as are wanted, compares their payloads in any order, and forgets them.
    async fn expect(&self, wanted: &[impl AsRef<[u8]>]) -> Vec<Delivery> {
        eventually("the messages arrive", async || self.0.lock().len() >= wanted.len()).await;
        let mut seen = std::mem::take(&mut *self.0.lock());
        seen.sort_by(|one, other| one.payload.cmp(&other.payload));
        let mut wanted: Vec<_> =
            wanted.iter().map(|payload| payload.as_ref().escape_ascii().to_string()).collect();
        wanted.sort();
        assert_eq!(seen.iter().map(|one| one.payload.escape_ascii().to_string()).collect::<Vec<_>>(), wanted);
        seen
    }
}

fn news(text: impl Into<Vec<u8>>) -> Message {
    Message::new(TOPIC, text)
}

/// What an admin's command printed, if it succeeded.
async fn admin(cluster: &Cluster, arguments: &[&str]) -> Option<String> {
    let mut command = tokio::process::Command::from(program("rescind"));
    command.args(arguments).args(["--http", cluster.http_address(0)]).env("RESCIND_ADMIN_TOKEN", ADMIN_TOKEN);
    let output = command.output().await.unwrap();
    output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
}

async fn left(db: &TestDb, wanted: i64) {
    let count = async || db.number("select count(*) from rescind_outbox").await == wanted;
    eventually("delivered messages are deleted", count).await;
}

async fn a_message_goes_out_if_and_only_if_it_commits<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let Service { rescind, pool, db } = Service::<DB>::start(engine, client(&cluster)).await;
    let (seen, lone) = (Seen::by(&pool), pool.allow_lone_writes());

    // More than a relay reads at once stay undecided, ahead of all the others. Their initiator is elsewhere.
    let slow = client(&cluster)
        .begin_with(rescind::TransactionOptions::new("slow").timeout(A_DAY / 2))
        .await
        .unwrap();
    let many: Vec<_> = (0..260).map(|number| format!("slow {number}")).collect();
    let sends_many = async {
        let mut local = pool.begin().await?;
        for text in &many {
            local.send(news(&**text)).await?;
        }
        anyhow::Ok(local.commit().await?)
    };
    rescind.join(slow.context()).unwrap().handle(sends_many).await.0.unwrap();
    let undone = rescind.begin("undone").await.unwrap();
    undone.scope(pool.send(news("undone"))).await.unwrap();

    let kept = rescind.begin("kept").await.unwrap();
    let (id, xid) = (kept.scope(pool.send(news("kept"))).await.unwrap(), kept.xid());
    kept.commit().await.unwrap();
    let delivery = seen.expect(&["kept"]).await.remove(0);
    assert_eq!((delivery.id, &*delivery.topic, delivery.attempt, delivery.xid), (id, TOPIC, 1, Some(xid)));

    let by_hand = async || {
        let mut local = lone.begin().await?;
        local.send(news("held")).await?;
        if engine != Engine::Sqlite {
            // Nor does a row that its database has not committed hold up the others.
            rescind::outside(lone.send(news("meanwhile"))).await?;
            seen.expect(&["meanwhile"]).await;
            left(&db, 261).await;
        }
        let mut savepoint = local.begin().await?;
        savepoint.send(news("rolled back to a savepoint")).await?;
        savepoint.rollback().await?;
        local.commit().await?;
        lone.begin().await?.send(news("dropped")).await?;
        anyhow::Ok(())
    };
    rescind.transaction("by hand", by_hand()).await.unwrap();
    seen.expect(&["held"]).await;
    by_hand().await.unwrap();
    assert_eq!(seen.expect(&["held"]).await[0].xid, None);

    assert_eq!(pool.send(news("lost context")).await.unwrap_err().kind(), ErrorKind::NoTransaction);
    undone.rollback().await.unwrap();
    lone.send(Message::new(TOPIC.to_uppercase(), "another topic")).await.unwrap();
    let largest: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    rescind
        .transaction("sizes", async { pool.send(news(&*largest)).await.and(pool.send(news([])).await) })
        .await
        .unwrap();
    seen.expect(&[Vec::new(), largest]).await;

    let locks = admin(&cluster, &["locks", "--json"]).await.unwrap();
    let locks: serde_json::Value = serde_json::from_str(&locks).unwrap();
    let (first, nobody) = (&locks["items"][0], &serde_json::json!([]));
    assert_eq!([&locks["contended"], &first["queue"]], [nobody; 2], "a relay's wait is no contention");
    slow.commit().await.unwrap();
    seen.expect(&many).await;
    left(&db, 1).await;
    seen.expect(&[""; 0]).await;
}

async fn relays_in_several_services_share_the_committed_messages<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let (Service { rescind, pool, db }, seen) =
        (Service::<DB>::start(engine, client(&cluster)).await, Seen::default());
    for _ in 0..3 {
        let other = client(&cluster).wrap(db.pool::<DB>().await);
        seen.spawn(other.relay(TOPIC).concurrency(2).poll_every(Duration::from_millis(1)));
    }
    let sender = async |first: u32| {
        for number in first..first + 10 {
            let work = async {
                pool.send(news(number.to_string())).await?;
                tokio::time::sleep(Duration::from_millis((number % 5 * 4).into())).await;
                ensure!(number.is_multiple_of(2), "declined");
                Ok(())
            };
            let ended = rescind.transaction("send", work).await;
            assert_eq!(
                ended.map_err(|error| error.to_string()).err(),
                (number % 2 == 1).then(|| "declined".into())
            );
        }
    };
    join_all([0, 10, 20, 30].map(sender)).await;
    left(&db, 0).await;
    seen.expect(&(0..40).step_by(2).map(|number| number.to_string()).collect::<Vec<_>>()).await;
}

async fn printed_tables_serve_a_role_with_few_rights_and_a_list<DB: Db>(engine: Engine) {
    let (cluster, mut db) = tokio::join!(Cluster::start(1), TestDb::new(engine, &ACCOUNTS));
    let schema = engine.pick(r#""o?d {one}""#, &db.name, "").to_owned();
    let (role, url) = db.create_role().await;
    if engine.is_postgres() {
        db.run(&format!("create schema {schema}; grant usage on schema {schema} to {role}")).await;
    }
    db.run(&run_program("rescind-sql", &["ddl", "--db", &url, "--schema", "o?d {one}"], "").await.stdout)
        .await;
    for table in ["undo_log", "rescind_database", "rescind_tables", "rescind_outbox", "rescind_keys"] {
        db.run(&format!("grant select, insert, update, delete on {schema}.{table} to {role}")).await;
    }
    db.run(&format!("grant all on account to {role}")).await;
    let rescind = client(&cluster);
    let pool = rescind
        .wrap_with(sqlx::Pool::<DB>::connect(&url).await.unwrap(), WrapOptions::new().schema("o?d {one}"));
    pool.set_participating_tables(&["account"]).await.unwrap();
    let seen = Seen::by(&pool);

    let attempt = async |text: &str, commits: bool| {
        let work = async {
            execute(&pool, &add(1, 1)).await?;
            pool.send(news(text)).await?;
            ensure!(commits, "declined");
            Ok(text.to_owned())
        };
        pool.once(IdempotencyKey::new("test", "key"), work).await.unwrap_or_else(|error| error.to_string())
    };
    assert_eq!(attempt("first", false).await, "declined");
    assert_eq!([attempt("second", true).await, attempt("third", true).await], ["second"; 2]);
    db.run(&format!("update {schema}.rescind_keys set expires_at_ms = 0")).await;
    assert_eq!(attempt("fourth", true).await, "fourth");
    seen.expect(&["second", "fourth"]).await;
}

/// Only MySQL lets a session have a clock of its own.
async fn times_are_the_databases_whatever_its_zone(engine: Engine) {
    let (cluster, db) = tokio::join!(Cluster::start(1), TestDb::empty(engine));
    let in_2001 = PoolOptions::<sqlx::MySql>::new().after_connect(|connection, _| {
        let set = sqlx::raw_sql("set timestamp = 1000000000, time_zone = '+05:00'");
        Box::pin(async move { set.execute(connection).await.map(drop) })
    });
    let pool = client(&cluster).wrap(in_2001.connect(&db.url).await.unwrap());
    let seen = Seen::by(&pool);
    let work = async {
        pool.send(news("later").after(Duration::from_secs(1))).await.and(pool.send(news("now")).await)
    };
    pool.once(IdempotencyKey::new("test", "key").keep_for(A_DAY), work).await.unwrap();
    seen.expect(&["now"]).await;
    left(&db, 1).await;
    assert_eq!(db.number("select due_at_ms from rescind_outbox").await, 1_000_000_001_000);
    let past_a_day = db.number("select expires_at_ms from rescind_keys").await - 1_000_086_400_000;
    assert!((1..=61_000).contains(&past_a_day), "{past_a_day}");
}

#[tokio::test]
async fn what_is_past_a_limit_is_refused_with_its_cause() {
    let cluster = Cluster::start(1).await;
    let Service { pool, db, .. } = Service::<Sqlite>::start(Engine::Sqlite, client(&cluster)).await;
    let keyed_by_pairs = std::collections::BTreeMap::from([((1, 2), 3)]);
    for (message, words) in [
        (Message::new("", []), "1 to 128 ASCII"),
        (Message::new("news ", []), "no spaces"),
        (Message::new("é".repeat(500), []), "1 to 128 ASCII"),
        (Message::new("t".repeat(129), []), "1 to 128 ASCII"),
        (news(vec![0; (1 << 20) + 1]), "1048577 bytes, and the limit is 1048576"),
        (Message::json(TOPIC, &keyed_by_pairs), "can't be written as JSON"),
        (news([]).after(Duration::MAX), "3650 days"),
        (news([]).retries([Duration::MAX]), "3650 days"),
        (news([]).retries(std::iter::repeat(A_DAY)), "1000 retries"),
    ] {
        let error = pool.allow_lone_writes().send(message).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error}");
    }
    left(&db, 0).await;
    let refusal = |relay: Relay| relay.spawn(async |_| anyhow::Ok(())).unwrap_err().kind();
    assert_eq!(refusal(pool.relay("two words")), ErrorKind::Invalid);
    assert_eq!(refusal(pool.relay(TOPIC).concurrency(0)), ErrorKind::Config);
}

#[tokio::test]
async fn a_stop_or_a_shutdown_finishes_the_deliveries_under_way_and_starts_no_more() {
    let cluster = Cluster::start(1).await;
    let Service { rescind, pool, db } = Service::<Sqlite>::start(Engine::Sqlite, client(&cluster)).await;
    for _ in 0..3 {
        pool.allow_lone_writes().send(news([])).await.unwrap();
    }
    for (shuts_down, waiting) in [(false, 2), (true, 1)] {
        let (began, gate) = (Arc::new(Semaphore::new(0)), Arc::new(Semaphore::new(0)));
        let signals = (began.clone(), gate.clone(), pool.clone());
        let relay = pool.relay(TOPIC).concurrency(1).timeout(A_DAY).spawn(move |message| {
            let (began, gate, pool) = signals.clone();
            began.add_permits(1);
            async move {
                drop(gate.acquire().await);
                pool.apply_once("reader", message.id, execute(&pool, &add(1, 1))).await.map(drop)
            }
        });
        drop(began.acquire().await);
        let ends = async {
            if shuts_down {
                rescind.shutdown().await
            } else {
                relay.unwrap().stop().await
            }
            db.number("select count(*) from rescind_outbox").await
        };
        assert_eq!(tokio::join!(biased; ends, async { gate.add_permits(9) }).0, waiting);
    }
}

/// Nothing holds the locks of a lost cluster's transactions, and yet they are undecided.
#[tokio::test]
async fn a_message_in_doubt_waits_for_the_admin() {
    let mut lost = Cluster::start(1).await;
    let Service { rescind, pool, db } = Service::<Sqlite>::start(Engine::Sqlite, client(&lost)).await;
    let mut open = Vec::new();
    for end in ["commit", "rollback"] {
        let transaction = rescind.begin(end).await.unwrap();
        transaction.scope(pool.send(news(end))).await.unwrap();
        open.push((end, transaction));
    }
    let seen = Seen::by(&pool);
    lost.kill(0);
    std::fs::remove_dir_all(lost.data_dir(0)).unwrap();
    lost.restart(0).await;

    for (end, transaction) in &open {
        let xid = transaction.xid().to_string();
        eventually("the new cluster knows of it", async || {
            admin(&lost, &["tx", "show", &xid]).await.is_some()
        })
        .await;
        seen.expect(&[""; 0]).await;
        assert!(admin(&lost, &["tx", end, &xid, "--reason", "test", "--yes"]).await.is_some());
    }
    left(&db, 0).await;
    seen.expect(&["commit"]).await;
}
