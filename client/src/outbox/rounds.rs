//! A relay's loop. Each round records the attempts that have ended, and then takes due messages, oldest first.
//!
//! It passes over undecided ones, and queues at the coordinator for one lock of each of their transactions,
//! so the decision itself starts the next round.

use std::{cmp::Reverse, collections::HashMap, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};
use tracing::Instrument;

use super::{
    Delivery, Relay,
    relay::Handler,
    rows::{self, Claim, Ended, PAGE, Waiting},
};
use crate::{
    ErrorKind, context,
    dialect::{Result, Value},
    own_table::millis,
    pool::RowLocks,
};

/// Under load, this lets the messages of many transactions share a round.
const ROUNDS_APART: Duration = Duration::from_millis(10);
const RETRY_EVERY: Duration = Duration::from_secs(1);
const PURGE_EVERY: Duration = Duration::from_secs(3600);

pub(super) struct Rounds {
    relay: Relay,
    handler: Arc<Handler>,
    bell: watch::Receiver<()>,
    attempts: JoinSet<Ended>,
    unrecorded: Vec<Ended>,
    /// The senders that are known to be undecided, and how many of their messages have been read.
    undecided: HashMap<String, usize>,
    /// A task for each, which ends with its name.
    decisions: JoinSet<String>,
    purge_at: Instant,
    /// Holds up a shutdown while any attempt is unrecorded.
    busy: Option<TaskTrackerToken>,
}

impl Rounds {
    pub fn new(relay: Relay, handler: Arc<Handler>) -> Self {
        Self {
            bell: relay.chores.signals().bells.listen(&relay.topic),
            relay,
            handler,
            attempts: JoinSet::new(),
            unrecorded: Vec::new(),
            undecided: HashMap::new(),
            decisions: JoinSet::new(),
            purge_at: Instant::now(),
            busy: None,
        }
    }

    pub async fn run(mut self, stop: CancellationToken) {
        let (work, mut failing) = (self.relay.chores.rescind().link.transactions.clone(), false);
        while !work.is_closed() {
            let began = Instant::now();
            let (earliest, latest) = match self.round().await {
                Ok(due_in) => {
                    failing = false;
                    (began + ROUNDS_APART, (Instant::now() + due_in).min(self.purge_at))
                }
                Err(sqlx::Error::PoolClosed) => break,
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::warn!(topic = self.relay.topic, %error, "a relay is held up; trying again");
                    }
                    (Instant::now() + RETRY_EVERY, began)
                }
            };
            self.busy.take_if(|_| self.attempts.is_empty() && self.unrecorded.is_empty());
            let news = async {
                sleep_until(earliest).await;
                tokio::select! {
                    () = sleep_until(latest) => {}
                    Ok(()) = self.bell.changed() => {}
                    Some(Ok(ended)) = self.attempts.join_next() => self.unrecorded.push(ended),
                    Some(Ok(sender)) = self.decisions.join_next() => drop(self.undecided.remove(&sender)),
                }
            };
            tokio::select! {
                () = news => {}
                () = stop.cancelled() => break,
                () = work.wait() => break,
                () = self.relay.chores.closed() => break,
            }
        }
        self.unrecorded.extend(std::mem::take(&mut self.attempts).join_all().await);
        if let Err(error) = self.record().await {
            tracing::warn!(topic = self.relay.topic, %error, "a relay's last messages will be delivered again");
        }
    }

    /// Returns how long it may be until the next, if nothing happens.
    async fn round(&mut self) -> Result<Duration> {
        self.bell.mark_unchanged();
        while let Some(Ok(ended)) = self.attempts.try_join_next() {
            self.unrecorded.push(ended);
        }
        while let Some(Ok(sender)) = self.decisions.try_join_next() {
            self.undecided.remove(&sender);
        }
        self.record().await?;
        self.purge().await?;
        let locks = self.relay.chores.row_locks().await?;
        let mut last = None;
        while self.room() > 0 {
            let Relay { chores, topic, .. } = &self.relay;
            let mut page =
                rows::waiting(chores, &locks, topic, last.as_ref(), &self.most_in_the_way()).await?;
            let (due, later) = page.split_at(page.partition_point(|message| message.due_in_ms <= 0));
            let decided = self.decided(&locks, due).await?;
            if self.take(&decided).await? {
                // Another relay's claims may run out, and this page does not show when.
                return Ok(Duration::ZERO);
            } else if let Some(next) = later.first() {
                return Ok(Duration::from_millis(next.due_in_ms.unsigned_abs()).min(self.relay.poll_every));
            } else if page.len() < PAGE {
                break;
            }
            last = page.pop();
        }
        Ok(self.relay.poll_every)
    }

    fn room(&self) -> usize {
        self.relay.concurrency - self.attempts.len()
    }

    /// The database passes over a bulk sender's messages much faster than they could be read.
    fn most_in_the_way(&self) -> Vec<&str> {
        let mut senders: Vec<_> = self.undecided.keys().map(String::as_str).collect();
        senders.sort_by_cached_key(|sender| Reverse(self.undecided[*sender]));
        senders
    }

    async fn record(&mut self) -> Result<()> {
        if !self.unrecorded.is_empty() {
            rows::record(&self.relay.chores, &self.unrecorded).await?;
            self.unrecorded.clear();
        }
        Ok(())
    }

    async fn purge(&mut self) -> Result<()> {
        let Relay { chores, topic, keep_given_up, .. } = &self.relay;
        if self.purge_at <= Instant::now() {
            let deleted = rows::purge(chores, topic, millis(*keep_given_up)).await?;
            if deleted > 0 {
                tracing::warn!(topic, deleted, "deleted messages that were given up and never resent");
            }
            if deleted < PAGE {
                self.purge_at = Instant::now() + (*keep_given_up).clamp(RETRY_EVERY, PURGE_EVERY);
            }
        }
        Ok(())
    }

    /// The ids of those that no transaction has locked. It starts to wait for the others.
    async fn decided(&mut self, locks: &RowLocks, due: &[Waiting]) -> Result<Vec<Value>> {
        let unknown: Vec<_> = due
            .iter()
            .filter(|message| self.undecided.get_mut(&message.sender).map(|read| *read += 1).is_none())
            .collect();
        let held = locks.held(unknown.iter().map(|message| message.lock).collect()).await?;
        let mut decided = Vec::new();
        for Waiting { id, sender, lock, .. } in unknown {
            if !held.contains(lock) {
                decided.push(id.as_str().into());
            } else if let Some(read) = self.undecided.get_mut(sender) {
                *read += 1;
            } else {
                self.undecided.insert(sender.clone(), 1);
                let (freed, sender) = (locks.freed(*lock), sender.clone());
                self.decisions.spawn(async move {
                    if freed.await.is_err_and(|error| error.kind() != ErrorKind::LockTimeout) {
                        sleep(RETRY_EVERY).await;
                    }
                    sender
                });
            }
        }
        Ok(decided)
    }

    /// Starts as many as there is room for, and tells whether any was gone or taken.
    async fn take(&mut self, mut ids: &[Value]) -> Result<bool> {
        let mut missed = false;
        while let Some(asked) = ids.split_off(..self.room().min(ids.len())).filter(|asked| !asked.is_empty())
        {
            let Relay { chores, topic, timeout, .. } = &self.relay;
            self.busy.get_or_insert_with(|| chores.rescind().link.transactions.token());
            let claimed = rows::claim(chores, topic, asked, millis(*timeout * 3 / 2)).await?;
            missed |= claimed.len() < asked.len();
            for (claim, delivery) in claimed {
                let span = tracing::info_span!(
                    "rescind.deliver",
                    topic,
                    id = delivery.id,
                    attempt = delivery.attempt
                );
                self.attempts
                    .spawn(attempt(self.handler.clone(), *timeout, claim, delivery).instrument(span));
            }
        }
        Ok(missed)
    }
}

async fn attempt(handler: Arc<Handler>, timeout: Duration, claim: Claim, delivery: Delivery) -> Ended {
    let handled = async {
        #[cfg(feature = "failpoints")]
        let xid = delivery.xid;
        failpoint!(MessageClaimed, xid);
        context::awaited(async { handler(delivery).await }).await?;
        failpoint!(MessageDelivered, xid);
        Ok(())
    };
    let error = match tokio::time::timeout(timeout, AssertUnwindSafe(handled).catch_unwind()).await {
        Ok(Ok(Ok(()))) => return (claim, None),
        Ok(Ok(Err(error))) => error,
        Ok(Err(_)) => "the handler panicked".into(),
        Err(_) => format!("the handler took longer than {timeout:?}"),
    };
    match claim.pause_ms {
        Some(pause_ms) => tracing::warn!(error, pause_ms, "a delivery failed, and will be tried again"),
        None => tracing::error!(error, "a message was given up, and waits for an admin"),
    }
    (claim, Some(error))
}
