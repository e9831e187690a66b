//! The links between processes. Raft's messages are lost, repeated and overtaken; a service's stream keeps
//! its order, as TCP does, but stalls or breaks. Any link can be cut in one direction.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use rescind_coordinator::node::{Envelope, Input};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::{
    node::{Host, Job},
    world::World,
};

#[derive(Default)]
pub struct Network {
    /// By sender: each receiver, once for each fault that cuts it off.
    cuts: RefCell<BTreeMap<String, Vec<(String, u64)>>>,
    /// One raft message in this many is lost, and as many are repeated or late.
    pub unreliability: Cell<u64>,
    last_number: Cell<u64>,
}

impl Network {
    pub fn next_number(&self) -> u64 {
        self.last_number.update(|number| number + 1);
        self.last_number.get()
    }

    pub fn cut(&self, from: &str, to: &str, fault: u64) {
        self.cuts.borrow_mut().entry(from.to_owned()).or_default().push((to.to_owned(), fault));
    }

    pub fn mend(&self, fault: u64) {
        self.cuts.borrow_mut().retain(|_, cut| {
            cut.retain(|&(_, by)| by != fault);
            !cut.is_empty()
        });
    }

    fn is_cut(&self, from: &str, to: &str) -> bool {
        self.cuts.borrow().get(from).is_some_and(|cut| cut.iter().any(|(target, _)| target == to))
    }
}

pub fn send_to_peer(world: &Rc<World>, from: &str, to: Rc<Host>, envelope: Envelope) {
    let odds = world.network.unreliability.get();
    if world.network.is_cut(from, &to.process.name) || world.mishap(odds) {
        return;
    }
    for envelope in std::iter::repeat_n(envelope, if world.mishap(odds) { 2 } else { 1 }) {
        let (own, to) = (world.clone(), to.clone());
        world.spawn(async move {
            own.pause(if own.mishap(odds) { 10..2000 } else { 1..6 }).await;
            to.send(Job::Input(Input::Peer(Box::new(envelope))));
        });
    }
}

/// One direction of a stream. Its end, by the sender's drop or by a fault, is delivered as `None`.
pub fn pipe<T: 'static>(
    world: &Rc<World>,
    from: &str,
    to: &str,
    deliver: impl Fn(Option<T>) + 'static,
) -> UnboundedSender<T> {
    let (sender, mut messages) = unbounded_channel();
    let (own, from, to) = (world.clone(), from.to_owned(), to.to_owned());
    world.spawn(async move {
        loop {
            let mut burst = Vec::new();
            messages.recv_many(&mut burst, usize::MAX).await;
            own.pause(if own.mishap(200) { 10..1500 } else { 1..4 }).await;
            while own.network.is_cut(&from, &to) {
                own.pause(50..300).await;
            }
            if burst.is_empty() || own.mishap(300) {
                return deliver(None);
            }
            burst.into_iter().map(Some).for_each(&deliver);
        }
    });
    sender
}
