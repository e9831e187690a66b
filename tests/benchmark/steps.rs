//! The step of the `tcc` workload. Its outside system is a counter in memory, so only Rescind's own work is timed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, ensure};
use rescind::{Pool, StepId, StepOf, Tcc};

const GRACE: Duration = Duration::from_secs(120);

/// Counts its confirms.
struct Provider(Arc<AtomicU64>);

impl Tcc for Provider {
    type Input = (i64, String);
    type Output = String;
    type Error = anyhow::Error;

    async fn attempt(&self, id: StepId, _: Self::Input) -> Result<String> {
        Ok(id.to_string())
    }

    async fn confirm(&self, _: StepId, _: Self::Input, _: String) -> Result<()> {
        self.0.fetch_add(1, Relaxed);
        Ok(())
    }

    async fn cancel(&self, _: StepId, _: Self::Input, _: Option<String>) -> Result<()> {
        Ok(())
    }
}

pub struct Payments {
    step: StepOf<Provider>,
    confirms: Arc<AtomicU64>,
}

impl Payments {
    pub fn on<DB: rescind::Database>(pool: &Pool<DB>) -> Result<Self> {
        let confirms = Arc::new(AtomicU64::new(0));
        Ok(Self { step: pool.tcc("payment", Provider(confirms.clone()))?, confirms })
    }

    pub async fn pay(&self) -> Result<()> {
        self.step.run((rand::random_range(1..10_000), "card-4242".into())).await.map(drop)
    }

    /// Waits until a run's commits are confirmed, so that its rate can count the confirms that lag behind it.
    pub async fn confirmed(&self, commits: u64) -> Result<Duration> {
        let began = tokio::time::Instant::now();
        while self.confirms.load(Relaxed) < commits && began.elapsed() < GRACE {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let confirms = self.confirms.swap(0, Relaxed);
        ensure!(confirms >= commits, "only {confirms} of {commits} commits were confirmed");
        Ok(began.elapsed())
    }
}
