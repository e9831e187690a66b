//! The clauses of one SELECT.

use super::{
    from::{self, FromItem},
    pins::{self, Pin},
    tokens::{Flavor, Source, Span, span},
};

const AGGREGATES: &[&str] = &[
    "count",
    "sum",
    "avg",
    "min",
    "max",
    "group_concat",
    "json_arrayagg",
    "json_objectagg",
    "bit_or",
    "bit_and",
];

pub(super) const SET_OPERATORS: &[&str] = &["union", "except", "intersect"];

#[derive(Clone, Debug)]
pub(crate) struct Select {
    pub list: Span,
    pub from: Span,
    /// Where there is no WHERE, empty and at the place for one.
    pub filter: Span,
    /// From the filter's end up to any locking clause.
    pub tail: Span,
    pub items: Vec<FromItem>,
    /// Its result has other rows than those that it reads.
    pub groups: bool,
}

impl Source {
    pub(super) fn opens_lock(&self, at: usize) -> bool {
        (self.is(at, "for") && self.is_any(at + 1, &["update", "share"]))
            || (self.is(at, "for")
                && self.is_any(at + 1, &["no", "key"])
                && self.is_any(at + 2, &["key", "share"]))
            || (self.is(at, "lock") && self.is(at + 1, "in") && self.is(at + 2, "share"))
    }
}

impl Select {
    /// The SELECT whose keyword starts the span. It may end before the span does.
    pub(super) fn read(source: &Source, within: Span) -> Self {
        let ends = |at: &usize| {
            let upserts = source.is(*at, "on") && source.is_any(at + 1, &["conflict", "duplicate"]);
            upserts
                || source.opens_lock(*at)
                || source.is_any(*at, SET_OPERATORS)
                || source.is(*at, "returning")
        };
        let select = span(within.start, source.top(within).find(ends).unwrap_or(within.end));
        let keyword = source.find(select, &["from"]);
        let list = span(select.start + 1, source.find(select, &["from", "into"]));
        let rest = span((keyword + 1).min(select.end), select.end);
        let ending = ["group", "having", "window", "order", "limit", "offset", "fetch", "into"];
        // MySQL lets a column be named `offset`.
        let ending = ending.into_iter().filter(|word| *word != "offset" || source.flavor != Flavor::MySql);
        let tail = span(source.find(rest, &ending.collect::<Vec<_>>()), source.find(rest, &["into"]));
        let from = span(rest.start, source.find(span(rest.start, tail.start), &["where"]));
        let filter = span((from.end + 1).min(tail.start), tail.start);
        let aggregates = |at: usize| source.is_any(at, AGGREGATES) && source.is(at + 1, "(");
        let groups = (source.flavor == Flavor::MySql && list.all().any(aggregates))
            || source.is(list.start, "distinct")
            || (!tail.is_empty() && source.is_any(tail.start, &["group", "having"]));
        Self { list, from, filter, tail, items: from::from_items(source, from), groups }
    }

    pub(super) fn pins(&self, source: &Source) -> Vec<Pin> {
        pins::pins(source, &[self.from], &self.items, self.filter)
    }

    /// The query in these brackets, if it is one SELECT.
    pub(super) fn inside(source: &Source, open: usize) -> Option<Self> {
        let query = source.unwrapped(source.inside(open));
        let start = from::with(source, query).ok()?.span.end;
        let single = source.is(start, "select") && source.find(query, SET_OPERATORS) == query.end;
        single.then(|| Self::read(source, span(start, query.end)))
    }
}
