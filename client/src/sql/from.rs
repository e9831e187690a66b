//! The tables that a clause names, and a statement's WITH list.

use std::fmt;

use super::tokens::{Flavor, Source, Span, span};

/// A table's name as a statement wrote it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Deserialize)]
pub(crate) struct Name {
    pub schema: Option<String>,
    pub table: String,
}

impl Name {
    pub fn from_path(mut path: Vec<String>) -> Option<Self> {
        Some(Self { table: path.pop()?, schema: path.pop() })
    }

    pub fn quoted(&self, flavor: Flavor) -> String {
        let parts = self.schema.iter().chain([&self.table]).map(|part| flavor.quote(part));
        parts.collect::<Vec<_>>().join(".")
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.schema.iter().try_for_each(|schema| write!(f, "{schema}."))?;
        f.write_str(&self.table)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Origin {
    Table(Name),
    Subquery,
    Function,
}

#[derive(Clone, Debug)]
pub(crate) struct FromItem {
    pub origin: Origin,
    /// What qualifies its columns: the alias, or else its own name.
    pub alias: String,
    /// With its alias and that one's columns.
    pub span: Span,
}

impl FromItem {
    pub fn name(&self) -> Option<&Name> {
        if let Origin::Table(name) = &self.origin { Some(name) } else { None }
    }
}

const NOT_AN_ALIAS: &[&str] = &[
    "join",
    "inner",
    "left",
    "right",
    "full",
    "cross",
    "natural",
    "straight_join",
    "on",
    "using",
    "use",
    "force",
    "ignore",
    "indexed",
    "not",
    "tablesample",
    "for",
];

pub(super) fn from_items(source: &Source, list: Span) -> Vec<FromItem> {
    let mut items = Vec::new();
    let separates =
        |at: &usize| source.is_any(*at, &[",", "join", "straight_join"]) && !source.is(at - 1, "for");
    let starts = source.top(list).skip(1).filter(separates).map(|at| at + 1);
    for start in std::iter::once(list.start).chain(starts).filter(|start| *start < list.end) {
        let start = source.skip(start, &["only", "lateral"]);
        let (path, mut at) = source.path(start);
        let name = Name::from_path(path);
        let own_name = name.as_ref().map(|name| name.table.clone()).unwrap_or_default();
        let origin = match name {
            Some(name) if !source.is(at, "(") || at >= list.end => Origin::Table(name),
            Some(_) => Origin::Function,
            None if source.is(at, "(") && !source.starts_query(at) => {
                items.extend(from_items(source, source.inside(at)));
                continue;
            }
            None => Origin::Subquery,
        };
        if !matches!(origin, Origin::Table(_)) {
            at = source.next(at);
        }
        if source.is(at, "partition") && source.is(at + 1, "(") {
            at = source.next(at + 1);
        }
        at = source.skip(at, &["*", "with", "ordinality", "as"]);
        let alias = source.name(at).filter(|_| at < list.end && !source.is_any(at, NOT_AN_ALIAS));
        let end = if alias.is_none() {
            at
        } else if source.is(at + 1, "(") {
            source.next(at + 1)
        } else {
            at + 1
        };
        items.push(FromItem {
            origin,
            alias: alias.unwrap_or(own_name),
            span: span(start, end.min(list.end)),
        });
    }
    items
}

#[derive(Debug, Default)]
pub(crate) struct With {
    /// From the keyword to the last bracket. Empty if there is none.
    pub span: Span,
    pub recursive: bool,
    pub ctes: Vec<Cte>,
}

#[derive(Debug)]
pub(crate) struct Cte {
    pub name: String,
    pub whole: Span,
    /// The name, with its column list.
    pub head: Span,
    pub body: Span,
}

/// Reads the WITH list, if the statement opens with one.
pub(super) fn with(source: &Source, statement: Span) -> Result<With, String> {
    if !source.is(statement.start, "with") {
        return Ok(With { span: span(statement.start, statement.start), ..With::default() });
    }
    let malformed = || "its WITH list is malformed".to_owned();
    let recursive = source.is(statement.start + 1, "recursive");
    let mut start = statement.start + 1 + usize::from(recursive);
    let mut ctes = Vec::new();
    loop {
        let head = span(start, if source.is(start + 1, "(") { source.next(start + 1) } else { start + 1 });
        let open = source.skip(head.end, &["as", "not", "materialized"]);
        if !source.is(open, "(") {
            return Err(malformed());
        }
        let mut end = source.next(open);
        for (clause, last) in [("search", "set"), ("cycle", "using")] {
            if source.is(end, clause) {
                end = (source.find(span(end, statement.end), &[last, "restrict"]) + 2).min(statement.end);
            }
        }
        let name = source.name(start).ok_or_else(malformed)?;
        ctes.push(Cte { name, whole: span(start, end), head, body: source.inside(open) });
        if !source.is(end, ",") {
            return Ok(With { span: span(statement.start, end), recursive, ctes });
        }
        start = end + 1;
    }
}
