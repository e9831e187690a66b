//! A statement that found no row under a key, or found the key taken, may have seen an undecided write.

use std::{collections::HashSet, sync::Arc};

use rescind_proto::{LockMode, LockSet};

use super::{Change, Effect, Lookup, Prediction, Row, locks::Locks};
use crate::{
    dialect::Result,
    schema::{EntryKind, Site, Table},
    sql::{Depends, Flavor, FromItem, Pin, Plan, Rows, Source, Verb, With, Write},
};

/// Keys to hold before the statement's answer can be believed.
pub(crate) struct Miss<'a> {
    source: &'a Source,
    with: Option<&'a With>,
    table: Arc<Table>,
    named: Vec<Prediction>,
    /// The unique entries of the rows that it found or made, which it locks anyway.
    own: HashSet<(usize, u64)>,
    rows: Vec<Row>,
    /// It skipped inserts, or failed on one. Running it again would use up generated keys.
    inserts: bool,
    failed: bool,
}

impl<'a> Miss<'a> {
    /// The keys that a write may have missed, given its changes, or `None` if it broke a constraint.
    pub async fn of_write(
        site: &mut Site<'_>,
        plan: &'a Plan,
        write: &'a Write,
        changes: Option<&[Change]>,
    ) -> Result<Vec<Self>> {
        let (source, with) = (&plan.source, plan.safe_with(write));
        let (inserts, failed) = (write.verb == Verb::Insert, changes.is_none());
        // The other dialects watch the rows that an insert meets, and so lock them anyway.
        let skips = inserts && source.flavor == Flavor::Postgres && (write.skips || !write.filter.is_empty());
        let mut misses = Vec::new();
        for item in write.changeable().filter(|_| failed || skips || !write.pins.is_empty()) {
            let Some(name) = item.name() else { continue };
            let table = site.cached(name).await?;
            let own = changes.unwrap_or_default().iter().filter(|change| change.table.name == table.name);
            let rows = own
                .clone()
                .filter_map(|change| if inserts { change.after.as_ref() } else { change.before.as_ref() });
            let matched: HashSet<_> = rows.filter_map(|row| row.entries[table.key?]).collect();
            let versions = own.flat_map(|change| change.before.iter().chain(&change.after));
            let mut named = Vec::new();
            if inserts {
                let indexed =
                    |column: usize| table.entries.iter().any(|entry| entry.columns.contains(&column));
                let most = if with.is_some() { Depends::OnTables } else { Depends::Nothing };
                let complete = matches!(&write.rows, Rows::Values(rows) if rows.len() <= matched.len());
                let rows = Prediction::of_insert(source, write, &table, &indexed, most);
                named.extend((!complete && rows.depends <= most && !rows.columns.is_empty()).then_some(rows));
            } else if Effect::of(write, item, &table).events != 0 {
                named.extend(unmatched(&write.pins, item, &table, &matched));
                named.extend(failed.then(|| Prediction::of_matches(source, write, &table)).flatten());
            }
            if !named.is_empty() {
                let own = versions.flat_map(|row| row.unique_entries(&table)).collect();
                misses.push(Self {
                    source,
                    with,
                    table: table.clone(),
                    named,
                    own,
                    rows: Vec::new(),
                    inserts,
                    failed,
                });
            }
        }
        Ok(misses)
    }

    pub(super) fn of_read(
        source: &'a Source,
        pins: &[Pin],
        item: &FromItem,
        table: &Arc<Table>,
        matched: HashSet<u64>,
    ) -> Option<Self> {
        let named = vec![unmatched(pins, item, table, &matched)?];
        Some(Self {
            source,
            with: None,
            table: table.clone(),
            named,
            own: matched.into_iter().filter_map(|hash| Some((table.key?, hash))).collect(),
            rows: Vec::new(),
            inserts: false,
            failed: false,
        })
    }

    pub async fn locks(&mut self, site: &mut Site<'_>) -> Result<Vec<LockSet>> {
        let (table, none) = (&*self.table, With::default());
        for named in &self.named {
            let rows = named.evaluate(site, self.source, self.with.unwrap_or(&none), table, "").await?;
            self.rows.extend(rows.unwrap_or_default());
        }
        self.rows.retain(|row| !row.unique_entries(table).any(|entry| self.own.contains(&entry)));
        let mut locks = Locks::new(site.dialect());
        for row in &self.rows {
            locks.row(table, row, LockMode::Exclusive);
            // Whoever frees or claims the key's entry holds the row too. Its children hold only the entry,
            // and matter only if they kept it from going.
            let children = self.failed && !self.inserts;
            for (index, entry) in
                table.entries.iter().enumerate().filter(|(index, _)| children || table.key != Some(*index))
            {
                match entry.kind {
                    EntryKind::Exclusion if self.failed => locks.exclusion(entry, LockMode::Exclusive),
                    EntryKind::Parent if !self.failed => {}
                    _ => locks.entry(table, row, index),
                }
            }
        }
        for row in self.existing(site, false).await? {
            locks.row(table, &row, LockMode::Exclusive);
        }
        Ok(locks.sets)
    }

    /// Whether the rows that it met are still there, or those that it missed still absent, now that their keys are reserved.
    pub async fn stands(&self, site: &mut Site<'_>) -> Result<bool> {
        let existing = self.existing(site, true).await?;
        if !self.inserts {
            return Ok(!self.failed && existing.is_empty());
        }
        let taken: HashSet<_> = existing.iter().flat_map(|row| row.unique_entries(&self.table)).collect();
        let mut met =
            self.rows.iter().map(|row| row.unique_entries(&self.table).any(|entry| taken.contains(&entry)));
        Ok(if self.failed { met.any(|met| met) } else { met.all(|met| met) })
    }

    async fn existing(&self, site: &mut Site<'_>, by_key_too: bool) -> Result<Vec<Row>> {
        let mut existing = Vec::new();
        for (index, entry) in self.table.entries.iter().enumerate() {
            if entry.is_unique() && entry.plain && (by_key_too || self.table.key != Some(index)) {
                let named = self.rows.iter().filter(|row| row.entries[index].is_some());
                let values: Vec<_> = named.map(|row| row.pick(&entry.columns)).collect();
                existing.extend(
                    Lookup::by(&self.table, &entry.columns)
                        .locking(by_key_too && self.table.flavor == Flavor::MySql)
                        .read(site, &values)
                        .await?,
                );
            }
        }
        Ok(existing)
    }
}

/// The rows that a filter names, if the statement may have matched fewer.
fn unmatched(pins: &[Pin], item: &FromItem, table: &Table, matched: &HashSet<u64>) -> Option<Prediction> {
    Prediction::of_pins(pins, &item.alias, table)
        .filter(|pinned| pinned.count().is_none_or(|count| count > matched.len()))
}
