//! From a running statement to the rows that it changed, the locks that those need, and their inverse.

mod inverse;
mod key_query;
mod lock_read;
mod locks;
mod lookup;
mod miss;
mod named;
mod order;
mod orphans;
mod predict;
mod reach;
mod search;
mod shared_key;
mod undecided;
mod watch;

use std::sync::Arc;

pub(crate) use inverse::{Outcome, outcome};
pub(crate) use lock_read::LockingRead;
pub(crate) use lookup::{Lookup, chunks};
pub(crate) use miss::Miss;
pub(crate) use named::Named;
pub(crate) use predict::{Cell, Prediction};
pub(crate) use reach::{Effect, Target, targets};
pub(crate) use watch::Watch;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Error, ErrorKind,
    dialect::{Result, Value},
    schema::Table,
    sql::{Name, Plan, With, Write},
};

pub(crate) type Key = Vec<Value>;

/// One version of a row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Row {
    pub values: Vec<Value>,
    /// A hash for each of the table's entries that the row has.
    pub entries: Vec<Option<u64>>,
}

impl Row {
    /// From the columns' values, followed by the entries'.
    pub fn new(table: &Table, mut values: Vec<Value>) -> Result<Self> {
        if values.len() != table.columns.len() + table.entries.len() {
            let message = format!("table {} was migrated while this local transaction ran", table.label);
            return Err(Error::new(ErrorKind::LockConflict, message).with_table(&table.label).into());
        }
        let entries = values.drain(table.columns.len()..).map(|entry| entry_hash(&entry)).collect();
        Ok(Self { values, entries })
    }

    pub fn pick(&self, columns: &[usize]) -> Key {
        columns.iter().map(|column| self.values[*column].clone()).collect()
    }

    pub fn key(&self, table: &Table) -> Key {
        self.pick(table.key_columns())
    }

    /// Those that it has, each with its index among the table's entries.
    pub fn unique_entries(&self, table: &Table) -> impl Iterator<Item = (usize, u64)> {
        let unique = self.entries.iter().enumerate().filter(|(index, _)| table.entries[*index].is_unique());
        unique.filter_map(|(index, hash)| Some((index, (*hash)?)))
    }

    fn size(&self) -> usize {
        self.values.iter().map(Value::size).sum()
    }
}

fn entry_hash(entry: &Value) -> Option<u64> {
    (!entry.is_null()).then(|| xxh3_64(entry.bytes()))
}

/// A row that a statement changed or, with both versions equal, only matched.
#[derive(Debug)]
pub(crate) struct Change {
    pub table: Arc<Table>,
    pub before: Option<Row>,
    pub after: Option<Row>,
    /// ON UPDATE CASCADE moved it, and will move it back: it needs locks, but no inverse.
    pub follows: bool,
}

impl Change {
    pub fn new(table: &Arc<Table>, before: Option<Row>, after: Option<Row>) -> Self {
        Self { table: table.clone(), before, after, follows: false }
    }

    /// The columns that an update changed.
    pub fn changed(&self) -> Vec<usize> {
        let (Some(before), Some(after)) = (&self.before, &self.after) else { return Vec::new() };
        (0..before.values.len()).filter(|column| before.values[*column] != after.values[*column]).collect()
    }

    /// An entry before and after.
    fn entry(&self, index: usize) -> (Option<u64>, Option<u64>) {
        let of = |row: &Option<Row>| row.as_ref().and_then(|row| row.entries[index]);
        (of(&self.before), of(&self.after))
    }
}

/// A writing statement on one of its runs.
pub(crate) struct Statement<'a> {
    pub plan: &'a Plan,
    pub with: &'a With,
    pub writes: &'a [Write],
    /// It is part of a global transaction.
    pub undoable: bool,
    /// Its local transaction commits right after it.
    pub lone: bool,
    pub hints: &'a mut Hints,
}

/// Whether a statement shares its local transaction with other callers'.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Company {
    #[default]
    Alone,
    /// It may wait briefly for a row.
    FirstOfGroup,
    /// It must not wait for a row: with the others' rows held, that could make a deadlock of nobody's doing.
    LaterInGroup,
}

/// What a run of a statement learnt for the next.
#[derive(Default)]
pub(crate) struct Hints {
    /// How many runs could not tell which rows they had changed.
    pub doubts: u8,
    /// Rows whose removal or change cascades.
    pub victims: Vec<(Name, Effect, Vec<Key>)>,
    /// The key entries of rows that SKIP LOCKED must pass over, for each of its tables.
    pub skipped: Vec<(String, Value)>,
    /// The keys that it might miss are reserved, so its answer stands.
    pub probed: bool,
    pub company: Company,
    /// A cached definition may be out of date.
    pub recheck: bool,
}
