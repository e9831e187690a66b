//! A message as it is sent and as it is delivered, its limits, and its schedule of retries.

use std::time::{Duration, SystemTime};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Error, ErrorKind, Xid,
    own_table::{LONGEST, millis},
};

const MAX_TOPIC_BYTES: usize = 128;
const MAX_PAYLOAD_BYTES: usize = 1 << 20;
const MAX_RETRIES: usize = 1000;
/// The stored form of the schedule that never ends. Any other is its pauses in milliseconds.
const FOR_EVER: &str = "*";
const LONGEST_DEFAULT_PAUSE_MS: i64 = 300_000;

/// A message to [send](crate::Pool::send). Whatever is wrong with it is reported then.
#[derive(Clone, Debug)]
#[must_use = "a message does nothing until it is sent"]
pub struct Message {
    pub(super) topic: String,
    payload: Result<Vec<u8>, String>,
    delay: Duration,
    retries: Option<Vec<Duration>>,
}

/// A message that is within its limits, as it is stored.
pub(super) struct Stored {
    pub topic: String,
    pub payload: Vec<u8>,
    pub delay_ms: i64,
    pub schedule: String,
}

impl Message {
    /// A topic is 1 to 128 ASCII letters, digits and punctuation marks. A payload holds at most 1 MiB.
    pub fn new(topic: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self { topic: topic.into(), payload: Ok(payload.into()), delay: Duration::ZERO, retries: None }
    }

    /// A message whose payload is the value's JSON.
    pub fn json(topic: impl Into<String>, value: &(impl Serialize + ?Sized)) -> Self {
        Self { payload: serde_json::to_vec(value).map_err(|error| error.to_string()), ..Self::new(topic, []) }
    }

    /// Holds it back until this long after it is sent, by the database's clock.
    pub fn after(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    /// The pause after each failed delivery. A failure after the last gives the message up, and keeps it for
    /// an [admin](crate::Outbox). Without this it is retried for ever, at pauses that double from 1 s to 5 minutes.
    pub fn retries(mut self, pauses: impl IntoIterator<Item = Duration>) -> Self {
        self.retries = Some(pauses.into_iter().take(MAX_RETRIES + 1).collect());
        self
    }

    pub(super) fn checked(self) -> Result<Stored, Error> {
        let Self { topic, payload, delay, retries } = self;
        check_topic(&topic)?;
        let invalid =
            |why: String| Error::new(ErrorKind::Invalid, format!("a message on {topic} was not sent: {why}"));
        let payload =
            payload.map_err(|why| invalid(format!("its payload can't be written as JSON: {why}")))?;
        let pauses = retries.as_deref().unwrap_or_default();
        if payload.len() > MAX_PAYLOAD_BYTES {
            let size = payload.len();
            return Err(invalid(format!(
                "its payload has {size} bytes, and the limit is {MAX_PAYLOAD_BYTES}"
            )));
        } else if pauses.len() > MAX_RETRIES {
            return Err(invalid(format!("its schedule has more than the limit of {MAX_RETRIES} retries")));
        } else if pauses.iter().chain([&delay]).any(|time| *time > LONGEST) {
            return Err(invalid("its delay or a pause is longer than the limit of 3650 days".into()));
        }
        let listed: Vec<_> = pauses.iter().map(|pause| millis(*pause).to_string()).collect();
        let schedule = if retries.is_some() { listed.join(" ") } else { FOR_EVER.into() };
        Ok(Stored { topic, payload, delay_ms: millis(delay), schedule })
    }
}

/// Such a topic compares byte for byte on every database.
pub(super) fn check_topic(topic: &str) -> Result<(), Error> {
    if (1..=MAX_TOPIC_BYTES).contains(&topic.len()) && topic.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Ok(());
    }
    let shown = &topic[..topic.floor_char_boundary(MAX_TOPIC_BYTES + 1)];
    let message =
        format!("the topic {shown:?} should be 1 to {MAX_TOPIC_BYTES} ASCII characters, with no spaces");
    Err(Error::new(ErrorKind::Invalid, message))
}

/// The pause after this attempt has failed, unless the schedule ends there.
pub(super) fn pause_ms(schedule: &str, attempt: u32) -> Option<i64> {
    let earlier = attempt.saturating_sub(1);
    match schedule {
        FOR_EVER => Some((1000 << earlier.min(16)).min(LONGEST_DEFAULT_PAUSE_MS)),
        pauses => pauses.split(' ').nth(earlier as usize)?.parse().ok(),
    }
}

/// A version 7 UUID. Its time only keeps inserts together in the index.
pub(super) fn new_id() -> String {
    let now_ms = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64);
    let mut bytes: [u8; 16] = rand::random();
    bytes[..6].copy_from_slice(&now_ms.to_be_bytes()[2..]);
    (bytes[6], bytes[8]) = (0x70 | bytes[6] >> 4, 0x80 | bytes[8] >> 2);
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-")
}

/// A message whose transaction has committed, on its way out. The same one may come more than once.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// A UUID, the same at every attempt. Pass it on, for [`Pool::apply_once`](crate::Pool::apply_once).
    pub id: String,
    pub topic: String,
    pub payload: Vec<u8>,
    /// Counted from 1, and from 1 again after a resend.
    pub attempt: u32,
    /// The global transaction that was in scope when it was sent.
    pub xid: Option<Xid>,
}

impl Delivery {
    /// Reads a payload that [`Message::json`] wrote.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(&self.payload).map_err(|error| {
            Error::new(
                ErrorKind::Invalid,
                format!("the payload of message {} can't be read: {error}", self.id),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_ends_after_its_last_pause_and_the_default_never() {
        let pauses = |message: Message, attempts: [u32; 4]| {
            let schedule = message.checked().unwrap().schedule;
            attempts.map(|attempt| pause_ms(&schedule, attempt))
        };
        let message = Message::new("t", []);
        let listed = message.clone().retries([Duration::from_micros(1), Duration::from_secs(2)]);
        assert_eq!(pauses(listed, [1, 2, 3, 4]), [Some(1), Some(2000), None, None]);
        assert_eq!(pauses(message.clone().retries([]), [1, 2, 3, 4]), [None; 4]);
        assert_eq!(pauses(message, [1, 3, 10, u32::MAX]), [1000, 4000, 300_000, 300_000].map(Some));
    }
}
