use super::*;

fn read(body: &str) -> RowEffects {
    RowEffects::read(Flavor::Postgres, &format!("declare v int; begin {body}; end"), None, true)
}

#[test]
fn a_stamp_owes_nothing_to_its_columns_value() {
    for stamp in [
        "new.c := now()",
        "new.c := old.c + 1",
        "new.c = coalesce(new.c, 0) + 1",
        "new.c := new.a * new.b",
        "new.c := auth.uid()",
        "v := clock_timestamp(); if new.a <> old.a then new.c := v; end if",
        "new.c := greatest(now(), old.c + interval '1 ms')",
        "select now() into new.c",
        "if new is distinct from old and new.c is not distinct from old.c then new.c := current_timestamp; end if",
        "if new.a = 1 then new.c := now(); else new.c := null; end if",
    ] {
        let found = read(stamp);
        assert!(found.settings[0].stamp && found.resists == 0 && found.harm.is_none(), "{stamp}: {found:?}");
    }
    for rewrite in [
        "new.c := greatest(old.c, new.c)",
        "new.c := lower(new.c)",
        "new.c := old.a",
        "new.c := old.c + new.a",
        "new.c := least(new.c, cap())",
        "new.c := coalesce(new.c, now())",
        "new.c[1] := 5",
        "new.c := case when new.a < now() then 0 else new.c end",
        "v := old.c; new.c := v",
        "select greatest(old.c, 1) into new.c",
        "if new.c is null then new.c := gen_random_uuid(); end if",
        "if new.a = 0 then new.c := 'out'; end if",
        "if new.a > 0 then return new; end if; new.c := 'out'",
    ] {
        let found = read(rewrite);
        assert!(!found.settings[0].stamp && found.resists & UPDATE != 0, "{rewrite}: {found:?}");
        assert!(found.inputs.contains("c"), "{rewrite}: {found:?}");
    }
}

#[test]
fn branches_on_the_event_are_told_apart() {
    let found = read(
        "if tg_op = 'DELETE' then return old; elsif (tg_op = 'INSERT') then new.a := 1; else new.b := old.b; end if;
         new.c := 2; return new",
    );
    let settings: Vec<_> = found.settings.iter().map(|one| (one.events, one.stamp)).collect();
    assert_eq!(settings, [(INSERT, true), (UPDATE, false), (INSERT | UPDATE, true)]);
    assert_eq!((found.resists, found.rejects), (UPDATE, 0));
}

#[test]
fn a_rejection_can_be_tried_only_if_the_row_alone_decides_it() {
    for (body, rejects) in [
        ("if new.a < 0 then raise exception 'no'; end if", false),
        ("if length(new.a) > 5 then return null; end if", false),
        ("raise exception 'append only'", true),
        ("return null", true),
        ("if new.a < now() then raise exception 'late'; end if", true),
        ("select n into v from cap; if new.a > v then raise exception 'no'; end if", true),
        ("if not allowed(new.a) then raise exception 'no'; end if", true),
    ] {
        let found = read(body);
        assert_eq!((found.rejects != 0, found.resists != 0), (rejects, !rejects), "{body}");
    }
}
