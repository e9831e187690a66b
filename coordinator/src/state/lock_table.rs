//! Who has which key, and in which mode. The state keeps locks in one; the leader, reservations in another.

use std::collections::{BTreeSet, HashMap, hash_map::Entry};

use foldhash::fast::FixedState;
use rescind_proto::{LockMode, LockSet};

use super::DatabaseId;

/// Something that can be locked: a row, a unique value or a constraint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub database: DatabaseId,
    pub hash: u64,
}

impl Key {
    /// Every key of these sets, with its mode.
    pub fn each(database: DatabaseId, sets: &[LockSet]) -> impl Iterator<Item = (Self, LockMode)> {
        sets.iter()
            .flat_map(move |set| set.keys.iter().map(move |&hash| (Self { database, hash }, set.mode())))
    }
}

/// All of a key's owners have it in one mode, so every question about it takes constant time.
pub struct LockTable<O> {
    held: HashMap<Key, (LockMode, Owners<O>), FixedState>,
}

enum Owners<O> {
    One(O),
    /// Two or more.
    Many(BTreeSet<O>),
}

impl<O> Default for LockTable<O> {
    fn default() -> Self {
        Self { held: HashMap::default() }
    }
}

impl<O: Copy + Ord> LockTable<O> {
    /// How many keys have an owner.
    pub fn key_count(&self) -> usize {
        self.held.len()
    }

    /// The mode in which the key is held, if it is.
    pub fn mode(&self, key: Key) -> Option<LockMode> {
        self.held.get(&key).map(|&(mode, _)| mode)
    }

    /// The mode in which this owner has the key, if it does.
    pub fn mode_of(&self, key: Key, owner: O) -> Option<LockMode> {
        match self.held.get(&key)? {
            (mode, Owners::One(only)) => (*only == owner).then_some(*mode),
            (mode, Owners::Many(all)) => all.contains(&owner).then_some(*mode),
        }
    }

    pub fn owners(&self, key: Key) -> impl Iterator<Item = O> {
        let (one, many) = match self.held.get(&key) {
            None => (None, None),
            Some((_, Owners::One(only))) => (Some(only), None),
            Some((_, Owners::Many(all))) => (None, Some(all)),
        };
        one.into_iter().chain(many.into_iter().flatten()).copied()
    }

    /// Another owner that keeps `asker` from having the key in this mode, beside any that it has already.
    pub fn blocker(&self, key: Key, asker: Option<O>, mode: LockMode) -> Option<O> {
        let held = self.mode(key)?;
        let own = asker.and_then(|asker| self.mode_of(key, asker));
        if own.map_or(mode, |own| own.join(mode)).shares_with(held) {
            return None;
        }
        self.owners(key).find(|&owner| Some(owner) != asker)
    }

    /// Gives the key to an owner that has no blocker, and says whether that changed anything.
    pub fn take(&mut self, key: Key, owner: O, mode: LockMode) -> bool {
        let (held, owners) = match self.held.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert((mode, Owners::One(owner)));
                return true;
            }
        };
        match owners {
            Owners::One(only) if *only == owner => std::mem::replace(held, held.join(mode)) != *held,
            Owners::One(other) => {
                *owners = Owners::Many(BTreeSet::from([*other, owner]));
                true
            }
            Owners::Many(all) => all.insert(owner),
        }
    }

    /// Takes the key from an owner, if it has it.
    pub fn free(&mut self, key: Key, owner: O) {
        let Entry::Occupied(mut entry) = self.held.entry(key) else { return };
        match &mut entry.get_mut().1 {
            Owners::One(only) if *only == owner => drop(entry.remove()),
            Owners::One(_) => {}
            Owners::Many(all) => {
                all.remove(&owner);
                if let (1, Some(&only)) = (all.len(), all.first()) {
                    entry.get_mut().1 = Owners::One(only);
                }
            }
        }
    }
}
