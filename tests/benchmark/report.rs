//! Turns the runs of one workload on one system into a line of results.

use serde::Serialize;

use crate::{systems::System, workloads::Tally};

/// One run. CPU time includes its clean-up; throughput and latency don't.
pub struct Sample {
    pub tally: Tally,
    pub rows_ok: bool,
    pub clean_up_seconds: f64,
    pub coordinator_cpu_seconds: f64,
    pub service_cpu_seconds: f64,
    pub coordinator_peak_mb: f64,
    pub service_peak_mb: f64,
}

/// Medians over the runs, but for the failures, which are summed. CPU is for each transaction.
#[derive(Serialize)]
pub struct Line {
    workload: String,
    database: &'static str,
    pub system: System,
    runs: usize,
    pub per_second: f64,
    per_second_min: f64,
    per_second_max: f64,
    p50_ms: f64,
    p99_ms: f64,
    failures: u64,
    first_failure: String,
    pub rows_ok: bool,
    clean_up_seconds: f64,
    coordinator_cpu_us: f64,
    service_cpu_us: f64,
    coordinator_peak_mb: f64,
    service_peak_mb: f64,
}

pub const HEADING: &str = "workload        database system         a second (min to max)      Rescind is  p50 ms   p99 ms \
                           failures  CPU µs: nodes service  peak MB: nodes service";

impl Line {
    pub fn new(workload: String, database: &'static str, system: System, samples: &[Sample]) -> Self {
        let sorted = |figure: fn(&Sample) -> f64| {
            let mut figures: Vec<_> =
                samples.iter().map(|sample| (figure(sample) * 1e3).round() / 1e3).collect();
            figures.sort_by(f64::total_cmp);
            figures
        };
        let median = |figure| sorted(figure)[samples.len() / 2];
        let rates = sorted(|sample| sample.tally.done as f64 / sample.tally.seconds);
        let tallies = || samples.iter().map(|sample| &sample.tally);
        Self {
            workload,
            database,
            system,
            runs: samples.len(),
            per_second: rates[rates.len() / 2],
            per_second_min: rates[0],
            per_second_max: rates[rates.len() - 1],
            p50_ms: median(|sample| sample.tally.p50_ms),
            p99_ms: median(|sample| sample.tally.p99_ms),
            failures: tallies().map(|tally| tally.failures).sum(),
            first_failure: tallies()
                .find(|tally| tally.failures > 0)
                .map(|tally| tally.first_failure.clone())
                .unwrap_or_default(),
            rows_ok: samples.iter().all(|sample| sample.rows_ok),
            clean_up_seconds: median(|sample| sample.clean_up_seconds),
            coordinator_cpu_us: median(|sample| {
                sample.coordinator_cpu_seconds * 1e6 / sample.tally.done.max(1) as f64
            }),
            service_cpu_us: median(|sample| {
                sample.service_cpu_seconds * 1e6 / sample.tally.done.max(1) as f64
            }),
            coordinator_peak_mb: median(|sample| sample.coordinator_peak_mb),
            service_peak_mb: median(|sample| sample.service_peak_mb),
        }
    }

    /// A row under [`HEADING`]. `rescind` is Rescind's rate on the same workload.
    pub fn row(&self, rescind: Option<f64>) -> String {
        let Self { workload, database, per_second, p50_ms, p99_ms, failures, .. } = self;
        let system = format!("{:?}", self.system).to_lowercase();
        let spread = format!("({:.0} to {:.0})", self.per_second_min, self.per_second_max);
        let ratio = rescind
            .filter(|_| self.system != System::Rescind)
            .map(|rate| format!("{:.2}x", rate / per_second));
        let mut row = format!(
            "{workload:<15} {database:<8} {system:<14} {per_second:>8.0} {spread:<18} {:>9} {p50_ms:>7.2} {p99_ms:>8.2} \
             {failures:>8} {:>14.0} {:>7.0} {:>15.0} {:>7.0}",
            ratio.unwrap_or_default(),
            self.coordinator_cpu_us,
            self.service_cpu_us,
            self.coordinator_peak_mb,
            self.service_peak_mb,
        );
        if *failures > 0 {
            row +=
                &format!("\n    the first failure: {:.150}", self.first_failure.escape_debug().to_string());
        }
        if !self.rows_ok {
            row += "\n    THE ROWS ARE WRONG, or undo records were left";
        }
        row
    }
}
