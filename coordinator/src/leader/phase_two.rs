//! Hands undos, discards and inspections to attached streams, and retries them with back-off.
//!
//! All of it is safe to repeat and to race, so a job whose fate is unknown is simply sent again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rescind_proto::{
    Discard, Inspect, Inspection, ServerMessage, Undo, Work, Xid, server_message::Body, undo::OnConflict,
    work, work_result::Result as Worked,
};

use super::{Leader, Sequel, SessionId, UndoProgress, validate::cut};
use crate::{
    node::{Failure, Reply},
    state::{Command, DatabaseId, Part, Resolution, State, Status},
};

const FIRST_RETRY_MS: u64 = 50;
const LAST_RETRY_MS: u64 = 5000;
const WORK_TIMEOUT_MS: u64 = 60_000;
const DESCRIBE_TIMEOUT_MS: u64 = 5000;
const MAX_UNDOS_PER_QUEUE: usize = 128;
const MAX_DISCARD_RECORDS: usize = 1000;

pub(super) enum Job {
    /// With how many branches will be left after it.
    Undo {
        xid: Xid,
        round: u32,
        left: usize,
        queue: usize,
    },
    Discard {
        through: u64,
    },
    Inspect(Reply<Inspection>),
    Describe,
}

#[derive(Default)]
pub(super) struct Dispatcher {
    last_id: u64,
    assigned: BTreeMap<u64, Assignment>,
    lanes: BTreeMap<(DatabaseId, String), Lane>,
    progress: BTreeMap<(Xid, DatabaseId), UndoProgress>,
    retries: BTreeSet<(u64, Xid, DatabaseId)>,
}

struct Assignment {
    session: SessionId,
    database: DatabaseId,
    role: String,
    job: Job,
    /// In running time.
    overdue_ms: u64,
}

/// One role's work in one database.
#[derive(Default)]
struct Lane {
    /// First attempts, and those that follow a failure, so that work which keeps hanging holds up no other.
    undos: [Queue; 2],
    is_discarding: bool,
    discard_failures: u32,
    discard_at_ms: u64,
}

#[derive(Default)]
struct Queue {
    /// Each with the round for which it was queued.
    waiting: VecDeque<(Xid, u32)>,
    running: usize,
}

fn back_off_ms(failures: u32) -> u64 {
    (FIRST_RETRY_MS << failures.saturating_sub(1).min(16)).min(LAST_RETRY_MS)
}

fn due_part(state: &State, xid: Xid, database: DatabaseId) -> Option<&Part> {
    let transaction = state.transactions.get(&xid).filter(|found| found.is_decided())?;
    transaction.part(database).filter(|part| part.is_due() && !transaction.holds_back(part))
}

impl Dispatcher {
    /// Whether a role has undos that wait for a stream, or that this stream is working on.
    pub(super) fn has_undos(&self, database: DatabaseId, role: &str, session: SessionId) -> bool {
        self.lanes
            .get(&(database, role.to_owned()))
            .is_some_and(|lane| lane.undos.iter().any(|queue| !queue.waiting.is_empty()))
            || self
                .assigned
                .values()
                .any(|work| (work.session, work.database, work.role.as_str()) == (session, database, role))
    }

    fn lane(&mut self, database: DatabaseId, role: &str) -> &mut Lane {
        self.lanes.entry((database, role.to_owned())).or_default()
    }
}

impl Leader {
    /// How a database's rollback is going.
    pub fn undo_progress(&self, xid: Xid, database: DatabaseId) -> UndoProgress {
        self.work.progress.get(&(xid, database)).cloned().unwrap_or_default()
    }

    pub(super) fn forget_progress(&mut self, xid: Xid) {
        let all = self.work.progress.range((xid, DatabaseId(0))..=(xid, DatabaseId(u32::MAX)));
        for key in all.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.work.progress.remove(&key);
        }
    }

    pub(super) fn undo_due(&mut self, state: &State, xid: Xid, database: DatabaseId) {
        let Some(part) = due_part(state, xid, database) else { return };
        let progress = self.work.progress.entry((xid, database)).or_default();
        let queue = usize::from(progress.failures > 0);
        if let Some(at_ms) = progress.retry_at_ms.take() {
            self.work.retries.remove(&(at_ms, xid, database));
        }
        let role = part.next_role().unwrap_or_default();
        self.work.lane(database, role).undos[queue].waiting.push_back((xid, part.round));
        self.dispatch(state, database, role);
    }

    /// Sends a lane's undos, as far as it has room and a stream to take them.
    pub(super) fn dispatch(&mut self, state: &State, database: DatabaseId, role: &str) {
        (0..2).for_each(|queue| self.dispatch_queue(state, database, role, queue));
    }

    fn dispatch_queue(&mut self, state: &State, database: DatabaseId, role: &str, queue: usize) {
        loop {
            let undos = &mut self.work.lane(database, role).undos[queue];
            let Some(&(xid, round)) = undos.waiting.front().filter(|_| undos.running < MAX_UNDOS_PER_QUEUE)
            else {
                return;
            };
            let Some(part) = due_part(state, xid, database).filter(|part| part.round == round) else {
                undos.waiting.pop_front();
                continue;
            };
            let Some(session) = self.attachments.pick(state, database, role) else { return };
            undos.waiting.pop_front();
            undos.running += 1;
            self.work.progress.entry((xid, database)).or_default().running = true;
            let (on_conflict, fingerprint) = match &part.resolution {
                Resolution::Stop => (OnConflict::Stop, Vec::new()),
                Resolution::KeepCurrent => (OnConflict::KeepCurrent, Vec::new()),
                Resolution::Restore(fingerprint) => (OnConflict::Restore, fingerprint.clone()),
            };
            let transaction = &state.transactions[&xid];
            let (branches, trace_id) = (part.next_run(), transaction.context.trace_id.clone());
            let committed = transaction.status == Status::Committed;
            let job = Job::Undo { xid, round, left: part.left - branches.len(), queue };
            let undo = Undo {
                xid: Some(xid),
                branches,
                on_conflict: on_conflict.into(),
                fingerprint,
                trace_id,
                committed,
            };
            self.assign(state, session, database, role.to_owned(), job, work::Job::Undo(undo));
        }
    }

    /// Sends one batch of a lane's discards, if it has this many and none is under way.
    fn discard(&mut self, state: &State, database: DatabaseId, role: &str, at_least: usize) {
        let queue = &state.databases[database].discards[role];
        if queue.records.len() < at_least {
            return;
        }
        let lane = self.work.lane(database, role);
        if lane.is_discarding || self.now_ms < lane.discard_at_ms {
            return;
        }
        let Some(session) = self.attachments.pick(state, database, role) else { return };
        lane.is_discarding = true;
        let records: Vec<_> = queue.records.iter().take(MAX_DISCARD_RECORDS).copied().collect();
        let job = Job::Discard { through: queue.done + records.len() as u64 };
        self.assign(state, session, database, role.to_owned(), job, work::Job::Discard(Discard { records }));
    }

    pub(super) fn discard_recorded(&mut self, state: &State, database: DatabaseId, role: String) {
        self.work.lane(database, &role).is_discarding = false;
        self.discard(state, database, &role, MAX_DISCARD_RECORDS);
    }

    /// Asks a service what the next undo in this database would meet.
    pub(crate) fn inspect(
        &mut self,
        state: &State,
        xid: Xid,
        database: DatabaseId,
        reply: Reply<Inspection>,
    ) {
        let part = state.transactions.get(&xid).and_then(|transaction| transaction.part(database));
        let Some((part, role)) = part.and_then(|part| Some((part, part.next_role()?))) else {
            return drop(
                reply.send(Err(Failure::Refused(format!("{xid} has nothing to undo in that database")))),
            );
        };
        let Some(session) = self.attachments.pick(state, database, role) else {
            let label = &state.databases[database].label;
            let reason = format!("no service is attached to {label} as {role:?}: start one");
            return drop(reply.send(Err(Failure::Refused(reason))));
        };
        let inspect = work::Job::Inspect(Inspect { xid: Some(xid), branches: part.next_run() });
        self.assign(state, session, database, role.to_owned(), Job::Inspect(reply), inspect);
    }

    pub(super) fn assign(
        &mut self,
        state: &State,
        session: SessionId,
        database: DatabaseId,
        role: String,
        job: Job,
        order: work::Job,
    ) {
        self.work.last_id += 1;
        let id = self.work.last_id;
        let work =
            Work { database: state.databases[database].name.clone(), role: role.clone(), job: Some(order) };
        self.out.messages.push((session, ServerMessage { id, body: Some(Body::Work(work)) }));
        let timeout_ms = if matches!(job, Job::Describe) { DESCRIBE_TIMEOUT_MS } else { WORK_TIMEOUT_MS };
        self.work.assigned.insert(
            id,
            Assignment { session, database, role, job, overdue_ms: self.running_ms + timeout_ms },
        );
    }

    pub(super) fn work_result(&mut self, state: &State, session: SessionId, id: u64, result: Option<Worked>) {
        if self.work.assigned.get(&id).is_none_or(|assignment| assignment.session != session) {
            return;
        }
        let Some(Assignment { database, role, job, .. }) = self.work.assigned.remove(&id) else { return };
        let error = |result| match result {
            Some(Worked::Failed(error) | Worked::Stopped(error)) => cut(error),
            _ => "the service's answer did not fit the job".to_owned(),
        };
        match (job, result) {
            (Job::Undo { xid, round, left, queue }, result) => {
                self.work.lane(database, &role).undos[queue].running -= 1;
                if let Some(progress) = self.work.progress.get_mut(&(xid, database)) {
                    progress.running = false;
                    if matches!(result, Some(Worked::Finished(_))) {
                        (progress.failures, progress.last_error) = (0, None);
                    }
                }
                match result {
                    Some(Worked::Finished(_)) => {
                        self.propose(Command::Undone { xid, database, round, left }, Sequel::Nothing)
                    }
                    Some(Worked::Stopped(reason)) => {
                        tracing::warn!(%xid, database = state.databases[database].label, "a rollback has stopped for an admin");
                        self.propose(
                            Command::Stopped { xid, database, round, reason: cut(reason) },
                            Sequel::Nothing,
                        );
                    }
                    other => self.undo_failed(state, xid, database, round, error(other)),
                }
                self.dispatch(state, database, &role);
            }
            (Job::Discard { through }, Some(Worked::Finished(_))) => {
                self.work.lane(database, &role).discard_failures = 0;
                self.propose(
                    Command::Discarded { database, role: role.clone(), through },
                    Sequel::Discarded(database, role),
                );
            }
            (Job::Discard { .. }, _) => {
                self.counters.work_failures += 1;
                let lane = self.work.lane(database, &role);
                lane.is_discarding = false;
                lane.discard_failures += 1;
                lane.discard_at_ms = self.now_ms + back_off_ms(lane.discard_failures);
            }
            (Job::Inspect(reply), Some(Worked::Inspection(inspection))) => drop(reply.send(Ok(inspection))),
            (Job::Inspect(reply), other) => drop(reply.send(Err(Failure::Refused(error(other))))),
            (Job::Describe, Some(Worked::Description(found))) => {
                self.described(state, (database, role, session), Some(found))
            }
            (Job::Describe, _) => self.described(state, (database, role, session), None),
        }
    }

    fn undo_failed(&mut self, state: &State, xid: Xid, database: DatabaseId, round: u32, error: String) {
        self.counters.work_failures += 1;
        if due_part(state, xid, database).is_some_and(|part| part.round == round) {
            let progress = self.work.progress.entry((xid, database)).or_default();
            progress.failures += 1;
            progress.last_error = Some(error);
            let at_ms = *progress.retry_at_ms.insert(self.now_ms + back_off_ms(progress.failures));
            self.work.retries.insert((at_ms, xid, database));
        }
    }

    /// Counts as failed whatever a stream that has ended was working on.
    pub(super) fn recall_work(&mut self, state: &State, session: SessionId) {
        self.fail_assignments(state, "the service disconnected", |assignment| assignment.session == session);
    }

    fn fail_assignments(&mut self, state: &State, error: &str, is_lost: impl Fn(&Assignment) -> bool) {
        let lost = self.work.assigned.iter().filter(|(_, assignment)| is_lost(assignment));
        for (id, session) in lost.map(|(&id, assignment)| (id, assignment.session)).collect::<Vec<_>>() {
            self.work_result(state, session, id, Some(Worked::Failed(error.to_owned())));
        }
    }

    pub(super) fn review_work(&mut self, state: &State) {
        let running_ms = self.running_ms;
        self.fail_assignments(state, "the service did not answer in time", |assignment| {
            assignment.overdue_ms <= running_ms
        });
        while let Some(&(_, xid, database)) = self.work.retries.first().filter(|retry| retry.0 <= self.now_ms)
        {
            self.work.retries.pop_first();
            self.undo_due(state, xid, database);
        }
        for (id, database) in state.databases.iter() {
            database.discards.keys().for_each(|role| self.discard(state, id, role, 1));
        }
    }
}
