//! The list of transactions, and one transaction in full.

use std::{cmp::Reverse, collections::HashSet, fmt::Write};

use rescind_proto::{Xid, cause::Kind};

use super::{View, contains, page_length, sorted_page, state_of};
use crate::{
    admin::model::{self, AuditEntry, Event, EventKind, Page, Paging, PartState, Summary, TransactionFilter},
    state::{self, Part, Status, Transaction, admin::Action},
};

const MAX_TIMELINE_BRANCHES: usize = 200;

impl View<'_> {
    /// Those that need an admin, then the other unfinished ones from the oldest, then the latest finished.
    pub fn transactions(&self, filter: &TransactionFilter) -> Page<Summary> {
        let databases = filter.database.as_deref().map(|name| self.databases_called(name));
        let id = filter.id.as_deref().map(|id| id.trim().to_ascii_lowercase());
        let mut spelling = String::new();
        let unrecorded = self.unrecorded();
        let all = (self.state.transactions.values())
            .chain(&self.state.recently_committed)
            .chain(&self.state.recently_rolled_back)
            .map(Box::as_ref)
            .chain(&unrecorded);
        let matching = all.filter(|found| {
            filter.state.is_none_or(|state| state == state_of(found))
                && filter.min_age_ms.is_none_or(|age_ms| self.since(found.context.began_at_ms) >= age_ms)
                && contains(&found.context.name, filter.name.as_deref())
                && contains(&found.service, filter.service.as_deref())
                && databases.as_ref().is_none_or(|ids| ids.iter().any(|&id| found.part(id).is_some()))
                && id.as_ref().is_none_or(|id| has_id(found, id, &mut spelling))
        });
        let ranked = matching.map(|found| {
            let urgency = match state_of(found) {
                model::State::Stopped | model::State::InDoubt => 0,
                model::State::Open | model::State::RollingBack => 1,
                model::State::Committed | model::State::RolledBack => 2,
            };
            ((urgency, Reverse(found.finished_at_ms), found.context.began_at_ms, found.xid()), found)
        });
        let ranked: Vec<_> = ranked.collect();
        let total = ranked.len();
        let page =
            sorted_page(ranked, filter.offset.unwrap_or(0), page_length(filter.limit), |&(rank, _)| rank);
        Page { total, items: page.into_iter().map(|(_, found)| self.summary(found)).collect() }
    }

    /// Stand-ins for transactions that queue for their first lock, which the log has not heard of yet.
    pub(super) fn unrecorded(&self) -> Vec<Transaction> {
        let mut seen = HashSet::new();
        let waits = self.waits.iter().filter(|wait| {
            wait.xid.is_some_and(|xid| !self.state.transactions.contains_key(&xid) && seen.insert(xid))
        });
        let stand_ins = waits.map(|wait| {
            let (xid, name, began_at_ms) = (wait.xid, wait.name.clone(), wait.since_ms);
            let context = rescind_proto::Context { xid, name, began_at_ms, ..Default::default() };
            *Transaction::new(context, wait.service.clone(), Status::Open)
        });
        stand_ins.collect()
    }

    pub(super) fn summary(&self, transaction: &Transaction) -> Summary {
        let xid = transaction.xid();
        let began_at_ms = transaction.context.began_at_ms;
        let holding = transaction.parts.iter().filter(|part| !part.locks.is_empty());
        Summary {
            xid: xid.to_string(),
            name: transaction.context.name.clone(),
            service: transaction.service.clone(),
            state: state_of(transaction),
            age_ms: self.since(began_at_ms),
            duration_ms: transaction.finished_at_ms.map(|at_ms| at_ms.saturating_sub(began_at_ms)),
            databases: transaction.parts.iter().map(|part| self.database_name(part.database)).collect(),
            branches: transaction.parts.iter().map(|part| part.branches.len()).sum(),
            locks: holding.map(|part| part.lock_count).sum(),
            waiting: self.waits.iter().any(|wait| wait.xid == Some(xid)),
            blocking: self.blocking.get(&xid).copied().unwrap_or(0),
            cause: (transaction.cause.as_ref())
                .map(|cause| model::Cause { kind: cause_name(cause.kind()), detail: cause.detail.clone() }),
        }
    }

    pub fn transaction(&self, xid: Xid) -> Option<model::Transaction> {
        let unrecorded = self.unrecorded();
        let stand_in = || unrecorded.iter().find(|found| found.xid() == xid);
        let transaction = self.state.find(xid).or_else(stand_in)?;
        let trace_id = &transaction.context.trace_id;
        let actions =
            self.state.audit.entries.iter().rev().filter(|entry| entry.command.action.xid() == Some(xid));
        Some(model::Transaction {
            summary: self.summary(transaction),
            trace_id: (!trace_id.is_empty()).then(|| hex::encode(trace_id)),
            deadline_in_ms: (transaction.status == Status::Open)
                .then(|| xid.deadline_at_ms.saturating_sub(self.now_ms)),
            timeline: self.timeline(transaction),
            parts: transaction.parts.iter().map(|part| self.part(transaction, part)).collect(),
            held: self.held_by(transaction),
            waits_for: self.waits_of(xid),
            blocks: self.waits_behind(xid),
            audit: actions.take(page_length(None)).map(|entry| self.audit_entry(entry)).collect(),
        })
    }

    fn timeline(&self, transaction: &Transaction) -> Vec<Event> {
        let event = |kind, at_ms: u64, detail| Event {
            kind,
            after_ms: at_ms.saturating_sub(transaction.context.began_at_ms),
            detail,
        };
        let mut events = vec![event(EventKind::Began, 0, transaction.service.clone())];
        for part in &transaction.parts {
            let label = &self.state.databases[part.database].label;
            events.extend(part.branches.iter().take(MAX_TIMELINE_BRANCHES).map(|branch| {
                let mut detail = label.clone();
                for (lead, text) in [(": ", &branch.tables.join(", ")), (", by ", &branch.service)] {
                    detail.extend([lead, text].into_iter().filter(|_| !text.is_empty()));
                }
                event(EventKind::Branch, branch.registered_at_ms, detail)
            }));
            let kind = if transaction.status == Status::Committed {
                EventKind::Confirmed
            } else {
                EventKind::Undone
            };
            events.extend(part.undone_at_ms.map(|at_ms| event(kind, at_ms, label.clone())));
        }
        let decided_at_ms = transaction.decided_at_ms;
        if transaction.status == Status::RolledBack {
            events.extend(decided_at_ms.map(|at_ms| event(EventKind::RollbackDecided, at_ms, String::new())));
            events.extend(
                transaction.finished_at_ms.map(|at_ms| event(EventKind::RolledBack, at_ms, String::new())),
            );
        } else {
            events.extend(decided_at_ms.map(|at_ms| event(EventKind::Committed, at_ms, String::new())));
        }
        events.sort_by_key(|event| (event.after_ms, event.kind));
        events
    }

    pub(super) fn part_state(&self, transaction: &Transaction, part: &Part) -> PartState {
        match transaction.status {
            Status::InDoubt if part.left > 0 => PartState::InDoubt,
            Status::Open | Status::InDoubt => PartState::Undecided,
            Status::Committed if part.left == 0 => PartState::Committed,
            Status::RolledBack if part.left == 0 => PartState::Finished,
            Status::RolledBack if part.stopped.is_some() => PartState::Stopped,
            _ if !self.is_served(part.database, part.next_role()) => PartState::NoService,
            _ if transaction.holds_back(part) => PartState::Waiting,
            Status::Committed => PartState::Confirming,
            Status::RolledBack => PartState::Undoing,
        }
    }

    pub(super) fn part(&self, transaction: &Transaction, part: &Part) -> model::Part {
        let progress = self.leader.undo_progress(transaction.xid(), part.database);
        model::Part {
            database: self.database_name(part.database),
            step: part.is_step(),
            state: self.part_state(transaction, part),
            attempts: progress.failures,
            last_error: progress.last_error,
            next_retry_in_ms: progress.retry_at_ms.map(|at_ms| at_ms.saturating_sub(self.now_ms)),
            stop_reason: part.stopped.clone(),
        }
    }

    /// The handler and round of the step whose turn it is, if that is failing or has no service.
    pub fn stuck_step(&self, xid: Xid) -> Option<(state::DatabaseId, u32)> {
        let transaction = self.state.transactions.get(&xid).filter(|found| found.is_decided())?;
        let part = transaction.part(*transaction.steps.last()?)?;
        let shown = self.part(transaction, part);
        (shown.attempts > 0 || shown.state == PartState::NoService).then_some((part.database, part.round))
    }

    /// Newest first.
    pub fn audit(&self, paging: &Paging) -> Page<AuditEntry> {
        let entries = &self.state.audit.entries;
        let page = entries.iter().rev().skip(paging.offset.unwrap_or(0)).take(page_length(paging.limit));
        Page { total: entries.len(), items: page.map(|entry| self.audit_entry(entry)).collect() }
    }

    fn audit_entry(&self, entry: &state::admin::Entry) -> AuditEntry {
        let command = &entry.command;
        let label = |id| &self.state.databases[id].label;
        let subject = match &command.action {
            Action::RollBack(_) | Action::Commit(_) | Action::Retry(_) => entry.name.clone(),
            Action::Resolve(_, database, _) | Action::Skip(_, database, _) => {
                format!("{} in {}", entry.name, label(*database)).trim().to_owned()
            }
            Action::Abandon(database) => label(*database).clone(),
            Action::Note { subject, .. } => subject.clone(),
        };
        AuditEntry {
            number: entry.number,
            at_unix_ms: command.at_unix_ms,
            action: command.action.name().to_owned(),
            xid: command.action.xid().map(|xid| xid.to_string()),
            subject,
            by: command.by.clone(),
            reason: command.reason.clone(),
        }
    }
}

pub fn cause_name(kind: Kind) -> String {
    kind.as_str_name().to_ascii_lowercase()
}

/// Whether its id or its trace id starts with this. Only the few whose first digit fits are spelt out.
fn has_id(transaction: &Transaction, start: &str, spelling: &mut String) -> bool {
    let first_digit = start.chars().next().and_then(|digit| digit.to_digit(16));
    let (xid, trace_id) = (transaction.xid(), &transaction.context.trace_id);
    spelling.clear();
    start.is_empty()
        || first_digit == Some((xid.lease >> 60) as u32)
            && write!(spelling, "{xid}").is_ok()
            && spelling.starts_with(start)
        || first_digit == trace_id.first().map(|byte| u32::from(byte >> 4))
            && hex::encode(trace_id).starts_with(start)
}
