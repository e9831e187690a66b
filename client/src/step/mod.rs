//! Steps that are not SQL: try, confirm and cancel, and the shorter form with only a compensation.
//!
//! A step is a branch whose undo record names a handler. Each handler is attached to the coordinator as a
//! database of its own, so its work goes only to services that have it, and never queues behind another's.

mod attempt;
mod finish;
mod payload;

use std::{fmt, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use serde::{Serialize, de::DeserializeOwned};

use self::{
    attempt::Recorder,
    finish::{Accepted, Finisher},
};
use crate::{Error, ErrorKind, Rescind, undo::Store};

const MAX_NAME_BYTES: usize = 64;
/// Short of the minute after which the coordinator gives a job to another service.
const MAX_TIMEOUT: Duration = Duration::from_secs(50);

/// Work in an outside system that is tried inside a global transaction, and confirmed or cancelled after it.
/// Register it with [`Pool::tcc`](crate::Pool::tcc).
///
/// Every try ends in `confirm` or in `cancel`, never both. That call may be repeated, on any service that has
/// the handler, so pass the id to the outside system as its idempotency key. All three methods run outside
/// the global transaction.
pub trait Tcc: Send + Sync + 'static {
    /// Stored as at most 64 KiB of JSON before the try runs.
    type Input: Serialize + DeserializeOwned + Send + 'static;
    /// What the try gives back. Stored like the input.
    type Output: Serialize + DeserializeOwned + Send + 'static;
    /// The text of a failed `confirm` or `cancel` is shown in the dashboard, so keep secrets out of it.
    type Error: From<Error> + fmt::Display + Send + 'static;

    /// The try: reserves whatever `confirm` will need.
    fn attempt(
        &self,
        id: StepId,
        input: Self::Input,
    ) -> impl Future<Output = Result<Self::Output, Self::Error>> + Send;

    /// Called, until it succeeds, if the try succeeded and the transaction committed.
    fn confirm(
        &self,
        id: StepId,
        input: Self::Input,
        output: Self::Output,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Called, until it succeeds, in every other case. With no output, the try failed, was cut short or never
    /// began: undo whatever the outside system has under the id, and succeed if it has nothing.
    fn cancel(
        &self,
        id: StepId,
        input: Self::Input,
        output: Option<Self::Output>,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

/// Names one call of a step, and is the same in its try, confirm and cancel. It prints as 32 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StepId(pub(crate) u128);

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl fmt::Debug for StepId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StepId({self})")
    }
}

/// A handler's name and settings. A name alone converts into this.
#[derive(Clone, Debug)]
#[must_use]
pub struct StepOptions {
    name: String,
    timeout: Duration,
}

impl StepOptions {
    /// Records find their handler by the name: up to 64 ASCII letters, digits, `_`, `-` and `.`.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), timeout: Duration::from_secs(10) }
    }

    /// How long a try, a confirm or a cancel may run. Default: 10 seconds; at most 50.
    /// A try that never answers is cancelled twice this long after it began.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    fn validate(&self) -> Result<(), Error> {
        let Self { name, timeout } = self;
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        let message = if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            format!("a step's name is 1 to {MAX_NAME_BYTES} ASCII letters, digits, _, - and ., not {name:?}")
        } else if timeout.is_zero() || *timeout > MAX_TIMEOUT {
            format!("the timeout of step {name} must be above zero and at most {MAX_TIMEOUT:?}")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Config, message))
    }
}

impl<S: AsRef<str>> From<S> for StepOptions {
    fn from(name: S) -> Self {
        Self::new(name.as_ref())
    }
}

type Try<I, O, E> = dyn Fn(StepId, I) -> BoxFuture<'static, Result<O, E>> + Send + Sync;

/// A registered handler, with input `I`, output `O` and error `E`. Clones are cheap.
#[must_use = "the service confirms and cancels this step only while it keeps a handle"]
pub struct Step<I, O, E> {
    recorder: Arc<Recorder>,
    attempt: Arc<Try<I, O, E>>,
}

/// The handle of a registered [`Tcc`].
pub type StepOf<H> = Step<<H as Tcc>::Input, <H as Tcc>::Output, <H as Tcc>::Error>;

pub(crate) fn register<H: Tcc>(
    rescind: &Rescind,
    store: &Arc<Store>,
    accepted: Accepted,
    options: StepOptions,
    handler: H,
) -> Result<StepOf<H>, Error> {
    options.validate()?;
    let handler = Arc::new(handler);
    let finisher =
        Finisher { store: store.clone(), accepted, options: options.clone(), handler: handler.clone() };
    let recorder = Recorder::new(rescind, store, options, rescind.attach(Arc::new(finisher)));
    let attempt = move |id, input| {
        let handler = handler.clone();
        async move { handler.attempt(id, input).await }.boxed()
    };
    Ok(Step { recorder: Arc::new(recorder), attempt: Arc::new(attempt) })
}

impl<I, O, E> Step<I, O, E> {
    /// Waits until the coordinator has accepted the handler. The first [`Self::run`] does so too.
    pub async fn ready(&self) -> Result<(), Error> {
        self.recorder.attachment.ready().await.map(drop)
    }
}

impl<I, O, E> Clone for Step<I, O, E> {
    fn clone(&self) -> Self {
        Self { recorder: self.recorder.clone(), attempt: self.attempt.clone() }
    }
}

impl<I, O, E> fmt::Debug for Step<I, O, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Step({})", self.recorder.options.name)
    }
}

/// An action and its compensation, as a [`Tcc`] with nothing to confirm.
pub(crate) struct Compensated<I, O, E> {
    pub action: Box<Try<I, O, E>>,
    pub compensation: Box<Try<(I, Option<O>), (), E>>,
}

impl<I, O, E> Tcc for Compensated<I, O, E>
where
    I: Serialize + DeserializeOwned + Send + 'static,
    O: Serialize + DeserializeOwned + Send + 'static,
    E: From<Error> + fmt::Display + Send + 'static,
{
    type Input = I;
    type Output = O;
    type Error = E;

    async fn attempt(&self, id: StepId, input: I) -> Result<O, E> {
        (self.action)(id, input).await
    }

    async fn confirm(&self, _: StepId, _: I, _: O) -> Result<(), E> {
        Ok(())
    }

    async fn cancel(&self, id: StepId, input: I, output: Option<O>) -> Result<(), E> {
        (self.compensation)(id, (input, output)).await
    }
}
