//! A trigger may read its session: PostgreSQL's `current_setting('app.user')`, or MySQL's `@user`.
//! An undo record carries those values, so that the trigger finds them again in phase two.

use std::collections::{BTreeMap, HashSet};

use super::Inverse;
use crate::{
    dialect::{Query, Result, Value},
    schema::{Site, Table},
    sql::{Flavor, is_session_variable},
};

/// Gives each inverse the values that its triggers read. Returns the versions of those triggers that find none.
pub(crate) async fn note_session(
    site: &mut Site<'_>,
    table: &Table,
    inverses: &mut [Inverse],
) -> Result<Vec<u32>> {
    let mut own: Vec<_> = inverses.iter_mut().filter(|inverse| inverse.table == table.name.table).collect();
    let events = own.iter().fold(0, |events, inverse| events | inverse.verb.event());
    let fired = table.triggers.iter().filter(|trigger| trigger.events & events != 0);
    let read: Vec<_> =
        fired.map(|trigger| (trigger.version, site.catalog.session_of(&trigger.body))).collect();
    let mut values: BTreeMap<_, _> =
        read.iter().flat_map(|one| &one.1).map(|name| (name.clone(), Value::Null)).collect();
    if values.is_empty() {
        return Ok(Vec::new());
    }
    let value_of = |name: &String| match table.flavor {
        Flavor::Postgres => format!("nullif(current_setting('{name}', true), '')"),
        _ => format!("CONVERT({name} USING utf8mb4)"),
    };
    let sql = format!("SELECT {}", values.keys().map(value_of).collect::<Vec<_>>().join(", "));
    let found = site.wire.rows(Query::own(sql, [])).await?.concat();
    values
        .values_mut()
        .zip(found)
        .filter(|(_, found)| !found.is_null())
        .for_each(|(value, found)| *value = found.text().as_str().into());
    own.iter_mut().for_each(|inverse| inverse.session.extend(values.clone()));
    let unset: HashSet<_> =
        values.iter().filter(|(_, value)| value.is_null()).map(|(name, _)| name).collect();
    let finds_none = |names: &Vec<String>| !names.is_empty() && names.iter().all(|name| unset.contains(name));
    Ok(read.iter().filter(|(_, names)| finds_none(names)).map(|(version, _)| *version).collect())
}

pub(super) async fn adopt_session(site: &mut Site<'_>, inverse: &Inverse) -> Result<()> {
    let dialect = site.dialect();
    // The names come from a stored record.
    for (name, value) in
        inverse.session.iter().filter(|(name, _)| is_session_variable(dialect.flavor(), name))
    {
        let (open, close) = match dialect.flavor() {
            // A setting that has had a value is empty ever after, which some casts reject.
            Flavor::Postgres if value.is_null() => continue,
            Flavor::Postgres => (format!("SELECT set_config('{name}', "), "::text, true)"),
            _ => (format!("SET {name} = "), ""),
        };
        let mut query = Query::own(open, []);
        dialect.param(value.clone(), &mut query);
        query.push(close);
        site.wire.run(query).await?;
    }
    Ok(())
}
