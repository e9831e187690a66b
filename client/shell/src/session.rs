//! One service's state: its global transaction and its local one. Both front ends drive this.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rescind::{Builder, GlobalTransaction, Participant, Pool, Rescind, Transaction, TransactionOptions, Xid};
use rescind_coordinator::Embedded;
use rescind_sql::{Driver, Output, Statement};

use crate::options::Options;

const NAME: &str = "rescind-sql";

pub struct Session<DB: rescind::Database> {
    rescind: Rescind,
    pool: Pool<DB>,
    global: Global,
    local: Option<Transaction<'static, DB>>,
    savepoints: usize,
    pub embedded: Option<Embedded>,
}

#[derive(Default)]
enum Global {
    #[default]
    None,
    Begun(GlobalTransaction),
    Joined(Participant),
}

impl Global {
    async fn scope<T>(&self, work: impl Future<Output = T>) -> T {
        match self {
            Self::None => work.await,
            Self::Begun(transaction) => transaction.scope(work).await,
            Self::Joined(participant) => participant.scope(work).await,
        }
    }
}

#[derive(Clone, Copy)]
pub enum End {
    Commit,
    Rollback,
}

impl<DB: rescind::Database + Driver> Session<DB> {
    /// Returns once the database is attached to the coordinator.
    pub async fn open(options: &Options) -> Result<Self> {
        let plain = options.connect::<DB>().await?;
        let embedded = if options.embedded { Some(rescind_coordinator::embed().await?) } else { None };
        let address =
            embedded.as_ref().map_or(options.coordinator.clone(), |node| node.address().to_string());
        let lock_wait = options.lock_wait_ms.map(Duration::from_millis);
        let rescind = lock_wait
            .into_iter()
            .fold(Rescind::builder(&address), Builder::lock_wait)
            .service(NAME)
            .build()?;
        let pool = rescind.wrap_with(plain, options.wrap_options()).allow_lone_writes();
        pool.ready().await.map_err(|error| {
            let hint = "no coordinator answers: start `rescind serve`, name one with --coordinator, or pass --embedded";
            match error.kind() {
                rescind::ErrorKind::Unavailable => anyhow::Error::from(error).context(hint),
                _ => error.into(),
            }
        })?;
        Ok(Self { rescind, pool, global: Global::None, local: None, savepoints: 0, embedded })
    }

    pub fn xid(&self) -> Option<Xid> {
        match &self.global {
            Global::None => None,
            Global::Begun(transaction) => Some(transaction.xid()),
            Global::Joined(participant) => Some(participant.xid()),
        }
    }

    /// The open local transaction and its savepoints.
    pub fn local_depth(&self) -> usize {
        usize::from(self.local.is_some()) + self.savepoints
    }

    /// The header value with which another service joins.
    pub fn context(&self) -> Result<String> {
        match &self.global {
            Global::Begun(transaction) => Ok(transaction.context()),
            _ => bail!("this shell has begun no global transaction"),
        }
    }

    pub async fn begin(&mut self, timeout: Option<Duration>) -> Result<Xid> {
        self.leave()?;
        let options = timeout.into_iter().fold(TransactionOptions::new(NAME), TransactionOptions::timeout);
        let transaction = self.rescind.begin_with(options).await?;
        let xid = transaction.xid();
        self.global = Global::Begun(transaction);
        Ok(xid)
    }

    pub fn join(&mut self, context: &str) -> Result<Xid> {
        let participant = self.rescind.join(context)?;
        self.leave()?;
        let xid = participant.xid();
        self.global = Global::Joined(participant);
        Ok(xid)
    }

    pub fn leave(&mut self) -> Result<()> {
        ensure!(
            !matches!(self.global, Global::Begun(_)),
            "a global transaction is open: commit it or roll it back"
        );
        self.global = Global::None;
        Ok(())
    }

    pub async fn end(&mut self, end: End) -> Result<()> {
        let transaction = match std::mem::take(&mut self.global) {
            Global::Begun(transaction) => transaction,
            Global::None => bail!("no global transaction is open"),
            joined @ Global::Joined(_) => {
                self.global = joined;
                bail!("only the service that began a global transaction can end it")
            }
        };
        self.savepoints = 0;
        let local = self.local.take();
        match end {
            // If the local transaction has written, this is unfinished work, and Rescind rolls back.
            End::Commit => transaction.commit().await?,
            End::Rollback => {
                drop(local);
                transaction.rollback().await?
            }
        }
        Ok(())
    }

    /// Begins a local transaction, or a savepoint within one.
    pub async fn begin_local(&mut self) -> Result<()> {
        match &mut self.local {
            None => self.local = Some(self.global.scope(self.pool.begin()).await?),
            Some(local) => {
                self.global.scope(local.begin_savepoint()).await?;
                self.savepoints += 1;
            }
        }
        Ok(())
    }

    pub async fn end_local(&mut self, end: End) -> Result<()> {
        let mut local = self.local.take().context("no local transaction is open")?;
        let ending = async {
            if self.savepoints == 0 {
                return match end {
                    End::Commit => local.commit().await,
                    End::Rollback => local.rollback().await,
                };
            }
            self.savepoints -= 1;
            let ended = match end {
                End::Commit => local.release_savepoint().await,
                End::Rollback => local.rollback_savepoint().await,
            };
            self.local = Some(local);
            ended
        };
        Ok(self.global.scope(ending).await?)
    }

    pub async fn run(&mut self, statement: Statement<'_>) -> Result<Output> {
        Ok(match &mut self.local {
            Some(local) => self.global.scope(statement.run(&mut **local)).await?,
            None => self.global.scope(statement.run(&self.pool)).await?,
        })
    }

    /// Runs SQL past Rescind, on another connection.
    pub async fn run_unprotected(&self, sql: &str) -> Result<Output> {
        Ok(DB::run_plain(&mut *self.pool.unprotected().acquire().await?, sql).await?)
    }

    /// What a rollback would run in this database, in order.
    pub async fn pending_undo(&mut self) -> Result<Vec<String>> {
        let xid = self.xid().context("no global transaction is open")?;
        let mut statements = match &mut self.local {
            Some(local) => local.pending_undo().await?,
            None => Vec::new(),
        };
        statements.extend(self.pool.pending_undo(xid).await?);
        Ok(statements)
    }

    /// Rolls back what is open, and finishes this database's phase-two work.
    pub async fn close(mut self) -> Result<()> {
        self.local = None;
        let ended =
            if matches!(self.global, Global::Begun(_)) { self.end(End::Rollback).await } else { Ok(()) };
        self.rescind.shutdown().await;
        if let Some(embedded) = self.embedded {
            embedded.stop().await;
        }
        ended
    }
}
