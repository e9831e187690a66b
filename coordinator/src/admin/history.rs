//! The last few minutes of traffic, for the dashboard's charts. Every node keeps its own, from the totals
//! that all of them share, so the charts go on after an election.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::model::Sample;
use crate::{
    node::View,
    server::Handle,
    state::{DURATION_BOUNDS_MS, Totals},
};

pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
const SAMPLES: usize = 150;
const BEHIND_ENTRIES: u64 = 100;

pub struct History {
    last: Option<Totals>,
    pub samples: VecDeque<Option<Sample>>,
}

impl Default for History {
    fn default() -> Self {
        Self { last: None, samples: vec![None; SAMPLES].into() }
    }
}

/// Runs until the node stops.
pub async fn sample(node: Handle, history: Arc<Mutex<History>>) {
    let current = |view: &View| {
        let is_current =
            view.raft.leader.is_some() && view.raft.applied + BEHIND_ENTRIES >= view.raft.committed;
        is_current.then(|| view.state.totals.clone())
    };
    let mut ticks = tokio::time::interval(SAMPLE_INTERVAL);
    loop {
        ticks.tick().await;
        let Ok(totals) = node.read(current).await else { return };
        history.lock().record(totals);
    }
}

impl History {
    /// Takes `None` while the node is behind, when its totals say nothing of the present.
    fn record(&mut self, totals: Option<Totals>) {
        let sample = self.last.as_ref().zip(totals.as_ref()).map(|(then, now)| between(then, now));
        self.samples.pop_front();
        self.samples.push_back(sample);
        self.last = totals;
    }
}

fn between(then: &Totals, now: &Totals) -> Sample {
    let rolled_back = |totals: &Totals| totals.rolled_back.values().sum::<u64>();
    let durations: Vec<u64> =
        now.durations.iter().zip(then.durations).map(|(now, then)| now - then).collect();
    Sample {
        committed: now.committed - then.committed,
        rolled_back: rolled_back(now) - rolled_back(then),
        p50_ms: quantile(&durations, 0.5),
        p99_ms: quantile(&durations, 0.99),
    }
}

/// Interpolates within a bucket, as Prometheus does.
fn quantile(buckets: &[u64], fraction: f64) -> Option<u64> {
    let mut rank = buckets.iter().sum::<u64>() as f64 * fraction;
    let mut lower = 0;
    for (index, &count) in buckets.iter().enumerate() {
        let upper = DURATION_BOUNDS_MS.get(index).copied().unwrap_or(lower);
        if count > 0 && rank <= count as f64 {
            return Some(lower + ((upper - lower) as f64 * rank / count as f64).round() as u64);
        }
        rank -= count as f64;
        lower = upper;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_holds_only_what_happened_since_the_last() {
        let mut history = History::default();
        let mut totals = Totals { committed: 1000, ..Totals::default() };
        totals.durations[0] = 1000;
        history.record(Some(totals.clone()));
        assert!(history.samples[SAMPLES - 1].is_none());

        totals.committed += 9;
        totals.rolled_back.insert(0, 1);
        totals.durations[DURATION_BOUNDS_MS.binary_search(&100).unwrap()] += 5;
        *totals.durations.last_mut().unwrap() += 5;
        history.record(Some(totals));
        let Sample { committed, rolled_back, p50_ms, p99_ms } = history.samples[SAMPLES - 1].clone().unwrap();
        assert_eq!((committed, rolled_back, p50_ms), (9, 1, Some(100)));
        assert_eq!(p99_ms, DURATION_BOUNDS_MS.last().copied());
    }
}
