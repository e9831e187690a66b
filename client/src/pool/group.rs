//! Runs several callers' statements in one local transaction, each as a branch with its own record and locks.
//!
//! Only plain success is settled here. A statement that fails, matches nothing or meets a lock goes back to its
//! caller to run alone, and if it has left a trace, the others are rolled back and run again.

use std::{sync::Arc, time::Instant};

use futures_util::future::{join, join_all};
use tokio::sync::oneshot;
use tracing::{Instrument, Span};

use super::{
    Connection,
    attempt::Attempts,
    chores::{OWN_STATEMENT, runs_own_statement},
    gather::Gatherer,
};
use crate::{
    Database, Error, ErrorKind,
    branch::{Branch, Wait},
    capture::Outcome,
    dialect::{Bound, Form, Item, Query, Result, Wire},
    sql::Plan,
};

pub(super) struct Member<DB: Database> {
    query: Bound<DB>,
    plan: Arc<Plan>,
    /// Lent to the connection while its statement runs.
    branch: Option<Branch>,
    span: Span,
    /// It is on an idempotency key.
    own: bool,
    caller: oneshot::Sender<Verdict<DB>>,
    outcome: Outcome,
    answer: Vec<Item<DB>>,
}

enum Verdict<DB: Database> {
    /// The branch stays in doubt until its caller has this, so a caller that has gone dooms its transaction.
    Committed(Vec<Item<DB>>, Option<Branch>),
    RunAlone(Bound<DB>),
    Failed(sqlx::Error),
}

impl<DB: Database> Connection<DB> {
    /// Runs the statement in a group and leaves its answer with the line, or gives it back to be run alone.
    pub(super) async fn run_in_group(
        &mut self,
        query: Bound<DB>,
        plan: Arc<Plan>,
    ) -> Result<Option<Bound<DB>>> {
        let home = &self.local.home;
        let standing = home.store.standing().await?;
        let branch = match Branch::current(&home.rescind, &standing.id)? {
            None if !self.local.lone_writes => return Ok(Some(query)),
            branch => branch.or_else(|| Some(Branch::alone(&home.rescind, &standing.id))),
        };
        home.attached(&standing).await?;
        let ((caller, verdict), span) = (oneshot::channel(), Span::current());
        let member = Member {
            query,
            plan,
            branch,
            span,
            own: runs_own_statement(),
            caller,
            outcome: Outcome::default(),
            answer: Vec::new(),
        };
        self.gatherer.enlist(member, || self.another());
        match verdict.await.map_err(|_| sqlx::Error::WorkerCrashed)? {
            Verdict::Committed(answer, mut branch) => {
                branch.iter_mut().for_each(Branch::local_outcome_known);
                failpoint!(BranchCommitted, branch.as_ref().and_then(Branch::xid));
                self.line.answer = answer;
                Ok(None)
            }
            Verdict::RunAlone(query) => Ok(Some(query)),
            Verdict::Failed(error) => Err(error),
        }
    }
}

impl<DB: Database> Member<DB> {
    pub fn is_global(&self) -> bool {
        self.xid().is_some()
    }

    fn xid(&self) -> Option<crate::Xid> {
        self.branch.as_ref()?.xid()
    }

    fn branch(&mut self) -> &mut Branch {
        self.branch.as_mut().expect("it is lent only while its statement runs")
    }

    /// Sends it back, after a try that certainly left nothing.
    fn leave(mut self, error: Option<Error>) {
        let error = error.filter(|error| error.kind() != ErrorKind::LockConflict);
        match &error {
            Some(error) => self.branch().note_error(error),
            None => self.branch().local_outcome_known(),
        }
        drop(self.branch);
        let _ = self
            .caller
            .send(error.map_or(Verdict::RunAlone(self.query), |error| Verdict::Failed(error.into())));
    }
}

/// Why a try was given up.
enum Setback {
    /// These members, by their places in order, can't commit with the others.
    Members(Vec<(usize, Option<Error>)>),
    /// The first statement failed or waited too long, while the group held no row.
    First,
    Everyone,
}

pub(super) struct Group<DB: Database> {
    connection: Connection<DB>,
    members: Vec<Member<DB>>,
}

impl<DB: Database> Group<DB> {
    pub fn new(connection: Connection<DB>, queued: Vec<Member<DB>>) -> Self {
        let mut members: Vec<Member<DB>> = Vec::with_capacity(queued.len());
        for member in queued {
            // A rollback undoes branches in the order in which they registered, which a group does not keep.
            if member.is_global() && members.iter().any(|other| other.xid() == member.xid()) {
                member.leave(None);
            } else {
                members.push(member);
            }
        }
        Self { connection, members }
    }

    pub async fn run(mut self, gatherer: &Gatherer<DB>) {
        while !self.members.is_empty() {
            let setback = match self.prepare(gatherer).await {
                Ok(all_matched) => {
                    gatherer.note_group(all_matched);
                    return self.commit().await;
                }
                Err(setback) => setback,
            };
            // A failed rollback closes the connection, which does as well.
            let _ = self.connection.local.rollback(&mut self.connection.line).await;
            self.connection.local.state = Default::default();
            if !matches!(setback, Setback::First) {
                gatherer.note_group(false);
            }
            let leavers = match setback {
                Setback::Members(leavers) => leavers,
                Setback::First => vec![(0, None)],
                Setback::Everyone => (0..self.members.len()).map(|place| (place, None)).collect(),
            };
            leavers.into_iter().rev().for_each(|(place, error)| self.members.remove(place).leave(error));
            self.members.iter_mut().for_each(|member| member.branch().local_outcome_known());
        }
    }

    /// Does everything but commit, and says whether each statement matched its row.
    async fn prepare(&mut self, gatherer: &Gatherer<DB>) -> std::result::Result<bool, Setback> {
        let Connection { line, local, .. } = &mut self.connection;
        let home = local.home.clone();
        let standing = home.store.last_standing().ok_or(Setback::Everyone)?;
        let time_left =
            self.members.iter().filter_map(|member| member.branch.as_ref()).map(Branch::time_left);
        line.connection().await.map_err(|_| Setback::Everyone)?;
        let began = Instant::now();
        local.begin_shared(line, time_left.max().unwrap_or_default()).await.map_err(|_| Setback::Everyone)?;
        gatherer.note_trip(began.elapsed());

        let (mut place, count) = (0, self.members.len());
        let mut hurry = Some(local.syntax().briefer_waits).filter(|script| !script.is_empty());
        while let Some(member) = self.members.get_mut(place) {
            if let Some(script) = hurry.take_if(|_| place > 0) {
                line.run(Query::new(Form::Script, script)).await.map_err(|_| Setback::Everyone)?;
            }
            (line.caller, local.state.branch) = (Some(member.query.clone()), member.branch.take());
            let once = Attempts::new(local, line, &member.plan, &standing).once(place == 0);
            let outcome = OWN_STATEMENT.scope(member.own, once).instrument(member.span.clone()).await;
            (line.caller, member.branch) = (None, local.state.branch.take());
            match outcome {
                Ok(Some(outcome)) if outcome.locks.is_empty() => self.members.remove(place).leave(None),
                Ok(Some(outcome)) => {
                    (member.outcome, member.answer) = (outcome, std::mem::take(&mut line.answer));
                    place += 1;
                }
                _ if place == 0 => return Err(Setback::First),
                _ => return Err(Setback::Members(vec![(place, None)])),
            }
        }

        let (mut branches, mut records) = (Vec::new(), Vec::new());
        for Member { branch, outcome, caller, .. } in &mut self.members {
            let branch = branch.as_mut().ok_or(Setback::Everyone)?;
            records.extend(branch.xid().map(|xid| (xid, std::slice::from_ref(&outcome.inverses))));
            branches.push((branch, &outcome.locks, &*caller));
        }
        // Asking first keeps the others from registering for a try that will be rolled back.
        let asked = branches.iter_mut().map(async |(branch, locks, caller)| match branch.xid() {
            _ if caller.is_closed() => Err(None),
            Some(_) => branch.reserve(locks.to_vec(), Wait::No).await.map_err(Some),
            None => branch.check(locks.to_vec()).await?.first().map_or(Ok(()), |_| Err(None)),
        });
        let (asked, written) = join(join_all(asked), home.record(line, &records)).await;
        refusals(asked)?;
        let written = written.map_err(|_| Setback::Everyone)?;
        let registered = branches.iter_mut().zip(written).map(async |((branch, locks, _), record)| {
            branch.register(locks.to_vec(), record).await.map_err(Some)
        });
        refusals(join_all(registered).await)?;
        Ok(self.members.len() == count)
    }

    async fn commit(mut self) {
        let committed = self.connection.local.commit(&mut self.connection.line).await;
        for member in self.members {
            let verdict = match &committed {
                Ok(()) => Verdict::Committed(member.answer, member.branch),
                Err(error) if self.connection.local.refuses_commit(error) => {
                    member.leave(None);
                    continue;
                }
                Err(error) => {
                    drop(member.branch);
                    Verdict::Failed(
                        std::io::Error::other(format!("the commit may have failed: {error}")).into(),
                    )
                }
            };
            let _ = member.caller.send(verdict);
        }
    }
}

fn refusals(answers: Vec<std::result::Result<(), Option<Error>>>) -> std::result::Result<(), Setback> {
    let refused: Vec<_> =
        answers.into_iter().enumerate().filter_map(|(place, answer)| Some((place, answer.err()?))).collect();
    if refused.is_empty() { Ok(()) } else { Err(Setback::Members(refused)) }
}
