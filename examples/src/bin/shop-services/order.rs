//! The order service: the initiator. It wraps the checkout in a transaction, and its two clients carry it on.

use anyhow::Result;
use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use rescind::{HttpClient, Propagate, Rescind};
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

use crate::{
    account::Charge,
    db::Db,
    serve::Serve,
    stock::proto::{ListRequest, TakeRequest, stock_client::StockClient},
};

#[derive(Clone)]
struct Shop {
    rescind: Rescind,
    db: Db,
    stock: StockClient<Propagate<Channel>>,
    http: HttpClient,
    account: String,
}

#[derive(Clone, Copy, Deserialize)]
struct Basket {
    customer: i64,
    item: i64,
    quantity: i64,
}

pub async fn run(rescind: &Rescind, db: &Db, serve: &Serve, stock: &str, account: &str) -> Result<()> {
    db.migrate(
        "CREATE TABLE IF NOT EXISTS purchases \
         (id BIGINT PRIMARY KEY, customer BIGINT NOT NULL, item BIGINT NOT NULL, quantity BIGINT NOT NULL)",
    )
    .await?;

    // It fails only if a provider is there already.
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it needs only a C compiler")]
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
    let (mut stock, mut http) =
        (Endpoint::from_shared(stock.to_owned())?, reqwest::Client::builder().no_proxy());
    if let Some(pem) = serve.authority()? {
        stock = stock.tls_config(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&pem)))?;
        http = http.tls_certs_only([reqwest::Certificate::from_pem(&pem)?]);
    }
    let shop = Shop {
        rescind: rescind.clone(),
        db: db.clone(),
        stock: StockClient::new(Propagate::channel(stock.connect_lazy())),
        http: HttpClient::new(http, [account])?,
        account: account.trim_end_matches('/').to_owned(),
    };
    let routes = Router::new().route("/checkout", post(checkout)).route("/", get(overview));
    serve.run(routes.layer(rescind.layer()).with_state(shop)).await
}

async fn checkout(State(shop): State<Shop>, Json(basket): Json<Basket>) -> Result<Json<Value>, Failure> {
    shop.rescind.retrying("checkout", || buy(shop.clone(), basket)).await.map(Json)
}

async fn buy(mut shop: Shop, Basket { customer, item, quantity }: Basket) -> Result<Value, Failure> {
    let order = rand::random_range(1..1 << 53);
    shop.db
        .execute("INSERT INTO purchases VALUES ($1, $2, $3, $4)", &[order, customer, item, quantity])
        .await?;

    let price = match shop.stock.take(TakeRequest { item, quantity }).await {
        Ok(reply) => reply.into_inner().price,
        Err(status) => {
            let code = match status.code() {
                tonic::Code::InvalidArgument => StatusCode::BAD_REQUEST,
                tonic::Code::FailedPrecondition => StatusCode::CONFLICT,
                _ => StatusCode::BAD_GATEWAY,
            };
            return Err(Failure(code, status.message().to_owned()));
        }
    };

    let charge = Charge { customer, amount: price.try_into()? };
    let request = shop.http.plain().post(format!("{}/charge", shop.account)).json(&charge);
    let reply = shop.http.send(request).await?;
    if !reply.status().is_success() {
        return Err(Failure(reply.status(), reply.text().await?));
    }
    Ok(
        json!({"order": order, "paid": price, "transaction": rescind::current_xid().map(|xid| xid.to_string())}),
    )
}

async fn overview(State(mut shop): State<Shop>) -> Result<Json<Value>, Failure> {
    let orders = shop.db.pairs("SELECT item, count(*) FROM purchases GROUP BY item", &[]).await?;
    let stock = shop.stock.list(ListRequest {}).await?.into_inner().left;
    let balances: Value =
        shop.http.send(shop.http.plain().get(format!("{}/balances", shop.account))).await?.json().await?;
    Ok(Json(json!({"orders_by_item": orders, "stock": stock, "balances": balances})))
}

struct Failure(StatusCode, String);

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, Json(json!({"error": self.1}))).into_response()
    }
}
