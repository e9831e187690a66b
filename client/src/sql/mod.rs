//! From a statement's text to a plan. Pure: it knows no schema, and its plans are cached by text.
//!
//! sqlparser's tokens divide a statement into clauses, and its parser reads the expressions that matter.
//! Whole statements are not parsed into trees, since the parser rejects or misreads some ordinary ones.

mod calls;
mod counter;
mod expr;
mod from;
mod locking;
mod pins;
mod reads;
mod routine;
mod select;
mod splice;
#[cfg(test)]
mod tests;
mod tokens;
mod trigger;
mod write;

pub(crate) use calls::{By, Call, Calls, function};
pub(crate) use counter::{CounterUse, Direction, counter_use};
pub(crate) use expr::{CLOCK, Depends};
pub(crate) use from::{FromItem, Name, Origin, With};
pub(crate) use locking::LockingSelect;
pub(crate) use pins::{Over, Pin, Subject};
pub(crate) use routine::{Body, is_session_variable, mentions};
pub(crate) use splice::Splice;
pub(crate) use tokens::{Flavor, Kind, Source, Span, span};
pub(crate) use trigger::{RowEffects, Setting};
pub(crate) use write::{Assignment, Rows, Verb, Write};

#[derive(Debug)]
pub(crate) struct Plan {
    pub source: Source,
    /// Without a final semicolon.
    pub statement: Span,
    pub action: Action,
    pub calls: Calls,
}

#[derive(Debug)]
pub(crate) enum Action {
    Read,
    /// SET and its like, which can be replayed after BEGIN.
    Setting,
    LockingRead(Vec<LockingSelect>),
    /// With the locking reads inside it.
    Write {
        with: With,
        writes: Vec<Write>,
        selects: Vec<LockingSelect>,
    },
    /// Why, and what to do instead.
    Refused(String),
    /// Likely a syntax error, which the database words best.
    Unreadable(String),
}

const USE_UNPROTECTED: &str = "run it on `pool.unprotected()`";

const SCHEMA_CHANGES: &[&str] = &[
    "create", "alter", "drop", "truncate", "rename", "grant", "revoke", "comment", "refresh", "reindex",
    "vacuum", "cluster", "analyze", "optimize", "repair", "attach", "detach", "copy", "load", "import",
    "use", "lock",
];

const UNSAFE_SETTINGS: &[&str] = &[
    "autocommit",
    "global",
    "persist",
    "persist_only",
    "password",
    "statement",
    "foreign_key_checks",
    "unique_checks",
    "sql_log_bin",
    "session_replication_role",
    "sql_select_limit",
    "names",
    "character",
    "charset",
    "sql_mode",
];

impl Plan {
    /// The WITH list under which a part of the write can be evaluated, unless that would run other writes again.
    pub fn safe_with<'a>(&self, write: &'a Write) -> Option<&'a With> {
        static NONE: With = With { span: Span { start: 0, end: 0 }, recursive: false, ctes: Vec::new() };
        let Action::Write { with, writes, .. } = &self.action else { return None };
        if writes.len() == 1 && write.cte.is_none() {
            return Some(&write.with);
        }
        let own = if write.cte.is_some() { &write.with } else { &NONE };
        let mut names = mentions(&self.source, own.span).chain(mentions(&self.source, write.body));
        (!names.any(|name| with.ctes.iter().any(|cte| cte.name == name))).then_some(own)
    }

    pub fn locking_selects(&self) -> &[LockingSelect] {
        if let Action::LockingRead(selects) | Action::Write { selects, .. } = &self.action {
            selects
        } else {
            &[]
        }
    }

    pub fn new(flavor: Flavor, text: &str, max_nesting: usize) -> Self {
        let source = match Source::read(flavor, text) {
            Ok(source) => source,
            Err(why) => {
                let source = Source::read(flavor, "").expect("empty text has no bad token");
                return Self {
                    source,
                    statement: span(0, 0),
                    action: Action::Unreadable(why),
                    calls: Calls::default(),
                };
            }
        };
        let calls = Calls::within(&source, source.whole());
        let statements = source.split(source.whole(), ";");
        let mut actions = statements.iter().map(|statement| classify(&source, *statement));
        let action = if source.nesting > max_nesting {
            Action::Refused(format!(
                "brackets nest deeper than the limit of {max_nesting}; raise `Limits::nesting`"
            ))
        } else if statements.len() == 1 {
            actions.next().unwrap_or(Action::Read)
        } else {
            match actions.find(|action| !matches!(action, Action::Read | Action::Setting)) {
                None => Action::Read,
                Some(refused @ Action::Refused(_)) => refused,
                Some(_) => {
                    Action::Refused("one string holds several statements; send them one at a time".into())
                }
            }
        };
        let action = match action {
            Action::Write { .. } | Action::LockingRead(_) if source.versioned => Action::Refused(
                "only some servers run the text of a /*! */ comment; write that text plainly, or remove it"
                    .into(),
            ),
            _ if flavor == Flavor::MySql
                && calls.list.iter().any(|call| call.name.eq_ignore_ascii_case("row_count")) =>
            {
                Action::Refused("ROW_COUNT() would count Rescind's own queries; use `rows_affected()`".into())
            }
            action => action,
        };

        if let Action::Write { writes, .. } = &action
            && let Some(text) = with_functions_as_subqueries(&source, writes)
        {
            return Self::new(flavor, &text, max_nesting + 1);
        }
        Self { statement: statements.first().copied().unwrap_or_default(), source, action, calls }
    }
}

fn classify(source: &Source, statement: Span) -> Action {
    let first = source.skip(statement.start, &["("]);
    let verb = source.token(first).to_ascii_uppercase();
    let is = |words: &[&str]| source.is_any(first, words);
    let on = |flavor| source.flavor == flavor;
    if source.starts_query(first) || is(write::VERBS) || (on(Flavor::MySql) && is(&["do"])) {
        query_or_write(source, statement).unwrap_or_else(Action::Refused)
    } else if is(&["explain", "describe", "desc"]) {
        let explained =
            source.find(statement, &[write::VERBS, &["select", "with", "create", "execute"]].concat());
        let runs = source.has(span(first, explained), &["analyze", "analyse"]);
        let in_brackets =
            source.top(statement).last().filter(|at| explained == statement.end && source.is(*at, "("));
        let explained = in_brackets.unwrap_or(explained);
        if runs
            && explained < statement.end
            && !matches!(classify(source, span(explained, statement.end)), Action::Read)
        {
            return Action::Refused(format!("EXPLAIN ANALYZE runs its statement; {USE_UNPROTECTED}"));
        }
        Action::Read
    } else if is(&["set", "reset"]) {
        let unsafe_name = |at: usize| {
            let name = source.name(at).unwrap_or_default().trim_start_matches("@@").to_ascii_lowercase();
            let names_one = source.is_any(at - 1, &["set", "session", "local", ",", "."]);
            names_one
                && (UNSAFE_SETTINGS.contains(&name.as_str())
                    || ["global.", "character_set_"].iter().any(|prefix| name.starts_with(prefix)))
        };
        match source.top(span(first + 1, statement.end)).find(|at| unsafe_name(*at)) {
            Some(at) => {
                Action::Refused(format!("SET {} would defeat the undo; {USE_UNPROTECTED}", source.token(at)))
            }
            None if on(Flavor::MySql) && is(&["reset"]) => {
                Action::Refused(format!("RESET: {USE_UNPROTECTED}"))
            }
            None if on(Flavor::MySql) => Action::Read,
            None => Action::Setting,
        }
    } else if is(&["pragma"]) && sets_pragma(source, statement) {
        Action::Refused(format!(
            "a PRAGMA that sets a value belongs in the connect options; or {USE_UNPROTECTED}"
        ))
    } else if is(&["show", "pragma", "notify"])
        || (on(Flavor::Postgres) && is(&["lock", "fetch", "move", "close"]))
        || (is(&["declare"]) && matches!(locking::find(source, statement).as_deref(), Ok([])))
    {
        Action::Read
    } else if is(&["begin", "start", "commit", "end", "rollback", "abort", "savepoint", "release", "xa"]) {
        Action::Refused(format!(
            "{verb} as text would hide a transaction; use `begin()`, `commit()` and `rollback()`"
        ))
    } else if is(SCHEMA_CHANGES) {
        Action::Refused(format!("{verb} can't be undone row by row; {USE_UNPROTECTED}"))
    } else if is(&["call", "do", "execute", "prepare", "handler", "listen", "declare"]) {
        Action::Refused(format!(
            "what {verb} does can't be seen; send its statements one by one, or {USE_UNPROTECTED}"
        ))
    } else {
        Action::Unreadable(format!("{verb} is not a statement that Rescind knows; {USE_UNPROTECTED}"))
    }
}

fn sets_pragma(source: &Source, statement: Span) -> bool {
    let argument = source.find(statement, &["=", "("]);
    let name = source.token(argument - 1).to_ascii_lowercase();
    argument < statement.end && !["info", "_list", "_check"].iter().any(|ending| name.ends_with(ending))
}

/// PostgreSQL's RETURNING is evaluated over whole rows, which an item in FROM has only as a named subquery.
fn with_functions_as_subqueries(source: &Source, writes: &[Write]) -> Option<String> {
    let returning =
        writes.iter().filter(|write| write.returning.is_some() && source.flavor == Flavor::Postgres);
    let (mut sql, mut written) = (Splice::new(source), 0);
    for item in returning.flat_map(|write| &write.tables) {
        if item.origin == Origin::Subquery && item.alias.is_empty() && source.is(item.span.start, "(") {
            sql.piece(span(std::mem::replace(&mut written, item.span.end), item.span.end));
            sql.text(&format!("AS rescind_unnamed{}", item.span.start));
        }
        if item.origin != Origin::Function {
            continue;
        }
        let lateral = if source.is(item.span.start - 1, "lateral") { "" } else { "LATERAL" };
        sql.piece(span(std::mem::replace(&mut written, item.span.end), item.span.start)).text(lateral);
        sql.text(" (SELECT * FROM").piece(item.span).text(") AS ").text(&source.flavor.quote(&item.alias));
    }
    sql.piece(span(written, source.whole().end));
    sql.finish().filter(|_| written > 0)
}

fn query_or_write(source: &Source, statement: Span) -> Result<Action, String> {
    let statement = source.unwrapped(statement);
    let with = from::with(source, statement)?;
    let bodies = with.ctes.iter().enumerate().map(|(index, cte)| (cte.body, Some(index)));
    let mut writes = Vec::new();
    for (body, cte) in bodies.chain([(statement, None)]) {
        if source.is_any(from::with(source, body)?.span.end, write::VERBS) {
            writes.push(Write::parse(source, body, cte)?);
        }
    }
    let selects_into = |at: usize| {
        let of_write = writes.iter().any(|write| write.body.all().contains(&at));
        source.is(at, "into") && !of_write && !source.token(at + 1).starts_with('@')
    };
    if statement.all().any(selects_into) {
        return Err(format!("SELECT INTO makes a table or a file; {USE_UNPROTECTED}"));
    }
    let selects = locking::find(source, statement)?;
    if !writes.is_empty() {
        return Ok(Action::Write { with, writes, selects });
    }
    Ok(if selects.is_empty() { Action::Read } else { Action::LockingRead(selects) })
}
