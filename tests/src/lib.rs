//! The harness of the end-to-end tests and the benchmark: throw-away databases and real processes.
//!
//! Its functions panic on failure, and whatever they make is removed when its handle drops.

mod cluster;
mod database;
mod dump;
mod engine;
mod programs;
mod shell;
pub mod wire;

use std::time::Duration;

pub use cluster::{ADMIN_TOKEN, Cluster};
pub use database::TestDb;
pub use dump::Dump;
pub use engine::Engine;
pub use programs::{Finished, free_address, program, run_program};
pub use rescind_sql::{Argument, Output, Statement};
pub use shell::{Failure, Reply, Shell};

/// How long a test waits for what must happen. Only a failing test ever uses it up.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until the condition holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = std::time::Instant::now() + PATIENCE;
    while !condition().await {
        assert!(std::time::Instant::now() < deadline, "waited {PATIENCE:?} in vain until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
