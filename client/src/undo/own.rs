//! Rescind's own local transactions. They take no global lock, and run under its settings whatever the server's are.

use tokio::sync::OwnedMutexGuard;

use super::Store;
use crate::dialect::{Result, Wire};

/// It rolls back if dropped, by closing its connection.
pub(crate) struct OwnTransaction {
    pub wire: Box<dyn Wire>,
    _turn: Option<OwnedMutexGuard<()>>,
}

impl Store {
    /// Begins one that writes.
    pub async fn begin(&self) -> Result<OwnTransaction> {
        self.begin_with("").await
    }

    /// `settings` starts with a semicolon.
    pub async fn begin_with(&self, settings: &str) -> Result<OwnTransaction> {
        let begin = self.catalog.dialect.syntax().begin_phase_two;
        self.open(format!("{begin}{settings}"), self.turn_to_write().await).await
    }

    /// Begins one that only reads.
    pub async fn begin_reading(&self, begin: String) -> Result<OwnTransaction> {
        self.open(begin, None).await
    }

    async fn open(&self, begin: String, turn: Option<OwnedMutexGuard<()>>) -> Result<OwnTransaction> {
        let mut own = OwnTransaction { wire: self.spare.line(), _turn: turn };
        own.wire.pin(true);
        own.wire.script(begin).await?;
        Ok(own)
    }
}

impl OwnTransaction {
    pub async fn commit(self) -> Result<()> {
        self.end(true).await
    }

    pub async fn end(self, commits: bool) -> Result<()> {
        self.end_after("", commits).await
    }

    /// `script` ends with a semicolon.
    pub async fn end_after(mut self, script: &str, commits: bool) -> Result<()> {
        self.wire.script(format!("{script}{}", if commits { "COMMIT" } else { "ROLLBACK" })).await?;
        self.wire.pin(false);
        Ok(())
    }
}
