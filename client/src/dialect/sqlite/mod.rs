//! SQLite. Temporary triggers note the rows that a statement is about to change, cascades included.

mod capture;
mod catalog;

use async_trait::async_trait;
use sqlx::{
    Arguments, Row, TypeInfo, ValueRef,
    error::BoxDynError,
    sqlite::{SqliteArguments, SqliteRow},
};

use super::{Database, Dialect, Driver, Query, Result, Syntax, Value, Wire, driver::forward_to_sqlx};
use crate::{
    capture::{Change, Statement},
    schema::{Routine, Shape, Site, Table},
    sql::{Call, Flavor, Name},
};

struct Sqlite;

const SYNTAX: Syntax = Syntax {
    flavor: Flavor::Sqlite,
    begin_write: "BEGIN IMMEDIATE",
    begin_phase_two: "PRAGMA foreign_keys = OFF; BEGIN IMMEDIATE",
    limit_idle: "",
    unlimit_idle: "",
    brief_waits: ["", ""],
    briefer_waits: "",
    for_update: "",
    on_conflict_skip: "ON CONFLICT DO NOTHING",
    text: "text",
    blob: "blob",
    // An insert into such a table leaves the caller's last_insert_rowid() alone.
    table_options: " WITHOUT ROWID",
    random_id: "lower(hex(randomblob(16)))",
    code_version: "",
    read_only: ["PRAGMA query_only = ON", "PRAGMA query_only = OFF"],
    describe: "SELECT file, '', file, '', NOT query_only, foreign_keys,
        iif(encoding = 'UTF-8', '', 'Rescind needs a SQLite database whose encoding is UTF-8')
        FROM pragma_database_list, pragma_query_only, pragma_foreign_keys, pragma_encoding WHERE name = 'main'",
    view: "",
    tables: "SELECT NULL, name FROM pragma_table_list
        WHERE schema = 'main' AND type IN ('table', 'virtual') AND name NOT GLOB 'sqlite_*' ORDER BY name",
};

#[async_trait]
impl Dialect for Sqlite {
    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    async fn load(&self, site: &mut Site<'_>, name: &Name) -> Result<Option<Table>> {
        catalog::load(site, name).await
    }

    async fn shape(&self, site: &mut Site<'_>, name: &Name, _: &Table, _: bool) -> Result<Shape> {
        catalog::shape(site.wire, name).await
    }

    /// SQL can define no function.
    async fn routines(&self, _: &mut dyn Wire, _: &[Call]) -> Result<Vec<Routine>> {
        Ok(Vec::new())
    }

    fn bind(&self, _: &str, value: &Value, query: &mut Query) {
        match value {
            Value::Text(bytes) if std::str::from_utf8(bytes).is_err() => {
                query.push("CAST(? AS TEXT)").params.push(Value::Bytes(bytes.clone()));
            }
            _ => query.push("?").params.push(value.clone()),
        }
    }

    fn show(&self, _: &str, value: &Value) -> String {
        if let Value::Bytes(bytes) = value {
            format!("0x{}", hex::encode(bytes))
        } else {
            super::show_bytes(value)
        }
    }

    async fn capture(
        &self,
        site: &mut Site<'_>,
        statement: &mut Statement<'_>,
    ) -> Result<Option<Vec<Change>>> {
        capture::capture(site, statement).await.map(Some)
    }
}

impl Database for sqlx::Sqlite {}

impl Driver for sqlx::Sqlite {
    const DIALECT: &'static dyn Dialect = &Sqlite;

    fn bind(arguments: &mut SqliteArguments, value: Value) -> std::result::Result<(), BoxDynError> {
        match value {
            Value::Null => arguments.add(None::<i64>),
            Value::Int(number) => arguments.add(number),
            Value::Real(bits) => arguments.add(f64::from_bits(bits)),
            Value::Text(bytes) => arguments.add(String::from_utf8(bytes)?),
            Value::Bytes(bytes) => arguments.add(bytes),
        }
    }

    /// By storage class: a column's declared type says nothing of what it holds.
    fn values(row: &SqliteRow) -> Result<Vec<Value>> {
        let value = |index| {
            let raw = row.try_get_raw(index)?;
            Ok(match raw.type_info().name() {
                _ if raw.is_null() => Value::Null,
                "INTEGER" => Value::Int(row.try_get_unchecked(index)?),
                "REAL" => Value::Real(row.try_get_unchecked::<f64, _>(index)?.to_bits()),
                "TEXT" => Value::Text(row.try_get_unchecked(index)?),
                _ => Value::Bytes(row.try_get_unchecked(index)?),
            })
        };
        (0..row.len()).map(value).collect()
    }

    forward_to_sqlx!();
}
