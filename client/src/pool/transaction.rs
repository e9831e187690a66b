//! A hand-held local transaction, and the trait for whatever can begin one.

use std::ops::{Deref, DerefMut};

use futures_util::future::BoxFuture;
use sqlx::SqlStr;

use super::{Connection, Pool, PoolConnection};
use crate::{Database, dialect::Result};

#[derive(Debug)]
enum Held<'c, DB: Database> {
    Owned(Box<Connection<DB>>),
    Borrowed(&'c mut Connection<DB>),
}

/// A local transaction or a savepoint, which rolls back if dropped.
///
/// It becomes a branch of the global transaction that is in scope at its first write or locking read.
#[derive(Debug)]
pub struct Transaction<'c, DB: Database> {
    connection: Held<'c, DB>,
    /// How many levels the connection had before it.
    outer: usize,
}

impl<'c, DB: Database> Transaction<'c, DB> {
    pub(super) async fn owning(pool: &Pool<DB>, opening: Option<SqlStr>) -> Result<Self> {
        Self::start(Held::Owned(Box::new(Connection::new(pool, false))), opening).await
    }

    pub(super) async fn borrowing(
        connection: &'c mut Connection<DB>,
        opening: Option<SqlStr>,
    ) -> Result<Self> {
        Self::start(Held::Borrowed(connection), opening).await
    }

    async fn start(connection: Held<'c, DB>, opening: Option<SqlStr>) -> Result<Self> {
        let mut transaction = Self { connection, outer: 0 };
        transaction.outer = transaction.local.depth();
        if opening.is_some() && transaction.outer > 0 {
            return Err(sqlx::Error::InvalidSavePointStatement);
        }
        transaction.line.connection().await?;
        transaction.local.begin()?;
        if let Some(opening) = opening {
            transaction.local.state.opening =
                Some(format!("{}\n", opening.as_str().trim_end().trim_end_matches(';')));
            transaction.guarded(|local, wire, _| Box::pin(local.open(wire, false))).await?;
        }
        Ok(transaction)
    }

    /// Commits it. Unlike sqlx's, this fails if an earlier error has aborted the transaction.
    pub async fn commit(mut self) -> Result<()> {
        let own = self.outer + 1;
        self.abandon_to(own);
        self.release_savepoint().await
    }

    pub async fn rollback(mut self) -> Result<()> {
        let own = self.outer + 1;
        self.abandon_to(own);
        self.rollback_savepoint().await
    }
}

impl<DB: Database> Drop for Transaction<'_, DB> {
    fn drop(&mut self) {
        let outer = self.outer;
        self.abandon_to(outer);
    }
}

impl<DB: Database> Deref for Transaction<'_, DB> {
    type Target = Connection<DB>;

    fn deref(&self) -> &Connection<DB> {
        match &self.connection {
            Held::Owned(connection) => connection,
            Held::Borrowed(connection) => connection,
        }
    }
}

impl<DB: Database> DerefMut for Transaction<'_, DB> {
    fn deref_mut(&mut self) -> &mut Connection<DB> {
        match &mut self.connection {
            Held::Owned(connection) => connection,
            Held::Borrowed(connection) => connection,
        }
    }
}

impl<DB: Database> AsMut<Connection<DB>> for Transaction<'_, DB> {
    fn as_mut(&mut self) -> &mut Connection<DB> {
        self
    }
}

/// Stands in for sqlx's `Acquire`, which would yield a connection that Rescind does not see.
pub trait Acquire<'c> {
    type Database: Database;
    type Connection: DerefMut<Target = Connection<Self::Database>> + Send;

    fn acquire(self) -> BoxFuture<'c, Result<Self::Connection>>;

    fn begin(self) -> BoxFuture<'c, Result<Transaction<'c, Self::Database>>>;
}

impl<'c, DB: Database> Acquire<'c> for &'_ Pool<DB> {
    type Database = DB;
    type Connection = PoolConnection<DB>;

    fn acquire(self) -> BoxFuture<'c, Result<PoolConnection<DB>>> {
        let pool = self.clone();
        Box::pin(async move { Pool::acquire(&pool).await })
    }

    fn begin(self) -> BoxFuture<'c, Result<Transaction<'c, DB>>> {
        let pool = self.clone();
        Box::pin(async move { Transaction::owning(&pool, None).await })
    }
}

macro_rules! acquire_by_borrowing {
    ($($holder:ty),*) => {$(
        impl<'c, DB: Database> Acquire<'c> for &'c mut $holder {
            type Database = DB;
            type Connection = &'c mut Connection<DB>;

            fn acquire(self) -> BoxFuture<'c, Result<Self::Connection>> {
                let connection: &'c mut Connection<DB> = self;
                Box::pin(std::future::ready(Ok(connection)))
            }

            fn begin(self) -> BoxFuture<'c, Result<Transaction<'c, DB>>> {
                Box::pin(Transaction::borrowing(self, None))
            }
        }
    )*};
}

acquire_by_borrowing!(Connection<DB>, PoolConnection<DB>, Transaction<'_, DB>);
