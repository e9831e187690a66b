//! Runs the statement unchanged, between creating the triggers that watch it and dropping them.
//!
//! They log the row under each key that is about to change, and each key that is about to appear. Nothing
//! stays on the connection, which the unprotected pool shares.

use std::sync::Arc;

use crate::{
    capture::{Change, Effect, Row, Statement, Watch, targets},
    dialect::{Dialect, Form, Query, Result, Value, breaks_constraint, refusal},
    schema::{DELETE, INSERT, Site, Table, UPDATE},
};

pub(super) async fn capture(site: &mut Site<'_>, statement: &Statement<'_>) -> Result<Vec<Change>> {
    let write = &statement.writes[0];
    let target = targets(site, write).await?.remove(0);
    site.admit(&target.table, target.effect.events, statement.undoable).await?;
    let mut tables: Vec<(Arc<Table>, Effect)> = Vec::new();
    for (table, effect) in site.reach(target.table, target.effect).await? {
        match tables.iter_mut().find(|(known, _)| known.name == table.name) {
            Some((_, known)) => {
                known.events |= effect.events;
                known.columns.extend(effect.columns);
            }
            None => tables.push((table, effect)),
        }
    }
    let width = tables.iter().map(|(table, _)| table.columns.len() + table.entries.len()).max().unwrap_or(0);
    let mut create = format!("CREATE TEMP TABLE rescind_seen ({});", log_columns(width));
    let mut drop = String::from("DROP TABLE rescind_seen;");
    for (index, (table, effect)) in tables.iter().enumerate() {
        for (place, (when, body)) in triggers(index, table, effect).into_iter().enumerate() {
            create += &format!(
                "CREATE TEMP TRIGGER rescind_{index}_{place} {when} ON main.{} BEGIN {body} END;",
                table.sql
            );
            drop += &format!("DROP TRIGGER rescind_{index}_{place};");
        }
    }
    site.wire.script(create).await?;
    if let Err(error) = site.wire.run(Query::new(Form::Answer, statement.plan.source.original())).await {
        let kept = breaks_constraint(&error) && site.wire.script("SELECT changes()").await?[0][0].int() > 0;
        let why = format!("it failed under FAIL, which would keep its earlier rows ({error}); use ABORT");
        return Err(if kept { refusal(why) } else { error });
    }
    // A row can be logged as met, as changed, and by its new key.
    let most = site.limits.map_or(usize::MAX, |limits| limits.rows).min(u32::MAX as usize) * 4;
    let limits = site.limits.map(|limits| crate::Limits { rows: usize::MAX, ..limits });
    let log = site
        .wire
        .rows(Query {
            limits,
            ..Query::new(
                Form::Script,
                format!("SELECT * FROM rescind_seen ORDER BY rowid LIMIT {most} + 1; {drop}"),
            )
        })
        .await?;
    site.allow(if log.len() > most { usize::MAX } else { 0 }, 0)?;

    let mut watch = Watch::default();
    for mut cells in log {
        let (table, effect) = &tables[cells[0].int() as usize];
        let exists = cells[1].int() == 1;
        cells.drain(..2);
        if table.key.is_none() {
            site.admit(table, effect.events, false).await?;
        }
        cells.truncate(if exists {
            table.columns.len() + table.entries.len()
        } else {
            table.key_columns().len()
        });
        let row = exists.then(|| Row::new(table, std::mem::take(&mut cells))).transpose()?;
        if row
            .as_ref()
            .map_or(cells.iter().any(Value::is_null), |row| row.key(table).iter().any(Value::is_null))
        {
            return Err(table
                .finding("has a row with NULL in its key", "declare the key's columns NOT NULL")
                .refusal(Some(table)));
        }
        match row {
            Some(row) => watch.before(table, row, true),
            None => watch.expect(table, cells),
        }
    }
    watch.reread(site).await?;
    Ok(watch.changes(false))
}

fn log_columns(width: usize) -> String {
    (0..width).fold("source, existed".into(), |list, place| format!("{list}, c{place}"))
}

/// Temporary triggers fire before the schema's own, so the first word on each key is the true one.
fn triggers(index: usize, table: &Table, effect: &Effect) -> Vec<(&'static str, String)> {
    if table.key.is_none() {
        let noticed = format!("INSERT INTO rescind_seen (source, existed) VALUES ({index}, 0);");
        return vec![("BEFORE UPDATE", noticed.clone()), ("BEFORE DELETE", noticed)];
    }
    let (into, image) =
        (log_columns(table.columns.len() + table.entries.len()), super::Sqlite.image(table, "t"));
    let log_rows = |condition: &str| {
        format!(
            "INSERT INTO rescind_seen ({into}) SELECT {index}, 1, {image} FROM main.{} AS t WHERE {condition};",
            table.sql
        )
    };
    let key = || table.key_columns().iter().map(|column| &table.columns[*column].sql);
    let old = log_rows(
        &key().map(|column| format!("t.{column} IS OLD.{column}")).collect::<Vec<_>>().join(" AND "),
    );
    let new_key: String = key().map(|column| format!(", NEW.{column}")).collect();
    let new =
        format!("INSERT INTO rescind_seen ({}) VALUES ({index}, 0{new_key});", log_columns(key().len()));
    // REPLACE deletes the rows in its way without firing a trigger.
    let met: String = table.conflicts.iter().map(|condition| log_rows(condition)).collect();
    // A generated column of NEW is worked out only from the columns that the trigger names.
    let named: Vec<_> = table.columns.iter().map(|column| format!("NEW.{}", column.sql)).collect();
    let moves = if effect.may_orphan(table) {
        format!("SELECT {} WHERE 0; {met}{new}", named.join(", "))
    } else {
        String::new()
    };
    let all = [
        (INSERT, "BEFORE INSERT", met),
        (INSERT, "AFTER INSERT", new),
        (UPDATE, "BEFORE UPDATE", format!("{old}{moves}")),
        (DELETE, "BEFORE DELETE", old),
    ];
    all.into_iter()
        .filter(|(event, ..)| effect.events & event != 0)
        .map(|(_, when, body)| (when, body))
        .collect()
}
