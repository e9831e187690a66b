//! The node's thread. Whatever arrives during one sync of the log is handled together, and shares the next.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Instant,
};

use anyhow::Result;
use tokio::sync::{mpsc, watch};

use super::{
    Readiness,
    handle::{INBOX_JOBS, Job},
};
use crate::{
    folder::Folder,
    node::{Input, Network, Node},
    rpc::Sockets,
};

/// Runs until it is told to stop, or the node meets a fault.
pub(super) fn drive(
    mut node: Node<Folder, Sockets>,
    mut inbox: mpsc::Receiver<Job>,
    is_tick_queued: &AtomicBool,
    readiness: &watch::Sender<Readiness>,
) -> Result<()> {
    let started = Instant::now();
    let clock_ms = || started.elapsed().as_millis() as u64;
    let mut shares = Vec::new();
    loop {
        let is_busy = node.flush(clock_ms())?;
        shares.clear();
        let now = Readiness { has_leader: node.leader().is_some(), is_serving: node.is_serving() };
        readiness.send_if_modified(|before| std::mem::replace(before, now) != now);

        let first = if is_busy { None } else { Some(inbox.blocking_recv().unwrap_or(Job::Stop)) };
        let arrived_ms = clock_ms();
        for job in first.into_iter().chain(std::iter::from_fn(|| inbox.try_recv().ok())).take(INBOX_JOBS) {
            match job {
                Job::Input(input, share) => {
                    shares.extend(share);
                    match input {
                        Input::Tick => is_tick_queued.store(false, Ordering::Relaxed),
                        Input::Closed(session) => node.network_mut().close(session),
                        Input::Request(session, _) if !node.network_mut().is_open(session) => continue,
                        _ => {}
                    }
                    node.handle(input, arrived_ms)?;
                }
                Job::Open(session, outlet) => node.network_mut().open(session, outlet),
                Job::Read(look) => look(&node.view()),
                Job::Stop => return Ok(()),
            }
        }
    }
}
