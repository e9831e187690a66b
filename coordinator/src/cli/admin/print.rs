//! The API's answers as tables for people. Every piece of outside text passes through [`plain`].

use std::{
    fmt::Display,
    io::{self, Write},
    time::{Duration, UNIX_EPOCH},
};

use serde::Serialize;
use tabwriter::TabWriter;

use crate::admin::model::*;

/// Spells out whatever would steer a terminal, break a row, or hide or reorder the text around it.
pub fn plain(text: &str) -> String {
    escape(text, |c| c.escape_default().to_string())
}

/// JSON escapes ASCII's control characters by itself, but not the others.
pub fn json(value: &impl Serialize) -> serde_json::Result<String> {
    Ok(escape(&serde_json::to_string(value)?, |c| format!("\\u{:04x}", u32::from(c))))
}

fn escape(text: &str, spell: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                safe += &spell(c)
            }
            _ if c.is_control() => safe += &spell(c),
            _ => safe.push(c),
        }
    }
    safe
}

/// Lines of aligned cells. A blank line starts a new set of columns.
#[derive(Default)]
pub struct Sheet(String);

impl Sheet {
    pub fn row(&mut self, cells: &[&dyn Display]) {
        let cells: Vec<_> = cells.iter().map(|cell| plain(&cell.to_string())).collect();
        self.0 += cells.join("\t").trim_end_matches('\t');
        self.0.push('\n');
    }

    fn gap(&mut self) {
        if !self.0.is_empty() {
            self.0.push('\n');
        }
    }

    fn paragraph(&mut self, text: impl Display) {
        self.gap();
        self.row(&[&text]);
    }

    /// Leaves out a table with no rows.
    fn table<T>(&mut self, titles: &str, items: &[T], mut row: impl FnMut(&mut Self, &T)) {
        if !items.is_empty() {
            self.gap();
            self.0 += &(titles.replace('|', "\t") + "\n");
            items.iter().for_each(|item| row(self, item));
        }
    }

    fn footer<T>(&mut self, page: &Page<T>, what: &str) {
        match (page.items.len(), page.total) {
            (_, 0) => self.paragraph(format!("No {what}.")),
            (shown, total) if shown < total => {
                self.paragraph(format!("{shown} of {total} {what}; --offset and --limit show others."));
            }
            _ => {}
        }
    }

    pub fn write(&self, to: impl Write) -> io::Result<()> {
        let mut aligned = TabWriter::new(to);
        aligned.write_all(self.0.as_bytes())?;
        aligned.flush()
    }
}

fn span(ms: u64) -> String {
    let unit = match ms {
        0..10_000 => 1,
        10_000..3_600_000 => 1000,
        _ => 60_000,
    };
    humantime::format_duration(Duration::from_millis(ms / unit * unit)).to_string()
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn list<T>(items: &[T], spell: impl Fn(&T) -> String) -> String {
    or_dash((!items.is_empty()).then(|| items.iter().map(spell).collect::<Vec<_>>().join(", ")))
}

fn row_name(row: &Row) -> String {
    let key = row.label.clone().or(row.key.as_ref().map(|key| format!("#{key}")));
    format!("{} {}", row.table, key.as_deref().unwrap_or("(key hidden)"))
}

fn party(party: &Party) -> String {
    party.xid.as_ref().map_or("a write outside any transaction".into(), |xid| format!("{} {xid}", party.name))
}

pub fn transactions(sheet: &mut Sheet, page: &Page<Summary>) {
    sheet.table("ID|NAME|STATE|SERVICE|DATABASES|LOCKS|AGE|CAUSE", &page.items, |sheet, t| {
        let databases = list(&t.databases, |database| database.label.clone());
        let cause = word(t.cause.as_ref().map(|cause| &cause.kind));
        sheet.row(&[
            &t.xid,
            &t.name,
            &word(t.state),
            &t.service,
            &databases,
            &t.locks,
            &span(t.age_ms),
            &cause,
        ]);
    });
    sheet.footer(page, "transactions");
}

pub fn transaction(sheet: &mut Sheet, transaction: &Transaction) {
    let summary = &transaction.summary;
    let facts = [
        ("Id", Some(summary.xid.clone())),
        ("Name", Some(summary.name.clone())),
        ("State", Some(word(summary.state))),
        ("Service", Some(summary.service.clone())),
        ("Began", Some(format!("{} ago", span(summary.age_ms)))),
        ("Deadline", transaction.deadline_in_ms.map(|ms| format!("in {}", span(ms)))),
        ("Trace", transaction.trace_id.clone()),
        ("Cause", summary.cause.as_ref().map(|cause| word(&cause.kind))),
        ("Detail", summary.cause.as_ref().map(|cause| cause.detail.clone())),
        ("Locks", Some(summary.locks.to_string())),
    ];
    for (name, value) in facts {
        if let Some(value) = value.filter(|value| !value.is_empty()) {
            sheet.row(&[&name, &value]);
        }
    }
    sheet.table("AT|STEP|DETAIL", &transaction.timeline, |sheet, event| {
        sheet.row(&[&format!("+{}", span(event.after_ms)), &word(event.kind), &event.detail]);
    });
    sheet.table("DATABASE|STATE|FAILED ATTEMPTS|NEXT RETRY|LAST ERROR", &transaction.parts, |sheet, part| {
        let error = or_dash(part.stop_reason.as_ref().or(part.last_error.as_ref()));
        let retry = or_dash(part.next_retry_in_ms.map(span));
        sheet.row(&[&part.database.label, &word(part.state), &part.attempts, &retry, &error]);
    });
    for (title, waits) in [("IT BLOCKS", &transaction.blocks), ("IT WAITS FOR", &transaction.waits_for)] {
        sheet.table(&format!("{title}|ROW|WAITED"), waits, |sheet, wait| {
            sheet.row(&[&party(&wait.other), &row_name(&wait.row), &span(wait.waited_ms)]);
        });
    }
    held(sheet, &transaction.held);
    entries(sheet, &transaction.audit);
}

pub fn undo(sheet: &mut Sheet, undo: &Undo) {
    let Undo { database, total, conflicts, fingerprint, .. } = undo;
    if let Some(error) = &undo.error {
        return sheet.paragraph(format!("{}: {error}", database.label));
    }
    sheet.paragraph(format!(
        "{}: {total} to undo, {conflicts} in conflict (fingerprint {fingerprint})",
        database.label
    ));
    for inverse in &undo.statements {
        let verdict =
            inverse.conflict.as_ref().map_or("can be undone".into(), |why| format!("CONFLICT: {why}"));
        sheet.paragraph(format!("{} {}: {verdict}", inverse.table, inverse.key));
        sheet.row(&[&inverse.sql]);
        sheet.table("COLUMN|BEFORE|AFTER|NOW", &inverse.columns, |sheet, column| {
            let version = |value: &Option<String>, exists: bool| match (exists, value) {
                (false, _) => "(no row)".to_owned(),
                (true, None) => "(null)".to_owned(),
                (true, Some(text)) => text.clone(),
            };
            sheet.row(&[
                &column.name,
                &version(&column.before, inverse.existed_before),
                &version(&column.after, inverse.existed_after),
                &version(&column.current, inverse.exists_now),
                &if column.conflicts { "<- conflicts" } else { "" },
            ]);
        });
    }
    let hidden = total.saturating_sub(undo.statements.len() as u64);
    if hidden > 0 {
        sheet.paragraph(format!("{hidden} more are not shown. Those in conflict come first."));
    }
}

fn held(sheet: &mut Sheet, locks: &[Lock]) {
    sheet.table("LOCKED ROW|DATABASE|HELD BY|QUEUE", locks, |sheet, lock| {
        let claims =
            |claims| list(claims, |claim: &Claim| format!("{} ({})", party(&claim.party), claim.mode));
        sheet.row(&[
            &row_name(&lock.row),
            &lock.row.database.label,
            &claims(&lock.holders),
            &claims(&lock.queue),
        ]);
    });
}

pub fn locks(sheet: &mut Sheet, locks: &Locks) {
    held(sheet, &locks.page.items);
    sheet.footer(&locks.page, "locks");
    sheet.table("MOST CONTENDED|DATABASE|WAITS", &locks.contended, |sheet, hot| {
        sheet.row(&[&row_name(&hot.row), &hot.row.database.label, &hot.waits]);
    });
}

pub fn cluster(sheet: &mut Sheet, cluster: &Cluster) {
    sheet.paragraph(match cluster.leader {
        Some(leader) => format!("Cluster {}, led by node {leader}", or_dash(cluster.id.as_ref())),
        None => format!("No quorum: node {} reaches no leader", cluster.answered_by),
    });
    sheet.table("NODE|ADDRESS|ROLE|LAG", &cluster.nodes, |sheet, node| {
        let role = if node.reachable == Some(false) { "unreachable".into() } else { word(node.role) };
        sheet.row(&[&node.id, &node.address, &role, &or_dash(node.lag)]);
    });
}

pub fn overview(sheet: &mut Sheet, overview: &Overview) {
    let Counts { open, rolling_back, stopped, in_doubt, locks, waiters } = overview.counts;
    sheet.paragraph(format!(
        "Open: {open}   Rolling back: {rolling_back}   Stopped: {stopped}   In doubt: {in_doubt}   \
         Locks: {locks}   Waiting: {waiters}"
    ));
    sheet.table("PROBLEM|ID|NAME|LOCKS|BLOCKS|AGE|WHY", &overview.attention.items, |sheet, concern| {
        let t = &concern.transaction;
        sheet.row(&[
            &word(concern.kind),
            &t.xid,
            &t.name,
            &t.locks,
            &t.blocking,
            &span(t.age_ms),
            &concern.detail,
        ]);
    });
    match overview.attention.total - overview.attention.items.len() {
        _ if overview.attention.total == 0 => sheet.paragraph("Nothing is stuck."),
        0 => {}
        more => sheet.paragraph(format!("{more} more need attention.")),
    }
}

pub fn databases(sheet: &mut Sheet, page: &Page<Database>) {
    sheet.table("DATABASE|ID|SERVICES|TRANSACTIONS|LOCKS|WARNING", &page.items, |sheet, database| {
        let services = list(&database.services, |service| format!("{} x{}", service.name, service.instances));
        let warning = if !database.is_served() {
            "no service can run its rollbacks"
        } else if database.unsettled {
            "takes no writes until its undo records are settled"
        } else {
            ""
        };
        let DatabaseName { id, label } = &database.name;
        sheet.row(&[label, id, &services, &database.transactions, &database.locks, &warning]);
    });
    sheet.footer(page, "databases");
}

fn entries(sheet: &mut Sheet, entries: &[AuditEntry]) {
    sheet.table("WHEN|ACTION|ON|BY|REASON", entries, |sheet, entry| {
        let when = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(entry.at_unix_ms));
        let on = format!("{} {}", entry.xid.as_deref().unwrap_or_default(), entry.subject);
        sheet.row(&[&when, &word(&entry.action), &on.trim(), &entry.by, &entry.reason]);
    });
}

pub fn audit(sheet: &mut Sheet, page: &Page<AuditEntry>) {
    entries(sheet, &page.items);
    sheet.footer(page, "admin actions");
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\tb\r\n\u{9b}\u{202e}é";

    #[test]
    fn text_cannot_steer_the_terminal_or_forge_a_row() {
        let mut sheet = Sheet::default();
        sheet.row(&[&HOSTILE, &"next"]);
        let mut out = Vec::new();
        sheet.write(&mut out).unwrap();
        assert_eq!(String::from_utf8(out).unwrap(), "a\\u{1b}[2J\\tb\\r\\n\\u{9b}\\u{202e}é  next\n");
    }

    #[test]
    fn json_is_as_safe_and_reads_back_exactly() {
        let text = json(&HOSTILE).unwrap();
        assert_eq!(plain(&text), text);
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), HOSTILE);
    }
}
