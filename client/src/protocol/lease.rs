//! The lease under which ids are minted, and the estimate of cluster time that comes with it.

use std::time::Duration;

use rescind_proto::{Context, Lease, Welcome, Xid};

/// What a new transaction's context says.
#[derive(Clone, Copy, Debug, Default)]
pub struct Begin<'a> {
    /// For people.
    pub name: &'a str,
    /// The time to its deadline.
    pub timeout: Duration,
    /// When its first attempt began, if this is a retry.
    pub born_at_ms: Option<u64>,
    /// The transaction that is suspended until it ends.
    pub outer: Option<Xid>,
    /// A W3C trace id, or empty.
    pub trace_id: &'a [u8],
}

pub(super) struct HeldLease {
    lease: Lease,
    cluster: u64,
    ttl: Duration,
    sequence: u64,
    confirmed_at: Duration,
    confirmed_at_ms: u64,
}

impl HeldLease {
    pub fn new(now: Duration, welcome: Welcome, previous: Option<&Self>) -> Option<Self> {
        Some(Self {
            lease: welcome.lease?,
            cluster: welcome.cluster,
            ttl: Duration::from_millis(welcome.lease_ttl_ms),
            sequence: previous.map_or(0, |previous| previous.sequence),
            confirmed_at: now,
            confirmed_at_ms: welcome.now_ms,
        })
    }

    pub fn id(&self) -> u64 {
        self.lease.id
    }

    pub fn cluster(&self) -> u64 {
        self.cluster
    }

    pub fn credentials(&self) -> Lease {
        self.lease.clone()
    }

    pub fn confirm(&mut self, now: Duration, now_ms: u64) {
        self.confirmed_at = now;
        self.confirmed_at_ms = now_ms;
    }

    pub fn cluster_time_ms(&self, now: Duration) -> u64 {
        self.confirmed_at_ms.saturating_add(millis(now.saturating_sub(self.confirmed_at)))
    }

    /// Nothing if the lease may have lapsed unnoticed, as after this process was frozen.
    pub fn mint(&mut self, now: Duration, begin: &Begin<'_>) -> Option<Context> {
        if now >= self.confirmed_at + self.ttl / 2 {
            return None;
        }
        self.sequence += 1;
        let began_at_ms = self.cluster_time_ms(now);
        let deadline_at_ms = began_at_ms.saturating_add(millis(begin.timeout));
        let mut context = Context {
            xid: Some(Xid { lease: self.lease.id, sequence: self.sequence, deadline_at_ms }),
            name: begin.name.to_owned(),
            began_at_ms,
            born_at_ms: begin.born_at_ms.map_or(began_at_ms, |born| born.min(began_at_ms)),
            outer: begin.outer,
            trace_id: begin.trace_id.to_vec(),
            tag: Vec::new(),
        };
        context.seal(&self.lease.secret);
        Some(context)
    }
}

pub(super) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
