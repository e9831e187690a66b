//! Which streams can work on which database, and which server is the real one.
//!
//! A database has one writable server. A request that names another is a claim, and waits while every stream
//! that was on the old server is asked where it is now. If one still finds a different server writable, the
//! newcomer is a copy; if none does, it is a failover.

use std::collections::{BTreeMap, BTreeSet};

use rescind_proto::{
    Attach, Describe, Detach, STEP_ROLE, client_message::Body as Request, refusal::Code, work,
};

use super::{
    AttachmentReport, Caller, Leader, Sequel, SessionId,
    phase_two::Job,
    validate::{self, Checked, invalid},
};
use crate::state::{Command, DatabaseId, State, refusal};

/// How long a new leader waits for the old server's streams to come back, before it believes in a failover.
const REATTACH_MS: u64 = 2000;
/// How often a stream that is off the writable server is asked whether it has found it.
const RECHECK_MS: u64 = 1000;

type AttachmentId = (DatabaseId, String, SessionId);

#[derive(Default)]
pub(super) struct Attachments {
    all: BTreeMap<AttachmentId, Attachment>,
    /// By the database's name.
    claims: BTreeMap<String, Claim>,
    /// Streams that leave once the work is done, each with the end of the discards that were waiting then.
    drains: Vec<(Caller, AttachmentId, u64)>,
    turn: usize,
}

struct Attachment {
    server: String,
    writable: bool,
    /// Whether it attached as writable, and so should get work again once it is.
    wants_work: bool,
    /// When it last told where it is, in running time. Absent while it is being asked.
    described_ms: Option<u64>,
}

#[derive(Default)]
struct Claim {
    /// Absent if the database only has to be recorded.
    server: Option<String>,
    /// The streams that have yet to say where they are.
    asked: BTreeSet<AttachmentId>,
    is_proposed: bool,
    parked: Vec<(Caller, Request)>,
}

impl Attachments {
    pub(super) fn detach_all(&mut self, session: SessionId) {
        self.all.retain(|id, _| id.2 != session);
    }

    /// The next stream in turn that can do a role's work.
    pub(super) fn pick(&mut self, state: &State, database: DatabaseId, role: &str) -> Option<SessionId> {
        let offers =
            self.all.range((database, role.to_owned(), 0)..=(database, role.to_owned(), SessionId::MAX));
        let able = offers.filter(|(id, offer)| offer.serves(state, id.0)).map(|(id, _)| id.2);
        self.turn = self.turn.wrapping_add(1);
        able.clone().nth(self.turn.checked_rem(able.count())?)
    }
}

impl Attachment {
    fn serves(&self, state: &State, database: DatabaseId) -> bool {
        self.writable && self.server == state.databases[database].server
    }
}

/// The database that a request names, and the server on which it says that the database is writable.
fn place(request: &Request) -> Option<(&str, Option<&str>)> {
    Some(match request {
        Request::Attach(attach) => (&attach.database, attach.writable.then_some(attach.server.as_str())),
        Request::Register(register) => {
            (&register.database, register.branch.as_ref().map(|branch| branch.server.as_str()))
        }
        Request::Reserve(reserve) => (&reserve.database, None),
        Request::Check(check) => (&check.database, None),
        _ => return None,
    })
}

impl Leader {
    /// Hands back a request whose database and server are on record, and keeps any other until they are.
    pub(super) fn await_database(
        &mut self,
        state: &State,
        caller: Caller,
        request: Request,
    ) -> Checked<Option<Request>> {
        match &request {
            Request::Attach(attach) => validate::attach(attach)?,
            Request::Register(register) => register.branch.iter().try_for_each(validate::branch)?,
            _ => {}
        }
        let Some((name, server)) = place(&request) else { return Ok(Some(request)) };
        let known = state.databases.id(name);
        if known.is_some_and(|id| server.is_none_or(|server| server == state.databases[id].server)) {
            return Ok(Some(request));
        }
        if name.is_empty() {
            return Err(invalid("the request names no database"));
        }
        validate::name(name, "database's id")?;
        let (name, server) = (name.to_owned(), server.map(str::to_owned));
        self.claim(state, &name, server).parked.push((caller, request));
        self.review_claim(state, &name);
        Ok(None)
    }

    /// The claim on a database: the one under way, or else a new one for this server.
    fn claim(&mut self, state: &State, name: &str, server: Option<String>) -> &mut Claim {
        if !self.attachments.claims.contains_key(name) {
            let database = state.databases.id(name);
            let is_rival = |id: &AttachmentId, offer: &Attachment| {
                Some(id.0) == database && offer.writable && Some(&offer.server) != server.as_ref()
            };
            let rivals = self.attachments.all.iter().filter(|(id, offer)| is_rival(id, offer));
            let asked: BTreeSet<AttachmentId> = rivals.map(|(id, _)| id.clone()).collect();
            asked.iter().for_each(|id| self.ask_whereabouts(state, id));
            self.attachments.claims.insert(name.to_owned(), Claim { server, asked, ..Claim::default() });
        }
        self.attachments.claims.get_mut(name).expect("it was just made")
    }

    fn ask_whereabouts(&mut self, state: &State, id: &AttachmentId) {
        if self.attachments.all.get_mut(id).is_some_and(|offer| offer.described_ms.take().is_some()) {
            self.assign(state, id.2, id.0, id.1.clone(), Job::Describe, work::Job::Describe(Describe {}));
        }
    }

    /// Takes a stream's word on where it is now. With no description, it could not reach the database.
    pub(super) fn described(&mut self, state: &State, id: AttachmentId, description: Option<Attach>) {
        let Some(offer) = self.attachments.all.get_mut(&id) else { return };
        let name = &state.databases[id.0].name;
        offer.described_ms = Some(self.running_ms);
        offer.writable = false;
        if let Some(description) = description.filter(|found| found.database == *name) {
            offer.writable = description.writable;
            offer.server = validate::cut(description.server);
        }
        let (writable_at, serves) = (offer.writable.then(|| offer.server.clone()), offer.serves(state, id.0));
        match self.attachments.claims.get_mut(name) {
            Some(claim) => {
                let was_asked = claim.asked.remove(&id);
                if was_asked && writable_at.is_some() && writable_at != claim.server {
                    self.refuse_copy(state, id.0);
                }
            }
            None if writable_at.is_some() && !serves => drop(self.claim(state, name, writable_at)),
            None => {}
        }
        self.review_claim(state, name);
        self.dispatch(state, id.0, &id.1);
    }

    fn refuse_copy(&mut self, state: &State, database: DatabaseId) {
        let database = &state.databases[database];
        let Some(claim) = self.attachments.claims.remove(&database.name) else { return };
        for (caller, request) in claim.parked {
            if place(&request).and_then(|(_, server)| server) != claim.server.as_deref() {
                self.serve(state, caller, request);
                continue;
            }
            let message = format!(
                "{} is writable on two servers at once, so one is a copy. If this is the copy, give it an identity \
                 of its own by dropping its undo_log and rescind_* tables; after a failover, stop the old server",
                database.label
            );
            self.refuse(caller, refusal(Code::DatabaseCopy, message));
        }
    }

    fn review_claim(&mut self, state: &State, name: &str) {
        let Some(claim) = self.attachments.claims.get_mut(name) else { return };
        let database = state.databases.id(name);
        claim.asked.retain(|id| self.attachments.all.contains_key(id));
        let is_failover = database.is_some_and(|id| !state.databases[id].server.is_empty());
        if claim.is_proposed || !claim.asked.is_empty() || (is_failover && self.running_ms < REATTACH_MS) {
            return;
        }
        claim.is_proposed = true;
        let label = claim.parked.iter().find_map(|(_, request)| match request {
            Request::Attach(attach) => Some(validate::cut(attach.label.clone())),
            _ => None,
        });
        let command = Command::Describe { database: name.to_owned(), label, server: claim.server.clone() };
        self.propose(command, Sequel::Claimed(name.to_owned()));
    }

    pub(super) fn review_claims(&mut self, state: &State) {
        for name in self.attachments.claims.keys().cloned().collect::<Vec<_>>() {
            self.review_claim(state, &name);
        }
        let is_due = |at_ms: u64| at_ms + RECHECK_MS <= self.running_ms;
        let astray = self.attachments.all.iter().filter(|(id, offer)| {
            offer.wants_work && !offer.serves(state, id.0) && offer.described_ms.is_some_and(is_due)
        });
        for id in astray.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.ask_whereabouts(state, &id);
        }
    }

    pub(super) fn claim_recorded(&mut self, state: &State, name: &str) {
        for (caller, request) in self.attachments.claims.remove(name).unwrap_or_default().parked {
            self.serve(state, caller, request);
        }
    }

    pub(super) fn attach(&mut self, state: &State, caller: Caller, attach: Attach) -> Checked {
        let Attach { database: name, label, role, server, writable, strays } = attach;
        let database = state.databases.id(&name).expect("a request waits until its database is recorded");
        let id = (database, role, caller.session);
        let offer =
            Attachment { server, writable, wants_work: writable, described_ms: Some(self.running_ms) };
        self.attachments.all.insert(id.clone(), offer);
        // The old server's stream is back at a new leader, while another server's claim is waiting.
        if let Some(claim) =
            self.attachments.claims.get_mut(&name).filter(|claim| writable && !claim.is_proposed)
        {
            claim.asked.insert(id.clone());
            self.ask_whereabouts(state, &id);
        }
        let label = validate::cut(label);
        if writable && label != state.databases[database].label {
            self.propose(
                Command::Describe { database: name, label: Some(label), server: None },
                Sequel::Nothing,
            );
        }
        self.dispatch(state, database, &id.1);
        if strays.is_empty() || !writable {
            self.done(caller);
        } else {
            self.propose(Command::Adopt { database, strays }, Sequel::Answer(caller));
        }
        Ok(())
    }

    pub(super) fn detach(&mut self, state: &State, caller: Caller, detach: Detach) {
        let Some(database) = state.databases.id(&detach.database) else { return self.done(caller) };
        let waiting = state.databases[database].discards.get(&detach.role);
        let through = waiting.map_or(0, |queue| queue.done + queue.records.len() as u64);
        let id = (database, detach.role, caller.session);
        if !detach.drain {
            self.attachments.all.remove(&id);
        }
        self.attachments.drains.push((caller, id, through));
        self.review_drains(state);
    }

    pub(super) fn review_drains(&mut self, state: &State) {
        for (caller, id, through) in std::mem::take(&mut self.attachments.drains) {
            let (database, role, session) = &id;
            let serves = self.attachments.all.get(&id).is_some_and(|offer| offer.serves(state, *database));
            let has_discards =
                state.databases[*database].discards.get(role).is_some_and(|queue| queue.done < through);
            let has_undos = self.work.has_undos(*database, role, *session);
            if serves && (has_discards || has_undos || role == STEP_ROLE && self.awaits_turn(state, &id)) {
                self.attachments.drains.push((caller, id, through));
            } else {
                self.attachments.all.remove(&id);
                self.done(caller);
            }
        }
    }

    /// Whether steps that only this stream could finish wait for newer ones, which are making headway.
    fn awaits_turn(&self, state: &State, leaving: &AttachmentId) -> bool {
        let offers = |handler| {
            let all = self.attachments.all.iter();
            all.filter(move |(id, offer)| id.0 == handler && offer.serves(state, handler)).count()
        };
        let mut waiting = (state.transactions.iter())
            .filter(|(_, found)| found.is_decided() && found.steps.contains(&leaving.0))
            .filter_map(|(&xid, found)| Some((xid, *found.steps.last()?)));
        offers(leaving.0) == 1
            && waiting.any(|(xid, next)| self.undo_progress(xid, next).failures == 0 && offers(next) > 0)
    }

    /// Every stream's offers to work on a database.
    pub fn attachments(&self, state: &State) -> Vec<AttachmentReport> {
        let report = |((database, role, session), offer): (&AttachmentId, &Attachment)| AttachmentReport {
            database: *database,
            service: self.sessions.service(*session),
            role: role.clone(),
            server: offer.server.clone(),
            serves: offer.serves(state, *database),
        };
        self.attachments.all.iter().map(report).collect()
    }
}
