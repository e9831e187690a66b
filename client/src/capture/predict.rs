//! Asks the database what rows a statement names, without running it: the rows of an INSERT, or the keys in a filter.

use super::Row;
use crate::{
    dialect::{Form, Query, Result},
    schema::{Column, Site, Table},
    sql::{Assignment, Depends, Flavor, Pin, Rows, Source, Span, Splice, With, Write},
};

#[derive(Clone, Debug)]
pub(crate) enum Cell {
    /// An expression in the statement.
    Written(Span),
    Sql(String),
}

/// Where the rows come from.
enum Basis {
    Listed,
    /// An INSERT's query, whose columns the one row of cells names.
    Query {
        query: Span,
        width: usize,
    },
    /// Each combination of these terms' values.
    Pinned(Vec<Pin>),
    /// The one row of cells, for each row that passes the filter.
    Matched {
        table: Span,
        filter: Span,
    },
}

/// Rows of which only some columns are known.
pub(crate) struct Prediction {
    pub columns: Vec<usize>,
    /// A cell for each of those columns, in the order in which the statement has them.
    pub rows: Vec<Vec<Cell>>,
    basis: Basis,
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
        let mut prediction = Self::from(Basis::Listed);
        let tuples: Vec<&[Span]> = match &write.rows {
            Rows::Values(tuples) => tuples.iter().map(|tuple| &tuple.cells[..]).collect(),
            Rows::Query(query) => {
                prediction.basis = Basis::Query { query: *query, width: listed.len() };
                prediction.depends = Depends::OnTables;
                vec![&[]]
            }
            Rows::None => Vec::new(),
        };
        prediction.rows = vec![Vec::new(); tuples.len()];
        for (place, column) in places {
            let cell = |cells: &&[Span]| match (cells.get(place), &prediction.basis) {
                (None, Basis::Query { query, .. }) if place < listed.len() => {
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
            let (mut named, mut terms) = (Vec::new(), Vec::new());
            for (columns, pin) in &pins {
                if columns.iter().all(|column| entry.columns.contains(column) && !named.contains(column)) {
                    named.extend(columns);
                    terms.push((*pin).clone());
                }
            }
            (named.len() == entry.columns.len())
                .then(|| Self { columns: named, ..Self::from(Basis::Pinned(terms)) })
        })
    }

    /// The rows that an UPDATE or a DELETE picks, with their indexed columns as an UPDATE would leave them.
    pub fn of_matches(source: &Source, write: &Write, table: &Table) -> Option<Self> {
        let indexed = |column: &usize| table.entries.iter().any(|entry| entry.columns.contains(column));
        let given = |one: &&Assignment| one.simple && !source.is(one.value.start, "default");
        let assigned = write.assignments.iter().filter(given);
        let assigned = assigned
            .filter_map(|one| Some((table.column(&one.columns[0].column)?, Cell::Written(one.value))));
        let (mut columns, mut row): (Vec<_>, Vec<_>) = assigned.filter(|(column, _)| indexed(column)).unzip();
        for column in (0..table.columns.len())
            .filter(|column| indexed(column) && !columns.contains(column))
            .collect::<Vec<_>>()
        {
            columns.push(column);
            row.push(Cell::Sql(table.columns[column].sql.clone()));
        }
        let basis = Basis::Matched { table: write.table_list, filter: write.filter };
        (write.tables.len() == 1 && !source.is_random(write.body)).then(|| Self {
            columns,
            rows: vec![row],
            ..Self::from(basis)
        })
    }

    fn from(basis: Basis) -> Self {
        Self { columns: Vec::new(), rows: Vec::new(), basis, depends: Depends::Nothing }
    }

    /// How many rows a filter names, unless that is up to an array.
    pub fn count(&self) -> Option<usize> {
        let Basis::Pinned(terms) = &self.basis else { return None };
        terms.iter().try_fold(1_usize, |count, pin| count.checked_mul(pin.rows.len()).filter(|_| !pin.array))
    }

    pub fn knows(&self, columns: &[usize]) -> bool {
        columns.iter().all(|column| self.columns.contains(column))
    }

    /// The rows, in order, with NULL in the other columns and without the entries that read those.
    /// `suffix` ends an INSERT's query. `None` if the statement's arguments can't serve.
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
        let width =
            if let Basis::Query { width, .. } = self.basis { width } else { self.columns.len().max(1) };
        let names: Vec<_> = (0..width).map(|place| format!("c{place}")).collect();
        sql.text("rescind_source (").text(&names.join(", ")).text(") AS (");
        self.write_basis(&mut sql, table, suffix);
        sql.text(") SELECT ").text(&site.dialect().image(table, "t")).text(" FROM (SELECT ");
        for (index, column) in table.columns.iter().enumerate() {
            let value = match (self.columns.iter().position(|known| *known == index), &self.basis) {
                (Some(place), Basis::Query { .. }) => match &self.rows[0][place] {
                    Cell::Sql(text) => format!("({text})"),
                    Cell::Written(_) => unreachable!("a query has no cells of its own"),
                },
                (Some(place), _) => format!("c{place}"),
                (None, _) => "NULL".into(),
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

    fn write_basis(&self, sql: &mut Splice<'_>, table: &Table, suffix: &str) {
        match &self.basis {
            Basis::Listed => write_rows(sql, table, &self.columns, &self.rows),
            Basis::Query { query, .. } => _ = sql.piece(*query).text(suffix),
            Basis::Matched { table: from, filter } => {
                write_cells(sql.text("SELECT "), table, &self.columns, &self.rows[0], false);
                sql.text(" FROM").piece(*from).text("WHERE").spend_until(filter.start);
                if !filter.is_empty() {
                    sql.text("AND (").piece(*filter).text(")");
                }
            }
            // A join of the terms, since MySQL can't repeat a placeholder.
            Basis::Pinned(terms) => {
                let mut columns = &self.columns[..];
                for (index, pin) in terms.iter().enumerate() {
                    let own = columns.split_off(..pin.columns.len()).unwrap_or_default();
                    let rows: Vec<Vec<_>> =
                        pin.rows.iter().map(|row| row.iter().copied().map(Cell::Written).collect()).collect();
                    sql.text(if index == 0 { "SELECT * FROM (" } else { ", (" });
                    match pin.array {
                        true => _ = sql.text("SELECT unnest(").piece(pin.rows[0][0]).text(")"),
                        false => write_rows(sql, table, own, &rows),
                    }
                    sql.text(&format!(") AS term{index}"));
                }
            }
        }
    }
}

fn write_rows(sql: &mut Splice<'_>, table: &Table, columns: &[usize], rows: &[Vec<Cell>]) {
    let selects = table.flavor == Flavor::MySql;
    let (first, next, end) =
        if selects { ("SELECT ", " UNION ALL SELECT ", "") } else { ("VALUES (", ", (", ")") };
    for (index, row) in rows.iter().enumerate() {
        write_cells(sql.text(if index == 0 { first } else { next }), table, columns, row, selects);
        sql.text(end);
    }
}

/// Each cell is cast by itself, or the rows' types would be merged first.
fn write_cells(sql: &mut Splice<'_>, table: &Table, columns: &[usize], cells: &[Cell], named: bool) {
    sql.text(if cells.is_empty() { "0" } else { "" });
    for (place, (cell, column)) in cells.iter().zip(columns).enumerate() {
        let cast = table.columns[*column].cast.split_once('\0').filter(|_| table.flavor != Flavor::Sqlite);
        let (open, close) = cast.unwrap_or_default();
        sql.text(if place > 0 { ", " } else { "" }).text(open);
        match cell {
            Cell::Written(span) => sql.value(*span),
            Cell::Sql(text) => sql.text("(").text(text).text(")"),
        };
        sql.text(close).text(&if named { format!(" AS c{column}") } else { String::new() });
    }
}
