//! `rescind-sql check`, and the declarations that answer its findings.

use rescind_tests::{Engine, TestDb, on_engines, on_every_engine, on_every_server, run_program};

use crate::stage::{ITEMS, Stage, audit_trigger};

on_every_engine!(
    check_passes_a_plain_schema_and_changes_nothing,
    a_declared_trigger_is_let_through,
    a_misspelt_counter_is_reported
);
on_every_server!(check_lists_what_would_be_refused, a_declared_function_is_let_through);
on_engines!([postgres newest_postgres] own_tables_can_live_in_another_schema);

async fn check_passes_a_plain_schema_and_changes_nothing(engine: Engine) {
    let db = TestDb::new(engine, &ITEMS).await;
    let checked = run_program("rescind-sql", &["check", "--db", &db.url], "").await;
    assert!(checked.ok && checked.stdout == "0 findings\n", "{checked:?}");
    assert_eq!(db.own_tables().await, [""; 0]);
}

async fn check_lists_what_would_be_refused(engine: Engine) {
    let db = TestDb::new(engine, &[&ITEMS[..], &audit_trigger(engine)].concat()).await;
    db.run("create table fine (id integer primary key)").await;
    let subjects = async |flags: &[&str]| {
        let checked =
            run_program("rescind-sql", &[&["check", "--json", "--db", &db.url], flags].concat(), "").await;
        assert!(!checked.ok, "{checked:?}");
        let findings =
            checked.stdout.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        let described = |finding: serde_json::Value| {
            assert_ne!(finding["remedy"].as_str().unwrap(), "");
            format!("{} {}\n", finding["subject"], finding["reason"])
        };
        findings.map(described).collect::<String>()
    };

    let found = subjects(&[]).await;
    assert!(found.contains("item_audit") && found.contains("key") && !found.contains("fine"), "{found}");
    let found = subjects(&["--harmless-trigger", "item_audit"]).await;
    assert!(!found.contains("item_audit") && found.contains("audit"), "{found}");
}

async fn a_declared_trigger_is_let_through(engine: Engine) {
    let stage = Stage::with_items(engine, &audit_trigger(engine)).await;
    let sql = "update item set qty = 0 where id = 1";
    stage.assert_undone_or_refused(&mut stage.shell(&["--harmless-trigger", "another"]).await, sql).await;

    let mut shell = stage.shell(&["--harmless-trigger", "item_audit"]).await;
    shell.begin().await;
    shell.sql(sql).await;
    assert_eq!(stage.db.rows("select qty from audit").await, "0");
    shell.op("rollback").await;
    assert_eq!(stage.db.number("select qty from item where id = 1").await, 10);
}

async fn a_declared_function_is_let_through(engine: Engine) {
    let function = engine.pick(
        "create function logged(n integer) returns integer language sql as 'insert into audit values (n) returning n'",
        "create function logged(n integer) returns integer deterministic begin insert into audit values (n); return n; end",
        "",
    );
    let stage = Stage::with_items(engine, &["create table audit (qty integer)", function]).await;
    let sql = "update item set qty = logged(5) where id = 1";
    stage.assert_refused(&mut stage.shell(&[]).await, sql, &["logged", "harmless"]).await;

    let mut shell = stage.shell(&["--harmless-function", "logged"]).await;
    shell.begin().await;
    shell.sql(sql).await;
    shell.op("rollback").await;
    assert_eq!(stage.db.rows("select i.qty, a.qty from item i, audit a where id = 1").await, "10 5");
}

async fn a_misspelt_counter_is_reported(engine: Engine) {
    let db = TestDb::new(engine, &ITEMS).await;
    for (counter, fine) in [
        ("item.qty", true),
        ("item.qtty", false),
        ("itme.qty", false),
        ("item.sku", false),
        ("item.id", false),
    ] {
        let checked = run_program("rescind-sql", &["check", "--db", &db.url, "--counter", counter], "").await;
        let named = counter.split('.').any(|name| checked.stdout.contains(name));
        assert_eq!((checked.ok, named), (fine, !fine), "{counter}: {checked:?}");
    }
}

async fn own_tables_can_live_in_another_schema(engine: Engine) {
    let stage = Stage::with_items(engine, &[r#"create schema "Side Car""#]).await;
    stage.assert_undone(&mut stage.shell(&["--schema", "Side Car"]).await, "delete from item").await;
    assert_eq!(stage.db.number(r#"select count(*) from "Side Car".undo_log"#).await, 0);
    assert_eq!(stage.db.own_tables().await, [""; 0]);
}
