//! The API's actions. Each needs an admin's token and a reason, and is recorded in the audit trail.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::{
    Json,
    extract::{Path, State, rejection::JsonRejection},
};
use rescind_proto::Xid;
use serde_json::{Value, json};

use super::{
    Admin, Answer,
    access::AdminOnly,
    error::{ApiError, Code},
    model::*,
    read::find,
    view::View,
};
use crate::{
    node::Change,
    state::{self, DatabaseId, NodeId, admin::Action},
};

const MAX_REASON_CHARS: usize = 1000;
const MAX_NAME_CHARS: usize = 100;
const UNDO_WAIT: Duration = Duration::from_secs(30);
const UNDO_POLL: Duration = Duration::from_millis(25);

type Body<T> = Result<Json<T>, JsonRejection>;

impl Justification {
    fn check(&self) -> Result<(), ApiError> {
        if self.reason.trim().is_empty() || self.reason.chars().count() > MAX_REASON_CHARS {
            return Err(
                Code::Invalid.because(format!("give a reason, of up to {MAX_REASON_CHARS} characters"))
            );
        }
        if self.by.chars().count() > MAX_NAME_CHARS {
            return Err(Code::Invalid.because(format!("`by` is a name of up to {MAX_NAME_CHARS} characters")));
        }
        Ok(())
    }
}

async fn record(admin: &Admin, action: Action, why: Justification) -> Result<(), ApiError> {
    why.check()?;
    let at_unix_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
    let (name, xid) = (action.name().to_owned(), action.xid().map(tracing::field::display));
    let command =
        state::admin::Command { action, reason: why.reason.clone(), by: why.by.clone(), at_unix_ms };
    admin.node.administer(command).await?;
    tracing::info!(action = name, xid, by = ?why.by, reason = ?why.reason, "an admin acted");
    Ok(())
}

/// How many of a transaction's branches are not undone, in some of its databases.
async fn branches_left(
    admin: &Admin,
    xid: Xid,
    of: impl Fn(&state::Part) -> bool + Send + 'static,
) -> Result<usize, ApiError> {
    let left = move |view: &crate::node::View| {
        let parts = view.state.transactions.get(&xid).into_iter().flat_map(|found| &found.parts);
        parts.filter(|part| of(part)).map(|part| part.left).sum()
    };
    Ok(admin.node.read(left).await?)
}

/// Records the action, and waits until the rollback has gone as far as it can. To stop again having undone
/// nothing in the database that was meant, or with `None` in any, is a failure.
async fn carry_out(
    admin: &Admin,
    xid: Xid,
    database: Option<DatabaseId>,
    action: Action,
    why: Justification,
) -> Answer<Transaction> {
    let is_meant = move |part: &state::Part| database.is_none_or(|meant| meant == part.database);
    let left_before = branches_left(admin, xid, is_meant).await?;
    record(admin, action, why).await?;
    let look_again = async || {
        let found = find(admin, Role::Admin, xid).await;
        found.map_err(|_| {
            Code::Pending.because("the action is recorded; look at the transaction again for its result")
        })
    };
    let deadline = tokio::time::Instant::now() + UNDO_WAIT;
    while branches_left(admin, xid, state::Part::is_due).await? > 0 {
        if tokio::time::Instant::now() > deadline {
            let parts = look_again().await?.parts;
            let unserved = parts.iter().find(|part| part.state == PartState::NoService);
            let cause = (unserved.map(|part| format!("no service is attached to {}", part.database.label)))
                .or_else(|| parts.iter().find_map(|part| part.last_error.clone()))
                .unwrap_or_else(|| "it is still running".into());
            return Err(Code::Pending
                .because(format!("the action is recorded, but its phase two has not finished: {cause}")));
        }
        tokio::time::sleep(UNDO_POLL).await;
    }
    let transaction = look_again().await?;
    let stop = transaction.parts.iter().find_map(|part| part.stop_reason.as_ref());
    match stop {
        Some(reason) if branches_left(admin, xid, is_meant).await? == left_before => {
            Err(Code::Conflict.because(format!("the rollback stopped, and changed nothing: {reason}")))
        }
        _ => Ok(Json(transaction)),
    }
}

pub async fn roll_back(
    _: AdminOnly,
    State(admin): State<Admin>,
    Path(xid): Path<String>,
    why: Body<Justification>,
) -> Answer<Transaction> {
    let xid = xid.parse()?;
    carry_out(&admin, xid, None, Action::RollBack(xid), why?.0).await
}

pub async fn retry(
    _: AdminOnly,
    State(admin): State<Admin>,
    Path(xid): Path<String>,
    why: Body<Justification>,
) -> Answer<Transaction> {
    let xid = xid.parse()?;
    carry_out(&admin, xid, None, Action::Retry(xid), why?.0).await
}

pub async fn skip(
    _: AdminOnly,
    State(admin): State<Admin>,
    Path(xid): Path<String>,
    why: Body<Justification>,
) -> Answer<Transaction> {
    let (xid, why) = (xid.parse()?, why?.0);
    let stuck = admin.look(Role::Admin, move |view| view.stuck_step(xid)).await?;
    let (handler, round) = stuck.ok_or_else(|| {
        Code::Conflict.because(format!("transaction {xid} has no step that is failing or lacks a service"))
    })?;
    record(&admin, Action::Skip(xid, handler, round), why).await?;
    Ok(Json(find(&admin, Role::Admin, xid).await?))
}

pub async fn commit(
    _: AdminOnly,
    State(admin): State<Admin>,
    Path(xid): Path<String>,
    why: Body<Justification>,
) -> Answer<Transaction> {
    let xid = xid.parse()?;
    carry_out(&admin, xid, None, Action::Commit(xid), why?.0).await
}

pub async fn resolve(
    _: AdminOnly,
    State(admin): State<Admin>,
    Path(xid): Path<String>,
    body: Body<Resolution>,
) -> Answer<Transaction> {
    let (xid, Resolution { choice, database, fingerprint, why }) = (xid.parse()?, body?.0);
    let resolution = match (choice, fingerprint.map(hex::decode)) {
        (Choice::KeepCurrent, _) => state::Resolution::KeepCurrent,
        (Choice::Restore, Some(Ok(fingerprint))) if (1..=64).contains(&fingerprint.len()) => {
            state::Resolution::Restore(fingerprint)
        }
        (Choice::Restore, _) => {
            return Err(Code::Invalid
                .because("to restore, send the `fingerprint` that came with the rows that you saw"));
        }
    };
    let transaction = find(&admin, Role::Admin, xid).await?;
    let waiting: Vec<_> = transaction.awaiting_admin(database.as_deref()).collect();
    let name = match waiting[..] {
        [only] => only.id.clone(),
        [] => return Err(Code::Conflict.because(transaction.nothing_to_resolve(database.as_deref()))),
        _ => return Err(Code::Invalid.because("it waits in several databases: give one's id as `database`")),
    };
    let database = admin.look(Role::Admin, move |view| one_database(view, &name)).await??;
    carry_out(&admin, xid, Some(database), Action::Resolve(xid, database, resolution), why).await
}

fn one_database(view: &View, name: &str) -> Result<DatabaseId, ApiError> {
    match view.databases_called(name)[..] {
        [only] => Ok(only),
        [] => Err(Code::NotFound.because(format!("no database has the id or label {name}"))),
        _ => Err(Code::Invalid.because(format!("several databases are labelled {name}: give one's id"))),
    }
}

pub async fn abandon(
    _: AdminOnly,
    State(admin): State<Admin>,
    Path(name): Path<String>,
    why: Body<Justification>,
) -> Answer<Value> {
    let database = admin.look(Role::Admin, move |view| match one_database(view, &name)? {
        served if view.is_served(served, None) => Err(Code::Conflict.because(format!(
            "a service is attached to {name}: stop it first, if the database is really gone"
        ))),
        database => Ok(database),
    });
    record(&admin, Action::Abandon(database.await??), why?.0).await?;
    Ok(Json(json!({})))
}

/// Raft's own changes can't share an entry with the trail's, so the request is recorded first, and stays
/// there whether or not the change then succeeds.
async fn note(admin: &Admin, action: &str, subject: String, why: Justification) -> Result<(), ApiError> {
    record(admin, Action::Note { action: action.into(), subject }, why).await
}

async fn change(admin: &Admin, change: Change) -> Answer<Value> {
    admin.node.change(change).await?;
    Ok(Json(json!({})))
}

pub async fn add_node(_: AdminOnly, State(admin): State<Admin>, body: Body<NewNode>) -> Answer<Value> {
    let NewNode { id, address, why } = body?.0;
    crate::settings::check_address(&address).map_err(|cause| Code::Invalid.because(cause))?;
    note(&admin, "ask_to_add_node", format!("node {id} at {address}"), why).await?;
    change(&admin, Change::Add { id, address }).await
}

pub async fn remove_node(
    _: AdminOnly,
    State(admin): State<Admin>,
    Path(id): Path<String>,
    why: Body<Justification>,
) -> Answer<Value> {
    let id: NodeId = id.parse().map_err(|_| Code::Invalid.because("a node's id is a number"))?;
    note(&admin, "ask_to_remove_node", format!("node {id}"), why?.0).await?;
    change(&admin, Change::Remove(id)).await
}

pub async fn move_leader(_: AdminOnly, State(admin): State<Admin>, body: Body<NewLeader>) -> Answer<Value> {
    let NewLeader { id, why } = body?.0;
    note(&admin, "ask_to_move_leader", id.map_or("any node".into(), |id| format!("node {id}")), why).await?;
    change(&admin, Change::MoveLeader(id)).await
}

pub async fn back_up(
    _: AdminOnly,
    State(admin): State<Admin>,
    why: Body<Justification>,
) -> Result<Vec<u8>, ApiError> {
    note(&admin, "back_up", "the cluster".into(), why?.0).await?;
    Ok(admin.node.backup().await?)
}
