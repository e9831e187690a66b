//! What a service does with messages and idempotency keys. Both are kept in east, its first database.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use futures_util::future::BoxFuture;
use rescind::{Delivery, Error, IdempotencyKey, Message, Pool, Relay, Rescind};
use serde::{Deserialize, Serialize};

use crate::{
    book::{Book, Entry},
    service::{News, Told, tell},
    stage::{credit, debit},
};

/// Those of a pool's calls, for a pool of any kind.
pub trait Mailbox: Send + Sync {
    fn send(&self, message: Message) -> BoxFuture<'_, Result<String, Error>>;
    fn relay(&self, topic: String) -> Relay;
    fn once<'a>(
        &'a self,
        key: IdempotencyKey,
        work: BoxFuture<'a, Result<i64>>,
    ) -> BoxFuture<'a, Result<i64>>;
    fn apply_once<'a>(
        &'a self,
        id: String,
        work: BoxFuture<'a, Result<(), Error>>,
    ) -> BoxFuture<'a, Result<(), Error>>;
}

impl<DB: rescind::Database> Mailbox for Pool<DB> {
    fn send(&self, message: Message) -> BoxFuture<'_, Result<String, Error>> {
        Box::pin(self.send(message))
    }

    fn relay(&self, topic: String) -> Relay {
        self.relay(topic)
    }

    fn once<'a>(
        &'a self,
        key: IdempotencyKey,
        work: BoxFuture<'a, Result<i64>>,
    ) -> BoxFuture<'a, Result<i64>> {
        Box::pin(self.once(key, work))
    }

    fn apply_once<'a>(
        &'a self,
        id: String,
        work: BoxFuture<'a, Result<(), Error>>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move { self.apply_once("west", id, work).await.map(drop) })
    }
}

#[derive(Serialize, Deserialize)]
pub enum Errand {
    /// Send the credit as a message, debit east, and commit unless `declined`.
    Send { transfer: i64, declined: bool },
    /// From now on, apply this transfer's message to west.
    Relay { transfer: i64, timeout: Duration },
    /// Make the transfer between the accounts numbered `key`, unless one with that key is made. It tells of
    /// the transfer that stands.
    Keyed { key: i64, transfer: i64 },
}

/// Each transfer has its own, so that a story decides which service gets which message.
fn topic(transfer: i64) -> String {
    format!("credit-{transfer}")
}

impl Errand {
    pub async fn run(self, rescind: Rescind, books: Vec<Arc<dyn Book>>) {
        let (east, west) = (books[0].clone(), books[1].clone());
        let (transfer, ended) = match self {
            Self::Send { transfer, declined } => {
                let send = || async {
                    east.mailbox().send(Message::json(topic(transfer), &credit(transfer))).await?;
                    east.post(debit(transfer)).await?;
                    ensure!(!declined, "declined");
                    Ok(transfer)
                };
                (transfer, rescind.retrying("send", send).await)
            }
            Self::Relay { transfer, timeout } => {
                let relay = east.mailbox().relay(topic(transfer)).timeout(timeout);
                relay.spawn(move |message| apply(west.clone(), message)).expect("the settings are valid");
                return;
            }
            Self::Keyed { key, transfer } => {
                let work = || async {
                    east.post(Entry { account: key, ..debit(transfer) }).await?;
                    west.post(Entry { account: key, ..credit(transfer) }).await?;
                    Ok(transfer)
                };
                let once = || {
                    east.mailbox().once(IdempotencyKey::new("transfer", key.to_string()), Box::pin(work()))
                };
                (transfer, rescind.retrying("keyed", once).await)
            }
        };
        tell(&News::Told { told: Told::of(&ended), transfer: ended.unwrap_or(transfer) });
    }
}

async fn apply(west: Arc<dyn Book>, message: Delivery) -> Result<(), Error> {
    west.mailbox().apply_once(message.id.clone(), west.post(message.json()?)).await
}
