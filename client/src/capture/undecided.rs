//! Tells the global lock of a row that was read by plain SQL, so that the coordinator can be asked about it.

use rescind_proto::{LockMode, LockSet};

use super::{entry_hash, locks::row_lock};
use crate::{dialect::Value, schema::Table};

impl Table {
    /// What to select for [`Self::lock_of`], where the table stands in FROM under its own name.
    pub(crate) fn lock_sql(&self) -> Option<String> {
        Some(self.entries[self.key?].sql_for(&self.flavor.quote(&self.name.table)))
    }

    pub(crate) fn lock_of(&self, selected: &Value) -> u64 {
        row_lock(self, entry_hash(selected).unwrap_or_default())
    }

    /// Locks that only an undecided write to one of these rows is in the way of.
    pub(crate) fn reading_locks(&self, keys: Vec<u64>) -> Vec<LockSet> {
        vec![LockSet { table: self.label.clone(), mode: LockMode::Shared.into(), keys, labels: Vec::new() }]
    }
}
