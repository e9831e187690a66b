//! Commit or roll back plain SQL across services and databases as one.
//!
//! Wrap each sqlx pool, and run the work inside [`Rescind::transaction`]. Each local transaction commits at
//! once, together with an undo record. A replicated coordinator holds the global row locks and the decision:
//! a commit discards the undo records, and a rollback runs them.

// Some of what stands above the dialects serves only one of them.
#![cfg_attr(not(all(feature = "postgres", feature = "mysql", feature = "sqlite")), allow(unused))]

/// Reaches a named failure point, given a transaction's id or an `Option` of one.
macro_rules! failpoint {
    ($point:ident, $xid:expr) => {
        #[cfg(feature = "failpoints")]
        $crate::failpoint::reach($crate::failpoint::Point::$point, $xid.into()).await;
    };
}

mod branch;
mod capture;
mod config;
mod context;
mod dialect;
mod error;
#[cfg(feature = "failpoints")]
pub mod failpoint;
mod idempotency;
mod layer;
mod link;
mod outbox;
mod own_table;
mod pool;
#[doc(hidden)]
pub mod protocol;
mod resource;
mod schema;
mod sql;
mod step;
mod trace;
mod transaction;
mod undo;

use std::fmt;

pub use config::Builder;
pub use context::{CONTEXT_HEADER, current_xid, outside};
pub use dialect::Database;
pub use error::{Error, ErrorKind};
pub use idempotency::IdempotencyKey;
#[cfg(feature = "reqwest")]
pub use layer::{HttpClient, HttpError};
pub use layer::{Join, JoinLayer, Propagate, PropagateLayer};
pub use outbox::{Delivery, GivenUp, Message, Outbox, Relay, RunningRelay, TopicCounts};
pub use pool::*;
pub use rescind_proto::Xid;
pub use schema::{Finding, check};
pub use step::{Step, StepId, StepOf, StepOptions, Tcc};
pub use transaction::{
    Call, GlobalTransaction, Nesting, Outcome, Participant, REPLY_HEADER, TransactionOptions, carry, spawn,
};
pub use undo::setup_sql;

/// A service's handle to the coordinator. Clones are cheap, and share one connection.
#[derive(Clone)]
pub struct Rescind {
    link: link::Link,
}

impl Rescind {
    /// Takes the nodes' addresses, as in `"10.0.0.1:7450,10.0.0.2:7450"`, and the token and TLS settings from
    /// `RESCIND_*` variables. It connects on first use, so a service may start before the coordinator.
    pub fn new(addresses: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(addresses).build()
    }

    /// Like [`Self::new`], with settings of your own.
    pub fn builder(addresses: impl AsRef<str>) -> Builder {
        Builder::new(addresses.as_ref())
    }

    /// Begins no more transactions, lets the open ones end, finishes this service's phase-two work, and
    /// disconnects, all within [`Builder::shutdown_wait`]. Call it before closing the pools.
    pub async fn shutdown(&self) {
        self.link.shutdown().await;
    }
}

impl fmt::Debug for Rescind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rescind").finish_non_exhaustive()
    }
}
