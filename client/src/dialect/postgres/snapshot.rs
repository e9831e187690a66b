//! Under REPEATABLE READ and SERIALIZABLE the catalog is read as the snapshot has it, but statements run on tables
//! as they are now. So there a definition counts only if another connection reads the same.

use std::time::Duration;

use super::{catalog::shape_sql, literal};
use crate::{
    dialect::Result,
    schema::{Site, Table},
};

pub(super) const MAY_BE_OLD: &str = "current_setting('transaction_isolation') <> 'read committed'";

/// Open transactions may hold all of a pooler's connections.
const ASIDE_WAIT: Duration = Duration::from_secs(10);

pub(super) async fn require_current(site: &mut Site<'_>, table: &Table) -> Result<()> {
    let Some(spare) = site.catalog.spare.get().filter(|_| table.opaque.is_none()) else { return Ok(()) };
    // The other session may have another role and search path.
    let shapes =
        [false, true].map(|partitioned| shape_sql(&literal(&table.sql), partitioned, "0")).join(", ");
    let seen = site.wire.script(format!("SELECT {shapes} WHERE {MAY_BE_OLD}")).await?;
    if seen.is_empty() {
        return Ok(());
    }
    let mut aside = spare.aside();
    let now = tokio::time::timeout(ASIDE_WAIT, aside.script(format!("SELECT {shapes}"))).await;
    if now.map_err(|_| sqlx::Error::PoolTimedOut)?? == seen {
        Ok(())
    } else {
        Err(table.newer_than_snapshot())
    }
}
