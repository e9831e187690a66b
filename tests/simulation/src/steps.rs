//! Steps that a service confirms or cancels itself, and the order in which they must end.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use rescind_proto::{
    BranchRef, Context, Register, STEP_ROLE, Undo, Xid, client_message::Body as Request,
    server_message::Body as Answer,
};

use crate::{
    ledger::Decision,
    service::{Service, database_name},
    world::World,
};

/// To the coordinator, handlers are databases. Their numbers follow those of the real ones.
pub const HANDLERS: [usize; 2] = [2, 3];

#[derive(Default)]
pub struct Steps {
    /// Those whose registration was acknowledged, oldest first.
    tried: RefCell<BTreeMap<Xid, Vec<i64>>>,
    ended: RefCell<BTreeSet<i64>>,
}

impl Steps {
    /// Says whether the step was registered, and so tried.
    pub async fn attempt(&self, service: &Service, context: Context) -> bool {
        let (world, xid) = (&service.world, context.xid.expect("a context has an id"));
        let id = world.network.next_number() as i64;
        let register = Register {
            context: Some(context),
            database: database_name(world.pick(HANDLERS).expect("there are handlers")),
            locks: Vec::new(),
            branch: Some(BranchRef { id, role: STEP_ROLE.into(), server: "primary".into() }),
        };
        let is_tried = matches!(service.ask(Request::Register(register)).await, Ok(Answer::Done(_)));
        if is_tried {
            self.tried.borrow_mut().entry(xid).or_default().push(id);
            self.check_order(xid);
        }
        is_tried
    }

    pub fn end(&self, world: &World, undo: &Undo) {
        let xid = undo.xid.expect("phase two has an id");
        let (asked, what) = match undo.committed {
            true => (Decision::Commit, "step confirmed"),
            false => (Decision::RollBack, "step cancelled"),
        };
        assert_eq!(world.ledger.decision(xid), Some(asked), "a step of {xid} was ended against its decision");
        for step in &undo.branches {
            if self.ended.borrow_mut().insert(step.id) {
                world.note(what, xid);
            }
        }
        self.check_order(xid);
    }

    fn check_order(&self, xid: Xid) {
        assert!(self.progress(xid).is_sorted(), "a step of {xid} ended before a newer one");
    }

    /// Whether each of a transaction's steps has ended, oldest first.
    fn progress(&self, xid: Xid) -> Vec<bool> {
        let (tried, ended) = (self.tried.borrow(), self.ended.borrow());
        tried.get(&xid).into_iter().flatten().map(|id| ended.contains(id)).collect()
    }

    pub fn have_ended(&self, xid: Xid) -> bool {
        !self.progress(xid).contains(&false)
    }

    pub fn check_all_ended(&self) {
        for &xid in self.tried.borrow().keys() {
            assert!(self.have_ended(xid), "a step of {xid} was tried, and neither confirmed nor cancelled");
        }
    }
}
