//! A database as the coordinator sees it: something to describe, and to hand phase-two work to.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use rescind_proto::{Attach, work::Job, work_result};
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    task::JoinHandle,
};
use tracing::Instrument;

use crate::{
    Error, ErrorKind, Rescind,
    link::{Link, Shared},
    trace::Trace,
    undo::Server,
};

const RETRY_EVERY: Duration = Duration::from_secs(1);

pub(crate) trait Resource: Send + Sync + 'static {
    /// What to tell the cluster with this id.
    fn describe(&self, cluster: u64) -> BoxFuture<'_, Result<Attach, Error>>;

    fn work(&self, job: Job) -> BoxFuture<'_, work_result::Result>;

    /// Resolves when the pool closes.
    fn closed(&self) -> BoxFuture<'_, ()>;
}

/// Keeps a resource on offer to the coordinator, until it closes or this is dropped.
pub(crate) struct Attachment {
    link: Link,
    number: u64,
    attached: Arc<Attached>,
    task: OnceLock<JoinHandle<()>>,
}

pub(crate) struct Attached {
    resource: Arc<dyn Resource>,
    status: watch::Sender<Status>,
    stale: Notify,
}

#[derive(Clone)]
enum Status {
    Trying,
    Ready(Arc<Accepted>),
    Failed(Error),
    Closed,
}

/// What a cluster was told.
struct Accepted {
    cluster: u64,
    attach: Attach,
}

impl Rescind {
    pub(crate) fn attach(&self, resource: Arc<dyn Resource>) -> Attachment {
        let status = watch::Sender::new(Status::Trying);
        let attached = Arc::new(Attached { resource, status, stale: Notify::new() });
        let number = self.link.next_number();
        self.link.enlist(number, attached.clone());
        let attachment = Attachment { link: self.link.clone(), number, attached, task: OnceLock::new() };
        attachment.start();
        attachment
    }
}

impl Attachment {
    /// The cluster's id, once it has accepted the database. After a failure it tries again at once.
    pub async fn ready(&self) -> Result<u64, Error> {
        Ok(self.accepted().await?.cluster)
    }

    /// As [`Self::ready`], and describes the database again if it is no longer as told, as after a failover.
    pub async fn ready_on(&self, database: &str, role: &str, server: &Server) -> Result<u64, Error> {
        let Accepted { cluster, attach } = &*self.accepted().await?;
        if (&*attach.database, &*attach.role, &attach.server, attach.writable)
            == (database, role, &server.id, server.writable)
        {
            return Ok(*cluster);
        }
        self.attached.refresh();
        self.ready().await
    }

    async fn accepted(&self) -> Result<Arc<Accepted>, Error> {
        let status = self.attached.status.borrow().clone();
        match status {
            Status::Ready(accepted) => return Ok(accepted),
            Status::Failed(_) => self.attached.refresh(),
            Status::Trying | Status::Closed => self.start(),
        }
        let mut status = self.attached.status.subscribe();
        match status.wait_for(|status| !matches!(status, Status::Trying)).await.as_deref() {
            Ok(Status::Ready(accepted)) => Ok(accepted.clone()),
            Ok(Status::Failed(error)) => Err(error.clone()),
            _ => Err(sqlx::Error::PoolClosed.into()),
        }
    }

    fn start(&self) {
        if let Ok(runtime) = Handle::try_current() {
            let keep = || self.attached.clone().keep(Arc::clone(&self.link), self.number);
            self.task.get_or_init(|| runtime.spawn(keep()));
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.task.get().into_iter().for_each(JoinHandle::abort);
        self.link.detach(self.number);
    }
}

impl Attached {
    pub fn refresh(&self) {
        self.status.send_if_modified(|status| {
            let open = !matches!(status, Status::Closed);
            if open {
                *status = Status::Trying;
            }
            open
        });
        self.stale.notify_one();
    }

    pub async fn work(attached: Option<Arc<Self>>, job: Job) -> work_result::Result {
        let Some(attached) = attached else {
            return work_result::Result::Failed("the service has let go of this database".into());
        };
        let span = match &job {
            Job::Undo(undo) => {
                let xid = undo.xid.unwrap_or_default();
                let trace = Trace::of_transaction(xid, &undo.trace_id);
                let trace_id = trace.as_ref().map(|trace| hex::encode(trace.id));
                let span =
                    tracing::info_span!("rescind.undo", %xid, trace_id, branches = undo.branches.len());
                trace.into_iter().for_each(|trace| trace.adopt(&span));
                span
            }
            Job::Discard(discard) => tracing::debug_span!("rescind.discard", records = discard.records.len()),
            Job::Inspect(_) | Job::Describe(_) => tracing::Span::none(),
        };
        let work = async {
            #[cfg(feature = "failpoints")]
            let undoes = if let Job::Undo(undo) = &job { undo.xid } else { None };
            failpoint!(UndoReceived, undoes);
            let result = attached.resource.work(job).await;
            failpoint!(UndoFinished, undoes);
            result
        };
        let work = AssertUnwindSafe(work).catch_unwind().instrument(span);
        work.await.unwrap_or_else(|_| work_result::Result::Failed("the service panicked".into()))
    }

    async fn keep(self: Arc<Self>, shared: Arc<Shared>, number: u64) {
        // Also when the task is aborted, or its runtime stops: nobody may wait for it after that.
        struct Leave<'a>(&'a Attached, &'a Arc<Shared>, u64);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.status.send_replace(Status::Closed);
                self.1.detach(self.2);
            }
        }
        let _leave = Leave(&self, &shared, number);
        tokio::select! {
            () = self.resource.closed() => {}
            () = self.offer_for_ever(&shared, number) => {}
        }
    }

    async fn offer_for_ever(&self, shared: &Arc<Shared>, number: u64) {
        let mut reported = false;
        loop {
            match self.offer(shared, number).await {
                Ok(accepted) => {
                    reported = false;
                    self.status.send_replace(Status::Ready(Arc::new(accepted)));
                    self.stale.notified().await;
                }
                Err(error) => {
                    if error.kind() != ErrorKind::Unavailable && !std::mem::replace(&mut reported, true) {
                        tracing::warn!(%error, "a database is not attached yet; trying again");
                    }
                    self.status.send_replace(Status::Failed(error));
                    let _ = tokio::time::timeout(RETRY_EVERY, self.stale.notified()).await;
                }
            }
        }
    }

    async fn offer(&self, shared: &Arc<Shared>, number: u64) -> Result<Accepted, Error> {
        let cluster = shared.connect().await?;
        let attach = self.resource.describe(cluster).await?;
        shared.attach(number, cluster, attach.clone()).await?;
        Ok(Accepted { cluster, attach: Attach { strays: Vec::new(), ..attach } })
    }
}
