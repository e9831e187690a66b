//! A pooled connection that is taken when first needed, and is never pooled again in an unknown state.

use async_trait::async_trait;
use futures_util::TryStreamExt;
use sqlx::{Arguments, AssertSqlSafe, Either, SqlSafeStr, pool::PoolConnection};
use tokio::{runtime::Handle, task::JoinHandle};

use crate::{
    Database,
    dialect::{Bound, Form, Item, Query, Reply, Result, Value, Wire},
};

enum Slot<DB: Database> {
    Empty,
    Ready(PoolConnection<DB>),
    /// A task is rolling back a dropped transaction on it.
    Away(JoinHandle<Option<PoolConnection<DB>>>),
    /// It was closed with a transaction open.
    Lost,
}

pub(crate) struct Line<DB: Database> {
    pub(super) pool: sqlx::Pool<DB>,
    slot: Slot<DB>,
    pinned: bool,
    in_flight: bool,
    /// Statements to send ahead of the next query.
    owed: Vec<String>,
    /// The statement that the caller gave, and what it has produced for the caller.
    pub(super) caller: Option<Bound<DB>>,
    pub(super) answer: Vec<Item<DB>>,
}

impl<DB: Database> Line<DB> {
    pub fn new(pool: sqlx::Pool<DB>) -> Self {
        Self {
            pool,
            slot: Slot::Empty,
            pinned: false,
            in_flight: false,
            owed: Vec::new(),
            caller: None,
            answer: Vec::new(),
        }
    }

    pub(super) async fn connection(&mut self) -> Result<&mut DB::Connection> {
        if self.in_flight {
            self.sever();
        }
        if let Slot::Away(task) = &mut self.slot {
            let gone = if self.pinned { Slot::Lost } else { Slot::Empty };
            self.slot = task.await.ok().flatten().map_or(gone, Slot::Ready);
        }
        if let Slot::Empty = self.slot {
            self.slot = Slot::Ready(self.pool.acquire().await?);
        }
        match &mut self.slot {
            Slot::Ready(connection) => Ok(connection),
            _ => {
                Err(std::io::Error::other("the connection was closed in the middle of a transaction").into())
            }
        }
    }

    /// Runs a script in the background, for a caller that can't wait.
    pub(super) fn run_detached(&mut self, script: String) {
        let Ok(runtime) = Handle::try_current() else { return self.sever() };
        let mut away = Self::new(self.pool.clone());
        (away.slot, away.pinned, away.in_flight) =
            (std::mem::replace(&mut self.slot, Slot::Empty), true, self.in_flight);
        self.in_flight = false;
        self.slot = Slot::Away(runtime.spawn(async move {
            away.run(Query::new(Form::Script, script)).await.ok()?;
            if let Slot::Ready(connection) = std::mem::replace(&mut away.slot, Slot::Empty) {
                Some(connection)
            } else {
                None
            }
        }));
    }

    fn bind(&mut self, query: Query) -> Result<Bound<DB>> {
        let caller = self.caller.as_ref().filter(|_| query.form != Form::Own);
        let mut arguments = caller.and_then(|caller| caller.arguments.clone());
        match query.form {
            Form::Script => arguments = None,
            Form::Answer => {}
            // Our own rows must come in the binary protocol, whichever the caller chose.
            _ => arguments.get_or_insert_default().reserve(query.params.len(), 0),
        }
        for value in query.params {
            DB::bind(arguments.get_or_insert_default(), value).map_err(sqlx::Error::Encode)?;
        }
        let persistent = query.recurs && caller.is_none_or(|caller| caller.persistent);
        Ok(Bound { sql: AssertSqlSafe(query.sql).into_sql_str(), arguments, persistent })
    }
}

#[async_trait]
impl<DB: Database> Wire for Line<DB> {
    async fn run(&mut self, mut query: Query) -> Result<Reply> {
        let mut owed = self.owed.len();
        if owed > 0 {
            let ahead = std::mem::take(&mut self.owed).join(";\n");
            if query.form == Form::Script {
                query.sql = format!("{ahead};\n{}", query.sql);
            } else {
                self.run(Query::new(Form::Script, ahead)).await.inspect_err(|_| self.sever())?;
                owed = 0;
            }
        }
        let (form, limits) = (query.form, query.limits);
        let bound = self.bind(query)?;
        self.connection().await?;
        let Slot::Ready(connection) = &mut self.slot else { unreachable!("just connected") };
        let answers = matches!(form, Form::Counted | Form::Answer);
        if answers {
            self.answer.clear();
        }
        let (mut reply, mut bytes) = (Reply::default(), 0);
        self.in_flight = true;
        let result = async {
            let mut items = DB::stream(connection, bound);
            while let Some(item) = items.try_next().await? {
                match &item {
                    Either::Left(result) => {
                        owed = owed.saturating_sub(1);
                        reply.affected += DB::affected(result);
                        reply.generated = DB::generated(result);
                    }
                    Either::Right(_) if form == Form::Answer => reply.answered += 1,
                    Either::Right(row) => {
                        let values = DB::values(row)?;
                        bytes += values.iter().map(Value::size).sum::<usize>();
                        reply.rows.push(values);
                        limits.map_or(Ok(()), |limits| limits.allow(reply.rows.len(), bytes))?;
                        continue;
                    }
                }
                self.answer.extend(answers.then_some(item));
            }
            Ok(())
        };
        let result = result.await;
        self.in_flight = false;
        if owed > 0 {
            self.sever();
        }
        result.map(|()| reply)
    }

    fn owe(&mut self, statement: &str) {
        self.owed.push(statement.into());
    }

    async fn connect(&mut self) -> Result<()> {
        self.connection().await.map(drop)
    }

    async fn prepare(&mut self, sql: &str) -> Result<()> {
        DB::prepare(self.connection().await?, AssertSqlSafe(sql).into_sql_str(), &[]).await.map(drop)
    }

    fn pin(&mut self, pinned: bool) {
        self.pinned = pinned;
        if !pinned {
            self.owed.clear();
        }
        if !pinned && matches!(self.slot, Slot::Lost) {
            self.slot = Slot::Empty;
        }
    }

    fn step_aside(&mut self) {
        if !self.pinned && !self.in_flight {
            self.slot = Slot::Empty;
        }
    }

    fn sever(&mut self) {
        self.owed.clear();
        self.in_flight = false;
        match std::mem::replace(&mut self.slot, if self.pinned { Slot::Lost } else { Slot::Empty }) {
            Slot::Ready(connection) => drop(connection.detach()),
            Slot::Away(task) => {
                let close = async move { task.await.ok().flatten().map(PoolConnection::detach) };
                drop(Handle::try_current().map(|runtime| runtime.spawn(close)));
            }
            Slot::Empty | Slot::Lost => {}
        }
    }
}

impl<DB: Database> Drop for Line<DB> {
    fn drop(&mut self) {
        if self.pinned || self.in_flight {
            self.sever();
        }
    }
}
