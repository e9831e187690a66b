//! What an expression in a trigger reads.

use std::collections::{BTreeSet, HashMap};

use super::{
    CLOCK,
    calls::function,
    tokens::{Source, Span},
};

const SESSION: &[&str] = &["current_user", "session_user", "current_role", "user", "current_setting"];

/// Functions that surely depend on their arguments alone.
#[rustfmt::skip]
const PURE: &[&str] = &[
    "abs", "array_length", "btrim", "cardinality", "char_length", "concat", "greatest", "ifnull", "iif", "instr",
    "isnull", "json_valid", "jsonb_typeof", "least", "left", "length", "lower", "num_nonnulls", "num_nulls",
    "octet_length", "position", "raise", "replace", "right", "round", "sign", "strpos", "substr", "substring", "trim",
    "typeof", "upper",
];

/// Columns are in lower case. `*` is the whole row.
#[derive(Clone, Debug, Default)]
pub(super) struct Reads {
    pub new: BTreeSet<String>,
    pub old: BTreeSet<String>,
    pub clock: bool,
    /// Chance, the session, or a function with no arguments.
    pub occasion: bool,
    /// Other rows, or a function that may read some.
    pub beyond: bool,
}

/// What a trigger's names stand for.
pub(super) struct Scope<'a> {
    pub source: &'a Source,
    /// NEW, and the variables that it is copied to.
    pub rows: Vec<String>,
    pub variables: HashMap<String, Reads>,
    /// A bare name is a column of the new row.
    pub bare: bool,
}

impl Reads {
    pub fn add(&mut self, other: &Self) {
        self.new.extend(other.new.iter().cloned());
        self.old.extend(other.old.iter().cloned());
        self.clock |= other.clock;
        self.occasion |= other.occasion;
        self.beyond |= other.beyond;
    }

    pub fn columns(&self) -> impl Iterator<Item = &String> {
        self.new.union(&self.old)
    }

    pub fn only_its_row(&self) -> bool {
        !(self.clock || self.occasion || self.beyond)
    }
}

impl Scope<'_> {
    pub fn word(&self, at: usize) -> Option<String> {
        self.source.name(at).map(|name| name.to_lowercase())
    }

    pub fn is_row(&self, at: usize) -> bool {
        self.word(at).is_some_and(|name| self.rows.contains(&name))
    }

    pub fn reads(&self, text: Span) -> Reads {
        let source = self.source;
        let (clock, occasion) =
            (source.has(text, CLOCK), source.is_random(text) || source.has(text, SESSION));
        let mut reads = Reads { clock, occasion, ..Reads::default() };
        for at in text.all() {
            reads.occasion |= source.token(at).starts_with('@') && source.flavor == super::Flavor::MySql;
            let Some(word) = self.word(at) else { continue };
            let before = at.wrapping_sub(1);
            if function(source, at).is_some() {
                reads.occasion |= source.is(at + 2, ")") && !source.is_any(at, CLOCK);
                reads.beyond |= !source.is_any(at, PURE);
            } else if source.is(before, ".") || source.is(at + 1, "(") {
            } else if self.is_row(at) || word == "old" {
                let column = self.word(at + 2).filter(|_| source.is(at + 1, "."));
                let column = column.or_else(|| (!self.compares_rows(text, at)).then(|| "*".into()));
                if word == "old" { &mut reads.old } else { &mut reads.new }.extend(column);
            } else if let Some(variable) = self.variables.get(&word) {
                reads.add(variable);
            } else if source.is_any(at, &["from", "found"]) {
                reads.beyond |= !source.is(before, "distinct");
            } else if self.bare && !source.is(at + 1, ".") {
                reads.new.insert(word);
            }
        }
        reads
    }

    /// Whether the rows differ at all is the same for a write and for its undo.
    fn compares_rows(&self, text: Span, at: usize) -> bool {
        let filler = ["(", ")", ".", "*", "row", "is", "not", "distinct", "from", "=", "<>", "!="];
        let is_filler = |at: &usize| self.source.is_any(*at, &filler);
        let next = (at + 1..text.end).find(|at| !is_filler(at));
        let previous = (text.start..at).rev().find(|at| !is_filler(at));
        [next, previous].into_iter().flatten().any(|other| {
            self.is_row(other) != self.is_row(at) && (self.is_row(other) || self.source.is(other, "old"))
        })
    }
}
