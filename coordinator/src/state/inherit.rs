//! Transactions that another cluster began: those in a backup, and undo records found in a database.
//!
//! The other cluster may have decided them either way, so this one decides none of them by itself.

use rescind_proto::{Cause, Context, Stray, Xid};

use super::{Branch, DatabaseId, Effect, State, Status, Transaction, cause, outcomes::Ending};

impl State {
    /// Turns a backup into the first state of a new cluster.
    pub fn restored(mut self) -> Self {
        self.cluster = 0;
        self.members.clear();
        self.retired.clear();
        self.leases.clear();
        self.deadlines.clear();
        for (&xid, transaction) in &mut self.transactions {
            transaction.inherited = true;
            if transaction.status == Status::Open {
                transaction.status = Status::InDoubt;
            }
            for part in transaction.parts.iter().filter(|part| part.left > 0) {
                self.databases[part.database].unsettled.insert(xid);
            }
        }
        self
    }

    /// Decides a transaction that is in doubt: commits it, or with a cause rolls it back. Says whether it was.
    pub fn settle(&mut self, xid: Xid, cause: Option<Cause>, effects: &mut Vec<Effect>) -> bool {
        let is_in_doubt = self.transactions.get(&xid).is_some_and(|found| found.status == Status::InDoubt);
        if is_in_doubt {
            self.record_decision(xid, cause, effects);
        }
        is_in_doubt
    }

    pub(super) fn adopt(&mut self, database: DatabaseId, strays: Vec<Stray>, effects: &mut Vec<Effect>) {
        for Stray { xid, branches } in strays {
            let xid = xid.unwrap_or_default();
            let ending = self.outcomes.get(xid);
            if let Some(Ending::Committed) = ending {
                branches.iter().for_each(|branch| self.databases[database].discard(xid, branch));
                continue;
            }
            if branches.is_empty() || self.leases.contains_key(&xid.lease) {
                continue;
            }
            let now_ms = self.now_ms;
            let transaction = self.transactions.entry(xid).or_insert_with(|| stray(xid, ending, now_ms));
            let is_rolling_back = transaction.status == Status::RolledBack;
            let part = transaction.enter(database);
            let left_before = part.left;
            for reference in branches {
                part.add(Branch {
                    reference,
                    service: String::new(),
                    registered_at_ms: now_ms,
                    tables: Vec::new(),
                });
            }
            if part.left > left_before {
                part.round += 1;
                part.undone_at_ms = None;
                self.databases[database].unsettled.insert(xid);
                if is_rolling_back && part.is_due() {
                    effects.push(Effect::UndoDue(xid, database));
                }
            }
        }
    }
}

/// The record of a transaction known only by its undo records, and perhaps by an earlier rollback.
fn stray(xid: Xid, ending: Option<Ending>, now_ms: u64) -> Box<Transaction> {
    let context = Context { xid: Some(xid), began_at_ms: now_ms, born_at_ms: now_ms, ..Context::default() };
    let mut transaction = Transaction::new(context, String::new(), Status::InDoubt);
    transaction.inherited = true;
    if let Some(Ending::RolledBack(kind)) = ending {
        transaction.status = Status::RolledBack;
        transaction.cause = Some(cause(kind, "more of its undo records were found after it had rolled back"));
        transaction.decided_at_ms = Some(now_ms);
    }
    transaction
}
