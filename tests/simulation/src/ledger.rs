//! The truth about each transaction, as the first node to apply its decision had it, and the checks of
//! everything else against that: what other nodes hold, and what callers are told.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use rescind_coordinator::node::View;
use rescind_proto::{Outcome, Xid, outcome::State};

use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    Commit,
    RollBack,
}

impl Decision {
    pub fn of(outcome: &Outcome) -> Option<Self> {
        match outcome.state() {
            State::Committed => Some(Self::Commit),
            State::RollingBack | State::Stopped | State::RolledBack | State::Unused => Some(Self::RollBack),
            State::Open | State::Forgotten => None,
        }
    }
}

#[derive(Default)]
pub struct Ledger(RefCell<Books>);

#[derive(Default)]
struct Books {
    undecided: BTreeSet<Xid>,
    decisions: BTreeMap<Xid, Decision>,
    /// Those whose initiator asked for a commit, and has not been told that it can't happen.
    may_commit: BTreeSet<Xid>,
    /// By log index. Cheap enough to compare at every step; whole states are compared at the end.
    digests: BTreeMap<u64, [u64; 7]>,
    leaders: BTreeMap<u64, u64>,
    retired: BTreeSet<u64>,
}

impl Ledger {
    pub fn began(&self, xid: Xid) {
        let mut books = self.0.borrow_mut();
        assert!(!books.decisions.contains_key(&xid) && books.undecided.insert(xid), "{xid} was minted twice");
    }

    pub fn begun(&self) -> usize {
        let books = self.0.borrow();
        books.undecided.len() + books.decisions.len()
    }

    pub fn decision(&self, xid: Xid) -> Option<Decision> {
        self.0.borrow().decisions.get(&xid).copied()
    }

    pub fn undecided(&self) -> Vec<Xid> {
        self.0.borrow().undecided.iter().copied().collect()
    }

    pub fn is_retired(&self, node: u64) -> bool {
        self.0.borrow().retired.contains(&node)
    }

    pub fn allow_commit(&self, xid: Xid) {
        self.0.borrow_mut().may_commit.insert(xid);
    }

    /// Its caller has heard that it did not commit.
    pub fn forbid_commit(&self, xid: Xid) {
        assert_ne!(
            self.decision(xid),
            Some(Decision::Commit),
            "{xid} committed, and its caller heard otherwise"
        );
        self.0.borrow_mut().may_commit.remove(&xid);
    }

    /// `known` is the decision as it stood when the question was sent: no answer may be older than that.
    pub fn told(&self, xid: Xid, known: Option<Decision>, outcome: &Outcome) {
        let (told, state) = (Decision::of(outcome), outcome.state());
        let truth = if told.is_some() { self.decision(xid) } else { known };
        assert!(
            told == truth && state != State::Forgotten,
            "a caller heard {state:?} of {xid}, whose decision is {truth:?}"
        );
    }

    /// After each of a node's steps that changed anything.
    pub fn observe(&self, world: &World, View { id, state, raft, leader, .. }: &View) {
        let Books { undecided, decisions, may_commit, digests, leaders, retired } = &mut *self.0.borrow_mut();
        retired.extend(&state.retired);
        if leader.is_some() {
            let first = leaders.entry(raft.term).or_insert_with(|| {
                world.note("leader elected", format_args!("{id} in term {}", raft.term));
                *id
            });
            assert_eq!(first, id, "term {} has two leaders", raft.term);
        }
        let (totals, locks) = (&state.totals, state.locks.key_count());
        let [transactions, locks, leases] =
            [state.transactions.len(), locks, state.leases.len()].map(|count| count as u64);
        let digest =
            [state.now_ms, totals.committed, totals.steps, totals.branches, transactions, locks, leases];
        let first = digests.entry(raft.applied).or_insert(digest);
        assert_eq!(*first, digest, "node {id} differs from another at entry {}", raft.applied);
        undecided.retain(|&xid| {
            let Some(decision) = Decision::of(&state.outcome(xid)) else { return true };
            assert!(
                decision == Decision::RollBack || may_commit.contains(&xid),
                "{xid} committed against its caller's word"
            );
            world.note(if decision == Decision::Commit { "committed" } else { "rolled back" }, xid);
            decisions.insert(xid, decision);
            false
        });
    }

    /// No decision was lost or changed.
    pub fn check_decisions(&self, View { id, state, .. }: &View) {
        for (&xid, &decision) in &self.0.borrow().decisions {
            assert_eq!(
                Decision::of(&state.outcome(xid)),
                Some(decision),
                "node {id} has another decision for {xid}"
            );
        }
    }
}
