//! Listening, TLS and stopping: the part of a service that has nothing to do with Rescind.

use std::{fs, net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tonic::{
    service::Routes,
    transport::{Identity, Server, ServerTlsConfig, server::TcpIncoming},
};

#[derive(Args)]
pub struct Serve {
    /// Where to listen. The URL is the first line printed.
    #[arg(long, default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    /// A certificate with which to serve TLS.
    #[arg(long, env = "SHOP_TLS_CERT", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// That certificate's key.
    #[arg(long, env = "SHOP_TLS_KEY", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The authority that signed the other services' certificates.
    #[arg(long, env = "SHOP_TLS_CA")]
    tls_ca: Option<PathBuf>,
    /// Stop when standard input closes, as it does when the launcher ends.
    #[arg(long, hide = true)]
    supervised: bool,
}

impl Serve {
    pub fn authority(&self) -> Result<Option<Vec<u8>>> {
        self.tls_ca.as_ref().map(read).transpose()
    }

    /// Serves gRPC or plain HTTP routes until told to stop.
    pub async fn run(&self, routes: impl Into<Routes>) -> Result<()> {
        let listener = TcpListener::bind(self.listen)
            .await
            .with_context(|| format!("can't listen on {}", self.listen))?;
        let mut server = Server::builder().accept_http1(true);
        let mut scheme = "http";
        if let (Some(certificate), Some(key)) = (&self.tls_cert, &self.tls_key) {
            let identity = Identity::from_pem(read(certificate)?, read(key)?);
            server = server.tls_config(ServerTlsConfig::new().identity(identity))?;
            scheme = "https";
        }
        let stopped = stop_signal(self.supervised)?;
        println!("{scheme}://{}", listener.local_addr()?);
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        Ok(server.add_routes(routes.into()).serve_with_incoming_shutdown(incoming, stopped).await?)
    }
}

/// Resolves on Ctrl-C or SIGTERM, and if asked, at the end of standard input.
pub fn stop_signal(watch_input: bool) -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (closed, input_closed) = tokio::sync::oneshot::channel();
    if watch_input {
        std::thread::spawn(move || closed.send(std::io::stdin().lines().count()));
    }
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = input_closed, if watch_input => {}
        }
    })
}

fn read(path: &PathBuf) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("can't read {}", path.display()))
}
