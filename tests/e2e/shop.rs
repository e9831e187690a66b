//! The demos: the shop that `cargo run` plays, and the flash sale.

use std::process::Stdio;

use rescind_tests::{
    Cluster, Engine, PATIENCE, TestDb, on_every_engine, on_every_server, program, run_program,
};
use tokio::io::{AsyncBufReadExt, BufReader};

on_every_server!(plays_on_servers_again_and_again);
on_every_engine!(a_flash_sale_sells_every_item_once);

#[tokio::test]
async fn plays_with_nothing_else_running() {
    let played = run_program("shop", &[], "").await;
    assert!(played.ok && played.stdout.ends_with("Every row is as it should be.\n"), "{played:?}");
    assert!(
        played.stdout.to_lowercase().contains("delete from"),
        "it shows the inverse statements: {played:?}"
    );
}

async fn plays_on_servers_again_and_again(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let (first, second) = (TestDb::empty(engine).await, TestDb::empty(engine).await);
    let flags = [
        "--coordinator",
        &cluster.addresses(),
        "--orders",
        &first.url,
        "--stock",
        &second.url,
        "--accounts",
        &first.url,
    ];
    for _ in 0..2 {
        let played = run_program("shop", &flags, "").await;
        assert!(played.ok, "{played:?}");
    }
    assert_eq!(second.rows("select quantity from demo_stock order by id").await, "8, 0, 6, 8, 0, 6");
    assert_eq!(first.number("select count(*) from demo_orders").await, 10);
}

#[tokio::test]
async fn serves_a_stopped_rollback_at_the_printed_address() {
    let mut command = tokio::process::Command::from(program("shop"));
    // Killed, it can't remove its files.
    let folder = tempfile::tempdir().unwrap();
    let mut shop = command
        .arg("--serve")
        .env("TMPDIR", folder.path())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(shop.stdout.take().unwrap()).lines();
    let mut printed = String::new();
    while !printed.contains("#token=") {
        printed +=
            &tokio::time::timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().expect("an address");
    }
    let (address, token) = printed.rsplit_once("http://").unwrap().1.split_once("/#token=").unwrap();
    let xid = printed.split(" has stopped").next().unwrap().rsplit(' ').next().unwrap();

    let mut show = program("rescind");
    let shown = show
        .args(["tx", "show", xid, "--http", address, "--json"])
        .env("RESCIND_ADMIN_TOKEN", token)
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&shown.stdout).contains("\"stopped\""), "{shown:?}");
}

async fn a_flash_sale_sells_every_item_once(engine: Engine) {
    let (cluster, db) = (Cluster::start(1).await, TestDb::empty(engine).await);
    let flags = [
        "--buyers",
        "200",
        "--items",
        "50",
        "--coordinator",
        &cluster.addresses(),
        "--stock",
        &db.url,
        "--orders",
        &db.url,
    ];
    let sale = run_program("flash-sale", &flags, "").await;
    assert!(sale.ok, "{sale:?}");
    assert_eq!(db.rows("select quantity from demo_stock").await, "0");
    assert_eq!(
        db.rows("select count(*), count(distinct customer) from demo_orders where customer % 10 <> 0").await,
        "50 50"
    );
}
