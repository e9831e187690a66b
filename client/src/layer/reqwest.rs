//! The sending end for reqwest, whose requests don't pass through tower layers.

use reqwest::{Client, ClientBuilder, RequestBuilder, Response, redirect};

use super::{
    PropagateLayer,
    client::{arrive, depart},
};
use crate::Error;

/// A reqwest client whose [`send`](Self::send) carries the transaction in scope to the services named.
#[derive(Clone)]
pub struct HttpClient {
    client: Client,
    services: PropagateLayer,
}

/// Why a request got no response.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    /// A setting is wrong, or the transaction is already over and the request was not sent.
    #[error(transparent)]
    Rescind(#[from] Error),
    /// If the request was sent with a transaction, that is now doomed.
    #[error(transparent)]
    Reqwest(#[from] reqwest::Error),
}

impl HttpClient {
    /// Services are named as for [`PropagateLayer::to`]. The client follows no redirects, which would take the
    /// context elsewhere.
    pub fn new(
        builder: ClientBuilder,
        services: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, HttpError> {
        Ok(Self {
            services: PropagateLayer::to(services)?,
            client: builder.redirect(redirect::Policy::none()).build()?,
        })
    }

    /// reqwest's own client, to build a request for [`Self::send`]. One that it sends carries no transaction.
    pub fn plain(&self) -> &Client {
        &self.client
    }

    /// Sends a request. As with reqwest, a status such as 500 is `Ok`; but if the handler had written, the
    /// transaction is doomed.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, HttpError> {
        let mut request = request.build()?;
        let named = request.url().as_str().parse().is_ok_and(|uri| self.services.names(&uri));
        let call = depart(request.headers_mut(), named)?;
        let response = self.client.execute(request).await?;
        arrive(call, response.status(), response.headers());
        Ok(response)
    }
}

/// Leaves out the client's default headers, which may hold credentials.
impl std::fmt::Debug for HttpClient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HttpClient").field("services", &self.services).finish_non_exhaustive()
    }
}
