//! The clauses of INSERT, REPLACE, UPDATE, DELETE and MERGE. The database judges whether they are valid.

use super::{
    expr::ColumnRef,
    from::{self, FromItem, Name, Origin, With},
    pins::{self, Pin},
    tokens::{Flavor, Source, Span, span},
};

pub(super) const VERBS: &[&str] = &["insert", "replace", "update", "delete", "merge"];
const MODIFIERS: &[&str] = &["low_priority", "high_priority", "quick", "ignore"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Verb {
    #[default]
    Insert,
    Update,
    Delete,
    Merge,
}

#[derive(Debug, Default)]
pub(crate) struct Write {
    pub verb: Verb,
    /// Which entry of the statement's WITH list it is, if not the statement itself.
    pub cte: Option<usize>,
    pub with: With,
    /// From the verb up to RETURNING.
    pub body: Span,
    pub returning: Option<Span>,
    /// The target first, except in MySQL's forms with several tables.
    pub tables: Vec<FromItem>,
    /// Where MySQL names them, as a SELECT's FROM would.
    pub table_list: Span,
    /// PostgreSQL's FROM or USING; a MERGE's with its ON.
    pub joined: Span,
    /// The aliases that a MySQL DELETE removes rows from.
    pub deleted: Vec<String>,
    /// An UPDATE's, or those of an upsert.
    pub assignments: Vec<Assignment>,
    /// Where there is no WHERE, empty and at the place for one. An upsert's is that of DO UPDATE.
    pub filter: Span,
    pub pins: Vec<Pin>,
    /// ORDER BY and LIMIT.
    pub tail: Span,
    /// A row in conflict is left out.
    pub skips: bool,
    /// A row in conflict is deleted.
    pub replaces: bool,
    pub columns: Option<Vec<String>>,
    /// An INSERT's column list with its brackets, or the empty place for one.
    pub column_list: Span,
    /// An INSERT's, or the one of a MERGE's first INSERT.
    pub rows: Rows,
}

#[derive(Debug, Default)]
pub(crate) enum Rows {
    #[default]
    None,
    Values(Vec<Tuple>),
    Query(Span),
}

#[derive(Debug)]
pub(crate) struct Tuple {
    pub cells: Vec<Span>,
    /// The place for one more cell.
    pub end: usize,
}

#[derive(Debug)]
pub(crate) struct Assignment {
    pub columns: Vec<ColumnRef>,
    /// The left side is one whole column: no tuple, subscript or field.
    pub simple: bool,
    /// Its value is, or holds, the word DEFAULT.
    pub default: bool,
    pub whole: Span,
    pub value: Span,
}

impl Write {
    pub(super) fn parse(source: &Source, statement: Span, cte: Option<usize>) -> Result<Self, String> {
        let with = from::with(source, statement)?;
        let verb = with.span.end;
        let end = source.find(span(verb, statement.end), &["returning"]);
        let returning = (end < statement.end).then(|| span(end + 1, statement.end));
        let mut write = Self { cte, with, body: span(verb, end), returning, ..Self::default() };
        let mut at = verb + 1;
        if source.flavor == Flavor::MySql {
            at = source.skip(at, MODIFIERS);
        } else if source.is(at, "or") {
            at += 2;
        }
        write.skips = source.has(span(verb, at), &["ignore"]);
        write.replaces = source.has(span(verb, at), &["replace"]);
        if source.has(span(verb, at), &["fail"]) {
            return Err("OR FAIL keeps part of a failed statement; use OR ABORT".into());
        }
        let rest = span(at, end);
        match source.token(verb).to_ascii_lowercase().as_str() {
            "update" => write.update(source, rest),
            "delete" => write.delete(source, rest),
            "merge" => write.merge(source, rest),
            _ => write.insert(source, rest),
        }
        if write.tables.iter().all(|item| item.name().is_none()) {
            return Err("it names no table".into());
        }
        if source.is(write.filter.start, "current") && source.is(write.filter.start + 1, "of") {
            return Err("WHERE CURRENT OF can't be run twice; name the row by its key".into());
        }
        Ok(write)
    }

    pub fn target(&self) -> &FromItem {
        &self.tables[0]
    }

    /// The tables that it may change: the first, or in MySQL's forms with several, any that is no WITH entry.
    pub fn changeable(&self) -> impl Iterator<Item = &FromItem> {
        let several = self.joined.is_empty() && self.tables.len() > 1;
        let is_entry = |name: &Name| self.with.ctes.iter().any(|cte| cte.name == name.table);
        let named = self.tables.iter().take(if several { usize::MAX } else { 1 });
        named.filter(move |item| item.name().is_some_and(|name| !several || !is_entry(name)))
    }

    pub fn is_upsert(&self) -> bool {
        self.verb == Verb::Insert && !self.assignments.is_empty()
    }

    /// Reads WHERE and what follows it, and returns what precedes it.
    fn ending(&mut self, source: &Source, rest: Span) -> Span {
        self.tail = span(source.find(rest, &["order", "limit"]), rest.end);
        let keyword = source.find(span(rest.start, self.tail.start), &["where"]);
        self.filter = span((keyword + 1).min(self.tail.start), self.tail.start);
        span(rest.start, keyword)
    }

    fn update(&mut self, source: &Source, rest: Span) {
        self.verb = Verb::Update;
        let set = source.find(rest, &["set"]);
        let list = self.ending(source, span((set + 1).min(rest.end), rest.end));
        let from = source.find(list, &["from"]);
        self.assignments = assignments(source, span(list.start, from));
        self.name_tables(source, span(rest.start, set), span(from + 1, list.end));
    }

    fn delete(&mut self, source: &Source, rest: Span) {
        self.verb = Verb::Delete;
        let head = self.ending(source, rest);
        let from = source.find(head, &["from"]);
        let using = source.find(head, &["using"]);
        let (named, joined) = (span(from + 1, using), span(using + 1, head.end));
        let (deleted, tables) = match source.flavor {
            Flavor::MySql if from > head.start => (span(head.start, from), span(from + 1, head.end)),
            Flavor::MySql if using < head.end => (named, joined),
            _ => return self.name_tables(source, named, joined),
        };
        self.deleted =
            source.split(deleted, ",").iter().filter_map(|one| source.path(one.start).0.pop()).collect();
        self.name_tables(source, tables, Span::default());
    }

    fn merge(&mut self, source: &Source, rest: Span) {
        self.verb = Verb::Merge;
        let using = source.find(rest, &["using"]);
        let opens_action = |at: &usize| source.is(*at, "when") && source.is_any(at + 1, &["matched", "not"]);
        self.table_list = span(rest.start + 1, using);
        self.joined = span(using + 1, source.top(rest).find(opens_action).unwrap_or(rest.end));
        self.tables = from::from_items(source, self.table_list);
        let items = [self.tables.clone(), from::from_items(source, self.joined)].concat();
        self.pins = pins::pins(source, &[self.joined], &items, Span::default());
        let actions: Vec<_> = source.top(rest).filter(opens_action).chain([rest.end]).collect();
        for action in actions.windows(2).map(|pair| span(pair[0], pair[1])) {
            self.assignments.extend(assignments(source, span(source.find(action, &["set"]) + 1, action.end)));
            let insert = source.find(action, &["insert"]);
            if insert < action.end && matches!(self.rows, Rows::None) {
                let rows = self.column_list(source, insert + 1);
                self.inserted_rows(source, span(rows, action.end));
            }
        }
    }

    fn name_tables(&mut self, source: &Source, list: Span, joined: Span) {
        (self.table_list, self.joined) = (list, joined);
        self.tables = [list, joined].into_iter().flat_map(|list| from::from_items(source, list)).collect();
        self.pins = pins::pins(source, &[list, joined], &self.tables, self.filter);
    }

    fn insert(&mut self, source: &Source, rest: Span) {
        let (path, mut at) = source.path(source.skip(rest.start, &["into", "delayed"]));
        let Some(name) = Name::from_path(path) else { return };
        let mut alias = name.table.clone();
        if source.is(at, "partition") {
            at = source.next(at + 1);
        } else if source.is(at, "as") {
            alias = source.name(at + 1).unwrap_or(alias);
            at += 2;
        }
        self.tables.push(FromItem { origin: Origin::Table(name), alias, span: span(rest.start, at) });
        let at = self.column_list(source, at);
        let opens_upsert =
            |at: &usize| source.is(*at, "on") && source.is_any(at + 1, &["conflict", "duplicate"]);
        let clauses: Vec<_> = source.top(span(at, rest.end)).filter(opens_upsert).chain([rest.end]).collect();
        self.inserted_rows(source, span(at, clauses[0]));
        for clause in clauses.windows(2).map(|pair| span(pair[0], pair[1])) {
            let update = source.find(clause, &["update"]);
            self.skips |= update == clause.end;
            let list =
                self.ending(source, span(source.skip(update + 1, &["set"]).min(clause.end), clause.end));
            self.assignments.extend(assignments(source, list));
        }
    }

    /// Reads the column list, if one is here, and returns where the rows begin.
    fn column_list(&mut self, source: &Source, mut at: usize) -> usize {
        self.column_list = span(at, at);
        if source.is(at, "(") && !source.starts_query(at) {
            let listed = source.split(source.inside(at), ",");
            self.columns = Some(listed.into_iter().map(|one| column(source, one).column).collect());
            at = source.next(at);
            self.column_list.end = at;
        }
        if source.is(at, "overriding") { at + 3 } else { at }
    }

    fn inserted_rows(&mut self, source: &Source, rows: Span) {
        let listed = span(rows.start + 1, source.find(rows, &["as"]));
        let tuple = |one: &Span| {
            let open = source.skip(one.start, &["row"]);
            let whole = source.is(open, "(") && source.next(open) == one.end;
            whole.then(|| Tuple { cells: source.split(source.inside(open), ","), end: one.end - 1 })
        };
        self.rows = if source.is(rows.start, "default") {
            self.columns = Some(Vec::new());
            Rows::Values(vec![Tuple { cells: Vec::new(), end: rows.end }])
        } else if source.is(rows.start, "set") {
            let set = assignments(source, listed);
            self.columns =
                Some(set.iter().flat_map(|one| &one.columns).map(|one| one.column.clone()).collect());
            Rows::Values(vec![Tuple { cells: set.iter().map(|one| one.value).collect(), end: listed.end }])
        } else if source.is_any(rows.start, &["values", "value"]) {
            let tuples: Option<_> = source.split(listed, ",").iter().map(tuple).collect();
            tuples.map_or(Rows::Query(rows), Rows::Values)
        } else {
            Rows::Query(rows)
        };
    }
}

fn assignments(source: &Source, list: Span) -> Vec<Assignment> {
    let read = |whole: Span| {
        let left = span(whole.start, source.find(whole, &["=", ":=", "=="]));
        let columns = source.split(source.unwrapped(left), ",").into_iter().map(|one| column(source, one));
        let simple = source.column(left).is_some() && (left.len() == 1 || source.flavor == Flavor::MySql);
        let default = source.has(whole, &["default"]);
        Assignment {
            columns: columns.collect(),
            simple,
            default,
            whole,
            value: span(left.end + 1, whole.end),
        }
    };
    source.split(list, ",").into_iter().map(read).collect()
}

/// In `a.b`, MySQL means a table's column, and PostgreSQL a column's field.
fn column(source: &Source, target: Span) -> ColumnRef {
    let mut path = source.path(target.start).0;
    if source.flavor == Flavor::Postgres {
        path.truncate(1);
    }
    ColumnRef { column: path.pop().unwrap_or_default(), table: path.pop() }
}
