//! Reservations, and the queue of requests behind each contended key.
//!
//! A request joins all of its keys' queues at once, and is handed each key as its turn comes. So requests
//! never overtake one another, and a hand-off looks only at the head of one queue.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use foldhash::fast::FixedState;
use rescind_proto::{Context, LockMode, LockSet, Xid};

use super::{Caller, SessionId};
use crate::state::{DatabaseId, Key, LockTable};

type Locks = LockTable<Xid>;

/// Numbered in order of arrival, from 1.
pub(super) type WaitId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    Transaction(Xid),
    /// A write outside any global transaction.
    Ticket {
        lease: u64,
        number: u64,
    },
}

impl Owner {
    pub(super) fn xid(self) -> Option<Xid> {
        match self {
            Self::Transaction(xid) => Some(xid),
            Self::Ticket { .. } => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Queues {
    pub reserved: LockTable<Owner>,
    /// Whoever has reservations or waits.
    pub claimants: BTreeMap<Owner, Claimant>,
    pub waits: BTreeMap<WaitId, Wait>,
    /// The waits whose callers keep database locks.
    pub holding_rows: BTreeSet<WaitId>,
    /// Waits that have all of their keys, and are owed an answer.
    pub granted: Vec<WaitId>,
    /// Owners that began to wait or were handed a key, and so may have closed a cycle.
    pub suspects: Vec<Owner>,
    lines: HashMap<Key, VecDeque<Place>, FixedState>,
    /// In all lines together.
    places: usize,
    last_wait: WaitId,
}

#[derive(Default)]
pub(super) struct Claimant {
    /// Absent for a ticket, and for a transaction that has only a registration in flight.
    pub context: Option<Box<Context>>,
    pub waits: BTreeSet<WaitId>,
    /// In running time.
    pub expires_ms: u64,
    /// Its rollback is on the way, to break a cycle.
    pub is_victim: bool,
    /// Each with the stream that asked for it.
    keys: BTreeMap<Key, SessionId>,
}

pub(super) struct Wait {
    pub caller: Caller,
    pub owner: Owner,
    pub database: DatabaseId,
    pub sets: Vec<LockSet>,
    pub holds_rows: bool,
    pub observes: bool,
    /// In cluster time.
    pub since_ms: u64,
    pub until_ms: u64,
    /// The keys that it lacks, each with its rank in that key's line.
    pub missing: BTreeMap<Key, u64>,
    /// What it has reserved so far, and gives back if it fails.
    pub gained: Vec<Key>,
}

/// A line is in order of rank, then of wait. An upgrade has rank 0; any other, its owner's first wait there.
#[derive(Clone, Copy)]
struct Place {
    rank: u64,
    wait: WaitId,
    mode: LockMode,
}

impl Queues {
    /// How many keys are reserved or waited for.
    pub(super) fn key_count(&self) -> usize {
        self.reserved.key_count() + self.places
    }

    /// The mode in which the owner has the key, locked or reserved.
    fn mode_of(&self, locks: &Locks, key: Key, owner: Owner) -> Option<LockMode> {
        let locked = owner.xid().and_then(|xid| locks.mode_of(key, xid));
        locked.into_iter().chain(self.reserved.mode_of(key, owner)).reduce(LockMode::join)
    }

    /// Somebody who has the key in a mode that excludes this one.
    fn conflict(&self, locks: &Locks, key: Key, owner: Owner, mode: LockMode) -> Option<Owner> {
        // A lock outranks a reservation that was granted while its stream was lost and its entry in flight.
        if owner.xid().and_then(|xid| locks.mode_of(key, xid)).is_some_and(|held| held.join(mode) == held) {
            return None;
        }
        let mode = self.mode_of(locks, key, owner).map_or(mode, |own| own.join(mode));
        let holder = locks.blocker(key, owner.xid(), mode).map(Owner::Transaction);
        holder.or_else(|| self.reserved.blocker(key, Some(owner), mode))
    }

    /// Somebody who keeps the owner from taking the key now: by having it, or by being in line for it.
    pub(super) fn blocker(&self, locks: &Locks, key: Key, owner: Owner, mode: LockMode) -> Option<Owner> {
        self.conflict(locks, key, owner, mode).or_else(|| {
            let first = self.waits[&self.lines.get(&key)?.front()?.wait].owner;
            (first != owner && self.mode_of(locks, key, owner).is_none()).then_some(first)
        })
    }

    /// Everybody who has the key, locked or reserved.
    pub(super) fn holders(&self, locks: &Locks, key: Key) -> impl Iterator<Item = Owner> {
        locks.owners(key).map(Owner::Transaction).chain(self.reserved.owners(key))
    }

    /// The owners in line for a key, from the head up to a wait.
    pub(super) fn ahead(&self, key: Key, wait: WaitId) -> impl Iterator<Item = Owner> {
        let before = self.lines[&key].iter().take_while(move |place| place.wait != wait);
        before.map(|place| self.waits[&place.wait].owner)
    }

    /// How many places are ahead of a wait in a key's line.
    pub(super) fn position(&self, key: Key, rank: u64, wait: WaitId) -> usize {
        self.lines[&key].partition_point(|place| (place.rank, place.wait) < (rank, wait))
    }

    /// Reserves a key that has no blocker, and says whether the owner had no reservation on it before.
    pub(super) fn take(&mut self, key: Key, owner: Owner, mode: LockMode, session: SessionId) -> bool {
        self.reserved.take(key, owner, mode);
        self.claimants.entry(owner).or_default().keys.insert(key, session).is_none()
    }

    /// Reserves the keys that are free, and joins the lines of the rest.
    pub(super) fn enqueue(&mut self, locks: &Locks, mut wait: Wait) -> WaitId {
        self.last_wait += 1;
        let (id, owner) = (self.last_wait, wait.owner);
        let mut wanted = BTreeMap::new();
        for (key, mode) in Key::each(wait.database, &wait.sets) {
            wanted.entry(key).and_modify(|all: &mut LockMode| *all = all.join(mode)).or_insert(mode);
        }
        for (key, mode) in wanted {
            if self.blocker(locks, key, owner, mode).is_none() {
                wait.gained.extend(self.take(key, owner, mode, wait.caller.session).then_some(key));
                continue;
            }
            let rank = if self.mode_of(locks, key, owner).is_some() {
                0
            } else {
                // Two branches of one transaction stand together, or whoever is between them deadlocks both.
                let mut siblings =
                    self.claimants.get(&owner).into_iter().flat_map(|claimant| &claimant.waits);
                siblings.find_map(|sibling| self.waits[sibling].missing.get(&key).copied()).unwrap_or(id)
            };
            let line = self.lines.entry(key).or_insert_with(|| VecDeque::with_capacity(1));
            line.insert(line.partition_point(|place| place.rank <= rank), Place { rank, wait: id, mode });
            wait.missing.insert(key, rank);
            self.places += 1;
        }
        if wait.holds_rows {
            self.holding_rows.insert(id);
        }
        self.claimants.entry(owner).or_default().waits.insert(id);
        self.suspects.push(owner);
        self.waits.insert(id, wait);
        id
    }

    /// Offers keys that have lost a holder to the heads of their lines.
    pub(super) fn hand_over(&mut self, locks: &Locks, database: DatabaseId, hashes: &[u64]) {
        if !self.lines.is_empty() {
            hashes.iter().for_each(|&hash| self.advance(locks, Key { database, hash }));
        }
    }

    fn advance(&mut self, locks: &Locks, key: Key) {
        while let Some(&Place { rank, wait: id, mode }) = self.lines.get(&key).and_then(VecDeque::front) {
            let Wait { owner, caller, .. } = self.waits[&id];
            if self.conflict(locks, key, owner, mode).is_some() {
                return;
            }
            self.leave_line(key, rank, id);
            let is_gain = self.take(key, owner, mode, caller.session);
            let wait = self.waits.get_mut(&id).expect("every place in a line has its wait");
            wait.gained.extend(is_gain.then_some(key));
            wait.missing.remove(&key);
            if wait.missing.is_empty() {
                self.granted.push(id);
            }
            if self.suspects.last() != Some(&owner) {
                self.suspects.push(owner);
            }
        }
    }

    fn leave_line(&mut self, key: Key, rank: u64, wait: WaitId) {
        let position = self.position(key, rank, wait);
        let line = self.lines.get_mut(&key).expect("a missing key has a line");
        line.remove(position);
        self.places -= 1;
        if line.is_empty() {
            self.lines.remove(&key);
        }
    }

    /// Takes a wait out of every line. What it gained stays reserved.
    pub(super) fn remove(&mut self, locks: &Locks, id: WaitId) -> Option<Wait> {
        let wait = self.waits.remove(&id)?;
        self.holding_rows.remove(&id);
        if let Some(claimant) = self.claimants.get_mut(&wait.owner) {
            claimant.waits.remove(&id);
        }
        for (&key, &rank) in &wait.missing {
            self.leave_line(key, rank, id);
            self.advance(locks, key);
        }
        Some(wait)
    }

    /// Ends a wait that has failed, and gives back what it gained.
    pub(super) fn cancel(&mut self, locks: &Locks, id: WaitId) -> Option<Wait> {
        let mut wait = self.remove(locks, id)?;
        self.release(locks, wait.owner, std::mem::take(&mut wait.gained));
        Some(wait)
    }

    /// Ends the owner's reservations on these keys.
    pub(super) fn release(&mut self, locks: &Locks, owner: Owner, mut keys: Vec<Key>) {
        let Some(claimant) = self.claimants.get_mut(&owner) else { return };
        keys.retain(|key| claimant.keys.remove(key).is_some());
        if claimant.keys.is_empty() && claimant.waits.is_empty() {
            self.claimants.remove(&owner);
        }
        for key in keys {
            self.reserved.free(key, owner);
            self.advance(locks, key);
        }
    }

    /// Ends all of an owner's reservations and waits, and returns the waits.
    pub(super) fn evict(&mut self, locks: &Locks, owner: Owner) -> Vec<Wait> {
        let ids = self.claimants.get(&owner).map(|claimant| claimant.waits.clone()).unwrap_or_default();
        let waits = ids.into_iter().filter_map(|id| self.remove(locks, id)).collect();
        let keys = self.claimants.get(&owner).map(|claimant| claimant.keys.keys().copied().collect());
        self.release(locks, owner, keys.unwrap_or_default());
        waits
    }

    /// Ends what a stream waited for and reserved. Its client asks again.
    pub(super) fn forget_session(&mut self, locks: &Locks, session: SessionId) {
        let waits = self.waits.iter().filter(|(_, wait)| wait.caller.session == session);
        for id in waits.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.remove(locks, id);
        }
        for owner in self.claimants.keys().copied().collect::<Vec<_>>() {
            let asked = self.claimants[&owner].keys.iter().filter(|&(_, &asker)| asker == session);
            self.release(locks, owner, asked.map(|(&key, _)| key).collect());
        }
    }
}
