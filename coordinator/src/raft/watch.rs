//! Who has been heard from, and when that calls for an election.
//!
//! Raft alone takes up to two time-outs to replace a silent leader, and up to four for one that can still send.
//! Here each takes about one, and a leader whose process dies takes next to none.

use std::collections::{BTreeMap, BTreeSet};

use ::raft::{
    INVALID_ID, Raft, RawNode, StateRole, Storage,
    prelude::{Message, MessageType},
};
use rand::{RngExt, rngs::StdRng};

pub(super) const HEARTBEAT_TICKS: usize = 2;
/// A peer that has been silent for longer has missed a heartbeat.
const PROMPT_TICKS: usize = 2 * HEARTBEAT_TICKS;
/// When the leader is known to be gone, its followers stand for election this far apart.
const STAGGER_TICKS: usize = 3;

pub(super) struct Watch {
    random: StdRng,
    /// The election time-out, drawn here so that a seed repeats a run.
    patience_ticks: usize,
    ticks: usize,
    heard_at_tick: BTreeMap<u64, usize>,
    /// Peers whose connection has broken since they were last heard.
    lost: BTreeSet<u64>,
}

/// A node refuses its vote for one time-out after it last heard the leader, so nobody should ask sooner.
fn earliest_patience(election_ticks: usize) -> usize {
    election_ticks + 2
}

fn draw_patience(random: &mut StdRng, election_ticks: usize) -> usize {
    earliest_patience(election_ticks) + random.random_range(0..(election_ticks / 4).max(4))
}

impl Watch {
    pub(super) fn new(election_ticks: usize, mut random: StdRng) -> Self {
        let patience_ticks = draw_patience(&mut random, election_ticks);
        Self { random, patience_ticks, ticks: 0, heard_at_tick: BTreeMap::new(), lost: BTreeSet::new() }
    }

    pub(super) fn tick<S: Storage>(&mut self, raw: &mut RawNode<S>) {
        self.ticks += 1;
        let (election_ticks, raft) = (raw.raft.election_timeout(), &mut raw.raft);
        let is_due = match raft.state {
            StateRole::Leader => !self.hears_quorum(raft),
            _ => raft.prs().is_singleton() && raft.promotable(),
        };
        if is_due {
            // A leader's asking for votes tells the followers that can still hear it to wait no longer.
            raft.become_follower(raft.term, INVALID_ID);
            raft.election_elapsed = self.patience_ticks;
        }
        raft.set_randomized_election_timeout(self.patience_ticks);
        if raw.tick() {
            self.patience_ticks = draw_patience(&mut self.random, election_ticks);
            // Asking before standing disturbs nobody, so it is soon done again.
            if raw.raft.state == StateRole::PreCandidate {
                raw.raft.election_elapsed = election_ticks;
            }
        }
    }

    /// Holds an election soon, for a cluster that has just started or whose leader is gone. A false alarm does
    /// no harm: the next heartbeat ends it, and nodes that still hear the leader refuse their votes.
    pub(super) fn hurry<S: Storage>(&mut self, raft: &mut Raft<S>) {
        if raft.state == StateRole::Leader {
            return;
        }
        let voters = raft.prs().conf().voters().ids();
        let rank = voters.iter().filter(|&voter| voter < raft.id && voter != raft.leader_id).count();
        let election_ticks = raft.election_timeout();
        self.patience_ticks =
            (earliest_patience(election_ticks) + rank * STAGGER_TICKS).min(2 * election_ticks - 1);
        raft.election_elapsed = raft.election_elapsed.max(election_ticks);
    }

    pub(super) fn hear<S: Storage>(&mut self, raft: &mut Raft<S>, message: &Message) {
        self.heard_at_tick.insert(message.from, self.ticks);
        self.lost.remove(&message.from);
        let is_standing = message.msg_type == MessageType::MsgRequestPreVote && message.term > raft.term;
        if is_standing && message.from == raft.leader_id {
            self.hurry(raft);
        }
    }

    /// A peer's connection has broken: it counts as down until it is heard from again.
    pub(super) fn lose<S: Storage>(&mut self, raft: &mut Raft<S>, peer: u64) {
        self.lost.insert(peer);
        if raft.leader_id == peer {
            self.hurry(raft);
        }
    }

    /// Whether it is connected, and was heard within this many ticks.
    pub(super) fn is_up(&self, peer: u64, ticks: usize) -> bool {
        !self.lost.contains(&peer) && self.was_heard(peer, ticks)
    }

    /// Whether it is connected, and has missed no heartbeat.
    pub(super) fn is_prompt(&self, peer: u64) -> bool {
        self.is_up(peer, PROMPT_TICKS)
    }

    fn was_heard(&self, peer: u64, ticks: usize) -> bool {
        self.heard_at_tick.get(&peer).is_some_and(|&tick| self.ticks - tick <= ticks)
    }

    fn hears_quorum<S: Storage>(&self, raft: &Raft<S>) -> bool {
        let voters = raft.prs().conf().voters().ids();
        let is_heard = |&voter: &u64| voter == raft.id || self.was_heard(voter, raft.election_timeout());
        voters.iter().filter(is_heard).count() > voters.iter().count() / 2
    }
}
