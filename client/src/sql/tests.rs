use super::{
    Flavor::{MySql, Postgres, Sqlite},
    *,
};

fn plan(flavor: Flavor, sql: &str) -> Plan {
    Plan::new(flavor, sql, 20)
}

fn summary(flavor: Flavor, sql: &str) -> String {
    let plan = plan(flavor, sql);
    let aliases =
        |tables: &[FromItem]| tables.iter().map(|item| item.alias.clone()).collect::<Vec<_>>().join(",");
    let describe = |write: &Write| {
        format!("{:?} {} where {}", write.verb, aliases(&write.tables), plan.source.text(write.filter))
    };
    match &plan.action {
        Action::Write { writes, .. } => writes.iter().map(describe).collect::<Vec<_>>().join("; "),
        Action::LockingRead(selects) => {
            format!("Lock {}", aliases(&Vec::from_iter(selects[0].tables.iter().map(|one| one.item.clone()))))
        }
        Action::Refused(_) => "Refused".into(),
        Action::Unreadable(_) => "Unreadable".into(),
        other => format!("{other:?}"),
    }
}

#[test]
fn statements_are_divided_into_their_clauses() {
    let cases = [
        (MySql, "update ignore low_priority t set a = a--1 where id = 1 # or 2", "Update t where id = 1"),
        (MySql, "update t, o x set t.a = 1", "Update t,x where"),
        (MySql, "delete t.* from t join u using (id) where u.a mod 2", "Delete t,u where u.a mod 2"),
        (MySql, "update t set a = 'é\\'\n/*!' where b = 'ü' limit 1", "Update t where b = 'ü'"),
        (MySql, "update t set a = 1 /*!50000 , b = 2 */", "Refused"),
        (MySql, "select 1 /*! ; delete from t */", "Refused"),
        (MySql, "select /*!40001 sql_no_cache */ a from t", "Read"),
        (MySql, "select a from t lock in share mode", "Lock t"),
        (MySql, "set @@session.autocommit = 0", "Refused"),
        (Postgres, "update t set a = b is distinct from c from u where x", "Update t,u where x"),
        (
            Postgres,
            "with d as (delete from t returning *) insert into u table d",
            "Delete t where ; Insert u where",
        ),
        (Postgres, "select 1 from a join b on true for no key update of b", "Lock b"),
        (Postgres, "(select 1 from a) limit 1 for update", "Lock a"),
        (
            Postgres,
            "select 1 from (with w as (table x) select * from w, a) d, (values (1)) v for share",
            "Lock a",
        ),
        (Postgres, "select substring(a for 2) from t", "Read"),
        (Postgres, "select * into copy from t", "Refused"),
        (Postgres, "select 1; end; delete from t", "Refused"),
        (Postgres, "explain delete from t", "Read"),
        (Postgres, "set local statement_timeout = 5", "Setting"),
        (Postgres, "select 'open", "Unreadable"),
        (
            Sqlite,
            "insert into t values (1) on conflict (a) do nothing on conflict do update set a = 1 where z",
            "Insert t where z",
        ),
    ];
    for (flavor, sql, expected) in cases {
        assert_eq!(summary(flavor, sql).trim(), expected, "{sql}");
    }
    assert_eq!(summary(Sqlite, &format!("select {}1{}", "(".repeat(21), ")".repeat(21))), "Refused");
}

#[test]
fn no_cut_of_a_statement_panics() {
    let statements = [
        "with recursive a (x) as (select 1) search depth first by x set o , b as ( update t set ( a , b ) = ( 1 , 2 ) \
         from u where a in ( 1 ) returning * ) select x from b , t as q where a = 1 order by 1 for update of q",
        "insert or replace into s . t as x ( a ) overriding system value values ( ? ) as n on conflict do update set a = 1",
        "delete from a . * using a join b on a . x = b . x where x between 1 and 2 limit 1 returning x",
        "explain analyze merge into t using u on true when matched then delete",
    ];
    for words in statements.map(|sql| sql.split(' ').collect::<Vec<_>>()) {
        for from in 0..words.len() {
            for to in from..=words.len() {
                let sql = [&words[..from], &words[to..]].concat().join(" ");
                for flavor in [Postgres, MySql, Sqlite] {
                    assert!(!summary(flavor, &sql).is_empty(), "{sql}");
                }
            }
        }
    }
}

#[test]
fn only_constants_pin_a_column() {
    let pinned = |filter: &str| {
        let plan = plan(Postgres, &format!("delete from t where {filter}"));
        let Action::Write { writes, .. } = &plan.action else { panic!("{filter}") };
        let subjects = writes[0].pins.iter().flat_map(|pin| pin.subjects.clone());
        subjects
            .map(|subject| match subject {
                Subject::Column(one) => one.column,
                Subject::Expression(gist) => gist,
            })
            .collect::<String>()
    };
    assert_eq!(pinned("a = $1::int and (b in (1, 2) and 3 = t.c) and d between 1 and e = 2"), "abc");
    assert_eq!(pinned("(a, b) in ((1, 2), (3, 4))"), "ab");
    assert_eq!(pinned("a = 1 and b = 2 or c = 3"), "");
    assert_eq!(pinned("a = 1 and b = 2 or a = 3"), "a");
    assert_eq!(pinned("LOWER((t.a)::character varying(9)) = lower($1)"), "lower a ");
    assert_eq!(pinned("a = b + 1 and c = random() and d in (select 1 from u)"), "");
    assert_eq!(pinned("a in (select unnest($1))"), "a");
}

#[test]
fn a_counter_shares_only_if_it_is_moved_and_bounded() {
    let usage = |rest: &str| {
        let plan = plan(Postgres, &format!("update t set {rest}"));
        let Action::Write { writes, .. } = &plan.action else { panic!("{rest}") };
        let usage = counter_use(&plan.source, &writes[0], &|name| name == "n" || name == "m");
        usage.may_share.then(|| usage.bounds.first().map(|bound| bound.1))
    };
    assert_eq!(usage("n = n - $1, at = now() where id = 1"), Some(None));
    assert_eq!(usage("n = n - 1 where n - 1 >= 0 returning id"), Some(Some(Direction::Falling)));
    assert_eq!(usage("n = 1 + n where cap - n > 0"), Some(Some(Direction::Rising)));
    for exclusive in [
        "n = 5",
        "n = 5 - n",
        "n = n * 2",
        "n = n + m",
        "n = n + 1, a = 1",
        "n = n + 1 where n = 3",
        "n = n + 1 returning *",
    ] {
        assert_eq!(usage(exclusive), None, "{exclusive}");
    }
}
