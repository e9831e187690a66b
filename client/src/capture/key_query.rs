//! The query for the keys of the rows that a SELECT locks, and the text that passes over some of those.

use std::sync::Arc;

use super::Hints;
use crate::{
    dialect::Value,
    schema::Table,
    sql::{Flavor, LockingSelect, Plan, Source, Span, Splice, span},
};

/// A table that a SELECT locks.
pub(super) struct Locked {
    /// Among the SELECT's tables.
    pub place: usize,
    pub table: Arc<Table>,
    /// Its key's entry, under its alias.
    pub entry_sql: String,
    /// It is as it was last seen, and the key query must bring its witness.
    pub unchecked: bool,
}

/// Text to put before a token. Those at one token go in the order of the number between.
pub(super) type Edit = (usize, u8, String);

/// Writes the piece with the edits that fall in it or at its end.
fn amend(sql: &mut Splice<'_>, piece: Span, mut edits: Vec<Edit>) {
    edits.retain(|edit| piece.start < edit.0 && edit.0 <= piece.end);
    edits.sort_by_key(|edit| (edit.0, edit.1));
    edits.dedup();
    let mut written = piece.start;
    for (at, _, text) in edits {
        sql.piece(span(std::mem::replace(&mut written, at), at)).text(&text);
    }
    sql.piece(span(written, piece.end));
}

/// Makes a filter one that more conditions can follow.
fn enclose(filter: Span) -> Vec<Edit> {
    match filter.is_empty() {
        true => vec![(filter.end, 1, "WHERE TRUE".into())],
        false => vec![(filter.start, 0, "(".into()), (filter.end, 1, ")".into())],
    }
}

/// Keeps the SELECT from the rows of this table that SKIP LOCKED must pass over.
pub(super) fn skipping(select: &LockingSelect, locked: &Locked, hints: &Hints) -> Vec<Edit> {
    let Locked { place, table, entry_sql, .. } = locked;
    let literal = |entry: &Value| match (table.flavor, entry.bytes().try_into()) {
        (Flavor::Postgres, Ok(bytes)) => format!("'{}'", i64::from_be_bytes(bytes)),
        _ => format!("x'{}'", hex::encode(entry.bytes())),
    };
    let skipped = hints.skipped.iter().filter(|(of, _)| of == entry_sql && select.skip_locked);
    let skipped: Vec<_> = skipped.map(|(_, entry)| literal(entry)).collect();
    if skipped.is_empty() {
        return Vec::new();
    }
    let filter = select.tables[*place].home.filter;
    let condition = format!(" AND ({entry_sql} IN ({})) IS NOT TRUE", skipped.join(", "));
    [enclose(filter), vec![(filter.end, 2, condition)]].concat()
}

pub(super) fn amended(plan: &Plan, edits: Vec<Edit>) -> Option<String> {
    let mut sql = Splice::new(&plan.source);
    amend(&mut sql, plan.statement, edits);
    sql.finish()
}

/// Its last columns are, for each table, any witness, the first column of the key and the key's entry.
pub(super) fn key_query(
    source: &Source,
    locking: &LockingSelect,
    tables: &[Locked],
    mut edits: Vec<Edit>,
) -> Option<String> {
    let LockingSelect { select, clause, around, .. } = locking;
    let mut sql = Splice::new(source);
    let tail = if select.groups { span(clause.start, clause.start) } else { select.tail };
    // ORDER BY may name the select list's columns. Otherwise it is left out, with its side effects.
    let ending = span(tail.start, clause.end);
    let lists = !select.groups && source.has(ending, &["order"]);
    let first = around.as_ref().map(|around| around.from[0].start).or(lists.then_some(select.list.start));
    let entries = write_with(&mut sql, source, locking, first);
    // Nothing after a LIMIT could use up the placeholders that follow it.
    let wraps = around.is_some() || (sql.counts(ending) && sql.counts(span(ending.end, usize::MAX)));
    if wraps {
        sql.text("SELECT rescind_keys.* FROM ");
        for from in around.iter().flat_map(|around| around.from).filter(|from| !from.is_empty()) {
            sql.piece(from).text(",");
        }
        sql.text(if around.is_some() { " LATERAL (" } else { "(" });
    }
    sql.text("SELECT");
    if lists {
        sql.piece(select.list).text(",");
    }
    sql.spend_until(select.list.end).text("AS rescind_spent");
    for locked in tables {
        if locked.unchecked {
            sql.text(", ").text(&locked.table.witness_sql);
        }
        sql.text(&pass_out(source, locking, locked, &mut edits));
    }
    edits.extend(enclose(select.filter));
    amend(sql.text(" FROM"), span(select.from.start, select.filter.end), edits);
    sql.naming(entries);

    match wraps || sql.counts(ending) {
        true => sql.text(" AND").spend_until(tail.start),
        false => sql.text(" AND").spend_rest(),
    };
    sql.piece(tail).piece(*clause);
    if wraps {
        sql.text(") AS rescind_keys WHERE");
        for term in around.iter().flat_map(|around| &around.terms) {
            sql.spend_until(term.start).text("AND (").piece(*term).text(") AND");
        }
        sql.spend_rest();
    }
    sql.finish()
}

/// Writes the WITH list, with entries that use up the placeholders in its gaps and up to `first`. Returns their names.
fn write_with(
    sql: &mut Splice<'_>,
    source: &Source,
    locking: &LockingSelect,
    first: Option<usize>,
) -> Vec<String> {
    let mut names = Vec::new();
    let mut opening = if locking.recursive { "WITH RECURSIVE" } else { "WITH" };
    for entry in locking.with.iter().copied().chain(first.map(|at| span(at, at))) {
        if sql.owes(entry.start) {
            sql.text(std::mem::replace(&mut opening, ","));
            let name = format!("rescind_before{}", entry.start);
            sql.text(&format!(" {name} AS (SELECT")).spend_until(entry.start).text("AS spent) ");
            names.push(name);
        }
        if !entry.is_empty() {
            sql.text(std::mem::replace(&mut opening, ",")).piece(entry);
            names.push(source.token(entry.start).into());
        }
    }
    names
}

/// Adds the table's key to each subquery on the way out, and returns what the outermost list needs.
fn pass_out(source: &Source, locking: &LockingSelect, locked: &Locked, edits: &mut Vec<Edit>) -> String {
    let (Locked { place, table, entry_sql, .. }, own) = (locked, &locking.tables[locked.place]);
    let first = &table.columns[table.key_columns()[0]];
    let column = format!("{}.{}", table.flavor.quote(&own.item.alias), first.sql);
    let mut values = [first.read.replace('\0', &column), entry_sql.clone()];
    let mut list = |depth: usize| {
        let names = ["key", "entry"].map(|what| format!("rescind_{what}{place}_{depth}"));
        let [key, entry] = std::mem::replace(&mut values, names.clone());
        format!(", {key} AS {}, {entry} AS {}", names[0], names[1])
    };
    edits.extend(own.exits.iter().enumerate().map(|(depth, at)| (*at, 0, list(depth))));
    edits.extend(own.relock.map(|lock| (own.home.tail.end, 3, format!(" {}", source.text(lock)))));
    list(own.exits.len())
}
