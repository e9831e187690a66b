//! The `query!` macros. They compile from the descriptions in `tests/.sqlx`; docs/testing.md says how to
//! renew those after changing a query.

use rescind_tests::Engine;

use super::Pool;

struct Item {
    name: String,
    qty: i32,
}

pub async fn run(pool: &Pool, _: Engine) -> sqlx::Result<Vec<String>> {
    let changed =
        sqlx::query!("update item set qty = qty - $1 where name = any($2)", 2, &["bolt".to_owned()]);
    let changed = changed.execute(pool).await?.rows_affected();

    let mut tx = pool.begin().await?;
    let added =
        sqlx::query!(r#"insert into item values ($1, $2, 5) returning id, qty * 2 as "twice!""#, 3, "gear");
    let added = added.fetch_one(&mut *tx).await?;
    let locked =
        sqlx::query_scalar!("select qty from item where id = $1 for update", 1).fetch_one(&mut *tx).await?;
    tx.commit().await?;

    let gone = sqlx::query_as!(
        Item,
        "with gone as (delete from item where id = $1 returning *) select name, qty from gone",
        2
    );
    let gone = gone.fetch_optional(pool).await?.map(|item| (item.name, item.qty));
    Ok(vec![format!("{changed} {} {} {locked} {gone:?}", added.id, added.twice)])
}
