//! Detects what the catalog hides from a role: a trigger's functions, and foreign keys from other databases.
//!
//! MariaDB, and MySQL since 9.6, open every table that a write may cascade to before they look at any row. So a
//! write to no row shows, in the session's counters, whether it reaches more tables than the catalog admits.

use std::collections::HashSet;

use sqlx::mysql::MySqlDatabaseError;

use crate::{
    WrapOptions,
    dialect::{Result, Value, Wire, database_error, has_code},
    schema::{Rule, Table},
    sql::{Body, Flavor::MySql, Name, Source, function},
};

const EXECUTE_DENIED: u16 = 1370;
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

/// A trigger runs as its definer, so it may call a function that the role can neither run nor see.
/// Unlike one that is built in, the role can't even prepare a call to that.
pub(super) async fn calls_hidden_function(
    wire: &mut dyn Wire,
    body: &str,
    options: &WrapOptions,
) -> Result<bool> {
    let Ok(source) = Source::read(MySql, body) else { return Ok(false) };
    // Words that the server would take for a function's name out of their place.
    let called =
        source.whole().all().filter(|at| !source.is_any(*at, &["against", "columns", "json_table", "until"]));
    let probe = |at: usize| {
        let call = function(&source, at).filter(|call| !options.function_is_harmless(&call.name))?;
        let name = match call.schema {
            Some(_) => Name { schema: call.schema, table: call.name }.quoted(MySql),
            None => source.token(at).into(),
        };
        Some(format!(
            "SELECT {name}({})",
            vec!["NULL"; source.split(source.inside(at + 1), ",").len()].join(", ")
        ))
    };
    for probe in called.filter_map(probe).collect::<HashSet<_>>() {
        let Err(error) = wire.prepare(&probe).await else { continue };
        let Some(answer) = database_error(&error) else { return Err(error) };
        if answer.try_downcast_ref::<MySqlDatabaseError>().is_some_and(|own| own.number() == EXECUTE_DENIED) {
            return Ok(true);
        }
    }
    Ok(false)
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
