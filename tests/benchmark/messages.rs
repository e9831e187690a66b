//! The `message` workloads. Their broker is a counter in memory, so only Rescind's own work is timed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rescind::{Message, Pool, RunningRelay};
use rescind_sql::Driver;

const TOPIC: &str = "order.placed";
const GRACE: Duration = Duration::from_secs(120);

/// A million messages on the relay's own topic, due in the far future.
const BACKLOG: &str = "insert into rescind_outbox
    with recursive s (n) as (select 0 union all select n + 1 from s where n < 999)
    select concat('00', 1000000 + a.n * 1000 + b.n), 'order.placed', '', 0, 9000000000000 + a.n, 0, 0, '*', '', '{}'
    from s a, s b order by a.n, b.n";

pub struct Mail {
    relay: RunningRelay,
    undelivered: Arc<AtomicI64>,
}

impl Mail {
    /// A backlog is made once, and stays.
    pub async fn start<DB: rescind::Database + Driver>(pool: &Pool<DB>, backlog: bool) -> Result<Self> {
        if backlog && pool.outbox().counts().await?.is_empty() {
            DB::run_plain(&mut *pool.unprotected().acquire().await?, BACKLOG).await?;
        }
        let undelivered = Arc::new(AtomicI64::new(0));
        let counted = undelivered.clone();
        let relay = pool.relay(TOPIC).spawn(move |_| {
            counted.fetch_sub(1, Relaxed);
            async { anyhow::Ok(()) }
        })?;
        Ok(Self { relay, undelivered })
    }

    /// Waits until each committed message has arrived, and returns how long that took, for the run's rate to count.
    pub async fn delivered(self, committed: u64) -> Result<Duration> {
        let began = Instant::now();
        self.undelivered.fetch_add(committed.try_into()?, Relaxed);
        while self.undelivered.load(Relaxed) > 0 && began.elapsed() < GRACE {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        self.relay.stop().await;
        let missing = self.undelivered.load(Relaxed);
        ensure!(missing == 0, "{committed} messages committed, and {} arrived", committed as i64 - missing);
        Ok(began.elapsed())
    }
}

pub fn event() -> Message {
    Message::json(TOPIC, &serde_json::json!({"order": rand::random::<u32>(), "sku": "A-1", "qty": 1}))
}
