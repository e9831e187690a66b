//! Keeps from raft-rs the messages that would make it panic.

use ::raft::{
    Raft, Storage,
    prelude::{EntryType, Message, MessageType::*},
};
use anyhow::{Result, ensure};

/// Whether to step with this message. It fails if the leader counts on entries that this node has lost.
pub(super) fn admits<S: Storage>(raft: &Raft<S>, message: &Message) -> Result<bool> {
    if message.to != raft.id || [0, raft.id].contains(&message.from) || message.term == 0 {
        return Ok(false);
    }
    let last_index = raft.raft_log.last_index();
    Ok(match message.msg_type {
        MsgHeartbeat => {
            ensure!(
                message.term < raft.term || message.commit <= last_index,
                "this node's log ends at entry {last_index}, but it once acknowledged entry {}: its data folder was \
                 wiped or put back from a copy. Remove it with `rescind cluster remove {}`, and add a node with a \
                 new id and an empty folder",
                message.commit,
                raft.id,
            );
            true
        }
        MsgAppend => message.entries.iter().zip(1..).all(|(entry, offset)| {
            message.index.checked_add(offset) == Some(entry.index)
                && (1..=message.term).contains(&entry.term)
                && entry.entry_type != EntryType::EntryConfChangeV2
        }),
        MsgAppendResponse => message.request_snapshot == 0 && (message.reject || message.index <= last_index),
        MsgSnapshot => !message.get_snapshot().is_empty(),
        MsgHeartbeatResponse | MsgTimeoutNow => true,
        MsgRequestVote | MsgRequestVoteResponse | MsgRequestPreVote | MsgRequestPreVoteResponse => true,
        // Only the leader proposes or reads, and the rest never leave a node.
        _ => false,
    })
}
