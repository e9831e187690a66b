//! A table's triggers: which columns they set, and whether they stand in an undo's way.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Events, Finding, INSERT, Site, Table, UPDATE};
use crate::{
    WrapOptions,
    dialect::Result,
    sql::{Body, RowEffects, Setting},
};

#[derive(Debug)]
pub(crate) struct Trigger {
    pub name: String,
    /// A hash of its definition, by which an undo knows the triggers that its write has admitted.
    pub version: u32,
    pub events: Events,
    /// It is declared harmless, so all that is kept of it is what it stamps and what it reads of its session.
    pub declared: bool,
    pub body: Body,
    pub row: RowEffects,
}

impl Trigger {
    pub fn new(name: String, events: Events, text: &str, body: Body, row: RowEffects) -> Self {
        let version = xxh3_64_with_seed(format!("{name} {text}").as_bytes(), events.into()) as u32;
        Self { name, version, events, declared: false, body, row }
    }

    pub fn unreadable(name: String, events: Events, why: &'static str) -> Self {
        Self::new(name, events, "", Body::harmful(why), RowEffects::default())
    }

    pub fn finding(&self, table: &Table, reason: impl Into<String>) -> Finding {
        let remedy = format!(
            "move that into statements, or if it may fire on the undo too, declare `harmless_trigger(\"{}\")`",
            self.name
        );
        Finding::new(format!("trigger {} on {}", self.name, table.label), reason, remedy)
    }
}

impl Table {
    pub fn add_trigger(&mut self, mut trigger: Trigger, options: &WrapOptions) {
        trigger.declared = options.trigger_is_harmless(&self.name.table, &trigger.name);
        if trigger.declared {
            let settings =
                trigger.row.settings.into_iter().map(|one| Setting { stamp: true, ..one }).collect();
            trigger.body = Body { session: trigger.body.session, ..Body::default() };
            trigger.row = RowEffects { settings, ..RowEffects::default() };
        }
        // Until an UPDATE corrects it, what it gives a returning row may collide with another, unless it is drawn anew.
        let indexed = |one: &Setting| {
            let column = self.column(&one.column);
            one.events & INSERT != 0
                && self.entries.iter().any(|entry| column.is_some_and(|at| entry.columns.contains(&at)))
        };
        if !trigger.declared && !trigger.row.draws && trigger.row.settings.iter().any(indexed) {
            trigger.row.resists |= INSERT;
        }
        self.triggers.push(trigger);
    }

    fn settings(&self, events: Events) -> impl Iterator<Item = &Setting> {
        let triggers = self.triggers.iter();
        triggers.flat_map(move |of| {
            of.row.settings.iter().filter(move |one| one.events & of.events & events != 0)
        })
    }

    fn has_setting(&self, column: usize, events: Events, counts: impl Fn(&Setting) -> bool) -> bool {
        let column = &self.columns[column];
        (column.on_update && events & UPDATE != 0)
            || self
                .settings(events)
                .any(|one| counts(one) && self.flavor.same_name(&one.column, &column.name))
    }

    /// Whether the database may set the column by itself on one of these events.
    pub fn is_set(&self, column: usize, events: Events) -> bool {
        self.has_setting(column, events, |_| true)
    }

    /// Whether it sets it with no regard to the value that the column had or was given.
    pub fn is_stamped(&self, column: usize, events: Events) -> bool {
        self.has_setting(column, events, |setting| setting.stamp)
    }

    /// Whether the undo of a delete follows its INSERT with an UPDATE of the column, to set a trigger's work right.
    pub fn is_corrected(&self, column: usize) -> bool {
        self.is_set(column, INSERT) && !self.is_set(column, UPDATE) && !self.key_columns().contains(&column)
    }

    pub fn corrects_inserts(&self) -> bool {
        !self.triggers.is_empty() && (0..self.columns.len()).any(|column| self.is_corrected(column))
    }

    /// A trigger that may keep an undo with this event from being exact. An UPDATE sets the `changed` columns.
    pub fn resisting(&self, event: Events, changed: &[usize]) -> Option<&Trigger> {
        let events = if event == INSERT && self.corrects_inserts() { INSERT | UPDATE } else { event };
        self.triggers.iter().filter(|one| one.events & one.row.resists & events != 0).find(|one| {
            let is_input =
                |column: &usize| one.row.inputs.contains(&self.columns[*column].name.to_lowercase());
            // With no inputs, it treats all rows alike, or only asks whether anything has changed.
            event != UPDATE || one.row.inputs.contains("*") || changed.iter().any(is_input)
        })
    }
}

impl Site<'_> {
    /// What is wrong with the triggers that a write with these events fires, or its undo with those.
    pub async fn trigger_objections(
        &mut self,
        table: &Table,
        events: Events,
        undo: Events,
    ) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        for trigger in table.triggers.iter().filter(|one| one.events & (events | undo) != 0) {
            let reason = self.objection_to(table, trigger, trigger.events & undo).await?;
            findings.extend(reason.map(|reason| trigger.finding(table, reason)));
        }
        Ok(findings)
    }

    /// `on_undo` has the events on which the undo would fire it.
    pub async fn objection_to(
        &mut self,
        table: &Table,
        trigger: &Trigger,
        on_undo: Events,
    ) -> Result<Option<String>> {
        let Trigger { declared, body, row, .. } = trigger;
        let stamps_key = |one: &Setting| {
            let is_key = table.column(&one.column).is_some_and(|at| table.key_columns().contains(&at));

            one.stamp && one.events & on_undo != 0 && is_key && !declared
        };
        Ok(Some(if let Some(harm) = body.harm.or(row.harm) {
            harm.to_owned()
        } else if on_undo & row.rejects != 0 {
            "may reject the undo".into()
        } else if row.settings.iter().any(stamps_key) {
            "sets the row's key, so the undo could not put the old one back".into()
        } else if let Some(call) = self.harmful_call(&body.calls, on_undo != 0).await? {
            format!("calls {}, which {}", call.subject, call.reason)
        } else {
            self.catalog.note_working(&body.calls);
            return Ok(None);
        }))
    }
}
