//! Porting an sqlx program means changing its imports. The same source is compiled against sqlx's types and
//! against Rescind's, and must answer alike, commit alike, and roll back to the start.
#![allow(clippy::duplicate_mod, reason = "compiling one file several times is the point")]

use rescind_tests::{Cluster, Engine, TestDb, on_engines};

use crate::service::client;

const SETUP: [&str; 2] = [
    "create table item (id integer primary key, name varchar(20) not null unique, qty integer not null)",
    "insert into item values (1, 'bolt', 10), (2, 'nut', 20)",
];

macro_rules! ported {
    ($test:ident, $engines:tt, $file:literal, $db:ident, $pool:ident, $connection:ident) => {
        #[path = "."]
        mod $test {
            use super::*;

            ported!(@imports plain, sqlx, $file, $db, $pool, $connection);
            ported!(@imports wrapped, rescind, $file, $db, $pool, $connection);
            on_engines!($engines behave_alike);

            async fn behave_alike(engine: Engine) {
                let cluster = Cluster::start(1).await;
                let rescind = client(&cluster);
                let (twin, db) = (TestDb::new(engine, &SETUP).await, TestDb::new(engine, &SETUP).await);
                let start = db.dump().await;
                let wanted = plain::program::run(&twin.pool().await, engine).await.unwrap();
                let pool = rescind.wrap(db.pool().await);

                for (commits, rows) in [(false, start), (true, twin.dump().await)] {
                    let (transaction, pool) = (rescind.begin("habits").await.unwrap(), pool.clone());
                    // Spawned, as a web handler would be, so every future in it must be Send.
                    let program = transaction.scope(async move { wrapped::program::run(&pool, engine).await });
                    assert_eq!(tokio::spawn(program).await.unwrap().unwrap(), wanted);
                    if commits { transaction.commit().await } else { transaction.rollback().await }.unwrap();
                    db.dump().await.assert_same(&rows);
                }
                db.drained().await;
            }
        }
    };
    (@imports $module:ident, $from:ident, $file:literal, $db:ident, $pool:ident, $connection:ident) => {
        #[path = "."]
        #[allow(unused_imports, reason = "not every program uses them all")]
        mod $module {
            use ::$from::{Acquire, Transaction, $connection as Connection, $pool as Pool};
            use sqlx::$db as Db;

            #[path = $file]
            pub mod program;
        }
    };
}

ported!(sqlite_program, [sqlite], "program.rs", Sqlite, SqlitePool, SqliteConnection);
ported!(postgres_program, [postgres newest_postgres], "program.rs", Postgres, PgPool, PgConnection);
ported!(mysql_program, [mariadb mysql], "program.rs", MySql, MySqlPool, MySqlConnection);
ported!(checked_queries, [postgres newest_postgres], "checked.rs", Postgres, PgPool, PgConnection);
