//! A machine that runs a real coordinator node, in place of the server's thread, sockets and data folder.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::{Rc, Weak},
    time::Duration,
};

use anyhow::{Result, bail};
use raft::prelude::{Entry, HardState, MessageType, Snapshot};
use rescind_coordinator::{
    leader::SessionId,
    node::{Config, Envelope, Failure, Identity, Input, Limits, Network, Node, Reply, TICK_MS, View},
    raft::{Disk, Stored, founding},
    state::{Member, State},
};
use rescind_proto::ServerMessage;
use tokio::sync::{
    mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    oneshot,
};

use crate::{
    network::send_to_peer,
    world::{Process, World},
};

pub enum Job {
    Input(Input),
    Open(SessionId, UnboundedSender<ServerMessage>),
}

pub struct Host {
    pub id: u64,
    pub process: Rc<Process>,
    /// The power fails during the next write, which then may or may not have reached the disk.
    pub dies_in_next_write: Cell<bool>,
    pub config: Config,
    stored: RefCell<Stored>,
    inbox: RefCell<UnboundedSender<Job>>,
    node: RefCell<Weak<RefCell<Node<Machine, Machine>>>>,
}

pub fn address(id: u64) -> String {
    format!("node{id}:1")
}

#[derive(Debug)]
struct PowerCut;

impl std::fmt::Display for PowerCut {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the power failed")
    }
}

impl Host {
    /// With no founders, it waits to be added to a cluster.
    pub fn install(world: &Rc<World>, id: u64, founders: &[u64], limits: Limits) {
        let member = Member { address: address(id), http_address: String::new(), folder: id };
        let peers = founders.iter().map(|&id| (id, address(id))).collect();
        let stored = match founders {
            [] => Stored::default(),
            _ => founding(founders.iter().copied(), State::default().encode()),
        };
        let host = Rc::new(Self {
            id,
            process: Process::new(world, address(id)),
            dies_in_next_write: Cell::new(false),
            config: Config { identity: Identity { id, member }, peers, limits },
            stored: RefCell::new(stored),
            inbox: RefCell::new(unbounded_channel().0),
            node: RefCell::default(),
        });
        world.hosts.borrow_mut().insert(id, host.clone());
        host.start(world);
    }

    /// From what its disk holds, unless it is running.
    pub fn start(self: &Rc<Self>, world: &Rc<World>) {
        self.dies_in_next_write.set(false);
        if !self.inbox.borrow().is_closed() {
            return;
        }
        world.note("node started", self.id);
        let (inbox, jobs) = unbounded_channel();
        *self.inbox.borrow_mut() = inbox.clone();
        self.process.spawn(world, self.clone().drive(world.clone(), jobs));
        self.process.spawn(world, async move {
            while inbox.send(Job::Input(Input::Tick)).is_ok() {
                tokio::time::sleep(Duration::from_millis(TICK_MS)).await;
            }
        });
    }

    /// To whichever process runs there now.
    pub fn send(&self, job: Job) {
        let _ = self.inbox.borrow().send(job);
    }

    /// To the process that runs there now, and never to a later one.
    pub fn inbox(&self) -> UnboundedSender<Job> {
        self.inbox.borrow().clone()
    }

    pub async fn ask(&self, input: impl FnOnce(Reply<()>) -> Input) -> Result<(), Failure> {
        let (reply, answer) = oneshot::channel();
        self.send(Job::Input(input(reply)));
        answer.await.unwrap_or(Err(Failure::Unknown))
    }

    /// Nothing while it is down.
    pub fn look<T>(&self, look: impl FnOnce(&View) -> T) -> Option<T> {
        self.node.borrow().upgrade().map(|node| look(&node.borrow().view()))
    }

    async fn drive(self: Rc<Self>, world: Rc<World>, mut jobs: UnboundedReceiver<Job>) {
        let machine = || Machine { world: world.clone(), host: self.clone(), sessions: BTreeMap::new() };
        let seed = std::array::from_fn(|_| world.any(0..256) as u8);
        let node = Node::new(self.config.clone(), machine(), self.stored.borrow().clone(), machine(), seed);
        let node = Rc::new(RefCell::new(node.expect("a node starts from its own disk")));
        *self.node.borrow_mut() = Rc::downgrade(&node);
        let (mut arrived, mut observed) = (Vec::new(), None);
        loop {
            let round = self.round(&world, &mut node.borrow_mut(), arrived.drain(..));
            // Nothing that the ledger looks at changes without one of these.
            let marks = Some((node.borrow().applied(), node.borrow().is_serving(), world.ledger.begun()));
            if std::mem::replace(&mut observed, marks) != marks {
                world.ledger.observe(&world, &node.borrow().view());
            }
            match round {
                Err(error) if error.is::<PowerCut>() => {
                    return world.note("node crashed in a write", self.id);
                }
                Err(_) if world.ledger.is_retired(self.id) => {
                    return world.note("removed node stopped", self.id);
                }
                Err(error) => panic!("node {} stopped: {error:#}", self.id),
                Ok(false) => drop(jobs.recv_many(&mut arrived, usize::MAX).await),
                Ok(true) => {
                    // A crash now loses what was sent but not yet written. What arrives shares the next entry.
                    if world.one_in(8) {
                        world.pause(1..10).await;
                    }
                    arrived.extend(std::iter::from_fn(|| jobs.try_recv().ok()));
                }
            }
        }
    }

    fn round(
        &self,
        world: &World,
        node: &mut Node<Machine, Machine>,
        jobs: impl Iterator<Item = Job>,
    ) -> Result<bool> {
        let clock_ms = self.process.clock_ms(world);
        for job in jobs {
            let sessions = &mut node.network_mut().sessions;
            match job {
                Job::Open(session, outlet) => drop(sessions.insert(session, outlet)),
                Job::Input(Input::Request(session, _)) if !sessions.contains_key(&session) => {}
                Job::Input(input) => {
                    if let Input::Closed(session) = &input {
                        sessions.remove(session);
                    }
                    node.handle(input, clock_ms)?;
                }
            }
        }
        node.flush(clock_ms)
    }
}

/// A node's disk, and its end of the network.
struct Machine {
    world: Rc<World>,
    host: Rc<Host>,
    sessions: BTreeMap<SessionId, UnboundedSender<ServerMessage>>,
}

impl Machine {
    fn write(&self, hard_state: &HardState, change: impl FnOnce(&mut Stored)) -> Result<()> {
        let dies = self.host.dies_in_next_write.take();
        if !dies || self.world.one_in(2) {
            let mut stored = self.host.stored.borrow_mut();
            stored.hard_state = hard_state.clone();
            change(&mut stored);
        }
        if dies { bail!(PowerCut) } else { Ok(()) }
    }
}

impl Disk for Machine {
    fn append(&mut self, entries: &[Entry], hard_state: &HardState) -> Result<()> {
        self.write(hard_state, |stored| {
            if let Some(first) = entries.first() {
                stored.entries.truncate(stored.entries.partition_point(|kept| kept.index < first.index));
            }
            stored.entries.extend_from_slice(entries);
        })
    }

    fn save_snapshot(
        &mut self,
        snapshot: &Snapshot,
        hard_state: &HardState,
        keep_from: Option<u64>,
    ) -> Result<()> {
        self.write(hard_state, |stored| {
            stored.snapshot = snapshot.clone();
            stored.entries.retain(|entry| keep_from.is_some_and(|from| entry.index >= from));
        })
    }
}

impl Network for Machine {
    fn to_peer(&mut self, address: &str, envelope: Envelope) -> bool {
        let to = self.world.hosts.borrow().get(&envelope.message.to).cloned();
        let Some(to) = to.filter(|to| to.process.name == address && !self.world.mishap(200)) else {
            return false;
        };
        if envelope.message.msg_type == MessageType::MsgSnapshot {
            self.world.note("snapshot sent", format_args!("{} to {}", self.host.id, to.id));
        }
        send_to_peer(&self.world, &self.host.process.name, to, envelope);
        true
    }

    fn to_session(&mut self, session: SessionId, message: ServerMessage) {
        if let Some(outlet) = self.sessions.get(&session) {
            let _ = outlet.send(message);
        }
    }

    fn close(&mut self, session: SessionId) {
        self.sessions.remove(&session);
    }
}
