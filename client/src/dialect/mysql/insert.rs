//! INSERT and REPLACE: work out the new rows' unique values, and look under those before and after.
//!
//! The table must then have grown by just what the statement's counts say. If not, it is rolled back and run
//! with more care.

use std::{collections::HashSet, sync::Arc};

use super::{
    capture::{WHOLE_TABLE, whole_table},
    one_row::OneRow,
};
use crate::{
    capture::{Cell, Change, Key, Lookup, Prediction, Row, Statement, Target, Watch, targets},
    dialect::{Form, Query, Reply, Result, Value, database_error, has_code},
    schema::{INSERT, Site, Table},
    sql::{Depends, Flavor::MySql, Rows, Source, Splice, Write, span},
};

struct Insert<'a> {
    statement: &'a Statement<'a>,
    source: &'a Source,
    write: &'a Write,
    table: &'a Arc<Table>,
    /// It may meet an existing row, and go on.
    meets: bool,
    auto_increment: Option<usize>,
}

pub(super) async fn capture(site: &mut Site<'_>, statement: &Statement<'_>) -> Result<Option<Vec<Change>>> {
    let (source, write, doubts) = (&statement.plan.source, &statement.writes[0], statement.hints.doubts);
    if write.is_upsert() {
        site.wire.owe("SET @rescind_old = NULL, @rescind_met = 0");
    }
    let target = &targets(site, write).await?.remove(0);
    let Target { table, effect, .. } = target;
    site.admit(table, effect.events, statement.undoable).await?;
    if let Some(one) = OneRow::of(statement, target) {
        return one.capture(site).await;
    }
    let meets = write.skips || write.replaces || write.is_upsert();
    let auto_increment = table.columns.iter().position(|column| column.auto_increment);
    let insert = Insert { statement, source, write, table, meets, auto_increment };
    let simple = doubts == 0 && !meets && write.returning.is_none() && matches!(write.rows, Rows::Values(_));
    if simple && auto_increment.is_some_and(|column| !Prediction::listed(write, table).contains(&column)) {
        return insert.with_generated_keys(site).await;
    }
    let (prediction, rows) = insert.predict(site, doubts > 0).await?;
    let foreseen = rows.as_deref().unwrap_or_default();
    let generates = |row: &Row| {
        auto_increment.is_some_and(|at| {
            prediction.knows(&[at]) && row.values[at].int() == 0 && row.values[at].bytes().len() < 2
        })
    };
    if simple
        && prediction.depends == Depends::Nothing
        && !foreseen.is_empty()
        && foreseen.iter().all(generates)
    {
        return insert.with_generated_keys(site).await;
    }

    // The values to look under, for each unique index that allows it.
    let (mut searches, mut blind, mut findable) = (Vec::new(), false, vec![false; foreseen.len()]);
    for (index, entry) in table
        .entries
        .iter()
        .enumerate()
        .filter(|(index, entry)| entry.is_unique() && (meets || table.key == Some(*index)))
    {
        let searchable = prediction.knows(&entry.columns);
        // LIKE, which searches under a prefix, does not always agree with the collation.
        blind |= !searchable || (meets && entry.index.terms.iter().any(|term| term.prefix > 0));
        let generated = auto_increment.is_some_and(|column| entry.columns.contains(&column));
        let named = foreseen
            .iter()
            .enumerate()
            .filter(|(_, row)| searchable && row.entries[index].is_some() && !(generated && generates(row)));
        searches.push((index, named.map(|(place, row)| (findable[place] = true, row).1).collect()));
    }
    let by_range = auto_increment.filter(|_| rows.is_none() || findable.contains(&false));
    let lost =
        rows.is_none() || foreseen.iter().zip(&findable).any(|(row, findable)| !findable && !generates(row));
    let lost = lost
        && (meets || auto_increment.is_none_or(|column| Prediction::listed(write, table).contains(&column)));
    let whole = doubts >= WHOLE_TABLE || lost || (blind && write.replaces);

    let mut watch = Watch::default();
    // A locking read of an absent value locks its gap, and two inserts into one gap would then deadlock.
    let locking = doubts > 0 || write.replaces;
    let mut met = Vec::new();
    // A key that was foreseen wrongly may be another row's.
    let unsure = doubts > 0 || table.key_columns().iter().any(|column| table.is_set(*column, INSERT));
    if meets || unsure || prediction.depends == Depends::OnTables {
        met = insert.search(site, &searches, locking).await?;
        if !locking {
            met = Lookup::by_key(table)
                .read(site, &met.iter().map(|row| row.key(table)).collect::<Vec<_>>())
                .await?;
        }
        met.iter().for_each(|row| watch.before(table, row.clone(), meets));
    }
    if whole {
        site.wire.prepare(source.original()).await?;
        met = whole_table(site, table).await?;
        met.iter().for_each(|row| watch.before(table, row.clone(), false));
    }
    watch.descend(site, table, effect, &met).await?;
    let floor = match by_range.filter(|_| !whole) {
        Some(column) => Some((column, insert.highest(site, column).await?)),
        None => None,
    };
    let (reply, updates) = insert.run(site, &prediction, foreseen).await?;

    let mut found = if whole {
        whole_table(site, table).await?
    } else {
        insert.search(site, &searches, locking || !meets).await?
    };
    let present: HashSet<_> = found
        .iter()
        .chain(met.iter().filter(|_| write.is_upsert()))
        .flat_map(|row| row.unique_entries(table))
        .collect();
    if whole || locking || !meets {
        std::mem::take(&mut found).into_iter().for_each(|row| watch.after(table, row));
    }
    if let Some((column, floor)) = floor {
        found.extend(insert.above(site, column, &floor).await?);
    }
    // A plain read shows our own rows, but others' only as the snapshot has them.
    found.iter().for_each(|row| watch.expect(table, row.key(table)));
    watch.reread(site).await?;
    watch.chase(site).await?;

    let ((growth, altered), count, affected) =
        (watch.tally(table), foreseen.len() as i64, reply.affected as i64);
    // A value that was foreseen wrongly is found neither before nor after.
    let is_present = |row: &Row| row.unique_entries(table).any(|entry| present.contains(&entry));
    let all_present = foreseen.iter().zip(&findable).all(|(row, findable)| !findable || is_present(row));
    let accounted = if write.replaces {
        // Replacing a row with its equal counts as a plain insert, and RETURNING hides the count.
        whole || (all_present && growth <= 2 * count - affected)
    } else if write.is_upsert() {
        // A row that is met twice may change twice.
        let repeats =
            count > growth + met.iter().map(|row| row.key(table)).collect::<HashSet<_>>().len() as i64;
        let uncounted = !blind && all_present && (repeats || write.returning.is_some());
        (whole && rows.is_none())
            || (growth == count - updates && (whole || altered == affected - count || uncounted))
    } else {
        growth == affected.max(reply.answered as i64)
    };
    Ok(accounted.then(|| watch.changes(false)))
}

impl Insert<'_> {
    /// The rows that have these rows' values under the entries of these numbers.
    async fn search(
        &self,
        site: &mut Site<'_>,
        searches: &[(usize, Vec<&Row>)],
        locking: bool,
    ) -> Result<Vec<Row>> {
        let (table, mut found) = (&**self.table, Vec::new());
        for (index, rows) in searches {
            let keys = || rows.iter().map(|row| row.key(table)).collect::<Vec<_>>();
            found.extend(match self.meets {
                true => site.in_the_way(table, *index, rows, locking).await?,
                false => Lookup::by_key(table).locking(locking).read(site, &keys()).await?,
            });
        }
        Ok(found)
    }

    /// One statement's generated keys are consecutive, if it has a list of rows and gives none a key.
    async fn with_generated_keys(&self, site: &mut Site<'_>) -> Result<Option<Vec<Change>>> {
        let reply = site.wire.run(Query::new(Form::Answer, self.source.original())).await?;
        site.allow(reply.affected as usize, 0)?;
        let step = match reply.affected {
            0 | 1 => 1,
            _ => site.wire.script("SELECT @@auto_increment_increment").await?[0][0].int() as u64,
        };
        let keys: Vec<Key> = (0..reply.affected)
            .map(|row| vec![Value::Bytes((reply.generated + row * step).to_string().into())])
            .collect();
        let rows = Lookup::by(self.table, self.auto_increment.as_slice()).read(site, &keys).await?;
        Ok((rows.len() == keys.len())
            .then(|| rows.into_iter().map(|row| Change::new(self.table, None, Some(row))).collect()))
    }

    /// The new rows' unique values, or `None` where a query can't tell.
    async fn predict(&self, site: &mut Site<'_>, locking: bool) -> Result<(Prediction, Option<Vec<Row>>)> {
        let table = &**self.table;
        let unique = table
            .entries
            .iter()
            .filter(|entry| self.meets && entry.is_unique())
            .flat_map(|entry| &entry.columns);
        let wanted =
            table.with_inputs(unique.chain(table.key_columns()).chain(&self.auto_increment).copied());
        let wanted = |column: usize| wanted.contains(&column);
        let (most, random) = match self.write.rows {
            Rows::Query(query) => (Depends::OnTables, self.source.is_random(query)),
            _ => (Depends::OnChance, false),
        };
        let prediction = Prediction::of_insert(self.source, self.write, table, &wanted, most);
        if random {
            return Ok((prediction, None));
        }
        let suffix = if locking { " LOCK IN SHARE MODE" } else { "" };
        let rows = match prediction.evaluate(site, self.source, &self.write.with, table, suffix).await {
            Err(error) if database_error(&error).is_some() && !has_code(&error, &["40001", "HY000"]) => None,
            rows => rows?,
        };
        Ok((prediction, rows))
    }

    /// As the transaction's snapshot has it. Any row above it that the snapshot shows later is our own.
    async fn highest(&self, site: &mut Site<'_>, column: usize) -> Result<Value> {
        let sql = format!(
            "SELECT CAST(IFNULL(MAX({}), 0) + 0 AS BINARY) FROM {}",
            self.table.columns[column].sql, self.table.sql
        );
        Ok(site.wire.rows(Query::own(sql, [])).await?.concat().pop().unwrap_or_default())
    }

    async fn above(&self, site: &mut Site<'_>, column: usize, floor: &Value) -> Result<Vec<Row>> {
        let lookup = Lookup::by(self.table, &[column]).locking(false);
        let (mut query, column) = (lookup.select(site.dialect()), &self.table.columns[column]);
        super::values::bind(&column.kind, floor, query.push("t.").push(&column.sql).push(" > "));
        lookup.finish(site, query).await
    }

    /// Runs the statement, and tells how many of its rows took an upsert's UPDATE.
    async fn run(&self, site: &mut Site<'_>, prediction: &Prediction, rows: &[Row]) -> Result<(Reply, i64)> {
        let (all, mut sql) = (self.statement.plan.statement, Splice::new(self.source));
        let fixes = prediction.depends == Depends::OnChance && !rows.is_empty();
        let mut written = if fixes { self.fix_chance(&mut sql, prediction, rows) } else { all.start };
        if let Some((first, last)) = self.write.assignments.first().zip(self.write.assignments.last()) {
            // The affected count does not tell an insert from an update that changes nothing.
            let set = first.columns.first().map_or("", |one| &one.column);
            let own = format!("{}.{}", MySql.quote(&self.table.name.table), MySql.quote(set));
            let counted = "IF((@rescind_met := @rescind_met + 1) > 0,";
            // The query may read the same table, which makes the column's name ambiguous.
            if matches!(self.write.rows, Rows::Query(_)) && !self.source.is(first.value.start, "default") {
                sql.piece(span(std::mem::replace(&mut written, first.value.end), first.value.start));
                sql.text(counted).piece(first.value).text(", NULL)");
            } else if self.table.column(set).is_some_and(|at| self.table.columns[at].blob) {
                // By then nothing reads its VALUES(column).
                sql.piece(span(std::mem::replace(&mut written, last.whole.end), last.whole.end));
                sql.text(&format!(", {own} = {counted} {own}, {own})"));
            } else {
                sql.piece(span(std::mem::replace(&mut written, first.whole.start), first.whole.start));
                sql.text(&format!("{own} = {counted} {own}, {own}),"));
            }
        }
        sql.piece(span(written, all.end));
        let text =
            sql.finish().filter(|_| written > all.start).unwrap_or_else(|| self.source.original().into());
        let reply = site.wire.run(Query::new(Form::Answer, text).recurring(!fixes)).await?;
        let updates = if self.write.is_upsert() {
            site.wire.script("SELECT @rescind_met").await?[0][0].int()
        } else {
            0
        };
        Ok((reply, updates))
    }

    /// Writes the rows with each value such as `UUID()` replaced by what it gave. Returns the token reached.
    fn fix_chance(&self, sql: &mut Splice<'_>, prediction: &Prediction, rows: &[Row]) -> usize {
        let (source, write, table) = (self.source, self.write, &**self.table);
        let (Rows::Values(tuples), listed) = (&write.rows, Prediction::listed(write, table)) else {
            return 0;
        };
        let by_chance = |row: usize, column: &usize| {
            let cell = prediction
                .columns
                .iter()
                .position(|known| known == column)
                .map(|place| &prediction.rows[row][place]);
            cell.is_some_and(|cell| match cell {
                Cell::Written(span) => source.depends(*span) == Depends::OnChance,
                Cell::Sql(_) => table.default_depends(*column) == Depends::OnChance,
            })
        };
        let constant = |row: usize, column: usize| {
            let mut query = Query::new(Form::Script, "");
            super::values::bind(&table.columns[column].kind, &rows[row].values[column], &mut query);
            query.sql
        };
        let added: Vec<_> = prediction
            .columns
            .iter()
            .copied()
            .filter(|column| !listed.contains(column) && by_chance(0, column))
            .collect();
        let assigns = source.is(write.column_list.end, "set");
        sql.piece(span(self.statement.plan.statement.start, write.column_list.start));
        if !assigns {
            let names: Vec<_> =
                listed.iter().chain(&added).map(|column| table.columns[*column].sql.as_str()).collect();
            sql.text("(").text(&names.join(", ")).text(")");
        }
        let mut written = write.column_list.end;
        for (row, tuple) in tuples.iter().enumerate() {
            for (cell, column) in tuple.cells.iter().zip(&listed).filter(|(_, column)| by_chance(row, column))
            {
                sql.piece(span(std::mem::replace(&mut written, cell.end), cell.start))
                    .instead_of(*cell, &constant(row, *column));
            }
            sql.piece(span(std::mem::replace(&mut written, tuple.end), tuple.end));
            for (place, column) in added.iter().enumerate() {
                sql.text(if place + tuple.cells.len() > 0 { ", " } else { "" });
                sql.text(&if assigns { format!("{} = ", table.columns[*column].sql) } else { String::new() })
                    .text(&constant(row, *column));
            }
        }
        written
    }
}
