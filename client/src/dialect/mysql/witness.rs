//! Tells that a MySQL table has not been migrated, without reading the catalog.
//!
//! A prepared statement keeps the type that a variable had when it was prepared, and is prepared again after any
//! change to its table, to that one's triggers, or to the foreign keys that point to it. So a statement that was
//! prepared while `@rescind_probe` was an integer reads 1.25 as 1 until then.
//! MariaDB does not prepare again for every new trigger, so its catalog is read each time.

use sqlx::mysql::MySqlDatabaseError;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{catalog, literal, snapshot};
use crate::{
    dialect::{Result, database_error, has_code},
    schema::{Shape, Site, Table},
};

const UNKNOWN_STATEMENT: u16 = 1243;

/// Names both the prepared statement and the variable that holds the shape which it vouches for.
fn name(table: &Table) -> String {
    format!("rescind_{:x}", xxh3_64(table.sql.as_bytes()))
}

/// `lock` ends a query that takes the table's metadata lock, which holds migrations off.
pub(super) fn witness_sql(table: &Table, lock: &str) -> String {
    format!("SELECT @rescind_probe, @{}, (SELECT 1 FROM {} WHERE FALSE{lock})", name(table), table.sql)
}

fn digest(shape: &Shape) -> i64 {
    (xxh3_64_with_seed(&shape.own, xxh3_64(shape.children.as_deref().unwrap_or_default())) >> 1) as i64
}

pub(super) fn error_number(error: &sqlx::Error) -> Option<u16> {
    Some(database_error(error)?.try_downcast_ref::<MySqlDatabaseError>()?.number())
}

pub(super) async fn shape(site: &mut Site<'_>, table: &Table, children: bool) -> Result<Shape> {
    let wire = &mut *site.wire;
    if table.witness_sql.is_empty() {
        return catalog::shape(wire, table, children).await;
    }
    let name = name(table);
    let seen = match wire.script(format!("EXECUTE {name}")).await {
        Err(error) if error_number(&error) == Some(UNKNOWN_STATEMENT) => Vec::new(),
        rows => rows?.concat(),
    };
    if matches!(&seen[..], [probe, held, _] if probe.bytes() == b"1" && held.int() == digest(&table.shape)) {
        return Ok(Shape { own: table.shape.own.clone(), children: table.shape.children.clone() });
    }
    // The shape is read after this, so a migration shows in the one or the other.
    let prepare = format!(
        "SET @{name} = 0, @rescind_probe = 0, @rescind_text = {}; PREPARE {name} FROM @rescind_text;
         SET @rescind_probe = 1.25",
        literal(&table.witness_sql)
    );
    let is_prepared = match wire.script(prepare).await {
        // The server may have all the prepared statements that it allows.
        Err(error) if has_code(&error, &["42"]) => false,
        prepared => prepared.map(|_| true)?,
    };
    let shape = catalog::shape(wire, table, true).await?;
    snapshot::require_current(site, table).await?;
    if is_prepared {
        site.wire.script(format!("SET @{name} = {}", digest(&shape))).await?;
    }
    Ok(shape)
}
