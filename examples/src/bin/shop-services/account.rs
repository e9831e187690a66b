//! The account service: an axum participant. One layer is all that it adds.

use std::collections::BTreeMap;

use anyhow::Result;
use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use rescind::Rescind;
use serde::{Deserialize, Serialize};

use crate::{db::Db, serve::Serve};

type Refusal = (StatusCode, String);

#[derive(Deserialize, Serialize)]
pub struct Charge {
    pub customer: i64,
    pub amount: u32,
}

pub async fn run(rescind: &Rescind, db: &Db, serve: &Serve) -> Result<()> {
    db.migrate("CREATE TABLE IF NOT EXISTS customers (id BIGINT PRIMARY KEY, balance BIGINT NOT NULL)")
        .await?;
    if db.pairs("SELECT id, balance FROM customers", &[]).await?.is_empty() {
        db.migrate("INSERT INTO customers VALUES (1, 100), (2, 1000)").await?;
    }
    let routes = Router::new().route("/charge", post(charge)).route("/balances", get(balances));
    serve.run(routes.layer(rescind.layer()).with_state(db.clone())).await
}

async fn charge(
    State(db): State<Db>,
    Json(Charge { customer, amount }): Json<Charge>,
) -> Result<(), Refusal> {
    let charge = "UPDATE customers SET balance = balance - $1 WHERE id = $2 AND balance >= $3";
    match db.execute(charge, &[amount.into(), customer, amount.into()]).await.map_err(internal)? {
        0 => Err((StatusCode::PAYMENT_REQUIRED, format!("customer {customer} can't pay {amount}"))),
        _ => Ok(()),
    }
}

async fn balances(State(db): State<Db>) -> Result<Json<BTreeMap<i64, i64>>, Refusal> {
    db.pairs("SELECT id, balance FROM customers", &[]).await.map(Json).map_err(internal)
}

fn internal(error: sqlx::Error) -> Refusal {
    (StatusCode::INTERNAL_SERVER_ERROR, rescind::Error::from(error).to_string())
}
