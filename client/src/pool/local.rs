//! A connection's local transaction: its savepoints, and what it has gathered for its undo record.
//!
//! BEGIN is sent with the first statement, so that a transaction with nothing in it yet can be rolled back
//! to wait for a lock, and begun again.

use std::{sync::Arc, time::Duration};

use rescind_proto::LockSet;

use super::home::Home;
use crate::{
    Error, ErrorKind,
    branch::Branch,
    dialect::{Result, Syntax, Wire, breaks_constraint, database_error, has_code},
    schema::Checked,
    sql::Flavor,
    undo::Inverse,
};

pub(super) struct Local {
    pub home: Arc<Home>,
    pub lone_writes: bool,
    /// The caller acquired the connection, and may rely on its session.
    pub borrowed: bool,
    pub state: State,
}

#[derive(Default)]
pub(super) struct State {
    /// For the transaction and each savepoint, how many `statements` and `locks` came before it.
    levels: Vec<(usize, usize)>,
    /// How many of those levels the database has.
    opened: usize,
    /// The caller's own BEGIN, and the settings that followed it.
    pub opening: Option<String>,
    pub settings: String,
    /// It wraps one statement that the caller sent outside any local transaction.
    pub implicit: bool,
    /// A statement has run, so it can't be begun again unnoticed.
    pub used: bool,
    /// It can't go on until it is rolled back to fewer levels than this.
    broken: Option<usize>,
    /// It has once waited in vain for news of the server, and goes by the last.
    pub waited_for_standing: bool,
    statement_savepoint: bool,
    idle_limited: bool,
    /// For a transaction that a group shares, the longest time to one of its deadlines.
    shared: Option<Duration>,
    turn: Option<tokio::sync::OwnedMutexGuard<()>>,
    pub branch: Option<Branch>,
    pub statements: Vec<Vec<Inverse>>,
    pub locks: Vec<LockSet>,
    pub undo_bytes: usize,
    pub checked: Checked,
    /// Its whole body can be run again, and if that is due, the locks to wait for first.
    pub replayable: bool,
    pub blocked_on: Option<Vec<LockSet>>,
    /// They ring as it ends, for the messages that it sent.
    pub bells: Vec<crate::outbox::Bell>,
}

impl Local {
    pub fn syntax(&self) -> &'static Syntax {
        self.home.store.catalog.dialect.syntax()
    }

    pub fn depth(&self) -> usize {
        self.state.levels.len()
    }

    pub fn is_open(&self) -> bool {
        self.state.opened > 0
    }

    pub fn begin(&mut self) -> Result<()> {
        self.usable()?;
        self.state.levels.push((self.state.statements.len(), self.state.locks.len()));
        Ok(())
    }

    /// Opens a transaction for a group's statements, none of which may keep the others waiting for long.
    pub async fn begin_shared(&mut self, wire: &mut dyn Wire, time_left: Duration) -> Result<()> {
        self.state = State { shared: Some(time_left), ..State::default() };
        self.state.settings = format!("; {}", self.syntax().brief_waits[0]);
        self.begin()?;
        self.open(wire, true).await
    }

    pub fn usable(&self) -> Result<()> {
        let message = "the local transaction was aborted by a failed or cancelled statement; roll it back";
        self.state.broken.map_or(Ok(()), |_| Err(Error::new(ErrorKind::Database, message).into()))
    }

    /// Sends whatever BEGIN and SAVEPOINTs are owed. A statement that `writes` can then be rewound.
    pub async fn open(&mut self, wire: &mut dyn Wire, writes: bool) -> Result<()> {
        let (syntax, state) = (self.syntax(), &mut self.state);
        let mut script = Vec::new();
        if state.opened == 0 && !state.levels.is_empty() {
            let will_write = writes || crate::current_xid().is_some();
            if will_write && self.home.store.last_standing().is_none() {
                // On SQLite, Rescind's tables can't be created while this transaction holds the write lock.
                self.home.store.standing().await?;
            }
            if will_write && state.opening.is_none() {
                // Those who wait for the turn may hold every connection, so its holder must have one already.
                wire.connect().await?;
                state.turn = self.home.store.turn_to_write().await;
            }
            let begin = if will_write { syntax.begin_write } else { "BEGIN" };
            script.push(format!("{}{}", state.opening.as_deref().unwrap_or(begin), state.settings));
        }
        let global = state.branch.as_ref().filter(|branch| branch.xid().is_some());
        let time_left = state.shared.or(global.map(Branch::time_left));
        if let Some(time_left) = time_left.filter(|_| !state.idle_limited && !syntax.limit_idle.is_empty()) {
            script.push(syntax.limit_idle.replace("{}", &(time_left.as_secs() + 2).to_string()));
            state.idle_limited = true;
        }
        script.extend(
            (state.opened.max(1)..state.levels.len()).map(|level| format!("SAVEPOINT rescind_{level}")),
        );
        state.statement_savepoint &= state.opened == state.levels.len();
        if writes && state.used {
            let release =
                std::mem::replace(&mut state.statement_savepoint, true) && syntax.flavor != Flavor::MySql;
            script.extend(release.then(|| "RELEASE SAVEPOINT rescind_statement".into()));
            script.push("SAVEPOINT rescind_statement".into());
        }
        if !script.is_empty() {
            wire.pin(true);
            let was_open = std::mem::replace(&mut state.opened, state.levels.len()) > 0;
            // A MySQL write starts with the check of its table, which can take these along.
            let rides = writes
                && syntax.flavor == Flavor::MySql
                && (was_open || (state.opening.is_none() && state.settings.is_empty()));
            let sent = match rides {
                true => {
                    wire.connect().await.map(|()| script.iter().for_each(|statement| wire.owe(statement)))
                }
                false => wire.script(script.join(";\n")).await.map(drop),
            };
            if let Err(error) = sent {
                self.lose(wire);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Takes back the statement that is running. A transaction that has no other gives up its row locks.
    pub async fn rewind(&mut self, wire: &mut dyn Wire) -> Result<()> {
        self.state.checked.clear();
        if self.state.opened == 0 || self.state.broken.is_some() {
            return self.usable();
        }
        // MySQL's SET TRANSACTION holds for one transaction, or one chain.
        let chains = self.borrowed && !self.state.implicit && self.syntax().flavor == Flavor::MySql;
        let (script, opened) = match (self.state.used, chains) {
            (true, _) => ("ROLLBACK TO SAVEPOINT rescind_statement".into(), self.state.opened),
            (false, true) => ("ROLLBACK AND CHAIN".into(), 1),
            (false, false) => (self.ending("ROLLBACK"), 0),
        };
        wire.script(script).await.inspect_err(|_| self.lose(wire))?;
        self.state.opened = opened;
        self.state.idle_limited &= opened > 0;
        self.state.turn.take_if(|_| opened == 0);
        wire.pin(opened > 0);
        Ok(())
    }

    /// Notes that one of the caller's statements failed in the database.
    pub fn note_failure(&mut self, wire: &mut dyn Wire, error: &sqlx::Error) {
        match self.syntax().flavor {
            _ if self.state.levels.is_empty() || database_error(error).is_none() => {}
            Flavor::Postgres => _ = self.state.broken.get_or_insert(self.state.levels.len()),
            // After a deadlock, later statements would commit one by one.
            Flavor::MySql if has_code(error, &["40001"]) && self.state.opened > 0 => self.lose(wire),
            _ => {}
        }
    }

    /// Closes the connection, whose state is unknown.
    pub fn lose(&mut self, wire: &mut dyn Wire) {
        wire.sever();
        wire.pin(false);
        let levels = if self.state.implicit { Vec::new() } else { std::mem::take(&mut self.state.levels) };
        self.state = State { broken: (!levels.is_empty()).then_some(1), levels, ..State::default() };
    }

    fn ending(&self, verb: &str) -> String {
        let unlimit = self.syntax().unlimit_idle;
        let before = if self.state.shared.is_some() { self.syntax().brief_waits[1] } else { "" };
        if self.state.idle_limited && !unlimit.is_empty() {
            format!("{before}{verb}; {unlimit}")
        } else {
            format!("{before}{verb}")
        }
    }

    /// Leaves the innermost level, and returns the SQL that rolls it back, if the database has it.
    pub fn abandon(&mut self) -> Option<String> {
        let (statements, locks) = self.state.levels.pop()?;
        let level = self.state.levels.len();
        let script = (self.state.opened > level).then(|| match level {
            0 => self.ending("ROLLBACK"),
            _ => format!("ROLLBACK TO SAVEPOINT rescind_{level}; RELEASE SAVEPOINT rescind_{level}"),
        });
        let state = &mut self.state;
        state.statements.truncate(statements);
        state.locks.truncate(locks);
        state.checked.clear();
        state.opened = state.opened.min(level);
        state.statement_savepoint &= script.is_none();
        state.broken = state.broken.filter(|broken| *broken <= level);
        if level == 0 {
            self.state = State::default();
        }
        script
    }

    pub async fn rollback(&mut self, wire: &mut dyn Wire) -> Result<()> {
        if let Some(script) = self.abandon() {
            wire.script(script).await.inspect_err(|_| self.lose(wire))?;
        }
        wire.pin(self.is_open());
        Ok(())
    }

    pub async fn commit(&mut self, wire: &mut dyn Wire) -> Result<()> {
        let result = match (self.usable(), self.depth()) {
            (Err(error), _) => Err(error),
            (_, 0 | 1) => self.commit_all(wire).await,
            (_, depth) => self.release(wire, depth - 1).await,
        };
        if let Err(error) = &result {
            self.note_error(error);
            // The first error is the cause, and a failed rollback has closed the connection.
            let _ = self.rollback(wire).await;
        }
        result
    }

    async fn release(&mut self, wire: &mut dyn Wire, level: usize) -> Result<()> {
        if self.state.opened > level {
            wire.script(format!("RELEASE SAVEPOINT rescind_{level}")).await?;
            (self.state.opened, self.state.statement_savepoint) = (level, false);
        }
        self.state.levels.pop();
        Ok(())
    }

    async fn commit_all(&mut self, wire: &mut dyn Wire) -> Result<()> {
        if self.is_open() {
            let (statements, locks) =
                (std::mem::take(&mut self.state.statements), std::mem::take(&mut self.state.locks));
            self.register(wire, &statements, locks).await?;
            let committed = wire.script(self.ending("COMMIT")).await;
            if committed.as_ref().err().is_none_or(|error| self.refuses_commit(error)) {
                self.state.branch.iter_mut().for_each(Branch::local_outcome_known);
            }
            committed?;
            wire.pin(false);
            failpoint!(BranchCommitted, self.state.branch.as_ref().and_then(Branch::xid));
        }
        self.state = State::default();
        Ok(())
    }

    /// Whether an error from COMMIT means that nothing was committed.
    pub fn refuses_commit(&self, error: &sqlx::Error) -> bool {
        match self.syntax().flavor {
            // Deferred checks and triggers can fail in any way. Only the server's own troubles leave a doubt.
            Flavor::Postgres => {
                database_error(error).is_some()
                    && !has_code(error, &["08", "25P03", "25P04", "53", "57", "58", "XX"])
            }
            Flavor::MySql => breaks_constraint(error) || has_code(error, &["40001"]),
            Flavor::Sqlite => breaks_constraint(error) || has_code(error, &["5"]),
        }
    }

    /// Inserts the undo record, and only then registers it, so that phase two can collide with its key.
    pub async fn register(
        &mut self,
        wire: &mut dyn Wire,
        statements: &[Vec<Inverse>],
        locks: Vec<LockSet>,
    ) -> Result<()> {
        let Some(branch) = self.state.branch.as_mut().filter(|_| !locks.is_empty()) else { return Ok(()) };
        let Some(xid) = branch.xid() else { return Ok(()) };
        let record = self.home.record(wire, &[(xid, statements)]).await?.pop().flatten();
        Ok(branch.register(locks, record).await?)
    }

    /// Tells the global transaction of an error that goes to the caller, in case a retry would help.
    pub fn note_error(&self, error: &sqlx::Error) {
        let Some(branch) = &self.state.branch else { return };
        match Error::within(error) {
            Some(ours) => branch.note_error(ours),
            None if has_code(error, &["40001", "40P01"]) => {
                branch.note_error(&Error::new(
                    ErrorKind::LockConflict,
                    "a database could not serialize a branch",
                ));
            }
            None => {}
        }
    }
}
