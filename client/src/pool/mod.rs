//! The types that stand in for sqlx's pool, connection and transaction. None derefs to one of sqlx's own.

mod attempt;
mod chores;
mod connection;
mod executor;
mod gather;
mod group;
mod home;
mod line;
mod local;
mod options;
mod spare;
mod statement;
mod steps;
mod transaction;

use std::{fmt, sync::Arc};

pub(crate) use chores::{Chores, RowLocks, runs_own_statement};
pub use connection::{Connection, PoolConnection};
use futures_util::future::BoxFuture;
pub(crate) use line::Line;
pub use options::{Limits, WrapOptions};
use sqlx::SqlSafeStr;
pub use transaction::{Acquire, Transaction};

use crate::{Database, Error, Rescind, Xid, branch::Wait, undo::Store};

/// A wrapped sqlx pool. Its writes take part in the global transaction that is in scope. Clones are cheap.
pub struct Pool<DB: Database> {
    home: Arc<home::Home>,
    pools: Arc<spare::SparePool<DB>>,
    gatherer: Arc<gather::Gatherer<DB>>,
    lone_writes: bool,
}

impl Rescind {
    /// Wraps a pool. Rescind's tables are created on first use, and phase two gets a few connections of its own.
    pub fn wrap<DB: Database>(&self, pool: sqlx::Pool<DB>) -> Pool<DB> {
        self.wrap_with(pool, WrapOptions::new())
    }

    /// Like [`Self::wrap`], with declarations and limits.
    pub fn wrap_with<DB: Database>(&self, pool: sqlx::Pool<DB>, options: WrapOptions) -> Pool<DB> {
        let pools = Arc::new(spare::SparePool::beside(pool));
        let store = Store::new(DB::DIALECT, options, Box::new(pools.clone()));
        let (home, gatherer) = (Arc::new(home::Home::new(self, store)), Arc::new(gather::Gatherer::new()));
        Pool { home, pools, gatherer, lone_writes: false }
    }
}

impl<DB: Database> Pool<DB> {
    /// Sets the database up, and waits until the coordinator has accepted it. The first write does so too.
    pub async fn ready(&self) -> Result<(), Error> {
        Ok(self.home.attached(&*self.home.store.standing().await?).await?)
    }

    /// A handle whose writes join a global transaction if there is one, and otherwise commit alone,
    /// honouring global locks. On the first handle, such a write is an error.
    #[must_use]
    pub fn allow_lone_writes(&self) -> Self {
        Self { lone_writes: true, ..self.clone() }
    }

    /// The sqlx pool itself, for migrations, COPY and LISTEN. Its writes take no global lock, and are never undone.
    pub fn unprotected(&self) -> &sqlx::Pool<DB> {
        &self.pools.users
    }

    pub async fn acquire(&self) -> sqlx::Result<PoolConnection<DB>> {
        let mut connection = Connection::new(self, true);
        connection.line.connection().await?;
        Ok(PoolConnection(connection))
    }

    pub async fn begin(&self) -> sqlx::Result<Transaction<'static, DB>> {
        Transaction::owning(self, None).await
    }

    /// Begins a local transaction with a statement such as `BEGIN ISOLATION LEVEL SERIALIZABLE`.
    pub async fn begin_with(&self, statement: impl SqlSafeStr) -> sqlx::Result<Transaction<'static, DB>> {
        Transaction::owning(self, Some(statement.into_sql_str())).await
    }

    /// Runs the closure in a local transaction, which commits on `Ok`. If any of its statements meets a global
    /// lock, the transaction is rolled back, waits its turn with no rows held, and the closure runs again.
    pub async fn transaction<F, R, E>(&self, mut body: F) -> Result<R, E>
    where
        F: for<'c> FnMut(&'c mut Connection<DB>) -> BoxFuture<'c, Result<R, E>>,
        E: From<sqlx::Error>,
    {
        let mut branch = None;
        loop {
            let mut transaction = self.begin().await?;
            let state = &mut transaction.local.state;
            (state.replayable, state.branch) = (true, branch.take());
            let result = body(&mut transaction).await;
            let state = &mut transaction.local.state;
            let Some((locks, mut blocked)) =
                state.blocked_on.take().and_then(|locks| Some((locks, state.branch.take()?)))
            else {
                if result.is_ok() {
                    transaction.commit().await?
                } else {
                    transaction.rollback().await?
                }
                return result;
            };
            drop(result);
            transaction.rollback().await?;
            blocked
                .reserve(locks, Wait::Queue)
                .await
                .inspect_err(|error| blocked.note_error(error))
                .map_err(sqlx::Error::from)?;
            branch = Some(blocked);
        }
    }

    /// The SQL that a rollback of this transaction would run here, for people to read.
    pub async fn pending_undo(&self, xid: Xid) -> Result<Vec<String>, Error> {
        Ok(self.home.store.pending(xid).await?)
    }

    /// The tables that take part. Empty if all do.
    pub async fn participating_tables(&self) -> Result<Vec<String>, Error> {
        Ok(self.home.store.standing().await?.listed.clone())
    }

    /// Stores the list of tables that take part, or with none, removes it. Outside a global transaction, a write
    /// that can't reach a listed table then needs no coordinator; inside one, a write to any other is refused.
    /// Returns after a second, when every service goes by the new list.
    pub async fn set_participating_tables(&self, tables: &[&str]) -> Result<(), Error> {
        Ok(self.home.store.list_tables(tables).await?)
    }

    /// Closes the pool. Call [`Rescind::shutdown`] first, to finish this service's phase-two work.
    pub async fn close(&self) {
        self.unprotected().close().await;
        self.pools.close().await;
    }

    pub fn is_closed(&self) -> bool {
        self.unprotected().is_closed()
    }

    pub fn size(&self) -> u32 {
        self.unprotected().size()
    }

    pub fn num_idle(&self) -> usize {
        self.unprotected().num_idle()
    }
}

impl<DB: Database> Clone for Pool<DB> {
    fn clone(&self) -> Self {
        Self {
            home: self.home.clone(),
            pools: self.pools.clone(),
            gatherer: self.gatherer.clone(),
            lone_writes: self.lone_writes,
        }
    }
}

impl<DB: Database> fmt::Debug for Pool<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("lone_writes", &self.lone_writes).finish_non_exhaustive()
    }
}

macro_rules! aliases {
    ($feature:literal, $database:ident, $pool:ident, $connection:ident, $transaction:ident) => {
        #[cfg(feature = $feature)]
        pub type $pool = Pool<sqlx::$database>;
        #[cfg(feature = $feature)]
        pub type $connection = Connection<sqlx::$database>;
        #[cfg(feature = $feature)]
        pub type $transaction<'c> = Transaction<'c, sqlx::$database>;
    };
}

aliases!("postgres", Postgres, PgPool, PgConnection, PgTransaction);
aliases!("mysql", MySql, MySqlPool, MySqlConnection, MySqlTransaction);
aliases!("sqlite", Sqlite, SqlitePool, SqliteConnection, SqliteTransaction);
