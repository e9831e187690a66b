//! A wrapped pool of whichever kind a URL names. A real service knows its database, and holds the pool itself.

use anyhow::{Context, Result, bail};
use rescind::{MySqlPool, PgPool, Rescind, SqlitePool, Xid};
use sqlx::AssertSqlSafe;

pub enum Store {
    Postgres(PgPool),
    MySql(MySqlPool),
    Sqlite(SqlitePool),
}

macro_rules! with_pool {
    ($store:expr, $pool:ident => $work:expr) => {
        match $store {
            Store::Postgres($pool) => $work,
            Store::MySql($pool) => $work,
            Store::Sqlite($pool) => $work,
        }
    };
}

impl Store {
    pub async fn open(rescind: &Rescind, url: &str) -> Result<Self> {
        let store = match url.split(':').next() {
            Some("postgres" | "postgresql") => Self::Postgres(rescind.wrap(sqlx::Pool::connect_lazy(url)?)),
            Some("mysql" | "mariadb") => Self::MySql(rescind.wrap(sqlx::Pool::connect_lazy(url)?)),
            Some("sqlite") => Self::Sqlite(rescind.wrap(sqlx::Pool::connect_lazy(url)?)),
            _ => bail!("a database's URL must begin with postgres://, mysql:// or sqlite://"),
        };
        if let Self::Sqlite(_) = store {
            store.unprotected("PRAGMA journal_mode = WAL").await?;
        }
        with_pool!(&store, pool => pool.ready().await)
            .context("can't attach a database to the coordinator")?;
        Ok(store)
    }

    /// Runs a write in the current global transaction, and returns how many rows it changed.
    pub async fn execute(&self, sql: &str, arguments: &[i64]) -> Result<u64> {
        let sql = match self {
            Self::Postgres(_) => {
                (1..=arguments.len()).fold(sql.to_owned(), |sql, n| sql.replacen('?', &format!("${n}"), 1))
            }
            _ => sql.to_owned(),
        };
        with_pool!(self, pool => {
            let query = arguments.iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, value| query.bind(value));
            Ok(query.execute(pool).await?.rows_affected())
        })
    }

    pub async fn number(&self, sql: &str) -> Result<i64> {
        Ok(with_pool!(self, pool => sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(pool).await?))
    }

    pub async fn unprotected(&self, sql: &str) -> Result<()> {
        Ok(
            with_pool!(self, pool => sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool.unprotected()).await.map(drop))?,
        )
    }

    pub async fn pending_undo(&self, xid: Xid) -> Result<Vec<String>> {
        Ok(with_pool!(self, pool => pool.pending_undo(xid).await?))
    }
}
