//! Whether a kind of write to a table can be seen and undone.

use super::{DELETE, EVENT_NAMES, EntryKind, Events, Finding, INSERT, Site, Table, UPDATE};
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
        if OWN_TABLES.contains(&table.name.table.as_str()) {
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
        findings.extend(
            self.trigger_objections(table, events, if undoable { inverse(events) } else { 0 }).await?,
        );
        if events & INSERT != 0 {
            findings.extend(self.harmful_call(&table.default_calls, false).await?);
            self.catalog.note_working(&table.default_calls);
        }
        Ok(findings)
    }

    /// What is wrong with the triggers that a write with these events fires, or its undo with those.
    pub async fn trigger_objections(
        &mut self,
        table: &Table,
        events: Events,
        undo: Events,
    ) -> Result<Vec<Finding>> {
        let (options, mut findings) = (&self.catalog.options, Vec::new());
        let triggers = table.triggers.iter().filter(|one| one.events & (events | undo) != 0);
        for trigger in triggers.filter(|one| !options.trigger_is_harmless(&table.name.table, &one.name)) {
            let on_undo = trigger.events & undo != 0;
            let sets_key =
                table.columns_named(&trigger.body.stamps).iter().any(|c| table.key_columns().contains(c));
            let reason = if let Some(harm) = trigger.body.harm {
                harm.to_owned()
            } else if on_undo && trigger.body.rejects {
                "may reject the undo".into()
            } else if on_undo && sets_key {
                "sets the row's key, so the undo could not put the old one back".into()
            } else if let Some(call) = self.harmful_call(&trigger.body.calls, on_undo).await? {
                format!("calls {}, which {}", call.subject, call.reason)
            } else {
                self.catalog.note_working(&trigger.body.calls);
                continue;
            };
            let remedy = format!(
                "move that into statements, or if it may fire on the undo too, declare `harmless_trigger(\"{}\")`",
                trigger.name
            );
            findings.push(Finding::new(
                format!("trigger {} on {}", trigger.name, table.label),
                reason,
                remedy,
            ));
        }
        Ok(findings)
    }

    fn unfit_counters(&self, table: &Table) -> Vec<Finding> {
        let unfit = |name: &str| {
            let Some(index) = table.column(name) else { return Some("does not exist") };
            let column = &table.columns[index];
            let mut indexes =
                table.entries.iter().filter(|entry| !matches!(entry.kind, EntryKind::Unrestorable(_)));
            if !column.exact_number || !column.not_null || column.generated || table.is_stamped(index, UPDATE)
            {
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
