//! What a trigger's or a function's body may do, judged from its words. In doubt, it writes.

use super::{
    calls::Calls,
    tokens::{Flavor, Kind, Source, Span},
};

const WRITES: &[&str] = &[
    "insert", "update", "delete", "merge", "replace", "truncate", "execute", "call", "create", "alter",
    "drop", "copy", "refresh", "grant", "revoke", "commit", "rollback", "prepare", "import", "outfile",
    "dumpfile",
];

pub(super) const WRITES_ROWS: &str = "writes rows";

#[derive(Debug, Default)]
pub(crate) struct Body {
    /// Why running it again, or not undoing it, is unsafe.
    pub harm: Option<&'static str>,
    /// It may end the statement with an error.
    pub raises: bool,
    pub calls: Calls,
    /// The session's variables that it reads.
    pub session: Vec<String>,
}

impl Body {
    pub fn harmful(harm: &'static str) -> Self {
        Self { harm: Some(harm), ..Self::default() }
    }

    pub fn read(flavor: Flavor, text: &str) -> Self {
        let source = Source::read(flavor, text);
        source.map_or(Self::harmful("can't be read"), |source| Self::within(&source, source.whole()))
    }

    pub fn within(source: &Source, text: Span) -> Self {
        let variable = |at: usize| {
            let of_setting = source.is(at.wrapping_sub(1), "(")
                && source.token(at.wrapping_sub(2)).eq_ignore_ascii_case("current_setting");
            let name = if of_setting { source.token(at).trim_matches('\'') } else { source.token(at) };
            is_session_variable(source.flavor, name).then(|| name.to_owned())
        };
        let session = text.all().filter_map(variable).collect();
        Self {
            harm: harm(source, text),
            raises: raises(source, text),
            calls: Calls::within(source, text),
            session,
        }
    }
}

/// An application's own, as `app.user` or `@user`, and no setting of the server's.
pub(crate) fn is_session_variable(flavor: Flavor, name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    match flavor {
        Flavor::Postgres => name.contains('.') && name.split('.').all(is_word),
        Flavor::MySql => name.strip_prefix('@').is_some_and(is_word),
        Flavor::Sqlite => false,
    }
}

pub(super) fn harm(source: &Source, text: Span) -> Option<&'static str> {
    let writes = |at: usize| {
        let innocent = source.is_any(at.wrapping_sub(1), &["for", "key"]) || source.is(at + 1, "(");
        source.is_any(at, WRITES) && (!innocent || source.is_any(at, &["execute", "copy"]))
    };
    let locks = |at: usize| {
        let strength = source.skip(at + 1, &["no", "key"]);
        (source.is(at, "for")
            && source.is_any(strength, &["update", "share"])
            && !source.is(strength + 1, "in"))
            || (source.is(at, "lock") && source.is(at + 1, "in"))
    };
    let writes = text.all().any(writes).then_some(WRITES_ROWS);
    writes.or_else(|| text.all().any(locks).then_some("locks rows, which could hold undecided writes"))
}

pub(super) fn raises(source: &Source, text: Span) -> bool {
    text.all().any(|at| {
        source.is_any(at, &["signal", "resignal", "assert"])
            || (source.is(at, "raise")
                && !source.is_any(at + 1, &["notice", "debug", "log", "info", "warning"]))
    })
}

/// The names in an expression, some of which are columns.
pub(crate) fn mentions(source: &Source, within: Span) -> impl Iterator<Item = String> {
    let named = |at: &usize| matches!(source.kind(*at), Kind::Word | Kind::Quoted(_));
    within.all().filter(named).filter_map(|at| source.name(at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_judged_by_what_it_writes_and_locks() {
        let harm = |flavor, text| Body::read(flavor, text).harm.unwrap_or_default();
        assert_eq!(harm(Flavor::Postgres, "begin execute ('x'); end"), WRITES_ROWS);
        assert_eq!(harm(Flavor::MySql, "select replace(a, 'x', '') from t"), "");
        assert_eq!(harm(Flavor::Postgres, "begin for share in select 1 loop end loop; end"), "");
        for clause in ["for update", "for no key update", "for key share", "lock in share mode"] {
            let text = format!("select a from t {clause}");
            assert!(Body::read(Flavor::MySql, &text).harm.unwrap().starts_with("locks"), "{clause}");
        }
    }
}
