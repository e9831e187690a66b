//! Tower layers that carry a transaction over HTTP and gRPC. They are thin: the rules are in
//! [`Call`](crate::Call) and [`Participant`](crate::Participant).

mod client;
#[cfg(feature = "reqwest")]
mod reqwest;
mod server;

use http::{HeaderMap, StatusCode};

#[cfg(feature = "reqwest")]
pub use self::reqwest::{HttpClient, HttpError};
pub use self::{
    client::{Propagate, PropagateLayer},
    server::{Join, JoinLayer},
};

/// gRPC sends a handler's error with status 200.
fn is_failure(status: StatusCode, headers: &HeaderMap) -> bool {
    status.as_u16() >= 400 || headers.get("grpc-status").is_some_and(|status| status != "0")
}
