//! The part of a node that raft drives: it applies entries to the state, and tells the leader what came of them.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use ::raft::prelude::{ConfChange, ConfChangeType, Message};
use anyhow::{Context, Result};
use rescind_proto::{NotLeader, ServerMessage, server_message::Body};

use super::{Config, Envelope, Identity, Network};
use crate::{
    leader::{Leader, Read, Sequel, SessionId},
    raft::Host,
    state::{Batch, Effect, NodeId, State},
};

pub(super) struct Machine<N> {
    pub config: Config,
    pub state: State,
    pub tenure: Option<Tenure>,
    pub network: N,
    /// Where peers said that they are, for answering one that the state does not list yet.
    pub heard: BTreeMap<NodeId, Arc<Identity>>,
    identity: Arc<Identity>,
    pub clock_ms: u64,
    effects: Vec<Effect>,
}

/// An unbroken time as the serving leader.
pub(super) struct Tenure {
    pub term: u64,
    pub leader: Leader,
    /// By the index of their entry.
    pub proposed: VecDeque<(u64, Vec<Sequel>)>,
    pub reads: BTreeMap<u64, Vec<Read>>,
    /// By this node's clock, when it last proposed an entry, and last asked about reads.
    pub proposed_at_ms: u64,
    pub read_at_ms: u64,
    /// This node's clock, and cluster time, when it began.
    began_ms: (u64, u64),
}

impl<N: Network> Machine<N> {
    pub(super) fn new(config: Config, network: N) -> Self {
        let identity = Arc::new(config.identity.clone());
        let (state, heard, effects) = Default::default();
        Self { config, state, tenure: None, network, heard, identity, clock_ms: 0, effects }
    }

    pub(super) fn set_clock(&mut self, clock_ms: u64) {
        self.clock_ms = self.clock_ms.max(clock_ms);
        if let Some(Tenure { leader, began_ms: (clock_ms, cluster_ms), .. }) = &mut self.tenure {
            leader.now_ms = self.state.now_ms.max(*cluster_ms + (self.clock_ms - *clock_ms));
        }
    }

    pub(super) fn take_office(&mut self, term: u64, leader: Leader) {
        let began_ms = (self.clock_ms, self.state.now_ms);
        let (proposed, reads) = Default::default();
        self.tenure =
            Some(Tenure { term, leader, proposed, reads, proposed_at_ms: 0, read_at_ms: 0, began_ms });
    }

    /// Drops the leader's duties. Its clients resend what is unanswered to the next.
    pub(super) fn resign(&mut self, successor: Option<NodeId>) {
        self.deliver();
        if let Some(tenure) = self.tenure.take() {
            tracing::info!(term = tenure.term, "this node no longer leads");
            tenure.leader.session_ids().for_each(|session| self.redirect(session, successor));
        }
    }

    pub(super) fn redirect(&mut self, session: SessionId, leader: Option<NodeId>) {
        let leader = leader.filter(|&id| id != self.identity.id);
        let leader_address = leader.and_then(|id| self.address(id)).unwrap_or_default().to_owned();
        self.network.to_session(
            session,
            ServerMessage { id: 0, body: Some(Body::NotLeader(NotLeader { leader_address })) },
        );
        self.network.close(session);
    }

    pub(super) fn deliver(&mut self) {
        if let Some(Tenure { leader, .. }) = &mut self.tenure {
            leader
                .out
                .messages
                .drain(..)
                .for_each(|(session, message)| self.network.to_session(session, message));
            leader.out.closed.drain(..).for_each(|session| self.network.close(session));
            for transaction in leader.out.traced.drain(..).filter_map(|xid| self.state.find(xid)) {
                self.network.trace(&self.state, transaction);
            }
        }
    }

    fn address(&self, id: NodeId) -> Option<&str> {
        let heard = || self.heard.get(&id).map(|identity| &identity.member);
        let learned = || heard().or(self.state.members.get(&id)).map(|member| &member.address);
        self.config.peers.get(&id).or_else(learned).map(String::as_str)
    }
}

impl<N: Network> Host for Machine<N> {
    fn send(&mut self, message: Message) -> bool {
        let Some(address) = self.address(message.to).map(str::to_owned) else { return false };
        let to_folder = self.state.members.get(&message.to).map_or(0, |member| member.folder);
        let to_reached = self.state.reached.get(&message.to).copied().unwrap_or(0);
        let envelope = Envelope {
            from: self.identity.clone(),
            cluster: self.state.cluster,
            to_folder,
            to_reached,
            message,
        };
        self.network.to_peer(&address, envelope)
    }

    fn apply(&mut self, index: u64, term: u64, data: &[u8]) -> Result<()> {
        let batch: Batch =
            postcard::from_bytes(data).with_context(|| format!("log entry {index} cannot be read"))?;
        let Self { state, effects, .. } = self;
        state.note_reached(&batch.reached);
        state.advance(batch.now_ms, effects);
        let Some(Tenure { leader, proposed, .. }) = self.tenure.as_mut().filter(|tenure| tenure.term == term)
        else {
            batch.commands.into_iter().for_each(|command| drop(state.apply(command, effects)));
            effects.clear();
            return Ok(());
        };
        leader.react(state, effects);
        // An entry from before a hand-over that failed has no sequels.
        let mut sequels =
            proposed.pop_front_if(|(proposed_at, _)| *proposed_at == index).unwrap_or_default().1.into_iter();
        for command in batch.commands {
            let answer = state.apply(command, effects);
            leader.react(state, effects);
            if let Some(sequel) = sequels.next() {
                leader.applied(state, sequel, answer);
            }
        }
        // Callers need not wait for the sync of the entries that follow.
        self.deliver();
        Ok(())
    }

    fn change_membership(&mut self, change: &ConfChange) {
        let id = change.node_id;
        match change.change_type {
            ConfChangeType::AddLearnerNode => {
                self.state.members.entry(id).or_default().address =
                    String::from_utf8_lossy(&change.context).into();
            }
            ConfChangeType::AddNode => {}
            ConfChangeType::RemoveNode => {
                self.state.members.remove(&id);
                self.state.reached.remove(&id);
                self.state.retired.insert(id);
                self.heard.remove(&id);
            }
        }
    }

    fn confirm_read(&mut self, number: u64) {
        if let Some(Tenure { leader, reads, .. }) = &mut self.tenure {
            reads.remove(&number).into_iter().flatten().for_each(|read| leader.confirmed(&self.state, read));
        }
        self.deliver();
    }

    fn snapshot(&self) -> Vec<u8> {
        self.state.encode()
    }

    fn restore(&mut self, snapshot: &[u8]) -> Result<()> {
        self.resign(None);
        self.state = State::decode(snapshot).context("the snapshot cannot be read")?;
        Ok(())
    }
}
