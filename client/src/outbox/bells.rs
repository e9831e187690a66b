//! Wakes this process's relays when it has sent a message, so that they need not wait for their next poll.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct Bells(Mutex<HashMap<String, watch::Sender<()>>>);

impl Bells {
    pub fn listen(&self, topic: &str) -> watch::Receiver<()> {
        let mut topics = self.0.lock();
        topics.retain(|_, bell| !bell.is_closed());
        topics.entry(topic.to_owned()).or_default().subscribe()
    }

    pub fn ring(&self, topic: &str) {
        self.0.lock().get(topic).into_iter().for_each(|bell| bell.send_replace(()));
    }

    pub fn ring_all(&self) {
        self.0.lock().values().for_each(|bell| bell.send_replace(()));
    }
}

/// Rings when dropped, which a local transaction does as it ends.
pub(crate) struct Bell {
    pub bells: Arc<Bells>,
    pub topic: String,
}

impl Drop for Bell {
    fn drop(&mut self) {
        self.bells.ring(&self.topic);
    }
}
