//! Turns a statement's changes into its locks and its inverse statements.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rescind_proto::{LockMode, LockSet};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Change, Row, Statement,
    locks::{self, Locks},
    order,
    orphans::refuse_orphans,
    shared_key::refuse_shared_keys,
};
use crate::{
    dialect::{Result, Value},
    schema::{DELETE, Entry, EntryKind, INSERT, Rule, Site, Table, Trigger, UPDATE},
    sql::{self, CounterUse, Direction, Flavor, counter_use},
    undo::{self, Field, Inverse, InverseRow, Treatment, Verb},
};

/// PostgreSQL's most parameters in one statement.
const MAX_TANGLED_PARAMS: usize = 65_535;

#[derive(Default)]
pub(crate) struct Outcome {
    pub locks: Vec<LockSet>,
    /// In the order in which they must run.
    pub inverses: Vec<Inverse>,
}

pub(crate) async fn outcome(
    site: &mut Site<'_>,
    statement: &Statement<'_>,
    mut changes: Vec<Change>,
) -> Result<Outcome> {
    let bytes = changes.iter().flat_map(|change| change.before.iter().chain(&change.after)).map(Row::size);
    site.allow(changes.len(), bytes.sum())?;
    changes.iter().try_for_each(children_known)?;
    let counters = Counters::of(site, statement, &changes);
    let mut locks = Locks::new(site.dialect());
    let shares = counters.as_ref().is_some_and(|counters| counters.lock(site, &changes, &mut locks));
    if !shares {
        locks = Locks::new(site.dialect());
        changes.iter().for_each(|change| locks.change(change));
    }
    let mut touched: BTreeMap<&str, (Arc<Table>, u8)> = BTreeMap::new();
    let mut inverses = Vec::new();
    let moved: Vec<_> = changes.extract_if(.., |change| change.follows).collect();
    changes.retain(|change| change.before != change.after);
    if statement.undoable {
        changes.iter().try_for_each(restorable)?;
        refuse_orphans(site, &changes).await?;
        if !statement.lone {
            refuse_shared_keys(site, &changes).await?;
        }
        // A plain INSERT moves no key: a row that went, and one that came, were replaced.
        let replaces = matches!(statement.writes, [write] if write.verb == sql::Verb::Insert && write.assignments.is_empty());
        let waves = plan(&mut changes, site.dialect().flavor(), replaces)?;
        let followers = moved.chunk_by(|a, b| a.table.name == b.table.name).map(followers);
        let (first, last): (Vec<_>, Vec<_>) = followers.map(<(_, _)>::from).unzip();
        let own = waves.iter().flat_map(|wave| render(&changes, wave, counters.as_ref(), shares));
        inverses = first.into_iter().flatten().chain(own).chain(last.into_iter().flatten()).collect();
    }
    for change in changes.iter().chain(&moved) {
        let event = match (&change.before, &change.after, change.follows) {
            (None, _, false) => INSERT,
            (_, None, false) if change.table.corrects_inserts() => DELETE | UPDATE,
            (_, None, false) => DELETE,
            _ => UPDATE,
        };
        touched.entry(&change.table.sql).or_insert_with(|| (change.table.clone(), 0)).1 |= event;
    }
    let mut lacking = Vec::new();
    for (table, events) in touched.into_values() {
        site.admit(&table, events, statement.undoable).await?;
        if !table.triggers.is_empty() {
            lacking.extend(undo::note_session(site, &table, &mut inverses).await?);
        }
    }
    let all = || changes.iter().chain(&moved).filter(|_| statement.undoable);
    let mut doubted = BTreeMap::new();
    doubted.extend(
        all().filter_map(|change| Some((&change.table.sql, (&*change.table, change.doubted_by(&lacking)?)))),
    );
    if !doubted.is_empty() {
        let (doubted, all): (Vec<_>, Vec<_>) = (doubted.into_values().collect(), all().collect());
        undo::rehearse(site, &doubted, &all, &inverses).await?;
    }
    Ok(Outcome { locks: locks.sets, inverses })
}

impl Change {
    /// A trigger that may keep its undo from being exact.
    fn resisted_by(&self) -> Option<&Trigger> {
        self.table.triggers.iter().find(|trigger| trigger.row.resists != 0)?;
        self.table.resisting(verb(self).event(), &self.changed())
    }

    /// Or one that the write itself did not fire, and that lacks its session's values.
    fn doubted_by(&self, lacking: &[u32]) -> Option<&Trigger> {
        let lacks = |trigger: &&Trigger| {
            lacking.contains(&trigger.version) && trigger.events & verb(self).event() & !UPDATE != 0
        };
        self.resisted_by().or_else(|| self.table.triggers.iter().find(lacks))
    }
}

fn children_known(change: &Change) -> Result<()> {
    let Some(finding) = &change.table.hides_children else { return Ok(()) };
    let frees = |(index, entry): (usize, &Entry)| {
        let (before, after) = change.entry(index);
        entry.is_unique() && before.is_some() && before != after
    };
    if change.table.entries.iter().enumerate().any(frees) {
        Err(finding.refusal(Some(&change.table)))
    } else {
        Ok(())
    }
}

fn restorable(change: &Change) -> Result<()> {
    let table = &*change.table;
    let refuse = |reason: String, remedy| Err(table.finding(reason, remedy).refusal(Some(table)));
    if change
        .before
        .iter()
        .chain(&change.after)
        .any(|row| table.key_columns().iter().any(|c| row.values[*c].is_null()))
    {
        return refuse("has a row with NULL in its key".into(), "declare the key's columns NOT NULL");
    }
    for (index, entry) in table.entries.iter().enumerate() {
        let (EntryKind::Unrestorable(why), (before, after)) = (&entry.kind, change.entry(index)) else {
            continue;
        };
        let needed =
            change.after.is_none() || change.changed().iter().any(|column| entry.columns.contains(column));
        if (before.is_some() && needed) || (entry.columns.is_empty() && before.or(after).is_some()) {
            return refuse(
                format!("has a row that could not be put back: {why}"),
                "mend it on `pool.unprotected()`",
            );
        }
    }
    Ok(())
}

/// Orders the changes. An update that can't be undone as one becomes a delete and an insert.
fn plan(changes: &mut Vec<Change>, flavor: Flavor, replaces: bool) -> Result<Vec<order::Wave>> {
    fn split(changes: &mut Vec<Change>, index: usize) {
        if changes[index].before.is_some() && changes[index].after.is_some() {
            let after = changes[index].after.take();
            changes.push(Change::new(&changes[index].table, None, after));
        }
    }
    let foreign_keys = flavor == Flavor::Postgres;
    for index in 0..changes.len() {
        let table = changes[index].table.clone();
        let changed = changes[index].changed();
        if replaces && changed.iter().any(|column| table.key_columns().contains(column)) {
            split(changes, index);
        } else if changed.iter().any(|column| table.columns[*column].identity) {
            if !table.children.is_empty() {
                let reason = "has children, so its GENERATED ALWAYS identity could not be set back";
                return Err(table
                    .finding(reason, "make the column GENERATED BY DEFAULT")
                    .refusal(Some(&table)));
            }
            split(changes, index);
        }
    }
    let waves = order::waves(changes, foreign_keys);
    let tangles: Vec<_> = waves.iter().filter(|wave| wave.tangled).map(|wave| &wave.changes).collect();
    if !foreign_keys && !tangles.is_empty() {
        tangles.into_iter().flatten().for_each(|index| split(changes, *index));
        return Ok(order::waves(changes, false));
    }
    let Some(tangle) = tangles.into_iter().find(|tangle| !fits_one_statement(changes, tangle)) else {
        return Ok(waves);
    };
    let table = &changes[tangle[0]].table;
    let reason = "has changed rows that depend on each other in a circle, which no order could undo";
    Err(table.finding(reason, "break the circle with a statement of its own").refusal(Some(table)))
}

/// One statement can undo a circle, since PostgreSQL checks foreign keys and deferrable ones at its end.
fn fits_one_statement(changes: &[Change], tangle: &[usize]) -> bool {
    let tangle = || tangle.iter().map(|index| &changes[*index]);
    let params = |change: &Change| {
        let (columns, key) = (change.table.columns.len(), change.table.key_columns().len());
        if verb(change) == Verb::Update { columns * (key + 1) + key } else { columns }
    };
    let moves_unique_value = |change: &Change| {
        let mut entries = change.table.entries.iter().enumerate();
        verb(change) == Verb::Update
            && entries
                .any(|(index, entry)| entry.is_unique() && change.entry(index).0 != change.entry(index).1)
    };
    let kinds: BTreeSet<_> = tangle().map(|change| (verb(change), &change.table.sql)).collect();
    (kinds.len() == 1 || !tangle().any(moves_unique_value))
        && tangle().map(params).sum::<usize>() <= MAX_TANGLED_PARAMS
}

/// For the children that the undo's own cascade moves back: an inverse that only compares them, before it, and
/// one after it for those that spelt their parent's value in their own way, as 1.00 for 1.0.
fn followers(moved: &[Change]) -> [Option<Inverse>; 2] {
    let table = &*moved[0].table;
    let cascading = table.parents.iter().filter(|key| key.on_update == Rule::Cascade);
    let mut columns: Vec<_> = cascading.flat_map(|key| table.columns_named(&key.columns)).collect();
    columns.sort_unstable();
    columns.dedup();
    let inverse = |treatment, version: fn(&Change) -> &Option<Row>| {
        let row = |row: &Row| InverseRow {
            key: row.key(table),
            restore: row.pick(&columns),
            expect: row.pick(&columns),
        };
        let fields = columns.iter().map(|column| Field::of(&table.columns[*column], treatment)).collect();
        Inverse {
            fields,
            rows: moved.iter().flat_map(version).map(row).collect(),
            ..Inverse::empty(Verb::Update, table)
        }
    };
    let spellings = columns.iter().any(|column| !table.columns[*column].exact_number);
    [
        Some(inverse(Treatment::Followed, |change| &change.after)),
        spellings.then(|| inverse(Treatment::Stamped, |change| &change.before)),
    ]
}

fn verb(change: &Change) -> Verb {
    match (&change.before, &change.after) {
        (None, _) => Verb::Delete,
        (_, None) => Verb::Insert,
        _ => Verb::Update,
    }
}

fn render(changes: &[Change], wave: &order::Wave, counters: Option<&Counters>, shares: bool) -> Vec<Inverse> {
    let columns_of = |change: &Change| {
        let table = &change.table;
        let mut columns =
            if verb(change) == Verb::Update { change.changed() } else { (0..table.columns.len()).collect() };
        // Beside a shared counter, a stamp may by now be another transaction's.
        let counted = |column: &usize| counters.is_some_and(|counters| counters.moved.contains(column));
        columns.retain(|column| !table.columns[*column].generated && (!shares || counted(column)));
        columns
    };
    let mut all: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for change in wave.changes.iter().filter(|_| wave.tangled).map(|index| &changes[*index]) {
        all.entry((verb(change), &change.table.sql)).or_default().extend(columns_of(change));
    }
    // Deletes go first and inserts last, so that ranges are free before they are claimed.
    let mut groups: BTreeMap<(Verb, &str, Vec<usize>), Vec<&Change>> = BTreeMap::new();
    for change in wave.changes.iter().map(|index| &changes[*index]) {
        let columns = all
            .get(&(verb(change), &change.table.sql))
            .map_or_else(|| columns_of(change), |all| all.iter().copied().collect());
        if !columns.is_empty() {
            groups.entry((verb(change), &change.table.sql, columns)).or_default().push(change);
        }
    }
    let inverse = |((verb, _, columns), changes): ((Verb, &str, Vec<usize>), Vec<&Change>)| {
        let table = &*changes[0].table;
        let counted = |column: &usize| {
            verb == Verb::Update
                && counters.is_some_and(|counters| {
                    counters.table.name == table.name && counters.moved.contains(column)
                })
        };
        let stamped = |column: usize| match verb {
            Verb::Insert if !table.is_set(column, INSERT) => false,
            // An UPDATE's stamp too, which an INSERT trigger may fill in where it is missing.
            Verb::Insert => table.is_stamped(column, INSERT | UPDATE) || table.is_corrected(column),
            _ => table.is_stamped(column, UPDATE),
        };
        let field = |column: &usize| match (counted(column), stamped(*column)) {
            (true, _) => Field::of(&table.columns[*column], Treatment::Counted),
            (_, true) => Field::of(&table.columns[*column], Treatment::Stamped),
            _ => Field::of(&table.columns[*column], Treatment::Compared),
        };
        let values = |row: &Option<Row>| row.as_ref().map(|row| row.pick(&columns)).unwrap_or_default();
        let row = |change: &Change| InverseRow {
            key: change
                .after
                .iter()
                .chain(&change.before)
                .next()
                .map(|row| row.key(table))
                .unwrap_or_default(),
            restore: values(&change.before),
            expect: values(&change.after),
        };
        Inverse {
            fields: columns.iter().map(field).collect(),
            at_once: wave.tangled,

            rows: changes.into_iter().map(row).collect(),
            ..Inverse::empty(verb, table)
        }
    };
    let (mut inverses, mut afterwards) = (Vec::new(), Vec::new());
    // An empty inverse parts one circle's from the next one's.
    afterwards.extend(wave.tangled.then(|| Inverse::empty(Verb::Delete, &changes[wave.changes[0]].table)));
    for group in groups {
        let table = &*group.1[0].table;
        inverses.push(inverse(group));
        afterwards.extend(inverses.last().and_then(|insert| after_insert_triggers(table, insert)));
    }
    inverses.append(&mut afterwards);
    inverses
}

/// A trigger on INSERT would convert a value, or date a row, a second time. An UPDATE sets that right.
fn after_insert_triggers(table: &Table, insert: &Inverse) -> Option<Inverse> {
    let only_on_insert =
        |field: &Field| table.column(&field.name).is_some_and(|column| table.is_corrected(column));
    let places: Vec<_> = (0..insert.fields.len())
        .filter(|place| {
            insert.verb == Verb::Insert
                && !table.triggers.is_empty()
                && only_on_insert(&insert.fields[*place])
        })
        .collect();
    places.first()?;
    let row = |row: &InverseRow| {
        let values: Vec<_> = places.iter().map(|place| row.restore[*place].clone()).collect();
        InverseRow { key: row.key.clone(), restore: values.clone(), expect: values }
    };
    let fields = places.iter().map(|place| insert.fields[*place].clone()).collect();
    Some(Inverse {
        fields,
        rows: insert.rows.iter().map(row).collect(),
        ..Inverse::empty(Verb::Update, table)
    })
}

/// The declared counters that an UPDATE moves by an amount.
struct Counters {
    table: Arc<Table>,
    moved: Vec<usize>,
    usage: CounterUse,
}

impl Counters {
    fn of(site: &Site<'_>, statement: &Statement<'_>, changes: &[Change]) -> Option<Self> {
        let ([write], table) = (statement.writes, &changes.first()?.table) else { return None };
        let declared: Vec<_> =
            site.catalog.options.counters_of(table).filter_map(|name| table.column(name)).collect();
        declared.first()?;
        let is_counter = |name: &str| table.column(name).is_some_and(|column| declared.contains(&column));
        let usage = counter_use(&statement.plan.source, write, &is_counter);
        let counters = Self { table: table.clone(), moved: table.columns_named(&usage.moved), usage };
        let measurable = |change: &Change| {
            change.table.name == table.name
                && counters.moved.iter().all(|column| amount(site, change, *column).is_some())
        };
        changes.iter().all(measurable).then_some(counters)
    }

    /// Takes the shared locks, unless the statement turns out to need its rows to itself.
    fn lock(&self, site: &Site<'_>, changes: &[Change], locks: &mut Locks) -> bool {
        let table = &*self.table;
        let stamps = table.columns_named(&self.usage.stamps);
        let may_change = |column: &usize| {
            self.moved.contains(column) || stamps.contains(column) || table.is_stamped(*column, UPDATE)
        };
        let mut lock = |change: &Change| {
            let row = change.before.as_ref()?;
            let same_entries = change.after.as_ref()?.entries == row.entries;
            // A trigger might not let the amount be added back to another value.
            let plain = same_entries && change.resisted_by().is_none();
            (self.usage.may_share && plain && change.changed().iter().all(may_change)).then_some(())?;
            let key = locks.row(table, row, LockMode::Counting)?;
            for column in &self.moved {
                let (direction, mode) = match amount(site, change, *column)?.signum() {
                    1 => (Direction::Rising, LockMode::Rising),
                    -1 => (Direction::Falling, LockMode::Falling),
                    _ => return None,
                };
                let name = &table.columns[*column].name;
                let mut bounds =
                    self.usage.bounds.iter().filter(|bound| table.flavor.same_name(&bound.0, name));
                bounds.all(|bound| bound.1 == direction).then_some(())?;
                let label =
                    || format!("{name} of {}", locks::label(site.dialect(), table, row, table.key_columns()));
                locks.add(&table.label, mode, locks::key_in(key, xxh3_64(name.as_bytes())), label);
            }
            Some(())
        };
        changes.iter().all(|change| lock(change).is_some())
    }
}

fn amount(site: &Site<'_>, change: &Change, column: usize) -> Option<i128> {
    let value = |row: &'_ Option<Row>| -> Option<Value> { Some(row.as_ref()?.values[column].clone()) };
    let kind = &change.table.columns[column].kind;
    Some(undo::difference(site.dialect(), kind, &value(&change.after)?, &value(&change.before)?)?.units)
}
