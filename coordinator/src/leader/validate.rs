//! What a request must satisfy before it may touch a queue or the log.

use rescind_proto::{
    Attach, BranchRef, Cause, Context, LockMode, LockSet, MAX_LOCKS_PER_REQUEST, Refusal, Xid, refusal::Code,
};

use super::Leader;
use crate::state::{DatabaseId, State, refusal};

/// The longest name that identifies something. Text that is only for people is cut to this instead.
const MAX_TEXT_BYTES: usize = 1024;
const MAX_LABELS_PER_SET: usize = 16;
const MAX_SETS_PER_REQUEST: usize = 10_000;
const MAX_DISCARDS: usize = 2_000_000;
const MAX_TIMEOUT_MS: u64 = 24 * 60 * 60 * 1000;
/// A client's idea of cluster time may run ahead after an outage.
const CLOCK_SLACK_MS: u64 = 60 * 60 * 1000;
const TRACE_ID_BYTES: usize = 16;

pub(super) type Checked<T = ()> = Result<T, Box<Refusal>>;

pub(super) fn invalid(message: impl Into<String>) -> Box<Refusal> {
    refusal(Code::Invalid, message)
}

pub(super) fn required<T>(field: Option<T>, name: &str) -> Checked<T> {
    field.ok_or_else(|| invalid(format!("the request lacks its {name}")))
}

pub(super) fn cut(mut text: String) -> String {
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.shrink_to_fit();
    }
    text
}

pub(super) fn cause(cause: Option<Cause>) -> Cause {
    let cause = cause.unwrap_or_default();
    Cause { kind: cause.kind().into(), detail: cut(cause.detail) }
}

pub(super) fn name(text: &str, what: &str) -> Checked {
    if text.len() > MAX_TEXT_BYTES {
        return Err(invalid(format!("the {what} is longer than {MAX_TEXT_BYTES} bytes")));
    }
    Ok(())
}

pub(super) fn branch(branch: &BranchRef) -> Checked {
    name(&branch.role, "role")?;
    name(&branch.server, "server's id")
}

pub(super) fn attach(attach: &Attach) -> Checked {
    name(&attach.role, "role")?;
    name(&attach.server, "server's id")?;
    attach.strays.iter().try_for_each(|stray| {
        required(stray.xid, "stray's id")?;
        stray.branches.iter().try_for_each(branch)
    })
}

pub(super) fn locks(sets: &mut [LockSet]) -> Checked {
    if sets.len() > MAX_SETS_PER_REQUEST {
        return Err(invalid(format!("a request may have at most {MAX_SETS_PER_REQUEST} sets of locks")));
    }
    if sets.iter().map(|set| set.keys.len()).sum::<usize>() > MAX_LOCKS_PER_REQUEST {
        return Err(invalid(format!("a request may name at most {MAX_LOCKS_PER_REQUEST} lock keys")));
    }
    for set in sets {
        if LockMode::try_from(set.mode).is_err() {
            let message = format!("lock mode {} is newer than this coordinator: upgrade it first", set.mode);
            return Err(refusal(Code::NewerVersion, message));
        }
        name(&set.table, "table's name")?;
        set.labels.truncate(MAX_LABELS_PER_SET);
        for label in &mut set.labels {
            *label = cut(std::mem::take(label));
        }
    }
    Ok(())
}

/// Whether a context's lease is known here, and so whether its tag could be checked.
pub(super) enum Verdict {
    Sealed(Xid),
    /// It has lapsed, or this node has been deposed and has not heard of it.
    NoLease(Xid),
}

/// How many new transactions were let in during one second.
#[derive(Default)]
pub(super) struct Admission {
    second: u64,
    admitted: u64,
}

impl Leader {
    /// Checks a context's tag, and removes it, so that the log never holds a usable context.
    pub(super) fn authenticate(&self, state: &State, context: &mut Context) -> Checked<Verdict> {
        let xid = required(context.xid, "transaction id")?;
        let Some(lease) = state.leases.get(&xid.lease) else { return Ok(Verdict::NoLease(xid)) };
        if !context.is_sealed_by(&lease.secret) {
            return Err(refusal(Code::ForgedContext, "the transaction's context was forged or altered"));
        }
        if xid.deadline_at_ms > self.now_ms + MAX_TIMEOUT_MS + CLOCK_SLACK_MS {
            return Err(invalid("a transaction's time-out may be at most 24 hours"));
        }
        if ![0, TRACE_ID_BYTES].contains(&context.trace_id.len()) {
            return Err(invalid(format!("a trace id has {TRACE_ID_BYTES} bytes")));
        }
        context.tag = Vec::new();
        context.name = cut(std::mem::take(&mut context.name));
        Ok(Verdict::Sealed(xid))
    }

    /// Refuses more keys of anybody, once so many are kept that memory is at risk.
    pub(super) fn check_room(&self, keys: usize) -> Checked {
        if keys >= self.limits.locks {
            return Err(refusal(
                Code::Overloaded,
                "the coordinator holds more locks than `max-locks` allows",
            ));
        }
        Ok(())
    }

    /// Sheds a transaction at its first registration, so that those under way can finish.
    pub(super) fn admit(&mut self, state: &State, xid: Xid, database: DatabaseId) -> Checked {
        if state.transactions.contains_key(&xid) {
            return self.check_room(state.locks.key_count() / 2);
        }
        let second = self.now_ms / 1000;
        if self.admission.second != second {
            self.admission = Admission { second, admitted: 0 };
        }
        let limits = &self.limits;
        let excess = if self.backlog >= limits.backlog {
            "its log has fallen behind"
        } else if state.transactions.len() >= limits.transactions {
            "it holds as many transactions as `max-transactions` allows"
        } else if state.locks.key_count() >= limits.locks {
            "it holds as many locks as `max-locks` allows"
        } else if state.databases[database].discards.values().any(|queue| queue.records.len() >= MAX_DISCARDS)
        {
            "no service has been deleting this database's undo records"
        } else if limits.rate.is_some_and(|rate| self.admission.admitted >= rate) {
            "transactions begin faster than `max-rate` allows"
        } else {
            self.admission.admitted += 1;
            return Ok(());
        };
        self.counters.shed += 1;
        Err(refusal(Code::Overloaded, format!("the coordinator takes no new transaction now: {excess}")))
    }
}
