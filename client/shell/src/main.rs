//! `rescind-sql`: try SQL inside a global transaction, and prepare a database for Rescind.

mod console;
mod json;
mod messages;
mod options;
mod schema;
mod script;
mod session;
mod terminal;

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use anyhow::Result;
use clap::Parser;
use rescind_sql::Driver;
use sqlx::{MySql, Postgres, Sqlite};
use tracing_subscriber::EnvFilter;

use crate::{
    options::{Command, Dialect, Options},
    session::Session,
};

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    let json = options.json;
    // A person is shown each error anyway, and a log would break into their typing.
    let default = if json { "warn,sqlx=error" } else { "off" };
    let filter = EnvFilter::try_from_env("RESCIND_LOG").unwrap_or_else(|_| default.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .init();

    start(options).await.unwrap_or_else(|error| {
        match json {
            true => drop(json::print(Err(error))),
            false => terminal::report(&error),
        }
        ExitCode::FAILURE
    })
}

async fn start(mut options: Options) -> Result<ExitCode> {
    let _scratch = options.use_scratch_database_if_none()?;
    match options.dialect()? {
        Dialect::Postgres => run::<Postgres>(options).await,
        Dialect::Mysql => run::<MySql>(options).await,
        Dialect::Sqlite => run::<Sqlite>(options).await,
    }
}

async fn run<DB: rescind::Database + Driver>(options: Options) -> Result<ExitCode> {
    let (outbox, json) = (async || anyhow::Ok(options.wrapped::<DB>().await?.outbox()), options.json);
    match &options.command {
        Some(Command::Check) => return schema::check::<DB>(&options).await,
        Some(Command::Ddl { .. }) => {
            terminal::print(rescind::setup_sql::<DB>(&options.wrap_options()).trim_end())?
        }
        Some(Command::Tables { tables, all }) => schema::tables::<DB>(&options, tables, *all).await?,
        Some(Command::Messages { topic, limit }) => {
            messages::show(&outbox().await?, topic.as_deref(), *limit, json).await?
        }
        Some(Command::Resend { topic: Some(topic), .. }) => {
            messages::report(outbox().await?.resend_topic(topic).await?, "resent", json)?
        }
        Some(Command::Resend { ids, .. }) => {
            let outbox = outbox().await?;
            messages::each(ids, async |id| outbox.resend(id).await, "resent", json).await?
        }
        Some(Command::Discard { ids }) => {
            let outbox = outbox().await?;
            messages::each(ids, async |id| outbox.discard(id).await, "discarded", json).await?
        }
        None => {
            let mut session = Session::<DB>::open(&options).await?;
            let served = match options.json {
                true => json::serve(&mut session).await,
                false => console::serve(&mut session, &options).await,
            };
            let closed = session.close().await;
            served.and(closed)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
