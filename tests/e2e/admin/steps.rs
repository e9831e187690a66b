//! What an admin sees of steps, and can do about them.

use rescind::{Rescind, SqlitePool};

use super::*;
use crate::{
    service::{client, execute},
    steps::{Fault, Provider, tried},
};

impl Site {
    pub(super) async fn wrapped(&self) -> (Rescind, SqlitePool) {
        let rescind = client(&self.cluster);
        let pool = rescind.wrap(self.db.pool().await);
        (rescind, pool)
    }
}

fn states(transaction: &Value) -> Vec<&str> {
    transaction["parts"].as_array().unwrap().iter().map(|part| part["state"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn a_failing_confirm_shows_its_last_error_backs_off_and_can_be_skipped() {
    let (site, provider) = (Site::new(1, Engine::Sqlite).await, Provider::default());
    let (api, (rescind, pool)) = (&site.admin, site.wrapped().await);
    let (ship, pay) = (provider.on(&pool, "ship"), provider.on(&pool, "pay"));
    provider.break_at("confirm card-4242", Fault::Fails);
    let transaction = tried(&rescind, &[(&ship, "parcel"), (&pay, "card-4242")]).await;
    let xid = transaction.xid();
    let path = format!("transactions/{xid}");
    assert_eq!(api.try_post(&format!("{path}/skip"), why()).await.0, StatusCode::CONFLICT);
    transaction.commit().await.unwrap();

    let concern = site.viewer.until("overview", "/attention/items/0/kind", "retrying").await;
    let error = format!("confirm {} failed: the provider is <b>down</b>", provider.begun("try card")[0]);
    assert_eq!(concern["attention"]["items"][0]["detail"], format!("in step pay of sqlite app.db: {error}"));
    let mut shown = Value::Null;
    eventually("it has backed off", async || {
        shown = site.viewer.get(&path).await;
        shown["parts"][1]["next_retry_in_ms"].as_u64() > Some(200)
    })
    .await;
    assert_eq!((&shown["state"], states(&shown)), (&json!("committed"), vec!["waiting", "confirming"]));
    assert_eq!(shown["parts"][1]["last_error"], error);
    assert!(!shown.to_string().contains("4242"), "a viewer sees no payload: {shown}");
    assert!(site.cli(&format!("tx show {xid} --undo")).await.unwrap().contains("gave \"held-card-4242\""));

    let metrics = api
        .bare(Method::GET, "/metrics")
        .bearer_auth(ADMIN_TOKEN)
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    let oldest = metrics.lines().find_map(|line| line.strip_prefix("rescind_oldest_confirm_seconds "));
    assert!(oldest.unwrap().parse::<f64>().unwrap() > 0.0, "{metrics}");

    assert_eq!(site.viewer.try_post(&format!("{path}/skip"), why()).await.0, StatusCode::FORBIDDEN);
    site.cli(&format!("tx skip {xid} --reason captured-by-hand --yes")).await.unwrap();
    site.db.drained().await;
    assert_eq!(provider.done(), "try parcel, try card-4242, confirm parcel held-parcel");
    let shown = api.until(&path, "/parts/0/state", "committed").await;
    assert_eq!(shown["audit"][0]["action"], "skip");
    api.until("overview", "/attention/total", 0).await;
}

#[tokio::test]
async fn a_missing_handler_and_one_that_cannot_read_its_input_are_named() {
    let (site, provider) = (Site::new(1, Engine::Sqlite).await, Provider::default());
    let (api, (rescind, pool)) = (&site.admin, site.wrapped().await);
    let transaction = tried(&rescind, &[(&provider.on(&pool, "pay"), "card-4242")]).await;
    drop(transaction);
    let detail = "/attention/items/0/detail";
    api.until("overview", detail, "it waits for a service that has step pay of sqlite app.db").await;

    let changed = pool.compensated("pay", async |_, _: u32| anyhow::Ok(()), async |_, _, _| Ok(())).unwrap();
    let concern = api.until("overview", "/attention/items/0/kind", "retrying").await.to_string();
    assert!(
        concern.contains("input does not fit this service's u32") && !concern.contains("4242"),
        "{concern}"
    );

    let _beside_it = (changed, provider.on(&site.wrapped().await.1, "pay"));
    site.db.drained().await;
    assert_eq!(provider.done(), "try card-4242, cancel card-4242 held-card-4242");
}

#[tokio::test]
async fn abandoning_a_retired_handler_lets_the_older_steps_go_on() {
    let (site, provider) = (Site::new(1, Engine::Sqlite).await, Provider::default());
    let (rescind, pool) = site.wrapped().await;
    let (ship, pay) = (provider.on(&pool, "ship"), provider.on(&pool, "pay"));
    let transaction = tried(&rescind, &[(&pay, "a"), (&ship, "b"), (&pay, "c")]).await;
    let path = format!("transactions/{}", transaction.xid());
    drop(pay);
    transaction.commit().await.unwrap();
    assert_eq!(states(&site.admin.get(&path).await), ["no_service", "waiting"]);

    let abandon = ["database", "abandon", "step pay of sqlite app.db", "--reason", "retired", "--yes"];
    site.cli_as(ADMIN_TOKEN, &abandon).await.unwrap();
    site.admin.until(&path, "/parts/1/state", "committed").await;
    assert_eq!(provider.done(), "try a, try b, try c, confirm b held-b");
    assert_eq!(site.db.rows("select role from undo_log").await, "pay, pay");
}

#[tokio::test]
async fn a_copy_takes_no_steps_and_a_record_that_a_failover_lost_is_reported() {
    let (site, provider) = (Site::new(1, Engine::Sqlite).await, Provider::default());
    let (rescind, pool) = site.wrapped().await;
    pool.ready().await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let standby = folder.path().join("app.db").display().to_string();
    site.db.run(&format!("vacuum into '{standby}'")).await;
    let promoted =
        client(&site.cluster).wrap(sqlx::SqlitePool::connect(&format!("sqlite://{standby}")).await.unwrap());
    let successor = provider.on(&promoted, "pay");
    assert!(successor.ready().await.unwrap_err().to_string().contains("one is a copy"));

    let transaction = tried(&rescind, &[(&provider.on(&pool, "pay"), "a")]).await;
    drop(pool);
    transaction.commit().await.unwrap();
    let concern = site.admin.until("overview", "/attention/items/0/kind", "retrying").await.to_string();
    assert!(concern.contains("written on another server, and is missing on this one"), "{concern}");
}

#[tokio::test]
async fn a_restored_cluster_finishes_decided_steps_and_leaves_the_others_to_an_admin() {
    let (mut site, old, new) = (Site::new(1, Engine::Sqlite).await, Provider::default(), Provider::default());
    let (rescind, pool) = site.wrapped().await;
    let pay = old.on(&pool, "pay");
    old.break_at("confirm", Fault::Fails);
    let decided = tried(&rescind, &[(&pay, "decided")]).await;
    decided.scope(execute(&pool, "update stock set qty = 0 where sku = 'sku-2'")).await.unwrap();
    decided.commit().await.unwrap();
    let open = tried(&rescind, &[(&pay, "open")]).await;
    let folder = tempfile::tempdir().unwrap();
    let backup = folder.path().join("backup").display().to_string();
    site.cli_as(ADMIN_TOKEN, &["cluster", "backup", &backup, "--reason", "a test"]).await.unwrap();
    let later = tried(&rescind, &[(&pay, "later")]).await;
    later.scope(execute(&pool, "update stock set qty = 0 where sku = 'sku-3'")).await.unwrap();

    site.cluster.kill(0);
    drop(pay);
    std::fs::remove_dir_all(site.cluster.data_dir(0)).unwrap();
    let restored =
        program("rescind").args(["restore", &backup, "--data-dir"]).arg(site.cluster.data_dir(0)).output();
    assert!(restored.as_ref().unwrap().status.success(), "{restored:?}");
    site.cluster.restart(0).await;

    // Settled by its SQL record alone, before any service with the handler has told of its step.
    site.admin.until(&format!("transactions/{}", later.xid()), "/state", "in_doubt").await;
    site.admin.post(&format!("transactions/{}/commit", later.xid()), why()).await;
    let pay = new.on(&pool, "pay");
    eventually("one record is left", async || site.db.undo_records().await == 1).await;
    assert_eq!(new.begun("confirm decided"), old.begun("try decided"));
    assert_eq!(new.begun("confirm later"), old.begun("try later"));

    tried(&rescind, &[(&pay, "fresh")]).await.rollback().await.unwrap();
    assert_eq!(site.admin.get(&format!("transactions/{}", open.xid())).await["state"], "in_doubt");
    site.admin.post(&format!("transactions/{}/rollback", open.xid()), why()).await;
    site.db.drained().await;
    assert_eq!(new.begun("cancel open held-open"), old.begun("try open"));
    assert_eq!([site.row("sku-2").await, site.row("sku-3").await], ["0 old"; 2]);
}
