//! PostgreSQL's catalog is not read while a prepared statement stays valid. Every migration must still show.

use rescind::ErrorKind;
use rescind_tests::{Cluster, Engine, TestDb, on_engines};
use sqlx::postgres::PgPoolOptions;

use crate::service::{client, execute};

on_engines!([postgres newest_postgres] a_long_prepared_statement_sees_each_migration, a_long_prepared_locking_read_follows_a_new_key);

const WRITING: &str = "create or replace function on_write() returns trigger language plpgsql
    as $$ begin insert into audit values (1); return new; end $$";
const STAMPING: &str = "create or replace function on_write() returns trigger language plpgsql
    as $$ begin new.at := now(); return new; end $$";
const PLAIN: &str = "create table item (id integer primary key, qty integer, at timestamptz)";
const PARTITIONED: &str = "create table item (id integer primary key, qty integer, at timestamptz)
    partition by range (id); create table part partition of item default";

async fn a_long_prepared_statement_sees_each_migration(engine: Engine) {
    let cluster = Cluster::start(1).await;
    let rescind = client(&cluster);
    let trigger =
        |table| format!("create trigger t before update on {table} for each row execute function on_write()");
    let (on_item, on_part) = (trigger("item"), trigger("part"));
    let shadow = "create schema postgres; create table postgres.item (id integer, qty integer);
        insert into postgres.item values (1, 0)";
    for (setup, migration) in [
        (&[PLAIN, WRITING][..], &*on_item),
        (&[PLAIN, STAMPING, &on_item], WRITING),
        (&[PARTITIONED, WRITING], &on_part),
        (&[PLAIN], "alter table item drop constraint item_pkey"),
        (&[PLAIN], "create table heir () inherits (item)"),
        (&[PLAIN], shadow),
    ] {
        let rows = ["create table audit (n integer)", "insert into item values (1, 0)"];
        let db = TestDb::new(engine, &[setup, &rows].concat()).await;
        let pool = rescind.wrap(PgPoolOptions::new().max_connections(1).connect(&db.url).await.unwrap());
        let write =
            || rescind.transaction("warm", execute(&pool, "update item set qty = qty + 1 where id = 1"));
        for _ in 0..8 {
            assert_eq!(write().await.unwrap(), 1);
        }
        db.run(migration).await;
        assert_eq!(write().await.map_err(|error| error.kind()), Err(ErrorKind::Unsupported), "{migration}");
        assert_eq!(db.rows("select qty, (select count(*) from audit) from public.item").await, "8 0");
        pool.close().await;
    }
}

async fn a_long_prepared_locking_read_follows_a_new_key(engine: Engine) {
    let (cluster, db) =
        (Cluster::start(1).await, TestDb::new(engine, &[PLAIN, "insert into item values (1, 5)"]).await);
    let rescind = client(&cluster);
    let reader = rescind.wrap(PgPoolOptions::new().max_connections(1).connect(&db.url).await.unwrap());
    let read = || {
        rescind.transaction("warm", execute(&reader, "select qty from item where id = 1 for update nowait"))
    };
    for _ in 0..8 {
        read().await.unwrap();
    }
    db.run("alter table item drop constraint item_pkey, add primary key (id, qty)").await;
    let (writer, open) =
        (rescind.wrap(db.pool::<sqlx::Postgres>().await), rescind.begin("open").await.unwrap());
    open.scope(execute(&writer, "update item set at = now()")).await.unwrap();
    assert_eq!(read().await.unwrap_err().kind(), ErrorKind::LockConflict);
}
