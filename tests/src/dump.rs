//! Every row of every application table, with each value spelt without loss, to compare two states.

use std::collections::BTreeMap;

use crate::TestDb;

/// For each column: the table's name, its FROM clause, the column's name and its lossless expression.
const POSTGRES_COLUMNS: &str = "
    select c.oid::regclass::text, 'only ' || c.oid::regclass::text, a.attname, quote_ident(a.attname) || '::text'
    from pg_class c join pg_attribute a on a.attrelid = c.oid
    where c.relkind = 'r' and a.attnum > 0 and not a.attisdropped
      and c.relnamespace::regnamespace::text not in ('pg_catalog', 'information_schema')";

/// A FLOAT prints only six digits, so it is widened first.
const MYSQL_COLUMNS: &str = "
    select table_name, concat('`', replace(table_name, '`', '``'), '`'), column_name,
           concat('cast(`', replace(column_name, '`', '``'), '`', if(data_type = 'float', ' + 0e0', ''), ' as binary)')
    from information_schema.columns
    where table_schema = database()
      and table_name not in (select table_name from information_schema.views where table_schema = database())";

/// `quote` cuts text at a NUL, so text is spelt in hexadecimal too.
const SQLITE_COLUMNS: &str = r#"
    select t.name, printf('"%w"', t.name), c.name,
           replace('quote(@) || iif(typeof(@) = ''text'', hex(@), '''')', '@', printf('"%w"', c.name))
    from sqlite_schema t, pragma_table_xinfo(t.name) c
    where t.type = 'table' and t.name not glob 'sqlite_*'"#;

type Row = BTreeMap<String, String>;

pub struct Dump(BTreeMap<String, Vec<Row>>);

impl TestDb {
    pub async fn dump(&self) -> Dump {
        let catalogue = self.run(self.engine.pick(POSTGRES_COLUMNS, MYSQL_COLUMNS, SQLITE_COLUMNS)).await;
        let mut tables = BTreeMap::<_, (Vec<&str>, Vec<&str>)>::new();
        for row in &catalogue.rows {
            let [table, source, column, expression] = [0, 1, 2, 3].map(|i| row[i].as_str().expect("a name"));
            let (columns, expressions) = tables.entry((table, source)).or_default();
            columns.push(column);
            expressions.push(expression);
        }
        let mut dump = BTreeMap::new();
        for ((table, source), (columns, expressions)) in tables {
            if !is_own(table) {
                let rows = self.run(&format!("select {} from {source}", expressions.join(", "))).await.rows;
                let named = |row: &Vec<_>| {
                    columns.iter().zip(row).map(|(c, v)| (c.to_string(), format!("{v}"))).collect()
                };
                dump.insert(table.to_owned(), rows.iter().map(named).collect());
            }
        }
        Dump(dump)
    }
}

pub(crate) fn is_own(table: &str) -> bool {
    unqualified(table) == "undo_log" || unqualified(table).starts_with("rescind_")
}

fn unqualified(table: &str) -> &str {
    table.rsplit('.').next().unwrap_or(table)
}

impl Dump {
    /// How this differs from `wanted`, in words, leaving out the columns named `table.column`.
    pub fn difference(&self, wanted: &Self, ignored: &[String]) -> Option<String> {
        if !self.0.keys().eq(wanted.0.keys()) {
            return Some(format!("the tables are {:?}, not {:?}", self.0.keys(), wanted.0.keys()));
        }
        self.0.iter().find_map(|(table, rows)| {
            let compared = |column: &str| {
                ![table, unqualified(table)]
                    .iter()
                    .any(|table| ignored.contains(&format!("{table}.{column}")))
            };
            let mut surplus = BTreeMap::<Vec<_>, i64>::new();
            for (rows, sign) in [(rows, 1), (&wanted.0[table], -1)] {
                for row in rows {
                    *surplus
                        .entry(row.iter().filter(|(column, _)| compared(column)).collect())
                        .or_default() += sign;
                }
            }
            let [extra, missing] = [1, -1].map(|sign| {
                let rows = surplus.iter().filter(|(_, count)| count.signum() == sign).take(2);
                let cells =
                    |row: &Vec<(_, _)>| row.iter().map(|(c, v)| format!("{c}={v:.80}")).collect::<Vec<_>>();
                rows.map(|(row, _)| format!("({})", cells(row).join(" "))).collect::<String>()
            });
            (!extra.is_empty() || !missing.is_empty())
                .then(|| format!("{table} has [{extra}] and lacks [{missing}]"))
        })
    }

    #[track_caller]
    pub fn assert_same(&self, wanted: &Self) {
        if let Some(difference) = self.difference(wanted, &[]) {
            panic!("{difference}");
        }
    }
}
