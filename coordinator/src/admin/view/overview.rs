//! Counts, what needs attention, and the databases.

use std::collections::BTreeMap;

use super::{View, sorted_page, state_of};
use crate::{
    admin::model::{Concern, ConcernKind, Counts, Database, Page, PartState, Service, State},
    state::{self, Part, Status, Transaction},
};

const CONCERNS_SHOWN: usize = 20;

/// An open transaction is a concern once it has been open this long, and others queue behind it.
const LONG_OPEN_MS: u64 = 10_000;

/// Needs no leader, so that every node can report it.
pub fn count_states(state: &state::State) -> Counts {
    let mut counts = Counts { locks: state.locks.key_count(), ..Counts::default() };
    for transaction in state.transactions.values() {
        match state_of(transaction) {
            State::Open => counts.open += 1,
            State::RollingBack => counts.rolling_back += 1,
            State::Stopped => counts.stopped += 1,
            State::InDoubt => counts.in_doubt += 1,
            State::Committed | State::RolledBack => {}
        }
    }
    counts
}

impl View<'_> {
    pub fn counts(&self) -> Counts {
        let mut counts = count_states(self.state);
        counts.open += self.unrecorded().len();
        counts.waiters = self.waits.len();
        counts
    }

    /// The worst kind first, and the oldest within it.
    pub fn attention(&self) -> Page<Concern> {
        let all = self.state.transactions.values().filter_map(|found| Some((self.concern(found)?, found)));
        let all: Vec<_> = all.collect();
        let total = all.len();
        let worst = sorted_page(all, 0, CONCERNS_SHOWN, |((kind, _), found)| {
            (*kind, found.context.began_at_ms, found.xid())
        });
        let items = worst.into_iter().map(|((kind, part), transaction)| Concern {
            kind,
            transaction: self.summary(transaction),
            detail: self.explain(kind, transaction, part),
        });
        Page { total, items: items.collect() }
    }

    fn concern<'a>(&self, transaction: &'a Transaction) -> Option<(ConcernKind, Option<&'a Part>)> {
        match transaction.status {
            Status::InDoubt => Some((ConcernKind::InDoubt, None)),
            Status::Open => {
                let is_old = self.since(transaction.context.began_at_ms) >= LONG_OPEN_MS;
                let is_in_the_way =
                    !self.blocking.is_empty() && self.blocking.contains_key(&transaction.xid());
                (is_old && is_in_the_way).then_some((ConcernKind::LongOpen, None))
            }
            Status::Committed | Status::RolledBack => {
                let concerns = transaction.parts.iter().filter_map(|part| {
                    let failures = || self.leader.undo_progress(transaction.xid(), part.database).failures;
                    let kind = match self.part_state(transaction, part) {
                        PartState::Stopped => ConcernKind::Stopped,
                        PartState::NoService => ConcernKind::NoService,
                        PartState::Undoing | PartState::Confirming if failures() > 0 => ConcernKind::Retrying,
                        _ => return None,
                    };
                    Some((kind, Some(part)))
                });
                concerns.min_by_key(|&(kind, _)| kind)
            }
        }
    }

    fn explain(&self, kind: ConcernKind, transaction: &Transaction, part: Option<&Part>) -> String {
        let Some(part) = part else {
            return match kind {
                ConcernKind::InDoubt => {
                    "another cluster began it; its databases take no writes until it is settled"
                }
                _ => "it is still open, and others queue for its locks",
            }
            .into();
        };
        let shown = self.part(transaction, part);
        let label = shown.database.label;
        match (kind, part.next_role().unwrap_or_default()) {
            (ConcernKind::NoService, _) if shown.step => format!("it waits for a service that has {label}"),
            (ConcernKind::NoService, "") => format!("its rollback waits for a service to attach {label}"),
            (ConcernKind::NoService, role) => {
                format!("its rollback waits for a service to attach {label} as {role}")
            }
            _ => format!("in {label}: {}", shown.stop_reason.or(shown.last_error).unwrap_or_default()),
        }
    }

    pub fn rollbacks_without_service(&self) -> usize {
        let is_unserved = |transaction: &Transaction| {
            transaction.parts.iter().any(|part| self.part_state(transaction, part) == PartState::NoService)
        };
        self.state.transactions.values().filter(|found| is_unserved(found)).count()
    }

    /// Without those that were abandoned, and have not come back.
    pub fn databases(&self) -> Vec<Database> {
        let mut databases: Vec<_> = (self.state.databases.iter())
            .map(|(id, database)| Database {
                name: self.database_name(id),
                services: Vec::new(),
                transactions: 0,
                locks: 0,
                awaiting_undo: 0,
                unsettled: !database.unsettled.is_empty(),
            })
            .collect();
        for transaction in self.state.transactions.values() {
            for part in transaction.parts.iter().filter(|part| part.left > 0 || !part.locks.is_empty()) {
                let database = &mut databases[part.database.0 as usize];
                database.transactions += 1;
                database.locks += part.lock_count;
                database.awaiting_undo += usize::from(transaction.is_decided());
            }
        }
        let mut instances = BTreeMap::new();
        for found in &self.attachments {
            *instances.entry((found.database, &found.service, &found.role, found.serves)).or_default() += 1;
        }
        for ((database, name, role, writable), instances) in instances {
            let service = Service { name: name.clone(), role: role.clone(), writable, instances };
            databases[database.0 as usize].services.push(service);
        }
        let mut ids = (0..).map(state::DatabaseId);
        databases.retain(|database| {
            let is_abandoned = ids.next().is_some_and(|id| self.state.audit.abandoned.contains(&id));
            !is_abandoned || !database.services.is_empty() || database.transactions > 0
        });
        databases.sort_by(|a, b| a.name.label.cmp(&b.name.label));
        databases
    }
}
