//! What services do: transactions whose branches run in several of them, writes outside any, and questions.
//!
//! A branch follows the order that the client's pool keeps: lock the rows and write the undo record, register,
//! and only then commit locally.

use std::{rc::Rc, time::Duration};

use rescind_proto::{
    AskOutcome, BranchRef, Cause, Check, Commit, Context, Doom, LockMode, LockSet, Outcome, Owner, Register,
    Release, Reserve, Rollback, Xid, client_message::Body as Request, outcome::State, owner::Kind,
    refusal::Code, server_message::Body as Answer,
};
use tokio::{sync::oneshot, time::timeout};

use crate::{
    database::{Changes, ROWS},
    ledger::Decision,
    service::{Reply, Service, database_name},
    world::World,
};

const CALLERS: usize = 2;
const RERUNS: usize = 4;

/// Keeps the service busy until the faults stop.
pub fn start(service: &Rc<Service>) {
    service.spawn(ask_about_others(service.clone()));
    for _ in 0..CALLERS {
        let own = service.clone();
        service.spawn(async move {
            while own.world.is_stormy.get() {
                if own.world.one_in(5) {
                    Write::any(&own.world).run(&own, None).await;
                } else {
                    transaction(&own).await;
                }
                own.world.pause(1..400).await;
            }
        });
    }
}

/// Says whether its caller heard that it committed.
pub async fn transaction(service: &Rc<Service>) -> bool {
    let world = &service.world;
    let Some(context) = service.begin(if world.mishap(6) { world.any(20..800) } else { 8000 }) else {
        return false;
    };
    let xid = context.xid.expect("a context has an id");
    world.ledger.began(xid);
    world.note("began", format_args!("{xid} in {}", service.process.name));
    let mut is_whole = true;
    for _ in 0..world.any(0..5) {
        is_whole = is_whole && call_a_service(world, &context).await;
        world.pause(if world.one_in(4) { 50..500 } else { 1..20 }).await;
    }
    if !is_whole || world.mishap(6) {
        let await_undo = world.one_in(2);
        let rollback = Rollback { context: Some(context), cause: Some(Cause::default()), await_undo };
        let outcome = ask_outcome(service, xid, Request::Rollback(rollback)).await;
        if let Ok(Some(State::RolledBack | State::Unused)) =
            outcome.map(|outcome| outcome.map(|told| told.state()))
        {
            assert!(
                world.steps.have_ended(xid),
                "a caller heard that {xid} had rolled back before its steps had"
            );
            let is_restored = !world.databases.iter().any(|database| database.holds_a_write_of(xid));
            assert!(
                is_restored,
                "a caller heard that {xid} had rolled back, while a row still held its write"
            );
        }
        return false;
    }
    world.ledger.allow_commit(xid);
    match ask_outcome(service, xid, Request::Commit(Commit { context: Some(context) })).await {
        Ok(Some(outcome)) if Decision::of(&outcome).is_some() => return outcome.state() == State::Committed,
        Ok(other) => panic!("the commit of {xid} was answered with no decision: {other:?}"),
        Err(failure) if failure.sent => world.note("commit of unknown outcome", xid),
        Err(_) => world.ledger.forbid_commit(xid),
    }
    false
}

async fn ask_outcome(
    service: &Service,
    xid: Xid,
    request: Request,
) -> Result<Option<Outcome>, rescind::protocol::Failure> {
    let known = service.world.ledger.decision(xid);
    let Answer::Outcome(outcome) = service.ask(request).await? else { return Ok(None) };
    service.world.ledger.told(xid, known, &outcome);
    Ok(Some(outcome))
}

/// Asks soon after a decision, which a deposed leader would not know of, and waits for no earlier answer.
async fn ask_about_others(service: Rc<Service>) {
    let world = &service.world;
    while world.is_stormy.get() {
        let watched = world.ledger.undecided();
        world.pause(100..500).await;
        let decided = watched.iter().filter(|&&xid| world.ledger.decision(xid).is_some());
        if let Some(&xid) = world.pick(decided).or(watched.first()) {
            let (own, question) = (service.clone(), Request::AskOutcome(AskOutcome { xid: Some(xid) }));
            service.spawn(async move { _ = ask_outcome(&own, xid, question).await });
        }
    }
}

/// Runs a branch or a step in any service. A caller that gives up leaves the branch running, for its rollback to overtake.
async fn call_a_service(world: &Rc<World>, context: &Context) -> bool {
    let callee = world.pick(world.services.borrow().values().cloned()).expect("there are services");
    let (own, context, (answer, answered)) = (callee.clone(), context.clone(), oneshot::channel());
    callee.spawn(async move {
        let _ = answer.send(match own.world.one_in(4) {
            true => own.world.steps.attempt(&own, context).await,
            false => Write::any(&own.world).run(&own, Some(context)).await,
        });
    });
    let patience = Duration::from_millis(if world.mishap(8) { world.any(1..30) } else { 6000 });
    matches!(timeout(patience, answered).await, Ok(Ok(true)))
}

/// One local transaction.
struct Write {
    database: usize,
    changes: Changes,
}

impl Write {
    /// Row 0 is a counter, which writes in one direction share.
    fn any(world: &World) -> Self {
        let rows = (0..world.any(1..3)).map(|_| world.any(0..ROWS));
        let modes = [LockMode::Exclusive, LockMode::Rising, LockMode::Falling, LockMode::Falling];
        let mode = |row| modes[if row == 0 { world.any(0..4) as usize } else { 0 }];
        Self { database: world.any(0..2) as usize, changes: rows.map(|row| (row, mode(row))).collect() }
    }

    fn locks(&self) -> Vec<LockSet> {
        let set = |(&row, &mode): (&u64, &LockMode)| LockSet {
            table: "t".into(),
            mode: mode.into(),
            keys: vec![row],
            labels: Vec::new(),
        };
        self.changes.iter().map(set).collect()
    }

    /// As a branch of the context's transaction, or with none as a lone write. Says whether it committed locally.
    async fn run(self, service: &Service, context: Option<Context>) -> bool {
        let ticket = Kind::Ticket(service.world.network.next_number());
        let owner = Some(Owner { kind: Some(context.clone().map_or(ticket, Kind::Transaction)) });
        let is_committed = self.attempt(service, context, &owner).await;
        let keys = self.changes.keys().copied().collect();
        service.notify(Request::Release(Release { owner, database: database_name(self.database), keys }));
        is_committed
    }

    async fn attempt(&self, service: &Service, context: Option<Context>, owner: &Option<Owner>) -> bool {
        let (world, xid) = (&service.world, context.as_ref().and_then(|context| context.xid));
        let database = || database_name(self.database);
        let reserve = async |holds_rows| {
            let wait_ms = if holds_rows { 500 } else { 3000 };
            let reserve = Reserve {
                owner: owner.clone(),
                database: database(),
                locks: self.locks(),
                wait_ms,
                holds_rows,
                observes: false,
            };
            matches!(service.ask(Request::Reserve(reserve)).await, Ok(Answer::Done(_)))
        };
        for _ in 0..RERUNS {
            let id = world.network.next_number() as i64;
            let local = world.databases[self.database].begin(world, (xid, id), &self.changes).await;
            if xid.is_some() && world.one_in(4) && !reserve(true).await {
                return false;
            }
            let branch = Some(BranchRef { id, role: service.role.clone(), server: "primary".into() });
            let request = match context.clone() {
                None => {
                    Request::Check(Check { owner: owner.clone(), database: database(), locks: self.locks() })
                }
                context => {
                    Request::Register(Register { context, database: database(), locks: self.locks(), branch })
                }
            };
            match may_write(service.ask(request).await) {
                None => return false,
                Some(false) => drop(local),
                Some(true) => {
                    world.pause(if world.mishap(10) { 50..1500 } else { 1..8 }).await;
                    local.commit(world);
                    world.note(
                        if xid.is_some() { "branch" } else { "lone write" },
                        format_args!("{} {:?} of {}", database(), self.changes, xid.unwrap_or_default()),
                    );
                    return match xid.filter(|_| world.mishap(30)) {
                        Some(xid) => doom(service, xid, context).await,
                        None => true,
                    };
                }
            }
            if !reserve(false).await {
                return false;
            }
        }
        false
    }
}

/// `Some(false)` if it is worth queueing for the locks.
fn may_write(reply: Reply) -> Option<bool> {
    match reply.ok()? {
        Answer::Done(_) => Some(true),
        Answer::Blocked(blocked) => Some(blocked.keys.is_empty()),
        Answer::Refusal(refusal) if refusal.code() == Code::Locked => Some(false),
        _ => None,
    }
}

/// Once the doom is acknowledged the participant reports success all the same, so the commit must be refused.
async fn doom(service: &Service, xid: Xid, context: Option<Context>) -> bool {
    let doom = Request::Doom(Doom { context, cause: Some(Cause::default()) });
    matches!(ask_outcome(service, xid, doom).await, Ok(Some(_)))
}
