//! The stock service: a tonic participant. One layer is all that it adds.

use anyhow::Result;
use rescind::Rescind;
use tonic::{Request, Response, Status, service::Routes};
use tower::Layer;

use self::proto::{
    ListReply, ListRequest, TakeReply, TakeRequest,
    stock_server::{Stock, StockServer},
};
use crate::{db::Db, serve::Serve};

pub mod proto {
    tonic::include_proto!("shop");
}

pub async fn run(rescind: &Rescind, db: &Db, serve: &Serve) -> Result<()> {
    db.migrate(
        "CREATE TABLE IF NOT EXISTS items (id BIGINT PRIMARY KEY, price BIGINT NOT NULL, quantity BIGINT NOT NULL)",
    )
    .await?;
    if db.pairs("SELECT id, quantity FROM items", &[]).await?.is_empty() {
        db.migrate("INSERT INTO items VALUES (1, 30, 10), (2, 500, 3)").await?;
    }
    serve.run(Routes::new(rescind.layer().layer(StockServer::new(Shelves(db.clone()))))).await
}

struct Shelves(Db);

#[tonic::async_trait]
impl Stock for Shelves {
    async fn take(&self, request: Request<TakeRequest>) -> Result<Response<TakeReply>, Status> {
        let TakeRequest { item, quantity } = request.into_inner();
        if quantity < 1 {
            return Err(Status::invalid_argument("the quantity must be at least 1"));
        }
        let take = "UPDATE items SET quantity = quantity - $1 WHERE id = $2 AND quantity >= $3";
        if self.0.execute(take, &[quantity, item, quantity]).await.map_err(internal)? == 0 {
            return Err(Status::failed_precondition(format!(
                "there are fewer than {quantity} of item {item}"
            )));
        }
        let prices =
            self.0.pairs("SELECT id, price FROM items WHERE id = $1", &[item]).await.map_err(internal)?;
        Ok(Response::new(TakeReply { price: prices[&item] * quantity }))
    }

    async fn list(&self, _: Request<ListRequest>) -> Result<Response<ListReply>, Status> {
        let left = self.0.pairs("SELECT id, quantity FROM items", &[]).await.map_err(internal)?;
        Ok(Response::new(ListReply { left }))
    }
}

fn internal(error: sqlx::Error) -> Status {
    Status::internal(rescind::Error::from(error).to_string())
}
