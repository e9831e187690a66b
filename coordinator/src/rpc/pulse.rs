//! Repeats a node's last heartbeats from another thread while its own is held up, as by a million keys, a large
//! snapshot or a slow sync. Its peers then wait for it, instead of electing a leader that would be held up in turn.
//!
//! To raft this is only a network that repeats messages. A process that is frozen or cut off has no pulse.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use ::raft::prelude::MessageType;
use anyhow::Result;
use parking_lot::Mutex;

use super::peer::Links;
use crate::{node::Envelope, security::Security};

const EVERY: Duration = Duration::from_millis(100);
/// A node that has had no tick for this long is held up.
const HELD_UP: Duration = Duration::from_millis(200);
/// After this long it may hang for good, as on a dead disk, and is better replaced.
const GIVEN_UP: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Pulse(Arc<Mutex<Beats>>);

struct Beats {
    ticked_at: Instant,
    /// By peer: its address, and the last heartbeat or answer to one, with the time of the tick before it.
    last: HashMap<u64, (String, Envelope, Instant)>,
}

impl Pulse {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Mutex::new(Beats { ticked_at: Instant::now(), last: HashMap::new() })))
    }

    pub(crate) fn note_tick(&self) {
        let mut beats = self.0.lock();
        // Judged by the tick before, so that a delay between ticks forgets nobody.
        let before = std::mem::replace(&mut beats.ticked_at, Instant::now());
        beats.last.retain(|_, (.., at)| *at + HELD_UP >= before);
    }

    pub(super) fn note_message(&self, address: &str, envelope: &Envelope) {
        if let MessageType::MsgHeartbeat | MessageType::MsgHeartbeatResponse = envelope.message.msg_type {
            let Beats { ticked_at, last } = &mut *self.0.lock();
            if last.get(&envelope.message.to).is_none_or(|(.., at)| at != ticked_at) {
                last.insert(envelope.message.to, (address.to_owned(), envelope.clone(), *ticked_at));
            }
        }
    }

    pub(crate) async fn keep(self, security: Security) -> Result<()> {
        let mut links = Links::new(security);
        loop {
            tokio::time::sleep(EVERY).await;
            let beats = self.0.lock();
            if (HELD_UP..GIVEN_UP).contains(&beats.ticked_at.elapsed()) {
                beats
                    .last
                    .values()
                    .for_each(|(address, envelope, _)| _ = links.send(address, envelope.clone()));
            }
        }
    }
}
