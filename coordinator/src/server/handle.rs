//! The way in to a running node, from any task.

use std::sync::Arc;

use rescind_proto::{Inspection, Xid};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

use crate::{
    leader::SessionId,
    node::{Change, Failure, Input, Reply, View},
    rpc::Outlet,
    state::{DatabaseId, admin},
};

/// When the inbox is full, streams are no longer read, which slows their senders.
pub(super) const INBOX_JOBS: usize = 4096;
const INBOX_BYTES: usize = 64 << 20;
/// Requests smaller than this are bounded well enough by their number.
const LARGE_BYTES: usize = 16 << 10;

pub(super) enum Job {
    /// With its share of the inbox's bytes, if it is large.
    Input(Input, Option<OwnedSemaphorePermit>),
    Open(SessionId, Outlet),
    Read(Box<dyn FnOnce(&View<'_>) + Send>),
    Stop,
}

/// Whether a node is of use.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Readiness {
    /// It knows of a leader, so it can serve a client or send it on.
    pub has_leader: bool,
    /// It is that leader.
    pub is_serving: bool,
}

/// Talks to a node's thread.
#[derive(Clone)]
pub struct Handle {
    jobs: mpsc::Sender<Job>,
    bytes: Arc<Semaphore>,

    readiness: watch::Receiver<Readiness>,
}

impl Handle {
    pub(super) fn new(jobs: mpsc::Sender<Job>, readiness: watch::Receiver<Readiness>) -> Self {
        Self { jobs, bytes: Arc::new(Semaphore::new(INBOX_BYTES)), readiness }
    }

    /// Runs a closure on the node's thread, which does nothing else meanwhile: keep it short.
    pub async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&View<'_>) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let (reply, answer) = oneshot::channel();
        self.submit(Job::Read(Box::new(|view| drop(reply.send(look(view)))))).await?;
        answer.await.map_err(|_| Failure::Stopped)
    }

    /// Carries out an admin's command through the log.
    pub async fn administer(&self, command: admin::Command) -> Result<(), Failure> {
        self.ask(|reply| Input::Administer(command, reply)).await
    }

    /// Asks an attached service what the transaction's next undo in this database would meet.
    pub async fn inspect(&self, xid: Xid, database: DatabaseId) -> Result<Inspection, Failure> {
        self.ask(|reply| Input::Inspect(xid, database, reply)).await
    }

    /// Changes the cluster, and returns once the change has taken effect.
    pub async fn change(&self, change: Change) -> Result<(), Failure> {
        self.ask(|reply| Input::Change(change, reply)).await
    }

    /// The contents of a backup file, with all that was acknowledged before the call.
    pub async fn backup(&self) -> Result<Vec<u8>, Failure> {
        self.ask(Input::Backup).await
    }

    /// Follows whether the node is of use, without troubling its thread.
    pub fn readiness(&self) -> watch::Receiver<Readiness> {
        self.readiness.clone()
    }

    pub(crate) async fn ask<T>(&self, input: impl FnOnce(Reply<T>) -> Input) -> Result<T, Failure> {
        let (reply, answer) = oneshot::channel();
        self.send(input(reply), 0).await?;
        answer.await.unwrap_or(Err(Failure::Unknown))
    }

    pub(crate) async fn send(&self, input: Input, bytes: usize) -> Result<(), Failure> {
        let share = match bytes {
            ..LARGE_BYTES => None,
            _ => self.bytes.clone().acquire_many_owned(bytes.min(INBOX_BYTES) as u32).await.ok(),
        };
        self.submit(Job::Input(input, share)).await
    }

    pub(crate) async fn open(&self, session: SessionId, outlet: Outlet) -> Result<(), Failure> {
        self.submit(Job::Open(session, outlet)).await
    }

    pub(super) async fn submit(&self, job: Job) -> Result<(), Failure> {
        self.jobs.send(job).await.map_err(|_| Failure::Stopped)
    }
}
