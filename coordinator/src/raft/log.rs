//! The log since the last snapshot, held in memory and written through to a [`Disk`].

use std::collections::VecDeque;

use ::raft::{
    Error, GetEntriesContext, RaftState, Storage, StorageError,
    prelude::{Entry, HardState, Snapshot},
};
use anyhow::Result;

/// What a node found on its disk.
#[derive(Clone, Default)]
pub struct Stored {
    pub hard_state: HardState,
    pub snapshot: Snapshot,
    /// Consecutive. They may begin before the snapshot's index.
    pub entries: Vec<Entry>,
}

/// Where a node keeps its log. It is read only at the start. Any error stops the node.
pub trait Disk {
    /// Replaces whatever follows the entries' first index. All is durable on return.
    fn append(&mut self, entries: &[Entry], hard_state: &HardState) -> Result<()>;

    /// Durably, and as one: stores the snapshot, and drops the entries before `keep_from`, or all of them.
    fn save_snapshot(
        &mut self,
        snapshot: &Snapshot,
        hard_state: &HardState,
        keep_from: Option<u64>,
    ) -> Result<()>;
}

/// What an entry costs in memory beside its data.
const ENTRY_OVERHEAD_BYTES: u64 = 128;

fn weight(entry: &Entry) -> u64 {
    entry.data.len() as u64 + ENTRY_OVERHEAD_BYTES
}

pub(super) struct Log<D> {
    disk: D,
    pub hard_state: HardState,
    pub snapshot: Snapshot,
    entries: VecDeque<Entry>,
    /// Appended since the last snapshot.
    pub fresh_bytes: u64,
}

impl<D: Disk> Log<D> {
    pub(super) fn new(disk: D, stored: Stored) -> Self {
        let Stored { hard_state, snapshot, entries } = stored;
        let fresh = entries.iter().filter(|entry| entry.index > snapshot.get_metadata().index);
        Self { disk, hard_state, fresh_bytes: fresh.map(weight).sum(), snapshot, entries: entries.into() }
    }

    pub(super) fn append(&mut self, entries: Vec<Entry>) -> Result<()> {
        self.disk.append(&entries, &self.hard_state)?;
        if let Some(first) = entries.first() {
            self.entries.truncate(self.entries.partition_point(|kept| kept.index < first.index));
        }
        self.fresh_bytes += entries.iter().map(weight).sum::<u64>();
        self.entries.extend(entries);
        Ok(())
    }

    /// Replaces the whole log with the leader's snapshot.
    pub(super) fn install(&mut self, snapshot: Snapshot) -> Result<()> {
        self.entries.clear();
        // The entries that a higher commit index would speak of are written only afterwards.
        let commit = std::mem::take(&mut self.hard_state.commit);
        self.save(snapshot, None)?;
        self.hard_state.commit = self.hard_state.commit.max(commit);
        Ok(())
    }

    /// Takes a snapshot of this node's own. Some entries before it stay, for a follower that is just behind.
    pub(super) fn compact(&mut self, snapshot: Snapshot, spare_bytes: u64) -> Result<()> {
        let covered = self.entries.partition_point(|entry| entry.index <= snapshot.get_metadata().index);
        let mut kept_bytes = 0;
        let spare = self.entries.range(..covered).rev().take_while(|entry| {
            kept_bytes += weight(entry);
            kept_bytes <= spare_bytes
        });
        let dropped = covered - spare.count();
        self.entries.drain(..dropped);
        self.save(snapshot, self.entries.front().map(|entry| entry.index))
    }

    fn save(&mut self, snapshot: Snapshot, keep_from: Option<u64>) -> Result<()> {
        self.hard_state.commit = self.hard_state.commit.max(snapshot.get_metadata().index);
        self.disk.save_snapshot(&snapshot, &self.hard_state, keep_from)?;
        self.snapshot = snapshot;
        self.fresh_bytes = 0;
        Ok(())
    }

    pub(super) fn snapshot_index(&self) -> u64 {
        self.snapshot.get_metadata().index
    }

    fn position(&self, index: u64) -> Option<usize> {
        usize::try_from(index.checked_sub(self.entries.front()?.index)?).ok()
    }
}

impl<D: Disk> Storage for Log<D> {
    fn initial_state(&self) -> ::raft::Result<RaftState> {
        Ok(RaftState::new(self.hard_state.clone(), self.snapshot.get_metadata().get_conf_state().clone()))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_bytes: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> ::raft::Result<Vec<Entry>> {
        let start = self.position(low).ok_or(Error::Store(StorageError::Compacted))?;
        let (max_bytes, mut bytes) = (max_bytes.into().unwrap_or(u64::MAX), 0);
        let fits = |entry: &&Entry| {
            bytes += u64::from(protobuf::Message::compute_size(*entry));
            entry.index == low || bytes <= max_bytes
        };
        Ok(self.entries.range(start..start + (high - low) as usize).take_while(fits).cloned().collect())
    }

    fn term(&self, index: u64) -> ::raft::Result<u64> {
        match self.position(index).and_then(|position| self.entries.get(position)) {
            Some(entry) => Ok(entry.term),
            None if index == self.snapshot_index() => Ok(self.snapshot.get_metadata().term),
            None if index < self.snapshot_index() => Err(Error::Store(StorageError::Compacted)),
            None => Err(Error::Store(StorageError::Unavailable)),
        }
    }

    /// Raft asks for the term of the entry before the first, so the oldest spare entry serves only for that.
    fn first_index(&self) -> ::raft::Result<u64> {
        Ok(self.entries.front().map_or(u64::MAX, |entry| entry.index).min(self.snapshot_index()) + 1)
    }

    fn last_index(&self) -> ::raft::Result<u64> {
        Ok(self.entries.back().map_or(self.snapshot_index(), |entry| entry.index))
    }

    fn snapshot(&self, _: u64, _: u64) -> ::raft::Result<Snapshot> {
        Ok(self.snapshot.clone())
    }
}
