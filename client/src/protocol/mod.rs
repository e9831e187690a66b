//! A service's side of the conversation with the coordinator: its lease, heartbeats, resends, the search
//! for the leader, and which database a piece of phase-two work is for.
//!
//! There is no I/O, clock or randomness here. A driver passes in the time, as a duration since any fixed
//! moment, opens the stream that [`Session::dial`] asks for, moves messages both ways, calls
//! [`Session::tick`] a few times a second, and acts on each [`Event`].

mod lease;
mod pending;
mod search;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use rescind_proto::{
    Attach, ClientMessage, Context, Detach, Goodbye, Heartbeat, Hello, ServerMessage, WIRE_VERSION, Welcome,
    Work, WorkResult, Xid, client_message::Body as Request, refusal::Code, server_message::Body as Answer,
    work::Job, work_result,
};

pub use self::lease::Begin;
use self::{lease::HeldLease, pending::Pending, search::Search};

const HEARTBEAT_EVERY: Duration = Duration::from_millis(400);
/// While requests are unanswered, so that a leader's silence is noticed as soon as its followers notice it.
const BUSY_HEARTBEAT_EVERY: Duration = Duration::from_millis(100);
/// How long a node may leave a Hello or a Heartbeat unanswered. Well within a lease, so that a frozen
/// leader's successor is found in time.
const SILENCE_LIMIT: Duration = Duration::from_millis(1000);
/// What each key in an unanswered request adds to that. The leader answers nothing while it works through them.
const SILENCE_PER_KEY: Duration = Duration::from_micros(5);
const GOODBYE_WAIT: Duration = Duration::from_secs(2);
const MAX_PENDING: usize = 100_000;
const REPLACED: &str = "the cluster was replaced";
/// The id of messages whose answers nobody waits for.
const UNNUMBERED: u64 = 0;

/// What the driver must act on. `W` stands for whoever waits for an answer.
#[derive(Debug, PartialEq)]
pub enum Event<W> {
    /// A request is over.
    Answered(W, Result<Answer, Failure>),
    /// Run this job on an attached database, and report to [`Session::finish_work`].
    Work { attachment: u64, ticket: WorkTicket, job: Job },
    /// The coordinator no longer accepts this attachment as it was described.
    Lapsed { attachment: u64 },
}

/// Why a request got no answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    /// Whether the coordinator may have received it.
    pub sent: bool,
    /// Whether the nodes turn this service away, so that waiting won't help.
    pub rejected: bool,
    /// For people.
    pub reason: String,
}

/// Names a job, on the stream that brought it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WorkTicket {
    stream: u64,
    id: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Down,
    Greeting,
    Up,
}

/// One service's state, which outlives any one stream.
pub struct Session<W> {
    service: String,
    quorum_wait: Duration,
    search: Search,
    phase: Phase,
    stream: u64,
    lease: Option<HeldLease>,
    last_id: u64,
    pending: BTreeMap<u64, Pending<W>>,
    attachments: BTreeMap<u64, Attach>,
    /// Databases whose undo records a new cluster has yet to hear of. Until then it can't tell which rows are free.
    unreported: BTreeSet<String>,
    outbox: VecDeque<ClientMessage>,
    events: VecDeque<Event<W>>,
    /// When the oldest Hello or Heartbeat was sent after which nothing has been heard.
    probed_at: Option<Duration>,
    heartbeat_at: Duration,
    /// Streams given up in a row for silence. Each doubles the limit, so that a slow node is still usable.
    silences: u32,
    closes_at: Option<Duration>,
}

impl<W> Session<W> {
    /// `addresses` must not be empty. Requests fail once no leader has been found for `quorum_wait`.
    pub fn new(addresses: Vec<String>, service: String, quorum_wait: Duration) -> Self {
        Self {
            service,
            quorum_wait,
            search: Search::new(addresses),
            phase: Phase::Down,
            stream: 0,
            lease: None,
            last_id: UNNUMBERED,
            pending: BTreeMap::new(),
            attachments: BTreeMap::new(),
            unreported: BTreeSet::new(),
            outbox: VecDeque::new(),
            events: VecDeque::new(),
            probed_at: None,
            heartbeat_at: Duration::ZERO,
            silences: 0,
            closes_at: None,
        }
    }

    /// The address to open a stream to, if it is time for one.
    pub fn dial(&mut self, now: Duration) -> Option<String> {
        if self.phase != Phase::Down {
            return None;
        }
        let hurry = self.pending.values().any(Pending::is_awaited);
        let address = self.search.next(now, hurry)?;
        self.phase = Phase::Greeting;
        self.stream += 1;
        self.probed_at = Some(now);
        let lease = self.lease.as_ref().map(HeldLease::credentials);
        self.post(
            UNNUMBERED,
            Request::Hello(Hello { wire_version: WIRE_VERSION, service: self.service.clone(), lease }),
        );
        Some(address)
    }

    /// The number of the stream in use. The driver closes any other, and passes on nothing more from it.
    pub fn stream(&self) -> Option<u64> {
        (self.phase != Phase::Down).then_some(self.stream)
    }

    /// The stream broke or never opened; `rejected` if the node refused this service's credentials.
    pub fn disconnected(&mut self, now: Duration, reason: &str, rejected: bool) {
        if self.phase != Phase::Down {
            self.phase = Phase::Down;
            self.outbox.clear();
            self.pending.retain(|_, pending| pending.outlives_stream());
            self.search.failed(now, reason, rejected);
        }
    }

    /// The next message to write to the stream.
    pub fn poll_transmit(&mut self) -> Option<ClientMessage> {
        self.outbox.pop_front()
    }

    /// Whether [`Self::poll_transmit`] has something.
    pub fn has_transmit(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// The next thing to act on.
    pub fn poll_event(&mut self) -> Option<Event<W>> {
        self.events.pop_front()
    }

    /// A new transaction's sealed context, unless the lease is in doubt. An answered Heartbeat settles that.
    pub fn begin(&mut self, now: Duration, begin: &Begin<'_>) -> Option<Context> {
        let usable = self.phase == Phase::Up && self.closes_at.is_none();
        self.lease.as_mut().filter(|_| usable)?.mint(now, begin)
    }

    /// The id of the cluster that last answered.
    pub fn cluster(&self) -> Option<u64> {
        self.lease.as_ref().map(HeldLease::cluster)
    }

    /// An estimate of the time to a transaction's deadline, once any cluster time has been heard.
    pub fn time_left(&self, now: Duration, xid: Xid) -> Option<Duration> {
        let now_ms = self.lease.as_ref()?.cluster_time_ms(now);
        Some(Duration::from_millis(xid.deadline_at_ms.saturating_sub(now_ms)))
    }

    /// Sends a request, again on each new stream, until it is answered or given up. Returns its id.
    pub fn request(&mut self, now: Duration, request: Request, waiter: Option<W>) -> u64 {
        self.submit(now, Pending::new(now, request, waiter))
    }

    /// Nobody waits for this request any more. A decision or a doom is still delivered.
    pub fn forget(&mut self, id: u64) {
        if self.pending.get_mut(&id).is_some_and(|pending| !pending.abandon()) {
            self.pending.remove(&id);
        }
    }

    /// Sends a message that has no answer and means nothing to a later leader.
    pub fn notify(&mut self, request: Request) {
        if self.phase == Phase::Up {
            self.post(UNNUMBERED, request);
        }
    }

    /// Offers a database, as described for `cluster`, on this stream and every later one.
    pub fn attach(&mut self, now: Duration, attachment: u64, cluster: u64, attach: Attach, waiter: W) -> u64 {
        if self.cluster() != Some(cluster) {
            self.events.push_back(Event::Answered(waiter, Err(Failure::unsent(REPLACED))));
            return UNNUMBERED;
        }
        // Strays are reported once: an admin may have settled them by the next stream.
        let standing = Attach { strays: Vec::new(), ..attach.clone() };
        if let Some(old) = self.attachments.insert(attachment, standing) {
            self.withdraw(old);
        }
        self.request(now, Request::Attach(attach), Some(waiter))
    }

    /// Takes no more work for a database.
    pub fn detach(&mut self, attachment: u64) {
        if let Some(old) = self.attachments.remove(&attachment) {
            self.withdraw(old);
        }
    }

    /// The databases on offer.
    pub fn attachments(&self) -> impl Iterator<Item = &Attach> {
        self.attachments.values()
    }

    /// Whether a decision that nobody waits for is still on its way. It may bring work with it.
    pub fn is_deciding(&self) -> bool {
        self.pending.values().any(Pending::is_undelivered_decision)
    }

    /// Reports a job's result. If its stream is gone, the coordinator hands the job out again.
    pub fn finish_work(&mut self, ticket: WorkTicket, result: work_result::Result) {
        if self.stream() == Some(ticket.stream) {
            self.post(ticket.id, Request::WorkResult(WorkResult { result: Some(result) }));
        }
    }

    /// Gives up the lease, after whatever is already on its way. Later requests fail.
    pub fn close(&mut self, now: Duration) {
        if self.closes_at.is_none() {
            if self.phase == Phase::Up || self.pending.values().any(Pending::is_decision) {
                self.request(now, Request::Goodbye(Goodbye {}), None);
                self.closes_at = Some(now + GOODBYE_WAIT);
            } else {
                self.closes_at = Some(now);
            }
        }
    }

    /// Whether the driver may stop.
    pub fn is_closed(&self, now: Duration) -> bool {
        self.closes_at.is_some_and(|at| now >= at) && self.pending.is_empty()
    }

    /// Takes a message from the stream in use.
    pub fn receive(&mut self, now: Duration, message: ServerMessage) {
        let Some(answer) = message.body.filter(|_| self.phase != Phase::Down) else { return };
        self.probed_at = None;
        match answer {
            Answer::Welcome(welcome) => self.welcomed(now, welcome),
            Answer::NotLeader(redirect) => {
                self.disconnected(now, "it is not the leader", false);
                self.search.suggest(redirect.leader_address);
            }
            Answer::Work(work) => self.route(message.id, work),
            Answer::Refusal(refusal) if self.phase == Phase::Greeting => {
                self.disconnected(now, &refusal.message, refusal.code() != Code::Overloaded);
            }
            Answer::Refusal(refusal) if refusal.code() == Code::LeaseLapsed => {
                self.disconnected(now, "the lease lapsed", false);
                self.search.try_again();
            }
            answer => self.answered(now, message.id, answer),
        }
    }

    /// Sends heartbeats, leaves a silent node, and gives up on requests that have waited too long.
    pub fn tick(&mut self, now: Duration) {
        // A frozen node is tried again and again: those tries must stay short.
        let doublings = if self.phase == Phase::Greeting { self.silences / 4 } else { self.silences };
        let limit = SILENCE_LIMIT * (1 << doublings.min(3));
        let allowance = || match self.phase {
            Phase::Up => {
                SILENCE_PER_KEY * self.pending.values().map(Pending::key_count).max().unwrap_or(0) as u32
            }
            _ => Duration::ZERO,
        };
        let is_silent = self.probed_at.is_some_and(|at| now >= at + limit && now >= at + limit + allowance());
        if self.phase != Phase::Down && is_silent {
            self.silences += 1;
            self.search.shun(now);
            self.disconnected(now, "it does not answer", false);
        }
        let interval = if self.pending.is_empty() { HEARTBEAT_EVERY } else { BUSY_HEARTBEAT_EVERY };
        if self.phase == Phase::Up && now >= self.heartbeat_at + interval && self.closes_at.is_none() {
            self.heartbeat_at = now;
            self.probed_at.get_or_insert(now);
            self.post(UNNUMBERED, Request::Heartbeat(Heartbeat {}));
        }
        self.expire(now);
    }

    fn post(&mut self, id: u64, request: Request) {
        self.outbox.push_back(ClientMessage { id, body: Some(request) });
    }

    fn submit(&mut self, now: Duration, mut pending: Pending<W>) -> u64 {
        let obstacle = if self.closes_at.is_some() {
            Some("this client is shut down")
        } else if self.pending.len() >= MAX_PENDING && !pending.is_decision() {
            Some("too many requests are waiting for it")
        } else {
            pending
                .locks()
                .is_some_and(|(database, _)| self.unreported.contains(database))
                .then_some(REPLACED)
        };
        if let Some(reason) = obstacle {
            self.events.extend(pending.fail(reason, false));
            return UNNUMBERED;
        }
        self.last_id += 1;
        if let (Phase::Up, Some(lease)) = (self.phase, &self.lease) {
            self.post(self.last_id, pending.transmit(now, lease.id()));
        }
        self.pending.insert(self.last_id, pending);
        self.last_id
    }

    fn withdraw(&mut self, Attach { database, role, .. }: Attach) {
        if !self.attachments.values().any(|other| other.database == database && other.role == role) {
            self.notify(Request::Detach(Detach { database, role, ..Detach::default() }));
        }
    }

    fn welcomed(&mut self, now: Duration, welcome: Welcome) {
        let replaced = self.cluster().is_some_and(|cluster| cluster != welcome.cluster);
        let Some(lease) = HeldLease::new(now, welcome, self.lease.as_ref()) else {
            return self.disconnected(now, "it granted no lease", true);
        };
        let lease_id = self.lease.insert(lease).id();
        self.phase = Phase::Up;
        self.heartbeat_at = now;
        self.search.found();
        if replaced {
            for (_, mut stale) in
                self.pending.extract_if(.., |_, it| it.attach().is_some() || it.locks().is_some())
            {
                self.events.extend(stale.fail(REPLACED, false));
            }
            let writable = self.attachments.values().filter(|attach| attach.writable);
            self.unreported.extend(writable.map(|attach| attach.database.clone()));
            let lapsed = std::mem::take(&mut self.attachments).into_keys();
            self.events.extend(lapsed.map(|attachment| Event::Lapsed { attachment }));
        }
        let first_new_id = self.last_id + 1;
        for (attachment, attach) in self.attachments.clone() {
            self.submit(now, Pending::reattach(now, attachment, attach));
        }
        for (&id, pending) in self.pending.range_mut(..first_new_id) {
            self.outbox.push_back(ClientMessage { id, body: Some(pending.transmit(now, lease_id)) });
        }
    }

    fn answered(&mut self, now: Duration, id: u64, answer: Answer) {
        if let (Answer::Done(done), Some(lease)) = (&answer, &mut self.lease) {
            lease.confirm(now, done.now_ms);
        }
        let Some(pending) = self.pending.remove(&id) else {
            if self.pending.is_empty() {
                self.silences = 0;
            }
            return;
        };
        match (pending.attach(), &answer) {
            (None, _) => self.silences = 0,
            (Some(attach), Answer::Done(_)) if attach.writable => {
                _ = self.unreported.remove(&attach.database)
            }
            _ => {}
        }
        if pending.is_goodbye() {
            self.closes_at = Some(now);
        }
        self.events.extend(pending.answer(answer));
    }

    fn route(&mut self, id: u64, work: Work) {
        let ticket = WorkTicket { stream: self.stream, id };
        let attachment = (self.attachments.iter())
            .filter(|(_, attach)| attach.database == work.database && attach.role == work.role)
            .max_by_key(|(_, attach)| attach.writable);
        let problem = match (attachment, work.job) {
            (Some((&attachment, _)), Some(job)) => {
                return self.events.push_back(Event::Work { attachment, ticket, job });
            }
            (None, _) => "the service has let go of this database",
            (_, None) => "the service is too old to know this kind of work",
        };
        self.finish_work(ticket, work_result::Result::Failed(problem.into()));
    }

    fn expire(&mut self, now: Duration) {
        let closed = self.closes_at.is_some_and(|at| now >= at);
        let outage = self.search.outage();
        let rejected = self.search.is_rejected();
        // Cluster time stands still without a leader, so the estimate is good only with one.
        let now_ms = self.lease.as_ref().filter(|_| outage.is_none()).map(|lease| lease.cluster_time_ms(now));
        self.pending.retain(|_, pending| {
            let reason = match outage {
                _ if closed => Some("this client is shut down"),
                Some(since) => {
                    let overdue = rejected || now >= pending.gives_up_at(since, self.quorum_wait);
                    overdue.then(|| self.search.last_failure())
                }
                None => pending.is_ignored(now).then_some("the leader left a request unanswered"),
            };
            if let Some(reason) = reason {
                self.events.extend(pending.fail(reason, rejected));
            }
            !closed && pending.is_wanted(now_ms)
        });
    }
}

impl Failure {
    fn unsent(reason: &str) -> Self {
        Self { sent: false, rejected: false, reason: reason.to_owned() }
    }
}
