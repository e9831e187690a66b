//! A stream's requests, from arrival to the queue, the log or the answer.

use rescind_proto::{
    Cause, ClientMessage, Context, Xid, client_message::Body as Request, outcome, refusal::Code,
    server_message::Body,
};

use super::{
    Caller, Leader, Read, Sequel, SessionId,
    validate::{self, Checked, Verdict, invalid, required},
};
use crate::state::{Command, State, refusal};

/// The most requests that one stream may have waiting for an answer. At twice this it is closed.
const MAX_UNANSWERED: usize = 50_000;

/// Who may ask for a decision, and when they are answered.
enum Asker {
    Initiator { await_undo: bool },
    Participant,
}

impl Leader {
    pub(crate) fn receive(&mut self, state: &State, session: SessionId, message: ClientMessage) {
        let caller = Caller { session, request: message.id };
        let Some(known) = self.sessions.hear(session, self.running_ms) else {
            let greeted = match message.body {
                Some(Request::Hello(hello)) => self.hello(state, caller, hello),
                _ => Err(invalid("a stream's first request must be a Hello")),
            };
            if let Err(refusal) = greeted {
                self.refuse(caller, refusal);
                self.out.closed.push(session);
            }
            return;
        };
        match message.body {
            Some(Request::Release(release)) => self.release(state, session, release),
            Some(Request::WorkResult(result)) => self.work_result(state, session, message.id, result.result),
            request => {
                known.unanswered += 1;
                let is_decision =
                    matches!(request, Some(Request::Commit(_) | Request::Rollback(_) | Request::Doom(_)));
                match request {
                    _ if known.unanswered > 2 * MAX_UNANSWERED => self.drop_session(state, session),
                    _ if known.unanswered > MAX_UNANSWERED && !is_decision => {
                        self.refuse(
                            caller,
                            refusal(Code::Overloaded, "this client has too many requests waiting"),
                        );
                    }
                    Some(request) => self.serve(state, caller, request),
                    None => {
                        self.refuse(caller, invalid("the request is empty, or newer than this coordinator"))
                    }
                }
            }
        }
    }

    /// Handles a request that is owed an answer. One that had to wait for a database comes through again.
    pub(super) fn serve(&mut self, state: &State, caller: Caller, request: Request) {
        let Some(lease) = self.sessions.get(caller.session).map(|session| session.lease) else { return };
        if let Err(refusal) = self.route(state, caller, lease, request) {
            self.refuse(caller, refusal);
        }
    }

    fn route(&mut self, state: &State, caller: Caller, lease: u64, request: Request) -> Checked {
        let Some(request) = self.await_database(state, caller, request)? else { return Ok(()) };
        match request {
            Request::Register(register) => self.register(state, caller, register)?,
            Request::Reserve(reserve) => self.reserve(state, caller, reserve)?,
            Request::Check(check) => self.check(state, caller, check)?,
            Request::Commit(commit) => {
                self.decide(state, caller, commit.context, None, Asker::Initiator { await_undo: false })?;
            }
            Request::Rollback(rollback) => {
                let asker = Asker::Initiator { await_undo: rollback.await_undo };
                self.decide(state, caller, rollback.context, Some(validate::cause(rollback.cause)), asker)?;
            }
            Request::Doom(doom) => {
                self.decide(
                    state,
                    caller,
                    doom.context,
                    Some(validate::cause(doom.cause)),
                    Asker::Participant,
                )?;
            }
            Request::AskOutcome(ask) => {
                let xid = required(ask.xid, "transaction id")?;
                self.out.reads.push(Read::Outcome { caller, xid, await_undo: false });
            }
            Request::Attach(attach) => self.attach(state, caller, attach)?,
            Request::Detach(detach) => self.detach(state, caller, detach),
            Request::Heartbeat(_) if self.sessions.is_alive(lease) => self.done(caller),
            Request::Heartbeat(_) => {
                return Err(refusal(Code::LeaseLapsed, "this client's lease has lapsed"));
            }
            Request::Goodbye(_) => self.end_lease(lease, Sequel::Answer(caller)),
            Request::Hello(_) | Request::Release(_) | Request::WorkResult(_) => {
                return Err(invalid("a stream says Hello only once"));
            }
        }
        Ok(())
    }

    fn decide(
        &mut self,
        state: &State,
        caller: Caller,
        context: Option<Context>,
        cause: Option<Cause>,
        asker: Asker,
    ) -> Checked {
        let mut context = required(context, "context")?;
        let await_undo = matches!(asker, Asker::Initiator { await_undo: true });
        let xid = match self.authenticate(state, &mut context)? {
            Verdict::Sealed(xid) => xid,
            Verdict::NoLease(xid) => {
                self.out.reads.push(Read::Outcome { caller, xid, await_undo });
                return Ok(());
            }
        };
        let holds_lease = self.sessions.get(caller.session).is_some_and(|session| session.lease == xid.lease);
        if matches!(asker, Asker::Initiator { .. }) && !holds_lease {
            if self.sessions.is_alive(xid.lease) {
                return Err(invalid(format!(
                    "only the service that began {xid} may commit it or roll it back"
                )));
            }
            // The lease's end is on its way through the log, and decides the transaction first.
            self.propose(Command::EndLease(xid.lease), Sequel::Nothing);
        }
        let command = match cause {
            None => Command::Commit(context),
            Some(cause) => Command::RollBack(context, cause),
        };
        self.propose(
            command,
            if await_undo { Sequel::AnswerOnceUndone(caller, xid) } else { Sequel::Answer(caller) },
        );
        Ok(())
    }

    pub(super) fn tell_outcome(&mut self, state: &State, caller: Caller, xid: Xid, await_undo: bool) {
        let outcome = state.outcome(xid);
        if !await_undo || outcome.state() != outcome::State::RollingBack {
            self.send(caller, Body::Outcome(outcome));
        } else if self.sessions.get(caller.session).is_some() {
            self.watchers.entry(xid).or_default().push(caller);
        }
    }
}
