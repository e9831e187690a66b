//! Phase one of a step: write the record, run the try, and note how it went.
//!
//! No cancel runs while the record says that the try may be running, which it does for twice the timeout.
//! A try that outlasts even that, as in a frozen process, finds its record changed, and is cancelled again.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};

use rescind_proto::{STEP_ROLE, cause};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;
use tracing::Instrument;

use super::{Step, StepId, StepOptions, payload};
use crate::{
    Error, ErrorKind, Rescind,
    branch::Branch,
    context,
    resource::{Attachment, Resource},
    transaction::{self, Member},
    undo::{RecordKey, StepRecord, Store, Tried, handler_id},
};

const RECORD_AGAIN_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Recorder {
    rescind: Rescind,
    store: Arc<Store>,
    pub options: StepOptions,
    pub attachment: Attachment,
}

/// One call, from when its record is durable.
struct Call {
    recorder: Arc<Recorder>,
    member: Arc<Member>,
    key: RecordKey,
    record: StepRecord,
}

impl<I, O, E> Step<I, O, E>
where
    I: Serialize + DeserializeOwned + Send + 'static,
    O: Serialize + DeserializeOwned + Send + 'static,
    E: From<Error> + Send + 'static,
{
    /// Records the step in the global transaction that is in scope, and then runs its try.
    ///
    /// After an error the step is cancelled whatever the decision, so the transaction may go on without it.
    /// Dropping this future dooms the transaction; the try still runs to its end, and is then cancelled.
    pub async fn run(&self, input: I) -> Result<O, E> {
        let (recorder, name) = (self.recorder.clone(), &self.recorder.options.name);
        let running = context::current().ok_or_else(|| recorder.outside())?.start_work()?;
        let (json, input) = payload::store(input, "input", name)?;
        let guard = transaction::Step::new(&running.member, "a step");

        let began = Instant::now();
        let record = StepRecord { id: rand::random(), input: json, tried: recorder.pending() };
        let key = recorder.write(&record).await.inspect_err(|error| running.member.note_error(error))?;

        let (id, attempt) = (StepId(record.id), self.attempt.clone());
        let span = tracing::info_span!("rescind.try", xid = %key.0, step = name, %id);
        let call = Call { recorder, member: running.member.clone(), key, record };
        // A task of its own is outside the transaction, and is not cut short with its caller.
        let work = call.run(began, attempt(id, input)).instrument(span);
        let result = match self.recorder.rescind.link.transactions.spawn(work).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
            Err(_) => return Err(Error::new(ErrorKind::Unavailable, "the runtime is shutting down").into()),
        };
        guard.end(true);
        result
    }
}

impl Call {
    async fn run<O: Serialize + DeserializeOwned, E: From<Error>>(
        mut self,
        began: Instant,
        attempt: BoxFuture<'static, Result<O, E>>,
    ) -> Result<O, E> {
        let recorder = self.recorder.clone();
        let StepOptions { name, timeout } = &recorder.options;
        failpoint!(StepRecorded, self.key.0);
        // If recording was slow, the try would otherwise run on into the time of its cancel.
        if began.elapsed() > *timeout / 2 {
            self.note(recorder.pending()).await?;
        }
        let ended = tokio::time::timeout(*timeout, AssertUnwindSafe(attempt).catch_unwind()).await;
        failpoint!(StepTried, self.key.0);
        let (tried, result) = match ended {
            Ok(Ok(Ok(output))) => match payload::store(output, "output", name) {
                Ok((json, output)) => (Tried::Succeeded { output: json }, Ok(Ok(output))),
                Err(error) => (Tried::Failed, Ok(Err(error.into()))),
            },
            Ok(failed) => (Tried::Failed, failed),
            Err(_) => {
                let message = format!("the try of step {name} did not answer within {timeout:?}");
                let error = Error::new(ErrorKind::StepTimeout, message).with_xid(self.key.0);
                // Its request may still be on its way.
                (Tried::pending_for(*timeout), Ok(Err(error.into())))
            }
        };
        let noted = self.note(tried).await;
        if noted.is_err() {
            let again = context::awaited(recorder.clone().cancel_again(self.record));
            recorder.rescind.link.transactions.spawn(again.in_current_span());
        }
        let result = result.unwrap_or_else(|panic| resume_unwind(panic));
        noted?;
        result
    }

    /// Unless the record certainly has the news, the transaction must not commit.
    async fn note(&mut self, tried: Tried) -> Result<(), Error> {
        let name = &self.recorder.options.name;
        let why = match self.recorder.store.revise_step(self.key, &mut self.record, tried).await {
            Ok(true) => return Ok(()),
            Ok(false) => format!("the try of step {name} was overtaken by its cancel"),
            Err(error) => {
                tracing::warn!(%error, "a step's record could not be updated");
                format!("the record of step {name} could not be updated")
            }
        };
        self.member.doom(cause::Kind::UnfinishedWork, &why);
        Err(Error::rolled_back(self.key.0, &crate::error::new_cause(cause::Kind::UnfinishedWork, &why)))
    }
}

impl Recorder {
    pub fn new(rescind: &Rescind, store: &Arc<Store>, options: StepOptions, attachment: Attachment) -> Self {
        Self { rescind: rescind.clone(), store: store.clone(), options, attachment }
    }

    fn pending(&self) -> Tried {
        Tried::pending_for(2 * self.options.timeout)
    }

    fn outside(&self) -> Error {
        let message = format!(
            "step {} must run inside a global transaction, and none is in scope; \
             use rescind::spawn in place of tokio::spawn, and a JoinLayer on a server",
            self.options.name
        );
        Error::new(ErrorKind::NoTransaction, message)
    }

    /// Writes the record as a branch of the transaction in scope.
    async fn write(&self, record: &StepRecord) -> Result<RecordKey, Error> {
        let (standing, name) = (self.store.standing().await?, &self.options.name);
        let handler = handler_id(&standing.id, name);
        let cluster = self.attachment.ready_on(&handler, STEP_ROLE, &standing.server).await?;
        let branch = Branch::current(&self.rescind, &handler.into())?;
        let branch = branch.ok_or_else(|| self.outside())?;
        Ok(self.store.write_step(branch, (&standing, cluster), name, record).await?)
    }

    /// Has a cancel follow a try that may have come after the first one. The same record, in a transaction that
    /// rolls back, makes that cancel as sure as any other.
    async fn cancel_again(self: Arc<Self>, record: StepRecord) {
        let once = async || {
            let transaction =
                self.rescind.begin(format!("cancel a late try of {}", self.options.name)).await?;
            let record_and_doom = async {
                self.write(&record).await?;
                let member = context::current().ok_or_else(|| self.outside())?;
                member.doom(cause::Kind::Requested, "it only repeats a cancel");
                Ok::<(), Error>(())
            };
            transaction.scope(record_and_doom).await
        };
        while let Err(error) = once().await {
            let closed = tokio::time::timeout(RECORD_AGAIN_AFTER, self.store.closed()).await.is_ok();
            if closed || self.rescind.link.transactions.is_closed() {
                return tracing::error!(%error, "a try may have come after its cancel; check the outside system");
            }
        }
    }
}
