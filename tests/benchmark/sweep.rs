//! Times each kind of statement on few rows and on many: plain, as a branch, and the rollback of that.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rescind::Rescind;
use rescind_sql::{Driver, Statement};
use rescind_tests::{Cluster, Engine, TestDb};
use sqlx::Executor;

pub const HEADING: &str =
    "statement      database     rows   plain ms   branch ms  against plain  rollback ms";

/// A kind's name, its SQL for `{n}` rows, and what undoes a plain run of that.
fn kinds(engine: Engine) -> [(&'static str, String, &'static str); 9] {
    let upsert = engine.pick(
        "on conflict (id) do update set qty = item.qty + 1",
        "on duplicate key update item.qty = item.qty + 1",
        "on conflict (id) do update set qty = item.qty + 1",
    );
    let take_one = "update item set qty = qty - 1 where id <= {n}";
    [
        ("insert", "insert into copy select * from source where id <= {n}".into(), "delete from copy"),
        (
            "generated keys",
            "insert into log (qty) select qty from source where id <= {n}".into(),
            "delete from log",
        ),
        ("upsert", format!("insert into item select * from source where id <= {{n}} {upsert}"), take_one),
        ("update", "update item set qty = qty + 1 where id <= {n}".into(), take_one),
        (
            "unique update",
            "update item set sku = -sku where id <= {n}".into(),
            "update item set sku = -sku where id <= {n}",
        ),
        (
            "wide update",
            "update wide set qty = qty + 1 where id <= {n}".into(),
            "update wide set qty = qty - 1 where id <= {n}",
        ),
        (
            "delete",
            "delete from item where id <= {n}".into(),
            "insert into item select * from source where id <= {n}",
        ),
        (
            "cascade",
            "delete from parent where id <= {n}".into(),
            "insert into parent select id from source where id <= {n}; insert into child select id, id from source where id <= {n}",
        ),
        (
            "locking read",
            format!("select qty from item where id <= {{n}} {}", engine.pick("for update", "for update", "")),
            "select 1",
        ),
    ]
}

fn setup(engine: Engine, rows: u32) -> Vec<String> {
    let columns =
        "(id integer primary key, sku integer not null unique, qty integer not null, note varchar(40))";
    let serial = engine.pick("serial", "integer auto_increment", "integer");
    let wide: String =
        (0..50).map(|column| format!(", c{column} varchar(40) default '{:>40}'", column)).collect();
    let mut setup: Vec<_> =
        ["source", "item", "copy"].map(|table| format!("create table {table} {columns}")).into();
    let values: Vec<_> = (1..=rows).map(|id| format!("({id}, {id}, 5, 'note {id}')")).collect();
    setup
        .extend(values.chunks(5000).map(|values| format!("insert into source values {}", values.join(", "))));
    setup.push(format!(
        "create table log (id {serial} primary key, qty integer);
         create table wide (id integer primary key, qty integer{wide});
         create table parent (id integer primary key);
         create table child (id integer primary key, parent integer, foreign key (parent) references parent (id) on delete cascade);
         create index child_parent on child (parent);
         insert into item select * from source; insert into wide (id, qty) select id, qty from source;
         insert into parent select id from source; insert into child select id, id from source;
         {}",
        engine.pick("analyze", "analyze table source, item, wide, parent, child", "analyze")
    ));
    setup
}

pub async fn sweep<DB: rescind::Database + Driver>(
    engine: Engine,
    name: &str,
    sizes: &[u32],
    runs: u16,
) -> Result<()>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let most = sizes.iter().copied().max().unwrap_or(1).max(10_000);
    let (cluster, db) = (Cluster::start(3).await, TestDb::new(engine, &setup(engine, most)).await);
    let plain = sqlx::pool::PoolOptions::<DB>::new().max_connections(1).test_before_acquire(false);
    let (rescind, plain) = (Rescind::new(cluster.addresses())?, plain.connect(&db.url).await?);
    let pool = rescind.wrap(plain.clone());
    for (kind, sql, reset) in kinds(engine) {
        for rows in sizes {
            let [sql, reset] = [&sql, reset].map(|text| text.replace("{n}", &rows.to_string()));
            let statement = Statement::Prepared(&sql, &[]);
            let mut times = [const { Vec::new() }; 3];
            // Small statements are run more often, and the median hides their warm-up.
            for _ in 0..runs * if *rows <= 100 { 5 } else { 1 } {
                let expected = timed(&mut times[0], async {
                    let mut local = plain.begin().await?;
                    let output = statement.run(&mut *local).await?;
                    local.commit().await.map(|()| output)
                });
                let expected = expected.await?;
                db.run(&reset).await;
                let transaction = rescind.begin("sweep").await?;
                let output = timed(&mut times[1], transaction.scope(statement.run(&pool))).await?;
                ensure!(
                    output.rows_affected == expected.rows_affected,
                    "{sql} changed other rows as a branch"
                );
                timed(&mut times[2], transaction.rollback()).await?;
            }
            let [plain, branch, rollback] = times.map(|mut times| {
                times.sort_unstable();
                times[times.len() / 2].as_secs_f64() * 1e3
            });
            println!(
                "{kind:<14} {name:<8} {rows:>8} {plain:>10.2} {branch:>11.2} {:>13.1}x {rollback:>12.2}",
                branch / plain
            );
        }
    }
    Ok(())
}

async fn timed<T>(times: &mut Vec<Duration>, work: impl Future<Output = T>) -> T {
    let start = Instant::now();
    let result = work.await;
    times.push(start.elapsed());
    result
}
