//! What an expression depends on, and the terms of a filter.

use std::ops::ControlFlow;

use sqlparser::{
    ast::{Expr, Query, Visit, Visitor},
    parser::Parser,
    tokenizer::Token,
};

use super::tokens::{Kind, Source, Span, span};

/// A longer expression is not parsed: a long chain of operators makes a tree too deep to drop.
const MAX_PARSED_TOKENS: usize = 400;

const RANDOM: &[&str] = &[
    "rand",
    "random",
    "random_bytes",
    "randomblob",
    "random_normal",
    "uuid",
    "uuid_short",
    "sys_guid",
    "uuid_v4",
    "uuid_v7",
    "uuidv4",
    "uuidv7",
    "gen_random_uuid",
    "gen_random_bytes",
    "uuid_generate_v1",
    "uuid_generate_v1mc",
    "uuid_generate_v4",
    "nextval",
    "setval",
];

pub(crate) const CLOCK: &[&str] = &[
    "now",
    "current_timestamp",
    "current_date",
    "current_time",
    "localtime",
    "localtimestamp",
    "sysdate",
    "curdate",
    "curtime",
    "utc_timestamp",
    "utc_date",
    "utc_time",
    "unix_timestamp",
    "clock_timestamp",
    "statement_timestamp",
    "transaction_timestamp",
    "'now'",
];

/// From the most predictable to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Depends {
    Nothing,
    /// On a subquery, or on something that was not understood.
    OnTables,
    /// Evaluating it again may give another value.
    OnChance,
    OnTheRow,
}

pub(super) fn parse(source: &Source, span: Span) -> Option<Expr> {
    if span.len() > MAX_PARSED_TOKENS {
        return None;
    }
    let mut parser = Parser::new(source.flavor.grammar()).try_with_sql(source.text(span)).ok()?;
    parser.parse_expr().ok().filter(|_| parser.peek_token().token == Token::EOF)
}

impl Source {
    pub fn depends(&self, span: Span) -> Depends {
        if span.len() == 1 && !matches!(self.kind(span.start), Kind::Word | Kind::Quoted(_)) {
            return Depends::Nothing;
        }
        let mut found = Dependence { depends: Depends::Nothing, depth: 0 };
        match parse(self, span) {
            Some(expr) => drop(expr.visit(&mut found)),
            None => found.depends = Depends::OnTables,
        }
        if self.is_random(span) || self.has(span, CLOCK) {
            found.depends = found.depends.max(Depends::OnChance);
        }
        found.depends
    }

    pub fn is_random(&self, span: Span) -> bool {
        span.all().any(|at| {
            let called =
                self.is(at + 1, "(") && RANDOM.iter().any(|name| self.token(at).eq_ignore_ascii_case(name));
            called || self.is(at, ":=") || (self.is(at, "next") && self.is(at + 1, "value"))
        })
    }

    /// The terms that AND joins at the top, or the whole if OR binds more loosely there.
    pub fn conjuncts(&self, filter: Span) -> Vec<Span> {
        let filter = self.unwrapped(filter);
        let (mut terms, mut start, mut cases, mut between) = (Vec::new(), filter.start, 0, false);
        for at in self.top(filter) {
            cases += i32::from(self.is(at, "case")) - i32::from(cases > 0 && self.is(at, "end"));
            if cases > 0 {
                continue;
            }
            if self.is_any(at, &["or", "xor", "select"]) {
                return vec![filter];
            }
            between |= self.is(at, "between");
            if self.is(at, "and") && !std::mem::take(&mut between) {
                terms.push(span(std::mem::replace(&mut start, at + 1), at));
            }
        }
        if terms.is_empty() {
            return if filter.is_empty() { terms } else { vec![filter] };
        }
        terms.push(span(start, filter.end));
        terms.into_iter().flat_map(|term| self.conjuncts(term)).collect()
    }

    /// The column that the span is, and nothing else.
    pub fn column(&self, span: Span) -> Option<ColumnRef> {
        self.name(span.start)?;
        let (mut path, end) = self.path(span.start);
        (end == span.end).then(|| Some(ColumnRef { column: path.pop()?, table: path.pop() }))?
    }
}

struct Dependence {
    depends: Depends,
    depth: usize,
}

impl Visitor for Dependence {
    type Break = ();

    fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.depth += 1;
        self.depends = self.depends.max(Depends::OnTables);
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        let variable = matches!(expr, Expr::Identifier(name) if name.value.starts_with('@'));
        if self.depth == 0 && !variable && matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_)) {
            self.depends = Depends::OnTheRow;
        }
        ControlFlow::Continue(())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ColumnRef {
    pub table: Option<String>,
    pub column: String,
}
