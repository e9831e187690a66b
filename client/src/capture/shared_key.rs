//! A deferred key lets two rows share a value between statements. No undo could tell them apart.

use std::collections::BTreeMap;

use super::{Change, Lookup};
use crate::{
    dialect::Result,
    schema::{EntryKind, Site},
};

pub(super) async fn refuse_shared_keys(site: &mut Site<'_>, changes: &[Change]) -> Result<()> {
    let mut claimed = BTreeMap::new();
    for change in changes {
        let table = &change.table;
        let deferred =
            table.key.filter(|key| table.entries[*key].kind == EntryKind::Unique { deferrable: true });
        if let (Some((before, after)), Some(row)) = (deferred.map(|key| change.entry(key)), &change.after)
            && before != after
        {
            let (_, keys) = claimed.entry(&table.sql).or_insert((table, BTreeMap::new()));
            keys.insert(after, row.key(table));
        }
    }
    for (table, keys) in claimed.into_values() {
        let keys: Vec<_> = keys.into_values().collect();
        if Lookup::by_key(table).locking(false).read(site, &keys).await?.len() > keys.len() {
            let reason = "would have two rows under one key, which its undo could not tell apart";
            let remedy = "move both in one statement, or add a unique index that is not deferrable";
            return Err(table.finding(reason, remedy).refusal(Some(table)));
        }
    }
    Ok(())
}
