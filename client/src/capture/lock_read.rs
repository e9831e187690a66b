//! A locking read: the same SELECT with keys for a select list tells which rows it locks.

use std::{collections::HashSet, sync::Arc};

use rescind_proto::{LockMode, LockSet};

use super::{
    Hints, Miss, Prediction, entry_hash,
    locks::{Locks, row_lock},
};
use crate::{
    dialect::{Form, Query, Result, Value, has_code, refusal},
    schema::{Site, Table},
    sql::{Flavor, FromItem, LockingSelect, Origin, Plan, Span, Splice, span},
};

pub(crate) struct LockingRead<'a> {
    plan: &'a Plan,
    selects: Vec<(&'a LockingSelect, Vec<Locked<'a>>)>,
}

struct Locked<'a> {
    item: &'a FromItem,
    table: Arc<Table>,
    /// Its key's entry, under its alias.
    entry_sql: String,
}

/// The rows that a locking read has locked in the database.
pub(crate) struct Claim {
    pub locks: Vec<LockSet>,
    /// Each row's lock, and the entry by which to pass over the row.
    rows: Vec<(u64, String, Value)>,
}

impl Claim {
    pub fn covers(&self, other: &Self) -> bool {
        let held: HashSet<_> = self.rows.iter().map(|row| row.0).collect();
        other.rows.iter().all(|row| held.contains(&row.0))
    }

    pub fn skip(self, blocked: &[u64], hints: &mut Hints) {
        let blocked: HashSet<_> = blocked.iter().collect();
        hints
            .skipped
            .extend(self.rows.into_iter().filter(|row| blocked.contains(&row.0)).map(|row| (row.1, row.2)));
    }
}

impl<'a> LockingRead<'a> {
    pub async fn new(site: &mut Site<'_>, plan: &'a Plan, selects: &'a [LockingSelect]) -> Result<Self> {
        let mut read = Self { plan, selects: Vec::new() };
        for select in selects {
            let mut tables = Vec::new();
            for item in &select.tables {
                let name = match &item.origin {
                    Origin::Table(name) => name,
                    // MySQL locks them only if it merges the subquery, so it is fine to join one.
                    Origin::Subquery
                        if plan.source.flavor == Flavor::Postgres
                            || (select.table_count == 1 && selects.len() == 1) =>
                    {
                        return Err(refusal(
                            "it locks the rows of a subquery; put the locking clause inside that",
                        ));
                    }
                    _ => continue,
                };
                let table = site.table(name, false).await?;
                if let Some(opaque) = &table.opaque {
                    return Err(opaque.refusal(Some(&table)));
                }
                let alias = table.flavor.quote(&item.alias);
                // No write through Rescind can leave a row undecided in a table with no key.
                let entry_sql = table.key.map(|key| table.entries[key].sql_for(&alias));
                tables.extend(entry_sql.map(|entry_sql| Locked { item, table, entry_sql }));
            }
            read.selects.extend((!tables.is_empty()).then_some((select, tables)));
        }
        Ok(read)
    }

    pub fn any(&self, test: fn(&LockingSelect) -> bool) -> bool {
        self.selects.iter().any(|(select, _)| test(select))
    }

    /// Whether no other rows than those claimed could come to match.
    pub fn is_settled(&self, claim: &Claim) -> bool {
        let [(select, tables)] = &self.selects[..] else { return self.selects.is_empty() };
        let named = Prediction::of_pins(&select.pins, &tables[0].item.alias, &tables[0].table);
        select.table_count == 1 && named.is_some_and(|named| named.count() == Some(claim.rows.len()))
    }

    pub fn misses(&self, claim: &Claim) -> Vec<Miss<'a>> {
        let miss = |select: &LockingSelect, Locked { item, table, entry_sql }: &Locked<'_>| {
            let matched =
                claim.rows.iter().filter(|row| row.1 == *entry_sql).filter_map(|row| entry_hash(&row.2));
            Miss::of_read(&self.plan.source, &select.pins, item, table, matched.collect())
        };
        let selects = self.selects.iter().filter(|(select, _)| !select.skip_locked);
        selects
            .flat_map(|(select, tables)| tables.iter().filter_map(move |locked| miss(select, locked)))
            .collect()
    }

    pub async fn claim(&self, site: &mut Site<'_>, hints: &Hints) -> Result<Claim> {
        let (mut locks, mut rows) = (Locks::new(site.dialect()), Vec::new());
        for (select, tables) in &self.selects {
            let sql = self
                .key_query(select, tables, hints)
                .ok_or_else(|| refusal("its locked rows can't be told; simplify it"))?;
            let query = Query { limits: site.limits, ..Query::new(Form::Borrowed, sql) };
            let mode = if select.shared { LockMode::Shared } else { LockMode::Exclusive };
            let found = site.wire.rows(query.recurring(hints.skipped.is_empty())).await.map_err(|error| {
                match select.nested && has_code(&error, &["42P01", "42703", "42S22"]) {
                    true => refusal(format!("its locking subquery can't run by itself ({error}); lock those rows in a statement of their own")),
                    false => error,
                }
            });
            for mut cells in found? {
                for Locked { table, entry_sql, .. } in tables.iter().rev() {
                    let (entry, first) = (cells.pop().unwrap_or_default(), cells.pop().unwrap_or_default());
                    let Some(key) = entry_hash(&entry).map(|hash| row_lock(table, hash)) else { continue };
                    let column = &table.columns[table.key_columns()[0]];
                    locks.add(&table.label, mode, key, || {
                        format!("{}={}", column.name, site.dialect().show(&column.kind, &first))
                    });
                    rows.push((key, entry_sql.clone(), entry));
                }
            }
        }
        Ok(Claim { locks: locks.sets, rows })
    }

    /// The caller's statement without the rows that are to be passed over, if there are any.
    pub fn without_skipped(&self, hints: &Hints) -> Option<String> {
        let source = &self.plan.source;
        let mut sql = Splice::new(source);
        let mut selects: Vec<_> = self.selects.iter().filter(|_| !hints.skipped.is_empty()).collect();
        selects.sort_by_key(|(select, _)| select.filter.start);
        let mut written = 0;
        for (select, tables) in selects {
            if select.from.end >= written {
                sql.piece(span(written, select.from.end));
                filter(&mut sql, select, tables, hints);
                written = select.filter.end;
            }
        }
        sql.piece(span(written, self.plan.statement.end));
        sql.finish().filter(|_| written > 0)
    }

    fn key_query(&self, select: &LockingSelect, tables: &[Locked<'_>], hints: &Hints) -> Option<String> {
        let source = &self.plan.source;
        let mut sql = Splice::new(source);
        sql.piece(select.with).text("SELECT");
        // ORDER BY may name the select list's columns. Otherwise it is left out, with its side effects.
        if !select.groups && source.has(select.tail, &["order"]) {
            sql.piece(select.list);
        } else {
            sql.spend_until(select.list.end);
        }
        for Locked { item, table, entry_sql } in tables {
            let first = &table.columns[table.key_columns()[0]];
            let column = format!("{}.{}", table.flavor.quote(&item.alias), first.sql);
            sql.text(", ")
                .text(&first.read.replace('\0', &column))
                .text(" AS rescind_key, ")
                .text(entry_sql)
                .text(" AS rescind_entry");
        }
        sql.text(" FROM").piece(select.from);
        filter(&mut sql, select, tables, hints);
        let tail = if select.groups { Span::default() } else { select.tail };
        sql.spend_before(tail).piece(tail).piece(select.clause);
        sql.finish()
    }
}

fn filter(sql: &mut Splice<'_>, select: &LockingSelect, tables: &[Locked<'_>], hints: &Hints) {
    match select.filter.is_empty() {
        true => sql.text(" WHERE TRUE"),
        false => sql.text(" WHERE (").piece(select.filter).text(")"),
    };
    for Locked { table, entry_sql, .. } in tables {
        let literal = |entry: &Value| match (table.flavor, entry.bytes().try_into()) {
            (Flavor::Postgres, Ok(bytes)) => format!("'{}'", i64::from_be_bytes(bytes)),
            _ => format!("x'{}'", hex::encode(entry.bytes())),
        };
        let skipped: Vec<_> =
            hints.skipped.iter().filter(|(of, _)| of == entry_sql).map(|(_, entry)| literal(entry)).collect();
        if !skipped.is_empty() {
            sql.text(&format!(" AND ({entry_sql} IN ({})) IS NOT TRUE", skipped.join(", ")));
        }
    }
}
