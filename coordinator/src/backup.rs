//! The backup file: a header, the state as a snapshot holds it, and a checksum. A data folder can stand in for one.

use ::raft::prelude::EntryType;
use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::{
    FORMAT_VERSION,
    raft::Stored,
    state::{Batch, State},
};

const MAGIC: &[u8] = b"rescind backup\n";

pub(crate) fn encode(state: &State) -> Vec<u8> {
    let mut bytes = [MAGIC, &FORMAT_VERSION.to_le_bytes(), &state.encode()].concat();
    bytes.extend(Sha256::digest(&bytes));
    bytes
}

pub(crate) fn decode(bytes: &[u8]) -> Result<State> {
    ensure!(bytes.starts_with(MAGIC), "it is not a backup made by `rescind cluster backup`");
    let whole =
        bytes.split_last_chunk::<32>().filter(|(body, checksum)| Sha256::digest(body)[..] == checksum[..]);
    let Some((version, state)) = whole.and_then(|(body, _)| body.get(MAGIC.len()..)?.split_first_chunk())
    else {
        bail!("it is damaged or cut short");
    };
    let version = u32::from_le_bytes(*version);
    ensure!(
        version <= FORMAT_VERSION,
        "it has format {version}, and this program reads up to {FORMAT_VERSION}: upgrade it"
    );
    State::decode(state).context("its contents cannot be read")
}

/// The state as far as a node knew its log to be committed. Later entries may have been overruled.
pub(crate) fn replay(stored: &Stored) -> Result<State> {
    ensure!(!stored.snapshot.is_empty(), "its node never joined a cluster");
    let mut state = State::decode(&stored.snapshot.data).context("its snapshot cannot be read")?;
    let committed = stored.snapshot.get_metadata().index + 1..=stored.hard_state.commit;
    for entry in stored.entries.iter().filter(|entry| committed.contains(&entry.index)) {
        if entry.entry_type == EntryType::EntryNormal && !entry.data.is_empty() {
            let batch: Batch = postcard::from_bytes(&entry.data)
                .with_context(|| format!("log entry {} cannot be read", entry.index))?;
            let mut effects = Vec::new();
            state.advance(batch.now_ms, &mut effects);
            batch.commands.into_iter().for_each(|command| drop(state.apply(command, &mut effects)));
        }
    }
    Ok(state)
}
