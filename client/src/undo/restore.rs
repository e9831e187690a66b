//! Runs inverses in one local transaction, comparing each row with what the write left.

use std::collections::{HashMap, HashSet};

use rescind_proto::undo::OnConflict;
use xxhash_rust::xxh3::Xxh3;

use super::{
    Inverse, Treatment, Verb,
    batch::{Batch, Due},
    columns::{self, Fit},
    orphans::Suspects,
    report::{Report, Sighting},
    sequence::Group,
    session::adopt_session,
};
use crate::{
    capture::{Key, Row},
    dialect::{Value, breaks_constraint, database_error, has_code},
    schema::{INSERT, Rule, Site, Table, UPDATE},
    sql::Flavor,
};

/// Why an undo did not finish.
pub(super) enum Halt {
    /// Only an admin can go on. Names tables, never values.
    Stopped(String),
    /// Some rows have turned out to be `blocked`; start over.
    Again,
    Failed(sqlx::Error),
}

impl From<sqlx::Error> for Halt {
    fn from(error: sqlx::Error) -> Self {
        Self::Failed(error)
    }
}

/// For an inverse's row, why it can't run at all.
pub(super) type Blocked = HashMap<(usize, usize), String>;

pub(super) struct Restorer<'a, 's> {
    pub site: &'a mut Site<'s>,
    pub mode: OnConflict,
    pub blocked: &'a mut Blocked,
    pub report: Option<&'a mut Report>,
    pub progress: Progress,
}

#[derive(Default)]
pub(super) struct Progress {
    /// Of each row as it was first found, to tell whether it is still what an admin saw.
    pub fingerprint: Xxh3,
    seen: HashSet<(String, Key)>,
    /// Values that were kept, which an earlier statement's undo must keep too.
    kept: HashSet<(String, Key, usize)>,
    /// The children that ON UPDATE CASCADE may move back.
    followers: HashSet<(String, Key)>,
    suspects: Vec<Suspects>,
    newly_blocked: bool,
}

impl Restorer<'_, '_> {
    pub async fn run(&mut self, inverses: Vec<Inverse>) -> Result<(), Halt> {
        self.run_in_order(inverses).await?;
        for suspects in std::mem::take(&mut self.progress.suspects) {
            let why = match suspects.of_parent {
                true => format!("has new children in {}", suspects.key.child.table),
                false => format!("has lost its parent in {}", suspects.key.parent.table),
            };
            for row in suspects.culprits(self.site).await? {
                self.block(&suspects.table.label, (suspects.inverse, row), &why)?;
            }
        }
        if self.progress.newly_blocked { Err(Halt::Again) } else { Ok(()) }
    }

    /// Notes a row that can be neither undone nor overwritten.
    fn block(&mut self, table: &str, row: (usize, usize), why: &str) -> Result<(), Halt> {
        if self.mode != OnConflict::KeepCurrent {
            return Err(Halt::Stopped(format!("a row of {table} {why}")));
        }
        self.progress.newly_blocked |= self.blocked.insert(row, why.into()).is_none();
        Ok(())
    }

    pub(super) async fn restore(&mut self, group: Group) -> Result<(), Halt> {
        let mut ready = Vec::new();
        for (index, inverse) in group {
            ready.extend(self.prepare(index, inverse).await?);
        }
        for due in &ready {
            self.mind_foreign_keys(due, &ready).await?;
            adopt_session(self.site, &due.inverse).await?;
        }
        for Due { index, work, .. } in &mut ready {
            work.retain(|(_, row, _)| !self.blocked.contains_key(&(*index, *row)));
        }
        for batch in Batch::all(&ready, self.site.dialect()) {
            self.apply(&batch).await?;
        }
        for due in ready.iter().filter(|due| !due.table.triggers.is_empty()) {
            let written = due.work.iter().filter(|work| work.0 != Verb::Delete).map(|work| work.1);
            let rows: Vec<_> = written.filter(|row| !self.blocked.contains_key(&(due.index, *row))).collect();
            for row in due.applier(self.site.dialect()).unrestored(self.site, &rows).await? {
                self.block(&due.table.label, (due.index, row), "was kept from its old values by a trigger")?;
            }
        }
        Ok(())
    }

    pub(super) async fn fit(&mut self, table: &Table, inverse: &mut Inverse) -> Result<Option<Fit>, Halt> {
        columns::fit(self.site, table, inverse).await.map_err(|error| match is_conflict(&error) {
            true => Halt::Stopped(format!("old values of {} don't fit its columns' new types", table.label)),
            false => error.into(),
        })
    }

    /// Reads and judges an inverse's rows. `None` if nothing is left to run.
    async fn prepare(&mut self, index: usize, mut inverse: Inverse) -> Result<Option<Due>, Halt> {
        let table = self.site.find(&inverse.name(), true).await?;
        let fit = match &table {
            Some(table) => self.fit(table, &mut inverse).await?,
            None => None,
        };
        let (Some(table), Some(fit)) = (table, fit) else {
            let why = "is in a table, or under a key, that no longer exists";
            return self.block_all(index, &inverse, why).map(|()| None);
        };
        let event = inverse.verb.event();
        for new in table
            .triggers
            .iter()
            .filter(|one| one.events & event != 0 && !inverse.triggers.contains(&one.version))
        {
            if let Some(harm) = self.site.objection_to(&table, new, 0).await? {
                let why = format!(
                    "would fire the new trigger {}, which {harm}; drop it, or declare it harmless",
                    new.name
                );
                return self.block_all(index, &inverse, &why).map(|()| None);
            }
        }
        for (field, column) in inverse.fields.iter_mut().zip(&fit.fields) {
            if field.treatment == Treatment::Compared
                && table.is_stamped(*column, if event == INSERT { INSERT } else { UPDATE })
            {
                field.treatment = Treatment::Stamped;
            }
        }
        let mut due = Due::found(self.site, index, table, inverse, fit).await?;
        for (_, row, current) in std::mem::take(&mut due.work) {
            let verb = self.judge(index, &due.table, &due.fit, &mut due.inverse, row, current.as_ref())?;
            due.work.extend(verb.map(|verb| (verb, row, current)));
        }
        if due.inverse.only_compares() {
            self.progress
                .followers
                .extend(due.inverse.rows.into_iter().map(|row| (due.table.label.clone(), row.key)));
            return Ok(None);
        }
        Ok(Some(due))
    }

    fn block_all(&mut self, index: usize, inverse: &Inverse, why: &str) -> Result<(), Halt> {
        for row in 0..inverse.rows.len() {
            self.block(&inverse.table, (index, row), why)?;
            self.report.iter_mut().for_each(|report| report.note(index, inverse, row, Sighting::unseen(why)));
        }
        Ok(())
    }

    /// Compares a row with what is expected, and says which statement it needs, if any.
    fn judge(
        &mut self,
        index: usize,
        table: &Table,
        fit: &Fit,
        inverse: &mut Inverse,
        row: usize,
        current: Option<&Row>,
    ) -> Result<Option<Verb>, Halt> {
        let (key, verb) = (&inverse.rows[row].key, inverse.verb);
        let now = current.map(|current| current.pick(&fit.fields));
        let is_kept = |place: usize| {
            !self.progress.kept.is_empty()
                && self.progress.kept.contains(&(table.label.clone(), key.clone(), fit.fields[place]))
        };
        let differs = |place: &usize| {
            let values = now.as_ref().zip(inverse.rows[row].expect.get(*place));
            matches!(inverse.fields[*place].treatment, Treatment::Compared | Treatment::Followed)
                && values.is_some_and(|(now, expected)| now[*place] != *expected || is_kept(*place))
        };
        let differing: Vec<_> = (0..fit.fields.len()).filter(differs).collect();
        let why = match (self.blocked.get(&(index, row)), verb, current, &fit.lost) {
            (Some(why), ..) => why.clone(),
            (_, Verb::Insert, Some(_), _) => "can't return, as another has taken its key".into(),
            (_, Verb::Update | Verb::Delete, None, _) => "was deleted outside Rescind".into(),
            _ if !differing.is_empty() => {
                format!("was changed outside Rescind, in {}", inverse.fields[differing[0]].name)
            }
            (.., Some(lost)) if verb != Verb::Delete => {
                format!("has lost its column {lost}, which may have been renamed")
            }
            _ => String::new(),
        };
        if self.mode != OnConflict::Stop && self.progress.seen.insert((table.label.clone(), key.clone())) {
            let settled =
                |(place, _): &(usize, &Value)| inverse.fields[*place].treatment == Treatment::Compared;
            let values = now.as_ref().map(|now| now.iter().enumerate().filter(settled).collect::<Vec<_>>());
            self.progress
                .fingerprint
                .update(&postcard::to_allocvec(&(key, values)).expect("values always serialize"));
        }
        if let Some(report) = &mut self.report {
            report.note(
                index,
                inverse,
                row,
                Sighting { conflict: why.clone(), current: now.clone(), differing: differing.clone() },
            );
        }
        let only_stamps = || inverse.fields.iter().all(|field| field.treatment == Treatment::Stamped);
        let verb = match (self.mode, verb, now) {
            // Setting stamps to what they are would only make a trigger stamp others.
            (_, Verb::Update, Some(now))
                if why.is_empty() && now == inverse.rows[row].restore && only_stamps() =>
            {
                return Ok(None);
            }
            _ if why.is_empty() => verb,
            (OnConflict::Restore, Verb::Delete, None) => return Ok(None),
            (OnConflict::Stop, ..) | (OnConflict::Restore, Verb::Update, None) => {
                return Err(Halt::Stopped(format!("a row of {} {why}", table.label)));
            }
            (OnConflict::Restore, Verb::Insert, Some(_)) => Verb::Update,
            (OnConflict::Restore, ..) | (OnConflict::KeepCurrent, Verb::Insert, None) => verb,
            (OnConflict::KeepCurrent, Verb::Update, Some(now)) => {
                let key = key.clone();
                for place in differing {
                    inverse.rows[row].restore[place] = now[place].clone();
                    self.progress.kept.insert((table.label.clone(), key.clone(), fit.fields[place]));
                }
                verb
            }
            (OnConflict::KeepCurrent, ..) => return Ok(None),
        };
        Ok((verb == Verb::Delete || !fit.fields.is_empty()).then_some(verb))
    }

    async fn mind_foreign_keys(&mut self, due: &Due, group: &[Due]) -> Result<(), Halt> {
        let Due { index, table, inverse, .. } = due;
        let enforced = table.flavor == Flavor::Postgres;
        // An admin's RESTORE may bring back a child that was an orphan already.
        let parents =
            table.parents.iter().filter(|_| self.mode != OnConflict::Restore).map(|key| (key, false));
        let keys: Vec<_> = table.children.iter().map(|key| (key, true)).chain(parents).collect();
        for (key, of_parent) in keys {
            let mut suspects = Suspects::of(due, key, of_parent);
            suspects.values.retain(|(row, _)| !self.blocked.contains_key(&(*index, *row)));
            let rule = if inverse.verb == Verb::Delete { key.on_delete } else { key.on_update };
            if enforced && of_parent && rule != Rule::Restrict {
                for row in self.held_by_children(&suspects, group).await? {
                    self.block(
                        &table.label,
                        (*index, row),
                        &format!("has new children in {}", key.child.table),
                    )?;
                }
            }
            // Only this check can tell which row breaks a deferred constraint.
            if !suspects.values.is_empty() && (!enforced || self.mode == OnConflict::KeepCurrent) {
                self.progress.suspects.push(suspects);
            }
        }
        Ok(())
    }

    /// The parents that have children other than the group's own rows, and those that follow their key back.
    pub(super) async fn held_by_children(
        &mut self,
        parents: &Suspects,
        group: &[Due],
    ) -> Result<Vec<usize>, Halt> {
        if parents.values.is_empty() {
            return Ok(Vec::new());
        }
        let rows = group.iter().flat_map(|due| due.work.iter().map(move |work| (due, work.1)));
        let own: HashSet<_> =
            rows.map(|(due, row)| (due.table.label.as_str(), &due.inverse.rows[row].key)).collect();
        let moves = group.iter().any(|due| due.index == parents.inverse && due.inverse.verb == Verb::Update);
        let followers = &self.progress.followers;
        let expected = |label: &str, key: Key| {
            own.contains(&(label, &key)) || (moves && followers.contains(&(label.into(), key)))
        };
        Ok(parents.would_cascade(self.site, &expected).await?)
    }

    async fn apply(&mut self, batch: &Batch<'_>) -> Result<(), Halt> {
        let Some(why) = self.attempt(batch).await? else { return Ok(()) };
        let separately = self.mode == OnConflict::KeepCurrent && batch.len() > 1;
        for single in batch.row_by_row() {
            let why = if separately { self.attempt(&single).await? } else { Some(why.clone()) };
            let (due, _, rows) = &single.parts[0];
            why.map_or(Ok(()), |why| self.block(&due.table.label, (due.index, rows[0]), &why))?;
        }
        Ok(())
    }

    /// Runs one statement, and returns why it can't be, if it can't.
    async fn attempt(&mut self, batch: &Batch<'_>) -> sqlx::Result<Option<String>> {
        let goes_on = self.mode == OnConflict::KeepCurrent;
        if goes_on {
            self.site.wire.script("SAVEPOINT rescind_rows").await?;
        }
        let why = match batch.run(self.site).await {
            Ok(true) => None,
            Ok(false) => Some("is hidden from its undo, or its key is no longer unique".into()),
            Err(error) if is_conflict(&error) => {
                Some(format!("can't be restored without breaking {}", constraint(&error)))
            }
            Err(error) => return Err(error),
        };
        if goes_on {
            let undo = if why.is_some() { "ROLLBACK TO SAVEPOINT rescind_rows; " } else { "" };
            self.site.wire.script(format!("{undo}RELEASE SAVEPOINT rescind_rows")).await?;
        }
        Ok(why)
    }
}

/// Trying again would not help: a constraint, a value that does not fit, or a trigger's own error.
pub(super) fn is_conflict(error: &sqlx::Error) -> bool {
    breaks_constraint(error)
        || has_code(error, &["22", "P0", "45", "42704", "42846", "01000", "XX000", "1811"])
}

pub(super) fn constraint(error: &sqlx::Error) -> String {
    let name = database_error(error).and_then(|error| error.constraint());
    name.map_or("a constraint".into(), |name| format!("the constraint {name}"))
}
