//! Raft messages between nodes: one stream each way, which is dialled again whenever it breaks.

use std::{collections::HashMap, sync::Arc, time::Duration};

use ::raft::prelude::Message;
use anyhow::{Result, ensure};
use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use protobuf::Message as _;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming, transport::Endpoint};

use self::wire::{
    Ended, Frame, Sender,
    peer_client::PeerClient,
    peer_server::{Peer, PeerServer},
};
use super::{KEEP_ALIVE_INTERVAL, KEEP_ALIVE_TIMEOUT, authenticate};
use crate::{
    FORMAT_VERSION,
    node::{Envelope, Identity, Input},
    security::{Security, Tokens},
    server::Handle,
    settings::is_loopback,
    state::Member,
};

mod wire {
    tonic::include_proto!("rescind.peer.v1");
}

/// Beyond this many unsent messages, a peer counts as unreachable.
const QUEUE_MESSAGES: usize = 1024;
const FRAME_BYTES: usize = 1 << 20;
/// The largest snapshot that can be sent.
const MAX_MESSAGE_BYTES: usize = 1 << 30;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REDIAL_PAUSE: Duration = Duration::from_millis(50);
/// After a refusal that an operator must mend.
const REFUSED_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Peers {
    handle: Handle,
    tokens: Tokens,
}

pub(super) fn service(handle: Handle, tokens: Tokens) -> PeerServer<Peers> {
    PeerServer::new(Peers { handle, tokens })
}

#[tonic::async_trait]
impl Peer for Peers {
    async fn deliver(&self, request: Request<Streaming<Frame>>) -> Result<Response<Ended>, Status> {
        let token = authenticate(&request, &self.tokens, "peer")?;
        let mut frames = request.into_inner();
        let Some(mut first) = frames.message().await? else { return Ok(Response::new(Ended {})) };
        let from = identify(first.sender.take())?;
        let (handle, tokens) = (self.handle.clone(), self.tokens.clone());
        // This future is dropped when the connection breaks, which is just what the node must hear of.
        let reader = tokio::spawn(async move {
            let ended = tokio::select! {
                ended = receive(first, frames, &from, &handle) => ended,
                () = tokens.revoked(&token) => Ok(()),
            };
            let _ = handle.send(Input::PeerLost(from.id), 0).await;
            ended
        });
        reader.await.unwrap_or(Ok(())).map(|()| Response::new(Ended {}))
    }
}

fn identify(sender: Option<Sender>) -> Result<Arc<Identity>, Status> {
    let sender = sender.ok_or_else(|| Status::invalid_argument("the first frame must name its sender"))?;
    let Sender { format_version, id, folder, address, http_address } = sender;
    if format_version > FORMAT_VERSION {
        let message =
            format!("node {id} writes format {format_version}, and its peer reads up to {FORMAT_VERSION}");
        return Err(Status::failed_precondition(message));
    }
    Ok(Arc::new(Identity { id, member: Member { address, http_address, folder } }))
}

async fn receive(
    first: Frame,
    mut frames: Streaming<Frame>,
    from: &Arc<Identity>,
    handle: &Handle,
) -> Result<(), Status> {
    let (mut next, mut pieces) = (Some(first), BytesMut::new());
    while let Some(Frame { cluster, to_folder, to_reached, mut data, more, .. }) = next {
        if more || !pieces.is_empty() {
            if pieces.len() + data.len() > MAX_MESSAGE_BYTES {
                return Err(Status::out_of_range(format!(
                    "a raft message may have at most {MAX_MESSAGE_BYTES} bytes"
                )));
            }
            pieces.extend_from_slice(&data);
            data = if more { Bytes::new() } else { std::mem::take(&mut pieces).freeze() };
        }
        if !more {
            // Parsed by copying: an entry that shared the connection's buffer would keep all of it alive.
            let message = Message::parse_from_bytes(&data)
                .map_err(|_| Status::invalid_argument("the raft message is malformed"))?;
            let envelope = Box::new(Envelope { from: from.clone(), cluster, to_folder, to_reached, message });
            handle
                .send(Input::Peer(envelope), data.len())
                .await
                .map_err(|stopped| Status::unavailable(stopped.to_string()))?;
        }
        next = frames.message().await?;
    }
    Ok(())
}

/// A bounded queue for each peer, by address.
pub(super) struct Links {
    queues: HashMap<String, mpsc::Sender<Envelope>>,
    security: Security,
}

impl Links {
    pub(super) fn new(security: Security) -> Self {
        Self { queues: HashMap::new(), security }
    }

    /// Says whether there was room.
    pub(super) fn send(&mut self, address: &str, envelope: Envelope) -> bool {
        if let Some(queue) = self.queues.get(address).filter(|queue| !queue.is_closed()) {
            return queue.try_send(envelope).is_ok();
        }
        let (queue, queued) = mpsc::channel(QUEUE_MESSAGES);
        tokio::spawn(link(address.to_owned(), queued, self.security.clone()));
        self.queues.insert(address.to_owned(), queue);
        self.send(address, envelope)
    }
}

/// Sends a peer what is queued for it, until the node stops. What cannot be sent is dropped: raft sends it again.
async fn link(address: String, queue: mpsc::Receiver<Envelope>, security: Security) {
    let mut queue = ReceiverStream::new(queue);
    let mut last_complaint = String::new();
    while let Some(first) = queue.next().await {
        let mut pause = REDIAL_PAUSE;
        if let Err(error) = deliver(&address, first, &mut queue, &security).await {
            if error.downcast_ref().is_some_and(|status: &Status| status.code() == Code::FailedPrecondition) {
                pause = REFUSED_PAUSE;
            }
            let complaint = error
                .downcast_ref()
                .map_or_else(|| error.root_cause().to_string(), |status: &Status| status.message().into());
            if complaint != last_complaint {
                tracing::warn!(address, "cannot reach a peer: {complaint}");
                last_complaint = complaint;
            }
        }
        tokio::time::sleep(pause).await;
        while queue.as_mut().try_recv().is_ok() {}
    }
}

async fn deliver(
    address: &str,
    first: Envelope,
    queue: &mut ReceiverStream<Envelope>,
    security: &Security,
) -> Result<()> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    let endpoint = match &security.tls {
        Some(tls) => Endpoint::from_shared(format!("https://{address}"))?
            .tls_config(tls.grpc_client().domain_name(host))?,
        None => {
            ensure!(is_loopback(address), "refusing to connect beyond loopback without TLS");
            Endpoint::from_shared(format!("http://{address}"))?
        }
    };
    let endpoint =
        endpoint.http2_keep_alive_interval(KEEP_ALIVE_INTERVAL).keep_alive_timeout(KEEP_ALIVE_TIMEOUT);
    let mut client = PeerClient::new(tokio::time::timeout(CONNECT_TIMEOUT, endpoint.connect()).await??);

    let Identity { id, member: Member { address, http_address, folder } } = (*first.from).clone();
    let mut sender = Some(Sender { format_version: FORMAT_VERSION, id, folder, address, http_address });
    let (frames, outgoing) = mpsc::channel(16);
    let mut request = Request::new(ReceiverStream::new(outgoing));
    if let Some(token) = security.peer_tokens.first() {
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse()?);
    }
    let pump = async {
        let mut envelopes = stream::iter([first]).chain(queue);
        while let Some(Envelope { cluster, to_folder, to_reached, message, .. }) = envelopes.next().await {
            let mut rest = Bytes::from(message.write_to_bytes()?);
            while !rest.is_empty() {
                let data = rest.split_to(rest.len().min(FRAME_BYTES));
                let frame = Frame {
                    sender: sender.take(),
                    cluster,
                    to_folder,
                    to_reached,
                    data,
                    more: !rest.is_empty(),
                };
                if frames.send(frame).await.is_err() {
                    // The call is ending, and will say why.
                    return std::future::pending().await;
                }
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = client.deliver(request) => Ok(ended.map(drop)?),
        pumped = pump => pumped,
    }
}
