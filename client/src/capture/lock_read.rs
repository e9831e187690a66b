//! A locking read: the same SELECT with keys for a select list tells which rows it locks.

use std::collections::HashSet;

use rescind_proto::{LockMode, LockSet};

use super::{
    Hints, Miss, Named, entry_hash,
    key_query::{Edit, Locked, amended, key_query, skipping},
    locks::{Locks, row_lock},
};
use crate::{
    dialect::{Form, Query, Result, Value, has_code, refusal},
    schema::{Site, Table},
    sql::{Flavor, FromItem, LockingSelect, Plan, Source, Span, mentions, span},
};

/// How deeply views may stand on other views.
const MAX_VIEWS: usize = 16;

pub(crate) struct LockingRead<'a> {
    written: &'a Plan,
    /// The same, with its locked views' definitions in place of their names.
    expanded: Option<Plan>,
    /// For each of the plan's locking SELECTs.
    tables: Vec<Vec<Locked>>,
}

/// The rows that a locking read has locked in the database.
pub(crate) struct Claim {
    pub locks: Vec<LockSet>,
    /// Each row's lock, and the entry by which to pass over the row.
    rows: Vec<(u64, String, Value)>,
}

impl Claim {
    pub fn covers(&self, other: &Self) -> bool {
        let held: HashSet<_> = self.rows.iter().map(|row| row.0).collect();
        other.rows.iter().all(|row| held.contains(&row.0))
    }

    pub fn skip(self, blocked: &[u64], hints: &mut Hints) {
        let blocked: HashSet<_> = blocked.iter().collect();
        hints
            .skipped
            .extend(self.rows.into_iter().filter(|row| blocked.contains(&row.0)).map(|row| (row.1, row.2)));
    }
}

impl<'a> LockingRead<'a> {
    pub async fn new(site: &mut Site<'_>, plan: &'a Plan, hints: &Hints) -> Result<Self> {
        let mut read = Self { written: plan, expanded: None, tables: Vec::new() };
        for _ in 0..MAX_VIEWS {
            match read.resolve(site, hints.recheck).await? {
                Ok(tables) => return Ok(Self { tables, ..read }),
                Err(text) => read.expanded = Some(Plan::new(plan.source.flavor, &text, usize::MAX - 1)),
            }
        }
        Err(refusal("it locks too many views; lock their tables themselves"))
    }

    fn plan(&self) -> &Plan {
        self.expanded.as_ref().unwrap_or(self.written)
    }

    /// The locked tables, or else the statement with one more view written out.
    async fn resolve(
        &self,
        site: &mut Site<'_>,
        recheck: bool,
    ) -> Result<std::result::Result<Vec<Vec<Locked>>, String>> {
        let (plan, through_view, mut all) = (self.plan(), self.expanded.is_some(), Vec::new());
        let untraceable =
            || refusal("it locks a subquery or a view whose rows are not its tables'; lock those");
        plan.locking_selects().first().ok_or_else(untraceable)?;
        for select in plan.locking_selects() {
            let mut tables = Vec::new();
            for (place, own) in
                select.tables.iter().enumerate().filter(|(_, own)| through_view || !own.optional)
            {
                let name = own.name().ok_or_else(untraceable)?;
                // On PostgreSQL the key query can tell whether the table is unchanged, which saves a trip.
                let plain =
                    plan.source.flavor == Flavor::Postgres && !select.nested && !through_view && !recheck;
                let seen =
                    site.catalog.peek(name).filter(|it| plain && it.opaque.is_none() && it.key.is_some());
                let unchecked = seen.is_some();
                let table = if let Some(seen) = seen { seen } else { site.table(name, false).await? };
                // A view's owner may see rows that its reader can't.
                if let Some(finding) =
                    table.opaque.as_ref().or(table.irreversible.as_ref().filter(|_| through_view))
                {
                    let text = without_view(site, plan, &own.item, &table).await?;
                    return text.map(Err).ok_or_else(|| finding.refusal(Some(&table)));
                }
                // No write through Rescind can leave a row undecided in a table with no key.
                let entry_sql =
                    table.key.map(|key| table.entries[key].sql_for(&table.flavor.quote(&own.item.alias)));
                tables.extend(entry_sql.map(|entry_sql| Locked { place, table, entry_sql, unchecked }));
            }
            all.push(tables);
        }
        Ok(Ok(all))
    }

    fn selects(&self) -> impl Iterator<Item = (&LockingSelect, &[Locked])> {
        let all = self.plan().locking_selects().iter().zip(&self.tables);
        all.filter(|(_, tables)| !tables.is_empty()).map(|(select, tables)| (select, &tables[..]))
    }

    pub fn any(&self, test: fn(&LockingSelect) -> bool) -> bool {
        self.selects().any(|(select, _)| test(select))
    }

    /// Whether no other rows than those claimed could come to match.
    pub fn is_settled(&self, claim: &Claim) -> bool {
        let mut selects = self.selects();
        let Some((locking, tables)) = selects.next() else { return true };
        let own = &locking.tables[tables[0].place];
        let alone = selects.next().is_none() && locking.select.items.len() == 1 && own.exits.is_empty();
        alone
            && Named::of(&own.pins, &own.item, &tables[0].table)
                .is_some_and(|it| it.at_most(claim.rows.len()))
    }

    pub fn misses(&self, claim: &Claim) -> Vec<Miss<'_>> {
        let mut misses = Vec::new();
        for (select, tables) in self.selects().filter(|(select, _)| !select.skip_locked) {
            for Locked { place, table, entry_sql, .. } in tables {
                let (source, own) = (&self.plan().source, &select.tables[*place]);
                let matched = claim.rows.iter().filter(|row| row.1 == *entry_sql);
                let matched = matched.filter_map(|row| entry_hash(&row.2)).collect();
                misses.extend(Miss::of_read(source, &own.pins, &own.item, table, matched));
            }
        }
        misses
    }

    /// `None` if a table has been migrated.
    pub async fn claim(&self, site: &mut Site<'_>, hints: &Hints) -> Result<Option<Claim>> {
        let (mut locks, mut rows) = (Locks::new(site.dialect()), Vec::new());
        for (select, tables) in self.selects() {
            let sql = key_query(&self.plan().source, select, tables, self.skips(hints)).ok_or_else(|| {
                refusal("its placeholders can't be passed to a query for its locked rows; lock those by themselves")
            })?;
            let query = Query { limits: site.limits, ..Query::new(Form::Borrowed, sql) };
            let mode = if select.shared { LockMode::Shared } else { LockMode::Exclusive };
            let found = site.wire.rows(query.recurring(hints.skipped.is_empty())).await.map_err(|error| {
                // MariaDB has no LATERAL.
                let unsupported = select.around.is_some() && has_code(&error, &["42000"]);
                match unsupported || (select.nested && has_code(&error, &["42P01", "42703", "42S22"])) {
                    true => refusal(format!("its locking subquery can't run by itself ({error}); qualify the outer query's columns, or lock those rows in a statement of their own")),
                    false => error,
                }
            });
            let mut witnesses = vec![None; tables.len()];
            for mut cells in found? {
                for (Locked { table, entry_sql, unchecked, .. }, witness) in
                    tables.iter().zip(&mut witnesses).rev()
                {
                    let (entry, first) = (cells.pop().unwrap_or_default(), cells.pop().unwrap_or_default());
                    *witness = cells.pop_if(|_| *unchecked);
                    let Some(key) = entry_hash(&entry).map(|hash| row_lock(table, hash)) else { continue };
                    let column = &table.columns[table.key_columns()[0]];
                    locks.add(&table.label, mode, key, || {
                        format!("{}={}", column.name, site.dialect().show(&column.kind, &first))
                    });
                    rows.push((key, entry_sql.clone(), entry));
                }
            }
            for (Locked { place, table, .. }, witness) in
                tables.iter().zip(witnesses).filter(|(it, _)| it.unchecked)
            {
                let unchanged = match (witness, select.tables[*place].name()) {
                    (None, Some(name)) => site.table(name, false).await?.shape == table.shape,
                    (witness, _) => site.dialect().vouches(site, table, &witness.unwrap_or_default()).await?,
                };
                if !unchanged {
                    return Ok(None);
                }
            }
        }
        Ok(Some(Claim { locks: locks.sets, rows }))
    }

    fn skips(&self, hints: &Hints) -> Vec<Edit> {
        let tables = self.selects().flat_map(|(select, tables)| tables.iter().map(move |one| (select, one)));
        tables.flat_map(|(select, locked)| skipping(select, locked, hints)).collect()
    }

    /// The caller's statement without the rows that are to be passed over, if there are any.
    pub fn without_skipped(&self, hints: &Hints) -> Option<String> {
        Some(self.skips(hints))
            .filter(|edits| !edits.is_empty())
            .and_then(|edits| amended(self.plan(), edits))
    }
}

/// The statement with a subquery in place of this item, if the item is a view whose definition can be read.
async fn without_view(
    site: &mut Site<'_>,
    plan: &Plan,
    item: &FromItem,
    view: &Table,
) -> Result<Option<String>> {
    let (source, flavor) = (&plan.source, view.flavor);
    // Naming the view holds off a migration of it.
    let sql =
        format!("{} AND NOT EXISTS (SELECT 1 FROM {} WHERE 1 = 0)", site.dialect().syntax().view, view.sql);
    let names = [view.name.schema.as_deref().unwrap_or_default().into(), view.name.table.as_str().into()];
    let found = site.wire.rows(Query::own(sql, names)).await?.concat().pop().unwrap_or_default().text();
    let definition = found.trim_end_matches(';');
    let Ok(read) = Source::read(flavor, definition) else { return Ok(None) };
    // A WITH entry of the statement would hide the view's table of that name.
    let entries = plan.statement.all().filter(|at| source.is(at + 1, "as") && source.starts_query(at + 2));
    let entries: Vec<_> = entries.filter_map(|at| source.name(at)).collect();
    if definition.is_empty()
        || (flavor == Flavor::Postgres && mentions(&read, read.whole()).any(|name| entries.contains(&name)))
    {
        return Ok(None);
    }
    let after = source.path(item.span.start).1;
    let alias = if after == item.span.end { flavor.quote(&item.alias) } else { String::new() };
    let [head, tail] = [span(plan.statement.start, item.span.start), span(after, plan.statement.end)];
    let [head, tail] = [head, tail].map(|piece| without_schemas(source, piece));
    Ok(Some(format!("{head} ({}) {alias} {tail}", without_schemas(&read, read.whole()))))
}

/// A column of a subquery can't be qualified by a schema, as that of a view can.
fn without_schemas(source: &Source, piece: Span) -> String {
    let (mut text, mut written) = (String::new(), piece.start);
    for at in piece.all().filter(|at| source.is(at + 1, ".") && source.is(at + 3, ".")) {
        text = text + source.text(span(std::mem::replace(&mut written, at + 2), at)) + " ";
    }
    text + source.text(span(written, piece.end))
}
