//! Finds cycles of waiting, and breaks each at its youngest member.
//!
//! A wait points only at those who have its keys, never at those ahead of it in line. Whoever is ahead is
//! handed the key as soon as it is free, and the search runs again from there. So the length of a hot row's
//! queue costs nothing, and a cycle is found at the moment when nothing else can move.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rescind_proto::{Context, Xid, cause::Kind, refusal::Code};

use super::{Leader, Sequel, queues::Owner};
use crate::state::{Command, State, cause};

impl Leader {
    pub(super) fn note_nesting(&mut self, context: &Context) {
        self.nested.extend(context.outer.zip(context.xid));
    }

    pub(super) fn context_of<'a>(&'a self, state: &'a State, owner: Owner) -> Option<&'a Context> {
        let recorded = state.transactions.get(&owner.xid()?).map(|transaction| &transaction.context);
        recorded.or_else(|| self.queues.claimants.get(&owner)?.context.as_deref())
    }

    pub(super) fn break_cycles(&mut self, state: &State, suspect: Owner) {
        while let Some(cycle) = self.find_cycle(state, suspect) {
            self.counters.deadlocks += 1;
            // Only a waiter can be told. A ticket loses nothing by running again, so it counts as youngest.
            let waiters = cycle.iter().filter_map(|&owner| Some((owner, self.queues.claimants.get(&owner)?)));
            let (victim, claimant) = waiters
                .filter(|(_, claimant)| !claimant.waits.is_empty())
                .max_by_key(|(owner, claimant)| {
                    (claimant.context.as_ref().map_or(u64::MAX, |own| own.born_at_ms), *owner)
                })
                .expect("a cycle passes through a lock queue");
            let Some(context) = claimant.context.as_deref().cloned() else {
                for id in claimant.waits.clone() {
                    self.fail_wait(state, id, Code::GiveWay);
                }
                self.queues.evict(&state.locks, victim).into_iter().for_each(|wait| self.done(wait.caller));
                continue;
            };
            let others = cycle.iter().filter(|&&owner| owner != victim).filter_map(|owner| owner.xid());
            let others: Vec<String> = others.take(8).map(|xid| xid.to_string()).collect();
            let cause = cause(
                Kind::Deadlock,
                format!("it was the youngest in a deadlock with {}", others.join(", ")),
            );
            self.queues.claimants.entry(victim).or_default().is_victim = true;
            self.propose(Command::RollBack(context, cause), Sequel::Nothing);
        }
    }

    /// A shortest cycle through this owner, with at least one wait for a lock in it.
    fn find_cycle(&self, state: &State, start: Owner) -> Option<Vec<Owner>> {
        let mut reached_from = BTreeMap::new();
        let mut frontier = VecDeque::from([start]);
        while let Some(owner) = frontier.pop_front() {
            for next in self.awaited_by(state, owner) {
                if next == start {
                    let back = |owner: &Owner| reached_from.get(owner).copied();
                    let cycle: Vec<Owner> = std::iter::successors(Some(owner), back).collect();
                    let waits =
                        |owner| self.queues.claimants.get(owner).is_some_and(|own| !own.waits.is_empty());
                    // Contexts that name each other as outer make a cycle that holds up nobody.
                    if cycle.iter().any(waits) {
                        return Some(cycle);
                    }
                } else if let std::collections::btree_map::Entry::Vacant(entry) = reached_from.entry(next) {
                    entry.insert(owner);
                    frontier.push_back(next);
                }
            }
        }
        None
    }

    fn awaited_by(&self, state: &State, owner: Owner) -> BTreeSet<Owner> {
        let mut awaited = BTreeSet::new();
        if let Some(claimant) = self.queues.claimants.get(&owner) {
            if claimant.is_victim {
                return awaited;
            }
            for key in claimant.waits.iter().flat_map(|id| self.queues.waits[id].missing.keys()) {
                awaited.extend(self.queues.holders(&state.locks, *key));
            }
        }
        if let Some(xid) = owner.xid() {
            let inner = self.nested.range((xid, Xid::default())..).take_while(|(outer, _)| *outer == xid);
            awaited.extend(inner.map(|&(_, inner)| Owner::Transaction(inner)));
        }
        awaited.remove(&owner);
        awaited
    }
}
