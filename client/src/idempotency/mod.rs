//! Idempotency keys. Claiming one is an undoable insert into `rescind_keys`, so the global lock on its row makes
//! a duplicate wait, and a rollback frees it.

mod key;
mod sweep;

use std::time::Duration;

pub use key::IdempotencyKey;
use serde::{Serialize, de::DeserializeOwned};
pub(crate) use sweep::SweepTimer;

use crate::{
    Database, Error, ErrorKind, Pool, context,
    dialect::{Reply, Value, database_error},
    own_table::{Definition, millis},
};

pub(crate) const TABLE: Definition = Definition {
    name: "rescind_keys",
    columns: &["request {short}", "expires_at_ms bigint", "repeats bigint", "result {bytes}"],
    by_time: "expires_at_ms",
};

const MAX_RESULT_BYTES: usize = 1 << 20;
/// Twice as long as a relay keeps a given-up message for an admin to resend, and a little more.
const KEEP_APPLIED: Duration = Duration::from_secs(30 * 24 * 3600);

impl<DB: Database> Pool<DB> {
    /// Runs the work in a global transaction, unless one with this key has committed: then it returns that one's
    /// result instead. While another is open it waits, as for any lock. An attempt that rolls back frees the key.
    ///
    /// Like [`Rescind::transaction`](crate::Rescind::transaction), it joins the transaction in scope or starts
    /// one. The key and the result's JSON, of at most 1 MiB, are kept in this database.
    ///
    /// ```no_run
    /// # #[cfg(feature = "sqlite")]
    /// # async fn example(orders: rescind::SqlitePool, header: &str, sku: &str) -> Result<i64, rescind::Error> {
    /// let key = rescind::IdempotencyKey::new("checkout", header).request(sku);
    /// orders.once(key, async {
    ///     let insert = sqlx::query_scalar("INSERT INTO orders (sku) VALUES ($1) RETURNING id");
    ///     Ok(insert.bind(sku).fetch_one(&orders).await?)
    /// }).await
    /// # }
    /// ```
    pub async fn once<T, E>(
        &self,
        key: IdempotencyKey,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        let (request, chores) = (key.checked_request()?, self.chores(&TABLE));
        let rescind = chores.rescind().clone();
        // A result that is known beforehand needs no second write.
        let expected: &[u8] = if size_of::<T>() == 0 { b"null" } else { b"" };
        let keyed = async {
            let stored = self.claim(&key, request, expected).await?;
            sweep::start_if_due(chores);
            if let Some(stored) = stored {
                return Ok(decode(&key, &stored)?);
            }
            failpoint!(KeyClaimed, crate::current_xid());
            let value = work.await?;
            let result = encode(&key, &value)?;
            if result != expected {
                let store = "UPDATE {table} SET result = ? WHERE id = ?";
                self.on_keys(store, [Value::Bytes(result), key.id.as_str().into()])
                    .await
                    .map_err(Error::from)?;
            }
            Ok(value)
        };
        rescind.transaction(&key.scope, keyed).await
    }

    /// Applies a message, unless this consumer has applied the one with this id in the last 30 days: then it
    /// returns `None`. It is [`Self::once`] with the consumer as the scope, and no stored result.
    pub async fn apply_once<T, E: From<Error>>(
        &self,
        consumer: &str,
        message_id: impl AsRef<[u8]>,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<Option<T>, E> {
        let (key, mut applied) = (IdempotencyKey::new(consumer, message_id).keep_for(KEEP_APPLIED), None);
        self.once(key, async { work.await.map(|value| applied = Some(value)) }).await?;
        Ok(applied)
    }

    /// Takes the key for the transaction in scope, or returns the result that is stored under it.
    async fn claim(
        &self,
        key: &IdempotencyKey,
        request: &str,
        result: &[u8],
    ) -> Result<Option<Vec<u8>>, Error> {
        // The commit may come as late as the deadline.
        let keep = key.keep + context::current().map(|member| member.time_left()).unwrap_or_default();
        let id = || Value::from(key.id.as_str());
        let row = || [request.into(), Value::Int(millis(keep)), Value::Bytes(result.into()), id()];
        loop {
            let insert = "INSERT INTO {table} (request, expires_at_ms, repeats, result, id) VALUES (?, {now} + ?, 0, ?, ?)";
            match self.on_keys(insert, row()).await {
                Err(error) if database_error(&error).is_some_and(|error| error.is_unique_violation()) => {}
                inserted => return Ok(inserted.map(|_| None)?),
            }
            // This takes the row's global lock, without which the read might see another's undecided claim.
            if self.on_keys("UPDATE {table} SET repeats = repeats + 1 WHERE id = ?", [id()]).await?.affected
                == 0
            {
                continue;
            }
            let read = "SELECT request, result FROM {table} WHERE id = ? AND expires_at_ms > {now}";
            return match self.on_keys(read, [id()]).await?.rows.pop() {
                Some(stored) if stored[0].text() == request => Ok(Some(stored[1].bytes().into())),
                Some(_) => {
                    let message =
                        format!("this key of {:?} was used for another request; use a new one", key.scope);
                    Err(Error::new(ErrorKind::KeyReused, message))
                }
                None => {
                    let renew = "UPDATE {table} SET request = ?, expires_at_ms = {now} + ?, repeats = 0, result = ? WHERE id = ?";
                    Ok(self.on_keys(renew, row()).await.map(|_| None)?)
                }
            };
        }
    }

    async fn on_keys<const N: usize>(&self, template: &str, params: [Value; N]) -> sqlx::Result<Reply> {
        let mut connection = self.lazy_connection();
        let query = connection.own_table(&TABLE).query(template, params);
        connection.run_own(query).await
    }
}

/// It also reads the result back, so that one which can't be fails before the commit, and not at a repeat.
fn encode<T: Serialize + DeserializeOwned>(key: &IdempotencyKey, value: &T) -> Result<Vec<u8>, Error> {
    let invalid =
        |why: String| Error::new(ErrorKind::Invalid, format!("the result of {:?} {why}", key.scope));
    let json =
        serde_json::to_vec(value).map_err(|error| invalid(format!("can't be written as JSON: {error}")))?;
    if json.len() > MAX_RESULT_BYTES {
        return Err(invalid(format!(
            "has {} bytes as JSON, and the limit is {MAX_RESULT_BYTES}",
            json.len()
        )));
    }
    serde_json::from_slice::<T>(&json)
        .map_err(|error| invalid(format!("can't be read back from JSON: {error}")))?;
    Ok(json)
}

fn decode<T: DeserializeOwned>(key: &IdempotencyKey, stored: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(stored).map_err(|error| {
        let why = match stored {
            [] => "is in use by unfinished work in the same transaction".into(),
            _ => format!("has committed, but its result is not of the type that was asked for: {error}"),
        };
        Error::new(ErrorKind::Invalid, format!("this key of {:?} {why}", key.scope))
    })
}
