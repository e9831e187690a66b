//! A statement that found no row under a key, or found the key taken, may have seen an undecided write.

use std::{collections::HashSet, sync::Arc};

use rescind_proto::{LockMode, LockSet};

use super::{Change, Effect, Lookup, Named, Prediction, Row, locks::Locks};
use crate::{
    dialect::{Form, Query, Result},
    schema::{EntryKind, Site, Table},
    sql::{Depends, Flavor, FromItem, Pin, Plan, Rows, Source, Verb, With, Write, mentions},
};

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    /// Its filter names rows that it did not match.
    Unmatched,
    /// An INSERT left rows out. Running it again would use up generated keys.
    Skipped,
    /// An INSERT broke a constraint. Running it again would, too.
    Duplicate,
    /// An upsert that draws no keys broke one.
    FailedUpsert,
    /// An UPDATE or a DELETE broke a constraint, or left out the rows that would have.
    Obstructed,
}

/// Keys to hold before the statement's answer can be believed.
pub(crate) struct Miss<'a> {
    source: &'a Source,
    item: &'a FromItem,
    table: Arc<Table>,
    cause: Cause,
    pins: &'a [Pin],
    /// The rows that it meant to write.
    meant: Vec<Prediction>,
    with: Option<&'a With>,
    /// The entries of the rows that it found or made, which it locks anyway.
    own: HashSet<(usize, u64)>,
    rows: Vec<Row>,
}

impl<'a> Miss<'a> {
    fn new(source: &'a Source, item: &'a FromItem, table: &Arc<Table>, cause: Cause) -> Self {
        let (table, own, rows) = (table.clone(), HashSet::new(), Vec::new());
        Self { source, item, table, cause, pins: &[], meant: Vec::new(), with: None, own, rows }
    }

    /// The keys that a write may have missed, given its changes, or `None` if it broke a constraint.
    pub async fn of_write(
        site: &mut Site<'_>,
        plan: &'a Plan,
        write: &'a Write,
        changes: Option<&[Change]>,
    ) -> Result<Vec<Self>> {
        let (source, failed) = (&plan.source, changes.is_none());
        // SQLite's triggers see each row that a write meets, which is then locked anyway.
        let skips = source.flavor != Flavor::Sqlite
            && (write.skips || (write.is_upsert() && !write.filter.is_empty()));
        let mut misses = Vec::new();
        for item in write.changeable().filter(|_| failed || skips || !write.pins.is_empty()) {
            let Some(name) = item.name() else { continue };
            let table = site.cached(name).await?;
            let own = changes.unwrap_or_default().iter().filter(|change| change.table.name == table.name);
            let rows = own.clone().filter_map(|change| match write.verb {
                Verb::Insert => change.after.as_ref(),
                _ => change.before.as_ref(),
            });
            let matched = rows.filter_map(|row| row.entries[table.key?]).collect::<HashSet<_>>().len();
            let may_clash =
                || write.verb == Verb::Delete || Effect::of(write, item, &table).touches(&table.indexed());
            let merges_in = failed && write.verb == Verb::Merge && matches!(write.rows, Rows::Values(_));
            let mut miss = if write.verb == Verb::Insert || merges_in {
                let complete = matches!(&write.rows, Rows::Values(rows) if rows.len() <= matched);
                let cause = if failed { Cause::Duplicate } else { Cause::Skipped };
                (!complete).then(|| Self::new(source, item, &table, cause).of_insert(plan, write)).flatten()
            } else if failed
                || (skips && own.clone().any(|change| change.before == change.after) && may_clash())
            {
                let meant = Vec::from_iter(Prediction::of_matches(source, write, item, &table));
                let with = plan.safe_with(write);
                Some(Self {
                    pins: &write.pins,
                    meant,
                    with,
                    ..Self::new(source, item, &table, Cause::Obstructed)
                })
            } else {
                Self::of_filter(source, &write.pins, item, &table, matched)
            };
            miss.take_if(|_| Effect::of(write, item, &table).events == 0);
            if let Some(miss) = miss.as_mut().filter(|miss| miss.cause != Cause::Obstructed) {
                let versions = own.flat_map(|change| change.before.iter().chain(&change.after));
                miss.own = versions.flat_map(|row| claims(&table, row)).collect();
            }
            misses.extend(miss);
        }
        Ok(misses)
    }

    fn of_insert(self, plan: &'a Plan, write: &'a Write) -> Option<Self> {
        let (table, with, indexed) = (&self.table, plan.safe_with(write), self.table.indexed());
        // MySQL has watched the rows that such a query gave, and it would give others now.
        let rereads = |query| mentions(self.source, query).any(|name| name == table.name.table);
        if table.flavor == Flavor::MySql
            && self.cause == Cause::Skipped
            && matches!(write.rows, Rows::Query(query) if rereads(query))
        {
            return None;
        }
        let most = if with.is_some() { Depends::OnTables } else { Depends::Nothing };
        let rows = Prediction::of_insert(self.source, write, table, &|at| indexed.contains(&at), most);
        let draws =
            !rows.knows(table.key_columns()) || table.columns.iter().any(|column| column.auto_increment);
        let mut meant = Vec::from_iter((rows.depends <= most && !rows.columns.is_empty()).then_some(rows));
        let mut cause = self.cause;
        // Its UPDATE may have been what failed, on values that have been undone since.
        if cause == Cause::Duplicate && !write.assignments.is_empty() {
            meant.extend(Prediction::of_constants(self.source, write, self.item, table));
            cause = if draws { cause } else { Cause::FailedUpsert };
        }
        (!meant.is_empty()).then_some(Self { meant, with, cause, ..self })
    }

    /// The rows that a filter names, if the statement may have matched fewer.
    fn of_filter(
        source: &'a Source,
        pins: &'a [Pin],
        item: &'a FromItem,
        table: &Arc<Table>,
        matched: usize,
    ) -> Option<Self> {
        let short = Named::of(pins, item, table)?.count().is_none_or(|count| count > matched);
        short.then(|| Self { pins, ..Self::new(source, item, table, Cause::Unmatched) })
    }

    /// `matched` has the key entries of the rows that it found.
    pub(super) fn of_read(
        source: &'a Source,
        pins: &'a [Pin],
        item: &'a FromItem,
        table: &Arc<Table>,
        matched: HashSet<u64>,
    ) -> Option<Self> {
        let miss = Self::of_filter(source, pins, item, table, matched.len())?;
        Some(Self { own: matched.into_iter().filter_map(|hash| Some((table.key?, hash))).collect(), ..miss })
    }

    pub async fn locks(&mut self, site: &mut Site<'_>) -> Result<Vec<LockSet>> {
        let (table, none) = (&*self.table, With::default());
        let named = Named::of(self.pins, self.item, table);
        if let Some(named) = &named {
            self.rows = named.evaluate(site, self.source).await?;
        }
        for meant in &self.meant {
            let rows = meant.evaluate(site, self.source, self.with.unwrap_or(&none), table, "").await?;
            self.rows.extend(rows.unwrap_or_default());
        }
        self.rows.retain(|row| !claims(table, row).any(|entry| self.own.contains(&entry)));
        let mut locks = Locks::new(site.dialect());
        for row in &self.rows {
            locks.row(table, row, LockMode::Exclusive);
            for (index, entry) in table.entries.iter().enumerate() {
                match (&entry.kind, self.cause) {
                    // Whoever frees or claims the key's entry holds the row too. Its children hold only
                    // the entry, and matter only if they kept it from going.
                    (_, Cause::Obstructed) if table.key == Some(index) => locks.entry(table, row, index),
                    // An insert that then succeeds needs both. Asking for them apart could deadlock with another.
                    (_, Cause::Skipped | Cause::Duplicate | Cause::FailedUpsert)
                        if table.children.is_empty() && table.key == Some(index) =>
                    {
                        locks.entry(table, row, index)
                    }
                    _ if table.key == Some(index) => {}
                    (EntryKind::Exclusion, Cause::Unmatched) => {}
                    (EntryKind::Exclusion, Cause::Skipped) if row.entries[index].is_none() => {}
                    (EntryKind::Exclusion, _) => locks.exclusion(entry, LockMode::Exclusive),
                    (EntryKind::Parent, Cause::Skipped) if table.flavor != Flavor::MySql => {}
                    _ => locks.entry(table, row, index),
                }
            }
        }
        // A row that is there under another index may have other columns undecided.
        let present = match (self.cause, named) {
            (Cause::Skipped | Cause::Duplicate | Cause::FailedUpsert, _) => self.met(site, false).await?,
            (_, Some(named)) if table.key != Some(named.index) => self.present(site, &named, false).await?,
            _ => Vec::new(),
        };
        present.iter().for_each(|row| _ = locks.row(table, row, LockMode::Exclusive));
        Ok(locks.sets)
    }

    /// Whether the rows that it met are still there, or those that it missed still absent, now that their keys are reserved.
    pub async fn stands(&self, site: &mut Site<'_>) -> Result<bool> {
        let table = &*self.table;
        match (self.cause, Named::of(self.pins, self.item, table)) {
            (Cause::Unmatched, Some(named)) => return Ok(self.present(site, &named, true).await?.is_empty()),
            (Cause::Unmatched | Cause::FailedUpsert | Cause::Obstructed, _) => return Ok(false),
            (Cause::Skipped | Cause::Duplicate, _) => {}
        }
        let mut taken: HashSet<_> =
            self.met(site, true).await?.iter().flat_map(|row| row.unique_entries(table)).collect();
        let mut unexplained = Vec::new();
        for row in &self.rows {
            // The statement's own rows may be in each other's way.
            let met = row.unique_entries(table).any(|entry| taken.contains(&entry));
            taken.extend(row.unique_entries(table).filter(|_| self.cause == Cause::Duplicate));
            unexplained.extend((!met).then_some(row));
        }
        if self.cause == Cause::Duplicate {
            return Ok(unexplained.len() < self.rows.len() || self.overlaps(site, &unexplained).await?);
        }
        for row in unexplained.into_iter().filter(|row| claims(table, row).next().is_some()) {
            // IGNORE also leaves out a row that has no parent, which is reserved as well.
            let may_be_orphan = table.flavor == Flavor::MySql && !table.parents.is_empty();
            if !may_be_orphan && !self.overlaps(site, &[row]).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The named rows that are there, but that it did not match. With `latest`, never as a snapshot has them.
    async fn present(&self, site: &mut Site<'_>, named: &Named<'_>, latest: bool) -> Result<Vec<Row>> {
        let table = &*self.table;
        let locking = latest && table.flavor == Flavor::MySql;
        if !named.by_expression() {
            return site.in_the_way(table, named.index, &Vec::from_iter(&self.rows), locking).await;
        }
        let image = site.dialect().image(table, &table.flavor.quote(&self.item.alias));
        let Some(sql) = named.select(self.source, &image).filter(|_| !self.rows.is_empty()) else {
            return Ok(Vec::new());
        };
        let mut rows =
            Lookup::by_key(table).locking(locking).finish(site, Query::new(Form::Borrowed, sql)).await?;
        rows.retain(|row| !claims(table, row).any(|entry| self.own.contains(&entry)));
        Ok(rows)
    }

    /// The rows that have the unique values of those that it meant to insert.
    async fn met(&self, site: &mut Site<'_>, latest: bool) -> Result<Vec<Row>> {
        let (table, rows, mut met) = (&*self.table, Vec::from_iter(&self.rows), Vec::new());
        for (index, entry) in table.entries.iter().enumerate() {
            if entry.is_unique() && (latest || table.key != Some(index)) {
                met.extend(
                    site.in_the_way(table, index, &rows, latest && table.flavor == Flavor::MySql).await?,
                );
            }
        }
        Ok(met)
    }

    /// Whether an exclusion constraint keeps out one of these rows.
    async fn overlaps(&self, site: &mut Site<'_>, rows: &[&Row]) -> Result<bool> {
        for (index, entry) in self.table.entries.iter().enumerate() {
            if entry.kind == EntryKind::Exclusion
                && !site.in_the_way(&self.table, index, rows, false).await?.is_empty()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The entries by which a row keeps others out.
fn claims(table: &Table, row: &Row) -> impl Iterator<Item = (usize, u64)> {
    let ranges =
        row.entries.iter().enumerate().filter(|(at, _)| table.entries[*at].kind == EntryKind::Exclusion);
    row.unique_entries(table).chain(ranges.filter_map(|(at, hash)| Some((at, (*hash)?))))
}
