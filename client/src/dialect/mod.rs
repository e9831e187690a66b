//! What truly differs between the databases: the catalog, the form of values, and how a write's rows are seen.

mod driver;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;
mod wire;

use async_trait::async_trait;
pub use driver::Database;
pub(crate) use driver::{Bound, Driver, Item};
pub(crate) use wire::*;

use crate::{
    capture::{Change, Row, Statement},
    schema::{Routine, Shape, Site, Table},
    sql::{Call, Flavor, Name},
};

/// The differences that are only words.
pub(crate) struct Syntax {
    pub flavor: Flavor,
    /// Begins a local transaction that is going to write.
    pub begin_write: &'static str,
    /// Begins a transaction of phase two, on a connection that does nothing else.
    pub begin_phase_two: &'static str,
    /// Makes the server end a session that idles in its transaction for `{}` seconds.
    pub limit_idle: &'static str,
    pub unlimit_idle: &'static str,
    /// Makes a group's statements fail after a brief wait for a row, and what then goes before its end.
    pub brief_waits: [&'static str; 2],
    /// Cuts that wait short once the group holds rows, where its queries can't say NOWAIT.
    pub briefer_waits: &'static str,
    pub for_update: &'static str,
    /// Ends an INSERT so that it waits for a row with its key, and then leaves that row be.
    pub on_conflict_skip: &'static str,
    /// The types of short text and of bytes, and the end of a CREATE TABLE.
    pub text: &'static str,
    pub blob: &'static str,
    pub table_options: &'static str,
    pub random_id: &'static str,
    /// Begins and ends a transaction in which the database refuses to write.
    pub read_only: [&'static str; 2],
    /// One row, as `Server` reads it.
    pub describe: &'static str,
    /// Each table's schema and name.
    pub tables: &'static str,
    /// A view's definition, given its schema and name. It ends in a filter.
    pub view: &'static str,
    /// Rows that change when a name may have come to stand for other code. Empty if there can be none.
    pub code_version: &'static str,
}

#[async_trait]
pub(crate) trait Dialect: Send + Sync {
    fn syntax(&self) -> &'static Syntax;

    /// Reads a table's definition. `None` if there is no such table.
    async fn load(&self, site: &mut Site<'_>, name: &Name) -> Result<Option<Table>>;

    /// What changes with any migration of the table. It may leave out `children` unless asked.
    async fn shape(&self, site: &mut Site<'_>, name: &Name, table: &Table, children: bool) -> Result<Shape>;

    /// Whether the table is as it was read, given what its `witness_sql` returned within another query.
    async fn vouches(&self, _: &mut Site<'_>, _: &Table, _witness: &Value) -> Result<bool> {
        Ok(false)
    }

    /// The user-defined functions that these calls may reach.
    async fn routines(&self, wire: &mut dyn Wire, calls: &[Call]) -> Result<Vec<Routine>>;

    /// A select list for a row of the table that stands in FROM under this quoted alias.
    fn image(&self, table: &Table, alias: &str) -> String {
        let values =
            table.columns.iter().map(|column| column.read.replace('\0', &format!("{alias}.{}", column.sql)));
        let entries = table.entries.iter().map(|entry| entry.sql_for(alias));
        values.chain(entries).collect::<Vec<_>>().join(", ")
    }

    /// Reads back what [`Self::image`] selected.
    fn row(&self, table: &Table, cells: Vec<Value>) -> Result<Row> {
        Row::new(table, cells)
    }

    /// Appends an expression that gives the value, which was read from a column of this kind.
    fn bind(&self, kind: &str, value: &Value, query: &mut Query);

    /// The value for people, without a trip to the database.
    fn show(&self, kind: &str, value: &Value) -> String;

    /// The value for people, where the database's help is to be had.
    async fn spell(&self, _: &mut dyn Wire, kind: &str, value: &Value) -> Result<String> {
        Ok(self.show(kind, value))
    }

    /// Runs the statement, leaves its answer with the wire, and tells which rows it changed or matched.
    /// `None` asks for it to be rolled back and run again, with the hints that it has left.
    async fn capture(
        &self,
        site: &mut Site<'_>,
        statement: &mut Statement<'_>,
    ) -> Result<Option<Vec<Change>>>;
}

impl dyn Dialect + '_ {
    pub fn flavor(&self) -> Flavor {
        self.syntax().flavor
    }

    /// Appends a placeholder for a value of Rescind's own tables.
    pub fn param(&self, value: Value, query: &mut Query) {
        query.params.push(value);
        match self.flavor() {
            Flavor::Postgres => query.sql += &format!("${}", query.params.len()),
            _ => query.sql.push('?'),
        }
    }
}

/// Text as it is, and other bytes in hexadecimal.
fn show_bytes(value: &Value) -> String {
    match std::str::from_utf8(value.bytes()) {
        Ok(text) if !text.contains('\0') => value.text(),
        _ => format!("0x{}", hex::encode(value.bytes())),
    }
}
