//! Finds the user-defined code that a statement's names, operators and casts may run.

use super::literal;
use crate::{
    dialect::{Result, Value, Wire},
    schema::Routine,
    sql::{Body, By, Call, Flavor::Postgres},
};

/// It changes with any function, operator, cast, view, policy or constraint of a domain.
pub(super) const CODE_VERSION: &str = "SELECT count(*), sum(xmin::text::int8) FROM (
    SELECT xmin FROM pg_catalog.pg_proc WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_catalog.pg_operator WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_catalog.pg_cast WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_catalog.pg_rewrite WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_catalog.pg_policy
    UNION ALL SELECT xmin FROM pg_catalog.pg_constraint WHERE contypid >= 16384) AS code";

pub(super) async fn routines(wire: &mut dyn Wire, calls: &[Call]) -> Result<Vec<Routine>> {
    let list = |kinds: &[By]| {
        let names: Vec<_> =
            calls.iter().filter(|call| kinds.contains(&call.by)).map(|call| literal(&call.name)).collect();
        format!("ARRAY[{}]::name[]", names.join(", "))
    };
    // A type's name can be qualified, or written as a function.
    let arguments = [
        ("operators", list(&[By::Operator])),
        ("names", list(&[By::Name])),
        ("attributes", list(&[By::Attribute])),
        ("types", list(&[By::Type, By::Attribute, By::Name])),
        ("casts", calls.iter().any(|call| call.by == By::ExplicitCast).to_string()),
    ];
    let rows = wire.script(fill(include_str!("routines.sql"), &arguments)).await?;
    let routine = |row: &Vec<Value>| {
        let body = match row[1].text().as_str() {
            "sql" | "plpgsql" => Body::read(Postgres, &row[2].text()),
            _ => Body::harmful("is volatile, and in a language that can't be read"),
        };
        Routine { name: row[0].text(), body, probe: None }
    };
    Ok(rows.iter().map(routine).collect())
}

/// Replaces each `:name`, in one pass, so that an argument's own text stays as it is.
pub(super) fn fill(template: &str, arguments: &[(&str, String)]) -> String {
    let mut pieces = template.split(':');
    let mut sql = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let filled = |(name, value): &(&str, String)| Some(format!("{value}{}", piece.strip_prefix(name)?));
        sql += &arguments.iter().find_map(filled).unwrap_or_else(|| format!(":{piece}"));
    }
    sql
}
