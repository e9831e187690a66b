//! The front end for programs: a JSON request a line in, a JSON reply a line out.

use std::time::Duration;

use anyhow::{Context, Error, Result};
use rescind::ErrorKind;
use rescind_sql::{Argument, Driver, Statement};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    session::{End, Session},
    terminal,
};

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Request {
    Begin {
        timeout_ms: Option<u64>,
    },
    Join {
        context: String,
    },
    Leave,
    Sql {
        sql: String,
        #[serde(default)]
        args: Vec<Argument>,
    },
    Undo,
    LocalBegin,
    LocalCommit,
    LocalRollback,
    Commit,
    Rollback,
}

pub async fn serve<DB: rescind::Database + Driver>(session: &mut Session<DB>) -> Result<()> {
    print(Ok(json!({})))?;
    let mut lines = BufReader::new(tokio::io::stdin()).split(b'\n');
    while let Some(line) = lines.next_segment().await? {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        if !line.is_empty() {
            print(answer(session, line).await)?;
        }
    }
    Ok(())
}

async fn answer<DB: rescind::Database + Driver>(session: &mut Session<DB>, line: &[u8]) -> Result<Value> {
    match serde_json::from_slice(line).context("not a request")? {
        Request::Begin { timeout_ms } => {
            let xid = session.begin(timeout_ms.map(Duration::from_millis)).await?;
            return Ok(json!({"xid": xid.to_string(), "context": session.context()?}));
        }
        Request::Join { context } => return Ok(json!({"xid": session.join(&context)?.to_string()})),
        Request::Sql { sql, args } => return Ok(json!(session.run(Statement::Prepared(&sql, &args)).await?)),
        Request::Undo => return Ok(json!({"statements": session.pending_undo().await?})),
        Request::Leave => session.leave()?,
        Request::LocalBegin => session.begin_local().await?,
        Request::LocalCommit => session.end_local(End::Commit).await?,
        Request::LocalRollback => session.end_local(End::Rollback).await?,
        Request::Commit => session.end(End::Commit).await?,
        Request::Rollback => session.end(End::Rollback).await?,
    }
    Ok(json!({}))
}

pub fn print(reply: Result<Value>) -> Result<()> {
    let ok = reply.is_ok();
    let mut reply = reply.unwrap_or_else(describe);
    reply["ok"] = ok.into();
    terminal::print(reply)
}

fn describe(error: Error) -> Value {
    let message = terminal::explain(&error);
    let cause = error.downcast::<sqlx::Error>().map(rescind::Error::from).or_else(Error::downcast);
    let Ok(cause) = cause else {
        return json!({"kind": "bad_request", "message": message, "retryable": false});
    };
    let kind = match cause.kind() {
        ErrorKind::Database => "database",
        ErrorKind::Unsupported => "unsupported",
        ErrorKind::NoTransaction => "no_transaction",
        ErrorKind::LockConflict => "lock_conflict",
        ErrorKind::LockTimeout => "lock_timeout",
        ErrorKind::Deadlock => "deadlock",
        ErrorKind::DirtyWrite => "dirty_write",
        ErrorKind::RolledBack => "rolled_back",
        ErrorKind::TooLate => "too_late",
        ErrorKind::Unknown => "unknown",
        ErrorKind::Unavailable => "unavailable",
        ErrorKind::InvalidContext => "invalid_context",
        ErrorKind::Config => "config",
        _ => "other",
    };
    json!({"kind": kind, "message": message, "retryable": cause.is_retryable()})
}
