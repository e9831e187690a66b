//! Asks the database what rows a statement names, without running it: the rows of an INSERT, or the keys in a filter.

use super::Row;
use crate::{
    dialect::{Form, Query, Result},
    schema::{Column, Site, Table},
    sql::{Depends, Flavor, Pin, Rows, Source, Span, Splice, With, Write},
};

#[derive(Clone, Debug)]
pub(crate) enum Cell {
    /// An expression in the statement.
    Written(Span),
    Sql(String),
}

/// Rows of which only some columns are known.
pub(crate) struct Prediction {
    pub columns: Vec<usize>,
    /// A cell for each of those columns, in the order in which the statement has them.
    pub rows: Vec<Vec<Cell>>,
    /// In place of `rows`: a query, and the table's column for each of its own.
    pub query: Option<(Span, Vec<usize>)>,
    /// The most that any cell depends on.
    pub depends: Depends,
}

impl Prediction {
    /// The columns that an INSERT's cells stand for.
    pub fn listed(write: &Write, table: &Table) -> Vec<usize> {
        let implied = |column: &usize| {
            let Column { invisible, generated, .. } = table.columns[*column];
            !(invisible || (generated && table.flavor == Flavor::Sqlite))
        };
        match &write.columns {
            Some(names) => table.columns_named(names),
            None if matches!(&write.rows, Rows::Values(rows) if rows.iter().all(|row| row.cells.is_empty())) => {
                Vec::new()
            }
            None => (0..table.columns.len()).filter(implied).collect(),
        }
    }

    /// The columns of an INSERT's rows that are `wanted`, and depend on no more than `most`.
    pub fn of_insert(
        source: &Source,
        write: &Write,
        table: &Table,
        wanted: &dyn Fn(usize) -> bool,
        most: Depends,
    ) -> Self {
        let listed = Self::listed(write, table);
        let default = |column: usize| {
            let text = table.columns[column].default.clone().unwrap_or_else(|| "NULL".into());
            (Cell::Sql(text), table.default_depends(column))
        };
        let omitted = (0..table.columns.len()).filter(|column| !listed.contains(column));
        let places = listed.iter().copied().chain(omitted).enumerate();
        let places = places.filter(|(_, column)| wanted(*column) && !table.columns[*column].generated);
        let mut prediction =
            Self { columns: Vec::new(), rows: Vec::new(), query: None, depends: Depends::Nothing };
        let tuples: Vec<&[Span]> = match &write.rows {
            Rows::Values(tuples) => tuples.iter().map(|tuple| &tuple.cells[..]).collect(),
            Rows::Query(query) => {
                prediction.query = Some((*query, listed.clone()));
                prediction.depends = Depends::OnTables;
                vec![&[]]
            }
            Rows::None => Vec::new(),
        };
        prediction.rows = vec![Vec::new(); tuples.len()];
        for (place, column) in places {
            let cell = |cells: &&[Span]| match (cells.get(place), &prediction.query) {
                (None, Some((query, _))) if place < listed.len() => {
                    let depends =
                        if source.is_random(*query) { Depends::OnTheRow } else { Depends::OnTables };
                    (Cell::Sql(format!("rescind_source.c{place}")), depends)
                }
                (Some(cell), _) if !source.is(cell.start, "default") => {
                    (Cell::Written(*cell), source.depends(*cell))
                }
                _ => default(column),
            };
            let (cells, depends): (Vec<_>, Vec<_>) = tuples.iter().map(cell).unzip();
            let depends = depends.into_iter().max().unwrap_or(Depends::Nothing);
            if depends <= most {
                prediction.columns.push(column);
                prediction.depends = prediction.depends.max(depends);
                prediction.rows.iter_mut().zip(cells).for_each(|(row, cell)| row.push(cell));
            }
        }
        prediction
    }

    /// The rows that a filter names by the whole of a unique key.
    pub fn of_pins(pins: &[Pin], alias: &str, table: &Table) -> Option<Self> {
        let own = |pin: &Pin| {
            let qualified =
                pin.columns.iter().flat_map(|one| &one.table).all(|name| table.flavor.same_name(name, alias));
            pin.columns
                .iter()
                .map(|one| table.column(&one.column).filter(|_| qualified))
                .collect::<Option<Vec<_>>>()
        };
        let pins: Vec<_> = pins.iter().filter_map(|pin| Some((own(pin)?, pin))).collect();
        let uniques = table.entries.iter().filter(|entry| entry.is_unique() && entry.plain);
        table.key.map(|key| &table.entries[key]).into_iter().chain(uniques).find_map(|entry| {
            let mut named =
                Self { columns: Vec::new(), rows: vec![Vec::new()], query: None, depends: Depends::Nothing };
            for (columns, pin) in &pins {
                let fits = columns
                    .iter()
                    .all(|column| entry.columns.contains(column) && !named.columns.contains(column));
                // MySQL can't repeat a placeholder, as the product of two terms would.
                let repeats = table.flavor == Flavor::MySql
                    && !named.columns.is_empty()
                    && named.rows.len() * pin.rows.len() > 1;
                if fits && !repeats && (named.rows.len() == 1 || pin.rows.len() == 1) {
                    named.columns.extend(columns);
                    let extend = |row: &Vec<Cell>, more: &Vec<Span>| {
                        row.iter().cloned().chain(more.iter().copied().map(Cell::Written)).collect()
                    };
                    named.rows = named
                        .rows
                        .iter()
                        .flat_map(|row| pin.rows.iter().map(move |more| extend(row, more)))
                        .collect();
                }
            }
            (named.columns.len() == entry.columns.len()).then_some(named)
        })
    }

    pub fn knows(&self, columns: &[usize]) -> bool {
        columns.iter().all(|column| self.columns.contains(column))
    }

    /// The rows, in order, with NULL in the other columns and without the entries that read those.
    /// `suffix` ends the query, if there is one. `None` if the statement's arguments can't serve.
    pub async fn evaluate(
        &self,
        site: &mut Site<'_>,
        source: &Source,
        with: &With,
        table: &Table,
        suffix: &str,
    ) -> Result<Option<Vec<Row>>> {
        let mut sql = Splice::new(source);
        match with.ctes.is_empty() {
            true => sql.text("WITH "),
            false => sql.piece(with.span).text(", "),
        };
        let width = self.query.as_ref().map_or(self.columns.len(), |(_, listed)| listed.len());
        let names: Vec<_> = (0..width).map(|place| format!("c{place}")).collect();
        let names = names.iter().map(String::as_str).chain(self.query.is_none().then_some("n"));
        sql.text("rescind_source (").text(&names.collect::<Vec<_>>().join(", ")).text(") AS (");
        match &self.query {
            Some((query, _)) => drop(sql.piece(*query).text(suffix)),
            None => self.write_rows(&mut sql, table),
        }
        sql.text(") SELECT ").text(&site.dialect().image(table, "t")).text(" FROM (SELECT ");
        for (index, column) in table.columns.iter().enumerate() {
            let place = self.columns.iter().position(|known| *known == index);
            let value = match place.map(|place| (place, &self.rows[0][place])) {
                Some((_, Cell::Sql(text))) if self.query.is_some() => format!("({text})"),
                Some((place, _)) => format!("c{place}"),
                None => "NULL".into(),
            };
            sql.text(if index == 0 { "" } else { ", " })
                .text(&column.cast.replace('\0', &value))
                .text(" AS ")
                .text(&column.sql);
        }
        sql.text(" FROM rescind_source) AS t WHERE").spend_rest();
        let Some(sql) = sql.finish() else { return Ok(None) };
        let mut rows = site.images(table, Query::new(Form::Borrowed, sql)).await?;
        for (index, _) in table.entries.iter().enumerate().filter(|(_, entry)| !self.knows(&entry.columns)) {
            rows.iter_mut().for_each(|row| row.entries[index] = None);
        }
        Ok(Some(rows))
    }

    fn write_rows(&self, sql: &mut Splice<'_>, table: &Table) {
        let (first, next, end) = match table.flavor {
            Flavor::MySql => ("SELECT ", " UNION ALL SELECT ", "0"),
            _ => ("VALUES (", ", (", "0)"),
        };
        for (index, row) in self.rows.iter().enumerate() {
            sql.text(if index == 0 { first } else { next });
            for (cell, column) in row.iter().zip(&self.columns) {
                // Each cell is cast by itself, or the rows' types would be merged first.
                let (open, close) = table.columns[*column]
                    .cast
                    .split_once('\0')
                    .filter(|_| table.flavor != Flavor::Sqlite)
                    .unwrap_or_default();
                match cell {
                    Cell::Written(span) => sql.text(open).value(*span),
                    Cell::Sql(text) => sql.text(open).text("(").text(text).text(")"),
                };
                sql.text(close).text(", ");
            }
            sql.text(end);
        }
    }
}
