//! Finding what is stuck, and each way of fixing it.

use rescind_tests::on_every_engine;

use super::*;

on_every_engine!(a_stopped_rollback_shows_three_versions_and_is_settled_each_way);

async fn a_stopped_rollback_shows_three_versions_and_is_settled_each_way(engine: Engine) {
    let site = Site::new(1, engine).await;
    let (api, mut service) = (&site.admin, site.service().await);
    let kept = site.stopped(&mut service, SKU).await;
    let concern = &api.get("overview").await["attention"]["items"][0];
    assert_eq!((&concern["kind"], &concern["transaction"]["xid"]), (&json!("stopped"), &json!(kept)));
    assert!(concern["detail"].as_str().unwrap().contains("stock"), "{concern}");

    let undo = &api.get(&format!("transactions/{kept}/undo")).await["items"][0];
    let columns = undo["statements"][0]["columns"].as_array().unwrap();
    let quantity = columns.iter().find(|column| column["name"] == "qty").unwrap();
    assert_eq!(
        quantity,
        &json!({"name": "qty", "before": "10", "after": "9", "current": "99", "conflicts": true})
    );

    let settled = api
        .post(&format!("transactions/{kept}/resolve"), json!({"choice": "keep_current", "reason": "recount"}))
        .await;
    assert_eq!((&settled["state"], &settled["locks"]), (&json!("rolled_back"), &json!(0)));
    assert_eq!(site.row(SKU).await, "99 old");

    let restored = site.stopped(&mut service, "sku-2").await;
    let fingerprint =
        async || api.get(&format!("transactions/{restored}/undo")).await["items"][0]["fingerprint"].clone();
    let restore = async |fingerprint| {
        let body = json!({"choice": "restore", "fingerprint": fingerprint, "reason": "a typo"});
        api.try_post(&format!("transactions/{restored}/resolve"), body).await.0
    };
    let stale = fingerprint().await;
    site.db.run("update stock set qty = 98 where sku = 'sku-2'").await;
    assert_eq!(restore(Value::Null).await, StatusCode::BAD_REQUEST);
    assert_eq!(restore(stale).await, StatusCode::CONFLICT);
    assert_eq!(site.row("sku-2").await, "98 new");
    assert_eq!(restore(fingerprint().await).await, StatusCode::OK);
    assert_eq!(site.row("sku-2").await, "20 old");
    assert_eq!(site.db.undo_records().await, 0);
}

#[tokio::test]
async fn it_says_who_is_blocked_and_a_retry_frees_them_once_the_row_is_mended() {
    let site = Site::new(1, Engine::Sqlite).await;
    let (api, mut service) = (&site.admin, site.service().await);
    let xid = site.stopped(&mut service, SKU).await;
    let queuer = site.queue_for(SKU).await;

    let blocked = api.get(&format!("transactions/{xid}")).await["blocks"][0].clone();
    assert_eq!((&blocked["other"]["name"], &blocked["table"]), (&json!("restock"), &json!("stock")));
    let waiter = api.get(&format!("transactions/{}", blocked["other"]["xid"].as_str().unwrap())).await;
    assert_eq!(
        waiter["waits_for"][0]["other"],
        json!({"xid": xid, "name": waiter["waits_for"][0]["other"]["name"], "state": "stopped"})
    );
    let locks = api.get("locks").await;
    assert_eq!(
        (&locks["items"][0]["holders"][0]["xid"], &locks["items"][0]["queue"][0]["name"]),
        (&json!(xid), &json!("restock"))
    );
    assert!(locks["contended"][0]["label"].as_str().unwrap().contains(SKU), "{locks}");
    assert_eq!(api.get("locks?table=other").await["total"], 0);

    let retry = format!("transactions/{xid}/retry");
    assert_eq!(api.try_post(&retry, why()).await.0, StatusCode::CONFLICT);
    site.db.run(&format!("update stock set qty = 9 where sku = '{SKU}'")).await;
    assert_eq!(api.post(&retry, why()).await["state"], "rolled_back");
    queuer.await.unwrap();
    assert_eq!(site.row(SKU).await, "110 old");
}

#[tokio::test]
async fn an_open_transaction_can_be_rolled_back_but_no_decision_changed() {
    let site = Site::new(1, Engine::Sqlite).await;
    let (api, mut service) = (&site.admin, site.service().await);
    let open = site.open(&mut service, SKU).await;
    assert_eq!(api.try_post(&format!("transactions/{open}/commit"), why()).await.0, StatusCode::CONFLICT);
    assert_eq!(api.post(&format!("transactions/{open}/rollback"), why()).await["cause"]["kind"], "admin");
    assert_eq!(site.row(SKU).await, "10 old");
    assert_eq!(service.try_op("commit").await.unwrap_err().kind, "rolled_back");

    let committed = site.open(&mut service, SKU).await;
    service.op("commit").await;
    for action in ["rollback", "retry", "resolve"] {
        let body = json!({"reason": "a test", "choice": "keep_current"});
        let (status, error) = api.try_post(&format!("transactions/{committed}/{action}"), body).await;
        assert_eq!(status, StatusCode::CONFLICT, "{action}: {error}");
    }
    assert_eq!(site.row(SKU).await, "9 new");
    assert_eq!(api.get("audit").await["total"], 1);

    for (filter, expected) in [
        (String::new(), vec![&committed, &open]),
        ("state=rolled_back".into(), vec![&open]),
        (format!("id={}", committed.to_uppercase()), vec![&committed]),
        ("offset=1".into(), vec![&open]),
        ("name=nobody".into(), vec![]),
        ("service=nobody".into(), vec![]),
        ("database=nowhere".into(), vec![]),
        ("min_age_ms=86400000".into(), vec![]),
    ] {
        let page = api.get(&format!("transactions?{filter}")).await;
        let found: Vec<_> =
            page["items"].as_array().unwrap().iter().map(|item| item["xid"].as_str().unwrap()).collect();
        assert_eq!(found, expected, "{filter}");
    }
}

#[tokio::test]
async fn a_database_is_abandoned_only_once_no_service_has_it() {
    let site = Site::new(1, Engine::Sqlite).await;
    let (api, mut service) = (&site.admin, site.service().await);
    let xid = site.open(&mut service, SKU).await;
    let id = api.get("databases").await["items"][0]["id"].as_str().unwrap().to_owned();
    let abandon = format!(
        "databases/{}/abandon",
        url::form_urlencoded::byte_serialize(id.as_bytes()).collect::<String>()
    );
    assert_eq!(api.try_post(&abandon, why()).await.0, StatusCode::CONFLICT);

    drop(service);
    api.until("overview", "/attention/items/0/kind", "no_service").await;
    assert_eq!(api.get("databases").await["items"][0]["awaiting_undo"], 1);
    api.post(&abandon, why()).await;
    assert_eq!(api.get(&format!("transactions/{xid}")).await["state"], "rolled_back");
    assert_eq!(
        (api.get("locks").await["total"].clone(), api.get("databases").await["total"].clone()),
        (json!(0), json!(0))
    );
    assert_eq!(api.get("audit").await["items"][0]["action"], "abandon");
}

#[tokio::test]
async fn undo_records_of_another_cluster_are_kept_or_undone_as_the_admin_says() {
    let lost = Site::new(1, Engine::Sqlite).await;
    let mut services = [lost.service().await, lost.service().await, lost.service().await];
    let kept = lost.open(&mut services[0], SKU).await;
    let undone = lost.open(&mut services[1], "sku-2").await;
    let dirty = lost.open(&mut services[2], "sku-3").await;
    drop((lost.cluster, services));
    lost.db.run("update stock set qty = 99 where sku = 'sku-3'").await;

    let site = Site::on(1, lost.db).await;
    let mut service = site.service().await;
    site.admin.until("overview", "/counts/in_doubt", 3).await;
    assert_eq!(site.admin.get("databases").await["items"][0]["unsettled"], true);
    assert!(site.cli(&format!("tx commit {kept} --reason paid")).await.unwrap_err().contains("--yes"));
    site.cli(&format!("tx commit {kept} --reason paid --yes")).await.unwrap();
    site.cli(&format!("tx rollback {undone} --reason unpaid")).await.unwrap();
    site.cli(&format!("tx resolve {dirty} --restore --reason unpaid --yes")).await.unwrap();
    assert_eq!(
        [site.row(SKU).await, site.row("sku-2").await, site.row("sku-3").await],
        ["9 new", "20 old", "30 old"]
    );
    site.db.drained().await;
    site.open(&mut service, "sku-4").await;
}

#[tokio::test]
async fn any_node_answers_the_trail_outlives_its_leader_and_a_lost_quorum_is_said_plainly() {
    let mut site = Site::new(3, Engine::Sqlite).await;
    let mut service = site.service().await;
    let xid = site.stopped(&mut service, SKU).await;
    let body = json!({"choice": "keep_current", "reason": "recount", "by": "on-call"});
    site.admin.post(&format!("transactions/{xid}/resolve"), body).await;

    let leader = site.cluster.leader().await;
    site.cluster.kill(leader);
    let survivor = Api::new(site.cluster.http_address((leader + 1) % 3), ADMIN_TOKEN);
    let entry = &survivor.get("audit").await["items"][0];
    assert_eq!(
        [&entry["action"], &entry["xid"], &entry["by"], &entry["reason"]],
        ["keep_current", &xid, "on-call", "recount"]
    );
    survivor.until("cluster", &format!("/nodes/{leader}/reachable"), false).await;

    site.cluster.kill((leader + 2) % 3);
    survivor.until("overview", "/code", "no_quorum").await;
    let alone = survivor.until("cluster", "/leader", Value::Null).await;
    assert_eq!(alone["nodes"].as_array().unwrap().len(), 3);
    let status = async |path| survivor.bare(Method::GET, path).send().await.unwrap().status();
    assert_eq!(
        (status("/livez").await, status("/readyz").await),
        (StatusCode::OK, StatusCode::SERVICE_UNAVAILABLE)
    );
}

#[tokio::test]
async fn a_request_that_went_to_a_frozen_leader_does_not_hang() {
    let site = Site::new(3, Engine::Sqlite).await;
    let frozen = site.admin.get("cluster").await["leader"].as_u64().unwrap();
    site.cluster.signal(frozen as usize - 1, "STOP");
    let other = Api::new(site.cluster.http_address(frozen as usize % 3), ADMIN_TOKEN);
    assert_eq!(other.get("overview").await["counts"]["open"], 0);
}
