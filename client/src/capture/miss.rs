//! A statement that found no row under a key, or found the key taken, may have seen an undecided write.

use rescind_proto::{LockMode, LockSet};

use super::{Cell, Change, Lookup, Prediction, Row, locks::Locks};
use crate::{
    dialect::Result,
    schema::{EntryKind, Site, Table},
    sql::{Depends, Flavor, FromItem, Pin, Rows, Source, Verb, With, Write},
};

/// Keys to hold before the statement's answer can be believed.
pub(crate) struct Miss<'a> {
    source: &'a Source,
    with: Option<&'a With>,
    table: std::sync::Arc<Table>,
    named: Vec<Prediction>,
    rows: Vec<Row>,
    /// It skipped inserts, or failed on one. Running it again would use up generated keys.
    inserts: bool,
    failed: bool,
}

impl<'a> Miss<'a> {
    /// Whether a write may have missed a key, given its changes, or `None` if it broke a constraint.
    pub async fn of_write(
        site: &mut Site<'_>,
        source: &'a Source,
        write: &'a Write,
        alone: bool,
        changes: Option<&[Change]>,
    ) -> Result<Option<Self>> {
        // Beside other writes, the statement's WITH list must not be run again.
        let alone = alone && write.cte.is_none();
        let inserts = write.verb == Verb::Insert;
        // The other dialects watch the rows that an insert meets, and so lock them anyway.
        let skips = inserts && source.flavor == Flavor::Postgres && (write.skips || !write.filter.is_empty());
        let Some(name) =
            write.target().name().filter(|_| changes.is_none() || skips || !write.pins.is_empty())
        else {
            return Ok(None);
        };
        let table = site.cached(name).await?;
        let own = changes.unwrap_or_default().iter().filter(|change| change.table.name == table.name);
        let matched = own.filter(|change| inserts || change.before.is_some()).count();
        let mut named = Vec::new();
        if inserts {
            let indexed = |column: usize| table.entries.iter().any(|entry| entry.columns.contains(&column));
            let most = if alone { Depends::OnTables } else { Depends::Nothing };
            let complete = matches!(&write.rows, Rows::Values(rows) if rows.len() <= matched);
            let rows = Prediction::of_insert(source, write, &table, &indexed, most);
            named.extend((!complete && rows.depends <= most && !rows.columns.is_empty()).then_some(rows));
        } else {
            let pinned = Prediction::of_pins(&write.pins, &write.target().alias, &table);
            named.extend(pinned.filter(|pinned| pinned.rows.len() > matched));
            named.extend(assigned(source, write, &table).filter(|_| changes.is_none()));
        }
        let with = alone.then_some(&write.with);
        Ok((!named.is_empty()).then_some(Self {
            source,
            with,
            table,
            named,
            rows: Vec::new(),
            inserts,
            failed: changes.is_none(),
        }))
    }

    pub(super) fn of_read(
        source: &'a Source,
        pins: &[Pin],
        item: &FromItem,
        table: &std::sync::Arc<Table>,
        matched: usize,
    ) -> Option<Self> {
        let named =
            vec![Prediction::of_pins(pins, &item.alias, table).filter(|pinned| pinned.rows.len() > matched)?];
        Some(Self {
            source,
            with: None,
            table: table.clone(),
            named,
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
        let mut locks = Locks::new(site.dialect());
        for row in &self.rows {
            locks.row(table, row, LockMode::Exclusive);
            // Whoever frees or claims the key's entry holds the row too. Its children hold only the entry.
            for (index, entry) in
                table.entries.iter().enumerate().filter(|(index, _)| table.key != Some(*index))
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

    /// Whether the rows that it met are still there, now that their keys are reserved.
    pub async fn stands(&self, site: &mut Site<'_>) -> Result<bool> {
        if !self.inserts {
            return Ok(false);
        }
        let existing = self.existing(site, true).await?;
        let uniques = || (0..self.table.entries.len()).filter(|index| self.table.entries[*index].is_unique());
        let entries =
            |row: &Row| uniques().filter_map(|index| Some((index, row.entries[index]?))).collect::<Vec<_>>();
        let taken: std::collections::HashSet<_> = existing.iter().flat_map(entries).collect();
        let mut met = self.rows.iter().map(|row| entries(row).iter().any(|entry| taken.contains(entry)));
        Ok(if self.failed { met.any(|met| met) } else { met.all(|met| met) })
    }

    async fn existing(&self, site: &mut Site<'_>, by_key_too: bool) -> Result<Vec<Row>> {
        let mut existing = Vec::new();
        for (index, entry) in self.table.entries.iter().enumerate() {
            if entry.is_unique() && entry.plain && (by_key_too || self.table.key != Some(index)) {
                let named = self.rows.iter().filter(|row| row.entries[index].is_some());
                let values: Vec<_> = named.map(|row| row.pick(&entry.columns)).collect();
                existing.extend(
                    Lookup::by(&self.table, &entry.columns).locking(false).read(site, &values).await?,
                );
            }
        }
        Ok(existing)
    }
}

/// The constants that an UPDATE assigns to indexed columns.
fn assigned(source: &Source, write: &Write, table: &Table) -> Option<Prediction> {
    let constant =
        write.assignments.iter().filter(|one| one.simple && source.depends(one.value) == Depends::Nothing);
    let cells =
        constant.filter_map(|one| Some((table.column(&one.columns[0].column)?, Cell::Written(one.value))));
    let indexed = |column: &usize| table.entries.iter().any(|entry| entry.columns.contains(column));
    let (columns, row): (Vec<_>, Vec<_>) = cells.filter(|(column, _)| indexed(column)).unzip();
    (!columns.is_empty()).then(|| Prediction {
        columns,
        rows: vec![row],
        query: None,
        depends: Depends::Nothing,
    })
}
