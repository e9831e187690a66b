//! The metrics, and the alert rules and Grafana board that are shipped for them.

use std::collections::BTreeSet;

use super::*;

async fn scrape(api: &Api) -> String {
    api.bare(Method::GET, "/metrics").send().await.unwrap().text().await.unwrap()
}

fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("rescind_") && *word != "rescind_").collect()
}

#[tokio::test]
async fn the_shipped_queries_name_only_what_a_fresh_node_reports() {
    let site = Site::new(1, Engine::Sqlite).await;
    let scraped = scrape(&site.admin).await;
    let samples: Vec<_> = scraped.lines().filter(|line| !line.starts_with('#')).collect();
    let board = include_str!("../../../monitoring/grafana.json");
    serde_json::from_str::<Value>(board).unwrap();
    for file in [include_str!("../../../monitoring/alerts.yml"), &board.replace("\\\"", "\"")] {
        assert!(names(file).len() > 5);
        for name in names(file) {
            let series: Vec<_> = samples.iter().filter(|line| names(line).contains(name)).collect();
            assert!(!series.is_empty(), "no node reports {name}");
            let selectors =
                file.split(name).skip(1).filter_map(|rest| rest.strip_prefix('{')?.split('}').next());
            for matcher in
                selectors.flat_map(|selector| selector.split(',')).filter(|text| !text.starts_with("job="))
            {
                let (label, values) = matcher.split_once('=').unwrap();
                for value in values.trim_matches(['~', '"']).split('|') {
                    let pair = format!("{label}=\"{value}\"");
                    assert!(series.iter().any(|line| line.contains(&pair)), "{name} has no {pair}");
                }
            }
        }
    }
    let documented = names(include_str!("../../../docs/admin.md"));
    for family in scraped.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(documented.contains(family), "docs/admin.md leaves out {family}");
    }
}

#[tokio::test]
async fn metrics_and_charts_follow_what_happens() {
    let site = Site::new(1, Engine::Sqlite).await;
    let mut service = site.service().await;
    site.open(&mut service, "sku-2").await;
    service.op("commit").await;
    site.stopped(&mut service, SKU).await;
    let scraped = scrape(&site.admin).await;
    for line in [
        r#"rescind_transactions_total{outcome="committed"} 1"#,
        r#"rescind_rollbacks_total{cause="requested"} 1"#,
        r#"rescind_transactions{state="stopped"} 1"#,
        r#"rescind_transaction_duration_seconds_bucket{le="+Inf"} 2"#,
        "rescind_raft_is_leader 1",
        "rescind_databases_without_service 0",
    ] {
        assert!(scraped.lines().any(|found| found == line), "{line} is not in\n{scraped}");
    }
    eventually("the chart shows a commit", async || {
        site.open(&mut service, "sku-2").await;
        service.op("commit").await;
        let overview = site.admin.get("overview").await;
        overview["samples"]
            .as_array()
            .unwrap()
            .iter()
            .any(|sample| sample["committed"].as_u64() > Some(0) && sample["p99_ms"].is_u64())
    })
    .await;
}
