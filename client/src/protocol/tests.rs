use rescind_proto::{
    Check, Commit, Describe, Done, Finished, Lease, LockSet, NotLeader, Refusal, Register, Reserve,
};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// A session with a clock that the test moves, and waiters that are names.
struct Rig {
    session: Session<&'static str>,
    now: Duration,
}

impl Rig {
    fn new() -> Self {
        let addresses = ["a", "b", "c"].map(String::from).to_vec();
        Self { session: Session::new(addresses, "test".into(), 5 * SECOND), now: Duration::ZERO }
    }

    fn connected() -> Self {
        let mut rig = Self::new();
        rig.connect(1, 10);
        rig
    }

    fn connect(&mut self, cluster: u64, lease: u64) {
        self.now += SECOND;
        self.session.dial(self.now).unwrap();
        assert!(matches!(self.sent()[..], [(0, Request::Hello(_))]));
        let lease = Some(Lease { id: lease, secret: b"secret".to_vec() });
        self.hear(
            0,
            Answer::Welcome(Welcome { wire_version: 1, cluster, lease, lease_ttl_ms: 5000, now_ms: 7000 }),
        );
    }

    fn hang_up(&mut self) {
        self.session.disconnected(self.now, "broken", false);
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.session.tick(self.now);
    }

    fn hear(&mut self, id: u64, answer: Answer) {
        self.session.receive(self.now, ServerMessage { id, body: Some(answer) });
    }

    fn sent(&mut self) -> Vec<(u64, Request)> {
        std::iter::from_fn(|| self.session.poll_transmit()).map(|it| (it.id, it.body.unwrap())).collect()
    }

    fn events(&mut self) -> Vec<Event<&'static str>> {
        std::iter::from_fn(|| self.session.poll_event()).collect()
    }

    fn ask(&mut self, name: &'static str, request: Request) -> u64 {
        self.session.request(self.now, request, Some(name))
    }

    fn begin(&mut self) -> Option<Context> {
        self.session.begin(self.now, &Begin { name: "pay", timeout: 60 * SECOND, ..Begin::default() })
    }

    fn commit(&mut self) -> Request {
        Request::Commit(Commit { context: Some(self.begin().unwrap()) })
    }

    fn attach(&mut self, attachment: u64) {
        let attach = Attach { database: "shop".into(), writable: true, ..Attach::default() };
        let id = self.session.attach(self.now, attachment, 1, attach, "attach");
        self.hear(id, done());
        self.sent();
        self.events();
    }
}

fn done() -> Answer {
    Answer::Done(Done { now_ms: 9000 })
}

fn register() -> Request {
    Request::Register(Register::default())
}

fn refusal(code: Code) -> Answer {
    Answer::Refusal(Refusal { code: code.into(), ..Refusal::default() })
}

fn work() -> Answer {
    Answer::Work(Work { database: "shop".into(), role: String::new(), job: Some(Job::Describe(Describe {})) })
}

#[test]
fn begin_sends_nothing_and_mints_distinct_sealed_ids_in_cluster_time() {
    assert_eq!(Rig::new().begin(), None);
    let mut rig = Rig::connected();
    rig.now += SECOND;
    let first = rig.begin().unwrap();
    assert_eq!(first.xid, Some(Xid { lease: 10, sequence: 1, deadline_at_ms: 68_000 }));
    assert!(first.is_sealed_by(b"secret"));
    assert_eq!(rig.sent(), []);

    rig.hang_up();
    rig.connect(1, 10);
    assert_eq!(rig.begin().unwrap().xid.unwrap().sequence, 2);
}

#[test]
fn a_process_that_was_frozen_mints_nothing_until_it_hears_from_the_leader() {
    let mut rig = Rig::connected();
    rig.pass(30 * SECOND);
    assert_eq!(rig.begin(), None);
    assert_eq!(
        rig.sent(),
        [(0, Request::Heartbeat(Heartbeat {}))],
        "its own pause is not the node's silence"
    );
    rig.hear(0, done());
    assert_eq!(rig.begin().unwrap().began_at_ms, 9000);
}

#[test]
fn a_silent_node_is_left_for_the_next_and_a_slow_one_gets_longer() {
    let mut rig = Rig::connected();
    rig.pass(SECOND);
    rig.pass(SILENCE_LIMIT);
    assert_eq!(rig.session.dial(rig.now).as_deref(), Some("b"));
    rig.pass(SILENCE_LIMIT);
    assert!(rig.session.stream().is_none());

    rig.connect(1, 10);
    rig.pass(SECOND);
    rig.pass(3 * SILENCE_LIMIT);
    assert!(rig.session.stream().is_some());
    rig.pass(SILENCE_LIMIT);
    assert!(rig.session.stream().is_none());
}

#[test]
fn a_silent_node_is_passed_over_until_another_names_it() {
    let mut rig = Rig::connected();
    rig.pass(SECOND);
    rig.pass(SILENCE_LIMIT);
    let mut tried = Vec::new();
    for leader_address in ["", "", "", "a", ""] {
        rig.now += SECOND / 10;
        tried.extend(rig.session.dial(rig.now));
        rig.hear(0, Answer::NotLeader(NotLeader { leader_address: leader_address.into() }));
    }
    assert_eq!(tried, ["b", "c", "b", "c", "a"]);
}

#[test]
fn a_leader_gets_time_to_work_through_a_large_request() {
    let mut rig = Rig::connected();
    let locks = vec![LockSet { keys: vec![0; 1_000_000], ..LockSet::default() }];
    rig.ask("large", Request::Register(Register { locks, ..Register::default() }));
    rig.pass(SECOND);
    rig.pass(SILENCE_LIMIT + 4 * SECOND);
    assert!(rig.session.stream().is_some());
    rig.pass(SECOND);
    assert!(rig.session.stream().is_none());
}

#[test]
fn a_new_cluster_is_asked_about_no_lock_until_it_has_heard_of_the_undo_records() {
    let mut rig = Rig::connected();
    rig.attach(1);
    let check = || Request::Check(Check { database: "shop".into(), ..Check::default() });
    let refused = |name, sent| Event::Answered(name, Err(Failure { sent, ..Failure::unsent(REPLACED) }));
    rig.ask("before", check());
    rig.hang_up();
    rig.connect(2, 11);
    assert_eq!(rig.events(), [refused("before", true), Event::Lapsed { attachment: 1 }]);

    let attach = Attach { database: "shop".into(), writable: true, ..Attach::default() };
    let id = rig.session.attach(rig.now, 1, 2, attach.clone(), "attach");
    rig.ask("meanwhile", check());
    assert_eq!(rig.events(), [refused("meanwhile", false)]);
    rig.hear(id, done());
    let after = rig.ask("after", check());
    assert_eq!(rig.sent(), [(id, Request::Attach(attach)), (after, check())]);
}

#[test]
fn hints_are_followed_but_can_hide_no_node() {
    let mut rig = Rig::new();
    let mut tried = Vec::new();
    while let Some(address) = rig.session.dial(rig.now) {
        let leader_address = if address == "a" { "b" } else { "a" }.into();
        tried.push(address);
        rig.hear(0, Answer::NotLeader(NotLeader { leader_address }));
    }
    assert_eq!(tried[..3], ["a", "b", "c"]);
    assert!(tried.len() <= 6, "it pauses after a lap: {tried:?}");
}

#[test]
fn unanswered_requests_are_resent_in_order_with_what_is_left_of_their_waits() {
    let mut rig = Rig::connected();
    let reserve = |wait_ms| Request::Reserve(Reserve { wait_ms, ..Reserve::default() });
    let ids = [register(), reserve(3000), reserve(0), register(), register()].map(|it| rig.ask("caller", it));
    rig.hear(ids[3], done());
    rig.session.forget(ids[4]);
    assert_eq!(rig.events(), [Event::Answered("caller", Ok(done()))]);

    rig.hang_up();
    rig.connect(1, 10);
    assert_eq!(rig.sent(), [(ids[0], register()), (ids[1], reserve(2000)), (ids[2], reserve(0))]);
}

#[test]
fn a_long_outage_fails_requests_fast_and_names_its_cause() {
    let mut rig = Rig::connected();
    rig.ask("early", register());
    rig.hang_up();
    rig.pass(4 * SECOND);
    assert_eq!(rig.events(), []);
    rig.pass(SECOND);
    let failure = Failure { sent: true, rejected: false, reason: "a: broken".into() };
    assert_eq!(rig.events(), [Event::Answered("early", Err(failure))]);

    rig.ask("late", register());
    rig.pass(SECOND / 4);
    assert!(matches!(rig.events()[..], [Event::Answered("late", Err(Failure { sent: false, .. }))]));
    rig.connect(1, 10);
    assert_eq!(rig.sent(), []);
}

#[test]
fn a_commit_that_was_given_up_goes_on_only_if_it_had_been_sent() {
    let mut rig = Rig::connected();
    let (sent, unsent) = (rig.commit(), rig.commit());
    rig.ask("sent", sent);
    rig.hang_up();
    rig.ask("unsent", unsent);
    rig.pass(9 * SECOND);
    assert_eq!(rig.events(), []);
    rig.pass(600 * SECOND);
    assert!(matches!(
        rig.events()[..],
        [
            Event::Answered("sent", Err(Failure { sent: true, .. })),
            Event::Answered("unsent", Err(Failure { sent: false, .. }))
        ]
    ));
    rig.connect(1, 10);
    assert!(matches!(rig.sent()[..], [(_, Request::Commit(_)), (_, Request::Rollback(_))]));
}

#[test]
fn a_commit_outlives_its_caller_and_becomes_a_question_when_the_lease_lapses() {
    let mut rig = Rig::connected();
    let commit = rig.commit();
    let id = rig.ask("caller", commit);
    rig.session.forget(id);
    rig.hear(0, refusal(Code::LeaseLapsed));
    rig.connect(1, 11);
    assert!(matches!(rig.sent()[..], [(resent, Request::AskOutcome(_))] if resent == id));
}

#[test]
fn requests_fail_at_once_when_every_node_refuses_the_token() {
    let mut rig = Rig::new();
    rig.ask("caller", register());
    for _ in 0..3 {
        assert_eq!(rig.events(), []);
        rig.session.dial(rig.now).unwrap();
        rig.session.disconnected(rig.now, "bad token", true);
        rig.pass(Duration::ZERO);
    }
    assert!(matches!(rig.events()[..], [Event::Answered("caller", Err(Failure { rejected: true, .. }))]));
}

#[test]
fn databases_are_offered_again_first_but_not_to_another_cluster() {
    let mut rig = Rig::connected();
    rig.ask("caller", register());
    rig.attach(7);
    rig.hang_up();
    rig.connect(1, 10);
    let sent = rig.sent();
    assert!(matches!(sent[..], [(_, Request::Attach(_)), (_, Request::Register(_))]));
    rig.hear(sent[0].0, refusal(Code::DatabaseCopy));
    assert_eq!(rig.events(), [Event::Lapsed { attachment: 7 }]);

    rig.hang_up();
    rig.connect(2, 20);
    assert_eq!(rig.sent(), []);
    assert!(matches!(rig.events()[..], [Event::Answered("caller", Err(_)), Event::Lapsed { attachment: 7 }]));
}

#[test]
fn work_is_answered_only_on_the_stream_that_brought_it() {
    let mut rig = Rig::connected();
    rig.attach(7);
    rig.hear(40, work());
    let [Event::Work { attachment: 7, ticket, .. }] = rig.events()[..] else { panic!("no work") };
    let finished = work_result::Result::Finished(Finished {});
    rig.session.finish_work(ticket, finished.clone());
    assert!(matches!(rig.sent()[..], [(40, Request::WorkResult(_))]));

    rig.hang_up();
    rig.connect(1, 10);
    rig.sent();
    rig.session.finish_work(ticket, finished);
    assert_eq!(rig.sent(), []);
}

#[test]
fn a_database_is_withdrawn_with_its_last_pool() {
    let mut rig = Rig::connected();
    rig.attach(7);
    rig.attach(8);
    rig.session.detach(7);
    assert_eq!(rig.sent(), []);
    rig.session.detach(8);
    rig.hear(40, work());
    assert!(matches!(rig.sent()[..], [(_, Request::Detach(_)), (40, Request::WorkResult(_))]));
    assert_eq!(rig.events(), []);
}

#[test]
fn closing_says_goodbye_last_and_leaves_nobody_waiting() {
    let mut rig = Rig::connected();
    rig.ask("before", register());
    rig.session.close(rig.now);
    rig.ask("after", register());
    let sent = rig.sent();
    assert!(matches!(sent[..], [(_, Request::Register(_)), (_, Request::Goodbye(_))]));
    assert!(!rig.session.is_closed(rig.now));
    rig.hear(sent[1].0, done());
    rig.pass(Duration::ZERO);
    assert!(rig.session.is_closed(rig.now));
    assert!(matches!(
        rig.events()[..],
        [Event::Answered("after", Err(_)), Event::Answered("before", Err(_))]
    ));
}
