//! Rewrites a statement so that each of its writes returns its rows' images.
//!
//! Each write becomes a WITH entry of ours, and the caller's RETURNING list is evaluated over that. Before
//! version 18, the old row is put aside in a setting by the very expression that reads it to compute the new
//! one, so it is right even when a concurrent update makes the server read the row again.

use std::sync::Arc;

use crate::{
    capture::Statement,
    dialect::{Dialect, Result, refusal},
    schema::Table,
    sql::{Flavor::Postgres, FromItem, Kind, Source, Span, Splice, Verb, Write, span},
};

const SYSTEM_COLUMNS: &[&str] = &["xmin", "xmax", "cmin", "cmax", "ctid", "tableoid"];

pub(super) struct Rewriter<'a> {
    pub statement: &'a Statement<'a>,
    pub tables: &'a [Arc<Table>],
    /// RETURNING can name the old row.
    pub has_old: bool,
}

impl Rewriter<'_> {
    /// For a lone write with no RETURNING: each row is an image before, one after, and the table's witness.
    pub fn returning_images(&self) -> Result<String> {
        let mut sql = Splice::new(self.source());
        sql.piece(self.statement.with.span);
        self.write(&mut sql, 0)?;
        sql.text(", ").text(&self.tables[0].witness_sql);
        Ok(sql.finish().unwrap_or_default())
    }

    /// The rows are the caller's, so the images go into a setting: for each write a line with its table's
    /// witness, and a line of `before:after` in hexadecimal. Only a writing entry is sure to be run.
    pub fn stashing_images(&self, undo_log: &str) -> Result<String> {
        let Statement { plan, with, writes, .. } = self.statement;
        let mut sql = self.with_list()?;
        sql.text(&format!(", rescind_stash AS (INSERT INTO {undo_log} (part) SELECT 0 WHERE set_config('rescind.images', concat(''"));
        for (index, table) in self.tables.iter().enumerate() {
            sql.text(", encode(").text(&table.witness_sql).text(&format!(
                ", 'hex'), chr(10), (SELECT string_agg(concat(encode(rescind_before, 'hex'), ':', encode(rescind_after, 'hex')), ' ') \
                 FROM rescind_{index}), chr(10)"
            ));
        }
        sql.text("), true) IS NULL) ");
        match writes.iter().position(|write| write.cte.is_none()) {
            Some(index) => self.project(&mut sql, index),
            None => drop(sql.piece(span(with.span.end, plan.source.unwrapped(plan.statement).end))),
        }
        Ok(sql.finish().unwrap_or_default())
    }

    fn source(&self) -> &Source {
        &self.statement.plan.source
    }

    fn with_list(&self) -> Result<Splice<'_>> {
        let Statement { with, writes, .. } = self.statement;
        let mut sql = Splice::new(self.source());
        sql.text(if with.recursive { "WITH RECURSIVE " } else { "WITH " });
        let entries = (0..with.ctes.len())
            .map(Some)
            .chain(writes.iter().map(|write| write.cte).filter(Option::is_none));
        for (place, cte) in entries.enumerate() {
            sql.text(if place > 0 { ", " } else { "" });
            let Some(index) = writes.iter().position(|write| write.cte == cte) else {
                sql.piece(with.ctes[place].whole);
                continue;
            };
            sql.text(&format!("rescind_{index} AS ("));
            self.write(&mut sql, index)?;
            sql.text(")");
            if cte.is_some() && writes[index].returning.is_some() {
                sql.text(",").piece(with.ctes[place].head).text("AS (");
                self.project(&mut sql, index);
                sql.text(")");
            }
        }
        Ok(sql)
    }

    fn write(&self, sql: &mut Splice<'_>, index: usize) -> Result<()> {
        let (write, table) = (&self.statement.writes[index], &*self.tables[index]);
        let alias = Postgres.quote(&write.target().alias);
        let image = |alias: &str| super::Postgres.image(table, alias);
        let if_any =
            |alias: &str| format!("CASE WHEN {alias}.tableoid IS NOT NULL THEN {} END", image(alias));
        let list = write.returning.unwrap_or_default();
        if self.source().is(list.start, "with") && !list.is_empty() {
            return Err(refusal("RETURNING WITH is not understood; write `old` and `new`"));
        }
        if write.returning.is_some() && write.tables.iter().any(|item| self.join(item).0.contains("FULL")) {
            return Err(refusal("RETURNING can't follow a FULL JOIN with USING; join with ON"));
        }
        sql.piece(if write.cte.is_some() { write.with.span } else { Span::default() });
        let stash =
            |setting: &str| format!("set_config('{setting}', encode({}, 'hex'), true)", image(&alias));
        let (before, after) = match write.verb {
            Verb::Merge if !self.has_old || write.returning.is_some() => {
                return Err(refusal(
                    "this MERGE shows its rows only as a statement of its own; take it out of the WITH list",
                ));
            }
            Verb::Update if !self.has_old => {
                let setting = format!("rescind.old{index}");
                self.stash_in_assignment(sql, write, table, &alias, &stash(&setting))?;
                (format!("decode(current_setting('{setting}'), 'hex')"), image(&alias))
            }
            Verb::Insert if write.is_upsert() && !self.has_old => {
                // The setting is cleared after each row, so an inserted row finds it empty.
                let (setting, filter) = (format!("rescind.met{index}"), write.filter);
                match filter.is_empty() {
                    true => sql.piece(write.body).text("WHERE CASE WHEN true"),
                    false => sql
                        .piece(span(write.body.start, filter.start))
                        .text("CASE WHEN (")
                        .piece(filter)
                        .text(")"),
                };
                sql.text(&format!(" THEN {} IS NOT NULL END", stash(&setting)));
                let taken =
                    format!("current_setting('{setting}', true) || set_config('{setting}', '', true)");
                (format!("decode(nullif({taken}, ''), 'hex')"), image(&alias))
            }
            verb => {
                sql.piece(write.body);
                match verb {
                    Verb::Insert if !write.is_upsert() => ("NULL::bytea".into(), image(&alias)),
                    Verb::Delete => (image(&alias), "NULL::bytea".into()),
                    Verb::Update => (image("rescind_old"), image(&alias)),
                    _ => (if_any("rescind_old"), if_any("rescind_new")),
                }
            }
        };
        sql.text(if self.has_old {
            " RETURNING WITH (OLD AS rescind_old, NEW AS rescind_new) "
        } else {
            " RETURNING "
        });
        sql.text(&before).text(" AS rescind_before, ").text(&after).text(" AS rescind_after");
        for (place, alias) in self.carried(index).iter().enumerate() {
            sql.text(&format!(", {alias}.*::record AS rescind_row{place}"));
        }
        for column in SYSTEM_COLUMNS
            .iter()
            .filter(|column| list.all().any(|at| self.source().token(at).eq_ignore_ascii_case(column)))
        {
            sql.text(&format!(", {alias}.{column}"));
        }
        for version in ["old", "new"]
            .into_iter()
            .filter(|version| list.all().any(|at| self.names_version(write, at, version)))
        {
            sql.text(&format!(", rescind_{version}.*::record AS rescind_{version}_row"));
        }
        Ok(())
    }

    fn stash_in_assignment(
        &self,
        sql: &mut Splice<'_>,
        write: &Write,
        table: &Table,
        alias: &str,
        stash: &str,
    ) -> Result<()> {
        let (source, body) = (self.source(), write.body);
        let own = write
            .assignments
            .iter()
            .find(|one| one.simple && !source.is(source.unwrapped(one.value).start, "default"));
        if let Some(own) = own {
            // An untyped constant takes its type from the CASE's other arm.
            let value = source.unwrapped(own.value);
            let untyped = value.len() == 1
                && (matches!(source.kind(value.start), Kind::Text) || source.is(value.start, "null"));
            let never = if untyped {
                format!("{alias}.{}", Postgres.quote(&own.columns[0].column))
            } else {
                "NULL".into()
            };
            sql.piece(span(body.start, own.value.start))
                .text(&format!("CASE WHEN {stash} IS NULL THEN {never} ELSE ("));
            sql.piece(own.value).text(") END").piece(span(own.value.end, body.end));
            return Ok(());
        }
        let assigned: Vec<_> =
            write.assignments.iter().flat_map(|one| &one.columns).map(|one| &one.column).collect();
        let spare = table
            .columns
            .iter()
            .rfind(|column| !column.generated && !column.identity && !assigned.contains(&&column.name));
        let (Some(spare), Some(last)) = (spare, write.assignments.last()) else {
            return Err(refusal("before PostgreSQL 18, it must set one column as `column = value`"));
        };
        let same = format!(", {0} = CASE WHEN {stash} IS NULL THEN NULL ELSE {alias}.{0} END", spare.sql);
        sql.piece(span(body.start, last.whole.end)).text(&same).piece(span(last.whole.end, body.end));
        Ok(())
    }

    fn names_version(&self, write: &Write, at: usize, version: &str) -> bool {
        self.has_old
            && self.source().is(at, version)
            && self.source().is(at + 1, ".")
            && write.tables.iter().all(|item| item.alias != version)
            && !write.returning.unwrap_or_default().all().any(|at| {
                self.source().is(at, version)
                    && !self.source().is(at + 1, ".")
                    && self.source().name(at - 1).is_some()
                    && !self.source().is(at - 1, "returning")
            })
    }

    /// The aliases of the tables whose rows the caller's RETURNING list may read.
    fn carried(&self, index: usize) -> Vec<String> {
        let (source, write, table) = (self.source(), &self.statement.writes[index], &self.tables[index]);
        let Some(list) = write.returning else { return Vec::new() };
        let is_foreign = |at: usize| {
            let own = |name: String| name == write.target().alias || table.column(&name).is_some();
            !source.is_any(at - 1, &[".", "::"])
                && (source.is(at, "*") || source.name(at).is_some_and(|name| !own(name)))
        };
        let count = if list.all().any(is_foreign) { write.tables.len() } else { 1 };
        write.tables[..count].iter().map(|item| Postgres.quote(&item.alias)).collect()
    }

    /// The caller's RETURNING list, over the rows that our entry returns.
    fn project(&self, sql: &mut Splice<'_>, index: usize) {
        let (source, write, carried) = (self.source(), &self.statement.writes[index], self.carried(index));
        sql.text("SELECT ");
        for (place, item) in source.split(write.returning.unwrap_or_default(), ",").into_iter().enumerate() {
            sql.text(if place > 0 { ", " } else { "" });
            if source.text(item) == "*" {
                sql.text(&format!(
                    "{}.*{}",
                    carried[0],
                    if carried.len() > 1 { ", (rescind_joined).*" } else { "" }
                ));
                continue;
            }
            let mut start = item.start;
            for at in item.all().filter(|at| source.is(at + 1, ".")) {
                let names_target = |at| source.name(at).is_some_and(|name| name == write.target().alias);
                let system = names_target(at)
                    && SYSTEM_COLUMNS.iter().any(|column| source.token(at + 2).eq_ignore_ascii_case(column));
                if let Some(version) =
                    ["old", "new"].into_iter().find(|version| self.names_version(write, at, version))
                {
                    sql.piece(span(std::mem::replace(&mut start, at + 1), at))
                        .text(&format!("(rescind_{version}_row)"));
                } else if system || (names_target(at + 2) && source.is(at + 3, ".")) {
                    sql.piece(span(std::mem::replace(&mut start, at + 2), at));
                }
            }
            sql.piece(span(start, item.end));
        }
        let row = |(place, alias): (usize, &String)| {
            let (join, using) = if place > 1 { self.join(&write.tables[place]) } else { (",".into(), "") };
            format!("{join} LATERAL (SELECT (rescind_row{place}).*) AS {alias} {using}")
        };
        let rows: Vec<_> = carried.iter().enumerate().map(row).collect();
        sql.text(&format!(" FROM rescind_{index}{}", rows.concat()));
        if let Some(joined) = rows.get(1..).unwrap_or_default().concat().strip_prefix(',') {
            sql.text(&format!(", LATERAL (SELECT rescind_joined FROM (SELECT * FROM {joined}) AS rescind_joined) AS rescind_all"));
        }
    }

    /// What goes before and after one row of this item, to join it to those before so that USING merges the same columns.
    fn join(&self, item: &FromItem) -> (String, &str) {
        let (source, end) = (self.source(), item.span.end);
        let words = ["lateral", "only", "join", "outer", "inner", "left", "right", "full", "natural"];
        let before = span(
            (0..item.span.start).rev().find(|at| !source.is_any(*at, &words)).map_or(0, |at| at + 1),
            item.span.start,
        );
        let (joins, natural) = (source.has(before, &["join"]), source.has(before, &["natural"]));
        let using = match source.next(end + 1) {
            _ if !joins || !source.is(end, "using") => "",
            close => source.text(span(end, if source.is(close, "as") { close + 2 } else { close })),
        };
        let side = ["RIGHT", "FULL"].into_iter().find(|side| source.has(before, &[side])).unwrap_or("LEFT");
        let join = match (joins, natural) {
            (false, _) => ",".into(),
            (_, true) => format!(" NATURAL {side} JOIN"),
            _ if using.is_empty() => " CROSS JOIN".into(),
            _ => format!(" {side} JOIN"),
        };
        (join, using)
    }
}
