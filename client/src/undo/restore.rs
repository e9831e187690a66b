//! Runs inverses in one local transaction, comparing each row with what the write left.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use rescind_proto::undo::OnConflict;
use xxhash_rust::xxh3::Xxh3;

use super::{
    Inverse, Treatment, Verb,
    apply::Applier,
    columns::{self, Fit},
    orphans::Suspects,
    report::{Report, Sighting},
};
use crate::{
    capture::{Key, Lookup, Row},
    dialect::{Value, breaks_constraint, database_error, has_code},
    schema::{Site, Table},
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
        for (index, inverse) in inverses.into_iter().enumerate() {
            self.restore(index, inverse).await?;
        }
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

    async fn restore(&mut self, index: usize, mut inverse: Inverse) -> Result<(), Halt> {
        let table = self.site.find(&inverse.name(), true).await?;
        let fit = match &table {
            Some(table) => columns::fit(self.site, table, &mut inverse).await.map_err(|error| {
                match is_conflict(&error) {
                    true => Halt::Stopped(format!(
                        "old values of {} don't fit its columns' new types",
                        table.label
                    )),
                    false => error.into(),
                }
            })?,
            None => None,
        };
        let (Some(table), Some(fit)) = (table, fit) else {
            let why = "is in a table, or under a key, that no longer exists";
            for row in 0..inverse.rows.len() {
                self.block(&inverse.table, (index, row), why)?;
                self.report
                    .iter_mut()
                    .for_each(|report| report.note(index, &inverse, row, Sighting::unseen(why)));
            }
            return Ok(());
        };
        let keys: Vec<_> = inverse.rows.iter().map(|row| &row.key).collect();
        let found = Lookup::by(&table, &fit.key).read(self.site, &keys).await?;
        let mut found: HashMap<_, _> = found.into_iter().map(|row| (row.pick(&fit.key), row)).collect();
        let mut work: Vec<(Verb, usize, Option<Row>)> = Vec::new();
        for row in 0..inverse.rows.len() {
            let current = found.remove(&inverse.rows[row].key);
            let verb = self.judge(index, &table, &fit, &mut inverse, row, current.as_ref())?;
            work.extend(verb.map(|verb| (verb, row, current)));
        }
        if inverse.only_compares() {
            self.progress
                .followers
                .extend(inverse.rows.into_iter().map(|row| (table.label.clone(), row.key)));
            return Ok(());
        }
        self.mind_foreign_keys(index, &table, &fit, &inverse, &work).await?;
        let applier = Applier { dialect: self.site.dialect(), table: &table, inverse: &inverse, fit: &fit };
        for verb in [Verb::Delete, Verb::Update, Verb::Insert] {
            let due = work
                .iter()
                .filter(|(own, row, _)| *own == verb && !self.blocked.contains_key(&(index, *row)));
            let rows: Vec<_> = due.map(|(_, row, _)| *row).collect();
            for run in applier.runs(verb, &rows) {
                self.apply(index, &applier, verb, run).await?;
            }
            if verb != Verb::Delete && !table.triggers.is_empty() {
                for row in applier.unrestored(self.site, &rows).await? {
                    self.block(&table.label, (index, row), "was kept from its old values by a trigger")?;
                }
            }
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
        let verb = match (self.mode, verb, now) {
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

    async fn mind_foreign_keys(
        &mut self,
        index: usize,
        table: &Arc<Table>,
        fit: &Fit,
        inverse: &Inverse,
        work: &[(Verb, usize, Option<Row>)],
    ) -> Result<(), Halt> {
        let enforced = table.flavor == Flavor::Postgres;
        // An admin's RESTORE may bring back a child that was an orphan already.
        let parents =
            table.parents.iter().filter(|_| self.mode != OnConflict::Restore).map(|key| (key, false));
        let keys: Vec<_> = table.children.iter().map(|key| (key, true)).chain(parents).collect();
        for (key, of_parent) in keys {
            let columns = table.columns_named(if of_parent { &key.referenced } else { &key.columns });
            let at_risk = |(verb, row, current): &(Verb, usize, Option<Row>)| {
                let now = current.as_ref().map(|current| current.pick(&columns));
                let restored = |(part, column): (usize, &usize)| match fit
                    .fields
                    .iter()
                    .position(|field| field == column)
                {
                    Some(place) => inverse.rows[*row].restore[place].clone(),
                    None => now.as_ref().map_or(Value::Null, |now| now[part].clone()),
                };
                let then: Option<Key> =
                    (*verb != Verb::Delete).then(|| columns.iter().enumerate().map(restored).collect());
                let values = if now == then {
                    None
                } else if of_parent {
                    now
                } else {
                    then
                };
                let usable = |values: &Key| {
                    !values.iter().any(Value::is_null) && !self.blocked.contains_key(&(index, *row))
                };
                Some((*row, values.filter(usable)?))
            };
            let values: Vec<_> = work.iter().filter_map(at_risk).collect();
            let suspects =
                Suspects { inverse: index, table: table.clone(), key: key.clone(), of_parent, values };
            if suspects.values.is_empty() {
                continue;
            }
            if enforced && of_parent {
                let rule = if inverse.verb == Verb::Delete { key.on_delete } else { key.on_update };
                let own: HashSet<_> = work.iter().map(|(_, row, _)| &inverse.rows[*row].key).collect();
                let followers = &self.progress.followers;
                let expected = |label: &str, key: Key| {
                    (label == table.label && own.contains(&key))
                        || (inverse.verb == Verb::Update && followers.contains(&(label.into(), key)))
                };
                for row in suspects.would_cascade(self.site, rule, &expected).await? {
                    self.block(
                        &table.label,
                        (index, row),
                        &format!("has new children in {}", key.child.table),
                    )?;
                }
            }
            // Only this check can tell which row breaks a deferred constraint.
            if !enforced || self.mode == OnConflict::KeepCurrent {
                self.progress.suspects.push(suspects);
            }
        }
        Ok(())
    }

    async fn apply(
        &mut self,
        index: usize,
        applier: &Applier<'_>,
        verb: Verb,
        rows: &[usize],
    ) -> Result<(), Halt> {
        let Some(why) = self.attempt(applier, verb, rows).await? else { return Ok(()) };
        if self.mode != OnConflict::KeepCurrent || rows.len() == 1 {
            return self.block(&applier.table.label, (index, rows[0]), &why);
        }
        for row in rows {
            if let Some(why) = self.attempt(applier, verb, &[*row]).await? {
                self.block(&applier.table.label, (index, *row), &why)?;
            }
        }
        Ok(())
    }

    /// Runs one statement, and returns why it can't be, if it can't.
    async fn attempt(
        &mut self,
        applier: &Applier<'_>,
        verb: Verb,
        rows: &[usize],
    ) -> sqlx::Result<Option<String>> {
        let (wire, goes_on) = (&mut *self.site.wire, self.mode == OnConflict::KeepCurrent);
        if goes_on {
            wire.script("SAVEPOINT rescind_rows").await?;
        }
        let why = match wire.run(applier.statement(verb, rows)).await {
            Ok(reply) if reply.affected == rows.len() as u64 => None,
            Ok(_) => Some("is hidden from its undo, or its key is no longer unique".into()),
            Err(error) if is_conflict(&error) => {
                Some(format!("can't be restored without breaking {}", constraint(&error)))
            }
            Err(error) => return Err(error),
        };
        if goes_on {
            let undo = if why.is_some() { "ROLLBACK TO SAVEPOINT rescind_rows; " } else { "" };
            wire.script(format!("{undo}RELEASE SAVEPOINT rescind_rows")).await?;
        }
        Ok(why)
    }
}

/// Trying again would not help: a constraint, a value that does not fit, or a trigger's own error.
pub(super) fn is_conflict(error: &sqlx::Error) -> bool {
    breaks_constraint(error) || has_code(error, &["22", "P0", "45", "42846", "01000", "XX000", "1811"])
}

pub(super) fn constraint(error: &sqlx::Error) -> String {
    let name = database_error(error).and_then(|error| error.constraint());
    name.map_or("a constraint".into(), |name| format!("the constraint {name}"))
}
