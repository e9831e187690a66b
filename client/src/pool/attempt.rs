//! Runs a write or a locking read until it has its global locks: try it, and if one is taken, roll it back,
//! wait in the queue, and try again.

use rescind_proto::LockSet;
use sqlx::error::ErrorKind as Violation;

use super::local::Local;
use crate::{
    Error, ErrorKind,
    branch::{Branch, Wait},
    capture::{self, Company, Hints, LockingRead, Miss, Outcome, Statement},
    dialect::{Form, Query, Result, Wire, breaks_constraint, database_error, has_code, is_kind, refusal},
    schema::Site,
    sql::{Action, Flavor, Plan, Verb, Write},
    undo::{Inverse, Standing},
};

/// How often a statement is run again for reasons other than a lock.
const MAX_RERUNS: usize = 8;
const RECENT_LOCK_SETS: usize = 8;

enum Next {
    Done,
    /// It has run, and needs these locks.
    Keep(Outcome),
    Again,
    /// Again, without some rows that SKIP LOCKED passes over.
    Skip,
    Wait(Vec<LockSet>),
}

pub(super) struct Attempts<'a> {
    local: &'a mut Local,
    wire: &'a mut dyn Wire,
    plan: &'a Plan,
    standing: &'a Standing,
    hints: Hints,
}

/// The site and the branch, borrowed apart.
macro_rules! parts {
    ($self:ident) => {{
        let Local { home, state, .. } = &mut *$self.local;
        let site = home.store.site(&mut *$self.wire, &mut state.checked, $self.standing);
        let limits = Some(home.store.catalog.options.limits);
        (Site { limits, ..site }, state.branch.as_mut().ok_or_else(lost)?)
    }};
}

fn lost() -> sqlx::Error {
    std::io::Error::other("the connection was closed in the middle of a statement").into()
}

impl<'a> Attempts<'a> {
    pub fn new(local: &'a mut Local, wire: &'a mut dyn Wire, plan: &'a Plan, standing: &'a Standing) -> Self {
        Self { local, wire, plan, standing, hints: Hints::default() }
    }

    /// On an error, the statement has left nothing behind.
    pub async fn run(mut self) -> Result<()> {
        self.local.state.branch.iter_mut().for_each(Branch::next_statement);
        let mut reruns = 0;
        loop {
            self.local.open(self.wire, true).await?;
            let next = match self.attempt().await {
                Ok(Next::Keep(outcome)) => self.keep(outcome).await,
                next => next,
            };
            let next = match next {
                Err(error) => self.recover(error, reruns).await,
                next => next,
            };
            if let Ok(Next::Done) = next {
                self.local.home.store.catalog.note_working(&self.plan.calls);
                return Ok(());
            }
            let rewound = self.local.rewind(self.wire).await;
            let next = next?;
            rewound?;
            match next {
                Next::Wait(locks) => self.wait(locks).await?,
                Next::Again if reruns == MAX_RERUNS => {
                    return Err(refusal(
                        "it picks other rows each time that it runs; select their keys first",
                    ));
                }
                Next::Again => reruns += 1,
                Next::Done | Next::Keep(_) | Next::Skip => {}
            }
        }
    }

    /// Runs it in the open transaction, and leaves to the caller its locks, and any key that it missed.
    pub async fn once(mut self, first: bool) -> Result<Option<Outcome>> {
        self.hints.company = if first { Company::FirstOfGroup } else { Company::LaterInGroup };
        self.hints.probed = true;
        Ok(if let Next::Keep(outcome) = self.attempt().await? { Some(outcome) } else { None })
    }

    async fn attempt(&mut self) -> Result<Next> {
        let (mut site, _) = parts!(self);
        if let Some(finding) = site.harmful_call(&self.plan.calls, false).await? {
            return Err(finding.refusal(None));
        }
        match &self.plan.action {
            Action::Write { selects, .. } if selects.is_empty() => {
                self.write(self.plan, Vec::new(), Vec::new()).await
            }
            Action::Write { .. } | Action::LockingRead(_) => self.read().await,
            _ => unreachable!("only writes and locking reads take locks"),
        }
    }

    /// `read` has the locks of the locking reads inside it, and `misses` the keys that those did not find.
    async fn write<'p>(
        &mut self,
        plan: &'p Plan,
        read: Vec<LockSet>,
        mut misses: Vec<Miss<'p>>,
    ) -> Result<Next> {
        let (Action::Write { with, writes, .. }, standing) = (&plan.action, self.standing) else {
            return Err(refusal("it could not be rewritten to pass over locked rows"));
        };
        let lone = self.local.state.implicit;
        let (mut site, branch) = parts!(self);
        let undoable = branch.xid().is_some();
        let mut statement = Statement { plan, with, writes, undoable, lone, hints: &mut self.hints };
        let Some(changes) = site.dialect().capture(&mut site, &mut statement).await? else {
            return Ok(Next::Again);
        };
        let named = writes.iter().filter(|_| !standing.listed.is_empty() && changes.is_empty());
        let named = named.filter_map(|write| site.catalog.peek(write.target().name()?));
        let mut tables = changes.iter().map(|change| change.table.clone()).chain(named).filter(|_| undoable);
        if let Some(table) = tables.find(|table| !standing.takes_part(table)) {
            let finding =
                table.finding("is not among the tables that take part", "add it with `rescind-sql tables`");
            return Err(finding.refusal(Some(&table)));
        }
        for write in writes.iter().filter(|_| !statement.hints.probed) {
            misses.extend(Miss::of_write(&mut site, plan, write, Some(&changes)).await?);
        }
        let mut outcome = capture::outcome(&mut site, &statement, changes).await?;
        outcome.locks.extend(read);
        match self.reserve_missed(misses, false).await? {
            Next::Done => Ok(Next::Keep(outcome)),
            next => Ok(next),
        }
    }

    async fn read(&mut self) -> Result<Next> {
        let (mut site, branch) = parts!(self);
        let read = LockingRead::new(&mut site, self.plan, &self.hints).await?;
        let Some(claim) = read.claim(&mut site, &self.hints).await? else {
            self.hints.recheck = true;
            return Ok(Next::Again);
        };
        if read.any(|select| select.skip_locked) {
            let blocked = branch.check(claim.locks.clone()).await?;
            if !blocked.is_empty() {
                claim.skip(&blocked, &mut self.hints);
                return Ok(Next::Skip);
            }
        }
        let rewritten = read.without_skipped(&self.hints);
        let misses = if self.hints.probed { Vec::new() } else { read.misses(&claim) };
        if let Action::Write { .. } = self.plan.action {
            let rewritten = rewritten.map(|text| Plan::new(self.plan.source.flavor, &text, usize::MAX - 1));
            return self.write(rewritten.as_ref().unwrap_or(self.plan), claim.locks, misses).await;
        }
        let recurs = rewritten.is_none();
        let text = rewritten.unwrap_or_else(|| self.plan.source.original().into());
        site.wire.run(Query::new(Form::Answer, text).recurring(recurs)).await?;
        // A row that came to match between the two queries shows in a third.
        if !read.is_settled(&claim)
            && !read.claim(&mut site, &self.hints).await?.is_some_and(|now| claim.covers(&now))
        {
            return Ok(
                if read.any(|select| select.skip_locked) && !self.plan.source.is_random(self.plan.statement) {
                    Next::Skip
                } else {
                    Next::Again
                },
            );
        }

        match self.reserve_missed(misses, false).await? {
            Next::Done => Ok(Next::Keep(Outcome { locks: claim.locks, inverses: Vec::new() })),
            next => Ok(next),
        }
    }

    /// Reserves the keys under which the statement may have seen an undecided write. Done if its answer stands.
    async fn reserve_missed(&mut self, mut misses: Vec<Miss<'_>>, stands_if_free: bool) -> Result<Next> {
        let (mut site, branch) = parts!(self);
        self.hints.probed |= !misses.is_empty();
        let mut locks = Vec::new();
        for miss in &mut misses {
            match miss.locks(&mut site).await {
                // A value that the key's type can't hold names no row.
                Err(error) if database_error(&error).is_some() && !has_code(&error, &["40"]) => {
                    return Ok(Next::Again);
                }
                found => locks.extend(found?),
            }
        }
        if locks.is_empty() {
            return Ok(Next::Done);
        }
        match branch.reserve(locks.clone(), Wait::No).await {
            Err(error) if error.kind() == ErrorKind::LockConflict => return Ok(Next::Wait(locks)),
            reserved => reserved?,
        }
        for miss in misses.iter().filter(|_| !stands_if_free) {
            if !miss.stands(&mut site).await? {
                return Ok(Next::Again);
            }
        }
        Ok(Next::Done)
    }

    /// Gets the statement's locks while it holds its rows, and keeps its inverse.
    async fn keep(&mut self, Outcome { locks, inverses }: Outcome) -> Result<Next> {
        let state = &mut self.local.state;
        let bytes = state.undo_bytes + inverses.iter().map(Inverse::size).sum::<usize>();
        self.local.home.store.catalog.options.limits.allow(0, bytes)?;
        let branch = state.branch.as_mut().ok_or_else(lost)?;
        let taken = if branch.xid().is_none() {
            let blocked = branch.check(locks.clone()).await?;
            return Ok(if blocked.is_empty() { Next::Done } else { Next::Wait(locks) });
        } else if state.implicit {
            self.local.register(self.wire, &[inverses], locks.clone()).await
        } else {
            // An update usually follows the locking read of its row, which has reserved that.
            let recent = || state.locks.iter().rev().take(RECENT_LOCK_SETS);
            let is_new =
                |set: &&LockSet| !recent().any(|held| (held.mode, &held.keys) == (set.mode, &set.keys));
            let new: Vec<_> = locks.iter().filter(is_new).cloned().collect();
            branch.reserve(new.clone(), Wait::No).await.map_err(sqlx::Error::from).map(|()| {
                state.statements.push(inverses);
                state.locks.extend(new);
                state.undo_bytes = bytes;
            })
        };
        match taken {
            Err(error) if is_kind(&error, ErrorKind::LockConflict) => Ok(Next::Wait(locks)),
            taken => taken.map(|()| Next::Done),
        }
    }

    /// Decides whether an error is the statement's true answer.
    async fn recover(&mut self, error: sqlx::Error, reruns: usize) -> Result<Next> {
        let flavor = self.plan.source.flavor;
        let outdated = has_code(&error, &["42", "0A"]) || is_kind(&error, ErrorKind::LockConflict);
        if flavor == Flavor::Postgres && outdated && !std::mem::replace(&mut self.hints.recheck, true) {
            return Ok(Next::Again);
        }
        // The locks of an image query can deadlock where the bare statement would not.
        if flavor == Flavor::MySql
            && has_code(&error, &["40001"])
            && !self.local.state.used
            && reruns < MAX_RERUNS
        {
            return Ok(Next::Again);
        }
        let Action::Write { writes, .. } = &self.plan.action else { return Err(error) };
        let violation =
            database_error(&error).map(|error| error.kind()).filter(|_| breaks_constraint(&error));
        // PostgreSQL 18 has a code of its own for ON DELETE RESTRICT.
        let violation = has_code(&error, &["23001"]).then_some(Violation::ForeignKeyViolation).or(violation);
        // An unsigned counter runs out as if it had a CHECK.
        let violation = violation.or(has_code(&error, &["22003"]).then_some(Violation::CheckViolation));
        let Some(violation) =
            violation.filter(|kind| *kind != Violation::NotNullViolation && !self.hints.probed)
        else {
            return Err(error);
        };
        if self.local.rewind(self.wire).await.is_err() || self.local.open(self.wire, true).await.is_err() {
            return Err(error);
        }
        let (mut site, _) = parts!(self);
        let mut misses = Vec::new();
        let only_inserts = |write: &Write| write.verb == Verb::Insert && !write.is_upsert();
        for write in
            writes.iter().filter(|write| !only_inserts(write) || violation != Violation::CheckViolation)
        {
            misses.extend(Miss::of_write(&mut site, self.plan, write, None).await?);
        }
        match self
            .reserve_missed(
                misses,
                violation == Violation::ForeignKeyViolation
                    && writes.iter().any(|write| write.verb == Verb::Insert),
            )
            .await?
        {
            Next::Done => Err(error),
            next => Ok(next),
        }
    }

    async fn wait(&mut self, locks: Vec<LockSet>) -> Result<()> {
        let (selects, reads) =
            (self.plan.locking_selects(), matches!(self.plan.action, Action::LockingRead(_)));
        let state = &mut self.local.state;
        let wait = if reads && selects.iter().any(|select| select.skip_locked) {
            // The next run finds them blocked, and passes over them.
            return Ok(());
        } else if selects.iter().any(|select| select.nowait) {
            Wait::No
        } else if !state.used {
            Wait::Queue
        } else if state.replayable || self.plan.source.flavor == Flavor::Sqlite {
            state.blocked_on = state.replayable.then(|| locks.clone());
            Wait::No
        } else {
            Wait::HoldingRows
        };
        if !self.local.borrowed && wait == Wait::Queue {
            self.wire.step_aside();
        }
        let reserved: std::result::Result<(), Error> =
            state.branch.as_mut().ok_or_else(lost)?.reserve(locks, wait).await;
        state.blocked_on.take_if(|_| reserved.is_ok());
        Ok(reserved?)
    }
}
