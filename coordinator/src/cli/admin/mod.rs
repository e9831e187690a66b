//! The commands that an admin runs against a cluster. They use only the JSON API.

mod api;
mod print;
mod transactions;

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, Subcommand};
use print::Sheet;
use serde::Serialize;
use serde_json::Value;

use crate::{admin::model::*, folder::write_private};

#[derive(Subcommand)]
pub enum Command {
    /// Show what is stuck, why, and what it blocks
    Status(Shared),
    /// Find, inspect and repair transactions
    Tx(Group<transactions::Command>),
    /// Show locks, their queues, and the most contended rows
    Locks(With<LockFilter>),
    /// List databases, or abandon one
    Database(Group<DatabaseCommand>),
    /// Show or change the cluster's nodes, or back it up
    Cluster(Group<ClusterCommand>),
    /// Show what admins did, and why
    Audit(With<Paging>),
}

#[derive(Subcommand)]
pub enum DatabaseCommand {
    /// List them, with their attached services
    List,
    /// Give up one that is gone for good: nothing more is undone there, and its locks are freed
    Abandon {
        /// Its id or label
        name: String,
        #[command(flatten)]
        why: Justification,
    },
}

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Show the nodes, with their roles and lag
    Status,
    /// Add a node that is running with --join
    Add(NewNode),
    /// Remove a node; its id is never used again
    Remove {
        id: u64,
        #[command(flatten)]
        why: Justification,
    },
    /// Put a node that is running with --join in the place of another, alive or dead
    Replace {
        /// The node to remove
        #[arg(value_name = "OLD_ID")]
        old: u64,
        #[command(flatten)]
        new: NewNode,
    },
    /// Hand leadership to another node
    MoveLeader(NewLeader),
    /// Write the cluster's state to a file
    Backup {
        file: PathBuf,
        #[command(flatten)]
        why: Justification,
    },
}

#[derive(Args)]
pub struct Shared {
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
    /// Ask no questions
    #[arg(long, short, global = true)]
    yes: bool,
    #[command(flatten)]
    connection: api::Connection,
}

#[derive(Args)]
pub struct Group<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Args)]
pub struct With<A: Args> {
    #[command(flatten)]
    own: A,
    #[command(flatten)]
    shared: Shared,
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self.dispatch().await {
            // As after `| head`.
            Err(error)
                if error
                    .downcast_ref::<io::Error>()
                    .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
            {
                Ok(())
            }
            result => result.map_err(|error| anyhow!(print::plain(&format!("{error:#}")))),
        }
    }

    async fn dispatch(self) -> Result<()> {
        match self {
            Self::Status(shared) => shared.open()?.list("overview", &(), print::overview).await,
            Self::Locks(With { own, shared }) => shared.open()?.list("locks", &own, print::locks).await,
            Self::Audit(With { own, shared }) => shared.open()?.list("audit", &own, print::audit).await,
            Self::Tx(Group { command, shared }) => command.run(&shared.open()?).await,
            Self::Database(Group { command, shared }) => command.run(&shared.open()?).await,
            Self::Cluster(Group { command, shared }) => command.run(&shared.open()?).await,
        }
    }
}

impl DatabaseCommand {
    async fn run(self, console: &Console) -> Result<()> {
        let Self::Abandon { name, why } = self else {
            return console.list("databases", &(), print::databases).await;
        };
        console.confirm(
            "If it ever comes back, it keeps writes that were rolled back everywhere else. Abandon it?",
        )?;
        let segment: String = name.bytes().map(|byte| format!("%{byte:02x}")).collect();
        console.act(&format!("databases/{segment}/abandon"), &why, &format!("{name} is abandoned.")).await
    }
}

impl ClusterCommand {
    async fn run(self, console: &Console) -> Result<()> {
        match self {
            Self::Status => {
                let cluster: Cluster = console.api.get("cluster", &()).await?;
                console.show(&cluster, print::cluster)?;
                cluster.leader.map(drop).context("bring a majority of the nodes back, or ask another node")
            }
            Self::Add(node) => {
                console.act("cluster/nodes", &node, &format!("Node {} has joined.", node.id)).await
            }
            Self::Remove { id, why } => {
                remove_node(console, id, &why, &format!("Node {id} is removed.")).await
            }
            Self::Replace { old, new } => {
                ensure!(old != new.id, "an id is never used again: give the new node a new one");
                let cluster: Cluster = console.api.get("cluster", &()).await?;
                ensure!(cluster.nodes.iter().any(|node| node.id == old), "node {old} is not a member");
                // In this order nothing is given up for a newcomer that never answers, and it can all be run again.
                console.api.post::<Value>("cluster/nodes", &new).await?;
                let removal =
                    remove_node(console, old, &new.why, &format!("Node {} has replaced node {old}.", new.id))
                        .await;
                removal
                    .with_context(|| format!("node {} has joined, but node {old} is not removed yet", new.id))
            }
            Self::MoveLeader(leader) => console.act("cluster/leader", &leader, "The leader has moved.").await,
            Self::Backup { file, why } => {
                let bytes = console.api.download("cluster/backup", &why).await?;
                write_private(&std::path::absolute(&file)?, &bytes)?;
                let said = format!("Wrote {} bytes to {}.", bytes.len(), file.display());
                console.show(&serde_json::json!({"bytes": bytes.len()}), |sheet, _| sheet.row(&[&said]))
            }
        }
    }
}

async fn remove_node(console: &Console, id: u64, why: &Justification, done: &str) -> Result<()> {
    if console.api.get::<Cluster>("cluster", &()).await?.leader == Some(id) {
        console.api.post::<Value>("cluster/leader", &NewLeader { id: None, why: why.clone() }).await?;
    }
    console.act(&format!("cluster/nodes/{id}/remove"), why, done).await
}

/// The API, and the person or script at the other end.
struct Console {
    api: api::Api,
    json: bool,
    yes: bool,
}

impl Shared {
    fn open(self) -> Result<Console> {
        Ok(Console { api: self.connection.open()?, json: self.json, yes: self.yes })
    }
}

impl Console {
    fn show<T: Serialize>(&self, value: &T, draw: impl FnOnce(&mut Sheet, &T)) -> Result<()> {
        if self.json {
            return Ok(writeln!(io::stdout(), "{}", print::json(value)?)?);
        }
        let mut sheet = Sheet::default();
        draw(&mut sheet, value);
        Ok(sheet.write(io::stdout())?)
    }

    async fn list<T: Serialize + serde::de::DeserializeOwned>(
        &self,
        path: &str,
        query: &impl Serialize,
        draw: fn(&mut Sheet, &T),
    ) -> Result<()> {
        self.show(&self.api.get(path, query).await?, draw)
    }

    async fn act(&self, path: &str, body: &impl Serialize, done: &str) -> Result<()> {
        self.show(&self.api.post::<Value>(path, body).await?, |sheet, _| sheet.row(&[&done]))
    }

    fn confirm(&self, question: &str) -> Result<()> {
        if !self.yes {
            ensure!(
                io::stdin().is_terminal(),
                "this can't be taken back, and there is no terminal to ask at: pass --yes"
            );
            eprint!("{question} [y/N] ");
            let mut answer = String::new();
            io::stdin().read_line(&mut answer)?;
            ensure!(
                ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
                "not confirmed, so left as it is"
            );
        }
        Ok(())
    }
}
