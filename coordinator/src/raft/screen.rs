//! Keeps from raft-rs the messages that would make it panic, and notices when a disk has gone back in time.

use ::raft::{
    Raft, Storage,
    prelude::{EntryType, Message, MessageType::*},
};
use anyhow::{Result, ensure};

/// Whether to step with this message, whose sender knows this node to have held the log up to `reached`. It fails
/// if this node, or the leader, has lost entries that were acknowledged.
pub(super) fn admits<S: Storage>(raft: &Raft<S>, message: &Message, reached: u64) -> Result<bool> {
    if message.to != raft.id || [0, raft.id].contains(&message.from) || message.term == 0 {
        return Ok(false);
    }
    let last_index = raft.raft_log.last_index();
    let is_current = message.term >= raft.term;
    let reached =
        reached.max(if message.msg_type == MsgHeartbeat && is_current { message.commit } else { 0 });
    ensure!(
        reached <= last_index,
        "this node's log ends at entry {last_index}, but it once acknowledged entry {reached}: its data folder was \
         wiped or put back from a copy. {}",
        replace_me(raft.id),
    );
    Ok(match message.msg_type {
        MsgAppend => {
            let is_sound = message.entries.iter().zip(1..).all(|(entry, offset)| {
                message.index.checked_add(offset) == Some(entry.index)
                    && (1..=message.term).contains(&entry.term)
                    && entry.entry_type != EntryType::EntryConfChangeV2
            });
            if is_sound && is_current {
                check_committed(raft, message)?;
            }
            is_sound
        }
        MsgAppendResponse => message.request_snapshot == 0 && (message.reject || message.index <= last_index),
        MsgSnapshot => !message.get_snapshot().is_empty(),
        MsgHeartbeat | MsgHeartbeatResponse | MsgTimeoutNow => true,
        MsgRequestVote | MsgRequestVoteResponse | MsgRequestPreVote | MsgRequestPreVoteResponse => true,
        // Only the leader proposes or reads, and the rest never leave a node.
        _ => false,
    })
}

/// Raft takes it on trust that a leader holds all that was committed, and would let the two logs part silently.
fn check_committed<S: Storage>(raft: &Raft<S>, append: &Message) -> Result<()> {
    let log = &raft.raft_log;
    let entries = append.entries.iter().map(|entry| (entry.index, entry.term));
    for (index, term) in [(append.index, append.log_term)].into_iter().chain(entries) {
        // Raft's term for an entry that it no longer holds is 0.
        ensure!(
            index > log.committed || term == 0 || [0, term].contains(&log.term(index).unwrap_or(0)),
            "the leader has lost entry {index}, which was committed: another node's data folder was put back from a \
             copy, and decisions may have changed. Stop every node, and run `rescind restore` on this folder",
        );
    }
    Ok(())
}

/// The remedy for a node that has forgotten what it promised.
pub(crate) fn replace_me(id: u64) -> String {
    format!(
        "Start a node with a new id on an empty folder, and run `rescind cluster replace {id} NEW_ID ADDRESS`"
    )
}
