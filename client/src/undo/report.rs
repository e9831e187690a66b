//! Inverses for people: as SQL with its values spelt out, and with the three versions of each row.

use rescind_proto::{ColumnVersions, Inspection, InverseStatement};

use super::{Field, Inverse, Treatment, Verb, difference};
use crate::dialect::{Dialect, Result, Value, Wire};

const MAX_STATEMENTS: usize = 200;
const MAX_VALUE_CHARS: usize = 1000;
/// A report must fit in one message.
const MAX_REPORT_CHARS: usize = 1 << 20;

/// What an undo found in a row's place.
#[derive(Default)]
pub(super) struct Sighting {
    pub conflict: String,
    pub current: Option<Vec<Value>>,
    pub differing: Vec<usize>,
}

impl Sighting {
    pub fn unseen(conflict: &str) -> Self {
        Self { conflict: conflict.into(), ..Self::default() }
    }
}

#[derive(Default)]
pub(super) struct Report {
    /// With its inverse's index, and that inverse cut down to the one row.
    rows: Vec<(usize, Inverse, Sighting)>,
    total: usize,
    conflicts: usize,
}

impl Report {
    pub fn note(&mut self, index: usize, inverse: &Inverse, row: usize, sighting: Sighting) {
        let conflicts = !sighting.conflict.is_empty();
        self.total += 1;
        self.conflicts += usize::from(conflicts);
        if (if conflicts { self.conflicts } else { self.total }) <= MAX_STATEMENTS {
            let Inverse { verb, schema, table, key, fields, .. } = inverse;
            let (schema, table, key, fields) = (schema.clone(), table.clone(), key.clone(), fields.clone());
            let rows = vec![inverse.rows[row].clone()];
            let one = Inverse {
                verb: *verb,
                schema,
                table,
                key,
                fields,
                at_once: false,
                layout: Vec::new(),
                triggers: Vec::new(),
                session: Vec::new(),
                rows,
            };
            self.rows.push((index, one, sighting));
        }
    }

    /// `branches` has each inverse's branch.
    pub async fn finish(
        self,
        wire: &mut dyn Wire,
        dialect: &dyn Dialect,
        branches: &[i64],
        fingerprint: Vec<u8>,
    ) -> Result<Inspection> {
        let mut rows: Vec<_> = self.rows.into_iter().enumerate().collect();
        rows.sort_by_key(|(_, (.., sighting))| sighting.conflict.is_empty());
        let (mut statements, mut chars) = (Vec::new(), 0);
        for (place, (index, inverse, sighting)) in rows.into_iter().take(MAX_STATEMENTS) {
            let statement = describe(wire, dialect, &inverse, 0, sighting).await?;
            chars += prost::Message::encoded_len(&statement);
            statements.push((place, InverseStatement { branch: branches[index], ..statement }));
            if chars > MAX_REPORT_CHARS {
                break;
            }
        }
        statements.sort_by_key(|(place, _)| *place);
        let statements = statements.into_iter().map(|(_, statement)| statement).collect();
        Ok(Inspection { statements, total: self.total as u64, conflicts: self.conflicts as u64, fingerprint })
    }
}

/// Every row's statement, in the order in which they would run.
pub(crate) async fn spell_all(
    wire: &mut dyn Wire,
    dialect: &dyn Dialect,
    inverses: Vec<&Inverse>,
) -> Result<Vec<String>> {
    let mut statements = Vec::new();
    for inverse in inverses.into_iter().filter(|inverse| !inverse.only_compares()) {
        for row in 0..inverse.rows.len() {
            statements.push(describe(wire, dialect, inverse, row, Sighting::default()).await?.sql);
        }
    }
    Ok(statements)
}

async fn spell(
    wire: &mut dyn Wire,
    dialect: &dyn Dialect,
    field: &Field,
    value: Option<&Value>,
) -> Result<Option<String>> {
    let Some(value) = value.filter(|value| !value.is_null()) else { return Ok(None) };
    let text = dialect.spell(wire, &field.kind, value).await?;
    let cut = text
        .char_indices()
        .nth(MAX_VALUE_CHARS)
        .map(|(end, _)| format!("{}… ({} bytes)", &text[..end], text.len()));
    Ok(Some(cut.unwrap_or(text)))
}

fn literal(value: &Option<String>) -> String {
    match value {
        None => "NULL".into(),
        Some(text) if text.parse::<f64>().is_ok_and(f64::is_finite) => text.clone(),
        Some(text) => format!("'{}'", text.replace('\'', "''")),
    }
}

async fn describe(
    wire: &mut dyn Wire,
    dialect: &dyn Dialect,
    inverse: &Inverse,
    row: usize,
    sighting: Sighting,
) -> Result<InverseStatement> {
    let row = &inverse.rows[row];
    let name =
        |name: &str| match name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_') {
            true => name.to_owned(),
            false => dialect.flavor().quote(name),
        };
    let (mut key, mut columns, mut sets) = (Vec::new(), Vec::new(), Vec::new());
    for (field, value) in inverse.key.iter().zip(&row.key) {
        key.push(format!(
            "{} = {}",
            name(&field.name),
            literal(&spell(wire, dialect, field, Some(value)).await?)
        ));
    }
    for (place, field) in inverse.fields.iter().enumerate() {
        let before = spell(wire, dialect, field, row.restore.get(place)).await?;
        let after = spell(wire, dialect, field, row.expect.get(place)).await?;
        let current =
            spell(wire, dialect, field, sighting.current.as_ref().map(|values| &values[place])).await?;
        let counted = (field.treatment == Treatment::Counted)
            .then(|| difference(dialect, &field.kind, &row.restore[place], &row.expect[place]));
        let added =
            counted.flatten().map(|amount| format!("{} + {amount}", name(&field.name)).replace("+ -", "- "));
        sets.push(format!("{} = {}", name(&field.name), added.unwrap_or_else(|| literal(&before))));
        columns.push(ColumnVersions {
            name: field.name.clone(),
            before,
            after,
            current,
            conflicts: sighting.differing.contains(&place),
        });
    }
    let table = inverse
        .schema
        .iter()
        .filter(|schema| *schema != "public")
        .chain([&inverse.table])
        .map(|part| name(part));
    let table = table.collect::<Vec<_>>().join(".");
    let list =
        |part: &dyn Fn(&ColumnVersions) -> String| columns.iter().map(part).collect::<Vec<_>>().join(", ");
    let sql = match inverse.verb {
        Verb::Delete => format!("DELETE FROM {table} WHERE {}", key.join(" AND ")),
        Verb::Update => format!("UPDATE {table} SET {} WHERE {}", sets.join(", "), key.join(" AND ")),
        Verb::Insert => format!(
            "INSERT INTO {table} ({}) VALUES ({})",
            list(&|one| name(&one.name)),
            list(&|one| literal(&one.before))
        ),
    };
    Ok(InverseStatement {
        branch: 0,
        table,
        key: key.join(", "),
        sql,
        existed_before: inverse.verb != Verb::Delete,
        existed_after: inverse.verb != Verb::Insert,
        exists_now: sighting.current.is_some(),
        conflict: if sighting.conflict.is_empty() {
            sighting.conflict
        } else {
            format!("The row {}.", sighting.conflict)
        },
        columns,
    })
}
