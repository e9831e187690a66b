//! A relay's settings, and the handle of one that runs.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{Delivery, message::check_topic, rounds::Rounds};
use crate::{Error, ErrorKind, own_table::LONGEST, pool::Chores};

pub(super) type Handler = dyn Fn(Delivery) -> BoxFuture<'static, Result<(), String>> + Send + Sync;

/// Sets up the delivery of one topic's messages. Made by [`Pool::relay`](crate::Pool::relay).
#[must_use = "a relay does nothing until it is spawned"]
pub struct Relay {
    pub(super) chores: Chores,
    pub(super) topic: String,
    pub(super) concurrency: usize,
    pub(super) timeout: Duration,
    pub(super) poll_every: Duration,
    pub(super) keep_given_up: Duration,
}

impl Relay {
    pub(super) fn new(chores: Chores, topic: String) -> Self {
        Self {
            chores,
            topic,
            concurrency: 64,
            timeout: Duration::from_secs(30),
            poll_every: Duration::from_millis(500),
            keep_given_up: Duration::from_secs(14 * 24 * 3600),
        }
    }

    /// How many deliveries run at once. Default: 64.
    pub fn concurrency(mut self, deliveries: usize) -> Self {
        self.concurrency = deliveries;
        self
    }

    /// When a delivery is dropped, and counts as failed. If this process dies, another takes its deliveries
    /// over half as long again after they began. Default: 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(LONGEST / 2);
        self
    }

    /// How often to look for messages that other processes sent. Those sent through this pool, or a clone of
    /// it, go out as their transaction commits. Default: 0.5 s.
    pub fn poll_every(mut self, period: Duration) -> Self {
        self.poll_every = period.min(LONGEST);
        self
    }

    /// How long a message that was given up waits for an admin before it is deleted. Default: 14 days.
    pub fn keep_given_up(mut self, time: Duration) -> Self {
        self.keep_given_up = time.min(LONGEST);
        self
    }

    /// Starts it on the current runtime. `Ok` from the handler deletes the message; an error, a panic or a
    /// timeout has it tried again by its schedule. The handler runs outside any global transaction.
    ///
    /// The relay runs until [`Rescind::shutdown`](crate::Rescind::shutdown), which waits for the deliveries
    /// that are under way, or until the pool closes.
    ///
    /// ```no_run
    /// # #[cfg(feature = "sqlite")]
    /// # fn example(orders: rescind::SqlitePool) -> Result<(), rescind::Error> {
    /// orders.relay("order.placed").spawn(async |message| {
    ///     println!("order {} was placed", message.json::<i64>()?);
    ///     Ok::<_, rescind::Error>(())
    /// })?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn spawn<F, E>(
        self,
        handler: impl Fn(Delivery) -> F + Send + Sync + 'static,
    ) -> Result<RunningRelay, Error>
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: fmt::Display,
    {
        check_topic(&self.topic)?;
        if self.concurrency == 0 || self.timeout.is_zero() {
            let message = format!("the relay of {} needs a concurrency and a timeout above zero", self.topic);
            return Err(Error::new(ErrorKind::Config, message));
        }
        let handler: Arc<Handler> = Arc::new(move |delivery| {
            handler(delivery).map(|ended| ended.map_err(|error| format!("{error:#}"))).boxed()
        });
        let stop = CancellationToken::new();
        Ok(RunningRelay { task: tokio::spawn(Rounds::new(self, handler).run(stop.clone())), stop })
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").field("topic", &self.topic).finish_non_exhaustive()
    }
}

/// A relay at work. Dropping this leaves it running.
#[derive(Debug)]
pub struct RunningRelay {
    task: JoinHandle<()>,
    stop: CancellationToken,
}

impl RunningRelay {
    /// Takes no more messages, and returns when the deliveries that are under way have ended.
    pub async fn stop(self) {
        self.stop.cancel();
        // It fails only if its runtime is gone.
        let _ = self.task.await;
    }
}
