//! Random lock traffic from seeds. With no time passing, only a hand-off or a broken cycle can end a wait.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::play::Play;

const TRANSACTIONS: usize = 6;

#[derive(Default)]
struct Model {
    /// The keys of the request that is unanswered.
    awaited: Option<String>,
    is_waiting: bool,
    is_over: bool,
    /// Whether each is exclusive.
    held: BTreeMap<char, bool>,
    steps_left: u32,
}

#[test]
fn every_wait_ends_and_no_two_hold_a_key_in_conflict() {
    let mut deadlocks = 0;
    for seed in 0..150 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut play = Play::new();
        let mut models: Vec<Model> =
            (0..TRANSACTIONS).map(|_| Model { steps_left: 3, ..Model::default() }).collect();
        (0..TRANSACTIONS).for_each(|index| drop(play.step(&format!("T{index} begin"))));
        while models.iter().any(|model| !model.is_over) {
            let free: Vec<usize> = (0..TRANSACTIONS)
                .filter(|&index| !models[index].is_over && !models[index].is_waiting)
                .collect();
            assert!(!free.is_empty(), "seed {seed}: everybody waits");
            let index = free[random.random_range(0..free.len())];
            let model = &mut models[index];
            let request = match model.awaited.take() {
                Some(keys) => {
                    for key in keys.split_whitespace() {
                        *model.held.entry(key.chars().last().unwrap()).or_default() |= key.starts_with('x');
                    }
                    format!("lock {keys}")
                }
                None if model.steps_left == 0 => "commit".into(),
                None => {
                    let count = random.random_range(1..=2);
                    let key = |_| {
                        format!(" {}:{}", ["s", "x"][random.random_range(0..2)], random.random_range(0..4))
                    };
                    model.steps_left -= 1;
                    format!("reserve {}", model.awaited.insert((0..count).map(key).collect()))
                }
            };
            model.is_waiting = true;
            for line in play.step(&format!("T{index} {request}")) {
                let (who, answer) = line[1..].split_once(' ').unwrap();
                let model = &mut models[who.parse::<usize>().unwrap()];
                model.is_waiting = false;
                if !answer.ends_with("done") {
                    assert!(
                        answer.starts_with("reserve: Deadlock") || answer == "commit: Committed",
                        "seed {seed}: {line}"
                    );
                    deadlocks += usize::from(answer.starts_with("reserve"));
                    *model = Model { is_over: true, ..Model::default() };
                }
            }
            for key in '0'..'4' {
                let modes: Vec<bool> =
                    models.iter().filter_map(|model| model.held.get(&key).copied()).collect();
                assert!(
                    modes.len() < 2 || !modes.contains(&true),
                    "seed {seed}: key {key} is held in conflict"
                );
            }
        }
        assert_eq!(play.step("z check x:0..4"), ["z check: blocked on []"], "seed {seed}");
    }
    assert!(deadlocks > 100, "only {deadlocks} cycles were met");
}
