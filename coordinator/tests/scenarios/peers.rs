//! What a node does about peers that are broken, wiped or astray.

use raft::prelude::{Entry, Message, MessageType};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rescind_coordinator::node::{Envelope, Input};

use crate::{cluster::identity, play::Play};

/// From node 1, which leads at first, to node 2.
fn heartbeat(play: &Play) -> Envelope {
    let term = play.cluster.nodes[0].view().raft.term;
    let message = Message { msg_type: MessageType::MsgHeartbeat, from: 1, to: 2, term, ..Message::default() };
    Envelope { from: identity(1), cluster: play.cluster.state().cluster, to_folder: 2, message }
}

fn fault(play: &mut Play, envelope: Envelope) -> String {
    play.cluster.give(1, Input::Peer(Box::new(envelope))).unwrap_err().to_string()
}

#[test]
fn a_node_that_has_lost_acknowledged_entries_stops() {
    let mut play = Play::new();
    let mut envelope = heartbeat(&play);
    envelope.message.commit = 1000;
    assert!(fault(&mut play, envelope).contains("rescind cluster remove 2"));
}

#[test]
fn a_node_that_is_known_by_another_folder_stops() {
    let mut play = Play::new();
    let envelope = Envelope { to_folder: 99, ..heartbeat(&play) };
    assert!(fault(&mut play, envelope).contains("wiped"));
}

#[test]
fn another_cluster_or_a_wiped_peer_is_not_listened_to() {
    let mut play = Play::new();
    play.step("sleep 500");
    let term = play.cluster.nodes[1].view().raft.term;
    let mut wiped = (*identity(1)).clone();
    wiped.member.folder = 99;
    for mut envelope in
        [Envelope { cluster: 5, ..heartbeat(&play) }, Envelope { from: wiped.into(), ..heartbeat(&play) }]
    {
        envelope.message.term += 10;
        play.cluster.give(1, Input::Peer(Box::new(envelope))).unwrap();
        assert_eq!(play.cluster.nodes[1].view().raft.term, term);
    }
}

#[test]
fn malformed_raft_messages_are_dropped() {
    use MessageType::*;
    let mut play = Play::new();
    let mut random = StdRng::seed_from_u64(1);
    let kinds = [
        MsgHup,
        MsgBeat,
        MsgPropose,
        MsgAppend,
        MsgAppendResponse,
        MsgSnapshot,
        MsgReadIndex,
        MsgReadIndexResp,
        MsgTransferLeader,
        MsgCheckQuorum,
    ];
    for round in 0..500 {
        let (from, to) = [(1, 2), (2, 1)][round % 2];
        let mut envelope = Envelope { from: identity(from), to_folder: to, ..heartbeat(&play) };
        let message = &mut envelope.message;
        (message.from, message.to, message.msg_type) = (from, to, kinds[random.random_range(0..kinds.len())]);
        message.index = random.random_range(1000..2000);
        message.term *= random.random_range(0..2);
        message.entries.push(Entry { index: random.random_range(0..9), ..Entry::default() });
        play.cluster.give(to as usize - 1, Input::Peer(Box::new(envelope))).unwrap();
        play.cluster.settle();
    }
    assert_eq!(play.step("A write x:1"), ["A write: done"]);
    play.cluster.assert_agreement();
}

#[test]
fn a_false_alarm_causes_no_election() {
    let mut play = Play::new();
    let term = play.cluster.nodes[0].view().raft.term;
    play.cluster.cut_off = Some(1);
    play.cluster.give(1, Input::PeerLost(1)).unwrap();
    play.step("sleep 5000");
    play.cluster.assert_agreement();
    assert!(play.cluster.nodes[0].is_serving());
    assert_eq!(play.cluster.nodes[0].view().raft.term, term);
}

#[test]
fn a_node_that_is_far_behind_catches_up_by_snapshot() {
    let mut play = Play::new();
    play.cluster.cut_off = Some(2);
    for key in 0..100 {
        play.step(&format!("A write x:{key}"));
    }
    let behind = play.cluster.nodes[2].view().raft.applied;
    assert!(play.cluster.nodes[0].view().raft.snapshot_index > behind + 50);
    play.cluster.assert_agreement();
    assert_eq!(play.cluster.nodes[2].state().locks.key_count(), 100);
}
