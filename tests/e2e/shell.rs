//! `rescind-sql` as a person or a program uses it.

use rescind_tests::{Engine, Finished, TestDb, on_every_engine, run_program};
use serde_json::json;

use crate::stage::{ITEMS, Stage};

on_every_engine!(
    a_script_tries_sql_and_takes_it_back,
    an_embedded_coordinator_leaves_nothing_behind,
    arguments_and_cells_keep_their_types
);

async fn script(db: &TestDb, text: &str) -> Finished {
    run_program("rescind-sql", &["--db", &db.url, "--embedded"], text).await
}

async fn a_script_tries_sql_and_takes_it_back(engine: Engine) {
    let db = TestDb::new(engine, &ITEMS).await;
    let start = db.dump().await;
    let text = "-- a comment; not a statement\n\\begin\nupdate item\n  set sku = 'a;b' -- ;\n  where id = 1;\n\
                select sku, qty, null as missing from item where id = 1; delete from item where id > 1;\n\\undo\n\\rollback\n";

    for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n").trim_end())] {
        let Finished { ok, stdout, stderr } = script(&db, &text).await;
        assert!(ok, "{stderr}");
        let table = "ok, 1 row\n| sku | qty | missing |\n|-----|-----|---------|\n| a;b | 10  | NULL    |\n1 row\nok, 2 rows\n";
        assert!(stdout.contains(table), "{stdout}");
        assert!(
            stdout.contains("'bolt'") && stdout.ends_with("a rollback would run 3 statements\nrolled back\n"),
            "{stdout}"
        );
        db.dump().await.assert_same(&start);
    }
}

/// The next run has another cluster id, to which a leftover record would be a stranger's.
async fn an_embedded_coordinator_leaves_nothing_behind(engine: Engine) {
    let db = TestDb::new(engine, &ITEMS).await;
    let add = "update item set qty = qty + 1 where id = 1;";
    for (text, ok, qty) in [
        (format!("\\begin\n{add}\n\\commit\n"), true, 11),
        (format!("\\begin\n{add}\n"), true, 11),
        (format!("\\begin\n{add}\nselect nonsense;\n\\commit\n"), false, 11),
        (format!("\\begin\n{add}\n{}\n\\commit\n", add.trim_end_matches(';')), false, 11),
        (
            format!(
                "\\begin\n\\local begin\n{add}\n\\local begin\n{add}\n\\local rollback\n\\local commit\n\\commit\n"
            ),
            true,
            12,
        ),
        (add.to_owned(), true, 13),
        (add.replace(';', ""), false, 13),
    ] {
        let finished = script(&db, &text).await;
        assert_eq!(finished.ok, ok, "{text}: {finished:?}");
        assert_eq!(
            (db.number("select qty from item where id = 1").await, db.undo_records().await),
            (qty, 0),
            "{text}"
        );
    }
}

#[tokio::test]
async fn with_no_flags_it_opens_a_scratch_database_and_values_stay_text() {
    let text = "\\plain create table t (id integer primary key,\n note text);\n\\begin\n\
                insert into t values (1, char(27) || '[2J' || char(10));\nselect note, x'ff00' from t;\ndelete from t;\n\\undo\n";
    let Finished { ok, stdout, stderr } = run_program("rescind-sql", &[], text).await;
    assert!(
        ok && stdout.contains(r"| \u{1b}[2J\n | x'ff00' |") && !stdout.contains('\u{1b}'),
        "{stdout}{stderr}"
    );
}

#[tokio::test]
async fn bad_flags_are_explained_without_the_password() {
    for (arguments, words) in [
        (&["--db", "oracle://user:hunter2@127.0.0.1/db"][..], "must begin with postgres://"),
        (&["--db", "sqlite:///no/such/folder/app.db"], "can't open the database"),
        (&["check"], "--db URL"),
    ] {
        let Finished { ok, stderr, .. } = run_program("rescind-sql", arguments, "").await;
        assert!(!ok && stderr.contains(words) && !stderr.contains("hunter2"), "{stderr}");
    }
}

async fn arguments_and_cells_keep_their_types(engine: Engine) {
    let table = format!(
        "create table t (id bigint primary key, f double precision, s text, b {})",
        engine.pick("bytea", "blob", "blob")
    );
    let stage = Stage::new(engine, &[&table]).await;
    let mut shell = stage.shell(&[]).await;
    let row = json!([i64::MIN, 1.5, "é\n", {"hex": "00ff"}]);
    let insert = json!({"op": "sql", "sql": engine.spell("insert into t values (?, ?, ?, ?)"), "args": row});
    assert_eq!(shell.ask(insert).await.unwrap()["rows_affected"], 1);
    assert_eq!(json!(shell.sql("select * from t").await.rows), json!([row]));
}

#[tokio::test]
async fn a_bad_request_gets_one_reply_and_costs_nothing() {
    let stage = Stage::with_items(Engine::Sqlite, &[]).await;
    let mut shell = stage.shell(&[]).await;
    shell.begin().await;
    shell.sql("delete from item").await;
    let deep = "[".repeat(100_000);
    for line in [
        &b"not json"[..],
        b"\xff\xfe",
        deep.as_bytes(),
        br#"{"op":"dance"}"#,
        br#"{"op":"sql"}"#,
        br#"{"op":"sql","sql":"select ?","args":[{"hex":"0"}]}"#,
        br#"{"op":"local_commit"}"#,
        br#"{"op":"begin"}"#,
    ] {
        shell.send_line(line).await;
        assert_eq!(
            shell.reply().await.unwrap_err().kind,
            "bad_request",
            "{:.60}",
            String::from_utf8_lossy(line)
        );
    }
    assert_eq!(
        shell.ask(json!({"op": "join", "context": "junk"})).await.unwrap_err().kind,
        "invalid_context"
    );

    shell.send_line(b"\r\n\xef\xbb\xbf{\"op\":\"rollback\"}\r").await;
    shell.reply().await.unwrap();
    assert_eq!(stage.db.number("select count(*) from item").await, 3);
}

#[tokio::test]
async fn a_refusal_points_to_the_shells_own_way_round() {
    let Finished { ok, stderr, .. } = run_program("rescind-sql", &[], "create table t (id integer);").await;
    assert!(!ok && stderr.starts_with("error: refused") && stderr.ends_with("with \\plain\n"), "{stderr}");
}
