//! Counts over the cluster's whole life, the same on every node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Transaction;

/// The upper bounds of [`Totals::durations`]. One more bucket holds the rest.
pub const DURATION_BOUNDS_MS: [u64; 14] =
    [1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 15_000, 60_000];

/// What the cluster has done.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Totals {
    pub committed: u64,
    /// By the number of the cause's kind.
    pub rolled_back: BTreeMap<i32, u64>,
    pub branches: u64,
    /// How often a database's rollback stopped for an admin.
    pub stops: u64,
    /// The replicated steps that callers waited for: registrations and decisions.
    pub steps: u64,
    /// How long transactions took from begin to decision. Each is counted in one bucket.
    pub durations: [u64; DURATION_BOUNDS_MS.len() + 1],
    pub duration_sum_ms: u64,
}

impl Totals {
    pub(super) fn count_decision(&mut self, transaction: &Transaction, now_ms: u64) {
        match &transaction.cause {
            None => self.committed += 1,
            Some(cause) => *self.rolled_back.entry(cause.kind).or_default() += 1,
        }
        let duration_ms = now_ms.saturating_sub(transaction.context.began_at_ms);
        self.durations[DURATION_BOUNDS_MS.partition_point(|&bound| bound < duration_ms)] += 1;
        self.duration_sum_ms = self.duration_sum_ms.saturating_add(duration_ms);
    }
}
