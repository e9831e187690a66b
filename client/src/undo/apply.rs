//! Renders an inverse as SQL for some of its rows.

use std::collections::HashMap;

use super::{Inverse, InverseRow, Treatment, Verb, columns::Fit, difference};
use crate::{
    capture::{Lookup, chunks},
    dialect::{Dialect, Query, Result, Value},
    schema::{Site, Table},
    sql::Flavor,
};

/// An UPDATE finds each row's value in a CASE, which is quadratic in the rows of one statement.
const UPDATES_AT_ONCE: usize = 50;
const OTHERS_AT_ONCE: usize = 400;

pub(super) struct Applier<'a> {
    pub dialect: &'static dyn Dialect,
    pub table: &'a Table,
    pub inverse: &'a Inverse,
    pub fit: &'a Fit,
}

impl Applier<'_> {
    /// Splits the rows, given by their indexes, into runs for one statement each.
    pub fn runs<'r>(&self, verb: Verb, rows: &'r [usize]) -> Vec<&'r [usize]> {
        let Fit { key, fields, .. } = self.fit;
        // MySQL assigns from left to right, so a CASE would see the key that was just set.
        let moves = self.table.flavor == Flavor::MySql && fields.iter().any(|column| key.contains(column));
        let (most, params) = match verb {
            _ if self.inverse.at_once && !rows.is_empty() => return vec![rows],
            Verb::Update => (if moves { 1 } else { UPDATES_AT_ONCE }, (fields.len() + 1) * (key.len() + 1)),
            _ => (OTHERS_AT_ONCE, fields.len()),
        };
        chunks(rows, most, |row| (params, self.inverse.rows[*row].size()))
    }

    /// Those of the rows that don't have their old values, though their statement has run.
    pub async fn unrestored(&self, site: &mut Site<'_>, rows: &[usize]) -> Result<Vec<usize>> {
        let Fit { key, fields, .. } = self.fit;
        let old_key = |row: &usize| {
            let row = &self.inverse.rows[*row];
            let part = |(column, now): (&usize, &Value)| {
                fields
                    .iter()
                    .position(|field| field == column)
                    .map_or(now, |place| &row.restore[place])
                    .clone()
            };
            key.iter().zip(&row.key).map(part).collect::<Vec<_>>()
        };
        let keys: Vec<_> = rows.iter().map(old_key).collect();
        let found = Lookup::by(self.table, key).read(site, &keys).await?;
        let found: HashMap<_, _> = found.iter().map(|row| (row.pick(key), row)).collect();
        let restored = |row: usize, key: &Vec<Value>| {
            let compared = (0..fields.len())
                .filter(|place| self.inverse.fields[*place].treatment == Treatment::Compared);
            found.get(key).is_some_and(|now| {
                compared
                    .into_iter()
                    .all(|place| now.values[fields[place]] == self.inverse.rows[row].restore[place])
            })
        };
        Ok(rows.iter().zip(&keys).filter(|(row, key)| !restored(**row, key)).map(|(row, _)| *row).collect())
    }

    pub fn statement(&self, verb: Verb, rows: &[usize], query: &mut Query) {
        let rows: Vec<_> = rows.iter().map(|row| &self.inverse.rows[*row]).collect();
        // A table's own ON CONFLICT REPLACE would delete another writer's row.
        let strictly = if self.table.flavor == Flavor::Sqlite { " OR ABORT" } else { "" };
        let head = match verb {
            Verb::Delete => "DELETE FROM".into(),
            Verb::Update => format!("UPDATE{strictly}"),
            Verb::Insert => format!("INSERT{strictly} INTO"),
        };
        query.recurs = [1, UPDATES_AT_ONCE, OTHERS_AT_ONCE].contains(&rows.len());
        query.push(&head).push(" ").push(&self.table.sql).push(" ");
        match verb {
            Verb::Insert => self.values(&rows, query),
            Verb::Update => self.assignments(&rows, query),
            Verb::Delete => {}
        }
        if verb != Verb::Insert {
            let keys: Vec<_> = rows.iter().map(|row| &row.key).collect();
            Lookup::by(self.table, &self.fit.key).matches(self.dialect, "", &keys, query.push(" WHERE "));
        }
    }

    fn values(&self, rows: &[&InverseRow], query: &mut Query) {
        let names: Vec<_> =
            self.fit.fields.iter().map(|column| self.table.columns[*column].sql.as_str()).collect();
        let overriding = if self.table.flavor == Flavor::Postgres { " OVERRIDING SYSTEM VALUE" } else { "" };
        query.push("(").push(&names.join(", ")).push(")").push(overriding).push(" VALUES ");
        let cells = rows.iter().map(|row| self.inverse.fields.iter().zip(&row.restore));
        query.push_rows(cells, |(field, value), query| self.dialect.bind(&field.kind, value, query));
    }

    fn assignments(&self, rows: &[&InverseRow], query: &mut Query) {
        let by_key = Lookup::by(self.table, &self.fit.key);
        let columns = self.fit.fields.iter().map(|column| &self.table.columns[*column]);
        let mut separator = "SET ";
        for (place, column) in columns.enumerate().filter(|(_, column)| !column.identity) {
            query.push(std::mem::replace(&mut separator, ", ")).push(&column.sql).push(" = ");
            if self.inverse.fields[place].treatment == Treatment::Counted {
                query.push(&column.sql).push(" + ");
            }
            if let [row] = rows {
                self.value(place, row, query);
                continue;
            }
            query.push("CASE");
            for row in rows {
                by_key.matches(self.dialect, "", &[&row.key], query.push(" WHEN "));
                query.push(" THEN ");
                // MariaDB takes a NULL parameter for a string, and would store the other rows' BIT or YEAR as one.
                if self.table.flavor == Flavor::MySql && row.restore[place].is_null() {
                    query.push("NULL");
                } else {
                    self.value(place, row, query);
                }
            }
            query.push(" END");
        }
        let held = self
            .table
            .columns
            .iter()
            .enumerate()
            .filter(|(at, one)| one.on_update && !self.fit.fields.contains(at));
        held.for_each(|(_, column)| _ = query.push(&format!(", {0} = {0}", column.sql)));
    }

    fn value(&self, place: usize, row: &InverseRow, query: &mut Query) {
        let field = &self.inverse.fields[place];
        if field.treatment != Treatment::Counted {
            return self.dialect.bind(&field.kind, &row.restore[place], query);
        }
        // NULL breaks the counter's NOT NULL, and so stops the rollback.
        let amount = difference(self.dialect, &field.kind, &row.restore[place], &row.expect[place]);
        let amount = amount.map_or(Value::Null, |amount| amount.to_string().as_str().into());
        self.dialect.param(amount, query.push("CAST("));
        query.push(match self.table.flavor {
            Flavor::Postgres => "::text AS numeric)",
            Flavor::MySql => " AS DECIMAL(65, 25))",
            Flavor::Sqlite => " AS INTEGER)",
        });
    }
}
