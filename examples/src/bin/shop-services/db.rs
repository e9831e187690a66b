//! A wrapped pool of whichever kind the URL names. A service of your own would just hold a `rescind::PgPool`.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use rescind::{MySqlPool, PgPool, Rescind, SqlitePool};
use sqlx::AssertSqlSafe;

#[derive(Clone)]
pub enum Db {
    Postgres(PgPool),
    MySql(MySqlPool),
    Sqlite(SqlitePool),
}

macro_rules! with_pool {
    ($db:expr, $pool:ident => $body:expr) => {
        match $db {
            Db::Postgres($pool) => $body,
            Db::MySql($pool) => $body,
            Db::Sqlite($pool) => $body,
        }
    };
}

impl Db {
    pub async fn connect(rescind: &Rescind, url: &str) -> Result<Self> {
        Ok(match url.split(':').next() {
            Some("postgres" | "postgresql") => {
                Self::Postgres(rescind.wrap(sqlx::PgPool::connect(url).await?))
            }
            Some("mysql" | "mariadb") => Self::MySql(rescind.wrap(sqlx::MySqlPool::connect(url).await?)),
            Some("sqlite") => Self::Sqlite(rescind.wrap(sqlx::SqlitePool::connect(url).await?)),
            _ => bail!("a database URL starts with postgres://, mysql:// or sqlite://"),
        })
    }

    /// Migrations go past Rescind, on the unprotected pool.
    pub async fn migrate(&self, sql: &'static str) -> sqlx::Result<()> {
        with_pool!(self, pool => sqlx::raw_sql(sql).execute(pool.unprotected()).await.map(drop))
    }

    /// Returns how many rows it changed.
    pub async fn execute(&self, sql: &'static str, values: &[i64]) -> sqlx::Result<u64> {
        with_pool!(self, pool => {
            let query = values.iter().fold(sqlx::query(self.spell(sql)), |query, value| query.bind(value));
            Ok(query.execute(pool).await?.rows_affected())
        })
    }

    /// Runs a query for two integer columns.
    pub async fn pairs(&self, sql: &'static str, values: &[i64]) -> sqlx::Result<BTreeMap<i64, i64>> {
        with_pool!(self, pool => {
            let query = values.iter().fold(sqlx::query_as(self.spell(sql)), |query, value| query.bind(value));
            Ok(query.fetch_all(pool).await?.into_iter().collect())
        })
    }

    /// MySQL spells `$1`, `$2` and so on as `?`, so the statements here use each once, in order.
    fn spell(&self, sql: &'static str) -> AssertSqlSafe<String> {
        AssertSqlSafe(match self {
            Self::MySql(_) => (1..=9).fold(sql.to_owned(), |sql, n| sql.replace(&format!("${n}"), "?")),
            _ => sql.to_owned(),
        })
    }
}
