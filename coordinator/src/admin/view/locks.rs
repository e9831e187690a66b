//! Locks with their holders and queues, and who waits for whom.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
};

use rescind_proto::{LockMode, LockSet, Xid};

use super::{View, contains, page_length, sorted_page, state_of};
use crate::{
    admin::model::{self, Claim, Contended, Lock, LockFilter, Locks, Page, Party, Role, Row, Wait},
    leader::WaitReport,
    state::{DatabaseId, Key, Transaction},
};

/// Of one lock's holders, of its queue, and of one transaction's waits.
const MAX_CLAIMS: usize = 100;
const CONTENDED_ROWS: usize = 10;

/// A key, with its table and its label.
type Named<'a> = (Key, &'a str, &'a str);

impl View<'_> {
    /// Those with a queue first, the longest at the top.
    pub fn locks(&self, filter: &LockFilter) -> Locks {
        let databases = filter.database.as_deref().map(|name| self.databases_called(name));
        let is_wanted = |database: DatabaseId, table: &str| {
            databases.as_ref().is_none_or(|ids| ids.contains(&database))
                && contains(table, filter.table.as_deref())
        };
        let queued = self.queued(|wait| is_wanted(wait.key.database, &wait.table));
        let sets = || {
            let all = self.state.transactions.values().flat_map(|transaction| sets_of(transaction));
            all.filter(|&(_, database, set)| is_wanted(database, &set.table))
        };
        let held = match (&filter.database, &filter.table) {
            (None, None) => self.state.locks.key_count(),
            _ => sets()
                .map(|of| {
                    if of.2.mode() == LockMode::Exclusive {
                        of.2.keys.len()
                    } else {
                        self.listed_under(of).count()
                    }
                })
                .sum(),
        };
        let total = held + queued.iter().filter(|&&(key, ..)| self.state.locks.mode(key).is_none()).count();
        let rest = sets().flat_map(|set| self.listed_under(set));
        let items = self.lock_page(queued, rest, filter.offset.unwrap_or(0), page_length(filter.limit));

        let hot = self.leader.contention().iter().filter(|(key, hot)| is_wanted(key.database, &hot.table));
        let hottest = sorted_page(hot.collect(), 0, CONTENDED_ROWS, |&(key, hot)| (Reverse(hot.waits), *key));
        let contended = hottest
            .into_iter()
            .map(|(&key, hot)| Contended { row: self.row((key, &hot.table, &hot.label)), waits: hot.waits });
        Locks { page: Page { total, items }, contended: contended.collect() }
    }

    pub(super) fn held_by(&self, transaction: &Transaction) -> Vec<Lock> {
        let queued = self.queued(|wait| wait.blockers.contains(&transaction.xid()));
        let rest = sets_of(transaction).flat_map(|(_, database, set)| named_keys(database, set));
        self.lock_page(queued, rest, 0, page_length(None))
    }

    /// A shared key is listed once, under its first holder. An exclusive one needs no look-up to know that.
    fn listed_under<'a>(
        &'a self,
        (xid, database, set): (Xid, DatabaseId, &'a LockSet),
    ) -> impl Iterator<Item = Named<'a>> {
        let is_exclusive = set.mode() == LockMode::Exclusive;
        named_keys(database, set)
            .filter(move |&(key, ..)| is_exclusive || self.state.locks.owners(key).next() == Some(xid))
    }

    fn queued(&self, is_wanted: impl Fn(&WaitReport) -> bool) -> Vec<Named<'_>> {
        let mut queues = BTreeMap::new();
        for wait in self.waits.iter().filter(|wait| is_wanted(wait)) {
            queues.entry(wait.key).or_insert((0, wait)).0 += 1;
        }
        let mut queues: Vec<(usize, _)> = queues.into_values().collect();
        queues.sort_by_key(|&(length, _)| Reverse(length));
        queues.into_iter().map(|(_, wait)| waited_for(wait)).collect()
    }

    fn lock_page<'a>(
        &self,
        queued: Vec<Named<'a>>,
        rest: impl Iterator<Item = Named<'a>>,
        offset: usize,
        length: usize,
    ) -> Vec<Lock> {
        let mut seen = HashSet::new();
        let has_queue: HashSet<Key, foldhash::fast::FixedState> =
            queued.iter().map(|&(key, ..)| key).collect();
        let all = queued.into_iter().chain(rest.filter(|(key, ..)| !has_queue.contains(key)));
        // A key that was taken again in a stronger mode is in two sets.
        all.skip(offset)
            .take(length)
            .filter(|&(key, ..)| seen.insert(key))
            .map(|named| self.lock(named))
            .collect()
    }

    fn lock(&self, named: Named) -> Lock {
        let key = named.0;
        let mut queue: Vec<_> = self.waits.iter().filter(|wait| wait.key == key).collect();
        queue.sort_by_key(|wait| wait.position);
        let claim = |xid, mode| Claim { party: self.party(xid), mode, waited_ms: None };
        let holders = match self.state.locks.mode(key) {
            Some(mode) => {
                self.state.locks.owners(key).take(MAX_CLAIMS).map(|xid| claim(xid, mode_name(mode))).collect()
            }
            None => {
                let reservers = queue.first().into_iter().flat_map(|wait| &wait.blockers);
                reservers.take(MAX_CLAIMS).map(|&xid| claim(xid, "reserved".into())).collect()
            }
        };
        let queue = queue.into_iter().take(MAX_CLAIMS).map(|wait| Claim {
            party: waiter(wait),
            mode: mode_name(wait.mode),
            waited_ms: Some(self.since(wait.since_ms)),
        });
        Lock { row: self.row(named), holders, queue: queue.collect() }
    }

    pub(super) fn waits_of(&self, xid: Xid) -> Vec<Wait> {
        let own = self.waits.iter().filter(|wait| wait.xid == Some(xid));
        let pairs = own.flat_map(|wait| wait.blockers.iter().map(move |&blocker| (wait, blocker)));
        pairs.take(MAX_CLAIMS).map(|(wait, blocker)| self.wait(wait, self.party(blocker))).collect()
    }

    pub(super) fn waits_behind(&self, xid: Xid) -> Vec<Wait> {
        let behind = self.waits.iter().filter(|wait| wait.blockers.contains(&xid));
        behind.take(MAX_CLAIMS).map(|wait| self.wait(wait, waiter(wait))).collect()
    }

    fn wait(&self, wait: &WaitReport, other: Party) -> Wait {
        Wait { row: self.row(waited_for(wait)), other, waited_ms: self.since(wait.since_ms) }
    }

    fn party(&self, xid: Xid) -> Party {
        let record = self.state.transactions.get(&xid);
        Party {
            xid: Some(xid.to_string()),
            name: record.map(|found| found.context.name.clone()).unwrap_or_default(),
            state: Some(record.map_or(model::State::Open, |found| state_of(found))),
        }
    }

    /// The one place where a lock's key and label leave the node.
    fn row(&self, (key, table, label): Named) -> Row {
        let sees_values = self.role == Role::Admin;
        Row {
            database: self.database_name(key.database),
            table: table.to_owned(),
            key: sees_values.then(|| format!("{:016x}", key.hash)),
            label: (sees_values && !label.is_empty()).then(|| label.to_owned()),
        }
    }
}

fn sets_of(transaction: &Transaction) -> impl Iterator<Item = (Xid, DatabaseId, &LockSet)> {
    let xid = transaction.xid();
    transaction.parts.iter().flat_map(move |part| part.locks.iter().map(move |set| (xid, part.database, set)))
}

fn named_keys(database: DatabaseId, set: &LockSet) -> impl Iterator<Item = Named<'_>> {
    set.keys.iter().enumerate().map(move |(index, &hash)| {
        (Key { database, hash }, set.table.as_str(), set.labels.get(index).map_or("", String::as_str))
    })
}

fn waited_for(wait: &WaitReport) -> Named<'_> {
    (wait.key, &wait.table, &wait.label)
}

fn waiter(wait: &WaitReport) -> Party {
    let xid = wait.xid.map(|xid| xid.to_string());
    Party { state: xid.is_some().then_some(model::State::Open), xid, name: wait.name.clone() }
}

fn mode_name(mode: LockMode) -> String {
    mode.as_str_name().to_ascii_lowercase()
}
