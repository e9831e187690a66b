//! Which columns and expressions a filter pins to given values.

use super::{
    expr::{ColumnRef, Depends},
    from::{FromItem, Origin},
    routine::mentions,
    tokens::{Kind, Source, Span, span},
};

/// The words that go on with a type's name.
const TYPE_ENDINGS: &[&str] = &["varying", "precision", "with", "without", "time", "zone"];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Subject {
    Column(ColumnRef),
    /// Its [`Source::gist`].
    Expression(String),
}

/// What gives a pin its rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Over {
    /// They are listed.
    Nothing,
    /// The one value is an array of them, as in `id = ANY($1)`.
    Array,
    /// The one value is a query that reads no table.
    Query,
    /// The one row is evaluated over this item of FROM, which reads no table.
    Item(Span),
}

/// A term such as `id = $1`, `lower(email) IN ($1, $2)` or `(a, b) IN ((1, 2), (3, 4))`.
#[derive(Clone, Debug)]
pub(crate) struct Pin {
    pub term: Span,
    pub over: Over,
    /// It may match NULL, which any number of rows can hold.
    pub nullable: bool,
    pub subjects: Vec<Subject>,
    pub rows: Vec<Vec<Span>>,
}

impl Source {
    /// An expression without what a catalog adds to it or takes from it: brackets, casts, quotes and qualifiers.
    pub fn gist(&self, expression: Span) -> String {
        let (mut gist, mut at) = (String::new(), expression.start);
        while at < expression.end {
            if self.is(at, "::") {
                at = self.skip(self.path(at + 1).1, TYPE_ENDINGS);
                at = if self.is(at, "(") { self.next(at) } else { at };
                continue;
            }
            let introduces = self.token(at).starts_with('_') && matches!(self.kind(at + 1), Kind::Text);
            if !(introduces || self.is_any(at, &["(", ")", "."]) || self.is(at + 1, ".")) {
                gist += &self.name(at).map_or_else(|| self.token(at).into(), |name| name.to_lowercase());
                gist.push(' ');
            }
            at += 1;
        }
        gist
    }
}

/// The pins in a filter and in the ON clauses of these FROM lists, which have these items.
pub(super) fn pins(source: &Source, lists: &[Span], items: &[FromItem], filter: Span) -> Vec<Pin> {
    let condition = |list: Span, on: usize| {
        let ends = |at: &usize| {
            let joins = source.is_any(*at, &["left", "right"]) && !source.is(at + 1, "(");
            joins
                || source
                    .is_any(*at, &[",", "on", "join", "inner", "cross", "full", "natural", "straight_join"])
        };
        span(on + 1, source.top(span(on + 1, list.end)).find(ends).unwrap_or(list.end))
    };
    let conditions = lists.iter().flat_map(|list| {
        source.top(*list).filter(|at| source.is(*at, "on")).map(move |on| condition(*list, on))
    });
    let terms: Vec<_> = conditions.chain([filter]).flat_map(|one| source.conjuncts(one)).collect();
    let read = |term: &Span| match source.split(*term, "or")[..] {
        [_] => comparison(source, *term),
        ref alternatives => any_of(source, *term, alternatives),
    };
    let mut pins: Vec<_> = terms.iter().filter_map(read).collect();
    if items.len() < 2 {
        return pins;
    }
    let sides = |term: &Span| match source.split(*term, "=")[..] {
        [left, right] => Some([(*term, left, right), (*term, right, left)]),
        _ => None,
    };
    let equal = terms.iter().filter_map(sides).flatten();
    let equal: Vec<_> =
        equal.filter_map(|(term, one, other)| Some((term, source.column(one)?, other))).collect();
    // A column that equals a pinned one is pinned too.
    let alike = |(_, column, other): &(Span, ColumnRef, Span)| {
        let other = [Subject::Column(source.column(*other)?)];
        let pin = pins.iter().find(|pin| pin.subjects == other)?;
        Some(Pin { subjects: vec![Subject::Column(column.clone())], ..pin.clone() })
    };
    let alike: Vec<_> = equal.iter().filter_map(alike).collect();
    pins.extend(alike);
    pins.extend(items.iter().filter_map(|item| joined_list(source, item, &equal)));
    // MySQL's placeholders must stay in order.
    pins.sort_by_key(|pin| if let Over::Item(item) = pin.over { item.start } else { pin.term.start });
    pins
}

/// The columns that equal those of a list of rows, such as `unnest($1, $2)` or VALUES.
fn joined_list(source: &Source, item: &FromItem, equal: &[(Span, ColumnRef, Span)]) -> Option<Pin> {
    (!matches!(item.origin, Origin::Table(_)) && reads_no_table(source, item.span)).then_some(())?;
    let is_own = |column: &ColumnRef| match &column.table {
        Some(table) => source.flavor.same_name(table, &item.alias),
        None => mentions(source, item.span).any(|name| source.flavor.same_name(&name, &column.column)),
    };
    let equal: Vec<_> =
        equal.iter().filter(|(.., other)| source.column(*other).is_some_and(|it| is_own(&it))).collect();
    Some(Pin {
        term: equal.first()?.0,
        over: Over::Item(item.span),
        nullable: false,
        subjects: equal.iter().map(|(_, column, _)| Subject::Column(column.clone())).collect(),
        rows: vec![equal.iter().map(|(.., other)| *other).collect()],
    })
}

/// Whether it gives the same rows whenever it is run, by itself.
fn reads_no_table(source: &Source, within: Span) -> bool {
    let names_table =
        |at: usize| source.is_any(at, &["from", "join", "table"]) && !source.is(source.path(at + 1).1, "(");
    let lateral = source.is(within.start.wrapping_sub(1), "lateral")
        || (!source.starts_query(within.start) && source.has(within, &["."]));
    !within.all().any(names_table) && !lateral && !source.is_random(within)
}

fn comparison(source: &Source, term: Span) -> Option<Pin> {
    let tuple = |side: Span| source.split(source.unwrapped(side), ",");
    let pin = |subjects: Span, rows: Vec<Span>| {
        let (subjects, rows): (_, Vec<_>) = (tuple(subjects), rows.into_iter().map(tuple).collect());
        let constant =
            |value: &Span| !source.starts_query(value.start) && source.depends(*value) == Depends::Nothing;
        let fits = rows.iter().all(|row| row.len() == subjects.len() && row.iter().all(constant));
        let subject = |one: Span| {
            source.column(one).map_or_else(|| Subject::Expression(source.gist(one)), Subject::Column)
        };
        (fits && !rows.is_empty()).then(|| Pin {
            term,
            over: Over::Nothing,
            nullable: false,
            subjects: subjects.into_iter().map(subject).collect(),
            rows,
        })
    };
    let operator = source.find(term, &["=", "==", "in", "<=>", "is"]);
    let distinct = source.is(operator + 1, "not") && source.is(operator + 2, "distinct");
    let (left, right) = (span(term.start, operator), span(operator + if distinct { 4 } else { 1 }, term.end));
    let binds_first = source.find(left, &["between", "like"]) < left.end;
    if right.is_empty()
        || binds_first
        || source.find(right, &["=", "is", "in", "<>", "!=", "<", ">", "collate"]) < right.end
    {
        None
    } else if source.is_any(operator, &["<=>", "is"]) {
        let compares =
            distinct || source.is(operator, "<=>") || (right.len() == 1 && source.is(right.start, "null"));
        compares.then(|| pin(left, vec![right]))?.map(|pin| Pin { nullable: true, ..pin })
    } else if source.is(operator, "in") {
        (source.is(right.start, "(") && source.next(right.start) == right.end).then_some(())?;
        let list = source.inside(right.start);
        if source.starts_query(list.start) {
            let subjects = vec![Subject::Column(source.column(left)?)];
            let pin = Pin { term, over: Over::Query, nullable: false, subjects, rows: vec![vec![list]] };
            return reads_no_table(source, list).then_some(pin);
        }
        pin(left, source.split(list, ","))
    } else if source.is_any(right.start, &["any", "some"]) && source.next(right.start + 1) == right.end {
        pin(left, vec![source.inside(right.start + 1)]).map(|pin| Pin { over: Over::Array, ..pin })
    } else {
        pin(left, vec![right]).or_else(|| pin(right, vec![left]))
    }
}

/// Alternatives are a list of values for whatever all of them pin.
fn any_of(source: &Source, term: Span, alternatives: &[Span]) -> Option<Pin> {
    let values = |alternative: &Span| {
        let pins = source.conjuncts(*alternative).into_iter().filter_map(|term| comparison(source, term));
        pins.filter(|pin| pin.rows.len() == 1 && pin.over == Over::Nothing && !pin.nullable)
            .flat_map(|mut pin| pin.subjects.into_iter().zip(pin.rows.remove(0)))
            .collect::<Vec<_>>()
    };
    let all: Vec<_> = alternatives.iter().map(values).collect();
    let value = |pinned: &[(Subject, Span)], subject: &Subject| {
        pinned.iter().find(|(own, _)| own == subject).map(|(_, value)| *value)
    };
    let subjects = all.first()?.iter().map(|(subject, _)| subject.clone());
    let subjects: Vec<_> = subjects.filter(|one| all.iter().all(|own| value(own, one).is_some())).collect();
    let rows = all.iter().map(|own| subjects.iter().filter_map(|one| value(own, one)).collect()).collect();
    (!subjects.is_empty()).then_some(Pin { term, over: Over::Nothing, nullable: false, subjects, rows })
}
