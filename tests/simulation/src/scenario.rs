//! One run: a cluster and its services, a storm of faults, and then a calm in which everything must settle.

use std::rc::Rc;

use rescind_coordinator::node::{Limits, View};
use tokio::{runtime::Builder, sync::oneshot, task::LocalSet};

use crate::{
    faults::{self, leader},
    node::Host,
    service::Service,
    workload,
    world::{Counts, World},
};

pub const MAX_NODE_ID: u64 = 6;
const SERVICES: usize = 3;
const STORM_MS: u64 = 15_000;
/// Longer than any fault, deadline, lease and back-off together.
const CALM_MS: u64 = 90_000;

pub struct Run {
    pub violation: Option<String>,
    pub counts: Counts,
    #[cfg_attr(not(test), expect(dead_code, reason = "it shows that a seed repeats its run"))]
    pub story: u64,
}

pub fn run(seed: u64, is_told: bool) -> Run {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().expect("a runtime");
    LocalSet::new().block_on(&runtime, async {
        let (world, (finish, finished)) = (World::new(seed, is_told), oneshot::channel());
        let own = world.clone();
        world.spawn(async move {
            storm(&own).await;
            calm(&own).await;
            let _ = finish.send(());
        });
        tokio::select! {
            biased;
            _ = world.violation.wait() => {}
            Ok(()) = finished => {}
        }
        // Services and the world refer to each other.
        world.services.take();
        Run { violation: world.violation.get().cloned(), counts: world.counts.take(), story: world.story() }
    })
}

/// The seed also draws the cluster's size and settings, and how bad the storm is.
async fn storm(world: &Rc<World>) {
    let founders: Vec<u64> = (1..=[1, 3, 3, 3, 3, 5][world.any(0..6) as usize]).collect();
    let limits = Limits {
        election_ms: world.any(500..2500),
        lease_ms: world.any(1500..7000),
        snapshot_bytes: 1 << world.any(11..18),
        transactions: if world.one_in(5) { 3 } else { 1000 },
        ..Limits::default()
    };
    world.network.unreliability.set([8, 40, 1000][world.any(0..3) as usize]);
    founders.iter().for_each(|&id| Host::install(world, id, &founders, limits));
    (0..SERVICES).for_each(|number| workload::start(&Service::start(world, number)));
    world.spawn(faults::administer(world.clone()));
    let longest_lull_ms = world.any(1000..5000);
    while world.now_ms() < STORM_MS {
        world.pause(1..longest_lull_ms).await;
        world.spawn(faults::strike(world.clone()));
    }
}

async fn calm(world: &Rc<World>) {
    world.note("faults stopped", "");
    world.is_stormy.set(false);
    let deadline_ms = world.now_ms() + CALM_MS;
    let mut has_committed = false;
    loop {
        world.pause(300..400).await;
        let service = world.services.borrow()[&0].clone();
        if !has_committed && service.is_running() {
            let (own, (tell, told)) = (service.clone(), oneshot::channel());
            service.spawn(async move { _ = tell.send(workload::transaction(&own).await) });
            has_committed = told.await.unwrap_or(false);
        }
        match unrest(world).or((!has_committed).then_some("no new transaction has committed")) {
            None => break,
            Some(unrest) => assert!(
                world.now_ms() < deadline_ms,
                "long after the faults stopped, {unrest}; the members have applied {:?}",
                on_members(world, |view| (view.id, view.raft.applied))
            ),
        }
    }
    world.databases.iter().for_each(|database| database.check_rows(world));
    world.steps.check_all_ended();
    let states = on_members(world, |view| {
        world.ledger.check_decisions(view);
        view.state.encode()
    });
    assert!(states.is_sorted_by(|a, b| a == b), "the nodes applied the same log, and hold different states");
}

/// With `None` for each member that is down.
fn on_members<T>(world: &World, look: impl Fn(&View) -> T) -> Vec<Option<T>> {
    let members =
        leader(world).and_then(|host| host.look(|view| view.raft.peers.keys().copied().collect::<Vec<_>>()));
    members.unwrap_or_default().iter().map(|id| world.hosts.borrow()[id].look(&look)).collect()
}

/// What has yet to settle, if anything.
fn unrest(world: &World) -> Option<&'static str> {
    let Some(leader) = leader(world) else { return Some("there is no leader") };
    let applied = on_members(world, |view| view.raft.applied);
    leader.look(|View { state, leader, .. }| {
        let mut discards = state.databases.iter().flat_map(|(_, database)| database.discards.values());
        let troubles = [
            (!world.ledger.undecided().is_empty(), "a transaction is undecided"),
            (!state.transactions.is_empty(), "a rollback or a step is unfinished"),
            (state.locks.key_count() > 0, "a lock is held"),
            (leader.is_some_and(|leader| !leader.waits(state).is_empty()), "a request waits for a lock"),
            (discards.any(|queue| !queue.records.is_empty()), "undo records wait to be discarded"),
            (
                !world.databases.iter().all(|database| database.is_at_rest()),
                "a database holds an undo record",
            ),
            (!applied.is_sorted_by(|a, b| a == b), "a node lags"),
        ];
        troubles.into_iter().find_map(|(is_so, trouble)| is_so.then_some(trouble))
    })?
}
