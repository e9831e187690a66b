//! The order in which one statement's changes can be undone without breaking a constraint.

use std::collections::HashMap;

use super::{Change, locks::key_in};
use crate::schema::EntryKind;

const TANGLED_AT_ONCE: usize = 50;

/// Changes that don't depend on each other or, if `tangled`, that depend on each other in a circle.
pub(super) struct Wave {
    pub changes: Vec<usize>,
    pub tangled: bool,
}

/// Which undos take away and bring back one value, and which stop and start pointing to it.
#[derive(Default)]
struct Users {
    frees: Vec<usize>,
    claims: Vec<usize>,
    drops: Vec<usize>,
    adds: Vec<usize>,
    checked_at_once: bool,
}

/// `foreign_keys` says whether those are enforced while the undo runs.
pub(super) fn waves(changes: &[Change], foreign_keys: bool) -> Vec<Wave> {
    let edges = if changes.len() > 1 { edges(changes, foreign_keys) } else { Vec::new() };
    let mut left = vec![true; changes.len()];
    let first = peel(&mut left, edges.iter().copied());
    let last = peel(&mut left, edges.iter().map(|(from, to)| (*to, *from)));
    let plain = |changes| Wave { changes, tangled: false };
    let middle = circles(&left, &edges).into_iter().map(|changes| Wave { changes, tangled: true });
    first.into_iter().map(plain).chain(middle).chain(last.into_iter().rev().map(plain)).collect()
}

/// Divides the nodes that are left into small sets with no edges between them.
fn circles(left: &[bool], edges: &[(usize, usize)]) -> Vec<Vec<usize>> {
    let mut neighbours = HashMap::<_, Vec<_>>::new();
    for (a, b) in edges.iter().filter(|(a, b)| left[*a] && left[*b]) {
        neighbours.entry(*a).or_default().push(*b);
        neighbours.entry(*b).or_default().push(*a);
    }
    let mut sets: Vec<Vec<usize>> = Vec::new();
    for start in (0..left.len()).filter(|node| left[*node]) {
        let (mut connected, mut pending) = (Vec::new(), vec![start]);
        while let Some(node) = pending.pop() {
            if let Some(next) = neighbours.remove(&node) {
                connected.push(node);
                pending.extend(next);
            }
        }
        match sets
            .last_mut()
            .filter(|set| connected.is_empty() || set.len() + connected.len() <= TANGLED_AT_ONCE)
        {
            Some(set) => set.extend(connected),
            None => sets.push(connected),
        }
    }
    sets
}

/// Pairs whose first must be undone before their second.
fn edges(changes: &[Change], foreign_keys: bool) -> Vec<(usize, usize)> {
    let (mut edges, mut values, mut last_range) = (Vec::new(), HashMap::<u64, Users>::new(), HashMap::new());
    for (index, change) in changes.iter().enumerate() {
        for (place, entry) in change.table.entries.iter().enumerate() {
            let (before, after) = change.entry(place);
            for (hash, returns) in [(before, true), (after, false)] {
                let Some(hash) = hash.filter(|_| before != after) else { continue };
                let users = values.entry(key_in(entry.space, hash)).or_default();
                match entry.kind {
                    EntryKind::Unique { deferrable } => {
                        // Two rows under one key could not be told apart, even for a moment.
                        users.checked_at_once |= !deferrable || change.table.key == Some(place);
                        if returns { &mut users.claims } else { &mut users.frees }.push(index);
                    }
                    EntryKind::Parent if foreign_keys => {
                        if returns { &mut users.adds } else { &mut users.drops }.push(index)
                    }
                    // Which ranges overlap is not known, but the statement's own order worked.
                    EntryKind::Exclusion if before.is_some() && after.is_some() => {
                        edges.extend(last_range.insert(entry.space, index).map(|earlier| (index, earlier)));
                    }
                    _ => {}
                }
            }
        }
    }
    for users in values.values() {
        let mut order = |first: &[usize], second: &[usize]| {
            edges.extend(first.iter().flat_map(|a| second.iter().map(move |b| (*a, *b))));
        };
        order(if users.checked_at_once { &users.frees } else { &[] }, &users.claims);
        order(&users.claims, &users.adds);
        order(&users.drops, &users.frees);
    }
    edges.retain(|(from, to)| from != to);
    edges
}

/// Removes, level by level, the nodes that nothing left must precede.
fn peel(left: &mut [bool], edges: impl Iterator<Item = (usize, usize)>) -> Vec<Vec<usize>> {
    let (mut followers, mut waits) = (vec![Vec::new(); left.len()], vec![0_usize; left.len()]);
    for (from, to) in edges.filter(|(from, to)| left[*from] && left[*to]) {
        followers[from].push(to);
        waits[to] += 1;
    }
    let mut level: Vec<_> = (0..left.len()).filter(|node| left[*node] && waits[*node] == 0).collect();
    let mut levels = Vec::new();
    while !level.is_empty() {
        let mut next = Vec::new();
        for node in &level {
            left[*node] = false;
            for follower in &followers[*node] {
                waits[*follower] -= 1;
                next.extend((waits[*follower] == 0).then_some(*follower));
            }
        }
        levels.push(std::mem::replace(&mut level, next));
    }
    levels
}
