//! sqlx's `Executor` for the pool and the connection. Reads stream; other answers wait for their locks.

use std::{borrow::BorrowMut, sync::Arc};

use futures_util::{StreamExt, future::BoxFuture, stream::BoxStream};
use sqlx::{Arguments, Describe, Execute, Executor, SqlStr};

use super::{Connection, Pool, connection::Unfinished, gather::may_share};
use crate::{
    Database,
    dialect::{Bound, Item, Result},
    sql::{Action, Flavor, Plan},
};

impl<DB: Database> Connection<DB> {
    /// Runs the statement unless it is a read, which it returns, ready to be sent.
    async fn start(&mut self, query: Result<Bound<DB>>) -> Result<Option<(Bound<DB>, Arc<Plan>)>> {
        let mut query = query?;
        let plan = self.local.home.plan(query.sql.as_str())?;
        let (given, wanted) = (query.arguments.as_ref().map(Arguments::len), plan.source.positional.len());
        let counted =
            !plan.source.versioned && !matches!(plan.action, Action::Unreadable(_) | Action::Refused(_));
        if let Some(given) =
            given.filter(|given| plan.source.flavor == Flavor::MySql && counted && *given != wanted)
        {
            // MySQL would never answer.
            return Err(sqlx::Error::InvalidArgument(format!(
                "the statement has {wanted} placeholders, but {given} arguments"
            )));
        }
        if matches!(plan.action, Action::Read | Action::Setting) {
            if !self.local.is_ready_for(&plan) {
                self.guarded(|local, wire, _| Box::pin(local.before_read(wire, &plan))).await?;
            }
            return Ok(Some((query, plan)));
        }
        let from_pool = !self.local.borrowed && self.local.depth() == 0;
        let in_flight = (from_pool && may_share(&self.local.home, &plan)).then(|| self.gatherer.count());
        if in_flight.is_some() && self.gatherer.is_busy() {
            match Box::pin(self.run_in_group(query, plan.clone())).await? {
                Some(returned) => query = returned,
                None => return Ok(None),
            }
        }
        let text = query.sql.clone();
        self.line.caller = Some(query);
        let result = self.guarded(|local, wire, _| Box::pin(local.execute(wire, &plan, text.as_str()))).await;
        self.line.caller = None;
        result.map(|()| None)
    }

    /// A read that is dropped while MySQL prepares it leaves the connection hung.
    fn reading(&mut self) -> Unfinished<'_, DB> {
        Unfinished { connection: self, finished: DB::DIALECT.flavor() != Flavor::MySql }
    }

    fn after_read(&mut self, plan: &Plan, error: Option<&sqlx::Error>) {
        match error {
            Some(error) => self.local.note_failure(&mut self.line, error),
            None => self.local.home.store.catalog.note_working(&plan.calls),
        }
    }
}

fn fetch_many<'e, DB: Database>(
    mut connection: impl BorrowMut<Connection<DB>> + Send + 'e,
    query: Result<Bound<DB>>,
) -> BoxStream<'e, Result<Item<DB>>> {
    Box::pin(async_stream::try_stream! {
        let connection = connection.borrow_mut();
        if let Some((query, plan)) = connection.start(query).await? {
            connection.line.connection().await?;
            let mut guard = connection.reading();
            let mut items = DB::stream(guard.connection.line.connection().await?, query);
            let mut failure = None;
            while let Some(item) = items.next().await {
                guard.finished = true;
                match item {
                    Ok(item) => yield item,
                    Err(error) => {
                        failure = Some(error);
                        break;
                    }
                }
            }
            drop(items);
            guard.finished = true;
            guard.connection.after_read(&plan, failure.as_ref());
            failure.map_or(Ok(()), Err)?;
        } else {
            for item in std::mem::take(&mut connection.line.answer) {
                yield item;
            }
        }
    })
}

fn fetch_optional<'e, DB: Database>(
    mut connection: impl BorrowMut<Connection<DB>> + Send + 'e,
    query: Result<Bound<DB>>,
) -> BoxFuture<'e, Result<Option<DB::Row>>> {
    Box::pin(async move {
        let connection = connection.borrow_mut();
        let Some((query, plan)) = connection.start(query).await? else {
            return Ok(std::mem::take(&mut connection.line.answer).into_iter().find_map(Item::<DB>::right));
        };
        connection.line.connection().await?;
        let mut guard = connection.reading();
        let row = DB::first(guard.connection.line.connection().await?, query).await;
        guard.finished = true;
        guard.connection.after_read(&plan, row.as_ref().err());
        row
    })
}

macro_rules! executor {
    ($holder:ty, $this:ident => $connection:expr) => {
        impl<'c, DB: Database> Executor<'c> for $holder {
            type Database = DB;

            fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, DB>>($this, query: E) -> BoxStream<'e, Result<Item<DB>>>
            where
                'c: 'e,
            {
                fetch_many($connection, Bound::of(query))
            }

            fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, DB>>($this, query: E) -> BoxFuture<'e, Result<Option<DB::Row>>>
            where
                'c: 'e,
            {
                fetch_optional($connection, Bound::of(query))
            }

            fn prepare_with<'e>($this, sql: SqlStr, types: &'e [DB::TypeInfo]) -> BoxFuture<'e, Result<DB::Statement>>
            where
                'c: 'e,
            {
                let mut connection = $connection;
                Box::pin(async move {
                    let mut guard = BorrowMut::<Connection<DB>>::borrow_mut(&mut connection).reading();
                    let statement = DB::prepare(guard.connection.line.connection().await?, sql, types).await;
                    guard.finished = true;
                    statement
                })
            }

            fn describe<'e>($this, sql: SqlStr) -> BoxFuture<'e, Result<Describe<DB>>>
            where
                'c: 'e,
            {
                let mut connection = $connection;
                Box::pin(async move {
                    let mut guard = BorrowMut::<Connection<DB>>::borrow_mut(&mut connection).reading();
                    let description = DB::describe(guard.connection.line.connection().await?, sql).await;
                    guard.finished = true;
                    description
                })
            }
        }
    };
}

executor!(&'_ Pool<DB>, self => Connection::new(self, false));
executor!(&'c mut Connection<DB>, self => self);
