//! Streams and the leases that they keep alive.

use std::collections::BTreeMap;

use rand::RngExt;
use rescind_proto::{Hello, Refusal, WIRE_VERSION, Welcome, refusal::Code, server_message::Body};
use subtle::ConstantTimeEq;

use super::{Caller, Leader, Sequel, SessionId, validate};
use crate::state::{Command, Lease, State, refusal};

pub(super) struct Sessions {
    open: BTreeMap<SessionId, Session>,
    /// When each live lease was last heard of, in running time.
    leases_heard_ms: BTreeMap<u64, u64>,
}

pub(super) struct Session {
    pub service: String,
    pub lease: u64,
    /// Requests that are owed an answer.
    pub unanswered: usize,
    heard_ms: u64,
}

impl Sessions {
    /// Every lease gets its whole time again.
    pub(super) fn new(state: &State) -> Self {
        Self {
            open: BTreeMap::new(),
            leases_heard_ms: state.leases.keys().map(|&lease| (lease, 0)).collect(),
        }
    }

    pub(super) fn get(&self, id: SessionId) -> Option<&Session> {
        self.open.get(&id)
    }

    pub(super) fn service(&self, id: SessionId) -> String {
        self.get(id).map(|session| session.service.clone()).unwrap_or_default()
    }

    /// Notes a sign of life from a stream that has said Hello.
    pub(super) fn hear(&mut self, id: SessionId, running_ms: u64) -> Option<&mut Session> {
        let session = self.open.get_mut(&id)?;
        session.heard_ms = running_ms;
        if let Some(heard_ms) = self.leases_heard_ms.get_mut(&session.lease) {
            *heard_ms = running_ms;
        }
        Some(session)
    }

    pub(super) fn is_alive(&self, lease: u64) -> bool {
        self.leases_heard_ms.contains_key(&lease)
    }

    pub(super) fn note_answer(&mut self, id: SessionId) {
        if let Some(session) = self.open.get_mut(&id) {
            session.unanswered -= 1;
        }
    }
}

impl Leader {
    /// How many services are connected.
    pub fn session_count(&self) -> usize {
        self.sessions.open.len()
    }

    pub(crate) fn session_ids(&self) -> impl Iterator<Item = SessionId> {
        self.sessions.open.keys().copied()
    }

    pub(super) fn hello(&mut self, state: &State, caller: Caller, hello: Hello) -> Result<(), Box<Refusal>> {
        if hello.wire_version > WIRE_VERSION {
            let message = format!(
                "the client speaks wire version {}, and this coordinator only {WIRE_VERSION}: upgrade it first",
                hello.wire_version
            );
            return Err(refusal(Code::NewerVersion, message));
        }
        let service = validate::cut(hello.service);
        let is_held = |offer: &rescind_proto::Lease| {
            let known = state.leases.get(&offer.id).filter(|_| self.sessions.is_alive(offer.id));
            known.is_some_and(|known| known.secret[..].ct_eq(&offer.secret).into())
        };
        let kept = hello.lease.filter(is_held).map(|offer| offer.id);
        if kept.is_none() && self.sessions.leases_heard_ms.len() >= self.limits.leases {
            return Err(refusal(Code::Overloaded, "the coordinator has as many clients as it allows"));
        }
        let lease = kept.unwrap_or_else(|| self.random.random());
        self.sessions.leases_heard_ms.insert(lease, self.running_ms);
        let session = Session { service: service.clone(), lease, unanswered: 1, heard_ms: self.running_ms };
        self.sessions.open.insert(caller.session, session);
        if kept.is_some() {
            self.welcome(state, caller);
        } else {
            let secret = self.random.random();
            self.propose(Command::GrantLease(lease, Lease { service, secret }), Sequel::Welcome(caller));
        }
        Ok(())
    }

    pub(super) fn welcome(&mut self, state: &State, caller: Caller) {
        let Some(id) = self.sessions.get(caller.session).map(|session| session.lease) else { return };
        let Some(lease) = state.leases.get(&id) else { return self.drop_session(state, caller.session) };
        let welcome = Welcome {
            wire_version: WIRE_VERSION,
            cluster: state.cluster,
            lease: Some(rescind_proto::Lease { id, secret: lease.secret.to_vec() }),
            lease_ttl_ms: self.limits.lease_ms,
            now_ms: self.now_ms,
        };
        self.send(caller, Body::Welcome(welcome));
    }

    pub(super) fn end_lease(&mut self, lease: u64, sequel: Sequel) {
        self.lease_ended(lease);
        self.propose(Command::EndLease(lease), sequel);
    }

    /// It may have been proposed before a hand-over that failed, and must lapse like any other.
    pub(super) fn lease_granted(&mut self, lease: u64) {
        self.sessions.leases_heard_ms.entry(lease).or_insert(self.running_ms);
    }

    pub(super) fn lease_ended(&mut self, lease: u64) {
        self.sessions.leases_heard_ms.remove(&lease);
    }

    pub(super) fn expire_sessions(&mut self, state: &State) {
        let Some(silent_since_ms) = self.running_ms.checked_sub(self.limits.lease_ms) else { return };
        let silent = self.sessions.open.iter().filter(|(_, session)| session.heard_ms < silent_since_ms);
        for id in silent.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.drop_session(state, id);
        }
        let lapsed =
            self.sessions.leases_heard_ms.iter().filter(|&(_, &heard_ms)| heard_ms < silent_since_ms);
        for lease in lapsed.map(|(&lease, _)| lease).collect::<Vec<_>>() {
            self.end_lease(lease, Sequel::Nothing);
        }
    }

    /// Ends a stream from this side.
    pub(super) fn drop_session(&mut self, state: &State, id: SessionId) {
        self.out.closed.push(id);
        self.session_closed(state, id);
    }

    /// Forgets a stream. Its lease lives on, for the client may be back in a moment.
    pub(crate) fn session_closed(&mut self, state: &State, id: SessionId) {
        if self.sessions.open.remove(&id).is_none() {
            return;
        }
        self.watchers.retain(|_, callers| {
            callers.retain(|caller| caller.session != id);
            !callers.is_empty()
        });
        self.queues.forget_session(&state.locks, id);
        self.serve_queues(state);
        self.attachments.detach_all(id);
        self.recall_work(state, id);
    }
}
