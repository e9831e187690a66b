//! The initiator's handle: the only thing that can decide a transaction.

use std::{fmt, sync::Arc, time::Duration};

use rescind_proto::{
    AskOutcome, Cause, Commit, Outcome, Rollback, Xid, cause, client_message::Body as Request,
    outcome::State, server_message::Body as Answer,
};
use tracing::{Instrument, Span};

use super::Member;
use crate::{Error, ErrorKind, context, error::new_cause, link::unexpected, trace::Trace};

/// How long [`GlobalTransaction::rollback`] waits for the rows.
const ASKED_UNDO_WAIT: Duration = Duration::from_secs(120);
/// How long an error is held back for them, so that its caller usually finds them restored.
pub(super) const UNDO_WAIT: Duration = Duration::from_secs(10);
const ASK_EVERY: Duration = Duration::from_millis(50);

/// An open global transaction. Dropping it rolls it back.
#[must_use = "dropping a transaction rolls it back"]
pub struct GlobalTransaction {
    pub(super) member: Arc<Member>,
    span: Span,
    /// Whether a decision is on its way to the coordinator.
    decided: bool,
}

impl GlobalTransaction {
    pub(super) fn new(member: Arc<Member>, trace: Option<&Trace>) -> Self {
        let (xid, context) = (member.xid, &member.context);
        let trace_id = trace.map(|trace| hex::encode(trace.id));
        let span = tracing::info_span!("rescind.transaction", %xid, name = context.name, trace_id);
        trace.into_iter().for_each(|trace| trace.adopt(&span));
        Self { member, span, decided: false }
    }

    /// Its id, which is no secret.
    pub fn xid(&self) -> Xid {
        self.member.xid
    }

    /// The value for [`Rescind::join`](crate::Rescind::join). It is up to you to commit only after whoever
    /// got it has finished; a [`Call`](crate::Call) keeps track of that for you.
    pub fn context(&self) -> String {
        context::encode(&self.member.context)
    }

    /// Runs a future inside the transaction.
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        context::scope(Some(self.member.clone()), future).instrument(self.span.clone())
    }

    /// Commits, unless the transaction is doomed or some of its work is still running.
    ///
    /// Every error but [`ErrorKind::Unknown`] means that it did not commit. Once this future has been
    /// polled, dropping it does not stop the commit.
    pub async fn commit(mut self) -> Result<(), Error> {
        let span = self.span.clone();
        self.try_commit().instrument(span).await
    }

    /// Rolls back, and returns once the rows are restored.
    ///
    /// Whatever the error, it never commits. [`ErrorKind::DirtyWrite`] means that a database waits for an
    /// admin; any other, that the coordinator will restore the rows when it can.
    pub async fn rollback(mut self) -> Result<(), Error> {
        let xid = self.xid();
        let outcome = self.undo(cause::Kind::Requested, ASKED_UNDO_WAIT).await?;
        match outcome.state() {
            State::RolledBack | State::Unused => Ok(()),
            State::Stopped => Err(stopped(xid, &outcome)),
            State::RollingBack | State::Open => {
                let message = format!("transaction {xid} will not commit, but its rows are not restored yet");
                Err(Error::new(ErrorKind::RolledBack, message).with_xid(xid))
            }
            State::Committed | State::Forgotten => Err(Error::ended(xid, &outcome)),
        }
    }

    async fn try_commit(&mut self) -> Result<(), Error> {
        let xid = self.xid();
        failpoint!(BeforeCommit, xid);
        let (doom, _delays_shutdown) = self.member.close();
        let cause = match doom {
            Some(cause) => cause,
            None => match self.send_commit().await? {
                outcome if outcome.state() == State::Committed => {
                    failpoint!(AfterCommit, xid);
                    return Ok(());
                }
                Outcome { cause: Some(cause), .. } => cause,
                outcome => return Err(Error::ended(xid, &outcome)),
            },
        };
        self.member.note_doom(cause.clone());
        match self.undo(cause.kind(), UNDO_WAIT).await {
            Ok(outcome) if outcome.state() == State::Stopped => Err(stopped(xid, &outcome)),
            Ok(Outcome { cause: Some(first), .. }) => Err(Error::rolled_back(xid, &first)),
            _ => Err(Error::rolled_back(xid, &cause)),
        }
    }

    /// The decision, whichever it is.
    async fn send_commit(&mut self) -> Result<Outcome, Error> {
        let (xid, link) = (self.xid(), &self.member.link);
        self.decided = true;
        let mut answer =
            link.request(Request::Commit(Commit { context: Some(self.member.context.clone()) })).await;
        match answer {
            Err(failure) if !failure.sent => {
                let detail = Error::from(failure).to_string();
                return Err(Error::rolled_back(xid, &new_cause(cause::Kind::Unavailable, &detail)));
            }
            // An earlier copy of the commit may have got through, so only a decision can tell.
            Ok(Answer::Refusal(refusal)) if refusal.outcome.is_none() => {
                let error = Error::refused(refusal, Some(xid));
                let cause =
                    error.retryable_cause().unwrap_or(new_cause(cause::Kind::Requested, &error.to_string()));
                answer = link.request(self.rollback_request(cause, false)).await;
            }
            _ => {}
        }
        let why = match answer.map_err(Error::from).and_then(|answer| outcome_in(answer, xid)) {
            Ok(outcome) if !matches!(outcome.state(), State::Open | State::Forgotten) => return Ok(outcome),
            Ok(_) => "the coordinator has no decision on record".to_owned(),
            Err(error) => error.to_string(),
        };
        let message =
            format!("transaction {xid} may or may not have committed; ask for its outcome later: {why}");
        Err(Error::new(ErrorKind::Unknown, message).with_xid(xid))
    }

    /// Decides on a rollback, and returns how far it has got when the rows are restored or `wait` is over.
    pub(super) async fn undo(&mut self, kind: cause::Kind, wait: Duration) -> Result<Outcome, Error> {
        let (cause, xid) = (self.member.cause(kind, ""), self.xid());
        self.member.note_doom(cause.clone());
        let _delays_shutdown = self.member.close();
        self.decided = true;
        let mut request = self.rollback_request(cause.clone(), true);
        let restored = async {
            loop {
                let answer = self.member.link.request(request).await;
                let outcome = outcome_in(answer.map_err(|failure| Error::from(failure).with_xid(xid))?, xid)?;
                match outcome.state() {
                    // Without its lease, an initiator can only ask.
                    State::RollingBack | State::Open => tokio::time::sleep(ASK_EVERY).await,
                    State::Stopped => {
                        tracing::error!("{}", stopped(xid, &outcome));
                        return Ok(outcome);
                    }
                    _ => return Ok(outcome),
                }
                request = Request::AskOutcome(AskOutcome { xid: Some(xid) });
            }
        };
        let unfinished =
            Outcome { state: State::RollingBack.into(), cause: Some(cause), ..Outcome::default() };
        tokio::time::timeout(wait, restored).instrument(self.span.clone()).await.unwrap_or(Ok(unfinished))
    }

    fn rollback_request(&self, cause: Cause, await_undo: bool) -> Request {
        Request::Rollback(Rollback {
            context: Some(self.member.context.clone()),
            cause: Some(cause),
            await_undo,
        })
    }
}

impl Drop for GlobalTransaction {
    fn drop(&mut self) {
        if !self.decided {
            let cause = new_cause(cause::Kind::Abandoned, "");
            self.member.note_doom(cause.clone());
            self.member.link.deliver(self.rollback_request(cause, false));
            self.member.close();
        }
    }
}

impl fmt::Debug for GlobalTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GlobalTransaction({})", self.xid())
    }
}

pub(super) fn outcome_in(answer: Answer, xid: Xid) -> Result<Outcome, Error> {
    match answer {
        Answer::Outcome(outcome) | Answer::Refusal(rescind_proto::Refusal { outcome: Some(outcome), .. }) => {
            Ok(outcome)
        }
        answer => Err(unexpected(answer, Some(xid))),
    }
}

fn stopped(xid: Xid, outcome: &Outcome) -> Error {
    let message =
        format!("the rollback of transaction {xid} stopped, and waits for an admin: {}", outcome.stop_reason);
    Error::new(ErrorKind::DirtyWrite, message).with_xid(xid)
}
