//! Scenarios, as text, played against three whole nodes in one thread.
//!
//! In `data/*.txt`, `== ` names a scenario, a plain line is a step, and the indented lines after it are all
//! that any client hears because of it, in any order. `play.rs` has the verbs. Time passes only in `sleep`.

mod cluster;
mod peers;
mod play;
mod random;

use play::Play;

fn run(file: &str) {
    let mut failures = Vec::new();
    for scenario in file.split("== ").skip(1) {
        let mut lines = scenario.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).peekable();
        let name = lines.next().unwrap();
        let mut play = Play::new();
        while let Some(step) = lines.next() {
            let answers = std::iter::from_fn(|| lines.next_if(|line| line.starts_with(' ')));
            let mut expected: Vec<&str> = answers.map(str::trim).collect();
            let mut heard = play.step(step);
            expected.sort_unstable();
            heard.sort_unstable();
            if heard != expected {
                failures.push(format!(
                    "{name}\n  after:    {step}\n  expected: {expected:?}\n  heard:    {heard:?}"
                ));
                break;
            }
        }
        play.cluster.assert_agreement();
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

macro_rules! files {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            run(include_str!(concat!("data/", stringify!($name), ".txt")));
        }
    )*};
}

files!(decisions locks deadlocks phase_two databases);

#[test]
fn a_transaction_with_n_branches_waits_for_n_plus_one_entries() {
    let mut play = Play::new();
    play.step("A write x:9 db=a & A write x:9 db=b & A commit");
    play.step("B begin & sleep 200");
    let entries = |play: &Play| play.cluster.nodes[play.cluster.leader].view().raft.committed;
    let before = entries(&play);
    for step in ["B reserve x:1 db=a", "B write x:1 db=a", "B check x:1 db=b", "B write x:1 db=b", "B commit"]
    {
        assert_eq!(play.step(step).len(), 1);
    }
    assert_eq!(entries(&play) - before, 3);
}

#[test]
fn requests_that_arrive_together_share_an_entry() {
    let mut play = Play::new();
    play.step("A write x:1");
    play.step("B begin & C begin");
    let before = play.cluster.nodes[play.cluster.leader].view().raft.committed;
    assert_eq!(play.step("A commit & B write x:2 & C write x:3").len(), 3);
    assert_eq!(play.cluster.nodes[play.cluster.leader].view().raft.committed, before + 1);
}

/// Anything quadratic in the keys would take hours.
#[test]
fn a_hundred_thousand_keys_are_locked_waited_for_and_handed_over() {
    let mut play = Play::new();
    assert_eq!(play.step("A write x:0..100000"), ["A write: done"]);
    assert_eq!(play.step("B reserve x:0..100000"), [""; 0]);
    assert_eq!(play.step("A commit"), ["B reserve: done", "A commit: Committed"]);
    assert_eq!(play.step("B write x:0..100000"), ["B write: done"]);
    assert_eq!(play.cluster.state().locks.key_count(), 100_000);
    assert_eq!(play.step("B commit"), ["B commit: Committed"]);
    assert_eq!(play.cluster.state().locks.key_count(), 0);
}

#[test]
fn a_hot_row_is_handed_down_its_queue_one_at_a_time() {
    let mut play = Play::new();
    play.step("T0 reserve x:1");
    for waiter in 1..=200 {
        assert_eq!(play.step(&format!("T{waiter} reserve x:1")), [""; 0]);
    }
    for holder in 0..200 {
        assert_eq!(play.step(&format!("T{holder} write x:1")), [format!("T{holder} write: done")]);
        let handed = [format!("T{} reserve: done", holder + 1), format!("T{holder} commit: Committed")];
        assert_eq!(play.step(&format!("T{holder} commit")), handed);
    }
}
