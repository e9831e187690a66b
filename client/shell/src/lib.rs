//! Runs a statement whose argument and column types are known only at run time, on any sqlx executor.
//!
//! The `rescind-sql` program is built on this, and the tests use it to put the same SQL to plain sqlx.

use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Either, Executor, MySql, Postgres, Row, SqlSafeStr, Sqlite, query::Query};

/// A bound value, as JSON spells it.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(
    untagged,
    expecting = "an argument is an integer, a float, a boolean, a string or {\"hex\": \"00ff\"}"
)]
pub enum Argument {
    Integer(i64),
    Float(f64),
    Boolean(bool),
    Text(String),
    Bytes {
        #[serde(with = "hex_text")]
        hex: Vec<u8>,
    },
}

mod hex_text {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hex::encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        hex::decode(String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

/// What a statement did and returned.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Output {
    pub rows_affected: u64,
    /// MySQL's only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_insert_id: Option<u64>,
    /// Empty if no row came back.
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Value>>,
}

/// A statement, and the protocol that it travels by.
#[derive(Clone, Copy, Debug)]
pub enum Statement<'a> {
    /// As `sqlx::query` sends it. Cells have the types of [`Argument`]; any other type reads as null.
    Prepared(&'a str, &'a [Argument]),
    /// As `sqlx::raw_sql` sends it. Every cell is the database's own text, or bytes if that is not UTF-8.
    Text(&'a str),
}

impl Statement<'_> {
    pub async fn run<'c, DB: Driver>(
        self,
        executor: impl Executor<'c, Database = DB>,
    ) -> sqlx::Result<Output> {
        let (mut stream, cell): (_, fn(&DB::Row, usize) -> Value) = match self {
            Self::Prepared(sql, arguments) => {
                (executor.fetch_many(DB::query(AssertSqlSafe(sql), arguments)), DB::typed_cell)
            }
            Self::Text(sql) => (executor.fetch_many(sqlx::raw_sql(AssertSqlSafe(sql))), DB::text_cell),
        };
        let mut output = Output::default();
        while let Some(item) = stream.try_next().await? {
            match item {
                Either::Left(result) => {
                    output.rows_affected += DB::rows_affected(&result);
                    output.last_insert_id = DB::last_insert_id(&result);
                }
                Either::Right(row) => {
                    if output.rows.is_empty() {
                        output.columns =
                            row.columns().iter().map(|c| sqlx::Column::name(c).to_owned()).collect();
                    }
                    output.rows.push((0..row.len()).map(|index| cell(&row, index)).collect());
                }
            }
        }
        Ok(output)
    }
}

/// What sqlx's drivers share by name but not by trait.
pub trait Driver: sqlx::Database<Arguments: sqlx::IntoArguments<Self>> {
    fn query(sql: impl SqlSafeStr, arguments: &[Argument]) -> Query<'static, Self, Self::Arguments>;
    /// A plain connection is an executor only under a bound that generic callers can't assume.
    fn run_plain(
        connection: &mut Self::Connection,
        sql: &str,
    ) -> impl Future<Output = sqlx::Result<Output>> + Send;
    fn typed_cell(row: &Self::Row, index: usize) -> Value;
    fn text_cell(row: &Self::Row, index: usize) -> Value;
    fn rows_affected(result: &Self::QueryResult) -> u64;
    fn last_insert_id(result: &Self::QueryResult) -> Option<u64>;
}

macro_rules! driver {
    ($db:ty, cells: [$($cell:ty),*], last_insert_id: $last_insert_id:expr) => {
        impl Driver for $db {
            fn query(sql: impl SqlSafeStr, arguments: &[Argument]) -> Query<'static, Self, Self::Arguments> {
                arguments.iter().fold(sqlx::query(sql), |query, argument| match argument {
                    Argument::Integer(value) => query.bind(value),
                    Argument::Float(value) => query.bind(value),
                    Argument::Boolean(value) => query.bind(value),
                    Argument::Text(value) => query.bind(value),
                    Argument::Bytes { hex } => query.bind(hex),
                })
            }

            async fn run_plain(connection: &mut Self::Connection, sql: &str) -> sqlx::Result<Output> {
                Statement::Text(sql).run(connection).await
            }

            fn typed_cell(row: &Self::Row, index: usize) -> Value {
                $(if let Ok(value) = row.try_get::<Option<$cell>, _>(index) {
                    return json!(value);
                })*
                row.try_get(index).map_or(Value::Null, bytes_cell)
            }

            fn text_cell(row: &Self::Row, index: usize) -> Value {
                match row.try_get_unchecked::<Option<String>, _>(index) {
                    Ok(text) => json!(text),
                    Err(_) => row.try_get_unchecked(index).map_or(Value::Null, bytes_cell),
                }
            }

            fn rows_affected(result: &Self::QueryResult) -> u64 {
                result.rows_affected()
            }

            fn last_insert_id(result: &Self::QueryResult) -> Option<u64> {
                let read: fn(&Self::QueryResult) -> Option<u64> = $last_insert_id;
                read(result)
            }
        }
    };
}

driver!(Postgres, cells: [i64, i32, i16, String, bool, f64, f32], last_insert_id: |_| None);
driver!(MySql, cells: [i64, u64, String, f64], last_insert_id: |result| Some(result.last_insert_id()));
driver!(Sqlite, cells: [i64, String, f64], last_insert_id: |_| None);

fn bytes_cell(bytes: Vec<u8>) -> Value {
    json!(Argument::Bytes { hex: bytes })
}
