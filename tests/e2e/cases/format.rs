//! The files in `tests/cases`, whose keys `tests/cases/README.md` explains.

use rescind_tests::{Argument, Engine};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    setup: Vec<String>,
    on: Option<Vec<Family>>,
    case: Vec<Case>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Postgres,
    Mysql,
    Mariadb,
    Sqlite,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Case {
    pub name: String,
    pub why: String,
    pub on: Option<Vec<Family>>,
    pub setup: Vec<String>,
    pub expect: Expect,
    pub run: Vec<Step>,
    pub first: Vec<Step>,
    pub second: Option<Step>,
    pub then: Vec<Step>,
    pub waits: bool,
    pub overtakes: bool,
    pub outside: Vec<Step>,
    pub conflict: bool,
    pub volatile: Vec<String>,
    pub stamped: Vec<String>,
    pub counters: Vec<String>,
    pub no_change: bool,
    /// Nobody knows beforehand which of its statements fail.
    #[serde(skip)]
    pub generated: bool,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Expect {
    #[default]
    Undo,
    UndoOrRefuse,
    Refuse,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Spelling")]
pub enum Step {
    Sql(Sql),
    /// A schema change on another connection.
    Plain(String),
    Savepoint,
    Release,
    RollbackTo,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sql {
    pub sql: String,
    #[serde(default)]
    pub args: Vec<Argument>,
    #[serde(default)]
    pub fails: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Spelling {
    Text(String),
    Sql(Sql),
    Plain { plain: String },
}

impl From<Spelling> for Step {
    fn from(spelling: Spelling) -> Self {
        match spelling {
            Spelling::Sql(sql) => Self::Sql(sql),
            Spelling::Plain { plain } => Self::Plain(plain),
            Spelling::Text(sql) => match sql.as_str() {
                "@savepoint" => Self::Savepoint,
                "@release" => Self::Release,
                "@rollback_to" => Self::RollbackTo,
                _ => Self::Sql(Sql { sql, ..Sql::default() }),
            },
        }
    }
}

impl Sql {
    /// Without arguments, a `?` is an operator or part of a literal.
    pub fn spelt(&self, engine: Engine) -> String {
        if self.args.is_empty() { self.sql.clone() } else { engine.spell(&self.sql) }
    }
}

/// A file's cases for one engine.
pub fn load(file: &str, engine: Engine) -> Vec<Case> {
    let path = format!("{}/cases/{}.toml", env!("CARGO_MANIFEST_DIR"), file.replace('_', "-"));
    let text = std::fs::read_to_string(&path).unwrap();
    let File { setup, on, case: mut cases } =
        toml::from_str(&text).unwrap_or_else(|error| panic!("{path}: {error}"));
    let family = match engine {
        Engine::MariaDb => Family::Mariadb,
        _ => engine.pick(Family::Postgres, Family::Mysql, Family::Sqlite),
    };
    cases.retain(|case| case.on.as_ref().or(on.as_ref()).is_none_or(|on| on.contains(&family)));
    for case in &mut cases {
        case.setup.splice(..0, setup.iter().cloned());
    }
    cases
}
