//! A step's undo record, which names a handler and its payload, and every statement on one.
//!
//! The types here are the stored format. Any change to them needs a new `STEP_FORMAT`.

use std::time::{Duration, SystemTime};

use rescind_proto::{Attach, BranchRef, STEP_ROLE, Stray, Xid};
use serde::{Deserialize, Serialize};

use super::{Server, Stamp, Standing, Store, log::RecordKey};
use crate::{
    Error, ErrorKind, StepId,
    branch::Branch,
    dialect::{Query, Result, Value},
};

pub(super) const STEP_FORMAT: i64 = 101;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StepRecord {
    pub id: u128,
    /// JSON, as the output is, so that a later release of the service can add fields.
    pub input: String,
    pub tried: Tried,
}

/// What is known of the try.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Tried {
    /// It may take effect until this time since the epoch.
    Until(Duration),
    Succeeded {
        output: String,
    },
    Failed,
}

impl Tried {
    pub fn pending_for(period: Duration) -> Self {
        Self::Until(now() + period)
    }

    pub fn may_be_running(&self) -> bool {
        matches!(self, Self::Until(end) if now() < *end)
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl StepRecord {
    pub fn output(&self) -> Option<&str> {
        if let Tried::Succeeded { output } = &self.tried { Some(output) } else { None }
    }

    /// For people, as a comment among SQL statements.
    pub fn spell(&self, handler: &str) -> String {
        let tried = match &self.tried {
            Tried::Succeeded { output } => format!("gave {output}"),
            Tried::Until(_) => "has not answered".into(),
            Tried::Failed => "failed".into(),
        };
        format!("-- step {handler} {}: its try with {} {tried}", StepId(self.id), self.input)
    }

    fn encode(&self) -> Value {
        Value::Bytes(postcard::to_allocvec(self).expect("these types always serialize"))
    }

    fn decode(stored: &Value) -> Result<Self> {
        postcard::from_bytes(stored.bytes())
            .map_err(|_| Error::new(ErrorKind::Config, "a step's record is damaged").into())
    }
}

/// The coordinator knows each handler as a database of its own.
pub(crate) fn handler_id(database: &str, handler: &str) -> String {
    format!("{database}#{handler}")
}

impl Store {
    /// What to tell the coordinator of a handler; with a cluster, also the records that another one wrote.
    pub async fn describe_handler(&self, handler: &str, cluster: Option<u64>) -> Result<Attach> {
        let wire = &mut *self.spare.line();
        let attach = self.attach(wire).await?;
        let mut strays: Vec<Stray> = Vec::new();
        if let Some(cluster) = cluster.filter(|_| attach.writable) {
            // A handler's name has no character that needs quoting.
            let condition =
                format!("cluster <> {} AND format = {STEP_FORMAT} AND role = '{handler}'", cluster as i64);
            strays = self.log.transactions(wire, &condition).await?;
        }
        strays.iter_mut().flat_map(|stray| &mut stray.branches).for_each(|step| step.role = STEP_ROLE.into());
        Ok(Attach {
            database: handler_id(&attach.database, handler),
            label: format!("step {handler} of {}", attach.label),
            role: STEP_ROLE.into(),
            strays,
            ..attach
        })
    }

    /// Makes the record durable as a branch. As with SQL, the insert comes first and the commit last.
    pub async fn write_step(
        &self,
        mut branch: Branch,
        (standing, cluster): (&Standing, u64),
        handler: &str,
        record: &StepRecord,
    ) -> Result<RecordKey> {
        let xid = branch.xid().expect("a step runs in a global transaction");
        let reference =
            BranchRef { id: rand::random(), role: STEP_ROLE.into(), server: standing.server.id.clone() };
        let named = BranchRef { role: handler.into(), ..reference.clone() };
        let row = Stamp { xid, branch: &named, cluster, at: SystemTime::now() }.row(
            0,
            STEP_FORMAT,
            record.encode(),
        );

        let mut own = self.begin().await?;
        own.wire.run(self.log.insert([row])).await?;
        let registered = branch.register(Vec::new(), Some(reference)).await;
        let ended = own.end(registered.is_ok()).await;
        registered?;
        ended?;
        branch.local_outcome_known();
        Ok((xid, named.id))
    }

    /// Says whether the record was still as given. The try and phase two race by this, and one of them wins.
    pub async fn revise_step(&self, key: RecordKey, record: &mut StepRecord, tried: Tried) -> Result<bool> {
        let (dialect, old) = (self.catalog.dialect, record.encode());
        record.tried = tried;
        let mut query = Query::own(format!("UPDATE {} SET record = ", self.log.undo_log), []);
        dialect.param(record.encode(), &mut query);
        self.of_key(key, &mut query);
        dialect.param(old, query.push(" AND record = "));
        let mut own = self.begin().await?;
        let affected = own.wire.run(query).await?.affected;
        own.commit().await.map(|()| affected == 1)
    }

    pub async fn read_step(&self, key: RecordKey) -> Result<Option<StepRecord>> {
        let mut query = Query::own(format!("SELECT record FROM {}", self.log.undo_log), []);
        self.of_key(key, &mut query);
        let row = self.spare.line().rows(query).await?.pop();
        row.map(|row| StepRecord::decode(&row[0])).transpose()
    }

    /// Waits out a record that is being written. `None` means that it never was, or is finished.
    pub async fn await_step(&self, xid: Xid, step: &BranchRef) -> Result<Option<StepRecord>> {
        let key = (xid, step.id);
        if let Some(record) = self.read_step(key).await? {
            return Ok(Some(record));
        }
        let mut own = self.begin().await?;
        self.log.collide(&mut *own.wire, &[key]).await?;
        let server = Server::read(&mut *own.wire, &self.catalog).await?;
        own.end(false).await?;
        match self.read_step(key).await? {
            None if !server.continues(&step.server) => {
                let why = "the step's record was written on another server, and is missing on this one; \
                           look for its try in the outside system, and then skip it";
                Err(Error::new(ErrorKind::Config, why).into())
            }
            record => Ok(record),
        }
    }

    pub async fn delete_step(&self, key: RecordKey) -> Result<()> {
        let mut own = self.begin().await?;
        self.log.delete(&mut *own.wire, &[key]).await?;
        own.commit().await
    }

    /// The steps that a rollback of this transaction would cancel, newest first.
    pub(super) async fn pending_steps(&self, xid: Xid) -> Result<Vec<String>> {
        let sql = format!(
            "SELECT role, record FROM {} WHERE xid = '{xid}' AND format = {STEP_FORMAT} ORDER BY written_at_us DESC",
            self.log.undo_log
        );
        let rows = self.spare.line().rows(Query::own(sql, []).recurring(false)).await?;
        rows.iter().map(|row| Ok(StepRecord::decode(&row[1])?.spell(&row[0].text()))).collect()
    }

    fn of_key(&self, (xid, branch): RecordKey, query: &mut Query) {
        self.catalog.dialect.param(xid.to_string().as_str().into(), query.push(" WHERE xid = "));
        self.catalog.dialect.param(Value::Int(branch), query.push(" AND branch = "));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        for (tried, stored) in [
            (Tried::Until(Duration::from_secs(5)), "070131000500"),
            (Tried::Succeeded { output: "2".into() }, "070131010132"),
            (Tried::Failed, "07013102"),
        ] {
            let record = StepRecord { id: 7, input: "1".into(), tried };
            assert_eq!(hex::encode(record.encode().bytes()), stored);
            assert_eq!(StepRecord::decode(&record.encode()).unwrap(), record);
        }
        assert!(StepRecord::decode(&Value::Bytes(vec![7])).unwrap_err().to_string().contains("damaged"));
    }
}
