//! What an index holds, for finding rows through it.

use super::{Entry, Table};
use crate::sql::{Source, span};

#[derive(Debug, Default)]
pub(crate) struct Index {
    pub terms: Vec<Term>,
    /// That of a partial index, just as its entry's SQL has it.
    pub predicate: Option<String>,
}

/// A column or an expression in an index.
#[derive(Debug, Default)]
pub(crate) struct Term {
    /// With bare column names. An expression is in brackets, just as its entry's SQL has it.
    pub sql: String,
    /// The columns that it reads.
    pub columns: Vec<usize>,
    /// How a filter would spell it, unless it is a column.
    pub gist: Option<String>,
    /// Follows it in a comparison.
    pub collate: String,
    /// How many of its first characters count, or 0 for all.
    pub prefix: i64,
    /// What finds a conflict, if not equality.
    pub operator: Option<String>,
}

impl Entry {
    pub fn over(mut self, terms: impl IntoIterator<Item = Term>) -> Self {
        self.index.terms = terms.into_iter().collect();
        self
    }
}

impl Table {
    /// The named column as a term or, if there is none, the bracketed expression.
    pub fn term(&self, column: Option<&str>, expression: &str) -> Term {
        match column.and_then(|name| self.column(name)) {
            Some(at) => Term { sql: self.columns[at].sql.clone(), columns: vec![at], ..Term::default() },
            None => Term {
                sql: expression.into(),
                columns: self.columns_in(expression),
                gist: Some(
                    Source::read(self.flavor, expression).map_or(String::new(), |it| it.gist(it.whole())),
                ),
                ..Term::default()
            },
        }
    }

    /// Gives each generated column its expression for a default, as PostgreSQL's catalog does.
    pub fn note_generated_in(&mut self, create_table: &str) {
        let Ok(source) = Source::read(self.flavor, create_table) else { return };
        for definition in source.split(source.inside(source.find(source.whole(), &["("])), ",") {
            let open = source.find(definition, &["as"]) + 1;
            let column = source.path(definition.start).0.pop().and_then(|name| self.column(&name));
            if let Some(at) = column.filter(|at| self.columns[*at].generated && open < definition.end) {
                self.columns[at].default = Some(source.text(span(open, source.next(open))).into());
            }
        }
    }

    /// The columns that a generated one is worked out from.
    pub fn inputs(&self, column: usize) -> Option<Vec<usize>> {
        let column = Some(&self.columns[column]).filter(|column| column.generated)?;
        Some(self.columns_in(column.default.as_deref()?))
    }

    /// These columns, and all that the generated ones among them are worked out from.
    pub fn with_inputs(&self, columns: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let (mut all, mut pending) = (Vec::new(), Vec::from_iter(columns));
        while let Some(column) = pending.pop() {
            if !all.contains(&column) {
                all.push(column);
                pending.extend(self.inputs(column).into_iter().flatten());
            }
        }
        all
    }

    /// The columns that decide a row's entries.
    pub fn indexed(&self) -> Vec<usize> {
        self.with_inputs(self.entries.iter().flat_map(|entry| entry.columns.iter().copied()))
    }

    /// The indexed generated columns that follow from the known ones, each after those that it reads.
    pub fn derivable(&self, known: &[usize]) -> Vec<usize> {
        let mut derived = Vec::new();
        let indexed = if self.columns.iter().any(|one| one.generated) { self.indexed() } else { Vec::new() };
        loop {
            let has = |column: &usize| known.contains(column) || derived.contains(column);
            let follows = |at: &&usize| !has(at) && self.inputs(**at).is_some_and(|all| all.iter().all(has));
            let Some(next) = indexed.iter().find(follows) else { return derived };
            derived.push(*next);
        }
    }
}
