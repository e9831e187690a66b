//! What an admin sees of the outbox, and does about the messages that were given up.

use std::{collections::BTreeMap, fmt, time::Duration};

use super::message::check_topic;
use crate::{
    Error,
    dialect::{Query, Value},
    pool::Chores,
};

const RESEND: &str = "SET given_up = 0, attempts = 0, claim = 0, due_at_ms = {now}";

/// A database's messages, for an admin. Made by [`Pool::outbox`](crate::Pool::outbox).
pub struct Outbox {
    chores: Chores,
}

/// How many messages a topic has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicCounts {
    pub topic: String,
    /// Those whose time has come. If this keeps growing, no relay runs, or it can't keep up.
    pub due: u64,
    /// Those that are delayed, being delivered, or pausing after a failure.
    pub later: u64,
    pub given_up: u64,
}

/// A message whose schedule of retries has ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GivenUp {
    pub id: String,
    pub topic: String,
    pub payload: Vec<u8>,
    pub attempts: u64,
    /// The start of what the handler last answered.
    pub last_error: String,
    /// How long ago it was given up.
    pub age: Duration,
}

impl Outbox {
    pub(super) fn new(chores: Chores) -> Self {
        Self { chores }
    }

    /// Counts each topic's messages, undecided ones included. It reads the whole index.
    pub async fn counts(&self) -> Result<Vec<TopicCounts>, Error> {
        let count = "SELECT topic, CAST(given_up AS {text}), CAST(COUNT(*) AS {text}), \
                     CAST(COUNT(CASE WHEN due_at_ms <= {now} THEN 1 END) AS {text}) FROM {by_time} GROUP BY given_up, topic";
        let mut topics = BTreeMap::<_, TopicCounts>::new();
        for row in self.chores.read(self.chores.table.query(count, [])).await? {
            let counts = topics.entry(row[0].text()).or_default();
            let (all, due) = (row[2].int().unsigned_abs(), row[3].int().unsigned_abs());
            match row[1].int() {
                0 => (counts.due, counts.later) = (due, all - due),
                _ => counts.given_up = all,
            }
        }
        Ok(topics.into_iter().map(|(topic, counts)| TopicCounts { topic, ..counts }).collect())
    }

    /// The first messages that were given up, by topic and then oldest first.
    pub async fn given_up(&self, topic: Option<&str>, limit: u32) -> Result<Vec<GivenUp>, Error> {
        topic.map_or(Ok(()), check_topic)?;
        let template = format!(
            "SELECT id, topic, payload, CAST(attempts AS {{text}}), last_error, CAST({{now}} - due_at_ms AS {{text}}) AS age \
             FROM {{by_time}} WHERE given_up = 1 {} ORDER BY topic, due_at_ms, id LIMIT {limit}",
            if topic.is_some() { "AND topic = ?" } else { "" }
        );
        let query = self.chores.table.query(&template, topic.map(Value::from)).recurring(false);
        let message = |row: Vec<Value>| GivenUp {
            id: row[0].text(),
            topic: row[1].text(),
            payload: row[2].bytes().into(),
            attempts: row[3].int().unsigned_abs(),
            last_error: row[4].text(),
            age: Duration::from_millis(row[5].int().max(0).unsigned_abs()),
        };
        Ok(self.chores.read(query).await?.into_iter().map(message).collect())
    }

    /// Starts a given-up message's schedule again, under the same id. False if there is no such message.
    pub async fn resend(&self, id: &str) -> Result<bool, Error> {
        Ok(self.restart(self.on_one(&format!("UPDATE {{by_id}} {RESEND}"), id)).await? > 0)
    }

    /// Resends all of a topic's given-up messages, and returns how many.
    pub async fn resend_topic(&self, topic: &str) -> Result<u64, Error> {
        check_topic(topic)?;
        let template = format!("UPDATE {{by_time}} {RESEND} WHERE given_up = 1 AND topic = ?");
        self.restart(self.chores.table.query(&template, [topic.into()])).await
    }

    /// Deletes a given-up message. False if there is no such message.
    pub async fn discard(&self, id: &str) -> Result<bool, Error> {
        Ok(self.chores.write(self.on_one("{delete}", id)).await? > 0)
    }

    fn on_one(&self, head: &str, id: &str) -> Query {
        self.chores.table.query(&format!("{head} WHERE given_up + 0 = 1 AND id = ?"), [id.trim().into()])
    }

    async fn restart(&self, query: Query) -> Result<u64, Error> {
        let resent = self.chores.write(query).await?;
        self.chores.signals().bells.ring_all();
        Ok(resent)
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").finish_non_exhaustive()
    }
}
