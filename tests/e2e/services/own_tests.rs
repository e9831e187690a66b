//! How users test their own code: each `#[sqlx::test]` gets a database, embeds a coordinator, and runs beside
//! the others. They write the same key, and nothing is shared, so none waits for another.

use rescind::Rescind;

async fn sell_one(pool: sqlx::SqlitePool, payment: anyhow::Result<()>) -> anyhow::Result<i64> {
    sqlx::raw_sql(
        "create table stock (id integer primary key, qty integer); insert into stock values (1, 10)",
    )
    .execute(&pool)
    .await?;
    let coordinator = rescind_coordinator::embed().await?;
    let rescind = Rescind::new(coordinator.address())?;
    let stock = rescind.wrap(pool);

    let sale = rescind.begin("sale").await?;
    sale.scope(sqlx::query("update stock set qty = qty - 1 where id = 1").execute(&stock)).await?;
    match payment {
        Ok(()) => sale.commit().await?,
        Err(_) => sale.rollback().await?,
    }
    Ok(sqlx::query_scalar("select qty from stock").fetch_one(&stock).await?)
}

#[sqlx::test(migrations = false)]
async fn a_paid_sale_takes_the_stock(pool: sqlx::SqlitePool) {
    assert_eq!(sell_one(pool, Ok(())).await.unwrap(), 9);
}

#[sqlx::test(migrations = false)]
async fn a_declined_sale_puts_it_back(pool: sqlx::SqlitePool) {
    assert_eq!(sell_one(pool, Err(anyhow::anyhow!("declined"))).await.unwrap(), 10);
}
