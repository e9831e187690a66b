//! A database as the protocol needs one: row locks, local transactions, and undo records.
//!
//! A row is the list of the writes that stand in it, so a write that is lost, kept or undone wrongly shows.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use rescind_proto::{LockMode, Xid};

use crate::{ledger::Decision, world::World};

pub const ROWS: u64 = 5;

/// A transaction's branch, which is also its undo record's key. Without an id, a write outside any.
pub type Writer = (Option<Xid>, i64);

/// What a local transaction writes. A write that is not exclusive moves a counter.
pub type Changes = BTreeMap<u64, LockMode>;

#[derive(Default)]
pub struct Database(RefCell<Tables>);

#[derive(Default)]
struct Tables {
    rows: BTreeMap<u64, Vec<(Writer, LockMode)>>,
    undo_records: BTreeMap<Writer, Changes>,
    /// Local transactions that are open, with the rows that they lock.
    in_flight: BTreeMap<Writer, Changes>,
    /// Every write that was ever committed locally.
    history: Vec<(u64, Writer)>,
}

impl Tables {
    fn is_locked(&self, row: &u64) -> bool {
        self.in_flight.values().any(|changes| changes.contains_key(row))
    }
}

/// Rolls back when dropped, as when its service dies.
pub struct Local<'a> {
    database: &'a Database,
    writer: Writer,
}

impl Drop for Local<'_> {
    fn drop(&mut self) {
        self.database.0.borrow_mut().in_flight.remove(&self.writer);
    }
}

impl Local<'_> {
    pub fn commit(self, world: &World) {
        let (mut tables, writer) = (self.database.0.borrow_mut(), self.writer);
        let changes = tables.in_flight[&writer].clone();
        for (&row, &mode) in &changes {
            let writes = tables.rows.entry(row).or_default();
            for &((earlier, _), earlier_mode) in writes.iter() {
                let Some(earlier) = earlier.filter(|&earlier| Some(earlier) != writer.0) else { continue };
                assert!(
                    mode.shares_with(earlier_mode)
                        || world.ledger.decision(earlier) == Some(Decision::Commit),
                    "a dirty write: row {row} was written while it held a write of {earlier}, which had not committed"
                );
            }
            writes.push((writer, mode));
            tables.history.push((row, writer));
        }
        if writer.0.is_some() {
            tables.undo_records.insert(writer, changes);
        }
    }
}

impl Database {
    /// Waits for the rows' locks, and writes the undo record without committing.
    pub async fn begin(&self, world: &World, writer: Writer, changes: &Changes) -> Local<'_> {
        while changes.keys().any(|row| self.0.borrow().is_locked(row)) {
            world.pause(2..60).await;
        }
        self.0.borrow_mut().in_flight.insert(writer, changes.clone());
        Local { database: self, writer }
    }

    /// One local transaction, which waits out a branch in flight as colliding with its key would.
    pub async fn undo(&self, world: &World, xid: Xid, branches: &[i64]) {
        assert_eq!(world.ledger.decision(xid), Some(Decision::RollBack), "an undo of {xid} was handed out");
        let writers = || branches.iter().map(|&branch| (Some(xid), branch));
        if writers().any(|writer| self.0.borrow().in_flight.contains_key(&writer)) {
            world.note("undo waited for its branch", xid);
        }
        let must_wait = |tables: &Tables, writer| {
            let mut rows = tables.undo_records.get(&writer).into_iter().flat_map(Changes::keys);
            tables.in_flight.contains_key(&writer) || rows.any(|row| tables.is_locked(row))
        };
        while writers().any(|writer| must_wait(&self.0.borrow(), writer)) {
            world.pause(2..60).await;
        }
        let mut tables = self.0.borrow_mut();
        for writer in writers() {
            for (row, mode) in tables.undo_records.remove(&writer).unwrap_or_default() {
                let writes = tables.rows.entry(row).or_default();
                let place = writes.iter().position(|&(by, _)| by == writer).expect("a record has its write");
                writes.remove(place);
                let commutes = |&(_, later): &(_, LockMode)| later.shares_with(mode);
                assert!(
                    writes[place..].iter().all(commutes),
                    "the undo of {xid} met a later write in row {row}"
                );
            }
        }
    }

    pub fn discard(&self, world: &World, xid: Xid, branch: i64) {
        assert_eq!(
            world.ledger.decision(xid),
            Some(Decision::Commit),
            "an undo record of {xid} was discarded"
        );
        self.0.borrow_mut().undo_records.remove(&(Some(xid), branch));
    }

    pub fn holds_a_write_of(&self, xid: Xid) -> bool {
        self.0.borrow().rows.values().flatten().any(|&((by, _), _)| by == Some(xid))
    }

    pub fn is_at_rest(&self) -> bool {
        let tables = self.0.borrow();
        tables.undo_records.is_empty() && tables.in_flight.is_empty()
    }

    /// All or nothing: the writes that stand are exactly the lone ones and those that committed.
    pub fn check_rows(&self, world: &World) {
        let tables = self.0.borrow();
        let is_kept = |(_, (xid, _)): &&(u64, Writer)| {
            xid.is_none_or(|xid| world.ledger.decision(xid) == Some(Decision::Commit))
        };
        let expected: BTreeSet<_> = tables.history.iter().filter(is_kept).copied().collect();
        let found = tables
            .rows
            .iter()
            .flat_map(|(&row, writes)| writes.iter().map(move |&(writer, _)| (row, writer)));
        let found: BTreeSet<_> = found.collect();
        let wrong = expected.symmetric_difference(&found).next();
        assert_eq!(wrong, None, "a row has lost a committed write, or keeps one that rolled back");
    }
}
