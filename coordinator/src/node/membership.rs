//! Who belongs to the cluster: telling members from strangers, and adding, removing and moving on.

use ::raft::prelude::{ConfChangeType, MessageType};
use anyhow::{Result, ensure};

use super::{Change, Config, Envelope, Failure, Identity, Machine, Network, Node, Reply};
use crate::{
    leader::Sequel,
    raft::{Disk, Status, replace_me},
    state::{Command, Member, NodeId, State},
};

/// How long an admin waits for a change. One that takes longer goes on without them.
const CHANGE_TIMEOUT_MS: u64 = 30_000;
/// A learner this close to the end of the log gets its vote.
const CAUGHT_UP_ENTRIES: u64 = 256;

fn is_caught_up(status: &Status, id: NodeId) -> bool {
    let peer = status.peers.get(&id).filter(|peer| peer.active && peer.matched > 0);
    peer.is_some_and(|peer| peer.matched + CAUGHT_UP_ENTRIES >= status.committed)
}

/// A folder that knows none of the peers would run a second cluster, at an address that services take for theirs.
pub(super) fn check_peers(config: &Config, state: &State, status: &Status) -> Result<()> {
    let mut others = config.peers.keys().filter(|&&id| id != config.identity.id).peekable();
    let is_known =
        |id| status.voters.contains(id) || status.learners.contains(id) || state.retired.contains(id);
    ensure!(
        status.voters.is_empty() || others.peek().is_none() || others.any(is_known),
        "the data folder belongs to a cluster of the nodes {:?}, which has none of the other --peers. To found a \
         cluster, use an empty folder; to grow this one, leave out --peers and use `rescind cluster add`",
        status.voters,
    );
    Ok(())
}

impl<D: Disk, N: Network> Node<D, N> {
    pub(super) fn receive(&mut self, envelope: Envelope) -> Result<()> {
        let Envelope { from, cluster, to_folder, to_reached, message } = envelope;
        let (state, own) = (&self.machine.state, &self.machine.config.identity);
        if message.from != from.id || message.to != own.id {
            return Ok(());
        }
        if cluster != 0 && state.cluster != 0 && cluster != state.cluster {
            // A node that has a leader is in the right place, and the sender is the one astray.
            ensure!(
                message.msg_type != MessageType::MsgHeartbeat || self.replica.leader().is_some(),
                "the data folder belongs to cluster {:016x}, but this node's peers are cluster {cluster:016x}. Start \
                 it on its own folder, or replace it with a node that has a new id and an empty folder",
                state.cluster,
            );
            return Ok(());
        }
        ensure!(
            [0, own.member.folder].contains(&to_folder),
            "the cluster knows node {} by another data folder: this one was wiped or swapped, and has lost its votes. {}",
            own.id,
            replace_me(own.id),
        );
        let known_folder = state.members.get(&from.id).map_or(0, |member| member.folder);
        if state.retired.contains(&from.id) || ![0, from.member.folder].contains(&known_folder) {
            return Ok(());
        }
        if message.msg_type == MessageType::MsgHeartbeatResponse {
            self.introduce(&from);
        }
        self.machine.heard.insert(from.id, from);
        self.replica.step(message, to_reached)
    }

    /// Records a member's folder and addresses, if this node leads and they are news.
    pub(super) fn introduce(&mut self, identity: &Identity) {
        let Some(tenure) = &mut self.machine.tenure else { return };
        if self.machine.state.members.get(&identity.id) != Some(&identity.member)
            && self.replica.status().peers.contains_key(&identity.id)
        {
            tenure.leader.propose(Command::Introduce(identity.id, identity.member.clone()), Sequel::Nothing);
        }
    }

    /// Otherwise a leader that joined later could not reach a founder that has been down from the start.
    pub(super) fn introduce_absent_founders(&mut self) {
        let Machine { config, state, .. } = &self.machine;
        let mut absent = config.peers.clone();
        absent.retain(|id, _| *id != config.identity.id && !state.members.contains_key(id));
        for (id, address) in absent {
            self.introduce(&Identity { id, member: Member { address, ..Member::default() } });
        }
    }

    pub(super) fn change(&mut self, change: Change, reply: Reply<()>) {
        match self.begin_change(&change) {
            Ok(()) => self.changes.push((change, reply, self.machine.clock_ms + CHANGE_TIMEOUT_MS)),
            Err(reason) => drop(reply.send(Err(Failure::Refused(reason)))),
        }
    }

    fn begin_change(&mut self, change: &Change) -> Result<(), String> {
        let (status, own) = (self.replica.status(), self.machine.config.identity.id);
        let state = &self.machine.state;
        let able = |id: &NodeId| status.voters.contains(id) && is_caught_up(&status, *id);
        let is_taken = match *change {
            Change::Add { id: 0, .. } => return Err("a node's id is at least 1".into()),
            Change::Add { id, .. } if state.retired.contains(&id) => {
                return Err(format!("id {id} was removed, and is never used again: give the node a new id"));
            }
            Change::Add { id, ref address } if status.peers.contains_key(&id) => {
                let is_repeat = state.members.get(&id).is_some_and(|member| member.address == *address);
                return if is_repeat { Ok(()) } else { Err(format!("node {id} is a member already")) };
            }
            Change::Add { id, ref address } => {
                crate::settings::check_address(address)?;
                crate::settings::check_address(&self.machine.config.identity.member.address)
                    .map_err(|cause| format!("restart node {own} with --advertise first: {cause}"))?;
                self.replica.propose_membership(ConfChangeType::AddLearnerNode, id, address)
            }
            Change::Remove(id) if state.retired.contains(&id) => true,
            Change::Remove(id) | Change::MoveLeader(Some(id)) if !status.peers.contains_key(&id) => {
                return Err(format!("node {id} is not a member"));
            }
            Change::Remove(id) if id == own => {
                return Err(format!("node {id} is the leader: run `rescind cluster move-leader` first"));
            }
            Change::Remove(id) => {
                let staying: Vec<&NodeId> = status.voters.iter().filter(|&&voter| voter != id).collect();
                if staying.iter().filter(|voter| able(voter)).count() <= staying.len() / 2 {
                    return Err(format!("without node {id}, too few of the rest are up to make a quorum"));
                }
                self.replica.propose_membership(ConfChangeType::RemoveNode, id, "")
            }
            Change::MoveLeader(Some(id)) if id == own => true,
            Change::MoveLeader(wanted) => {
                let others = status
                    .voters
                    .iter()
                    .filter(|&id| *id != own && able(id) && wanted.is_none_or(|wanted| wanted == *id));
                let Some(&successor) = others.max_by_key(|id| status.peers[id].matched) else {
                    return Err("no such voter is up and caught up to take over".into());
                };
                self.replica.hand_over(successor);
                true
            }
        };
        if is_taken {
            Ok(())
        } else {
            Err("another change of members is under way: try again in a moment".into())
        }
    }

    /// Gives learners their votes, and answers the changes that are done or overdue.
    pub(super) fn tend_membership(&mut self) {
        if self.changes.is_empty() && !self.replica.has_learners() {
            return;
        }
        let status = self.replica.status();
        if let Some(&ready) = status.learners.iter().find(|&&id| is_caught_up(&status, id)) {
            self.replica.propose_membership(ConfChangeType::AddNode, ready, "");
        }
        let own = self.machine.config.identity.id;
        for (change, reply, until_ms) in std::mem::take(&mut self.changes) {
            let (is_done, delay) = match change {
                Change::Add { id, .. } => (
                    status.voters.contains(&id),
                    "it is listed without a vote until it has caught up; is it running with --join?",
                ),
                Change::Remove(id) => {
                    (self.machine.state.retired.contains(&id), "no quorum has agreed to the removal yet")
                }
                Change::MoveLeader(to) => (
                    status.leader.is_some_and(|now| to.map_or(now != own, |to| to == now)),
                    "the other node did not take over",
                ),
            };
            let was_called_off =
                matches!(change, Change::MoveLeader(_)) && self.replica.serving_term().is_some();
            if is_done {
                let _ = reply.send(Ok(()));
            } else if was_called_off || until_ms <= self.machine.clock_ms {
                let _ = reply.send(Err(Failure::Refused(delay.into())));
            } else {
                self.changes.push((change, reply, until_ms));
            }
        }
    }
}
