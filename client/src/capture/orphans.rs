//! MySQL and SQLite may hold rows whose parent is missing, left from a time when foreign keys were off.
//! The undo of a change to one would look as if another writer had taken its parent.

use std::collections::{BTreeSet, HashSet};

use super::{Change, Key, Lookup, locks::key_in};
use crate::{
    dialect::{Query, Result, Value},
    schema::{EntryKind, Site},
    sql::Flavor,
};

pub(super) async fn refuse_orphans(site: &mut Site<'_>, changes: &[Change]) -> Result<()> {
    let flavor = site.dialect().flavor();
    let points_away = |change: &&Change| {
        flavor != Flavor::Postgres && change.before.is_some() && !change.table.parents.is_empty()
    };
    let mut children: Vec<_> = changes.iter().filter(points_away).collect();
    children.sort_by_key(|change| &change.table.sql);
    // A parent that went in the same statement returns with its children.
    let freed = |change: &Change| {
        let uniques = change.table.entries.iter().enumerate().filter(|(_, entry)| entry.is_unique());
        uniques
            .filter_map(|(index, entry)| Some(key_in(entry.space, change.entry(index).0?)))
            .collect::<Vec<_>>()
    };
    let freed: HashSet<_> = changes.iter().filter(|_| !children.is_empty()).flat_map(freed).collect();
    for changes in children.chunk_by(|a, b| a.table.name == b.table.name) {
        let table = &*changes[0].table;
        for key in &table.parents {
            let columns = table.columns_named(&key.columns);
            let is_of_key = |index: &usize| {
                let entry = &table.entries[*index];
                entry.kind == EntryKind::Parent
                    && entry.columns == columns
                    && entry.table == key.parent.to_string()
            };
            let Some(index) = (0..table.entries.len()).find(is_of_key) else { continue };
            let dropped = |change: &&Change| {
                let (before, after) = change.entry(index);
                before.filter(|hash| {
                    before != after && !freed.contains(&key_in(table.entries[index].space, *hash))
                })?;
                Some(change.before.as_ref()?.pick(&columns))
            };
            let values: Vec<Key> =
                changes.iter().filter_map(dropped).collect::<BTreeSet<_>>().into_iter().collect();
            let parent = key.parent.quoted(flavor);
            for chunk in Lookup::in_chunks(&values) {
                let mut query = Query::own("SELECT ", []).recurring(chunk.len() == 1);
                for (row, values) in chunk.iter().enumerate() {
                    query
                        .push(if row > 0 { ", " } else { "" })
                        .push("(SELECT 1 FROM ")
                        .push(&parent)
                        .push(" WHERE 1 = 1");
                    for ((name, column), value) in key.referenced.iter().zip(&columns).zip(values) {
                        site.dialect().bind(
                            &table.columns[*column].kind,
                            value,
                            query.push(" AND ").push(&flavor.quote(name)).push(" = "),
                        );
                    }
                    query.push(if flavor == Flavor::MySql { " LIMIT 1 LOCK IN SHARE MODE)" } else { ")" });
                }
                if site.wire.rows(query).await?.iter().flatten().any(Value::is_null) {
                    let reason =
                        format!("has a row with no parent in {}, which could not be put back", key.parent);
                    return Err(table
                        .finding(reason, "mend it on `pool.unprotected()`")
                        .refusal(Some(table)));
                }
            }
        }
    }
    Ok(())
}
