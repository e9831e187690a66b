//! Turns the leader's state into the API's answers.
//!
//! All of this runs on the node's thread, between two batches. So an answer costs at most one pass over
//! the transactions, and one over the locks only as far as the page that was asked for.
//! Only that page is ever built.

mod locks;
mod overview;
mod transactions;

use std::collections::HashMap;

pub use overview::count_states;
use rescind_proto::Xid;
pub use transactions::cause_name;

use super::model::{self, DatabaseName, Role};
use crate::{
    leader::{AttachmentReport, Leader, WaitReport},
    state::{DatabaseId, State, Status, Transaction},
};

const DEFAULT_PAGE_ITEMS: usize = 50;
const MAX_PAGE_ITEMS: usize = 1000;

/// The cluster at one moment, as one role may see it.
pub struct View<'a> {
    pub state: &'a State,
    leader: &'a Leader,
    now_ms: u64,
    role: Role,
    waits: Vec<WaitReport>,
    /// How many waiters each transaction is in the way of.
    blocking: HashMap<Xid, usize>,
    attachments: Vec<AttachmentReport>,
}

impl<'a> View<'a> {
    pub fn new(state: &'a State, leader: &'a Leader, now_ms: u64, role: Role) -> Self {
        let waits = leader.waits(state);
        let mut blocking = HashMap::new();
        for &blocker in waits.iter().flat_map(|wait| &wait.blockers) {
            *blocking.entry(blocker).or_default() += 1;
        }
        Self { state, leader, now_ms, role, waits, blocking, attachments: leader.attachments(state) }
    }

    pub fn database_name(&self, id: DatabaseId) -> DatabaseName {
        let database = &self.state.databases[id];
        DatabaseName { id: database.name.clone(), label: database.label.clone() }
    }

    /// Labels need not be unique, so there may be several.
    pub fn databases_called(&self, id_or_label: &str) -> Vec<DatabaseId> {
        let all = self.state.databases.iter().map(|(id, _)| id);
        all.filter(|&id| self.database_name(id).is_called(id_or_label)).collect()
    }

    /// Whether a service could run this role's work there now, or with no role, anyone's.
    pub fn is_served(&self, database: DatabaseId, role: Option<&str>) -> bool {
        let mut serving = self.attachments.iter().filter(|found| found.database == database && found.serves);
        serving.any(|found| role.is_none_or(|role| found.role == role))
    }

    pub fn waiters(&self) -> usize {
        self.waits.len()
    }

    fn since(&self, at_ms: u64) -> u64 {
        self.now_ms.saturating_sub(at_ms)
    }
}

pub fn state_of(transaction: &Transaction) -> model::State {
    match transaction.status {
        Status::Open => model::State::Open,
        Status::InDoubt => model::State::InDoubt,
        Status::Committed => model::State::Committed,
        Status::RolledBack if transaction.finished_at_ms.is_some() => model::State::RolledBack,
        Status::RolledBack if transaction.parts.iter().any(|part| part.stopped.is_some()) => {
            model::State::Stopped
        }
        Status::RolledBack => model::State::RollingBack,
    }
}

fn page_length(limit: Option<usize>) -> usize {
    limit.unwrap_or(DEFAULT_PAGE_ITEMS).min(MAX_PAGE_ITEMS)
}

/// The items that would stand at `offset` if all were sorted, without sorting the rest.
fn sorted_page<T, K: Ord>(mut items: Vec<T>, offset: usize, length: usize, key: impl Fn(&T) -> K) -> Vec<T> {
    let end = offset.saturating_add(length);
    if end < items.len() {
        items.select_nth_unstable_by_key(end, &key);
        items.truncate(end);
    }
    if offset >= items.len() {
        return Vec::new();
    }
    items.select_nth_unstable_by_key(offset, &key);
    let mut page = items.split_off(offset);
    page.sort_unstable_by_key(key);
    page
}

/// Ignores the case of ASCII letters.
fn contains(text: &str, wanted: Option<&str>) -> bool {
    let wanted = wanted.unwrap_or_default().as_bytes();
    wanted.is_empty() || text.as_bytes().windows(wanted.len()).any(|part| part.eq_ignore_ascii_case(wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_a_slice_of_the_sorted_whole() {
        let shuffled: Vec<usize> = (0..101).map(|n| n * 37 % 101).collect();
        for (offset, length) in [(0, 10), (40, 10), (95, 10), (100, 1), (101, 5), (3, 0), (usize::MAX, 9)] {
            let expected: Vec<_> = (0..101).skip(offset).take(length).collect();
            assert_eq!(sorted_page(shuffled.clone(), offset, length, |&n| n), expected);
        }
    }
}
