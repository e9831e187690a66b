//! What messages and idempotency keys need of a pool: undoable statements on their tables, as part of the
//! caller's work, and plain ones in the background, on rows that are known to be decided.

use std::{collections::HashSet, sync::Arc};

use futures_util::{TryStreamExt, future::BoxFuture};
use sqlx::{AssertSqlSafe, Either, Executor, SqlSafeStr};

use super::{Connection, Pool, home::Home};
use crate::{
    Database, Error, ErrorKind, Rescind,
    branch::{Branch, Wait},
    dialect::{Bound, Query, Reply, Result, Value},
    idempotency::SweepTimer,
    outbox::{Bell, Bells},
    own_table::{Definition, OwnTable},
    schema::Table,
    sql::Flavor,
    undo::{OwnTransaction, Spare},
};

/// PostgreSQL keeps a plan that it made while the table was empty.
const BY_INDEX: &str = "; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off";

tokio::task_local! {
    pub(super) static OWN_STATEMENT: bool;
}

/// Whether the statement that this task is running is Rescind's, and so may write to its tables.
pub(crate) fn runs_own_statement() -> bool {
    OWN_STATEMENT.try_get().unwrap_or(false)
}

/// What a pool's handles share for this.
#[derive(Default)]
pub(crate) struct Signals {
    pub bells: Arc<Bells>,
    pub sweep: SweepTimer,
}

impl<DB: Database> Pool<DB> {
    pub(crate) fn chores(&self, definition: &'static Definition) -> Chores {
        let table = self.home.own_table(definition);
        Chores { home: self.home.clone(), spare: Box::new(self.pools.clone()), table }
    }

    /// One that is taken when first needed, and given up during a lock wait.
    pub(crate) fn lazy_connection(&self) -> Connection<DB> {
        Connection::new(self, false)
    }
}

impl Home {
    fn own_table(&self, definition: &'static Definition) -> OwnTable {
        OwnTable::new(definition, self.store.catalog.dialect, &self.store.catalog.options)
    }
}

impl<DB: Database> Connection<DB> {
    pub(crate) fn own_table(&self, definition: &'static Definition) -> OwnTable {
        self.local.home.own_table(definition)
    }

    /// Runs it like any statement of the caller's: with global locks, and an undo record.
    pub(crate) async fn run_own(&mut self, query: Query) -> Result<Reply> {
        let mut arguments = DB::Arguments::default();
        for value in query.params {
            DB::bind_typed(&mut arguments, value).map_err(sqlx::Error::Encode)?;
        }
        let sql = AssertSqlSafe(query.sql).into_sql_str();
        let items = self.fetch_many(Bound::<DB> { sql, arguments: Some(arguments), persistent: true });
        let mut reply = Reply::default();
        for item in OWN_STATEMENT.scope(true, items.try_collect::<Vec<_>>()).await? {
            match item {
                Either::Left(result) => reply.affected += DB::affected(&result),
                Either::Right(row) => reply.rows.push(DB::values(&row)?),
            }
        }
        Ok(reply)
    }

    /// Wakes the topic's relays once what has been written so far can be seen.
    pub(crate) fn ring_when_visible(&mut self, topic: String) {
        let (open, local) = (self.is_in_transaction(), &mut self.local);
        if !open {
            local.home.signals.bells.ring(&topic);
        } else if local.state.bells.iter().all(|bell| bell.topic != topic) {
            local.state.bells.push(Bell { bells: local.home.signals.bells.clone(), topic });
        }
    }
}

/// Background work on one table, through the connections that phase two uses.
pub(crate) struct Chores {
    home: Arc<Home>,
    spare: Box<dyn Spare>,
    pub table: OwnTable,
}

impl Chores {
    pub fn rescind(&self) -> &Rescind {
        &self.home.rescind
    }

    pub fn signals(&self) -> &Signals {
        &self.home.signals
    }

    /// Resolves when the pool closes.
    pub fn closed(&self) -> BoxFuture<'_, ()> {
        self.spare.closed()
    }

    fn on_postgres(&self) -> bool {
        self.home.store.catalog.dialect.flavor() == Flavor::Postgres
    }

    pub async fn begin(&self) -> Result<OwnTransaction> {
        self.home.store.standing().await?;
        self.home.store.begin_with(if self.on_postgres() { BY_INDEX } else { "" }).await
    }

    /// Returns how many rows it changed.
    pub async fn write(&self, query: Query) -> Result<u64> {
        let mut chore = self.begin().await?;
        let affected = chore.wire.run(query).await?.affected;
        chore.commit().await.map(|()| affected)
    }

    pub async fn read(&self, query: Query) -> Result<Vec<Vec<Value>>> {
        self.home.store.standing().await?;
        if !self.on_postgres() {
            return self.spare.line().rows(query).await;
        }
        let mut chore =
            self.home.store.begin_reading(format!("BEGIN ISOLATION LEVEL READ COMMITTED{BY_INDEX}")).await?;
        let rows = chore.wire.rows(query).await?;
        chore.commit().await.map(|()| rows)
    }

    pub async fn row_locks(&self) -> Result<RowLocks> {
        let Home { store, rescind, .. } = &*self.home;
        let standing = store.standing().await?;
        self.home.attached(&standing).await?;

        let table =
            store.site(&mut *self.spare.line(), &mut Vec::new(), &standing).cached(&self.table.name).await?;
        let keyless = || Error::new(ErrorKind::Config, format!("{} has lost its primary key", table.label));
        let sql = table.lock_sql().ok_or_else(keyless)?;
        Ok(RowLocks { rescind: rescind.clone(), database: standing.id.clone(), table, sql })
    }
}

/// Tells which of a table's rows hold an undecided write.
pub(crate) struct RowLocks {
    rescind: Rescind,
    database: Arc<str>,
    table: Arc<Table>,
    /// What to select for [`Self::of`].
    pub sql: String,
}

impl RowLocks {
    pub fn of(&self, selected: &Value) -> u64 {
        self.table.lock_of(selected)
    }

    /// Those of the locks that are held. A row is locked from before it can be seen until its transaction has
    /// committed or it is gone again, so a row that was seen, is then free and is then still there, is committed.
    pub async fn held(&self, locks: Vec<u64>) -> Result<HashSet<u64>> {
        let held =
            Branch::alone(&self.rescind, &self.database).check(self.table.reading_locks(locks)).await?;

        Ok(held.into_iter().collect())
    }

    /// Queues at the coordinator until the lock is free, for one lock wait at most.
    pub fn freed(&self, lock: u64) -> impl Future<Output = std::result::Result<(), Error>> + use<> {
        let (mut branch, locks) =
            (Branch::alone(&self.rescind, &self.database), self.table.reading_locks(vec![lock]));
        async move { branch.reserve(locks, Wait::Observe).await }
    }
}
