//! Services that log in with few rights.

use rescind_tests::{Engine, Shell, TestDb, on_engines, on_every_server, run_program};
use serde_json::json;

use crate::stage::{Stage, audit_trigger};

on_every_server!(
    each_role_undoes_its_own_branches,
    a_write_whose_inverse_is_forbidden_is_refused,
    a_trigger_counts_though_the_role_cannot_see_it,
    a_cascade_counts_though_the_role_cannot_see_it,
    a_role_that_cannot_create_tables_is_given_the_ddl,
);
on_engines!([postgres newest_postgres] row_level_security_is_refused_where_it_applies, rights_on_some_columns);

on_engines!([mariadb mysql] a_view_counts_though_its_text_is_hidden, a_function_counts_though_only_its_caller_is_seen, a_cascade_into_a_hidden_database_is_refused);

/// Makes a role with these grants and the use of Rescind's tables, and returns its URL.
async fn role(stage: &mut Stage, grants: &[&str]) -> String {
    drop(stage.shell(&[]).await);
    let (role, url) = stage.db.create_role().await;
    let own = stage
        .db
        .own_tables()
        .await
        .into_iter()
        .map(|table| format!("select, insert, update, delete on {table}"));
    for grant in own.chain(grants.iter().map(ToString::to_string)) {
        stage.db.run(&format!("grant {grant} to {role}")).await;
    }
    url
}

async fn each_role_undoes_its_own_branches(engine: Engine) {
    let mut stage = Stage::with_items(engine, &["create table sale (id integer primary key)"]).await;
    let (stock, sales) = (role(&mut stage, &["all on item"]).await, role(&mut stage, &["all on sale"]).await);
    let (mut stock, mut sales) = (stage.shell_on(&stock, &[]).await, stage.shell_on(&sales, &[]).await);
    let start = stage.db.dump().await;

    for end in ["rollback", "commit"] {
        let context = &stock.begin().await["context"];
        sales.ask(json!({"op": "join", "context": context})).await.unwrap();
        for id in 1..3 {
            stock.sql("update item set qty = qty - 1 where id = 1").await;
            sales.sql(&format!("insert into sale values ({id})")).await;
        }
        stock.op(end).await;
        stage.db.drained().await;
        assert_eq!(stage.db.dump().await.difference(&start, &[]).is_none(), end == "rollback");
    }
}

async fn a_write_whose_inverse_is_forbidden_is_refused(engine: Engine) {
    let mut stage = Stage::with_items(engine, &[]).await;
    // Only with this right does MySQL show a role that a table has no triggers.
    let adds = role(&mut stage, &["select, insert, update, trigger on item"]).await;
    let removes = role(&mut stage, &["select, delete, update, trigger on item"]).await;

    let mut shell = stage.shell_on(&adds, &[]).await;
    stage.assert_refused(&mut shell, "insert into item values (4, 'cam', 1)", &["item", "delete"]).await;
    stage.assert_undone(&mut shell, "update item set qty = 0").await;
    shell.begin().await;
    let forbidden = shell.try_sql("delete from item", &[]).await.unwrap_err();
    assert!(["database", "unsupported"].contains(&&*forbidden.kind), "{forbidden:?}");

    let mut shell = stage.shell_on(&removes, &[]).await;
    stage.assert_refused(&mut shell, "delete from item where id = 1", &["item", "insert"]).await;
}

async fn a_trigger_counts_though_the_role_cannot_see_it(engine: Engine) {
    let mut stage = Stage::with_items(engine, &audit_trigger(engine)).await;
    let url = role(&mut stage, &["select, insert, update, delete on item"]).await;
    stage.assert_undone_or_refused(&mut stage.shell_on(&url, &[]).await, "update item set qty = 0").await;
}

async fn a_cascade_counts_though_the_role_cannot_see_it(engine: Engine) {
    let children = [
        "create table part (id integer primary key, item integer, foreign key (item) references item (id) on delete cascade)",
        "insert into part values (1, 1)",
    ];
    let mut stage = Stage::with_items(engine, &children).await;
    let url = role(&mut stage, &["all on item"]).await;
    stage
        .assert_undone_or_refused(&mut stage.shell_on(&url, &[]).await, "delete from item where id = 1")
        .await;
}

async fn a_view_counts_though_its_text_is_hidden(engine: Engine) {
    let views = [
        "create function drain() returns integer deterministic begin update item set qty = 0; return 1; end",
        "create function stock() returns integer deterministic return (select sum(qty) from item)",
        "create view writing as select drain() as n",
        "create view reading as select stock() as n",
    ];
    let mut stage = Stage::with_items(engine, &views).await;
    let url = role(&mut stage, &["select on writing", "select on reading"]).await;
    let mut shell = stage.shell_on(&url, &[]).await;
    stage.assert_refused(&mut shell, "select n from writing", &["writing", "writes"]).await;
    shell.op("local_begin").await;
    assert_eq!(shell.sql("select n from reading").await.rows, [[json!(60)]]);
}

async fn a_function_counts_though_only_its_caller_is_seen(engine: Engine) {
    let code = [
        "create table audit (qty integer)",
        "create function logged(n integer) returns integer deterministic begin insert into audit values (n); return n; end",
        "create view writing as select logged(1) as n",
        "create trigger note before insert on item for each row set new.qty = logged(new.qty)",
        "create trigger tidy before update on item for each row set new.sku = lower(trim(new.sku))",
    ];
    let mut stage = Stage::with_items(engine, &code).await;
    let url = role(&mut stage, &["select, show view on writing", "all on item"]).await;
    let mut shell = stage.shell_on(&url, &[]).await;
    stage.assert_refused(&mut shell, "select n from writing", &["writing", "writes"]).await;
    stage.assert_refused(&mut shell, "insert into item values (4, 'cam', 1)", &["note", "function"]).await;
    stage.assert_undone(&mut shell, "update item set sku = ' CAM'").await;
}

async fn a_cascade_into_a_hidden_database_is_refused(engine: Engine) {
    let children = [
        "create table part (id integer primary key, item integer, foreign key (item) references item (id) on delete cascade)",
        "create table note (id integer primary key, part integer, foreign key (part) references part (id) on delete set null)",
        "insert into part values (1, 1)",
    ];
    let mut stage = Stage::with_items(engine, &children).await;
    let url = role(&mut stage, &["all on *"]).await;
    let delete = "delete from item where id = 1";
    stage.assert_undone(&mut stage.shell_on(&url, &[]).await, delete).await;

    let own = stage.db.rows("select database()").await;
    let child = format!(
        "create table fitting (id integer primary key, part integer,
           foreign key (part) references {own}.part (id) on delete cascade)"
    );
    let hidden = TestDb::new(engine, &[&child, "insert into fitting values (1, 1)"]).await;
    let mut shell = stage.shell_on(&url, &[]).await;
    stage.assert_refused(&mut shell, delete, &["another database"]).await;
    stage.assert_undone(&mut shell, "update item set qty = 0").await;
    assert_eq!(hidden.number("select count(*) from fitting").await, 1);
    hidden.run("drop table fitting").await;
}

async fn a_role_that_cannot_create_tables_is_given_the_ddl(engine: Engine) {
    let mut stage = Stage::with_items(engine, &[]).await;
    let (name, url) = stage.db.create_role().await;
    stage.db.run(&format!("grant all on item to {name}")).await;
    if engine.is_postgres() {
        stage.db.run("revoke create on schema public from public").await;
    } else {
        // Or MySQL might be hiding a child table.
        stage.db.run(&format!("grant select on * to {name}")).await;
    }
    let failure =
        Shell::try_start(&stage.cluster.addresses(), &url, &[]).await.err().expect("no undo_log, no start");
    assert!(failure.message.contains("rescind-sql ddl"), "{failure:?}");

    let ddl = run_program("rescind-sql", &["ddl", engine.pick("postgres", "mysql", "")], "").await;
    stage.db.run(&ddl.stdout).await;
    for table in stage.db.own_tables().await {
        stage.db.run(&format!("grant select, insert, update, delete on {table} to {name}")).await;
    }
    stage.assert_undone(&mut stage.shell_on(&url, &[]).await, "delete from item").await;
}

async fn row_level_security_is_refused_where_it_applies(engine: Engine) {
    let policy = [
        "alter table item enable row level security",
        "create policy stocked on item using (qty > 0) with check (true)",
    ];
    let mut stage = Stage::with_items(engine, &policy).await;
    let url = role(&mut stage, &["all on item"]).await;
    let mut subject = stage.shell_on(&url, &[]).await;
    stage.assert_refused(&mut subject, "update item set qty = 0", &["item", "row-level security"]).await;
    assert_eq!(subject.sql("select * from item").await.rows.len(), 3);
    stage.assert_undone(&mut stage.shell(&[]).await, "update item set qty = 0").await;
}

async fn rights_on_some_columns(engine: Engine) {
    let mut stage = Stage::with_items(engine, &[]).await;
    let sees_all = role(&mut stage, &["select, update (qty) on item"]).await;
    let sees_some = role(&mut stage, &["select (id, qty), insert (id, qty), delete on item"]).await;
    stage
        .assert_undone(&mut stage.shell_on(&sees_all, &[]).await, "update item set qty = 0 where id = 1")
        .await;
    stage
        .assert_refused(
            &mut stage.shell_on(&sees_some, &[]).await,
            "delete from item where id = 1",
            &["item"],
        )
        .await;
}
