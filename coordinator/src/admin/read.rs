//! The API's questions.

use std::time::Duration;

use axum::{
    Extension, Json,
    extract::{Path, Query, State, rejection::QueryRejection},
};
use futures_util::future::join_all;
use rescind_proto::{Inspection, Xid, outcome};

use super::{
    Admin, Answer,
    access::AdminOnly,
    error::{ApiError, Code},
    history::SAMPLE_INTERVAL,
    model::*,
    view::View,
};
use crate::node;

const INSPECT_TIMEOUT: Duration = Duration::from_secs(30);

type Parameters<T> = Result<Query<T>, QueryRejection>;

pub async fn session(State(admin): State<Admin>, Extension(role): Extension<Role>) -> Answer<Session> {
    let node = admin.node.read(|view| view.id).await?;
    Ok(Json(Session { role, node, version: env!("CARGO_PKG_VERSION").into() }))
}

pub async fn overview(State(admin): State<Admin>, Extension(role): Extension<Role>) -> Answer<Overview> {
    let (counts, attention) = admin.look(role, |view| (view.counts(), view.attention())).await?;
    let samples = admin.history.lock().samples.iter().cloned().collect();
    Ok(Json(Overview { counts, attention, sample_ms: SAMPLE_INTERVAL.as_millis() as u64, samples }))
}

pub async fn databases(
    State(admin): State<Admin>,
    Extension(role): Extension<Role>,
) -> Answer<Page<Database>> {
    Ok(Json(admin.look(role, |view| view.databases().into()).await?))
}

pub async fn transactions(
    State(admin): State<Admin>,
    Extension(role): Extension<Role>,
    filter: Parameters<TransactionFilter>,
) -> Answer<Page<Summary>> {
    let filter = filter?;
    Ok(Json(admin.look(role, move |view| view.transactions(&filter)).await?))
}

pub async fn locks(
    State(admin): State<Admin>,
    Extension(role): Extension<Role>,
    filter: Parameters<LockFilter>,
) -> Answer<Locks> {
    let filter = filter?;
    Ok(Json(admin.look(role, move |view| view.locks(&filter)).await?))
}

pub async fn audit(
    State(admin): State<Admin>,
    Extension(role): Extension<Role>,
    paging: Parameters<Paging>,
) -> Answer<Page<AuditEntry>> {
    let paging = paging?;
    Ok(Json(admin.look(role, move |view| view.audit(&paging)).await?))
}

pub async fn transaction(
    State(admin): State<Admin>,
    Extension(role): Extension<Role>,
    Path(xid): Path<String>,
) -> Answer<Transaction> {
    Ok(Json(find(&admin, role, xid.parse()?).await?))
}

pub async fn find(admin: &Admin, role: Role, xid: Xid) -> Result<Transaction, ApiError> {
    admin.look(role, move |view| view.transaction(xid).ok_or_else(|| missing(view, xid))).await?
}

fn missing(view: &View, xid: Xid) -> ApiError {
    let fate = match view.state.outcome(xid).state() {
        outcome::State::Committed => "committed; its details are no longer kept",
        outcome::State::RolledBack => "rolled back; its details are no longer kept",
        outcome::State::Open => "has taken no lock and written nothing so far",
        outcome::State::Unused => "wrote nothing, and is over",
        _ => "is long over, or was never this cluster's",
    };
    Code::NotFound.because(format!("transaction {xid} {fate}"))
}

pub async fn undo(_: AdminOnly, State(admin): State<Admin>, Path(xid): Path<String>) -> Answer<Page<Undo>> {
    let xid: Xid = xid.parse()?;
    let databases = admin.look(Role::Admin, move |view| {
        let transaction = view.state.transactions.get(&xid);
        if transaction.is_none() && view.transaction(xid).is_none() {
            return Err(missing(view, xid));
        }
        let parts = transaction.into_iter().flat_map(|found| &found.parts).filter(|part| part.left > 0);
        Ok(parts.map(|part| (part.database, view.database_name(part.database))).collect::<Vec<_>>())
    });
    let inspections = databases.await??.into_iter().map(async |(id, name)| {
        let asked = tokio::time::timeout(INSPECT_TIMEOUT, admin.node.inspect(xid, id));
        match asked.await {
            Ok(Ok(inspection)) => inspected(name, inspection, None),
            Ok(Err(failure)) => inspected(name, Inspection::default(), Some(failure.to_string())),
            Err(_) => {
                inspected(name, Inspection::default(), Some("its service did not answer in time".into()))
            }
        }
    });
    Ok(Json(join_all(inspections).await.into()))
}

fn inspected(database: DatabaseName, inspection: Inspection, error: Option<String>) -> Undo {
    let Inspection { statements, total, conflicts, fingerprint } = inspection;
    let statements = statements.into_iter().map(|statement| Inverse {
        table: statement.table,
        key: statement.key,
        sql: statement.sql,
        conflict: Some(statement.conflict).filter(|conflict| !conflict.is_empty()),
        existed_before: statement.existed_before,
        existed_after: statement.existed_after,
        exists_now: statement.exists_now,
        columns: (statement.columns.into_iter())
            .map(|column| {
                let rescind_proto::ColumnVersions { name, before, after, current, conflicts } = column;
                Column { name, before, after, current, conflicts }
            })
            .collect(),
    });
    Undo {
        database,
        error,
        total,
        conflicts,
        fingerprint: hex::encode(fingerprint),
        statements: statements.collect(),
    }
}

pub async fn cluster(State(admin): State<Admin>) -> Answer<Cluster> {
    Ok(Json(admin.node.read(describe_cluster).await?))
}

/// Only a leader is named: a node that answers for itself could not reach one.
pub fn describe_cluster(view: &node::View) -> Cluster {
    let node::View { id: own, state, raft, .. } = view;
    let leader = view.leader.map(|_| *own);
    let mut ids = [&raft.voters[..], &raft.learners].concat();
    ids.sort_unstable();
    let nodes = ids.into_iter().map(|id| {
        let peer = leader.and(raft.peers.get(&id));
        Node {
            id,
            address: state.members.get(&id).map(|member| member.address.clone()).unwrap_or_default(),
            role: match leader {
                Some(leader) if leader == id => NodeRole::Leader,
                _ if raft.learners.contains(&id) => NodeRole::Learner,
                None if id != *own => NodeRole::Unknown,
                _ => NodeRole::Follower,
            },
            reachable: peer.map(|peer| peer.active),
            lag: peer.map(|peer| peer.lag),
        }
    });
    let id = (state.cluster != 0).then(|| format!("{:016x}", state.cluster));
    Cluster { id, leader, answered_by: *own, nodes: nodes.collect() }
}
