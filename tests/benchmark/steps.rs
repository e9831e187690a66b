//! The step of the `tcc` workload. Its outside system is a counter in memory, so only Rescind's own work is timed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, ensure};
use rescind::{Pool, StepId, StepOf, Tcc};

const GRACE: Duration = Duration::from_secs(120);

/// How many tries are not confirmed.
struct Holds(Arc<AtomicI64>);

impl Tcc for Holds {
    type Input = (i64, String);
    type Output = String;
    type Error = anyhow::Error;

    async fn attempt(&self, id: StepId, _: Self::Input) -> Result<String> {
        self.0.fetch_add(1, Relaxed);
        Ok(id.to_string())
    }

    async fn confirm(&self, _: StepId, _: Self::Input, _: String) -> Result<()> {
        self.0.fetch_sub(1, Relaxed);
        Ok(())
    }

    async fn cancel(&self, _: StepId, _: Self::Input, _: Option<String>) -> Result<()> {
        Ok(())
    }
}

pub struct Payments {
    step: StepOf<Holds>,
    held: Arc<AtomicI64>,
}

impl Payments {
    pub fn on<DB: rescind::Database>(pool: &Pool<DB>) -> Result<Self> {
        let held = Arc::new(AtomicI64::new(0));
        Ok(Self { step: pool.tcc("payment", Holds(held.clone()))?, held })
    }

    pub async fn pay(&self) -> Result<()> {
        self.step.run((rand::random_range(1..10_000), "card-4242".into())).await.map(drop)
    }

    /// Waits until every try is confirmed, so that a run's rate can count the confirms that lag behind it.
    pub async fn confirmed(&self) -> Result<Duration> {
        let began = tokio::time::Instant::now();
        while self.held.load(Relaxed) > 0 {
            ensure!(began.elapsed() < GRACE, "{} tries were never confirmed", self.held.load(Relaxed));
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(began.elapsed())
    }
}
