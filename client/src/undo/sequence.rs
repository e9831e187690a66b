//! The order in which inverses run: newest first, except where a deferred foreign key let a child come before
//! its parent. Taking that parent away would cascade, so its inverse waits until the child's has run.

use std::collections::HashSet;

use super::{
    Inverse, Verb,
    batch::Due,
    orphans::Suspects,
    restore::{Halt, Restorer},
};
use crate::{capture::Key, schema::ForeignKey};

/// Inverses that run as one statement, each with its index.
pub(super) type Group = Vec<(usize, Inverse)>;

/// An inverse with no rows ends a run of those that are `at_once`.
pub(super) fn groups(inverses: Vec<Inverse>) -> Vec<Group> {
    let (mut groups, mut joins) = (Vec::<Group>::new(), false);
    for (index, inverse) in inverses.into_iter().enumerate() {
        let joined = std::mem::replace(&mut joins, inverse.at_once) && inverse.at_once;
        match groups.last_mut() {
            _ if inverse.rows.is_empty() => {}
            Some(group) if joined => group.push((index, inverse)),
            _ => groups.push(vec![(index, inverse)]),
        }
    }
    groups
}

#[derive(Default)]
struct Waiting {
    groups: Vec<Group>,
    tables: HashSet<String>,
    /// The keys that their rows have, and will have.
    rows: HashSet<(String, Key)>,
}

fn rows(group: &Group) -> impl Iterator<Item = (String, Key)> {
    group.iter().flat_map(|(_, inverse)| {
        inverse.rows.iter().flat_map(move |row| {
            let restored = inverse.key.iter().zip(&row.key).map(|(part, now)| {
                let place = inverse.fields.iter().position(|field| field.name == part.name);
                place.and_then(|place| row.restore.get(place)).unwrap_or(now).clone()
            });
            [row.key.clone(), restored.collect()].map(|key| (inverse.table.clone(), key))
        })
    })
}

impl Restorer<'_, '_> {
    pub(super) async fn run_in_order(&mut self, inverses: Vec<Inverse>) -> Result<(), Halt> {
        let mut waiting = Waiting::default();
        for group in groups(inverses) {
            // It may need a unique value that a waiting row still holds.
            if group.iter().any(|(_, one)| one.verb != Verb::Delete && waiting.tables.contains(&one.table)) {
                self.retry(&mut waiting).await?;
            }
            self.run_or_wait(group, &mut waiting, false).await?;
        }
        self.retry(&mut waiting).await?;
        for group in waiting.groups {
            self.restore(group).await?;
        }
        Ok(())
    }

    async fn retry(&mut self, waiting: &mut Waiting) -> Result<(), Halt> {
        loop {
            let count = waiting.groups.len();
            for group in std::mem::take(waiting).groups {
                self.run_or_wait(group, waiting, true).await?;
            }
            if waiting.groups.len() == count {
                return Ok(());
            }
        }
    }

    async fn run_or_wait(&mut self, group: Group, waiting: &mut Waiting, waited: bool) -> Result<(), Halt> {
        let behind = !waiting.groups.is_empty();
        let shares_a_row = behind && rows(&group).any(|row| waiting.rows.contains(&row));
        if !shares_a_row && !self.has_children(&group, behind || waited).await? {
            return self.restore(group).await;
        }
        waiting.tables.extend(group.iter().map(|(_, inverse)| inverse.table.clone()));
        waiting.rows.extend(rows(&group));
        waiting.groups.push(group);
        Ok(())
    }

    /// Whether its rows have children under a deferrable key that acts at once, or under `any_key`.
    async fn has_children(&mut self, group: &Group, any_key: bool) -> Result<bool, Halt> {
        let ([(index, inverse)], false) = (&group[..], group[0].1.verb == Verb::Insert) else {
            return Ok(false);
        };
        let counts = |key: &&ForeignKey| if key.deferrable { key.acts_at_once } else { any_key };
        let table = self.site.find(&inverse.name(), true).await?;
        let Some(table) = table.filter(|table| table.children.iter().any(|key| counts(&key))) else {
            return Ok(false);
        };
        let mut inverse = inverse.clone();
        let fit = self.fit(&table, &mut inverse).await?.filter(|_| !inverse.only_compares());
        let Some(fit) = fit else { return Ok(false) };
        let due = Due::found(self.site, *index, table.clone(), inverse, fit).await?;
        for key in table.children.iter().filter(counts) {
            let suspects = Suspects::of(&due, key, true);
            if !self.held_by_children(&suspects, std::slice::from_ref(&due)).await?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
