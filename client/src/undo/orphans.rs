//! Foreign keys during an undo. MySQL and SQLite run it with them off, so that nothing cascades and any order
//! will do, and are checked here at the end. PostgreSQL checks its own, but must be kept from cascading.

use std::{collections::HashSet, sync::Arc};

use super::{Verb, batch::Due};
use crate::{
    capture::{Key, Lookup, Row},
    dialect::{Result, Value},
    schema::{ForeignKey, Site, Table},
    sql::Flavor,
};

/// Values of a foreign key that the undo took from parents, or gave back to children.
pub(super) struct Suspects {
    pub inverse: usize,
    pub table: Arc<Table>,
    pub key: ForeignKey,
    /// `table` is the parent.
    pub of_parent: bool,
    /// With the index of the row that had them.
    pub values: Vec<(usize, Key)>,
}

impl Suspects {
    pub fn of(due: &Due, key: &ForeignKey, of_parent: bool) -> Self {
        let Due { index, table, inverse, fit, work } = due;
        let columns = table.columns_named(if of_parent { &key.referenced } else { &key.columns });
        let at_risk = |(verb, row, current): &(Verb, usize, Option<Row>)| {
            let now = current.as_ref().map(|current| current.pick(&columns));
            let restored =
                |(part, column): (usize, &usize)| match fit.fields.iter().position(|field| field == column) {
                    Some(place) => inverse.rows[*row].restore[place].clone(),
                    None => now.as_ref().map_or(Value::Null, |now| now[part].clone()),
                };
            let then: Option<Key> =
                (*verb != Verb::Delete).then(|| columns.iter().enumerate().map(restored).collect());
            let values = (now != then).then_some(if of_parent { now } else { then })??;
            (!values.iter().any(Value::is_null)).then_some((*row, values))
        };
        let values = work.iter().filter_map(at_risk).collect();
        Self { inverse: *index, table: table.clone(), key: key.clone(), of_parent, values }
    }

    /// The rows whose undo leaves a child without its parent.
    pub async fn culprits(&self, site: &mut Site<'_>) -> Result<Vec<usize>> {
        let Some(child) = site.find(&self.key.child, false).await? else { return Ok(Vec::new()) };
        let own =
            self.table.columns_named(if self.of_parent { &self.key.referenced } else { &self.key.columns });
        let lookup = Lookup::children(&child, &self.key.columns, &self.table, &own).locking(false);
        let flavor = child.flavor;
        let pair = |((own, theirs), equals): ((&String, &String), &&str)| {
            format!("p.{} {equals} t.{}", flavor.quote(theirs), flavor.quote(own))
        };
        let pairs = self.key.columns.iter().zip(&self.key.referenced).zip(&lookup.operators);
        let pairs: Vec<_> = pairs.map(pair).collect();
        let parent = self.key.parent.quoted(flavor);
        let lock = if flavor == Flavor::MySql { " LOCK IN SHARE MODE" } else { "" };
        let orphaned =
            format!(" AND NOT EXISTS (SELECT 1 FROM {parent} AS p WHERE {}{lock})", pairs.join(" AND "));
        let mut culprits = Vec::new();
        let values: Vec<_> = self.values.iter().map(|(_, values)| values).collect();
        let mut start = 0;
        for chunk in Lookup::in_chunks(&values) {
            let mut query = lookup.select(site.dialect()).recurring(chunk.len() == 1);
            lookup.matches(site.dialect(), "t.", chunk, &mut query);
            query.push(&orphaned);
            let orphans = lookup.finish(site, query).await?;
            culprits.extend(blame(&self.values[start..start + chunk.len()], &orphans, &lookup.columns));
            start += chunk.len();
        }
        Ok(culprits)
    }

    /// The rows whose undo would cascade to children other than those `expected` to go along.
    pub async fn would_cascade(
        &self,
        site: &mut Site<'_>,
        expected: &(dyn Fn(&str, Key) -> bool + Sync),
    ) -> Result<Vec<usize>> {
        let Some(child) = site.find(&self.key.child, false).await? else { return Ok(Vec::new()) };
        let referenced = self.table.columns_named(&self.key.referenced);
        let lookup = Lookup::children(&child, &self.key.columns, &self.table, &referenced).locking(false);
        let values: Vec<_> = self.values.iter().map(|(_, values)| values).collect();
        let mut children = lookup.read(site, &values).await?;
        children.retain(|row| !expected(&child.label, row.key(&child)));
        Ok(blame(&self.values, &children, &lookup.columns))
    }
}

/// The rows that these children point to, or all of them if a child spells its value another way.
fn blame(values: &[(usize, Key)], children: &[Row], columns: &[usize]) -> Vec<usize> {
    let wanted: HashSet<_> = children.iter().map(|child| child.pick(columns)).collect();
    let known: HashSet<_> = values.iter().map(|(_, values)| values).collect();
    let unclear = !wanted.iter().all(|values| known.contains(values));
    values.iter().filter(|(_, values)| unclear || wanted.contains(values)).map(|(row, _)| *row).collect()
}
