//! Lists what a live schema would have refused, before anything is deployed.

use super::{Catalog, DELETE, EntryKind, Finding, INSERT, Site, UPDATE};
use crate::{
    Database, Error, WrapOptions,
    dialect::{Result, Wire},
    pool::Line,
    sql::Name,
    undo::{OWN_TABLES, Server},
};

/// Reads the schema, and lists the writes that Rescind would refuse inside a global transaction.
/// It changes nothing, and needs no coordinator.
pub async fn check<DB: Database>(
    pool: &sqlx::Pool<DB>,
    options: &WrapOptions,
) -> std::result::Result<Vec<Finding>, Error> {
    options.validate()?;
    Ok(findings(&mut Line::new(pool.clone()), &Catalog::new(DB::DIALECT, options.clone())).await?)
}

async fn findings(wire: &mut dyn Wire, catalog: &Catalog) -> Result<Vec<Finding>> {
    let Server { role, .. } = Server::read(wire, catalog).await?;
    let rows = wire.script(catalog.dialect.syntax().tables).await?;
    let site = &mut Site { wire, catalog, checked: &mut Vec::new(), role: &role, limits: None };
    let (mut findings, mut counters) = (Vec::new(), catalog.options.counters.clone());
    for row in rows {
        let name = Name { schema: (!row[0].is_null()).then(|| row[0].text()), table: row[1].text() };
        if OWN_TABLES.contains(&name.table.as_str()) {
            continue;
        }
        let Some(table) = site.find(&name, true).await? else { continue };
        site.checked.clear();
        counters.retain(|counter| !counter.is_of(&table));
        findings.extend(site.objections(&table, INSERT | UPDATE | DELETE, true).await?);
        findings.extend(table.hides_children.clone());
        for entry in &table.entries {
            if let EntryKind::Unrestorable(why) = &entry.kind {
                let sql =
                    format!("SELECT 1 FROM {} AS t WHERE {} = 1 LIMIT 1", table.sql, entry.sql_for("t"));
                let reason = format!("has rows that could not be put back: {why}");
                let found = !site.wire.script(sql).await?.is_empty();
                findings
                    .extend(found.then(|| table.finding(reason, "mend those rows on `pool.unprotected()`")));
            }
        }
    }
    let unknown =
        |name: String| Finding::new(format!("counter {name}"), "names no table", "correct its spelling");
    findings.extend(counters.into_iter().map(|counter| unknown(counter.declared)));
    Ok(findings)
}
