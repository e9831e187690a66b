//! Reliable messages. Sending one is an undoable insert into `rescind_outbox`, and a relay hands on only the
//! rows that no global transaction has locked. So a message goes out if and only if its transaction commits.

mod admin;
mod bells;
mod message;
mod relay;
mod rounds;
mod rows;

pub use admin::{GivenUp, Outbox, TopicCounts};
pub(crate) use bells::{Bell, Bells};
pub use message::{Delivery, Message};
pub use relay::{Relay, RunningRelay};
pub(crate) use rows::TABLE;

use crate::{Connection, Database, Error, Pool};

impl<DB: Database> Pool<DB> {
    /// Sends a message if the global transaction in scope commits, and returns its id. A [relay](Self::relay)
    /// on this database delivers it. Outside a transaction it needs [`Self::allow_lone_writes`], as any write does.
    ///
    /// ```no_run
    /// # #[cfg(feature = "sqlite")]
    /// # async fn example(rescind: rescind::Rescind, orders: rescind::SqlitePool) -> Result<(), rescind::Error> {
    /// use rescind::Message;
    /// use std::time::Duration;
    ///
    /// rescind.transaction("checkout", async {
    ///     orders.send(Message::json("order.placed", &17)).await?;
    ///     orders.send(Message::json("order.unpaid", &17).after(Duration::from_secs(30 * 60))).await?;
    ///     Ok(())
    /// }).await
    /// # }
    /// ```
    pub async fn send(&self, message: Message) -> Result<String, Error> {
        self.lazy_connection().send(message).await
    }

    /// Sets up the delivery of one topic's messages. Any number of processes may relay the same topic.
    pub fn relay(&self, topic: impl Into<String>) -> Relay {
        Relay::new(self.chores(&TABLE), topic.into())
    }

    /// This database's messages, for an admin. It needs no coordinator.
    pub fn outbox(&self) -> Outbox {
        Outbox::new(self.chores(&TABLE))
    }
}

impl<DB: Database> Connection<DB> {
    /// Like [`Pool::send`], as part of this connection's local transaction too.
    pub async fn send(&mut self, message: Message) -> Result<String, Error> {
        let (id, topic) = (message::new_id(), message.topic.clone());
        self.run_own(rows::insert(&self.own_table(&TABLE), &id, message)?).await?;
        self.ring_when_visible(topic);
        Ok(id)
    }
}
