//! An unanswered request: how it is sent again, and when it is given up.

use std::time::Duration;

use rescind_proto::{
    AskOutcome, Attach, Cause, Check, Commit, Doom, LockSet, Register, Reserve, Rollback, Xid, cause,
    client_message::Body as Request, server_message::Body as Answer,
};

use super::{Event, Failure, lease::millis};

/// What a request still gets in a long outage: time for one more look at the nodes.
const LAST_LOOK: Duration = Duration::from_millis(250);
/// How long a leader that answers heartbeats may sit on a request, beyond any wait that it asks for.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

pub(super) struct Pending<W> {
    request: Request,
    waiter: Option<W>,
    /// The attachment that this offers again on a new stream.
    reattaches: Option<u64>,
    submitted_at: Duration,
    sent: bool,
}

impl<W> Pending<W> {
    pub fn new(now: Duration, request: Request, waiter: Option<W>) -> Self {
        Self { request, waiter, reattaches: None, submitted_at: now, sent: false }
    }

    pub fn reattach(now: Duration, attachment: u64, attach: Attach) -> Self {
        Self { reattaches: Some(attachment), ..Self::new(now, Request::Attach(attach), None) }
    }

    pub fn is_awaited(&self) -> bool {
        self.waiter.is_some()
    }

    pub fn is_decision(&self) -> bool {
        matches!(self.request, Request::Commit(_) | Request::Rollback(_))
    }

    /// A rollback that asked for its undo is answered late, so silence does not show that it is undelivered.
    pub fn is_undelivered_decision(&self) -> bool {
        self.ends().is_some() && !matches!(self.request, Request::Rollback(Rollback { await_undo: true, .. }))
    }

    /// The database, and the locks in it, that it asks about.
    pub fn locks(&self) -> Option<(&str, &[LockSet])> {
        match &self.request {
            Request::Register(Register { database, locks, .. })
            | Request::Reserve(Reserve { database, locks, .. })
            | Request::Check(Check { database, locks, .. }) => Some((database, locks)),
            _ => None,
        }
    }

    pub fn key_count(&self) -> usize {
        self.locks().map_or(0, |(_, sets)| sets.iter().map(|set| set.keys.len()).sum())
    }

    pub fn attach(&self) -> Option<&Attach> {
        if let Request::Attach(attach) = &self.request { Some(attach) } else { None }
    }

    pub fn is_goodbye(&self) -> bool {
        matches!(self.request, Request::Goodbye(_))
    }

    pub fn outlives_stream(&self) -> bool {
        self.reattaches.is_none()
    }

    /// The transaction that this ends, and so frees the locks of.
    fn ends(&self) -> Option<Xid> {
        match &self.request {
            Request::Commit(Commit { context })
            | Request::Rollback(Rollback { context, .. })
            | Request::Doom(Doom { context, .. }) => context.as_ref()?.xid,
            _ => None,
        }
    }

    /// The request as it goes on a stream that holds `lease`.
    pub fn transmit(&mut self, now: Duration, lease: u64) -> Request {
        self.sent = true;
        // The lapse of its lease settled it, and only that lease's stream could ask for a decision.
        if let Some(xid) = self.ends().filter(|xid| self.is_decision() && xid.lease != lease) {
            return Request::AskOutcome(AskOutcome { xid: Some(xid) });
        }
        let mut request = self.request.clone();
        if let Request::Reserve(Reserve { wait_ms: wait_ms @ 1.., .. }) = &mut request {
            *wait_ms = wait_ms.saturating_sub(millis(now.saturating_sub(self.submitted_at))).max(1);
        }
        request
    }

    pub fn answer(self, answer: Answer) -> Option<Event<W>> {
        match (self.reattaches, &answer) {
            (Some(attachment), Answer::Refusal(_)) => Some(Event::Lapsed { attachment }),
            _ => Some(Event::Answered(self.waiter?, Ok(answer))),
        }
    }

    /// Lets the waiter go, and says whether the request must still be delivered.
    pub fn abandon(&mut self) -> bool {
        self.waiter = None;
        self.ends().is_some()
    }

    pub fn fail(&mut self, reason: &str, rejected: bool) -> Option<Event<W>> {
        let waiter = self.waiter.take()?;
        // Its caller is about to hear that it did not commit, so it never may.
        if let (false, Request::Commit(commit)) = (self.sent, &mut self.request) {
            let cause = Some(Cause { kind: cause::Kind::Unavailable.into(), detail: String::new() });
            self.request =
                Request::Rollback(Rollback { context: commit.context.take(), cause, await_undo: false });
        }
        Some(Event::Answered(waiter, Err(Failure { sent: self.sent, rejected, reason: reason.to_owned() })))
    }

    /// When its waiter stops waiting for a leader. A commit has the most to lose, and waits longest.
    pub fn gives_up_at(&self, outage_since: Duration, quorum_wait: Duration) -> Duration {
        match self.request {
            Request::Commit(_) => {
                outage_since.max(self.submitted_at).saturating_add(quorum_wait.saturating_mul(2))
            }
            _ => outage_since.saturating_add(quorum_wait).max(self.submitted_at + LAST_LOOK),
        }
    }

    pub fn is_ignored(&self, now: Duration) -> bool {
        let asked = match &self.request {
            Request::Reserve(reserve) => Duration::from_millis(reserve.wait_ms),
            Request::Rollback(Rollback { await_undo: true, .. }) => return false,
            _ => Duration::ZERO,
        };
        now >= self.submitted_at + asked + ANSWER_LIMIT
    }

    /// Whether there is still a reason to send it. Past its deadline a transaction ends by itself.
    pub fn is_wanted(&self, now_ms: Option<u64>) -> bool {
        let open = |xid: Xid| now_ms.is_none_or(|now_ms| now_ms <= xid.deadline_at_ms);
        self.is_awaited() || self.reattaches.is_some() || self.is_goodbye() || self.ends().is_some_and(open)
    }
}
