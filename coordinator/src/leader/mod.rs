//! What only the leader does: it answers streams, queues lock requests, and hands out phase-two work.
//!
//! Nothing here is replicated. A new leader starts from the state alone, and clients resend the rest.
//! Like the state it has no I/O or clock: what it wants sent, logged or confirmed collects in its outbox.

mod attachments;
mod deadlock;
mod locking;
mod phase_two;
mod queues;
mod report;
mod requests;
mod sessions;
mod validate;

use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng, rngs::StdRng};
pub use report::{AttachmentReport, Contention, Counters, UndoProgress, WaitReport};
use rescind_proto::{Done, LockSet, Refusal, ServerMessage, Xid, server_message::Body};

use crate::{
    node::{Failure, Limits, Reply},
    state::{Answer, Command, DatabaseId, Effect, Key, State, Status},
};

/// A stream's number within one run of a node.
pub type SessionId = u64;

/// Cluster time is logged at least this often while anything depends on it.
const CLOCK_ENTRY_MS: u64 = 1000;

/// Where an answer goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Caller {
    session: SessionId,
    request: u64,
}

/// What the leader wants done.
#[derive(Default)]
pub(crate) struct Outbox {
    pub messages: Vec<(SessionId, ServerMessage)>,
    /// Streams to end, after the messages.
    pub closed: Vec<SessionId>,
    /// For the next entry, each with its sequel.
    pub commands: Vec<Command>,
    pub sequels: Vec<Sequel>,
    /// To answer once a quorum confirms that this node still leads.
    pub reads: Vec<Read>,
    /// Finished transactions to export.
    pub traced: Vec<Xid>,
}

/// What to do once a command is applied.
pub(crate) enum Sequel {
    Nothing,
    Answer(Caller),
    Welcome(Caller),
    /// Answer, and drop the reservations that kept the keys while the entry was in flight.
    Registered(Caller, Xid, Vec<Key>),
    AnswerOnceUndone(Caller, Xid),
    /// The claim on this database is recorded.
    Claimed(String),
    Discarded(DatabaseId, String),
    Admin(Reply<()>),
}

/// A question that a deposed leader might answer wrongly.
pub(crate) enum Read {
    Check(Caller, queues::Owner, DatabaseId, Vec<LockSet>),
    Outcome { caller: Caller, xid: Xid, await_undo: bool },
    TooLate(Caller, Xid),
    Backup(Reply<Vec<u8>>),
}

/// One node's time as the leader.
pub struct Leader {
    pub counters: Counters,
    pub(crate) out: Outbox,
    /// Cluster time, by this node's clock.
    pub(crate) now_ms: u64,
    /// Time as counted in ticks. It stands still while the node does, so a stall ends no lease.
    running_ms: u64,
    /// The time in the last entry that was proposed.
    clock_asked_at_ms: u64,
    /// Commands proposed and not yet applied.
    backlog: usize,
    limits: Limits,
    random: StdRng,
    sessions: sessions::Sessions,
    admission: validate::Admission,
    queues: queues::Queues,
    /// Each suspended transaction, with one that it waits for.
    nested: BTreeSet<(Xid, Xid)>,
    contention: BTreeMap<Key, Contention>,
    attachments: attachments::Attachments,
    work: phase_two::Dispatcher,
    /// Callers that wait for a rollback to finish.
    watchers: BTreeMap<Xid, Vec<Caller>>,
}

impl Leader {
    /// Takes over, from a state to which the whole log is applied.
    pub(crate) fn new(state: &State, limits: Limits, random: &mut StdRng) -> Self {
        let mut leader = Self {
            counters: Counters::default(),
            out: Outbox::default(),
            now_ms: state.now_ms,
            running_ms: 0,
            clock_asked_at_ms: state.now_ms,
            backlog: 0,
            limits,
            random: StdRng::from_rng(random),
            sessions: sessions::Sessions::new(state),
            admission: validate::Admission::default(),
            queues: queues::Queues::default(),
            nested: BTreeSet::new(),
            contention: BTreeMap::new(),
            attachments: attachments::Attachments::default(),
            work: phase_two::Dispatcher::default(),
            watchers: BTreeMap::new(),
        };
        if state.cluster == 0 {
            let cluster = leader.random.random_range(1..=u64::MAX);
            leader.propose(Command::Found { cluster }, Sequel::Nothing);
        }
        for (&xid, transaction) in &state.transactions {
            match transaction.status {
                Status::Open => leader.note_nesting(&transaction.context),
                _ => transaction.parts.iter().for_each(|part| leader.undo_due(state, xid, part.database)),
            }
        }
        leader
    }

    /// Lets this much time pass for leases, waits and retries.
    pub(crate) fn tick(&mut self, state: &State, tick_ms: u64) {
        self.running_ms += tick_ms;
        self.expire_sessions(state);
        self.expire_waits(state);
        self.review_claims(state);
        self.review_work(state);
        self.review_drains(state);
    }

    /// Whether to log an entry, even with no commands in it.
    pub(crate) fn wants_entry(&mut self, state: &State) -> bool {
        let logged_ms = state.now_ms.max(self.clock_asked_at_ms);
        let is_in_use = !state.leases.is_empty() || !state.transactions.is_empty();
        let wanted = !self.out.commands.is_empty()
            || state.next_deadline_at_ms().is_some_and(|at_ms| logged_ms < at_ms && at_ms <= self.now_ms)
            || (is_in_use && logged_ms + CLOCK_ENTRY_MS <= self.now_ms);
        if wanted {
            self.clock_asked_at_ms = self.now_ms;
        }
        wanted
    }

    pub(crate) fn propose(&mut self, command: Command, sequel: Sequel) {
        self.backlog += 1;
        self.out.commands.push(command);
        self.out.sequels.push(sequel);
    }

    /// Acts on what a command, or the clock, did to the state.
    pub(crate) fn react(&mut self, state: &State, effects: &mut Vec<Effect>) {
        for effect in effects.drain(..) {
            match effect {
                Effect::Decided(xid) => self.end_locking(state, xid),
                Effect::Freed(database, hashes) => self.queues.hand_over(&state.locks, database, &hashes),
                Effect::UndoDue(xid, database) => self.undo_due(state, xid, database),
                Effect::Traced(xid) => self.out.traced.push(xid),
                Effect::LeaseGranted(lease) => self.lease_granted(lease),
                Effect::LeaseEnded(lease) => self.lease_ended(lease),
                Effect::Settled(xid) => {
                    self.forget_progress(xid);
                    for caller in self.watchers.remove(&xid).unwrap_or_default() {
                        self.send(caller, Body::Outcome(state.outcome(xid)));
                    }
                }
            }
        }
        self.serve_queues(state);
    }

    /// Finishes with a command of its own, now that it is applied.
    pub(crate) fn applied(&mut self, state: &State, sequel: Sequel, answer: Answer) {
        self.backlog -= 1;
        match (sequel, answer) {
            (Sequel::Nothing, _) => {}
            (Sequel::Answer(caller), answer) => self.answer(caller, answer),
            (Sequel::Welcome(caller), _) => self.welcome(state, caller),
            (Sequel::Registered(caller, xid, keys), answer) => {
                self.queues.release(&state.locks, queues::Owner::Transaction(xid), keys);
                self.answer(caller, answer);
                self.serve_queues(state);
            }
            (Sequel::AnswerOnceUndone(caller, xid), _) => self.tell_outcome(state, caller, xid, true),
            (Sequel::Claimed(database), _) => self.claim_recorded(state, &database),
            (Sequel::Discarded(database, role), _) => self.discard_recorded(state, database, role),
            (Sequel::Admin(reply), Answer::Admin(Err(reason))) => {
                drop(reply.send(Err(Failure::Refused(reason))))
            }
            (Sequel::Admin(reply), _) => drop(reply.send(Ok(()))),
        }
    }

    /// Answers a question, now that the state is known to be current.
    pub(crate) fn confirmed(&mut self, state: &State, read: Read) {
        match read {
            Read::Check(caller, owner, database, sets) => {
                self.answer_check(state, caller, owner, database, &sets)
            }
            Read::Outcome { caller, xid, await_undo } => self.tell_outcome(state, caller, xid, await_undo),
            Read::TooLate(caller, xid) => self.refuse(caller, state.too_late(xid)),
            Read::Backup(reply) => drop(reply.send(Ok(crate::backup::encode(state)))),
        }
    }

    fn send(&mut self, caller: Caller, body: Body) {
        self.sessions.note_answer(caller.session);
        self.out.messages.push((caller.session, ServerMessage { id: caller.request, body: Some(body) }));
    }

    fn done(&mut self, caller: Caller) {
        self.send(caller, Body::Done(Done { now_ms: self.now_ms }));
    }

    #[expect(clippy::boxed_local, reason = "refusals travel boxed, to keep results small")]
    fn refuse(&mut self, caller: Caller, refusal: Box<Refusal>) {
        self.send(caller, Body::Refusal(*refusal));
    }

    fn answer(&mut self, caller: Caller, answer: Answer) {
        match answer {
            Answer::Done | Answer::Admin(_) => self.done(caller),
            Answer::Outcome(outcome) => self.send(caller, Body::Outcome(outcome)),
            Answer::Refused(refusal) => self.refuse(caller, refusal),
        }
    }
}
