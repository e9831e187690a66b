//! Runs the rewritten statement and gathers its images.
//!
//! RETURNING does not show what cascades do, so the rows that they may reach are locked first, and compared
//! afterwards. A run that sets off a cascade that was not foreseen is rolled back, and tells the next where to look.

use std::sync::Arc;

use super::rewrite::Rewriter;
use crate::{
    capture::{Change, Effect, Hints, Lookup, Statement, Watch},
    dialect::{Dialect, Form, Query, Result, Value, refusal},
    schema::{Site, Table, UPDATE},
    sql::{Flavor, Splice, Verb, Write},
    undo::own_table,
};

/// A table's witness, and its rows' images before and after.
type Images = (Value, Vec<[Value; 2]>);

pub(super) async fn capture(
    site: &mut Site<'_>,
    statement: &mut Statement<'_>,
) -> Result<Option<Vec<Change>>> {
    let mut tables = Vec::new();
    for write in statement.writes {
        let name = write.target().name().ok_or_else(|| refusal("it names no table"))?;
        // The statement itself returns the table's witness, which saves a trip.
        let table =
            if statement.hints.recheck { site.table(name, true).await? } else { site.cached(name).await? };
        match site.admit(&table, Effect::of(write, write.target(), &table).events, statement.undoable).await {
            Err(_) if !std::mem::replace(&mut statement.hints.recheck, true) => return Ok(None),
            admitted => admitted?,
        }
        tables.push(table);
    }
    let mut watch = Watch::default();
    let mut watching = !statement.hints.victims.is_empty();
    for (write, table) in statement.writes.iter().zip(&tables) {
        if let Some(sql) =
            (!table.children.is_empty()).then(|| victims_query(statement, write, table)).flatten()
        {
            let rows = site.images(table, Query::new(Form::Borrowed, sql)).await?;
            rows.iter().for_each(|row| watch.before(table, row.clone(), false));
            watch.descend(site, table, &Effect::deletion(), &rows).await?;
            watching = true;
        }
    }
    for (name, effect, keys) in &statement.hints.victims {
        let table = site.table(name, true).await?;
        let rows = Lookup::by_key(&table).read(site, keys).await?;
        rows.iter().for_each(|row| watch.before(&table, row.clone(), false));
        watch.descend(site, &table, effect, &rows).await?;
    }
    let mut changes = Vec::new();
    let images = run(site, statement, &tables).await?;
    for ((write, table), (witness, rows)) in statement.writes.iter().zip(&tables).zip(images) {
        if !rows.is_empty() && !super::Postgres.vouches(site, table, &witness).await? {
            statement.hints.recheck = true;
            return Ok(None);
        }
        let keeps_key =
            write.is_upsert() && !Effect::of(write, write.target(), table).touches(table.key_columns());
        for pair in rows {
            let [before, after] =
                pair.map(|image| (!image.bytes().is_empty()).then(|| site.dialect().row(table, vec![image])));
            let (before, after) = (before.transpose()?, after.transpose()?);
            // A trigger that drops an upsert's update leaves that old row aside, for the next row to find.
            let before = before.filter(|row| {
                !keeps_key || after.as_ref().is_some_and(|after| after.key(table) == row.key(table))
            });
            changes.push(Change::new(table, before, after));
        }
    }
    if find_victims(&changes, &watch, statement.hints) {
        return Ok(None);
    }
    if watching {
        add_cascades(site, watch, &mut changes).await?;
    }
    Ok(Some(changes))
}

/// Locks the rows of a DELETE that cascades, where they don't depend on chance or on another write.
fn victims_query(statement: &Statement<'_>, write: &Write, table: &Table) -> Option<String> {
    let (source, with) = (&statement.plan.source, statement.plan.safe_with(write)?);
    let deletes =
        write.verb == Verb::Delete || (write.verb == Verb::Merge && source.has(write.body, &["delete"]));
    // In a SELECT, a WITH entry hides the table of its name.
    let hidden = with.ctes.iter().any(|cte| cte.name == table.name.table);
    if !deletes || hidden || !Effect::deletion().cascades(table) || source.is_random(statement.plan.statement)
    {
        return None;
    }
    let (mut sql, alias) = (Splice::new(source), Flavor::Postgres.quote(&write.target().alias));
    sql.piece(with.span);
    sql.text("SELECT ").text(&super::Postgres.image(table, &alias)).text(" FROM").piece(write.table_list);
    let join = if write.verb == Verb::Merge { "JOIN" } else { "," };
    sql.text(if write.joined.is_empty() { "" } else { join }).piece(write.joined);
    sql.text(if write.filter.is_empty() { "" } else { "WHERE" }).piece(write.filter);
    sql.text(
        if table.rights & UPDATE == 0 { String::new() } else { format!("FOR UPDATE OF {alias}") }.as_str(),
    );
    sql.finish()
}

async fn run(site: &mut Site<'_>, statement: &Statement<'_>, tables: &[Arc<Table>]) -> Result<Vec<Images>> {
    let has_old = site.catalog.server_version.get().is_some_and(|version| *version >= 180_000);
    let rewriter = Rewriter { statement, tables, has_old };
    let only_counts = statement.writes.iter().any(|write| write.cte.is_none() && write.returning.is_none());
    if only_counts && tables.len() == 1 {
        let rows = site
            .wire
            .rows(Query { limits: site.limits, ..Query::new(Form::Counted, rewriter.returning_images()?) })
            .await?;
        let witness = rows.first().map(|row| row[2].clone()).unwrap_or_default();
        let pair = |mut row: Vec<Value>| [0, 1].map(|place| std::mem::take(&mut row[place]));
        return Ok(vec![(witness, rows.into_iter().map(pair).collect())]);
    }
    let sql = rewriter.stashing_images(&own_table(Flavor::Postgres, &site.catalog.options, "undo_log"))?;
    site.wire.run(Query::new(if only_counts { Form::Counted } else { Form::Answer }, sql)).await?;
    let most = site.limits.map_or(usize::MAX, |limits| limits.bytes.saturating_mul(3)).min(i32::MAX as usize);
    let stash = format!(
        "SELECT CASE WHEN octet_length(images) <= {most} THEN images END FROM current_setting('rescind.images') AS images"
    );
    let stash = site.wire.rows(Query::own(stash, [])).await?.concat().pop().unwrap_or_default();
    site.allow(0, if stash.is_null() { usize::MAX } else { 0 })?;
    let unhex = |text: &str| Value::Bytes(hex::decode(text).unwrap_or_default());
    let pair = |pair: &str| <[_; 2]>::from(pair.split_once(':').unwrap_or_default()).map(unhex);
    let text = stash.text();
    let lines: Vec<_> = text.lines().collect();
    Ok(lines
        .as_chunks()
        .0
        .iter()
        .map(|[witness, rows]| (unhex(witness), rows.split_whitespace().map(pair).collect()))
        .collect())
}

/// Notes the rows that set off a cascade that was not watched, and says whether there were any.
fn find_victims(changes: &[Change], watch: &Watch, hints: &mut Hints) -> bool {
    let mut found = false;
    for change in changes.iter().filter(|change| !change.table.children.is_empty()) {
        let (table, Some(before)) = (&change.table, &change.before) else { continue };
        let effect = if change.after.is_none() {
            Effect::deletion()
        } else {
            Effect { events: UPDATE, columns: change.changed() }
        };
        let key = before.key(table);
        if effect.cascades(table) && !watch.covers(table, &key, &effect) {
            found = true;
            match hints.victims.iter_mut().find(|(name, known, _)| *name == table.name && *known == effect) {
                Some((.., keys)) => keys.push(key),
                None => hints.victims.push((table.name.clone(), effect, vec![key])),
            }
        }
    }
    found
}

async fn add_cascades(site: &mut Site<'_>, mut watch: Watch, changes: &mut Vec<Change>) -> Result<()> {
    for Change { table, after, .. } in changes.iter() {
        after.iter().for_each(|row| watch.expect(table, row.key(table)));
    }
    watch.reread(site).await?;
    watch.chase(site).await?;
    // A cascade may have changed one of the statement's own rows again.
    for Change { table, after, .. } in changes.iter_mut() {
        *after = after.take().and_then(|row| watch.take(table, row.key(table)));
    }
    for Change { table, before, .. } in changes.iter() {
        before.iter().for_each(|row| drop(watch.take(table, row.key(table))));
    }
    changes.extend(watch.changes(true));
    Ok(())
}
