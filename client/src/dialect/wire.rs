//! A connection without its driver's types, so that everything above it is compiled once.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Limits};

pub(crate) type Result<T> = std::result::Result<T, sqlx::Error>;

/// The error for a statement that Rescind will not run.
pub(crate) fn refusal(why: impl std::fmt::Display) -> sqlx::Error {
    Error::new(ErrorKind::Unsupported, format!("refused, with nothing changed: {why}")).into()
}

/// A value in the form in which its database gives it back bit for bit. Undo records store these.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Value {
    #[default]
    Null,
    Int(i64),
    /// The bits of a double.
    Real(u64),
    Text(#[serde(with = "serde_bytes")] Vec<u8>),
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
}

impl Value {
    pub fn is_null(&self) -> bool {
        *self == Self::Null
    }

    pub fn bytes(&self) -> &[u8] {
        if let Self::Text(bytes) | Self::Bytes(bytes) = self { bytes } else { &[] }
    }

    pub fn size(&self) -> usize {
        self.bytes().len() + 8
    }

    pub fn text(&self) -> String {
        match self {
            Self::Int(number) => number.to_string(),
            Self::Real(bits) => format!("{:?}", f64::from_bits(*bits)),
            _ => String::from_utf8_lossy(self.bytes()).into_owned(),
        }
    }

    /// Of an integer that was selected as text.
    pub fn int(&self) -> i64 {
        self.text().parse().unwrap_or_default()
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// One or more statements with no parameters, sent as text.
    Script,
    /// With its own parameters.
    Own,
    /// With the caller's arguments.
    Borrowed,
    /// With the caller's arguments; the caller gets its count, and we get its rows.
    Counted,
    /// With the caller's arguments; the caller gets its count and its rows.
    Answer,
}

#[derive(Debug)]
pub(crate) struct Query {
    pub sql: String,
    pub params: Vec<Value>,
    pub form: Form,
    /// Whether its text will recur, and so deserves a place in the connection's statement cache.
    pub recurs: bool,
    pub limits: Option<Limits>,
}

impl Query {
    pub fn new(form: Form, sql: impl Into<String>) -> Self {
        Self { sql: sql.into(), params: Vec::new(), form, recurs: true, limits: None }
    }

    pub fn own(sql: impl Into<String>, params: impl IntoIterator<Item = Value>) -> Self {
        Self { params: params.into_iter().collect(), ..Self::new(Form::Own, sql) }
    }

    pub fn push(&mut self, text: &str) -> &mut Self {
        self.sql.push_str(text);
        self
    }

    /// Appends rows as VALUES lists them.
    pub fn push_rows<C>(
        &mut self,
        rows: impl IntoIterator<Item: IntoIterator<Item = C>>,
        mut push_cell: impl FnMut(C, &mut Self),
    ) {
        for (index, row) in rows.into_iter().enumerate() {
            self.push(if index > 0 { ", (" } else { "(" });
            for (place, cell) in row.into_iter().enumerate() {
                push_cell(cell, self.push(if place > 0 { ", " } else { "" }));
            }
            self.push(")");
        }
    }

    pub fn recurring(self, recurs: bool) -> Self {
        Self { recurs, ..self }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Reply {
    pub rows: Vec<Vec<Value>>,
    pub affected: u64,
    /// The first key that MySQL generated.
    pub generated: u64,
    /// How many rows went to the caller.
    pub answered: u64,
}

#[async_trait]
pub(crate) trait Wire: Send {
    async fn run(&mut self, query: Query) -> Result<Reply>;

    /// Holds back a statement with no rows, to share a round trip with the next query if that is a script.
    /// If it fails, the connection is closed.
    fn owe(&mut self, statement: &str);

    /// Takes a connection now, if it has none.
    async fn connect(&mut self) -> Result<()>;

    /// Whether the database can prepare this text.
    async fn prepare(&mut self, sql: &str) -> Result<()>;

    /// Says whether a transaction is open. Meanwhile the connection is neither replaced nor pooled.
    fn pin(&mut self, pinned: bool);

    /// Gives the connection back to its pool. The next query takes another.
    fn step_aside(&mut self);

    /// Closes the connection, which rolls back whatever it was doing.
    fn sever(&mut self);
}

impl dyn Wire + '_ {
    pub async fn script(&mut self, sql: impl Into<String>) -> Result<Vec<Vec<Value>>> {
        Ok(self.run(Query::new(Form::Script, sql)).await?.rows)
    }

    pub async fn rows(&mut self, query: Query) -> Result<Vec<Vec<Value>>> {
        Ok(self.run(query).await?.rows)
    }
}

/// The database's own error, as opposed to ours or the network's.
pub(crate) fn database_error(error: &sqlx::Error) -> Option<&dyn sqlx::error::DatabaseError> {
    error.as_database_error().filter(|_| Error::within(error).is_none())
}

pub(crate) fn has_code(error: &sqlx::Error, prefixes: &[&str]) -> bool {
    let code = database_error(error).and_then(|error| error.code());
    code.is_some_and(|code| prefixes.iter().any(|prefix| code.starts_with(prefix)))
}

pub(crate) fn breaks_constraint(error: &sqlx::Error) -> bool {
    database_error(error).is_some_and(|error| error.kind() != sqlx::error::ErrorKind::Other)
        || has_code(error, &["23"])
}

pub(crate) fn is_kind(error: &sqlx::Error, kind: ErrorKind) -> bool {
    Error::within(error).is_some_and(|error| error.kind() == kind)
}
