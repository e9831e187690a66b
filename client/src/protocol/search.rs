//! The search for the leader: which node to try next, when, and how long there has been none.

use std::time::Duration;

/// The pause after trying every node, while an election may be about to end or a request is waiting.
const SHORT_PAUSE: Duration = Duration::from_millis(40);
const LONG_PAUSE: Duration = Duration::from_millis(500);
const LONG_OUTAGE: Duration = Duration::from_secs(3);
const SHUN: Duration = Duration::from_secs(2);

pub(super) struct Search {
    addresses: Vec<String>,
    turn: usize,
    current: String,
    suggested: Option<String>,
    /// Whether `current` was suggested. Its own suggestion is not taken, so two nodes can't hide a third.
    followed: bool,
    /// The last node to fall silent, and when.
    silent: Option<(String, Duration)>,
    tried_in_lap: usize,
    rejections: usize,
    failed_at: Duration,
    outage_since: Option<Duration>,
    last_failure: String,
}

impl Search {
    pub fn new(addresses: Vec<String>) -> Self {
        assert!(!addresses.is_empty(), "a session needs an address");
        Self {
            addresses,
            turn: 0,
            current: String::new(),
            suggested: None,
            followed: false,
            silent: None,
            tried_in_lap: 0,
            rejections: 0,
            failed_at: Duration::ZERO,
            outage_since: None,
            last_failure: "no node has answered yet".into(),
        }
    }

    pub fn next(&mut self, now: Duration, hurry: bool) -> Option<String> {
        let since = *self.outage_since.get_or_insert(now);
        if self.suggested.is_none() && self.tried_in_lap >= self.addresses.len() {
            let pause = if hurry || now < since + LONG_OUTAGE { SHORT_PAUSE } else { LONG_PAUSE };
            if now < self.failed_at + pause {
                return None;
            }
            self.tried_in_lap = 0;
        }
        self.followed = self.suggested.is_some();
        self.current = self.suggested.take().unwrap_or_else(|| self.take_turn(now));
        Some(self.current.clone())
    }

    /// Passes over the node that has just failed, and one that was silent: each try of it costs a time-out.
    fn take_turn(&mut self, now: Duration) -> String {
        let silent = self.silent.as_ref().filter(|(_, at)| now < *at + SHUN).map(|(address, _)| address);
        let address = |turn: usize| &self.addresses[turn % self.addresses.len()];
        let lap = (self.turn..self.turn + self.addresses.len())
            .min_by_key(|&turn| (Some(address(turn)) == silent, *address(turn) == self.current));
        let turn = lap.unwrap_or(self.turn);
        self.turn = turn + 1;
        self.tried_in_lap += 1;
        address(turn).clone()
    }

    /// The current node is silent. For a while it is tried only if another suggests it, or there is no other.
    pub fn shun(&mut self, now: Duration) {
        self.silent = Some((self.current.clone(), now));
    }

    pub fn suggest(&mut self, leader: String) {
        if !leader.is_empty() && !self.followed {
            self.suggested = Some(leader);
        }
    }

    pub fn try_again(&mut self) {
        self.suggest(self.current.clone());
    }

    pub fn failed(&mut self, now: Duration, reason: &str, rejected: bool) {
        self.outage_since.get_or_insert(now);
        self.failed_at = now;
        self.rejections = if rejected { self.rejections + 1 } else { 0 };
        self.last_failure = format!("{}: {reason}", self.current);
    }

    pub fn found(&mut self) {
        self.outage_since = None;
        self.followed = false;
        self.tried_in_lap = 0;
        self.rejections = 0;
    }

    /// Since when there has been no leader.
    pub fn outage(&self) -> Option<Duration> {
        self.outage_since
    }

    /// Whether every node turns this service away. One alone may be part-way through a change of tokens.
    pub fn is_rejected(&self) -> bool {
        self.rejections >= self.addresses.len()
    }

    pub fn last_failure(&self) -> &str {
        &self.last_failure
    }
}
