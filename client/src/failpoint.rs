//! Named moments at which a test can stall, crash or disturb a service. Needs the `failpoints` feature,
//! without which no trace of them is compiled.
//!
//! ```
//! use rescind::failpoint::{self, Point};
//!
//! // Die with the locks registered and the local transaction still open.
//! let _armed = failpoint::on(Point::BranchRegistered, |_xid| async { std::process::abort() });
//! ```

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::RwLock;
use rescind_proto::Xid;

/// A moment in a transaction's life, in the service that is doing that step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Point {
    /// A branch has changed its rows and written its undo record. The coordinator has not heard of it.
    BranchWritten,
    /// The coordinator has registered a branch, whose local transaction is still open.
    BranchRegistered,
    /// A branch has committed locally.
    BranchCommitted,
    /// The initiator is about to send its commit.
    BeforeCommit,
    /// The commit is decided, and the initiator's caller has not been told.
    AfterCommit,
    /// A service has been handed a rollback or a step's phase two, and has not touched its database.
    UndoReceived,
    /// A rollback has restored the rows, in a local transaction that is still open.
    UndoApplied,
    /// A rollback's local transaction, or a step's phase two, has ended, and the coordinator has not been told.
    UndoFinished,
    /// A step's record is durable, and its try has not begun.
    StepRecorded,
    /// A step's try has ended, and its record does not say so yet.
    StepTried,
    /// A step's confirm or cancel has succeeded, and its record is still there.
    StepHandled,
    /// A relay has claimed a message of this transaction, and has not called its handler.
    MessageClaimed,
    /// The handler has succeeded, and the message is not deleted yet.
    MessageDelivered,
    /// A transaction has taken an idempotency key, and has not begun its work.
    KeyClaimed,
}

type Hook = dyn Fn(Xid) -> BoxFuture<'static, ()> + Send + Sync;

static HOOKS: RwLock<Vec<(Point, Arc<Hook>)>> = RwLock::new(Vec::new());

/// Removes its hook when dropped.
#[must_use = "the hook is removed when this is dropped"]
pub struct Armed(Arc<Hook>);

/// Awaits the hook whenever a transaction in this process reaches the point. Tests that run side by side
/// tell their own transactions by the id.
pub fn on<F>(point: Point, hook: impl Fn(Xid) -> F + Send + Sync + 'static) -> Armed
where
    F: Future<Output = ()> + Send + 'static,
{
    let hook: Arc<Hook> = Arc::new(move |xid| hook(xid).boxed());
    HOOKS.write().push((point, hook.clone()));
    Armed(hook)
}

impl Drop for Armed {
    fn drop(&mut self) {
        HOOKS.write().retain(|(_, hook)| !Arc::ptr_eq(hook, &self.0));
    }
}

pub(crate) async fn reach(point: Point, xid: Option<Xid>) {
    let Some(xid) = xid else { return };
    let hooks: Vec<_> =
        HOOKS.read().iter().filter(|(at, _)| *at == point).map(|(_, hook)| hook.clone()).collect();
    for hook in hooks {
        hook(xid).await;
    }
}
