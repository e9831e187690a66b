//! Under load, gathers concurrent one-row updates into groups that share a local transaction.
//!
//! A group pays once for BEGIN, the undo insert, the wait for the coordinator and COMMIT. That also lets many
//! changes to one counter pass in the time for which one would hold its row.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{
    Connection,
    group::{Group, Member},
    home::Home,
};
use crate::{
    Database,
    capture::{Effect, Named},
    sql::{Action, By, Call, Flavor, Plan, Verb},
};

/// With no more updates than this in flight, none waits for company.
const QUIET: usize = 8;
/// Only so many groups run at once before they are full.
const LANES: usize = 2;
/// The longest that a statement waits for a lane.
const LINGER: Duration = Duration::from_millis(5);
const SIZES: std::ops::RangeInclusive<usize> = 2..=16;
/// A group's statements take turns, so a distant database gets smaller groups.
const TRIPS_BUDGET: Duration = Duration::from_millis(3);
/// How long statements run alone after even the smallest group has failed.
const REST: Duration = Duration::from_secs(1);

/// Built-in functions whose effect depends on which transaction calls them, or how often.
const TRANSACTION_BOUND: &[&str] =
    &["pg_", "txid_", "lo_", "set_config", "nextval", "setval", "currval", "get_lock", "sleep"];

pub(super) struct Gatherer<DB: Database> {
    in_flight: AtomicUsize,
    lanes: Semaphore,
    /// Lone writes, and those of global transactions. In one group the first could build on the second's rows.
    waiting: [Mutex<Vec<Member<DB>>>; 2],
    pace: Mutex<Pace>,
}

struct Pace {
    size: usize,
    quickest_trip: Duration,
    rests_until: Option<Instant>,
}

/// Counts a statement that could join a group, whether or not it does.
pub(super) struct InFlight<DB: Database>(Arc<Gatherer<DB>>);

impl<DB: Database> Drop for InFlight<DB> {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, Relaxed);
    }
}

impl<DB: Database> Gatherer<DB> {
    pub fn new() -> Self {
        let pace = Pace { size: *SIZES.end(), quickest_trip: Duration::MAX, rests_until: None };
        Self {
            in_flight: AtomicUsize::new(0),
            lanes: Semaphore::new(LANES),
            waiting: Default::default(),
            pace: Mutex::new(pace),
        }
    }

    pub fn count(self: &Arc<Self>) -> InFlight<DB> {
        self.in_flight.fetch_add(1, Relaxed);
        InFlight(self.clone())
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.load(Relaxed) > QUIET
            && self.pace.lock().rests_until.is_none_or(|end| end <= Instant::now())
    }

    /// Queues a member. The group runs in a task of its own, so that no caller's cancellation harms the others.
    pub fn enlist(self: &Arc<Self>, member: Member<DB>, connection: impl FnOnce() -> Connection<DB>) {
        let (kind, size) = (usize::from(member.is_global()), self.pace.lock().size);
        let mut waiting = self.waiting[kind].lock();
        waiting.push(member);
        let this = self.clone();
        if waiting.len() >= size {
            let group = Group::new(connection(), std::mem::take(&mut waiting));
            tokio::spawn(async move { group.run(&this).await });
        } else if waiting.len() == 1 {
            let connection = connection();
            tokio::spawn(async move {
                let _lane = tokio::time::timeout(LINGER, this.lanes.acquire()).await;
                let members = std::mem::take(&mut *this.waiting[kind].lock());
                Group::new(connection, members).run(&this).await;
            });
        }
    }

    pub fn note_trip(&self, took: Duration) {
        let mut pace = self.pace.lock();
        pace.quickest_trip = pace.quickest_trip.min(took);
    }

    /// Groups grow slowly while they work, and shrink fast where their rows collide.
    pub fn note_group(&self, worked: bool) {
        let mut pace = self.pace.lock();
        let size = if worked { pace.size + 1 } else { pace.size / 2 };
        if size < *SIZES.start() {
            pace.rests_until = Some(Instant::now() + REST);
        }
        let affordable = TRIPS_BUDGET.div_duration_f32(pace.quickest_trip) as usize;
        pace.size = size.min(affordable).clamp(*SIZES.start(), *SIZES.end());
    }
}

/// Whether the statement is quick, and can't tell that it shares its transaction or runs twice: it updates
/// one row that it names by a unique key, in columns that no unique index or foreign key covers.
pub(super) fn may_share(home: &Home, plan: &Plan) -> bool {
    let (catalog, source) = (&home.store.catalog, &plan.source);
    let Action::Write { with, writes, .. } = &plan.action else { return false };
    let [write] = &writes[..] else { return false };
    let simple = write.verb == Verb::Update && write.tables.len() == 1 && with.ctes.is_empty();
    if !simple || source.flavor == Flavor::Sqlite || catalog.options.separate_commits {
        return false;
    }
    let Some(table) = write.target().name().and_then(|name| catalog.peek(name)) else { return false };
    let is_bound = |call: &Call| {
        let starts =
            |name: &&str| call.name.get(..name.len()).is_some_and(|own| own.eq_ignore_ascii_case(name));
        call.by == By::Name && TRANSACTION_BOUND.iter().any(starts)
    };
    let effect = Effect::of(write, write.target(), &table);
    let bodies = || table.triggers.iter().map(|trigger| &trigger.body);
    Named::of(&write.pins, write.target(), &table).is_some_and(|named| named.at_most(1))
        && !table.entries.iter().any(|entry| effect.touches(&entry.columns))
        && !source.has(plan.statement, &["select", "table", "xmin", "cmin", "default", ":="])
        && table.triggers.iter().all(|trigger| trigger.body.harm.is_none() && !trigger.declared)
        && bodies()
            .map(|body| &body.calls)
            .chain([&plan.calls])
            .all(|calls| catalog.trusts(calls, false) && !calls.list.iter().any(is_bound))
        && home.store.last_standing().is_some_and(|standing| standing.takes_part(&table))
}
