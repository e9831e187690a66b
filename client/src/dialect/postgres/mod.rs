//! PostgreSQL. A write returns its own row images, in the binary form of `record_send`.

mod capture;
mod catalog;
mod merge;
mod rewrite;
mod routines;
mod snapshot;
mod values;
mod witness;

use async_trait::async_trait;

use super::{Dialect, Query, Result, Syntax, Value, Wire};
use crate::{
    capture::{Change, Row, Statement},
    schema::{Routine, Shape, Site, Table},
    sql::{Call, Flavor, Name, Verb},
};

struct Postgres;

const SYNTAX: Syntax = Syntax {
    flavor: Flavor::Postgres,
    begin_write: "BEGIN",
        // A plan made while `undo_log` was empty would go on scanning it as it grows.
    begin_phase_two: "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; SET CONSTRAINTS ALL DEFERRED; \
        SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = '20s'; SET LOCAL enable_seqscan = off; SET LOCAL jit = off; \
        SET LOCAL idle_in_transaction_session_timeout = '20s'",
    limit_idle: "SET LOCAL idle_in_transaction_session_timeout = '{}s'",
    unlimit_idle: "",
    brief_waits: ["SET LOCAL lock_timeout = '200ms'", ""],
    briefer_waits: "SET LOCAL lock_timeout = '10ms'",
    for_update: " FOR UPDATE",
    on_conflict_skip: "ON CONFLICT DO NOTHING",
    text: "text COLLATE \"C\"",
    blob: "bytea",
    table_options: "",
    random_id: "gen_random_uuid()",
    code_version: routines::CODE_VERSION,
    read_only: ["BEGIN READ ONLY", "ROLLBACK"],
    // A promotion starts a new timeline.
    describe: "SELECT current_database(), current_user,
        concat((pg_control_system()).system_identifier, ' ', (SELECT oid FROM pg_database WHERE datname = current_database()),
          ' ', CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END),
        extract(epoch FROM pg_postmaster_start_time()),
        (NOT pg_is_in_recovery() AND current_setting('transaction_read_only') = 'off')::int, 1, ''",
    view: "SELECT pg_get_viewdef(c.oid) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname = $1 AND relname = $2 AND relkind = 'v'",
    tables: "SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p', 'f') AND NOT relispartition AND nspname !~ '^pg_' AND nspname <> 'information_schema'
        ORDER BY 1, 2",
};

#[async_trait]
impl Dialect for Postgres {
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

    async fn shape(&self, site: &mut Site<'_>, _: &Name, table: &Table, _: bool) -> Result<Shape> {
        let witness = witness::probe(site, table).await?;
        witness::shape(site, table, &witness).await
    }

    async fn vouches(&self, site: &mut Site<'_>, table: &Table, witness: &Value) -> Result<bool> {
        Ok(witness::shape(site, table, witness).await? == table.shape)
    }

    async fn routines(&self, wire: &mut dyn Wire, calls: &[Call]) -> Result<Vec<Routine>> {
        routines::routines(wire, calls).await
    }

    fn image(&self, table: &Table, alias: &str) -> String {
        let entries: String =
            table.entries.iter().map(|entry| format!(", {}", entry.sql_for(alias))).collect();
        format!("record_send(ROW({alias}.*{entries}))")
    }

    fn row(&self, table: &Table, cells: Vec<Value>) -> Result<Row> {
        Row::new(table, values::fields(cells[0].bytes()).unwrap_or_default())
    }

    fn bind(&self, kind: &str, value: &Value, query: &mut Query) {
        values::bind(kind, value, query);
    }

    fn show(&self, kind: &str, value: &Value) -> String {
        values::show(kind, value.bytes()).unwrap_or_else(|| super::show_bytes(value))
    }

    async fn spell(&self, wire: &mut dyn Wire, kind: &str, value: &Value) -> Result<String> {
        if let Some(shown) = values::show(kind, value.bytes()) {
            return Ok(shown);
        }
        let mut query = Query::own("SELECT ", []);
        self.bind(kind, value, &mut query);
        query.push("::text");
        Ok(wire.rows(query).await?[0][0].text())
    }

    async fn capture(
        &self,
        site: &mut Site<'_>,
        statement: &mut Statement<'_>,
    ) -> Result<Option<Vec<Change>>> {
        let returns_old = site.catalog.server_version.get().is_some_and(|version| *version >= 180_000);
        match statement.writes {
            [write]
                if write.verb == Verb::Merge
                    && write.cte.is_none()
                    && (!returns_old || write.returning.is_some()) =>
            {
                merge::capture(site, statement).await
            }
            _ => capture::capture(site, statement).await,
        }
    }
}

/// A string constant. The catalog is read by the text protocol, which works through PgBouncer outside a transaction.
fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}
