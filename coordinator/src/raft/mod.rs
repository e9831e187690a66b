//! One replica of a raft group: raft-rs, given its disk, its messages and its ticks.
//!
//! It knows nothing of transactions. Whatever is proposed between two turns shares one sync, and a leader
//! sends its entries before it syncs them, so its own disk and the followers' work at the same time.

mod log;
mod screen;
mod spares;
mod watch;

use std::collections::BTreeMap;

use ::raft::{
    Config, RawNode, Ready, SnapshotStatus, StateRole,
    prelude::{ConfChange, ConfChangeType, ConfState, Entry, EntryType, Message, MessageType, Snapshot},
};
use anyhow::Result;
use bytes::Bytes;
pub use log::{Disk, Stored};
use protobuf::Message as _;
use rand::rngs::StdRng;
pub(crate) use screen::replace_me;
use spares::Spares;
use watch::{HEARTBEAT_TICKS, Watch};

const MAX_APPEND_BYTES: u64 = 1 << 20;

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
    /// Committed entries that it has been due, and is not known to have.
    pub lag: u64,
    /// Whether it was heard from lately.
    pub active: bool,
}

pub(crate) struct Replica<D: Disk> {
    raw: RawNode<log::Log<D>>,
    watch: Watch,
    spares: Spares,
    /// The turn that is under way.
    unsynced: Option<Ready>,
    /// For raft, once the turn is over: each snapshot's fate, and with no status each peer that took nothing.
    reports: Vec<(u64, Option<SnapshotStatus>)>,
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
        random: StdRng,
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
        let (mut raw, mut watch) = (RawNode::new(&config, log, &logger)?, Watch::new(election_ticks, random));
        watch.hurry(&mut raw.raft);
        Ok(Self {
            raw,
            watch,
            spares: Spares::default(),
            unsynced: None,
            reports: Vec::new(),
            applied,
            reads: Vec::new(),
            snapshot_bytes,
            membership_changed: false,
        })
    }

    pub(crate) fn tick(&mut self) {
        self.watch.tick(&mut self.raw);
        self.spares.is_due = true;
    }

    pub(crate) fn lose(&mut self, peer: u64) {
        self.watch.lose(&mut self.raw.raft, peer);
    }

    /// Takes a message from a peer, which knows this node to have held the log up to `reached`. It fails only
    /// if entries that were acknowledged are lost.
    pub(crate) fn step(&mut self, message: Message, reached: u64) -> Result<()> {
        if screen::admits(&self.raw.raft, &message, reached)? {
            self.watch.hear(&mut self.raw.raft, &message);
            // Raft refuses only answers from nodes that are no longer members.
            let _ = self.raw.step(message);
        }
        Ok(())
    }

    /// How far each member is known to hold the committed log. No member can ever hold less.
    pub(crate) fn reached(&self) -> Vec<(u64, u64)> {
        let raft = &self.raw.raft;
        let mut reached: Vec<_> =
            raft.prs().iter().map(|(&id, it)| (id, it.matched.min(raft.raft_log.committed))).collect();
        reached.sort_unstable();
        reached
    }

    pub(crate) fn applied(&self) -> u64 {
        self.applied
    }

    pub(crate) fn has_learners(&self) -> bool {
        !self.raw.raft.prs().conf().learners().is_empty()
    }

    pub(crate) fn leader(&self) -> Option<u64> {
        Some(self.raw.raft.leader_id).filter(|&id| id != ::raft::INVALID_ID)
    }

    /// Where to send a client: the leader unless it has gone quiet, or the node that it is handing over to.
    pub(crate) fn next_leader(&self) -> Option<u64> {
        self.raw.raft.lead_transferee.or(self.leader().filter(|&leader| self.watch.is_prompt(leader)))
    }

    /// The term, if this node leads it, has applied all earlier terms, and is not handing over.
    pub(crate) fn serving_term(&self) -> Option<u64> {
        let raft = &self.raw.raft;
        // A leader that applies its own removal stays one, and with one voter left raft would confirm its reads unasked.
        let is_serving =
            raft.state == StateRole::Leader && raft.promotable() && raft.lead_transferee.is_none();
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

    /// Sends and applies whatever is ready, and says whether anything was. Before any other call that changes
    /// the replica, [`Self::sync`] must follow.
    pub(crate) fn turn(&mut self, host: &mut impl Host) -> Result<bool> {
        if !self.raw.has_ready() {
            self.send(host, Vec::new());
            return Ok(false);
        }
        let mut ready = self.raw.ready();
        self.send(host, ready.take_messages());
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
        self.unsynced = Some(ready);
        Ok(true)
    }

    /// Ends a turn: writes its entries, and sends and applies what had to wait for that.
    pub(crate) fn sync(&mut self, host: &mut impl Host) -> Result<()> {
        let Some(mut ready) = self.unsynced.take() else { return Ok(()) };
        // A commit index alone is written with the next entries: losing it only delays a restart.
        if ready.must_sync() {
            self.raw.mut_store().append(ready.take_entries())?;
        }
        self.send(host, ready.take_persisted_messages());
        let mut rest = self.raw.advance_append(ready);
        if let Some(commit) = rest.commit_index() {
            self.raw.mut_store().hard_state.commit = commit;
        }
        self.send(host, rest.take_messages());
        self.apply(host, rest.take_committed_entries())?;
        self.raw.advance_apply_to(self.applied);
        for (peer, report) in self.reports.drain(..) {
            match report {
                Some(status) => self.raw.report_snapshot(peer, status),
                None => self.raw.report_unreachable(peer),
            }
        }
        self.compact_if_due(host)
    }

    /// A snapshot that was taken counts as delivered: if it is lost after all, the next probe finds that out.
    fn send(&mut self, host: &mut impl Host, messages: Vec<Message>) {
        for message in self.spares.sort(&self.raw.raft, &self.watch, messages) {
            let (peer, is_snapshot) = (message.to, message.msg_type == MessageType::MsgSnapshot);
            match (is_snapshot, host.send(message)) {
                (true, true) => self.reports.push((peer, Some(SnapshotStatus::Finish))),
                (true, false) => self.reports.push((peer, Some(SnapshotStatus::Failure))),
                (false, false) => self.reports.push((peer, None)),
                (false, true) => {}
            }
        }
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

        let peers = raft.prs().iter().filter(|_| raft.state == StateRole::Leader).map(|(&id, progress)| {
            let active = id == raft.id || self.watch.is_up(id, raft.election_timeout());
            let lag = raft.raft_log.committed.saturating_sub(progress.matched + self.spares.held_entries(id));
            (id, PeerStatus { matched: progress.matched, lag, active })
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
