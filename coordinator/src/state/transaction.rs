//! The record of one global transaction.

use std::collections::BTreeSet;

use rescind_proto::{BranchRef, Cause, Context, LockSet, Outcome, Xid, outcome};
use serde::{Deserialize, Serialize};

use super::DatabaseId;

/// A global transaction, from the first command that names it. Times are cluster time.
#[derive(Serialize, Deserialize)]
pub struct Transaction {
    /// Without its tag, so it is safe to show.
    pub context: Context,
    /// The initiator. Empty if another cluster began it.
    pub service: String,
    pub status: Status,
    /// The first cause that was recorded, once it rolls back.
    pub cause: Option<Cause>,
    /// Whether another cluster began it. Its databases take no writes until it is finished.
    pub inherited: bool,
    pub decided_at_ms: Option<u64>,
    pub finished_at_ms: Option<u64>,
    /// One for each database, in order of first use.
    pub parts: Vec<Part>,
    /// The handler of each step that is not finished, oldest first. Only the last one's phase two may run.
    pub steps: Vec<DatabaseId>,
}

/// The decision, which is made once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Open,
    /// Inherited with no known decision. Only an admin can make one.
    InDoubt,
    Committed,
    /// Rows are still to restore until `finished_at_ms` is set.
    RolledBack,
}

/// What a transaction did in one database, or with one step's handler.
#[derive(Default, Serialize, Deserialize)]
pub struct Part {
    pub database: DatabaseId,
    /// In order of registration.
    pub branches: Vec<Branch>,
    /// How many of the oldest branches are not undone. After a commit, only steps are left.
    pub left: usize,
    /// What it holds now. A key appears again only in a stronger mode.
    pub locks: Vec<LockSet>,
    /// How many keys it has ever held.
    pub lock_count: usize,
    /// Why the rollback waits for an admin.
    pub stopped: Option<String>,
    /// What the next undo does about a conflict.
    pub resolution: Resolution,
    /// Counts the changes of plan, so that the result of an earlier attempt is not taken for this one's.
    pub round: u32,
    /// When its rollback finished, or was abandoned.
    pub undone_at_ms: Option<u64>,
    branch_ids: BTreeSet<i64>,
}

/// One local transaction with an undo record.
#[derive(Serialize, Deserialize)]
pub struct Branch {
    pub reference: BranchRef,
    pub service: String,
    pub registered_at_ms: u64,
    /// The tables that it locked.
    pub tables: Vec<String>,
}

/// What an undo does about a row that an outside writer changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Resolution {
    #[default]
    Stop,
    KeepCurrent,
    /// Restores the old values, if the rows still match the inspection with this fingerprint.
    Restore(Vec<u8>),
}

impl Transaction {
    pub(crate) fn new(context: Context, service: String, status: Status) -> Box<Self> {
        Box::new(Self {
            context: Context { tag: Vec::new(), ..context },
            service,
            status,
            cause: None,
            inherited: false,
            decided_at_ms: None,
            finished_at_ms: None,
            parts: Vec::with_capacity(2),
            steps: Vec::new(),
        })
    }

    pub fn xid(&self) -> Xid {
        self.context.xid.unwrap_or_default()
    }

    pub fn part(&self, database: DatabaseId) -> Option<&Part> {
        self.parts.iter().find(|part| part.database == database)
    }

    pub(super) fn part_mut(&mut self, database: DatabaseId) -> Option<&mut Part> {
        self.parts.iter_mut().find(|part| part.database == database)
    }

    pub(super) fn enter(&mut self, database: DatabaseId) -> &mut Part {
        if self.part(database).is_none() {
            self.parts.push(Part { database, ..Part::default() });
        }
        self.part_mut(database).expect("it was just added")
    }

    /// Adds a branch that is not yet known, and says whether it did.
    pub(super) fn add(&mut self, database: DatabaseId, branch: Branch) -> bool {
        let is_step = branch.reference.is_step();
        let is_new = self.enter(database).add(branch);
        self.steps.extend((is_new && is_step).then_some(database));
        is_new
    }

    pub fn is_decided(&self) -> bool {
        matches!(self.status, Status::Committed | Status::RolledBack)
    }

    /// Whether a part's phase two must wait for a newer step's.
    pub fn holds_back(&self, part: &Part) -> bool {
        part.is_step() && self.steps.last() != Some(&part.database)
    }

    /// What a service that asks is told.
    pub fn outcome(&self) -> Outcome {
        let stop_reason = self.parts.iter().find_map(|part| part.stopped.as_ref());
        let state = match self.status {
            Status::Open | Status::InDoubt => outcome::State::Open,
            Status::Committed => outcome::State::Committed,
            Status::RolledBack if self.parts.iter().any(Part::is_due) => outcome::State::RollingBack,
            Status::RolledBack if stop_reason.is_some() => outcome::State::Stopped,
            Status::RolledBack => outcome::State::RolledBack,
        };
        let stop_reason = stop_reason.cloned().unwrap_or_default();
        Outcome { state: state.into(), cause: self.cause.clone(), stop_reason }
    }
}

impl Part {
    /// Whether its branches are steps, and its database stands for their handler.
    pub fn is_step(&self) -> bool {
        self.branches.first().is_some_and(|branch| branch.reference.is_step())
    }

    /// Whether phase two has work here that needs no admin.
    pub fn is_due(&self) -> bool {
        self.left > 0 && self.stopped.is_none()
    }

    /// The role of the newest branch that is not undone.
    pub fn next_role(&self) -> Option<&str> {
        self.branches[..self.left].last().map(|branch| branch.reference.role.as_str())
    }

    /// The branches that are undone next, in one local transaction: one role's, newest first, or one step.
    pub fn next_run(&self) -> Vec<BranchRef> {
        let most = if self.is_step() { 1 } else { self.left };
        let newest_first = self.branches[..self.left].iter().rev().take(most).map(|branch| &branch.reference);
        newest_first.take_while(|branch| Some(branch.role.as_str()) == self.next_role()).cloned().collect()
    }

    /// Adds a branch that is not yet known, and says whether it did.
    fn add(&mut self, branch: Branch) -> bool {
        let is_new = self.branch_ids.insert(branch.reference.id);
        if is_new {
            self.branches.reserve_exact(usize::from(self.branches.is_empty()));
            self.branches.insert(self.left, branch);
            self.left += 1;
        }
        is_new
    }
}
