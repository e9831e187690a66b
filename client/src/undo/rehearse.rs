//! Tries an undo at once, and takes it back, where a trigger could keep it from being exact.

use std::collections::HashMap;

use super::{
    Inverse,
    batch::{Batch, Due},
    restore::is_conflict,
    sequence::groups,
};
use crate::{
    capture::{Change, Lookup, Row},
    dialect::Result,
    schema::{INSERT, Site, Table, Trigger, UPDATE},
    sql::Flavor,
};

/// What makes the caller's session treat the undo as phase two's would, and what sets it back.
fn brackets(flavor: Flavor) -> [&'static str; 2] {
    match flavor {
        Flavor::Postgres => ["SET CONSTRAINTS ALL DEFERRED", ""],
        Flavor::MySql => [
            "SET @rescind_keys = @@foreign_key_checks, @rescind_zone = @@time_zone, foreign_key_checks = 0, \
             time_zone = '+00:00'",
            "SET foreign_key_checks = @rescind_keys, time_zone = @rescind_zone;",
        ],
        // The table keeps last_insert_rowid(), which no rollback restores.
        Flavor::Sqlite => [
            "PRAGMA defer_foreign_keys = ON; CREATE TEMP TABLE rescind_rowid (id INTEGER PRIMARY KEY); \
             INSERT INTO rescind_rowid VALUES (last_insert_rowid())",
            "REPLACE INTO rescind_rowid SELECT id FROM rescind_rowid; PRAGMA defer_foreign_keys = OFF;",
        ],
    }
}

/// Refuses the statement unless its inverses bring back the rows of the `doubted` tables, stamps aside.
pub(crate) async fn rehearse(
    site: &mut Site<'_>,
    doubted: &[(&Table, &Trigger)],
    changes: &[&Change],
    inverses: &[Inverse],
) -> Result<()> {
    let tables: Vec<_> = doubted.iter().map(|(table, _)| *table).collect();
    let flavor = site.dialect().flavor();
    // Only PostgreSQL undoes with foreign keys on, and so needs the other tables' rows.
    let needed = |inverse: &&Inverse| {
        !inverse.only_compares()
            && (flavor == Flavor::Postgres || tables.iter().any(|one| one.name == inverse.name()))
    };
    let inverses = inverses.iter().filter(needed).cloned().collect();
    let [open, close] = brackets(flavor);
    site.wire.script(format!("SAVEPOINT rescind_rehearsal; {open}")).await?;
    let exact = match undo(site, changes, inverses).await {
        Ok(true) => is_restored(site, &tables, changes).await,
        Err(error) if is_conflict(&error) => Ok(false),
        other => other,
    };
    let back = "ROLLBACK TO SAVEPOINT rescind_rehearsal; RELEASE SAVEPOINT rescind_rehearsal";
    let closed = site.wire.script(format!("{close} {back}")).await;
    let exact = exact?;
    closed?;
    let (table, trigger) = doubted[0];
    let finding = || trigger.finding(table, "would keep the undo from restoring the old row");
    if exact { Ok(()) } else { Err(finding().refusal(Some(table))) }
}

/// Whether each statement found all its rows.
async fn undo(site: &mut Site<'_>, changes: &[&Change], inverses: Vec<Inverse>) -> Result<bool> {
    for group in groups(inverses) {
        let mut ready = Vec::new();
        for (index, inverse) in group {
            let name = inverse.name();
            let Some(change) = changes.iter().find(|change| change.table.name == name) else {
                return Ok(false);
            };
            ready.push(Due::as_written(index, change.table.clone(), inverse));
        }
        for batch in Batch::all(&ready, site.dialect()) {
            if !batch.run(site).await? {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

async fn is_restored(site: &mut Site<'_>, tables: &[&Table], changes: &[&Change]) -> Result<bool> {
    for table in tables {
        let own = changes.iter().filter(|change| change.table.name == table.name);
        let wanted: Vec<_> =
            own.filter_map(|change| Some((change.before.as_ref()?, change.after.is_none()))).collect();
        let keys: Vec<_> = wanted.iter().map(|(row, _)| row.key(table)).collect();
        let found = Lookup::by_key(table).read(site, &keys).await?;
        let found: HashMap<_, _> = found.iter().map(|row| (row.key(table), row)).collect();
        let compared = [false, true].map(|deleted| {
            let stamped = |column: usize| {
                table.is_stamped(column, UPDATE)
                    || (deleted && table.is_stamped(column, INSERT) && !table.is_corrected(column))
            };
            (0..table.columns.len())
                .filter(|at| !table.columns[*at].generated && !stamped(*at))
                .collect::<Vec<_>>()
        });
        let is_back = wanted.iter().zip(&keys).all(|((old, deleted), key)| {
            let same = |now: &&Row| {
                compared[usize::from(*deleted)]
                    .iter()
                    .all(|column| now.values[*column] == old.values[*column])
            };
            found.get(key).is_some_and(same)
        });
        if !is_back {
            return Ok(false);
        }
    }
    Ok(true)
}
