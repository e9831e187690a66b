//! The five databases under test, and the macros that turn one function into a test on each.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Sqlite,
    Postgres,
    NewestPostgres,
    MariaDb,
    MySql,
}

impl Engine {
    pub fn is_postgres(self) -> bool {
        matches!(self, Self::Postgres | Self::NewestPostgres)
    }

    /// MySQL or MariaDB.
    pub fn is_mysql(self) -> bool {
        matches!(self, Self::MariaDb | Self::MySql)
    }

    /// The one of three spellings that is this engine's.
    pub fn pick<T>(self, postgres: T, mysql: T, sqlite: T) -> T {
        match self {
            Self::Postgres | Self::NewestPostgres => postgres,
            Self::MariaDb | Self::MySql => mysql,
            Self::Sqlite => sqlite,
        }
    }

    /// The URL of a server on which tests may create databases and roles.
    pub fn server_url(self) -> String {
        let variable = match self {
            Self::Postgres => "TEST_POSTGRES",
            Self::NewestPostgres => "TEST_NEWEST_POSTGRES",
            Self::MariaDb => "TEST_MARIADB",
            Self::MySql => "TEST_MYSQL",
            Self::Sqlite => panic!("SQLite has no server"),
        };
        std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: use tests/run"))
    }

    /// Numbers the `?` placeholders for PostgreSQL.
    pub fn spell(self, sql: &str) -> String {
        if !self.is_postgres() || sql.contains("$1") {
            return sql.to_owned();
        }
        let pieces = sql.split('?').enumerate();
        pieces
            .map(|(index, piece)| if index == 0 { piece.to_owned() } else { format!("${index}{piece}") })
            .collect()
    }
}

/// Makes the tests `NAME::on_sqlite`, `NAME::on_postgres` and so on from `async fn NAME(Engine)`.
/// Written `NAME<DB>`, the function also gets the engine's sqlx type.
#[macro_export]
macro_rules! on_every_engine {
    ($($name:ident $(<$db:ident>)?),+ $(,)?) => {
        $($crate::on_engines!([sqlite postgres newest_postgres mariadb mysql] $name $(<$db>)?);)+
    };
}

/// As [`on_every_engine`], without SQLite.
#[macro_export]
macro_rules! on_every_server {
    ($($name:ident $(<$db:ident>)?),+ $(,)?) => {
        $($crate::on_engines!([postgres newest_postgres mariadb mysql] $name $(<$db>)?);)+
    };
}

/// As [`on_every_engine`], for the engines listed: `on_engines!([mariadb mysql] first, second)`.
#[macro_export]
macro_rules! on_engines {
    ($engines:tt $($name:ident $(<$db:ident>)?),+ $(,)?) => {
        $($crate::engine_tests!($engines $name [$($db)?]);)+
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! engine_tests {
    ([$($engine:ident)+] $name:ident $generic:tt) => {
        mod $name {
            $($crate::engine_tests!($engine $name $generic);)+
        }
    };
    (sqlite $($rest:tt)+) => { $crate::engine_tests!(@test [] on_sqlite Sqlite Sqlite $($rest)+); };
    (postgres $($rest:tt)+) => {
        $crate::engine_tests!(@test ["needs PostgreSQL"] on_postgres Postgres Postgres $($rest)+);
    };
    (newest_postgres $($rest:tt)+) => {
        $crate::engine_tests!(@test ["needs the newest PostgreSQL"] on_newest_postgres NewestPostgres Postgres $($rest)+);
    };
    (mariadb $($rest:tt)+) => { $crate::engine_tests!(@test ["needs MariaDB"] on_mariadb MariaDb MySql $($rest)+); };
    (mysql $($rest:tt)+) => { $crate::engine_tests!(@test ["needs MySQL"] on_mysql MySql MySql $($rest)+); };
    (@test [$($needs:literal)?] $test:ident $engine:ident $db:ident $name:ident $generic:tt) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        $(#[ignore = $needs])?
        async fn $test() {
            $crate::engine_tests!(@function $name $db $generic)($crate::Engine::$engine).await
        }
    };
    (@function $name:ident $db:ident []) => { super::$name };
    (@function $name:ident $db:ident [$generic:ident]) => { super::$name::<::sqlx::$db> };
}
