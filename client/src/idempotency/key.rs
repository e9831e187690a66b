//! An idempotency key, and its stored form: a digest, which no collation can take for another's.

use std::{fmt, time::Duration};

use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::{Error, ErrorKind, own_table::LONGEST};

const MAX_SCOPE_BYTES: usize = 128;
const MAX_KEY_BYTES: usize = 1024;

/// Names a piece of work for [`Pool::once`](crate::Pool::once). Whatever is wrong with it is reported there.
#[derive(Clone)]
#[must_use]
pub struct IdempotencyKey {
    pub(super) scope: String,
    key_bytes: usize,
    pub(super) id: String,
    request: Result<String, String>,
    pub(super) keep: Duration,
}

impl IdempotencyKey {
    /// The scope names the kind of work, in at most 128 bytes. A key is 1 to 1024 bytes, and is the same as
    /// another only in the same scope, and byte for byte. Where callers choose keys, put the caller's id in
    /// them too, or one could get another's result.
    pub fn new(scope: impl Into<String>, key: impl AsRef<[u8]>) -> Self {
        let (scope, key) = (scope.into(), key.as_ref());
        let digest = Sha256::new().chain_update((scope.len() as u64).to_be_bytes()).chain_update(&scope);
        let id = hex::encode(digest.chain_update(key).finalize());
        Self {
            scope,
            key_bytes: key.len(),
            id,
            request: Ok(String::new()),
            keep: Duration::from_secs(24 * 3600),
        }
    }

    /// What is being asked for. The same key with another request fails with [`ErrorKind::KeyReused`].
    /// Requests are compared as JSON, in which the order of a map's entries does not count.
    pub fn request(mut self, request: &(impl Serialize + ?Sized)) -> Self {
        self.request = serde_json::to_value(request).map_err(|error| error.to_string()).map(|mut json| {
            json.sort_all_objects();
            hex::encode(Sha256::digest(json.to_string()))
        });
        self
    }

    /// How long after its commit the key holds, at least. Default: 24 hours.
    pub fn keep_for(mut self, time: Duration) -> Self {
        self.keep = time;
        self
    }

    /// Checks the limits, and returns the request's digest.
    pub(super) fn checked_request(&self) -> Result<&str, Error> {
        let why = match &self.request {
            _ if self.scope.len() > MAX_SCOPE_BYTES => {
                format!("its scope is longer than {MAX_SCOPE_BYTES} bytes")
            }
            _ if !(1..=MAX_KEY_BYTES).contains(&self.key_bytes) => {
                format!("it has {} bytes, and should have 1 to {MAX_KEY_BYTES}", self.key_bytes)
            }
            _ if self.keep > LONGEST => "it can be kept for 3650 days at most".into(),
            Err(why) => format!("its request can't be written as JSON: {why}"),
            Ok(request) => return Ok(request),
        };
        Err(Error::new(ErrorKind::Invalid, format!("an idempotency key was refused: {why}")))
    }
}

impl fmt::Debug for IdempotencyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyKey")
            .field("scope", &self.scope)
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}
