//! A coordinator inside another program, for its tests and demos.

use std::{
    net::{Ipv4Addr, SocketAddr},
    thread::JoinHandle,
};

use anyhow::{Context, Result};
use tokio::sync::oneshot;

use super::Server;
use crate::settings::Settings;

/// A one-node cluster on free loopback ports and a temporary folder. Dropping it stops it too.
#[derive(Debug)]
pub struct Embedded {
    contacts: Contacts,
    /// How to stop its thread, and how to wait for that.
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

/// Waits, so that the folder is gone even if the program ends next.
impl Drop for Embedded {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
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
    let (has_started, started) = oneshot::channel();
    let thread = std::thread::Builder::new().name("rescind".into()).spawn(move || {
        let mut has_started = Some(has_started);
        let announce = |contacts| drop(has_started.take().map(|sender| sender.send(Ok(contacts))));
        if let Err(error) = host(announce, told_to_stop) {
            tracing::error!("the embedded coordinator stopped: {error:#}");
            drop(has_started.map(|sender| sender.send(Err(error))));
        }
    })?;
    Ok(Embedded {
        contacts: started.await.context("the embedded coordinator did not start")??,
        running: Some((stop, thread)),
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
        let _ = tokio::task::spawn_blocking(|| drop(self)).await;
    }
}
