//! `rescind serve`.

use std::io::IsTerminal;

use anyhow::{Context, Result};
use tokio::runtime::Runtime;
use tracing_subscriber::{EnvFilter, Layer, layer::SubscriberExt, util::SubscriberInitExt};

use crate::{server::Server, settings::Settings};

pub(super) fn run(runtime: &Runtime, settings: &Settings) -> Result<()> {
    let filter = EnvFilter::try_new(&settings.log).context("--log is not a filter")?;
    let log = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal());
    tracing_subscriber::registry().with(log.with_filter(filter)).init();
    runtime.block_on(async {
        let stop = stop_signal()?;
        let server = Server::start(settings).await?;
        announce(settings, &server);
        server.run(stop).await?;
        tracing::info!("stopped");
        Ok(())
    })
}

fn announce(settings: &Settings, server: &Server) {
    let scheme = if server.security.tls.is_some() { "https" } else { "http" };
    let dashboard = format!("{scheme}://{}/", server.http_address);
    tracing::info!(node = settings.id, listen = %server.address, dashboard, data_dir = %settings.data_dir.display(), "started");
    let (given, file) = (&settings.security, settings.data_dir.join("admin-token"));
    if given.admin_token.is_empty() && given.admin_token_file.is_none() {
        // A person at a terminal gets the link. Anything else may be a log, which gets no secret.
        match server.security.admin_tokens.first().filter(|_| std::io::stdout().is_terminal()) {
            Some(token) => println!("Sign in at {dashboard}#token={token}"),
            None => println!("Sign in at {dashboard} with the token in {}", file.display()),
        }
    }
}

/// Resolves at SIGTERM or SIGINT, from the moment that it is made.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
