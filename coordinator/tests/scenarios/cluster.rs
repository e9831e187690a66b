//! Three nodes in one thread, with a perfect network and disks that keep nothing.

use std::{
    cell::RefCell,
    collections::{BTreeSet, VecDeque},
    rc::Rc,
    sync::Arc,
};

use raft::prelude::{Entry, HardState, Snapshot};
use rescind_coordinator::{
    leader::SessionId,
    node::{Config, Envelope, Identity, Input, Limits, Network, Node, TICK_MS},
    raft::{Disk, Stored, founding},
    state::{Member, State},
};
use rescind_proto::ServerMessage;

pub struct NoDisk;

impl Disk for NoDisk {
    fn append(&mut self, _: &[Entry], _: &HardState) -> anyhow::Result<()> {
        Ok(())
    }

    fn save_snapshot(&mut self, _: &Snapshot, _: &HardState, _: Option<u64>) -> anyhow::Result<()> {
        Ok(())
    }
}

#[derive(Default)]
pub struct Traffic {
    peers: VecDeque<Envelope>,
    /// With no message where a stream was closed.
    pub sessions: Vec<(SessionId, Option<ServerMessage>)>,
    closed: BTreeSet<SessionId>,
}

#[derive(Clone, Default)]
pub struct Wires(pub Rc<RefCell<Traffic>>);

impl Network for Wires {
    fn to_peer(&mut self, _: &str, envelope: Envelope) -> bool {
        self.0.borrow_mut().peers.push_back(envelope);
        true
    }

    fn to_session(&mut self, session: SessionId, message: ServerMessage) {
        self.0.borrow_mut().sessions.push((session, Some(message)));
    }

    fn close(&mut self, session: SessionId) {
        let mut traffic = self.0.borrow_mut();
        if traffic.closed.insert(session) {
            traffic.sessions.push((session, None));
        }
    }
}

pub struct Cluster {
    pub nodes: Vec<Node<NoDisk, Wires>>,
    pub wires: Wires,
    /// The node that clients talk to.
    pub leader: usize,
    pub cut_off: Option<usize>,
    /// It sends, but receives nothing.
    pub deaf: Option<usize>,
    /// How many messages with entries each node has received.
    pub appends: [usize; 3],
    clock_ms: u64,
}

pub fn identity(id: u64) -> Arc<Identity> {
    Arc::new(Identity {
        id,
        member: Member { address: format!("node{id}:1"), folder: id, ..Member::default() },
    })
}

impl Cluster {
    pub fn start(limits: Limits, state: &State, seed: u8) -> Self {
        let mut cluster = Self::on(limits, || founding(1..=3, state.encode()), seed);
        cluster.await_leader();
        cluster
    }

    /// Every node starts from what `stored` gives, with no leader yet.
    pub fn on(limits: Limits, stored: impl Fn() -> Stored, seed: u8) -> Self {
        let wires = Wires::default();
        let node = |id| {
            let peers = (1..=3).map(|id| (id, identity(id).member.address.clone())).collect();
            let config = Config { identity: (*identity(id)).clone(), peers, limits };
            Node::new(config, NoDisk, stored(), wires.clone(), [seed + id as u8; 32]).unwrap()
        };
        Self {
            nodes: (1..=3).map(node).collect(),
            wires,
            leader: 0,
            cut_off: None,
            deaf: None,
            appends: [0; 3],
            clock_ms: 0,
        }
    }

    pub fn state(&self) -> &State {
        self.nodes[self.leader].state()
    }

    pub fn await_leader(&mut self) {
        for _ in 0..1000 {
            self.tick();
            if let Some(leader) =
                (0..3).find(|&node| Some(node) != self.cut_off && self.nodes[node].is_serving())
            {
                self.leader = leader;
                return;
            }
        }
        panic!("no leader was elected");
    }

    pub fn give(&mut self, node: usize, input: Input) -> anyhow::Result<()> {
        self.nodes[node].handle(input, self.clock_ms)
    }

    pub fn tick(&mut self) {
        self.clock_ms += TICK_MS;
        (0..3).for_each(|node| self.give(node, Input::Tick).unwrap());
        self.settle();
    }

    pub fn settle(&mut self) {
        loop {
            for node in &mut self.nodes {
                while node.flush(self.clock_ms).unwrap() {}
            }
            let envelopes = std::mem::take(&mut self.wires.0.borrow_mut().peers);
            if envelopes.is_empty() {
                return;
            }
            for envelope in envelopes {
                let [from, to] = [envelope.message.from, envelope.message.to].map(|id| id as usize - 1);
                if self.cut_off.is_none_or(|node| node != from && node != to) && self.deaf != Some(to) {
                    self.appends[to] += usize::from(!envelope.message.entries.is_empty());
                    self.give(to, Input::Peer(Box::new(envelope))).unwrap();
                }
            }
        }
    }

    /// Every replica holds the same state, and a snapshot of it holds the same locks and deadlines.
    pub fn assert_agreement(&mut self) {
        self.cut_off = None;
        let agrees = |cluster: &Self| {
            cluster.nodes.iter().all(|node| node.state().encode() == cluster.state().encode())
        };
        let mut ticks = 0..200;
        while !agrees(self) {
            ticks.next().expect("the replicas come to agree");
            self.tick();
        }
        let copy = State::decode(&self.state().encode()).unwrap();
        assert_eq!(copy.locks.key_count(), self.state().locks.key_count());
        assert_eq!(copy.next_deadline_at_ms(), self.state().next_deadline_at_ms());
    }
}
