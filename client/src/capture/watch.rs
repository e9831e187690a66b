//! Finds changes by comparison: lock and read the rows that a statement may change, run it, read them again.

use std::{collections::HashMap, sync::Arc};

use super::{Change, Effect, Key, Lookup, Row};
use crate::{
    dialect::Result,
    schema::{ForeignKey, Rule, Site, Table},
    sql::Name,
};

#[derive(Default)]
pub(crate) struct Watch {
    tables: Vec<Watched>,
    rows: usize,
    bytes: usize,
}

struct Watched {
    table: Arc<Table>,
    places: HashMap<Key, usize>,
    rows: Vec<Seen>,
}

#[derive(Default)]
struct Seen {
    before: Option<Row>,
    after: Option<Row>,
    /// The statement matched it, so it needs a lock even if it stays the same.
    matched: bool,
    /// Something other than ON UPDATE CASCADE may change it.
    direct: bool,
    /// The effects whose cascades have been followed from it.
    descended: Vec<Effect>,
}

impl Seen {
    /// A cascade of NULL leaves nothing to follow back.
    fn lost_parent(&self) -> bool {
        let versions = self.before.iter().zip(&self.after);
        versions
            .flat_map(|(before, after)| before.values.iter().zip(&after.values))
            .any(|(was, is)| is.is_null() && !was.is_null())
    }
}

impl Watch {
    fn seen(&mut self, table: &Arc<Table>, key: Key) -> &mut Seen {
        let known = self.tables.iter().position(|watched| watched.table.name == table.name);
        let index = known.unwrap_or_else(|| {
            self.tables.push(Watched { table: table.clone(), places: HashMap::new(), rows: Vec::new() });
            self.tables.len() - 1
        });
        let Watched { places, rows, .. } = &mut self.tables[index];
        let place = *places.entry(key).or_insert_with(|| {
            self.rows += 1;
            rows.push(Seen::default());
            rows.len() - 1
        });
        &mut rows[place]
    }

    pub fn knows(&self, table: &Table, key: &Key) -> bool {
        self.tables.iter().any(|watched| watched.table.name == table.name && watched.places.contains_key(key))
    }

    /// Notes a row as it is before the statement. Only the first word on a key counts.
    pub fn before(&mut self, table: &Arc<Table>, row: Row, matched: bool) {
        let key = row.key(table);
        let new = !self.knows(table, &key);
        self.bytes += if new { row.size() } else { 0 };
        let seen = self.seen(table, key);
        (seen.matched, seen.direct) = (seen.matched | matched, true);
        if new {
            seen.before = Some(row);
        }
    }

    /// Notes a key to read afterwards, which no row had before unless one is already noted.
    pub fn expect(&mut self, table: &Arc<Table>, key: Key) {
        self.seen(table, key).direct = true;
    }

    pub fn after(&mut self, table: &Arc<Table>, row: Row) {
        let key = row.key(table);
        self.seen(table, key).after = Some(row);
    }

    /// Whether the cascades of this effect on the row have been followed.
    pub fn covers(&self, table: &Table, key: &Key, effect: &Effect) -> bool {
        let of_table = self.tables.iter().filter(|watched| watched.table.name == table.name);
        of_table
            .filter_map(|one| Some(&one.rows[*one.places.get(key)?]))
            .any(|seen| seen.descended.contains(effect))
    }

    /// Locks and notes every row that a cascade from these could change.
    pub async fn descend(
        &mut self,
        site: &mut Site<'_>,
        table: &Arc<Table>,
        effect: &Effect,
        rows: &[Row],
    ) -> Result<()> {
        if !effect.cascades(table) {
            return Ok(());
        }
        let mut pending = vec![(table.clone(), effect.clone(), rows.to_vec())];
        while let Some((parent, effect, mut rows)) = pending.pop() {
            rows.retain(|row| {
                let descended = &mut self.seen(&parent, row.key(&parent)).descended;
                let new = !descended.contains(&effect);
                descended.extend(new.then(|| effect.clone()));
                new
            });
            for key in parent.children.iter().filter(|_| !rows.is_empty()) {
                let rules = effect.rules(&parent, key);
                if rules == [Rule::Restrict; 2] {
                    continue;
                }
                let child = site.table(&key.child, true).await?;
                // Its rows may be there without being found.
                if let Some(finding) = child.opaque.as_ref().or(child.irreversible.as_ref()) {
                    site.catalog.forget(&key.child);
                    return Err(finding.refusal(Some(&child)));
                }
                let referenced = parent.columns_named(&key.referenced);
                let values: Vec<_> = rows.iter().map(|row| row.pick(&referenced)).collect();
                let found =
                    Lookup::children(&child, &key.columns, &parent, &referenced).read(site, &values).await?;
                let effect = Effect::of_rules(rules, &child, key);
                if !found.is_empty() {
                    site.admit(&child, effect.events, false).await?;
                }
                for row in &found {
                    self.bytes += row.size();
                    let seen = self.seen(&child, row.key(&child));
                    seen.direct |= rules != [Rule::Restrict, Rule::Cascade];
                    seen.before.get_or_insert_with(|| row.clone());
                }
                site.allow(self.rows, self.bytes)?;
                pending.push((child, effect, found));
            }
        }
        Ok(())
    }

    /// Reads every noted key again, except where the caller has given the row's new version.
    pub async fn reread(&mut self, site: &mut Site<'_>) -> Result<()> {
        site.allow(self.rows / 2, self.bytes)?;
        for index in 0..self.tables.len() {
            let Watched { table, places, rows } = &self.tables[index];
            let table = table.clone();
            let mut keys: Vec<_> = places.iter().filter(|(_, place)| rows[**place].after.is_none()).collect();
            keys.sort_unstable_by_key(|(_, place)| **place);
            let keys: Vec<_> = keys.into_iter().map(|(key, _)| key).collect();
            let found = Lookup::by_key(&table).read(site, &keys).await?;
            found.into_iter().for_each(|row| self.after(&table, row));
        }
        Ok(())
    }

    /// Finds the children whose own keys ON UPDATE CASCADE changed, by their parents' new values.
    pub async fn chase(&mut self, site: &mut Site<'_>) -> Result<()> {
        let versions =
            |watched: &Watched| watched.rows.iter().filter_map(|seen| seen.after.clone()).collect::<Vec<_>>();
        let cascades = |watched: &&Watched| {
            watched.rows.iter().flat_map(|seen| &seen.descended).any(|e| !e.columns.is_empty())
        };
        let mut pending: Vec<_> =
            self.tables.iter().filter(cascades).map(|one| (one.table.clone(), versions(one))).collect();
        while let Some((parent, rows)) = pending.pop() {
            for key in parent.children.iter().filter(|key| key.on_update == Rule::Cascade && !rows.is_empty())
            {
                let Some(child) = self.with_lost_rows(&key.child) else { continue };
                let referenced = parent.columns_named(&key.referenced);
                let had = self.values_unfollowed(&parent, key);
                let values = rows.iter().map(|row| row.pick(&referenced));
                let values: Vec<_> = values.filter(|values| !had.contains(values)).collect();
                let mut found =
                    Lookup::children(&child, &key.columns, &parent, &referenced).read(site, &values).await?;
                found.retain(|row| !self.knows(&child, &row.key(&child)));
                found.iter().for_each(|row| self.after(&child, row.clone()));
                pending.push((child, found));
            }
        }
        Ok(())
    }

    fn with_lost_rows(&self, name: &Name) -> Option<Arc<Table>> {
        let lost = |watched: &&Watched| watched.rows.iter().any(|seen| seen.after.is_none());
        self.tables
            .iter()
            .filter(lost)
            .find(|watched| watched.table.name == *name)
            .map(|one| one.table.clone())
    }

    /// The parent's old values whose children were not read, as no cascade could reach them.
    fn values_unfollowed(&self, table: &Table, key: &ForeignKey) -> std::collections::HashSet<Key> {
        let columns = &table.columns_named(&key.referenced);
        let followed =
            |seen: &&Seen| seen.descended.iter().any(|effect| effect.rules(table, key)[1] == Rule::Cascade);
        let rows = self.tables.iter().filter(|one| one.table.name == table.name).flat_map(|one| &one.rows);
        rows.filter(|seen| !followed(seen))
            .filter_map(|seen| Some(seen.before.as_ref()?.pick(columns)))
            .collect()
    }

    /// How many more rows the table's noted keys have than before, and how many of those that stayed differ.
    pub fn tally(&self, table: &Table) -> (i64, i64) {
        let rows = self.tables.iter().filter(|one| one.table.name == table.name).flat_map(|one| &one.rows);
        rows.fold((0, 0), |(growth, altered), seen| {
            let stayed = seen.before.is_some() && seen.after.is_some();
            let grew = i64::from(seen.after.is_some()) - i64::from(seen.before.is_some());
            (growth + grew, altered + i64::from(stayed && seen.before != seen.after))
        })
    }

    /// Takes a key's new version out of the comparison, for a caller that knows better what became of it.
    pub fn take(&mut self, table: &Arc<Table>, key: Key) -> Option<Row> {
        let seen = self.seen(table, key);
        seen.before = None;
        seen.after.take()
    }

    /// With `undo_cascades`, the undo will set off ON UPDATE CASCADE as the statement did.
    pub fn changes(self, undo_cascades: bool) -> Vec<Change> {
        let mut changes = Vec::new();
        for Watched { table, rows, .. } in self.tables {
            let counts = |seen: &Seen| {
                seen.before != seen.after
                    || (seen.before.is_some() && (seen.matched || (undo_cascades && !seen.direct)))
            };
            let change = |seen: Seen| Change {
                follows: undo_cascades && !seen.direct && !seen.lost_parent(),
                ..Change::new(&table, seen.before, seen.after)
            };
            let mut own: Vec<_> = rows.into_iter().filter(counts).map(change).collect();
            // One row gone and one new is a change of key. Any pairing restores the same rows.
            let only = |pick: fn(&Change) -> bool| {
                let mut found = own.iter().enumerate().filter(|(_, change)| !change.follows && pick(change));
                found.next().filter(|_| found.next().is_none()).map(|(index, _)| index)
            };
            if let (Some(gone), Some(new)) =
                (only(|change| change.after.is_none()), only(|change| change.before.is_none()))
            {
                own[gone].after = own[new].after.take();
                own.remove(new);
            }
            changes.extend(own);
        }
        changes
    }
}
