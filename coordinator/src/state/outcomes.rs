//! The outcomes of finished transactions, at about two bytes each.
//!
//! A client numbers its transactions in order, so neighbours share a page, which is forgotten as one.

use std::collections::{BTreeMap, BTreeSet};

use rescind_proto::{Xid, cause::Kind};
use serde::{Deserialize, Serialize};

/// How long an outcome is kept past its transaction's deadline.
pub const RETENTION_MS: u64 = 15 * 60 * 1000;

const PAGE_SLOTS: u64 = 128;
const EMPTY: u8 = 0;
const COMMITTED: u8 = 1;
/// Plus the kind of the cause.
const ROLLED_BACK: u8 = 2;

/// A lease, and a run of its sequence numbers.
type PageId = (u64, u64);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Outcomes {
    pages: BTreeMap<PageId, Page>,
    /// When to look at each page again. Its own time may have moved on since.
    reviews: BTreeSet<(u64, PageId)>,
    /// Leases that ended here lately. Of any other that is gone, no record does not mean no transaction.
    lapsed: BTreeSet<u64>,
    lapses: BTreeSet<(u64, u64)>,
}

#[derive(Serialize, Deserialize)]
struct Page {
    forget_at_ms: u64,
    slots: Vec<u8>,
}

#[derive(Clone, Copy)]
pub(super) enum Ending {
    Committed,
    RolledBack(Kind),
}

fn place(xid: Xid) -> (PageId, usize) {
    ((xid.lease, xid.sequence / PAGE_SLOTS), (xid.sequence % PAGE_SLOTS) as usize)
}

impl Outcomes {
    pub(super) fn record(&mut self, xid: Xid, ending: Ending, now_ms: u64) {
        let (id, slot) = place(xid);
        let forget_at_ms = xid.deadline_at_ms.max(now_ms).saturating_add(RETENTION_MS);
        let page = self.pages.entry(id).or_insert_with(|| {
            self.reviews.insert((forget_at_ms, id));
            Page { forget_at_ms, slots: vec![EMPTY; PAGE_SLOTS as usize] }
        });
        page.forget_at_ms = page.forget_at_ms.max(forget_at_ms);
        page.slots[slot] = match ending {
            Ending::Committed => COMMITTED,
            Ending::RolledBack(kind) => ROLLED_BACK + kind as u8,
        };
    }

    pub(super) fn get(&self, xid: Xid) -> Option<Ending> {
        let (id, slot) = place(xid);
        match self.pages.get(&id)?.slots[slot] {
            EMPTY => None,
            COMMITTED => Some(Ending::Committed),
            code => {
                Some(Ending::RolledBack(Kind::try_from(i32::from(code - ROLLED_BACK)).unwrap_or_default()))
            }
        }
    }

    pub(super) fn note_lapse(&mut self, lease: u64, now_ms: u64) {
        self.lapsed.insert(lease);
        self.lapses.insert((now_ms + RETENTION_MS, lease));
    }

    pub(super) fn has_lapsed(&self, lease: u64) -> bool {
        self.lapsed.contains(&lease)
    }

    pub(super) fn forget(&mut self, now_ms: u64) {
        while let Some(&(_, id)) = self.reviews.first().filter(|&&(at_ms, _)| at_ms <= now_ms) {
            self.reviews.pop_first();
            match self.pages[&id].forget_at_ms {
                later_ms if later_ms > now_ms => drop(self.reviews.insert((later_ms, id))),
                _ => drop(self.pages.remove(&id)),
            }
        }
        while let Some(&(_, lease)) = self.lapses.first().filter(|&&(at_ms, _)| at_ms <= now_ms) {
            self.lapses.pop_first();
            self.lapsed.remove(&lease);
        }
    }
}
