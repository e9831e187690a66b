//! The subcommands for the messages that a relay gave up. None needs a coordinator.

use anyhow::{Result, ensure};
use rescind::{GivenUp, Outbox, TopicCounts};
use rescind_sql::Argument;
use serde_json::{Value, json};

use crate::terminal::{count, print, table};

/// How much of a payload or an error a person is shown.
const SHOWN_BYTES: usize = 60;

pub async fn show(outbox: &Outbox, topic: Option<&str>, limit: u32, json: bool) -> Result<()> {
    let (given_up, mut topics) = (outbox.given_up(topic, limit).await?, outbox.counts().await?);
    topics.retain(|counts| topic.is_none_or(|topic| counts.topic == topic));
    if json {
        let counts = |TopicCounts { topic, due, later, given_up, .. }: &TopicCounts| json!({"topic": topic, "due": due, "later": later, "given_up": given_up});
        let message = |GivenUp { id, topic, payload, attempts, last_error, age, .. }: &GivenUp| {
            let payload = String::from_utf8(payload.clone())
                .map_or(Argument::Bytes { hex: payload.clone() }, Argument::Text);
            json!({"id": id, "topic": topic, "payload": payload, "attempts": attempts,
                   "last_error": last_error, "age_ms": age.as_millis()})
        };
        let (topics, given_up): (Value, Value) =
            (topics.iter().map(counts).collect(), given_up.iter().map(message).collect());
        return print(json!({"topics": topics, "given_up": given_up}));
    }
    if topics.is_empty() {
        return print("no messages are waiting");
    }
    let counts = |of: &TopicCounts| {
        [of.topic.clone(), of.due.to_string(), of.later.to_string(), of.given_up.to_string()]
    };
    print(table(["topic", "due", "later", "given up"], topics.iter().map(counts)))?;
    if given_up.is_empty() {
        return Ok(());
    }
    let message = |GivenUp { id, topic, payload, attempts, last_error, age, .. }: &GivenUp| {
        let age = format!("{}h {:02}m", age.as_secs() / 3600, age.as_secs() / 60 % 60);
        [
            id.clone(),
            topic.clone(),
            age,
            attempts.to_string(),
            start_of(last_error.as_bytes()),
            start_of(payload),
        ]
    };
    let messages = table(
        ["id", "topic", "given up for", "attempts", "last error", "payload"],
        given_up.iter().map(message),
    );
    let all = count(topics.iter().map(|of| of.given_up).sum(), "given-up message");
    print(format!("\n{messages}\n{} of {all}", given_up.len()))
}

fn start_of(bytes: &[u8]) -> String {
    let (start, used) = match std::str::from_utf8(bytes) {
        Ok(text) => (text[..text.floor_char_boundary(SHOWN_BYTES)].to_owned(), SHOWN_BYTES),
        Err(_) => {
            (format!("x'{}'", hex::encode(&bytes[..bytes.len().min(SHOWN_BYTES / 2)])), SHOWN_BYTES / 2)
        }
    };
    if bytes.len() > used { start + "..." } else { start }
}

/// Acts on each id, and then fails if any named no given-up message.
pub async fn each(
    ids: &[String],
    act: impl AsyncFn(&str) -> Result<bool, rescind::Error>,
    done: &str,
    json: bool,
) -> Result<()> {
    let mut unknown = Vec::new();
    for id in ids {
        if !act(id).await? {
            unknown.push(id.as_str());
        }
    }
    report((ids.len() - unknown.len()) as u64, done, json)?;
    ensure!(unknown.is_empty(), "no given-up message has the id {}", unknown.join(" or "));
    Ok(())
}

pub fn report(messages: u64, done: &str, json: bool) -> Result<()> {
    print(if json {
        json!({done: messages}).to_string()
    } else {
        format!("{done} {}", count(messages, "message"))
    })
}
