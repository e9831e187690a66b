//! Inverses that are ready to run, and the statements that carry their rows.

use std::{collections::HashMap, sync::Arc};

use super::{Field, Inverse, Verb, apply::Applier, columns::Fit};
use crate::{
    capture::{Lookup, Row},
    dialect::{Dialect, Query, Result},
    schema::{Site, Table},
};

/// An inverse, fitted to its table.
pub(super) struct Due {
    pub index: usize,
    pub table: Arc<Table>,
    pub inverse: Inverse,
    pub fit: Fit,
    /// Each row's statement, its index, and its version now.
    pub work: Vec<(Verb, usize, Option<Row>)>,
}

impl Due {
    /// For an inverse that has just been made for this table.
    pub fn as_written(index: usize, table: Arc<Table>, inverse: Inverse) -> Self {
        let places = |fields: &[Field]| fields.iter().filter_map(|field| table.column(&field.name)).collect();
        let fit = Fit { key: places(&inverse.key), fields: places(&inverse.fields), lost: None };
        let work = (0..inverse.rows.len()).map(|row| (inverse.verb, row, None)).collect();
        Self { index, table, inverse, fit, work }
    }

    /// Locks and reads its rows.
    pub async fn found(
        site: &mut Site<'_>,
        index: usize,
        table: Arc<Table>,
        inverse: Inverse,
        fit: Fit,
    ) -> Result<Self> {
        let keys: Vec<_> = inverse.rows.iter().map(|row| &row.key).collect();
        let found = Lookup::by(&table, &fit.key).read(site, &keys).await?;
        let mut found: HashMap<_, _> = found.into_iter().map(|row| (row.pick(&fit.key), row)).collect();
        let work =
            keys.iter().enumerate().map(|(row, key)| (inverse.verb, row, found.remove(*key))).collect();
        Ok(Self { index, table, inverse, fit, work })
    }

    pub fn applier(&self, dialect: &'static dyn Dialect) -> Applier<'_> {
        Applier { dialect, table: &self.table, inverse: &self.inverse, fit: &self.fit }
    }
}

/// One statement. It has several parts only where their rows depend on each other in a circle.
pub(super) struct Batch<'a> {
    pub parts: Vec<(&'a Due, Verb, Vec<usize>)>,
}

impl<'a> Batch<'a> {
    pub fn all(group: &'a [Due], dialect: &'static dyn Dialect) -> Vec<Self> {
        let mut parts = Vec::new();
        for due in group {
            for verb in [Verb::Delete, Verb::Update, Verb::Insert] {
                let rows: Vec<_> = due.work.iter().filter(|work| work.0 == verb).map(|work| work.1).collect();
                parts.extend(
                    due.applier(dialect).runs(verb, &rows).into_iter().map(|run| (due, verb, run.to_vec())),
                );
            }
        }
        if parts.first().is_some_and(|(due, ..)| due.inverse.at_once) {
            return vec![Self { parts }];
        }
        parts.into_iter().map(|part| Self { parts: vec![part] }).collect()
    }

    pub fn len(&self) -> usize {
        self.parts.iter().map(|(.., rows)| rows.len()).sum()
    }

    pub fn row_by_row(&self) -> Vec<Self> {
        let rows =
            self.parts.iter().flat_map(|(due, verb, rows)| rows.iter().map(|row| (*due, *verb, vec![*row])));
        rows.map(|part| Self { parts: vec![part] }).collect()
    }

    /// Whether it changed exactly as many rows as it carries.
    pub async fn run(&self, site: &mut Site<'_>) -> Result<bool> {
        let query = self.statement(site.dialect());
        Ok(site.wire.run(query).await?.affected == self.len() as u64)
    }

    /// PostgreSQL checks foreign keys once all of a statement's WITH entries have run.
    fn statement(&self, dialect: &'static dyn Dialect) -> Query {
        let mut query = Query::own("", []);
        if let [(due, verb, rows)] = &self.parts[..] {
            due.applier(dialect).statement(*verb, rows, &mut query);
            return query;
        }
        for (place, (due, verb, rows)) in self.parts.iter().enumerate() {
            query.push(if place == 0 { "WITH " } else { ", " }).push(&format!("rescind_{place} AS ("));
            due.applier(dialect).statement(*verb, rows, &mut query);
            query.push(" RETURNING 1)");
        }
        let counts: Vec<_> = (0..self.parts.len()).map(|place| format!(" TABLE rescind_{place}")).collect();
        query.push(&counts.join(" UNION ALL"));
        query.recurring(false)
    }
}
