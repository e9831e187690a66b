//! Connection settings, and statements that act on the connection itself.

use rescind_tests::{Argument, Engine, Shell, TestDb, on_engines, on_every_engine, on_every_server};
use serde_json::json;

use crate::stage::{ITEMS, Stage};

on_every_server!(another_process_with_other_settings_rolls_back_exactly);
on_every_engine!(
    transaction_control_in_sql_lets_nothing_commit_unlogged,
    a_wrong_argument_count_neither_hangs_nor_writes_unlogged,
    own_tables_are_out_of_reach,
);
on_engines!([mariadb mysql] keys_that_step_by_more_than_one, other_sql_modes_are_read_rightly, settings_that_would_mislead_capture_are_refused);
on_engines!([postgres newest_postgres] the_search_path_decides_which_table_is_meant);
on_engines!([sqlite mariadb mysql] a_write_to_another_database_is_refused);

const POSTGRES_VALUES: &str = r"
    create table v (at timestamptz primary key, day date, span interval, ratio float8, bytes bytea, list timestamptz[]);
    insert into v values
      ('2024-11-03 05:30:00.000001+00', '2024-03-04', '-1 day -2 hours', 0.1::float8 + 0.2, '\x5c00', '{2024-01-02 03:04+00}'),
      ('2024-11-03 06:30:00.000001+00', '2024-04-03', '1 year -1 second', 1e-320, '', '{}')";
const POSTGRES_SETTINGS: &str = "
    set timezone = 'America/New_York'; set datestyle = 'SQL, DMY'; set intervalstyle = sql_standard;
    set extra_float_digits = -5; set bytea_output = escape; set array_nulls = off";

const MYSQL_VALUES: &str = r"
    create table v (at timestamp(6) primary key, day date, span time(3), ratio float, bytes varbinary(9), list varchar(9));
    insert into v values
      ('2024-11-03 05:30:00.000001', '2024-03-04', '-26:00:00.5', 1.0000001, x'5c00', 'é\\😀'),
      ('2024-11-03 06:30:00.000001', '2024-04-03', '0:0:0', 16777216, '', '')";
const MYSQL_SETTINGS: &str = "set time_zone = '+09:30', sql_mode = 'ANSI_QUOTES,TRADITIONAL'";

async fn another_process_with_other_settings_rolls_back_exactly(engine: Engine) {
    let stage = Stage::new(engine, &[engine.pick(POSTGRES_VALUES, MYSQL_VALUES, "")]).await;
    let start = stage.db.dump().await;
    let odd = ["--on-connect", engine.pick(POSTGRES_SETTINGS, MYSQL_SETTINGS, "")];
    let settings = engine.pick(
        "select current_setting('timezone'), current_setting('datestyle'), current_setting('extra_float_digits')",
        "select concat(@@time_zone, @@sql_mode, @@foreign_key_checks, @@sql_select_limit)",
        "",
    );

    let elsewhere = TestDb::empty(Engine::Sqlite).await;
    let mut initiator = stage.shell_on(&elsewhere.url, &[]).await;
    for (writer, undoer) in [(&odd[..], &[][..]), (&[], &odd)] {
        for sql in
            ["delete from v", "update v set day = null, span = null, ratio = 0, bytes = null, list = null"]
        {
            let mut writer = stage.shell(writer).await;
            writer.ask(json!({"op": "join", "context": initiator.begin().await["context"]})).await.unwrap();
            writer.op("local_begin").await;
            let before = writer.sql(settings).await.rows;
            assert_eq!(writer.sql(sql).await.rows_affected, 2);
            assert_eq!(writer.sql(settings).await.rows, before, "capture changed the caller's settings");
            writer.op("local_commit").await;
            drop(writer);

            let _undoer = stage.shell(undoer).await;
            initiator.op("rollback").await;
            stage.db.dump().await.assert_same(&start);
        }
    }

    // Lock keys agree too.
    let (mut holder, mut waiter) = (stage.shell(&odd).await, stage.shell(&["--lock-wait-ms", "100"]).await);
    holder.begin().await;
    holder.sql("update v set ratio = 1").await;
    assert_eq!(waiter.try_sql("update v set ratio = 2", &[]).await.unwrap_err().kind, "lock_timeout");
}

async fn transaction_control_in_sql_lets_nothing_commit_unlogged(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let (mut shell, start) = (stage.shell(&[]).await, stage.db.dump().await);
    for sql in [
        "commit",
        "end",
        "/* why not */ COMMIT AND CHAIN",
        "begin",
        "start transaction",
        "rollback",
        "set autocommit = 1",
        "lock tables item write",
        "analyze table item",
        "select 1; commit",
        "select 1 end; commit",
        "/*! commit */",
        "/*M! commit */",
        "execute immediate 'commit'",
        "release savepoint _sqlx_savepoint_1",
    ] {
        shell.begin().await;
        shell.op("local_begin").await;
        shell.sql("update item set qty = 0 where id = 1").await;
        let _ = shell.try_sql(sql, &[]).await;
        let _ = shell.try_sql("update item set qty = 0 where id = 2", &[]).await;
        shell.try_op("rollback").await.unwrap_or_else(|failure| panic!("after {sql}: {failure:?}"));
        assert_eq!(stage.db.dump().await.difference(&start, &[]), None, "after {sql}");
    }
}

async fn a_wrong_argument_count_neither_hangs_nor_writes_unlogged(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let (mut shell, start) = (stage.shell(&[]).await, stage.db.dump().await);
    for sql in ["update item set qty = ? where id = ?", "insert into item values (? + 10, 'cam', ?)"] {
        for count in [1, 3, 4] {
            shell.begin().await;
            let reply = shell.try_sql(&engine.spell(sql), &vec![Argument::Integer(1); count]).await;
            // SQLite takes a missing argument for NULL, and only MySQL minds a spare one.
            assert!(reply.is_err() || engine.pick(count > 2, false, true), "{sql} with {count}: {reply:?}");
            shell.op("rollback").await;
            stage.db.dump().await.assert_same(&start);
        }
    }
    stage.assert_undone(&mut shell, "delete from item").await;
}

async fn own_tables_are_out_of_reach(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let (mut shell, start) = (stage.shell(&[]).await, stage.db.dump().await);
    shell.begin().await;
    shell.sql("delete from item").await;
    for table in stage.db.own_tables().await {
        shell.refused(&format!("delete from {table}")).await;
    }
    shell.op("rollback").await;
    stage.db.dump().await.assert_same(&start);
}

async fn keys_that_step_by_more_than_one(engine: Engine) {
    let setup = [
        "create table event (id integer auto_increment primary key, n integer)",
        "insert into event values (1, 0), (4, 0)",
    ];
    let stage = Stage::new(engine, &setup).await;
    let mut shell =
        stage.shell(&["--on-connect", "set auto_increment_increment = 5, auto_increment_offset = 3"]).await;
    stage.assert_undone(&mut shell, "insert into event (n) values (1), (2), (3)").await;
    stage.assert_undone(&mut shell, "insert into event (n) select id from event").await;
    stage.assert_undone(&mut shell, "insert into event values (null, 1), (0, 2), (500, 3), (null, 4)").await;
}

async fn other_sql_modes_are_read_rightly(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    for (mode, sql) in [
        ("ANSI_QUOTES", r#"update "item" set "qty" = 0 where "sku" = 'nut'"#),
        ("NO_AUTO_VALUE_ON_ZERO", "insert into item values (0, 'zero', 0)"),
        ("", "insert into item values ('7x', repeat('long', 9), 1e30), (8.6, 'rounded', null)"),
    ] {
        let mut shell = stage.shell(&["--on-connect", &format!("set sql_mode = '{mode}'")]).await;
        stage.assert_undone_or_refused(&mut shell, sql).await;
    }
}

async fn settings_that_would_mislead_capture_are_refused(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let (mut shell, start) = (stage.shell(&[]).await, stage.db.dump().await);
    for (set, name, write) in [
        // The same text has another WHERE.
        (
            "set sql_mode = 'NO_BACKSLASH_ESCAPES'",
            "NO_BACKSLASH_ESCAPES",
            r"update item set sku = 'a\' where id > 1 -- ' where id = 1",
        ),
        // A query for images would miss rows.
        ("set sql_select_limit = 1", "sql_select_limit", "delete from item"),
    ] {
        let attached =
            Shell::try_start(&stage.cluster.addresses(), &stage.db.url, &["--on-connect", set]).await;
        assert!(attached.is_err_and(|failure| failure.message.contains(name)), "{set}");

        shell.begin().await;
        shell.op("local_begin").await;
        shell.refused(set).await;
        let _ = shell.try_sql(write, &[]).await;
        let _ = shell.try_op("local_commit").await;
        shell.op("rollback").await;
        stage.db.dump().await.assert_same(&start);
    }
}

async fn the_search_path_decides_which_table_is_meant(engine: Engine) {
    let tenant = [
        "create schema tenant",
        "create table tenant.item (sku text primary key, qty integer, id integer)",
        "insert into tenant.item values ('theirs', 5, 1), ('also', 6, 1)",
    ];
    let stage = Stage::with_items(engine, &tenant).await;
    let sql = "update item set qty = 0 where id = 1";
    stage.assert_undone(&mut stage.shell(&["--on-connect", "set search_path = tenant"]).await, sql).await;

    // One pool serves both, as where a service switches tenants for each request.
    let (mut shell, start) = (stage.shell(&[]).await, stage.db.dump().await);
    shell.begin().await;
    for (schema, rows) in [("public", 1), ("tenant", 2), ("public", 1)] {
        shell.op("local_begin").await;
        shell.sql(&format!("set local search_path = {schema}")).await;
        assert_eq!(shell.sql(sql).await.rows_affected, rows, "in {schema}");
        shell.op("local_commit").await;
    }
    shell.op("rollback").await;
    stage.db.dump().await.assert_same(&start);
}

async fn a_write_to_another_database_is_refused(engine: Engine) {
    let (stage, other) = (Stage::with_items(engine, &[]).await, TestDb::new(engine, &ITEMS).await);
    let (name, start) = (&other.name, other.dump().await);
    let attach = format!(
        "attach '{}' as {name}",
        other.url.trim_start_matches("sqlite://").trim_end_matches("?mode=rwc")
    );
    let mut shell = stage.shell(&["--on-connect", engine.pick("", "select 1", &attach)]).await;
    stage.assert_refused(&mut shell, &format!("delete from {name}.item"), &[name]).await;
    stage
        .assert_undone(&mut shell, &format!("insert into item select id + 3, sku, qty from {name}.item"))
        .await;
    other.dump().await.assert_same(&start);
}
