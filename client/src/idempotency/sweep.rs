//! Deletes expired keys in the background. Using a key starts it, so the table can't grow without it running.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{
    dialect::{Result, Value},
    pool::Chores,
};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
const PAGE: usize = 256;

/// When a pool last began a sweep.
#[derive(Default)]
pub(crate) struct SweepTimer(Mutex<Option<Instant>>);

pub(super) fn start_if_due(chores: Chores) {
    {
        let mut last = chores.signals().sweep.0.lock();
        if last.is_some_and(|last| last.elapsed() < SWEEP_EVERY) {
            return;
        }
        *last = Some(Instant::now());
    }
    // A program that only lives for one transaction still sweeps a page.
    let delays_shutdown = chores.rescind().link.transactions.token();
    tokio::spawn(async move {
        loop {
            match sweep_page(&chores).await {
                Ok(deleted) if deleted > 0 && !delays_shutdown.task_tracker().is_closed() => {}
                Ok(_) | Err(sqlx::Error::PoolClosed) => return,
                Err(error) => {
                    return tracing::warn!(%error, "expired idempotency keys are left for the next sweep");
                }
            }
        }
    });
}

/// Like any write outside a global transaction, it asks about its rows' locks while it holds the rows.
async fn sweep_page(chores: &Chores) -> Result<usize> {
    let (table, locks) = (&chores.table, chores.row_locks().await?);
    let expired = format!(
        "SELECT id, {} FROM {{by_time}} WHERE expires_at_ms <= {{now}} ORDER BY expires_at_ms LIMIT {PAGE} {{lock}}",
        locks.sql
    );
    let mut chore = chores.begin().await?;
    let rows = chore.wire.rows(table.query(&expired, [])).await?;
    let held = locks.held(rows.iter().map(|row| locks.of(&row[1])).collect()).await?;
    let free = rows.iter().filter(|row| !held.contains(&locks.of(&row[1])));
    let ids: Vec<Value> = free.map(|row| row[0].text().as_str().into()).collect();
    if !ids.is_empty() {
        chore.wire.run(table.query_ids("{delete} WHERE", [], &ids)).await?;
    }
    chore.commit().await.map(|()| ids.len())
}
