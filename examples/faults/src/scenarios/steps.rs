//! Transfers whose credit is a try, confirm and cancel, while the service or the leader dies.
//!
//! West plays the outside system, past Rescind: a try inserts a hold, a confirm turns it into a credit, and a
//! cancel deletes it. It remembers no cancel, so a try that came after its last one would leave a hold behind.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rescind::{Call, GlobalTransaction, Rescind, StepId, StepOf, StepOptions, Tcc, failpoint::Point};
use rescind_tests::{Engine, eventually};

use super::{Scenario, scenario, services::rolls_back};
use crate::{
    book, say,
    service::{News, Order, Service, Told},
    stage::{Stage, credit, debit},
};

const TIMEOUT: Duration = Duration::from_secs(3);
/// The transfer in whose try the service freezes itself.
const FROZEN: i64 = 9;

const IN_THE_TRY: [(Point, &str, &str); 4] = [
    (Point::BranchWritten, "record-written", "before a step is registered"),
    (Point::BranchRegistered, "record-registered", "before a step's record commits"),
    (Point::StepRecorded, "before-try", "between a step's record and its try"),
    (Point::StepTried, "after-try", "before a try's result is recorded"),
];

const IN_PHASE_TWO: [(Point, &str, &str); 3] = [
    (Point::UndoReceived, "received", "is handed out"),
    (Point::StepHandled, "called", "has run, with its record still there"),
    (Point::UndoFinished, "finished", "is about to be reported"),
];

#[derive(Clone, Copy, PartialEq)]
enum Victim {
    Service,
    Leader,
}

pub fn all() -> Vec<Scenario> {
    let mut all = Vec::new();
    for (victim, who) in [(Victim::Service, "service"), (Victim::Leader, "leader")] {
        for (point, step, when) in IN_THE_TRY {
            let (name, what) = (format!("tcc-{who}-killed-{step}"), format!("the {who} dies {when}"));
            all.push(scenario(name, what, move |urls| in_the_try(urls, victim, point)));
        }
        for (verb, told) in [("confirm", Told::Committed), ("cancel", Told::RolledBack)] {
            for (point, step, when) in IN_PHASE_TWO {
                let name = format!("tcc-{who}-killed-{verb}-{step}");
                let what = format!("the {who} dies as a {verb} {when}");
                all.push(scenario(name, what, move |urls| in_phase_two(urls, victim, point, told)));
            }
        }
    }
    all.push(scenario("tcc-try-overtaken", "a frozen service's try lands after its cancel", overtaken));
    all
}

/// The handler, in a service. Its input is the transfer.
pub struct Holds {
    url: String,
}

impl Holds {
    pub async fn register(rescind: &Rescind, url: &str) -> Result<StepOf<Self>> {
        let (options, holds) = (StepOptions::new("credit").timeout(TIMEOUT), Self { url: url.to_owned() });
        let step = match book::engine(url)? {
            Engine::Postgres => rescind.wrap(sqlx::PgPool::connect(url).await?).tcc(options, holds),
            Engine::MySql => rescind.wrap(sqlx::MySqlPool::connect(url).await?).tcc(options, holds),
            _ => rescind.wrap(sqlx::SqlitePool::connect(url).await?).tcc(options, holds),
        }?;
        step.ready().await?;
        Ok(step)
    }
}

impl Tcc for Holds {
    type Input = i64;
    type Output = ();
    type Error = anyhow::Error;

    async fn attempt(&self, id: StepId, transfer: i64) -> Result<()> {
        if transfer == FROZEN {
            crate::service::tell(&News::Halted);
            std::process::Command::new("kill")
                .args(["-s", "STOP", &std::process::id().to_string()])
                .status()?;
        }
        // Like a request that has been sent, it lands even if nobody waits for it any more.
        let url = self.url.clone();
        let hold =
            format!("insert into holds values ('{id}', {transfer}); insert into tries values ({transfer})");
        tokio::spawn(async move { book::plain(&url, &hold).await.map(drop) }).await?
    }

    async fn confirm(&self, id: StepId, transfer: i64, (): ()) -> Result<()> {
        let (book::Entry { account, amount, .. }, hold) =
            (credit(transfer), format!("from holds where id = '{id}'"));
        let sql = format!(
            "begin;
             insert into ledger (transfer, account, amount) select transfer, {account}, {amount} {hold};
             update accounts set balance = balance + {amount} where id = {account} and exists (select 1 {hold});
             delete {hold};
             commit"
        );
        book::plain(&self.url, &sql).await.map(drop)
    }

    async fn cancel(&self, id: StepId, _: i64, _: Option<()>) -> Result<()> {
        book::plain(&self.url, &format!("delete from holds where id = '{id}'")).await.map(drop)
    }
}

async fn set_the_stage(urls: [String; 2], victim: Victim) -> Result<(Stage, Service)> {
    let tables = "create table holds (id varchar(32) primary key, transfer bigint not null);
                  create table tries (transfer bigint primary key)";
    book::plain(&urls[1], tables).await?;
    let stage = Stage::new(urls, if victim == Victim::Leader { 3 } else { 1 }).await?;
    let service = service_with_handler(&stage).await?;
    Ok((stage, service))
}

async fn service_with_handler(stage: &Stage) -> Result<Service> {
    let mut service = stage.west_service().await?;
    service.order(Order::RegisterStep).await?;
    service.expect(News::Ready).await?;
    Ok(service)
}

/// Begins a transfer, debits east, and asks the service to try the credit.
async fn call(stage: &Stage, transfer: i64, service: &mut Service) -> Result<(GlobalTransaction, Call)> {
    let transaction = stage.rescind.begin("transfer").await?;
    transaction.scope(stage.east.post(debit(transfer))).await?;
    let call = transaction.scope(async { Call::start() }).await?.context("no transaction in scope")?;
    service.order(Order::RunStep { context: call.context(), transfer }).await?;
    Ok((transaction, call))
}

async fn await_reply(call: Call, service: &mut Service) -> Result<()> {
    let (reply, error) = service.reply().await?;
    ensure!(error.is_none(), "the try failed: {error:?}");
    call.finish(&reply);
    Ok(())
}

/// Kills the victim while the service is halted, and returns the service that carries on.
async fn strike(stage: &mut Stage, victim: Victim, mut service: Service) -> Result<Service> {
    service.expect(News::Halted).await?;
    if victim == Victim::Service {
        service.kill().await?;
        say!("sent the service SIGKILL, and started another with the handler");
        return service_with_handler(stage).await;
    }
    let leader = stage.cluster.leader().await;
    stage.cluster.kill(leader);
    say!("killed node {}, the leader, and let the service go on", leader + 1);
    service.order(Order::GoOn).await?;
    Ok(service)
}

async fn reckon(stage: &Stage, transfer: i64, told: Told) -> Result<()> {
    let finished = |json: String| {
        let list: serde_json::Value = serde_json::from_str(&json).unwrap_or_default();
        list["items"].as_array().is_some_and(|all| all.iter().all(|one| one["duration_ms"].is_u64()))
    };
    eventually("every step is reported", async || {
        stage.admin(&["tx", "list", "--json"]).await.is_ok_and(finished)
    })
    .await;
    stage.reckon([(transfer, told)]).await?;
    let holds = book::numbers::<1>(&stage.urls[1], "select transfer from holds").await?;
    ensure!(holds.is_empty(), "the outside system still has holds for {holds:?}");
    say!("checked: no hold is left in the outside system");
    Ok(())
}

async fn in_the_try(urls: [String; 2], victim: Victim, point: Point) -> Result<()> {
    let (mut stage, mut service) = set_the_stage(urls, victim).await?;
    service.halt_at(point).await?;
    let (transaction, call) = call(&stage, 1, &mut service).await?;
    let mut service = strike(&mut stage, victim, service).await?;
    if victim == Victim::Leader {
        await_reply(call, &mut service).await?;
        transaction.commit().await?;
        say!("the try succeeded, and the transfer committed");
        return reckon(&stage, 1, Told::Committed).await;
    }
    drop(call);
    transaction.rollback().await?;
    say!("the initiator gave up on the call, and rolled back");
    reckon(&stage, 1, Told::RolledBack).await
}

async fn in_phase_two(urls: [String; 2], victim: Victim, point: Point, told: Told) -> Result<()> {
    let (mut stage, mut service) = set_the_stage(urls, victim).await?;
    let (transaction, call) = call(&stage, 1, &mut service).await?;
    await_reply(call, &mut service).await?;
    service.halt_at(point).await?;
    if told == Told::Committed {
        transaction.commit().await?;
    } else {
        drop(transaction);
    }
    say!("the try succeeded, and the transfer was decided: {told:?}");
    let _service = strike(&mut stage, victim, service).await?;
    reckon(&stage, 1, told).await
}

async fn overtaken(urls: [String; 2]) -> Result<()> {
    let (stage, mut frozen) = set_the_stage(urls, Victim::Service).await?;
    let (transaction, call) = call(&stage, FROZEN, &mut frozen).await?;
    frozen.expect(News::Halted).await?;
    say!("the service froze in its try, just before it sent the request");
    let (xid, _other) = (transaction.xid(), service_with_handler(&stage).await?);
    drop((call, transaction));
    rolls_back(&stage, xid).await;
    say!("another service waited twice the timeout, and cancelled, which found nothing to undo");

    frozen.signal("CONT").await?;
    let error = frozen.reply().await?.1.context("the late try was taken for a success")?;
    say!("woke the first, whose request landed. Its caller was told: {error}");
    let holds = async || book::numbers(&stage.urls[1], "select count(*) from holds").await;
    let tries = async || book::numbers(&stage.urls[1], "select count(*) from tries").await;
    eventually("the request lands", async || tries().await.is_ok_and(|count| count == [[1]])).await;
    eventually("it is cancelled again", async || holds().await.is_ok_and(|count| count == [[0]])).await;
    reckon(&stage, FROZEN, Told::RolledBack).await
}
