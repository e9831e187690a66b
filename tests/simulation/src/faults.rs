//! What goes wrong, and what admins do meanwhile. Faults overlap, and each mends itself after a while.

use std::rc::Rc;

use rescind_coordinator::{
    node::{Change, Input},
    state::{
        Resolution,
        admin::{Action, Command},
    },
};

use crate::{
    node::{Host, Job, address},
    scenario::MAX_NODE_ID,
    service::Service,
    workload,
    world::{Process, World},
};

pub fn leader(world: &World) -> Option<Rc<Host>> {
    let hosts = world.hosts.borrow();
    let term = |host: &Rc<Host>| host.look(|view| view.leader.map(|_| view.raft.term)).flatten();
    hosts.values().filter(|host| term(host).is_some()).max_by_key(|host| term(host)).cloned()
}

/// The leader, half of the time.
fn victim(world: &World) -> Rc<Host> {
    let any = || world.pick(world.hosts.borrow().values().cloned());
    leader(world).filter(|_| world.one_in(2)).or_else(any).expect("there are nodes")
}

fn any_service(world: &World) -> (usize, Rc<Service>) {
    world.pick(world.services.borrow().clone()).expect("there are services")
}

fn processes(world: &World) -> Vec<Rc<Process>> {
    let nodes: Vec<_> = world.hosts.borrow().values().map(|host| host.process.clone()).collect();
    world.services.borrow().values().map(|service| service.process.clone()).chain(nodes).collect()
}

pub async fn strike(world: Rc<World>) {
    let world = &world;
    match world.any(0..14) {
        0 | 1 => crash(world, &[victim(world)]).await,
        2 => crash(world, &world.hosts.clone().into_inner().into_values().collect::<Vec<_>>()).await,
        3 | 4 => freeze(world, "node frozen", &victim(world).process).await,
        5 => freeze(world, "service frozen", &any_service(world).1.process).await,
        6 => crash_a_service(world).await,
        7..=9 => partition(world).await,
        10 => {
            let process = world.pick(processes(world)).expect("there are processes");
            world.note("clock jumped", &process.name);
            process.jump_clock(world.any(100..20_000));
        }
        11 => change(world, Change::MoveLeader(None), "leader moved").await,
        12 => add_a_node(world).await,
        _ => change(world, Change::Remove(victim(world).id), "node removed").await,
    }
}

async fn crash(world: &Rc<World>, hosts: &[Rc<Host>]) {
    for host in hosts {
        if world.one_in(2) {
            host.dies_in_next_write.set(true);
            continue;
        }
        world.note("node crashed", host.id);
        host.process.kill();
        announce_loss(world, host.id);
    }
    for host in hosts {
        world.pause(10..3000 / hosts.len() as u64).await;
        host.start(world);
    }
}

/// Most peers see their connections from the node break. To the rest it has only gone silent.
fn announce_loss(world: &World, node: u64) {
    for peer in world.hosts.borrow().values().filter(|peer| peer.id != node && !world.one_in(4)) {
        peer.send(Job::Input(Input::PeerLost(node)));
    }
}

async fn freeze(world: &World, what: &str, process: &Process) {
    world.note(what, &process.name);
    process.freeze();
    world.pause(100..5000).await;
    process.thaw();
}

async fn crash_a_service(world: &Rc<World>) {
    let (number, service) = any_service(world);
    if service.is_running() {
        world.note("service crashed", number);
        service.process.kill();
        world.pause(10..3000).await;
        workload::start(&Service::start(world, number));
    }
}

/// Cuts off a node, with some of the others on its side, in one direction or in both.
async fn partition(world: &World) {
    let (fault, victim) = (world.network.next_number(), victim(world));
    let loner = &victim.process.name;
    let names = processes(world).into_iter().map(|process| process.name.clone());
    let (inside, outside): (Vec<_>, Vec<_>) = names.partition(|name| name == loner || world.one_in(3));
    let (outward, inward) =
        [(true, true), (true, true), (true, false), (false, true)][world.any(0..4) as usize];
    world.note("partition", format_args!("{inside:?}: outward {outward}, inward {inward}"));
    for (near, far) in inside.iter().flat_map(|near| outside.iter().map(move |far| (near, far))) {
        for (from, to) in
            [outward.then_some((near, far)), inward.then_some((far, near))].into_iter().flatten()
        {
            world.network.cut(from, to, fault);
        }
    }
    // Connections that are reset bring an election at once, while the old leader still believes that it leads.
    if world.one_in(2) {
        announce_loss(world, victim.id);
    }
    world.pause(100..5000).await;
    world.network.mend(fault);
    world.note("partition mended", loner);
}

async fn change(world: &World, change: Change, done: &str) {
    let Some(leader) = leader(world) else { return };
    if leader.ask(|reply| Input::Change(change.clone(), reply)).await.is_ok() {
        world.note(done, format_args!("{change:?}"));
    }
}

async fn add_a_node(world: &Rc<World>) {
    let id = world.hosts.borrow().len() as u64 + 1;
    if id <= MAX_NODE_ID {
        Host::install(world, id, &[], victim(world).config.limits);
        change(world, Change::Add { id, address: address(id) }, "node added").await;
    }
}

/// Resumes the rollbacks that stop, and during the faults acts on transactions at random.
pub async fn administer(world: Rc<World>) {
    loop {
        world.pause(200..1500).await;
        let Some(leader) = leader(&world) else { continue };
        let stopped = leader.look(|view| {
            let parts = view
                .state
                .transactions
                .iter()
                .flat_map(|(&xid, found)| found.parts.iter().map(move |part| (xid, part)));
            world.pick(
                parts.filter(|(_, part)| part.stopped.is_some()).map(|(xid, part)| (xid, part.database)),
            )
        });
        let (action, done) = match (stopped.flatten(), world.pick(world.ledger.undecided())) {
            (Some((xid, _)), _) if world.one_in(2) => (Action::Retry(xid), "stopped rollback resumed"),
            (Some((xid, database)), _) => {
                (Action::Resolve(xid, database, Resolution::KeepCurrent), "stopped rollback resumed")
            }
            (None, Some(xid)) if world.mishap(3) => (Action::RollBack(xid), "rolled back by an admin"),
            (None, Some(xid)) if world.mishap(3) => (Action::Commit(xid), "committed by an admin"),
            _ => continue,
        };
        let xid = action.xid().unwrap_or_default();
        let command = Command { action, reason: String::new(), by: String::new(), at_unix_ms: 0 };
        if leader.ask(|reply| Input::Administer(command, reply)).await.is_ok() {
            world.note(done, xid);
        }
    }
}
