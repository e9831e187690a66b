//! Plays a scenario's steps, and tells what each client heard.

use std::collections::{BTreeMap, VecDeque};

use rescind_coordinator::{
    node::{Input, Limits, TICK_MS},
    state::{Resolution, State, admin},
};
use rescind_proto::{
    client_message::Body as Ask, server_message::Body as Told, work_result::Result as Worked, *,
};

use crate::cluster::Cluster;

/// A service with a stream of its own, and one transaction. One named in lower case writes outside any.
#[derive(Default)]
struct Actor {
    name: String,
    session: u64,
    lease: Option<Lease>,
    context: Context,
    branches: i64,
    is_silent: bool,
    /// The verbs of its requests, by their number less one.
    asked: Vec<String>,
    work: VecDeque<u64>,
}

pub struct Play {
    pub cluster: Cluster,
    actors: Vec<Actor>,
    last_session: u64,
}

/// The words after a verb: keys in a mode (`x:1,2`, `s:3..9`, `up:1`, `down:1`), and options.
struct Words<'a> {
    locks: Vec<LockSet>,
    options: BTreeMap<&'a str, &'a str>,
}

impl<'a> Words<'a> {
    fn parse(words: &[&'a str]) -> Self {
        let mut parsed = Self { locks: Vec::new(), options: BTreeMap::new() };
        for word in words {
            let Some((mode, keys)) = word.split_once(':') else {
                parsed.options.extend([word.split_once('=').unwrap_or((word, ""))]);
                continue;
            };
            let mode = match mode {
                "s" => LockMode::Shared,
                "up" => LockMode::Rising,
                "down" => LockMode::Falling,
                _ => LockMode::Exclusive,
            };
            let keys = match keys.split_once("..") {
                Some((first, end)) => (first.parse().unwrap()..end.parse().unwrap()).collect(),
                None => keys.split(',').map(|key| key.parse().unwrap()).collect(),
            };
            parsed.locks.push(LockSet { table: "t".into(), mode: mode.into(), keys, labels: Vec::new() });
        }
        parsed
    }

    fn text(&self, name: &str, default: &str) -> String {
        self.options.get(name).copied().unwrap_or(default).to_owned()
    }

    fn number(&self, name: &str, default: u64) -> u64 {
        self.options.get(name).map_or(default, |number| number.parse().unwrap())
    }

    fn has(&self, name: &str) -> bool {
        self.options.contains_key(name)
    }
}

impl Play {
    pub fn new() -> Self {
        let limits = Limits { transactions: 6, snapshot_bytes: 4000, ..Limits::default() };
        Self { cluster: Cluster::start(limits, &State::default(), 0), actors: Vec::new(), last_session: 0 }
    }

    /// Requests that are joined by `&` reach the leader together.
    pub fn step(&mut self, line: &str) -> Vec<String> {
        for request in line.split(" & ") {
            match request.split_whitespace().collect::<Vec<_>>()[..] {
                ["sleep", ms] => self.sleep(ms.parse().unwrap()),
                ["elect"] => {
                    self.elect();
                    self.cluster.cut_off = None;
                    self.reconnect_all();
                }
                ["depose"] => self.elect(),
                ["restore"] => {
                    let backup = State::decode(&self.cluster.state().encode()).unwrap();
                    self.cluster = Cluster::start(Limits::default(), &backup.restored(), 100);
                    self.reconnect_all();
                }
                ["admin", verb, subject] => return self.administer(verb, subject),
                [name, verb, ref words @ ..] => self.act(name, verb, &Words::parse(words)),
                _ => panic!("cannot read {line:?}"),
            }
        }
        self.cluster.settle();
        self.listen()
    }

    fn sleep(&mut self, ms: u64) {
        for tick in 0..ms / TICK_MS {
            for actor in (0..self.actors.len()).filter(|_| tick % 20 == 0) {
                if !self.actors[actor].is_silent {
                    self.send(actor, 0, Ask::Heartbeat(Heartbeat {}));
                }
            }
            self.cluster.tick();
        }
    }

    /// The old leader is cut off, and does not know it yet. Clients go on talking to it.
    fn elect(&mut self) {
        let old = self.cluster.leader;
        self.cluster.cut_off = Some(old);
        (0..3).for_each(|node| self.cluster.give(node, Input::PeerLost(old as u64 + 1)).unwrap());
        self.cluster.await_leader();
    }

    fn reconnect_all(&mut self) {
        (0..self.actors.len()).for_each(|actor| self.connect(actor));
    }

    fn send(&mut self, actor: usize, id: u64, body: Ask) {
        let session = self.actors[actor].session;
        let message = Box::new(ClientMessage { id, body: Some(body) });
        self.cluster.give(session as usize % 3, Input::Request(session, message)).unwrap();
    }

    /// A stream's number tells which node it is to.
    fn connect(&mut self, actor: usize) {
        self.last_session += 3;
        let session = self.last_session + self.cluster.leader as u64;
        let Actor { name, lease, work, .. } = &mut self.actors[actor];
        let hello = Hello { wire_version: WIRE_VERSION, service: name.clone(), lease: lease.clone() };
        work.clear();
        self.actors[actor].session = session;
        self.send(actor, 0, Ask::Hello(hello));
        self.cluster.settle();
        let mut traffic = self.cluster.wires.0.borrow_mut();
        let first = traffic.sessions.extract_if(.., |(to, _)| *to == session).next();
        let Some(Told::Welcome(welcome)) = first.and_then(|(_, message)| message?.body) else {
            panic!("no Welcome")
        };
        self.actors[actor].lease = welcome.lease;
    }

    fn actor(&mut self, name: &str, words: &Words) -> usize {
        if let Some(known) = self.actors.iter().position(|actor| actor.name == name) {
            return known;
        }
        let index = self.actors.len();
        self.actors.push(Actor { name: name.into(), ..Actor::default() });
        self.connect(index);
        let lease = self.actors[index].lease.clone().unwrap();
        let now_ms = self.cluster.nodes[self.cluster.leader].view().now_ms;
        let mut context = Context {
            xid: Some(Xid {
                lease: lease.id,
                sequence: 1,
                deadline_at_ms: now_ms + words.number("timeout", 60_000),
            }),
            name: name.into(),
            began_at_ms: now_ms,
            born_at_ms: words.number("born", 1 + index as u64),
            outer: words.options.get("inside").map(|outer| self.xid(outer)),
            ..Context::default()
        };
        context.seal(&lease.secret);
        self.actors[index].context = context;
        index
    }

    fn xid(&self, name: &str) -> Xid {
        let stranger = Xid { lease: 7, sequence: 1, deadline_at_ms: 1 };
        self.actors
            .iter()
            .find(|actor| actor.name == name)
            .map_or(stranger, |actor| actor.context.xid.unwrap())
    }

    fn name(&self, xid: Option<Xid>) -> &str {
        let actor = self.actors.iter().find(|actor| actor.context.xid == xid);
        actor.map_or(if xid.is_some() { "stranger" } else { "a ticket" }, |actor| &actor.name)
    }

    fn act(&mut self, name: &str, verb: &str, words: &Words) {
        let actor = self.actor(name, words);
        let subject = self.actor(&words.text("for", name), words);
        let mut context = self.actors[subject].context.clone();
        context.born_at_ms += u64::from(words.has("forged"));
        let is_ticket = self.actors[subject].name.starts_with(char::is_lowercase);
        let kind = if is_ticket { owner::Kind::Ticket(1) } else { owner::Kind::Transaction(context.clone()) };
        let (owner, context, locks) = (Some(Owner { kind: Some(kind) }), Some(context), words.locks.clone());
        let (database, role, server) =
            (words.text("db", "main"), words.text("role", "app"), words.text("server", "s1"));
        let branch = |id| BranchRef { id, role: role.clone(), server: server.clone() };
        let strays = words
            .options
            .get("stray")
            .map(|name| Stray { xid: Some(self.xid(name)), branches: vec![branch(1)] });
        let attach = Attach {
            database: database.clone(),
            label: database.clone(),
            role: role.clone(),
            server: server.clone(),
            writable: !words.has("replica"),
            strays: strays.into_iter().collect(),
        };
        let request = match verb {
            "begin" => return,
            "vanish" => return self.actors[actor].is_silent = true,
            "reconnect" => {
                let session = self.actors[actor].session;
                self.cluster.give(session as usize % 3, Input::Closed(session)).unwrap();
                return self.connect(actor);
            }
            "release" => {
                let keys = locks.into_iter().flat_map(|set| set.keys).collect();
                return self.send(actor, 0, Ask::Release(Release { owner, database, keys }));
            }
            "finishes" | "fails" | "stops" | "describes" => {
                let result = match verb {
                    "finishes" => Worked::Finished(Finished {}),
                    "fails" => Worked::Failed("the database is down".into()),
                    "stops" => Worked::Stopped("a row of t was changed".into()),
                    _ => Worked::Description(attach),
                };
                let id = self.actors[actor].work.pop_front().expect("the actor has work");
                return self.send(actor, id, Ask::WorkResult(WorkResult { result: Some(result) }));
            }
            "write" => {
                self.actors[subject].branches += i64::from(!words.has("again"));
                Ask::Register(Register {
                    context,
                    database,
                    locks,
                    branch: Some(branch(self.actors[subject].branches)),
                })
            }
            "lock" => Ask::Register(Register { context, database, locks, branch: None }),
            "reserve" => Ask::Reserve(Reserve {
                owner,
                database,
                locks,
                wait_ms: words.number("wait", 30_000),
                holds_rows: words.has("holding"),
                observes: false,
            }),
            "check" => Ask::Check(Check { owner, database, locks }),
            "commit" => Ask::Commit(Commit { context }),
            "rollback" => Ask::Rollback(Rollback { context, cause: None, await_undo: words.has("await") }),
            "doom" => Ask::Doom(Doom {
                context,
                cause: Some(Cause { kind: cause::Kind::ParticipantFailed.into(), detail: String::new() }),
            }),
            "ask" => Ask::AskOutcome(AskOutcome { xid: Some(self.xid(&words.text("of", name))) }),
            "attach" => Ask::Attach(attach),
            "detach" => Ask::Detach(Detach { database, role, drain: words.has("drain") }),
            "goodbye" => Ask::Goodbye(Goodbye {}),
            _ => panic!("unknown verb {verb}"),
        };
        self.actors[actor].asked.push(verb.into());
        self.send(actor, self.actors[actor].asked.len() as u64, request);
    }

    fn administer(&mut self, verb: &str, subject: &str) -> Vec<String> {
        let (xid, main) = (self.xid(subject), self.cluster.state().databases.id("main").unwrap());
        let action = match verb {
            "retry" => admin::Action::Retry(xid),
            "commit" => admin::Action::Commit(xid),
            "keep-current" => admin::Action::Resolve(xid, main, Resolution::KeepCurrent),
            "abandon" => admin::Action::Abandon(self.cluster.state().databases.id(subject).unwrap()),
            _ => admin::Action::RollBack(xid),
        };
        let command = admin::Command { action, reason: "test".into(), by: String::new(), at_unix_ms: 0 };
        let (reply, mut answer) = tokio::sync::oneshot::channel();
        self.cluster.give(self.cluster.leader, Input::Administer(command, reply)).unwrap();
        self.cluster.settle();
        let refused = answer.try_recv().unwrap().is_err().then(|| "refused".to_owned());
        refused.into_iter().chain(self.listen()).collect()
    }

    fn listen(&mut self) -> Vec<String> {
        let mut heard = Vec::new();
        let messages = std::mem::take(&mut self.cluster.wires.0.borrow_mut().sessions);
        for (session, message) in messages {
            let Some(actor) = self.actors.iter().position(|actor| actor.session == session) else { continue };
            let line = match message.map(|message| (message.id, message.body.unwrap())) {
                None => "is cut off".into(),
                Some((id, Told::Work(work))) => {
                    self.actors[actor].work.push_back(id);
                    format!("is asked to {}", self.spell_job(work.job.unwrap()))
                }
                Some((0, _)) => continue,
                Some((id, body)) => {
                    format!("{}: {}", self.actors[actor].asked[id as usize - 1], self.spell(body))
                }
            };
            heard.push(format!("{} {line}", self.actors[actor].name));
        }
        heard
    }

    fn spell(&self, body: Told) -> String {
        let by = |blocker: Option<Blocker>| {
            blocker.map(|blocker| format!(" by {}", self.name(blocker.xid))).unwrap_or_default()
        };
        match body {
            Told::Done(_) => "done".into(),
            Told::Blocked(blocked) => format!("blocked on {:?}{}", blocked.keys, by(blocked.blocker)),
            Told::Refusal(refusal) => format!("{:?}{}", refusal.code(), by(refusal.blocker)),
            Told::Outcome(outcome) => match &outcome.cause {
                Some(cause) => format!("{:?} ({:?})", outcome.state(), cause.kind()),
                None => format!("{:?}", outcome.state()),
            },
            other => panic!("{other:?} answers nothing"),
        }
    }

    fn spell_job(&self, job: work::Job) -> String {
        let record = |xid, branch| format!(" {}.{branch}", self.name(xid));
        match job {
            work::Job::Undo(undo) => {
                let records: String =
                    undo.branches.iter().map(|branch| record(undo.xid, branch.id)).collect();
                format!(
                    "undo{records}{}",
                    if undo.on_conflict() == undo::OnConflict::Stop { "" } else { " past conflicts" }
                )
            }
            work::Job::Discard(discard) => {
                discard.records.iter().fold("discard".into(), |text, key| text + &record(key.xid, key.branch))
            }
            work::Job::Inspect(_) => "inspect".into(),
            work::Job::Describe(_) => "describe".into(),
        }
    }
}
