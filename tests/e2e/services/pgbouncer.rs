//! Behind PgBouncer in transaction mode, where no server connection belongs to a client for longer than a
//! transaction.

use std::{fs, net::TcpStream, os::unix::fs::PermissionsExt, process::Stdio};

use rescind_tests::free_address;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use url::Url;

use super::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn transfers_commit_and_roll_back_on_postgres() {
    let db = TestDb::new(Engine::Postgres, &[ACCOUNTS]).await;
    let (server, address) = (Url::parse(&db.url).unwrap(), free_address());
    let port: u16 = address.rsplit(':').next().unwrap().parse().unwrap();
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let settings = format!(
        "[databases]\nshop = host={} port={} dbname={} user={} {}\n\
         [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
         pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n\
         ignore_startup_parameters = extra_float_digits\n",
        server.host_str().unwrap(),
        server.port().unwrap_or(5432),
        db.name,
        server.username(),
        server.password().map(|password| format!("password={password}")).unwrap_or_default(),
    );
    fs::write(folder.path().join("pgbouncer.ini"), settings).unwrap();
    let mut pgbouncer = tokio::process::Command::new("pgbouncer");
    // It refuses to run as root.
    if std::os::unix::fs::MetadataExt::uid(&fs::metadata(&folder).unwrap()) == 0 {
        pgbouncer.args(["--user", "nobody"]);
    }
    pgbouncer.args(["--quiet", "pgbouncer.ini"]).current_dir(&folder).stdin(Stdio::null()).kill_on_drop(true);
    let mut pgbouncer = pgbouncer.spawn().unwrap();
    eventually("PgBouncer listens", async || {
        assert_eq!(pgbouncer.try_wait().unwrap(), None);
        TcpStream::connect(&address).is_ok()
    })
    .await;

    let coordinator = rescind_coordinator::embed().await.unwrap();
    let rescind = patient(coordinator.address()).build().unwrap();
    let options =
        PgConnectOptions::new_without_pgpass().host("127.0.0.1").port(port).username("shop").database("shop");
    // Before 1.21, PgBouncer can't follow a named statement from one transaction to the next.
    let options = options.statement_cache_capacity(0);
    let pool = rescind.wrap(PgPoolOptions::new().max_connections(8).connect_with(options).await.unwrap());
    let transfer = async |number: i64| {
        let transaction = rescind.begin("transfer").await.unwrap();
        let work = async {
            sqlx::query("update accounts set balance = balance - $1 where id = 1")
                .bind(number)
                .execute(&pool)
                .await?;
            let mut local = pool.begin().await?;
            sqlx::query("insert into accounts values ($1, $2)")
                .bind(10 + number)
                .bind(number)
                .execute(&mut *local)
                .await?;
            local.commit().await
        };
        transaction.scope(work).await.unwrap();
        if number % 2 == 0 { transaction.commit().await } else { transaction.rollback().await }.unwrap();
    };
    futures_util::future::join_all((1..=8).map(transfer)).await;
    assert_eq!(db.rows("select * from accounts order by id").await, "1 80, 2 100, 12 2, 14 4, 16 6, 18 8");
    db.drained().await;

    // Open transactions hold all three of PgBouncer's server connections, so none can wait for a fourth.
    let lone = pool.allow_lone_writes();
    let mut open = Vec::new();
    for id in [1, 2, 12] {
        let mut local = lone.begin().await.unwrap();
        sqlx::query("update accounts set balance = 0 where id = $1")
            .bind(id)
            .execute(&mut *local)
            .await
            .unwrap();
        open.push((id, local));
    }
    tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
    for (id, mut local) in open {
        let delete = sqlx::query("delete from accounts where id = $1").bind(id).execute(&mut *local);
        assert_eq!(delete.await.unwrap().rows_affected(), 1);
        local.commit().await.unwrap();
    }
}
