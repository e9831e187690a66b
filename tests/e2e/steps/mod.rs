//! Try, confirm and cancel, against an outside system that notes each call and misbehaves when told to.

mod endings;
mod handlers;
mod races;
mod servers;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use parking_lot::Mutex;
use rescind::{Error, ErrorKind, Outcome, Pool, Rescind, StepId, StepOptions, Tcc, TransactionOptions, Xid};
use rescind_tests::{Cluster, Engine, PATIENCE, eventually};

use crate::service::{Db, Service, client};

/// Longer than a slow machine needs.
const LONG: Duration = Duration::from_secs(50);
/// For tests that wait a timeout out. A call that does not hang never meets it.
const SHORT: Duration = Duration::from_millis(200);

pub type TextStep = rescind::Step<String, String, anyhow::Error>;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Fails,
    Hangs,
    Panics,
}

/// A call reads like `try a`, `confirm a held-a` or `cancel a -`.
#[derive(Clone, Default)]
pub struct Provider(Arc<Mutex<Books>>);

#[derive(Default)]
struct Books {
    begun: Vec<(String, StepId)>,
    done: Vec<String>,
    /// By the start of a call.
    faults: HashMap<String, Fault>,
}

impl Provider {
    pub fn on<DB: Db>(&self, pool: &Pool<DB>, name: &str) -> TextStep {
        self.within(pool, name, LONG)
    }

    pub fn within<DB: Db>(&self, pool: &Pool<DB>, name: &str, timeout: Duration) -> TextStep {
        pool.tcc(StepOptions::new(name).timeout(timeout), self.clone()).unwrap()
    }

    pub fn break_at(&self, call: &str, fault: Fault) {
        self.0.lock().faults.insert(call.into(), fault);
    }

    pub fn mend(&self) {
        self.0.lock().faults.clear();
    }

    /// The calls that took effect, in order.
    pub fn done(&self) -> String {
        self.0.lock().done.join(", ")
    }

    /// The ids of the calls that began with these words.
    pub fn begun(&self, call: &str) -> Vec<StepId> {
        self.0.lock().begun.iter().filter(|(text, _)| text.starts_with(call)).map(|(_, id)| *id).collect()
    }

    pub async fn sees(&self, call: &str, times: usize) {
        eventually(&format!("{call} has begun {times} times"), async || self.begun(call).len() >= times)
            .await;
    }

    async fn call(&self, id: StepId, call: String) -> Result<()> {
        assert_eq!(rescind::current_xid(), None, "handlers run outside the transaction");
        self.0.lock().begun.push((call.clone(), id));
        loop {
            let fault = self.0.lock().faults.iter().find(|(at, _)| call.starts_with(*at)).map(|(_, it)| *it);
            match fault {
                Some(Fault::Fails) => bail!("the provider is <b>down</b>"),
                Some(Fault::Panics) => panic!("on purpose"),
                Some(Fault::Hangs) => tokio::time::sleep(Duration::from_millis(20)).await,
                None => break,
            }
        }
        self.0.lock().done.push(call);
        Ok(())
    }
}

impl Tcc for Provider {
    type Input = String;
    type Output = String;
    type Error = anyhow::Error;

    async fn attempt(&self, id: StepId, input: String) -> Result<String> {
        self.call(id, format!("try {input}")).await.map(|()| format!("held-{input}"))
    }

    async fn confirm(&self, id: StepId, input: String, output: String) -> Result<()> {
        self.call(id, format!("confirm {input} {output}")).await
    }

    async fn cancel(&self, id: StepId, input: String, output: Option<String>) -> Result<()> {
        self.call(id, format!("cancel {input} {}", output.as_deref().unwrap_or("-"))).await
    }
}

/// A service with one handler, named `pay`.
struct Till<DB: Db> {
    service: Service<DB>,
    provider: Provider,
    pay: TextStep,
    cluster: Cluster,
}

impl<DB: Db> Till<DB> {
    async fn open(engine: Engine, timeout: Duration) -> Self {
        let cluster = Cluster::start(1).await;
        let (service, provider) = (Service::start(engine, client(&cluster)).await, Provider::default());
        Self { pay: provider.within(&service.pool, "pay", timeout), service, provider, cluster }
    }

    async fn begin(&self) -> rescind::GlobalTransaction {
        begin(&self.service.rescind).await
    }

    /// Another service on the same database.
    async fn neighbour(&self) -> (Rescind, Pool<DB>) {
        let rescind = client(&self.cluster);
        let pool = rescind.wrap(self.service.db.pool().await);
        pool.ready().await.unwrap();
        (rescind, pool)
    }

    /// The calls that took effect, once no record is left.
    async fn settled(&self) -> String {
        self.service.db.drained().await;
        self.provider.done()
    }
}

pub async fn begin(rescind: &Rescind) -> rescind::GlobalTransaction {
    rescind.begin_with(TransactionOptions::new("checkout").timeout(5 * PATIENCE)).await.unwrap()
}

/// An open transaction that has tried each of these.
pub async fn tried(rescind: &Rescind, steps: &[(&TextStep, &str)]) -> rescind::GlobalTransaction {
    let transaction = begin(rescind).await;
    for &(step, input) in steps {
        assert_eq!(transaction.scope(step.run(input.into())).await.unwrap(), format!("held-{input}"));
    }
    transaction
}

async fn rolls_back(rescind: &Rescind, xid: Xid) {
    eventually("it has rolled back", async || rescind.outcome(xid).await.unwrap() == Outcome::RolledBack)
        .await;
}

#[track_caller]
fn error_of<T: std::fmt::Debug>(result: Result<T>) -> Error {
    result.unwrap_err().downcast().unwrap()
}
