//! What passes between a node and its driver.

use std::{collections::BTreeMap, sync::Arc};

use ::raft::prelude::Message;
use rescind_proto::{ClientMessage, Inspection, ServerMessage, Xid};

use crate::{
    leader::{Leader, SessionId},
    raft::Status,
    state::{DatabaseId, Member, NodeId, State, Transaction, admin},
};

/// How often the driver sends [`Input::Tick`]. Ticks that a stall has missed are not made up.
pub const TICK_MS: u64 = 50;

/// What a node is told at its start.
#[derive(Clone)]
pub struct Config {
    pub identity: Identity,
    /// Addresses that take precedence over those in the state.
    pub peers: BTreeMap<NodeId, String>,
    pub limits: Limits,
}

/// Who a node says that it is.
#[derive(Clone, Debug)]
pub struct Identity {
    pub id: NodeId,
    pub member: Member,
}

/// Times and sizes that an operator may set.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How long a silent leader is waited for: this, and up to a quarter more.
    pub election_ms: u64,
    /// How long a silent client keeps its lease and its stream.
    pub lease_ms: u64,
    /// How much log there is between snapshots, unless the last snapshot was larger.
    pub snapshot_bytes: u64,
    /// New transactions are shed while this many are unfinished.
    pub transactions: usize,
    /// New transactions are shed while this many keys are locked.
    pub locks: usize,
    /// New transactions are shed while this many commands wait for the log.
    pub backlog: usize,
    /// New transactions are shed beyond this many in a second.
    pub rate: Option<u64>,
    pub leases: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            election_ms: 1000,
            lease_ms: 7000,
            snapshot_bytes: 16 << 20,
            transactions: 500_000,
            locks: 10_000_000,
            backlog: 20_000,
            rate: None,
            leases: 50_000,
        }
    }
}

/// Something that has happened to a node.
pub enum Input {
    Tick,
    /// From a service's stream. A stream's number is never used again.
    Request(SessionId, Box<ClientMessage>),
    Closed(SessionId),
    Peer(Box<Envelope>),
    /// The connection from this peer has broken.
    PeerLost(NodeId),
    Administer(admin::Command, Reply<()>),
    Inspect(Xid, DatabaseId, Reply<Inspection>),
    Change(Change, Reply<()>),
    Backup(Reply<Vec<u8>>),
}

/// A raft message, with what tells a stranger from a member.
#[derive(Clone, Debug)]
pub struct Envelope {
    pub from: Arc<Identity>,
    /// 0 if the sender does not know its cluster yet.
    pub cluster: u64,
    /// The data folder that the sender knows the receiver by, or 0.
    pub to_folder: u64,
    /// How far the sender knows the receiver to have held the log.
    pub to_reached: u64,
    pub message: Message,
}

/// Where a node's messages go. No call may block.
pub trait Network {
    /// Says whether the message was taken. It may still be lost, repeated or overtaken.
    fn to_peer(&mut self, address: &str, envelope: Envelope) -> bool;

    /// In order. A stream that loses a message must end, and be reported as [`Input::Closed`].
    fn to_session(&mut self, session: SessionId, message: ServerMessage);

    /// Ends a stream once what was sent on it is delivered.
    fn close(&mut self, session: SessionId);

    /// Tells whoever collects traces of a transaction that has just finished.
    fn trace(&mut self, _state: &State, _transaction: &Transaction) {}
}

/// A change to the cluster.
#[derive(Clone, Debug)]
pub enum Change {
    /// Adds a running node, which is given its vote once it has caught up. Answered then.
    Add {
        id: NodeId,
        address: String,
    },
    Remove(NodeId),
    /// To this node, or to whichever is furthest along.
    MoveLeader(Option<NodeId>),
}

/// Where an admin's answer goes. One that is dropped means [`Failure::Unknown`].
pub type Reply<T> = tokio::sync::oneshot::Sender<Result<T, Failure>>;

/// Why an admin's request was not carried out.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("this node is not the leader")]
    NotLeader,
    #[error("the leader changed before the result was known; look before trying again")]
    Unknown,
    #[error("{0}")]
    Refused(String),
    #[error("this node has stopped")]
    Stopped,
}

/// A node as it stands, for admins.
pub struct View<'a> {
    pub id: NodeId,
    pub state: &'a State,
    /// Cluster time.
    pub now_ms: u64,
    /// Present on the node that serves.
    pub leader: Option<&'a Leader>,
    pub raft: Status,
}

impl View<'_> {
    /// Where the leader answers admins, if that is known.
    pub fn leader_http_address(&self) -> Option<&str> {
        let address = &self.state.members.get(&self.raft.leader?)?.http_address;
        Some(address.as_str()).filter(|address| !address.is_empty())
    }
}
