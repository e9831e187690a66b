//! What a write may do to its tables, and through foreign keys to others.

use std::sync::Arc;

use crate::{
    dialect::{Result, refusal},
    schema::{DEFAULTS, DELETE, Events, ForeignKey, INSERT, Rule, Site, Table, UPDATE},
    sql::{Assignment, Flavor, FromItem, Verb, Write},
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Effect {
    pub events: Events,
    /// The columns that an update may change.
    pub columns: Vec<usize>,
}

impl Effect {
    pub fn of(write: &Write, item: &FromItem, table: &Table) -> Self {
        let own = |alias: &String| table.flavor.same_name(alias, &item.alias);
        let mut columns: Vec<_> =
            write.assignments.iter().flat_map(|one| Self::assigned(one, write, item, table)).collect();
        // SQLite's rowid has names of its own.
        let mut names =
            write.assignments.iter().flat_map(|one| &one.columns).filter(|_| table.flavor == Flavor::Sqlite);
        if names.any(|one| table.column(&one.column).is_none()) {
            columns.extend(table.key_columns());
        }
        let defaults = if write.assignments.iter().any(|one| one.default) { DEFAULTS } else { 0 };
        let updates = if columns.is_empty() { 0 } else { UPDATE | defaults };
        let named = write.deleted.is_empty() || write.deleted.iter().any(own);
        let events = match write.verb {
            Verb::Insert => INSERT | updates,
            Verb::Update => updates,
            Verb::Delete if named => DELETE,
            Verb::Delete => 0,
            Verb::Merge => INSERT | UPDATE | DELETE,
        };
        let indirect = |column: &usize| table.columns[*column].generated || table.is_set(*column, UPDATE);
        columns.extend(
            (0..table.columns.len()).filter(|c| write.verb == Verb::Merge || (updates != 0 && indirect(c))),
        );
        let replaces = events != 0 && (write.replaces || table.replaces);
        Self { events: events | if replaces { DELETE } else { 0 }, columns }
    }

    /// The columns of this table that the assignment sets.
    pub fn assigned(
        assignment: &Assignment,
        write: &Write,
        item: &FromItem,
        table: &Table,
    ) -> impl Iterator<Item = usize> {
        let own =
            |qualifier: &String| write.verb == Verb::Insert || table.flavor.same_name(qualifier, &item.alias);
        assignment
            .columns
            .iter()
            .filter(move |one| one.table.iter().all(own))
            .filter_map(|one| table.column(&one.column))
    }

    pub fn deletion() -> Self {
        Self { events: DELETE, columns: Vec::new() }
    }

    pub fn touches(&self, columns: &[usize]) -> bool {
        columns.iter().any(|column| self.columns.contains(column))
    }

    /// Whether it may remove a value that a foreign key could point to.
    pub fn may_orphan(&self, table: &Table) -> bool {
        let referenced = |key: &ForeignKey| self.touches(&table.columns_named(&key.referenced));
        self.events & DELETE != 0
            || table.entries.iter().any(|entry| entry.is_unique() && self.touches(&entry.columns))
            || table.children.iter().any(referenced)
    }

    /// The rules of the parent's foreign key that this sets off: on delete, and on update.
    pub fn rules(&self, parent: &Table, key: &ForeignKey) -> [Rule; 2] {
        let updates = self.touches(&parent.columns_named(&key.referenced));
        [(self.events & DELETE != 0, key.on_delete), (updates, key.on_update)]
            .map(|(happens, rule)| if happens { rule } else { Rule::Restrict })
    }

    pub fn cascades(&self, parent: &Table) -> bool {
        parent.children.iter().any(|key| self.rules(parent, key) != [Rule::Restrict; 2])
    }

    /// What those rules do to the child.
    pub fn of_rules([on_delete, on_update]: [Rule; 2], child: &Table, key: &ForeignKey) -> Self {
        let updates = on_delete == Rule::Reset || on_update != Rule::Restrict;
        let deletes = if on_delete == Rule::Cascade { DELETE } else { 0 };
        let columns = if updates { child.columns_named(&key.columns) } else { Vec::new() };
        let has_default = columns.iter().any(|column| child.columns[*column].default.is_some());
        let defaults =
            if has_default && [on_delete, on_update].contains(&Rule::Reset) { DEFAULTS } else { 0 };
        Self { events: deletes | defaults | if updates { UPDATE } else { 0 }, columns }
    }
}

pub(crate) struct Target<'a> {
    pub item: &'a FromItem,
    pub table: Arc<Table>,
    pub effect: Effect,
}

/// The tables that a write itself changes, as they are now.
pub(crate) async fn targets<'a>(site: &mut Site<'_>, write: &'a Write) -> Result<Vec<Target<'a>>> {
    let mut targets = Vec::new();
    for item in write.changeable() {
        let Some(name) = item.name() else { continue };
        let mut table = site.table(name, write.verb == Verb::Delete || write.replaces).await?;
        if Effect::of(write, item, &table).may_orphan(&table) {
            table = site.table(name, true).await?;
        }
        let effect = Effect::of(write, item, &table);
        if effect.events != 0 || write.changeable().count() == 1 {
            targets.push(Target { item, table, effect });
        }
    }
    if targets.is_empty() {
        return Err(refusal("the table that it changes can't be told; qualify its columns"));
    }
    Ok(targets)
}

impl Site<'_> {
    /// The table, and all that its cascades may reach.
    pub async fn reach(&mut self, table: Arc<Table>, effect: Effect) -> Result<Vec<(Arc<Table>, Effect)>> {
        let mut reached = vec![(table, effect)];
        let mut next = 0;
        while let Some((parent, effect)) = reached.get(next).cloned() {
            next += 1;
            for key in &parent.children {
                let rules = effect.rules(&parent, key);
                if rules != [Rule::Restrict; 2] {
                    let child = self.table(&key.child, true).await?;
                    let effect = Effect::of_rules(rules, &child, key);
                    if !reached.iter().any(|(table, known)| table.name == child.name && *known == effect) {
                        reached.push((child, effect));
                    }
                }
            }
        }
        Ok(reached)
    }
}
