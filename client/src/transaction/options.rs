//! How a transaction starts.

use std::time::Duration;

use crate::trace::Trace;

/// What [`Rescind::transaction`](crate::Rescind::transaction) does about a transaction already in scope.
/// To run in none, use [`outside`](crate::outside).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Nesting {
    /// Join it, or start one if there is none.
    #[default]
    Join,
    /// Start another, which commits or rolls back by itself.
    New,
    /// Join it, or fail if there is none.
    Require,
}

/// A transaction's name and settings. A name alone converts into this.
#[derive(Clone, Debug)]
#[must_use]
pub struct TransactionOptions {
    pub(super) name: String,
    pub(super) timeout: Option<Duration>,
    pub(super) nesting: Nesting,
    pub(super) attempts: u32,
    pub(super) trace: Option<Trace>,
}

impl TransactionOptions {
    /// The name is for the dashboard and for errors, and holds at most 128 bytes.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), timeout: None, nesting: Nesting::Join, attempts: 5, trace: None }
    }

    /// The time to its deadline, when the coordinator rolls it back. Each attempt has its own.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The W3C trace to be part of, where neither the server layer nor OpenTelemetry knows it, as for a
    /// message from a queue. A malformed value is ignored.
    pub fn traceparent(mut self, traceparent: &str) -> Self {
        self.trace = Trace::parse(traceparent);
        self
    }

    /// Default: [`Nesting::Join`].
    pub fn nesting(mut self, nesting: Nesting) -> Self {
        self.nesting = nesting;
        self
    }

    /// How many times in all [`Rescind::retrying`](crate::Rescind::retrying) may run it. Default: 5.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.attempts = attempts;
        self
    }
}

impl<S: AsRef<str>> From<S> for TransactionOptions {
    fn from(name: S) -> Self {
        Self::new(name.as_ref())
    }
}
