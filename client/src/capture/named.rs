//! The rows that a filter names by the whole of a unique index.

use super::{Cell, Row, predict};
use crate::{
    dialect::{Form, Query, Result},
    schema::{Entry, Site, Table},
    sql::{FromItem, Over, Pin, Source, Splice, Subject},
};

/// What a pinned value is for.
#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Column(usize),
    /// One of the index's expressions.
    Term(usize),
}

/// Each combination of some pins' values.
pub(crate) struct Named<'a> {
    table: &'a Table,
    item: &'a FromItem,
    /// Among the table's entries.
    pub index: usize,
    /// Each with the places of the subjects that count.
    pins: Vec<(&'a Pin, Vec<usize>)>,
    slots: Vec<Slot>,
}

impl<'a> Named<'a> {
    /// Under the key if they can be, and else under the plainest index.
    pub fn of(pins: &'a [Pin], item: &'a FromItem, table: &'a Table) -> Option<Self> {
        let unique = |plain: bool| {
            (0..table.entries.len())
                .filter(move |at| table.entries[*at].is_unique() && table.entries[*at].plain == plain)
        };
        pins.first()?;
        let mut indexes = table.key.into_iter().chain(unique(true)).chain(unique(false));
        indexes.find_map(|index| Self::under(pins, item, table, index))
    }

    fn under(pins: &'a [Pin], item: &'a FromItem, table: &'a Table, index: usize) -> Option<Self> {
        let (entry, mut named) =
            (&table.entries[index], Self { table, item, index, pins: Vec::new(), slots: Vec::new() });
        let read = table.with_inputs(entry.columns.iter().copied());
        let slot = |subject: &Subject| match subject {
            Subject::Column(one) => {
                let own = one.table.iter().all(|name| table.flavor.same_name(name, &item.alias));
                table.column(&one.column).filter(|at| own && read.contains(at)).map(Slot::Column)
            }
            Subject::Expression(gist) => {
                entry.index.terms.iter().position(|term| term.gist.as_ref() == Some(gist)).map(Slot::Term)
            }
        };
        for pin in pins {
            let mut places = Vec::new();
            for (place, subject) in pin.subjects.iter().enumerate() {
                if let Some(slot) = slot(subject).filter(|slot| !named.slots.contains(slot)) {
                    named.slots.push(slot);
                    places.push(place);
                }
            }
            named.pins.extend((!places.is_empty()).then_some((pin, places)));
        }
        named.pins.first()?;
        let known = named.known();
        let mut terms = entry.index.terms.iter().enumerate();
        terms
            .all(|(at, term)| {
                named.slots.contains(&Slot::Term(at)) || term.columns.iter().all(|at| known.contains(at))
            })
            .then_some(named)
    }

    fn entry(&self) -> &'a Entry {
        &self.table.entries[self.index]
    }

    pub fn columns(&self) -> Vec<usize> {
        self.slots
            .iter()
            .filter_map(|slot| if let Slot::Column(at) = slot { Some(*at) } else { None })
            .collect()
    }

    fn known(&self) -> Vec<usize> {
        let columns = self.columns();
        [self.table.derivable(&columns), columns].concat()
    }

    /// How many rows it names, if they are listed.
    pub fn count(&self) -> Option<usize> {
        self.pins.iter().try_fold(1_usize, |count, (pin, _)| {
            count.checked_mul(pin.rows.len()).filter(|_| pin.over == Over::Nothing)
        })
    }

    /// Whether the filter can match only this many rows.
    pub fn at_most(&self, rows: usize) -> bool {
        self.entry().plain && self.count() == Some(rows) && self.pins.iter().all(|(pin, _)| !pin.nullable)
    }

    /// Whether it pins an expression, whose columns stay unknown.
    pub fn by_expression(&self) -> bool {
        self.slots.iter().any(|slot| matches!(slot, Slot::Term(_)))
    }

    /// A query for the named rows that exist, up to the end of its filter.
    pub fn select(&self, source: &Source, list: &str) -> Option<String> {
        let mut sql = Splice::new(source);
        sql.text("SELECT ").text(list).text(" FROM").piece(self.item.span).text("WHERE");
        for (pin, _) in &self.pins {
            sql.spend_until(pin.term.start).text("AND (").piece(pin.term).text(") AND");
        }
        if let Some(predicate) = &self.entry().index.predicate {
            sql.text(" (").text(predicate).text(") AND");
        }
        sql.spend_rest();
        sql.finish()
    }

    /// The rows, with only the pinned columns and the index's entry.
    pub async fn evaluate(&self, site: &mut Site<'_>, source: &Source) -> Result<Vec<Row>> {
        let table = self.table;
        let values =
            table.columns.iter().map(|column| column.read.replace('\0', &format!("t.{}", column.sql)));
        let entries = (0..table.entries.len())
            .map(|at| if at == self.index { self.entry_sql() } else { "NULL".into() });
        let names: Vec<_> = (0..self.slots.len()).map(|place| format!("c{place}")).collect();
        let mut sql = Splice::new(source);
        sql.text("WITH rescind_source (").text(&names.join(", ")).text(") AS (");
        self.write_values(source, &mut sql);
        sql.text(") SELECT ").text(&values.chain(entries).collect::<Vec<_>>().join(", "));
        let value = |column: usize| self.slots.iter().position(|slot| *slot == Slot::Column(column));
        let term = |(place, slot): (usize, &Slot)| match slot {
            Slot::Term(at) => Some((format!("c{place}"), format!("rescind_term{at}"))),
            Slot::Column(_) => None,
        };
        let terms: Vec<_> = self.slots.iter().enumerate().filter_map(term).collect();
        let value = |column| value(column).map(|place| format!("c{place}"));
        sql.text(&predict::from_source(table, &value, &table.derivable(&self.columns()), &terms));
        sql.text(" WHERE").spend_rest();
        let Some(sql) = sql.finish() else { return Ok(Vec::new()) };
        let rows = site.wire.rows(Query { limits: site.limits, ..Query::new(Form::Borrowed, sql) }).await?;
        rows.into_iter().map(|cells| Row::new(table, cells)).collect()
    }

    /// A predicate that the filter leaves open is taken to hold.
    fn entry_sql(&self) -> String {
        let (entry, known) = (self.entry(), self.known());
        let mut sql = entry.sql_for("t");
        let open =
            |predicate: &&String| self.table.columns_in(predicate).iter().any(|at| !known.contains(at));
        if let Some(predicate) = entry.index.predicate.as_ref().filter(open) {
            sql = sql.replacen(predicate, "1 = 1", 1);
        }
        let terms = entry.index.terms.iter().enumerate();
        let mut given: Vec<_> = terms.filter(|(at, _)| self.slots.contains(&Slot::Term(*at))).collect();
        // One expression may hold another.
        given.sort_by_key(|(_, term)| std::cmp::Reverse(term.sql.len()));
        given.iter().fold(sql, |sql, (at, term)| sql.replace(&term.sql, &format!("(rescind_term{at})")))
    }

    /// A join of the pins, since MySQL can't repeat a placeholder.
    fn write_values(&self, source: &Source, sql: &mut Splice<'_>) {
        let (table, mut slots) = (self.table, &self.slots[..]);
        for (index, (pin, places)) in self.pins.iter().enumerate() {
            let own = slots.split_off(..places.len()).unwrap_or_default();
            let column =
                |slot: &Slot| if let Slot::Column(at) = slot { Some(&table.columns[*at]) } else { None };
            let casts: Vec<_> = own.iter().map(|slot| column(slot).map_or("", |one| &one.cast)).collect();
            let cells = |row: &Vec<_>| places.iter().map(|place| Cell::Written(row[*place])).collect();
            let rows: Vec<Vec<_>> = pin.rows.iter().map(cells).collect();
            sql.text(if index == 0 { "SELECT * FROM (" } else { ", (" });
            // An expression has no declared type to cast to, so a query with no rows lends it one.
            let lends = own.iter().any(|slot| column(slot).is_none());
            if lends {
                let typed = own.iter().map(|slot| match slot {
                    Slot::Column(at) => table.columns[*at].sql.as_str(),
                    Slot::Term(at) => &self.entry().index.terms[*at].sql,
                });
                let typed = typed.collect::<Vec<_>>().join(", ");
                sql.text(&format!("SELECT {typed} FROM {} WHERE 1 = 0 UNION ALL ", table.sql));
            }
            let spend = |sql: &mut Splice<'_>, until: usize| {
                _ = sql.text(" FROM (SELECT").spend_until(until).text("AS spent) AS rescind_spent,")
            };
            match pin.over {
                Over::Nothing => predict::write_rows(sql, table.flavor, &casts, &rows, lends),
                Over::Array => _ = sql.text("SELECT unnest(").piece(pin.rows[0][0]).text(")"),
                Over::Query => {
                    spend(sql.text("SELECT rescind_list.*"), pin.rows[0][0].start);
                    sql.text("(").piece(pin.rows[0][0]).text(") AS rescind_list");
                }
                Over::Item(item) => {
                    let cells: Vec<_> = places
                        .iter()
                        .map(|place| format!("{} AS at{place}", source.text(pin.rows[0][*place])))
                        .collect();
                    spend(sql.text("SELECT ").text(&cells.join(", ")), item.start);
                    sql.piece(item);
                }
            }
            sql.text(&format!(") AS term{index}"));
        }
    }
}
