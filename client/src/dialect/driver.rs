//! What ties a dialect to its sqlx driver.

use std::fmt::Debug;

use futures_util::{future::BoxFuture, stream::BoxStream};
use sqlx::{Describe, Either, Execute, SqlStr, error::BoxDynError};

use super::{Dialect, Value};

/// A database that Rescind can wrap: `sqlx::Postgres`, `sqlx::MySql` (MariaDB too) or `sqlx::Sqlite`.
#[expect(private_bounds, reason = "sealed")]
pub trait Database: Driver + sqlx::Database<Arguments: Clone + Sync, Connection: Debug> {}

pub(crate) type Item<DB> = Either<<DB as sqlx::Database>::QueryResult, <DB as sqlx::Database>::Row>;

pub(crate) trait Driver: sqlx::Database {
    const DIALECT: &'static dyn Dialect;

    fn bind(arguments: &mut Self::Arguments, value: Value) -> Result<(), BoxDynError>;

    /// With a type of its own, for a statement that capture may cut up, leaving a parameter unused.
    fn bind_typed(arguments: &mut Self::Arguments, value: Value) -> Result<(), BoxDynError> {
        Self::bind(arguments, value)
    }

    fn values(row: &Self::Row) -> sqlx::Result<Vec<Value>>;

    fn affected(result: &Self::QueryResult) -> u64;

    fn generated(_: &Self::QueryResult) -> u64 {
        0
    }

    fn stream<'c>(
        connection: &'c mut Self::Connection,
        sql: Bound<Self>,
    ) -> BoxStream<'c, sqlx::Result<Item<Self>>>;

    fn first<'c>(
        connection: &'c mut Self::Connection,
        sql: Bound<Self>,
    ) -> BoxFuture<'c, sqlx::Result<Option<Self::Row>>>;

    fn prepare<'c>(
        connection: &'c mut Self::Connection,
        sql: SqlStr,
        types: &'c [Self::TypeInfo],
    ) -> BoxFuture<'c, sqlx::Result<Self::Statement>>;

    fn describe(
        connection: &mut Self::Connection,
        sql: SqlStr,
    ) -> BoxFuture<'_, sqlx::Result<Describe<Self>>>;
}

/// A statement with its arguments. Without any, it goes by the text protocol.
pub(crate) struct Bound<DB: sqlx::Database> {
    pub sql: SqlStr,
    pub arguments: Option<DB::Arguments>,
    pub persistent: bool,
}

impl<DB: sqlx::Database> Bound<DB> {
    pub fn of<'q>(mut query: impl Execute<'q, DB>) -> sqlx::Result<Self> {
        let arguments = query.take_arguments().map_err(sqlx::Error::Encode)?;
        Ok(Self { arguments, persistent: query.persistent(), sql: query.sql() })
    }
}

impl<DB: Database> Clone for Bound<DB> {
    fn clone(&self) -> Self {
        Self { sql: self.sql.clone(), arguments: self.arguments.clone(), persistent: self.persistent }
    }
}

impl<DB: sqlx::Database> Execute<'_, DB> for Bound<DB> {
    fn sql(self) -> SqlStr {
        self.sql
    }

    fn statement(&self) -> Option<&DB::Statement> {
        None
    }

    fn take_arguments(&mut self) -> Result<Option<DB::Arguments>, BoxDynError> {
        Ok(self.arguments.take())
    }

    fn persistent(&self) -> bool {
        self.persistent
    }
}

/// The methods that read alike for every driver, but that sqlx's bounds keep from being generic.
macro_rules! forward_to_sqlx {
    () => {
        fn affected(result: &Self::QueryResult) -> u64 {
            result.rows_affected()
        }

        fn stream<'c>(
            connection: &'c mut Self::Connection,
            sql: $crate::dialect::Bound<Self>,
        ) -> futures_util::stream::BoxStream<'c, sqlx::Result<$crate::dialect::Item<Self>>> {
            sqlx::Executor::fetch_many(connection, sql)
        }

        fn first<'c>(
            connection: &'c mut Self::Connection,
            sql: $crate::dialect::Bound<Self>,
        ) -> futures_util::future::BoxFuture<'c, sqlx::Result<Option<Self::Row>>> {
            sqlx::Executor::fetch_optional(connection, sql)
        }

        fn prepare<'c>(
            connection: &'c mut Self::Connection,
            sql: sqlx::SqlStr,
            types: &'c [Self::TypeInfo],
        ) -> futures_util::future::BoxFuture<'c, sqlx::Result<Self::Statement>> {
            sqlx::Executor::prepare_with(connection, sql, types)
        }

        fn describe(
            connection: &mut Self::Connection,
            sql: sqlx::SqlStr,
        ) -> futures_util::future::BoxFuture<'_, sqlx::Result<sqlx::Describe<Self>>> {
            sqlx::Executor::describe(connection, sql)
        }
    };
}
pub(super) use forward_to_sqlx;
