//! A MERGE that can't return its old rows: lock those that it joins, run it, and find the versions that it wrote.
//!
//! The server's counts of inserted and deleted rows then show whether it changed a row that was not locked.

use crate::{
    capture::{Change, Effect, Row, Statement, Target, Watch, targets},
    dialect::{Dialect, Form, Query, Result, refusal},
    schema::{Site, Table, UPDATE},
    sql::{Flavor::Postgres, Splice},
};

/// A write has a transaction or a savepoint to itself, whose id is the session's youngest.
const OWN_ID: &str = "(SELECT transactionid FROM pg_catalog.pg_locks
    WHERE pid = pg_backend_pid() AND locktype = 'transactionid' ORDER BY age(transactionid) LIMIT 1)";

pub(super) async fn capture(site: &mut Site<'_>, statement: &Statement<'_>) -> Result<Option<Vec<Change>>> {
    let (source, write) = (&statement.plan.source, &statement.writes[0]);
    let Target { table, effect, item } = &targets(site, write).await?.remove(0);
    site.admit(table, effect.events, statement.undoable).await?;
    if write.with.ctes.iter().any(|cte| cte.name == table.name.table) {
        return Err(refusal("a WITH entry has the name of its table; rename that"));
    }
    let set = write.assignments.iter().flat_map(|one| Effect::assigned(one, write, item, table));
    let set: Vec<_> = set.collect();
    let indirect = |at: &usize| table.columns[*at].generated || table.is_set(*at, UPDATE);
    let moves = |at: &usize| set.contains(at) || (!set.is_empty() && indirect(at));
    if table.children.iter().any(|key| table.columns_named(&key.referenced).iter().any(moves)) {
        return Err(refusal("this MERGE may change a value that other rows point to; use UPDATE for that"));
    }
    let alias = Postgres.quote(&item.alias);
    let select = |joins: bool, ending: &str| {
        let mut sql = Splice::new(source);
        sql.piece(write.with.span).text("SELECT ").text(&super::Postgres.image(table, &alias));
        sql.text(" FROM").piece(write.table_list);
        if joins {
            sql.text("JOIN").piece(write.joined);
        }
        sql.text(ending);
        Query::new(Form::Borrowed, sql.finish().unwrap_or_default())
    };
    let by_source = source.top(write.body).any(|at| source.is(at, "by") && source.is(at + 1, "source"));
    let lock = if table.rights & UPDATE == 0 { String::new() } else { format!("FOR UPDATE OF {alias}") };
    let (mut watch, joined) = (Watch::default(), site.images(table, select(!by_source, &lock)).await?);
    joined.iter().for_each(|row| watch.before(table, row.clone(), true));
    if source.find(write.body, &["delete"]) < write.body.end {
        watch.descend(site, table, &Effect::deletion(), &joined).await?;
    }

    let earlier = counts(site, table).await?;
    let reply = site.wire.run(Query::new(Form::Answer, source.original())).await?;
    if reply.affected == 0 {
        let unchanged = |row: Row| Change::new(table, Some(row.clone()), Some(row));
        return Ok(Some(joined.into_iter().map(unchanged).collect()));
    }
    let later = counts(site, table).await?;
    let [inserted, updated, deleted] = [0, 1, 2].map(|at| later[at] - earlier[at]);
    if inserted + updated + deleted == 0 {
        return Err(refusal("the rows of a MERGE can't be told while `track_counts` is off"));
    }
    // Its rows usually meet its condition, which spares a scan of the table.
    let own = format!("WHERE {alias}.xmin = {OWN_ID}");
    let mut written = site.images(table, select(true, &format!("{own} GROUP BY 1"))).await?;
    if written.len() as i64 != inserted + updated {
        written = site.images(table, select(false, &own)).await?;
    }
    for row in written {
        watch.expect(table, row.key(table));
        watch.after(table, row);
    }
    watch.reread(site).await?;
    Ok((watch.tally(table).0 == inserted - deleted).then(|| watch.changes(true)))
}

/// How many rows the session has inserted into the table, updated and deleted.
async fn counts(site: &mut Site<'_>, table: &Table) -> Result<Vec<i64>> {
    let sums = ["inserted", "updated", "deleted"]
        .map(|verb| format!("sum(pg_stat_get_xact_tuples_{verb}(id))::text"));
    let (sums, id) = (sums.join(", "), table.id);
    let sql = format!(
        "SELECT {sums} FROM (SELECT {id}::oid UNION SELECT relid FROM pg_partition_tree({id})) AS tree (id)"
    );
    Ok(site.wire.rows(Query::own(sql, [])).await?.concat().iter().map(|count| count.int()).collect())
}
