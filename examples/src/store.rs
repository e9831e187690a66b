//! A wrapped pool of whichever kind a URL names. A real service knows its database, and holds the pool itself.

use anyhow::{Context, Result, bail};
use rescind::{MySqlPool, PgPool, Rescind, SqlitePool, WrapOptions, Xid};
use sqlx::{
    AssertSqlSafe,
    pool::PoolOptions,
    sqlite::{SqliteConnectOptions, SqliteJournalMode},
};

#[derive(Clone)]
pub enum Store {
    Postgres(PgPool),
    MySql(MySqlPool),
    Sqlite(SqlitePool),
}

/// Gives the work a [`Store`]'s pool, as its own type.
#[macro_export]
macro_rules! with_pool {
    ($store:expr, $pool:ident => $work:expr) => {
        match $store {
            $crate::Store::Postgres($pool) => $work,
            $crate::Store::MySql($pool) => $work,
            $crate::Store::Sqlite($pool) => $work,
        }
    };
}

impl Store {
    pub async fn open(rescind: &Rescind, url: &str, options: WrapOptions) -> Result<Self> {
        let store = match url.split(':').next() {
            Some("postgres" | "postgresql") => {
                Self::Postgres(rescind.wrap_with(sqlx::Pool::connect_lazy(url)?, options))
            }
            Some("mysql" | "mariadb") => {
                Self::MySql(rescind.wrap_with(sqlx::Pool::connect_lazy(url)?, options))
            }
            Some("sqlite") => {
                // SQLite has one writer at a time. A pool's queue is fair to those who wait; SQLite's lock is not.
                let file = url.parse::<SqliteConnectOptions>()?.journal_mode(SqliteJournalMode::Wal);
                Self::Sqlite(
                    rescind
                        .wrap_with(PoolOptions::new().max_connections(1).connect_with(file).await?, options),
                )
            }
            _ => bail!("a database's URL must begin with postgres://, mysql:// or sqlite://"),
        };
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
