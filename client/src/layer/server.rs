//! The receiving end: runs each request inside the transaction that it carries.

use std::task::{Context, Poll};

use futures_util::future::{self, BoxFuture, Either};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use tonic::server::NamedService;
use tower::{Layer, Service};

use super::is_failure;
use crate::{
    CONTEXT_HEADER, Error, ErrorKind, Participant, REPLY_HEADER, Rescind, trace::Trace, transaction::CLEAN,
};

/// The server layer, for axum, tonic or any other tower service. Made by [`Rescind::layer`].
#[derive(Clone, Debug)]
pub struct JoinLayer(Rescind);

/// A service under a [`JoinLayer`].
#[derive(Clone, Debug)]
pub struct Join<S> {
    rescind: Rescind,
    inner: S,
}

impl Rescind {
    /// A server layer that runs a request inside the transaction that it carries, if any.
    ///
    /// A handler that writes and then answers with a status of 400 or more or a gRPC error, panics or is
    /// dropped dooms the transaction. A malformed context is answered with 400 or `INVALID_ARGUMENT`.
    pub fn layer(&self) -> JoinLayer {
        JoinLayer(self.clone())
    }
}

impl<S> Layer<S> for JoinLayer {
    type Service = Join<S>;

    fn layer(&self, inner: S) -> Join<S> {
        Join { rescind: self.0.clone(), inner }
    }
}

impl<S, In, Out> Service<Request<In>> for Join<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send, Error: Send> + Clone + Send + 'static,
    In: Send + 'static,
    Out: Default + Send + 'static,
{
    type Response = Response<Out>;
    type Error = S::Error;
    type Future = Either<S::Future, BoxFuture<'static, Result<Response<Out>, S::Error>>>;

    fn poll_ready(&mut self, task: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(task)
    }

    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let trace = Trace::extract(request.headers());
        let participant = match self.take_context(request.headers_mut(), trace.as_ref()) {
            Ok(None) if trace.is_none() => return Either::Left(self.inner.call(request)),
            Ok(participant) => participant,
            Err(error) => return Either::Right(Box::pin(future::ok(refuse(request.headers(), &error)))),
        };
        // The one that was polled is the one that is ready.
        let fresh = self.inner.clone();
        let mut inner = std::mem::replace(&mut self.inner, fresh);
        let handler = async move { inner.call(request).await };
        Either::Right(match participant {
            Some(participant) => Box::pin(Trace::scope(trace, take_part(participant, handler))),
            None => Box::pin(Trace::scope(trace, handler)),
        })
    }
}

/// Lets a single tonic service be put under the layer.
impl<S: NamedService> NamedService for Join<S> {
    const NAME: &'static str = S::NAME;
}

impl<S> Join<S> {
    /// Removes the header, so that no handler logs it or passes it on.
    fn take_context(
        &self,
        headers: &mut HeaderMap,
        trace: Option<&Trace>,
    ) -> Result<Option<Participant>, Error> {
        if headers.get_all(CONTEXT_HEADER).iter().nth(1).is_some() {
            return Err(Error::new(
                ErrorKind::InvalidContext,
                format!("the request has two {CONTEXT_HEADER} values"),
            ));
        }
        headers
            .remove(CONTEXT_HEADER)
            .map(|context| self.rescind.join_in(context.as_bytes(), trace))
            .transpose()
    }
}

async fn take_part<Out, E>(
    participant: Participant,
    handler: impl Future<Output = Result<Response<Out>, E>>,
) -> Result<Response<Out>, E> {
    let judged = async {
        match handler.await {
            Ok(response) if !is_failure(response.status(), response.headers()) => Ok(response),
            failed => Err(failed),
        }
    };
    let (result, reply) = participant.handle(judged).await;
    let mut response = result.or_else(|failed| failed)?;
    response.headers_mut().insert(REPLY_HEADER, reply.try_into().expect("a reply is printable ASCII"));
    Ok(response)
}

fn refuse<Out: Default>(request: &HeaderMap, error: &Error) -> Response<Out> {
    let content_type = request.get(header::CONTENT_TYPE);
    let mut response = if content_type.is_some_and(|it| it.as_bytes().starts_with(b"application/grpc")) {
        tonic::Status::invalid_argument(error.to_string()).into_http()
    } else {
        let response =
            Response::builder().status(StatusCode::BAD_REQUEST).header("rescind-error", error.to_string());
        response.body(Out::default()).expect("the message is printable ASCII")
    };
    response.headers_mut().insert(REPLY_HEADER, HeaderValue::from_static(CLEAN));
    response
}
