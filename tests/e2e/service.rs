//! A service inside the test's own process: a client, and a wrapped pool on a new database of accounts.

use rescind::{Pool, Rescind};
use rescind_tests::{Cluster, Engine, PATIENCE, Statement, TestDb};

/// A database type, as the generic tests need it.
pub trait Db: rescind::Database + rescind_sql::Driver {}
impl<DB: rescind::Database + rescind_sql::Driver> Db for DB {}

pub const ACCOUNTS: [&str; 2] = [
    "create table account (id integer primary key, balance integer not null)",
    "insert into account values (1, 100), (2, 100), (3, 100)",
];

pub struct Service<DB: Db> {
    pub rescind: Rescind,
    pub pool: Pool<DB>,
    pub db: TestDb,
}

/// A client whose waits a slow machine won't use up.
pub fn client(cluster: &Cluster) -> Rescind {
    Rescind::builder(cluster.addresses()).lock_wait(PATIENCE / 3).quorum_wait(PATIENCE / 3).build().unwrap()
}

pub async fn execute<'c, DB: Db>(
    executor: impl sqlx::Executor<'c, Database = DB>,
    sql: &str,
) -> Result<u64, rescind::Error> {
    Ok(Statement::Prepared(sql, &[]).run(executor).await?.rows_affected)
}

pub fn add(id: u32, amount: i32) -> String {
    format!("update account set balance = balance + {amount} where id = {id}")
}

impl<DB: Db> Service<DB> {
    pub async fn start(engine: Engine, rescind: Rescind) -> Self {
        let db = TestDb::new(engine, &ACCOUNTS).await;
        let pool = rescind.wrap(db.pool::<DB>().await);
        pool.ready().await.unwrap();
        Self { rescind, pool, db }
    }

    pub async fn add(&self, id: u32, amount: i32) -> Result<(), rescind::Error> {
        assert_eq!(execute(&self.pool, &add(id, amount)).await?, 1);
        Ok(())
    }

    pub async fn balances(&self) -> String {
        self.db.rows("select balance from account order by id").await
    }

    /// The balances once phase two is over.
    pub async fn final_balances(&self) -> String {
        self.db.drained().await;
        self.balances().await
    }
}
