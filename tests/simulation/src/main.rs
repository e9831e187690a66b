//! Runs the real coordinator nodes and the real client protocol in one thread, over a simulated network,
//! disks, clocks and databases. A seed decides everything, so a seed replays a failure.
//!
//! Time is tokio's paused clock, which jumps to the next timer whenever every task waits.

mod database;
mod faults;
mod ledger;
mod network;
mod node;
mod scenario;
mod service;
mod steps;
mod workload;
mod world;

use std::{num::NonZeroUsize, ops::Range, process::ExitCode, thread};

use clap::Parser;
use parking_lot::Mutex;
use world::Counts;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Run Rescind under simulated faults, and check its promises.
#[derive(Parser)]
struct Options {
    /// Run only this seed, and tell all that happens
    #[arg(long, conflicts_with_all = ["seeds", "from"])]
    replay: Option<u64>,
    /// How many seeds to run
    #[arg(long, default_value_t = 300)]
    seeds: u64,
    /// The first of them
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many to run at once [default: one for each core]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
}

#[derive(Default)]
struct Summary {
    counts: Counts,
    failures: Vec<(u64, String)>,
}

/// Each run has one thread; runs share nothing, so they go side by side.
fn run_all(seeds: Range<u64>, threads: Option<NonZeroUsize>, is_told: bool) -> Summary {
    let (seeds, summary) = (Mutex::new(seeds), Mutex::new(Summary::default()));
    let next = || seeds.lock().next();
    thread::scope(|scope| {
        for _ in 0..threads.or(thread::available_parallelism().ok()).map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let run = scenario::run(seed, is_told);
                    let mut summary = summary.lock();
                    run.counts
                        .into_iter()
                        .for_each(|(what, count)| *summary.counts.entry(what).or_default() += count);
                    summary.failures.extend(run.violation.map(|violation| (seed, violation)));
                }
            });
        }
    });
    summary.into_inner()
}

fn main() -> ExitCode {
    let Options { replay, seeds, from, threads } = Options::parse();
    let (from, seeds) = replay.map_or((from, seeds), |seed| (seed, 1));
    // A violation is a panic, which the summary reports with its seed.
    if replay.is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    let Summary { counts, mut failures } =
        run_all(from..from.saturating_add(seeds), threads, replay.is_some());
    counts.iter().for_each(|(what, count)| println!("{count:>10}  {what}"));
    failures.sort();
    failures.iter().for_each(|(seed, violation)| println!("--replay {seed}: {violation}"));
    println!("{} of {seeds} seeds failed", failures.len());
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_promises_hold_and_every_kind_of_trouble_is_met() {
        let Summary { counts, failures } = run_all(0..40, None, false);
        assert_eq!(failures, []);
        for what in [
            "committed",
            "rolled back",
            "commit of unknown outcome",
            "refused: DEADLOCK",
            "refused: GIVE_WAY",
            "refused: TOO_LATE",
            "lone write",
            "step confirmed",
            "step cancelled",
            "undo waited for its branch",
            "stopped rollback resumed",
            "node crashed",
            "node crashed in a write",
            "node frozen",
            "node added",
            "node removed",
            "leader moved",
            "snapshot sent",
            "service crashed",
            "clock jumped",
        ] {
            assert!(counts.contains_key(what), "no seed met this: {what}");
        }
    }

    #[test]
    fn a_seed_repeats_its_run_exactly() {
        let stories = || (0..4).map(|seed| scenario::run(seed, false).story).collect::<Vec<_>>();
        let first = stories();
        assert_eq!(first, stories());
        assert_ne!(first[0], first[1]);
    }
}
