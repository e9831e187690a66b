//! The gRPC contract between Rescind's client and its coordinator, and the few rules that both must share.

mod context;
mod xid;

pub use xid::ParseXidError;

tonic::include_proto!("rescind.v1");

/// The newest wire format that this build speaks.
pub const WIRE_VERSION: u32 = 1;

/// The largest message that either side accepts.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// The most lock keys in one request. With their labels they fit in a message.
pub const MAX_LOCKS_PER_REQUEST: usize = 1_500_000;

/// The role of a branch that is a step, and of the handlers that finish it.
pub const STEP_ROLE: &str = "(step)";

impl BranchRef {
    /// Whether its record names a handler, in place of inverse statements.
    pub fn is_step(&self) -> bool {
        self.role == STEP_ROLE
    }
}

impl LockMode {
    /// Whether two owners may have one key in these modes.
    pub fn shares_with(self, other: Self) -> bool {
        self == other && self != Self::Exclusive
    }

    /// The mode of an owner that has a key in both.
    pub fn join(self, other: Self) -> Self {
        if self == other { self } else { Self::Exclusive }
    }
}

impl cause::Kind {
    /// Whether running the transaction again may well succeed.
    pub fn is_retryable(self) -> bool {
        matches!(self, Self::Deadlock | Self::LockConflict | Self::Unavailable)
    }
}
