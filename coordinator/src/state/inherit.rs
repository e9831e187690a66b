//! Transactions that another cluster began: those in a backup, and undo records found in a database.
//!
//! The other cluster may have decided them either way, so this one decides none of them by itself.

use rescind_proto::{BranchRef, Cause, Context, Stray, Xid, outcome};

use super::{Branch, DatabaseId, Effect, State, Status, Transaction, cause, outcomes::Ending};

impl State {
    /// Turns a backup into the first state of a new cluster.
    pub fn restored(mut self) -> Self {
        self.cluster = 0;
        self.members.clear();
        self.retired.clear();
        self.reached.clear();
        self.leases.clear();
        self.deadlines.clear();
        for (&xid, transaction) in &mut self.transactions {
            transaction.inherited = true;
            if transaction.status == Status::Open {
                transaction.status = Status::InDoubt;
            }
            for part in transaction.parts.iter().filter(|part| part.left > 0 && !part.is_step()) {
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
            // Steps hold no locks, so their handler goes on taking new ones. They need it after a commit too.
            let are_steps = branches.iter().any(BranchRef::is_step);
            if !are_steps && self.outcome(xid).state() == outcome::State::Committed {
                branches.iter().for_each(|branch| self.databases[database].discard(xid, branch));
                continue;
            }
            if branches.is_empty() || self.leases.contains_key(&xid.lease) {
                continue;
            }
            let now_ms = self.now_ms;
            let transaction = self.transactions.entry(xid).or_insert_with(|| stray(xid, ending, now_ms));
            let (is_decided, left_before) = (transaction.is_decided(), transaction.enter(database).left);
            for reference in branches {
                transaction.add(
                    database,
                    Branch {
                        reference,
                        service: String::new(),
                        registered_at_ms: now_ms,
                        tables: Vec::new(),
                    },
                );
            }
            let part = transaction.enter(database);
            if part.left > left_before {
                part.round += 1;
                part.undone_at_ms = None;
                self.databases[database].unsettled.extend((!are_steps).then_some(xid));
                if is_decided && part.is_due() {
                    effects.push(Effect::UndoDue(xid, database));
                }
            }
        }
    }
}

/// The record of a transaction known only by its undo records, and perhaps by an earlier decision.
fn stray(xid: Xid, ending: Option<Ending>, now_ms: u64) -> Box<Transaction> {
    let context = Context { xid: Some(xid), began_at_ms: now_ms, born_at_ms: now_ms, ..Context::default() };
    let mut transaction = Transaction::new(context, String::new(), Status::InDoubt);
    transaction.inherited = true;
    transaction.decided_at_ms = ending.map(|_| now_ms);
    if let Some(Ending::RolledBack(kind)) = ending {
        transaction.status = Status::RolledBack;
        transaction.cause = Some(cause(kind, "more of its undo records were found after it had rolled back"));
    } else if ending.is_some() {
        transaction.status = Status::Committed;
    }
    transaction
}
