//! A coordinator inside another program, for its tests and demos.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use tokio::sync::oneshot;

use super::Server;
use crate::settings::Settings;

/// A one-node cluster on free loopback ports and a temporary folder. Dropping it stops it too.
#[derive(Debug)]
pub struct Embedded {
    contacts: Contacts,
    stop: oneshot::Sender<()>,
    stopped: oneshot::Receiver<()>,
}

struct Contacts {
    address: String,
    http_address: String,
    admin_token: String,
}

impl std::fmt::Debug for Contacts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.address)
    }
}

/// Starts a coordinator, and returns once it serves. It needs no service token.
///
/// It runs on threads of its own, so it outlives the caller's runtime, and tests may share one.
///
/// ```
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let coordinator = rescind_coordinator::embed().await?;
/// println!("services connect to {}", coordinator.address());
/// coordinator.stop().await;
/// # Ok(()) }
/// ```
pub async fn embed() -> Result<Embedded> {
    let (stop, told_to_stop) = oneshot::channel();
    let (has_stopped, stopped) = oneshot::channel();
    let (has_started, started) = oneshot::channel();
    std::thread::Builder::new().name("rescind".into()).spawn(move || {
        let mut has_started = Some(has_started);
        let announce = |contacts| drop(has_started.take().map(|sender| sender.send(Ok(contacts))));
        if let Err(error) = host(announce, told_to_stop) {
            tracing::error!("the embedded coordinator stopped: {error:#}");
            drop(has_started.map(|sender| sender.send(Err(error))));
        }
        let _ = has_stopped.send(());
    })?;
    Ok(Embedded {
        contacts: started.await.context("the embedded coordinator did not start")??,
        stop,
        stopped,
    })
}

fn host(announce: impl FnOnce(Contacts), stop: oneshot::Receiver<()>) -> Result<()> {
    let folder = tempfile::Builder::new().prefix("rescind-").tempdir()?;
    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let mut settings =
        Settings { listen: any_port, http: any_port, data_dir: folder.path().into(), ..Settings::defaults() };
    let admin_token = crate::security::new_token();
    settings.security.admin_token = vec![admin_token.clone()];
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let server = Server::start(&settings).await?;
        if server.handle.readiness().wait_for(|node| node.is_serving).await.is_ok() {
            announce(Contacts {
                address: server.address.to_string(),
                http_address: server.http_address.to_string(),
                admin_token,
            });
        }
        server.run(async { drop(stop.await) }).await
    })
}

impl Embedded {
    /// Where services connect, as `HOST:PORT`.
    pub fn address(&self) -> &str {
        &self.contacts.address
    }

    /// Where the dashboard and the admin API are, as `HOST:PORT`.
    pub fn http_address(&self) -> &str {
        &self.contacts.http_address
    }

    /// What an admin signs in with.
    pub fn admin_token(&self) -> &str {
        &self.contacts.admin_token
    }

    /// Stops it, and returns once its ports are closed and its folder is deleted.
    pub async fn stop(self) {
        drop(self.stop);
        let _ = self.stopped.await;
    }
}
