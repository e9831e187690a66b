//! The subcommands that prepare a database. None needs a coordinator.

use std::process::ExitCode;

use anyhow::Result;

use rescind_sql::Driver;
use serde_json::json;

use crate::{
    options::Options,
    terminal::{count, print, printable},
};

pub async fn check<DB: rescind::Database + Driver>(options: &Options) -> Result<ExitCode> {
    let findings = rescind::check(&options.connect::<DB>().await?, &options.wrap_options()).await?;
    for finding in &findings {
        let (subject, reason, remedy) = (&finding.subject, &finding.reason, &finding.remedy);
        print(match options.json {
            true => json!({"subject": subject, "reason": reason, "remedy": remedy}).to_string(),
            false => format!(
                "{}\n  why: {}\n  fix: {}\n",
                printable(subject),
                printable(reason),
                printable(remedy)
            ),
        })?;
    }
    if !options.json {
        print(count(findings.len() as u64, "finding"))?;
    }
    Ok(if findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub async fn tables<DB: rescind::Database + Driver>(
    options: &Options,
    tables: &[String],
    all: bool,
) -> Result<()> {
    let pool = options.wrapped::<DB>().await?;
    if all || !tables.is_empty() {
        pool.set_participating_tables(&tables.iter().map(String::as_str).collect::<Vec<_>>()).await?;
    }
    let listed = pool.participating_tables().await?;
    match (options.json, listed.is_empty()) {
        (true, _) => print(json!({"tables": listed})),
        (false, true) => print("no list: every table takes part"),
        (false, false) => listed.iter().try_for_each(|table| print(printable(table))),
    }
}
