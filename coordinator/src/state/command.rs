//! What goes into the state, and what comes out.

use rescind_proto::{BranchRef, Cause, Context, LockSet, Outcome, Refusal, Stray, Xid, refusal::Code};
use serde::{Deserialize, Serialize};

use super::{DatabaseId, Lease, Member, NodeId, admin};

/// One raft entry: the commands that reached the leader since its last, and its clock.
#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub now_ms: u64,
    /// How far each member is known to hold the committed log.
    pub reached: Vec<(NodeId, u64)>,
    pub commands: Vec<Command>,
}

/// A change to the state. Each is safe to apply twice. The leader has checked every context's tag.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Names a new cluster.
    Found {
        cluster: u64,
    },
    Introduce(NodeId, Member),
    GrantLease(u64, Lease),
    /// Rolls back the lease's open transactions.
    EndLease(u64),
    Register(Registration),
    Commit(Context),
    RollBack(Context, Cause),
    /// Records a database, or a change of its label or writable server.
    Describe {
        database: String,
        label: Option<String>,
        server: Option<String>,
    },
    /// Takes on undo records that another cluster wrote.
    Adopt {
        database: DatabaseId,
        strays: Vec<Stray>,
    },
    /// A role's undo records are deleted, up to this position in its queue.
    Discarded {
        database: DatabaseId,
        role: String,
        through: u64,
    },
    /// All but the oldest `left` of a transaction's branches in this database are undone.
    Undone {
        xid: Xid,
        database: DatabaseId,
        round: u32,
        left: usize,
    },
    Stopped {
        xid: Xid,
        database: DatabaseId,
        round: u32,
        reason: String,
    },
    Admin(admin::Command),
}

/// A branch, or a locking read, with its locks.
#[derive(Serialize, Deserialize)]
pub struct Registration {
    pub context: Context,
    pub database: DatabaseId,
    pub locks: Vec<LockSet>,
    pub branch: Option<BranchRef>,
    /// The service that sent it.
    pub service: String,
}

/// What the sender of a command is told.
#[derive(Debug, PartialEq)]
pub enum Answer {
    Done,
    Outcome(Outcome),
    Refused(Box<Refusal>),
    Admin(Result<(), String>),
}

/// What the leader must act on after a command. Followers drop these.
#[derive(Debug, PartialEq)]
pub enum Effect {
    /// The transaction can take no more locks.
    Decided(Xid),
    /// These keys have lost a holder.
    Freed(DatabaseId, Vec<u64>),
    /// The transaction has branches to undo in this database.
    UndoDue(Xid, DatabaseId),
    /// Every database of a rollback is restored or stopped.
    Settled(Xid),
    LeaseGranted(u64),
    LeaseEnded(u64),
    /// A transaction with a trace id has finished.
    Traced(Xid),
}

/// A refusal with no blocker or outcome.
pub fn refusal(code: Code, message: impl Into<String>) -> Box<Refusal> {
    Box::new(Refusal { code: code.into(), message: message.into(), blocker: None, outcome: None })
}
