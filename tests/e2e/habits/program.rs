//! What sqlx programs do, written with no thought of Rescind. Returns all that it saw.

use futures_util::TryStreamExt;
use rescind_tests::Engine;
use sqlx::{AssertSqlSafe, Executor, FromRow, QueryBuilder, Row, SqlSafeStr, Statement};

use super::{Acquire, Connection, Db, Pool, Transaction};

#[derive(FromRow)]
struct Item {
    name: String,
    qty: i32,
}

pub async fn run(pool: &Pool, engine: Engine) -> sqlx::Result<Vec<String>> {
    let sql = |text: &str| AssertSqlSafe(engine.spell(text));
    let mut seen = Vec::new();

    let update = sqlx::query(sql("update item set qty = qty - ? where name = ?")).bind(2).bind("bolt");
    seen.push(update.execute(pool).await?.rows_affected().to_string());
    seen.push(pool.execute("update item set qty = qty + 1").await?.rows_affected().to_string());
    seen.push(
        sqlx::raw_sql("delete from item where id = 9").execute(pool).await?.rows_affected().to_string(),
    );

    let mut insert = QueryBuilder::<Db>::new("insert into item (id, name, qty) ");
    insert.push_values([(3, "gear"), (4, "cam")], |mut row, (id, name)| {
        row.push_bind(id).push_bind(name).push_bind(id * 10);
    });
    seen.push(insert.build().persistent(false).execute(pool).await?.rows_affected().to_string());

    let duplicate = sqlx::query("insert into item values (5, 'nut', 0)").execute(pool).await.unwrap_err();
    let duplicate = duplicate.as_database_error().unwrap();
    seen.push(format!(
        "{} {:?} {:?}",
        duplicate.is_unique_violation(),
        duplicate.code(),
        duplicate.constraint()
    ));
    let missing = sqlx::query("select 1 from item where id = 9").fetch_one(pool).await;
    assert!(matches!(missing, Err(sqlx::Error::RowNotFound)));

    let prepared = pool.prepare(sql("update item set qty = qty * 2 where id = ?").into_sql_str()).await?;
    seen.push(prepared.query().bind(4).execute(pool).await?.rows_affected().to_string());

    let mut tx = pool.begin().await?;
    restock(&mut tx).await?;
    with_savepoints(&mut tx).await?;
    in_its_own_transaction(&mut tx).await?;
    seen.push(count(&mut *tx).await?.to_string());
    tx.commit().await?;

    let mut abandoned = pool.begin().await?;
    sqlx::query("delete from item").execute(&mut *abandoned).await?;
    drop(abandoned);

    let mut connection = pool.acquire().await?;
    restock(&mut connection).await?;
    in_its_own_transaction(&mut *connection).await?;
    drop(connection);
    in_its_own_transaction(pool).await?;
    seen.push(count(pool).await?.to_string());

    let gear: Option<(i32, String)> =
        sqlx::query_as(sql("select id, name from item where qty > ? and id = 3"))
            .bind(0)
            .fetch_optional(pool)
            .await?;
    seen.push(format!("{gear:?}"));
    let items: Vec<Item> = sqlx::query_as("select * from item order by id").fetch_all(pool).await?;
    seen.extend(items.iter().map(|item| format!("{} {}", item.name, item.qty)));
    let mut rows = sqlx::query("select name from item order by name").fetch(pool);
    while let Some(row) = rows.try_next().await? {
        seen.push(row.try_get("name")?);
    }
    Ok(seen)
}

async fn restock(connection: &mut Connection) -> sqlx::Result<()> {
    sqlx::query("update item set qty = qty + 100 where id = 1").execute(&mut *connection).await?;
    connection.execute("update item set qty = qty + 200 where id = 2").await?;
    Ok(())
}

async fn with_savepoints(tx: &mut Transaction<'_, Db>) -> sqlx::Result<()> {
    sqlx::query("delete from item where id = 4").execute(&mut **tx).await?;

    let mut kept = tx.begin().await?;
    sqlx::query("insert into item values (6, 'rod', 6)").execute(&mut *kept).await?;
    let mut failed = kept.begin().await?;
    sqlx::query("delete from item where id = 6").execute(&mut *failed).await?;
    assert!(sqlx::query("insert into item values (1, 'again', 0)").execute(&mut *failed).await.is_err());
    failed.rollback().await?;
    kept.commit().await?;

    let mut dropped = tx.begin().await?;
    sqlx::query("update item set qty = 0").execute(&mut *dropped).await?;
    Ok(())
}

// sqlx's own advice for a function that takes any `Acquire` and must be Send.
#[allow(clippy::manual_async_fn)]
fn in_its_own_transaction<'a, 'c>(
    source: impl Acquire<'c, Database = Db> + Send + 'a,
) -> impl Future<Output = sqlx::Result<()>> + Send + 'a {
    async move {
        let mut tx = source.begin().await?;
        sqlx::query("update item set qty = qty + 1 where id = 3").execute(&mut *tx).await?;
        tx.commit().await
    }
}

async fn count(executor: impl Executor<'_, Database = Db>) -> sqlx::Result<i64> {
    sqlx::query_scalar("select count(*) from item").fetch_one(executor).await
}
