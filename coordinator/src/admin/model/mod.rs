//! What the JSON API takes and gives. The CLI reads the same types; `dashboard/model.d.ts` mirrors them.

mod requests;

use clap::ValueEnum;
pub use requests::*;
use serde::{Deserialize, Serialize};

/// An enum's name in the API, with spaces.
pub fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or("-").replace('_', " ")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Admin,
    /// Changes nothing, and sees no row values.
    Viewer,
}

#[derive(Serialize, Deserialize)]
pub struct Session {
    pub role: Role,
    pub node: u64,
    pub version: String,
}

/// Part of a list that is `total` long.
#[derive(Serialize, Deserialize)]
pub struct Page<T> {
    pub total: usize,
    pub items: Vec<T>,
}

impl<T> From<Vec<T>> for Page<T> {
    fn from(items: Vec<T>) -> Self {
        Self { total: items.len(), items }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Cluster {
    pub id: Option<String>,
    pub leader: Option<u64>,
    pub answered_by: u64,
    pub nodes: Vec<Node>,
}

#[derive(Serialize, Deserialize)]
pub struct Node {
    pub id: u64,
    pub address: String,
    pub role: NodeRole,
    /// Only the leader knows this, and the lag.
    pub reachable: Option<bool>,
    /// In log entries.
    pub lag: Option<u64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeRole {
    Leader,
    Follower,
    Learner,
    Unknown,
}

#[derive(Serialize, Deserialize)]
pub struct Overview {
    pub counts: Counts,
    pub attention: Page<Concern>,
    pub sample_ms: u64,
    /// Oldest first. Absent for a time when this node was down or behind.
    pub samples: Vec<Option<Sample>>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Counts {
    pub open: usize,
    pub rolling_back: usize,
    pub stopped: usize,
    pub in_doubt: usize,
    pub locks: usize,
    pub waiters: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sample {
    pub committed: u64,
    pub rolled_back: u64,
    pub p50_ms: Option<u64>,
    pub p99_ms: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Concern {
    pub kind: ConcernKind,
    pub transaction: Summary,
    pub detail: String,
}

/// Worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConcernKind {
    Stopped,
    InDoubt,
    NoService,
    Retrying,
    LongOpen,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DatabaseName {
    pub id: String,
    pub label: String,
}

impl DatabaseName {
    pub fn is_called(&self, id_or_label: &str) -> bool {
        self.id == id_or_label || self.label == id_or_label
    }
}

#[derive(Serialize, Deserialize)]
pub struct Database {
    #[serde(flatten)]
    pub name: DatabaseName,
    pub services: Vec<Service>,
    pub transactions: usize,
    pub locks: usize,
    pub awaiting_undo: usize,
    /// It holds undo records from another cluster, and takes no writes.
    pub unsettled: bool,
}

impl Database {
    pub fn is_served(&self) -> bool {
        self.services.iter().any(|service| service.writable)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    pub role: String,
    pub writable: bool,
    pub instances: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Open,
    #[value(alias = "rolling_back")]
    RollingBack,
    Stopped,
    /// Another cluster began it, and its decision is not known.
    #[value(alias = "in_doubt")]
    InDoubt,
    Committed,
    #[value(alias = "rolled_back")]
    RolledBack,
}

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub xid: String,
    pub name: String,
    pub service: String,
    pub state: State,
    pub age_ms: u64,
    /// Once it has finished.
    pub duration_ms: Option<u64>,
    pub databases: Vec<DatabaseName>,
    pub branches: usize,
    pub locks: usize,
    /// Whether it is queued for a lock.
    pub waiting: bool,
    /// How many are queued for its locks.
    pub blocking: usize,
    pub cause: Option<Cause>,
}

#[derive(Serialize, Deserialize)]
pub struct Cause {
    pub kind: String,
    pub detail: String,
}

#[derive(Serialize, Deserialize)]
pub struct Transaction {
    #[serde(flatten)]
    pub summary: Summary,
    pub trace_id: Option<String>,
    pub deadline_in_ms: Option<u64>,
    pub timeline: Vec<Event>,
    pub parts: Vec<Part>,
    /// Its first locks, those with a queue before the others.
    pub held: Vec<Lock>,
    pub waits_for: Vec<Wait>,
    pub blocks: Vec<Wait>,
    pub audit: Vec<AuditEntry>,
}

impl Transaction {
    /// The databases in which it waits for an admin: all of them, or those with this id or label.
    pub fn awaiting_admin(&self, only: Option<&str>) -> impl Iterator<Item = &DatabaseName> {
        let parts =
            self.parts.iter().filter(|part| matches!(part.state, PartState::Stopped | PartState::InDoubt));
        parts
            .map(|part| &part.database)
            .filter(move |database| only.is_none_or(|name| database.is_called(name)))
    }

    pub fn nothing_to_resolve(&self, only: Option<&str>) -> String {
        let place = only.map(|name| format!(" in {name}")).unwrap_or_default();
        format!(
            "transaction {} is {}, and has nothing to resolve{place}",
            self.summary.xid,
            word(self.summary.state)
        )
    }
}

#[derive(Serialize, Deserialize)]
pub struct Event {
    pub kind: EventKind,
    pub after_ms: u64,
    pub detail: String,
}

/// In the order in which they happen.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Began,
    Branch,
    Committed,
    Confirmed,
    RollbackDecided,
    Undone,
    RolledBack,
}

/// How a transaction stands in one database.
#[derive(Serialize, Deserialize)]
pub struct Part {
    pub database: DatabaseName,
    /// Whether `database` stands for a step's handler.
    pub step: bool,
    pub state: PartState,
    pub attempts: u32,
    pub last_error: Option<String>,
    pub next_retry_in_ms: Option<u64>,
    pub stop_reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartState {
    Undecided,
    InDoubt,
    Committed,
    Undoing,
    Confirming,
    /// A step whose turn comes after a newer one's.
    Waiting,
    NoService,
    Stopped,
    /// Restored, or abandoned by an admin.
    Finished,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    pub database: DatabaseName,
    pub table: String,
    /// The lock's hash. Like the label it is kept from viewers, since a small key can be guessed from it.
    pub key: Option<String>,
    pub label: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Party {
    /// Absent for a write outside any global transaction.
    pub xid: Option<String>,
    pub name: String,
    pub state: Option<State>,
}

#[derive(Serialize, Deserialize)]
pub struct Claim {
    #[serde(flatten)]
    pub party: Party,
    pub mode: String,
    pub waited_ms: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Lock {
    #[serde(flatten)]
    pub row: Row,
    pub holders: Vec<Claim>,
    pub queue: Vec<Claim>,
}

#[derive(Serialize, Deserialize)]
pub struct Wait {
    #[serde(flatten)]
    pub row: Row,
    pub other: Party,
    pub waited_ms: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Contended {
    #[serde(flatten)]
    pub row: Row,
    /// Since this node became the leader.
    pub waits: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Locks {
    #[serde(flatten)]
    pub page: Page<Lock>,
    pub contended: Vec<Contended>,
}

/// What a rollback would meet in one database, read through a service just now.
#[derive(Serialize, Deserialize)]
pub struct Undo {
    pub database: DatabaseName,
    /// Why it could not be read.
    pub error: Option<String>,
    pub total: u64,
    pub conflicts: u64,
    pub fingerprint: String,
    pub statements: Vec<Inverse>,
}

#[derive(Serialize, Deserialize)]
pub struct Inverse {
    pub table: String,
    pub key: String,
    pub sql: String,
    pub conflict: Option<String>,
    pub existed_before: bool,
    pub existed_after: bool,
    pub exists_now: bool,
    pub columns: Vec<Column>,
}

#[derive(Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub before: Option<String>,
    pub after: Option<String>,
    pub current: Option<String>,
    pub conflicts: bool,
}

#[derive(Serialize, Deserialize)]
pub struct AuditEntry {
    pub number: u64,
    pub at_unix_ms: u64,
    pub action: String,
    pub xid: Option<String>,
    pub subject: String,
    pub by: String,
    pub reason: String,
}
