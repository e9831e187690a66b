//! The one stream to the leader: sockets, timers and tasks around [`Session`].
//!
//! A caller puts its request straight into the session's outbox, which the connection drains, so a request
//! costs no task and no queue of its own, and those made at the same time share a write.

mod dial;
mod driver;

use std::{
    collections::HashMap,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::Waker,
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use rescind_proto::{
    Attach, Context, Detach, Heartbeat, Xid, client_message::Body as Request, server_message::Body as Answer,
};
use tokio::{runtime::Handle, sync::oneshot, time::Instant};
use tokio_util::task::TaskTracker;

pub(crate) use self::dial::{Dialer, Token};
use crate::{
    Error, ErrorKind,
    config::Waits,
    protocol::{Begin, Event, Failure, Session},
    resource::Attached,
};

type Waiter = oneshot::Sender<Result<Answer, Failure>>;

/// A handle that keeps the lease. When the last one goes, the lease is given up.
#[derive(Clone)]
pub(crate) struct Link(Arc<Owner>);

struct Owner(Arc<Shared>);

pub(crate) struct Shared {
    pub waits: Waits,
    /// A token for each transaction that this service is working in. Closed once shutdown begins.
    pub transactions: TaskTracker,
    state: Mutex<State>,
    dialer: Dialer,
    epoch: Instant,
    last_number: AtomicU64,
    driven: AtomicBool,
    driver: TaskTracker,
    jobs: TaskTracker,
}

struct State {
    session: Session<Waiter>,
    attached: HashMap<u64, Arc<Attached>>,
    writer: Option<Waker>,
}

impl Link {
    pub fn new(addresses: Vec<String>, service: String, dialer: Dialer, waits: Waits) -> Self {
        let session = Session::new(addresses, service, waits.quorum);
        Self(Arc::new(Owner(Arc::new(Shared {
            waits,
            transactions: TaskTracker::new(),
            state: Mutex::new(State { session, attached: HashMap::new(), writer: None }),
            dialer,
            epoch: Instant::now(),
            last_number: AtomicU64::new(0),
            driven: AtomicBool::new(false),
            driver: TaskTracker::new(),
            jobs: TaskTracker::new(),
        }))))
    }
}

impl Deref for Link {
    type Target = Arc<Shared>;

    fn deref(&self) -> &Arc<Shared> {
        &self.0.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.with(Session::close);
    }
}

impl Shared {
    /// A number that this client gives out once.
    pub fn next_number(&self) -> u64 {
        self.last_number.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub async fn begin(self: &Arc<Self>, begin: &Begin<'_>) -> Result<Context, Error> {
        if self.transactions.is_closed() && !crate::context::is_awaited() {
            return Err(Error::new(ErrorKind::Unavailable, "this service is shutting down"));
        }
        loop {
            if let Some(context) = self.with(|session, now| session.begin(now, begin)) {
                return Ok(context);
            }
            self.connect().await?;
        }
    }

    /// Hears from the leader, and returns its cluster's id.
    pub async fn connect(self: &Arc<Self>) -> Result<u64, Error> {
        let answer = self.request(Request::Heartbeat(Heartbeat {})).await?;
        match (answer, self.with(|session, _| session.cluster())) {
            (Answer::Done(_), Some(cluster)) => Ok(cluster),
            (answer, _) => Err(unexpected(answer, None)),
        }
    }

    pub fn time_left(self: &Arc<Self>, xid: Xid) -> Option<Duration> {
        self.with(|session, now| session.time_left(now, xid))
    }

    /// Sends at once, whether or not the future is ever polled.
    pub fn request<'a>(
        self: &'a Arc<Self>,
        request: Request,
    ) -> impl Future<Output = Result<Answer, Failure>> + use<'a> {
        self.ask(|session, now, waiter| session.request(now, request, Some(waiter)))
    }

    /// Delivers a decision or a doom in the background.
    pub fn deliver(self: &Arc<Self>, request: Request) {
        self.start();
        self.with(|session, now| session.request(now, request, None));
    }

    pub fn notify(self: &Arc<Self>, request: Request) {
        self.with(|session, _| session.notify(request));
    }

    pub fn enlist(&self, number: u64, attached: Arc<Attached>) {
        self.state.lock().attached.insert(number, attached);
    }

    pub async fn attach(self: &Arc<Self>, number: u64, cluster: u64, attach: Attach) -> Result<(), Error> {
        match self.ask(|session, now, waiter| session.attach(now, number, cluster, attach, waiter)).await? {
            Answer::Done(_) => Ok(()),
            answer => Err(unexpected(answer, None)),
        }
    }

    pub fn detach(self: &Arc<Self>, number: u64) {
        self.with(|session, _| session.detach(number));
        let _dropped_outside_the_lock = self.state.lock().attached.remove(&number);
    }

    pub async fn shutdown(self: &Arc<Self>) {
        if tokio::time::timeout(self.waits.shutdown, self.drain()).await.is_err() {
            tracing::warn!(
                "shutting down with work unfinished; the coordinator keeps it for another service"
            );
        }
        self.with(Session::close);
        self.driver.close();
        self.driver.wait().await;
    }

    async fn drain(self: &Arc<Self>) {
        self.transactions.close();
        self.transactions.wait().await;
        while self.with(|session, _| session.is_deciding()) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let detach = |attach: &Attach| {
            Request::Detach(Detach {
                database: attach.database.clone(),
                role: attach.role.clone(),
                drain: true,
            })
        };
        let requests: Vec<_> = self.with(|session, _| session.attachments().map(detach).collect());
        futures_util::future::join_all(requests.into_iter().map(|request| self.request(request))).await;
        self.jobs.close();
        self.jobs.wait().await;
    }

    fn ask<'a, F: FnOnce(&mut Session<Waiter>, Duration, Waiter) -> u64>(
        self: &'a Arc<Self>,
        submit: F,
    ) -> impl Future<Output = Result<Answer, Failure>> + use<'a, F> {
        self.start();
        let (waiter, answer) = oneshot::channel();
        let asked = Asked { shared: self, id: self.with(|session, now| submit(session, now, waiter)) };
        async move {
            let answer = answer.await.expect("the session answers every request that is not forgotten");
            std::mem::forget(asked);
            answer
        }
    }

    /// Starts the driver on the caller's runtime, unless one is running.
    fn start(self: &Arc<Self>) {
        if !self.driven.load(Ordering::Acquire)
            && let Ok(runtime) = Handle::try_current()
            && !self.driven.swap(true, Ordering::AcqRel)
        {
            self.driver.spawn_on(driver::Driver(self.clone()).run(), &runtime);
        }
    }

    /// Works on the session, then acts on whatever came of that.
    fn with<T>(self: &Arc<Self>, work: impl FnOnce(&mut Session<Waiter>, Duration) -> T) -> T {
        let mut state = self.state.lock();
        let result = work(&mut state.session, self.epoch.elapsed());
        self.act(state);
        result
    }

    fn act(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        while let Some(event) = state.session.poll_event() {
            match event {
                Event::Answered(waiter, answer) => drop(waiter.send(answer)),
                Event::Lapsed { attachment } => {
                    state.attached.get(&attachment).into_iter().for_each(|it| it.refresh())
                }
                Event::Work { attachment, ticket, job } => {
                    let (shared, attached) = (self.clone(), state.attached.get(&attachment).cloned());
                    self.jobs.spawn(async move {
                        let result = Attached::work(attached, job).await;
                        shared.with(|session, _| session.finish_work(ticket, result));
                    });
                }
            }
        }
        // An abandoned stream's writer must end too, or its connection would stay open.
        let has_news = state.session.has_transmit() || state.session.stream().is_none();
        let writer = state.writer.take_if(|_| has_news);
        drop(state);
        writer.into_iter().for_each(Waker::wake);
    }
}

/// Withdraws a request whose future was dropped.
struct Asked<'a> {
    shared: &'a Shared,
    id: u64,
}

impl Drop for Asked<'_> {
    fn drop(&mut self) {
        self.shared.state.lock().session.forget(self.id);
    }
}

/// The error for any answer but the one that was hoped for.
pub(crate) fn unexpected(answer: Answer, xid: Option<Xid>) -> Error {
    match answer {
        Answer::Refusal(refusal) => Error::refused(refusal, xid),
        _ => Error::new(ErrorKind::Config, "the coordinator's answer does not fit the request").with_xid(xid),
    }
}

impl From<Failure> for Error {
    fn from(Failure { rejected, reason, .. }: Failure) -> Self {
        if rejected {
            Self::new(ErrorKind::Config, format!("the coordinator turns this service away: {reason}"))
        } else {
            Self::new(ErrorKind::Unavailable, format!("the coordinator is unavailable: {reason}"))
        }
    }
}
