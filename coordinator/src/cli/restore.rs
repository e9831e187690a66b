//! `rescind restore`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};

use crate::{
    backup,
    folder::Folder,
    raft,
    state::{NodeId, Status},
};

#[derive(clap::Args)]
pub(super) struct Restore {
    /// A file made by `rescind cluster backup`, or a stopped node's data folder, or a copy of one
    backup: PathBuf,
    /// A folder that no node has used
    #[arg(long, env = "RESCIND_DATA_DIR", value_name = "DIR", default_value = "rescind-data")]
    data_dir: PathBuf,
    /// The number of the node that will run on it
    #[arg(long, env = "RESCIND_ID", value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    id: NodeId,
}

impl Restore {
    pub(super) fn run(self) -> Result<()> {
        let read = || match self.backup.is_dir() {
            true => backup::replay(&Folder::read(&self.backup)?),
            false => backup::decode(&fs::read(&self.backup)?),
        };
        let state = read().with_context(|| format!("cannot restore {}", self.backup.display()))?.restored();
        let folder = self.data_dir.display();
        ensure!(
            !Folder::exists(&self.data_dir),
            "{folder} holds a node's data already: restore into a new folder"
        );
        Folder::open(&self.data_dir, self.id, || raft::restored(self.id, state.encode()))?;
        let in_doubt = state.transactions.values().filter(|found| found.status == Status::InDoubt).count();
        println!("Restored {folder} as node {}, alone in a new cluster.", self.id);
        println!(
            "Start it with no --peers, then add the others with `rescind serve --join` and `rescind cluster add`."
        );
        println!("Transactions that were open in the backup, and wait for an admin: {in_doubt}");
        Ok(())
    }
}
