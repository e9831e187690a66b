//! Phase two of a rollback or a step: each database's progress, its stops, and what an admin can do about them.

use rescind_proto::{Xid, cause::Kind};

use super::{DatabaseId, Effect, Part, Resolution, State, cause};

impl State {
    /// The part of a decided transaction, if it has branches left.
    fn undoing(&mut self, xid: Xid, database: DatabaseId) -> Option<&mut Part> {
        let transaction = self.transactions.get_mut(&xid).filter(|found| found.is_decided())?;
        transaction.part_mut(database).filter(|part| part.left > 0)
    }

    pub(super) fn undone(
        &mut self,
        xid: Xid,
        database: DatabaseId,
        round: u32,
        left: usize,
        effects: &mut Vec<Effect>,
    ) {
        let now_ms = self.now_ms;
        let Some(part) = self.undoing(xid, database) else { return };
        if part.round != round || part.left <= left {
            return;
        }
        let steps_done = if part.is_step() { part.left - left } else { 0 };
        part.left = left;
        part.round += 1;
        part.stopped = None;
        // The admin saw only the run that is now undone.
        part.resolution = Resolution::Stop;
        part.undone_at_ms = (left == 0).then_some(now_ms);
        if steps_done > 0 {
            self.end_steps(xid, database, steps_done, effects);
        } else if left > 0 {
            effects.push(Effect::UndoDue(xid, database));
        }
        if left == 0 {
            self.wind_down(xid, effects);
        }
    }

    /// Takes a handler's newest steps off the transaction's list, and gives the next step its turn.
    fn end_steps(&mut self, xid: Xid, handler: DatabaseId, count: usize, effects: &mut Vec<Effect>) {
        let steps = &mut self.transactions.get_mut(&xid).expect("it had steps left").steps;
        let had_turn = steps.last() == Some(&handler);
        for _ in 0..count {
            steps.remove(steps.iter().rposition(|&step| step == handler).expect("every step is listed"));
        }
        effects.extend(steps.last().filter(|_| had_turn).map(|&next| Effect::UndoDue(xid, next)));
    }

    /// Gives up on a handler's newest step, if that is still in this round, and says whether it did.
    pub fn skip(&mut self, xid: Xid, handler: DatabaseId, round: u32, effects: &mut Vec<Effect>) -> bool {
        let Some(part) = self.undoing(xid, handler).filter(|part| part.is_step() && part.round == round)
        else {
            return false;
        };
        let left = part.left - 1;
        let step = part.branches[left].reference.clone();
        self.databases[handler].discard(xid, &step);
        self.undone(xid, handler, round, left, effects);
        true
    }

    pub(super) fn stop(
        &mut self,
        xid: Xid,
        database: DatabaseId,
        round: u32,
        reason: String,
        effects: &mut Vec<Effect>,
    ) {
        let Some(part) = self.undoing(xid, database).filter(|part| part.round == round) else { return };
        part.resolution = Resolution::Stop;
        if part.stopped.replace(reason).is_none() {
            self.totals.stops += 1;
            self.wind_down(xid, effects);
        }
    }

    /// Tries a database's rollback again at once, stopped or not, and says whether there was one.
    pub fn resume(
        &mut self,
        xid: Xid,
        database: DatabaseId,
        resolution: Resolution,
        effects: &mut Vec<Effect>,
    ) -> bool {
        let Some(part) = self.undoing(xid, database) else { return false };
        part.stopped = None;
        part.resolution = resolution;
        part.round += 1;
        effects.push(Effect::UndoDue(xid, database));
        true
    }

    /// Gives up on a database that is gone for good. Open transactions that used it roll back, nothing more
    /// is undone or deleted there, and its locks go. Returns how many transactions it touched.
    pub fn abandon(&mut self, database: DatabaseId, effects: &mut Vec<Effect>) -> usize {
        let users = self.transactions.iter().filter(|(_, found)| found.part(database).is_some());
        let users: Vec<Xid> = users.map(|(&xid, _)| xid).collect();
        for &xid in &users {
            self.roll_back(xid, cause(Kind::Admin, "an admin abandoned one of its databases"), effects);
            if let Some(round) = self.undoing(xid, database).map(|part| part.round) {
                self.undone(xid, database, round, 0, effects);
            }
        }
        for queue in self.databases[database].discards.values_mut() {
            queue.drop_through(u64::MAX);
        }
        users.len()
    }
}
