//! A service's process: the real protocol session, driven as the client's link drives it, and phase two.

use std::{cell::RefCell, rc::Rc, time::Duration};

use rescind::protocol::{Begin, Event, Failure, Session};
use rescind_coordinator::node::Input;
use rescind_proto::{
    Attach, ClientMessage, Context, Finished, Heartbeat, STEP_ROLE, ServerMessage,
    client_message::Body as Request, server_message::Body as Answer, undo::OnConflict, work,
    work_result::Result as Worked,
};
use tokio::sync::{
    mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    oneshot,
};

use crate::{
    network::pipe,
    node::{Job, address},
    scenario::MAX_NODE_ID,
    steps::HANDLERS,
    world::{Process, World},
};

const TICK: Duration = Duration::from_millis(100);

pub type Reply = Result<Answer, Failure>;

pub struct Service {
    pub world: Rc<World>,
    pub process: Rc<Process>,
    pub role: String,
    session: RefCell<Session<oneshot::Sender<Reply>>>,
    inbox: UnboundedSender<Arrival>,
}

enum Arrival {
    /// The session has something to do.
    Nudge,
    Tick,
    /// On a stream, or its end.
    Message(u64, Option<ServerMessage>),
}

pub fn database_name(database: usize) -> String {
    format!("db{database}")
}

impl Service {
    /// Replaces whichever had this number. Neighbours use the databases under different roles.
    pub fn start(world: &Rc<World>, number: usize) -> Rc<Self> {
        let (name, (inbox, arrivals)) = (format!("service{number}"), unbounded_channel());
        let addresses = (1..=MAX_NODE_ID).map(address).collect();
        let quorum_wait = Duration::from_millis(world.any(300..3000));
        let service = Rc::new(Self {
            world: world.clone(),
            session: RefCell::new(Session::new(addresses, name.clone(), quorum_wait)),
            process: Process::new(world, name),
            role: format!("role{}", number % 2),
            inbox: inbox.clone(),
        });
        world.services.borrow_mut().insert(number, service.clone());
        service.spawn(service.clone().drive(arrivals));
        service.spawn(async move {
            while inbox.send(Arrival::Tick).is_ok() {
                tokio::time::sleep(TICK).await;
            }
        });
        (0..world.databases.len())
            .chain(HANDLERS)
            .for_each(|database| service.spawn(service.clone().attach(database)));
        service
    }

    pub fn is_running(&self) -> bool {
        !self.inbox.is_closed()
    }

    /// A process that has died runs nothing more.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        if self.is_running() {
            self.process.spawn(&self.world, task);
        }
    }

    fn now(&self) -> Duration {
        Duration::from_millis(self.process.clock_ms(&self.world))
    }

    fn with_session<T>(&self, act: impl FnOnce(&mut Session<oneshot::Sender<Reply>>, Duration) -> T) -> T {
        let _ = self.inbox.send(Arrival::Nudge);
        act(&mut self.session.borrow_mut(), self.now())
    }

    pub fn begin(&self, timeout_ms: u64) -> Option<Context> {
        let begin = Begin { name: "work", timeout: Duration::from_millis(timeout_ms), ..Begin::default() };
        self.with_session(|session, now| session.begin(now, &begin))
    }

    pub async fn ask(&self, request: Request) -> Reply {
        let (waiter, reply) = oneshot::channel();
        self.with_session(|session, now| session.request(now, request, Some(waiter)));
        let reply = reply.await.expect("every request is answered or failed");
        if let Ok(Answer::Refusal(refusal)) = &reply {
            self.world.note(&format!("refused: {}", refusal.code().as_str_name()), &refusal.message);
        }
        reply
    }

    pub fn notify(&self, request: Request) {
        self.with_session(|session, _| session.notify(request));
    }

    fn offer(&self, database: usize) -> Attach {
        let role = if HANDLERS.contains(&database) { STEP_ROLE } else { &self.role }.to_owned();
        let database = database_name(database);
        Attach {
            label: database.clone(),
            database,
            role,
            server: "primary".into(),
            writable: true,
            strays: Vec::new(),
        }
    }

    async fn attach(self: Rc<Self>, database: usize) {
        loop {
            let _ = self.ask(Request::Heartbeat(Heartbeat {})).await;
            let (waiter, reply) = oneshot::channel();
            self.with_session(|session, now| {
                session.attach(
                    now,
                    database as u64,
                    session.cluster().unwrap_or(0),
                    self.offer(database),
                    waiter,
                )
            });
            if let Ok(Ok(Answer::Done(_))) = reply.await {
                return;
            }
            self.world.pause(50..300).await;
        }
    }

    async fn drive(self: Rc<Self>, mut arrivals: UnboundedReceiver<Arrival>) {
        let mut link: Option<(u64, UnboundedSender<ClientMessage>)> = None;
        while let Some(arrival) = arrivals.recv().await {
            let (mut session, now) = (self.session.borrow_mut(), self.now());
            match arrival {
                Arrival::Nudge => {}
                Arrival::Tick => session.tick(now),
                Arrival::Message(stream, _) if session.stream() != Some(stream) => {}
                Arrival::Message(_, Some(message)) => session.receive(now, message),
                Arrival::Message(_, None) => session.disconnected(now, "the stream ended", false),
            }
            link.take_if(|(stream, _)| session.stream() != Some(*stream));
            while let Some(address) = session.dial(now) {
                let stream = session.stream().expect("it has just dialled");
                link = self.connect(&address, stream).map(|outlet| (stream, outlet));
                if link.is_none() {
                    session.disconnected(now, "there is no such host", false);
                }
            }
            if let Some((_, outlet)) = &link {
                std::iter::from_fn(|| session.poll_transmit()).for_each(|message| drop(outlet.send(message)));
            }
            while let Some(event) = session.poll_event() {
                match event {
                    Event::Answered(waiter, reply) => drop(waiter.send(reply)),
                    Event::Lapsed { attachment } => self.spawn(self.clone().attach(attachment as usize)),
                    Event::Work { attachment, ticket, job } => {
                        let service = self.clone();
                        self.spawn(async move {
                            let result = service.work(attachment as usize, job).await;
                            service.with_session(|session, _| session.finish_work(ticket, result));
                        });
                    }
                }
            }
        }
    }

    fn connect(&self, address: &str, stream: u64) -> Option<UnboundedSender<ClientMessage>> {
        let world = &self.world;
        let node = world.hosts.borrow().values().find(|host| host.process.name == address)?.inbox();
        let (session, inbox) = (world.network.next_number(), self.inbox.clone());
        let back = pipe(world, address, &self.process.name, move |message| {
            drop(inbox.send(Arrival::Message(stream, message)))
        });
        let _ = node.send(Job::Open(session, back));
        Some(pipe(world, &self.process.name, address, move |message: Option<ClientMessage>| {
            let input =
                message.map_or(Input::Closed(session), |message| Input::Request(session, Box::new(message)));
            let _ = node.send(Job::Input(input));
        }))
    }

    async fn work(&self, number: usize, job: work::Job) -> Worked {
        let world = &self.world;
        world.pause(if world.mishap(20) { 100..3000 } else { 1..10 }).await;
        match job {
            _ if world.mishap(15) => return Worked::Failed("the database is down".into()),
            work::Job::Describe(_) => return Worked::Description(self.offer(number)),
            work::Job::Inspect(_) => unreachable!("no admin here inspects"),
            work::Job::Undo(undo) if HANDLERS.contains(&number) => world.steps.end(world, &undo),
            work::Job::Undo(undo) if undo.on_conflict() == OnConflict::Stop && world.mishap(20) => {
                return Worked::Stopped("a row looks changed".into());
            }
            work::Job::Undo(undo) => {
                assert!(
                    undo.branches.iter().all(|branch| branch.role == self.role),
                    "an undo went to the wrong role"
                );
                let branches: Vec<i64> = undo.branches.iter().map(|branch| branch.id).collect();
                world.databases[number].undo(world, undo.xid.expect("an undo has an id"), &branches).await;
            }
            work::Job::Discard(discard) => {
                for record in discard.records {
                    world.databases[number].discard(
                        world,
                        record.xid.expect("a record has an id"),
                        record.branch,
                    );
                }
            }
        }
        // The work is done, but the service can't tell.
        if world.mishap(20) {
            Worked::Failed("the connection broke".into())
        } else {
            Worked::Finished(Finished {})
        }
    }
}
