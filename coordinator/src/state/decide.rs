//! Phase one: a transaction's record is made, takes locks and branches, and is decided.

use rescind_proto::{Blocker, Cause, Context, LockSet, Outcome, Refusal, Xid, outcome, refusal::Code};

use super::{
    Answer, Branch, DatabaseId, Effect, Key, Part, RECENT_TRANSACTIONS, RETENTION_MS, Registration, State,
    Status, Transaction, outcomes::Ending, refusal,
};

impl State {
    /// What became of a transaction. It never guesses.
    pub fn outcome(&self, xid: Xid) -> Outcome {
        if let Some(transaction) = self.transactions.get(&xid) {
            return transaction.outcome();
        }
        let has_lease = self.leases.contains_key(&xid.lease);
        let is_remembered = (has_lease || self.outcomes.has_lapsed(xid.lease))
            && self.now_ms < xid.deadline_at_ms.saturating_add(RETENTION_MS);
        let (state, cause) = match self.outcomes.get(xid) {
            Some(Ending::Committed) => (outcome::State::Committed, None),
            Some(Ending::RolledBack(kind)) => {
                let recent = self.recently_rolled_back.iter().rev().find(|recent| recent.xid() == xid);
                let cause = recent.and_then(|recent| recent.cause.clone());
                (outcome::State::RolledBack, cause.or_else(|| Some(super::cause(kind, ""))))
            }
            None if has_lease && self.now_ms < xid.deadline_at_ms => (outcome::State::Open, None),
            None if is_remembered => (outcome::State::Unused, None),
            None => (outcome::State::Forgotten, None),
        };
        Outcome { state: state.into(), cause, stop_reason: String::new() }
    }

    /// Whether the transaction may still take locks and be decided, with or without a record so far.
    pub fn is_open(&self, xid: Xid) -> bool {
        match self.transactions.get(&xid) {
            Some(transaction) => transaction.status == Status::Open,
            None => self.outcome(xid).state() == outcome::State::Open,
        }
    }

    /// What work for a transaction that is no longer open is told.
    pub fn too_late(&self, xid: Xid) -> Box<Refusal> {
        let outcome = self.outcome(xid);
        let fate = match outcome.state() {
            outcome::State::Committed => "has committed",
            outcome::State::Unused => "has passed its deadline, or the service that began it went away",
            outcome::State::Open | outcome::State::Forgotten => "is long over, or belongs to another cluster",
            _ => "has rolled back",
        };
        let mut refusal = refusal(Code::TooLate, format!("transaction {xid} {fate}"));
        refusal.outcome = Some(outcome);
        refusal
    }

    /// Refuses a database that holds inherited undo records.
    pub fn check_settled(&self, database: DatabaseId) -> Result<(), Box<Refusal>> {
        let database = &self.databases[database];
        let Some(first) = database.unsettled.first() else { return Ok(()) };
        let message = format!(
            "{} holds undo records of {} transactions that another cluster began, such as {first}; \
             it takes writes once an admin has settled them in the dashboard or with `rescind tx resolve`",
            database.label,
            database.unsettled.len(),
        );
        Err(refusal(Code::DatabaseUnsettled, message))
    }

    /// Names a transaction that is in the way on a table.
    pub fn blocker(&self, xid: Xid, table: &str) -> Blocker {
        let name = self.transactions.get(&xid).map(|holder| holder.context.name.clone());
        Blocker { xid: Some(xid), name: name.unwrap_or_default(), table: table.to_owned() }
    }

    pub(super) fn register(&mut self, registration: Registration) -> Answer {
        let Registration { context, database, mut locks, branch, service } = registration;
        let xid = context.xid.unwrap_or_default();
        self.totals.steps += 1;
        if let Err(refusal) = self.check_registration(xid, database, &locks) {
            return Answer::Refused(refusal);
        }
        let mut tables: Vec<String> = locks.iter().map(|set| set.table.clone()).collect();
        tables.dedup();
        locks.retain_mut(|set| self.take_new_keys(xid, database, set));
        let registered_at_ms = self.now_ms;
        let transaction = self.open(context);
        let part = transaction.enter(database);
        part.lock_count += locks.iter().map(|set| set.keys.len()).sum::<usize>();
        if part.locks.is_empty() {
            part.locks = locks;
        } else {
            part.locks.append(&mut locks);
        }
        let branch = branch.map(|reference| Branch { reference, service, registered_at_ms, tables });
        if branch.is_some_and(|branch| transaction.add(database, branch)) {
            self.totals.branches += 1;
        }
        Answer::Done
    }

    /// The leader has made these checks already, but only those made here count.
    fn check_registration(
        &self,
        xid: Xid,
        database: DatabaseId,
        sets: &[LockSet],
    ) -> Result<(), Box<Refusal>> {
        if !self.is_open(xid) {
            return Err(self.too_late(xid));
        }
        self.check_settled(database)?;
        for set in sets {
            let mut keys = Key::each(database, std::slice::from_ref(set));
            if let Some(holder) = keys.find_map(|(key, mode)| self.locks.blocker(key, Some(xid), mode)) {
                let mut refusal =
                    refusal(Code::Locked, format!("{holder} has locked a row of {}", set.table));
                refusal.blocker = Some(self.blocker(holder, &set.table));
                return Err(refusal);
            }
        }
        Ok(())
    }

    /// Leaves in the set only the keys that the transaction lacked, and says whether there are any.
    fn take_new_keys(&mut self, xid: Xid, database: DatabaseId, set: &mut LockSet) -> bool {
        let mode = set.mode();
        let mut labels = std::mem::take(&mut set.labels).into_iter();
        set.keys.retain(|&hash| {
            let is_new = self.locks.take(Key { database, hash }, xid, mode);
            set.labels.extend(labels.next().filter(|_| is_new));
            is_new
        });
        set.keys.shrink_to_fit();
        !set.keys.is_empty()
    }

    /// The record of a transaction that is open.
    fn open(&mut self, context: Context) -> &mut Transaction {
        let xid = context.xid.unwrap_or_default();
        self.transactions.entry(xid).or_insert_with(|| {
            self.deadlines.insert((xid.deadline_at_ms, xid));
            Transaction::new(context, self.leases[&xid.lease].service.clone(), Status::Open)
        })
    }

    /// Commits, or with a cause rolls back, unless the transaction is decided already.
    pub(super) fn decide(
        &mut self,
        context: Context,
        cause: Option<Cause>,
        effects: &mut Vec<Effect>,
    ) -> Answer {
        let xid = context.xid.unwrap_or_default();
        self.totals.steps += 1;
        if self.is_open(xid) {
            self.open(context);
            self.record_decision(xid, cause, effects);
        }
        Answer::Outcome(self.outcome(xid))
    }

    /// Rolls back a transaction that has a record and is open, and says whether it was.
    pub fn roll_back(&mut self, xid: Xid, cause: Cause, effects: &mut Vec<Effect>) -> bool {
        let is_open = self.transactions.get(&xid).is_some_and(|found| found.status == Status::Open);
        if is_open {
            self.record_decision(xid, Some(cause), effects);
        }
        is_open
    }

    pub(super) fn record_decision(&mut self, xid: Xid, cause: Option<Cause>, effects: &mut Vec<Effect>) {
        let transaction = self.transactions.get_mut(&xid).expect("only a recorded transaction is decided");
        assert!(transaction.decided_at_ms.is_none(), "{xid} is decided twice");
        self.deadlines.remove(&(xid.deadline_at_ms, xid));
        transaction.status = if cause.is_none() { Status::Committed } else { Status::RolledBack };
        transaction.cause = cause;
        transaction.decided_at_ms = Some(self.now_ms);
        self.totals.count_decision(transaction, self.now_ms);
        effects.push(Effect::Decided(xid));
        for part in &mut transaction.parts {
            if transaction.status == Status::Committed && !part.is_step() {
                part.left = 0;
                for branch in &part.branches {
                    self.databases[part.database].discard(xid, &branch.reference);
                }
            } else if part.is_due() {
                effects.push(Effect::UndoDue(xid, part.database));
            }
        }
        self.wind_down(xid, effects);
    }

    /// Frees the locks that a decided transaction needs no more, and retires it once it needs none.
    pub(super) fn wind_down(&mut self, xid: Xid, effects: &mut Vec<Effect>) {
        let transaction = self.transactions.get_mut(&xid).expect("only a recorded transaction winds down");
        let is_committed = transaction.status == Status::Committed;
        for part in transaction.parts.iter_mut().filter(|part| part.left == 0) {
            self.databases[part.database].unsettled.remove(&xid);
            for set in std::mem::take(&mut part.locks) {
                for &hash in &set.keys {
                    self.locks.free(Key { database: part.database, hash }, xid);
                }
                effects.push(Effect::Freed(part.database, set.keys));
            }
        }
        let had_work = !is_committed || transaction.parts.iter().any(Part::is_step);
        if had_work && !transaction.parts.iter().any(Part::is_due) {
            effects.push(Effect::Settled(xid));
        }
        if transaction.parts.iter().all(|part| part.left == 0) {
            effects.extend((!transaction.context.trace_id.is_empty()).then_some(Effect::Traced(xid)));
            self.retire(xid);
        }
    }

    fn retire(&mut self, xid: Xid) {
        let mut transaction = self.transactions.remove(&xid).expect("it has just wound down");
        transaction.finished_at_ms = Some(self.now_ms);
        let (ending, recent) = match &transaction.cause {
            None => (Ending::Committed, &mut self.recently_committed),
            Some(cause) => (Ending::RolledBack(cause.kind()), &mut self.recently_rolled_back),
        };
        self.outcomes.record(xid, ending, self.now_ms);
        if recent.len() == RECENT_TRANSACTIONS {
            recent.pop_front();
        }
        recent.push_back(transaction);
    }
}
