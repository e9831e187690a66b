//! The oracle: a case's steps through plain sqlx, on a database of their own.

use rescind_tests::{Dump, Engine, Output, Reply, Statement, TestDb};

use super::format::{Case, Sql, Step};

/// What a step gave, or the database's error.
pub type Answer = Result<Output, String>;

pub struct Twin {
    pub start: Dump,
    pub answers: Vec<Answer>,
    pub end: Dump,
}

impl Twin {
    pub async fn play(engine: Engine, case: &Case, steps: &[Step]) -> Self {
        let db = TestDb::new(engine, &case.setup).await;
        let start = db.dump().await;
        let answers = run_plain(&db, steps).await;
        Self { start, answers, end: db.dump().await }
    }

    /// A case whose SQL is wrong would show nothing.
    pub fn assert_valid(&self, steps: &[Step]) {
        for (step, answer) in steps.iter().zip(&self.answers) {
            let fails = matches!(step, Step::Sql(sql) if sql.fails);
            assert_eq!(answer.is_err(), fails, "the case is wrong: plain sqlx gave {answer:?}");
        }
    }
}

pub async fn run_plain(db: &TestDb, steps: &[Step]) -> Vec<Answer> {
    let (mut answers, mut depth) = (Vec::new(), 0);
    for step in steps {
        depth -= usize::from(matches!(step, Step::Release | Step::RollbackTo));
        let sql = match (step, depth) {
            (Step::Sql(sql), _) => sql.spelt(db.engine),
            (Step::Plain(sql), _) => sql.clone(),
            (Step::Savepoint, 0) => "begin".into(),
            (Step::Savepoint, _) => format!("savepoint s{depth}"),
            (Step::Release, 0) => "commit".into(),
            (Step::Release, _) => format!("release savepoint s{depth}"),
            (Step::RollbackTo, 0) => "rollback".into(),
            (Step::RollbackTo, _) => format!("rollback to savepoint s{depth}"),
        };
        depth += usize::from(matches!(step, Step::Savepoint));
        let statement = match step {
            Step::Sql(Sql { args, .. }) => Statement::Prepared(&sql, args),
            _ => Statement::Text(&sql),
        };
        answers.push(db.attempt(statement).await.map_err(|error| format!("{sql:.200}: {error}")));
    }
    answers
}

/// Counts, generated ids, returned rows and errors must be what plain sqlx gave.
pub fn assert_same_answer(engine: Engine, case: &Case, sql: &str, reply: Reply<Output>, wanted: &Answer) {
    let (got, wanted) = match (reply, wanted) {
        (Ok(got), Ok(wanted)) => (got, wanted.clone()),
        (Err(failure), Err(_)) if failure.kind == "database" => return,
        (reply, _) => panic!(
            "{sql:.600}\n  gave {:.600}\n  and plain sqlx {:.600}",
            format!("{reply:?}"),
            format!("{wanted:?}")
        ),
    };
    let words = sql.to_lowercase();
    let writes = ["insert", "update", "delete", "replace"].iter().any(|verb| words.contains(verb));
    let [got, wanted] = [got, wanted].map(|mut output| {
        if !case.volatile.is_empty() || !case.stamped.is_empty() {
            output.rows.iter_mut().flatten().for_each(|cell| drop(cell.take()));
        }
        if !(words.starts_with("select") && words.contains("order by")) {
            output.rows.sort_by_cached_key(|row| format!("{row:?}"));
        }
        if engine == Engine::Sqlite && (!writes || words.starts_with("select")) {
            // After a read, SQLite repeats the count of the connection's last write.
            output.rows_affected = 0;
        }
        output
    });
    assert!(
        got == wanted,
        "{sql:.600}\n  gave {:.600}\n  and plain sqlx {:.600}",
        format!("{got:?}"),
        format!("{wanted:?}")
    );
}
