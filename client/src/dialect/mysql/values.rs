//! MySQL's values, each read as bytes that no session setting changes, and written back from those.

use sqlx::{
    Arguments, Row,
    error::BoxDynError,
    mysql::{MySqlArguments, MySqlQueryResult, MySqlRow},
};

use crate::{
    Database,
    dialect::{Dialect, Driver, Form, Query, Value, driver::forward_to_sqlx},
    schema::Column,
};

impl Database for sqlx::MySql {}

impl Driver for sqlx::MySql {
    const DIALECT: &'static dyn Dialect = &super::MySql;

    fn bind(arguments: &mut MySqlArguments, value: Value) -> Result<(), BoxDynError> {
        match value {
            Value::Null => arguments.add(None::<Vec<u8>>),
            Value::Int(number) => arguments.add(number),
            Value::Real(bits) => arguments.add(f64::from_bits(bits)),
            Value::Text(bytes) => arguments.add(String::from_utf8(bytes)?),
            Value::Bytes(bytes) => arguments.add(bytes),
        }
    }

    fn values(row: &MySqlRow) -> sqlx::Result<Vec<Value>> {
        (0..row.len())
            .map(|index| Ok(row.try_get_unchecked::<Option<_>, _>(index)?.map_or(Value::Null, Value::Bytes)))
            .collect()
    }

    fn generated(result: &MySqlQueryResult) -> u64 {
        result.last_insert_id()
    }

    forward_to_sqlx!();
}

/// A column's type, as `information_schema.columns` gives it.
pub(super) struct Type {
    pub name: String,
    /// With its length and UNSIGNED.
    pub full: String,
    pub charset: String,
    pub collation: String,
}

impl Type {
    /// A column with its kind and its templates.
    pub fn column(&self) -> Column {
        let Self { name, full, charset, collation } = self;
        let size = full.find('(').zip(full.find(')')).map_or("", |(open, close)| &full[open..=close]);
        let bytes = "CAST(\0 AS BINARY)";
        let cast = |to: &str| format!("CAST(\0 AS {to})");
        let (kind, read, cast) = match name.as_str() {
            "tinyint" | "smallint" | "mediumint" | "int" | "bigint" if !full.contains("unsigned") => {
                ("int".into(), bytes, cast("SIGNED"))
            }
            "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "bit" | "year" => {
                ("int".into(), "CAST(CAST(\0 AS UNSIGNED) AS BINARY)", cast("UNSIGNED"))
            }
            "decimal" => (
                format!("decimal {}", size.trim_matches(['(', ')']).replace(',', " ")),
                bytes,
                cast(&format!("DECIMAL{size}")),
            ),
            // A FLOAT prints only six digits.
            "float" => ("double".into(), "CAST(\0 * 1e0 AS BINARY)", cast("FLOAT")),
            "double" => ("double".into(), bytes, cast("DOUBLE")),
            "timestamp" => {
                let seconds = "CAST(COALESCE(UNIX_TIMESTAMP(\0), IF(CONCAT(\0) IS NULL, NULL, 0)) AS BINARY)";
                ("timestamp".into(), seconds, cast(&format!("DATETIME{size}")))
            }
            "date" | "datetime" | "time" | "uuid" | "inet4" | "inet6" => (
                "literal".into(),
                "CAST(CONVERT(CONCAT(\0) USING utf8mb4) AS BINARY)",
                cast(&format!("{name}{size}")),
            ),
            "enum" | "set" => {
                ("literal".into(), "CAST(CONVERT(\0 USING utf8mb4) AS BINARY)", self.converted())
            }
            "json" => ("json".into(), bytes, cast("JSON")),
            _ if !charset.is_empty() => (format!("text {charset} {collation}"), bytes, self.converted()),
            _ => {
                ("bytes".into(), bytes, cast(&format!("BINARY{}", if name == "binary" { size } else { "" })))
            }
        };
        let exact_number =
            name.ends_with("int") && name != "point" && name != "multipoint" || name == "decimal";
        let is_string = kind == "bytes" || kind == "json" || kind.starts_with("text");
        let blob = is_string && !name.ends_with("char") && !name.ends_with("binary");
        Column { kind, read: read.into(), cast, exact_number, blob, ..Column::default() }
    }

    fn converted(&self) -> String {
        format!("CONVERT(\0 USING {}) COLLATE {}", self.charset, self.collation)
    }

    /// Bytes that are equal where an index on the column, or on its first `prefix` characters, finds it equal.
    pub fn normal(&self, column: &Column, prefix: i64) -> String {
        let own = format!("\0{}", column.sql);
        let value = if prefix > 0 { format!("LEFT({own}, {prefix})") } else { own };
        let pads = !self.collation.contains("_0900_") && !self.collation.contains("nopad");
        match column.kind.starts_with("text") {
            true if pads => format!("WEIGHT_STRING(RTRIM({value}))"),
            true => format!("WEIGHT_STRING({value})"),
            // -0 prints with its sign, but equals 0.
            false if column.kind == "double" => column.read.replace('\0', &format!("({value} + 0e0)")),
            false => column.read.replace('\0', &value),
        }
    }
}

/// A script gets constants, and any other query parameters.
pub(super) fn bind(kind: &str, value: &Value, query: &mut Query) {
    // The kind comes from a stored record, so only words and numbers of it reach the SQL.
    let words: Vec<_> = kind.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').collect();
    let text = || Value::Text(value.bytes().into());
    let (open, value, close) = match words[..] {
        _ if value.is_null() => ("", Value::Null, String::new()),
        ["int"] => match value.text().parse() {
            Ok(number) => ("", Value::Int(number), String::new()),
            Err(_) => ("CAST(CONCAT(", text(), ") AS UNSIGNED)".into()),
        },
        ["decimal", precision, scale] => {
            ("CAST(CONCAT(", text(), format!(") AS DECIMAL({precision}, {scale}))"))
        }
        ["double"] => (
            "",
            value.text().parse().map_or_else(|_| text(), |real: f64| Value::Real(real.to_bits())),
            String::new(),
        ),
        ["timestamp"] if value.text().parse() == Ok(0.0) => ("", "0000-00-00 00:00:00".into(), String::new()),
        ["timestamp"] => ("FROM_UNIXTIME(CAST(CONCAT(", text(), ") AS DECIMAL(20, 6)))".into()),
        ["literal"] => ("", text(), String::new()),
        ["json"] => ("CAST(CONCAT(", text(), ") AS JSON)".into()),
        ["text", charset, collation] => {
            ("CONVERT(CAST(", value.clone(), format!(" AS BINARY) USING {charset}) COLLATE {collation}"))
        }
        _ => ("CAST(", value.clone(), " AS BINARY)".into()),
    };
    query.push(open);
    match (query.form, &value) {
        (Form::Script, Value::Null) => query.push("NULL"),
        (Form::Script, Value::Int(number)) => query.push(&number.to_string()),
        (Form::Script, Value::Real(bits)) => query.push(&format!("{:e}", f64::from_bits(*bits))),
        (Form::Script, Value::Text(_)) => query.push(&super::literal(&value.text())),
        (Form::Script, Value::Bytes(bytes)) => query.push(&format!("x'{}'", hex::encode(bytes))),
        _ => {
            query.params.push(value);
            query.push("?")
        }
    };
    query.push(&close);
}
