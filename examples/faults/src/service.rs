//! A service in a process of its own, to kill or freeze: this program again, told what to do in JSON lines.

use std::{process::Stdio, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use rescind::{
    Error, ErrorKind, Participant, Rescind, TransactionOptions,
    failpoint::{self, Point},
};
use rescind_tests::PATIENCE;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
    sync::watch,
};

use crate::{
    book::{self, Book, Entry},
    errands::Errand,
};

pub const SETUP_VARIABLE: &str = "FAULTS_SERVICE";

#[derive(Serialize, Deserialize)]
pub struct Setup {
    coordinator: String,
    urls: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Halt at this point from now on, and say so.
    HaltAt(Point),
    /// Halt no more.
    GoOn,
    /// Post an entry to the last database, as a participant.
    Join { context: String, entry: Entry },
    /// Send, relay, or run under a key.
    Errand(Errand),
    /// Register the step that credits the last database.
    RegisterStep,
    /// Run that step, as a participant.
    RunStep { context: String, transfer: i64 },
    /// Post an entry to each database as one transaction, and then commit unless `declined`.
    Transfer { entries: [(usize, Entry); 2], declined: bool },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum News {
    Ready,
    Halted,
    Joined {
        reply: String,
        error: Option<String>,
    },
    /// An attempt has begun.
    Began {
        transfer: i64,
        xid: String,
    },
    Told {
        transfer: i64,
        told: Told,
    },
}

/// What a transfer's caller heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Told {
    Committed,
    RolledBack,
    Unknown,
    /// It died first.
    Nothing,
}

impl Told {
    pub fn of<T>(ended: &Result<T>) -> Self {
        match ended {
            Ok(_) => Self::Committed,
            Err(error) if error.downcast_ref().map(Error::kind) == Some(ErrorKind::Unknown) => Self::Unknown,
            Err(_) => Self::RolledBack,
        }
    }
}

/// Dropping it is `kill -9`.
pub struct Service {
    process: Child,
    orders: ChildStdin,
    news: Lines<BufReader<ChildStdout>>,
}

impl Service {
    /// Returns once its databases are attached.
    pub async fn start(coordinator: &str, urls: &[String]) -> Result<Self> {
        let mut service = Self::spawn(coordinator, urls)?;
        service.expect(News::Ready).await?;
        Ok(service)
    }

    pub fn spawn(coordinator: &str, urls: &[String]) -> Result<Self> {
        let setup = Setup { coordinator: coordinator.to_owned(), urls: urls.to_vec() };
        let mut command = Command::new(std::env::current_exe()?);
        command.env(SETUP_VARIABLE, serde_json::to_string(&setup)?).kill_on_drop(true);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let orders = process.stdin.take().context("no input")?;
        let news = BufReader::new(process.stdout.take().context("no output")?).lines();
        Ok(Self { process, orders, news })
    }

    pub async fn order(&mut self, order: Order) -> Result<()> {
        Ok(self.orders.write_all(format!("{}\n", serde_json::to_string(&order)?).as_bytes()).await?)
    }

    /// Returns once the service will halt there.
    pub async fn halt_at(&mut self, point: Point) -> Result<()> {
        self.order(Order::HaltAt(point)).await?;
        self.expect(News::Ready).await
    }

    /// Nothing once it has died. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<News>> {
        Ok(self.news.next_line().await?.map(|line| serde_json::from_str(&line)).transpose()?)
    }

    pub async fn hear(&mut self) -> Result<News> {
        let news = tokio::time::timeout(PATIENCE, self.next()).await.context("the service says nothing")?;
        news?.context("the service died")
    }

    pub async fn expect(&mut self, wanted: News) -> Result<()> {
        let news = self.hear().await?;
        ensure!(news == wanted, "the service said {news:?}, not {wanted:?}");
        Ok(())
    }

    /// The reply to a [`Order::Join`], and the handler's error.
    pub async fn reply(&mut self) -> Result<(String, Option<String>)> {
        match self.hear().await? {
            News::Joined { reply, error } => Ok((reply, error)),
            news => bail!("the service said {news:?}, which is no reply"),
        }
    }

    pub async fn kill(&mut self) -> Result<()> {
        Ok(self.process.kill().await?)
    }

    /// `STOP` or `CONT`.
    pub async fn signal(&self, signal: &str) -> Result<()> {
        let id = self.process.id().context("the service died")?.to_string();
        ensure!(Command::new("kill").args(["-s", signal, &id]).status().await?.success(), "kill failed");
        Ok(())
    }
}

/// The service's own side. It ends with its input.
pub async fn serve(Setup { coordinator, urls }: Setup) -> Result<()> {
    let rescind = Rescind::builder(coordinator).service("faults").build()?;
    let mut books = Vec::new();
    for url in &urls {
        // It may start in the middle of an outage.
        let started = std::time::Instant::now();
        books.push(loop {
            match book::open(&rescind, url).await {
                Err(_) if started.elapsed() < PATIENCE => {
                    tokio::time::sleep(Duration::from_millis(100)).await
                }
                opened => break opened?,
            }
        });
    }
    tell(&News::Ready);

    let (mut orders, mut halt) = (BufReader::new(tokio::io::stdin()).lines(), None);
    let mut step = None;
    while let Some(line) = orders.next_line().await? {
        let (rescind, books) = (rescind.clone(), books.clone());
        match serde_json::from_str(&line)? {
            Order::HaltAt(point) => {
                let (gate, watched) = watch::channel(());
                let hook = move |_| {
                    tell(&News::Halted);
                    let mut watched = watched.clone();
                    async move { drop(watched.changed().await) }
                };
                halt = Some((failpoint::on(point, hook), gate));
                tell(&News::Ready);
            }
            Order::GoOn => drop(halt.take()),
            Order::Errand(errand) => drop(tokio::spawn(errand.run(rescind, books))),
            Order::RegisterStep => {
                step = Some(crate::scenarios::Holds::register(&rescind, &urls[urls.len() - 1]).await?);
                tell(&News::Ready);
            }
            Order::RunStep { context, transfer } => {
                let step = step.clone().context("no step is registered")?;
                take_part(rescind.join(context)?, async move { step.run(transfer).await });
            }
            Order::Join { context, entry } => {
                take_part(
                    rescind.join(context)?,
                    async move { Ok(books[books.len() - 1].post(entry).await?) },
                );
            }
            Order::Transfer { entries, declined } => {
                drop(tokio::spawn(transfer(rescind, books, entries, declined)))
            }
        }
    }
    Ok(())
}

fn take_part(participant: Participant, work: impl Future<Output = Result<()>> + Send + 'static) {
    tokio::spawn(async move {
        let (result, reply) = participant.handle(work).await;
        tell(&News::Joined { reply, error: result.err().map(|error| error.to_string()) });
    });
}

async fn transfer(rescind: Rescind, books: Vec<Arc<dyn Book>>, entries: [(usize, Entry); 2], declined: bool) {
    let transfer = entries[0].1.transfer;
    let attempt = || async {
        tell(&News::Began { transfer, xid: rescind::current_xid().unwrap_or_default().to_string() });
        for (book, entry) in entries {
            books[book].post(entry).await?;
        }
        ensure!(!declined, "declined");
        Ok(())
    };
    let told = Told::of(&rescind.retrying(TransactionOptions::new("transfer"), attempt).await);
    tell(&News::Told { transfer, told });
}

pub fn tell(news: &News) {
    println!("{}", serde_json::to_string(news).expect("news is plain data"));
}
