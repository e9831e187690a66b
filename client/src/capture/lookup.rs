//! Reads a table's rows by the values of some columns.

use std::borrow::Borrow;

use super::{Key, Row};
use crate::{
    dialect::{Dialect, Query, Result, Value},
    schema::{DELETE, Site, Table, UPDATE},
    sql::Flavor,
};

/// SQLite nests a chain of ORs no deeper than 1,000.
const ROWS_AT_ONCE: usize = 400;
const PARAMS_AT_ONCE: usize = 10_000;
const BYTES_AT_ONCE: usize = 1 << 20;

/// Splits rows into runs that one statement can carry, given each one's parameter count and size.
pub(crate) fn chunks<T>(rows: &[T], most: usize, weigh: impl Fn(&T) -> (usize, usize)) -> Vec<&[T]> {
    let (mut chunks, mut start, mut params, mut bytes) = (Vec::new(), 0, 0, 0);
    for (index, row) in rows.iter().enumerate() {
        let (count, size) = weigh(row);
        let full = index - start >= most || params + count > PARAMS_AT_ONCE || bytes + size > BYTES_AT_ONCE;
        if full && index > start {
            chunks.push(&rows[start..index]);
            (start, params, bytes) = (index, 0, 0);
        }
        (params, bytes) = (params + count, bytes + size);
    }
    chunks.extend((start < rows.len()).then(|| &rows[start..]));
    chunks
}

pub(crate) struct Lookup<'a> {
    pub table: &'a Table,
    pub columns: Vec<usize>,
    /// Those of the columns that the values came from.
    pub kinds: Vec<&'a str>,
    /// Each column as it is to be compared. NUL stands for the table's alias and a dot.
    operands: Vec<String>,
    pub operators: Vec<&'a str>,
    pub locking: bool,
}

impl<'a> Lookup<'a> {
    pub fn by(table: &'a Table, columns: &[usize]) -> Self {
        let kinds = columns.iter().map(|column| table.columns[*column].kind.as_str()).collect();
        let operand =
            |column: &usize| format!("\0{}{}", table.columns[*column].sql, table.columns[*column].collate);
        Self {
            table,
            columns: columns.to_vec(),
            kinds,
            operands: columns.iter().map(operand).collect(),
            operators: columns
                .iter()
                .map(|at| table.columns[*at].equality.as_deref().unwrap_or("="))
                .collect(),
            locking: true,
        }
    }

    pub fn by_key(table: &'a Table) -> Self {
        Self::by(table, table.key_columns())
    }

    /// Finds a child's rows by values of its parent's columns.
    pub fn children(child: &'a Table, columns: &[String], parent: &'a Table, referenced: &[usize]) -> Self {
        let columns = child.columns_named(columns);
        // A foreign key compares as its parent does.
        let operand = |(own, theirs): (&usize, &usize)| {
            let (own, theirs) = (&child.columns[*own], &parent.columns[*theirs]);
            let converts =
                child.flavor == Flavor::Postgres && own.cast != theirs.cast && !theirs.exact_number;
            if converts {
                theirs.cast.replace('\0', &format!("\0{}", own.sql))
            } else {
                format!("\0{}{}", own.sql, theirs.collate)
            }
        };
        let operands = columns.iter().zip(referenced).map(operand).collect();
        let Self { kinds, operators, .. } = Self::by(parent, referenced);
        Self { kinds, operands, operators, ..Self::by(child, &columns) }
    }

    pub fn locking(self, locking: bool) -> Self {
        Self { locking, ..self }
    }

    /// Appends a condition for these rows. `prefix` qualifies the columns.
    pub fn matches<K: Borrow<Key>>(
        &self,
        dialect: &dyn Dialect,
        prefix: &str,
        keys: &[K],
        query: &mut Query,
    ) {
        let single = self.operators == ["="];
        let operands: Vec<_> = self.operands.iter().map(|operand| operand.replace('\0', prefix)).collect();
        for (row, key) in keys.iter().enumerate() {
            for (part, value) in key.borrow().iter().enumerate() {
                let column = &operands[part];
                match (single, row, part) {
                    (true, 0, _) => query.push("(").push(column).push(" IN ("),
                    (true, ..) => query.push(", "),
                    (_, 0, 0) => query.push("(("),
                    (_, _, 0) => query.push(") OR ("),
                    _ => query.push(" AND "),
                };
                if !single {
                    query.push(column).push(" ").push(self.operators[part]).push(" ");
                }
                dialect.bind(self.kinds[part], value, query);
            }
        }
        query.push("))");
    }

    pub fn in_chunks<K: Borrow<Key>>(keys: &[K]) -> Vec<&[K]> {
        chunks(keys, ROWS_AT_ONCE, |key| (key.borrow().len(), key.borrow().iter().map(Value::size).sum()))
    }

    pub async fn read<K: Borrow<Key> + Sync>(&self, site: &mut Site<'_>, keys: &[K]) -> Result<Vec<Row>> {
        let keys: Vec<&Key> =
            keys.iter().map(K::borrow).filter(|key| !key.iter().any(Value::is_null)).collect();
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for chunk in Self::in_chunks(&keys) {
            let mut query =
                self.select(site.dialect()).recurring(chunk.len() == 1 || chunk.len() == ROWS_AT_ONCE);
            self.matches(site.dialect(), "t.", chunk, &mut query);
            let found = self.finish(site, query).await?;
            bytes += found.iter().map(Row::size).sum::<usize>();
            rows.extend(found);
            site.allow(rows.len(), bytes)?;
        }
        Ok(rows)
    }

    /// The start of a query, up to its WHERE. The table's alias is `t`.
    pub fn select(&self, dialect: &dyn Dialect) -> Query {
        let table = self.table;
        let hint = if self.columns == table.key_columns() { table.key_hint.as_str() } else { "" };
        Query::own(format!("SELECT {} FROM {} AS t{hint} WHERE ", dialect.image(table, "t"), table.sql), [])
    }

    pub async fn finish(&self, site: &mut Site<'_>, mut query: Query) -> Result<Vec<Row>> {
        // The servers lock rows only for a role that may change them.
        let changes = if self.table.flavor == Flavor::Postgres { UPDATE } else { UPDATE | DELETE };
        query.push(if self.locking && self.table.rights & changes != 0 {
            site.dialect().syntax().for_update
        } else {
            ""
        });
        site.images(self.table, query).await
    }
}

impl Site<'_> {
    pub async fn images(&mut self, table: &Table, query: Query) -> Result<Vec<Row>> {
        let rows = self.wire.rows(Query { limits: self.limits, ..query }).await?;
        rows.into_iter().map(|cells| self.dialect().row(table, cells)).collect()
    }

    pub fn allow(&self, rows: usize, bytes: usize) -> Result<()> {
        self.limits.map_or(Ok(()), |limits| limits.allow(rows, bytes))
    }
}
