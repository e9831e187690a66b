//! The one error type. It travels through sqlx's signatures as a database error, and comes back whole.

use std::{error::Error as StdError, fmt, sync::Arc};

use rescind_proto::{Cause, Outcome, Refusal, Xid, cause, outcome::State, refusal::Code};

/// What went wrong, in the terms that a caller acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The database's own error; [`Error::database`] has it.
    Database,
    /// The statement can't be undone exactly, so it changed nothing.
    Unsupported,
    /// A write, or a step that needs a global transaction, ran outside one.
    NoTransaction,
    /// Another global transaction holds a row, and this statement could not wait for it.
    LockConflict,
    /// Another global transaction held a row for longer than the lock wait.
    LockTimeout,
    /// The transaction was rolled back to break a cycle of waits.
    Deadlock,
    /// The rollback stopped at a row that was changed outside Rescind, and waits for an admin.
    DirtyWrite,
    /// The transaction is decided, as a rollback.
    RolledBack,
    /// The transaction had ended, and not as a rollback, before this work reached it.
    TooLate,
    /// The commit was sent and no quorum answered. Ask [`Rescind::outcome`](crate::Rescind::outcome) later.
    Unknown,
    /// The coordinator can't be reached, has no quorum or is shedding load.
    Unavailable,
    /// A step's try did not answer within its timeout. It will be cancelled.
    StepTimeout,
    /// A context is malformed, altered or forged.
    InvalidContext,
    /// A setting, a credential or a database's set-up is wrong.
    Config,
    /// An idempotency key has committed with another request.
    KeyReused,
    /// A message, an idempotency key or a result is past its limit, or does not convert to or from JSON.
    Invalid,
}

/// An error from Rescind, or from a database through Rescind.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    retryable: bool,
    xid: Option<Xid>,
    blocker: Option<Xid>,
    table: Option<String>,
    database: Option<Arc<sqlx::Error>>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        use ErrorKind::{Deadlock, LockConflict, LockTimeout, Unavailable};
        Self(Box::new(Details {
            kind,
            message: message.into(),
            retryable: matches!(kind, LockConflict | LockTimeout | Deadlock | Unavailable),
            xid: None,
            blocker: None,
            table: None,
            database: None,
        }))
    }

    pub(crate) fn with_table(mut self, table: impl Into<String>) -> Self {
        self.0.table = Some(table.into());
        self
    }

    pub(crate) fn with_xid(mut self, xid: impl Into<Option<Xid>>) -> Self {
        self.0.xid = xid.into();
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether it is safe to run the global transaction again from its start, and it may then succeed.
    pub fn is_retryable(&self) -> bool {
        self.0.retryable
    }

    /// The global transaction in which it arose.
    pub fn xid(&self) -> Option<Xid> {
        self.0.xid
    }

    /// The global transaction that held the lock.
    pub fn blocker(&self) -> Option<Xid> {
        self.0.blocker
    }

    /// The table that it concerns.
    pub fn table(&self) -> Option<&str> {
        self.0.table.as_deref()
    }

    /// The driver's error, for [`ErrorKind::Database`].
    pub fn database(&self) -> Option<&sqlx::Error> {
        self.0.database.as_deref()
    }

    /// Rescind's error inside one that a query returned, if that is what it is.
    pub fn within(error: &sqlx::Error) -> Option<&Self> {
        Some(&error.as_database_error()?.try_downcast_ref::<Carried>()?.0)
    }

    /// The cause to record if this error ends the transaction, when that is worth a retry.
    pub(crate) fn retryable_cause(&self) -> Option<Cause> {
        let (kind, detail) = match self.kind() {
            _ if !self.is_retryable() => return None,
            ErrorKind::Deadlock => (cause::Kind::Deadlock, self.0.message.as_str()),
            ErrorKind::Unavailable => (cause::Kind::Unavailable, self.0.message.as_str()),
            // A database's own message may quote row values.
            ErrorKind::Database => (cause::Kind::LockConflict, "a database could not serialize a branch"),
            _ => (cause::Kind::LockConflict, self.0.message.as_str()),
        };
        Some(new_cause(kind, detail))
    }

    pub(crate) fn rolled_back(xid: Xid, cause: &Cause) -> Self {
        let reason = if cause.detail.is_empty() { explain(cause.kind()) } else { &cause.detail };
        let mut error =
            Self::new(ErrorKind::RolledBack, format!("transaction {xid} is rolled back: {reason}"));
        error.0.retryable = cause.kind().is_retryable();
        error.with_xid(xid)
    }

    /// For work that found its transaction already over.
    pub(crate) fn ended(xid: Xid, outcome: &Outcome) -> Self {
        let how = match (outcome.state(), &outcome.cause) {
            (State::Committed, _) => "has already committed",
            (State::Forgotten | State::Open, _) => "is over",
            (_, Some(cause)) => return Self::rolled_back(xid, cause),
            (_, None) => {
                let cause = new_cause(cause::Kind::Deadline, "its deadline passed, or its initiator is gone");
                return Self::rolled_back(xid, &cause);
            }
        };
        let message = format!("transaction {xid} {how}, so this work came too late and wrote nothing");
        Self::new(ErrorKind::TooLate, message).with_xid(xid)
    }

    pub(crate) fn refused(refusal: Refusal, xid: Option<Xid>) -> Self {
        let kind = match refusal.code() {
            Code::TooLate => match (xid, &refusal.outcome) {
                (Some(xid), Some(outcome)) => return Self::ended(xid, outcome),
                _ => ErrorKind::TooLate,
            },
            Code::Locked | Code::GiveWay => ErrorKind::LockConflict,
            Code::LockTimeout => ErrorKind::LockTimeout,
            Code::Deadlock => ErrorKind::Deadlock,
            Code::ForgedContext => ErrorKind::InvalidContext,
            Code::Overloaded | Code::LeaseLapsed => ErrorKind::Unavailable,
            Code::Invalid | Code::NewerVersion | Code::DatabaseCopy | Code::DatabaseUnsettled => {
                ErrorKind::Config
            }
        };
        let mut error = Self::new(kind, refusal.message).with_xid(xid);
        if let Some(blocker) = refusal.blocker {
            error.0.blocker = blocker.xid;
            error.0.table = Some(blocker.table).filter(|table| !table.is_empty());
        }
        error
    }
}

pub(crate) fn new_cause(kind: cause::Kind, detail: &str) -> Cause {
    const MAX_DETAIL_BYTES: usize = 400;
    Cause { kind: kind.into(), detail: detail[..detail.floor_char_boundary(MAX_DETAIL_BYTES)].to_owned() }
}

fn explain(kind: cause::Kind) -> &'static str {
    match kind {
        cause::Kind::Requested => "its initiator asked for that",
        cause::Kind::Abandoned => "its initiator panicked or was dropped",
        cause::Kind::ParticipantFailed => "a participant failed",
        cause::Kind::UnfinishedWork => "some of its work had not finished",
        cause::Kind::Deadline => "its deadline passed",
        cause::Kind::LeaseLapsed => "its initiator lost touch with the coordinator",
        cause::Kind::Deadlock => "it was in a deadlock",
        cause::Kind::LockConflict => "it could not get a lock",
        cause::Kind::Unavailable => "the coordinator was unavailable",
        cause::Kind::Admin => "an admin asked for that",
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl StdError for Error {}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        if let Some(ours) = Self::within(&error) {
            return ours.clone();
        }
        let mut ours = Self::new(ErrorKind::Database, error.to_string());
        if let Some(database) = error.as_database_error() {
            // The SQLSTATEs of a serialization failure and of a deadlock.
            ours.0.retryable = matches!(database.code().as_deref(), Some("40001" | "40P01"));
            ours.0.table = database.table().map(str::to_owned);
        }
        ours.0.database = Some(Arc::new(error));
        ours
    }
}

impl From<Error> for sqlx::Error {
    fn from(mut error: Error) -> Self {
        match error.0.database.take().map(Arc::try_unwrap) {
            Some(Ok(original)) => return original,
            Some(Err(shared)) => error.0.database = Some(shared),
            None => {}
        }
        Self::Database(Box::new(Carried(error)))
    }
}

/// A type of its own, since sqlx's conversion from any `DatabaseError` would not unwrap a driver's error.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Carried(Error);

impl sqlx::error::DatabaseError for Carried {
    fn message(&self) -> &str {
        &self.0.0.message
    }

    fn table(&self) -> Option<&str> {
        self.0.table()
    }

    fn kind(&self) -> sqlx::error::ErrorKind {
        let original = self.0.database().and_then(sqlx::Error::as_database_error);
        original.map_or(sqlx::error::ErrorKind::Other, |error| error.kind())
    }

    fn as_error(&self) -> &(dyn StdError + Send + Sync + 'static) {
        self
    }

    fn as_error_mut(&mut self) -> &mut (dyn StdError + Send + Sync + 'static) {
        self
    }

    fn into_error(self: Box<Self>) -> Box<dyn StdError + Send + Sync + 'static> {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_come_back_whole_from_either_type() {
        let ours = Error::new(ErrorKind::LockTimeout, "held").with_table("stock");
        let back = Error::from(sqlx::Error::from(ours));
        assert_eq!((back.kind(), back.table()), (ErrorKind::LockTimeout, Some("stock")));
        assert!(back.is_retryable());

        let theirs = sqlx::Error::from(Error::from(sqlx::Error::RowNotFound));
        assert!(matches!(theirs, sqlx::Error::RowNotFound));
    }
}
