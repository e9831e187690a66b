//! The requests that concern locks: Register, Reserve, Release and Check.

use std::collections::{BTreeMap, BTreeSet};

use rescind_proto::{
    Blocked, Blocker, Check, Context, LockSet, Refusal, Register, Release, Reserve, Xid, cause::Kind, owner,
    refusal::Code, server_message::Body,
};

use super::{
    Caller, Contention, Leader, Read, Sequel, SessionId, WaitReport,
    queues::{Owner, Wait, WaitId},
    validate::{self, Checked, Verdict, required},
};
use crate::state::{Command, DatabaseId, Key, Registration, State, Status, refusal};

/// How long reservations outlast their owner's last request or hand-off.
const RESERVATION_MS: u64 = 10_000;
const MAX_WAITS: usize = 200_000;
const MAX_CONTENDED_KEYS: usize = 1000;

/// The set that names a key, and the key's label if it has one.
fn describe(sets: &[LockSet], key: Key) -> (&LockSet, String) {
    let mut found =
        sets.iter().filter_map(|set| Some((set, set.keys.iter().position(|&hash| hash == key.hash)?)));
    let (set, index) = found.next().expect("the key came from these sets");
    (set, set.labels.get(index).cloned().unwrap_or_default())
}

fn database_id(state: &State, name: &str) -> DatabaseId {
    state.databases.id(name).expect("a request waits until its database is recorded")
}

impl Leader {
    /// The id of a transaction that may take locks. Without one, the caller will be told that it is too late.
    fn open_xid(&mut self, state: &State, caller: Caller, context: &mut Context) -> Checked<Option<Xid>> {
        match self.authenticate(state, context)? {
            Verdict::Sealed(xid) if state.is_open(xid) => {
                self.note_nesting(context);
                Ok(Some(xid))
            }
            Verdict::Sealed(xid) | Verdict::NoLease(xid) => {
                self.out.reads.push(Read::TooLate(caller, xid));
                Ok(None)
            }
        }
    }

    fn ticket(&self, session: SessionId, number: u64) -> Owner {
        Owner::Ticket { lease: self.sessions.get(session).map_or(0, |session| session.lease), number }
    }

    fn identify(&mut self, state: &State, caller: Caller, owner: &mut owner::Kind) -> Checked<Option<Owner>> {
        Ok(match owner {
            owner::Kind::Transaction(context) => {
                self.open_xid(state, caller, context)?.map(Owner::Transaction)
            }
            owner::Kind::Ticket(number) => Some(self.ticket(caller.session, *number)),
        })
    }

    pub(super) fn register(&mut self, state: &State, caller: Caller, register: Register) -> Checked {
        let Register { context, database, mut locks, branch } = register;
        let (mut context, database) = (required(context, "context")?, database_id(state, &database));
        validate::locks(&mut locks)?;
        let Some(xid) = self.open_xid(state, caller, &mut context)? else { return Ok(()) };
        state.check_settled(database)?;
        let owner = Owner::Transaction(xid);
        if let Some((key, other)) = self.first_blocked(state, owner, database, &locks) {
            return Err(self.blocked(state, Code::Locked, other, &locks, key));
        }
        self.admit(state, xid, database)?;
        // Reserved until the entry is applied, so that nobody is promised the same keys meanwhile.
        let keys = self.take_all(owner, database, &locks, caller.session);
        let service = self.sessions.service(caller.session);
        let registration = Registration { context, database, locks, branch, service };
        self.propose(Command::Register(registration), Sequel::Registered(caller, xid, keys));
        Ok(())
    }

    pub(super) fn reserve(&mut self, state: &State, caller: Caller, reserve: Reserve) -> Checked {
        let Reserve { owner, database, locks: mut sets, wait_ms, holds_rows, observes } = reserve;
        let (mut asker, database) =
            (required(owner.and_then(|owner| owner.kind), "owner")?, database_id(state, &database));
        validate::locks(&mut sets)?;
        let Some(owner) = self.identify(state, caller, &mut asker)? else { return Ok(()) };
        state.check_settled(database)?;
        self.check_room(self.queues.key_count())?;
        match self.first_blocked(state, owner, database, &sets) {
            None => {
                self.take_all(owner, database, &sets, caller.session);
                self.done(caller);
            }
            Some((key, other)) if wait_ms == 0 => {
                return Err(self.blocked(state, Code::Locked, other, &sets, key));
            }
            Some(_) if self.queues.waits.len() >= MAX_WAITS => {
                return Err(refusal(Code::Overloaded, "too many requests are waiting for locks"));
            }
            Some((key, _)) => {
                if !observes {
                    self.count_wait(&sets, key);
                }
                let (since_ms, until_ms) = (self.now_ms, self.now_ms.saturating_add(wait_ms));
                let (missing, gained) = Default::default();
                let wait = Wait {
                    caller,
                    owner,
                    database,
                    sets,
                    holds_rows,
                    observes,
                    since_ms,
                    until_ms,
                    missing,
                    gained,
                };
                let id = self.queues.enqueue(&state.locks, wait);
                if holds_rows {
                    self.give_way_if_due(state, id);
                }
            }
        }
        if let (Some(claimant), owner::Kind::Transaction(context)) =
            (self.queues.claimants.get_mut(&owner), asker)
        {
            claimant.context.get_or_insert_with(|| Box::new(context));
        }
        self.serve_queues(state);
        Ok(())
    }

    pub(super) fn release(&mut self, state: &State, session: SessionId, release: Release) {
        let owner = match release.owner.and_then(|owner| owner.kind) {
            Some(owner::Kind::Ticket(number)) => self.ticket(session, number),
            Some(owner::Kind::Transaction(mut context)) => match self.authenticate(state, &mut context) {
                Ok(Verdict::Sealed(xid)) => Owner::Transaction(xid),
                _ => return,
            },
            None => return,
        };
        let Some(database) = state.databases.id(&release.database) else { return };
        let Some(claimant) = self.queues.claimants.get(&owner) else { return };
        let keys: BTreeSet<Key> = release.keys.into_iter().map(|hash| Key { database, hash }).collect();
        for id in claimant.waits.clone() {
            let wait = &self.queues.waits[&id];
            if wait.caller.session == session && wait.missing.keys().any(|key| keys.contains(key)) {
                self.fail_wait(state, id, Code::Locked);
            }
        }
        self.queues.release(&state.locks, owner, keys.into_iter().collect());
        self.serve_queues(state);
    }

    pub(super) fn check(&mut self, state: &State, caller: Caller, mut check: Check) -> Checked {
        let mut asker = required(check.owner.take().and_then(|owner| owner.kind), "owner")?;
        validate::locks(&mut check.locks)?;
        if let Some(owner) = self.identify(state, caller, &mut asker)? {
            self.out.reads.push(Read::Check(caller, owner, database_id(state, &check.database), check.locks));
        }
        Ok(())
    }

    pub(super) fn answer_check(
        &mut self,
        state: &State,
        caller: Caller,
        owner: Owner,
        database: DatabaseId,
        sets: &[LockSet],
    ) {
        if let Err(refusal) = state.check_settled(database) {
            return self.refuse(caller, refusal);
        }
        let mut blocked = Blocked::default();
        for (key, mode) in Key::each(database, sets) {
            if let Some(other) = self.queues.blocker(&state.locks, key, owner, mode) {
                blocked.keys.push(key.hash);
                blocked.blocker.get_or_insert_with(|| self.name_blocker(state, other, sets, key));
            }
        }
        self.send(caller, Body::Blocked(blocked));
    }

    fn first_blocked(
        &self,
        state: &State,
        owner: Owner,
        database: DatabaseId,
        sets: &[LockSet],
    ) -> Option<(Key, Owner)> {
        Key::each(database, sets)
            .find_map(|(key, mode)| Some((key, self.queues.blocker(&state.locks, key, owner, mode)?)))
    }

    fn take_all(
        &mut self,
        owner: Owner,
        database: DatabaseId,
        sets: &[LockSet],
        session: SessionId,
    ) -> Vec<Key> {
        let take = |(key, mode)| {
            self.queues.take(key, owner, mode, session);
            key
        };
        let keys = Key::each(database, sets).map(take).collect();
        self.renew(owner);
        keys
    }

    fn renew(&mut self, owner: Owner) {
        if let Some(claimant) = self.queues.claimants.get_mut(&owner) {
            claimant.expires_ms = self.running_ms + RESERVATION_MS;
        }
    }

    /// Answers the waits that have all of their keys, and breaks any cycle that has formed.
    pub(super) fn serve_queues(&mut self, state: &State) {
        loop {
            for id in std::mem::take(&mut self.queues.granted) {
                if let Some(wait) = self.queues.remove(&state.locks, id) {
                    self.renew(wait.owner);
                    self.done(wait.caller);
                }
            }
            let Some(suspect) = self.queues.suspects.pop() else { return };
            self.break_cycles(state, suspect);
        }
    }

    /// A caller that keeps database locks must not stand behind others, or in the way of a rollback.
    fn give_way_if_due(&mut self, state: &State, id: WaitId) {
        let Some(wait) = self.queues.waits.get(&id) else { return };
        let is_undoing =
            |xid| state.transactions.get(&xid).is_some_and(|holder| holder.status != Status::Open);
        let is_due = wait.missing.keys().any(|&key| {
            self.queues.ahead(key, id).any(|other| other != wait.owner)
                || state.locks.owners(key).any(is_undoing)
        });
        if is_due {
            self.fail_wait(state, id, Code::GiveWay);
        }
    }

    pub(super) fn fail_wait(&mut self, state: &State, id: WaitId, code: Code) {
        let Some(wait) = self.queues.waits.get(&id) else { return };
        // With nothing missing, it is about to be granted.
        let Some(&key) = wait.missing.keys().next() else { return };
        let mut others = self.queues.holders(&state.locks, key).chain(self.queues.ahead(key, id));
        let other = others.find(|&other| other != wait.owner).unwrap_or(wait.owner);
        drop(others);
        let (caller, refusal) = (wait.caller, self.blocked(state, code, other, &wait.sets, key));
        self.queues.cancel(&state.locks, id);
        self.refuse(caller, refusal);
    }

    /// A transaction is decided: it waits no more, and whoever could hold up its rollback gives way.
    pub(super) fn end_locking(&mut self, state: &State, xid: Xid) {
        for wait in self.queues.evict(&state.locks, Owner::Transaction(xid)) {
            let mut refusal = state.too_late(xid);
            let cause = refusal.outcome.as_ref().and_then(|outcome| outcome.cause.as_ref());
            if let Some(cause) = cause.filter(|cause| cause.kind() == Kind::Deadlock) {
                refusal.message = format!("transaction {xid} was rolled back: {}", cause.detail);
                refusal.code = Code::Deadlock.into();
            }
            refusal.blocker = wait.missing.keys().next().and_then(|&key| {
                let other = self.queues.holders(&state.locks, key).find(|&other| other != wait.owner)?;
                Some(self.name_blocker(state, other, &wait.sets, key))
            });
            self.refuse(wait.caller, refusal);
        }
        if state.transactions.contains_key(&xid) {
            let holds = |&key: &Key| state.locks.mode_of(key, xid).is_some();
            let in_the_way =
                self.queues.holding_rows.iter().filter(|id| self.queues.waits[id].missing.keys().any(holds));
            for id in in_the_way.copied().collect::<Vec<_>>() {
                self.fail_wait(state, id, Code::GiveWay);
            }
        }
    }

    pub(super) fn expire_waits(&mut self, state: &State) {
        let overdue = self.queues.waits.iter().filter(|(_, wait)| wait.until_ms <= self.now_ms);
        for (id, observes) in overdue.map(|(&id, wait)| (id, wait.observes)).collect::<Vec<_>>() {
            self.counters.lock_timeouts += u64::from(!observes);
            self.fail_wait(state, id, Code::LockTimeout);
        }
        // A transaction with no record yet gets no effect when its time or lease runs out.
        let is_over = |xid: Xid| xid.deadline_at_ms <= state.now_ms || !state.leases.contains_key(&xid.lease);
        let (mut over, mut idle) = (Vec::new(), Vec::new());
        for (&owner, claimant) in &self.queues.claimants {
            over.extend(owner.xid().filter(|&xid| is_over(xid)));
            idle.extend(
                (claimant.waits.is_empty() && claimant.expires_ms <= self.running_ms).then_some(owner),
            );
        }
        over.into_iter().for_each(|xid| self.end_locking(state, xid));
        idle.into_iter().for_each(|owner| drop(self.queues.evict(&state.locks, owner)));
        self.nested.retain(|&(outer, inner)| state.is_open(outer) && state.is_open(inner));
        self.serve_queues(state);
    }

    fn name_blocker(&self, state: &State, other: Owner, sets: &[LockSet], key: Key) -> Blocker {
        let name = self.context_of(state, other).map(|context| context.name.clone()).unwrap_or_default();
        Blocker { xid: other.xid(), name, table: describe(sets, key).0.table.clone() }
    }

    fn blocked(&self, state: &State, code: Code, other: Owner, sets: &[LockSet], key: Key) -> Box<Refusal> {
        let blocker = self.name_blocker(state, other, sets, key);
        let who = match blocker.xid {
            Some(xid) => format!("transaction {xid} ({})", blocker.name),
            None => "a write outside any global transaction".to_owned(),
        };
        let message = match code {
            Code::LockTimeout => format!("the wait for a row of {}, held by {who}, timed out", blocker.table),
            Code::GiveWay => format!("gave way to {who} on a row of {}", blocker.table),
            _ => format!("a row of {} is locked by {who}", blocker.table),
        };
        Box::new(Refusal { blocker: Some(blocker), ..*refusal(code, message) })
    }

    fn count_wait(&mut self, sets: &[LockSet], key: Key) {
        self.counters.lock_waits += 1;
        if self.contention.len() >= MAX_CONTENDED_KEYS && !self.contention.contains_key(&key) {
            let mut by_waits: Vec<(u64, Key)> =
                self.contention.iter().map(|(&key, seen)| (seen.waits, key)).collect();
            by_waits.sort_unstable();
            by_waits[..MAX_CONTENDED_KEYS / 2].iter().for_each(|(_, key)| drop(self.contention.remove(key)));
        }
        let first_wait = || {
            let (set, label) = describe(sets, key);
            Contention { table: set.table.clone(), label, waits: 0 }
        };
        self.contention.entry(key).or_insert_with(first_wait).waits += 1;
    }

    /// The keys that were waited for most.
    pub fn contention(&self) -> &BTreeMap<Key, Contention> {
        &self.contention
    }

    /// Every request that waits for a lock, oldest first.
    pub fn waits(&self, state: &State) -> Vec<WaitReport> {
        const MAX_BLOCKERS: usize = 20;
        let report = |(&id, wait): (&WaitId, &Wait)| {
            let (&key, &rank) = wait.missing.first_key_value()?;
            let (set, label) = describe(&wait.sets, key);
            let holders = self.queues.holders(&state.locks, key).filter(|&other| other != wait.owner);
            let blockers: BTreeSet<Xid> = holders.filter_map(Owner::xid).take(MAX_BLOCKERS).collect();
            Some(WaitReport {
                xid: wait.owner.xid(),
                name: self
                    .context_of(state, wait.owner)
                    .map(|context| context.name.clone())
                    .unwrap_or_default(),
                service: self.sessions.service(wait.caller.session),
                key,
                mode: set.mode(),
                table: set.table.clone(),
                label,
                missing_keys: wait.missing.len(),
                position: self.queues.position(key, rank, id),
                since_ms: wait.since_ms,
                blockers: blockers.into_iter().collect(),
            })
        };
        self.queues.waits.iter().filter(|(_, wait)| !wait.observes).filter_map(report).collect()
    }
}
