//! What every part of a run shares: chance, time, the record of what happened, and processes.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fmt::Display,
    future::poll_fn,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    panic::AssertUnwindSafe,
    pin::pin,
    rc::Rc,
    task::{Poll, Waker},
    time::Duration,
};

use futures_util::FutureExt;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::{sync::SetOnce, task::JoinSet, time::Instant};

use crate::{
    database::Database, ledger::Ledger, network::Network, node::Host, service::Service, steps::Steps,
};

/// How often each thing happened.
pub type Counts = BTreeMap<String, u64>;

pub struct World {
    pub network: Network,
    pub hosts: RefCell<BTreeMap<u64, Rc<Host>>>,
    pub services: RefCell<BTreeMap<usize, Rc<Service>>>,
    pub databases: [Database; 2],
    pub steps: Steps,
    pub ledger: Ledger,
    /// False once the faults have stopped.
    pub is_stormy: Cell<bool>,
    pub counts: RefCell<Counts>,
    pub violation: SetOnce<String>,
    random: RefCell<StdRng>,
    started: Instant,
    story: RefCell<DefaultHasher>,
    is_told: bool,
}

impl World {
    pub fn new(seed: u64, is_told: bool) -> Rc<Self> {
        Rc::new(Self {
            network: Network::default(),
            hosts: RefCell::default(),
            services: RefCell::default(),
            databases: Default::default(),
            steps: Steps::default(),
            ledger: Ledger::default(),
            is_stormy: Cell::new(true),
            counts: RefCell::default(),
            violation: SetOnce::new(),
            random: RefCell::new(StdRng::seed_from_u64(seed)),
            started: Instant::now(),
            story: RefCell::default(),
            is_told,
        })
    }

    pub fn now_ms(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    pub fn any(&self, range: Range<u64>) -> u64 {
        self.random.borrow_mut().random_range(range)
    }

    pub fn one_in(&self, odds: u64) -> bool {
        self.any(0..odds) == 0
    }

    /// Never, once the faults have stopped.
    pub fn mishap(&self, odds: u64) -> bool {
        self.is_stormy.get() && self.one_in(odds)
    }

    pub fn pick<T>(&self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let mut items: Vec<T> = items.into_iter().collect();
        (!items.is_empty()).then(|| items.swap_remove(self.any(0..items.len() as u64) as usize))
    }

    pub async fn pause(&self, ms: Range<u64>) {
        tokio::time::sleep(Duration::from_millis(self.any(ms))).await;
    }

    /// Counts something that happened, and tells of it in a replay.
    pub fn note(&self, what: &str, detail: impl Display) {
        *self.counts.borrow_mut().entry(what.to_owned()).or_default() += 1;
        (self.now_ms(), what).hash(&mut *self.story.borrow_mut());
        if self.is_told {
            println!("{:>7} ms  {what}  {detail}", self.now_ms());
        }
    }

    /// A digest of all that was noted, and when.
    pub fn story(&self) -> u64 {
        self.story.borrow().finish()
    }

    /// Runs something that belongs to no process.
    pub fn spawn(self: &Rc<Self>, task: impl Future<Output = ()> + 'static) {
        tokio::task::spawn_local(self.clone().watch(task));
    }

    /// A panic anywhere, in a check or in the code under test, is the run's violation.
    async fn watch(self: Rc<Self>, task: impl Future<Output = ()>) {
        if let Err(panic) = AssertUnwindSafe(task).catch_unwind().await {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            let _ = self.violation.set(format!("at {} ms, {}", self.now_ms(), text.unwrap_or("a panic")));
        }
    }
}

/// Tasks that die together, freeze together, and read one clock.
pub struct Process {
    pub name: String,
    tasks: RefCell<JoinSet<()>>,
    /// Of the tasks that wanted to run while it was frozen.
    frozen: RefCell<Option<Vec<Waker>>>,
    clock_ahead_ms: Cell<u64>,
}

impl Process {
    pub fn new(world: &World, name: String) -> Rc<Self> {
        let clock_ahead_ms = Cell::new(world.any(0..1_000_000));
        Rc::new(Self { name, tasks: RefCell::default(), frozen: RefCell::default(), clock_ahead_ms })
    }

    pub fn clock_ms(&self, world: &World) -> u64 {
        world.now_ms() + self.clock_ahead_ms.get()
    }

    /// Both programs read only monotonic clocks, so a jump is always forward.
    pub fn jump_clock(&self, ms: u64) {
        self.clock_ahead_ms.update(|ahead_ms| ahead_ms + ms);
    }

    pub fn spawn(self: &Rc<Self>, world: &Rc<World>, task: impl Future<Output = ()> + 'static) {
        let process = self.clone();
        self.tasks.borrow_mut().spawn_local(world.clone().watch(async move {
            let mut task = pin!(task);
            poll_fn(|context| {
                if let Some(waiting) = &mut *process.frozen.borrow_mut() {
                    waiting.push(context.waker().clone());
                    return Poll::Pending;
                }
                task.as_mut().poll(context)
            })
            .await;
        }));
    }

    pub fn freeze(&self) {
        self.frozen.borrow_mut().get_or_insert_default();
    }

    pub fn thaw(&self) {
        self.frozen.take().into_iter().flatten().for_each(Waker::wake);
    }

    pub fn kill(&self) {
        self.tasks.borrow_mut().abort_all();
        self.thaw();
    }
}
