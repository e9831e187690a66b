//! Both ends of a call that carries a transaction to another service, over any carrier.

use std::{fmt, sync::Arc};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use prost::Message;
use rescind_proto::{Cause, Xid, cause};
use tracing::{Instrument, Span};

use super::{Member, Running, Step};
use crate::{Error, context, trace::Trace};

/// The response header that tells a caller what became of a participant's work.
pub const REPLY_HEADER: &str = "rescind-reply";

pub(crate) const CLEAN: &str = "clean";
const WROTE: &str = "wrote";
const DOOMED: &str = "doomed.";

/// A service's part in a transaction that another one began. Made by [`Rescind::join`](crate::Rescind::join).
#[must_use]
pub struct Participant {
    member: Arc<Member>,
    span: Span,
}

impl Participant {
    pub(super) fn new(member: Arc<Member>, arrived_in: Option<&Trace>) -> Self {
        let trace = arrived_in.cloned().or_else(|| member.trace());
        let trace_id = trace.as_ref().map(|trace| hex::encode(trace.id));
        let span = tracing::info_span!("rescind.participant", xid = %member.xid, trace_id);
        trace.into_iter().for_each(|trace| trace.adopt(&span));
        Self { member, span }
    }

    /// The transaction's id.
    pub fn xid(&self) -> Xid {
        self.member.xid
    }

    /// Runs a future inside the transaction, and draws no conclusion from how it ends.
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        context::scope(Some(self.member.clone()), future).instrument(self.span.clone())
    }

    /// Runs a request's handler, waits for the work that it started, and returns its result with the reply
    /// for the caller's [`Call::finish`].
    ///
    /// A handler that writes and then fails, panics or is dropped dooms the transaction.
    pub async fn handle<T, E>(self, handler: impl Future<Output = Result<T, E>>) -> (Result<T, E>, String) {
        let member = &*self.member;
        let _closes = CloseOnDrop(member);
        let step = Step::new(member, "a participant");
        let result = self.scope(handler).await;
        member.settle().await;
        // On record at the coordinator, it lets the initiator retry.
        if result.is_err() && member.has_retryable_error() {
            member.doom(cause::Kind::ParticipantFailed, "");
        }
        step.end(result.is_ok());
        let reply = match member.close() {
            (Some(cause), _delays_shutdown) => {
                // The reply says so too, but a carrier may lose that part of it.
                let _ = member.link.request(member.doom_request(cause.clone())).await;
                format!("{DOOMED}{}", URL_SAFE_NO_PAD.encode(cause.encode_to_vec()))
            }
            (None, _) if member.writes() > 0 => WROTE.to_owned(),
            (None, _) => CLEAN.to_owned(),
        };
        (result, reply)
    }

    /// Makes sure that the transaction rolls back. The reason shows in the dashboard: keep row values out.
    pub async fn doom(self, reason: &str) -> Result<(), Error> {
        let cause = self.member.cause(cause::Kind::ParticipantFailed, reason);
        self.member.note_doom(cause.clone());
        let answer = self.member.link.request(self.member.doom_request(cause)).await?;
        match super::global::outcome_in(answer, self.xid())? {
            outcome if outcome.state() == rescind_proto::outcome::State::Committed => {
                Err(Error::ended(self.xid(), &outcome))
            }
            _ => Ok(()),
        }
    }
}

/// Keeps a dropped handler's spawned tasks from writing on.
struct CloseOnDrop<'a>(&'a Member);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        if let (Some(cause), Some(_was_open)) = self.0.close() {
            self.0.link.deliver(self.0.doom_request(cause));
        }
    }
}

/// A request that carries the transaction in scope. Until it is finished the transaction can't commit, and
/// dropping it dooms the transaction, since nobody knows how much of its work was done.
#[must_use = "dropping a call dooms the transaction"]
pub struct Call {
    running: Running,
    replied: bool,
}

impl Call {
    /// Nothing outside a transaction, and an error in one that is known to be over.
    pub fn start() -> Result<Option<Self>, Error> {
        context::current()
            .map(|member| Ok(Self { running: member.start_work()?, replied: false }))
            .transpose()
    }

    /// The value to send, for the other service's [`Rescind::join`](crate::Rescind::join).
    pub fn context(&self) -> String {
        context::encode(&self.running.member.context)
    }

    /// Takes the reply that [`Participant::handle`] made. One that can't be read counts as none.
    pub fn finish(mut self, reply: &str) {
        let member = &self.running.member;
        let doom = || Cause::decode(&*URL_SAFE_NO_PAD.decode(reply.trim().strip_prefix(DOOMED)?).ok()?).ok();
        match reply.trim() {
            CLEAN => {}
            WROTE => member.note_write(),
            _ => match doom() {
                Some(cause) => drop(member.note_doom(cause)),
                None => return,
            },
        }
        self.replied = true;
    }

    pub(crate) fn trace(&self) -> Option<Trace> {
        self.running.member.trace()
    }

    /// For a success that came with no reply from Rescind. The service is taken to have written.
    pub(crate) fn finish_without_reply(self) {
        self.finish(WROTE);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if !self.replied {
            self.running.member.doom(cause::Kind::UnfinishedWork, "a call to another service got no reply");
        }
    }
}

impl fmt::Debug for Participant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Participant({})", self.xid())
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Call({})", self.running.member.xid)
    }
}
