//! What is known of a database's tables and functions, and whether that is still true.
//!
//! Definitions are cached for the pool. Each local transaction checks a table's shape before it trusts one,
//! so that a migration never yields a wrong image.

mod admit;
mod check;
mod index;
mod routines;
mod table;
mod triggers;

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Instant,
};

pub use check::check;
pub(crate) use index::{Index, Term};
use parking_lot::{Mutex, RwLock};
pub use table::Finding;
pub(crate) use table::*;
pub(crate) use triggers::Trigger;

use crate::{
    Limits, WrapOptions,
    dialect::{Dialect, Result, Wire},
    sql::Name,
    undo::Spare,
};

/// One for each table and each transaction that has prepared a statement on it.
const MAX_WITNESSES: usize = 20_000;

pub(crate) struct Catalog {
    pub dialect: &'static dyn Dialect,
    pub options: WrapOptions,
    /// Whether the pool's sessions enforce foreign keys. Phase two's own may not.
    pub enforces_keys: OnceLock<bool>,
    pub server_version: OnceLock<u32>,
    /// Hashes of a shape and a witness under which it was found to hold.
    pub witnesses: quick_cache::sync::Cache<u64, ()>,
    tables: RwLock<HashMap<Name, Arc<Table>>>,
    harmless: RwLock<routines::Verdicts>,
    /// For what must be asked outside the caller's transaction.
    pub spare: OnceLock<Arc<dyn Spare>>,
    loaded: Mutex<HashMap<Name, Instant>>,
}

impl Catalog {
    pub fn new(dialect: &'static dyn Dialect, options: WrapOptions) -> Self {
        Self {
            dialect,
            options,
            enforces_keys: OnceLock::new(),
            server_version: OnceLock::new(),
            witnesses: quick_cache::sync::Cache::new(MAX_WITNESSES),
            tables: RwLock::default(),
            harmless: RwLock::default(),
            spare: OnceLock::new(),
            loaded: Mutex::default(),
        }
    }

    pub fn peek(&self, name: &Name) -> Option<Arc<Table>> {
        self.tables.read().get(name).cloned()
    }

    pub fn forget(&self, name: &Name) {
        self.tables.write().remove(name);
    }
}

/// The tables whose shape this local transaction has checked, and whether that covered their children.
pub(crate) type Checked = Vec<(Name, Arc<Table>, bool)>;

/// A connection, usually within a local transaction, and the catalog that describes its database.
pub(crate) struct Site<'a> {
    pub wire: &'a mut dyn Wire,
    pub catalog: &'a Catalog,
    pub checked: &'a mut Checked,
    /// The role that phase two runs as.
    pub role: &'a str,
    /// None in phase two, which must finish whatever phase one allowed.
    pub limits: Option<Limits>,
}

impl Site<'_> {
    pub fn dialect(&self) -> &'static dyn Dialect {
        self.catalog.dialect
    }

    /// The table as it is now. Its `children` are only as sure if asked for.
    pub async fn find(&mut self, name: &Name, children: bool) -> Result<Option<Arc<Table>>> {
        let checked = self.checked.iter().find(|(known, _, whole)| known == name && (*whole || !children));
        if let Some((_, table, _)) = checked {
            return Ok(Some(table.clone()));
        }
        let mut table = self.catalog.peek(name);
        if let Some(cached) = table.as_ref().filter(|_| !self.is_trusted(name)) {
            let whole = children || self.catalog.options.trust_schema.is_some();
            let shape = self.dialect().shape(self, name, cached, whole).await;
            let shape = shape.inspect_err(|_| self.catalog.forget(name))?;
            if shape.own != cached.shape.own
                || shape.children.is_some_and(|now| Some(now) != cached.shape.children)
            {
                table = None;
            } else if self.catalog.options.trust_schema.is_some() {
                self.catalog.loaded.lock().insert(name.clone(), Instant::now());
            }
        }
        if table.is_none() {
            table = self.load(name).await?;
        }
        self.checked.retain(|(known, ..)| known != name);
        self.checked.extend(table.clone().map(|table| (name.clone(), table, children)));
        Ok(table)
    }

    pub async fn table(&mut self, name: &Name, children: bool) -> Result<Arc<Table>> {
        if let Some(table) = self.find(name, children).await? {
            return Ok(table);
        }
        // The database's own error is the one that the caller expects.
        let absent = Table::new(self.dialect().flavor(), name.clone(), name.to_string());
        self.wire.script(format!("SELECT 1 FROM {} WHERE 1 = 0", absent.sql)).await?;
        Err(absent
            .finding("is temporary, or not in the catalog", "use `pool.unprotected()` for it")
            .refusal(Some(&absent)))
    }

    /// The table as it was last seen, for a caller that checks its shape by other means.
    pub async fn cached(&mut self, name: &Name) -> Result<Arc<Table>> {
        match self.catalog.peek(name) {
            Some(table) => Ok(table),
            None => self.table(name, true).await,
        }
    }

    fn is_trusted(&self, name: &Name) -> bool {
        let recent = |period| self.catalog.loaded.lock().get(name).is_some_and(|at| at.elapsed() < period);
        self.catalog.options.trust_schema.is_some_and(recent)
    }

    async fn load(&mut self, name: &Name) -> Result<Option<Arc<Table>>> {
        self.catalog.forget(name);
        let table = self.dialect().load(self, name).await?.map(Arc::new);
        self.catalog.tables.write().extend(table.clone().map(|table| (name.clone(), table)));
        Ok(table)
    }
}
