//! What a trigger does to its own row.
//!
//! A *stamp* owes nothing to the value that its column had or was given: a time, a revision number, a total of
//! other columns. The undo lets the trigger stamp it again. Any other assignment *rewrites* its column, and
//! whether the undo gets the old value past that can be told only by trying.

use std::collections::{BTreeSet, HashMap};

use super::{
    CLOCK, Write,
    reads::{Reads, Scope},
    routine::{WRITES_ROWS, harm, raises},
    tokens::{Flavor, Source, Span, span},
};
use crate::schema::{DELETE, Events, INSERT, UPDATE, event_named};

const ALL: Events = INSERT | UPDATE | DELETE;

#[derive(Debug)]
pub(crate) struct Setting {
    pub column: String,
    pub events: Events,
    pub stamp: bool,
}

#[derive(Debug, Default)]
pub(crate) struct RowEffects {
    pub harm: Option<&'static str>,
    pub settings: Vec<Setting>,
    /// It may fail, or drop the row: always, or for reasons beyond the row.
    pub rejects: Events,
    /// It may rewrite, keep or reject the row, by the values of its `inputs`.
    pub resists: Events,
    /// In lower case. `*` is the whole row.
    pub inputs: BTreeSet<String>,
    /// It draws from a sequence, or from chance.
    pub draws: bool,
}

/// A branch of IF or CASE, or a loop.
#[derive(Default)]
struct Block {
    events: Events,
    /// The events that can reach its later branches.
    others: Events,
    /// Something other than the event decides whether it runs.
    conditional: bool,
    condition: Reads,
}

struct Reader<'a> {
    scope: Scope<'a>,
    /// The whole body first.
    blocks: Vec<Block>,
    /// All the conditions so far, any of which may have led to a RETURN.
    conditions: Reads,
    /// What it returns takes the row's place.
    before_row: bool,
    found: RowEffects,
}

impl RowEffects {
    pub fn stamping(column: String) -> Self {
        Self { settings: vec![Setting { column, events: ALL, stamp: true }], ..Self::default() }
    }

    /// `when` is a condition on which the trigger fires.
    pub fn read(flavor: Flavor, text: &str, when: Option<&str>, before_row: bool) -> Self {
        let text = when.map_or(text.into(), |when| format!("if {when} then\n{text}\n; end if"));
        let Ok(source) = Source::read(flavor, &text) else {
            return Self { harm: Some("can't be read"), ..Self::default() };
        };
        let mut reader = Reader::new(&source, before_row);
        let mut at = 0;
        while at < source.whole().end {
            at = reader.step(span(at, source.whole().end));
        }
        reader.finish()
    }

    /// SQLite's triggers set their row with `UPDATE own_table SET .. WHERE key = NEW.key`.
    pub fn of_sqlite(source: &Source, table: &str, keys: &[Vec<String>]) -> Self {
        let (mut reader, all) = (Reader::new(source, false), source.whole());
        let begin = source.find(all, &["begin"]);
        let when = source.find(span(0, begin), &["when"]);
        if source.has(span(0, begin), &["when", "of"]) {
            reader.condition(span(when + 1, begin));
        }
        let same = |a: &str, b: &str| Flavor::Sqlite.same_name(a, b);
        let own_value = |term: &Span| {
            let equals = source.find(*term, &["=", "==", "is"]);
            let (a, b) =
                (source.column(span(term.start, equals))?, source.column(span(equals + 1, term.end))?);
            let of_row = |table: &Option<String>| table.iter().any(|t| same(t, "new") || same(t, "old"));
            (same(&a.column, &b.column) && of_row(&a.table) != of_row(&b.table)).then_some(a.column)
        };
        for statement in source.split(span(begin + 1, all.end - 1), ";") {
            reader.open();
            let is_update = source.is(statement.start, "update");
            let update = is_update.then(|| Write::parse(source, statement, None).ok()).flatten();
            if let Some(update) = update.filter(|update| same(&update.target().alias, table)) {
                let terms = source.conjuncts(update.filter);
                let matched: Vec<_> = terms.iter().filter_map(own_value).collect();
                if !keys
                    .iter()
                    .any(|key| key.iter().all(|column| matched.iter().any(|one| same(one, column))))
                {
                    reader.found.harm = Some(WRITES_ROWS);
                }
                reader.scope.bare = true;
                terms
                    .iter()
                    .filter(|term| own_value(term).is_none())
                    .for_each(|term| reader.condition(*term));
                for one in &update.assignments {
                    one.columns.iter().for_each(|target| reader.set(target.column.clone(), one.value));
                }
                reader.scope.bare = false;
            } else {
                reader.found.harm = reader.found.harm.or(harm(source, statement));
                if raises(source, statement) {
                    source.has(statement, &["where", "case", "iif"]).then(|| reader.condition(statement));
                    reader.reject();
                }
            }
            reader.blocks.pop();
        }
        reader.finish()
    }
}

impl<'a> Reader<'a> {
    fn new(source: &'a Source, before_row: bool) -> Self {
        let copies =
            source.whole().all().filter(|at| source.is_any(at + 1, &[":=", "="]) && is_a_row(source, at + 2));
        let rows = copies.filter_map(|at| source.name(at)).chain(["new".into()]).collect();
        Self {
            scope: Scope { source, rows, variables: HashMap::new(), bare: false },
            blocks: vec![Block { events: ALL, others: ALL, ..Block::default() }],
            conditions: Reads::default(),
            before_row,
            found: RowEffects::default(),
        }
    }

    fn finish(mut self) -> RowEffects {
        let RowEffects { settings, resists, inputs, .. } = &mut self.found;
        for rewrite in settings.iter().filter(|one| !one.stamp) {
            let stamps = settings.iter().filter(|one| one.stamp && one.column == rewrite.column);
            *resists |= stamps.fold(rewrite.events, |events, stamp| events & !stamp.events);
        }
        inputs.extend(self.conditions.columns().cloned());
        self.found.draws = self.scope.source.is_random(self.scope.source.whole());
        self.found
    }

    fn block(&mut self) -> &mut Block {
        self.blocks.last_mut().expect("the body's own block stays")
    }

    fn is_conditional(&self) -> bool {
        self.blocks.iter().any(|block| block.conditional)
    }

    fn open(&mut self) {
        let events = self.block().events;
        self.blocks.push(Block { events, others: events, ..Block::default() });
    }

    /// Reads one statement, or the head of a block, and returns the token after it.
    fn step(&mut self, rest: Span) -> usize {
        let (source, at) = (self.scope.source, rest.start);
        let until = |words: &[&str]| source.find(span(at + 1, rest.end), words);
        match source.token(at).to_ascii_lowercase().as_str() {
            ";" | "begin" | "declare" => at + 1,
            "<<" => at + 3,
            _ if source.is(at + 1, ":") => at + 2,
            word @ ("if" | "elsif" | "elseif" | "when") => {
                let mut cases = 0;
                let then = source.top(span(at + 1, rest.end)).find(|at| {
                    cases += i32::from(source.is(*at, "case")) - i32::from(source.is(*at, "end"));
                    cases == 0 && source.is(*at, "then")
                });
                (word == "if").then(|| self.open());
                self.branch(span(at + 1, then.unwrap_or(rest.end)));
                then.map_or(rest.end, |then| then + 1)
            }
            "else" => {
                self.block().events = self.block().others;
                at + 1
            }
            "case" => {
                let when = until(&["when"]);
                self.open();
                (when > at + 1 && !source.is(at + 1, "tg_op")).then(|| self.condition(span(at + 1, when)));
                when
            }
            word @ ("loop" | "repeat" | "while" | "for" | "foreach") => {
                let body = if matches!(word, "loop" | "repeat") { at } else { until(&["loop", "do"]) };
                self.open();
                self.condition(span(at, body));
                self.conditions.beyond = true;
                body + 1
            }
            "exception" => {
                (self.block().conditional, self.conditions.beyond) = (true, true);
                at + 1
            }
            "end" => {
                if self.blocks.len() > 1 && source.is_any(at + 1, &["if", "case", "loop", "while", "repeat"])
                {
                    self.blocks.pop();
                }
                until(&[";"])
            }
            _ => {
                let end = until(&[";"]);
                self.statement(span(at, end));
                end
            }
        }
    }

    fn branch(&mut self, condition: Span) {
        let source = self.scope.source;
        let others = self.block().others;
        let terms = source.conjuncts(condition);
        // A bare 'INSERT' is a branch of CASE TG_OP, unless that has another subject.
        let may_test = source.has(condition, &["tg_op"]) || !self.block().conditional;
        let tested: Vec<_> =
            terms.iter().filter(|_| may_test).filter_map(|term| events_tested(source, *term)).collect();
        let events = tested.iter().fold(others, |events, tested| events & tested);
        self.block().events = events;
        if tested.len() == terms.len() {
            self.block().others &= !events;
        } else {
            self.condition(condition);
        }
    }

    fn condition(&mut self, condition: Span) {
        let reads = self.scope.reads(condition);
        self.conditions.add(&reads);
        self.block().condition.add(&reads);
        self.block().conditional = true;
    }

    fn statement(&mut self, text: Span) {
        let source = self.scope.source;
        let into = source.find(text, &["into"]);
        if raises(source, text) {
            source.is(text.start, "assert").then(|| self.condition(text));
            self.reject();
        } else if source.is_any(text.start, &["return", "leave"]) {
            self.leave(source.unwrapped(span(text.start + 1, text.end)));
        } else if into < text.end {
            let mut target = source.skip(into + 1, &["strict"]);
            let mut targets = vec![target];
            while source.is(source.path(target).1, ",") {
                target = source.path(target).1 + 1;
                targets.push(target);
            }
            let rest = span(source.path(target).1, text.end);
            let mut reads = self.scope.reads(span(text.start, into));
            reads.add(&self.scope.reads(rest));
            targets.into_iter().for_each(|target| self.assign(target, span(text.start, into), reads.clone()));
        } else if source.is(text.start, "set") {
            source
                .split(span(text.start + 1, text.end), ",")
                .into_iter()
                .for_each(|one| self.assignment(one));
        } else {
            self.assignment(text);
        }
    }

    fn assignment(&mut self, text: Span) {
        let value = span(self.scope.source.find(text, &[":=", "=", "default"]) + 1, text.end);
        if !value.is_empty() {
            self.assign(text.start, value, self.scope.reads(value));
        }
    }

    fn assign(&mut self, target: usize, value: Span, mut reads: Reads) {
        let (path, end) = self.scope.source.path(target);
        if !self.scope.is_row(target) {
            self.blocks.iter().for_each(|block| reads.add(&block.condition));
            let name = self.scope.word(target).unwrap_or_default();
            self.scope.variables.entry(name).or_default().add(&reads);
        } else if let Some(column) = path.get(1) {
            // Setting an element or a field keeps the rest.
            reads
                .new
                .extend((path.len() > 2 || self.scope.source.is(end, "[")).then(|| column.to_lowercase()));
            self.set_from(column.clone(), value, reads);
        } else if self.before_row && value.len() == 1 && self.scope.source.is(value.start, "old") {
            self.found.resists |= self.block().events & !DELETE;
        } else if self.before_row
            && !is_a_row(self.scope.source, value.start)
            && !(value.len() == 1 && self.scope.is_row(value.start))
        {
            self.found.harm = Some("replaces its whole row");
        }
    }

    fn set(&mut self, column: String, value: Span) {
        self.set_from(column, value, self.scope.reads(value));
    }

    fn set_from(&mut self, column: String, value: Span, reads: Reads) {
        let (source, own) = (self.scope.source, column.to_lowercase());
        let value = source.unwrapped(value);
        let among = |columns: &BTreeSet<String>| columns.contains(&own) || columns.contains("*");
        let (given, had) = (among(&reads.new), among(&reads.old));
        let tests_given = self
            .blocks
            .iter()
            .any(|block| block.condition.new.contains(&own) && !among(&block.condition.old));
        let falls_back = source.has(value, &["coalesce", "ifnull", "null"]);
        let step = source.token(value.end.wrapping_sub(1));
        let counts = source.is(value.end.wrapping_sub(2), "+")
            && step.parse::<u32>().is_ok_and(|step| step == 1 || !given)
            && (given || had)
            && reads.columns().all(|column| *column == own)
            && !source.has(value, &["case", "greatest", "least", "max", "min", "*"]);
        // A clock that only picks the branch stamps nothing.
        let is_result = |at: &usize| {
            (value.start..*at)
                .rfind(|at| source.is_any(*at, &["when", "then"]))
                .is_none_or(|at| source.is(at, "then"))
        };
        let picks = source.has(value, CLOCK)
            && !value.all().filter(|at| source.is_any(*at, CLOCK)).any(|at| is_result(&at));
        let passes_on = given && (had || falls_back || source.has(value, &["if", "iif"]));
        let stamp = !tests_given
            && (counts
                || (reads.clock && !picks && !passes_on)
                || (reads.occasion && !given && (!had || falls_back))
                || (!self.is_conditional() && !given && reads.old.is_empty()));
        if !stamp {
            self.found.inputs.extend(reads.columns().cloned().chain([own]));
        }
        let events = self.block().events;
        self.found.settings.push(Setting { column, events, stamp });
    }

    fn reject(&mut self) {
        let events = self.block().events;
        let by_its_row = self.is_conditional() && self.conditions.only_its_row();
        *if by_its_row { &mut self.found.resists } else { &mut self.found.rejects } |= events;
    }

    fn leave(&mut self, returned: Span) {
        let (source, events) = (self.scope.source, self.block().events);
        if self.before_row {
            if source.is(returned.start, "old") {
                self.found.resists |= events & !DELETE;
            } else if source.is_any(returned.start, &["coalesce", "case"]) {
                let reads = self.scope.reads(returned);
                self.found.resists |= if source.is(returned.start, "case") { events } else { 0 };
                self.found.inputs.extend(reads.columns().filter(|column| *column != "*").cloned());
            } else if self.scope.is_row(returned.start) {
                // A DELETE has no new row.
                self.found.resists |= events & DELETE;
            } else {
                self.reject();
            }
        }
        let (conditional, outer) = (self.is_conditional(), self.blocks.len() - 1);
        for block in &mut self.blocks[..outer] {
            block.conditional |= conditional;
            block.events &= if conditional { ALL } else { !events };
        }
    }
}

/// Whether the rest of the statement is `NEW`, or `coalesce(NEW, OLD)`.
fn is_a_row(source: &Source, at: usize) -> bool {
    let says = |words: &[&str]| words.iter().enumerate().all(|(place, word)| source.is(at + place, word));
    says(&["new", ";"]) || says(&["coalesce", "(", "new", ",", "old", ")", ";"])
}

/// The events for which a condition such as `TG_OP = 'INSERT'` holds, if it reads nothing else.
fn events_tested(source: &Source, term: Span) -> Option<Events> {
    let mut events = 0;
    for at in term.all() {
        match event_named(source.token(at).trim_matches('\'')) {
            0 if source.is_any(at, &["tg_op", "=", "<>", "!=", "in", "or", "(", ")", ","]) => {}
            0 => return None,
            event => events |= event,
        }
    }
    let negated = source.has(term, &["<>", "!="]);
    (events != 0 && !(negated && source.has(term, &["or"]))).then_some(if negated {
        ALL & !events
    } else {
        events
    })
}

#[cfg(test)]
mod tests;
