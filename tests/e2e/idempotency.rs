//! Idempotency keys. Each run of the work adds 1 to a balance, which therefore counts the runs that committed.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use anyhow::{Result, ensure};
use futures_util::future::{join_all, try_join_all};
use rescind::{Error, ErrorKind, IdempotencyKey};
use rescind_tests::{Cluster, Engine, eventually, on_engines, on_every_engine};
use sqlx::Sqlite;

use crate::service::{Db, Service, client, execute};

on_every_engine!(
    a_key_commits_once_until_it_expires<DB>,
    a_concurrent_duplicate_waits_for_the_first<DB>,
    expired_keys_are_swept_unless_undecided<DB>,
    claims_of_one_key_stand_in_one_line<DB>,
);
on_engines!([postgres] a_serializable_default_fails_no_key<DB>);

fn key(key: impl AsRef<[u8]>) -> IdempotencyKey {
    IdempotencyKey::new("test", key)
}

/// Returns `answer`, unless an earlier run's stands. The answer "no" rolls back.
async fn run<DB: Db>(service: &Service<DB>, key: IdempotencyKey, answer: &str) -> Result<String> {
    let work = async {
        service.add(1, 1).await?;
        ensure!(answer != "no", "declined");
        Ok(answer.to_owned())
    };
    service.pool.once(key, work).await
}

async fn a_key_commits_once_until_it_expires<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let service = Service::<DB>::start(engine, client(&cluster)).await;
    let told = async |key, answer| run(&service, key, answer).await.unwrap_or_else(|error| error.to_string());
    let cart = |pears: u32| key("a").request(&HashMap::from([("figs", 1), ("nuts", 2), ("pears", pears)]));

    assert_eq!(told(cart(9), "no").await, "declined");
    assert_eq!(told(cart(3), "first \0 é").await, "first \0 é");
    assert_eq!([told(cart(3), "second").await, told(cart(3), "no").await], ["first \0 é"; 2]);
    for other in [cart(4), key("a")] {
        let error = run(&service, other, "other").await.unwrap_err();
        assert_eq!(error.downcast_ref().map(Error::kind), Some(ErrorKind::KeyReused), "{error}");
    }
    let alike = [
        key("A"),
        key("a "),
        key("á"),
        key("a\0"),
        key([0xff]),
        key([0xfe]),
        IdempotencyKey::new("tes", "ta"),
    ];
    for other in alike {
        assert_eq!(told(other, "its own").await, "its own");
    }
    assert_eq!(service.final_balances().await, "108, 100, 100");

    let around = service.rescind.begin("around").await.unwrap();
    assert_eq!(
        around.scope(async { [told(key("b"), "inner").await, told(key("b"), "again").await] }).await,
        ["inner"; 2]
    );
    around.rollback().await.unwrap();
    assert_eq!(told(key("b"), "freed").await, "freed");

    service.db.run("update rescind_keys set expires_at_ms = 0").await;
    assert_eq!(told(cart(4), "no").await, "declined");
    assert_eq!([told(cart(5), "anew").await, told(cart(5), "again").await], ["anew"; 2]);

    let apply = async |consumer, id| service.pool.apply_once(consumer, id, service.add(2, 1)).await.unwrap();
    let applied = [
        apply("mail", "1").await,
        apply("mail", "1").await,
        apply("mail", "2").await,
        apply("bills", "1").await,
    ];
    assert_eq!(applied, [Some(()), None, Some(()), Some(())]);
    assert_eq!(service.final_balances().await, "110, 103, 100");
}

async fn a_concurrent_duplicate_waits_for_the_first<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let service = Service::<DB>::start(engine, client(&cluster)).await;
    for (commits, wanted) in [(true, "first"), (false, "second")] {
        let first = service.rescind.begin("first").await.unwrap();
        first.scope(run(&service, key(wanted), "first")).await.unwrap();
        let mut second = Box::pin(run(&service, key(wanted), "second"));
        assert!(tokio::time::timeout(Duration::from_millis(300), &mut second).await.is_err());
        let end = async { if commits { first.commit().await } else { first.rollback().await } };
        let (ended, second) = tokio::join!(end, second);
        assert_eq!((ended.unwrap(), &*second.unwrap()), ((), wanted));
    }

    // The first two to get the key give it up again.
    let runs = AtomicU32::new(0);
    let work = async || {
        let run = runs.fetch_add(1, Ordering::SeqCst) + 1;
        service.add(2, 1).await?;
        ensure!(run > 2, "declined");
        Ok(run)
    };
    let crowd = join_all((0..8).map(|_| service.pool.once(key("crowd"), work()))).await;
    let mut told: Vec<_> = crowd
        .into_iter()
        .map(|told| told.map_or_else(|error| error.to_string(), |run| run.to_string()))
        .collect();
    told.sort();
    assert_eq!(told.join(" "), "3 3 3 3 3 3 declined declined");
    assert_eq!(service.final_balances().await, "102, 101, 100");

    // So many at once that their statements share local transactions.
    for answer in [0, 100] {
        let each = (0..40_u8).map(|n| service.pool.once(key([n]), async move { anyhow::Ok(n + answer) }));
        assert_eq!(try_join_all(each).await.unwrap(), Vec::from_iter(0..40));
    }
}

async fn expired_keys_are_swept_unless_undecided<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let service = Service::<DB>::start(engine, client(&cluster)).await;
    let open = service.rescind.begin("open").await.unwrap();
    open.scope(run(&service, key("open"), "open")).await.unwrap();
    let old: Vec<_> = (1..600).map(|id| format!("('{id}', '', {id}, 0, 'null')")).collect();
    let expire = format!(
        "update rescind_keys set expires_at_ms = 0; insert into rescind_keys values {}",
        old.join(", ")
    );
    service.db.run(&expire).await;

    let restarted = service.rescind.wrap(service.db.pool::<DB>().await);
    restarted.apply_once("test", "new", async { anyhow::Ok(()) }).await.unwrap();
    eventually("they are swept", async || service.db.number("select count(*) from rescind_keys").await <= 2)
        .await;
    assert_eq!(service.db.rows("select count(*), min(expires_at_ms) from rescind_keys").await, "2 0");
    open.commit().await.unwrap();
}

#[tokio::test]
async fn a_key_or_a_result_that_is_past_a_limit_commits_nothing() {
    let cluster = Cluster::start(1).await;
    let service = Service::<Sqlite>::start(Engine::Sqlite, client(&cluster)).await;
    let refused = |error: anyhow::Error, words: &str| {
        let kind = error.downcast_ref().map(Error::kind);
        assert!(kind == Some(ErrorKind::Invalid) && error.to_string().contains(words), "{error}");
    };
    let longest = "x".repeat((1 << 20) - 2);
    for (key, answer, words) in [
        (key(""), "", "0 bytes"),
        (key([1; 1025]), "", "1 to 1024"),
        (IdempotencyKey::new("s".repeat(129), "k"), "", "128 bytes"),
        (key("k").keep_for(Duration::MAX), "", "3650 days"),
        (key("k").request(&HashMap::from([((1, 2), 3)])), "", "can't be written as JSON"),
        (key("k"), &format!("{longest}x"), "the limit is 1048576"),
    ] {
        refused(run(&service, key, answer).await.unwrap_err(), words);
    }
    let not_a_number =
        service.pool.once(key("k"), async { anyhow::Ok(service.add(1, 1).await.map(|()| f64::NAN)?) });
    refused(not_a_number.await.unwrap_err(), "can't be read back");
    let within_itself = service.pool.once(key("k"), run(&service, key("k"), "inner"));
    refused(within_itself.await.unwrap_err(), "unfinished work");
    assert_eq!(service.final_balances().await, "100, 100, 100");

    run(&service, key([1; 1024]), &longest).await.unwrap();
    assert!(run(&service, key([1; 1024]), "").await.unwrap() == longest);
    refused(service.pool.once(key([1; 1024]), async { Ok(7) }).await.unwrap_err(), "not of the type");
}

async fn a_serializable_default_fails_no_key<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let service = Service::<DB>::start(engine, client(&cluster)).await;
    service.db.set_default("default_transaction_isolation = serializable").await;
    let each = (0..60_u8).map(|n| service.pool.once(key([n % 6]), async move { anyhow::Ok(n % 6) }));
    assert_eq!(try_join_all(each).await.unwrap(), Vec::from_iter((0..60).map(|n| n % 6)));
}

#[tokio::test]
async fn a_stored_result_keeps_every_bit_of_its_floats() {
    let cluster = Cluster::start(1).await;
    let service = Service::<Sqlite>::start(Engine::Sqlite, client(&cluster)).await;
    let first: Vec<_> = (1..1000).map(|n| f64::from(n).sqrt() / 7.0).collect();
    for result in [first.clone(), Vec::new()] {
        assert!(service.pool.once(key("k"), async { anyhow::Ok(result) }).await.unwrap() == first);
    }
}

/// One that met the undecided row, and one that came after its undo, must not each get half of the key's locks.
async fn claims_of_one_key_stand_in_one_line<DB: Db>(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let Service { rescind, pool, db } = &Service::<DB>::start(engine, client(&cluster)).await;
    let (holder, insert) = (rescind.begin("holder").await.unwrap(), "insert into account values (9, 0)");
    let claim =
        async || rescind.transaction("claim", execute(pool, insert)).await.err().map(|error| error.kind());
    let queued = || tokio::time::sleep(Duration::from_millis(500));
    holder.scope(execute(pool, insert)).await.unwrap();
    let (first, (second, ())) = tokio::join!(claim(), async {
        queued().await;
        holder.scope(execute(pool, "delete from account where id = 9")).await.unwrap();
        tokio::join!(claim(), async {
            queued().await;
            holder.commit().await.unwrap();
        })
    });
    assert_eq!(Vec::from_iter(first.into_iter().chain(second)), [ErrorKind::Database]);
    assert_eq!(db.number("select count(*) from account").await, 4);
}
