//! What a user declares about a database when wrapping its pool.

use std::time::Duration;

use crate::{Error, ErrorKind, dialect::refusal, schema::Table};

/// The sizes past which a statement is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The rows that one statement may change or lock, cascades included.
    pub rows: usize,
    /// The bytes of one statement's row images, and of one local transaction's undo record.
    pub bytes: usize,
    /// The length of a statement's text.
    pub sql_bytes: usize,
    /// How deep its brackets may nest.
    pub nesting: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { rows: 250_000, bytes: 256 << 20, sql_bytes: 16 << 20, nesting: 200 }
    }
}

impl Limits {
    pub(crate) fn allow(&self, rows: usize, bytes: usize) -> Result<(), sqlx::Error> {
        let (what, limit, field) = match (rows > self.rows, bytes > self.bytes) {
            (true, _) => ("rows", self.rows, "rows"),
            (_, true) => ("bytes of row images", self.bytes, "bytes"),
            _ => return Ok(()),
        };
        Err(refusal(format!(
            "it needs more than the limit of {limit} {what}; split it, or raise `Limits::{field}`"
        )))
    }
}

/// Declarations for [`Rescind::wrap_with`](crate::Rescind::wrap_with). Give every service on a database the same.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct WrapOptions {
    pub(crate) counters: Vec<Counter>,
    triggers: Vec<String>,
    functions: Vec<String>,
    pub(crate) schema: Option<String>,
    pub(crate) limits: Limits,
    pub(crate) trust_schema: Option<Duration>,
    pub(crate) separate_commits: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Counter {
    pub declared: String,
}

impl Counter {
    fn parts(&self) -> (&str, &str) {
        self.declared.rsplit_once('.').unwrap_or_default()
    }

    pub fn is_of(&self, table: &Table) -> bool {
        let named = self.parts().0;
        table.flavor.same_name(named, &table.label) || table.flavor.same_name(named, &table.name.to_string())
    }
}

impl WrapOptions {
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares `"table.column"` a counter: changes by an amount in one direction share their row,
    /// and each is undone by adding its amount back.
    pub fn counter(mut self, column: impl Into<String>) -> Self {
        self.counters.push(Counter { declared: column.into() });
        self
    }

    /// Declares that a trigger needs no undoing, and may fire again when its table's rows are restored.
    /// Give `"name"`, `"table.name"`, or `"table.*"` for all of a table's.
    pub fn harmless_trigger(mut self, name: impl Into<String>) -> Self {
        self.triggers.push(name.into());
        self
    }

    /// Declares that whatever the function writes needs no undoing.
    pub fn harmless_function(mut self, name: impl Into<String>) -> Self {
        self.functions.push(name.into());
        self
    }

    /// The PostgreSQL schema of Rescind's own tables, in place of `public`.
    pub fn schema(mut self, name: impl Into<String>) -> Self {
        self.schema = Some(name.into());
        self
    }

    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Checks a table for migrations only this often, not in every local transaction. It spares MariaDB a costly
    /// read of its catalog. In return, no write may run for this long after a migration of its table.
    pub fn trust_schema_for(mut self, period: Duration) -> Self {
        self.trust_schema = Some(period);
        self
    }

    /// Gives every statement on the pool a local transaction of its own. By default, concurrent one-row updates
    /// share one under load, which is quicker wherever the database or a row is the bottleneck.
    pub fn separate_commits(mut self) -> Self {
        self.separate_commits = true;
        self
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let malformed = |counter: &&Counter| counter.parts().0.is_empty() || counter.parts().1.is_empty();
        match self.counters.iter().find(malformed) {
            Some(Counter { declared }) => Err(Error::new(
                ErrorKind::Config,
                format!("the counter {declared:?} should read TABLE.COLUMN"),
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn counters_of<'a>(&'a self, table: &'a Table) -> impl Iterator<Item = &'a str> {
        self.counters.iter().filter(|counter| counter.is_of(table)).map(|counter| counter.parts().1)
    }

    pub(crate) fn trigger_is_harmless(&self, table: &str, name: &str) -> bool {
        // Triggers that MySQL might be hiding: Rescind's tables are used without the right to see any.
        if name == "*" && crate::undo::OWN_TABLES.contains(&table) {
            return true;
        }
        self.triggers.iter().any(|declared| match declared.rsplit_once('.') {
            Some((of, trigger)) => {
                of.eq_ignore_ascii_case(table) && (trigger == "*" || trigger.eq_ignore_ascii_case(name))
            }
            None => declared.eq_ignore_ascii_case(name),
        })
    }

    pub(crate) fn function_is_harmless(&self, name: &str) -> bool {
        self.functions
            .iter()
            .any(|declared| declared.rsplit('.').next().is_some_and(|own| own.eq_ignore_ascii_case(name)))
    }
}
