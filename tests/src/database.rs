//! A new, empty database, and a plain connection that looks at it past Rescind.

use rescind_sql::{Output, Statement};
use serde_json::Value;
use sqlx::{Connection, MySqlConnection, PgConnection, SqliteConnection};
use tempfile::TempDir;
use tokio::sync::Mutex;
use url::Url;

use crate::{Engine, eventually};

pub struct TestDb {
    pub engine: Engine,
    pub name: String,
    pub url: String,
    plain: Mutex<Plain>,
    roles: Vec<String>,
    _folder: Option<TempDir>,
}

enum Plain {
    Postgres(PgConnection),
    MySql(MySqlConnection),
    Sqlite(SqliteConnection),
}

impl Plain {
    async fn connect(engine: Engine, url: &str) -> Self {
        let connection = match engine {
            Engine::Postgres | Engine::NewestPostgres => PgConnection::connect(url).await.map(Self::Postgres),
            Engine::MariaDb | Engine::MySql => MySqlConnection::connect(url).await.map(Self::MySql),
            Engine::Sqlite => SqliteConnection::connect(url).await.map(Self::Sqlite),
        };
        connection.unwrap_or_else(|error| panic!("can't connect to {url}: {error}"))
    }

    async fn attempt(&mut self, statement: Statement<'_>) -> sqlx::Result<Output> {
        match self {
            Self::Postgres(connection) => statement.run(connection).await,
            Self::MySql(connection) => statement.run(connection).await,
            Self::Sqlite(connection) => statement.run(connection).await,
        }
    }

    async fn run(&mut self, sql: &str) -> Output {
        self.attempt(Statement::Text(sql)).await.unwrap_or_else(|error| panic!("{sql:.300}: {error}"))
    }
}

impl TestDb {
    pub async fn empty(engine: Engine) -> Self {
        Self::new(engine, &[""; 0]).await
    }

    /// Makes a database, and runs `setup` in it.
    pub async fn new(engine: Engine, setup: &[impl AsRef<str>]) -> Self {
        Self::named(engine, format!("e2e_{:012x}", rand::random::<u64>() >> 16), setup).await
    }

    pub async fn named(engine: Engine, name: String, setup: &[impl AsRef<str>]) -> Self {
        let folder = (engine == Engine::Sqlite).then(|| tempfile::tempdir().expect("a temporary folder"));
        let url = if let Some(folder) = &folder {
            format!("sqlite://{}/app.db?mode=rwc", folder.path().display())
        } else {
            let mut url = Url::parse(&engine.server_url()).expect("a server's URL");
            if url.query().is_none() {
                // TLS to loopback only costs time.
                url.set_query(Some(engine.pick("sslmode=disable", "ssl-mode=disabled", "")));
            }
            Plain::connect(engine, url.as_str()).await.run(&format!("create database {name}")).await;
            url.set_path(&name);
            url.into()
        };
        let plain = Mutex::new(Plain::connect(engine, &url).await);
        let db = Self { engine, name, url, plain, roles: Vec::new(), _folder: folder };
        if engine == Engine::Sqlite {
            db.run("pragma journal_mode = wal; pragma synchronous = off; pragma busy_timeout = 60000").await;
        }
        for sql in setup {
            db.run(sql.as_ref()).await;
        }
        db
    }

    /// Makes a login with no rights, which goes with the database. Returns its name in a GRANT, and its URL.
    pub async fn create_role(&mut self) -> (String, String) {
        let login = format!("{}_{}", self.name, self.roles.len());
        // A MariaDB server's anonymous local user would take precedence over one for any host.
        let role = format!("{login}{}", self.engine.pick("", "@localhost", ""));
        self.run(&format!(
            "create user {role} {} 'secret'",
            self.engine.pick("password", "identified by", "")
        ))
        .await;
        self.roles.push(role.clone());
        let mut url = Url::parse(&self.url).expect("a database's URL");
        url.set_username(&login).and(url.set_password(Some("secret"))).expect("a server's URL");
        (role, url.into())
    }

    /// The names of the tables that Rescind has made here.
    pub async fn own_tables(&self) -> Vec<String> {
        let in_schema = "select table_name as name from information_schema.tables where table_schema =";
        let (postgres, mysql) = (format!("{in_schema} 'public'"), format!("{in_schema} database()"));
        let tables =
            self.engine.pick(&*postgres, &*mysql, "select name from sqlite_schema where type = 'table'");
        let names = self.rows(tables).await;
        names.split(", ").filter(|name| crate::dump::is_own(name)).map(str::to_owned).collect()
    }

    /// Changes a PostgreSQL database's default, and ends the other sessions, which have the old one.
    pub async fn set_default(&self, setting: &str) {
        self.run(&format!("alter database {} set {setting}", self.name)).await;
        let others = "pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()";
        self.run(&format!("select count(pg_terminate_backend(pid, 60000)) from {others}")).await;
    }

    /// A plain sqlx pool, to wrap.
    pub async fn pool<DB: sqlx::Database>(&self) -> sqlx::Pool<DB> {
        sqlx::Pool::connect(&self.url).await.expect("a pool")
    }

    /// Runs a statement that may fail.
    pub async fn attempt(&self, statement: Statement<'_>) -> sqlx::Result<Output> {
        self.plain.lock().await.attempt(statement).await
    }

    /// Runs SQL, which may be several statements. Every cell comes back as text.
    pub async fn run(&self, sql: &str) -> Output {
        self.plain.lock().await.run(sql).await
    }

    /// A query's rows in one line, to compare with a literal: `1 bolt NULL, 2 nut zinc`.
    pub async fn rows(&self, sql: &str) -> String {
        let cell = |cell: &Value| match cell {
            Value::Null => "NULL".to_owned(),
            Value::String(text) => text.clone(),
            bytes => bytes.to_string(),
        };
        let rows = self.run(sql).await.rows;
        rows.iter()
            .map(|row| row.iter().map(cell).collect::<Vec<_>>().join(" "))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// A query's one integer.
    pub async fn number(&self, sql: &str) -> i64 {
        let text = self.rows(sql).await;
        text.parse().unwrap_or_else(|_| panic!("{sql} gave {text:?}, which is no integer"))
    }

    pub async fn undo_records(&self) -> i64 {
        self.number("select count(*) from undo_log").await
    }

    /// Waits until phase two has left no undo record.
    pub async fn drained(&self) {
        eventually("undo_log is empty", async || self.undo_records().await == 0).await;
    }

    async fn remove(engine: Engine, name: &str, roles: &[String]) {
        let mut server = Plain::connect(engine, &engine.server_url()).await;
        if engine.is_mysql() {
            // An open transaction would hold up the drop for ever.
            let sessions = format!("select id from information_schema.processlist where db = '{name}'");
            for session in server.run(&sessions).await.rows {
                // It may have ended meanwhile.
                let _ = server
                    .attempt(Statement::Text(&format!("kill {}", session[0].as_str().unwrap_or(""))))
                    .await;
            }
        }
        server.run(&format!("drop database {name} {}", engine.pick("with (force)", "", ""))).await;
        for role in roles {
            server.run(&format!("drop user {role}")).await;
        }
    }
}

impl Drop for TestDb {
    fn drop(&mut self) {
        if self.engine == Engine::Sqlite {
            return;
        }
        // On a thread of its own, since a runtime can't be entered from within another. A failure there
        // prints its panic, and must not hide the test's own result.
        let (engine, name, roles) = (self.engine, self.name.clone(), std::mem::take(&mut self.roles));
        let _ = std::thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
            runtime.block_on(Self::remove(engine, &name, &roles));
        })
        .join();
    }
}
