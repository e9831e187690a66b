//! Reads PostgreSQL's catalog.

use serde::Deserialize;

use super::{
    literal,
    routines::fill,
    values::{RANGE_START, SCHEMA_END, type_sql},
};
use crate::{
    dialect::Result,
    schema::{
        Column, DELETE, Entry, EntryKind, ForeignKey, INSERT, Part, Rule, Site, Table, Term, Trigger, UPDATE,
    },
    sql::{Body, CLOCK, Flavor::Postgres, Name, RowEffects, Source},
};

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
    /// Those of its indexes and partition keys.
    expressions: Vec<String>,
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
    equality: Option<String>,
    hashable: bool,
    sendable: bool,
    /// For a multirange, the schema and name of its ranges' type.
    range: Option<[String; 2]>,
    not_null: bool,
    generated: bool,
    identity: bool,
    default: Option<String>,
    checks: Vec<Check>,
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
    operator: Option<String>,
    column: Option<String>,
    sql: String,
    hashable: bool,
    collation: Option<String>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    valid: bool,
    on_delete: String,
    on_update: String,
    deferrable: bool,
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
    sql: String,
    /// Why a stored row may break it.
    lapse: Option<String>,
    /// For a column's: the expressions of `value` that lead to what it checks.
    #[serde(default)]
    path: Vec<String>,
    /// The only partition that it holds for.
    partition: Option<u32>,
}

#[derive(Deserialize)]
struct TriggerFunction {
    name: String,
    bits: u8,
    function_id: u32,
    function: String,
    body: String,
    language: String,
    argument: String,
    when: Option<String>,
    deferrable: bool,
}

/// A hash of the catalog rows' versions, which any DDL on the table changes.
pub(super) fn shape_sql(table: &str, partitioned: bool, role: &str) -> String {
    let among = match partitioned {
        true => {
            "ANY (ARRAY(SELECT relid FROM pg_partition_tree(c.oid) UNION SELECT * FROM pg_partition_ancestors(c.oid)))"
        }
        false => "c.oid",
    };
    format!(
        "(SELECT md5(record_send(ROW(c.oid, c.xmin, {role}, \
         ARRAY(SELECT xmin FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0), \
         ARRAY(SELECT xmin FROM pg_index WHERE indrelid = {among}), \
         CASE WHEN relhastriggers OR relkind = 'p' THEN ARRAY(SELECT ROW(t.xmin, CASE WHEN NOT tgisinternal THEN \
         (SELECT xmin FROM pg_proc WHERE oid = tgfoid) END) FROM pg_trigger t WHERE tgrelid = {among}) END))) \
         FROM pg_class c WHERE c.oid = to_regclass({table}))"
    )
    .replace("FROM pg_", "FROM pg_catalog.pg_")
}

pub(super) async fn load(site: &mut Site<'_>, name: &Name) -> Result<Option<Table>> {
    let written = literal(&name.quoted(Postgres));
    let shapes = [false, true].map(|partitioned| shape_sql(&written, partitioned, "current_user"));
    let definition =
        fill(include_str!("table.sql"), &[("table", written.clone()), ("role", literal(site.role))]);
    // The shape is read first: if a migration comes between the two, the definition is only read again.
    // The planner overrates the query, and would spend seconds compiling it.
    let sql = format!(
        "SELECT {}, {}, set_config('rescind.jit', current_setting('jit'), true), set_config('jit', 'off', true);
         {};
         SELECT FROM set_config('jit', current_setting('rescind.jit'), true) WHERE set_config IS NULL",
        shapes[0],
        shapes[1],
        definition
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
    let functions: Vec<_> = found.triggers.iter().map(|trigger| trigger.function_id.to_string()).collect();
    let drift = match (found.partitioned, functions.join(", ")) {
        (true, _) => table.shape_sql.clone(),
        (_, ids) if ids.is_empty() => "0".into(),
        (_, ids) => format!("ARRAY(SELECT xmin FROM pg_catalog.pg_proc WHERE oid IN ({ids}))"),
    };
    table.witness_sql = super::witness::witness_sql(&written, found.id, &drift);
    found.columns.iter().for_each(|attribute| table.add_column(attribute.column()));
    found.indexes.iter().for_each(|index| add_index(&mut table, &found.columns, index));
    found.foreign_keys.iter().for_each(|key| add_foreign_key(&mut table, &found.columns, key));
    add_checks(&mut table, &found);
    found.triggers.iter().for_each(|one| table.add_trigger(one.trigger(), &site.catalog.options));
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
        let size = self.declared.as_deref().and_then(|declared| declared.split(['(', ')']).nth(1));
        let cast = match size.filter(|_| self.kind() == "bpchar") {
            Some(size) => format!(
                "CAST(rpad(CAST(\0 AS bpchar)::text, greatest({size}, length(CAST(\0 AS bpchar)))) AS bpchar)"
            ),
            None => format!("CAST(\0 AS {})", declared.clone().unwrap_or_else(|| type_sql(&self.kind()))),
        };
        let collate = self.collation.iter().map(|name| format!(" COLLATE {name}")).collect::<String>();
        Column {
            name: self.name.clone(),
            id: self.id,
            read: "\0".into(),
            exact_number: matches!(self.kind().as_str(), "int2" | "int4" | "int8")
                || (self.type_name == "numeric" && declared.is_some()),
            cast: cast + &collate,
            equality: self.equality.clone(),
            // With its size where that shapes its values, so that a change of that converts the old ones.
            kind: match (&self.range, size) {
                (Some([schema, name]), _) => {
                    format!("{}{RANGE_START}{schema}{SCHEMA_END}{name}", self.kind())
                }
                (_, Some(size)) if rounds || self.kind() == "bpchar" => format!("{}({size})", self.kind()),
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
        comparable(&self.name, sql, collation, self.hashable)
    }
}

fn comparable(signature: &str, sql: String, collation: Option<&String>, hashable: bool) -> Part {
    let collated = collation.iter().fold(sql, |sql, name| format!("{sql} COLLATE {name}"));
    Part { signature: signature.into(), sql: if hashable { collated } else { by_bytes(&collated) } }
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

impl Check {
    fn lapse(&self) -> Option<String> {
        let timed = Source::read(Postgres, &self.sql).is_ok_and(|source| source.has(source.whole(), CLOCK));
        self.lapse.clone().or(timed.then(|| format!("it has come to break the constraint {}", self.name)))
    }
}

fn add_checks(table: &mut Table, found: &Definition) {
    for check in &found.checks {
        table.note_check(&check.sql);
        if let Some(why) = check.lapse() {
            let there: String = check.partition.iter().map(|id| format!("\0tableoid = {id} AND ")).collect();
            table.add_entry(Entry::unrestorable(
                why,
                Vec::new(),
                &(there + &unqualified(&format!("NOT ({})", check.sql))),
            ));
        }
    }
    for (at, attribute) in found.columns.iter().enumerate() {
        for (check, why) in attribute.checks.iter().filter_map(|check| Some((check, check.lapse()?))) {
            let column = format!("(SELECT \0{} AS value)", table.columns[at].sql);
            let values = check
                .path
                .iter()
                .fold(column, |outer, step| format!("(SELECT {step} AS value FROM {outer} AS v)"));
            let broken = format!("EXISTS (SELECT FROM {values} AS v WHERE NOT ({}))", check.sql);
            table.add_entry(Entry::unrestorable(why, vec![at], &broken));
        }
    }
    let checks = found.checks.iter().chain(found.columns.iter().flat_map(|attribute| &attribute.checks));
    for sql in checks.map(|check| &check.sql).chain(&found.expressions) {
        table.row_calls.add(Body::read(Postgres, sql).calls);
    }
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
        None => comparable(&part.sql, format!("({})", part.sql), part.collation.as_ref(), part.hashable),
    };
    let scoped = |sql: String| if plain { sql } else { unqualified(&sql) };
    let parts = || index.parts.iter().map(part).collect::<Vec<_>>();
    let terms = |table: &Table| {
        let equality = |name: &String| table.columns[table.column(name)?].equality.clone();
        let term = |part: &IndexPart| Term {
            operator: part.operator.clone().or_else(|| part.column.as_ref().and_then(equality)),
            collate: part.collation.iter().map(|name| format!(" COLLATE {name}")).collect(),
            ..table.term(part.column.as_deref(), &format!("({})", part.sql))
        };
        index.parts.iter().map(term).collect::<Vec<_>>()
    };
    if index.unique {
        let kind = EntryKind::Unique { deferrable: index.deferrable };
        let join = |parts| scoped(hash(parts, index.nulls_equal, index.predicate.as_ref()));
        let entry = Entry::new(kind, &table.label, parts(), columns.clone(), plain, join)
            .only_where(index.predicate.as_deref())
            .over(terms(table));
        let entry = table.add_entry(entry);
        if index.whole {
            table.offer_key(entry);
        }
    }
    if index.exclusion {
        let join = |parts: Vec<String>| {
            scoped(hash(parts.iter().map(|sql| by_bytes(sql)).collect(), false, index.predicate.as_ref()))
        };
        let entry = Entry::new(EntryKind::Exclusion, &table.label, parts(), columns, false, join);
        table.add_entry(entry.only_where(index.predicate.as_deref()).over(terms(table)));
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
        deferrable: found.deferrable,
        acts_at_once: found.on_delete != "a" || found.on_update != "a",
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
        let pairs = found.referenced.iter().zip(&own).map(|(theirs, own)| {
            let equals = theirs.equality.as_deref().unwrap_or("=");
            format!("rescind_parent.{} {equals} {own}", Postgres.quote(&theirs.name))
        });
        let (parent, pairs) = (key.parent.quoted(Postgres), pairs.collect::<Vec<_>>().join(" AND "));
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
        let [each_row, before, insert, delete, update] = [1, 2, 4, 8, 16].map(|bit| self.bits & bit != 0);
        let events = INSERT * u8::from(insert) + UPDATE * u8::from(update) + DELETE * u8::from(delete);
        let (name, when) = (self.name.clone(), self.when.as_deref());
        let (text, mut row) = match self.language.as_str() {
            "plpgsql" => {
                (self.body.as_str(), RowEffects::read(Postgres, &self.body, when, each_row && before))
            }
            _ if STAMPING_FUNCTIONS.contains(&self.function.as_str()) => {
                ("", RowEffects::stamping(self.argument.clone()))
            }
            _ if self.function == "suppress_redundant_updates_trigger" => ("", RowEffects::default()),
            _ => return Trigger::unreadable(name, events, "is in a language that can't be read"),
        };
        row.settings.retain(|_| each_row && before);
        // It would not fire before the commit, so there is no trying it.
        row.rejects |= if self.deferrable { row.resists } else { 0 };
        let text = format!("{}; {text}", when.unwrap_or_default());
        Trigger::new(name, events, &text, Body::read(Postgres, &text), row)
    }
}
