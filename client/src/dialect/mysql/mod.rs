//! MySQL and MariaDB. A write returns no rows, so they are locked and read before it and after it.

mod capture;
mod catalog;
mod grants;
mod hidden;
mod insert;
mod one_row;
mod snapshot;
mod values;
mod witness;

use async_trait::async_trait;

use super::{Dialect, Query, Result, Syntax, Value, Wire};
use crate::{
    capture::{Change, Statement},
    schema::{Routine, Shape, Site, Table},
    sql::{Call, Flavor, Name, Verb},
};

struct MySql;

const SYNTAX: Syntax = Syntax {
    flavor: Flavor::MySql,
    begin_write: "BEGIN",
    // The mode lets zero dates and a zero in an auto-increment column come back.
    begin_phase_two: "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED, READ WRITE; \
        SET SESSION foreign_key_checks = 0, time_zone = '+00:00', wait_timeout = 45, innodb_lock_wait_timeout = 20, \
        sql_select_limit = DEFAULT, sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES'; BEGIN",
    limit_idle: "SET @rescind_wait = @@wait_timeout, wait_timeout = {}",
    unlimit_idle: "SET wait_timeout = @rescind_wait",
    // Lock time-outs are whole seconds, but the query that locks the row can be given less.
    brief_waits: [
        "SET @rescind_rows = @@innodb_lock_wait_timeout, @rescind_tables = @@lock_wait_timeout, \
         innodb_lock_wait_timeout = 1, lock_wait_timeout = 1 \
         /*!80000 , @rescind_time = @@max_execution_time, max_execution_time = 200 */ \
         /*M! , @rescind_time = @@max_statement_time, max_statement_time = 0.2 */",
        "SET innodb_lock_wait_timeout = @rescind_rows, lock_wait_timeout = @rescind_tables \
         /*!80000 , max_execution_time = @rescind_time */ /*M! , max_statement_time = @rescind_time */; ",
    ],
    briefer_waits: "",
    for_update: " FOR UPDATE",
    on_conflict_skip: "ON DUPLICATE KEY UPDATE format = format",
    text: "varchar(190)",
    blob: "mediumblob",
    table_options: " ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin",
    random_id: "UUID()",
    code_version: catalog::CODE_VERSION,
    read_only: ["START TRANSACTION READ ONLY", "ROLLBACK"],
    describe: "SELECT DATABASE(), CURRENT_USER(), CONCAT_WS(' ', @@hostname, @@port, @@datadir, @@server_id), '',
        @@read_only IN ('0', 'OFF'), 1, CASE
          WHEN DATABASE() IS NULL THEN 'the URL names no database'
          WHEN @@sql_mode LIKE '%NO_BACKSLASH_ESCAPES%' THEN 'Rescind can not read SQL under the mode NO_BACKSLASH_ESCAPES'
          WHEN @@sql_select_limit < 18446744073709551615 THEN 'sql_select_limit would hide rows from Rescind; use LIMIT'
          ELSE '' END",
    view: "SELECT view_definition FROM information_schema.views
        WHERE table_schema = IFNULL(NULLIF(?, ''), DATABASE()) AND table_name = ?",
    tables: "SELECT NULL, table_name FROM information_schema.tables
        WHERE table_schema = DATABASE() AND table_type NOT IN ('VIEW', 'SEQUENCE') ORDER BY 2",
};

#[async_trait]
impl Dialect for MySql {
    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    async fn load(&self, site: &mut Site<'_>, name: &Name) -> Result<Option<Table>> {
        let table = catalog::load(site, name).await?;
        if let Some(table) = &table {
            snapshot::require_current(site, table).await?;
        }
        Ok(table)
    }

    async fn shape(&self, site: &mut Site<'_>, _: &Name, table: &Table, children: bool) -> Result<Shape> {
        witness::shape(site, table, children).await
    }

    async fn routines(&self, wire: &mut dyn Wire, calls: &[Call]) -> Result<Vec<Routine>> {
        catalog::routines(wire, calls).await
    }

    fn bind(&self, kind: &str, value: &Value, query: &mut Query) {
        values::bind(kind, value, query);
    }

    fn show(&self, _: &str, value: &Value) -> String {
        super::show_bytes(value)
    }

    async fn capture(
        &self,
        site: &mut Site<'_>,
        statement: &mut Statement<'_>,
    ) -> Result<Option<Vec<Change>>> {
        let changes = match statement.writes[0].verb {
            Verb::Insert => insert::capture(site, statement).await?,
            _ => capture::capture(site, statement).await?,
        };
        if changes.is_none() && statement.hints.doubts >= capture::WHOLE_TABLE {
            return Err(super::refusal(
                "the rows that it changes can't be told from other writers'; name their keys",
            ));
        }
        statement.hints.doubts += u8::from(changes.is_none());
        Ok(changes)
    }
}

/// A string constant that means the same under any mode and character set.
fn literal(text: &str) -> String {
    format!("_utf8mb4 x'{}'", hex::encode(text))
}
