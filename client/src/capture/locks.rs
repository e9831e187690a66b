//! The global locks that rows need. Keys are hashes of the database's own idea of equality.

use std::collections::HashSet;

use rescind_proto::{LockMode, LockSet};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Change, Row};
use crate::{
    dialect::Dialect,
    schema::{Entry, EntryKind, Table},
};

/// How many of a set's keys are spelt out for the dashboard, and in how many characters.
const LABELS: usize = 3;
const LABEL_CHARS: usize = 80;

pub(super) fn key_in(space: u64, hash: u64) -> u64 {
    xxh3_64_with_seed(&hash.to_le_bytes(), space)
}

/// A row's lock differs from that of its key's entry, so that updating a parent holds up no child.
pub(super) fn row_lock(table: &Table, key_entry: u64) -> u64 {
    key_in(xxh3_64(table.label.as_bytes()), key_entry)
}

pub(super) struct Locks {
    dialect: &'static dyn Dialect,
    pub sets: Vec<LockSet>,
    taken: HashSet<(u64, LockMode)>,
}

impl Locks {
    pub fn new(dialect: &'static dyn Dialect) -> Self {
        Self { dialect, sets: Vec::new(), taken: HashSet::new() }
    }

    pub fn add(&mut self, table: &str, mode: LockMode, key: u64, label: impl FnOnce() -> String) {
        if !self.taken.insert((key, mode)) {
            return;
        }
        let known = self.sets.iter().position(|set| set.table == table && set.mode() == mode);
        let index = known.unwrap_or_else(|| {
            self.sets.push(LockSet { table: table.into(), mode: mode.into(), ..LockSet::default() });
            self.sets.len() - 1
        });
        let set = &mut self.sets[index];
        set.labels.extend((set.keys.len() < LABELS).then(|| label().chars().take(LABEL_CHARS).collect()));
        set.keys.push(key);
    }

    pub fn row(&mut self, table: &Table, row: &Row, mode: LockMode) -> Option<u64> {
        let (key, dialect) = (row_lock(table, row.entries[table.key?]?), self.dialect);
        self.add(&table.label, mode, key, || label(dialect, table, row, table.key_columns()));
        Some(key)
    }

    /// Locks an entry that the row frees or claims. A foreign key shares its parent's.
    pub fn entry(&mut self, table: &Table, row: &Row, index: usize) {
        let (entry, dialect) = (&table.entries[index], self.dialect);
        let mode = if entry.kind == EntryKind::Parent { LockMode::Shared } else { LockMode::Exclusive };
        if let (Some(hash), EntryKind::Unique { .. } | EntryKind::Parent | EntryKind::Referenced) =
            (row.entries[index], &entry.kind)
        {
            let label = || format!("value {}", label(dialect, table, row, &entry.columns));
            self.add(&entry.table, mode, key_in(entry.space, hash), label);
        }
    }

    pub fn exclusion(&mut self, entry: &Entry, mode: LockMode) {
        self.add(&entry.table, mode, entry.space, || "exclusion constraint".into());
    }

    pub fn change(&mut self, change: &Change) {
        let table = &*change.table;
        let versions = || change.before.iter().chain(&change.after);
        versions().for_each(|row| _ = self.row(table, row, LockMode::Exclusive));
        for (index, entry) in table.entries.iter().enumerate() {
            match (change.entry(index), &entry.kind) {
                ((before, after), _) if before == after => {}
                // Overlap is not equality, so a freed range can only be kept free by holding up every claim.
                ((Some(_), _), EntryKind::Exclusion) => self.exclusion(entry, LockMode::Exclusive),
                (_, EntryKind::Exclusion) => self.exclusion(entry, LockMode::Shared),
                _ => versions().for_each(|row| self.entry(table, row, index)),
            }
        }
    }
}

pub(super) fn label(dialect: &dyn Dialect, table: &Table, row: &Row, columns: &[usize]) -> String {
    let part = |index: &usize| {
        let column = &table.columns[*index];
        format!("{}={}", column.name, dialect.show(&column.kind, &row.values[*index]))
    };
    columns.iter().map(part).collect::<Vec<_>>().join(", ")
}
