//! The task that dials, reads the stream and keeps time for the session.

use std::{
    sync::{Arc, atomic::Ordering},
    task::Poll,
    time::Duration,
};

use futures_util::{Stream, stream};
use rescind_proto::{ClientMessage, server_message::Body as Answer};
use tokio::time::sleep;

use super::{Shared, dial};
use crate::{Error, ErrorKind};

const TICK: Duration = Duration::from_millis(100);
const TICK_WITHOUT_STREAM: Duration = Duration::from_millis(20);

pub(super) struct Driver(pub Arc<Shared>);

impl Driver {
    pub async fn run(self) {
        let mut connected = true;
        while !self.tick() {
            let dialled = self.0.with(|session, now| session.dial(now).zip(session.stream()));
            let Some((address, stream)) = dialled else {
                sleep(TICK_WITHOUT_STREAM).await;
                continue;
            };
            let was_connected = std::mem::take(&mut connected);
            let ended = tokio::select! {
                ended = self.converse(&address, stream, &mut connected) => ended,
                () = self.keep_time(stream) => Ok(()),
            };
            if let Err(error) = ended {
                // Once an outage, not once an attempt.
                if was_connected || connected {
                    tracing::info!(address, %error, "looking for the coordinator's leader");
                }
                let rejected = error.kind() == ErrorKind::Config;
                self.0.with(|session, now| session.disconnected(now, &error.to_string(), rejected));
            }
            connected = false;
        }
    }

    /// Whether the session has closed.
    fn tick(&self) -> bool {
        self.0.with(|session, now| {
            session.tick(now);
            session.is_closed(now)
        })
    }

    /// Returns when the session has no more use for the stream.
    async fn keep_time(&self, stream: u64) {
        while !self.tick() && self.0.with(|session, _| session.stream()) == Some(stream) {
            sleep(TICK).await;
        }
    }

    async fn converse(&self, address: &str, stream: u64, connected: &mut bool) -> Result<(), Error> {
        let mut incoming = self.0.dialer.open(address, outgoing(self.0.clone(), stream)).await?;
        while let Some(message) = incoming.message().await.map_err(dial::broken)? {
            if matches!(message.body, Some(Answer::Welcome(_))) {
                *connected = true;
                tracing::debug!(address, "connected to the coordinator's leader");
            }
            let wanted = self.0.with(|session, now| {
                session.receive(now, message);
                session.stream() == Some(stream) && !session.is_closed(now)
            });
            if !wanted {
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::Unavailable, "it closed the stream"))
    }
}

/// If its runtime stops first, the next request starts another driver on its own.
impl Drop for Driver {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.session.disconnected(self.0.epoch.elapsed(), "its runtime stopped", false);
        self.0.driven.store(false, Ordering::Release);
        let writer = state.writer.take();
        drop(state);
        writer.into_iter().for_each(std::task::Waker::wake);
    }
}

fn outgoing(shared: Arc<Shared>, stream: u64) -> impl Stream<Item = ClientMessage> {
    stream::poll_fn(move |task| {
        let mut state = shared.state.lock();
        if state.session.stream() != Some(stream) {
            return Poll::Ready(None);
        }
        let message = state.session.poll_transmit();
        if message.is_none() {
            state.writer = Some(task.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(message)
    })
}
