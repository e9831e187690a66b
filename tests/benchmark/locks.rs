//! The `coordinator` workload's client. It speaks the wire contract itself, because the library registers
//! a branch only for SQL that it has run.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use anyhow::{Context as _, Result, bail};
use parking_lot::Mutex;
use rescind_proto::{
    Attach, BranchRef, ClientMessage, Commit, Context, Finished, Hello, Lease, LockSet, Register,
    ServerMessage, WIRE_VERSION, WorkResult, Xid, client_message::Body as Request,
    coordinator_client::CoordinatorClient, outcome::State, server_message::Body as Answer, work_result,
};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

const DATABASES: [&str; 2] = ["no-sql-0", "no-sql-1"];
const ROLE: &str = "bench";
const TIMEOUT_MS: u64 = 60_000;

pub struct LockClient {
    requests: mpsc::UnboundedSender<ClientMessage>,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Answer>>>,
    numbers: AtomicU64,
    lease: Lease,
    welcomed: (Instant, u64),
}

impl LockClient {
    pub async fn connect(addresses: &str) -> Result<Arc<Self>> {
        for address in addresses.split(',') {
            let (requests, outgoing) = mpsc::unbounded_channel();
            let hello = Hello { wire_version: WIRE_VERSION, service: ROLE.into(), lease: None };
            requests.send(ClientMessage { id: 0, body: Some(Request::Hello(hello)) })?;
            let mut node = CoordinatorClient::connect(format!("http://{address}")).await?;
            let mut answers = node.session(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
            let Some(ServerMessage { body: Some(Answer::Welcome(welcome)), .. }) = answers.message().await?
            else {
                continue;
            };

            let (lease, welcomed) = (welcome.lease.context("no lease")?, (Instant::now(), welcome.now_ms));
            let client =
                Arc::new(Self { requests, waiting: Mutex::default(), numbers: 1.into(), lease, welcomed });
            tokio::spawn(client.clone().listen(answers));
            for database in DATABASES {
                let (database, role, server) = (database.into(), ROLE.into(), ROLE.into());
                client
                    .ask(Request::Attach(Attach {
                        database,
                        role,
                        server,
                        writable: true,
                        ..Attach::default()
                    }))
                    .await?;
            }
            return Ok(client);
        }
        bail!("no node leads")
    }

    async fn listen(self: Arc<Self>, mut answers: Streaming<ServerMessage>) {
        while let Ok(Some(ServerMessage { id, body: Some(answer) })) = answers.message().await {
            if let Answer::Work(_) = answer {
                let result = WorkResult { result: Some(work_result::Result::Finished(Finished {})) };
                let _ = self.requests.send(ClientMessage { id, body: Some(Request::WorkResult(result)) });
            } else if let Some(waiter) = self.waiting.lock().remove(&id) {
                let _ = waiter.send(answer);
            }
        }
        drop(answers);
        self.waiting.lock().clear();
    }

    fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    async fn ask(&self, request: Request) -> Result<Answer> {
        let (id, (waiter, answer)) = (self.next_number(), oneshot::channel());
        self.waiting.lock().insert(id, waiter);
        self.requests.send(ClientMessage { id, body: Some(request) })?;
        match answer.await.context("the stream ended")? {
            Answer::Refusal(refusal) => bail!(refusal.message),
            answer => Ok(answer),
        }
    }

    pub async fn transact(self: Arc<Self>) -> Result<()> {
        let now_ms = self.welcomed.1 + self.welcomed.0.elapsed().as_millis() as u64;
        let xid =
            Xid { lease: self.lease.id, sequence: self.next_number(), deadline_at_ms: now_ms + TIMEOUT_MS };
        let mut context = Context {
            xid: Some(xid),
            name: ROLE.into(),
            began_at_ms: now_ms,
            born_at_ms: now_ms,
            ..Context::default()
        };
        context.seal(&self.lease.secret);

        for database in DATABASES {
            let key: u64 = rand::random();
            let lock = LockSet {
                table: "account".into(),
                keys: vec![key],
                labels: vec![key.to_string()],
                ..LockSet::default()
            };
            let branch = Some(BranchRef { id: rand::random(), role: ROLE.into(), server: ROLE.into() });
            let register = Register {
                context: Some(context.clone()),
                database: database.into(),
                locks: vec![lock],
                branch,
            };
            self.ask(Request::Register(register)).await?;
        }
        match self.ask(Request::Commit(Commit { context: Some(context) })).await? {
            Answer::Outcome(outcome) if outcome.state() == State::Committed => Ok(()),
            other => bail!("not committed: {other:?}"),
        }
    }
}
