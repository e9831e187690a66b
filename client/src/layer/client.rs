//! The sending end: adds the context to requests for the services that the user named, and awaits a reply.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::{self, BoxFuture};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri};
use tonic::transport::Channel;
use tower::{BoxError, Layer, Service};

use super::is_failure;
use crate::{CONTEXT_HEADER, Call, Error, ErrorKind, REPLY_HEADER, trace::Trace};

/// The client layer, for a tower HTTP client that takes whole URLs, such as hyper's.
///
/// Put it outside any layer that moves the request to another task, such as a buffer, and inside any that
/// follows redirects.
#[derive(Clone, Debug)]
pub struct PropagateLayer(Arc<[Origin]>);

/// A client that carries the transaction in scope. A call that gets no reply dooms the transaction.
#[derive(Clone, Debug)]
pub struct Propagate<S> {
    inner: S,
    /// Absent where the inner service is itself tied to one destination.
    services: Option<PropagateLayer>,
}

#[derive(Debug, PartialEq)]
struct Origin {
    tls: bool,
    host: String,
    port: u16,
}

impl Origin {
    fn of(uri: &Uri) -> Option<Self> {
        let (tls, usual_port) = match uri.scheme_str()? {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        Some(Self { tls, host: uri.host()?.to_ascii_lowercase(), port: uri.port_u16().unwrap_or(usual_port) })
    }
}

impl PropagateLayer {
    /// Sends the context to these services alone, each given as scheme, host and port:
    /// `https://stock.internal:8443`.
    pub fn to(services: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, Error> {
        let parse = |(index, text): (usize, &str)| {
            let uri =
                text.trim().parse::<Uri>().ok().filter(|uri| uri.path() == "/" && uri.query().is_none());
            uri.as_ref().and_then(Origin::of).ok_or_else(|| {
                // By its place, since a URL may hold a password.
                let message = format!(
                    "service {} must be a scheme, host and port alone, as in https://stock:8443",
                    index + 1
                );
                Error::new(ErrorKind::Config, message)
            })
        };
        let origins = services.into_iter().enumerate().map(|(index, text)| parse((index, text.as_ref())));
        origins.collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn names(&self, uri: &Uri) -> bool {
        Origin::of(uri).is_some_and(|origin| self.0.contains(&origin))
    }
}

impl<S> Layer<S> for PropagateLayer {
    type Service = Propagate<S>;

    fn layer(&self, inner: S) -> Propagate<S> {
        Propagate { inner, services: Some(self.clone()) }
    }
}

impl Propagate<Channel> {
    /// Carries the transaction to the service at the other end of a tonic channel.
    pub fn channel(channel: Channel) -> Self {
        Self { inner: channel, services: None }
    }
}

impl<S, In, Out> Service<Request<In>> for Propagate<S>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Into<BoxError>, Future: Send + 'static>,
    Out: Send + 'static,
{
    type Response = Response<Out>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Out>, BoxError>>;

    fn poll_ready(&mut self, task: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let named = self.services.as_ref().is_none_or(|services| services.names(request.uri()));
        let call = match depart(request.headers_mut(), named) {
            Ok(call) => call,
            Err(error) => return Box::pin(future::err(error.into())),
        };
        let response = self.inner.call(request);
        Box::pin(async move {
            let response = response.await.map_err(Into::into)?;
            arrive(call, response.status(), response.headers());
            Ok(response)
        })
    }
}

pub(super) fn depart(headers: &mut HeaderMap, named: bool) -> Result<Option<Call>, Error> {
    headers.remove(CONTEXT_HEADER);
    if !named {
        return Ok(None);
    }
    let call = Call::start()?;
    if let Some(call) = &call {
        let mut context = HeaderValue::try_from(call.context()).expect("a context is printable ASCII");
        context.set_sensitive(true);
        headers.insert(CONTEXT_HEADER, context);
    }
    if let Some(trace) = Trace::current().or_else(|| call.as_ref()?.trace()) {
        trace.inject(headers);
    }
    Ok(call)
}

pub(super) fn arrive(call: Option<Call>, status: StatusCode, headers: &HeaderMap) {
    match (call, headers.get(REPLY_HEADER)) {
        (Some(call), Some(reply)) => call.finish(reply.to_str().unwrap_or_default()),
        (Some(call), None) if status.is_success() && !is_failure(status, headers) => {
            call.finish_without_reply()
        }
        // A proxy's 504, say: the handler may be running still. Dropping the call dooms the transaction.
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_is_named_by_scheme_host_and_port() {
        let layer = PropagateLayer::to(["https://Stock.test", " http://127.0.0.1:8080/ "]).unwrap();
        let names = |uri: &str| layer.names(&uri.parse().unwrap());
        assert!(names("https://stock.test:443/take?n=1") && names("http://127.0.0.1:8080"));
        for other in [
            "http://stock.test:443/",
            "https://stock.test:444/",
            "https://stock.test.other.test/",
            "https://stock.test@other.test/",
            "/take",
        ] {
            assert!(!names(other), "{other}");
        }
        for bad in ["stock.test:80", "https://stock.test/api", "ftp://stock.test", ""] {
            assert_eq!(PropagateLayer::to([bad]).unwrap_err().kind(), ErrorKind::Config, "{bad}");
        }
    }
}
