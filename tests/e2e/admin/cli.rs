//! The `rescind` command as an admin, and a script, use it.

use super::*;

#[tokio::test]
async fn a_stopped_rollback_is_found_and_repaired_from_the_terminal() {
    let site = Site::new(1, Engine::Sqlite).await;
    let mut service = site.service().await;
    let kept = site.stopped(&mut service, SKU).await;
    let restored = site.stopped(&mut service, "sku-2").await;
    for line in ["status", "tx list --state stopped", "locks"] {
        let table = site.cli(line).await.unwrap();
        assert!(table.contains(&kept) && table.contains(&restored), "{line}:\n{table}");
    }
    let shown = site.cli(&format!("tx show {kept}")).await.unwrap();
    assert!(
        shown.lines().any(|line| line.split_whitespace().eq(["qty", "10", "9", "99", "<-", "conflicts"])),
        "{shown}"
    );

    for (flags, cause) in [
        ("--reason r --yes", "--keep-current"),
        ("--restore --yes", "--reason"),
        ("--restore --reason r", "--yes"),
    ] {
        assert!(
            site.cli(&format!("tx resolve {kept} {flags}")).await.unwrap_err().contains(cause),
            "{flags}"
        );
    }
    site.cli(&format!("tx resolve {kept} --restore --fingerprint 00 --reason r --yes")).await.unwrap_err();
    assert_eq!(site.row(SKU).await, "99 new");

    site.cli(&format!("tx resolve {kept} --keep-current --reason recount --yes")).await.unwrap();
    assert_eq!(site.row(SKU).await, "99 old");
    let done =
        site.cli(&format!("tx resolve {restored} --restore --reason typo --yes --json")).await.unwrap();
    assert_eq!(serde_json::from_str::<Value>(&done).unwrap()["state"], "rolled_back");
    assert_eq!(site.row("sku-2").await, "20 old");
    assert!(
        site.cli(&format!("tx resolve {kept} --restore --reason r --yes"))
            .await
            .unwrap_err()
            .contains("rolled back")
    );

    let audit: Value = serde_json::from_str(&site.cli("audit --json").await.unwrap()).unwrap();
    assert_eq!(audit, site.admin.get("audit").await);
    assert_eq!([&audit["items"][0]["reason"], &audit["items"][1]["reason"]], ["typo", "recount"]);
    assert!(site.cli("status").await.unwrap().contains("Nothing is stuck."));
}

#[tokio::test]
async fn values_and_reasons_cannot_steer_the_terminal() {
    let site = Site::new(1, Engine::Sqlite).await;
    let mut service = site.service().await;
    let hostile = "\x1b[2J\u{9b}\r\u{202e}";
    let xid = site.stopped(&mut service, SKU).await;
    site.db.run(&format!("update stock set note = '{hostile}'")).await;
    let mut printed =
        site.cli_as(ADMIN_TOKEN, &["tx", "retry", &xid, "--reason", hostile]).await.unwrap_err();
    printed += &site
        .cli_as(ADMIN_TOKEN, &["database", "abandon", hostile, "--reason", "r", "--yes"])
        .await
        .unwrap_err();
    for line in
        [format!("tx show {xid}"), format!("tx show {xid} --json"), "audit".into(), "audit --json".into()]
    {
        let output = site.cli(&line).await.unwrap();
        assert!(output.contains("[2J"), "{line}:\n{output}");
        printed += &output;
    }
    assert!(!printed.contains(['\x1b', '\u{9b}', '\r', '\u{202e}']), "{printed:?}");
}

#[tokio::test]
async fn a_wrong_token_or_a_silent_node_is_named() {
    let mut site = Site::new(1, Engine::Sqlite).await;
    assert!(site.cli("cluster status").await.unwrap().contains("leader"));
    assert!(site.cli_as("wrong", &["locks"]).await.unwrap_err().contains("token"));
    site.cluster.kill(0);
    assert!(site.cli("locks").await.unwrap_err().contains(&site.admin.address));
}
