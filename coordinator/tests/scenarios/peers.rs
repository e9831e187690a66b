//! What a node does about peers that are broken, wiped or astray.

use protobuf::Message as _;
use raft::prelude::{ConfChange, ConfChangeType, Entry, EntryType, Message, MessageType};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rescind_coordinator::{
    node::{Envelope, Input, Limits, TICK_MS},
    raft::{Stored, founding},
    state::State,
};

use crate::{
    cluster::{Cluster, identity},
    play::Play,
};

/// From node 1, which leads at first, to node 2.
fn heartbeat(play: &Play) -> Envelope {
    let term = play.cluster.nodes[0].view().raft.term;
    let message = Message { msg_type: MessageType::MsgHeartbeat, from: 1, to: 2, term, ..Message::default() };
    Envelope {
        from: identity(1),
        cluster: play.cluster.state().cluster,
        to_folder: 2,
        to_reached: 0,
        message,
    }
}

fn fault(play: &mut Play, envelope: Envelope) -> String {
    play.cluster.give(1, Input::Peer(Box::new(envelope))).unwrap_err().to_string()
}

#[test]
fn a_node_that_has_lost_acknowledged_entries_stops() {
    let mut play = Play::new();
    let mut envelope = heartbeat(&play);
    envelope.message.commit = 1000;
    assert!(fault(&mut play, envelope).contains("rescind cluster replace 2"));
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

#[test]
fn a_node_that_holds_less_than_any_peer_remembers_stops_before_it_votes() {
    let mut play = Play::new();
    play.step("A write x:1");
    play.step("sleep 100");
    let held = play.cluster.state().reached[&2].max(play.cluster.nodes[1].applied());
    play.step("A commit");
    play.step("sleep 100");
    assert!(play.cluster.nodes[2].state().reached[&2] >= held, "a follower knows it too");

    let mut envelope = Envelope { from: identity(3), to_reached: 1000, ..heartbeat(&play) };
    (envelope.message.from, envelope.message.msg_type) = (3, MessageType::MsgRequestPreVoteResponse);
    assert!(fault(&mut play, envelope).contains("put back from a copy"));
}

#[test]
fn a_leader_that_lacks_a_committed_entry_is_not_followed() {
    let mut play = Play::new();
    play.step("A write x:1");
    play.step("sleep 200");
    let (mut envelope, committed) = (heartbeat(&play), play.cluster.nodes[1].applied());
    let message = &mut envelope.message;
    (message.msg_type, message.index, message.log_term) =
        (MessageType::MsgAppend, committed - 1, message.term);
    message.term += 1;
    message.entries.push(Entry { index: committed, term: message.term, ..Entry::default() });
    assert!(fault(&mut play, envelope).contains(&format!("the leader has lost entry {committed}")));
}

/// In simulated milliseconds.
fn time_to_replace_the_leader(play: &mut Play) -> u64 {
    let is_replaced = |play: &Play| play.cluster.nodes[1..].iter().any(|node| node.is_serving());
    let ticks = (1..200).find(|_| {
        play.cluster.tick();
        is_replaced(play)
    });
    ticks.expect("another node leads") * TICK_MS
}

#[test]
fn a_leader_that_is_silent_or_deaf_is_replaced_in_about_one_time_out() {
    let timeout_ms = Limits::default().election_ms;
    for is_heard in [false, true] {
        let mut play = Play::new();
        play.step("A write x:1");
        *(if is_heard { &mut play.cluster.deaf } else { &mut play.cluster.cut_off }) = Some(0);
        let taken_ms = time_to_replace_the_leader(&mut play);
        assert!((timeout_ms - 100..=timeout_ms * 7 / 5).contains(&taken_ms), "{taken_ms} ms");
    }
}

#[test]
fn a_spare_follower_gets_a_ticks_entries_at_once_and_stands_in_within_a_tick() {
    let mut play = Play::new();
    play.step("A write x:0");
    play.step("sleep 200");
    let before = play.cluster.appends;
    for key in 1..=5 {
        assert_eq!(play.step(&format!("A write x:{key}")), ["A write: done"]);
    }
    play.step("sleep 50");
    let sent = [1, 2].map(|node| play.cluster.appends[node] - before[node]);
    assert!(sent == [5, 1] || sent == [1, 5], "{sent:?}");

    play.cluster.cut_off = Some(if sent[0] == 5 { 1 } else { 2 });
    assert_eq!(play.step("A write x:6"), [""; 0]);
    assert_eq!(play.step("sleep 50"), ["A write: done"]);
    assert_eq!(play.step("A write x:7"), ["A write: done"]);
    play.cluster.assert_agreement();
}

/// With one voter left, raft confirms a leader's reads without asking, even if that voter is another node.
#[test]
fn a_leader_that_inherits_its_own_removal_never_serves() {
    let removal = ConfChange { change_type: ConfChangeType::RemoveNode, node_id: 1, ..ConfChange::default() };
    let data = removal.write_to_bytes().unwrap().into();
    let entry = Entry { entry_type: EntryType::EntryConfChange, index: 2, term: 1, data, ..Entry::default() };
    let stored = || Stored { entries: vec![entry.clone()], ..founding(1..=2, State::default().encode()) };
    let mut cluster = Cluster::on(Limits::default(), stored, 0);
    for _ in 0..1000 {
        cluster.tick();
        let raft = cluster.nodes[0].view().raft;
        if raft.voters == [2] {
            assert_eq!(raft.leader, Some(1), "node 1 was to win the first election");
            return assert!(!cluster.nodes[0].is_serving());
        }
    }
    panic!("the removal was never applied");
}
