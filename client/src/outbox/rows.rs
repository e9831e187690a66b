//! `rescind_outbox`, and the statements by which messages are sent and relayed.
//!
//! A relay claims a message by moving its due time past the end of the attempt, so one that dies leaves nothing
//! to clean up. A message that was given up has the time of that as its due time.

use super::message::{self, Delivery, Message};
use crate::{
    Error,
    dialect::{Query, Result, Value},
    own_table::{Definition, OwnTable},
    pool::{Chores, RowLocks},
};

pub(crate) const TABLE: Definition = Definition {
    name: "rescind_outbox",
    columns: &[
        "topic {short}",
        "xid {short}",
        "given_up bigint",
        "due_at_ms bigint",
        "attempts bigint",
        "claim bigint",
        "schedule {bytes}",
        "last_error {bytes}",
        "payload {bytes}",
    ],
    by_time: "given_up, topic, due_at_ms, id",
};

pub(super) const PAGE: usize = 256;
const MAX_ERROR_BYTES: usize = 1000;

pub(super) fn insert(table: &OwnTable, id: &str, message: Message) -> std::result::Result<Query, Error> {
    let message::Stored { topic, payload, delay_ms, schedule } = message.checked()?;
    let xid = crate::current_xid().map(|xid| xid.to_string()).unwrap_or_default();
    let [id, topic, xid] = [id, &topic, &xid].map(Value::from);
    let [schedule, no_error, payload] = [schedule.into(), Vec::new(), payload].map(Value::Bytes);
    Ok(table.query(
        "INSERT INTO {table} (id, topic, xid, given_up, due_at_ms, attempts, claim, schedule, last_error, payload) \
         VALUES (?, ?, ?, 0, {now} + ?, 0, 0, ?, ?, ?)",
        [id, topic, xid, Value::Int(delay_ms), schedule, no_error, payload],
    ))
}

/// A message that is neither delivered nor given up. Its transaction may be undecided.
pub(super) struct Waiting {
    pub id: String,
    /// The same for all of one global transaction's messages.
    pub sender: String,
    pub due_at_ms: i64,
    pub due_in_ms: i64,
    pub lock: u64,
}

/// The next page of a topic's messages, by due time, without those of the first three senders in `except`.
pub(super) async fn waiting(
    chores: &Chores,
    locks: &RowLocks,
    topic: &str,
    after: Option<&Waiting>,
    except: &[&str],
) -> Result<Vec<Waiting>> {
    let (at, id) = after.map_or((i64::MIN, ""), |last| (last.due_at_ms, &last.id));
    let template = format!(
        "SELECT id, xid, CAST(due_at_ms AS {{text}}) AS due_at, CAST(due_at_ms - {{now}} AS {{text}}), {} FROM {{by_time}} \
         WHERE given_up = 0 AND topic = ? AND due_at_ms >= ? AND (due_at_ms > ? OR id > ?) AND xid NOT IN (?, ?, ?) \
         ORDER BY due_at_ms, id LIMIT {PAGE}",
        locks.sql
    );
    let except = except.iter().copied().chain(["nobody"; 3]).map(Value::from);
    let params = [topic.into(), Value::Int(at), Value::Int(at), id.into()].into_iter().chain(except);
    let query = chores.table.query(&template, params);
    let waiting = |row: Vec<Value>| Waiting {
        id: row[0].text(),
        sender: row[usize::from(!row[1].bytes().is_empty())].text(),
        due_at_ms: row[2].int(),
        due_in_ms: row[3].int(),
        lock: locks.of(&row[4]),
    };
    Ok(chores.read(query).await?.into_iter().map(waiting).collect())
}

/// What is needed to record how an attempt ended.
pub(super) struct Claim {
    id: Value,
    token: i64,
    pub pause_ms: Option<i64>,
}

/// Takes those of the messages that are still there and still due.
pub(super) async fn claim(
    chores: &Chores,
    topic: &str,
    ids: &[Value],
    lease_ms: i64,
) -> Result<Vec<(Claim, Delivery)>> {
    let (table, token) = (&chores.table, rand::random());
    // The sums keep the planner from preferring the other index.
    let take = "UPDATE {by_id} SET due_at_ms = {now} + ?, claim = ?, attempts = attempts + 1 \
                WHERE given_up + 0 = 0 AND due_at_ms + 0 <= {now} AND";
    let read = "SELECT id, xid, CAST(attempts AS {text}), schedule, payload FROM {by_id} WHERE claim = ? AND";
    let mut chore = chores.begin().await?;
    chore.wire.run(table.query_ids(take, [lease_ms, token].map(Value::Int), ids)).await?;
    let rows = chore.wire.rows(table.query_ids(read, [Value::Int(token)], ids)).await?;
    chore.commit().await?;
    let claimed = |row: Vec<Value>| {
        let (id, attempt) = (row[0].text(), row[2].int().try_into().unwrap_or(u32::MAX));
        let claim =
            Claim { id: id.as_str().into(), token, pause_ms: message::pause_ms(&row[3].text(), attempt) };
        let (payload, xid) = (row[4].bytes().into(), row[1].text().parse().ok());
        (claim, Delivery { id, topic: topic.into(), payload, attempt, xid })
    };
    Ok(rows.into_iter().map(claimed).collect())
}

/// An attempt that is over, with its error if it failed.
pub(super) type Ended = (Claim, Option<String>);

/// Deletes what was delivered, and puts off or gives up the rest.
pub(super) async fn record(chores: &Chores, ended: &[Ended]) -> Result<()> {
    let (table, mut chore, mut delivered) = (&chores.table, chores.begin().await?, Vec::new());
    for (Claim { id, token, pause_ms }, error) in ended {
        let Some(error) = error else {
            delivered.push(id.clone());
            continue;
        };
        let error = Value::Bytes(error[..error.floor_char_boundary(MAX_ERROR_BYTES)].into());
        let [given_up, pause, token] =
            [pause_ms.is_none().into(), pause_ms.unwrap_or(0), *token].map(Value::Int);
        let fail = "UPDATE {by_id} SET given_up = ?, due_at_ms = {now} + ?, last_error = ? WHERE claim = ? AND id = ?";
        chore.wire.run(table.query(fail, [given_up, pause, error, token, id.clone()])).await?;
    }
    for ids in delivered.chunks(PAGE) {
        chore.wire.run(table.query_ids("{delete} WHERE", [], ids)).await?;
    }
    chore.commit().await
}

/// Deletes a page of the messages that were given up this long ago, and returns how many.
pub(super) async fn purge(chores: &Chores, topic: &str, age_ms: i64) -> Result<usize> {
    let template = format!(
        "SELECT id FROM {{by_time}} WHERE given_up = 1 AND topic = ? AND due_at_ms <= {{now}} - ? \
         ORDER BY due_at_ms LIMIT {PAGE}"
    );
    let old = chores.read(chores.table.query(&template, [topic.into(), Value::Int(age_ms)])).await?;
    let ids: Vec<Value> = old.iter().map(|row| row[0].text().as_str().into()).collect();
    if ids.is_empty() {
        return Ok(0);
    }
    // An admin may have resent one meanwhile.
    let delete = "{delete} WHERE given_up + 0 = 1 AND due_at_ms + ? <= {now} AND";
    Ok(chores.write(chores.table.query_ids(delete, [Value::Int(age_ms)], &ids)).await? as usize)
}
