//! Schema changes under a running service, and between a write and its rollback.

use rescind_tests::{Engine, on_every_engine, on_every_server};

use crate::stage::{Stage, audit_trigger};

on_every_engine!(
    a_running_service_follows_migrations,
    a_running_service_sees_a_new_trigger,
    a_running_service_locks_a_new_unique_index,
    a_rollback_after_a_migration_is_exact_or_stops,
);
on_every_server!(a_rollback_never_squeezes_a_value_into_a_narrowed_column);
on_every_server!(an_old_snapshot_hides_no_migration);

/// The same statements each time, so that whatever was cached for them is out of date.
async fn a_running_service_follows_migrations(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let mut shell = stage.shell(&[]).await;
    for migration in [
        "select 1",
        "alter table item add column shelf integer; update item set shelf = id * 7",
        "alter table item rename column shelf to rack",
        "alter table item drop column rack; alter table item add column rack varchar(9); update item set rack = '007'",
        "create table part (id integer primary key, item integer, foreign key (item) references item (id) on delete cascade);
         insert into part values (1, 1), (2, 2)",
        "alter table part add column size integer; update part set size = 5",
        "drop table part; alter table item rename to old_item;
         create table item (sku varchar(20) primary key, weight integer, qty integer, id integer);
         insert into item values ('a', 5, 6, 1), ('b', 7, 8, 1), ('c', 9, 9, 2)",
    ] {
        println!("after {migration}");
        stage.db.run(migration).await;
        stage.assert_undone(&mut shell, "delete from item where id = 1").await;
        stage.assert_undone(&mut shell, "update item set qty = qty + id").await;
        stage.assert_undone(&mut shell, "insert into item (id, sku, qty) values (9, 'cam', 1)").await;
    }
}

async fn a_running_service_sees_a_new_trigger(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let mut shell = stage.shell(&[]).await;
    let sql = "update item set qty = 0 where id = 1";
    stage.assert_undone(&mut shell, sql).await;
    stage.db.run(&audit_trigger(engine).join(";")).await;
    stage.assert_undone_or_refused(&mut shell, sql).await;
    stage
        .db
        .run(engine.pick(
            "drop trigger item_audit on item",
            "drop trigger item_audit",
            "drop trigger item_audit",
        ))
        .await;
    stage.assert_undone(&mut shell, sql).await;
}

async fn a_running_service_locks_a_new_unique_index(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let (mut holder, mut taker) = (stage.shell(&[]).await, stage.shell(&["--lock-wait-ms", "100"]).await);
    let (free, take) = ("delete from item where id = 1", "insert into item values (4, 'bolt', 0)");
    stage.assert_undone(&mut holder, free).await;
    stage.assert_undone(&mut taker, take).await;

    stage.db.run("create unique index item_sku on item (sku)").await;
    holder.begin().await;
    holder.sql(free).await;
    assert_eq!(taker.try_sql(take, &[]).await.unwrap_err().kind, "lock_timeout");
    holder.op("rollback").await;
}

/// The rollback either gives `restored`, or stops for an admin with nothing changed.
async fn assert_exact_or_stopped(engine: Engine, write: &str, migration: &str, query: &str, restored: &str) {
    let stage = Stage::with_items(engine, &[]).await;
    let mut shell = stage.shell(&[]).await;
    shell.begin().await;
    shell.sql(write).await;
    stage.db.run(migration).await;
    let migrated = stage.db.dump().await;
    match shell.try_op("rollback").await {
        Ok(_) => assert_eq!(stage.db.rows(query).await, restored, "{write}, then {migration}"),
        Err(failure) => {
            assert_eq!(failure.kind, "dirty_write", "{write}, then {migration}: {}", failure.message);
            stage.db.dump().await.assert_same(&migrated);
            assert_eq!(stage.db.undo_records().await, 1);
        }
    }
}

async fn a_rollback_after_a_migration_is_exact_or_stops(engine: Engine) {
    let (update, delete) = ("update item set qty = 0 where id = 1", "delete from item where id = 1");
    let first = "select * from item where id = 1";
    for (write, migration, query, restored) in [
        (update, "alter table item rename column qty to amount", first, "1 bolt 10"),
        (delete, "alter table item rename column qty to amount", first, "1 bolt 10"),
        (delete, "alter table item drop column sku", first, "1 10"),
        (update, "alter table item rename to article", "select qty from article where id = 1", "10"),
        (update, "drop table item", "select 'it must stop'", ""),
    ] {
        assert_exact_or_stopped(engine, write, migration, query, restored).await;
    }
}

async fn a_rollback_never_squeezes_a_value_into_a_narrowed_column(engine: Engine) {
    let narrow = engine.pick(
        "alter table item alter sku type varchar(2)",
        "alter table item modify sku varchar(2) not null",
        "",
    );
    for write in ["update item set sku = 'x'", "delete from item"] {
        assert_exact_or_stopped(engine, write, narrow, "select sku from item order by id", "bolt, nut, gear")
            .await;
    }
}

async fn an_old_snapshot_hides_no_migration(engine: Engine) {
    let child = "create table part (id integer primary key, item integer, foreign key (item) references item (id) on delete cascade);
                 insert into part values (1, 1)";
    let column = "alter table item add column shelf integer; update item set shelf = 7";
    let (update, delete) = ("update item set qty = 0 where id = 1", "delete from item where id = 1");
    let stage = Stage::with_items(engine, &["create table other as select 1 as id"]).await;
    let mut shell = stage.shell(&[]).await;
    for (migration, sql) in [(child, delete), (column, delete), (&audit_trigger(engine).join(";"), update)] {
        println!("after {migration}");
        stage.assert_undone(&mut shell, sql).await;
        shell.begin().await;
        shell.op("local_begin").await;
        if engine.is_postgres() {
            shell.sql("set transaction isolation level repeatable read").await;
        }
        shell.sql("select * from other").await;
        stage.db.run(migration).await;
        let migrated = stage.db.dump().await;
        let refusal = shell.try_sql(sql, &[]).await.err().map(|failure| failure.message);
        let causes =
            ["has been migrated", "definition has changed", "trigger item_audit", "could not serialize"];
        assert!(refusal.iter().all(|why| causes.iter().any(|cause| why.contains(cause))), "{refusal:?}");
        shell.op(if refusal.is_some() { "local_rollback" } else { "local_commit" }).await;
        shell.op("rollback").await;
        stage.db.dump().await.assert_same(&migrated);
        stage.assert_undone_or_refused(&mut shell, sql).await;
    }
}
