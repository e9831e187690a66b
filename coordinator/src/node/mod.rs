//! One whole coordinator with no I/O of its own: raft, the state, and while it leads, the leader's duties.
//!
//! Its driver gives it a [`Disk`] and a [`Network`], then repeats two calls: [`Node::handle`] for whatever
//! has arrived, and [`Node::flush`] to propose all of that as one entry. The server drives it from a thread,
//! and a simulator can drive several from one. The same seed and inputs give the same outputs.
//!
//! A failed request is a reply. An `Err` is a fault of this node, which must then stop.

mod interface;
mod machine;
mod membership;

use anyhow::{Result, ensure};
pub use interface::{
    Change, Config, Envelope, Failure, Identity, Input, Limits, Network, Reply, TICK_MS, View,
};
use machine::{Machine, Tenure};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{
    leader::{Leader, Read, Sequel},
    raft::{Disk, Host, Replica, Stored},
    state::{Batch, Command, NodeId, State},
};

/// How long a removed node stays up, for the admin may have sent the removal through it.
const LINGER_MS: u64 = 3000;
/// While a round with the followers is under way, new work collects for the next, but not for longer than this.
const COLLECT_MS: u64 = 4;
/// So many commands repay a round of their own, which keeps the leader working while its followers do.
const WORTHWHILE_COMMANDS: usize = 48;

/// A coordinator node.
pub struct Node<D: Disk, N> {
    replica: Replica<D>,
    machine: Machine<N>,
    random: StdRng,
    /// Starts at random, so that no read of an earlier run is taken for one of this run.
    last_read: u64,
    changes: Vec<(Change, Reply<()>, u64)>,
    removed_at_ms: Option<u64>,
}

impl<D: Disk, N: Network> Node<D, N> {
    /// Starts from what the disk holds. Lease secrets are drawn from the seed, so a server's must be secret.
    pub fn new(config: Config, disk: D, stored: Stored, network: N, seed: [u8; 32]) -> Result<Self> {
        let mut random = StdRng::from_seed(seed);
        let election_ticks = (config.limits.election_ms / TICK_MS) as usize;
        let (id, snapshot_bytes) = (config.identity.id, config.limits.snapshot_bytes);
        let mut machine = Machine::new(config, network);
        if !stored.snapshot.is_empty() {
            machine.restore(&stored.snapshot.data)?;
        }
        let replica =
            Replica::new(id, disk, stored, election_ticks, snapshot_bytes, StdRng::from_rng(&mut random))?;
        membership::check_peers(&machine.config, &machine.state, &replica.status())?;

        Ok(Self {
            replica,
            machine,
            last_read: random.random(),
            random,
            changes: Vec::new(),
            removed_at_ms: None,
        })
    }

    pub fn state(&self) -> &State {
        &self.machine.state
    }

    /// The last entry that the state holds.
    pub fn applied(&self) -> u64 {
        self.replica.applied()
    }

    /// Whether services are served here now.
    pub fn is_serving(&self) -> bool {
        self.machine.tenure.is_some()
    }

    pub fn leader(&self) -> Option<NodeId> {
        self.replica.leader()
    }

    pub fn network_mut(&mut self) -> &mut N {
        &mut self.machine.network
    }

    /// Everything that an admin may look at.
    pub fn view(&self) -> View<'_> {
        let Machine { config, state, tenure, .. } = &self.machine;
        let leader = tenure.as_ref().map(|tenure| &tenure.leader);
        let now_ms = leader.map_or(state.now_ms, |leader| leader.now_ms);
        View { id: config.identity.id, state, now_ms, leader, raft: self.replica.status() }
    }

    /// Takes one input. `clock_ms` is a monotonic clock with any origin.
    pub fn handle(&mut self, input: Input, clock_ms: u64) -> Result<()> {
        self.sync()?;
        self.machine.set_clock(clock_ms);
        let Machine { state, tenure, .. } = &mut self.machine;
        match (input, tenure.as_mut().map(|tenure| &mut tenure.leader)) {
            (Input::Request(session, message), Some(leader)) => leader.receive(state, session, *message),
            (Input::Request(session, _), None) => self.machine.redirect(session, self.replica.next_leader()),
            (Input::Closed(session), leader) => {
                leader.into_iter().for_each(|leader| leader.session_closed(state, session))
            }
            (Input::Tick, leader) => {
                leader.into_iter().for_each(|leader| leader.tick(state, TICK_MS));
                self.replica.tick();
                self.tend_membership();
            }
            (Input::Peer(envelope), _) => self.receive(*envelope)?,
            (Input::PeerLost(id), _) => self.replica.lose(id),
            (Input::Administer(command, reply), Some(leader)) => {
                leader.propose(Command::Admin(command), Sequel::Admin(reply))
            }
            (Input::Inspect(xid, database, reply), Some(leader)) => {
                leader.inspect(state, xid, database, reply)
            }
            (Input::Backup(reply), Some(leader)) => leader.out.reads.push(Read::Backup(reply)),
            (Input::Change(change, reply), Some(_)) => self.change(change, reply),
            (Input::Administer(_, reply) | Input::Change(_, reply), None) => {
                drop(reply.send(Err(Failure::NotLeader)))
            }
            (Input::Inspect(_, _, reply), None) => drop(reply.send(Err(Failure::NotLeader))),
            (Input::Backup(reply), None) => drop(reply.send(Err(Failure::NotLeader))),
        }
        self.machine.deliver();
        Ok(())
    }

    /// Proposes what has collected, and does one round of sending and applying. Says whether there
    /// was anything to do, in which case there may be more: call it again, after any inputs that are waiting.
    pub fn flush(&mut self, clock_ms: u64) -> Result<bool> {
        self.sync()?;
        self.machine.set_clock(clock_ms);
        self.follow_role();
        self.propose();
        let was_busy = self.replica.turn(&mut self.machine)?;
        self.follow_role();
        self.machine.deliver();
        let id = self.machine.config.identity.id;
        if self.state().retired.contains(&id) {
            self.removed_at_ms.get_or_insert(clock_ms);
        }
        ensure!(
            self.removed_at_ms.is_none_or(|at_ms| clock_ms < at_ms + LINGER_MS),
            "node {id} was removed from the cluster: its data folder can be deleted"
        );
        Ok(was_busy)
    }

    /// Writes what the last flush left for the disk. The next input or flush would do it, but a driver that calls
    /// this first lets the flush's messages leave, and then starts the disk at once.
    pub fn sync(&mut self) -> Result<()> {
        self.replica.sync(&mut self.machine)?;
        self.follow_role();
        Ok(())
    }

    /// Takes up or lays down the leader's duties, as raft has it.
    fn follow_role(&mut self) {
        let term = self.replica.serving_term();
        if self.machine.tenure.as_ref().map(|tenure| tenure.term) == term {
            return;
        }
        self.machine.resign(self.replica.next_leader());
        if let Some(term) = term {
            tracing::info!(term, "this node now leads");
            let leader = Leader::new(&self.machine.state, self.machine.config.limits, &mut self.random);
            self.machine.take_office(term, leader);
            self.introduce(&self.machine.config.identity.clone());
            self.introduce_absent_founders();
        }
    }

    fn propose(&mut self) {
        let Machine { state, tenure: Some(tenure), clock_ms, .. } = &mut self.machine else { return };
        let Tenure { leader, proposed, reads, proposed_at_ms, read_at_ms, .. } = tenure;
        let is_due = proposed.is_empty()
            || *proposed_at_ms + COLLECT_MS <= *clock_ms
            || leader.out.commands.len() >= WORTHWHILE_COMMANDS;
        if is_due && leader.wants_entry(state) {
            *proposed_at_ms = *clock_ms;
            let commands = std::mem::take(&mut leader.out.commands);
            let batch = Batch { now_ms: leader.now_ms, reached: self.replica.reached(), commands };
            let data = postcard::to_allocvec(&batch).expect("commands hold nothing that postcard refuses");
            let Some(index) = self.replica.propose(data) else { return self.machine.resign(None) };
            proposed.push_back((index, std::mem::take(&mut leader.out.sequels)));
        }
        if (reads.is_empty() || *read_at_ms + COLLECT_MS <= *clock_ms) && !leader.out.reads.is_empty() {
            *read_at_ms = *clock_ms;
            self.last_read = self.last_read.wrapping_add(1);
            reads.insert(self.last_read, std::mem::take(&mut leader.out.reads));
            self.replica.read(self.last_read);
        }
    }
}
