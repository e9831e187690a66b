//! The usual cast of a test: one coordinator node, one new database, and shells on it.

use rescind_tests::{Cluster, Engine, Shell, TestDb};

pub const ITEMS: [&str; 2] = [
    "create table item (id integer primary key, sku varchar(20) not null, qty integer not null)",
    "insert into item values (1, 'bolt', 10), (2, 'nut', 20), (3, 'gear', 30)",
];

pub struct Stage {
    pub db: TestDb,
    pub cluster: Cluster,
}

impl Stage {
    pub async fn new(engine: Engine, setup: &[&str]) -> Self {
        let (db, cluster) = tokio::join!(TestDb::new(engine, setup), Cluster::start(1));
        Self { db, cluster }
    }

    /// With the table of [`ITEMS`], and then `more`.
    pub async fn with_items(engine: Engine, more: &[&str]) -> Self {
        Self::new(engine, &[&ITEMS, more].concat()).await
    }

    pub async fn shell(&self, flags: &[&str]) -> Shell {
        self.shell_on(&self.db.url, flags).await
    }

    pub async fn shell_on(&self, url: &str, flags: &[&str]) -> Shell {
        Shell::start(&self.cluster.addresses(), url, flags).await
    }

    /// The statement changes something, and its rollback restores every table.
    pub async fn assert_undone(&self, shell: &mut Shell, sql: &str) {
        let start = self.db.dump().await;
        shell.begin().await;
        shell.sql(sql).await;
        assert!(self.db.dump().await.difference(&start, &[]).is_some(), "{sql:.200} changed nothing");
        shell.op("rollback").await;
        self.db.dump().await.assert_same(&start);
    }

    /// The statement is refused, with nothing changed and these words in the message.
    pub async fn assert_refused(&self, shell: &mut Shell, sql: &str, words: &[&str]) {
        let start = self.db.dump().await;
        shell.begin().await;
        let message = shell.refused(sql).await;
        assert!(
            words.iter().all(|word| message.to_lowercase().contains(word)),
            "{message:?} should say {words:?}"
        );
        self.db.dump().await.assert_same(&start);
        shell.op("rollback").await;
    }

    /// The promise at its barest: whatever the statement answers, the rollback restores every table.
    pub async fn assert_undone_or_refused(&self, shell: &mut Shell, sql: &str) {
        let start = self.db.dump().await;
        shell.begin().await;
        let reply = shell.try_sql(sql, &[]).await;
        assert!(
            reply.as_ref().err().is_none_or(|failure| failure.kind == "unsupported"),
            "{sql:.200}: {reply:?}"
        );
        shell.op("rollback").await;
        self.db.dump().await.assert_same(&start);
    }
}

/// A trigger `item_audit` that writes a row of `audit` for each update of `item`.
pub fn audit_trigger(engine: Engine) -> [&'static str; 2] {
    let trigger = engine.pick(
        "create function note() returns trigger language plpgsql security definer
           as 'begin insert into audit values (new.qty); return null; end';
         create trigger item_audit after update on item for each row execute function note()",
        "create trigger item_audit after update on item for each row insert into audit values (new.qty)",
        "create trigger item_audit after update on item begin insert into audit values (new.qty); end",
    );
    ["create table audit (qty integer)", trigger]
}
