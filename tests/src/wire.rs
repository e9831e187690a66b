//! A client that speaks the wire contract by hand, and so can also break it.

use crate::eventually;
use rescind_proto::{
    client_message::Body as Ask, coordinator_client::CoordinatorClient, outcome::State,
    server_message::Body as Told, *,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{
    Request, Status, Streaming,
    transport::{ClientTlsConfig, Endpoint},
};

/// How to get in.
#[derive(Clone, Default)]
pub struct Access {
    pub token: Option<String>,
    pub tls: Option<ClientTlsConfig>,
}

impl Access {
    pub fn token(token: &str) -> Self {
        Self { token: Some(token.trim().into()), tls: None }
    }

    pub async fn grpc<T>(
        &self,
        address: &str,
        body: T,
    ) -> Result<(tonic::transport::Channel, Request<T>), Status> {
        let endpoint = match self.tls.clone() {
            Some(tls) => {
                Endpoint::from_shared(format!("https://{address}")).unwrap().tls_config(tls).unwrap()
            }
            None => Endpoint::from_shared(format!("http://{address}")).unwrap(),
        };
        let channel = endpoint.connect().await.map_err(|error| Status::unavailable(format!("{error:?}")))?;
        let mut request = Request::new(body);
        if let Some(token) = &self.token {
            request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        }
        Ok((channel, request))
    }
}

pub struct Stream {
    requests: mpsc::UnboundedSender<ClientMessage>,
    answers: Streaming<ServerMessage>,
}

impl Stream {
    pub async fn open(address: &str, access: &Access) -> Result<Self, Status> {
        let (requests, outgoing) = mpsc::unbounded_channel();
        let (channel, request) = access.grpc(address, UnboundedReceiverStream::new(outgoing)).await?;
        let answers = CoordinatorClient::new(channel).session(request).await?.into_inner();
        Ok(Self { requests, answers })
    }

    pub async fn ask(&mut self, body: Ask) -> Result<Told, Status> {
        let _ = self.requests.send(ClientMessage { id: 1, body: Some(body) });
        self.next().await
    }

    pub async fn next(&mut self) -> Result<Told, Status> {
        match self.answers.message().await?.and_then(|message| message.body) {
            Some(Told::NotLeader(_)) | None => Err(Status::unavailable("the stream has ended")),
            Some(told) => Ok(told),
        }
    }
}

/// Keeps its lease, finds the leader, and resends.
pub struct Client {
    pub addresses: Vec<String>,
    access: Access,
    pub stream: Option<Stream>,
    pub welcome: Welcome,
    sequence: u64,
}

impl Client {
    pub async fn connect(addresses: &str, access: Access) -> Self {
        let addresses = addresses.split(',').map(str::to_owned).collect();
        let mut client = Self { addresses, access, stream: None, welcome: Welcome::default(), sequence: 0 };
        client.ask(Ask::Heartbeat(Heartbeat {})).await;
        client
    }

    async fn attempt(&mut self, body: Ask) -> Result<Told, Status> {
        if self.stream.is_none() {
            self.addresses.rotate_left(1);
            let mut stream = Stream::open(&self.addresses[0], &self.access).await?;
            let hello = Hello {
                wire_version: WIRE_VERSION,
                service: "wire".into(),
                lease: self.welcome.lease.clone(),
            };
            let Told::Welcome(welcome) = stream.ask(Ask::Hello(hello)).await? else { panic!("no Welcome") };
            (self.stream, self.welcome) = (Some(stream), welcome);
        }
        self.stream.as_mut().unwrap().ask(body).await
    }

    pub async fn ask(&mut self, body: Ask) -> Told {
        let mut answer = None;
        eventually("a leader answers", async || {
            answer = self.attempt(body.clone()).await.ok();
            self.stream.take_if(|_| answer.is_none());
            answer.is_some()
        })
        .await;
        answer.unwrap()
    }

    pub fn begin(&mut self) -> Context {
        self.sequence += 1;
        let (lease, now_ms) = (self.welcome.lease.as_ref().unwrap(), self.welcome.now_ms);
        let xid = Xid { lease: lease.id, sequence: self.sequence, deadline_at_ms: now_ms + 600_000 };
        let mut context = Context {
            xid: Some(xid),
            name: "wire".into(),
            began_at_ms: now_ms,
            trace_id: vec![7; 16],
            ..Context::default()
        };
        context.seal(&lease.secret);
        context
    }

    /// Registers a branch, and returns the code if it is refused.
    pub async fn write(
        &mut self,
        context: &Context,
        keys: impl IntoIterator<Item = u64>,
    ) -> Option<refusal::Code> {
        let locks =
            vec![LockSet { table: "t".into(), keys: keys.into_iter().collect(), ..LockSet::default() }];
        let branch = Some(BranchRef { id: rand::random(), ..BranchRef::default() });
        match self
            .ask(Ask::Register(Register {
                context: Some(context.clone()),
                database: "main".into(),
                locks,
                branch,
            }))
            .await
        {
            Told::Refusal(refusal) => Some(refusal.code()),
            _ => None,
        }
    }

    /// Begins a transaction and registers a branch.
    pub async fn open(&mut self, keys: impl IntoIterator<Item = u64>) -> Context {
        let context = self.begin();
        assert_eq!(self.write(&context, keys).await, None);
        context
    }

    pub async fn commit(&mut self, context: &Context) {
        let answer = self.ask(Ask::Commit(Commit { context: Some(context.clone()) })).await;
        assert!(
            matches!(&answer, Told::Outcome(outcome) if outcome.state() == State::Committed),
            "{answer:?}"
        );
    }

    /// Commits one transaction with these keys.
    pub async fn transact(&mut self, keys: impl IntoIterator<Item = u64>) -> Context {
        let context = self.open(keys).await;
        self.commit(&context).await;
        context
    }

    pub async fn outcome(&mut self, context: &Context) -> State {
        let Told::Outcome(outcome) = self.ask(Ask::AskOutcome(AskOutcome { xid: context.xid })).await else {
            panic!("no Outcome")
        };
        outcome.state()
    }

    pub async fn assert_locked(&mut self, key: u64) {
        let rival = self.begin();
        assert_eq!(self.write(&rival, [key]).await, Some(refusal::Code::Locked));
    }
}

/// This client sends no heartbeats, so its nodes are given a long lease.
pub const LONG_LEASE: (&str, &str) = ("RESCIND_LEASE_TIMEOUT", "10m");
