//! Detects foreign keys from databases that the role can't see.
//!
//! MariaDB, and MySQL since 9.6, open every table that a write may cascade to before they look at any row. So a
//! write to no row shows, in the session's counters, whether it reaches more tables than the catalog admits.

use std::collections::HashSet;

use crate::{
    dialect::{Result, Value, Wire, database_error, has_code},
    schema::{Rule, Table},
    sql::{Body, Flavor::MySql},
};

/// Foreign keys that form a circle have no end of paths.
const MOST_OPENED: usize = 1000;

const KEYS: &str = "SELECT CONCAT(constraint_schema, '.', table_name), CONCAT(unique_constraint_schema, '.',
    referenced_table_name), delete_rule, update_rule FROM information_schema.referential_constraints";
const TRIGGERS: &str = "SELECT CONCAT(event_object_schema, '.', event_object_table), action_statement
    FROM information_schema.triggers WHERE event_object_schema = DATABASE()";
const OPENED: &str =
    "SHOW SESSION STATUS WHERE variable_name IN ('Table_open_cache_hits', 'Table_open_cache_misses')";

struct Key {
    child: String,
    parent: String,
    on_delete: Rule,
    on_update: Rule,
}

pub(super) async fn has_hidden_children(
    wire: &mut dyn Wire,
    table: &Table,
    database: &str,
    maria: bool,
) -> Result<bool> {
    let Some(column) = table.columns.iter().find(|column| !column.generated) else { return Ok(false) };
    let key = |row: &Vec<Value>| Key {
        child: row[0].text(),
        parent: row[1].text(),
        on_delete: Rule::named(&row[2].text()),
        on_update: Rule::named(&row[3].text()),
    };
    let keys: Vec<_> = wire.script(KEYS).await?.iter().map(key).collect();
    let opens_tables = |row: &&Vec<Value>| {
        let body = Body::read(MySql, &row[1].text());
        row[1].bytes().is_empty() || body.harm.is_some() || !body.calls.list.is_empty()
    };
    let unclear: HashSet<_> =
        wire.script(TRIGGERS).await?.iter().filter(opens_tables).map(|row| row[0].text()).collect();
    let (root, delete) = (format!("{database}.{}", table.name.table), format!("DELETE FROM {}", table.sql));
    // MySQL's DELETE opens the children whatever their rules.
    let update = maria.then(|| (format!("UPDATE {} SET {1} = {1}", table.sql, column.sql), false));
    for (write, deletes) in [(delete, true)].into_iter().chain(update) {
        let Some(reached) = reached(&keys, &root, deletes, maria) else { continue };
        if reached.iter().all(|name| !unclear.contains(*name)) && opened(wire, &write).await? > reached.len()
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The tables that the server opens by these keys. MariaDB opens each that may change, once.
/// MySQL opens one for each key on each path, the parents of updated rows included.
fn reached<'a>(keys: &'a [Key], root: &'a str, deletes: bool, maria: bool) -> Option<Vec<&'a str>> {
    let (mut opened, mut pending) = (vec![root], vec![(root, deletes)]);
    while let Some((table, deletes)) = pending.pop() {
        for key in keys.iter().filter(|key| maria || key.child != key.parent) {
            let rule = if deletes { key.on_delete } else { key.on_update };
            opened.extend((!maria && !deletes && key.child == table).then_some(key.parent.as_str()));
            let spared = maria && (rule == Rule::Restrict || opened[1..].contains(&key.child.as_str()));
            if key.parent == table && !spared {
                opened.push(&key.child);
                pending.extend(
                    (rule != Rule::Restrict)
                        .then_some((&*key.child, deletes && (maria || rule == Rule::Cascade))),
                );
            }
        }
        (opened.len() < MOST_OPENED).then_some(())?;
    }
    Some(opened)
}

/// A table that is not in the server's cache makes it open its own catalog too, so the least of three counts.
async fn opened(wire: &mut dyn Wire, write: &str) -> Result<usize> {
    let rows =
        match wire.script(format!("{OPENED}; {}", format!("{write} WHERE FALSE; {OPENED};").repeat(3))).await
        {
            // The role, or a read-only server, can't make that write at all. A deadlock has ended the transaction.
            Err(error) if database_error(&error).is_some() && !has_code(&error, &["40"]) => return Ok(0),
            rows => rows?,
        };
    let totals: Vec<i64> = rows.chunks(2).map(|pair| pair.iter().map(|row| row[1].int()).sum()).collect();
    Ok(totals.windows(2).map(|pair| pair[1] - pair[0]).min().map_or(0, |count| count as usize))
}
