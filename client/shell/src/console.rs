//! The front end for people, at a terminal or from a script.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use rescind_sql::{Driver, Statement};
use rustyline::{DefaultEditor, error::ReadlineError};

use crate::{
    options::{Dialect, Options},
    script,
    session::{End, Session},
    terminal::{self, count, print, printable},
};

const HELP: &str = r"SQL ends with a semicolon. Outside a global transaction, a write commits at once.
  \begin [SECONDS]   begin a global transaction, which rolls back after that long (600)
  \undo              show the statements that a rollback would run
  \commit            keep its writes
  \rollback          undo them
  \local begin|commit|rollback
                     a local transaction; within one, a savepoint
  \context           print the value with which another shell can join
  \join CONTEXT      take part in another shell's global transaction
  \leave             stop taking part
  \plain SQL;        run SQL past Rescind, such as DDL. It is never undone
  \help, \quit";

/// People think for longer than services do.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

const PLAIN: &str = "\\plain";

/// At a terminal an error is shown and the shell goes on. A script stops at its first.
pub async fn serve<DB: rescind::Database + Driver>(
    session: &mut Session<DB>,
    options: &Options,
) -> Result<()> {
    let interactive = io::stdin().is_terminal();
    if interactive {
        print(r"\help lists the commands. Try \begin, some SQL, \undo and \rollback.")?;
        if let Some(node) = &session.embedded {
            print(format!("Dashboard: http://{}/#token={}", node.http_address(), node.admin_token()))?;
        }
    }
    let mut editor = DefaultEditor::new()?;
    let mut console = Console { session, dialect: options.dialect()?, unfinished: String::new() };
    loop {
        let line = match editor.readline(&console.prompt()) {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                console.unfinished.clear();
                continue;
            }
            Err(ReadlineError::Eof) => break,
            Err(error) => return Err(error.into()),
        };
        editor.add_history_entry(&line)?;
        let line = line.trim_start_matches('\u{feff}');
        if matches!(line.trim(), "\\q" | "\\quit") {
            break;
        }
        let outcome = tokio::select! {
            outcome = console.read(line) => outcome,
            _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
        };
        match outcome {
            Err(error) if interactive => terminal::report(&error),
            outcome => outcome?,
        }
    }
    let (_, rest) = script::split(&console.unfinished, console.dialect);
    ensure!(interactive || rest.is_empty(), "the last statement has no closing semicolon, so it was not run");
    if console.session.context().is_ok() {
        print("rolling back the open global transaction")?;
    }
    Ok(())
}

struct Console<'s, DB: rescind::Database> {
    session: &'s mut Session<DB>,
    dialect: Dialect,
    unfinished: String,
}

impl<DB: rescind::Database + Driver> Console<'_, DB> {
    fn prompt(&self) -> String {
        let global = if self.session.xid().is_some() { "global" } else { "sql" };
        let state = format!("{global}{}", "+".repeat(self.session.local_depth()));
        if self.unfinished.is_empty() {
            format!("{state}> ")
        } else {
            format!("{}> ", ".".repeat(state.len()))
        }
    }

    async fn read(&mut self, line: &str) -> Result<()> {
        let is_command = line.trim_start().starts_with('\\');
        if self.unfinished.is_empty() && is_command && !line.trim_start().starts_with(PLAIN) {
            return self.command(line.trim().trim_end_matches(';')).await;
        }
        let continues = !self.unfinished.is_empty();
        self.unfinished.extend([line, "\n"]);
        // Skipping the lines that can end nothing keeps a long statement from being read again and again.
        if continues && !is_command && !line.contains(';') && !line.contains("*/") {
            return Ok(());
        }
        let text = std::mem::take(&mut self.unfinished);
        if let Some(sql) = text.trim_start().strip_prefix(PLAIN) {
            // Sent whole, since a trigger's body holds semicolons.
            match script::split(sql, self.dialect) {
                (statements, "") if !statements.is_empty() => {
                    return terminal::print_output(&self.session.run_unprotected(sql).await?);
                }
                _ => self.unfinished = text,
            }
            return Ok(());
        }
        let (statements, rest) = script::split(&text, self.dialect);
        for sql in statements {
            terminal::print_output(&self.session.run(Statement::Text(sql)).await?)?;
        }
        // A command on a line of its own, unless a quote is open and the line is part of a value.
        if is_command && script::split(&format!("{rest};"), self.dialect).1.is_empty() {
            bail!("the statement before {} has no closing semicolon, so neither was run", line.trim());
        }
        self.unfinished = rest.to_owned();
        Ok(())
    }

    async fn command(&mut self, line: &str) -> Result<()> {
        let session = &mut *self.session;
        let said = match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["\\begin"] => format!("began {}", session.begin(Some(DEFAULT_TIMEOUT)).await?),
            ["\\begin", seconds] => match seconds.parse() {
                Ok(seconds) => format!("began {}", session.begin(Some(Duration::from_secs(seconds))).await?),
                Err(_) => bail!("\\begin takes a whole number of seconds"),
            },
            ["\\undo"] => {
                let statements = session.pending_undo().await?;
                statements.iter().try_for_each(|sql| print(format!("  {}", printable(sql))))?;
                format!("a rollback would run {}", count(statements.len() as u64, "statement"))
            }
            ["\\commit"] if session.local_depth() > 0 => {
                bail!("a local transaction is open: \\local commit it first")
            }
            ["\\commit"] => session.end(End::Commit).await.map(|()| "committed")?.to_owned(),
            ["\\rollback"] => session.end(End::Rollback).await.map(|()| "rolled back")?.to_owned(),
            ["\\local", "begin"] => return session.begin_local().await,
            ["\\local", "commit"] => return session.end_local(End::Commit).await,
            ["\\local", "rollback"] => return session.end_local(End::Rollback).await,
            ["\\context"] => session.context()?,
            ["\\join", context] => format!("joined {}", session.join(context)?),
            ["\\leave"] => return session.leave(),
            ["\\help" | "\\?"] => HELP.to_owned(),
            _ => bail!("{line} is not a command; \\help lists them"),
        };
        print(said)
    }
}
