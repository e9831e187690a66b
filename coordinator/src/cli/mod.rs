//! The `rescind` program's commands.

mod admin;
mod init;
mod restore;
mod serve;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser};

use crate::settings::{self, Settings};

/// Commit or roll back plain SQL across services and databases as one.
#[derive(Parser)]
#[command(name = "rescind", version)]
enum Command {
    /// Run a coordinator node; with no flags, a durable cluster of one on loopback
    Serve(Box<Settings>),
    /// Make the certificates, tokens and settings files of a small cluster
    Init(init::Init),
    /// Make a new cluster's first data folder from a backup
    Restore(restore::Restore),
    #[command(flatten)]
    Admin(Box<admin::Command>),
}

/// Runs the command that the process was given.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rescind: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    match parse()? {
        Command::Serve(settings) => serve::run(&runtime, &settings),
        Command::Init(init) => init.run(),
        Command::Restore(restore) => restore.run(),
        Command::Admin(command) => runtime.block_on(command.run()),
    }
}

/// With a settings file the arguments are parsed twice: to find it, and then over it.
fn parse() -> Result<Command> {
    let command = Command::parse();
    let Command::Serve(settings) = &command else { return Ok(command) };
    let Some(path) = &settings.config else { return Ok(command) };
    let definition = Command::command();
    let serve = definition.find_subcommand("serve").context("there is no serve command")?.clone();
    let serve = settings::with_file(serve, path).with_context(|| format!("cannot use {}", path.display()))?;
    Ok(Command::from_arg_matches(&definition.mut_subcommand("serve", |_| serve).get_matches())?)
}
