//! The example with a real broker.

use rescind_tests::run_program;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_carries_the_committed_orders_and_each_is_applied_once() {
    let finished = run_program("broker", &[], "").await;
    assert!(finished.ok, "{finished:?}");
    let manual = include_str!("../../../docs/messages.md");
    assert!(
        manual.contains(&format!("$ cargo run --bin broker\n{}```", finished.stdout)),
        "{}",
        finished.stdout
    );
    assert!(finished.stdout.ends_with("the stream has 3 entries, and the customer has 80 points\n"));
}
