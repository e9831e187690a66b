//! MySQL shows its catalog as a transaction's snapshot has it, but runs statements on tables as they are now.
//! So a definition that was read in a transaction counts only if another connection reads the same.

use super::literal;
use crate::{
    dialect::{Result, Value, Wire},
    schema::{Site, Table},
};

/// The caller holds the table's metadata lock. MariaDB, whose catalog has no snapshots, has no witness either.
pub(super) async fn require_current(site: &mut Site<'_>, table: &Table) -> Result<()> {
    let Some(spare) = site.catalog.spare.get().filter(|_| !table.witness_sql.is_empty()) else {
        return Ok(());
    };
    if outline(site.wire, table).await? == outline(&mut *spare.aside(), table).await? {
        return Ok(());
    }
    Err(table.newer_than_snapshot())
}

async fn outline(wire: &mut dyn Wire, table: &Table) -> Result<Vec<Vec<String>>> {
    let name = literal(&table.name.table);
    let sql = format!(
        "SELECT column_name, ordinal_position, column_type, collation_name, is_nullable, column_default, extra,
           generation_expression FROM information_schema.columns WHERE table_schema = DATABASE() AND table_name = {name};
         SELECT index_name, seq_in_index, column_name, sub_part FROM information_schema.statistics
           WHERE table_schema = DATABASE() AND table_name = {name} AND non_unique = 0;
         SELECT trigger_name, event_manipulation, action_statement FROM information_schema.triggers
           WHERE event_object_schema = DATABASE() AND event_object_table = {name};
         SELECT table_name, constraint_name, referenced_table_name, delete_rule, update_rule
           FROM information_schema.referential_constraints
           WHERE constraint_schema = DATABASE() AND (table_name = {name} OR referenced_table_name = {name})"
    );
    let mut rows: Vec<Vec<_>> =
        wire.script(sql).await?.iter().map(|row| row.iter().map(Value::text).collect()).collect();
    rows.sort();
    Ok(rows)
}
