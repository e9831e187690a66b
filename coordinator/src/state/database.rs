//! The databases that have taken part, and the undo records that wait to be deleted from them.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::{Index, IndexMut},
};

use rescind_proto::{BranchRef, RecordKey, Xid};
use serde::{Deserialize, Serialize};

/// A database's number within this cluster. Numbers are never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DatabaseId(pub u32);

/// Every database, by number and by name.
#[derive(Default, Serialize, Deserialize)]
pub struct Databases {
    all: Vec<Database>,
    by_name: BTreeMap<String, DatabaseId>,
}

/// One database, whichever server holds it.
#[derive(Default, Serialize, Deserialize)]
pub struct Database {
    /// The identity that is stored in the database.
    pub name: String,
    /// For people.
    pub label: String,
    /// The one server that may take writes. Empty until one has attached.
    pub server: String,
    /// Inherited transactions. While there are any, it takes no writes.
    pub unsettled: BTreeSet<Xid>,
    /// By role.
    pub discards: BTreeMap<String, Discards>,
}

/// The undo records of committed transactions, oldest first.
#[derive(Default, Serialize, Deserialize)]
pub struct Discards {
    /// How many have left the queue.
    pub done: u64,
    pub records: VecDeque<RecordKey>,
}

impl Databases {
    pub fn id(&self, name: &str) -> Option<DatabaseId> {
        self.by_name.get(name).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (DatabaseId, &Database)> {
        (0..).map(DatabaseId).zip(&self.all)
    }

    pub(super) fn describe(&mut self, name: &str, label: Option<String>, server: Option<String>) {
        let id = *self.by_name.entry(name.to_owned()).or_insert_with(|| {
            self.all.push(Database { name: name.to_owned(), label: name.to_owned(), ..Database::default() });
            DatabaseId(self.all.len() as u32 - 1)
        });
        if let Some(label) = label {
            self[id].label = label;
        }
        if let Some(server) = server {
            self[id].server = server;
        }
    }
}

impl Index<DatabaseId> for Databases {
    type Output = Database;

    fn index(&self, id: DatabaseId) -> &Database {
        &self.all[id.0 as usize]
    }
}

impl IndexMut<DatabaseId> for Databases {
    fn index_mut(&mut self, id: DatabaseId) -> &mut Database {
        &mut self.all[id.0 as usize]
    }
}

impl Database {
    pub(super) fn discard(&mut self, xid: Xid, branch: &BranchRef) {
        let record = RecordKey { xid: Some(xid), branch: branch.id };
        match self.discards.get_mut(&branch.role) {
            Some(queue) => queue.records.push_back(record),
            None => self.discards.entry(branch.role.clone()).or_default().records.push_back(record),
        }
    }

    pub(super) fn discarded(&mut self, role: &str, through: u64) {
        if let Some(queue) = self.discards.get_mut(role) {
            queue.drop_through(through);
        }
    }
}

impl Discards {
    pub(super) fn drop_through(&mut self, through: u64) {
        let count = through.saturating_sub(self.done).min(self.records.len() as u64);
        self.records.drain(..count as usize);
        self.done += count;
    }
}
