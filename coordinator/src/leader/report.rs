//! What only the leader knows, in a form for people.

use rescind_proto::{LockMode, Xid};

use crate::state::{DatabaseId, Key};

/// A request that waits in lock queues.
pub struct WaitReport {
    /// Absent for a write outside any global transaction.
    pub xid: Option<Xid>,
    pub name: String,
    pub service: String,
    /// One of the keys that it lacks.
    pub key: Key,
    pub mode: LockMode,
    pub table: String,
    /// A row value. May be empty.
    pub label: String,
    pub missing_keys: usize,
    /// How many are ahead of it in that key's queue.
    pub position: usize,
    pub since_ms: u64,
    /// Transactions that hold or have reserved that key.
    pub blockers: Vec<Xid>,
}

/// How often a key was waited for under this leader.
#[derive(Clone)]
pub struct Contention {
    pub table: String,
    /// A row value. May be empty.
    pub label: String,
    pub waits: u64,
}

/// A stream that offers to work on a database.
pub struct AttachmentReport {
    pub database: DatabaseId,
    pub service: String,
    pub role: String,
    pub server: String,
    /// Whether it reaches the database's writable server, and so gets work.
    pub serves: bool,
}

/// How a database's rollback is going.
#[derive(Clone, Default)]
pub struct UndoProgress {
    pub failures: u32,
    pub last_error: Option<String>,
    /// Cluster time. Absent unless it is backing off.
    pub retry_at_ms: Option<u64>,
    /// Whether a service is working on it now.
    pub running: bool,
}

/// Counts since this node last became the leader.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub lock_waits: u64,
    pub lock_timeouts: u64,
    pub deadlocks: u64,
    /// New transactions refused as overload.
    pub shed: u64,
    /// Phase-two jobs that failed and will be tried again.
    pub work_failures: u64,
}
