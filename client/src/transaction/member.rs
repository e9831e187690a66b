//! This process's part in one global transaction: what is running, what was written, and what went wrong.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rescind_proto::{Cause, Context, Doom, Release, Xid, cause, client_message::Body as Request};
use tokio::sync::Notify;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{Error, ErrorKind, error::new_cause, link::Link, trace::Trace};

pub(crate) struct Member {
    pub link: Link,
    pub context: Context,
    pub xid: Xid,
    state: Mutex<State>,
    idle: Notify,
}

#[derive(Default)]
struct State {
    /// Holds up a shutdown. Taken when this part ends, after which no work may start.
    open: Option<TaskTrackerToken>,
    running: usize,
    branches: usize,
    /// Branches that may have committed, here or behind a call.
    writes: u64,
    doom: Option<Cause>,
    /// The last error worth a retry. The caller may handle it, so it dooms nothing by itself.
    retryable: Option<Cause>,
    /// Reservations belong to the transaction, so they are kept while another of its branches may need them.
    releases: Vec<Release>,
}

/// A branch, call or task that must end before the transaction can commit.
pub(crate) struct Running {
    pub member: Arc<Member>,
    is_branch: bool,
}

impl Member {
    pub fn new(link: Link, context: Context) -> Arc<Self> {
        let state = Mutex::new(State { open: Some(link.transactions.token()), ..State::default() });
        Arc::new(Self { xid: context.xid.unwrap_or_default(), link, context, state, idle: Notify::new() })
    }

    pub fn trace(&self) -> Option<Trace> {
        Trace::of_transaction(self.xid, &self.context.trace_id)
    }

    pub fn time_left(&self) -> Duration {
        let whole =
            || Duration::from_millis(self.xid.deadline_at_ms.saturating_sub(self.context.began_at_ms));
        self.link.time_left(self.xid).unwrap_or_else(whole)
    }

    pub fn start_work(self: Arc<Self>) -> Result<Running, Error> {
        self.start(false)
    }

    pub fn start_branch(self: Arc<Self>) -> Result<Running, Error> {
        self.start(true)
    }

    fn start(self: Arc<Self>, is_branch: bool) -> Result<Running, Error> {
        let mut state = self.state.lock();
        if let Some(cause) = &state.doom {
            return Err(Error::rolled_back(self.xid, cause));
        }
        if state.open.is_none() {
            let message =
                format!("this service's part in transaction {} is over; await work before it ends", self.xid);
            return Err(Error::new(ErrorKind::TooLate, message).with_xid(self.xid));
        }
        state.running += 1;
        state.branches += usize::from(is_branch);
        drop(state);
        Ok(Running { member: self, is_branch })
    }

    pub fn writes(&self) -> u64 {
        self.state.lock().writes
    }

    pub fn note_write(&self) {
        self.state.lock().writes += 1;
    }

    pub fn note_error(&self, error: &Error) {
        if let Some(cause) = error.retryable_cause() {
            self.state.lock().retryable = Some(cause);
        }
    }

    pub fn has_retryable_error(&self) -> bool {
        self.state.lock().retryable.is_some()
    }

    /// The cause to give for a failure: what led to it, if anything is known to have.
    pub fn cause(&self, kind: cause::Kind, detail: &str) -> Cause {
        let state = self.state.lock();
        state.doom.as_ref().or(state.retryable.as_ref()).cloned().unwrap_or_else(|| new_cause(kind, detail))
    }

    /// Stops further work here, and says whether this is the first such news.
    pub fn note_doom(&self, cause: Cause) -> bool {
        let mut state = self.state.lock();
        let first = state.doom.is_none();
        state.doom.get_or_insert(cause);
        first
    }

    /// Makes sure that the transaction never commits, and has its locks freed without waiting for its end.
    pub fn doom(&self, kind: cause::Kind, detail: &str) {
        let cause = self.cause(kind, detail);
        if self.note_doom(cause.clone()) {
            self.link.deliver(self.doom_request(cause));
        }
    }

    pub fn doom_request(&self, cause: Cause) -> Request {
        Request::Doom(Doom { context: Some(self.context.clone()), cause: Some(cause) })
    }

    /// Waits, until the deadline at most, for running work to end.
    pub async fn settle(&self) {
        loop {
            let idle = self.idle.notified();
            let settled = {
                let state = self.state.lock();
                state.running == 0 || state.doom.is_some()
            };
            if settled || tokio::time::timeout(self.time_left(), idle).await.is_err() {
                return;
            }
        }
    }

    /// Lets no more work start, and says why the transaction must not commit, if it must not.
    /// The token lets the caller hold up a shutdown until the coordinator knows.
    pub fn close(&self) -> (Option<Cause>, Option<TaskTrackerToken>) {
        let mut state = self.state.lock();
        if state.running > 0 && state.doom.is_none() {
            let detail = "a local transaction, a call or a spawned task was still running at its end";
            state.doom = Some(new_cause(cause::Kind::UnfinishedWork, detail));
        }
        (state.doom.clone(), state.open.take())
    }

    /// For a running branch to call.
    pub fn release(&self, release: Release) {
        let mut state = self.state.lock();
        if state.branches > 1 {
            state.releases.push(release);
        } else {
            // Under the lock, so that no new branch's reservation can get ahead of it.
            self.link.notify(Request::Release(release));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut state = self.member.state.lock();
        state.running -= 1;
        state.branches -= usize::from(self.is_branch);
        if state.branches == 0 {
            state.releases.drain(..).for_each(|release| self.member.link.notify(Request::Release(release)));
        }
        if state.running == 0 {
            self.member.idle.notify_waiters();
        }
    }
}

/// Work that can't be rolled back alone: if it writes and does not succeed, the transaction is doomed.
pub(crate) struct Step<'a> {
    member: &'a Member,
    writes_before: u64,
    /// Completes "... wrote and then failed".
    what: &'static str,
    succeeded: bool,
}

impl<'a> Step<'a> {
    pub fn new(member: &'a Member, what: &'static str) -> Self {
        Self { member, writes_before: member.writes(), what, succeeded: false }
    }

    pub fn end(mut self, succeeded: bool) {
        self.succeeded = succeeded;
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if !self.succeeded && self.member.writes() > self.writes_before {
            let detail = format!("{} wrote and then failed, panicked or was dropped", self.what);
            self.member.doom(cause::Kind::ParticipantFailed, &detail);
        }
    }
}
