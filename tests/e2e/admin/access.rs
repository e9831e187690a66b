//! Tokens, roles, cross-site requests and bad input.

use std::os::unix::fs::PermissionsExt;

use super::*;

const READS: [&str; 7] = ["session", "overview", "cluster", "databases", "transactions", "locks", "audit"];

/// Every route that changes something or gives row values.
fn admin_routes(xid: &str) -> Vec<(Method, String)> {
    let actions = ["rollback", "retry", "resolve", "commit"].map(|verb| format!("transactions/{xid}/{verb}"));
    let others = [
        "databases/any/abandon",
        "cluster/nodes",
        "cluster/nodes/1/remove",
        "cluster/leader",
        "cluster/backup",
    ];
    let posts = actions.into_iter().chain(others.map(String::from)).map(|path| (Method::POST, path));
    posts.chain([(Method::GET, format!("transactions/{xid}/undo"))]).collect()
}

#[tokio::test]
async fn the_api_needs_a_token_even_on_loopback_and_the_probes_do_not() {
    let site = Site::new(1, Engine::Sqlite).await;
    let reads = READS.into_iter().chain(["transactions/1-1-1"]).map(|path| (Method::GET, path.to_owned()));
    for (method, path) in reads.chain(admin_routes("1-1-1")) {
        let request = || site.admin.bare(method.clone(), &format!("/api/v1/{path}")).json(&why());
        for request in [
            request(),
            request().bearer_auth(""),
            request().bearer_auth(&ADMIN_TOKEN[1..]),
            request().header("cookie", format!("token={ADMIN_TOKEN}")).query(&[("token", ADMIN_TOKEN)]),
        ] {
            assert_eq!(answer(request).await.0, StatusCode::UNAUTHORIZED, "{path}");
        }
    }
    for path in ["/", "/main.js", "/metrics", "/livez", "/readyz"] {
        let response = site.admin.bare(Method::GET, path).send().await.unwrap();
        assert_eq!(response.status(), StatusCode::OK, "{path}");
        let policy = response.headers()["content-security-policy"].to_str().unwrap();
        assert!(policy.contains("default-src 'none'") && policy.contains("frame-ancestors 'none'"));
    }
}

#[tokio::test]
async fn a_viewer_changes_nothing_and_sees_no_row_value() {
    let site = Site::new(3, Engine::Sqlite).await;
    let mut service = site.service().await;
    let xid = site.stopped(&mut service, SKU).await;
    let queuer = site.queue_for(SKU).await;
    let lock = site.admin.get("locks").await["items"][0].clone();
    assert!(lock["label"].as_str().unwrap().contains(SKU));

    let waiter = format!("transactions/{}", lock["queue"][0]["xid"].as_str().unwrap());
    let mut seen = site.viewer.bare(Method::GET, "/metrics").send().await.unwrap().text().await.unwrap();
    for path in READS.into_iter().chain([format!("transactions/{xid}").as_str(), &waiter]) {
        seen += &site.viewer.get(path).await.to_string();
    }
    seen += &site.cli_as(VIEWER_TOKEN, &["tx", "show", &xid]).await.unwrap();
    seen.extend((0..3).map(|node| site.cluster.log(node)));
    assert!(
        seen.contains(&xid) && !seen.contains(SKU) && !seen.contains(lock["key"].as_str().unwrap()),
        "{seen}"
    );

    for (method, path) in admin_routes(&xid) {
        let request =
            site.viewer.request(method, &path).json(&json!({"reason": "no", "choice": "keep_current"}));
        assert_eq!(answer(request).await.0, StatusCode::FORBIDDEN, "{path}");
    }
    assert_eq!(site.admin.get("audit").await["total"], 0);
    queuer.abort();
}

#[tokio::test]
async fn another_sites_page_is_refused_even_with_the_token() {
    let site = Site::new(1, Engine::Sqlite).await;
    let own = format!("http://{}", site.admin.address);
    for (name, value, expected) in [
        ("sec-fetch-site", "cross-site", StatusCode::FORBIDDEN),
        ("sec-fetch-site", "same-site", StatusCode::FORBIDDEN),
        ("origin", "http://other.invalid", StatusCode::FORBIDDEN),
        ("origin", "null", StatusCode::FORBIDDEN),
        ("sec-fetch-site", "same-origin", StatusCode::OK),
        ("origin", &own, StatusCode::OK),
    ] {
        let response = site.admin.request(Method::GET, "audit").header(name, value).send().await.unwrap();
        assert_eq!(response.status(), expected, "{name}: {value}");
        assert!(!response.headers().contains_key("access-control-allow-origin"));
    }
    let form =
        site.admin.request(Method::POST, "transactions/1-1-1/rollback").header("content-type", "text/plain");
    assert_eq!(answer(form.body(why().to_string())).await.0, StatusCode::BAD_REQUEST);
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause() {
    let site = Site::new(1, Engine::Sqlite).await;
    let says = |(status, error): (StatusCode, Value), expected: u16, cause: &str| {
        assert!(
            status == expected && error["message"].as_str().unwrap().contains(cause),
            "{status}: {error}"
        );
    };
    for (path, status, cause) in [
        ("transactions?state=stuck", 400, "stuck"),
        ("transactions?nmae=x", 400, "nmae"),
        ("transactions?limit=-1", 400, "limit"),
        ("transactions/nonsense", 400, "transaction id"),
        ("transactions/1-1-1", 404, "0000000000000001-1-1"),
        ("nothing", 404, "no such"),
    ] {
        says(site.admin.try_get(path).await, status, cause);
    }
    for (body, cause) in [
        (json!({}), "reason"),
        (json!({"reason": " \n"}), "reason"),
        (json!({"reason": "x".repeat(1001)}), "1000"),
        (json!({"reason": "x", "by": "x".repeat(101)}), "100"),
        (json!({"reason": "x".repeat(70_000)}), "limit"),
    ] {
        says(site.admin.try_post("transactions/1-1-1/rollback", body).await, 400, cause);
    }
    says(site.admin.try_post("databases/nowhere/abandon", why()).await, 404, "nowhere");
}

#[tokio::test]
async fn a_node_given_no_token_makes_a_private_one_that_the_cli_finds() {
    let folder = tempfile::tempdir().unwrap();
    let http = rescind_tests::free_address();
    let rescind = |arguments: &[&str]| {
        let mut command = tokio::process::Command::from(program("rescind"));
        command.args(arguments).args(["--http", &http]).current_dir(&folder).kill_on_drop(true);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    };
    let _node = rescind(&["serve", "--listen", &rescind_tests::free_address()]).spawn().unwrap();
    eventually("the CLI is let in", async || rescind(&["audit"]).output().await.unwrap().status.success())
        .await;
    let file = folder.path().join("rescind-data/admin-token");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
    let token = std::fs::read_to_string(file).unwrap();
    assert_eq!(Api::new(&http, token.trim()).get("session").await["role"], "admin");
}

#[tokio::test]
async fn the_cli_reaches_the_leader_through_any_node_over_mutual_tls() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join("made").join(name).to_str().unwrap().to_owned();
    assert!(
        program("rescind").args(["init", "127.0.0.1", "--out", &file("")]).output().unwrap().status.success()
    );
    let (ca, cert, key) = (file("node1/ca.pem"), file("node1/cert.pem"), file("node1/key.pem"));
    let tls = [
        ("RESCIND_TLS_CA", &*ca),
        ("RESCIND_TLS_CERT", &cert),
        ("RESCIND_TLS_KEY", &key),
        ("RESCIND_MUTUAL_TLS", "true"),
    ];
    let cluster = Cluster::start_with(3, &tls).await;
    let identity = ["--client-cert", &file("admin/cert.pem"), "--client-key", &file("admin/key.pem")];
    let is_answered = async |node, flags: &[&str]| {
        let mut command = tokio::process::Command::from(program("rescind"));
        command.args(["status", "--http", cluster.http_address(node), "--tls-ca", &ca]).args(flags);
        command.env("RESCIND_ADMIN_TOKEN", ADMIN_TOKEN).output().await.unwrap().status.success()
    };
    for node in 0..3 {
        eventually("the node answers", async || is_answered(node, &identity).await).await;
        assert!(!is_answered(node, &[]).await);
    }
}
