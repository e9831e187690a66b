//! A connection through which every statement is understood, and its guard against cancellation.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use futures_util::future::BoxFuture;
use sqlx::SqlSafeStr;

use super::{Line, Pool, Transaction, gather::Gatherer, local::Local};
use crate::{
    Database,
    dialect::{Result, Wire},
    undo::spell_all,
};

/// Stands in for sqlx's `PgConnection`, `MySqlConnection` and `SqliteConnection`.
pub struct Connection<DB: Database> {
    pub(super) line: Line<DB>,
    pub(super) local: Local,
    pub(super) gatherer: Arc<Gatherer<DB>>,
}

/// A connection from [`Pool::acquire`], which goes back to the pool when dropped.
#[derive(Debug)]
pub struct PoolConnection<DB: Database>(pub(super) Connection<DB>);

/// Closes the connection if its holder is dropped before it is `finished`.
pub(super) struct Unfinished<'c, DB: Database> {
    pub connection: &'c mut Connection<DB>,
    pub finished: bool,
}

impl<DB: Database> Drop for Unfinished<'_, DB> {
    fn drop(&mut self) {
        if !self.finished {
            self.connection.local.lose(&mut self.connection.line);
        }
    }
}

impl<DB: Database> Connection<DB> {
    pub(super) fn new(pool: &Pool<DB>, borrowed: bool) -> Self {
        let local = Local {
            home: pool.home.clone(),
            lone_writes: pool.lone_writes,
            borrowed,
            state: Default::default(),
        };
        Self { line: Line::new(pool.unprotected().clone()), local, gatherer: pool.gatherer.clone() }
    }

    /// Another from the same pool.
    pub(super) fn another(&self) -> Self {
        let local = Local { home: self.local.home.clone(), state: Default::default(), ..self.local };
        Self { line: Line::new(self.line.pool.clone()), local, gatherer: self.gatherer.clone() }
    }

    /// Runs steps that must not be left half done.
    pub(super) async fn guarded<'c, T>(
        &'c mut self,
        steps: impl for<'a> FnOnce(&'a mut Local, &'a mut dyn Wire, &'a &'c ()) -> BoxFuture<'a, Result<T>>,
    ) -> Result<T> {
        let mut guard = Unfinished { connection: self, finished: false };
        let result = steps(&mut guard.connection.local, &mut guard.connection.line, &&()).await;
        guard.finished = true;
        result
    }

    /// Begins a local transaction, or a savepoint within one.
    pub async fn begin(&mut self) -> Result<Transaction<'_, DB>> {
        Transaction::borrowing(self, None).await
    }

    /// Begins a local transaction with a statement such as `BEGIN ISOLATION LEVEL SERIALIZABLE`.
    pub async fn begin_with(&mut self, statement: impl SqlSafeStr) -> Result<Transaction<'_, DB>> {
        Transaction::borrowing(self, Some(statement.into_sql_str())).await
    }

    /// Runs the closure in a local transaction or savepoint, which commits on `Ok`.
    pub async fn transaction<F, R, E>(&mut self, body: F) -> std::result::Result<R, E>
    where
        F: for<'c> FnOnce(&'c mut Transaction<'_, DB>) -> BoxFuture<'c, std::result::Result<R, E>>,
        E: From<sqlx::Error>,
    {
        let mut transaction = self.begin().await?;
        let result = body(&mut transaction).await;
        if result.is_ok() {
            transaction.commit().await?
        } else {
            transaction.rollback().await?
        }
        result
    }

    /// Like [`Self::begin`] without a guard, for programs whose nesting is not that of their code.
    pub async fn begin_savepoint(&mut self) -> Result<()> {
        self.local.begin()
    }

    /// Commits what the last [`Self::begin_savepoint`] began.
    pub async fn release_savepoint(&mut self) -> Result<()> {
        self.guarded(|local, wire, _| Box::pin(local.commit(wire))).await
    }

    /// Rolls back what the last [`Self::begin_savepoint`] began.
    pub async fn rollback_savepoint(&mut self) -> Result<()> {
        self.guarded(|local, wire, _| Box::pin(local.rollback(wire))).await
    }

    pub fn is_in_transaction(&self) -> bool {
        self.local.depth() > 0
    }

    pub async fn ping(&mut self) -> Result<()> {
        self.guarded(|_, wire, _| Box::pin(wire.script("SELECT 1"))).await.map(drop)
    }

    /// The SQL that would undo the open local transaction once it had committed, for people.
    pub async fn pending_undo(&mut self) -> Result<Vec<String>> {
        self.guarded(|local, wire, _| {
            Box::pin(spell_all(wire, DB::DIALECT, local.state.statements.iter().rev().flatten().collect()))
        })
        .await
    }

    /// Starts to roll back every level beyond `depth`, without waiting.
    pub(super) fn abandon_to(&mut self, depth: usize) {
        let scripts: Vec<_> = (depth..self.local.depth()).filter_map(|_| self.local.abandon()).collect();
        if let Some(outermost) = scripts.into_iter().next_back() {
            self.line.run_detached(outermost);
        }
        self.line.pin(self.local.is_open());
    }
}

impl<DB: Database> Drop for Connection<DB> {
    fn drop(&mut self) {
        self.abandon_to(0);
    }
}

impl<DB: Database> fmt::Debug for Connection<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("depth", &self.local.depth()).finish_non_exhaustive()
    }
}

impl<DB: Database> Deref for PoolConnection<DB> {
    type Target = Connection<DB>;

    fn deref(&self) -> &Connection<DB> {
        &self.0
    }
}

impl<DB: Database> DerefMut for PoolConnection<DB> {
    fn deref_mut(&mut self) -> &mut Connection<DB> {
        &mut self.0
    }
}

impl<DB: Database> AsMut<Connection<DB>> for PoolConnection<DB> {
    fn as_mut(&mut self) -> &mut Connection<DB> {
        self
    }
}
