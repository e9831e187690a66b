//! Phase two of a step: call its handler, and then delete its record.
//!
//! No connection is held while a handler runs, so one that hangs costs the database nothing.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use rescind_proto::{Attach, BranchRef, Finished, Inspection, InverseStatement, Xid, work::Job, work_result};
use tracing::Instrument;

use super::{StepId, StepOptions, Tcc, payload};
use crate::{
    Error,
    resource::Resource,
    undo::{StepRecord, Store, Tried, without_values},
};

/// Waits until the coordinator has accepted the database itself, and so knows that it is no copy.
pub(crate) type Accepted = Box<dyn Fn() -> BoxFuture<'static, Result<(), Error>> + Send + Sync>;

pub(super) struct Finisher<H> {
    pub store: Arc<Store>,
    pub accepted: Accepted,
    pub options: StepOptions,
    pub handler: Arc<H>,
}

impl<H: Tcc> Resource for Finisher<H> {
    fn describe(&self, cluster: u64) -> BoxFuture<'_, Result<Attach, Error>> {
        Box::pin(async move {
            (self.accepted)().await?;
            Ok(self.store.describe_handler(&self.options.name, Some(cluster)).await?)
        })
    }

    fn work(&self, job: Job) -> BoxFuture<'_, work_result::Result> {
        Box::pin(async move { self.run(job).await.unwrap_or_else(work_result::Result::Failed) })
    }

    fn closed(&self) -> BoxFuture<'_, ()> {
        self.store.closed()
    }
}

impl<H: Tcc> Finisher<H> {
    async fn run(&self, job: Job) -> Result<work_result::Result, String> {
        Ok(match job {
            Job::Undo(undo) => {
                for step in &undo.branches {
                    self.finish(undo.xid.unwrap_or_default(), step, undo.committed).await?;
                }
                work_result::Result::Finished(Finished {})
            }
            Job::Inspect(inspect) => {
                let xid = inspect.xid.unwrap_or_default();
                work_result::Result::Inspection(self.inspect(xid, &inspect.branches).await?)
            }
            Job::Describe(_) => {
                let description = self.store.describe_handler(&self.options.name, None).await;
                work_result::Result::Description(description.map_err(without_values)?)
            }
            // Steps that an admin has skipped.
            Job::Discard(_) => self.store.work(job).await,
        })
    }

    async fn finish(&self, xid: Xid, step: &BranchRef, committed: bool) -> Result<(), String> {
        let Some(mut record) = self.store.await_step(xid, step).await.map_err(without_values)? else {
            return Ok(());
        };
        let key = (xid, step.id);
        if let Tried::Until(_) = record.tried {
            // From here on, a try that does answer learns that it was overtaken.
            let is_given_up = !record.tried.may_be_running()
                && self.store.revise_step(key, &mut record, Tried::Failed).await.map_err(without_values)?;
            if !is_given_up {
                return Err("its cancel waits for the try, which may still be running".into());
            }
        }
        self.call(xid, &record, committed).await?;
        failpoint!(StepHandled, xid);
        self.store.delete_step(key).await.map_err(without_values)
    }

    async fn call(&self, xid: Xid, record: &StepRecord, committed: bool) -> Result<(), String> {
        let (id, StepOptions { name, timeout }) = (StepId(record.id), &self.options);
        let input = payload::load(&record.input, "input")?;
        let output = record.output().map(|json| payload::load(json, "output")).transpose()?;
        let verb = if committed && output.is_some() { "confirm" } else { "cancel" };
        let call = async move {
            let result = match output {
                Some(output) if committed => self.handler.confirm(id, input, output).await,
                output => self.handler.cancel(id, input, output).await,
            };
            result.map_err(|error| format!("failed: {error:#}"))
        };
        let span = tracing::info_span!("rescind.step", %xid, step = name, %id, verb);
        let call = AssertUnwindSafe(call).catch_unwind().instrument(span);
        let how = match tokio::time::timeout(*timeout, call).await {
            Ok(Ok(Ok(()))) => return Ok(()),
            Ok(Ok(Err(failure))) => failure,
            Ok(Err(_)) => "panicked".into(),
            Err(_) => format!("did not answer within {timeout:?}"),
        };
        tracing::warn!(%xid, step = name, %id, "a step's {verb} {how}");
        Err(format!("{verb} {id} {how}"))
    }

    async fn inspect(&self, xid: Xid, steps: &[BranchRef]) -> Result<Inspection, String> {
        let mut statements = Vec::new();
        for step in steps {
            let record = self.store.read_step((xid, step.id)).await.map_err(without_values)?;
            statements.extend(record.map(|record| InverseStatement {
                branch: step.id,
                table: self.options.name.clone(),
                key: StepId(record.id).to_string(),
                sql: record.spell(&self.options.name),
                ..InverseStatement::default()
            }));
        }
        Ok(Inspection { total: statements.len() as u64, statements, ..Inspection::default() })
    }
}
