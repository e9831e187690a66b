//! Phase two: the jobs that the coordinator hands to a service. Each is safe to repeat and to race.

use futures_util::future::BoxFuture;
use rescind_proto::{
    Attach, BranchRef, Finished, Inspection, Undo, Xid, undo::OnConflict, work::Job, work_result,
};

use super::{
    Inverse, Server, Store,
    log::RecordKey,
    report::{Report, spell_all},
    restore::{Blocked, Halt, Progress, Restorer, constraint, is_conflict},
};
use crate::{
    Error, ErrorKind,
    dialect::{Wire, database_error},
    resource::Resource,
    sql::Flavor,
};

impl Resource for Store {
    fn describe(&self, cluster: u64) -> BoxFuture<'_, Result<Attach, Error>> {
        Box::pin(async move {
            let wire = &mut *self.spare.line();
            let attach = self.attach(wire).await?;
            let strays = if attach.writable { self.log.strays(wire, cluster).await? } else { Vec::new() };
            Ok(Attach { strays, ..attach })
        })
    }

    fn work(&self, job: Job) -> BoxFuture<'_, work_result::Result> {
        Box::pin(async move {
            match self.run(job).await {
                Ok(result) => result,
                Err(Halt::Stopped(why)) => work_result::Result::Stopped(why),
                Err(Halt::Again) => {
                    work_result::Result::Failed("another service was running the same undo".into())
                }
                Err(Halt::Failed(error)) => work_result::Result::Failed(without_values(error)),
            }
        })
    }

    fn closed(&self) -> BoxFuture<'_, ()> {
        self.spare.closed()
    }
}

impl Store {
    pub(super) async fn attach(&self, wire: &mut dyn Wire) -> sqlx::Result<Attach> {
        let standing = self.read_standing(wire).await?;
        let Server { database, role, id, writable, .. } = standing.server.clone();
        let label = format!("{:?} {database}", self.catalog.dialect.flavor());
        let label = label
            .split_once(' ')
            .map(|(flavor, name)| format!("{} {name}", flavor.to_lowercase()))
            .unwrap_or_default();
        Ok(Attach {
            database: standing.id.to_string(),
            label,
            role,
            server: id,
            writable,
            strays: Vec::new(),
        })
    }

    async fn run(&self, job: Job) -> Result<work_result::Result, Halt> {
        let finished = work_result::Result::Finished(Finished {});
        if let Job::Describe(_) = job {
            return Ok(work_result::Result::Description(self.attach(&mut *self.spare.aside()).await?));
        }
        let _lane = match &job {
            Job::Undo(undo) => match self.undo_with_others(undo).await {
                Ok(()) => return Ok(finished),
                Err(lane) => lane,
            },
            _ => None,
        };
        let mut own = self.begin().await?;
        let wire = &mut *own.wire;
        let (result, keeps) = match job {
            Job::Discard(discard) => {
                let keys: Vec<_> =
                    discard.records.iter().map(|key| (key.xid.unwrap_or_default(), key.branch)).collect();
                (self.discard(wire, &keys).await.map(|()| finished), true)
            }
            Job::Undo(undo) => (self.undo(wire, &undo).await.map(|()| finished), true),
            Job::Inspect(inspect) => {
                let inspection = self.inspect(wire, inspect.xid.unwrap_or_default(), &inspect.branches).await;
                (inspection.map(work_result::Result::Inspection), false)
            }
            Job::Describe(_) => unreachable!("answered above"),
        };
        match own.end(keeps && result.is_ok()).await {
            Err(error) if is_conflict(&error) => {
                return Err(Halt::Stopped(format!(
                    "the rows can't be restored without breaking {}",
                    constraint(&error)
                )));
            }
            Err(error) if result.is_ok() => return Err(error.into()),
            _ => {}
        }
        result
    }

    async fn discard(&self, wire: &mut dyn Wire, keys: &[RecordKey]) -> Result<(), Halt> {
        if self.log.delete(wire, keys).await? != keys.len() as u64 {
            self.log.collide(wire, keys).await?;
            self.log.delete(wire, keys).await?;
        }
        Ok(())
    }

    async fn undo(&self, wire: &mut dyn Wire, undo: &Undo) -> Result<(), Halt> {
        let keys = keys(undo.xid.unwrap_or_default(), &undo.branches);
        let mut records = self.log.claim(wire, &keys).await?.ok_or(Halt::Again)?;
        let absent: Vec<_> = keys.into_iter().filter(|key| !records.contains_key(&key.1)).collect();
        self.log.collide(wire, &absent).await?;
        records.extend(self.log.claim(wire, &absent).await?.ok_or(Halt::Again)?);
        records.retain(|_, record| !record.is_blank());
        let missing: Vec<_> =
            undo.branches.iter().filter(|branch| !records.contains_key(&branch.id)).collect();
        if !missing.is_empty() && undo.on_conflict() == OnConflict::Stop {
            let server = Server::read(wire, &self.catalog).await?;
            if missing.iter().any(|branch| !server.continues(&branch.server)) {
                let why = "an undo record was written on another server, and is missing on this one; \
                           check whether that branch's writes survived the failover";
                return Err(Halt::Stopped(why.into()));
            }
        }
        let mut inverses = Vec::new();
        for record in undo.branches.iter().filter_map(|branch| records.remove(&branch.id)) {
            inverses.extend(record.decode().map_err(unreadable)?);
        }
        let fingerprint = self.restore(wire, inverses, undo.on_conflict(), None).await?;
        if undo.on_conflict() == OnConflict::Restore && fingerprint != undo.fingerprint {
            return Err(Halt::Stopped(
                "the rows have changed again since they were shown; look at them anew".into(),
            ));
        }
        failpoint!(UndoApplied, undo.xid);
        Ok(())
    }

    async fn inspect(
        &self,
        wire: &mut dyn Wire,
        xid: Xid,
        branches: &[BranchRef],
    ) -> Result<Inspection, Halt> {
        let (inverses, branches) = self.load(wire, &keys(xid, branches)).await?;
        let mut report = Report::default();
        let fingerprint = self.restore(wire, inverses, OnConflict::KeepCurrent, Some(&mut report)).await?;
        Ok(report.finish(wire, self.catalog.dialect, &branches, fingerprint).await?)
    }

    /// The inverses of those records that exist, and each one's branch.
    async fn load(&self, wire: &mut dyn Wire, keys: &[RecordKey]) -> sqlx::Result<(Vec<Inverse>, Vec<i64>)> {
        let records = self.log.read(wire, keys).await?;
        let (mut inverses, mut branches) = (Vec::new(), Vec::new());
        for (branch, record) in keys.iter().filter_map(|(_, branch)| records.get_key_value(branch)) {
            inverses.extend(record.decode().map_err(unreadable)?);
            branches.resize(inverses.len(), *branch);
        }
        Ok((inverses, branches))
    }

    /// Returns the fingerprint of the rows as it found them.
    pub(super) async fn restore(
        &self,
        wire: &mut dyn Wire,
        mut inverses: Vec<Inverse>,
        mode: OnConflict,
        mut report: Option<&mut Report>,
    ) -> Result<Vec<u8>, Halt> {
        let standing = match self.last_standing() {
            Some(standing) => standing,
            None => self.read_standing(wire).await?,
        };
        let (mut blocked, may_repeat) = (Blocked::new(), mode == OnConflict::KeepCurrent);
        if may_repeat {
            wire.script("SAVEPOINT rescind_undo").await?;
        }
        loop {
            let checked = &mut Vec::new();
            let site = &mut self.site(wire, checked, &standing);
            let mut restorer = Restorer {
                site,
                mode,
                blocked: &mut blocked,
                report: report.as_deref_mut(),
                progress: Progress::default(),
            };
            match restorer
                .run(if may_repeat { inverses.clone() } else { std::mem::take(&mut inverses) })
                .await
            {
                Err(Halt::Again) => {}
                other => {
                    return other.map(|()| restorer.progress.fingerprint.digest128().to_le_bytes().into());
                }
            }
            report.iter_mut().for_each(|report| **report = Report::default());
            wire.script("ROLLBACK TO SAVEPOINT rescind_undo").await?;
        }
    }

    /// The SQL that rolling back this transaction's committed branches would run, and then its steps, for people.
    pub async fn pending(&self, xid: Xid) -> sqlx::Result<Vec<String>> {
        self.standing().await?;
        let steps = self.pending_steps(xid).await?;
        let dialect = self.catalog.dialect;
        let begin =
            if dialect.flavor() == Flavor::MySql { dialect.syntax().begin_phase_two } else { "BEGIN" };
        let mut own = self.begin_reading(begin.into()).await?;
        let wire = &mut *own.wire;
        let keys = self.log.keys_of(wire, xid).await?;
        let inverses = self.load(wire, &keys).await?.0;
        let statements = spell_all(wire, dialect, inverses.iter().collect()).await?;
        own.end(false).await?;
        Ok([statements, steps].concat())
    }
}

pub(super) fn keys(xid: Xid, branches: &[BranchRef]) -> Vec<RecordKey> {
    branches.iter().map(|branch| (xid, branch.id)).collect()
}

/// Not a stop: a newer service may take the job.
fn unreadable(why: String) -> sqlx::Error {
    Error::new(ErrorKind::Config, why).into()
}

/// An error for the coordinator. A database's own message may quote row values.
pub(crate) fn without_values(error: sqlx::Error) -> String {
    match database_error(&error) {
        Some(own) if !own.code().is_some_and(|code| code.starts_with("42")) => {
            format!("the database answered with error {}", own.code().unwrap_or_default())
        }
        _ => error.to_string(),
    }
}
