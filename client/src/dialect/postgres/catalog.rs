//! Reads PostgreSQL's catalog.

use serde::Deserialize;

use super::{
    literal,
    values::{RANGE_START, SCHEMA_END, type_sql},
};
use crate::{
    dialect::{Result, Wire},
    schema::{
        Column, DELETE, Entry, EntryKind, ForeignKey, INSERT, Part, Routine, Rule, Site, Table, Trigger,
        UPDATE,
    },
    sql::{Body, Call, Flavor::Postgres, Name},
};

/// Extensions whose volatile functions write no table.
const HARMLESS_EXTENSIONS: &str =
    "'uuid-ossp', 'pgcrypto', 'pg_trgm', 'pg_uuidv7', 'pg_stat_statements', 'tablefunc'";
/// Triggers in C that set only the column named by their first argument.
const STAMPING_FUNCTIONS: &[&str] =
    &["moddatetime", "insert_username", "tsvector_update_trigger", "tsvector_update_trigger_column"];

#[derive(Deserialize)]
struct Definition {
    id: u32,
    version: u32,
    name: Name,
    label: String,
    partitioned: bool,
    odd: Option<String>,
    row_security: bool,
    readable: bool,
    rights: [bool; 3],
    columns: Vec<Attribute>,
    indexes: Vec<Index>,
    foreign_keys: Vec<Reference>,
    checks: Vec<Check>,
    triggers: Vec<TriggerFunction>,
}

#[derive(Deserialize)]
struct Attribute {
    name: String,
    id: i32,
    type_name: String,
    type_schema: Option<String>,
    declared: Option<String>,
    collation: Option<String>,
    hashable: bool,
    sendable: bool,
    /// For a multirange, the schema and name of its ranges' type.
    range: Option<[String; 2]>,
    not_null: bool,
    generated: bool,
    identity: bool,
    default: Option<String>,
}

#[derive(Deserialize)]
struct Index {
    unique: bool,
    exclusion: bool,
    deferrable: bool,
    /// It holds for every row of the table.
    whole: bool,
    nulls_equal: bool,
    predicate: Option<String>,
    parts: Vec<IndexPart>,
}

#[derive(Deserialize)]
struct IndexPart {
    column: Option<String>,
    sql: String,
    collation: Option<String>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    valid: bool,
    on_delete: String,
    on_update: String,
    outbound: bool,
    inbound: bool,
    child: Name,
    parent: Name,
    parent_label: String,
    columns: Vec<String>,
    referenced: Vec<Attribute>,
}

#[derive(Deserialize)]
struct Check {
    name: String,
    valid: bool,
    sql: String,
}

#[derive(Deserialize)]
struct TriggerFunction {
    name: String,
    bits: u8,
    function: String,
    body: String,
    language: String,
    argument: String,
}

/// A hash of the catalog rows' versions, which any DDL on the table changes.
fn shape_sql(table: &str, partitioned: bool) -> String {
    let among = match partitioned {
        true => {
            "ANY (ARRAY(SELECT relid FROM pg_partition_tree(c.oid) UNION SELECT * FROM pg_partition_ancestors(c.oid)))"
        }
        false => "c.oid",
    };
    format!(
        "(SELECT md5(record_send(ROW(c.oid, c.xmin, current_user, \
         ARRAY(SELECT xmin FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0), \
         ARRAY(SELECT xmin FROM pg_index WHERE indrelid = {among}), \
         CASE WHEN relhastriggers OR relkind = 'p' THEN ARRAY(SELECT ROW(t.xmin, CASE WHEN NOT tgisinternal THEN \
         (SELECT xmin FROM pg_proc WHERE oid = tgfoid) END) FROM pg_trigger t WHERE tgrelid = {among}) END))) \
         FROM pg_class c WHERE c.oid = to_regclass({table}))"
    )
    .replace("FROM pg_", "FROM pg_catalog.pg_")
}

pub(super) async fn load(site: &mut Site<'_>, name: &Name) -> Result<Option<Table>> {
    let written = literal(&Table::new(Postgres, name.clone(), String::new()).sql);
    let shapes = [false, true].map(|partitioned| shape_sql(&written, partitioned));
    let pieces =
        include_str!("table.sql").split(":table").map(|piece| piece.replace(":role", &literal(site.role)));
    // The shape is read first: if a migration comes between the two, the definition is only read again.
    // The planner overrates the query, and would spend seconds compiling it.
    let sql = format!(
        "SELECT {}, {}, set_config('rescind.jit', current_setting('jit'), true), set_config('jit', 'off', true);
         {};
         SELECT FROM set_config('jit', current_setting('rescind.jit'), true) WHERE set_config IS NULL",
        shapes[0],
        shapes[1],
        pieces.collect::<Vec<_>>().join(&written)
    );
    let rows = site.wire.script(sql).await?;
    let Some(json) = rows.get(1) else { return Ok(None) };
    let found: Definition =
        serde_json::from_slice(json[0].bytes()).map_err(|error| sqlx::Error::Decode(error.into()))?;
    site.catalog.server_version.get_or_init(|| found.version);

    let mut table = Table::new(Postgres, found.name.clone(), found.label.clone());
    table.shape.own = rows[0][usize::from(found.partitioned)].bytes().into();
    table.id = found.id;
    table.shape_sql = shapes[usize::from(found.partitioned)].clone();
    found.columns.iter().for_each(|attribute| table.add_column(attribute.column()));
    found.indexes.iter().for_each(|index| add_index(&mut table, &found.columns, index));
    found.foreign_keys.iter().for_each(|key| add_foreign_key(&mut table, &found.columns, key));
    for Check { name, valid, sql } in &found.checks {
        table.note_check(sql);
        if !valid {
            let why = format!("it breaks the NOT VALID constraint {name}");
            table.add_entry(Entry::unrestorable(why, Vec::new(), &unqualified(&format!("NOT ({sql})"))));
        }
    }
    table.triggers = found.triggers.iter().map(TriggerFunction::trigger).collect();
    table.rights = [INSERT, UPDATE, DELETE]
        .into_iter()
        .zip(found.rights)
        .map(|(event, held)| event * u8::from(held))
        .sum();
    let unsendable = found.columns.iter().find(|attribute| !attribute.sendable).map(
        |Attribute { name, type_name, .. }| {
            table.finding(
                format!("has the column {name} of type {type_name}, which can't be sent back exactly"),
                "store it as text",
            )
        },
    );
    let unreadable = (!found.readable).then(|| {
        table.finding(format!("can't be read, as {} lacks the right to SELECT", site.role), "grant it")
    });
    table.opaque = found.odd.and_then(|what| table.not_a_table(&what)).or(unreadable).or(unsendable);
    table.irreversible = found.row_security.then(|| {
        table.finding(
            "has row-level security, which could hide a row from its undo",
            "use its owner, or a role with BYPASSRLS",
        )
    });
    Ok(Some(table))
}

impl Attribute {
    fn kind(&self) -> String {
        self.type_schema
            .iter()
            .fold(self.type_name.clone(), |name, schema| format!("{schema}{SCHEMA_END}{name}"))
    }

    fn column(&self) -> Column {
        // An explicit cast would cut a string short, where an INSERT rejects it.
        let rounds = ["numeric", "timestamp", "timestamptz", "time", "timetz", "interval"]
            .contains(&self.kind().as_str());
        let declared = self.declared.clone().filter(|_| rounds);
        let collate = self.collation.iter().map(|name| format!(" COLLATE {name}")).collect::<String>();
        Column {
            name: self.name.clone(),
            id: self.id,
            read: "\0".into(),
            exact_number: matches!(self.kind().as_str(), "int2" | "int4" | "int8")
                || (self.type_name == "numeric" && declared.is_some()),
            cast: format!("CAST(\0 AS {}){collate}", declared.unwrap_or_else(|| type_sql(&self.kind()))),
            // A numeric has its scale, so that a change of that converts the old values.
            kind: match (&self.range, &self.declared) {
                (Some([schema, name]), _) => {
                    format!("{}{RANGE_START}{schema}{SCHEMA_END}{name}", self.kind())
                }
                (_, Some(declared)) if self.kind() == "numeric" => declared.clone(),
                _ => self.kind(),
            },
            default: self.default.clone(),
            not_null: self.not_null,
            generated: self.generated,
            identity: self.identity,
            ..Column::default()
        }
    }

    fn part(&self, sql: String, collation: Option<&String>) -> Part {
        let collated = collation.iter().fold(sql, |sql, name| format!("{sql} COLLATE {name}"));
        Part { signature: self.name.clone(), sql: if self.hashable { collated } else { by_bytes(&collated) } }
    }
}

fn by_bytes(sql: &str) -> String {
    format!("CASE WHEN num_nulls({sql}) = 0 THEN record_send(ROW({sql})) END")
}

/// Evaluates an expression from the catalog where only the row's own columns are in scope.
fn unqualified(sql: &str) -> String {
    format!("(SELECT {sql} FROM (SELECT \0*) AS rescind_row)")
}

fn hash(parts: Vec<String>, nulls_equal: bool, predicate: Option<&String>) -> String {
    let parts = parts.join(", ");
    let present = if nulls_equal { "true".into() } else { format!("num_nulls({parts}) = 0") };
    let present = predicate.iter().fold(present, |present, predicate| format!("({predicate}) AND {present}"));
    format!("CASE WHEN {present} THEN hash_record_extended(ROW({parts}), 0) END")
}

fn add_index(table: &mut Table, attributes: &[Attribute], index: &Index) {
    let plain = index.predicate.is_none() && index.parts.iter().all(|part| part.column.is_some());
    let texts = index.parts.iter().map(|part| &part.sql).chain(&index.predicate);
    let columns: Vec<_> = texts.flat_map(|sql| table.columns_in(sql)).collect();
    let part = |part: &IndexPart| match attributes
        .iter()
        .find(|attribute| Some(&attribute.name) == part.column.as_ref())
    {
        Some(attribute) => attribute.part(
            format!("{}{}", if plain { "\0" } else { "" }, Postgres.quote(&attribute.name)),
            part.collation.as_ref(),
        ),
        None => Part {
            signature: part.sql.clone(),
            sql: part
                .collation
                .iter()
                .fold(format!("({})", part.sql), |sql, name| format!("{sql} COLLATE {name}")),
        },
    };
    let scoped = |sql: String| if plain { sql } else { unqualified(&sql) };
    let parts = || index.parts.iter().map(part).collect::<Vec<_>>();
    if index.unique {
        let kind = EntryKind::Unique { deferrable: index.deferrable };
        let join = |parts| scoped(hash(parts, index.nulls_equal, index.predicate.as_ref()));
        let entry = Entry::new(kind, &table.label, parts(), columns.clone(), plain, join)
            .only_where(index.predicate.as_deref());
        let entry = table.add_entry(entry);
        if index.whole {
            table.offer_key(entry);
        }
    }
    if index.exclusion {
        let join = |parts: Vec<String>| {
            scoped(hash(parts.iter().map(|sql| by_bytes(sql)).collect(), false, index.predicate.as_ref()))
        };
        table.add_entry(Entry::new(EntryKind::Exclusion, &table.label, parts(), columns, false, join));
    }
}

fn add_foreign_key(table: &mut Table, attributes: &[Attribute], found: &Reference) {
    let key = ForeignKey {
        child: found.child.clone(),
        columns: found.columns.clone(),
        parent: found.parent.clone(),
        referenced: found.referenced.iter().map(|attribute| attribute.name.clone()).collect(),
        on_delete: Rule::named(&found.on_delete),
        on_update: Rule::named(&found.on_update),
    };
    table.children.extend(found.inbound.then(|| key.clone()));
    if !found.outbound {
        return;
    }
    let columns = table.columns_named(&key.columns);
    let own: Vec<_> = columns.iter().map(|column| format!("\0{}", table.columns[*column].sql)).collect();
    let part = |((column, sql), parent): ((&usize, &String), &Attribute)| {
        // Integers of any width hash alike.
        let alike = attributes[*column].kind() == parent.kind() || parent.kind().starts_with("int");
        let sql = if alike { sql.clone() } else { format!("CAST({sql} AS {})", type_sql(&parent.kind())) };
        let default = attributes[*column].collation.as_ref().map(|_| "\"default\"".to_owned());
        parent.part(sql, parent.collation.as_ref().or(default.as_ref()))
    };
    let parts = columns.iter().zip(&own).zip(&found.referenced).map(part).collect();
    table.add_entry(Entry::new(
        EntryKind::Parent,
        &found.parent_label,
        parts,
        columns.clone(),
        false,
        |parts| hash(parts, false, None),
    ));
    if !found.valid {
        let pairs = key
            .referenced
            .iter()
            .zip(&own)
            .map(|(theirs, own)| format!("rescind_parent.{} = {own}", Postgres.quote(theirs)));
        let (parent, pairs) = (
            Table::new(Postgres, key.parent.clone(), String::new()).sql,
            pairs.collect::<Vec<_>>().join(" AND "),
        );
        let orphan = format!(
            "num_nulls({}) = 0 AND NOT EXISTS (SELECT FROM {parent} AS rescind_parent WHERE {pairs})",
            own.join(", ")
        );
        table.add_entry(Entry::unrestorable(
            format!("it breaks the NOT VALID constraint {}", found.name),
            columns,
            &orphan,
        ));
    }
    table.parents.push(key);
}

impl TriggerFunction {
    fn trigger(&self) -> Trigger {
        // The bits of `tgtype`.
        let [row, before, insert, delete, update] = [1, 2, 4, 8, 16].map(|bit| self.bits & bit != 0);
        let body = match self.language.as_str() {
            "plpgsql" => Body::read(Postgres, &self.body, row && before),
            _ if STAMPING_FUNCTIONS.contains(&self.function.as_str()) => {
                Body { stamps: vec![self.argument.clone()], ..Body::default() }
            }
            _ if self.function == "suppress_redundant_updates_trigger" => Body::default(),
            _ => Body::harmful("is in a language that can't be read"),
        };
        let events = INSERT * u8::from(insert) + UPDATE * u8::from(update) + DELETE * u8::from(delete);
        Trigger { name: self.name.clone(), events, body }
    }
}

pub(super) async fn routines(wire: &mut dyn Wire, calls: &[Call]) -> Result<Vec<Routine>> {
    let names = calls.iter().map(|call| literal(&call.name)).collect::<Vec<_>>().join(", ");
    let sql = format!(
        "SELECT proname, lanname, concat(pg_get_expr(proargdefaults, 0), '; ', coalesce(pg_get_function_sqlbody(p.oid), prosrc)),
           provolatile <> 'v' OR EXISTS (
           SELECT FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
           WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND extname IN ({HARMLESS_EXTENSIONS}))
         FROM pg_proc p JOIN pg_language l ON l.oid = prolang WHERE proname IN ({names}) AND (
           pronamespace <> 'pg_catalog'::regnamespace OR proname ~ '^(lo_(creat|put|unlink|import|from|trunc)|lowrite)')
         UNION ALL SELECT relname, 'sql', pg_get_viewdef(oid), true FROM pg_class WHERE relname IN ({names}) AND relkind = 'v' AND oid >= 16384
         UNION ALL SELECT oprname, 'sql', format('%I()', proname), true FROM pg_operator o JOIN pg_proc p ON p.oid = oprcode
           WHERE oprname IN ({names}) AND o.oid >= 16384 AND provolatile = 'v'"
    );
    let routine = |row: Vec<crate::dialect::Value>| {
        let body = match row[1].text().as_str() {
            "sql" | "plpgsql" => Body::read(Postgres, &row[2].text(), false),
            _ if row[3].text() == "t" => Body::default(),
            _ => Body::harmful("is volatile, and in a language that can't be read"),
        };
        Routine { name: row[0].text(), body }
    };
    Ok(wire.script(sql).await?.into_iter().map(routine).collect())
}
