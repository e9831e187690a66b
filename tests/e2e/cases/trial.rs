//! Plays one case through `rescind-sql`, every way that it can end, and holds each against the twin.

use std::time::Duration;

use rescind_tests::{Dump, Engine, PATIENCE, Shell, TestDb};

use super::{
    format::{Case, Expect, Step},
    twin::{Answer, Twin, assert_same_answer, run_plain},
};

/// A statement that is silent for this long is taken to wait. On a slow machine that can only let a fault
/// slip to the comparison of rows; it can't fail a good run.
const SILENCE: Duration = Duration::from_millis(250);

pub struct Trial<'a> {
    pub engine: Engine,
    pub coordinator: &'a str,
    pub case: &'a Case,
}

struct Refused;

impl Trial<'_> {
    pub async fn hold(&self) {
        match &self.case.second {
            Some(second) => self.race(second).await,
            None if self.case.outside.is_empty() => self.commit_and_roll_back().await,
            None => self.outside_write().await,
        }
    }

    async fn twin(&self, steps: &[Step]) -> Twin {
        Twin::play(self.engine, self.case, steps).await
    }

    async fn shell(&self, db: &TestDb) -> Shell {
        let counters = self.case.counters.iter().flat_map(|name| ["--counter", name]);
        let flags: Vec<_> = counters.chain(["--lock-wait-ms", "30000"]).collect();
        Shell::start(self.coordinator, &db.url, &flags).await
    }

    /// Against another database, in which the volatile columns took other values.
    async fn assert_like_twin(&self, db: &TestDb, wanted: &Dump, when: &str) {
        assert_rows(db, wanted, &[&self.case.volatile[..], &self.case.stamped].concat(), when).await;
    }

    /// Runs steps until one is refused, which must change nothing. `held` says that a local transaction is open.
    async fn play(
        &self,
        shell: &mut Shell,
        db: &TestDb,
        steps: &[Step],
        answers: &[Answer],
        held: bool,
    ) -> Result<(), Refused> {
        for (step, answer) in steps.iter().zip(answers) {
            match step {
                Step::Plain(sql) => drop(db.run(sql).await),
                Step::Savepoint => drop(shell.op("local_begin").await),
                Step::Release => drop(shell.op("local_commit").await),
                Step::RollbackTo => drop(shell.op("local_rollback").await),
                Step::Sql(sql) => {
                    // PostgreSQL goes on after an error only from a savepoint. The others must do without.
                    let guarded = held && answer.is_err() && self.engine.is_postgres();
                    if guarded {
                        shell.op("local_begin").await;
                    }
                    let before = if self.case.expect == Expect::Undo { None } else { Some(db.dump().await) };
                    match (shell.try_sql(&sql.spelt(self.engine), &sql.args).await, before) {
                        (Err(failure), Some(before)) if failure.kind == "unsupported" => {
                            assert_rows(db, &before, &[], "a refused statement").await;
                            return Err(Refused);
                        }
                        (reply, _) => assert_same_answer(self.engine, self.case, &sql.sql, reply, answer),
                    }
                    if guarded {
                        shell.op("local_rollback").await;
                    }
                }
            }
        }
        Ok(())
    }

    async fn commit_and_roll_back(&self) {
        let Case { run, expect, no_change, generated, .. } = self.case;
        let committed = self.twin(run).await;
        if *expect != Expect::Refuse && !generated {
            committed.assert_valid(run);
        }
        let migrations: Vec<_> = run.iter().filter(|step| matches!(step, Step::Plain(_))).cloned().collect();
        let migrated = if migrations.is_empty() { None } else { Some(self.twin(&migrations).await.end) };
        let changes = committed.end.difference(migrated.as_ref().unwrap_or(&committed.start), &[]).is_some();
        assert!(changes || *no_change || *expect == Expect::Refuse, "the case is wrong: it changes nothing");

        for (held, end) in [(false, "rollback"), (false, "commit"), (true, "rollback"), (true, "commit")] {
            if held && migrated.is_some() {
                continue; // The migration would wait for the local transaction.
            }
            let when =
                format!("{end} of {}", if held { "one local transaction" } else { "a branch a statement" });
            let db = TestDb::new(self.engine, &self.case.setup).await;
            let start = db.dump().await;
            let mut shell = self.shell(&db).await;
            shell.begin().await;
            if held {
                shell.op("local_begin").await;
            }
            let ran = self.play(&mut shell, &db, run, &committed.answers, held).await.is_ok();
            assert!(!ran || *expect != Expect::Refuse, "it ran, and should have been refused");
            if ran && held {
                shell.op("local_commit").await;
            }
            let end = if ran { end } else { "rollback" };
            shell.try_op(end).await.unwrap_or_else(|failure| panic!("{when}: {failure:?}"));
            match &migrated {
                _ if end == "commit" => self.assert_like_twin(&db, &committed.end, &when).await,
                Some(migrated) => self.assert_like_twin(&db, migrated, &when).await,
                None => assert_rows(&db, &start, &self.case.stamped, &when).await,
            }
            db.drained().await;
        }
    }

    async fn outside_write(&self) {
        let Case { run, outside, .. } = self.case;
        let both = [&run[..], outside].concat();
        let twin = self.twin(&both).await;
        twin.assert_valid(&both);

        let db = TestDb::new(self.engine, &self.case.setup).await;
        let mut shell = self.shell(&db).await;
        shell.begin().await;
        if self.play(&mut shell, &db, run, &twin.answers, false).await.is_err() {
            return;
        }
        run_plain(&db, outside).await;
        let before = db.dump().await;
        if self.case.conflict {
            let failure = shell.try_op("rollback").await.expect_err("the rollback should stop");
            assert_eq!(failure.kind, "dirty_write", "{}", failure.message);
            assert_rows(&db, &before, &[], "a stopped rollback").await;
            assert_ne!(db.undo_records().await, 0, "a stopped rollback keeps its undo records");
        } else {
            shell.op("rollback").await;
            self.assert_like_twin(&db, &self.twin(outside).await.end, "rollback").await;
            db.drained().await;
        }
    }

    /// However A and B end, the outcome is that of running the kept ones one after the other.
    async fn race(&self, second: &Step) {
        let Case { first, then, waits, overtakes, .. } = self.case;
        let Step::Sql(sql) = second else { panic!("the case is wrong: `second` is a statement") };
        let (a_steps, b_steps) = ([&first[..], then].concat(), std::slice::from_ref(second));
        let a_alone = self.twin(&a_steps).await;
        a_alone.assert_valid(&a_steps);
        let b_alone = self.twin(b_steps).await;
        let both =
            self.twin(&if *overtakes { [b_steps, &a_steps] } else { [&a_steps, b_steps] }.concat()).await;

        for (a_end, b_end, held) in [
            ("commit", Some("commit"), false),
            ("rollback", Some("commit"), false),
            ("rollback", Some("rollback"), false),
            ("rollback", None, false),
            ("rollback", Some("commit"), true),
        ] {
            let when =
                format!("A's {a_end} and B's {}, hand-held: {held}", b_end.unwrap_or("lone statement"));
            let (answer, wanted) = match (a_end, b_end) {
                ("commit", _) => (&both.answers[if *overtakes { 0 } else { a_steps.len() }], &both.end),
                (_, Some("rollback")) => (&b_alone.answers[0], &b_alone.start),
                _ => (&b_alone.answers[0], &b_alone.end),
            };
            let db = TestDb::new(self.engine, &self.case.setup).await;
            let (mut a, mut b) = tokio::join!(self.shell(&db), self.shell(&db));
            a.begin().await;
            if self.play(&mut a, &db, first, &a_alone.answers, false).await.is_err() {
                return;
            }
            if b_end.is_some() {
                b.begin().await;
            }
            if held {
                b.op("local_begin").await;
            }
            b.send_sql(&sql.spelt(self.engine), &sql.args).await;
            let mut reply = b.poll(if *waits { SILENCE } else { PATIENCE }).await;
            if *waits {
                assert!(reply.is_none(), "before {when}: B did not wait, and gave {reply:?}");
                let _ = self.play(&mut a, &db, then, &a_alone.answers[first.len()..], false).await;
                a.op(a_end).await;
                reply = Some(b.output().await);
            }
            let reply = reply.expect("B should not wait");
            assert_same_answer(self.engine, self.case, &format!("{}\n  ({when})", sql.sql), reply, answer);
            if held {
                b.op(if answer.is_ok() { "local_commit" } else { "local_rollback" }).await;
            }
            if !*waits {
                a.op(a_end).await;
            }
            if let Some(b_end) = b_end {
                b.op(if answer.is_ok() { b_end } else { "rollback" }).await;
            }
            self.assert_like_twin(&db, wanted, &when).await;
            db.drained().await;
        }
    }
}

async fn assert_rows(db: &TestDb, wanted: &Dump, ignored: &[String], when: &str) {
    if let Some(difference) = db.dump().await.difference(wanted, ignored) {
        panic!("after {when}: {difference}");
    }
}
