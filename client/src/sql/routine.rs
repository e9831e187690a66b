//! What a trigger's or a function's body may do, judged from its words. In doubt, it writes.

use super::tokens::{Flavor, Kind, Source, Span, span};

const WRITES: &[&str] = &[
    "insert", "update", "delete", "merge", "replace", "truncate", "execute", "call", "create", "alter",
    "drop", "copy", "refresh", "grant", "revoke", "commit", "rollback", "prepare", "import", "outfile",
    "dumpfile",
];

/// Words before a bracket that call nothing.
const NOT_CALLS: &[&str] = &[
    "all",
    "and",
    "any",
    "array",
    "as",
    "between",
    "by",
    "case",
    "cast",
    "coalesce",
    "conflict",
    "distinct",
    "else",
    "elseif",
    "elsif",
    "exists",
    "filter",
    "from",
    "if",
    "in",
    "index",
    "join",
    "lateral",
    "limit",
    "materialized",
    "not",
    "nullif",
    "on",
    "or",
    "over",
    "partition",
    "return",
    "returning",
    "row",
    "select",
    "set",
    "then",
    "union",
    "using",
    "value",
    "values",
    "when",
    "where",
];

const USUAL_OPERATORS: &[&str] = &["=", "<", ">", "<=", ">=", "<>", "!=", "+", "-", "*", "/", "%", "||"];

#[derive(Debug, Default)]
pub(crate) struct Body {
    /// Why running it again, or not undoing it, is unsafe.
    pub harm: Option<&'static str>,
    /// It may end the statement with an error, or drop the row.
    pub rejects: bool,
    /// The columns of its own row that it sets.
    pub stamps: Vec<String>,
    pub calls: Vec<Call>,
}

/// The name of something that may run user-defined code: a function, a view or an operator.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Call {
    pub schema: Option<String>,
    pub name: String,
}

/// The tables in the FROM list that starts at this token, any of which may be a view that calls functions.
fn relations(source: &Source, at: usize, end: usize) -> Vec<Call> {
    if !source.is_any(at, &["from", "using", "table"]) || source.flavor == Flavor::Sqlite {
        return Vec::new();
    }
    let ends = [")", ";", "from", "where", "group", "order", "limit", "union", "returning", "set"];
    let list = span(at + 1, source.find(span(at + 1, end), &ends));
    let items = super::from::from_items(source, list);
    items
        .iter()
        .filter_map(|item| item.name())
        .map(|name| Call { schema: name.schema.clone(), name: name.table.clone() })
        .collect()
}

pub(crate) fn calls(source: &Source, within: Span) -> Vec<Call> {
    let call = |at: usize| {
        let qualified = source.is(at.wrapping_sub(1), ".");
        let before = at.wrapping_sub(if qualified { 3 } else { 1 });
        let names_a_table = source.is_any(before, &["into", "as", "with", "recursive", "::"]);
        let name = source.name(at).filter(|_| !names_a_table && !source.is_any(at, NOT_CALLS))?;
        Some(Call { schema: source.name(at.wrapping_sub(2)).filter(|_| qualified), name })
    };
    let mut calls: Vec<_> = within.all().filter(|at| source.is(at + 1, "(")).filter_map(call).collect();
    calls.extend(within.all().flat_map(|at| relations(source, at, within.end)));
    let operators = within.all().map(|at| source.token(at)).filter(|_| source.flavor == Flavor::Postgres);
    let unusual = |token: &&str| {
        token.chars().all(|c| "+-*/<>=~!@#%^&|`?".contains(c)) && !USUAL_OPERATORS.contains(token)
    };
    calls.extend(operators.filter(unusual).map(|name| Call { schema: None, name: name.into() }));
    calls.sort();
    calls.dedup();
    calls
}

/// NEW, and the variables that it is copied to.
fn row_names(source: &Source, text: Span) -> Vec<String> {
    let copies = text.all().filter(|at| {
        source.is_any(at + 1, &[":=", "="]) && source.is(at + 2, "new") && source.is(at + 3, ";")
    });
    copies.filter_map(|at| source.name(at)).chain(["new".into()]).collect()
}

impl Body {
    pub fn harmful(harm: &'static str) -> Self {
        Self { harm: Some(harm), ..Self::default() }
    }

    /// `before_row` is for a trigger that may drop the row, or return another.
    pub fn read(flavor: Flavor, text: &str, before_row: bool) -> Self {
        let Ok(source) = Source::read(flavor, text) else { return Self::harmful("can't be read") };
        let mut body = Self::within(&source, source.whole());
        let names = row_names(&source, source.whole());
        let drops_row = |at| {
            let returned = source.skip(at + 1, &["("]);
            let is_row = source.name(returned).is_some_and(|name| names.contains(&name));
            source.is(at, "return") && !is_row && !source.is_any(returned, &["old", "coalesce", "case"])
        };
        body.rejects |= before_row && source.whole().all().any(drops_row);
        body
    }

    pub fn within(source: &Source, text: Span) -> Self {
        let mut body = Self { calls: calls(source, text), ..Self::default() };
        let (mut in_set, mut in_into) = (false, false);
        let names = row_names(source, text);
        let is_row = |at: usize| source.name(at).is_some_and(|name| names.contains(&name.to_lowercase()));
        for at in text.all() {
            let before = at.wrapping_sub(1);
            let innocent = source.is_any(before, &["for", "key"]) || source.is(at + 1, "(");
            if source.is_any(at, WRITES) && (!innocent || source.is_any(at, &["execute", "copy"])) {
                body.harm = Some("writes rows");
            }
            body.rejects |= source.is_any(at, &["signal", "resignal", "assert"])
                || (source.is(at, "raise")
                    && !source.is_any(at + 1, &["notice", "debug", "log", "info", "warning"]));
            in_set = source.is(at, "set") || (in_set && !source.is(at, ";"));
            in_into = source.is(at, "into") || (in_into && !source.is_any(at, &[";", "from"]));
            if !is_row(at) {
                continue;
            }
            let opens = source.is_any(before, &[";", "begin", "then", "else", "loop", "set"])
                || (in_set && source.is(before, ","));
            let (path, end) = source.path(at);
            if in_into || (opens && source.is_any(end, &["=", ":=", "["])) {
                match path.get(1) {
                    Some(column) => body.stamps.push(column.clone()),
                    None if is_row(end + 1) && source.is(end + 2, ";") => {}
                    None => body.harm = Some("replaces its whole row"),
                }
            }
        }
        body
    }

    /// SQLite's triggers stamp a row with `UPDATE own_table SET .. WHERE key = NEW.key`.
    pub fn of_sqlite_trigger(source: &Source, text: Span, table: &str, keys: &[Vec<String>]) -> Self {
        let mut body = Self::default();
        let same = |a: &str, b: &str| Flavor::Sqlite.same_name(a, b);
        for statement in source.split(text, ";") {
            let is_update = source.is(statement.start, "update");
            let update = is_update.then(|| super::Write::parse(source, statement, None).ok()).flatten();
            let Some(update) = update.filter(|update| same(&update.target().alias, table)) else {
                let other = Self::within(source, statement);
                body.harm = body.harm.or(other.harm);
                body.rejects |= other.rejects;
                continue;
            };
            let own_value = |term: Span| {
                let equals = source.find(term, &["=", "==", "is"]);
                let (a, b) =
                    (source.column(span(term.start, equals))?, source.column(span(equals + 1, term.end))?);
                let of_row = |table: &Option<String>| table.iter().any(|t| same(t, "new") || same(t, "old"));
                (same(&a.column, &b.column) && of_row(&a.table) != of_row(&b.table)).then_some(a.column)
            };
            let matched: Vec<_> = source.conjuncts(update.filter).into_iter().filter_map(own_value).collect();
            if !keys.iter().any(|key| key.iter().all(|column| matched.iter().any(|one| same(one, column)))) {
                body.harm = Some("writes rows");
            }
            body.stamps
                .extend(update.assignments.into_iter().flat_map(|one| one.columns).map(|one| one.column));
        }
        body
    }
}

/// The names in an expression, some of which are columns.
pub(crate) fn mentions(source: &Source, within: Span) -> impl Iterator<Item = String> {
    let named = |at: &usize| matches!(source.kind(*at), Kind::Word | Kind::Quoted(_));
    within.all().filter(named).filter_map(|at| source.name(at))
}
