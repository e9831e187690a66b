//! Tells that a table has not been migrated, without reading the catalog.
//!
//! The server turns `'now'` into a constant when it analyses a prepared statement, and analyses that again after
//! any change to its tables. So once a shape has been checked under one such time, it holds while the time does.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::snapshot::{MAY_BE_OLD, require_current};
use crate::{
    dialect::{Query, Result, Value},
    schema::{Shape, Site, Table},
};

/// An expression for a statement that uses the table. `drift` is what may change without a new analysis.
/// It is NULL in the transaction that analysed it, where a second analysis would give the same time.
pub(super) fn witness_sql(written: &str, id: u32, drift: &str) -> String {
    format!(
        "CASE WHEN 'now'::timestamptz <> pg_catalog.now() AND {written}::regclass = '{id}'::oid \
         THEN record_send(ROW('now'::timestamptz, pg_backend_pid(), current_user, {drift})) END"
    )
}

/// The table's shape, given what its `witness_sql` has just returned on this connection.
pub(super) async fn shape(site: &mut Site<'_>, table: &Table, witness: &Value) -> Result<Shape> {
    let key = xxh3_64_with_seed(witness.bytes(), xxh3_64(&table.shape.own));
    if site.catalog.witnesses.get(&key).is_some() {
        return Ok(Shape { own: table.shape.own.clone(), children: None });
    }
    let rows = site.wire.rows(Query::own(format!("SELECT {}, {MAY_BE_OLD}", table.shape_sql), [])).await?;
    let own = rows[0][0].bytes().to_vec();
    if rows[0][1].bytes() == [1] {
        require_current(site, table).await?;
    }
    if own == table.shape.own && !witness.bytes().is_empty() {
        site.catalog.witnesses.insert(key, ());
    }
    Ok(Shape { own, children: None })
}

/// Asks for the witness alone. Naming the table takes its lock, which brings news of any migration.
pub(super) async fn probe(site: &mut Site<'_>, table: &Table) -> Result<Value> {
    if table.opaque.is_some() {
        return Ok(Value::Null);
    }
    let sql =
        format!("SELECT {} WHERE NOT EXISTS (SELECT FROM {} WHERE false)", table.witness_sql, table.sql);
    Ok(site.wire.rows(Query::own(sql, [])).await?.concat().pop().unwrap_or_default())
}
