//! The tables of messages and of idempotency keys, and the few words in which SQL on them differs.
//!
//! Every time in them is the database's own, so the services' clocks never meet.

use crate::{
    WrapOptions,
    dialect::{Dialect, Query, Value},
    sql::{Flavor, Name},
    undo::own_table,
};

pub(crate) struct Definition {
    pub name: &'static str,
    /// Those after `id`, which is the key. `{short}` and `{bytes}` stand for types.
    pub columns: &'static [&'static str],
    /// The columns of its one other index.
    pub by_time: &'static str,
}

pub(crate) struct OwnTable {
    definition: &'static Definition,
    dialect: &'static dyn Dialect,
    pub name: Name,
    sql: String,
}

impl OwnTable {
    pub fn new(
        definition: &'static Definition,
        dialect: &'static dyn Dialect,
        options: &WrapOptions,
    ) -> Self {
        let schema = options.schema.as_deref().unwrap_or("public");
        let schema = (dialect.flavor() == Flavor::Postgres).then(|| schema.to_owned());

        let name = Name { schema, table: definition.name.into() };
        Self { definition, dialect, name, sql: own_table(dialect.flavor(), options, definition.name) }
    }

    pub fn create_sql(&self) -> String {
        let (Definition { name, columns, by_time }, syntax) = (self.definition, self.dialect.syntax());
        let (table, short, options) = (&self.sql, syntax.text, syntax.table_options);
        let columns: String = columns.iter().map(|column| format!("  {column} NOT NULL,\n")).collect();
        let columns = columns.replace("{short}", short).replace("{bytes}", syntax.blob);
        let head = format!(
            "CREATE TABLE IF NOT EXISTS {table} (\n  id {short} NOT NULL,\n{columns}  PRIMARY KEY (id)"
        );
        match syntax.flavor {
            Flavor::MySql => format!("{head},\n  KEY {name}_by_time ({by_time})\n){options};\n"),
            _ => format!(
                "{head}\n){options};\nCREATE INDEX IF NOT EXISTS {name}_by_time ON {table} ({by_time});\n"
            ),
        }
    }

    /// Spells a statement for this database. Beside `?`, the template may hold:
    ///
    /// - `{table}`, or `{by_id}` or `{by_time}` to read it through that index, and `{delete}` for DELETE .. FROM;
    /// - `{now}`, in milliseconds since 1970, and `{text}`, the type to which a selected number is cast;
    /// - `{lock}`, to lock the selected rows and pass over those that are locked.
    pub fn query(&self, template: &str, params: impl IntoIterator<Item = Value>) -> Query {
        let (mut query, mut params) = (Query::own("", []), params.into_iter());
        for piece in template.split_inclusive(['?', '}']) {
            if let Some(text) = piece.strip_suffix('?') {
                self.dialect.param(params.next().expect("a value for each placeholder"), query.push(text));
            } else if let Some((text, word)) = piece.split_once('{') {
                query.push(text).push(&self.word(word.trim_end_matches('}')));
            } else {
                query.push(piece);
            }
        }
        query
    }

    /// As [`Self::query`], for a template that ends where a condition on `id` may follow.
    pub fn query_ids(&self, template: &str, params: impl IntoIterator<Item = Value>, ids: &[Value]) -> Query {
        // Repeating an id keeps the number of different texts small.
        let count = ids.len().next_power_of_two();
        let template = format!("{template} id IN ({})", vec!["?"; count].join(", "));
        self.query(&template, params.into_iter().chain(ids.iter().cycle().take(count).cloned()))
    }

    fn word(&self, word: &str) -> String {
        let (table, name) = (&self.sql, self.definition.name);
        match (word, self.dialect.flavor()) {
            // While the table is small MySQL would scan it, and wait for rows that others have not committed.
            ("by_id", Flavor::MySql) => format!("{table} FORCE INDEX (PRIMARY)"),
            ("by_time", Flavor::MySql) => format!("{table} FORCE INDEX ({name}_by_time)"),
            ("delete", Flavor::MySql) => format!("DELETE {table} FROM {table} FORCE INDEX (PRIMARY)"),
            ("delete", _) => format!("DELETE FROM {table}"),
            ("table" | "by_id" | "by_time", _) => table.clone(),
            ("now", Flavor::Postgres) => {
                "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint".into()
            }
            ("now", Flavor::MySql) => {
                "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)".into()
            }
            ("now", Flavor::Sqlite) => "CAST(unixepoch('subsec') * 1000 AS integer)".into(),
            ("text", Flavor::MySql) => "CHAR".into(),
            ("text", _) => "text".into(),
            ("lock", Flavor::Sqlite) => String::new(),
            ("lock", _) => "FOR UPDATE SKIP LOCKED".into(),
            _ => unreachable!("no template has {word}"),
        }
    }
}

/// The statements that create both tables.
pub(crate) fn create_sql(dialect: &'static dyn Dialect, options: &WrapOptions) -> String {
    [&crate::outbox::TABLE, &crate::idempotency::TABLE]
        .map(|definition| OwnTable::new(definition, dialect, options).create_sql())
        .concat()
}

/// The longest delay, pause or time to keep something.
pub(crate) const LONGEST: std::time::Duration = std::time::Duration::from_secs(3650 * 24 * 3600);

/// Whole milliseconds, rounded up so that nothing happens early.
pub(crate) fn millis(time: std::time::Duration) -> i64 {
    time.min(LONGEST).as_nanos().div_ceil(1_000_000) as i64
}
