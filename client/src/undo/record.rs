//! An undo record: inverse statements as data. SQL is rendered from it, and never stored.
//!
//! The types here, and `Value`, are the stored format. Any change to them needs a new `FORMAT`.

use serde::{Deserialize, Serialize};

use crate::{
    dialect::Value,
    schema::{Column, DELETE, Events, INSERT, Table, UPDATE},
    sql::Name,
};

pub(super) const FORMAT: i64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Verb {
    Delete,
    Update,
    Insert,
}

/// One inverse statement for each of some rows that may be restored together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Inverse {
    pub verb: Verb,
    pub schema: Option<String>,
    pub table: String,
    pub key: Vec<Field>,

    pub fields: Vec<Field>,
    /// The rows depend on each other, and need a single statement, which neighbours that are `at_once` share.
    pub at_once: bool,
    /// To tell what a migration did: the halves of the table's id, or else a short hash of each column's name.
    pub layout: Vec<u16>,
    /// The versions of the table's triggers, which the write has admitted.
    pub triggers: Vec<u32>,
    /// The values of the session that they read.
    pub session: Vec<(String, Value)>,
    pub rows: Vec<InverseRow>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct InverseRow {
    /// Where the row is now or, for an insert, will be.
    pub key: Vec<Value>,
    /// A value for each field. Empty for a delete.
    pub restore: Vec<Value>,
    /// A value for each field. Empty for an insert.
    pub expect: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Field {
    pub name: String,
    pub id: i32,
    pub kind: String,
    pub treatment: Treatment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Treatment {
    Compared,
    /// The database sets it by itself, so it is restored without being compared.
    Stamped,
    /// The difference is added back.
    Counted,
    /// It is compared, but left to the cascade from its parent's undo.
    Followed,
}

impl Verb {
    pub fn event(self) -> Events {
        match self {
            Self::Delete => DELETE,
            Self::Update => UPDATE,
            Self::Insert => INSERT,
        }
    }
}

impl Field {
    pub fn of(column: &Column, treatment: Treatment) -> Self {
        Self { name: column.name.clone(), id: column.id, kind: column.kind.clone(), treatment }
    }
}

impl Inverse {
    pub fn empty(verb: Verb, table: &Table) -> Self {
        let key =
            table.key_columns().iter().map(|column| Field::of(&table.columns[*column], Treatment::Compared));
        let Name { schema, table: name } = table.name.clone();
        let layout = super::columns::layout(table);
        Self {
            verb,
            schema,
            table: name,
            key: key.collect(),
            fields: Vec::new(),
            at_once: false,
            layout,
            triggers: table.triggers.iter().map(|trigger| trigger.version).collect(),
            session: Vec::new(),
            rows: Vec::new(),
        }
    }

    pub fn only_compares(&self) -> bool {
        self.fields.iter().any(|field| field.treatment == Treatment::Followed)
    }

    pub fn name(&self) -> Name {
        Name { schema: self.schema.clone(), table: self.table.clone() }
    }

    pub fn size(&self) -> usize {
        self.rows.iter().map(InverseRow::size).sum()
    }
}

impl InverseRow {
    pub fn size(&self) -> usize {
        self.key.iter().chain(&self.restore).chain(&self.expect).map(Value::size).sum()
    }
}

/// Takes each statement's inverses, oldest statement first, and stores them in the order in which they run.
pub(super) fn encode(statements: &[Vec<Inverse>]) -> Vec<u8> {
    let inverses: Vec<_> = statements.iter().rev().flatten().collect();
    postcard::to_allocvec(&inverses).expect("these types always serialize")
}

pub(super) fn decode(format: i64, bytes: &[u8]) -> Result<Vec<Inverse>, String> {
    if format != FORMAT {
        return Err(format!(
            "an undo record has format {format}, and this service reads {FORMAT}; upgrade it"
        ));
    }
    let fits = |inverse: &Inverse| {
        let width = |absent: Verb| if inverse.verb == absent { 0 } else { inverse.fields.len() };
        let shape = (inverse.key.len(), width(Verb::Delete), width(Verb::Insert));
        shape.0 > 0
            && inverse.rows.iter().all(|row| (row.key.len(), row.restore.len(), row.expect.len()) == shape)
    };
    let inverses = postcard::from_bytes::<Vec<Inverse>>(bytes).ok().filter(|all| all.iter().all(fits));
    inverses.ok_or_else(|| "an undo record is damaged".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str =
        "01010101730174010269640201690001016e040169020101ac02010700010101040103017801040100";

    #[test]
    fn format_1_reads_and_writes_as_it_was_released() {
        let field = |name: &str, id, treatment| Field { name: name.into(), id, kind: "i".into(), treatment };
        let inverse = Inverse {
            verb: Verb::Update,
            schema: Some("s".into()),
            table: "t".into(),
            key: vec![field("id", 1, Treatment::Compared)],
            fields: vec![field("n", 2, Treatment::Counted)],
            at_once: true,
            layout: vec![300],
            triggers: vec![7],
            session: Vec::new(),
            rows: vec![InverseRow {
                key: vec![Value::Int(2)],
                restore: vec!["x".into()],
                expect: vec![Value::Bytes(vec![0])],
            }],
        };
        let bytes = encode(&[vec![inverse.clone()]]);
        assert_eq!(hex::encode(&bytes), FORMAT_1);
        assert_eq!(decode(1, &bytes).unwrap(), [inverse]);
        assert!(decode(2, &bytes).unwrap_err().contains("upgrade"));
        assert!(decode(1, &bytes[..20]).unwrap_err().contains("damaged"));
    }
}
