//! The list of scenarios.

mod coordinator;
mod databases;
mod idempotency;
mod messages;
mod services;
mod standby;
mod steps;
mod transactions;

use anyhow::Result;
use futures_util::{FutureExt, future::LocalBoxFuture};
use rescind::failpoint::Point;

pub use self::coordinator::{LeaderFault, cluster_with_relays};
use self::services::Harm;
pub use self::steps::Holds;

pub struct Scenario {
    pub name: String,
    pub what: String,
    pub needs_postgres: bool,
    pub run: Box<dyn FnOnce([String; 2]) -> LocalBoxFuture<'static, Result<()>>>,
}

fn scenario<F: Future<Output = Result<()>> + 'static>(
    name: impl Into<String>,
    what: impl Into<String>,
    run: impl FnOnce([String; 2]) -> F + 'static,
) -> Scenario {
    let run = Box::new(|urls| run(urls).boxed_local());
    Scenario { name: name.into(), what: what.into(), needs_postgres: false, run }
}

const BRANCH_STEPS: [(Point, &str, &str); 3] = [
    (Point::BranchWritten, "branch-written", "before it registers its branch"),
    (Point::BranchRegistered, "branch-registered", "between registering and its local commit"),
    (Point::BranchCommitted, "branch-committed", "between its local commit and its reply"),
];

const UNDO_STEPS: [(Point, &str, &str); 3] = [
    (Point::UndoReceived, "undo-received", "as it is handed a rollback"),
    (Point::UndoApplied, "undo-applied", "before it commits a rollback"),
    (Point::UndoFinished, "undo-finished", "before it reports a finished rollback"),
];

pub fn all() -> Vec<Scenario> {
    let mut all = Vec::new();
    for (harm, harmed) in [(Harm::Kill, "killed"), (Harm::Freeze, "frozen")] {
        let names =
            |step, when| (format!("service-{harmed}-{step}"), format!("a service is {harmed} {when}"));
        for (point, step, when) in BRANCH_STEPS {
            let (name, what) = names(step, when);
            all.push(scenario(name, what, move |urls| services::in_a_branch(urls, harm, point)));
        }
        for (point, step, when) in UNDO_STEPS {
            let (name, what) = names(step, when);
            all.push(scenario(name, what, move |urls| services::in_a_rollback(urls, harm, point)));
        }
    }
    all.extend([
        scenario(
            "rollback-overtakes-unregistered",
            "a rollback ends before a slow branch registers",
            |urls| services::overtaken(urls, Point::BranchWritten),
        ),
        scenario(
            "rollback-overtakes-uncommitted",
            "a rollback arrives before a slow branch commits",
            |urls| services::overtaken(urls, Point::BranchRegistered),
        ),
        scenario("rollback-twice-at-once", "two services run the same rollback", services::two_rollbacks),
        scenario("initiator-killed-before-commit", "the initiator dies with both sides written", |urls| {
            transactions::initiator_killed(urls, Point::BeforeCommit)
        }),
        scenario("initiator-killed-after-commit", "the initiator dies just after the decision", |urls| {
            transactions::initiator_killed(urls, Point::AfterCommit)
        }),
        scenario("commit-reply-lost", "the network loses the answer to a commit", transactions::reply_lost),
        scenario("deadline-passed", "a transaction outstays its deadline", transactions::deadline),
        scenario("deadlock", "two transactions each want the other's row", transactions::deadlock),
        scenario("leader-killed", "the leader dies under open transactions", |urls| {
            coordinator::leader(urls, LeaderFault::Killed)
        }),
        scenario("leader-paused", "the leader freezes, and wakes up deposed", |urls| {
            coordinator::leader(urls, LeaderFault::Paused)
        }),
        scenario("leader-cut-off", "the leader stops hearing from its peers", |urls| {
            coordinator::leader(urls, LeaderFault::CutOff)
        }),
        scenario("all-nodes-killed", "every node dies at once, and restarts", coordinator::all_killed),
        scenario(
            "rolling-restart",
            "each leader in turn is restarted under traffic",
            coordinator::rolling_restart,
        ),
        scenario("database-down", "a database is out of reach during a rollback", databases::down),
        scenario(
            "outside-write",
            "a row is changed past Rescind before its rollback",
            databases::outside_write,
        ),
        Scenario {
            needs_postgres: true,
            ..scenario(
                "standby-promoted",
                "PostgreSQL fails over between a write and its rollback",
                standby::promoted,
            )
        },
    ]);
    all.extend(steps::all());
    all.extend(messages::all());
    all.extend(idempotency::all());
    all
}
