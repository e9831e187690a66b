//! Rescind's own tables, and every statement on `undo_log`.

use std::{
    collections::{BTreeMap, HashMap},
    time::SystemTime,
};

use rescind_proto::{BranchRef, Stray, Xid};

use super::{
    record::{self, FORMAT, Inverse},
    steps::STEP_FORMAT,
};
use crate::{
    Database, WrapOptions,
    dialect::{Dialect, Query, Result, Value, Wire},
    sql::Flavor,
};

pub(crate) const OWN_TABLES: [&str; 5] = [
    "undo_log",
    "rescind_database",
    "rescind_tables",
    crate::outbox::TABLE.name,
    crate::idempotency::TABLE.name,
];
pub(super) const COLUMNS: &str = "xid, branch, part, cluster, format, written_at_us, role, server, record";

/// A record is stored in parts, each of which fits in MySQL's smallest usual packet.
const PART_BYTES: usize = 1 << 20;
const KEYS_AT_ONCE: usize = 256;

/// The statements that create Rescind's tables, for a role that may not create them itself.
pub fn setup_sql<DB: Database>(options: &WrapOptions) -> String {
    Log::new(DB::DIALECT, options).setup_sql()
}

/// How SQL names one of Rescind's own tables.
pub(crate) fn own_table(flavor: Flavor, options: &WrapOptions, name: &str) -> String {
    match flavor {
        Flavor::Postgres => format!("{}.{name}", flavor.quote(options.schema.as_deref().unwrap_or("public"))),
        _ => name.to_owned(),
    }
}

pub(crate) type RecordKey = (Xid, i64);

/// What a record says of where it came from.
pub(crate) struct Stamp<'a> {
    pub xid: Xid,
    pub branch: &'a BranchRef,
    pub cluster: u64,
    pub at: SystemTime,
}

impl Stamp<'_> {
    /// One part of a record, in the order of [`COLUMNS`].
    pub(super) fn row(&self, part: i64, format: i64, bytes: Value) -> [Value; 9] {
        let Self { xid, branch, cluster, at } = *self;
        let at_us = at.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64);
        let [id, part, cluster, format, at] =
            [branch.id, part, cluster as i64, format, at_us].map(Value::Int);
        let [xid, role, server] =
            [&xid.to_string(), &branch.role, &branch.server].map(|text| text.as_str().into());
        [xid, id, part, cluster, format, at, role, server, bytes]
    }
}

pub(super) struct Stored {
    format: i64,
    parts: u64,
    bytes: Vec<u8>,
}

impl Stored {
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn decode(&self) -> std::result::Result<Vec<Inverse>, String> {
        record::decode(self.format, &self.bytes)
    }
}

pub(crate) struct Log {
    dialect: &'static dyn Dialect,
    pub undo_log: String,
    pub database: String,
    pub tables: String,
    /// Creates the tables of messages and keys.
    others_sql: String,
}

impl Log {
    pub fn new(dialect: &'static dyn Dialect, options: &WrapOptions) -> Self {
        let [undo_log, database, tables, ..] =
            OWN_TABLES.map(|name| own_table(dialect.flavor(), options, name));
        Self {
            dialect,
            undo_log,
            database,
            tables,
            others_sql: crate::own_table::create_sql(dialect, options),
        }
    }

    pub(super) fn setup_sql(&self) -> String {
        let Self { undo_log, database, tables, others_sql, .. } = self;
        let syntax = self.dialect.syntax();
        let (text, blob, options, id) = (syntax.text, syntax.blob, syntax.table_options, syntax.random_id);
        let skip = syntax.on_conflict_skip;
        format!(
            "CREATE TABLE IF NOT EXISTS {undo_log} (
  xid {text} NOT NULL,
  branch bigint NOT NULL,
  part bigint NOT NULL,
  cluster bigint NOT NULL,
  format bigint NOT NULL,
  written_at_us bigint NOT NULL,
  role {text} NOT NULL,
  server {text} NOT NULL,
  record {blob} NOT NULL,
  PRIMARY KEY (xid, branch, part)
){options};
{others_sql}CREATE TABLE IF NOT EXISTS {tables} (name {text} NOT NULL PRIMARY KEY){options};
CREATE TABLE IF NOT EXISTS {database} (only_row bigint NOT NULL PRIMARY KEY, format bigint NOT NULL, id {text} NOT NULL){options};
INSERT INTO {database} (only_row, format, id) VALUES (1, {FORMAT}, {id}) {skip};
"
        )
    }

    pub(super) fn insert(&self, rows: impl IntoIterator<Item = [Value; 9]>) -> Query {
        let mut query = Query::own(format!("INSERT INTO {} ({COLUMNS}) VALUES ", self.undo_log), []);
        query.push_rows(rows, |value, query| self.dialect.param(value, query));
        query
    }

    pub async fn write(&self, wire: &mut dyn Wire, records: Vec<(Stamp<'_>, &[Vec<Inverse>])>) -> Result<()> {
        let (mut rows, mut size) = (Vec::new(), 0);
        for (stamp, statements) in records {
            for (part, bytes) in (0..).zip(record::encode(statements).chunks(PART_BYTES)) {
                if size + bytes.len() > PART_BYTES {
                    wire.run(self.insert(rows.drain(..))).await?;
                    size = 0;
                }
                rows.push(stamp.row(part, FORMAT, Value::Bytes(bytes.into())));
                size += bytes.len();
            }
        }
        if !rows.is_empty() {
            wire.run(self.insert(rows)).await?;
        }
        Ok(())
    }

    /// A statement on these records, in one of few texts: PostgreSQL takes lists, and elsewhere keys are repeated.
    fn on_keys(&self, head: &str, keys: &[RecordKey]) -> Query {
        let mut query = Query::own(format!("{head} FROM {} WHERE ", self.undo_log), []);
        if self.dialect.flavor() == Flavor::Postgres && keys.len() > 1 {
            let (xids, branches): (Vec<_>, Vec<_>) =
                keys.iter().map(|(xid, branch)| (xid.to_string(), branch.to_string())).unzip();
            query.params =
                [xids, branches].map(|list| format!("{{{}}}", list.join(",")).as_str().into()).into();
            query.push("(xid, branch) IN (SELECT unnest($1::text::text[]), unnest($2::text::int8[]))");
            return query;
        }
        for (index, (xid, branch)) in keys.iter().cycle().take(keys.len().next_power_of_two()).enumerate() {
            self.dialect.param(
                xid.to_string().as_str().into(),
                query.push(if index > 0 { ") OR (xid = " } else { "(xid = " }),
            );
            self.dialect.param(Value::Int(*branch), query.push(" AND branch = "));
        }
        query.push(")");
        query
    }

    fn number(&self, column: &str) -> String {
        format!("CAST({column} AS {})", if self.dialect.flavor() == Flavor::MySql { "CHAR" } else { "text" })
    }

    /// The records that exist, by branch.
    pub(super) async fn read(&self, wire: &mut dyn Wire, keys: &[RecordKey]) -> Result<HashMap<i64, Stored>> {
        self.fetch(wire, keys, |columns, keys| self.on_keys(&format!("SELECT {columns}"), keys)).await
    }

    /// Reads the records that exist, and deletes them, so that of two racing rollbacks only one has them.
    /// `None` if the other came between.
    pub(super) async fn claim(
        &self,
        wire: &mut dyn Wire,
        keys: &[RecordKey],
    ) -> Result<Option<HashMap<i64, Stored>>> {
        if self.dialect.flavor() == Flavor::MySql {
            let records = self.read(wire, keys).await?;
            // A record that has been committed since it was read must not go unseen.
            let found: Vec<_> = keys.iter().filter(|key| records.contains_key(&key.1)).copied().collect();
            let parts: u64 = records.values().map(|record| record.parts).sum();
            return Ok((self.delete(wire, &found).await? == parts).then_some(records));
        }
        let delete = |columns: &str, keys: &[RecordKey]| {
            let mut query = self.on_keys("DELETE", keys);
            query.push(" RETURNING ").push(columns);
            query
        };
        self.fetch(wire, keys, delete).await.map(Some)
    }

    async fn fetch(
        &self,
        wire: &mut dyn Wire,
        keys: &[RecordKey],
        query: impl Fn(&str, &[RecordKey]) -> Query,
    ) -> Result<HashMap<i64, Stored>> {
        let columns = ["branch", "part", "format"].map(|column| self.number(column)).join(", ") + ", record";
        let mut parts = Vec::new();
        for keys in keys.chunks(KEYS_AT_ONCE) {
            parts.extend(wire.rows(query(&columns, keys)).await?);
        }
        parts.sort_by_cached_key(|part| part[1].int());
        let mut records = HashMap::new();
        for part in parts {
            let stored = records.entry(part[0].int()).or_insert(Stored {
                format: part[2].int(),
                parts: 0,
                bytes: Vec::new(),
            });
            stored.parts += 1;
            stored.bytes.extend_from_slice(part[3].bytes());
        }
        Ok(records)
    }

    /// Returns how many parts it deleted.
    pub(super) async fn delete(&self, wire: &mut dyn Wire, keys: &[RecordKey]) -> Result<u64> {
        let mut deleted = 0;
        for keys in keys.chunks(KEYS_AT_ONCE) {
            deleted += wire.run(self.on_keys("DELETE", keys)).await?.affected;
        }
        Ok(deleted)
    }

    /// Waits for any branch that has inserted one of these records and not yet ended, by inserting the same
    /// keys. Where there is no record it leaves a blank of format 0, for the caller to delete.
    pub(super) async fn collide(&self, wire: &mut dyn Wire, keys: &[RecordKey]) -> Result<()> {
        for keys in keys.chunks(KEYS_AT_ONCE) {
            let blank = |(xid, branch): &RecordKey| {
                let zero = || Value::Int(0);
                let xid = xid.to_string().as_str().into();
                [
                    xid,
                    Value::Int(*branch),
                    zero(),
                    zero(),
                    zero(),
                    zero(),
                    "".into(),
                    "".into(),
                    Value::Bytes(Vec::new()),
                ]
            };
            let mut query = self.insert(keys.iter().map(blank)).recurring(keys.len() == 1);
            query.push(" ").push(self.dialect.syntax().on_conflict_skip);
            wire.run(query).await?;
        }
        Ok(())
    }

    /// The transactions that have records here, and whose records meet the condition.
    pub(super) async fn transactions(&self, wire: &mut dyn Wire, condition: &str) -> Result<Vec<Stray>> {
        let (branch, log) = (self.number("branch"), &self.undo_log);
        let sql = format!(
            "SELECT xid, {branch}, role, server FROM {log} WHERE part = 0 AND {condition} ORDER BY written_at_us"
        );
        let mut found: BTreeMap<Xid, Vec<BranchRef>> = BTreeMap::new();
        for row in wire.script(sql).await? {
            let branch = BranchRef { id: row[1].int(), role: row[2].text(), server: row[3].text() };
            let xid = row[0].text().parse().map_err(|error| sqlx::Error::Decode(Box::new(error)))?;
            found.entry(xid).or_default().push(branch);
        }
        Ok(found.into_iter().map(|(xid, branches)| Stray { xid: Some(xid), branches }).collect())
    }

    pub(super) async fn strays(&self, wire: &mut dyn Wire, cluster: u64) -> Result<Vec<Stray>> {
        self.transactions(wire, &format!("format <> {STEP_FORMAT} AND cluster <> {}", cluster as i64)).await
    }

    /// A transaction's committed records, newest first.
    pub(super) async fn keys_of(&self, wire: &mut dyn Wire, xid: Xid) -> Result<Vec<RecordKey>> {
        let found = self.transactions(wire, &format!("format <> {STEP_FORMAT} AND xid = '{xid}'")).await?;
        Ok(found.iter().flat_map(|one| one.branches.iter().rev()).map(|branch| (xid, branch.id)).collect())
    }
}

impl Stored {
    pub fn is_blank(&self) -> bool {
        self.format == 0
    }
}
