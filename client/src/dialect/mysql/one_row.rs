//! A write to one row, in two round trips: the statement itself puts the old row aside in a variable, and one
//! query then reads that and the new row.

use std::sync::Arc;

use super::witness::error_number;
use crate::{
    capture::{Cell, Change, Company, Lookup, Named, Prediction, Row, Statement, Target},
    dialect::{Dialect, Form, Query, Reply, Result, Value},
    schema::{INSERT, Site, Table},
    sql::{Depends, Flavor::MySql, Rows, Splice, Verb, span},
};

/// The errors that putting a row aside may cause: a name that is ambiguous, a value that a strict mode will
/// not convert, a row that is too long, and a column that is set twice.
const STASH_ERRORS: &[u16] = &[1052, 1292, 1300, 1301, 1366, 1977, 3854, 4078];

/// How to find the row after the statement.
enum Finder {
    /// A query with the caller's arguments.
    Written(String),
    /// By the value that the server reports for this auto-increment column.
    Reported(usize),
}

pub(super) struct OneRow<'a> {
    table: &'a Arc<Table>,
    verb: Verb,
    /// It may update a row, and then puts that aside.
    updates: bool,
    sql: String,
    finder: Finder,
}

impl<'a> OneRow<'a> {
    /// `None` unless it is the first run of a write that can change only one row.
    pub fn of(statement: &Statement<'_>, target: &'a Target<'_>) -> Option<Self> {
        let (source, write) = (&statement.plan.source, &statement.writes[0]);
        let Target { table, effect, item } = target;
        let plain = !write.skips && !write.replaces && write.returning.is_none() && write.tables.len() == 1;
        let stays = !effect.touches(table.key_columns()) && !effect.cascades(table);
        // Only a locking read can be told not to wait.
        let alone = statement.hints.company == Company::Alone;
        (statement.hints.doubts == 0 && alone && plain && stays).then_some(())?;
        let alias = MySql.quote(&item.alias);
        let list = format!("{}, @rescind_old", super::MySql.image(table, &alias));
        let finder = match (write.verb, &write.rows) {
            (Verb::Update, _) => {
                let named = Named::of(&write.pins, item, table)?;
                (named.at_most(1) && !effect.touches(&table.entries[named.index].columns)).then_some(())?;
                Finder::Written(named.select(source, &list)? + "FOR UPDATE")
            }
            (_, Rows::Values(rows)) if rows.len() == 1 => inserted(statement, table, &list)?,
            _ => return None,
        };
        let updates = !write.assignments.is_empty();
        let sql = if updates { stashing(statement, target, &alias)? } else { source.original().into() };
        Some(Self { table, verb: write.verb, updates, sql, finder })
    }

    /// `None` if it did other than was foreseen.
    pub async fn capture(mut self, site: &mut Site<'_>) -> Result<Option<Vec<Change>>> {
        let table = self.table;
        let reply = match site.wire.run(Query::new(Form::Answer, std::mem::take(&mut self.sql))).await {
            Err(error) if self.updates && error_number(&error).is_some_and(|n| STASH_ERRORS.contains(&n)) => {
                return Ok(None);
            }
            reply => reply?,
        };
        if self.verb == Verb::Update && reply.affected != 1 {
            return Ok((reply.affected == 0).then(Vec::new));
        }
        let (stash, mut found) = self.read_back(site, &reply).await?;
        if !self.updates || stash.is_null() {
            let inserted = self.verb == Verb::Insert && reply.affected == 1 && found.len() == 1;
            return Ok(inserted.then(|| vec![Change::new(table, None, found.pop())]));
        }
        let Some(before) = unpack(table, &stash) else { return Ok(None) };
        let key = before.key(table);
        found.retain(|row| row.key(table) == key);
        if found.is_empty() {
            // An upsert may have met it under another index.
            found = Lookup::by_key(table).read(site, &[key]).await?;
        }
        Ok(found.pop().map(|after| vec![Change::new(table, Some(before), Some(after))]))
    }

    /// The row that was put aside, and those that the finder finds.
    async fn read_back(&self, site: &mut Site<'_>, reply: &Reply) -> Result<(Value, Vec<Row>)> {
        let table = &**self.table;
        let query = match &self.finder {
            Finder::Written(sql) => Some(Query::new(Form::Borrowed, sql)),
            Finder::Reported(_) if reply.generated == 0 => None,
            Finder::Reported(column) => {
                let image = site.dialect().image(table, "t");
                let mut query =
                    Query::own(format!("SELECT {image}, @rescind_old FROM {} AS t WHERE ", table.sql), []);
                let key = vec![Value::Bytes(reply.generated.to_string().into())];
                Lookup::by(table, &[*column]).matches(site.dialect(), "t.", &[key], &mut query);
                query.push(" FOR UPDATE");
                Some(query)
            }
        };
        let (mut stash, mut found) = (Value::Null, Vec::new());
        if let Some(query) = query {
            for mut cells in site.wire.rows(Query { limits: site.limits, ..query }).await? {
                stash = cells.pop().unwrap_or_default();
                found.push(Row::new(table, cells)?);
            }
        }
        if found.is_empty() && self.updates {
            stash = site.wire.script("SELECT @rescind_old").await?.concat().pop().unwrap_or_default();
        }
        Ok((stash, found))
    }
}

fn inserted(statement: &Statement<'_>, table: &Table, list: &str) -> Option<Finder> {
    let (source, write) = (&statement.plan.source, &statement.writes[0]);
    if let Some(column) = table.columns.iter().position(|column| column.auto_increment) {
        // The server reports a given value as well, unless the statement has it report another.
        let rows_end = write.assignments.first().map_or(write.body.end, |one| one.whole.start);
        let reports_other = source.has(span(write.body.start, rows_end), &["last_insert_id"]);
        return (!reports_other).then_some(Finder::Reported(column));
    }
    let key = table.key_columns();
    let given = Prediction::of_insert(source, write, table, &|at| key.contains(&at), Depends::Nothing);
    (given.columns.len() == key.len() && key.iter().all(|at| !table.is_set(*at, INSERT))).then_some(())?;
    let mut sql = Splice::new(source);
    sql.text(&format!("SELECT {list} FROM {}{} WHERE", table.sql, table.key_hint));
    for (at, cell) in given.columns.iter().zip(&given.rows[0]) {
        let (column, Cell::Written(value)) = (&table.columns[*at], cell) else { return None };
        // A cast may round a number otherwise than the INSERT did, and so find another row.
        let (open, close) =
            column.cast.split_once('\0').filter(|_| !column.exact_number).unwrap_or(("(", ")"));
        sql.spend_until(value.start).text(&format!("AND {} = {open}", column.sql));
        sql.piece(*value).text(close).text(" AND");
    }
    sql.spend_rest().text("FOR UPDATE");
    sql.finish().map(Finder::Written)
}

/// The statement with one more assignment in front, which puts the row aside and sets a column to itself.
fn stashing(statement: &Statement<'_>, target: &Target<'_>, alias: &str) -> Option<String> {
    let (plan, table) = (statement.plan, &*target.table);
    // A value of another type might not come through an expression as it was.
    let unharmed = |at: &usize| {
        let column = &table.columns[*at];
        let spoils_values = column.blob && statement.writes[0].is_upsert();
        let exact = column.exact_number || (column.kind.starts_with("text") && !spoils_values);
        exact && !column.generated && !column.auto_increment && !table.key_columns().contains(at)
    };
    let spare = target.effect.columns.iter().copied().chain(0..table.columns.len()).find(unharmed)?;
    let spare = format!("{alias}.{}", table.columns[spare].sql);
    let values =
        table.columns.iter().map(|column| column.read.replace('\0', &format!("{alias}.{}", column.sql)));
    let entries = table.entries.iter().map(|entry| format!("CAST({} AS BINARY)", entry.sql_for(alias)));
    // Unlike CONCAT_WS and IFNULL, these let nothing that is too long pass for NULL.
    let cells: Vec<_> =
        values.chain(entries).map(|cell| format!("IF({cell} IS NULL, '-', HEX({cell}))")).collect();
    let stash = format!("@rescind_old := IFNULL(CONCAT({}), '!')", cells.join(", ',', "));
    let (first, mut sql) = (statement.writes[0].assignments.first()?.whole.start, Splice::new(&plan.source));
    sql.piece(span(plan.statement.start, first));
    // The column's value must depend on it, or the optimizer would leave it out.
    sql.text(&format!("{spare} = IF(LENGTH({stash}) > 0, {spare}, NULL),"));
    sql.piece(span(first, plan.statement.end));
    sql.finish()
}

fn unpack(table: &Table, stash: &Value) -> Option<Row> {
    let cell =
        |hex: &[u8]| if hex == b"-" { Some(Value::Null) } else { hex::decode(hex).ok().map(Value::Bytes) };
    Row::new(table, stash.bytes().split(|byte| *byte == b',').map(cell).collect::<Option<_>>()?).ok()
}
