//! Runs the SQL cases in `tests/cases`, and generated ones. `CASE=TEXT` picks those whose name holds the text.

mod format;
mod generated;
mod generated_schema;
mod trial;
mod twin;

use std::panic::AssertUnwindSafe;

use futures_util::{FutureExt, StreamExt, stream};
use rescind_tests::{Cluster, Engine, on_engines};

use self::{format::Case, trial::Trial};

/// Cases spend much of their time waiting.
const CASES_AT_ONCE: usize = 3;

macro_rules! case_files {
    ($($engines:tt $($file:ident)+;)+) => {$($(
        on_engines!($engines $file);

        async fn $file(engine: Engine) {
            hold_all(engine, format::load(stringify!($file), engine)).await
        }
    )+)+};
}

case_files! {
    [sqlite postgres newest_postgres mariadb mysql]
        applications application_races corners counters frameworks keys outside races refusals schema side_effects
        statements triggers types waits;
    [sqlite postgres newest_postgres] exactness;
    [postgres newest_postgres mariadb mysql] functions;
    [postgres newest_postgres] postgres;
    [newest_postgres] newest_postgres;
    [mariadb mysql] mysql;
    [sqlite] sqlite;
}

async fn hold_all(engine: Engine, mut cases: Vec<Case>) {
    assert!(!cases.is_empty(), "no case is for this engine");
    let wanted = std::env::var("CASE").unwrap_or_default();
    cases.retain(|case| case.name.contains(&wanted));

    let cluster = Cluster::start(1).await;
    let coordinator = &cluster.addresses();
    let trials = stream::iter(&cases).map(async |case| {
        let panic =
            AssertUnwindSafe(Trial { engine, coordinator, case }.hold()).catch_unwind().await.err()?;
        let message = panic.downcast_ref().map(String::as_str).or(panic.downcast_ref().copied());
        Some(format!("FAIL {} on {engine:?}: {}\n  {}", case.name, message.unwrap_or_default(), case.why))
    });
    let failures: Vec<_> =
        trials.buffer_unordered(CASES_AT_ONCE).filter_map(async |failure| failure).collect().await;
    drop(cluster);
    assert!(
        failures.is_empty(),
        "{} of {} cases failed:\n{}",
        failures.len(),
        cases.len(),
        failures.join("\n")
    );
}
