//! The followers that a quorum can do without. They are sent a tick's worth of messages as one.
//!
//! To raft that is only a slow link. It saves a spare nearly all of its wake-ups and syncs, and the leader the
//! sending and the answers. If a follower that is counted on stalls, a spare overtakes it at the next tick, and
//! takes its place.

use std::{cmp::Reverse, collections::BTreeMap};

use ::raft::{
    ProgressState, Raft, StateRole, Storage,
    prelude::{Message, MessageType},
};

use super::{MAX_APPEND_BYTES, watch::Watch};

#[derive(Default)]
pub(super) struct Spares {
    held: BTreeMap<u64, Held>,
    /// Whether a tick has passed since they were last sent anything.
    pub is_due: bool,
}

#[derive(Default)]
struct Held {
    append: Option<Message>,
    append_bytes: u64,
    /// The latest, which also confirms the reads that earlier ones asked about.
    heartbeat: Option<Message>,
}

impl Spares {
    /// Of these messages and those held before, the ones to send now.
    pub(super) fn sort<S: Storage>(
        &mut self,
        raft: &Raft<S>,
        watch: &Watch,
        messages: Vec<Message>,
    ) -> Vec<Message> {
        let mut now = Vec::new();
        if messages.is_empty() && !self.is_due {
            return now;
        }
        let spares = self.choose(raft, watch);
        for (_, mut held) in self.held.extract_if(.., |peer, _| !spares.contains(peer)) {
            held.release(&mut now);
        }
        spares.into_iter().for_each(|peer| _ = self.held.entry(peer).or_default());
        for message in messages {
            match self.held.get_mut(&message.to) {
                Some(held) => held.add(message, &mut now),
                None => now.push(message),
            }
        }
        if std::mem::take(&mut self.is_due) {
            self.held.values_mut().for_each(|held| held.release(&mut now));
        }
        now
    }

    /// How many entries wait for the next tick to be sent to this peer.
    pub(super) fn held_entries(&self, peer: u64) -> u64 {
        self.held.get(&peer).and_then(|held| held.append.as_ref()).map_or(0, |it| it.entries.len() as u64)
    }

    fn choose<S: Storage>(&self, raft: &Raft<S>, watch: &Watch) -> Vec<u64> {
        if raft.state != StateRole::Leader || raft.lead_transferee.is_some() {
            return Vec::new();
        }
        let voters = raft.prs().conf().voters();
        let mut followers: Vec<_> = (raft.prs().iter())
            .filter(|&(&id, it)| id != raft.id && voters.contains(id) && it.state == ProgressState::Replicate)
            .map(|(&id, it)| (!watch.is_prompt(id), Reverse(it.matched), self.held.contains_key(&id), id))
            .collect();
        followers.sort_unstable();
        followers.into_iter().skip(voters.ids().iter().count() / 2).map(|(.., id)| id).collect()
    }
}

impl Held {
    fn add(&mut self, mut message: Message, now: &mut Vec<Message>) {
        match message.msg_type {
            MessageType::MsgHeartbeat => self.heartbeat = Some(message),
            MessageType::MsgAppend => {
                let bytes: u64 = message.entries.iter().map(|entry| entry.data.len() as u64).sum();
                let fits = self.append_bytes + bytes <= MAX_APPEND_BYTES;
                match self.append.as_mut().filter(|earlier| fits && continues(earlier, &message)) {
                    Some(earlier) => {
                        message.take_entries().into_iter().for_each(|entry| earlier.entries.push(entry));
                        earlier.commit = message.commit;
                        self.append_bytes += bytes;
                    }
                    None => {
                        now.extend(self.append.replace(message));
                        self.append_bytes = bytes;
                    }
                }
            }
            _ => now.push(message),
        }
    }

    fn release(&mut self, now: &mut Vec<Message>) {
        now.extend(self.append.take().into_iter().chain(self.heartbeat.take()));
    }
}

/// A leader never changes its log within a term, so two such appends are one stretch of it.
fn continues(earlier: &Message, later: &Message) -> bool {
    earlier.term == later.term && earlier.index + earlier.entries.len() as u64 == later.index
}
