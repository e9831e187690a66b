//! The service under load, for Rescind and for unprotected SQL: a plan a line in, a tally a line out.
//! `tests/seata/Driver.java` is its counterpart.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use axum::http::{Request, Response};
use futures_util::TryFutureExt;
use rescind::{PropagateLayer, Rescind, WrapOptions};
use rescind_sql::{Argument, Driver};
use rescind_tests::Engine;
use sqlx::{AssertSqlSafe, Executor, SqlSafeStr, SqlStr, pool::PoolOptions};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    task::JoinSet,
};
use tower::{Layer, ServiceExt};

use crate::{
    locks::LockClient,
    messages::{self, Mail},
    steps::Payments,
    workloads::{COUNTERS, Mode, Plan, Tally},
};

/// For each database, in every system.
pub const POOL_SIZE: u32 = 32;

/// Only a name: the call never leaves the process.
const CALLED: &str = "http://127.0.0.1:1";

#[derive(clap::Args)]
pub struct Options {
    /// Without it, the SQL runs unprotected
    #[arg(long)]
    coordinator: Option<String>,
    databases: Vec<String>,
}

struct Query {
    sql: SqlStr,
    placeholders: usize,
    reads: bool,
}

impl Query {
    async fn run<'c, DB: Driver>(
        &self,
        key: i64,
        executor: impl Executor<'c, Database = DB>,
    ) -> sqlx::Result<()> {
        let query = DB::query(
            self.sql.clone(),
            &[Argument::Integer(key), Argument::Integer(key)][..self.placeholders],
        );
        if self.reads {
            executor.fetch_one(query).await.map(drop)
        } else {
            executor.execute(query).await.map(drop)
        }
    }
}

/// A plan with its SQL spelt for the database.
struct Script {
    plan: Plan,
    branches: Vec<(usize, Vec<Query>)>,
}

struct Service<DB: rescind::Database> {
    plain: Vec<sqlx::Pool<DB>>,
    wrapped: Option<(Rescind, Vec<rescind::Pool<DB>>)>,
    payments: Option<Payments>,
}

pub async fn serve(options: Options) -> Result<()> {
    match options.databases[0].split(':').next() {
        Some("postgres") => serve_on::<sqlx::Postgres>(options, Engine::Postgres).await,
        Some("mysql") => serve_on::<sqlx::MySql>(options, Engine::MySql).await,
        _ => serve_on::<sqlx::Sqlite>(options, Engine::Sqlite).await,
    }
}

async fn serve_on<DB: rescind::Database + Driver>(options: Options, engine: Engine) -> Result<()>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let mut service = Service::<DB> { plain: Vec::new(), wrapped: None, payments: None };
    for url in &options.databases {
        // Hikari, on Seata's side, does not test a connection that was used a moment ago either.
        service.plain.push(
            PoolOptions::new().max_connections(POOL_SIZE).test_before_acquire(false).connect(url).await?,
        );
    }
    if let Some(addresses) = &options.coordinator {
        let rescind = Rescind::new(addresses)?;
        let mut pools = Vec::new();
        for plain in &service.plain {
            let pool = rescind
                .wrap_with(plain.clone(), COUNTERS.into_iter().fold(WrapOptions::new(), WrapOptions::counter))
                .allow_lone_writes();
            pool.ready().await?;
            pools.push(pool);
        }
        service.payments = Some(Payments::on(&pools[0])?);
        service.wrapped = Some((rescind, pools));
    }
    let service = Arc::new(service);
    let mut lock_client = None;

    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        let plan: Plan = serde_json::from_str(&line)?;
        let mail = match (plan.mode, &service.wrapped) {
            (Mode::Message { backlog }, Some((_, pools))) => Some(Mail::start(&pools[0], backlog).await?),
            _ => None,
        };
        let mut tally = if let (Mode::Locks, Some(addresses)) = (plan.mode, &options.coordinator) {
            // Kept until the next run, since it has this one's phase two to finish.
            let client = lock_client.insert(LockClient::connect(addresses).await?).clone();
            repeat(&plan, move || client.clone().transact()).await
        } else {
            // SQLite has one writer, and no locking reads.
            let spell = |sql: &str| {
                engine.spell(sql).replace(" for update", engine.pick(" for update", " for update", ""))
            };
            let query = |sql: &String| Query {
                sql: AssertSqlSafe(Arc::<str>::from(spell(sql))).into_sql_str(),
                placeholders: sql.matches('?').count(),
                reads: sql.starts_with("select"),
            };
            let branches = plan
                .branches
                .iter()
                .map(|branch| (branch.database, branch.statements.iter().map(query).collect()));
            let (script, service) =
                (Arc::new(Script { branches: branches.collect(), plan: plan.clone() }), service.clone());
            repeat(&plan, move || service.clone().transact(script.clone())).await
        };
        if let (Mode::Tcc, Some(payments)) = (plan.mode, &service.payments) {
            tally.seconds += payments.confirmed(tally.done).await?.as_secs_f64();
        }
        if let Some(mail) = mail {
            tally.seconds += mail.delivered(tally.done).await?.as_secs_f64();
        }
        println!("{}", serde_json::to_string(&tally)?);
    }
    Ok(())
}

/// sqlx's pool and Rescind's have the same methods, and no trait in common.
macro_rules! run_script {
    ($script:expr, $pools:expr, single_statements_alone: $alone:expr) => {
        async {
            let key = rand::random_range(1..=$script.plan.keys).into();
            for (database, queries) in &$script.branches {
                let pool = &$pools[*database];
                if $alone && queries.len() == 1 {
                    queries[0].run(key, pool).await?;
                    continue;
                }
                let mut local = pool.begin().await?;
                for query in queries {
                    query.run(key, &mut *local).await?;
                }
                local.commit().await?;
            }
            if $script.plan.pause_ms > 0 {
                tokio::time::sleep(Duration::from_millis($script.plan.pause_ms)).await;
            }
            anyhow::Ok(())
        }
    };
}

impl<DB: rescind::Database + Driver> Service<DB>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    async fn transact(self: Arc<Self>, script: Arc<Script>) -> Result<()> {
        let Some((rescind, pools)) = &self.wrapped else {
            return run_script!(script, self.plain, single_statements_alone: script.plan.mode == Mode::Read)
                .await;
        };
        let work = run_script!(script, pools, single_statements_alone: true);
        match script.plan.mode {
            Mode::Commit => rescind.transaction("bench", work).await,
            Mode::Tcc => {
                let payments = self.payments.as_ref().context("no coordinator")?;
                rescind.transaction("bench", work.and_then(|()| payments.pay())).await
            }
            Mode::Keyed => {
                let key = rescind::IdempotencyKey::new("bench", rand::random::<[u8; 16]>()).request("A-1");
                pools[0].once(key, work.map_ok(|()| rand::random::<u32>())).await.map(drop)
            }
            Mode::Message { .. } => {
                let sent = work.and_then(|()| pools[0].send(messages::event()).err_into());
                rescind.transaction("bench", sent).await.map(drop)
            }
            Mode::Layered => {
                let (service, script) = (self.clone(), script.clone());
                let handler = tower::service_fn(move |_: Request<()>| {
                    let (service, script) = (service.clone(), script.clone());
                    async move {
                        let (_, pools) = service.wrapped.as_ref().context("no coordinator")?;
                        run_script!(script, pools, single_statements_alone: true).await.map(Response::new)
                    }
                });
                let client = PropagateLayer::to([CALLED])?.layer(rescind.layer().layer(handler));
                let call = client.oneshot(Request::post(CALLED).body(())?).map_err(anyhow::Error::from_boxed);
                rescind.transaction("bench", call).await.map(drop)
            }
            Mode::Rollback => {
                let transaction = rescind.begin("bench").await?;
                let worked = transaction.scope(work).await;
                transaction.rollback().await?;
                worked
            }
            Mode::Lone | Mode::Read | Mode::Locks => work.await,
        }
    }
}

/// Has each client run transactions back to back until the time is up.
async fn repeat<F>(plan: &Plan, transact: impl Fn() -> F + Clone + Send + 'static) -> Tally
where
    F: Future<Output = Result<()>> + Send,
{
    let start = Instant::now();
    let end = start + Duration::from_secs_f64(plan.seconds);
    let clients = (0..plan.clients).map(|_| {
        let transact = transact.clone();
        async move {
            let (mut latencies, mut failures) = (Vec::new(), Vec::new());
            let mut now = Instant::now();
            while now < end {
                let outcome = transact().await;
                let began = std::mem::replace(&mut now, Instant::now());
                match outcome {
                    Ok(()) => latencies.push(now - began),
                    Err(error) => failures.push(error),
                }
            }
            (latencies, failures)
        }
    });
    let (latencies, failures): (Vec<_>, Vec<_>) =
        JoinSet::from_iter(clients).join_all().await.into_iter().unzip();
    let seconds = start.elapsed().as_secs_f64();

    let mut latencies = latencies.concat();
    latencies.sort_unstable();
    let percentile_ms = |percent: usize| {
        latencies.get(latencies.len() * percent / 100).map_or(0.0, |time| time.as_secs_f64() * 1e3)
    };
    Tally {
        done: latencies.len() as u64,
        failures: failures.iter().flatten().count() as u64,
        first_failure: failures.iter().flatten().next().map(ToString::to_string).unwrap_or_default(),
        seconds,
        p50_ms: percentile_ms(50),
        p99_ms: percentile_ms(99),
    }
}
