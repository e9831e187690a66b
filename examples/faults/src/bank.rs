//! Random transfers under random faults, and then every transfer held against what its caller was told.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rescind::{Outcome, Xid};
use rescind_tests::PATIENCE;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    book::{self, ACCOUNTS, Entry},
    say,
    scenarios::{LeaderFault, cluster_with_relays},
    service::{News, Order, Service, Told},
    stage::Stage,
};

const TELLERS: u64 = 3;
const IN_FLIGHT_EACH: usize = 3;

/// What the callers know.
#[derive(Default)]
struct Journal {
    told: BTreeMap<i64, Told>,
    /// The last attempt of each transfer whose outcome its caller does not know.
    in_doubt: BTreeMap<i64, Xid>,
    faults: BTreeMap<String, u32>,
}

struct Bank {
    coordinator: String,
    urls: [String; 2],
    ends: Instant,
    journal: RefCell<Journal>,
}

pub async fn run(urls: [String; 2], time: Duration, seed: u64) -> Result<()> {
    let (cluster, relays) = cluster_with_relays().await;
    let mut stage = Stage::on(cluster, urls.clone()).await?;
    let _west = book::open(&stage.rescind, &urls[1]).await?;
    let bank = Bank {
        coordinator: stage.cluster.addresses(),
        urls,
        ends: Instant::now() + time,
        journal: RefCell::default(),
    };

    let mut seeds = StdRng::seed_from_u64(seed);
    let tellers: Vec<_> =
        (0..TELLERS).map(|number| bank.teller(number, StdRng::from_rng(&mut seeds))).collect();
    let nemesis = async {
        loop {
            sleep_until(bank.ends.min(Instant::now() + millis(&mut seeds, 2000..6000))).await;
            if Instant::now() >= bank.ends {
                return anyhow::Ok(());
            }
            let (kind, target, lasts) =
                (seeds.random_range(0..7), seeds.random_range(0..6), millis(&mut seeds, 200..4000));
            let Some(&fault) = [LeaderFault::Killed, LeaderFault::Paused, LeaderFault::CutOff].get(kind / 2)
            else {
                (0..3).for_each(|node| stage.cluster.kill(node));
                bank.count("all nodes killed");
                for node in 0..3 {
                    stage.cluster.restart(node).await;
                }
                continue;
            };
            let node = if target < 3 { target } else { stage.cluster.leader().await };
            bank.count(&format!("a node {}", fault.strike(&mut stage.cluster, &relays, node)));
            sleep(lasts).await;
            fault.mend(&mut stage.cluster, &relays, node).await;
        }
    };
    // The tellers stay until the end, so that the last of the work has somewhere to go.
    let (_tellers, ()) = tokio::try_join!(try_join_all(tellers), nemesis)?;

    let Journal { told, in_doubt, faults } = bank.journal.take();
    let count = |wanted| told.values().filter(|told| **told == wanted).count();
    say!(
        "faults: {}",
        faults.iter().map(|(fault, times)| format!("{fault} x{times}")).collect::<Vec<_>>().join(", ")
    );
    let [committed, rolled_back, unknown, nothing] =
        [Told::Committed, Told::RolledBack, Told::Unknown, Told::Nothing].map(count);
    say!(
        "callers were told: {committed} committed, {rolled_back} rolled back, {unknown} unknown; {nothing} died first"
    );
    ensure!(committed > 0, "no transfer committed, so the run shows nothing");

    let kept = stage.reckon(told.clone()).await?;
    let mut forgotten = 0;
    for (transfer, xid) in &in_doubt {
        let outcome = stage.rescind.outcome(*xid).await?;
        let agrees = (outcome == Outcome::Committed) == kept.contains_key(transfer);
        ensure!(
            agrees || outcome == Outcome::Forgotten,
            "transfer {transfer} is {outcome:?}, and its rows disagree"
        );
        forgotten += usize::from(outcome == Outcome::Forgotten);
    }
    say!(
        "asked by id after the {} in doubt: {forgotten} forgotten by now, and the rest agree with the rows",
        in_doubt.len()
    );
    Ok(())
}

impl Bank {
    /// Keeps a service busy until the end, killing or freezing it now and then.
    async fn teller(&self, number: u64, mut random: StdRng) -> Result<Service> {
        let mut faults = StdRng::from_rng(&mut random);
        let mut transfers = (number as i64..).step_by(TELLERS as usize);
        let mut service = Service::start(&self.coordinator, &self.urls).await?;
        let mut in_flight = 0;
        let mut next_fault = Instant::now() + millis(&mut faults, 2000..40_000);
        loop {
            while in_flight < IN_FLIGHT_EACH && Instant::now() < self.ends {
                let transfer = transfers.next().context("out of ids")?;
                self.journal.borrow_mut().told.insert(transfer, Told::Nothing);
                service.order(random_transfer(transfer, &mut random)).await?;
                in_flight += 1;
            }
            if in_flight == 0 {
                return Ok(service);
            }
            tokio::select! {
                news = service.hear() => in_flight -= usize::from(self.note(news?)?),
                () = sleep_until(next_fault), if next_fault < self.ends => {
                    if faults.random() {
                        self.count("a service killed");
                        service.kill().await?;
                        while let Some(news) = service.next().await? {
                            self.note(news)?;
                        }
                        (service, in_flight) = (Service::start(&self.coordinator, &self.urls).await?, 0);
                    } else {
                        self.count("a service frozen");
                        service.signal("STOP").await?;
                        sleep(millis(&mut faults, 200..9000)).await;
                        service.signal("CONT").await?;
                    }
                    next_fault = Instant::now() + millis(&mut faults, 10_000..60_000);
                }
                () = sleep_until(self.ends + PATIENCE) => anyhow::bail!("{in_flight} transfers never ended"),
            }
        }
    }

    /// Whether a transfer has ended.
    fn note(&self, news: News) -> Result<bool> {
        let mut journal = self.journal.borrow_mut();
        match news {
            News::Began { transfer, xid } => _ = journal.in_doubt.insert(transfer, xid.parse()?),
            News::Told { transfer, told } => {
                journal.told.insert(transfer, told);
                if told != Told::Unknown {
                    journal.in_doubt.remove(&transfer);
                }
                return Ok(true);
            }
            _ => {}
        }
        Ok(false)
    }

    fn count(&self, fault: &str) {
        *self.journal.borrow_mut().faults.entry(fault.to_owned()).or_default() += 1;
    }
}

/// Either database may come first, so that there are deadlocks.
fn random_transfer(transfer: i64, random: &mut StdRng) -> Order {
    let (first, amount) = (random.random_range(0..2), random.random_range(1..100));
    let mut entry = |amount| Entry {
        transfer,
        account: random.random_range(1..=ACCOUNTS),
        amount,
        together: random.random(),
    };
    Order::Transfer {
        entries: [(first, entry(-amount)), (1 - first, entry(amount))],
        declined: random.random_ratio(1, 5),
    }
}

fn millis(random: &mut StdRng, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(random.random_range(range))
}
