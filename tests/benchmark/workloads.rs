//! What is measured. A workload is data, so that every system's driver runs the very same SQL.

use clap::ValueEnum;
use rescind_tests::Engine;
use serde::{Deserialize, Serialize};

use crate::systems::System::{self, Rescind, Seata, Unprotected};

const ACCOUNTS: u32 = 10_000;

/// The columns that Rescind is told are counters.
pub const COUNTERS: [&str; 2] = ["counted.qty", "counted.moves"];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Workload {
    Transfer,
    TransferHeld,
    TransferAlone,
    TransferLayered,
    Rollback,
    HotCounter,
    TwoWayCounter,
    HotRow,
    HotRowAlone,
    Coordinator,
    LoneWrite,
    Reads,
    HundredRows,
    TwentyBranches,
    Tcc,
    Idempotency,
    Message,
    MessageBacklog,
}

/// One run, as a driver is told it. Each client repeats the branches in order, as one transaction.
#[derive(Clone, Deserialize, Serialize)]
pub struct Plan {
    pub clients: u32,
    pub seconds: f64,
    pub mode: Mode,
    pub branches: Vec<Branch>,
    /// Every `?` of a transaction is the same random number from 1 to this.
    pub keys: u32,
    /// Other work, after the last branch and before the end.
    pub pause_ms: u64,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Commit,
    Rollback,
    /// Commits, with the branches behind a client layer and a server layer.
    Layered,
    /// Commits with a try, which is then confirmed.
    Tcc,
    /// Commits under a new idempotency key, with a small result.
    Keyed,
    /// Commits with a message, which a relay delivers.
    Message {
        backlog: bool,
    },
    /// Writes outside any global transaction.
    Lone,
    /// Statements with no transaction of any kind.
    Read,
    /// No SQL: two branches with one new lock each.
    Locks,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Branch {
    /// 0 or 1.
    pub database: usize,
    /// Several are a hand-held local transaction.
    pub statements: Vec<String>,
}

/// What a driver answers.
#[derive(Default, Deserialize, Serialize)]
pub struct Tally {
    pub done: u64,
    pub failures: u64,
    pub first_failure: String,
    pub seconds: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
}

/// Each database's one number that every workload moves.
pub const TOTAL: &str = "select (select sum(balance) from account) + (select sum(qty) from hot) \
                         + (select sum(qty * (2 - id) + moves) from counted) + (select count(*) * 1000 from ledger)";

pub fn setup(engine: Engine) -> Vec<String> {
    let accounts: Vec<_> = (1..=ACCOUNTS).map(|id| format!("({id}, 'owner {id}', 1000000)")).collect();
    let serial = engine.pick("bigserial", "bigint auto_increment", "integer");
    let mut setup = vec![
        "create table account (id bigint primary key, owner varchar(40) not null, balance bigint not null)"
            .into(),
        format!("insert into account values {}", accounts.join(", ")),
        format!("create table ledger (id {serial} primary key, account bigint not null)"),
    ];
    for table in ["hot", "counted"] {
        setup.push(format!(
            "create table {table} (id bigint primary key, qty bigint not null, moves bigint not null)"
        ));
        setup.push(format!("insert into {table} values (1, 1000000000, 0), (2, 0, 0)"));
    }
    setup.push(engine.pick("analyze", "analyze table account", "analyze").into());
    setup
}

impl Workload {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is skipped").get_name().to_owned()
    }

    pub fn systems(self) -> &'static [System] {
        match self {
            Self::Rollback | Self::Coordinator => &[Rescind, Seata],
            Self::LoneWrite | Self::Reads => &[Rescind, Unprotected],
            Self::TransferLayered => &[Rescind],
            Self::Tcc | Self::Idempotency | Self::Message | Self::MessageBacklog => &[Rescind],
            _ => &[Rescind, Seata, Unprotected],
        }
    }

    /// The plan, and what one of its transactions adds to each database's [`TOTAL`].
    pub fn plan(self, seconds: f64) -> (Plan, [i64; 2]) {
        let branch = |database, statements: &[&str]| Branch {
            database,
            statements: statements.iter().map(|&sql| sql.into()).collect(),
        };
        let debit = "update account set balance = balance - 1 where id = ?";
        let credit = "update account set balance = balance + 1 where id = ?";
        let held = |update| {
            [
                "select balance from account where id = ? for update",
                update,
                "insert into ledger (account) values (?)",
            ]
        };
        let branches = vec![branch(0, &[debit]), branch(1, &[credit])];
        let transfer =
            Plan { clients: 64, seconds, mode: Mode::Commit, branches, keys: ACCOUNTS, pause_ms: 0 };
        let single = |sql: &str| Plan { branches: vec![branch(0, &[sql])], ..transfer.clone() };
        let hot = |table| Plan {
            keys: 1,
            pause_ms: 5,
            ..single(&format!("update {table} set qty = qty - 1 where id = ? and qty >= 1"))
        };

        match self {
            Self::Transfer => (transfer, [-1, 1]),
            Self::TransferHeld => (
                Plan { branches: vec![branch(0, &held(debit)), branch(1, &held(credit))], ..transfer },
                [999, 1001],
            ),
            Self::TransferAlone => (Plan { clients: 1, ..transfer }, [-1, 1]),
            Self::TransferLayered => (Plan { mode: Mode::Layered, ..transfer }, [-1, 1]),
            Self::Rollback => (Plan { mode: Mode::Rollback, ..transfer }, [0, 0]),
            Self::Tcc => (Plan { mode: Mode::Tcc, ..transfer }, [-1, 1]),
            Self::Idempotency => (Plan { mode: Mode::Keyed, ..transfer }, [-1, 1]),
            Self::Message | Self::MessageBacklog => {
                (Plan { mode: Mode::Message { backlog: self == Self::MessageBacklog }, ..transfer }, [-1, 1])
            }
            Self::HotCounter => (hot("counted"), [-1, 0]),
            // It moves by one either way, which the check can't foresee, so the total has only the count of its moves.
            Self::TwoWayCounter => {
                let sql = "update counted set qty = qty + (? * 2 - 3), moves = moves + 1 where id = 2";
                (Plan { keys: 2, pause_ms: 5, ..single(sql) }, [1, 0])
            }
            Self::HotRow => (hot("hot"), [-1, 0]),
            Self::HotRowAlone => (Plan { clients: 1, ..hot("hot") }, [-1, 0]),
            Self::Coordinator => {
                (Plan { clients: 256, mode: Mode::Locks, branches: Vec::new(), ..transfer }, [0, 0])
            }
            Self::LoneWrite => (Plan { mode: Mode::Lone, ..single(debit) }, [-1, 0]),
            Self::Reads => (
                Plan { mode: Mode::Read, ..single("select owner, balance from account where id = ?") },
                [0, 0],
            ),
            Self::HundredRows => {
                let sql =
                    "update account set balance = balance - 1 where id > ? * 100 - 100 and id <= ? * 100";
                (Plan { clients: 8, keys: ACCOUNTS / 100, ..single(sql) }, [-100, 0])
            }
            Self::TwentyBranches => (
                Plan { branches: transfer.branches.iter().cycle().take(20).cloned().collect(), ..transfer },
                [-10, 10],
            ),
        }
    }
}
