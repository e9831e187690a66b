//! The SELECTs of a statement that lock rows, and where a query can see those rows' keys.

use super::{
    from::{self, Cte, FromItem, Name, Origin},
    pins::{Pin, Subject},
    routine::mentions,
    select::{SET_OPERATORS, Select},
    tokens::{Flavor, Source, Span, span},
    write::{VERBS, Write},
};

#[derive(Debug)]
pub(crate) struct LockingSelect {
    /// The WITH entries that it can see, and that can be run again.
    pub with: Vec<Span>,
    pub recursive: bool,
    /// The one that locks, or that joins the lateral subquery which does.
    pub select: Select,
    /// What follows that one's tail: its locking clause, if it has one.
    pub clause: Span,
    pub around: Option<Around>,
    pub tables: Vec<LockedTable>,
    /// It is in brackets, and may read the query around it.
    pub nested: bool,
    pub shared: bool,
    pub nowait: bool,
    pub skip_locked: bool,
}

/// The rows for each of which a correlated subquery may be run.
#[derive(Debug)]
pub(crate) struct Around {
    pub from: [Span; 2],
    pub terms: Vec<Span>,
}

#[derive(Debug)]
pub(crate) struct LockedTable {
    /// A subquery is one whose rows can't be traced to tables.
    pub item: FromItem,
    /// The SELECT in whose FROM it stands.
    pub home: Select,
    pub pins: Vec<Pin>,
    /// The ends of the select lists through which its key must be passed out, innermost first.
    pub exits: Vec<usize>,
    /// MySQL's locking clause does not reach into a subquery, so its home needs a copy.
    pub relock: Option<Span>,
    /// It is in such a subquery, and is joined to other tables: the statement itself leaves it unlocked.
    pub optional: bool,
}

impl LockedTable {
    pub fn name(&self) -> Option<&Name> {
        self.item.name()
    }
}

/// Every SELECT in the statement that has a locking clause.
pub(super) fn find(source: &Source, statement: Span) -> Result<Vec<LockingSelect>, String> {
    let mut found = Vec::new();
    if statement.all().any(|at| source.opens_lock(at)) {
        walk(source, &mut vec![statement], &mut found)?;
    }
    Ok(found)
}

/// `levels` has the statement and the insides of the brackets that lead to the one being read.
fn walk(source: &Source, levels: &mut Vec<Span>, found: &mut Vec<LockingSelect>) -> Result<(), String> {
    let level = levels[levels.len() - 1];
    let (mut select, mut bracket, mut done) = (None, None, false);
    for at in source.top(level) {
        if source.is(at, "select") || source.is_any(at, SET_OPERATORS) {
            (select, bracket, done) = (source.is(at, "select").then_some(at), None, false);
        } else if source.is(at, "(") {
            bracket = Some(at).filter(|at| source.starts_query(*at)).or(bracket);
            levels.push(source.inside(at));
            walk(source, levels, found)?;
            levels.pop();
        } else if source.opens_lock(at) && !std::mem::replace(&mut done, true) {
            let endings = [SET_OPERATORS, &["into", "on", "returning"]].concat();
            let lock = span(at, source.find(span(at, level.end), &endings));
            let (own, start) = match (select, bracket) {
                (Some(select), _) => (Some(Select::read(source, span(select, at))), at),
                (None, Some(open)) => (Select::inside(source, open), source.next(open)),
                (None, None) => (None, at),
            };
            let own = own.ok_or("its locking clause follows no single SELECT; give each SELECT its own")?;
            let inner =
                bracket.filter(|_| select.is_none()).map(|open| source.unwrapped(source.inside(open)));
            let scope = Scope { source, levels: &[&levels[..], inner.as_slice()].concat() };
            found.push(scope.locking(own, span(start, lock.end), lock));
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Scope<'a> {
    source: &'a Source,
    levels: &'a [Span],
}

impl Scope<'_> {
    fn locking(mut self, mut select: Select, mut clause: Span, lock: Span) -> LockingSelect {
        let source = self.source;
        let clauses = lock.all().filter(|at| source.opens_lock(*at)).count();
        let all = lock.all().filter(|at| source.is(*at, "of")).count() < clauses;
        let named = |item: &FromItem| {
            all || mentions(source, lock).any(|name| source.flavor.same_name(&name, &item.alias))
        };
        let pins = select.pins(source);
        let items = select.items.iter().filter(|item| named(item));
        let mut tables: Vec<_> = items.flat_map(|item| self.trace(&select, item, &pins, lock)).collect();
        let nested = self.levels.len() > 1;
        while let Some((scope, outer)) = self.joining(&select) {
            tables.iter_mut().for_each(|table| table.exits.push(select.list.end));
            (self, clause, select) = (scope, span(outer.tail.end, outer.tail.end), outer);
        }
        let (ctes, recursive) = self.visible(select.list.start);
        let mut unsafe_names = Vec::new();
        let repeatable = |cte: &&Cte| {
            let verb = from::with(source, cte.body).map_or(cte.body.start, |with| with.span.end);
            let writes = source.is_any(verb, VERBS)
                || mentions(source, cte.body).any(|name| unsafe_names.contains(&name));
            unsafe_names.extend(writes.then(|| cte.name.clone()));
            !writes
        };
        LockingSelect {
            with: ctes.iter().filter(repeatable).map(|cte| cte.whole).collect(),
            recursive,
            around: self.around(&select),
            select,
            clause,
            tables,
            nested,
            shared: !source.has(lock, &["update"]),
            nowait: source.has(lock, &["nowait"]),
            skip_locked: source.has(lock, &["skip"]),
        }
    }

    /// The WITH entries that end before this token, and whether any list of them is recursive.
    fn visible(self, at: usize) -> (Vec<Cte>, bool) {
        let source = self.source;
        let list = |level: &Span| from::with(source, span(source.find(*level, &["with"]), level.end)).ok();
        let lists: Vec<_> = self.levels.iter().filter_map(list).collect();
        let recursive = lists.iter().any(|with| with.recursive);
        (lists.into_iter().flat_map(|with| with.ctes).filter(|cte| cte.whole.end <= at).collect(), recursive)
    }

    /// The tables whose rows are locked when this item of the SELECT is.
    fn trace(self, home: &Select, item: &FromItem, pins: &[Pin], lock: Span) -> Vec<LockedTable> {
        let (source, mysql) = (self.source, self.source.flavor == Flavor::MySql);
        let optional = mysql && item.origin == Origin::Subquery && home.items.len() > 1;
        let (pins, exits) = (pins.to_vec(), Vec::new());
        let itself =
            LockedTable { item: item.clone(), home: home.clone(), pins, exits, relock: None, optional };
        let inner = match &item.origin {
            Origin::Table(name) => {
                let ctes = self.visible(item.span.start).0;
                let is_cte = name.schema.is_none() && ctes.iter().any(|cte| cte.name == name.table);
                return Vec::from_iter((!is_cte).then_some(itself));
            }
            Origin::Function => return Vec::new(),
            Origin::Subquery => Select::inside(source, item.span.start),
        };
        let query = source.unwrapped(source.inside(item.span.start));
        if source.is(query.start, "values") || (mysql && source.top(query).any(|at| source.opens_lock(at))) {
            return Vec::new();
        }
        // MySQL's would take no more columns, or would give other rows than a copy that locks.
        let resists = |inner: &Select| {
            let renames = source.next(item.span.start) < item.span.end && source.is(item.span.end - 1, ")");
            mysql && (inner.groups || renames || source.has(lock, &["of", "skip"]))
        };
        let Some(inner) = inner.filter(|inner| !resists(inner)) else { return vec![itself] };
        let mut pins = inner.pins(source);
        pins.extend(itself.pins.iter().filter_map(|pin| self.pass_in(pin, item, &inner)));
        let scope = Scope { source, levels: &[self.levels, &[query]].concat() };
        let mut tables: Vec<_> =
            inner.items.iter().flat_map(|one| scope.trace(&inner, one, &pins, lock)).collect();
        for table in &mut tables {
            table.exits.push(inner.list.end);
            table.relock = mysql.then_some(lock);
            table.optional |= optional;
        }
        tables
    }

    /// What a pin on a subquery's columns says of the columns that it selects.
    fn pass_in(self, pin: &Pin, item: &FromItem, inner: &Select) -> Option<Pin> {
        let (source, list) = (self.source, self.source.split(inner.list, ","));
        let same = |a: &str, b: &str| source.flavor.same_name(a, b);
        let inward = |subject: &Subject| {
            let Subject::Column(outer) = subject else { return None };
            outer.table.iter().all(|name| same(name, &item.alias)).then_some(())?;
            let named = |one: &&Span| source.name(one.end - 1).is_some_and(|name| same(&name, &outer.column));
            let column = match list.iter().find(named) {
                Some(one) => source.column(span(one.start, source.find(*one, &["as"])))?,
                None => super::expr::ColumnRef { table: None, column: outer.column.clone() },
            };
            Some(Subject::Column(column))
        };
        Some(Pin { subjects: pin.subjects.iter().map(inward).collect::<Option<_>>()?, ..pin.clone() })
    }

    /// The SELECT at the innermost level that has one before this token.
    fn select_before(self, at: usize) -> Option<Select> {
        let level = *self.levels.last()?;
        let keywords = self.source.top(span(level.start, at)).filter(|at| self.source.is(*at, "select"));
        Some(Select::read(self.source, span(keywords.last()?, level.end)))
    }

    /// The SELECT that has this one as a lateral subquery in its FROM, and its scope.
    fn joining(self, select: &Select) -> Option<(Self, Select)> {
        let (level, outer) = self.levels.split_last()?;
        let (open, scope) = (level.start.checked_sub(1)?, Self { levels: outer, ..self });
        let outer = scope.select_before(open).filter(|_| self.source.is(open.wrapping_sub(1), "lateral"))?;
        let joins = outer.items.iter().any(|item| item.span.start == open);
        (joins && !select.groups && Select::inside(self.source, open).is_some()).then_some((scope, outer))
    }

    /// The nearest query or write around the SELECT, if that is lateral or names one of its tables.
    fn around(self, select: &Select) -> Option<Around> {
        let (source, own) = (self.source, span(select.list.start, select.tail.end));
        let qualifiers = || own.all().filter(|at| source.is(at + 1, ".")).filter_map(|at| source.name(at));
        let names = |items: &[FromItem], name: &str| {
            items.iter().any(|one| source.flavor.same_name(name, &one.alias))
        };
        (1..self.levels.len()).rev().find_map(|depth| {
            let (level, open) = (self.levels[depth - 1], self.levels[depth].start - 1);
            let (from, filter, items) =
                match (Self { levels: &self.levels[..depth], ..self }).select_before(open) {
                    Some(outer) => ([outer.from, Span::default()], outer.filter, outer.items),
                    None => {
                        let verb = from::with(source, level).ok()?.span.end;
                        (verb < open && source.is_any(verb, &["update", "delete"])).then_some(())?;
                        let write = Write::parse(source, level, None).ok()?;
                        ([write.table_list, write.joined], write.filter, write.tables)
                    }
                };
            let correlated = source.is(open.wrapping_sub(1), "lateral")
                || qualifiers().any(|name| names(&items, &name) && !names(&select.items, &name));
            let mut terms = source.conjuncts(filter);
            terms.retain(|term| !term.all().contains(&open));
            correlated.then_some(Around { from, terms })
        })
    }
}
