//! Which call ends a step, in what order, and what is refused.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use rescind_tests::on_every_engine;
use sqlx::Sqlite;

use super::*;

on_every_engine!(
    a_step_shares_the_fate_of_the_sql_beside_it<DB>,
    the_record_is_durable_and_readable_before_the_try_runs<DB>,
    payloads_up_to_the_limit_come_back_whole<DB>,
);

async fn a_step_shares_the_fate_of_the_sql_beside_it<DB: Db>(engine: Engine) {
    let till = Till::<DB>::open(engine, LONG).await;
    let checkout = async |input: &str, fails: bool| {
        let work = async {
            till.service.add(1, -30).await?;
            till.pay.run(input.into()).await?;
            anyhow::ensure!(!fails, "sold out");
            Ok(())
        };
        till.service.rescind.transaction("checkout", work).await
    };
    checkout("a", false).await.unwrap();
    assert_eq!(till.settled().await, "try a, confirm a held-a");
    checkout("b", true).await.unwrap_err();
    assert_eq!(till.settled().await, "try a, confirm a held-a, try b, cancel b held-b");
    assert_eq!(till.service.balances().await, "70, 100, 100");

    let ids = till.provider.begun("");
    assert!(ids[0] == ids[1] && ids[2] == ids[3] && ids[0] != ids[2], "{ids:?}");
    assert_eq!(ids[0].to_string().len(), 32);
}

async fn the_record_is_durable_and_readable_before_the_try_runs<DB: Db>(engine: Engine) {
    let till = Till::<DB>::open(engine, LONG).await;
    let (transaction, pool) = (till.begin().await, &till.service.pool);
    transaction.scope(till.service.add(1, -30)).await.unwrap();
    till.provider.break_at("try", Fault::Hangs);
    let look = async {
        till.provider.sees("try", 1).await;
        assert_eq!(till.service.db.undo_records().await, 2, "another connection sees it");
        let pending = pool.pending_undo(transaction.xid()).await.unwrap();
        till.provider.mend();
        pending
    };
    let (output, during) = tokio::join!(transaction.scope(till.pay.run("a".into())), look);
    output.unwrap();
    let step = format!("-- step pay {}: its try with \"a\"", till.provider.begun("try")[0]);
    assert!(during[0].starts_with("UPDATE account"), "{during:?}");
    assert_eq!(during[1..], [format!("{step} has not answered")]);
    assert_eq!(pool.pending_undo(transaction.xid()).await.unwrap()[1..], [format!("{step} gave \"held-a\"")]);
}

async fn payloads_up_to_the_limit_come_back_whole<DB: Db>(engine: Engine) {
    let till = Till::<DB>::open(engine, LONG).await;
    let (transaction, limit) = (till.begin().await, 64 << 10);
    let run = async |input: String| transaction.scope(till.pay.run(input)).await;

    let error = error_of(run("x".repeat(limit - 1)).await);
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("input of step pay takes 65537 bytes"), "{error}");
    assert_eq!((till.provider.done(), till.service.db.undo_records().await), (String::new(), 0));

    // This one's output is longer than its input, and is over the limit.
    let (longest, odd) = ("x".repeat(limit - 2), "it's \"\0\\ ? $1 \u{1f4b3}");
    assert!(error_of(run(longest.clone()).await).to_string().contains("output of step pay"));
    run(odd.into()).await.unwrap();
    transaction.commit().await.unwrap();
    let wanted = format!("try {longest}, try {odd}, confirm {odd} held-{odd}, cancel {longest} -");
    assert!(till.settled().await == wanted);
}

#[tokio::test]
async fn steps_end_newest_first_across_handlers_databases_and_services() {
    let till = Till::<Sqlite>::open(Engine::Sqlite, LONG).await;
    let other = Service::<Sqlite>::start(Engine::Sqlite, client(&till.cluster)).await;
    let (ship, mail) = (till.provider.on(&other.pool, "ship"), till.provider.on(&till.service.pool, "mail"));
    for verb in ["confirm", "cancel"] {
        let steps = [(&till.pay, "a"), (&ship, "b"), (&till.pay, "c"), (&till.pay, "d"), (&mail, "e")];
        let transaction = tried(&till.service.rescind, &steps).await;
        if verb == "confirm" { transaction.commit().await } else { transaction.rollback().await }.unwrap();
        other.db.drained().await;
        let wanted = ["e", "d", "c", "b", "a"].map(|input| format!("{verb} {input} held-{input}")).join(", ");
        let done = till.settled().await;
        assert!(done.ends_with(&format!("try e, {wanted}")), "{done}");
    }
}

impl Provider {
    async fn book(self, id: StepId, seat: String) -> Result<String> {
        self.attempt(id, seat).await
    }

    async fn unbook(self, id: StepId, seat: String, booking: Option<String>) -> Result<()> {
        self.cancel(id, seat, booking).await
    }
}

#[tokio::test]
async fn a_compensation_runs_only_for_a_rollback_or_a_failed_action() {
    let till = Till::<Sqlite>::open(Engine::Sqlite, LONG).await;
    let (airline, airline_too) = (till.provider.clone(), till.provider.clone());
    let pool = &till.service.pool;
    let book = pool.compensated(
        "book",
        move |id, seat: String| airline.clone().book(id, seat),
        move |id, seat, booking| airline_too.clone().unbook(id, seat, booking),
    );
    let (book, rescind) = (book.unwrap(), &till.service.rescind);
    tried(rescind, &[(&book, "a")]).await.commit().await.unwrap();
    tried(rescind, &[(&book, "b")]).await.rollback().await.unwrap();
    assert_eq!(till.settled().await, "try a, try b, cancel b held-b");

    till.provider.break_at("try c", Fault::Fails);
    rescind
        .transaction("goes on", async { anyhow::Ok(book.run("c".into()).await.unwrap_err()) })
        .await
        .unwrap();
    assert_eq!(till.settled().await, "try a, try b, cancel b held-b, cancel c -");
}

#[tokio::test]
async fn a_try_that_fails_or_times_out_is_cancelled_though_the_transaction_commits() {
    let till = Till::<Sqlite>::open(Engine::Sqlite, SHORT).await;
    till.provider.break_at("try a", Fault::Fails);
    till.provider.break_at("try b", Fault::Hangs);
    let transaction = till.begin().await;
    let run = async |input: &str| transaction.scope(till.pay.run(input.into())).await;
    assert!(run("a").await.unwrap_err().to_string().contains("the provider is"));
    assert_eq!(error_of(run("b").await).kind(), ErrorKind::StepTimeout);
    run("c").await.unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(till.settled().await, "try c, confirm c held-c, cancel b -, cancel a -");
}

#[tokio::test]
async fn a_try_s_panic_reaches_its_caller_and_dooms_the_transaction() {
    let till = Till::<Sqlite>::open(Engine::Sqlite, LONG).await;
    till.provider.break_at("try", Fault::Panics);
    let transaction = till.begin().await;
    let panic =
        AssertUnwindSafe(transaction.scope(till.pay.run("a".into()))).catch_unwind().await.unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"on purpose"));
    assert_eq!(transaction.commit().await.unwrap_err().kind(), ErrorKind::RolledBack);
    assert_eq!(till.settled().await, "cancel a -");
}

#[tokio::test]
async fn no_try_runs_outside_a_transaction_after_its_end_or_with_an_unreadable_input() {
    let till = Till::<Sqlite>::open(Engine::Sqlite, LONG).await;
    assert_eq!(error_of(till.pay.run("a".into()).await).kind(), ErrorKind::NoTransaction);

    let transaction = till.begin().await;
    let participant = till.service.rescind.join(transaction.context()).unwrap();
    transaction.rollback().await.unwrap();
    assert_eq!(error_of(participant.handle(till.pay.run("a".into())).await.0).kind(), ErrorKind::RolledBack);

    let never = async |_, _: f64| -> Result<(), Error> { panic!("it must not run") };
    let weigh = till.service.pool.compensated("weigh", never, async |_, _, _| Ok(())).unwrap();
    let error = till.begin().await.scope(weigh.run(f64::NAN)).await.unwrap_err();
    assert!(error.to_string().contains("does not read back"), "{error}");
    assert_eq!((till.provider.done(), till.service.db.undo_records().await), (String::new(), 0));

    let names = ["", "it's", "é", &"x".repeat(65)].map(StepOptions::new);
    let timeouts = [Duration::ZERO, LONG + SHORT].map(|timeout| StepOptions::new("pay").timeout(timeout));
    for options in names.into_iter().chain(timeouts) {
        assert_eq!(
            till.service.pool.tcc(options, Provider::default()).unwrap_err().kind(),
            ErrorKind::Config
        );
    }
}
