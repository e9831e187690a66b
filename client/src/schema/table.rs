//! A table, as far as undoing and locking its rows goes.

use std::fmt;

use xxhash_rust::xxh3::xxh3_64;

use super::Index;

use super::Trigger;
use crate::sql::{Body, Calls, Depends, Flavor, Name, Source, mentions};

/// Something that Rescind would refuse.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The table, trigger or function.
    pub subject: String,
    pub reason: String,
    pub remedy: String,
}

impl Finding {
    pub(crate) fn new(
        subject: impl Into<String>,
        reason: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { subject: subject.into(), reason: reason.into(), remedy: remedy.into() }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}; {}", self.subject, self.reason, self.remedy)
    }
}

/// A set of INSERT, UPDATE and DELETE.
pub(crate) type Events = u8;
pub(crate) const INSERT: Events = 1;
pub(crate) const UPDATE: Events = 2;
pub(crate) const DELETE: Events = 4;
/// Beside UPDATE: it may set a column to its default.
pub(crate) const DEFAULTS: Events = 8;
pub(crate) const EVENT_NAMES: [(Events, &str); 3] =
    [(INSERT, "INSERT"), (UPDATE, "UPDATE"), (DELETE, "DELETE")];

pub(crate) fn event_named(name: &str) -> Events {
    EVENT_NAMES.iter().find(|(_, known)| known.eq_ignore_ascii_case(name)).map_or(0, |(event, _)| *event)
}

#[derive(Debug)]
pub(crate) struct Table {
    pub flavor: Flavor,
    pub name: Name,
    pub sql: String,
    /// While it stays the same, so do its columns' ids. 0 where they have none.
    pub id: u32,
    /// Its name in locks and messages. A partition has its root's.
    pub label: String,
    pub columns: Vec<Column>,
    pub default_calls: Calls,
    /// Those of its constraints, indexes and generated columns.
    pub row_calls: Calls,
    /// Which of the entries identifies a row.
    pub key: Option<usize>,
    /// Follows the table's alias to make a lookup use the key.
    pub key_hint: String,
    pub entries: Vec<Entry>,
    pub parents: Vec<ForeignKey>,
    pub children: Vec<ForeignKey>,
    pub triggers: Vec<Trigger>,
    /// Why its writes can't be seen at all.
    pub opaque: Option<Finding>,
    /// Why its writes can't be undone.
    pub irreversible: Option<Finding>,
    /// Why it may have children that are not listed.
    pub hides_children: Option<Finding>,
    /// What the role that runs phase two may do to it.
    pub rights: Events,
    /// A plain INSERT or UPDATE may delete the rows in its way.
    pub replaces: bool,
    /// SQLite's conditions for the rows that a trigger's NEW row would collide with.
    pub conflicts: Vec<String>,
    pub shape: Shape,
    /// An expression for the shape, where the dialect has one for each table.
    pub shape_sql: String,
    /// Cheap SQL whose value changes whenever the shape may have, where the server allows it.
    pub witness_sql: String,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Shape {
    pub own: Vec<u8>,
    pub children: Option<Vec<u8>>,
}

/// In its templates, NUL stands for the operand.
#[derive(Debug, Default)]
pub(crate) struct Column {
    pub name: String,
    pub sql: String,
    /// Outlives a rename, where it is not 0.
    pub id: i32,
    /// The form of its values, which undo records store with them.
    pub kind: String,
    /// Turns the column into that form.
    pub read: String,
    /// Turns an expression into what the column would store.
    pub cast: String,
    /// Follows it in a comparison, where its index has a collation of its own.
    pub collate: String,
    /// Its type's own `=`, with the schema, since an extension's may be off the search path.
    pub equality: Option<String>,
    /// A generated column's is its expression.
    pub default: Option<String>,
    pub not_null: bool,
    pub generated: bool,
    /// An INSERT can override it, but an UPDATE can't.
    pub identity: bool,
    pub auto_increment: bool,
    /// The server sets it on every UPDATE that does not.
    pub on_update: bool,
    pub invisible: bool,
    /// An integer, or a decimal of fixed scale.
    pub exact_number: bool,
    /// MySQL's TEXT, BLOB, JSON and geometry. In an upsert, assigning to one may overwrite its `VALUES(column)`.
    pub blob: bool,
    /// A CHECK reads it together with another column.
    pub entangled: bool,
}

/// Something that a row has or lacks, such as an entry in a unique index, as the database compares it.
#[derive(Debug)]
pub(crate) struct Entry {
    pub kind: EntryKind,
    /// The label of the table whose index it is in.
    pub table: String,
    /// Tells its lock keys from those of other indexes. A foreign key has its parent's.
    pub space: u64,
    pub columns: Vec<usize>,
    /// It is those whole columns, for every row.
    pub plain: bool,
    pub index: Index,
    /// NULL where the row lacks it. NUL stands for the row's alias and a dot.
    sql: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum EntryKind {
    Unique {
        deferrable: bool,
    },
    Parent,
    /// Columns that children point to, but that no unique index covers.
    Referenced,
    Exclusion,
    /// The row, or with `columns` only their values, could not be put back.
    Unrestorable(String),
}

/// One part of an index: what it is called in the indexed table, and its value in a form that is equal
/// exactly where the index finds it equal.
pub(crate) struct Part {
    pub signature: String,
    pub sql: String,
}

impl Entry {
    pub fn new(
        kind: EntryKind,
        table: &str,
        mut parts: Vec<Part>,
        columns: Vec<usize>,
        plain: bool,
        join: impl FnOnce(Vec<String>) -> String,
    ) -> Self {
        // A foreign key may list an index's columns in any order.
        parts.sort_by(|a, b| a.signature.cmp(&b.signature));
        let signature = parts.iter().fold(table.to_owned(), |all, part| all + "\0" + &part.signature);
        let sql = join(parts.into_iter().map(|part| part.sql).collect());
        Self {
            kind,
            table: table.into(),
            space: xxh3_64(signature.as_bytes()),
            columns,
            plain,
            index: Index::default(),
            sql,
        }
    }

    /// Tells a partial index from others on the same columns.
    pub fn only_where(self, predicate: Option<&str>) -> Self {
        let space = predicate.map_or(self.space, |sql| self.space ^ xxh3_64(sql.as_bytes()));
        Self { space, index: Index { predicate: predicate.map(Into::into), ..self.index }, ..self }
    }

    pub fn unrestorable(why: String, columns: Vec<usize>, condition: &str) -> Self {
        let sql = format!("CASE WHEN {condition} THEN 1 END");
        Self {
            kind: EntryKind::Unrestorable(why),
            table: String::new(),
            space: 0,
            columns,
            plain: false,
            index: Index::default(),
            sql,
        }
    }

    pub fn sql_for(&self, alias: &str) -> String {
        self.sql.replace('\0', &format!("{alias}."))
    }

    pub fn is_unique(&self) -> bool {
        matches!(self.kind, EntryKind::Unique { .. })
    }

    pub fn same_as(&self, other: &Self) -> bool {
        (&self.kind, self.space, &self.sql) == (&other.kind, other.space, &other.sql)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct ForeignKey {
    pub child: Name,
    pub columns: Vec<String>,
    pub parent: Name,
    pub referenced: Vec<String>,
    pub on_delete: Rule,
    pub on_update: Rule,
    pub deferrable: bool,
    /// It cascades, resets or restricts, which can't be deferred.
    pub acts_at_once: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    Restrict,
    Cascade,
    /// SET NULL or SET DEFAULT.
    Reset,
}

impl Rule {
    pub fn named(name: &str) -> Self {
        match name {
            "CASCADE" | "c" => Self::Cascade,
            "SET NULL" | "SET DEFAULT" | "n" | "d" => Self::Reset,
            _ => Self::Restrict,
        }
    }
}

/// A user-defined function.
pub(crate) struct Routine {
    pub name: String,
    pub body: Body,
    /// For a view that may hide code from the role: a script that fails as read-only if it writes, and one that ends that.
    pub probe: Option<[String; 2]>,
}

impl Table {
    pub fn new(flavor: Flavor, name: Name, label: String) -> Self {
        Self {
            flavor,
            sql: name.quoted(flavor),
            name,
            label,
            id: 0,
            columns: Vec::new(),
            default_calls: Calls::default(),
            row_calls: Calls::default(),
            key: None,
            key_hint: String::new(),
            entries: Vec::new(),
            parents: Vec::new(),
            children: Vec::new(),
            triggers: Vec::new(),
            opaque: None,
            irreversible: None,
            hides_children: None,
            rights: INSERT | UPDATE | DELETE,
            replaces: false,
            conflicts: Vec::new(),
            shape: Shape::default(),
            shape_sql: String::new(),
            witness_sql: String::new(),
        }
    }

    pub fn column(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| self.flavor.same_name(&column.name, name))
    }

    pub fn columns_named(&self, names: &[String]) -> Vec<usize> {
        names.iter().filter_map(|name| self.column(name)).collect()
    }

    /// The columns that an index's or a constraint's expression reads.
    pub fn columns_in(&self, expression: &str) -> Vec<usize> {
        let Ok(source) = Source::read(self.flavor, expression) else {
            return (0..self.columns.len()).collect();
        };
        let mut columns: Vec<_> =
            mentions(&source, source.whole()).filter_map(|name| self.column(&name)).collect();
        columns.sort_unstable();
        columns.dedup();
        columns
    }

    pub fn note_check(&mut self, expression: &str) {
        let columns = self.columns_in(expression);
        columns.iter().for_each(|column| self.columns[*column].entangled |= columns.len() > 1);
    }

    pub fn note_checks_in(&mut self, create_table: &str) {
        let Ok(source) = Source::read(self.flavor, create_table) else { return };
        let checks = source.whole().all().filter(|at| source.is(*at, "check") && source.is(at + 1, "("));
        checks.for_each(|at| self.note_check(source.text(source.inside(at + 1))));
    }

    /// Partitions repeat their parent's indexes.
    pub fn add_entry(&mut self, entry: Entry) -> usize {
        self.entries.iter().position(|known| known.same_as(&entry)).unwrap_or_else(|| {
            self.entries.push(entry);
            self.entries.len() - 1
        })
    }

    /// Takes the entry as the key if there is none yet, and it tells every row apart.
    pub fn offer_key(&mut self, entry: usize) {
        let Entry { plain, columns, .. } = &self.entries[entry];
        if *plain && columns.iter().all(|column| self.columns[*column].not_null) {
            self.key.get_or_insert(entry);
        }
    }

    pub fn key_columns(&self) -> &[usize] {
        self.key.map_or(&[], |key| &self.entries[key].columns)
    }

    pub fn default_depends(&self, column: usize) -> Depends {
        let read = Source::read(self.flavor, self.columns[column].default.as_deref().unwrap_or("NULL"));
        read.map_or(Depends::OnTheRow, |default| default.depends(default.whole()))
    }

    pub fn add_column(&mut self, column: Column) {
        let calls = if column.generated { &mut self.row_calls } else { &mut self.default_calls };
        column.default.iter().for_each(|text| calls.add(Body::read(self.flavor, text).calls));
        self.columns.push(Column { sql: self.flavor.quote(&column.name), ..column });
    }

    pub fn finding(&self, reason: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding::new(format!("table {}", self.label), reason, remedy)
    }

    pub fn not_a_table(&self, what: &str) -> Option<Finding> {
        Some(Finding::new(&self.label, format!("is {what}"), "name the ordinary tables themselves"))
    }
}
