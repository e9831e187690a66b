//! A node as a running server: its folder, its thread, and its two ports.

mod driver;
mod embedded;
mod handle;

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, anyhow};
pub use embedded::{Embedded, embed};
pub use handle::{Handle, Readiness};
use tokio::{
    net::TcpListener,
    sync::{mpsc, watch},
    task::{JoinHandle, JoinSet},
    time::timeout,
};

use crate::{
    folder::Folder,
    node::{Change, Config, Identity, Node},
    otlp::Exporter,
    raft::{self, Stored},
    rpc,
    security::Security,
    settings::Settings,
    state::{Member, State},
};

/// How long a leader that is told to stop waits for another to take over.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(5);
const TOKEN_RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// A node that has its folder and its ports.
pub struct Server {
    pub address: SocketAddr,
    pub http_address: SocketAddr,
    pub security: Security,

    pub handle: Handle,
    thread: JoinHandle<Result<()>>,
    tasks: JoinSet<Result<()>>,
}

async fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} ({flag})"))
}

impl Server {
    /// Opens the folder and starts to listen. It does not wait for any peer.
    pub async fn start(settings: &Settings) -> Result<Self> {
        let (limits, peers, mut security) =
            (settings.limits()?, settings.peers()?, Security::load(settings)?);
        let exporter = settings.otlp_endpoint.as_deref().map(Exporter::start).transpose()?;
        let founders = peers.keys().copied().chain(peers.is_empty().then_some(settings.id));
        let first = || {
            if settings.join {
                Stored::default()
            } else {
                raft::founding(founders, State::default().encode())
            }
        };
        let (folder, stored) = Folder::open(&settings.data_dir, settings.id, first)?;
        let (grpc, http) = (bind(settings.listen, "--listen").await?, bind(settings.http, "--http").await?);
        security.keep_admin_token(&settings.data_dir)?;
        let (address, http_address) = (grpc.local_addr()?, http.local_addr()?);
        let advertised = settings.advertised(address, http_address)?;
        let member = Member { address: advertised.0, http_address: advertised.1, folder: folder.id };
        let config = Config { identity: Identity { id: settings.id, member }, peers, limits };
        let sockets = rpc::Sockets::new(security.clone(), exporter);
        let pulse = sockets.pulse.clone();
        let node = Node::new(config, folder, stored, sockets, rand::random())?;

        let (jobs, inbox) = mpsc::channel(handle::INBOX_JOBS);
        let readiness = watch::Sender::default();
        let handle = Handle::new(jobs, readiness.subscribe());
        let router = crate::admin::router(handle.clone(), security.clone())?;
        let mut tasks = JoinSet::new();

        match security.tls.clone() {
            Some(tls) => tasks.spawn(async move { Ok(axum::serve(tls.listener(http), router).await?) }),
            None => tasks.spawn(async move { Ok(axum::serve(http, router).await?) }),
        };

        tasks.spawn(pulse.keep(security.clone()));
        tasks.spawn(reload_tokens(security.clone()));
        let thread = tokio::task::spawn_blocking({
            let (grpc, handle, security) = (grpc.into_std()?, handle.clone(), security.clone());
            move || driver::Driver { node, inbox, readiness }.run(grpc, handle, security)
        });
        Ok(Self { address, http_address, security, handle, thread, tasks })
    }

    /// Serves until `stop` resolves, then hands over leadership. An error is why the node could not go on.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        let broken = || anyhow!(driver::BROKEN);
        let served = tokio::select! {
            biased;
            ended = &mut self.thread => return ended.map_err(|_| broken())?,
            Some(ended) = self.tasks.join_next() => ended.unwrap_or_else(|_| Err(broken())),
            () = stop => {
                // It is refused at once by a follower, and by a leader with nobody to follow it.
                let _ = timeout(HAND_OVER_TIMEOUT, self.handle.change(Change::MoveLeader(None))).await;
                Ok(())
            }
        };
        let _ = self.handle.submit(handle::Job::Stop).await;
        self.tasks.shutdown().await;
        self.thread.await.map_err(|_| broken())?.and(served)
    }
}

async fn reload_tokens(security: Security) -> Result<()> {
    loop {
        tokio::time::sleep(TOKEN_RELOAD_INTERVAL).await;
        tokio::task::spawn_blocking({
            let security = security.clone();
            move || security.reload()
        })
        .await?;
    }
}
