//! The connections that Rescind opens beside the user's pool. They keep its options and its `after_connect` hook.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::future::BoxFuture;

use super::Line;
use crate::{Database, dialect::Wire, undo::Spare};

const ASIDE_CONNECTIONS: u32 = 2;

pub(super) struct SparePool<DB: Database> {
    pub users: sqlx::Pool<DB>,
    /// Both are made on first use, since that needs a runtime.
    own: OnceLock<sqlx::Pool<DB>>,
    aside: OnceLock<sqlx::Pool<DB>>,
}

impl<DB: Database> SparePool<DB> {
    pub fn beside(users: sqlx::Pool<DB>) -> Self {
        Self { users, own: OnceLock::new(), aside: OnceLock::new() }
    }

    fn line_from(&self, pool: &OnceLock<sqlx::Pool<DB>>, most: u32) -> Box<dyn Wire> {
        if self.users.is_closed() {
            return Box::new(Line::new(self.users.clone()));
        }
        let pool = pool.get_or_init(|| {
            let options = self.users.options().clone().max_connections(most).min_connections(0);
            options
                .idle_timeout(Duration::from_secs(30))
                .connect_lazy_with((*self.users.connect_options()).clone())
        });
        // The user may have replaced a password.
        pool.set_connect_options((*self.users.connect_options()).clone());
        Box::new(Line::new(pool.clone()))
    }

    pub async fn close(&self) {
        for pool in [&self.own, &self.aside].into_iter().filter_map(OnceLock::get) {
            pool.close().await;
        }
    }
}

impl<DB: Database> Spare for Arc<SparePool<DB>> {
    fn line(&self) -> Box<dyn Wire> {
        self.line_from(&self.own, (self.users.options().get_max_connections() / 2).clamp(2, 16))
    }

    fn aside(&self) -> Box<dyn Wire> {
        self.line_from(&self.aside, ASIDE_CONNECTIONS)
    }

    fn closed(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            self.users.close_event().await;
            self.close().await;
        })
    }
}
