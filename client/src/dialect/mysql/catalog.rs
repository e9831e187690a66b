//! Reads MySQL's and MariaDB's catalog.

use super::{
    grants,
    hidden::{calls_hidden_function, has_hidden_children},
    literal,
    values::Type,
};
use crate::{
    dialect::{Result, Value, Wire},
    schema::{
        Column, Entry, EntryKind, ForeignKey, Part, Routine, Rule, Shape, Site, Table, Term, Trigger,
        event_named,
    },
    sql::{Body, Call, Flavor::MySql, Name, RowEffects},
};

const REFERENCES: &str =
    "SELECT constraint_schema, table_name, constraint_name, unique_constraint_schema, referenced_table_name,
    delete_rule, update_rule FROM information_schema.referential_constraints";

/// A built-in function can't be overloaded, but a view can take a table's place. The time stands for other databases.
pub(super) const CODE_VERSION: &str = "SELECT COUNT(*), SUM(CRC32(table_name)), UNIX_TIMESTAMP() DIV 600
    FROM information_schema.views WHERE table_schema = DATABASE()";

/// Where a table is, as constants.
struct Place {
    current: String,
    schema: String,
    table: String,
    maria: bool,
}

impl Place {
    fn name(&self, schema: &Value, table: &Value) -> Name {
        Name { schema: Some(schema.text()).filter(|schema| *schema != self.current), table: table.text() }
    }

    fn condition(&self) -> String {
        format!("table_schema = {} AND table_name = {}", self.schema, self.table)
    }

    fn triggers(&self) -> String {
        let Self { schema, table, .. } = self;
        format!(
            "SELECT trigger_name, event_manipulation, action_statement FROM information_schema.triggers
             WHERE event_object_schema = {schema} AND event_object_table = {table}"
        )
    }
}

/// The first statement of `shape_sql` takes the table's metadata lock, which holds migrations off.
pub(super) async fn shape(wire: &mut dyn Wire, table: &Table, children: bool) -> Result<Shape> {
    let own = format!(
        "SELECT 'children' FROM DUAL; {REFERENCES} WHERE constraint_schema = DATABASE() AND referenced_table_name = {}",
        literal(&table.name.table)
    );
    let rows = wire
        .script(if children { format!("{}; {own}", table.shape_sql) } else { table.shape_sql.clone() })
        .await?;
    let mut parts = rows
        .split(|row| row.len() == 1)
        .map(|rows| rows.iter().flatten().flat_map(without_counter).collect());
    Ok(Shape { own: parts.next().unwrap_or_default(), children: parts.next() })
}

fn without_counter(cell: &Value) -> Vec<u8> {
    let text = cell.text();
    match text.split_once(" AUTO_INCREMENT=") {
        Some((head, tail)) => [head, tail.trim_start_matches(|c: char| c.is_ascii_digit())].concat().into(),
        None => text.into(),
    }
}

pub(super) async fn load(site: &mut Site<'_>, name: &Name) -> Result<Option<Table>> {
    let wire = &mut *site.wire;
    let session = wire.script("SELECT DATABASE(), VERSION(); SHOW GRANTS").await?;
    let (current, maria) = (session[0][0].text(), session[0][1].text().contains("MariaDB"));
    let schema = literal(name.schema.as_ref().unwrap_or(&current));
    let place = Place { current, schema, table: literal(&name.table), maria };
    let sql = format!(
        "SELECT table_schema, table_name, table_type, engine FROM information_schema.tables WHERE {}",
        place.condition()
    );
    let Some(found) = wire.script(sql).await?.pop() else { return Ok(None) };
    let name = place.name(&found[0], &found[1]);
    let mut table = Table::new(MySql, name.clone(), name.to_string());

    let grants: Vec<_> = session[1..].iter().map(|row| row[0].text()).collect();
    let rights = grants::rights(&grants, &found[0].text(), &name.table);
    let holds = |right: &str| rights.iter().any(|held| held == right);
    table.rights = rights.iter().fold(0, |events, right| events | event_named(right));
    table.opaque = match (found[2].text().as_str(), found[3].text()) {
        ("VIEW", _) => table.not_a_table("a view"),
        ("SYSTEM VERSIONED", _) => {
            Some(table.finding("keeps a history that no undo can erase", "drop its system versioning"))
        }
        _ if name.schema.is_some() => {
            Some(table.finding("is outside the pool's own database", "wrap a pool for that database"))
        }
        _ if !holds("SELECT") => Some(
            table.finding(format!("can't be read, as {} lacks the right to SELECT", site.role), "grant it"),
        ),
        (_, engine) if engine != "InnoDB" => {
            Some(table.finding(format!("is stored by {engine}, which has no transactions"), "use InnoDB"))
        }
        _ => None,
    };
    let lock = if holds("UPDATE") || holds("DELETE") { " FOR UPDATE" } else { "" };
    table.shape_sql = match holds("SELECT") && found[2].text() != "VIEW" {
        true => format!(
            "SELECT 1, 1 FROM {0} WHERE FALSE{lock}; SHOW CREATE TABLE {0}; {1}",
            table.sql,
            place.triggers()
        ),
        false => format!(
            "SELECT table_type, create_time FROM information_schema.tables WHERE {}",
            place.condition()
        ),
    };
    if table.opaque.is_none() && !maria {
        table.witness_sql = super::witness::witness_sql(&table, lock);
    }
    table.shape = shape(wire, &table, true).await?;

    let types = add_columns(wire, &place, &mut table).await?;
    add_indexes(wire, &place, &mut table, &types).await?;
    add_foreign_keys(wire, &place, &mut table, &types).await?;
    add_restore_limits(&mut table, &types);
    let definition = String::from_utf8_lossy(&table.shape.own).into_owned();
    table.note_checks_in(&definition);
    table.note_generated_in(&definition);
    for row in wire.script(place.triggers()).await? {
        let events = row[1].text().split(',').map(event_named).sum();
        let (text, mut body) = (row[2].text(), body(&row[2]));
        if body.harm.is_none()
            && !holds("EXECUTE")
            && calls_hidden_function(wire, &text, &site.catalog.options).await?
        {
            body.harm = Some("calls a function that can't be read by this role");
        }
        let effects = RowEffects::read(MySql, &text, None, false);
        table.add_trigger(Trigger::new(row[0].text(), events, &text, body, effects), &site.catalog.options);
    }
    // No table has an empty name, so this finds only the rights on the whole database.
    let sees_all_of =
        |database: &str| grants::rights(&grants, database, "").iter().any(|right| right == "SELECT");
    let shows_triggers =
        maria || grants::rights(&grants, &place.current, "").iter().any(|right| right == "TRIGGER");
    if !sees_all_of(&found[0].text()) {
        let reason = format!("may have children that MySQL hides from {}", site.role);
        table.hides_children = Some(table.finding(reason, "grant SELECT on the whole database"));
    } else if table.opaque.is_none()
        && !sees_all_of("")
        && shows_triggers
        && has_hidden_children(wire, &table, &place.current, maria).await?
    {
        let reason = format!("has children in another database, which is hidden from {}", site.role);
        table.hides_children = Some(table.finding(reason, "grant SELECT on that database"));
    }
    if !holds("TRIGGER") && !maria {
        let why = "may exist unseen, since MySQL shows triggers only to a role that has the TRIGGER right";
        table.add_trigger(Trigger::unreadable("*".into(), u8::MAX, why), &site.catalog.options);
    }
    Ok(Some(table))
}

fn body(text: &Value) -> Body {
    if text.bytes().is_empty() {
        Body::harmful("can't be read by this role")
    } else {
        Body::read(MySql, &text.text())
    }
}

/// MySQL's catalog escapes the quotes in an expression.
fn expression(text: &Value) -> String {
    text.text().replace("\\'", "'").replace("\\\\", "\\")
}

async fn add_columns(wire: &mut dyn Wire, place: &Place, table: &mut Table) -> Result<Vec<Type>> {
    let sql = format!(
        "SELECT column_name, data_type, column_type, character_set_name, collation_name, is_nullable, column_default, extra
         FROM information_schema.columns WHERE {} ORDER BY ordinal_position",
        place.condition()
    );
    let mut types = Vec::new();
    for row in wire.script(sql).await? {
        let own = Type {
            name: row[1].text(),
            full: row[2].text(),
            charset: row[3].text(),
            collation: row[4].text(),
        };
        let extra = row[7].text().to_uppercase();
        let default = match &row[6] {
            Value::Null => None,
            text if place.maria => Some(text.text()),
            text if extra.contains("DEFAULT_GENERATED") => Some(expression(text)),
            text => Some(if own.name == "bit" { text.text() } else { literal(&text.text()) }),
        };
        table.add_column(Column {
            name: row[0].text(),
            default,
            not_null: row[5].text() == "NO",
            generated: extra.contains("VIRTUAL") || extra.contains("STORED"),
            auto_increment: extra.contains("AUTO_INCREMENT"),
            on_update: extra.contains("ON UPDATE"),
            invisible: extra.contains("INVISIBLE"),
            ..own.column()
        });
        types.push(own);
    }
    Ok(types)
}

fn join(parts: Vec<String>) -> String {
    format!("CONCAT(HEX({}))", parts.join("), ',', HEX("))
}

async fn add_indexes(wire: &mut dyn Wire, place: &Place, table: &mut Table, types: &[Type]) -> Result<()> {
    let sql = format!(
        "SELECT index_name, column_name, sub_part, {} FROM information_schema.statistics
         WHERE {} AND non_unique = 0 ORDER BY index_name <> 'PRIMARY', index_name, seq_in_index",
        if place.maria { "NULL, ignored = 'NO'" } else { "expression, is_visible = 'YES'" },
        place.condition()
    );
    for rows in wire.script(sql).await?.chunk_by(|a, b| a[0] == b[0]) {
        let (mut parts, mut columns) = (Vec::new(), Vec::new());
        for row in rows {
            let column = table.column(&row[1].text());
            columns
                .extend(column.map_or_else(|| table.columns_in(&expression(&row[3])), |column| vec![column]));
            parts.push(match column {
                Some(at) => Part {
                    signature: row[1].text().to_lowercase() + &row[2].text(),
                    sql: types[at].normal(&table.columns[at], row[2].int()),
                },
                None => Part {
                    signature: row[3].text(),
                    sql: format!("WEIGHT_STRING(RTRIM({}))", expression(&row[3])),
                },
            });
        }
        if rows.iter().any(|row| row[3].text().contains(" array)")) {
            table.opaque = Some(table.finding(
                "has a unique multi-valued index, whose entries can't be locked",
                "keep the values in a table",
            ));
            continue;
        }
        let whole_columns = rows.iter().all(|row| !row[1].is_null());
        let plain = whole_columns && rows.iter().all(|row| row[2].is_null());
        let term = |row: &Vec<Value>| Term {
            prefix: row[2].int(),
            ..table.term(Some(&row[1].text()), &format!("({})", expression(&row[3])))
        };
        let entry =
            Entry::new(EntryKind::Unique { deferrable: false }, &table.label, parts, columns, plain, join);
        let entry = table.add_entry(entry.over(rows.iter().map(term)));
        let had_key = table.key.is_some();
        table.offer_key(entry);
        // A primary key on prefixes still tells the rows apart by their whole values.
        table.key = table.key.or((rows[0][0].text() == "PRIMARY").then_some(entry));
        if !had_key && table.key.is_some() && rows[0][4].int() == 1 {
            table.key_hint = format!(" FORCE INDEX ({})", MySql.quote(&rows[0][0].text()));
        }
    }
    Ok(())
}

async fn add_foreign_keys(
    wire: &mut dyn Wire,
    place: &Place,
    table: &mut Table,
    types: &[Type],
) -> Result<()> {
    let Place { schema, table: name, .. } = place;
    let outbound = wire
        .script(format!("{REFERENCES} WHERE constraint_schema = {schema} AND table_name = {name}"))
        .await?;
    let inbound = wire
        .script(format!(
            "{REFERENCES} WHERE unique_constraint_schema = {schema} AND referenced_table_name = {name}"
        ))
        .await?;
    for (row, outbound) in
        outbound.iter().map(|row| (row, true)).chain(inbound.iter().map(|row| (row, false)))
    {
        let [schema, child, constraint] = [0, 1, 2].map(|at| literal(&row[at].text()));
        let pairs = format!(
            "SELECT column_name, referenced_column_name FROM information_schema.key_column_usage
             WHERE table_schema = {schema} AND table_name = {child} AND constraint_name = {constraint}
               AND referenced_column_name IS NOT NULL ORDER BY ordinal_position"
        );
        let (columns, referenced) =
            wire.script(pairs).await?.iter().map(|pair| (pair[0].text(), pair[1].text())).unzip();
        let [on_delete, on_update] = [5, 6].map(|at| Rule::named(&row[at].text()));
        let key = ForeignKey {
            child: place.name(&row[0], &row[1]),
            columns,
            parent: place.name(&row[3], &row[4]),
            referenced,
            on_delete,
            on_update,
            deferrable: false,
            acts_at_once: true,
        };
        let (kind, own) = if outbound {
            (EntryKind::Parent, &key.columns)
        } else {
            (EntryKind::Referenced, &key.referenced)
        };
        let own = table.columns_named(own);
        let part = |(at, theirs): (&usize, &String)| Part {
            signature: theirs.to_lowercase(),
            sql: types[*at].normal(&table.columns[*at], 0),
        };
        let parts = own.iter().zip(&key.referenced).map(part).collect();
        let entry = Entry::new(kind, &key.parent.to_string(), parts, own, false, join);
        if outbound {
            table.add_entry(entry);
            table.parents.push(key);
        } else if key.parent == table.name && !key.columns.is_empty() {
            // InnoDB lets a child point to the start of any index.
            if !entry.columns.is_empty()
                && !table.entries.iter().any(|known| known.is_unique() && known.space == entry.space)
            {
                table.add_entry(entry);
            }
            table.children.push(key);
        }
    }
    Ok(())
}

/// Values that MySQL can hold, but can't be given back.
fn add_restore_limits(table: &mut Table, types: &[Type]) {
    let mut lengths = Vec::new();
    for (at, Type { name, .. }) in types.iter().enumerate() {
        let (own, label) = (format!("\0{}", table.columns[at].sql), table.columns[at].name.clone());
        if name.starts_with("long")
            || (name.starts_with("medium") && name != "mediumint")
            || name == "json"
            || name == "geometry"
        {
            lengths.push(format!("IFNULL(LENGTH({own}), 0)"));
        }
        let (why, condition) = match name.as_str() {
            "json" => {
                let reread = format!("CAST(CAST({own} AS CHAR) AS JSON)");
                (
                    "holds a decimal, date or binary scalar, which JSON text loses",
                    format!("{reread} <> {own} OR CAST({reread} AS BINARY) <> CAST({own} AS BINARY)"),
                )
            }
            "enum" => ("holds no member of its ENUM", format!("{own} + 0 = 0 AND CONCAT({own}) = ''")),
            _ => continue,
        };
        table.add_entry(Entry::unrestorable(format!("its column {label} {why}"), vec![at], &condition));
    }
    if !lengths.is_empty() {
        let condition = format!("{} > @@max_allowed_packet - 131072", lengths.join(" + "));
        table.add_entry(Entry::unrestorable(
            "it is larger than max_allowed_packet".into(),
            Vec::new(),
            &condition,
        ));
    }
}

pub(super) async fn routines(wire: &mut dyn Wire, calls: &[Call]) -> Result<Vec<Routine>> {
    let named = |call: &Call| {
        format!(
            "(routine_schema = {} AND routine_name = {})",
            call.schema.as_deref().map_or("DATABASE()".into(), literal),
            literal(&call.name)
        )
    };
    let named = calls.iter().map(named).collect::<Vec<_>>().join(" OR ");
    let views = named.replace("routine_schema", "table_schema").replace("routine_name", "table_name");
    let sql = format!(
        "SELECT routine_name, routine_definition, NULL FROM information_schema.routines
           WHERE routine_type = 'FUNCTION' AND ({named});
         SELECT table_name, view_definition, table_schema FROM information_schema.views WHERE {views}"
    );
    let routine = |row: &Vec<Value>| {
        // A view's text, or what that names, may be hidden. But opening it opens the tables that its functions write.
        let probe = (!row[2].is_null()).then(|| {
            let view = Name { schema: Some(row[2].text()), table: row[0].text() }.quoted(MySql);
            let probe = format!(
                "SET lock_wait_timeout = 10; START TRANSACTION READ ONLY; SELECT 1 FROM {view} WHERE FALSE"
            );
            [probe, "ROLLBACK; SET lock_wait_timeout = DEFAULT".into()]
        });
        Routine { name: row[0].text(), body: body(&row[1]), probe }
    };
    Ok(wire.script(sql).await?.iter().map(routine).collect())
}
