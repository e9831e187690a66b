//! One replica of a raft group: raft-rs, given its disk, its messages and its ticks.
//!
//! It knows nothing of transactions. Whatever is proposed between two turns shares one sync, and a leader
//! sends its entries before it syncs them, so its own disk and the followers' work at the same time.

mod log;
mod screen;

use std::collections::BTreeMap;

use ::raft::{
    Config, RawNode, SnapshotStatus, StateRole,
    prelude::{ConfChange, ConfChangeType, ConfState, Entry, EntryType, Message, MessageType, Snapshot},
};
use anyhow::Result;
use bytes::Bytes;
pub use log::{Disk, Stored};
use protobuf::Message as _;
use rand::{RngExt, rngs::StdRng};

const HEARTBEAT_TICKS: usize = 2;
const MAX_APPEND_BYTES: u64 = 1 << 20;
/// When the leader's connection breaks, its followers stand for election this far apart.
const STAGGER_TICKS: usize = 3;

/// What a replica drives: a state machine and a network.
pub(crate) trait Host {
    /// Says whether the message was taken. It may still be lost.
    fn send(&mut self, message: Message) -> bool;
    fn apply(&mut self, index: u64, term: u64, data: &[u8]) -> Result<()>;
    fn change_membership(&mut self, change: &ConfChange);
    /// The read with this number may be answered: everything before it is applied.
    fn confirm_read(&mut self, number: u64);
    fn snapshot(&self) -> Vec<u8>;
    fn restore(&mut self, snapshot: &[u8]) -> Result<()>;
}

/// How a replica stands.
#[derive(Clone, Debug, Default)]
pub struct Status {
    pub leader: Option<u64>,
    pub term: u64,
    pub committed: u64,
    pub applied: u64,
    pub snapshot_index: u64,
    /// Logged since the last snapshot.
    pub log_bytes: u64,
    pub voters: Vec<u64>,
    /// Nodes that are catching up, and have no vote yet.
    pub learners: Vec<u64>,
    /// Known only to the leader.
    pub peers: BTreeMap<u64, PeerStatus>,
}

/// How the leader sees a member.
#[derive(Clone, Copy, Debug)]
pub struct PeerStatus {
    /// The last entry that it is known to have.
    pub matched: u64,
    /// Whether it was heard from lately.
    pub active: bool,
}

pub(crate) struct Replica<D: Disk> {
    raw: RawNode<log::Log<D>>,
    random: StdRng,
    /// The election time-out, drawn here so that a seed repeats a run.
    patience_ticks: usize,
    ticks: u64,
    heard_at_tick: BTreeMap<u64, u64>,
    applied: u64,
    /// Each with the index that must be applied first.
    reads: Vec<(u64, u64)>,
    snapshot_bytes: u64,
    /// A new member can start only from a snapshot that names it.
    membership_changed: bool,
}

/// The disk of a founding member. Its log starts after a snapshot, so whoever joins later is sent one.
pub fn founding(voters: impl IntoIterator<Item = u64>, state: Vec<u8>) -> Stored {
    starting_at(1, ConfState::from((voters, [])), state)
}

/// The disk of a restored cluster's one member. No founding member's log can be taken for the start of it.
pub fn restored(id: u64, state: Vec<u8>) -> Stored {
    starting_at(2, ConfState::from(([id], [])), state)
}

fn starting_at(index: u64, members: ConfState, state: Vec<u8>) -> Stored {
    let mut stored = Stored { snapshot: snapshot(index, 1, members, state), ..Stored::default() };
    (stored.hard_state.term, stored.hard_state.commit) = (1, index);
    stored
}

fn snapshot(index: u64, term: u64, members: ConfState, state: Vec<u8>) -> Snapshot {
    let mut snapshot = Snapshot { data: state.into(), ..Snapshot::default() };
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (index, term);
    metadata.set_conf_state(members);
    snapshot
}

impl<D: Disk> Replica<D> {
    pub(crate) fn new(
        id: u64,
        disk: D,
        stored: Stored,
        election_ticks: usize,
        snapshot_bytes: u64,
        mut random: StdRng,
    ) -> Result<Self> {
        let log = log::Log::new(disk, stored);
        let applied = log.snapshot_index();
        let config = Config {
            id,
            applied,
            election_tick: election_ticks,
            heartbeat_tick: HEARTBEAT_TICKS,
            max_size_per_msg: MAX_APPEND_BYTES,
            check_quorum: true,
            pre_vote: true,
            // Followers answer nobody, so they can learn of a commit with the next append or heartbeat.
            skip_bcast_commit: true,
            ..Config::default()
        };
        let logger = slog::Logger::root(tracing_slog::TracingSlogDrain, slog::o!());
        Ok(Self {
            raw: RawNode::new(&config, log, &logger)?,
            patience_ticks: random.random_range(election_ticks..2 * election_ticks),
            random,
            ticks: 0,
            heard_at_tick: BTreeMap::new(),
            applied,
            reads: Vec::new(),
            snapshot_bytes,
            membership_changed: false,
        })
    }

    pub(crate) fn tick(&mut self) {
        self.ticks += 1;
        let election_ticks = self.raw.raft.election_timeout();
        if self.raw.raft.state != StateRole::Leader
            && self.raw.raft.prs().is_singleton()
            && self.raw.raft.promotable()
        {
            self.raw.raft.election_elapsed = self.patience_ticks;
        }
        self.raw.raft.set_randomized_election_timeout(self.patience_ticks);
        if self.raw.tick() {
            self.patience_ticks = self.random.random_range(election_ticks..2 * election_ticks);
        }
    }

    /// Holds an election soon, for a cluster that has just started or whose leader's process has died. A false
    /// alarm does no harm: the next heartbeat ends it, and nodes that still hear the leader refuse their votes.
    pub(crate) fn hurry(&mut self) {
        let raft = &mut self.raw.raft;
        if raft.state == StateRole::Leader {
            return;
        }
        let voters = raft.prs().conf().voters().ids();
        let rank = voters.iter().filter(|&voter| voter < raft.id && voter != raft.leader_id).count();
        let election_ticks = raft.election_timeout();
        self.patience_ticks = (election_ticks + 2 + rank * STAGGER_TICKS).min(2 * election_ticks - 1);
        raft.election_elapsed = election_ticks;
    }

    /// A peer's connection has broken: it counts as down until it is heard from again.
    pub(crate) fn lose(&mut self, peer: u64) {
        self.heard_at_tick.remove(&peer);
        if self.leader() == Some(peer) {
            self.hurry();
        }
    }

    /// Takes a message from a peer. It fails only if this node has lost entries that it acknowledged.
    pub(crate) fn step(&mut self, message: Message) -> Result<()> {
        if screen::admits(&self.raw.raft, &message)? {
            self.heard_at_tick.insert(message.from, self.ticks);
            // Raft refuses only answers from nodes that are no longer members.
            let _ = self.raw.step(message);
        }
        Ok(())
    }

    pub(crate) fn leader(&self) -> Option<u64> {
        Some(self.raw.raft.leader_id).filter(|&id| id != ::raft::INVALID_ID)
    }

    /// The leader, or the node that it is handing over to.
    pub(crate) fn next_leader(&self) -> Option<u64> {
        self.raw.raft.lead_transferee.or(self.leader())
    }

    /// The term, if this node leads it, has applied all earlier terms, and is not handing over.
    pub(crate) fn serving_term(&self) -> Option<u64> {
        let raft = &self.raw.raft;
        let is_serving = raft.state == StateRole::Leader && raft.lead_transferee.is_none();
        (is_serving && raft.raft_log.match_term(self.applied, raft.term)).then_some(raft.term)
    }

    /// Returns the entry's index, unless this node takes no proposals now.
    pub(crate) fn propose(&mut self, data: Vec<u8>) -> Option<u64> {
        self.serving_term()?;
        self.raw.propose(Vec::new(), data).ok().map(|()| self.raw.raft.raft_log.last_index())
    }

    /// Says whether it was taken: one change at a time is.
    pub(crate) fn propose_membership(&mut self, kind: ConfChangeType, node: u64, address: &str) -> bool {
        let context = Bytes::copy_from_slice(address.as_bytes());
        let change = ConfChange { change_type: kind, node_id: node, context, ..ConfChange::default() };
        self.serving_term().is_some()
            && !self.raw.raft.has_pending_conf()
            && self.raw.propose_conf_change(Vec::new(), change).is_ok()
    }

    /// Asks a quorum whether this node still leads. A number must never be used twice.
    pub(crate) fn read(&mut self, number: u64) {
        self.raw.read_index(number.to_le_bytes().to_vec());
    }

    pub(crate) fn hand_over(&mut self, to: u64) {
        self.raw.transfer_leader(to);
    }

    /// Writes, sends and applies whatever is ready, and says whether anything was.
    pub(crate) fn turn(&mut self, host: &mut impl Host) -> Result<bool> {
        if !self.raw.has_ready() {
            return Ok(false);
        }
        let mut ready = self.raw.ready();
        let mut reports = Vec::new();
        send(host, ready.take_messages(), &mut reports);
        if let Some(hard_state) = ready.hs() {
            self.raw.mut_store().hard_state = hard_state.clone();
        }
        if !ready.snapshot().is_empty() {
            host.restore(&ready.snapshot().data)?;
            self.applied = ready.snapshot().get_metadata().index;
            self.raw.mut_store().install(ready.snapshot().clone())?;
        }
        for read in ready.take_read_states() {
            self.reads.extend(
                read.request_ctx.try_into().ok().map(|number| (read.index, u64::from_le_bytes(number))),
            );
        }
        self.apply(host, ready.take_committed_entries())?;
        // A commit index alone is written with the next entries: losing it only delays a restart.
        if ready.must_sync() {
            self.raw.mut_store().append(ready.take_entries())?;
        }
        send(host, ready.take_persisted_messages(), &mut reports);
        let mut rest = self.raw.advance_append(ready);
        if let Some(commit) = rest.commit_index() {
            self.raw.mut_store().hard_state.commit = commit;
        }
        send(host, rest.take_messages(), &mut reports);
        self.apply(host, rest.take_committed_entries())?;
        self.raw.advance_apply_to(self.applied);
        for (peer, report) in reports {
            match report {
                Some(status) => self.raw.report_snapshot(peer, status),
                None => self.raw.report_unreachable(peer),
            }
        }
        self.compact_if_due(host)?;
        Ok(true)
    }

    fn apply(&mut self, host: &mut impl Host, entries: Vec<Entry>) -> Result<()> {
        for entry in entries {
            if entry.entry_type == EntryType::EntryConfChange {
                let change = ConfChange::parse_from_bytes(&entry.data)?;
                self.raw.apply_conf_change(&change)?;
                host.change_membership(&change);
                self.membership_changed = true;
            } else if !entry.data.is_empty() {
                host.apply(entry.index, entry.term, &entry.data)?;
            }
            self.applied = entry.index;
        }
        for (_, number) in self.reads.extract_if(.., |&mut (index, _)| index <= self.applied) {
            host.confirm_read(number);
        }
        Ok(())
    }

    /// Waiting for the log to outgrow the last snapshot keeps the cost of snapshots in step with the load.
    fn compact_if_due(&mut self, host: &impl Host) -> Result<()> {
        let log = self.raw.store();
        let is_due = self.membership_changed
            || log.fresh_bytes >= self.snapshot_bytes.max(log.snapshot.data.len() as u64);
        if is_due && self.applied > log.snapshot_index() {
            let term = self.raw.raft.raft_log.term(self.applied)?;
            let members = self.raw.raft.prs().conf().to_conf_state();
            let snapshot = snapshot(self.applied, term, members, host.snapshot());
            self.raw.mut_store().compact(snapshot, self.snapshot_bytes / 4)?;
            self.membership_changed = false;
        }
        Ok(())
    }

    pub(crate) fn status(&self) -> Status {
        let raft = &self.raw.raft;
        let ConfState { mut voters, mut learners, .. } = raft.prs().conf().to_conf_state();
        voters.sort_unstable();
        learners.sort_unstable();
        let is_recent = |&tick: &u64| self.ticks - tick < raft.election_timeout() as u64;
        let peers = raft.prs().iter().filter(|_| raft.state == StateRole::Leader).map(|(&id, progress)| {
            let active = id == raft.id || self.heard_at_tick.get(&id).is_some_and(is_recent);
            (id, PeerStatus { matched: progress.matched, active })
        });
        Status {
            leader: self.leader(),
            term: raft.term,
            committed: raft.raft_log.committed,
            applied: self.applied,
            snapshot_index: self.raw.store().snapshot_index(),
            log_bytes: self.raw.store().fresh_bytes,
            voters,
            learners,
            peers: peers.collect(),
        }
    }
}

/// Notes each snapshot's fate, and with no status each peer that took nothing. A snapshot that was taken
/// counts as delivered: if it is lost after all, the next probe finds that out.
fn send(host: &mut impl Host, messages: Vec<Message>, reports: &mut Vec<(u64, Option<SnapshotStatus>)>) {
    for message in messages {
        let (peer, is_snapshot) = (message.to, message.msg_type == MessageType::MsgSnapshot);
        match (is_snapshot, host.send(message)) {
            (true, true) => reports.push((peer, Some(SnapshotStatus::Finish))),
            (true, false) => reports.push((peer, Some(SnapshotStatus::Failure))),
            (false, false) => reports.push((peer, None)),
            (false, true) => {}
        }
    }
}
