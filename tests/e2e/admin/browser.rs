//! The dashboard in headless Chromium. `tests/browser/dashboard.js` drives it, and asks this side, a line at
//! a time, for whatever touches the database or the nodes.

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::*;
use crate::steps::{Fault, Provider, tried};

#[tokio::test]
#[ignore = "needs Chromium, Node.js and `npm ci --prefix tests/browser`"]
async fn an_admin_signs_in_finds_a_dirty_write_and_repairs_it_each_way() {
    let mut site = Site::new(3, Engine::Sqlite).await;
    let mut service = site.service().await;
    let ((rescind, pool), provider) = (site.wrapped().await, Provider::default());
    let pay = provider.on(&pool, "pay");
    let mut script = tokio::process::Command::new("node")
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/browser/dashboard.js"))
        .args([&format!("http://{}/", site.admin.address), ADMIN_TOKEN, VIEWER_TOKEN])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .expect("node is on the PATH");
    let mut answers = script.stdin.take().unwrap();
    let mut requests = BufReader::new(script.stdout.take().unwrap()).lines();
    while let Some(request) = requests.next_line().await.unwrap() {
        let answer = match request.split_once(' ').unwrap() {
            ("open", sku) => site.open(&mut service, sku).await,
            ("stop", sku) => site.stopped(&mut service, sku).await,
            ("insert", sku) => {
                service.begin().await;
                service.sql(&format!("insert into stock values ('{sku}', 1, 'new')")).await;
                String::new()
            }
            ("shell", op) => service.op(op).await.to_string(),
            ("row", sku) => site.row(sku).await,
            ("sql", sql) => site.db.rows(sql).await,
            ("fail", call) => {
                provider.break_at(call, Fault::Fails);
                tried(&rescind, &[(&pay, "card")]).await.commit().await.unwrap();
                String::new()
            }
            ("lose", "quorum") => {
                site.db.drained().await;
                for node in 0..3 {
                    if site.cluster.http_address(node) != site.admin.address {
                        site.cluster.kill(node);
                    }
                }
                String::new()
            }
            _ => panic!("the script asked for {request}"),
        };
        answers.write_all(format!("{answer}\n").as_bytes()).await.unwrap();
    }
    assert!(script.wait().await.unwrap().success());
    let rows = site.db.rows("select qty, note from stock order by qty").await;
    assert_eq!(rows, "20 old, 30 old, 40 old, 99 old");
    assert_eq!(site.db.undo_records().await, 0);
}
