//! What an admin can do to the state, and the trail that it leaves. No action changes a decision.

use std::collections::{BTreeSet, VecDeque};

use rescind_proto::{Xid, cause::Kind};
use serde::{Deserialize, Serialize};

use super::{DatabaseId, Effect, Resolution, State, Status, cause};

/// How many of the latest actions the audit trail keeps.
pub const AUDIT_ENTRIES: usize = 10_000;

/// An action, with who took it and why.
#[derive(Clone, Serialize, Deserialize)]
pub struct Command {
    pub action: Action,
    pub reason: String,
    /// As they gave it: tokens have no names.
    pub by: String,
    /// The leader's wall clock, for people only.
    pub at_unix_ms: u64,
}

/// A change that an admin asks for.
#[derive(Clone, Serialize, Deserialize)]
pub enum Action {
    /// Of a transaction that is open or in doubt.
    RollBack(Xid),
    /// Of a transaction in doubt. An open one is only ever committed by the service that began it.
    Commit(Xid),
    Retry(Xid),
    /// Goes on with a stopped rollback, or rolls back a transaction in doubt.
    Resolve(Xid, DatabaseId, Resolution),
    /// Gives up on the step that this handler had in this round.
    Skip(Xid, DatabaseId, u32),
    Abandon(DatabaseId),
    /// Only records something that was done outside the state, such as adding a node.
    Note {
        action: String,
        subject: String,
    },
}

/// The actions that took effect.
#[derive(Default, Serialize, Deserialize)]
pub struct Audit {
    /// Oldest first.
    pub entries: VecDeque<Entry>,
    /// Nobody is warned that these have no service.
    pub abandoned: BTreeSet<DatabaseId>,
}

/// One line of the audit trail.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// Counts from 1, over the cluster's whole life.
    pub number: u64,
    pub command: Command,
    /// The transaction's name, which outlives its record here.
    pub name: String,
}

impl Action {
    pub fn name(&self) -> &str {
        match self {
            Self::RollBack(_) => "rollback",
            Self::Commit(_) => "commit",
            Self::Retry(_) => "retry",
            Self::Resolve(_, _, Resolution::Restore(_)) => "restore",
            Self::Resolve(..) => "keep_current",
            Self::Skip(..) => "skip",
            Self::Abandon(_) => "abandon",
            Self::Note { action, .. } => action,
        }
    }

    pub fn xid(&self) -> Option<Xid> {
        match *self {
            Self::RollBack(xid)
            | Self::Commit(xid)
            | Self::Retry(xid)
            | Self::Resolve(xid, ..)
            | Self::Skip(xid, ..) => Some(xid),
            Self::Abandon(_) | Self::Note { .. } => None,
        }
    }
}

pub(super) fn apply(
    state: &mut State,
    mut command: Command,
    effects: &mut Vec<Effect>,
) -> Result<(), String> {
    let subject = command.action.xid().and_then(|xid| state.transactions.get(&xid));
    let name = subject.map(|transaction| transaction.context.name.clone()).unwrap_or_default();
    act(state, &command.action, effects)?;
    // A fingerprint is derived from row values, and is of no use once the undo has it.
    if let Action::Resolve(_, _, Resolution::Restore(fingerprint)) = &mut command.action {
        fingerprint.clear();
    }
    let entries = &mut state.audit.entries;
    entries.push_back(Entry { number: entries.back().map_or(1, |last| last.number + 1), command, name });
    if entries.len() > AUDIT_ENTRIES {
        entries.pop_front();
    }
    Ok(())
}

fn act(state: &mut State, action: &Action, effects: &mut Vec<Effect>) -> Result<(), String> {
    let by_admin = || cause(Kind::Admin, "an admin rolled it back");
    let (xid, done, rule) = match *action {
        Action::Note { .. } => return Ok(()),
        Action::Abandon(database) => {
            state.abandon(database, effects);
            state.audit.abandoned.insert(database);
            return Ok(());
        }
        Action::RollBack(xid) => {
            let done =
                state.roll_back(xid, by_admin(), effects) || state.settle(xid, Some(by_admin()), effects);
            (xid, done, "only an undecided transaction can be rolled back")
        }
        Action::Commit(xid) => {
            (xid, state.settle(xid, None, effects), "an admin can commit only a transaction that is in doubt")
        }
        Action::Retry(xid) => {
            let parts = state.transactions.get(&xid).into_iter().flat_map(|found| &found.parts);
            // A repair that is under way goes on as it was chosen.
            let plans: Vec<_> = parts.map(|part| (part.database, part.resolution.clone())).collect();
            let resumed =
                plans.into_iter().map(|(database, plan)| state.resume(xid, database, plan, effects));
            (
                xid,
                resumed.filter(|&resumed| resumed).count() > 0,
                "only an unfinished rollback or step can be retried",
            )
        }
        Action::Skip(xid, handler, round) => {
            (xid, state.skip(xid, handler, round, effects), "its step has moved on; look at it again")
        }
        Action::Resolve(xid, database, ref resolution) => {
            let awaits_admin = state.transactions.get(&xid).is_some_and(|found| {
                let part = found.part(database).filter(|part| part.left > 0);
                part.is_some_and(|part| part.stopped.is_some() || found.status == Status::InDoubt)
            });
            if awaits_admin {
                state.settle(xid, Some(by_admin()), effects);
                state.resume(xid, database, resolution.clone(), effects);
            }
            (xid, awaits_admin, "only a database in which it waits for an admin can be resolved")
        }
    };
    if done { Ok(()) } else { Err(format!("transaction {xid} {}, and {rule}", standing(state, xid))) }
}

fn standing(state: &State, xid: Xid) -> &'static str {
    use rescind_proto::outcome::State::*;
    match (state.transactions.get(&xid).map(|found| found.status), state.outcome(xid).state()) {
        (Some(Status::InDoubt), _) => "is in doubt",
        (Some(_), Open) => "is open",
        (_, Open | Unused | Forgotten) => "has no record here",
        (_, Committed) => "has committed",
        (_, RollingBack) => "is rolling back",
        (_, Stopped) => "has stopped in its rollback",
        (_, RolledBack) => "has rolled back",
    }
}

#[cfg(test)]
mod tests {
    use rescind_proto::{BranchRef, Context, Stray, outcome};

    use super::*;
    use crate::state::{self, Answer, Lease, Registration};

    const DATABASE: DatabaseId = DatabaseId(0);
    const OURS: Xid = Xid { lease: 1, sequence: 1, deadline_at_ms: 60_000 };
    const INHERITED: Xid = Xid { lease: 2, ..OURS };

    fn context() -> Context {
        Context { xid: Some(OURS), name: "checkout".into(), ..Context::default() }
    }

    fn with_one_open_and_one_in_doubt() -> State {
        let mut state = State::default();
        let branch = BranchRef::default();
        for command in [
            state::Command::GrantLease(1, Lease { service: "shop".into(), secret: [0; 32] }),
            state::Command::Describe { database: "db".into(), label: None, server: None },
            state::Command::Register(Registration {
                context: context(),
                database: DATABASE,
                locks: Vec::new(),
                branch: Some(branch.clone()),
                service: "shop".into(),
            }),
            state::Command::Adopt {
                database: DATABASE,
                strays: vec![Stray { xid: Some(INHERITED), branches: vec![branch] }],
            },
        ] {
            assert_eq!(state.apply(command, &mut Vec::new()), Answer::Done);
        }
        state
    }

    fn ask(state: &mut State, action: Action) -> Result<(), String> {
        let command = Command { action, reason: "why".into(), by: String::new(), at_unix_ms: 0 };
        apply(state, command, &mut Vec::new())
    }

    #[test]
    fn no_action_changes_a_decision_and_a_refused_one_leaves_no_entry() {
        let mut state = with_one_open_and_one_in_doubt();
        assert!(ask(&mut state, Action::Commit(OURS)).unwrap_err().contains("is open"));
        state.apply(state::Command::Commit(context()), &mut Vec::new());
        ask(&mut state, Action::RollBack(INHERITED)).unwrap();
        for action in [
            Action::RollBack(OURS),
            Action::Retry(OURS),
            Action::Resolve(OURS, DATABASE, Resolution::KeepCurrent),
            Action::Commit(INHERITED),
            Action::Resolve(INHERITED, DATABASE, Resolution::KeepCurrent),
        ] {
            assert!(ask(&mut state, action).is_err());
        }
        assert_eq!(state.outcome(OURS).state(), outcome::State::Committed);
        assert_eq!(state.outcome(INHERITED).state(), outcome::State::RollingBack);
        assert_eq!(state.audit.entries.len(), 1);
    }

    #[test]
    fn committing_what_is_in_doubt_reopens_its_database() {
        let mut state = with_one_open_and_one_in_doubt();
        assert!(state.check_settled(DATABASE).is_err());
        ask(&mut state, Action::Commit(INHERITED)).unwrap();
        assert_eq!(state.outcome(INHERITED).state(), outcome::State::Committed);
        assert!(state.check_settled(DATABASE).is_ok());
    }

    #[test]
    fn a_retry_keeps_the_repair_that_is_under_way() {
        let mut state = with_one_open_and_one_in_doubt();
        ask(&mut state, Action::Resolve(INHERITED, DATABASE, Resolution::Restore(vec![7]))).unwrap();
        ask(&mut state, Action::Retry(INHERITED)).unwrap();
        assert_eq!(state.transactions[&INHERITED].parts[0].resolution, Resolution::Restore(vec![7]));
    }

    #[test]
    fn the_trail_is_bounded_and_survives_a_snapshot() {
        let mut state = State::default();
        for _ in 0..=AUDIT_ENTRIES {
            ask(&mut state, Action::Note { action: "backup".into(), subject: String::new() }).unwrap();
        }
        let entries = State::decode(&state.encode()).unwrap().audit.entries;
        assert_eq!((entries.len(), entries[0].number), (AUDIT_ENTRIES, 2));
    }
}
