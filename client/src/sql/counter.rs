//! Whether an UPDATE only moves counters, so that it may share its rows.

use sqlparser::ast::{BinaryOperator, Expr};

use super::{
    expr::{self, CLOCK},
    routine::mentions,
    tokens::{Source, Span},
    write::{Assignment, Verb, Write},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Falling,
    Rising,
}

#[derive(Debug, Default)]
pub(crate) struct CounterUse {
    /// The counters set to themselves plus or minus an amount.
    pub moved: Vec<String>,
    /// The columns set to the current time beside them.
    pub stamps: Vec<String>,
    /// The one direction in which a counter may move and still share, where the filter bounds it.
    pub bounds: Vec<(String, Direction)>,
    pub may_share: bool,
}

pub(crate) fn counter_use(source: &Source, write: &Write, is_counter: &dyn Fn(&str) -> bool) -> CounterUse {
    let counters = |span: Span| mentions(source, span).filter(|name| is_counter(name)).collect::<Vec<_>>();
    let same = |a: &str, b: &str| source.flavor.same_name(a, b);
    let mut usage = CounterUse { may_share: write.tables.len() == 1, ..CounterUse::default() };
    if write.verb != Verb::Update {
        return CounterUse::default();
    }
    for assignment in &write.assignments {
        let column = assignment.columns.first().map_or("", |one| &one.column);
        let adds = matches!(&counters(assignment.value)[..], [only] if same(only, column))
            && expr::parse(source, assignment.value).is_some_and(|value| sign(&value, column) == Some(true));
        if assignment.simple && adds && write.tables.len() == 1 {
            usage.moved.push(column.into());
        } else if assignment.simple && is_time(source, assignment) {
            usage.stamps.push(column.into());
        } else {
            usage.may_share = false;
        }
    }
    for term in source.conjuncts(write.filter) {
        match &counters(term)[..] {
            [] => {}
            [only] if usage.moved.iter().any(|moved| same(moved, only)) => {
                let direction = expr::parse(source, term).and_then(|term| bound(&term, only));
                usage.may_share &= direction.is_some();
                usage.bounds.extend(direction.map(|direction| (only.clone(), direction)));
            }
            _ => usage.may_share = false,
        }
    }
    let reads = |span: Span| {
        let whole_row = |at: usize| source.name(at).is_some_and(|name| same(&name, &write.target().alias));
        !counters(span).is_empty()
            || span.all().any(|at| source.is(at, "*") || (whole_row(at) && !source.is(at + 1, ".")))
    };
    let elsewhere = [write.with.span, write.tail, write.returning.unwrap_or_default()].into_iter().any(reads);
    usage.may_share &= !elsewhere && write.cte.is_none() && !usage.moved.is_empty();
    usage
}

fn is_time(source: &Source, assignment: &Assignment) -> bool {
    let value = assignment.value;
    let sqlite_call = source.is_any(value.start, &["datetime", "unixepoch"]) && source.has(value, &["'now'"]);
    (source.is_any(value.start, CLOCK) || sqlite_call)
        && (value.len() == 1 || source.next(value.start + 1) == value.end)
}

/// Whether the column is a term that is added (true) or subtracted (false) in this sum.
fn sign(sum: &Expr, column: &str) -> Option<bool> {
    match sum {
        Expr::Identifier(name) => name.value.eq_ignore_ascii_case(column).then_some(true),
        Expr::CompoundIdentifier(path) => path.last()?.value.eq_ignore_ascii_case(column).then_some(true),
        Expr::Nested(inner) => sign(inner, column),
        Expr::BinaryOp { left, op: BinaryOperator::Plus, right } => {
            sign(left, column).or(sign(right, column))
        }
        Expr::BinaryOp { left, op: BinaryOperator::Minus, right } => {
            sign(left, column).or(sign(right, column).map(|added| !added))
        }
        _ => None,
    }
}

/// A lower bound guards a fall, and an upper bound a rise.
fn bound(term: &Expr, column: &str) -> Option<Direction> {
    let Expr::BinaryOp { left, op, right } = term else { return None };
    let left_is_greater = match op {
        BinaryOperator::Gt | BinaryOperator::GtEq => true,
        BinaryOperator::Lt | BinaryOperator::LtEq => false,
        _ => return None,
    };
    let raises_left = sign(left, column).or(sign(right, column).map(|added| !added))?;
    Some(if raises_left == left_is_greater { Direction::Falling } else { Direction::Rising })
}
