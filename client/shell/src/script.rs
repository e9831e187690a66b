//! Finds where typed statements end.

use sqlparser::{
    dialect::{MySqlDialect, PostgreSqlDialect, SQLiteDialect},
    tokenizer::{Location, Token, Tokenizer, Whitespace},
};

use crate::options::Dialect;

/// Splits text into its whole statements, without their semicolons, and the unfinished rest.
/// The rest is empty if it holds only spaces and comments.
pub fn split(text: &str, dialect: Dialect) -> (Vec<&str>, &str) {
    let dialect: &dyn sqlparser::dialect::Dialect = match dialect {
        Dialect::Postgres => &PostgreSqlDialect {},
        Dialect::Mysql => &MySqlDialect {},
        Dialect::Sqlite => &SQLiteDialect {},
    };
    let mut tokens = Vec::new();
    // It fails on an open quote or comment, which the next line may close.
    let closed = Tokenizer::new(dialect, text)
        .with_unescape(false)
        .tokenize_with_location_into_buf(&mut tokens)
        .is_ok();

    // SQLite lets the end of the text close a comment, but more text is to come.
    let in_comment = matches!(
        tokens.last().map(|last| &last.token),
        Some(Token::Whitespace(Whitespace::MultiLineComment(_)))
    );
    let closed = closed && (!in_comment || text.ends_with("*/"));

    let mut places = text.char_indices().scan(Location::new(1, 1), |next, (offset, c)| {
        let place = *next;
        *next = if c == '\n' {
            Location::new(place.line + 1, 1)
        } else {
            Location::new(place.line, place.column + 1)
        };
        Some((place, offset))
    });
    let (mut statements, mut start, mut blank) = (Vec::new(), 0, true);
    for token in tokens {
        match token.token {
            Token::Whitespace(_) => {}
            Token::SemiColon => {
                let Some((_, end)) = places.find(|(place, _)| *place == token.span.start) else { break };
                statements.extend((!blank).then(|| text[start..end].trim()));
                (start, blank) = (end + 1, true);
            }
            _ => blank = false,
        }
    }
    (statements, if blank && closed { "" } else { &text[start..] })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_semicolon_ends_a_statement() {
        let text = "select 'é;', $$;\n$$ -- ;\n; ;/* ; */ select 2; -- done\n";
        assert_eq!(
            split(text, Dialect::Postgres),
            (vec!["select 'é;', $$;\n$$ -- ;", "/* ; */ select 2"], "")
        );
        assert_eq!(split("select 'a\\';', `;`; sel", Dialect::Mysql), (vec!["select 'a\\';', `;`"], " sel"));
        assert_eq!(split("select 'a\\'; select ';", Dialect::Sqlite), (vec!["select 'a\\'"], " select ';"));
        for dialect in [Dialect::Postgres, Dialect::Mysql, Dialect::Sqlite] {
            assert_eq!(split("/* ;\n", dialect), (vec![], "/* ;\n"));
            assert_eq!(split("/* ;\n*/", dialect), (vec![], ""));
        }
    }
}
