//! Large statements work, and those past a limit are refused with nothing changed.

use rescind_tests::{Engine, on_every_engine};

use crate::stage::Stage;

on_every_engine!(
    a_hundred_thousand_rows,
    a_row_of_sixteen_megabytes,
    past_the_row_limit,
    past_the_byte_limit,
    past_the_length_and_nesting_limits,
    long_and_deep_statements_never_crash_the_service,
);

async fn a_hundred_thousand_rows(engine: Engine) {
    let setup = [
        "create table digit (d integer primary key)",
        "insert into digit values (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)",
        "create table big (id integer primary key, qty integer not null, note varchar(20))",
    ];
    let stage = Stage::new(engine, &setup).await;
    let mut shell = stage.shell(&[]).await;
    let summary = async || {
        stage
            .db
            .rows("select count(*), sum(qty), sum(case when qty = id % 7 then 1 end), count(note) from big")
            .await
    };
    let fill = "insert into big select n, n % 7, 'new' from (select a.d + 10 * b.d + 100 * c.d + 1000 * d.d + 10000 * e.d as n
                from digit a, digit b, digit c, digit d, digit e) numbers";
    let (empty, full) = ("0 NULL NULL 0", "100000 299995 100000 100000");

    for (sql, during, end, after) in [
        (fill, full, "rollback", empty),
        (fill, full, "commit", full),
        ("update big set qty = qty + 1, note = null", "100000 399995 NULL 0", "rollback", full),
        ("delete from big", empty, "rollback", full),
    ] {
        shell.begin().await;
        assert_eq!(shell.sql(sql).await.rows_affected, 100_000);
        assert_eq!(summary().await, during);
        shell.op(end).await;
        assert_eq!(summary().await, after, "after the {end} of {sql}");
    }
    stage.db.drained().await;
}

async fn a_row_of_sixteen_megabytes(engine: Engine) {
    let blob = engine.pick("bytea", "longblob", "blob");
    // Two halves that differ, with bytes that text would have to escape.
    let content = engine.pick(
        "decode(repeat('00ff5c27', 2000000) || repeat('e9220a80', 2000000), 'hex')",
        "concat(repeat(x'00ff5c27', 2000000), repeat(x'e9220a80', 2000000))",
        "randomblob(16000000)",
    );
    let create = |table| format!("create table {table} (id integer primary key, body {blob})");
    let fill = format!("insert into original values (1, {content})");
    let stage = Stage::new(engine, &[&create("file"), &create("original"), &fill]).await;
    let mut shell = stage.shell(&[]).await;
    let state = async || {
        stage
            .db
            .rows("select length(f.body), case when f.body = o.body then 'same' end from file f, original o")
            .await
    };

    for (sql, end, after) in [
        ("insert into file select * from original", "rollback", ""),
        ("insert into file select * from original", "commit", "16000000 same"),
        ("update file set body = substr(body, 2)", "rollback", "16000000 same"),
        ("delete from file", "rollback", "16000000 same"),
    ] {
        shell.begin().await;
        assert_eq!(shell.sql(sql).await.rows_affected, 1);
        shell.op(end).await;
        assert_eq!(state().await, after, "after the {end} of {sql}");
    }
    stage.db.drained().await;
}

async fn past_the_row_limit(engine: Engine) {
    let children = [
        "create table part (id integer primary key, item integer, foreign key (item) references item (id) on delete cascade)",
        "insert into part values (1, 1), (2, 1), (3, 1)",
    ];
    let stage = Stage::with_items(engine, &children).await;
    let mut shell = stage.shell(&["--max-rows", "2"]).await;
    stage.assert_undone(&mut shell, "update item set qty = 0 where id < 3").await;
    for sql in [
        "update item set qty = 0",
        "insert into item select id + 3, sku, qty from item",
        "delete from item where id = 1",
    ] {
        stage.assert_refused(&mut shell, sql, &["row", "2"]).await;
    }

    // Whatever a local transaction does after a refusal, none of the refused rows stays changed.
    let start = stage.db.dump().await;
    shell.begin().await;
    shell.op("local_begin").await;
    shell.refused("update item set qty = 0").await;
    let _ = shell.try_op("local_commit").await;
    let _ = shell.try_op("commit").await;
    stage.db.dump().await.assert_same(&start);
}

async fn past_the_byte_limit(engine: Engine) {
    let fill = format!("insert into page values (1, 'short'), (2, '{}')", "long ".repeat(4000));
    let stage = Stage::new(engine, &["create table page (id integer primary key, body text)", &fill]).await;
    let mut shell = stage.shell(&["--max-bytes", "10000"]).await;
    stage.assert_undone(&mut shell, "delete from page where id = 1").await;
    stage.assert_refused(&mut shell, "delete from page where id = 2", &["bytes", "10000"]).await;
}

fn nested(depth: usize) -> String {
    format!("update item set qty = {}0{}", "(1 + ".repeat(depth), ")".repeat(depth))
}

async fn past_the_length_and_nesting_limits(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let mut shell = stage.shell(&["--max-sql-bytes", "500", "--max-nesting", "20"]).await;
    let padded = |length| format!("{:<length$}", "update item set qty = 0");
    stage.assert_undone(&mut shell, &padded(500)).await;
    stage.assert_refused(&mut shell, &padded(501), &["500"]).await;
    stage.assert_undone(&mut shell, &nested(4)).await;
    stage.assert_refused(&mut shell, &nested(30), &["nest"]).await;
}

async fn long_and_deep_statements_never_crash_the_service(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let mut shell = stage.shell(&[]).await;
    let joined = |count: u32, separator, item: fn(u32) -> String| {
        (4..4 + count).map(item).collect::<Vec<_>>().join(separator)
    };

    for sql in [
        format!("delete from item where id in (1, {})", joined(20_000, ", ", |n| n.to_string())),
        format!("insert into item values {}", joined(5_000, ", ", |n| format!("({n}, 'sku {n}', 0)"))),
        format!("update item set qty = 0 where id = 1 or {}", joined(300, " or ", |n| format!("id = {n}"))),
    ] {
        stage.assert_undone(&mut shell, &sql).await;
    }

    let start = stage.db.dump().await;
    for sql in [
        nested(100_000),
        format!("update item set qty = {}", joined(100_000, "+", |_| "1".into())),
        format!("update item set qty = {}1", "- ".repeat(100_000)),
        format!("update item set qty = {}1{}", "(select ".repeat(20_000), ")".repeat(20_000)),
    ] {
        shell.begin().await;
        if let Err(failure) = shell.try_sql(&sql, &[]).await {
            assert!(["unsupported", "database"].contains(&&*failure.kind), "{sql:.60}: {failure:?}");
            assert!(failure.message.len() < 2000, "the message repeats the statement");
        }
        shell.op("rollback").await;
    }
    stage.db.dump().await.assert_same(&start);
}
