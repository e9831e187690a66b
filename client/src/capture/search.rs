//! Finds the rows that stand in the way of others under an index, whatever its expressions, prefixes and predicate.

use std::collections::HashSet;

use super::{Lookup, Row, chunks};
use crate::{
    dialect::{Dialect, Query, Result},
    schema::{Site, Table, Term},
    sql::Flavor,
};

const ROWS_AT_ONCE: usize = 100;

impl Site<'_> {
    /// The rows with which these would conflict under the table's entry of this number.
    pub async fn in_the_way(
        &mut self,
        table: &Table,
        index: usize,
        rows: &[&Row],
        locking: bool,
    ) -> Result<Vec<Row>> {
        let entry = &table.entries[index];
        let rows: Vec<_> = rows.iter().copied().filter(|row| row.entries[index].is_some()).collect();
        if entry.plain {
            let values: Vec<_> = rows.iter().map(|row| row.pick(&entry.columns)).collect();
            return Lookup::by(table, &entry.columns).locking(locking).read(self, &values).await;
        }
        let (lookup, mut found) = (Lookup::by(table, &[]).locking(locking), Vec::new());
        for chunk in chunks(&rows, ROWS_AT_ONCE, |row| (entry.columns.len() * 2, row.size())) {
            let mut query = lookup.select(self.dialect()).recurring(chunk.len() == 1);
            query.push("(").push(entry.index.predicate.as_deref().unwrap_or("1 = 1")).push(") AND (1 = 0");
            for row in chunk {
                query.push(" OR (1 = 1");
                entry
                    .index
                    .terms
                    .iter()
                    .for_each(|term| compare(self.dialect(), table, term, row, &mut query));
                query.push(")");
            }
            query.push(")");
            found.extend(lookup.finish(self, query).await?);
            self.allow(found.len(), 0)?;
        }
        let wanted: HashSet<_> = rows.iter().map(|row| row.entries[index]).collect();
        found.retain(|row| !entry.is_unique() || wanted.contains(&row.entries[index]));
        Ok(found)
    }
}

/// Appends a condition that the index can answer.
fn compare(dialect: &dyn Dialect, table: &Table, term: &Term, row: &Row, query: &mut Query) {
    let Term { sql, collate, prefix, .. } = term;
    let value = |column: usize, query: &mut Query| {
        let own = &table.columns[column];
        let (open, close) =
            own.cast.split_once('\0').filter(|_| table.flavor != Flavor::Sqlite).unwrap_or_default();
        dialect.bind(&own.kind, &row.values[column], query.push(open));
        query.push(close);
    };
    if *prefix > 0 {
        // A shorter value must be equal. A wildcard in a longer one only finds more rows.
        value(term.columns[0], query.push(&format!(" AND ({sql} = ")));
        value(term.columns[0], query.push(&format!(" OR {sql} LIKE CONCAT(REPLACE(RTRIM(LEFT(")));
        query.push(&format!(", {prefix})), '|', '||'), '%') ESCAPE '|')"));
        return;
    }
    let operator = term.operator.as_deref().unwrap_or("=");
    query.push(&format!(" AND {sql}{collate} {operator} (SELECT {sql} FROM (SELECT 0 AS rescind_none"));
    for column in &term.columns {
        value(*column, query.push(", "));
        query.push(" AS ").push(&table.columns[*column].sql);
    }
    query.push(") AS rescind_row)");
}
