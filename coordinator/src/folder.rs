//! The data folder: whose it is, and the raft log in it.
//!
//! | File | Holds |
//! |---|---|
//! | `node.toml` | The format version, the node's id and the folder's. Written last, when the folder is made. |
//! | `log/` | Entries, the hard state and the snapshot, kept by raft-engine. |
//! | `durable` | The term, vote and last index that the log is known to have reached. |
//! | `lock` | Nothing. The running node holds a lock on it. |
//!
//! raft-engine takes damage anywhere in its last file for a torn tail, and drops what follows. `durable` is how
//! that is told from a real torn tail, which holds nothing that was acknowledged.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, FileExt},
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::Arc,
};

use ::raft::prelude::{Entry, HardState, Snapshot};
use anyhow::{Context, Result, bail, ensure};
use raft_engine::{Command, Engine, LogBatch, MessageExt, ReadableSize};
use serde::{Deserialize, Serialize};

use crate::{
    FORMAT_VERSION,
    raft::{Disk, Stored},
    state::NodeId,
};

const GROUP: u64 = 1;
const HARD_STATE: &[u8] = b"hard-state";
const SNAPSHOT: &[u8] = b"snapshot";
const REPLACE: &str = "Replace this node with one that has a new id and an empty folder, or if it is the only one, \
                       restore a backup";

/// An open data folder.
pub struct Folder {
    /// Random, and made with the folder.
    pub id: u64,
    path: PathBuf,
    engine: Arc<Engine>,
    mark_file: File,
    mark: Mark,
    _lock: File,
}

#[derive(Serialize, Deserialize)]
struct Label {
    format: u32,
    #[serde(default)]
    node: NodeId,
    #[serde(default)]
    folder: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Mark {
    term: u64,
    vote: u64,
    index: u64,
}

struct Entries;

impl MessageExt for Entries {
    type Entry = Entry;

    fn index(entry: &Entry) -> u64 {
        entry.index
    }
}

/// Makes a folder, and its parents, that only this user can enter.
pub(crate) fn create_private_dir(path: &Path) -> Result<()> {
    let created = fs::DirBuilder::new().mode(0o700).recursive(true).create(path);
    created.with_context(|| format!("cannot create {}", path.display()))
}

/// Writes a new file that only this user can read, whole or not at all.
pub(crate) fn write_private(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let path = std::path::absolute(path)?;
        let parent = path.parent().context("it has no folder")?;
        let mut file = tempfile::NamedTempFile::new_in(parent)?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        file.persist_noclobber(&path)?;
        Ok(File::open(parent)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

impl Folder {
    /// Whether a node has been started on this folder.
    pub fn exists(path: &Path) -> bool {
        path.join("node.toml").exists()
    }

    /// Opens a node's folder. A new one begins with `first`.
    pub fn open(path: &Path, node: NodeId, first: impl FnOnce() -> Stored) -> Result<(Self, Stored)> {
        Self::open_unnamed(path, node, first)
            .with_context(|| format!("cannot use the data folder {}", path.display()))
    }

    /// What the folder of a node that is not running holds, whichever node that is.
    pub(crate) fn read(path: &Path) -> Result<Stored> {
        let label = read_label(path)?.context("it has no node.toml, so it is not a node's data folder")?;
        Ok(Self::open_unnamed(path, label.node, Stored::default)?.1)
    }

    fn open_unnamed(path: &Path, node: NodeId, first: impl FnOnce() -> Stored) -> Result<(Self, Stored)> {
        // The log holds lease secrets, and the folder itself may have been made by somebody else.
        create_private_dir(&path.join("log"))?;
        let lock = File::create(path.join("lock"))?;
        match lock.try_lock() {
            Err(fs::TryLockError::WouldBlock) => {
                bail!("another process is using it. Stop that one, or give this one its own --data-dir")
            }
            other => other?,
        }
        let known_id = read_label(path)?.map(|label| label.folder_of(node)).transpose()?;
        let config = raft_engine::Config {
            dir: path.join("log").to_str().context("its path is not UTF-8")?.to_owned(),
            target_file_size: ReadableSize::mb(8),
            purge_threshold: ReadableSize::mb(32),
            // Lock keys are hashes, which do not compress.
            batch_compression_threshold: ReadableSize(0),
            ..Default::default()
        };
        let engine = catch_failed_sync(|| Engine::open(config)).with_context(|| write_failure(path))?;
        let engine = Arc::new(engine.with_context(|| format!("its log is damaged. {REPLACE}"))?);
        let mark_file = File::options()
            .read(true)
            .write(true)
            .create(known_id.is_none())
            .truncate(false)
            .open(path.join("durable"));
        let mark_file = mark_file.with_context(|| format!("its file `durable` is lost. {REPLACE}"))?;
        let id = known_id.unwrap_or_else(|| rand::random_range(1..=u64::MAX));
        let mut folder =
            Self { id, path: path.to_owned(), engine, mark_file, mark: Mark::default(), _lock: lock };
        if known_id.is_none() {
            // A start that was cut short may have written the founding snapshot, but nothing after it.
            ensure!(
                folder.engine.last_index(GROUP).is_none(),
                "it has a log, but its node.toml is lost. {REPLACE}"
            );
            let first = first();
            folder.save_snapshot(&first.snapshot, &first.hard_state, None)?;
            let label = Label { format: FORMAT_VERSION, node, folder: format!("{id:016x}") };
            write_private(&path.join("node.toml"), toml::to_string(&label)?.as_bytes())?;
        }
        let stored = folder.load().with_context(|| format!("its log is damaged. {REPLACE}"))?;
        Ok((folder, stored))
    }

    fn load(&mut self) -> Result<Stored> {
        let mut stored = Stored {
            hard_state: self.engine.get_message(GROUP, HARD_STATE)?.context("it has no term")?,
            snapshot: self.engine.get_message(GROUP, SNAPSHOT)?.context("it has no snapshot")?,
            entries: Vec::new(),
        };
        let mut index = stored.snapshot.get_metadata().index;
        if let Some((first, last)) = self.engine.first_index(GROUP).zip(self.engine.last_index(GROUP)) {
            ensure!(first <= index + 1, "entries {} to {} are missing", index + 1, first - 1);
            self.engine.fetch_entries_to::<Entries>(GROUP, first, last + 1, None, &mut stored.entries)?;
            index = last;
        }
        let mut words = [[0; 8]; 3];
        self.mark_file
            .read_exact_at(words.as_flattened_mut(), 0)
            .context("the file `durable` is cut short")?;
        let [term, vote, reached] = words.map(u64::from_le_bytes);
        let HardState { term: logged_term, vote: logged_vote, .. } = stored.hard_state;
        ensure!(index >= reached, "it ends at entry {index}, but had reached entry {reached}");
        ensure!(
            logged_term > term || (logged_term == term && [0, logged_vote].contains(&vote)),
            "it has lost a vote in term {term}"
        );
        self.mark = Mark { term: logged_term, vote: logged_vote, index };
        Ok(stored)
    }

    /// The mark need not be synced unless it falls: one that a power cut leaves behind is still true.
    fn set_mark(&mut self, mark: Mark, sync: bool) -> Result<()> {
        self.mark_file
            .write_all_at([mark.term, mark.vote, mark.index].map(u64::to_le_bytes).as_flattened(), 0)?;
        if sync {
            self.mark_file.sync_data()?;
        }
        self.mark = mark;
        Ok(())
    }

    /// Syncs a batch that replaces the log after `kept`, and leaves it ending at `index`.
    fn write(
        &mut self,
        mut batch: LogBatch,
        hard_state: &HardState,
        kept: u64,
        index: u64,
        sync_mark: bool,
    ) -> Result<()> {
        let mut write = || -> Result<()> {
            if kept < self.mark.index {
                self.set_mark(Mark { index: kept, ..self.mark }, true)?;
            }
            batch.put_message(GROUP, HARD_STATE.to_vec(), hard_state)?;
            catch_failed_sync(|| self.engine.write(&mut batch, true))??;
            let has_voted = (hard_state.term, hard_state.vote) != (self.mark.term, self.mark.vote);
            self.set_mark(
                Mark { term: hard_state.term, vote: hard_state.vote, index },
                sync_mark || has_voted,
            )
        };
        write().map_err(|error| self.give_up(error))
    }

    /// Leaves the log open for good: closing it would sync again, and abort the process before it had said why.
    fn give_up(&self, error: anyhow::Error) -> anyhow::Error {
        std::mem::forget(self.engine.clone());
        error.context(write_failure(&self.path))
    }
}

fn write_failure(path: &Path) -> String {
    format!(
        "cannot write to the data folder {}. Free space or mend the disk, then start the node again",
        path.display()
    )
}

/// raft-engine panics when a sync fails.
fn catch_failed_sync<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).ok().context("a sync failed")
}

fn damaged_label() -> String {
    format!("its node.toml is damaged. {REPLACE}")
}

/// Nothing if the folder is new.
fn read_label(path: &Path) -> Result<Option<Label>> {
    let text = match fs::read_to_string(path.join("node.toml")) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text?,
    };
    let label: Label = toml::from_str(&text).with_context(damaged_label)?;
    ensure!(
        label.format <= FORMAT_VERSION,
        "it has format {}, and this program reads up to {FORMAT_VERSION}: upgrade it",
        label.format
    );
    Ok(Some(label))
}

impl Label {
    /// The folder's id, if it is this node's.
    fn folder_of(self, node: NodeId) -> Result<u64> {
        ensure!(
            self.node == node,
            "it belongs to node {}, not node {node}. Check --id and --data-dir",
            self.node
        );
        u64::from_str_radix(&self.folder, 16).with_context(damaged_label)
    }
}

impl Disk for Folder {
    fn append(&mut self, entries: &[Entry], hard_state: &HardState) -> Result<()> {
        let mut batch = LogBatch::default();
        batch.add_entries::<Entries>(GROUP, entries)?;
        let kept = entries.first().map_or(self.mark.index, |first| first.index - 1);
        self.write(batch, hard_state, kept, kept + entries.len() as u64, false)
    }

    fn save_snapshot(
        &mut self,
        snapshot: &Snapshot,
        hard_state: &HardState,
        keep_from: Option<u64>,
    ) -> Result<()> {
        let mut batch = LogBatch::default();
        batch.add_command(GROUP, keep_from.map_or(Command::Clean, |index| Command::Compact { index }));
        batch.put_message(GROUP, SNAPSHOT.to_vec(), snapshot)?;
        let index = if keep_from.is_some() { self.mark.index } else { snapshot.get_metadata().index };
        self.write(batch, hard_state, index, index, true)?;
        let purge = || -> Result<_> { Ok(catch_failed_sync(|| self.engine.purge_expired_files())??) };
        purge().map(drop).map_err(|error| self.give_up(error))
    }
}
