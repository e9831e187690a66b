//! The command line.

use anyhow::{Context, Result, bail};
use clap::{Parser, Subcommand, ValueEnum};
use rescind::{Limits, Rescind, WrapOptions};
use rescind_sql::Driver;
use sqlx::{Connection, pool::PoolOptions};
use tempfile::TempDir;

/// Try SQL inside a Rescind global transaction, prepare a database for Rescind, and resend its messages.
///
/// With no --db, it opens a scratch SQLite database on a coordinator of its own.
/// The coordinator's token and TLS settings come from the RESCIND_* variables, as in any service.
#[derive(Parser)]
#[command(version)]
pub struct Options {
    #[command(subcommand)]
    pub command: Option<Command>,

    /// The database: postgres://..., mysql://... or sqlite://...
    #[arg(long, global = true, value_name = "URL", env = "DATABASE_URL", hide_env_values = true)]
    db: Option<String>,

    /// SQL for each new connection, past Rescind: the session settings that your service uses
    #[arg(long, global = true, value_name = "SQL")]
    on_connect: Option<String>,

    /// The coordinator's nodes
    #[arg(
        long,
        global = true,
        value_name = "ADDR,...",
        env = "RESCIND_COORDINATOR",
        default_value = "127.0.0.1:7450"
    )]
    pub coordinator: String,

    /// Run a temporary coordinator in this process instead. Never for a database that services use
    #[arg(long)]
    pub embedded: bool,

    /// Speak JSON, one line for each request or finding
    #[arg(long, global = true)]
    pub json: bool,

    /// Declare a counter column
    #[arg(long, global = true, value_name = "TABLE.COLUMN", help_heading = "Declarations")]
    counter: Vec<String>,

    /// Declare that a trigger does nothing that a rollback must undo
    #[arg(long, global = true, value_name = "NAME", help_heading = "Declarations")]
    harmless_trigger: Vec<String>,

    /// Declare that a function does nothing that a rollback must undo
    #[arg(long, global = true, value_name = "NAME", help_heading = "Declarations")]
    harmless_function: Vec<String>,

    /// The PostgreSQL schema of Rescind's own tables [default: public]
    #[arg(long, global = true, value_name = "NAME", help_heading = "Declarations")]
    schema: Option<String>,

    /// How long a statement waits for global locks
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pub lock_wait_ms: Option<u64>,

    /// The most rows that one statement may change or lock
    #[arg(long, value_name = "N", default_value_t = Limits::default().rows, help_heading = "Limits")]
    max_rows: usize,

    /// The most bytes of a statement's row images, or of an undo record
    #[arg(long, value_name = "N", default_value_t = Limits::default().bytes, help_heading = "Limits")]
    max_bytes: usize,

    /// The longest statement
    #[arg(long, value_name = "N", default_value_t = Limits::default().sql_bytes, help_heading = "Limits")]
    max_sql_bytes: usize,

    /// How deep a statement's brackets may nest
    #[arg(long, value_name = "N", default_value_t = Limits::default().nesting, help_heading = "Limits")]
    max_nesting: usize,
}

#[derive(Subcommand)]
pub enum Command {
    /// List what in a live schema would be refused, and why. Changes nothing; exits with 1 if it finds any
    Check,
    /// Print the SQL that creates Rescind's tables, for a service that may not create them itself
    Ddl {
        /// [default: that of --db]
        dialect: Option<Dialect>,
    },
    /// Show or replace the list of tables that take part in global transactions
    Tables {
        /// The new list
        tables: Vec<String>,
        /// Remove the list, so that every table takes part
        #[arg(long, conflicts_with = "tables")]
        all: bool,
    },
    /// Count each topic's messages, and list those that a relay gave up
    Messages {
        /// Only this topic
        #[arg(long)]
        topic: Option<String>,
        /// The most messages to list
        #[arg(long, value_name = "N", default_value_t = 20)]
        limit: u32,
    },
    /// Start the schedule of given-up messages again
    Resend {
        /// The messages
        #[arg(required_unless_present = "topic")]
        ids: Vec<String>,
        /// All of this topic's
        #[arg(long, conflicts_with = "ids")]
        topic: Option<String>,
    },
    /// Delete given-up messages
    Discard {
        /// The messages
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Dialect {
    #[value(alias = "postgresql")]
    Postgres,
    #[value(alias = "mariadb")]
    Mysql,
    Sqlite,
}

impl Options {
    pub fn use_scratch_database_if_none(&mut self) -> Result<Option<TempDir>> {
        if self.db.is_some() || self.command.is_some() {
            return Ok(None);
        }
        let folder = tempfile::tempdir().context("can't make a scratch database")?;
        self.db = Some(format!("sqlite://{}?mode=rwc", folder.path().join("scratch.db").display()));
        self.embedded = true;
        Ok(Some(folder))
    }

    fn url(&self) -> Result<&str> {
        self.db.as_deref().context("name the database with --db URL or DATABASE_URL")
    }

    pub fn dialect(&self) -> Result<Dialect> {
        if let Some(Command::Ddl { dialect: Some(dialect) }) = self.command {
            return Ok(dialect);
        }
        // The URL may hold a password, so no message repeats it.
        match self.url()?.split_once(':').map(|(scheme, _)| Dialect::from_str(scheme, true)) {
            Some(Ok(dialect)) => Ok(dialect),
            _ => bail!("the database's URL must begin with postgres://, mysql://, mariadb:// or sqlite://"),
        }
    }

    pub async fn connect<DB: Driver>(&self) -> Result<sqlx::Pool<DB>> {
        let url = self.url()?;
        // A pool would retry for half a minute, and then say only that it timed out.
        let mut trial = DB::Connection::connect(url).await.context("can't open the database")?;
        let mut pool = PoolOptions::new();
        if let Some(sql) = self.on_connect.clone() {
            DB::run_plain(&mut trial, &sql).await.context("--on-connect failed")?;
            pool = pool.after_connect(move |connection, _| {
                let sql = sql.clone();
                Box::pin(async move { DB::run_plain(connection, &sql).await.map(drop) })
            });
        }
        trial.close().await?;
        Ok(pool.connect_lazy(url)?)
    }

    /// For a subcommand that runs no transaction.
    pub async fn wrapped<DB: rescind::Database + Driver>(&self) -> Result<rescind::Pool<DB>> {
        Ok(Rescind::new(&self.coordinator)?.wrap_with(self.connect::<DB>().await?, self.wrap_options()))
    }

    pub fn wrap_options(&self) -> WrapOptions {
        let limits = Limits {
            rows: self.max_rows,
            bytes: self.max_bytes,
            sql_bytes: self.max_sql_bytes,
            nesting: self.max_nesting,
        };
        let options = WrapOptions::new().limits(limits);
        let options = self.counter.iter().fold(options, |options, name| options.counter(name));
        let options =
            self.harmless_trigger.iter().fold(options, |options, name| options.harmless_trigger(name));
        let options =
            self.harmless_function.iter().fold(options, |options, name| options.harmless_function(name));
        self.schema.iter().fold(options, |options, name| options.schema(name))
    }
}
