//! One local transaction's dealings with the coordinator: reserving, checking and registering its locks.

use std::{collections::HashSet, sync::Arc, time::Duration};

use rescind_proto::{
    BranchRef, Check, LockMode, LockSet, MAX_LOCKS_PER_REQUEST, Owner, Register, Release, Reserve, Xid,
    cause, client_message::Body as Request, owner, refusal::Code, server_message::Body as Answer,
};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use crate::{
    Error, ErrorKind, Rescind, context,
    error::new_cause,
    link::{Link, unexpected},
    transaction::{Member, Running},
};

/// The longest wait while holding database locks, which may be in the way of the holder's rollback.
const HOLDING_ROWS_WAIT: Duration = Duration::from_secs(2);

/// What a reservation does about keys that are taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    No,
    /// The caller holds no database locks.
    Queue,
    HoldingRows,
    /// As `Queue`, only to hear when they are free.
    Observe,
}

enum Party {
    Transaction(Running),
    Alone { ticket: u64 },
}

pub(crate) struct Branch {
    link: Link,
    database: Arc<str>,
    party: Party,
    /// Keys that may be reserved or queued for, and are not registered.
    reserved: HashSet<u64>,
    /// Those of them that an earlier run queued to share.
    shared: Vec<u64>,
    /// When the statement first waited.
    waiting_since: Option<Instant>,
    /// The coordinator may know of an undo record whose local transaction has no known outcome.
    in_doubt: bool,
    span: Span,
}

impl Branch {
    /// A branch of the transaction in scope, which can't commit until this is dropped.
    pub fn current(rescind: &Rescind, database: &Arc<str>) -> Result<Option<Self>, Error> {
        let Some(member) = context::current() else { return Ok(None) };
        let span = tracing::debug_span!("rescind.branch", xid = %member.xid, database = &**database);
        Ok(Some(Self::new(rescind, database, Party::Transaction(member.start_branch()?), span)))
    }

    /// A write outside any global transaction.
    pub fn alone(rescind: &Rescind, database: &Arc<str>) -> Self {
        Self::new(rescind, database, Party::Alone { ticket: rescind.link.next_number() }, Span::none())
    }

    fn new(rescind: &Rescind, database: &Arc<str>, party: Party, span: Span) -> Self {
        let (link, database) = (rescind.link.clone(), database.clone());
        Self {
            link,
            database,
            party,
            reserved: HashSet::new(),
            shared: Vec::new(),
            waiting_since: None,
            in_doubt: false,
            span,
        }
    }

    pub fn xid(&self) -> Option<Xid> {
        self.member().map(|member| member.xid)
    }

    /// The time to the transaction's deadline; for a lone write, a whole default timeout.
    pub fn time_left(&self) -> Duration {
        self.member().map_or(self.link.waits.transaction, Member::time_left)
    }

    /// Restarts the budget for lock waits, which otherwise spans a statement's reruns.
    pub fn next_statement(&mut self) {
        self.waiting_since = None;
    }

    pub async fn reserve(&mut self, locks: Vec<LockSet>, wait: Wait) -> Result<(), Error> {
        if self.count(&locks)? == 0 {
            return Ok(());
        }
        let wait_ms = match wait {
            Wait::No => 0,
            Wait::Queue | Wait::Observe => self.wait_left(&locks)?.as_millis().max(1),
            Wait::HoldingRows => self.wait_left(&locks)?.min(HOLDING_ROWS_WAIT).as_millis().max(1),
        };
        let span = match (wait, self.xid()) {
            (Wait::No, _) => self.span.clone(),
            (_, xid) => {
                let xid = xid.map(tracing::field::display);
                tracing::debug_span!("rescind.lock_wait", xid, table = locks[0].table)
            }
        };
        if wait == Wait::Queue {
            // A guard that now fails wants its row to itself. Two that kept their shares meanwhile would deadlock.
            let shares =
                locks.iter().filter(|set| set.mode() != LockMode::Exclusive).flat_map(|set| &set.keys);
            let before = std::mem::replace(&mut self.shared, shares.copied().collect());
            if before != self.shared {
                self.send_release(before);
            }
        }
        self.reserved.extend(keys(&locks));
        let reserve = Reserve {
            owner: Some(self.owner()),
            database: self.database.to_string(),
            locks,
            wait_ms: wait_ms.try_into().unwrap_or(u64::MAX),
            holds_rows: wait == Wait::HoldingRows,
            observes: wait == Wait::Observe,
        };
        match self.ask(Request::Reserve(reserve)).instrument(span).await? {
            Answer::Done(_) => Ok(()),
            answer => Err(self.refused(answer)),
        }
    }

    /// Which of these keys could not be taken now.
    pub async fn check(&self, locks: Vec<LockSet>) -> Result<Vec<u64>, Error> {
        if self.count(&locks)? == 0 {
            return Ok(Vec::new());
        }
        let check = Check { owner: Some(self.owner()), database: self.database.to_string(), locks };
        match self.ask(Request::Check(check)).instrument(self.span.clone()).await? {
            Answer::Blocked(blocked) => Ok(blocked.keys),
            answer => Err(self.refused(answer)),
        }
    }

    /// Takes the locks for good. With an undo record, call [`Self::local_outcome_known`] afterwards.
    pub async fn register(&mut self, locks: Vec<LockSet>, branch: Option<BranchRef>) -> Result<(), Error> {
        self.count(&locks)?;
        let Some(context) = self.member().map(|member| member.context.clone()) else {
            return Err(Error::new(ErrorKind::NoTransaction, "only a global transaction can keep locks"));
        };
        let reserved: Vec<u64> = keys(&locks).filter(|key| self.reserved.contains(key)).collect();
        let (was_in_doubt, writes) = (self.in_doubt, branch.is_some());
        failpoint!(BranchWritten, self.xid().filter(|_| writes));
        self.in_doubt |= writes;
        let register =
            Register { context: Some(context), database: self.database.to_string(), locks, branch };
        match self.ask(Request::Register(register)).instrument(self.span.clone()).await? {
            Answer::Done(_) => {
                reserved.iter().for_each(|key| _ = self.reserved.remove(key));
                self.member().filter(|_| writes).into_iter().for_each(Member::note_write);
                failpoint!(BranchRegistered, self.xid().filter(|_| writes));
                Ok(())
            }
            answer => {
                self.in_doubt = was_in_doubt;
                Err(self.refused(answer))
            }
        }
    }

    /// The registered local transaction certainly committed, or certainly did not.
    pub fn local_outcome_known(&mut self) {
        self.in_doubt = false;
    }

    /// Remembers an error that goes to the user, in case it ends the transaction and is worth a retry.
    pub fn note_error(&self, error: &Error) {
        self.member().into_iter().for_each(|member| member.note_error(error));
    }

    fn member(&self) -> Option<&Member> {
        match &self.party {
            Party::Transaction(running) => Some(&running.member),
            Party::Alone { .. } => None,
        }
    }

    fn owner(&self) -> Owner {
        let kind = match &self.party {
            Party::Transaction(running) => owner::Kind::Transaction(running.member.context.clone()),
            Party::Alone { ticket } => owner::Kind::Ticket(*ticket),
        };
        Owner { kind: Some(kind) }
    }

    fn count(&self, locks: &[LockSet]) -> Result<usize, Error> {
        let count = locks.iter().map(|set| set.keys.len()).sum();
        if count > MAX_LOCKS_PER_REQUEST {
            let message = format!(
                "a local transaction may take {MAX_LOCKS_PER_REQUEST} global locks, and this one needs {count}; split it"
            );
            return Err(Error::new(ErrorKind::Unsupported, message).with_xid(self.xid()));
        }
        Ok(count)
    }

    fn wait_left(&mut self, locks: &[LockSet]) -> Result<Duration, Error> {
        let now = Instant::now();
        let (limit, waited) = (self.link.waits.lock, now - *self.waiting_since.get_or_insert(now));
        limit.checked_sub(waited).ok_or_else(|| {
            let table = &locks[0].table;
            let message = format!("rows of {table} were still locked by other transactions after {limit:?}");
            Error::new(ErrorKind::LockTimeout, message).with_table(table).with_xid(self.xid())
        })
    }

    async fn ask(&self, request: Request) -> Result<Answer, Error> {
        self.link.request(request).await.map_err(|failure| {
            let error = Error::from(failure).with_xid(self.xid());
            self.note_error(&error);
            error
        })
    }

    /// Some refusals also tell that the transaction is over, which spares its later work the trip.
    fn refused(&self, answer: Answer) -> Error {
        if let (Answer::Refusal(refusal), Some(member)) = (&answer, self.member()) {
            let cause = match refusal.code() {
                Code::Deadlock => Some(new_cause(cause::Kind::Deadlock, &refusal.message)),
                _ => refusal.outcome.as_ref().and_then(|outcome| outcome.cause.clone()),
            };
            cause.into_iter().for_each(|cause| _ = member.note_doom(cause));
        }
        unexpected(answer, self.xid())
    }

    fn send_release(&self, keys: Vec<u64>) {
        for keys in keys.chunks(MAX_LOCKS_PER_REQUEST) {
            let release = Release {
                owner: Some(self.owner()),
                database: self.database.to_string(),
                keys: keys.to_vec(),
            };
            match self.member() {
                Some(member) => member.release(release),
                None => self.link.notify(Request::Release(release)),
            }
        }
    }
}

impl Drop for Branch {
    fn drop(&mut self) {
        if let (true, Some(member)) = (self.in_doubt, self.member()) {
            member.doom(
                cause::Kind::UnfinishedWork,
                "a local commit was interrupted, and may or may not have happened",
            );
        }
        let keys = self.reserved.drain().collect();
        self.send_release(keys);
    }
}

fn keys(locks: &[LockSet]) -> impl Iterator<Item = u64> {
    locks.iter().flat_map(|set| set.keys.iter().copied())
}
