//! What all the handles and connections of one wrapped pool share.

use std::{sync::Arc, time::SystemTime};

use quick_cache::{Weighter, sync::Cache};
use rescind_proto::{BranchRef, Xid};

use crate::{
    Rescind,
    dialect::{Result, Wire, refusal},
    resource::Attachment,
    sql::Plan,
    undo::{Inverse, Server, Stamp, Standing, Store},
};

const PLAN_CACHE_BYTES: u64 = 32 << 20;

#[derive(Clone)]
struct PlanSize;

impl Weighter<String, Arc<Plan>> for PlanSize {
    fn weight(&self, text: &String, _: &Arc<Plan>) -> u64 {
        // Tokens take about ten times the room of their text.
        500 + 12 * text.len() as u64
    }
}

pub(super) struct Home {
    pub rescind: Rescind,
    pub store: Arc<Store>,
    pub attachment: Attachment,
    pub signals: super::chores::Signals,
    plans: Cache<String, Arc<Plan>, PlanSize>,
}

impl Home {
    pub fn new(rescind: &Rescind, store: Store) -> Self {
        let store = Arc::new(store);
        let (attachment, plans) =
            (rescind.attach(store.clone()), Cache::with_weighter(256, PLAN_CACHE_BYTES, PlanSize));
        let signals = Default::default();
        Self { rescind: rescind.clone(), store, signals, attachment, plans }
    }

    pub fn plan(&self, text: &str) -> Result<Arc<Plan>> {
        if let Some(plan) = self.plans.get(text) {
            return Ok(plan);
        }
        let catalog = &self.store.catalog;
        let limits = catalog.options.limits;
        if text.len() > limits.sql_bytes {
            let most = limits.sql_bytes;
            return Err(refusal(format!(
                "its text is longer than the limit of {most} bytes; raise `Limits::sql_bytes`"
            )));
        }
        let plan = Arc::new(Plan::new(catalog.dialect.flavor(), text, limits.nesting));
        self.plans.insert(text.into(), plan.clone());
        Ok(plan)
    }

    /// Inserts an undo record for each of these branches that has changed a row.
    pub async fn record(
        &self,
        wire: &mut dyn Wire,
        branches: &[(Xid, &[Vec<Inverse>])],
    ) -> Result<Vec<Option<BranchRef>>> {
        let standing = self.store.last_standing().expect("a write has read it");
        let Server { role, id: server, .. } = &standing.server;
        let new = || BranchRef { id: rand::random(), role: role.clone(), server: server.clone() };
        let changes = |statements: &[Vec<Inverse>]| statements.iter().any(|inverses| !inverses.is_empty());
        let references: Vec<_> =
            branches.iter().map(|(_, statements)| changes(statements).then(new)).collect();
        let (cluster, at) = (self.attachment.ready().await?, SystemTime::now());
        let records = branches.iter().zip(&references).filter_map(|(&(xid, statements), branch)| {
            Some((Stamp { xid, branch: branch.as_ref()?, cluster, at }, statements))
        });
        self.store.log.write(wire, records.collect()).await?;
        Ok(references)
    }

    /// Waits until the coordinator has accepted the database, on the server that it now runs on.
    pub async fn attached(&self, standing: &Standing) -> Result<()> {
        let Standing { id, server, .. } = standing;
        Ok(self.attachment.ready_on(id, &server.role, server).await.map(drop)?)
    }
}
