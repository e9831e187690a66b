//! UPDATE and DELETE: lock the rows that the filter picks, run the statement, and read them again.
//!
//! Counts then show whether it changed just those. If not, it is rolled back and run with more care: held to
//! the locked keys, and at last with the whole table watched.

use std::sync::Arc;

use super::one_row::OneRow;
use crate::{
    capture::{Change, Company, Effect, Key, Lookup, Named, Row, Statement, Target, Watch, targets},
    dialect::{Form, Query, Result, Value, refusal},
    schema::{Site, Table},
    sql::{CLOCK, Depends, Flavor::MySql, Origin, Source, Splice, Verb, Write, span},
};

/// After this many doubts, every row of the table is compared.
pub(super) const WHOLE_TABLE: u8 = 2;

pub(super) async fn capture(site: &mut Site<'_>, statement: &Statement<'_>) -> Result<Option<Vec<Change>>> {
    let (source, write, doubts) = (&statement.plan.source, &statement.writes[0], statement.hints.doubts);
    let is_set = |read: &str| {
        let mut sets = write.assignments.iter().flat_map(|one| one.value.all());
        sets.any(|at| source.is(at + 1, ":=") && source.token(at).eq_ignore_ascii_case(read))
    };
    if write.filter.all().map(|at| source.token(at)).any(|token| token.starts_with('@') && is_set(token)) {
        return Err(refusal(
            "its filter reads a variable that it sets as it goes; select the rows' keys first",
        ));
    }
    let mut targets = targets(site, write).await?;
    for Target { table, effect, item } in &mut targets {
        site.admit(table, effect.events, statement.undoable).await?;
        // An ORM sets the key to the value that it already has. If not, the row will be found missing.
        let of_one_row = Named::of(&write.pins, item, table).is_some_and(|named| named.at_most(1));
        if doubts == 0
            && of_one_row
            && !effect.cascades(table)
            && write.assignments.iter().all(|one| source.depends(one.value) == Depends::Nothing)
        {
            effect.columns.retain(|column| !table.key_columns().contains(column));
        }
    }
    if let Some(one) = OneRow::of(statement, &targets[0]) {
        return one.capture(site).await;
    }
    let victims = lock_victims(site, statement, &targets).await?;
    let (mut watch, mut whole) = (Watch::default(), Vec::new());
    for (target, rows) in targets.iter().zip(&victims) {
        let Target { table, effect, .. } = target;
        rows.iter().for_each(|row| watch.before(table, row.clone(), true));
        if effect.touches(table.key_columns()) && !rows.is_empty() {
            match new_keys(site, source, write, target, rows).await?.filter(|_| doubts < WHOLE_TABLE) {
                Some(keys) => {
                    Lookup::by_key(table)
                        .read(site, &keys)
                        .await?
                        .into_iter()
                        .for_each(|row| watch.before(table, row, true));
                    keys.into_iter().for_each(|key| watch.expect(table, key));
                }
                None => {
                    whole_table(site, table)
                        .await?
                        .into_iter()
                        .for_each(|row| watch.before(table, row, false));
                    whole.push(table);
                }
            }
        }
        watch.descend(site, table, effect, rows).await?;
    }
    // A row that is locked goes on matching such a filter, so an equal count means the same rows.
    let steady = !source.has(write.filter, &["select"])
        && !source.has(write.filter, CLOCK)
        && !source.is_random(write.filter);
    let cascades = targets.iter().any(|target| target.effect.cascades(&target.table));
    let unchanged = doubts == 0
        && steady
        && !cascades
        && write.tables.len() == 1
        && !write.skips
        && !source.has(write.tail, &["limit"]);
    let sql = if unchanged { source.original().into() } else { held_to_keys(statement, &targets, &victims)? };
    let reply = site.wire.run(Query::new(Form::Answer, sql).recurring(unchanged)).await?;
    if unchanged && reply.affected.max(reply.answered) != victims[0].len() as u64 {
        return Ok(None);
    }
    for table in whole {
        whole_table(site, table).await?.into_iter().for_each(|row| watch.after(table, row));
    }
    if unchanged && write.verb == Verb::Delete {
        return Ok(Some(watch.changes(false)));
    }
    watch.reread(site).await?;
    watch.chase(site).await?;
    let lost_rows =
        write.verb == Verb::Update && targets.iter().any(|target| watch.tally(&target.table).0 != 0);
    Ok((!lost_rows).then(|| watch.changes(false)))
}

pub(super) async fn whole_table(site: &mut Site<'_>, table: &Arc<Table>) -> Result<Vec<Row>> {
    let lookup = Lookup::by_key(table);
    let mut query = lookup.select(site.dialect());
    query.push(&format!(
        "TRUE LIMIT {}",
        site.limits.map_or(usize::MAX, |limits| limits.rows.saturating_add(1))
    ));
    lookup.finish(site, query).await.map_err(|error| match crate::Error::within(&error) {
        Some(_) => {
            let reason = "is too large to compare whole, and the keys that the statement gives its rows can't be foreseen";
            table.finding(reason, "work the keys out first, and bind them").refusal(Some(table))
        }
        None => error,
    })
}

/// MySQL, unlike MariaDB, fails to lock a join with a table function unless it is told which tables.
fn for_update(write: &Write) -> String {
    if write.tables.iter().all(|item| item.origin != Origin::Function) {
        return " FOR UPDATE".into();
    }
    let tables: Vec<_> = write.changeable().map(|item| MySql.quote(&item.alias)).collect();
    format!(" FOR UPDATE /*!80001 OF {} */", tables.join(", "))
}

fn misordered() -> sqlx::Error {
    refusal(
        "its placeholders can't be told apart from its filter's; put those of ORDER BY and LIMIT into the text",
    )
}

/// For each target, the rows that the statement will pick.
async fn lock_victims(
    site: &mut Site<'_>,
    statement: &Statement<'_>,
    targets: &[Target<'_>],
) -> Result<Vec<Vec<Row>>> {
    let (source, write) = (&statement.plan.source, &statement.writes[0]);
    let list = |Target { item, table, .. }: &Target<'_>| {
        let alias = MySql.quote(&item.alias);
        let key = table
            .key_columns()
            .iter()
            .map(|at| table.columns[*at].read.replace('\0', &format!("{alias}.{}", table.columns[*at].sql)));
        if write.tables.len() == 1 {
            site.dialect().image(table, &alias)
        } else {
            key.collect::<Vec<_>>().join(", ")
        }
    };
    // A write reads other tables as they are, not as the snapshot has them.
    let mut sql = Splice::new(source).locking_subqueries(!write.with.recursive);
    sql.piece(write.with.span).text("SELECT ").text(&targets.iter().map(list).collect::<Vec<_>>().join(", "));
    sql.text(" FROM").piece(write.table_list).text("WHERE").spend_until(write.filter.start);
    sql.naming_all(&write.with);
    if !write.filter.is_empty() {
        sql.text("AND (").piece(write.filter).text(")");
    }
    sql.spend_before(write.tail).piece(write.tail).text(&for_update(write));
    sql.text(if statement.hints.company == Company::LaterInGroup { " NOWAIT" } else { "" });
    let query = Query::new(Form::Borrowed, sql.finish().ok_or_else(misordered)?);
    if write.tables.len() == 1 {
        return Ok(vec![site.images(&targets[0].table, query).await?]);
    }
    let mut joined = site.wire.rows(Query { limits: site.limits, ..query }).await?;
    let mut victims = Vec::new();
    for Target { table, .. } in targets {
        let mut keys: Vec<Key> =
            joined.iter_mut().map(|cells| cells.drain(..table.key_columns().len()).collect()).collect();
        keys.sort_unstable();
        keys.dedup();
        victims.push(Lookup::by_key(table).read(site, &keys).await?);
    }
    Ok(victims)
}

/// A condition for these rows, with constants, since parameters can only follow the caller's.
fn among(target: &Target<'_>, rows: &[Row]) -> String {
    let columns = || target.table.key_columns().iter().map(|at| (*at, &target.table.columns[*at]));
    let names: Vec<_> =
        columns().map(|(_, column)| format!("{}.{}", MySql.quote(&target.item.alias), column.sql)).collect();
    // An outer join may give a target no row.
    let mut query = Query::new(Form::Script, format!("({} IS NULL", names[0]));
    for (index, row) in rows.iter().enumerate() {
        query.push(&if index == 0 { format!(" OR ({}) IN ((", names.join(", ")) } else { "), (".into() });
        for (part, (at, column)) in columns().enumerate() {
            super::values::bind(&column.kind, &row.values[at], query.push(if part > 0 { ", " } else { "" }));
        }
    }
    query.sql + if rows.is_empty() { ")" } else { ")))" }
}

fn held_to_keys(statement: &Statement<'_>, targets: &[Target<'_>], victims: &[Vec<Row>]) -> Result<String> {
    let (source, filter, all) =
        (&statement.plan.source, statement.writes[0].filter, statement.plan.statement);
    let mut sql = Splice::new(source);
    sql.piece(span(all.start, filter.start));
    match (filter.is_empty(), source.is_random(filter) && statement.writes[0].tables.len() == 1) {
        (true, _) => sql.text("WHERE TRUE"),
        // The dice have been thrown.
        (_, true) => sql.spend_until(filter.end),
        _ => sql.text("(").piece(filter).text(")"),
    };
    for (target, rows) in targets.iter().zip(victims) {
        sql.text(" AND ").text(&among(target, rows));
    }
    sql.piece(span(filter.end, all.end));
    sql.finish().ok_or_else(misordered)
}

/// The keys that the assignments should give these rows, if a query can tell.
async fn new_keys(
    site: &mut Site<'_>,
    source: &Source,
    write: &Write,
    target: &Target<'_>,
    rows: &[Row],
) -> Result<Option<Vec<Key>>> {
    let (table, alias) = (&target.table, MySql.quote(&target.item.alias));
    let assignment = |column: usize| {
        let sets = |one: &&crate::sql::Assignment| {
            Effect::assigned(one, write, target.item, table).any(|assigned| assigned == column)
        };
        write.assignments.iter().rfind(sets)
    };
    let mut parts: Vec<_> = table
        .key_columns()
        .iter()
        .enumerate()
        .map(|(part, at)| (part, &table.columns[*at], assignment(*at)))
        .collect();
    parts.sort_by_key(|(.., assignment)| assignment.map(|one| one.value.start));
    let mut sql = Splice::new(source);
    sql.piece(write.with.span).text("SELECT 0");
    for (_, column, assignment) in &parts {
        if column.generated
            || assignment
                .is_some_and(|one| source.is(one.value.start, "default") || source.is_random(one.value))
        {
            return Ok(None);
        }
        sql.text(", ");
        for (place, text) in column.read.replace('\0', &column.cast).split('\0').enumerate() {
            match assignment {
                Some(one) if place > 0 => sql.value(one.value),
                None if place > 0 => sql.text(&format!("{alias}.{}", column.sql)),
                _ => &mut sql,
            }
            .text(text);
        }
    }
    sql.text(" FROM").piece(write.table_list).text("WHERE").spend_until(write.filter.start);
    match write.filter.is_empty() || write.tables.len() == 1 {
        true => sql.text("AND").spend_rest(),
        false => sql.text("AND (").piece(write.filter).text(")"),
    };
    sql.naming_all(&write.with).text(" AND ").text(&among(target, rows)).text(&for_update(write));
    let Some(sql) = sql.finish() else { return Ok(None) };
    let key = |mut cells: Vec<Value>| {
        let mut key = vec![Value::Null; parts.len()];
        parts.iter().zip(cells.drain(1..)).for_each(|((part, ..), value)| key[*part] = value);
        key
    };
    Ok(Some(
        site.wire
            .rows(Query::new(Form::Borrowed, sql).recurring(false))
            .await?
            .into_iter()
            .map(key)
            .collect(),
    ))
}
