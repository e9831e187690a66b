//! PostgreSQL's binary form of values, which no session setting changes.

use sqlx::{
    Arguments, Encode, Row, Type, ValueRef,
    encode::IsNull,
    error::BoxDynError,
    postgres::{PgArgumentBuffer, PgArguments, PgRow, PgTypeInfo, types::Oid},
};

use crate::{
    Database,
    dialect::{Dialect, Driver, Query, Value, driver::forward_to_sqlx},
    sql::Flavor,
};

/// Parts a type's schema from its name in a column's kind. Built-in types have no schema there.
pub(super) const SCHEMA_END: char = '\u{1f}';

/// Parts a multirange's kind from that of its ranges.
pub(super) const RANGE_START: char = '\u{1e}';

impl Database for sqlx::Postgres {}

impl Driver for sqlx::Postgres {
    const DIALECT: &'static dyn Dialect = &super::Postgres;

    fn bind(arguments: &mut PgArguments, value: Value) -> Result<(), BoxDynError> {
        arguments.add(Untyped(value))
    }

    fn bind_typed(arguments: &mut PgArguments, value: Value) -> Result<(), BoxDynError> {
        match value {
            Value::Int(number) => arguments.add(number),
            Value::Text(bytes) => arguments.add(String::from_utf8(bytes)?),
            Value::Bytes(bytes) => arguments.add(bytes),
            other => Self::bind(arguments, other),
        }
    }

    fn values(row: &PgRow) -> sqlx::Result<Vec<Value>> {
        let value = |index| {
            let raw = row.try_get_raw(index)?;
            Ok(if raw.is_null() {
                Value::Null
            } else {
                Value::Bytes(raw.as_bytes().map_err(sqlx::Error::Decode)?.into())
            })
        };
        (0..row.len()).map(value).collect()
    }

    forward_to_sqlx!();
}

/// A parameter whose type the server infers from the statement.
struct Untyped(Value);

impl Type<sqlx::Postgres> for Untyped {
    fn type_info() -> PgTypeInfo {
        PgTypeInfo::with_oid(Oid(0))
    }
}

impl Encode<'_, sqlx::Postgres> for Untyped {
    fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        match &self.0 {
            Value::Null => return Ok(IsNull::Yes),
            Value::Int(number) => buffer.extend_from_slice(&number.to_be_bytes()),
            other => buffer.extend_from_slice(other.bytes()),
        }
        Ok(IsNull::No)
    }
}

fn without_size(kind: &str) -> &str {
    kind.split_once('(').map_or(kind, |(name, _)| name)
}

pub(super) fn type_sql(kind: &str) -> String {
    let (schema, name) = kind.split_once(SCHEMA_END).unwrap_or(("pg_catalog", without_size(kind)));
    format!("{}.{}", Flavor::Postgres.quote(schema), Flavor::Postgres.quote(name))
}

pub(super) fn bind(kind: &str, value: &Value, query: &mut Query) {
    // The server can't read back the binary form of an empty query.
    if kind == "tsquery" && value.bytes() == [0; 4] {
        query.push("''::pg_catalog.tsquery");
        return;
    }
    // sqlx can't prepare a parameter that is a multirange, so that is built from its ranges.
    let Some((multirange, range)) = kind.split_once(RANGE_START) else {
        query.params.push(value.clone());
        query.sql += &format!("${}::{}", query.params.len(), type_sql(kind));
        return;
    };
    query.push(if value.is_null() { "NULL::" } else { "" }).push(&type_sql(multirange));
    if let Some(ranges) = items(value.bytes(), 0) {
        query.push("(");
        for (index, one) in ranges.iter().enumerate() {
            bind(range, one, query.push(if index > 0 { ", " } else { "" }));
        }
        query.push(")");
    }
}

/// A record has each field's type before it.
pub(super) fn fields(record: &[u8]) -> Option<Vec<Value>> {
    items(record, 4)
}

/// A count, then for each item a header, its length and its bytes.
fn items(list: &[u8], header_bytes: usize) -> Option<Vec<Value>> {
    let (count, mut rest) = list.split_first_chunk()?;
    let mut field = |_| {
        let (length, tail) = rest.get(header_bytes..)?.split_first_chunk()?;
        let length = usize::try_from(i32::from_be_bytes(*length)).ok();
        let (bytes, tail) = tail.split_at_checked(length.unwrap_or(0))?;
        rest = tail;
        Some(length.map_or(Value::Null, |_| Value::Bytes(bytes.into())))
    };
    (0..u32::from_be_bytes(*count)).map(&mut field).collect()
}

/// The common types of keys and counters.
pub(super) fn show(kind: &str, bytes: &[u8]) -> Option<String> {
    Some(match without_size(kind) {
        "int2" => i16::from_be_bytes(bytes.try_into().ok()?).to_string(),
        "int4" => i32::from_be_bytes(bytes.try_into().ok()?).to_string(),
        "int8" => i64::from_be_bytes(bytes.try_into().ok()?).to_string(),
        "text" | "varchar" | "bpchar" => String::from_utf8_lossy(bytes).into(),
        "uuid" if bytes.len() == 16 => {
            [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-")
        }
        "numeric" => numeric(bytes)?,
        _ => return None,
    })
}

/// Digits in base 10,000, after their count, the first one's weight, the sign and the scale.
fn numeric(bytes: &[u8]) -> Option<String> {
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|pair| i16::from_be_bytes(*pair)).collect();
    let ([_, weight, sign @ (0 | 0x4000), scale], digits) = words.split_first_chunk()? else { return None };
    let digit = |place: i32| {
        usize::try_from(place)
            .ok()
            .and_then(|place| digits.get(place))
            .map_or("0000".into(), |digit| format!("{digit:04}"))
    };
    let (weight, scale) = (i32::from(*weight), usize::try_from(*scale).ok()?);
    let whole: String = (0..=weight).map(digit).collect();
    let fraction: String = (weight + 1..).take(scale.div_ceil(4)).map(digit).collect();
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
    Some(format!(
        "{}{whole}{}{}",
        if *sign == 0 { "" } else { "-" },
        if scale > 0 { "." } else { "" },
        fraction.get(..scale)?
    ))
}

#[cfg(test)]
mod tests {
    #[test]
    fn numerics_read_as_postgres_prints_them() {
        let cases = [
            ("0003000100000002000109291a2c", "12345.67"),
            ("0001fffe400000050bb8", "-0.00003"),
            ("0000000000000000", "0"),
        ];
        for (sent, printed) in cases {
            assert_eq!(super::numeric(&hex::decode(sent).unwrap()).as_deref(), Some(printed));
        }
        assert_eq!(super::numeric(&hex::decode("00000000c0000000").unwrap()), None);
    }
}
