//! The replicated state: leases, transactions, locks and databases.
//!
//! Commands go in and effects come out. There is no I/O, clock or randomness here, and nothing iterates
//! over a hash map, so every replica that applies the same log holds the same state. A command that
//! cannot be carried out is answered with a refusal; it is never an error of the node.
//!
//! Queues, reservations and retries are left out: they belong to the leader, and are lost with it.

pub mod admin;
mod command;
mod database;
mod decide;
mod inherit;
mod lock_table;
mod outcomes;
mod totals;
mod transaction;
mod undo;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub use command::{Answer, Batch, Command, Effect, Registration, refusal};
pub use database::{Database, DatabaseId, Databases, Discards};
pub use lock_table::{Key, LockTable};
pub use outcomes::RETENTION_MS;
use rescind_proto::{Cause, Xid, cause::Kind};
use serde::{Deserialize, Serialize};
pub use totals::{DURATION_BOUNDS_MS, Totals};
pub use transaction::{Branch, Part, Resolution, Status, Transaction};

/// A node's number within its cluster.
pub type NodeId = u64;

/// How many committed transactions, and how many rolled back, are kept whole for people to look at.
pub const RECENT_TRANSACTIONS: usize = 1000;

/// Everything that the cluster agrees on. Fields that are not serialized are indexes of the others.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// Random, and 0 until the first leader has chosen it.
    pub cluster: u64,
    /// Cluster time.
    pub now_ms: u64,
    pub members: BTreeMap<NodeId, Member>,
    /// Ids that were removed, which no node may use again.
    pub retired: BTreeSet<NodeId>,
    /// How far each member has held the log. One that holds less has been put back from a copy.
    pub reached: BTreeMap<NodeId, u64>,
    pub leases: BTreeMap<u64, Lease>,
    pub databases: Databases,
    /// Those that are undecided, or have rows still to restore.
    pub transactions: BTreeMap<Xid, Box<Transaction>>,
    /// Oldest first, without their lock keys.
    pub recently_committed: VecDeque<Box<Transaction>>,
    /// Oldest first, without their lock keys.
    pub recently_rolled_back: VecDeque<Box<Transaction>>,
    pub totals: Totals,
    pub audit: admin::Audit,
    outcomes: outcomes::Outcomes,
    #[serde(skip)]
    pub locks: LockTable<Xid>,
    /// Of the open transactions.
    #[serde(skip)]
    deadlines: BTreeSet<(u64, Xid)>,
}

/// What the cluster knows of one of its nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// Where services and peers reach it.
    pub address: String,
    /// Where admins reach it. Empty until the node has been heard from.
    pub http_address: String,
    /// The random id of its data folder, which tells a wiped node from the real one. 0 until heard from.
    pub folder: u64,
}

/// A client's right to mint transaction ids.
#[derive(Serialize, Deserialize)]
pub struct Lease {
    pub service: String,
    pub(crate) secret: [u8; 32],
}

impl State {
    /// The state as a snapshot holds it.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("the state holds nothing that postcard refuses")
    }

    /// Reads a snapshot, and rebuilds the indexes.
    pub fn decode(bytes: &[u8]) -> Result<Self, postcard::Error> {
        let mut state: Self = postcard::from_bytes(bytes)?;
        for (&xid, transaction) in &state.transactions {
            if transaction.status == Status::Open {
                state.deadlines.insert((xid.deadline_at_ms, xid));
            }
            for part in &transaction.parts {
                for (key, mode) in Key::each(part.database, &part.locks) {
                    state.locks.take(key, xid, mode);
                }
            }
        }
        Ok(state)
    }

    /// Moves cluster time forward, and rolls back what has passed its deadline.
    pub fn advance(&mut self, now_ms: u64, effects: &mut Vec<Effect>) {
        self.now_ms = self.now_ms.max(now_ms);
        while let Some(&(deadline_at_ms, xid)) = self.deadlines.first()
            && deadline_at_ms <= self.now_ms
        {
            self.roll_back(xid, cause(Kind::Deadline, "it was still open at its deadline"), effects);
        }
        self.outcomes.forget(self.now_ms);
    }

    pub(crate) fn note_reached(&mut self, reached: &[(NodeId, u64)]) {
        for &(id, index) in reached.iter().filter(|(id, _)| !self.retired.contains(id)) {
            let known = self.reached.entry(id).or_default();
            *known = index.max(*known);
        }
    }

    /// When an open transaction next runs out of time.
    pub fn next_deadline_at_ms(&self) -> Option<u64> {
        self.deadlines.first().map(|&(deadline_at_ms, _)| deadline_at_ms)
    }

    /// Carries out one command.
    pub fn apply(&mut self, command: Command, effects: &mut Vec<Effect>) -> Answer {
        match command {
            Command::Register(registration) => return self.register(registration),
            Command::Commit(context) => return self.decide(context, None, effects),
            Command::RollBack(context, cause) => return self.decide(context, Some(cause), effects),
            Command::Admin(command) => return Answer::Admin(admin::apply(self, command, effects)),
            Command::Found { cluster } if self.cluster == 0 => self.cluster = cluster,
            Command::Found { .. } => {}
            Command::Introduce(id, member) => self.introduce(id, member),
            Command::GrantLease(id, lease) => {
                self.leases.entry(id).or_insert(lease);
                effects.push(Effect::LeaseGranted(id));
            }
            Command::EndLease(id) => self.end_lease(id, effects),
            Command::Describe { database, label, server } => {
                self.databases.describe(&database, label, server)
            }
            Command::Adopt { database, strays } => self.adopt(database, strays, effects),
            Command::Discarded { database, role, through } => {
                self.databases[database].discarded(&role, through)
            }
            Command::Undone { xid, database, round, left } => {
                self.undone(xid, database, round, left, effects)
            }
            Command::Stopped { xid, database, round, reason } => {
                self.stop(xid, database, round, reason, effects)
            }
        }
        Answer::Done
    }

    /// An unfinished or recent transaction.
    pub fn find(&self, xid: Xid) -> Option<&Transaction> {
        let rings = [&self.recently_committed, &self.recently_rolled_back];
        let at_age = |age| rings.into_iter().filter_map(move |ring| ring.iter().nth_back(age));
        let mut recent = (0..RECENT_TRANSACTIONS).flat_map(at_age);
        self.transactions.get(&xid).or_else(|| recent.find(|found| found.xid() == xid)).map(Box::as_ref)
    }

    fn introduce(&mut self, id: NodeId, member: Member) {
        let known_folder = self.members.get(&id).map_or(0, |known| known.folder);
        if !self.retired.contains(&id) && [0, member.folder].contains(&known_folder) {
            self.members.insert(id, member);
        }
    }

    fn end_lease(&mut self, lease: u64, effects: &mut Vec<Effect>) {
        if self.leases.remove(&lease).is_none() {
            return;
        }
        self.outcomes.note_lapse(lease, self.now_ms);
        let minted = self.transactions.range(Xid { lease, ..Xid::default() }..);
        let minted: Vec<Xid> = minted.map(|(&xid, _)| xid).take_while(|xid| xid.lease == lease).collect();
        for xid in minted {
            self.roll_back(xid, cause(Kind::LeaseLapsed, "the service that began it went away"), effects);
        }
        effects.push(Effect::LeaseEnded(lease));
    }
}

/// Why a transaction rolls back.
pub fn cause(kind: Kind, detail: impl Into<String>) -> Cause {
    Cause { kind: kind.into(), detail: detail.into() }
}
