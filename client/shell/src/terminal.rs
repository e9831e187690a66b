//! Output for people. Names, values and messages come from a database, so none may steer the terminal.

use std::{
    fmt::Display,
    io::{self, Write},
};

use anyhow::{Error, Result};
use comfy_table::{Table, presets};
use rescind_sql::Output;
use serde_json::Value;

/// Unlike `println`, does not panic when the reader of a pipe has gone.
pub fn print(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

/// Spells out control characters, and those that reorder text.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    shown
}

/// An error with its causes, each said once: sqlx's errors repeat theirs.
pub fn explain(error: &Error) -> String {
    let mut said: Vec<String> = Vec::new();
    for cause in error.chain() {
        // Rescind's own errors travel as the database's, and should not be shown as such.
        let own = cause.downcast_ref().and_then(rescind::Error::within);
        let text = own.map_or_else(|| cause.to_string(), ToString::to_string);
        if !said.iter().any(|earlier| earlier.contains(&text)) {
            said.push(text);
        }
    }
    said.join(": ")
}

pub fn report(error: &Error) {
    eprintln!("error: {}", printable(&explain(error).replace("on `pool.unprotected()`", "with \\plain")));
}

pub fn print_output(output: &Output) -> Result<()> {
    if output.rows.is_empty() {
        return print(format!("ok, {}", count(output.rows_affected, "row")));
    }
    let rows = output.rows.iter().map(|row| {
        row.iter().map(|cell| match cell {
            Value::Null => "NULL".to_owned(),
            Value::String(text) => text.clone(),
            bytes => format!("x'{}'", bytes["hex"].as_str().unwrap_or_default()),
        })
    });
    print(format!("{}\n{}", table(&output.columns, rows), count(output.rows.len() as u64, "row")))
}

pub fn table(
    header: impl IntoIterator<Item: AsRef<str>>,
    rows: impl Iterator<Item: IntoIterator<Item = String>>,
) -> Table {
    let mut table = Table::new();
    table
        .load_preset(presets::ASCII_MARKDOWN)
        .set_header(header.into_iter().map(|name| printable(name.as_ref())));
    table.add_rows(rows.map(|row| row.into_iter().map(|cell| printable(&cell))));
    table
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
