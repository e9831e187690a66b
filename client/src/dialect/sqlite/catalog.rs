//! Reads SQLite's schema.

use crate::{
    dialect::{Query, Result, Value, Wire},
    schema::{
        Column, Entry, EntryKind, ForeignKey, INSERT, Part, Rule, Shape, Site, Table, Term, Trigger, UPDATE,
        event_named,
    },
    sql::{Body, Flavor::Sqlite, Name, RowEffects, Source, span},
};

/// A unique index's columns, with their collations.
type Unique = Vec<(String, String)>;

async fn ask(wire: &mut dyn Wire, sql: &str, name: &str) -> Result<Vec<Vec<Value>>> {
    wire.rows(Query::own(sql, [name.into()])).await
}

pub(super) async fn shape(wire: &mut dyn Wire, name: &Name) -> Result<Shape> {
    let sql = "SELECT schema_version || ' ' || (SELECT count(*) FROM sqlite_temp_schema WHERE tbl_name = ?1 COLLATE NOCASE)
        FROM pragma_schema_version";
    Ok(Shape { own: ask(wire, sql, &name.table).await?[0][0].bytes().into(), children: None })
}

pub(super) async fn load(site: &mut Site<'_>, name: &Name) -> Result<Option<Table>> {
    let wire = &mut *site.wire;
    let shape = shape(wire, name).await?;
    let objects = "SELECT type, name, sql, 0 FROM sqlite_schema WHERE tbl_name = ?1 COLLATE NOCASE
        UNION ALL SELECT type, name, sql, 1 FROM sqlite_temp_schema WHERE tbl_name = ?1 COLLATE NOCASE ORDER BY 4 DESC";
    let objects = ask(wire, objects, &name.table).await?;
    let in_main = name.schema.iter().all(|schema| schema.eq_ignore_ascii_case("main"));
    let own = objects.iter().find(|object| ["table", "view"].contains(&object[0].text().as_str()));
    let Some(own) = own.filter(|own| in_main && own[3].int() == 0) else { return Ok(None) };
    let (mut table, uniques) = columns_and_indexes(wire, &own[1].text()).await?;
    table.shape = shape;

    let sql = own[2].text();
    let source = Source::read(Sqlite, &sql).ok();
    let says = |first: &str, second: &str| {
        source.iter().any(|sql| sql.whole().all().any(|at| sql.is(at, first) && sql.is(at + 1, second)))
    };
    table.replaces = source.is_none() || says("conflict", "replace");
    table.opaque = match () {
        () if own[0].text() == "view" => table.not_a_table("a view"),
        () if says("create", "virtual") => table.not_a_table("a virtual table"),
        () => None,
    };
    table.note_checks_in(&sql);
    table.note_generated_in(&sql);
    let mut keys: Vec<Vec<_>> =
        uniques.iter().map(|unique| unique.iter().map(|part| part.0.clone()).collect()).collect();
    keys.extend(
        ["rowid", "_rowid_", "oid"]
            .into_iter()
            .filter(|name| table.column(name).is_none())
            .map(|name| vec![name.into()]),
    );
    for object in objects.iter().filter(|object| object[0].text() == "trigger") {
        table.add_trigger(
            trigger(object[1].text(), &object[2].text(), &table.label, &keys),
            &site.catalog.options,
        );
    }
    // Stamping a new row is an update, which fires those triggers too.
    if table.triggers.iter().any(|trigger| trigger.events == INSERT && !trigger.row.settings.is_empty()) {
        table
            .triggers
            .iter_mut()
            .filter(|trigger| trigger.events == UPDATE)
            .for_each(|trigger| trigger.events |= INSERT);
    }
    if site.catalog.enforces_keys.get() != Some(&false) {
        add_foreign_keys(wire, &mut table).await?;
    }
    Ok(Some(table))
}

/// The table with its unique entries, and those of its unique indexes that are plain, the primary key first.
async fn columns_and_indexes(wire: &mut dyn Wire, name: &str) -> Result<(Table, Vec<Unique>)> {
    let mut table = Table::new(Sqlite, Name { schema: None, table: name.into() }, name.into());
    let columns = ask(
        wire,
        "SELECT name, upper(type), \"notnull\", dflt_value, pk, hidden FROM pragma_table_xinfo(?1)",
        name,
    )
    .await?;
    columns.iter().for_each(|row| table.add_column(column(row)));
    let indexes = "SELECT list.name, origin, (SELECT sql FROM sqlite_schema WHERE name = list.name), partial
        FROM pragma_index_list(?1) AS list WHERE \"unique\" ORDER BY origin <> 'pk', 1";
    let indexes = ask(wire, indexes, name).await?;
    let mut uniques = Vec::new();
    // An INTEGER PRIMARY KEY has no index.
    let rowid = columns
        .iter()
        .find(|row| row[4].int() > 0)
        .filter(|_| indexes.iter().all(|index| index[1].text() != "pk"));
    if let Some(rowid) = rowid {
        uniques.extend(add_index(&mut table, &[vec![rowid[0].clone(), "BINARY".into()]], "", false));
    }
    for index in &indexes {
        let parts =
            ask(wire, "SELECT name, coll FROM pragma_index_xinfo(?1) WHERE key", &index[0].text()).await?;
        uniques.extend(add_index(&mut table, &parts, &index[2].text(), index[3].int() != 0));
    }
    Ok((table, uniques))
}

fn column(row: &[Value]) -> Column {
    let declared = row[1].text();
    let has = |words: &[&str]| words.iter().any(|word| declared.contains(word));
    // What the column's affinity does to a value.
    let cast = if !has(&["INT"]) && has(&["CHAR", "CLOB", "TEXT"]) {
        "iif(typeof(\0) IN ('integer', 'real'), CAST(\0 AS TEXT), \0)"
    } else if declared.is_empty() || declared == "ANY" || has(&["BLOB"]) {
        "\0"
    } else {
        "iif(typeof(\0) = 'text' AND CAST(\0 AS NUMERIC) = \0, CAST(\0 AS NUMERIC), \0)"
    };
    Column {
        name: row[0].text(),
        read: "\0".into(),
        cast: cast.into(),
        default: (!row[3].is_null()).then(|| row[3].text()),
        // SQLite lets a primary key hold NULL. Such a row is refused when it is met.
        not_null: row[2].int() != 0 || row[4].int() > 0,
        generated: row[5].int() >= 2,
        exact_number: has(&["INT"]),
        ..Column::default()
    }
}

/// Text that is equal where the values are, under the collation.
fn normal(sql: &str, collation: &str) -> String {
    let folded = match collation.to_ascii_uppercase().as_str() {
        "BINARY" => sql.into(),
        "RTRIM" => format!("rtrim({sql})"),
        _ => format!("lower({sql})"),
    };
    format!(
        "CASE typeof({sql}) WHEN 'text' THEN 't' || hex({folded}) WHEN 'blob' THEN 'b' || hex({sql}) \
         WHEN 'real' THEN iif({sql} = CAST({sql} AS INTEGER), CAST({sql} AS INTEGER), quote({sql})) ELSE {sql} END"
    )
}

fn join(parts: Vec<String>) -> String {
    format!("'' || {}", parts.join(" || ',' || "))
}

fn add_index(table: &mut Table, parts: &[Vec<Value>], sql: &str, partial: bool) -> Option<Unique> {
    let source = Source::read(Sqlite, sql).ok()?;
    let open = source.find(source.whole(), &["("]);
    let written = source.split(source.inside(open), ",");
    // It is evaluated where the table has another name.
    let qualifies = |at: usize| source.is(at, ".") || source.is(at + 1, ".");
    let words =
        (source.next(open) + 1..source.whole().end).filter(|at| !qualifies(*at)).map(|at| source.token(at));
    let predicate = words.collect::<Vec<_>>().join(" ");
    let predicate = partial.then_some(predicate.as_str());
    let term = |(place, part): (usize, &Vec<Value>)| match written.get(place).filter(|_| part[0].is_null()) {
        Some(term) => format!("({})", source.text(span(term.start, source.find(*term, &["asc", "desc"])))),
        None => Sqlite.quote(&part[0].text()),
    };
    let terms: Vec<_> = parts.iter().enumerate().map(term).collect();
    let plain = !partial && parts.iter().all(|part| !part[0].is_null());
    let columns: Vec<_> =
        terms.iter().map(String::as_str).chain(predicate).flat_map(|sql| table.columns_in(sql)).collect();

    let new_row = columns
        .iter()
        .map(|column| {
            // REPLACE puts the default in place of a NULL.
            let Column { sql, default, not_null, .. } = &table.columns[*column];
            format!(
                "ifnull(NEW.{sql}, {}) AS {sql}",
                default.as_deref().filter(|_| *not_null).unwrap_or("NULL")
            )
        })
        .collect::<Vec<_>>()
        .join(", ");
    let meets = |(term, part): (&String, &Vec<Value>)| {
        format!("{term} = (SELECT +{term} FROM (SELECT {new_row})) COLLATE {}", Sqlite.quote(&part[1].text()))
    };
    let conditions = terms.iter().zip(parts).map(meets).chain(predicate.map(|sql| format!("({sql})")));
    table.conflicts.push(conditions.collect::<Vec<_>>().join(" AND "));

    let part = |(term, part): (&String, &Vec<Value>)| Part {
        signature: term.to_lowercase(),
        sql: normal(term, &part[1].text()),
    };
    let join = |parts| format!("CASE WHEN {} THEN {} END", predicate.unwrap_or("1"), join(parts));
    let entry = Entry::new(
        EntryKind::Unique { deferrable: false },
        &table.label,
        terms.iter().zip(parts).map(part).collect(),
        columns,
        plain,
        join,
    );
    let term = |(term, part): (&String, &Vec<Value>)| Term {
        collate: format!(" COLLATE {}", Sqlite.quote(&part[1].text())),
        ..table.term((!part[0].is_null()).then(|| part[0].text()).as_deref(), term)
    };
    let entry = entry.only_where(predicate).over(terms.iter().zip(parts).map(term));
    let entry = table.add_entry(entry);
    table.offer_key(entry);
    for part in parts.iter().filter(|_| plain) {
        let column = table.column(&part[0].text()).map(|column| &mut table.columns[column]);
        if let Some(column) = column.filter(|column| column.collate.is_empty()) {
            column.collate = format!(" COLLATE {}", Sqlite.quote(&part[1].text()));
        }
    }
    plain.then(|| parts.iter().map(|part| (part[0].text(), part[1].text())).collect())
}

async fn add_foreign_keys(wire: &mut dyn Wire, table: &mut Table) -> Result<()> {
    let sql = "SELECT child.name, list.id, parent.name, \"from\", \"to\", on_delete, on_update
        FROM sqlite_schema AS child, pragma_foreign_key_list(child.name) AS list, sqlite_schema AS parent
        WHERE child.type = 'table' AND parent.type = 'table' AND parent.name = list.\"table\" COLLATE NOCASE
          AND ?1 IN (child.name, parent.name) ORDER BY 1, 2, list.seq";
    for rows in ask(wire, sql, &table.label).await?.chunk_by(|a, b| a[..2] == b[..2]) {
        let name = |place: usize| Name { schema: None, table: rows[0][place].text() };
        let (parent, uniques) = columns_and_indexes(wire, &name(2).table).await?;
        let listed = |place: usize| rows.iter().map(|row| row[place].text()).collect::<Vec<_>>();
        let primary = uniques.first().into_iter().flatten().map(|part| part.0.clone());
        let referenced = if rows[0][4].is_null() { primary.collect() } else { listed(4) };
        let [on_delete, on_update] = [5, 6].map(|place| Rule::named(&rows[0][place].text()));
        let key = ForeignKey {
            child: name(0),
            columns: listed(3),
            parent: name(2),
            referenced,
            on_delete,
            on_update,
            deferrable: false,
            acts_at_once: true,
        };
        if key.child == table.name {
            let (own, theirs) = (table.columns_named(&key.columns), parent.columns_named(&key.referenced));
            let part = |(own, theirs): (&usize, &usize)| {
                let theirs = &parent.columns[*theirs];
                let collation = uniques
                    .iter()
                    .flatten()
                    .find(|part| part.0 == theirs.name)
                    .map_or("BINARY", |part| &part.1);
                let value = theirs.cast.replace('\0', &table.columns[*own].sql);
                Part { signature: theirs.sql.to_lowercase(), sql: normal(&value, collation) }
            };
            let parts: Vec<_> = own.iter().zip(&theirs).map(part).collect();
            if parts.len() != key.columns.len() {
                // SQLite itself rejects any write that such a key concerns.
                continue;
            }
            table.add_entry(Entry::new(EntryKind::Parent, &parent.label, parts, own, false, join));
            table.parents.push(key.clone());
        }
        table.children.extend((key.parent == table.name).then_some(key));
    }
    Ok(())
}

fn trigger(name: String, sql: &str, table: &str, keys: &[Vec<String>]) -> Trigger {
    let Ok(source) = Source::read(Sqlite, sql) else {
        return Trigger::unreadable(name, u8::MAX, "can't be read");
    };
    let events = event_named(source.token(source.find(source.whole(), &["insert", "update", "delete"])));
    Trigger::new(name, events, sql, Body::default(), RowEffects::of_sqlite(&source, table, keys))
}
