//! The names in a piece of SQL that may run user-defined code.

use std::collections::HashSet;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    from::{FromItem, Origin, from_items},
    tokens::{Flavor, Kind, Source, Span, span},
};

/// Words before a bracket that call nothing. A look at the catalog would change what FOUND_ROWS() answers.
#[rustfmt::skip]
const NOT_CALLS: &[&str] = &[
    "all", "and", "any", "array", "as", "between", "by", "case", "cast", "coalesce", "conflict", "distinct", "else",
    "elseif", "elsif", "exists", "filter", "found_rows", "from", "if", "in", "index", "join", "lateral", "limit",
    "materialized", "not", "nullif", "on", "or", "over", "partition", "return", "returning", "row", "select", "set",
    "then", "union", "using", "value", "values", "when", "where",
];

/// The operators that words such as IN, BETWEEN and LIKE stand for.
const UNWRITTEN_OPERATORS: &[&str] =
    &["=", "<>", "<", "<=", ">", ">=", "~", "!~", "~~", "!~~", "~~*", "!~~*"];

/// How a name may come to run code. All but the first are PostgreSQL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum By {
    /// As a function, or as a table that is a view or has a policy.
    Name,
    /// As `row.name`, which is a column or a function of the row.
    Attribute,
    Operator,
    /// Any word may be a type, whose constraints call functions.
    Type,
    /// It has no name.
    ExplicitCast,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Call {
    pub by: By,
    pub schema: Option<String>,
    pub name: String,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Calls {
    pub list: Vec<Call>,
    /// The same for texts that differ only in their constants and the lengths of their lists.
    /// Another form may pick another overload.
    pub form: u64,
}

impl Calls {
    pub fn within(source: &Source, text: Span) -> Self {
        let items: Vec<_> = text.all().flat_map(|at| relations(source, at, text.end)).collect();
        let tables = items.iter().filter_map(FromItem::name);
        let mut found: HashSet<_> = tables
            .map(|name| Call { by: By::Name, schema: name.schema.clone(), name: name.table.clone() })
            .collect();
        found.extend(text.all().filter_map(|at| function(source, at)));
        // No query may come before a SET TRANSACTION.
        let only_sets =
            source.is_any(text.start, &["set", "reset", "show", "lock"]) && !source.has(text, &["select"]);
        if source.flavor == Flavor::Postgres && !only_sets && !text.is_empty() {
            found.extend(indirect(source, text, &items).map(|(by, name)| Call { by, schema: None, name }));
        }
        let mut list: Vec<_> = found.into_iter().collect();
        list.sort();
        Self { form: if list.is_empty() { 0 } else { form(source, text) }, list }
    }

    pub fn add(&mut self, other: Self) {
        self.form = xxh3_64_with_seed(&other.form.to_le_bytes(), self.form);
        self.list.extend(other.list);
    }
}

/// The FROM list that starts at this token.
fn relations(source: &Source, at: usize, end: usize) -> Vec<FromItem> {
    if !source.is_any(at, &["from", "using", "table"]) || source.flavor == Flavor::Sqlite {
        return Vec::new();
    }
    let ends = [")", ";", "from", "where", "group", "order", "limit", "union", "returning", "set"];
    from_items(source, span(at + 1, source.find(span(at + 1, end), &ends)))
}

/// The function that this token calls.
pub(crate) fn function(source: &Source, at: usize) -> Option<Call> {
    source.is(at + 1, "(").then_some(())?;
    let qualified = source.is(at.wrapping_sub(1), ".");
    let before = at.wrapping_sub(if qualified { 3 } else { 1 });
    let names_a_table = source.is_any(before, &["into", "as", "with", "recursive", "::"]);
    let name = source.name(at).filter(|_| !names_a_table && !source.is_any(at, NOT_CALLS))?;
    Some(Call { by: By::Name, schema: source.name(at.wrapping_sub(2)).filter(|_| qualified), name })
}

fn indirect(source: &Source, text: Span, items: &[FromItem]) -> impl Iterator<Item = (By, String)> {
    // What precedes the dot need not be a row, if it is in brackets or a function's result.
    let scalars: HashSet<_> =
        items.iter().filter(|item| item.origin == Origin::Function).map(|item| &item.alias).collect();
    let written = move |at: usize| {
        let token = source.token(at);
        if token == "::" || source.is(at, "cast") {
            return Some((By::ExplicitCast, String::new()));
        }
        let Some(name) = source.name(at) else {
            return token
                .chars()
                .all(|c| "+-*/<>=~!@#%^&|`?".contains(c))
                .then(|| (By::Operator, token.into()));
        };
        let owner = at.wrapping_sub(2);
        let by = match source.is(at.wrapping_sub(1), ".") {
            true if source.name(owner).is_none_or(|owner| scalars.contains(&owner)) => By::Name,
            true => By::Attribute,
            false => By::Type,
        };
        Some((by, name))
    };
    let unwritten = UNWRITTEN_OPERATORS.iter().map(|name| (By::Operator, (*name).into()));
    text.all().filter_map(written).chain(unwritten)
}

/// A hash of the set of all runs of three tokens.
fn form(source: &Source, text: Span) -> u64 {
    let hash = |at: usize| {
        let token = source.token(at);
        xxh3_64(match source.kind(at) {
            Kind::Text => b"'",
            Kind::Placeholder => b"?",
            Kind::Other if token.starts_with(|c: char| c.is_ascii_digit()) => {
                if token.contains('.') {
                    b"0.0"
                } else {
                    b"0"
                }
            }
            _ => token.as_bytes(),
        })
    };
    let tokens: Vec<_> = [0, 0].into_iter().chain(text.all().map(hash)).collect();
    let mix = |run: &[u64]| run.iter().fold(0, |seed, token| xxh3_64_with_seed(&token.to_le_bytes(), seed));
    tokens.windows(3).map(mix).collect::<HashSet<_>>().into_iter().fold(0, u64::wrapping_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(text: &str) -> Calls {
        let source = Source::read(Flavor::Postgres, text).unwrap();
        Calls::within(&source, source.whole())
    }

    #[test]
    fn constants_and_the_lengths_of_lists_leave_the_form_alone() {
        let form = calls("select lower('a') from t where id in (1, 2)").form;
        assert_eq!(form, calls("select lower('b') from t where id in (3, 4)").form);
        assert_ne!(form, calls("select lower(1) from t where id in (1, 2)").form);
        assert_eq!(calls("select id in ($1, $2, $3)").form, calls("select id in ($1, $2, $3, $4, $5)").form);
    }

    #[test]
    fn a_setting_calls_nothing() {
        assert_eq!(calls("set local work_mem = '8MB'").list, []);
    }
}
