//! Asks the database what rows a write would leave, without running it.

use super::{Effect, Row};
use crate::{
    dialect::{Form, Query, Result},
    schema::{Column, Site, Table},
    sql::{Assignment, Depends, Flavor, FromItem, Rows, Source, Span, Splice, Verb, With, Write},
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
    /// The one row of cells, for each row that passes the filter.
    Matched {
        tables: Span,
        joined: Span,
        filter: Span,
    },
}

/// Rows of which only some columns are known.
pub(crate) struct Prediction {
    pub columns: Vec<usize>,
    /// The generated columns that follow from those.
    derived: Vec<usize>,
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
            Rows::Values(tuples) => {
                if let Some(on) = source.top(write.joined).filter(|at| source.is(*at, "on")).last() {
                    // A MERGE may insert one for each row of its source.
                    let tables = Span { end: on, ..write.joined };
                    prediction.basis =
                        Basis::Matched { tables, joined: Span::default(), filter: Span::default() };
                }
                tuples.iter().map(|tuple| &tuple.cells[..]).collect()
            }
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
                    let depends = match (source.depends(*cell), &prediction.basis) {
                        (Depends::OnTheRow, Basis::Matched { .. }) if !source.is_random(*cell) => {
                            Depends::OnTables
                        }
                        (depends, _) => depends,
                    };
                    (Cell::Written(*cell), depends)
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
        prediction.derived = table.derivable(&prediction.columns);
        prediction
    }

    /// The rows that an UPDATE or a DELETE picks, with their indexed columns as an UPDATE would leave them.
    pub fn of_matches(source: &Source, write: &Write, item: &FromItem, table: &Table) -> Option<Self> {
        let mut indexed = table.indexed();
        indexed.retain(|column| table.inputs(*column).is_none());
        let (mut columns, mut row) = assigned(source, write, item, table, Depends::OnTheRow);
        indexed.retain(|column| !columns.contains(column));
        let alias = table.flavor.quote(&item.alias);
        row.extend(indexed.iter().map(|at| Cell::Sql(format!("{alias}.{}", table.columns[*at].sql))));
        columns.extend(indexed);
        let basis = Basis::Matched { tables: write.table_list, joined: write.joined, filter: write.filter };
        (write.verb != Verb::Merge && !source.is_random(write.body)).then(|| Self {
            derived: table.derivable(&columns),
            columns,
            rows: vec![row],
            ..Self::from(basis)
        })
    }

    /// A row of the constants that an upsert's UPDATE gives to indexed columns.
    pub fn of_constants(source: &Source, write: &Write, item: &FromItem, table: &Table) -> Option<Self> {
        let (columns, row) = assigned(source, write, item, table, Depends::Nothing);
        (!columns.is_empty()).then(|| Self {
            derived: table.derivable(&columns),
            columns,
            rows: vec![row],
            ..Self::from(Basis::Listed)
        })
    }

    fn from(basis: Basis) -> Self {
        Self { columns: Vec::new(), derived: Vec::new(), rows: Vec::new(), basis, depends: Depends::Nothing }
    }

    pub fn knows(&self, columns: &[usize]) -> bool {
        columns.iter().all(|column| self.columns.contains(column) || self.derived.contains(column))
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
        let value = |column: usize| {
            let place = self.columns.iter().position(|known| *known == column)?;
            Some(match (&self.basis, self.rows.first().map(|row| &row[place])) {
                (Basis::Query { .. }, Some(Cell::Sql(text))) => format!("({text})"),
                _ => format!("c{place}"),
            })
        };
        sql.text(") SELECT ").text(&site.dialect().image(table, "t"));
        sql.text(&from_source(table, &value, &self.derived, &[]))
            .text(" WHERE")
            .spend_rest()
            .naming_all(with);
        let Some(sql) = sql.finish() else { return Ok(None) };
        let mut rows = site.images(table, Query::new(Form::Borrowed, sql)).await?;
        for (index, _) in table.entries.iter().enumerate().filter(|(_, entry)| !self.knows(&entry.columns)) {
            rows.iter_mut().for_each(|row| row.entries[index] = None);
        }
        Ok(Some(rows))
    }

    fn write_basis(&self, sql: &mut Splice<'_>, table: &Table, suffix: &str) {
        let casts: Vec<_> = self.columns.iter().map(|column| table.columns[*column].cast.as_str()).collect();
        match &self.basis {
            Basis::Listed => write_rows(sql, table.flavor, &casts, &self.rows, false),
            Basis::Query { query, .. } => _ = sql.piece(*query).text(suffix),
            Basis::Matched { tables, joined, filter } => {
                write_cells(sql.text("SELECT "), table.flavor, &casts, &self.rows[0], false);
                sql.text(" FROM")
                    .piece(*tables)
                    .text(if joined.is_empty() { "" } else { "," })
                    .piece(*joined);
                sql.text("WHERE").spend_until(filter.start);
                if !filter.is_empty() {
                    sql.text("AND (").piece(*filter).text(")");
                }
            }
        }
    }
}

/// The indexed columns that the write sets to values which depend on no more than `most`, and those values.
fn assigned(
    source: &Source,
    write: &Write,
    item: &FromItem,
    table: &Table,
    most: Depends,
) -> (Vec<usize>, Vec<Cell>) {
    let indexed = table.indexed();
    let given = |one: &&Assignment| one.simple && !one.default && source.depends(one.value) <= most;
    let cell = |one: &Assignment| {
        Some((Effect::assigned(one, write, item, table).next()?, Cell::Written(one.value)))
    };
    write.assignments.iter().filter(given).filter_map(cell).filter(|(at, _)| indexed.contains(at)).unzip()
}

/// A FROM clause that makes rows of the table, named `t`, from those of `rescind_source`.
/// `extra` has more columns for them, each as a value and a name.
pub(super) fn from_source(
    table: &Table,
    value: &dyn Fn(usize) -> Option<String>,
    derived: &[usize],
    extra: &[(String, String)],
) -> String {
    let layer = |list: Vec<String>, from: &str| format!(" FROM (SELECT {}{from}) AS t", list.join(", "));
    let cast =
        |column: &Column, value: &str| format!("{} AS {}", column.cast.replace('\0', value), column.sql);
    let columns = || table.columns.iter().enumerate();
    let given = columns().map(|(at, column)| cast(column, value(at).as_deref().unwrap_or("NULL")));
    let given = given.chain(extra.iter().map(|(value, name)| format!("{value} AS {name}")));
    derived.iter().fold(layer(given.collect(), " FROM rescind_source"), |from, generated| {
        let list = columns().map(|(at, column)| match column.default.as_ref().filter(|_| at == *generated) {
            Some(expression) => cast(column, &format!("({expression})")),
            None => column.sql.clone(),
        });
        layer(list.chain(extra.iter().map(|(_, name)| name.clone())).collect(), &from)
    })
}

/// With `in_union`, as SELECTs that take their types from one before them.
pub(super) fn write_rows(
    sql: &mut Splice<'_>,
    flavor: Flavor,
    casts: &[&str],
    rows: &[Vec<Cell>],
    in_union: bool,
) {
    // SQLite limits the length of a union, and takes no types from one.
    let selects = flavor == Flavor::MySql || (in_union && flavor == Flavor::Postgres);
    let (first, next, end) =
        if selects { ("SELECT ", " UNION ALL SELECT ", "") } else { ("VALUES (", ", (", ")") };
    for (index, row) in rows.iter().enumerate() {
        write_cells(sql.text(if index == 0 { first } else { next }), flavor, casts, row, selects);
        sql.text(end);
    }
}

/// Each cell is cast by itself, or the rows' types would be merged first.
fn write_cells(sql: &mut Splice<'_>, flavor: Flavor, casts: &[&str], cells: &[Cell], named: bool) {
    sql.text(if cells.is_empty() { "0" } else { "" });
    for (place, (cell, cast)) in cells.iter().zip(casts).enumerate() {
        let (open, close) = cast.split_once('\0').filter(|_| flavor != Flavor::Sqlite).unwrap_or_default();
        sql.text(if place > 0 { ", " } else { "" }).text(open);
        let name = match cell {
            Cell::Written(span) => (sql.value(*span), format!(" AS at{}", span.start)).1,
            Cell::Sql(text) => (sql.text("(").text(text).text(")"), format!(" AS c{place}")).1,
        };
        sql.text(close).text(if named { &name } else { "" });
    }
}
