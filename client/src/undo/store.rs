//! A wrapped database: its identity, its list of tables that take part, and connections for Rescind's own use.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{OnceCell, OwnedMutexGuard};

use super::{
    log::{COLUMNS, Log},
    record::FORMAT,
};
use crate::{
    Error, ErrorKind, WrapOptions,
    dialect::{Dialect, Query, Result, Wire, database_error},
    schema::{Catalog, Checked, Site, Table},
    sql::{Flavor, Name, Source},
};

/// How long a service goes by what it last read of the server, and of the tables that take part.
const STANDING_LASTS: Duration = Duration::from_secs(1);

/// After this a writer goes on to SQLite's own busy timeout, since it may be waiting for its own task.
const TURN_WAIT: Duration = Duration::from_secs(10);

/// Connections apart from the user's pool, which lock waiters could exhaust.
pub(crate) trait Spare: Send + Sync {
    fn line(&self) -> Box<dyn Wire>;

    /// For a read that waits for no row, by a caller that may hold rows. Every other line may be taken by an undo
    /// that waits for those.
    fn aside(&self) -> Box<dyn Wire>;

    /// Resolves when the user's pool closes.
    fn closed(&self) -> BoxFuture<'_, ()>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Server {
    pub database: String,
    pub role: String,
    /// Its lineage, a dash, and what tells it from any copy that runs at the same time.
    pub id: String,
    pub writable: bool,
}

impl Server {
    /// Whether it has every commit that the server with this id acknowledged, as it does after a restart.
    pub fn continues(&self, id: &str) -> bool {
        self.id.split('-').next() == id.split('-').next()
    }

    pub async fn read(wire: &mut dyn Wire, catalog: &Catalog) -> Result<Self> {
        let row =
            wire.script(catalog.dialect.syntax().describe).await?.pop().ok_or(sqlx::Error::RowNotFound)?;
        let [database, role, lineage, instance, writable, enforces_keys, problem] =
            std::array::from_fn(|at| row[at].text());
        if !problem.is_empty() {
            return Err(Error::new(ErrorKind::Config, problem).into());
        }
        catalog.enforces_keys.get_or_init(|| enforces_keys == "1");
        let database = match catalog.dialect.flavor() {
            Flavor::Sqlite => database.rsplit(['/', '\\']).next().unwrap_or_default().into(),
            _ => database,
        };
        let short = |text: String| format!("{:08x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()) as u32);
        Ok(Self {
            database,
            role,
            id: format!("{}-{}", short(lineage), short(instance)),
            writable: writable == "1",
        })
    }
}

pub(crate) struct Standing {
    /// The id stored in the database, with its name.
    pub id: Arc<str>,
    pub server: Server,
    /// Empty if every table takes part.
    pub listed: Vec<String>,
    read_at: Instant,
}

impl Standing {
    pub fn takes_part(&self, table: &Table) -> bool {
        self.listed.is_empty()
            || self.listed.contains(&table.label)
            || super::OWN_TABLES.contains(&&*table.name.table)
    }
}

pub(crate) struct Store {
    pub catalog: Catalog,
    pub log: Log,
    pub(super) spare: Arc<dyn Spare>,
    pub(super) undos: super::together::Queue,
    set_up: OnceCell<()>,
    standing: Mutex<Option<Arc<Standing>>>,
    reading: tokio::sync::Mutex<()>,
    writers: Arc<tokio::sync::Mutex<()>>,
}

impl Store {
    pub fn new(dialect: &'static dyn Dialect, options: WrapOptions, spare: Box<dyn Spare>) -> Self {
        let (log, catalog) = (Log::new(dialect, &options), Catalog::new(dialect, options));
        let spare = catalog.spare.get_or_init(|| spare.into()).clone();
        Self {
            catalog,
            log,
            spare,
            undos: Default::default(),
            set_up: OnceCell::new(),
            standing: Mutex::default(),
            reading: Default::default(),
            writers: Arc::default(),
        }
    }

    pub fn site<'a>(
        &'a self,
        wire: &'a mut dyn Wire,
        checked: &'a mut Checked,
        standing: &'a Standing,
    ) -> Site<'a> {
        Site { wire, catalog: &self.catalog, checked, role: &standing.server.role, limits: None }
    }

    /// SQLite has one writer at a time, and lets the others poll, which starves some. So this pool's take turns.
    pub async fn turn_to_write(&self) -> Option<OwnedMutexGuard<()>> {
        let queues = self.catalog.dialect.flavor() == Flavor::Sqlite;
        tokio::time::timeout(TURN_WAIT, queues.then(|| self.writers.clone().lock_owned())?).await.ok()
    }

    pub fn last_standing(&self) -> Option<Arc<Standing>> {
        self.standing.lock().clone()
    }

    pub async fn standing(&self) -> Result<Arc<Standing>> {
        let recent = || self.last_standing().filter(|standing| standing.read_at.elapsed() < STANDING_LASTS);
        if let Some(standing) = recent() {
            return Ok(standing);
        }
        let _reading = self.reading.lock().await;
        match recent() {
            Some(standing) => Ok(standing),
            None => self.read_standing(&mut *self.spare.aside()).await,
        }
    }

    pub(super) async fn read_standing(&self, wire: &mut dyn Wire) -> Result<Arc<Standing>> {
        let read_at = Instant::now();
        let server = Server::read(wire, &self.catalog).await?;
        self.set_up.get_or_try_init(|| self.set_up(wire)).await?;
        let Log { database, tables, .. } = &self.log;
        let sql = format!(
            "SELECT id, 0 AS place FROM {database} UNION ALL SELECT name, 1 FROM {tables} ORDER BY 2, 1"
        );
        let mut names = wire.script(sql).await?.into_iter().map(|row| row[0].text());
        let id = format!("{}/{}", names.next().ok_or(sqlx::Error::RowNotFound)?, server.database).into();
        let standing = Arc::new(Standing { id, server, listed: names.collect(), read_at });
        *self.standing.lock() = Some(standing.clone());
        Ok(standing)
    }

    async fn set_up(&self, wire: &mut dyn Wire) -> Result<()> {
        self.catalog.options.validate()?;
        let config = |message: String| Err(Error::new(ErrorKind::Config, message).into());
        let format = format!("SELECT format FROM {}", self.log.database);
        let (mut found, mut failure) = (wire.script(&format).await, None);
        // Two services that create the tables at once may each fail at one of them.
        for _ in 0..super::OWN_TABLES.len() {
            if found.as_ref().map_or_else(|error| database_error(error).is_some(), Vec::is_empty) {
                failure = wire.script(self.log.setup_sql()).await.err();
                found = wire.script(&format).await;
            }
        }
        let format = match (found, failure) {
            (Ok(rows), _) if !rows.is_empty() => rows[0][0].int(),
            (_, Some(error)) if database_error(&error).is_some() => {
                return config(format!(
                    "Rescind's tables can't be read or created ({error}); apply what `rescind-sql ddl` prints, \
                     and grant SELECT, INSERT, UPDATE and DELETE on them"
                ));
            }
            (found, _) => return Err(found.err().unwrap_or(sqlx::Error::RowNotFound)),
        };
        if format > FORMAT {
            return config(format!(
                "Rescind's tables have format {format}, and this service reads {FORMAT}; upgrade it"
            ));
        }
        match wire.script(format!("SELECT {COLUMNS} FROM {} WHERE 1 = 0", self.log.undo_log)).await {
            Err(error) if database_error(&error).is_some() => {
                config(format!("the table undo_log is another program's, or can't be read ({error})"))
            }
            other => other.map(drop),
        }
    }

    /// Replaces the list, and returns once every service goes by it.
    pub async fn list_tables(&self, names: &[&str]) -> Result<()> {
        let (standing, dialect) = (self.standing().await?, self.catalog.dialect);
        let mut own = self.begin().await?;
        let (wire, checked) = (&mut *own.wire, &mut Vec::new());
        wire.script(format!("DELETE FROM {}", self.log.tables)).await?;
        let mut labels = std::collections::BTreeSet::new();
        for text in names {
            let source = Source::read(dialect.flavor(), text).ok();
            let path = source
                .map(|source| (source.path(0), source.whole().end))
                .filter(|((_, end), all)| end == all);
            let table = match path.and_then(|((path, _), _)| Name::from_path(path)) {
                Some(name) => self.site(wire, checked, &standing).find(&name, false).await?,
                None => None,
            };
            let unknown = || {
                Error::new(ErrorKind::Config, format!("there is no table {text:?}; the list is unchanged"))
            };
            labels.insert(table.ok_or_else(unknown)?.label.clone());
        }
        for label in labels {
            let mut query = Query::own(format!("INSERT INTO {} (name) VALUES (", self.log.tables), []);
            dialect.param(label.as_str().into(), &mut query);
            query.push(")");
            wire.run(query).await?;
        }
        own.commit().await?;
        tokio::time::sleep(STANDING_LASTS).await;
        Ok(())
    }
}
