//! Speed, pinned by counts instead of clocks: database round trips and raft entries for each kind of statement.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use rescind::WrapOptions;
use rescind_tests::{Cluster, Engine, TestDb, eventually, on_every_server};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::service::{ACCOUNTS, Db, add, client, execute};

on_every_server!(each_kind_of_statement_costs_no_more_than_it_did<DB>);

/// Relays to a server, and counts the replies that its first client waited for. That is the pool's one
/// connection: Rescind opens others for work in the background.
async fn counting_relay(url: &str) -> (String, Arc<AtomicU64>) {
    let mut url = url::Url::parse(url).unwrap();
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), url.port().unwrap());
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    let trips = Arc::new(AtomicU64::new(0));
    let mut first = Some(trips.clone());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, port, first.take().unwrap_or_default()));
        }
    });
    (url.into(), trips)
}

async fn relay(mut client: TcpStream, port: u16, trips: Arc<AtomicU64>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut request, mut reply, mut asked) = ([0; 4096], [0; 4096], false);
    loop {
        let (to, bytes) = tokio::select! {
            length = client.read(&mut request) => {
                asked = true;
                (&mut server, &request[..length?])
            }
            length = server.read(&mut reply) => {
                trips.fetch_add(std::mem::take(&mut asked).into(), SeqCst);
                (&mut client, &reply[..length?])
            }
        };
        if bytes.is_empty() {
            return Ok(());
        }
        to.write_all(bytes).await?;
    }
}

async fn raft_entries(cluster: &Cluster) -> u64 {
    let mut node = TcpStream::connect(cluster.http_address(0)).await.unwrap();
    node.write_all(b"GET /metrics HTTP/1.0\r\nHost: localhost\r\n\r\n").await.unwrap();
    let mut metrics = String::new();
    node.read_to_string(&mut metrics).await.unwrap();
    metrics
        .lines()
        .find_map(|line| line.strip_prefix("rescind_raft_applied_entries_total "))
        .unwrap()
        .parse()
        .unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Setting {
    Global,
    /// In one local transaction, within a global one.
    Held,
    Alone,
}

async fn each_kind_of_statement_costs_no_more_than_it_did<DB: Db>(engine: Engine) {
    let counter = [
        "create table stock (id integer primary key, qty integer not null)",
        "insert into stock values (1, 1000)",
    ];
    let (cluster, db) = (Cluster::start(1).await, TestDb::new(engine, &[ACCOUNTS, counter].concat()).await);
    let (url, trips) = counting_relay(&db.url).await;
    let plain = sqlx::pool::PoolOptions::<DB>::new().max_connections(1).test_before_acquire(false);
    let rescind = client(&cluster);
    let pool = rescind
        .wrap_with(plain.connect(&url).await.unwrap(), WrapOptions::new().counter("stock.qty"))
        .allow_lone_writes();
    // A handler must cost the transactions that don't run it nothing.
    let unused = crate::steps::Provider::default().on(&pool, "pay");
    unused.ready().await.unwrap();

    let (read, update, insert) =
        ("select * from account where id = 1", &*add(1, 1), "insert into account values (4, 0)");
    let upsert = engine.pick(
        "on conflict (id) do update set balance = account.balance + 1",
        "on duplicate key update balance = balance + 1",
        "",
    );
    let upsert = &*format!("insert into account values (1, 0) {upsert}");
    let locking_read = "select * from account where id = 1 for update";
    let mut over = Vec::new();
    // The most round trips on PostgreSQL and on MySQL, and the most raft entries.
    for (setting, statements, postgres, mysql, most_entries) in [
        (Setting::Alone, &[read][..], 1, 1, 0),
        (Setting::Global, &[read], 1, 1, 1),
        (Setting::Alone, &[update], 3, 4, 0),
        (Setting::Global, &[update], 4, 5, 2),
        (Setting::Global, &["update account set balance = balance + 1"], 4, 7, 2),
        (Setting::Global, &["update stock set qty = qty - 1 where id = 1 and qty > 0"], 4, 5, 2),
        (Setting::Global, &[insert], 4, 5, 2),
        (Setting::Global, &["delete from account where id = 3"], 4, 5, 2),
        (Setting::Global, &[upsert], 4, 5, 2),
        (Setting::Global, &[locking_read], 4, 4, 2),
        (Setting::Global, &[update, insert], 8, 10, 3),
        (Setting::Held, &[locking_read, update, insert], 9, 11, 2),
    ] {
        let work = async || {
            let mut local = if setting == Setting::Held { Some(pool.begin().await?) } else { None };
            for sql in statements {
                match &mut local {
                    Some(local) => execute(&mut **local, sql).await?,
                    None => execute(&pool, sql).await?,
                };
            }
            if let Some(local) = local {
                local.commit().await?;
            }
            Ok::<_, rescind::Error>(())
        };
        // A try may also pay for a first use, or see the entries that keep time and clean up. The best counts.
        let (mut fewest_trips, mut fewest_entries) = (u64::MAX, u64::MAX);
        let mut tries = 0..60;
        while fewest_trips > engine.pick(postgres, mysql, 0) || fewest_entries > most_entries {
            if tries.next().is_none() {
                over.push(format!(
                    "{setting:?} {statements:?}: {fewest_trips} round trips, {fewest_entries} raft entries"
                ));
                break;
            }
            db.run("delete from account where id > 2; insert into account values (3, 0)").await;
            let (trips_before, entries_before) = (trips.load(SeqCst), raft_entries(&cluster).await);
            if setting == Setting::Alone {
                work().await
            } else {
                rescind.transaction("counted", work()).await
            }
            .unwrap();
            fewest_entries = fewest_entries.min(raft_entries(&cluster).await - entries_before);
            eventually("the connection is back", async || pool.num_idle() == 1).await;
            // sqlx pings a connection that returns to its pool. No caller waits for that.
            let pings = if setting == Setting::Held { 1 } else { statements.len() as u64 };
            fewest_trips = fewest_trips.min(trips.load(SeqCst) - trips_before - pings);
        }
        assert!(fewest_trips > 0, "the relay counts nothing");
    }
    assert!(over.is_empty(), "these cost more than they did:\n{}", over.join("\n"));
}
