//! Which connections reach the same database, and which of its tables take part.

use rescind_tests::{Cluster, Engine, Shell, TestDb, on_engines, on_every_engine, run_program};

use crate::stage::{ITEMS, Stage};

on_every_engine!(
    two_spellings_of_one_address_share_locks,
    two_databases_share_none,
    another_clusters_undo_records_stop_all_writes,
    only_listed_tables_take_part,
);
on_engines!([postgres newest_postgres mariadb mysql] a_copy_under_another_name_is_another_database);
on_engines!([newest_postgres mysql] a_writable_copy_on_another_server_is_refused);

const TAKE: &str = "update item set qty = qty - 1 where id = 1";
const HASTY: [&str; 2] = ["--lock-wait-ms", "100"];

async fn holder(stage: &Stage) -> Shell {
    let mut holder = stage.shell(&[]).await;
    holder.begin().await;
    holder.sql(TAKE).await;
    holder
}

async fn two_spellings_of_one_address_share_locks(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let _holder = holder(&stage).await;
    let folder = tempfile::tempdir().unwrap();
    let url = match stage.db.url.strip_prefix("sqlite://").and_then(|path| path.rsplit_once('/')) {
        Some((original, file)) => {
            std::os::unix::fs::symlink(original, folder.path().join("link")).unwrap();
            format!("sqlite://{}/link/{file}", folder.path().display())
        }
        None => stage.db.url.replace("127.0.0.1", "localhost"),
    };
    assert_ne!(url, stage.db.url, "this test needs a server at 127.0.0.1");
    assert_eq!(stage.shell_on(&url, &HASTY).await.try_sql(TAKE, &[]).await.unwrap_err().kind, "lock_timeout");
}

async fn two_databases_share_none(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    assert_apart(&stage, holder(&stage).await, &TestDb::new(engine, &ITEMS).await).await;
}

async fn assert_apart(stage: &Stage, mut holder: Shell, other: &TestDb) {
    let mut shell = stage.shell_on(&other.url, &HASTY).await;
    shell.begin().await;
    shell.sql(TAKE).await;
    holder.op("rollback").await;
    shell.op("commit").await;
    let qty = "select qty from item where id = 1";
    assert_eq!([stage.db.number(qty).await, other.number(qty).await], [10, 9]);
}

/// Gives `copy` the rows of Rescind's tables, as restoring a dump would.
async fn copy_own_tables(original: &TestDb, copy: &TestDb) {
    copy.run(&run_program("rescind-sql", &["ddl", "--db", &copy.url], "").await.stdout).await;
    for table in original.own_tables().await {
        copy.run(&format!("delete from {table}")).await;
        for row in original.run(&format!("select * from {table}")).await.rows {
            let literal = |cell: &serde_json::Value| match (cell.as_str(), cell["hex"].as_str()) {
                (Some(text), _) => format!("'{}'", text.replace('\'', "''")),
                (_, Some(hex)) => format!("x'{hex}'"),
                _ => "null".into(),
            };
            copy.run(&format!(
                "insert into {table} values ({})",
                row.iter().map(literal).collect::<Vec<_>>().join(", ")
            ))
            .await;
        }
    }
}

async fn a_copy_under_another_name_is_another_database(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    drop(stage.shell(&[]).await);
    let copy = TestDb::new(engine, &ITEMS).await;
    copy_own_tables(&stage.db, &copy).await;
    assert_apart(&stage, holder(&stage).await, &copy).await;
}

async fn a_writable_copy_on_another_server_is_refused(engine: Engine) {
    let stage = Stage::with_items(engine, &[]).await;
    let mut original = stage.shell(&[]).await;
    let other_server = engine.pick(Engine::Postgres, Engine::MariaDb, engine);
    let copy = TestDb::named(other_server, stage.db.name.clone(), &ITEMS).await;
    copy_own_tables(&stage.db, &copy).await;

    let failure =
        Shell::try_start(&stage.cluster.addresses(), &copy.url, &[]).await.err().expect("the copy attached");
    assert!(failure.message.contains("copy"), "{failure:?}");
    stage.assert_undone(&mut original, TAKE).await;
}

async fn another_clusters_undo_records_stop_all_writes(engine: Engine) {
    let Stage { db, cluster } = {
        let stage = Stage::with_items(engine, &[]).await;
        drop(holder(&stage).await);
        stage
    };
    drop(cluster);

    let (cluster, start) = (Cluster::start(1).await, db.dump().await);
    let mut shell = Shell::start(&cluster.addresses(), &db.url, &[]).await;
    let lone = shell.try_sql(TAKE, &[]).await.unwrap_err();
    shell.begin().await;
    for failure in [lone, shell.try_sql(TAKE, &[]).await.unwrap_err()] {
        assert!(failure.message.contains("admin"), "{failure:?}");
    }
    db.dump().await.assert_same(&start);
    assert_eq!(db.undo_records().await, 1);
}

async fn only_listed_tables_take_part(engine: Engine) {
    let more = [
        "create table visit (page varchar(20))",
        "create table bin (id integer primary key)",
        "create table slot (id integer primary key, bin integer, foreign key (bin) references bin (id) on delete cascade)",
        "insert into bin values (1)",
        "insert into slot values (1, 1)",
    ];
    let mut stage = Stage::with_items(engine, &more).await;
    let url = stage.db.url.clone();
    let tables = async |words: &[&str]| {
        run_program("rescind-sql", &[&["tables", "--db", &url], words].concat(), "").await
    };
    assert_eq!(tables(&[]).await.stdout, "no list: every table takes part\n");
    let misspelt = tables(&["itme"]).await;
    assert!(!misspelt.ok && misspelt.stderr.contains("itme"), "{misspelt:?}");
    assert!(tables(&["item", "slot"]).await.ok);
    assert_eq!(tables(&[]).await.stdout.replace("public.", ""), "item\nslot\n");

    let mut shell = stage.shell(&HASTY).await;
    stage.assert_undone(&mut shell, TAKE).await;
    stage.assert_refused(&mut shell, "insert into bin values (2)", &["bin"]).await;

    // An unlisted table's write that cascades into a listed one still honours locks.
    let mut holder = stage.shell(&[]).await;
    holder.begin().await;
    holder.sql("update slot set id = 2").await;
    assert_eq!(shell.try_sql("delete from bin", &[]).await.unwrap_err().kind, "lock_timeout");
    holder.op("rollback").await;

    stage.cluster.kill(0);
    assert_eq!(shell.sql("insert into visit values ('home')").await.rows_affected, 1);
    assert_eq!(shell.sql("select * from item").await.rows.len(), 3);
    assert_eq!(tables(&["--all"]).await.stdout, "no list: every table takes part\n");
}
