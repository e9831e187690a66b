//! A service in a process of its own: `rescind-sql --json`.

use std::{process::Stdio, time::Duration};

use rescind_sql::{Argument, Output};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
};

use crate::{PATIENCE, program};

/// An error that the shell reported.
#[derive(Debug, Deserialize)]
pub struct Failure {
    pub kind: String,
    pub message: String,
}

pub type Reply<T = Value> = Result<T, Failure>;

/// Dropping it is `kill -9`.
pub struct Shell {
    _process: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

impl Shell {
    pub async fn start(coordinator: &str, url: &str, flags: &[&str]) -> Self {
        Self::try_start(coordinator, url, flags).await.expect("the shell attaches")
    }

    pub async fn try_start(coordinator: &str, url: &str, flags: &[&str]) -> Reply<Self> {
        let mut command = Command::from(program("rescind-sql"));
        command.args(["--json", "--coordinator", coordinator, "--db", url]).args(flags).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.spawn().expect("rescind-sql starts");
        let input = process.stdin.take().expect("piped");
        let output = BufReader::new(process.stdout.take().expect("piped")).lines();
        let mut log = BufReader::new(process.stderr.take().expect("piped")).lines();
        // Through `eprintln`, so that it shows only with a test that failed.
        tokio::spawn(async move {
            while let Ok(Some(line)) = log.next_line().await {
                eprintln!("rescind-sql: {line}");
            }
        });
        let mut shell = Self { _process: process, input, output };
        shell.reply().await.map(|_| shell)
    }

    pub async fn send_line(&mut self, line: &[u8]) {
        self.input.write_all(&[line, b"\n"].concat()).await.expect("the shell reads");
    }

    pub async fn send_sql(&mut self, sql: &str, arguments: &[Argument]) {
        self.send_line(json!({"op": "sql", "sql": sql, "args": arguments}).to_string().as_bytes()).await;
    }

    /// The next reply, if it comes in time.
    pub async fn poll<T: for<'de> Deserialize<'de>>(&mut self, wait: Duration) -> Option<Reply<T>> {
        let line = tokio::time::timeout(wait, self.output.next_line()).await.ok()?;
        let reply: Value =
            serde_json::from_str(&line.expect("text").expect("the shell lives")).expect("JSON");
        Some(match reply["ok"].as_bool().expect("`ok`") {
            true => Ok(serde_json::from_value(reply).expect("a reply's fields")),
            false => Err(serde_json::from_value(reply).expect("an error's fields")),
        })
    }

    pub async fn reply(&mut self) -> Reply {
        self.poll(PATIENCE).await.expect("a reply in time")
    }

    /// The reply to [`Self::send_sql`].
    pub async fn output(&mut self) -> Reply<Output> {
        self.poll(PATIENCE).await.expect("a reply in time")
    }

    pub async fn ask(&mut self, request: Value) -> Reply {
        self.send_line(request.to_string().as_bytes()).await;
        self.reply().await
    }

    /// An operation that takes no fields.
    pub async fn try_op(&mut self, op: &str) -> Reply {
        self.ask(json!({"op": op})).await
    }

    pub async fn op(&mut self, op: &str) -> Value {
        self.try_op(op).await.unwrap_or_else(|failure| panic!("{op}: {failure:?}"))
    }

    /// Begins a global transaction with a deadline that a slow machine won't reach.
    pub async fn begin(&mut self) -> Value {
        self.ask(json!({"op": "begin", "timeout_ms": 5 * PATIENCE.as_millis()})).await.expect("begin")
    }

    pub async fn try_sql(&mut self, sql: &str, arguments: &[Argument]) -> Reply<Output> {
        self.send_sql(sql, arguments).await;
        self.output().await
    }

    pub async fn sql(&mut self, sql: &str) -> Output {
        self.try_sql(sql, &[]).await.unwrap_or_else(|failure| panic!("{sql:.300}: {failure:?}"))
    }

    /// Runs a statement that must be refused as unsupported, and returns the message.
    pub async fn refused(&mut self, sql: &str) -> String {
        match self.try_sql(sql, &[]).await {
            Err(failure) if failure.kind == "unsupported" => failure.message,
            other => panic!("{sql:.300} should be refused, and gave {other:?}"),
        }
    }
}
