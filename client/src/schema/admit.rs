//! Whether a kind of write to a table can be seen and undone.

use super::{DEFAULTS, DELETE, EVENT_NAMES, EntryKind, Events, Finding, INSERT, Site, Table, UPDATE};
use crate::{Error, ErrorKind, dialect::Result, undo::OWN_TABLES};

fn inverse(events: Events) -> Events {
    let swapped = |from, to| if events & from == 0 { 0 } else { to };
    swapped(INSERT, DELETE) | swapped(DELETE, INSERT) | (events & UPDATE)
}

impl Finding {
    pub(crate) fn refusal(&self, table: Option<&Table>) -> sqlx::Error {
        let error = Error::new(ErrorKind::Unsupported, format!("refused, with nothing changed: {self}"));
        table.into_iter().fold(error, |error, table| error.with_table(&table.label)).into()
    }
}

impl Table {
    pub fn newer_than_snapshot(&self) -> sqlx::Error {
        let message =
            format!("{} has been migrated since this local transaction first read; run it again", self.label);
        Error::new(ErrorKind::LockConflict, message).with_table(&self.label).into()
    }
}

impl Site<'_> {
    /// Refuses the write if it can't be seen, or with `undoable`, if it could not be undone.
    pub async fn admit(&mut self, table: &Table, events: Events, undoable: bool) -> Result<()> {
        match self.objections(table, events, undoable).await?.first() {
            Some(finding) => {
                // A shape does not show every remedy, such as a grant on MySQL.
                self.catalog.tables.write().retain(|_, cached| cached.name != table.name);
                Err(finding.refusal(Some(table)))
            }
            None => Ok(()),
        }
    }

    pub(super) async fn objections(
        &mut self,
        table: &Table,
        events: Events,
        undoable: bool,
    ) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        if let Some(opaque) = &table.opaque {
            return Ok(vec![opaque.clone()]);
        }
        if OWN_TABLES.contains(&table.name.table.as_str()) && !crate::pool::runs_own_statement() {
            findings.push(table.finding("is Rescind's own", "leave it to Rescind"));
        }
        if table.key.is_none() {
            let reason = "has no primary key, and no unique index on NOT NULL columns";
            findings.push(table.finding(reason, "add one, so that its rows can be found again"));
        }
        if undoable {
            findings.extend(table.irreversible.clone());
            for (_, name) in
                EVENT_NAMES.iter().filter(|(event, _)| inverse(events) & !table.rights & event != 0)
            {
                let reason = format!("could not be restored, as {} lacks the right to {name}", self.role);
                findings.push(table.finding(reason, "grant it"));
            }
            findings.extend(self.unfit_counters(table));
        }
        let undo = if undoable { inverse(events) } else { 0 };
        findings.extend(self.trigger_objections(table, events, undo).await?);
        if events & (INSERT | DEFAULTS) != 0 {
            findings.extend(self.harmful_call(&table.default_calls, false).await?);
            self.catalog.note_working(&table.default_calls);
        }
        // Every write runs these, so their functions are not read anew each time.
        if (events | undo) & (INSERT | UPDATE) != 0 && !self.catalog.trusts(&table.row_calls, true) {
            findings.extend(self.harmful_call(&table.row_calls, false).await?);
            self.catalog.note_working(&table.row_calls);
        }
        Ok(findings)
    }

    fn unfit_counters(&self, table: &Table) -> Vec<Finding> {
        let unfit = |name: &str| {
            let Some(index) = table.column(name) else { return Some("does not exist") };
            let column = &table.columns[index];
            let mut indexes =
                table.entries.iter().filter(|entry| !matches!(entry.kind, EntryKind::Unrestorable(_)));
            if !column.exact_number || !column.not_null || column.generated || table.is_set(index, UPDATE) {
                Some("is not a plain NOT NULL integer, or decimal of fixed scale")
            } else if column.entangled || indexes.any(|entry| entry.columns.contains(&index)) {
                Some("is in a key, or in a constraint with other columns")
            } else {
                None
            }
        };
        let finding = |name: &str| {
            Some(Finding::new(
                format!("counter {}.{name}", table.label),
                unfit(name)?,
                "don't declare it a counter",
            ))
        };
        self.catalog.options.counters_of(table).filter_map(finding).collect()
    }
}
