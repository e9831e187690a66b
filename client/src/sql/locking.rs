//! The clauses of a SELECT that locks rows.

use super::{
    expr::{self, Pin},
    from::{self, FromItem},
    tokens::{Source, Span, span},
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

#[derive(Debug)]
pub(crate) struct LockingSelect {
    /// The entries of the statement's WITH list that it can see.
    pub with: Span,
    pub list: Span,
    pub from: Span,
    /// Where there is no WHERE, empty and at the place for one.
    pub filter: Span,
    /// From the filter's end up to the locking clause.
    pub tail: Span,
    pub clause: Span,
    /// Those that it locks.
    pub tables: Vec<FromItem>,
    pub table_count: usize,
    pub pins: Vec<Pin>,
    /// Its result has other rows than those that it locks.
    pub groups: bool,
    /// It is in brackets, and may read the query around it.
    pub nested: bool,
    pub shared: bool,
    pub nowait: bool,
    pub skip_locked: bool,
}

fn opens_clause(source: &Source, at: usize) -> bool {
    (source.is(at, "for") && source.is_any(at + 1, &["update", "share"]))
        || (source.is(at, "for")
            && source.is_any(at + 1, &["no", "key"])
            && source.is_any(at + 2, &["key", "share"]))
        || (source.is(at, "lock") && source.is(at + 1, "in") && source.is(at + 2, "share"))
}

/// Every SELECT in the statement that has a locking clause.
pub(super) fn find(source: &Source, statement: Span) -> Result<Vec<LockingSelect>, String> {
    if !statement.all().any(|at| opens_clause(source, at)) {
        return Ok(Vec::new());
    }
    let with = from::with(source, statement)?;
    let brackets = statement.all().filter(|at| source.is(*at, "(")).map(|at| source.inside(at));
    let mut found = Vec::new();
    for level in std::iter::once(statement).chain(brackets) {
        let (mut select, mut done) = (None, false);
        for at in source.top(level) {
            if source.is(at, "select") {
                (select, done) = (Some(at), false);
            } else if opens_clause(source, at) && !std::mem::replace(&mut done, true) {
                let select = select
                    .ok_or("its locking clause stands apart from its SELECT; put it inside the brackets")?;
                let end = source
                    .find(span(at, level.end), &["union", "except", "intersect", "into", "on", "returning"]);
                let visible = with.ctes.iter().take_while(|cte| cte.whole.end <= select);
                let mut read = read(source, span(select, at), span(at, end));
                // An entry that writes must not be run for the keys' sake.
                let reads = visible
                    .clone()
                    .take_while(|cte| !source.has(cte.body, &["insert", "delete", "merge", "set"]));
                read.with = span(statement.start, reads.last().map_or(0, |cte| cte.whole.end));
                let is_cte = |item: &FromItem| {
                    item.name().is_some_and(|name| {
                        name.schema.is_none() && visible.clone().any(|cte| cte.name == name.table)
                    })
                };
                read.tables.retain(|item| !is_cte(item));
                found.push(read);
            }
        }
    }
    Ok(found)
}

fn read(source: &Source, select: Span, clause: Span) -> LockingSelect {
    let keyword = source.find(select, &["from"]);
    let list = span(select.start + 1, source.find(select, &["from", "into"]));
    let rest = span((keyword + 1).min(select.end), select.end);
    let ending = ["group", "having", "window", "order", "limit", "offset", "fetch", "into"];
    // MySQL lets a column be named `offset`.
    let ending = ending.into_iter().filter(|word| *word != "offset" || source.flavor != super::Flavor::MySql);
    let tail = span(source.find(rest, &ending.collect::<Vec<_>>()), source.find(rest, &["into"]));
    let from = span(rest.start, source.find(span(rest.start, tail.start), &["where"]));
    let filter = span((from.end + 1).min(tail.start), tail.start);
    let mut tables = from::from_items(source, from);
    let table_count = tables.len();
    let clauses = clause.all().filter(|at| opens_clause(source, *at)).count();
    if clause.all().filter(|at| source.is(*at, "of")).count() == clauses {
        let named: Vec<_> = clause.all().filter_map(|at| source.name(at)).collect();
        tables.retain(|item| named.iter().any(|name| source.flavor.same_name(name, &item.alias)));
    }
    let aggregates = |at: usize| source.is_any(at, AGGREGATES) && source.is(at + 1, "(");
    let aggregated = source.flavor == super::Flavor::MySql && list.all().any(aggregates);
    LockingSelect {
        with: Span::default(),
        list,
        from,
        filter,
        tail,
        clause,
        tables,
        table_count,
        pins: expr::pins(source, filter),
        groups: aggregated
            || source.is(list.start, "distinct")
            || source.is_any(tail.start, &["group", "having"]),
        nested: source.is(select.start.wrapping_sub(1), "("),
        shared: !source.has(clause, &["update"]),
        nowait: source.has(clause, &["nowait"]),
        skip_locked: source.has(clause, &["skip"]),
    }
}
