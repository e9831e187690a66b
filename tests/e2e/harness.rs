//! Other tests trust the dumps, so these show that a dump sees what it must.

use rescind_tests::{Engine, TestDb, on_every_engine};

on_every_engine!(a_dump_tells_near_values_apart);

async fn a_dump_tells_near_values_apart(engine: Engine) {
    let setup = [
        "create table t (id integer primary key, name varchar(9), size float)",
        "create table undo_log (n int)",
    ];
    let db = TestDb::new(engine, &setup).await;
    db.run("insert into t values (1, 'a', 1.0000001)").await;
    for change in ["name = 'A'", "name = 'A '", "name = null", "name = 'null'", "size = 1.0000003"] {
        let before = db.dump().await;
        db.run("insert into undo_log values (1)").await;
        db.dump().await.assert_same(&before);

        db.run(&format!("update t set {change}")).await;
        let after = db.dump().await;
        assert!(after.difference(&before, &[]).is_some(), "{change}");
        assert_eq!(after.difference(&before, &[format!("t.{}", &change[..4])]), None);
    }
}
