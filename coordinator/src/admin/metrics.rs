//! Prometheus metrics, read from the node at each scrape. No label holds an id, a name or a value.

use prometheus::{
    TextEncoder,
    proto::{Bucket, LabelPair, Metric, MetricFamily, MetricType},
};
use rescind_proto::cause::Kind;

use super::{
    model::{Cluster, Role, State},
    read::describe_cluster,
    view::{View, cause_name, count_states, state_of},
};
use crate::{
    node,
    state::{DURATION_BOUNDS_MS, Totals},
};

#[derive(Default)]
struct Families(Vec<MetricFamily>);

impl Families {
    fn add(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        let mut family = MetricFamily::default();
        family.set_name(format!("rescind_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(metrics.into());
        self.0.push(family);
    }

    /// A counter if its name ends in `_total`, else a gauge. With no label, there is one value.
    fn by<V: Into<String>>(
        &mut self,
        name: &str,
        help: &str,
        label: Option<&str>,
        values: impl IntoIterator<Item = (V, f64)>,
    ) {
        let is_counter = name.ends_with("_total");
        let metrics = values.into_iter().map(|(text, value)| {
            let mut metric = Metric::default();
            if let Some(label) = label {
                let mut pair = LabelPair::default();
                pair.set_name(label.into());
                pair.set_value(text.into());
                metric.mut_label().push(pair);
            }
            if is_counter {
                metric.mut_counter().set_value(value)
            } else {
                metric.mut_gauge().set_value(value)
            }
            metric
        });
        self.add(
            name,
            help,
            if is_counter { MetricType::COUNTER } else { MetricType::GAUGE },
            metrics.collect(),
        );
    }

    fn one(&mut self, name: &str, help: &str, value: u64) {
        self.by(name, help, None, [("", value as f64)]);
    }
}

pub fn render(view: &node::View) -> String {
    let mut families = Families::default();
    replicated(&mut families, view);
    of_the_leader(&mut families, view);
    families.one("raft_is_leader", "1 if this node leads.", view.leader.is_some().into());
    families.one("raft_term", "The raft term, which each election raises.", view.raft.term);
    families.one(
        "raft_applied_entries_total",
        "The last log entry that this node applied.",
        view.raft.applied,
    );
    families.one("raft_log_bytes", "The log written since the last snapshot.", view.raft.log_bytes);
    TextEncoder.encode_to_string(&families.0).expect("every family has a name and a metric")
}

fn replicated(families: &mut Families, &node::View { state, now_ms, .. }: &node::View) {
    let totals = &state.totals;
    let outcomes = [("committed", totals.committed), ("rolled_back", totals.rolled_back.values().sum())];
    families.by(
        "transactions_total",
        "Decisions.",
        Some("outcome"),
        outcomes.map(|(name, count)| (name, count as f64)),
    );
    let causes = (0..).map_while(|number| Kind::try_from(number).ok());
    let causes = causes.map(|kind| {
        (cause_name(kind), totals.rolled_back.get(&kind.into()).map_or(0.0, |&count| count as f64))
    });
    families.by("rollbacks_total", "Rollbacks, by cause.", Some("cause"), causes);
    families.add(
        "transaction_duration_seconds",
        "From begin to decision.",
        MetricType::HISTOGRAM,
        vec![durations(totals)],
    );
    families.one("branches_total", "Branches registered.", totals.branches);
    families.one(
        "replicated_steps_total",
        "Registrations and decisions that callers waited for.",
        totals.steps,
    );
    families.one("rollback_stops_total", "Times that a rollback stopped for an admin.", totals.stops);

    let counts = count_states(state);
    let states = [
        ("open", counts.open),
        ("rolling_back", counts.rolling_back),
        ("stopped", counts.stopped),
        ("in_doubt", counts.in_doubt),
    ];
    families.by(
        "transactions",
        "Unfinished transactions.",
        Some("state"),
        states.map(|(name, count)| (name, count as f64)),
    );
    for (name, help, waiting) in [
        ("oldest_rollback_seconds", "Since the oldest running rollback was decided.", State::RollingBack),
        ("oldest_confirm_seconds", "Since the oldest commit whose steps are unfinished.", State::Committed),
    ] {
        let all = state.transactions.values().filter(|found| state_of(found) == waiting);
        let oldest_ms =
            all.filter_map(|found| found.decided_at_ms).min().map_or(0, |at_ms| now_ms.saturating_sub(at_ms));
        families.by(name, help, None, [("", oldest_ms as f64 / 1000.0)]);
    }
    families.one("locks", "Keys that are locked.", counts.locks as u64);
    let discards = state.databases.iter().flat_map(|(_, database)| database.discards.values());
    let records = discards.map(|queue| queue.records.len() as u64).sum();
    families.one("undo_records_to_delete", "Undo records of committed transactions.", records);
    families.one("leases", "Clients that hold a lease.", state.leases.len() as u64);
}

fn durations(totals: &Totals) -> Metric {
    let mut metric = Metric::default();
    let histogram = metric.mut_histogram();
    let mut so_far = 0;
    for (bound_ms, count) in DURATION_BOUNDS_MS.into_iter().zip(totals.durations) {
        so_far += count;
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(bound_ms as f64 / 1000.0);
        bucket.set_cumulative_count(so_far);
        histogram.mut_bucket().push(bucket);
    }
    histogram.set_sample_count(totals.durations.iter().sum());
    histogram.set_sample_sum(totals.duration_sum_ms as f64 / 1000.0);
    metric
}

/// All are 0 on the other nodes.
fn of_the_leader(families: &mut Families, node: &node::View) {
    let counters = node.leader.map(|leader| leader.counters).unwrap_or_default();
    families.one("lock_waits_total", "Requests that queued for a lock.", counters.lock_waits);
    families.one("lock_timeouts_total", "Requests that gave up waiting for a lock.", counters.lock_timeouts);
    families.one("deadlocks_total", "Cycles that were broken.", counters.deadlocks);
    families.one("shed_total", "New transactions refused as overload.", counters.shed);
    families.one(
        "phase_two_failures_total",
        "Undos, steps and deletions that failed.",
        counters.work_failures,
    );

    let view = node.leader.map(|leader| View::new(node.state, leader, node.now_ms, Role::Viewer));
    let mut count =
        |name, help, of: fn(&View) -> usize| families.one(name, help, view.as_ref().map_or(0, of) as u64);
    count("lock_waiters", "Requests in lock queues.", |view| view.waiters());
    count("rollbacks_without_service", "Rollbacks that no service can run.", |view| {
        view.rollbacks_without_service()
    });
    count("databases_without_service", "Databases that no service can write to.", |view| {
        view.databases().iter().filter(|database| !database.is_served()).count()
    });

    let Cluster { nodes, .. } = describe_cluster(node);
    let unreachable = nodes.iter().filter(|node| node.reachable == Some(false)).count();
    families.one("raft_unreachable_nodes", "Nodes that the leader can't reach.", unreachable as u64);
    let lag = nodes.iter().filter_map(|node| node.lag).max().unwrap_or(0);
    families.one("raft_max_lag_entries", "How far the slowest node is behind.", lag);
}
