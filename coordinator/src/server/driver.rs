//! The node's thread, which also reads and writes its gRPC sockets, so that a command never changes threads.
//!
//! A sync of the log blocks it. What arrives meanwhile waits in the kernel, is read at once, and shares the next.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::{
    net::TcpListener,
    sync::{mpsc, watch},
    task::{JoinSet, yield_now},
    time::{MissedTickBehavior, interval},
};

use super::{
    Handle, Readiness,
    handle::{INBOX_JOBS, Job},
};
use crate::{
    folder::Folder,
    node::{Input, Network, Node, TICK_MS},
    rpc::{self, Sockets},
    security::Security,
};

pub(super) const BROKEN: &str =
    "the node stopped at a broken invariant; its log is intact, so start it again";

pub(super) struct Driver {
    pub node: Node<Folder, Sockets>,
    pub inbox: mpsc::Receiver<Job>,
    pub readiness: watch::Sender<Readiness>,
}

impl Driver {
    /// Runs until it is told to stop, or the node meets a fault.
    pub(super) fn run(self, grpc: std::net::TcpListener, handle: Handle, security: Security) -> Result<()> {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let mut tasks = JoinSet::new();
            tasks.spawn(self.drive());
            tasks.spawn(rpc::serve(TcpListener::from_std(grpc)?, handle.clone(), security));
            tasks.spawn(send_ticks(handle));
            tasks.join_next().await.context(BROKEN)?.ok().context(BROKEN)?
        })
    }

    async fn drive(self) -> Result<()> {
        let Self { mut node, mut inbox, readiness } = self;
        let started = Instant::now();
        let clock_ms = || started.elapsed().as_millis() as u64;
        let (mut jobs, mut shares) = (Vec::new(), Vec::new());
        loop {
            let is_busy = node.flush(clock_ms())?;
            if std::mem::take(&mut node.network_mut().has_sent) && is_busy {
                // The sockets go first, so that the followers' disks work while this one does.
                yield_now().await;
            }
            node.sync()?;
            shares.clear();
            let now = Readiness { has_leader: node.leader().is_some(), is_serving: node.is_serving() };
            readiness.send_if_modified(|before| std::mem::replace(before, now) != now);

            if (!is_busy || !inbox.is_empty()) && inbox.recv_many(&mut jobs, INBOX_JOBS).await == 0 {
                return Ok(());
            }
            let arrived_ms = clock_ms();
            for job in jobs.drain(..) {
                match job {
                    Job::Input(input, share) => {
                        shares.extend(share);
                        match input {
                            Input::Tick => node.network_mut().pulse.note_tick(),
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
}

/// Ticks stall with the node, so it does not wake to find everybody overdue.
async fn send_ticks(handle: Handle) -> Result<()> {
    let mut ticks = interval(Duration::from_millis(TICK_MS));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    loop {
        ticks.tick().await;
        handle.send(Input::Tick, 0).await?;
    }
}
