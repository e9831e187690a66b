//! A statement's tokens, with their exact places in its text.
//!
//! Rewriting cuts the caller's own text at these places. Printing a syntax tree would change literals.

use sqlparser::{
    dialect::{Dialect, MySqlDialect, PostgreSqlDialect, SQLiteDialect},
    tokenizer::{Location, Token as Lexeme, Tokenizer},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flavor {
    Postgres,
    MySql,
    Sqlite,
}

impl Flavor {
    pub(super) fn grammar(self) -> &'static dyn Dialect {
        match self {
            Self::Postgres => &PostgreSqlDialect {},
            Self::MySql => &MySqlDialect {},
            Self::Sqlite => &SQLiteDialect {},
        }
    }

    pub fn quote(self, name: &str) -> String {
        match self {
            Self::MySql => format!("`{}`", name.replace('`', "``")),
            _ => format!("\"{}\"", name.replace('"', "\"\"")),
        }
    }

    /// Whether two names, as read by [`Source::name`], are the same column or alias.
    pub fn same_name(self, a: &str, b: &str) -> bool {
        match self {
            Self::Postgres => a == b,
            Self::MySql => a.chars().flat_map(char::to_lowercase).eq(b.chars().flat_map(char::to_lowercase)),
            Self::Sqlite => a.eq_ignore_ascii_case(b),
        }
    }
}

/// A run of tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: usize,
    pub end: usize,
}

pub(crate) fn span(start: usize, end: usize) -> Span {
    Span { start, end: end.max(start) }
}

impl Span {
    pub fn len(self) -> usize {
        self.end - self.start
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    pub fn all(self) -> std::ops::Range<usize> {
        self.start..self.end
    }
}

#[derive(Debug)]
pub(crate) enum Kind {
    Word,
    Quoted(Box<str>),
    Text,
    Placeholder,
    /// With the index of its closing bracket.
    Open(usize),
    Other,
}

#[derive(Debug)]
struct Token {
    kind: Kind,
    from: usize,
    to: usize,
}

#[derive(Debug)]
pub(crate) struct Source {
    pub flavor: Flavor,
    text: Box<str>,
    tokens: Vec<Token>,
    /// The tokens that are a bare `?`.
    pub positional: Vec<usize>,
    pub nesting: usize,
    /// It has a `/*! */` comment, which some servers run and others skip.
    pub versioned: bool,
}

impl Source {
    pub fn read(flavor: Flavor, text: &str) -> Result<Self, String> {
        let tokens = Vec::new();
        let positional = Vec::new();
        let mut source = Self { flavor, text: text.into(), tokens, positional, nesting: 0, versioned: false };
        if let Err(why) = source.scan(text) {
            // sqlparser rejects an escape for a byte that is no character by itself.
            let masked = ["\\2", "\\3", "\\x"]
                .iter()
                .fold(text.to_owned(), |text, escape| text.replace(escape, "\\_"));
            // It also takes a comment that follows an operator for a part of that.
            let touching = "|&<>=~!@#%^?+".chars().flat_map(|end| [format!("{end}/*"), format!("{end}--")]);
            let masked = touching.fold(masked, |text, both| text.replace(&both, &format!(" {}", &both[1..])));
            source.scan(&masked).map_err(|_| why)?;
        }
        if flavor == Flavor::MySql && source.hides_code(text) {
            // Read it as a server that runs the comments would. The offsets stay the same.
            source.versioned = true;

            let opened = text.replace("/*M!", "    ").replace("/*!", "   ");
            source.scan(&opened)?;
        }
        Ok(source)
    }

    fn scan(&mut self, text: &str) -> Result<(), String> {
        self.tokens.clear();
        self.positional.clear();
        // sqlparser would expand these comments, with wrong places.
        let masked = text.replace("/*!", "/* ");
        let lexemes = Tokenizer::new(self.flavor.grammar(), &masked).tokenize_with_location();
        let mut cursor = Cursor { text, byte: 0, at: Location::new(1, 1) };
        let mut open = Vec::new();
        for lexeme in lexemes.map_err(|_| "a quote or a comment is never closed")? {
            let (from, to) = (cursor.reach(lexeme.span.start), cursor.reach(lexeme.span.end));
            let index = self.tokens.len();
            let kind = match lexeme.token {
                Lexeme::Whitespace(_) => continue,
                Lexeme::Word(word) if word.quote_style.is_some() => Kind::Quoted(word.value.into()),
                Lexeme::Word(_) => Kind::Word,
                Lexeme::Placeholder(_) => Kind::Placeholder,
                Lexeme::Number(..) => Kind::Other,
                Lexeme::LParen | Lexeme::LBracket => {
                    open.push(index);
                    self.nesting = self.nesting.max(open.len());
                    Kind::Open(index)
                }
                Lexeme::RParen | Lexeme::RBracket => {
                    let opener = open.pop().ok_or("a bracket is closed but never opened")?;
                    self.tokens[opener].kind = Kind::Open(index);
                    Kind::Other
                }
                _ if text[from..to].ends_with(['\'', '"', '$']) => Kind::Text,

                _ if text[from..to].contains("/*") || text[from..to].contains("--") => {
                    return Err("a comment follows an operator with no space between".into());
                }
                _ => Kind::Other,
            };
            if matches!(kind, Kind::Placeholder) && &text[from..to] == "?" {
                self.positional.push(index);
            }
            self.tokens.push(Token { kind, from, to });
        }
        if open.is_empty() { Ok(()) } else { Err("a bracket is never closed".into()) }
    }

    fn hides_code(&self, text: &str) -> bool {
        let starts = std::iter::once(0).chain(self.tokens.iter().map(|token| token.to));
        let ends = self.tokens.iter().map(|token| token.from).chain([text.len()]);
        starts.zip(ends).any(|(from, to)| text[from..to].contains("/*!") || text[from..to].contains("/*M!"))
    }

    pub fn whole(&self) -> Span {
        span(0, self.tokens.len())
    }

    pub fn original(&self) -> &str {
        &self.text
    }

    pub fn kind(&self, at: usize) -> &Kind {
        self.tokens.get(at).map_or(&Kind::Other, |token| &token.kind)
    }

    pub fn token(&self, at: usize) -> &str {
        self.tokens.get(at).map_or("", |token| &self.text[token.from..token.to])
    }

    /// The text from the first token to the last, with the comments and hints between them.
    pub fn text(&self, span: Span) -> &str {
        if span.is_empty() {
            ""
        } else {
            &self.text[self.tokens[span.start].from..self.tokens[span.end - 1].to]
        }
    }

    /// Whether the token is this symbol, or this keyword and not part of a qualified name.
    pub fn is(&self, at: usize, word: &str) -> bool {
        self.token(at).eq_ignore_ascii_case(word)
            && !(matches!(self.kind(at), Kind::Word) && self.token(at.wrapping_sub(1)) == ".")
    }

    pub fn is_any(&self, at: usize, words: &[&str]) -> bool {
        words.iter().any(|word| self.is(at, word))
    }

    pub fn has(&self, span: Span, words: &[&str]) -> bool {
        span.all().any(|at| self.is_any(at, words))
    }

    /// The first token from here that is none of the words.
    pub fn skip(&self, mut at: usize, words: &[&str]) -> usize {
        while self.is_any(at, words) {
            at += 1;
        }
        at
    }

    /// The token after this one, or after the bracket that it opens.
    pub fn next(&self, at: usize) -> usize {
        if let Kind::Open(close) = self.kind(at) { close + 1 } else { at + 1 }
    }

    pub fn inside(&self, open: usize) -> Span {
        span(open + 1, self.next(open) - 1)
    }

    /// The tokens that no bracket within the span encloses.
    pub fn top(&self, span: Span) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(span.start), |at| Some(self.next(*at)))
            .take_while(move |at| *at < span.end)
    }

    /// The first of these keywords at the span's top level, or its end.
    pub fn find(&self, span: Span, words: &[&str]) -> usize {
        let opens_clause = |at: usize| {
            let before = at.wrapping_sub(1);
            let compares = self.is(at, "from") && self.is(before, "distinct");
            let hints = self.is_any(at, &["order", "group"]) && self.is(before, "for");
            !(compares || hints)
        };
        self.top(span).find(|at| self.is_any(*at, words) && opens_clause(*at)).unwrap_or(span.end)
    }

    pub fn split(&self, list: Span, separator: &str) -> Vec<Span> {
        let ends = self.top(list).filter(|at| self.is(*at, separator)).chain([list.end]);
        let mut start = list.start;
        let pieces = ends.map(|end| span(std::mem::replace(&mut start, end + 1), end));
        pieces.filter(|piece| !piece.is_empty()).collect()
    }

    /// The span without the round brackets that enclose all of it.
    pub fn unwrapped(&self, mut span: Span) -> Span {
        while !span.is_empty() && self.is(span.start, "(") && self.next(span.start) == span.end {
            span = self.inside(span.start);
        }
        span
    }

    pub fn starts_query(&self, at: usize) -> bool {
        self.is_any(self.skip(at, &["("]), &["select", "with", "values", "table"])
    }

    /// The identifier at this token, as the catalog spells it.
    pub fn name(&self, at: usize) -> Option<String> {
        let token = self.token(at);
        match self.kind(at) {
            Kind::Word if self.flavor == Flavor::Postgres => Some(token.to_ascii_lowercase()),
            Kind::Word => Some(token.to_owned()),
            Kind::Quoted(name) => Some(name.to_string()),
            _ => None,
        }
    }

    /// The parts of a dotted name, and the token after it.
    pub fn path(&self, mut at: usize) -> (Vec<String>, usize) {
        let mut parts = Vec::new();
        // Where a name must stand, MySQL's ANSI_QUOTES and SQLite read a string as one.
        let quoted = |at| self.token(at).get(1..self.token(at).len().saturating_sub(1)).map(str::to_owned);
        while let Some(part) =
            self.name(at).or_else(|| matches!(self.kind(at), Kind::Text).then(|| quoted(at))?)
        {
            parts.push(part);
            if !self.is(at + 1, ".") || self.is(at + 2, "*") {
                return (parts, at + 1);
            }
            at += 2;
        }
        (parts, at)
    }
}

/// Turns sqlparser's lines and columns into byte offsets, in one pass.
struct Cursor<'a> {
    text: &'a str,
    byte: usize,
    at: Location,
}

impl Cursor<'_> {
    fn reach(&mut self, target: Location) -> usize {
        for character in self.text[self.byte..].chars() {
            if self.at >= target {
                break;
            }
            self.byte += character.len_utf8();
            self.at = match character {
                '\n' => Location::new(self.at.line + 1, 1),
                _ => Location::new(self.at.line, self.at.column + 1),
            };
        }
        self.byte
    }
}
