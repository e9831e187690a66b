//! Global transactions: starting, joining, nesting, retrying and asking after them.

mod global;
mod member;
mod options;
mod participant;

use std::{pin::pin, sync::Arc, time::Duration};

use rescind_proto::{AskOutcome, Xid, cause, client_message::Body as Request, outcome::State};
use tokio::task::JoinHandle;
use tracing::Instrument;

pub use self::{
    global::GlobalTransaction,
    options::{Nesting, TransactionOptions},
    participant::{Call, Participant, REPLY_HEADER},
};
pub(crate) use self::{
    member::{Member, Running, Step},
    participant::CLEAN,
};
use crate::{Error, ErrorKind, Rescind, context, protocol::Begin, trace::Trace};

const MAX_NAME_BYTES: usize = 128;
/// Short of the coordinator's limit of a day, since cluster time is only estimated here.
const MAX_TIMEOUT: Duration = Duration::from_secs(23 * 3600);

/// What the coordinator knows of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Not decided yet.
    Open,
    /// All of its writes are kept.
    Committed,
    /// It will not commit, and some rows are still to be restored.
    RollingBack,
    /// None of its writes is left.
    RolledBack,
    /// It will not commit, and some database's rollback waits for an admin.
    Stopped,
    /// It ended too long ago.
    Forgotten,
}

/// An attempt that did not commit.
struct Failed<E> {
    error: E,
    retryable: bool,
}

impl Rescind {
    /// Runs a future as a global transaction. `Ok` commits; `Err`, a panic or a drop rolls back.
    ///
    /// An `Err` comes back once the rows are restored, or after ten seconds. Inside another transaction it
    /// joins that one, which it dooms if it writes and then fails; see [`Nesting`].
    pub async fn transaction<T, E: From<Error>>(
        &self,
        options: impl Into<TransactionOptions>,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let (options, work) = (options.into(), pin!(work));
        match outer_to_join(&options)? {
            Some(outer) => run_joined(outer, work).await,
            None => attempt(self.start(&options, None).await?, work).await.map_err(|failed| failed.error),
        }
    }

    /// Like [`Self::transaction`], but runs the work again if it was rolled back for a deadlock, a lock
    /// conflict or a brief outage, in whichever service that arose. When it joins another transaction it
    /// runs once, and leaves the retry to that one.
    pub async fn retrying<T, E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        options: impl Into<TransactionOptions>,
        mut work: impl FnMut() -> F,
    ) -> Result<T, E> {
        let options = options.into();
        if let Some(outer) = outer_to_join(&options)? {
            return run_joined(outer, work()).await;
        }
        let (mut born_at_ms, mut attempts) = (None, 1);
        loop {
            let transaction = self.start(&options, born_at_ms).await?;
            born_at_ms = Some(transaction.member.context.born_at_ms);
            let work = context::sync_scope(transaction.member.clone(), &mut work);
            match attempt(transaction, work).await {
                Err(failed) if failed.retryable && attempts < options.attempts => {}
                ended => return ended.map_err(|failed| failed.error),
            }
            tracing::debug!(name = options.name, attempts, "running a transaction again");
            let pause_ms = rand::random_range(0..5 << attempts.min(7));
            tokio::time::sleep(Duration::from_millis(pause_ms)).await;
            attempts += 1;
        }
    }

    /// Starts a transaction to be ended by hand. It costs no round trip.
    pub async fn begin(&self, name: impl AsRef<str>) -> Result<GlobalTransaction, Error> {
        self.begin_with(name).await
    }

    /// Like [`Self::begin`], with a timeout of its own. It always starts a new transaction.
    pub async fn begin_with(
        &self,
        options: impl Into<TransactionOptions>,
    ) -> Result<GlobalTransaction, Error> {
        self.start(&options.into(), None).await
    }

    /// Takes part in the transaction whose context a caller sent. A malformed context is refused here, and a
    /// forged or late one at its first write.
    pub fn join(&self, context: impl AsRef<[u8]>) -> Result<Participant, Error> {
        self.join_in(context.as_ref(), None)
    }

    pub(crate) fn join_in(&self, context: &[u8], trace: Option<&Trace>) -> Result<Participant, Error> {
        Ok(Participant::new(Member::new(self.link.clone(), context::decode(context)?), trace))
    }

    /// Asks what became of a transaction, as after [`ErrorKind::Unknown`].
    pub async fn outcome(&self, xid: Xid) -> Result<Outcome, Error> {
        let answer = self.link.request(Request::AskOutcome(AskOutcome { xid: Some(xid) })).await?;
        Ok(match global::outcome_in(answer, xid)?.state() {
            State::Open => Outcome::Open,
            State::Committed => Outcome::Committed,
            State::RollingBack => Outcome::RollingBack,
            State::RolledBack | State::Unused => Outcome::RolledBack,
            State::Stopped => Outcome::Stopped,
            State::Forgotten => Outcome::Forgotten,
        })
    }

    async fn start(
        &self,
        options: &TransactionOptions,
        born_at_ms: Option<u64>,
    ) -> Result<GlobalTransaction, Error> {
        if options.name.len() > MAX_NAME_BYTES {
            let message = format!("a transaction's name holds at most {MAX_NAME_BYTES} bytes");
            return Err(Error::new(ErrorKind::Config, message));
        }
        let timeout = options.timeout.unwrap_or(self.link.waits.transaction);
        if timeout > MAX_TIMEOUT {
            return Err(Error::new(ErrorKind::Config, "a transaction's timeout is at most 23 hours"));
        }
        let trace = options.trace.clone().or_else(Trace::current);
        let trace_id = trace.as_ref().map_or(&[][..], |trace| &trace.id);
        let begin =
            Begin { name: &options.name, timeout, born_at_ms, outer: context::current_xid(), trace_id };
        let member = Member::new(self.link.clone(), self.link.begin(&begin).await?);
        Ok(GlobalTransaction::new(member, trace.as_ref()))
    }
}

fn outer_to_join(options: &TransactionOptions) -> Result<Option<Arc<Member>>, Error> {
    match (options.nesting, context::current()) {
        (Nesting::New, _) => Ok(None),
        (Nesting::Require, None) => {
            let message =
                format!("{:?} must run inside a global transaction, and none is in scope", options.name);
            Err(Error::new(ErrorKind::NoTransaction, message))
        }
        (_, outer) => Ok(outer),
    }
}

async fn run_joined<T, E: From<Error>>(
    outer: Arc<Member>,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let running = outer.start_work()?;
    let step = Step::new(&running.member, "a nested transaction");
    let result = work.await;
    step.end(result.is_ok());
    result
}

async fn attempt<T, E: From<Error>>(
    mut transaction: GlobalTransaction,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, Failed<E>> {
    match transaction.scope(work).await {
        Ok(value) => match transaction.commit().await {
            Ok(()) => Ok(value),
            Err(error) => Err(Failed { retryable: error.is_retryable(), error: error.into() }),
        },
        Err(error) => {
            let outcome = transaction.undo(cause::Kind::Requested, global::UNDO_WAIT).await;
            let retryable = outcome.is_ok_and(|outcome| {
                outcome.state() != State::Stopped
                    && outcome.cause.is_some_and(|cause| cause.kind().is_retryable())
            });
            Err(Failed { error, retryable })
        }
    }
}

/// Binds a future to the transaction in scope, so that it can run on another task, as in a `JoinSet`.
///
/// The transaction can't commit before the future ends, and is doomed if the future writes and then panics
/// or is dropped.
pub fn carry<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let member = context::current();
    // If the transaction is over, the future's first write says so.
    let running = member.clone().and_then(|member| member.start_work().ok());
    let counted = async move {
        let running = running;
        let step = running.as_ref().map(|running| Step::new(&running.member, "a spawned task"));
        let output = future.await;
        step.into_iter().for_each(|step| step.end(true));
        output
    };
    context::scope(member, counted).in_current_span()
}

/// [`tokio::spawn`] for a task that stays in the transaction in scope; see [`carry`].
pub fn spawn<F: Future<Output: Send + 'static> + Send + 'static>(future: F) -> JoinHandle<F::Output> {
    tokio::spawn(carry(future))
}
