//! Concurrent rollbacks share a local transaction, and like rows share a statement.
//!
//! Their locks keep them from depending on each other. Unless all of them simply succeed, each then runs alone.

use std::{collections::HashSet, time::Duration};

use parking_lot::Mutex;
use rescind_proto::{Undo, undo::OnConflict};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use super::{Inverse, InverseRow, Store, restore::Halt, work::keys};
use crate::dialect::Wire;

/// Only so many local transactions start at once, until an undo has lingered this long.
const LANES: usize = 2;
const LINGER: Duration = Duration::from_millis(20);
/// A larger record would keep the others waiting.
const MAX_RECORD_BYTES: usize = 64 << 10;

pub(super) struct Queue {
    lanes: Semaphore,
    waiting: Mutex<Vec<(Undo, oneshot::Sender<()>)>>,
}

impl Default for Queue {
    fn default() -> Self {
        Self { lanes: Semaphore::new(LANES), waiting: Mutex::default() }
    }
}

impl Store {
    /// On `Err` it must run alone, holding any lane meanwhile so that those behind it gather.
    pub(super) async fn undo_with_others(&self, undo: &Undo) -> Result<(), Option<SemaphorePermit<'_>>> {
        if undo.on_conflict() != OnConflict::Stop {
            return Err(None);
        }
        let (done, mut is_done) = oneshot::channel();
        self.undos.waiting.lock().push((undo.clone(), done));
        let lane = tokio::select! {
            done = &mut is_done => return done.map_err(|_| None),
            lane = tokio::time::timeout(LINGER, self.undos.lanes.acquire()) => lane.ok().and_then(Result::ok),
        };
        let (undos, waiters): (Vec<_>, Vec<_>) = self.undos.waiting.lock().drain(..).unzip();
        let worked = undos.len() > 1 && self.undo_all(&undos).await.is_ok();
        waiters.into_iter().filter(|_| worked).for_each(|waiter| _ = waiter.send(()));
        let lane = lane.filter(|_| undos.len() == 1);
        is_done.await.map_err(|_| lane)
    }

    async fn undo_all(&self, undos: &[Undo]) -> Result<(), Halt> {
        let [limit_waits, unlimit_waits] = self.catalog.dialect.syntax().brief_waits;
        let mut own = self.begin_with(&format!("; {limit_waits}")).await?;
        let restored = self.restore_all(&mut *own.wire, undos).await;
        own.end_after(unlimit_waits, restored.is_ok()).await?;
        restored
    }

    async fn restore_all(&self, wire: &mut dyn Wire, undos: &[Undo]) -> Result<(), Halt> {
        let keys: Vec<_> =
            undos.iter().flat_map(|undo| keys(undo.xid.unwrap_or_default(), &undo.branches)).collect();
        let mut records = self.log.claim(wire, &keys).await?.ok_or(Halt::Again)?;
        let mut all = Vec::new();
        for undo in undos {
            let mut own = Vec::new();
            for branch in &undo.branches {
                let record = records.remove(&branch.id).filter(|record| record.size() <= MAX_RECORD_BYTES);
                own.extend(record.and_then(|record| record.decode().ok()).ok_or(Halt::Again)?);
            }
            all.push(own);
        }
        // The values that one's triggers read would stay in the session for the next one's.
        if all.iter().flatten().any(|inverse| !inverse.session.is_empty()) {
            return Err(Halt::Again);
        }
        self.restore(wire, merged(all), OnConflict::Stop, None).await?;
        for _undo in undos {
            failpoint!(UndoApplied, _undo.xid);
        }
        Ok(())
    }
}

/// Joins the rows of transactions that have one inverse each, of the same form.
fn merged(transactions: Vec<Vec<Inverse>>) -> Vec<Inverse> {
    let (single, several): (Vec<_>, Vec<_>) = transactions.into_iter().partition(|own| own.len() == 1);
    let mut forms: Vec<(Inverse, Vec<InverseRow>)> = Vec::new();
    let mut keys = HashSet::new();
    for mut form in single.into_iter().flatten() {
        let rows = std::mem::take(&mut form.rows);
        // Changes to one counter share a row, which a statement can change only once.
        let is_new = rows.iter().all(|row| !keys.contains(&row.key));
        keys.extend(rows.iter().map(|row| row.key.clone()));
        match forms.iter_mut().find(|(known, _)| is_new && !form.at_once && *known == form) {
            Some((_, gathered)) => gathered.extend(rows),
            None => forms.push((form, rows)),
        }
    }
    let merged = forms.into_iter().map(|(form, rows)| Inverse { rows, ..form });
    merged.chain(several.into_iter().flatten()).collect()
}
