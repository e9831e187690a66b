//! The property test: for random schemas, rows and statements, commit equals a plain run and rollback
//! equals the start. `SEEDS=FIRST..LAST` tries other seeds.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rescind_tests::{Argument, Engine, on_every_engine};

use super::{
    format::{Case, Sql, Step},
    generated_schema::{Key, Schema, literal, pick},
    hold_all,
};

on_every_engine!(commit_and_rollback_are_exact);

async fn commit_and_rollback_are_exact(engine: Engine) {
    let seeds = std::env::var("SEEDS").unwrap_or("1..25".into());
    let (first, last) = seeds.split_once("..").expect("SEEDS is FIRST..LAST");
    let seeds = first.parse().unwrap()..=last.parse().unwrap();
    hold_all(engine, seeds.map(|seed| case(engine, seed)).collect()).await
}

fn case(engine: Engine, seed: u64) -> Case {
    let mut rng = StdRng::seed_from_u64(seed);
    let schema = Schema::generate(engine, &mut rng);
    let mut writer = Writer { schema: &schema, rng, args: Vec::new(), shift: 100 };
    let mut run = Vec::new();
    for _ in 0..12 {
        if writer.rng.random_ratio(1, 6) {
            let end = pick(&mut writer.rng, &[&Step::Release, &Step::RollbackTo]).clone();
            run.extend([Step::Savepoint, writer.step(Writer::safe), writer.step(Writer::safe), end]);
        }
        run.push(writer.step(Writer::any));
    }
    let listing: Vec<_> =
        schema.setup.iter().cloned().chain(run.iter().map(|step| format!("{step:?}"))).collect();
    Case {
        name: format!("seed-{seed}"),
        why: listing.join("\n  "),
        setup: schema.setup,
        run,
        generated: true,
        ..Case::default()
    }
}

/// Writes statements whose outcome does not hang on the order in which a database visits rows.
/// Many break a constraint or match nothing, on purpose.
struct Writer<'s> {
    schema: &'s Schema,
    rng: StdRng,
    args: Vec<Argument>,
    /// Doubles at each use, so that shifted keys never meet.
    shift: i64,
}

impl Writer<'_> {
    fn step(&mut self, write: fn(&mut Self) -> String) -> Step {
        let sql = write(self);
        Step::Sql(Sql { sql, args: std::mem::take(&mut self.args), fails: false })
    }

    /// A literal or a placeholder. Arguments bind in the order of these calls.
    fn number(&mut self, below: i64) -> String {
        let number = self.rng.random_range(0..below);
        if self.rng.random() {
            return number.to_string();
        }
        self.args.push(Argument::Integer(number));
        "?".into()
    }

    fn some_key(&mut self) -> String {
        self.schema.key_values(self.rng.random_range(1..12))
    }

    fn by_key(&mut self) -> String {
        let (columns, values) = (self.schema.key_columns(), self.some_key());
        let pairs: Vec<_> =
            columns.split(", ").zip(values.split(", ")).map(|(c, v)| format!("{c} = {v}")).collect();
        pairs.join(" and ")
    }

    fn filter(&mut self) -> String {
        let key = self.schema.key_columns();
        match self.rng.random_range(0..8) {
            0 => String::new(),
            1 => format!("where qty > {}", self.number(10)),
            2 => format!("where code between {} and {} or code is null", self.number(5), self.number(12)),
            3 => format!("where ({key}) in (select {key} from child where n <= {})", self.number(7)),
            4 => format!("where {} is not null and qty <> {}", self.extra(), self.number(10)),
            _ => format!("where {}", self.by_key()),
        }
    }

    fn extra(&mut self) -> String {
        self.schema.extras.choose(&mut self.rng).unwrap().0.clone()
    }

    fn assignment(&mut self) -> String {
        let (name, kind) = self.schema.extras.choose(&mut self.rng).unwrap();
        format!("{name} = {}", literal(&mut self.rng, kind))
    }

    fn new_rows(&mut self) -> String {
        let first = self.rng.random_range(5..14);
        let keys = first..first + self.rng.random_range(1..4);
        let rows = keys.map(|key| {
            let code = pick(&mut self.rng, &[key, key, key, 2, key + 20]);
            self.schema.row(&mut self.rng, key, code)
        });
        let rows = rows.collect::<Vec<_>>().join(", ");
        format!("into {} ({}) values {rows}", self.schema.parent, self.schema.columns())
    }

    fn returning(&mut self) -> &'static str {
        if self.schema.engine.is_mysql() {
            ""
        } else {
            pick(&mut self.rng, &["", "", " returning code, qty + 1"])
        }
    }

    /// A statement that can't fail, since on PostgreSQL that would end the savepoint around it.
    fn safe(&mut self) -> String {
        let parent = &self.schema.parent;
        match self.rng.random_range(0..6) {
            0 => format!("insert into event (n) values ({}), ({})", self.number(9), self.number(9)),
            1 => format!("update child set n = n + 1 where id > {}", self.number(7)),
            2 => format!("delete from leaf where id = {}", self.number(4)),
            _ => format!("update {parent} set {} {}{}", self.assignment(), self.filter(), self.returning()),
        }
    }

    fn any(&mut self) -> String {
        let Schema { engine, parent, .. } = self.schema;
        let key = self.schema.key_columns();
        let joined =
            if self.schema.key == Key::Composite { "p.k = c.k and p.part = c.part" } else { "p.k = c.k" };
        match self.rng.random_range(0..17) {
            0 => format!("insert {}{}", self.new_rows(), self.returning()),
            1 if engine.is_mysql() => format!("insert ignore {}", self.new_rows()),
            1 => format!("insert {} on conflict do nothing{}", self.new_rows(), self.returning()),
            2 | 3 => {
                let (rows, set) = (self.new_rows(), self.assignment());
                match engine.is_mysql() {
                    true => format!("insert {rows} on duplicate key update qty = qty + values(qty), {set}"),
                    false => format!(
                        "insert {rows} on conflict ({key}) do update set qty = {parent}.qty + excluded.qty, {set}{}",
                        self.returning()
                    ),
                }
            }
            4 if !engine.is_postgres() => format!("replace {}", self.new_rows()),
            4 => format!(
                "with gone as (delete from child where n < {} returning n) insert into event (n) select count(*) from gone",
                self.number(5)
            ),
            5 => format!(
                "update {parent} set qty = qty - {}, {} {}",
                self.number(5),
                self.assignment(),
                self.filter()
            ),
            6 => format!("update {parent} set code = {} where {}", self.number(12), self.by_key()),
            7 => format!("update {parent} set code = null {}", self.filter()),
            8 if matches!(self.schema.key, Key::Integer | Key::Composite) => {
                self.shift *= 2;
                let floor = self.number(10);
                format!("update {parent} set k = k + {} where qty > {floor}", self.shift)
            }
            8 => format!("update {parent} set k = {} where {}", self.some_key(), self.by_key()),
            9 => format!("delete from {parent} where {}{}", self.by_key(), self.returning()),
            10 => format!("delete from {parent} {}", self.filter()),
            11 => format!("insert into child values ({}, {}, 0)", self.number(20), self.some_key()),
            12 => format!("delete from child where n = {}", self.number(7)),
            13 if engine.is_mysql() => {
                format!("update child c join {parent} p on {joined} set c.n = c.n + p.qty")
            }
            13 => format!("update child as c set n = c.n + p.qty from {parent} p where {joined}"),
            14 => format!("insert into event (n) select qty from {parent} {} order by qty", self.filter()),
            15 if *engine != Engine::Sqlite => {
                format!("select code, qty from {parent} {} for update", self.filter())
            }
            _ => self.safe(),
        }
    }
}
