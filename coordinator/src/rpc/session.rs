//! One service's stream. A bad message ends it, and no other.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use prost::Message;
use rescind_proto::{ClientMessage, MAX_MESSAGE_BYTES, ServerMessage, coordinator_server::Coordinator};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Code, Request, Response, Status, Streaming};

use super::authenticate;
use crate::{leader::SessionId, node::Input, security::Tokens, server::Handle};

/// A client that leaves this many answers unread is cut off.
const UNREAD_MESSAGES: usize = 1 << 17;
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

type Answers = mpsc::Sender<Result<ServerMessage, Status>>;

/// The node's end of a stream. Dropping it ends the stream, after what has been sent.
pub(crate) struct Outlet {
    answers: Answers,
    _stop_reading: DropGuard,
}

impl Outlet {
    pub(super) fn send(&self, message: ServerMessage) -> bool {
        self.answers.try_send(Ok(message)).is_ok()
    }
}

pub(super) struct Sessions {
    handle: Handle,
    tokens: Tokens,
    next: AtomicU64,
}

impl Sessions {
    pub(super) fn new(handle: Handle, tokens: Tokens) -> Self {
        Self { handle, tokens, next: AtomicU64::new(1) }
    }
}

#[tonic::async_trait]
impl Coordinator for Sessions {
    type SessionStream = ReceiverStream<Result<ServerMessage, Status>>;

    async fn session(
        &self,
        request: Request<Streaming<ClientMessage>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let token = authenticate(&request, &self.tokens, "service")?;
        let session = self.next.fetch_add(1, Ordering::Relaxed);
        let (answers, stream) = mpsc::channel(UNREAD_MESSAGES);
        let closed = CancellationToken::new();
        let outlet = Outlet { answers: answers.clone(), _stop_reading: closed.clone().drop_guard() };
        self.handle
            .open(session, outlet)
            .await
            .map_err(|stopped| Status::unavailable(stopped.to_string()))?;
        let (handle, tokens) = (self.handle.clone(), self.tokens.clone());
        // Waited for beside the reader, not within it, so that no message pays for polling these.
        let reader = tokio::spawn(forward(request.into_inner(), session, handle.clone()));
        tokio::spawn(async move {
            let stop_reader = reader.abort_handle();
            let complaint = tokio::select! {
                ended = reader => ended.ok().and_then(Result::err),
                () = closed.cancelled() => None,
                // Not UNAUTHENTICATED: the client may well have a newer token to come back with.
                () = tokens.revoked(&token) => Some(Status::unavailable("the service token has been withdrawn")),
            };
            stop_reader.abort();
            if let Some(status) = complaint {
                let _ = answers.try_send(Err(status));
            }
            let _ = handle.send(Input::Closed(session), 0).await;
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

async fn forward(
    mut requests: Streaming<ClientMessage>,
    session: SessionId,
    handle: Handle,
) -> Result<(), Status> {
    let first = tokio::time::timeout(HELLO_TIMEOUT, requests.message()).await;
    let mut next = first.map_err(|_| Status::deadline_exceeded("the stream did not say Hello"))?;
    while let Some(message) = next.map_err(explain)? {
        let bytes = message.encoded_len();
        let sent = handle.send(Input::Request(session, Box::new(message)), bytes).await;
        sent.map_err(|stopped| Status::unavailable(stopped.to_string()))?;
        next = requests.message().await;
    }
    Ok(())
}

fn explain(status: Status) -> Status {
    match status.code() {
        Code::OutOfRange => {
            Status::out_of_range(format!("a message may have at most {MAX_MESSAGE_BYTES} bytes"))
        }
        Code::Internal => Status::invalid_argument(format!("the message is malformed: {}", status.message())),
        _ => status,
    }
}
