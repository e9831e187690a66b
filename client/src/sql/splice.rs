//! Builds a query from pieces of the caller's statement, to be run with the caller's arguments.
//!
//! Arguments can't be read, dropped or reordered. PostgreSQL and SQLite number their placeholders, so a
//! piece may be left out. MySQL counts them, so the ones left out must be used up, in order.

use std::fmt::Write;

use super::{
    from::With,
    tokens::{Flavor, Source, Span, span},
};

pub(crate) struct Splice<'a> {
    source: &'a Source,
    sql: String,
    /// How many positional placeholders have been written.
    used: usize,
    in_order: bool,
    locks_subqueries: bool,
}

impl<'a> Splice<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self {
            source,
            sql: String::with_capacity(source.original().len() + 256),
            used: 0,
            in_order: true,
            locks_subqueries: false,
        }
    }

    /// Has each of MySQL's subqueries lock what it reads.
    pub fn locking_subqueries(self, locks_subqueries: bool) -> Self {
        Self { locks_subqueries, ..self }
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.sql.push_str(text);
        self
    }

    pub fn piece(&mut self, piece: Span) -> &mut Self {
        let (first, last) = (self.before(piece.start), self.before(piece.end));
        let mut start = piece.start;
        if self.source.flavor == Flavor::Sqlite {
            for (index, &at) in self.source.positional.iter().enumerate().take(last).skip(first) {
                let _ = write!(self.sql, " {} ?{}", self.source.text(span(start, at)), index + 1);
                start = at + 1;
            }
        } else if last > first {
            self.in_order &= self.used == first;
            self.used = last;
        }
        if self.locks_subqueries {
            let source = self.source;
            let opens = piece
                .all()
                .filter(|at| source.is(*at, "(") && source.is(at + 1, "select"))
                .map(|at| source.inside(at));
            let mut ends: Vec<_> = opens
                .filter(|query| source.find(*query, &["for", "lock"]) == query.end)
                .map(|query| query.end)
                .collect();
            ends.sort_unstable();
            for end in ends {
                let _ = write!(
                    self.sql,
                    " {} LOCK IN SHARE MODE",
                    source.text(span(std::mem::replace(&mut start, end), end))
                );
            }
        }
        let _ = write!(self.sql, " {} ", self.source.text(span(start, piece.end)));
        self
    }

    /// A true condition that uses up the placeholders before this token.
    pub fn spend_until(&mut self, token: usize) -> &mut Self {
        let owed = self.owed(token);
        self.used += owed;
        if owed == 0 {
            return self.text(" TRUE ");
        }
        self.text(" (TRUE").text(&" OR ? IS NULL".repeat(owed)).text(") ")
    }

    pub fn spend_rest(&mut self) -> &mut Self {
        self.spend_until(usize::MAX)
    }

    /// Ends a filter by using up all the placeholders that the query's last piece does not have.
    pub fn spend_before(&mut self, last: Span) -> &mut Self {
        let has_none = self.before(last.start) == self.before(last.end);
        self.text(" AND").spend_until(if has_none { usize::MAX } else { last.start })
    }

    /// An expression, after using up the placeholders before it.
    pub fn value(&mut self, value: Span) -> &mut Self {
        if self.owed(value.start) == 0 {
            return self.text("(").piece(value).text(")");
        }
        self.text("IF(").spend_until(value.start).text(",").piece(value).text(", NULL)")
    }

    /// Other text in place of an expression, whose placeholders it uses up.
    pub fn instead_of(&mut self, value: Span, text: &str) -> &mut Self {
        if self.owed(value.end) == 0 {
            return self.text(text);
        }
        self.text("IF(").spend_until(value.end).text(",").text(text).text(", NULL)")
    }

    /// The query, unless its placeholders no longer line up with the arguments.
    pub fn finish(self) -> Option<String> {
        (self.in_order && self.owed(usize::MAX) == 0).then_some(self.sql)
    }

    /// Goes on with a filter so that it names these WITH entries. MySQL gives the placeholders of an entry that
    /// nothing names a type that sqlx can't read.
    pub fn naming(&mut self, entries: impl IntoIterator<Item = impl std::fmt::Display>) -> &mut Self {
        if self.source.flavor == Flavor::MySql && !self.source.positional.is_empty() {
            entries.into_iter().for_each(|name| {
                _ = write!(self.sql, " /*!80001 AND (TRUE OR EXISTS (SELECT 1 FROM {name})) */ ")
            });
        }
        self
    }

    /// The same for all of a WITH list.
    pub fn naming_all(&mut self, with: &With) -> &mut Self {
        let source = self.source;
        self.naming(with.ctes.iter().map(|cte| source.token(cte.head.start)))
    }

    /// Whether placeholders before this token are yet to be used up.
    pub fn owes(&self, token: usize) -> bool {
        self.owed(token) > 0
    }

    /// Whether the span has placeholders that are counted.
    pub fn counts(&self, span: Span) -> bool {
        self.source.flavor == Flavor::MySql && self.before(span.start) < self.before(span.end)
    }

    fn before(&self, token: usize) -> usize {
        self.source.positional.partition_point(|at| *at < token)
    }

    fn owed(&self, token: usize) -> usize {
        if self.source.flavor == Flavor::MySql { self.before(token).saturating_sub(self.used) } else { 0 }
    }
}
