//! How the control socket and the admin port treat a connection.

use std::convert::Infallible;

use futures_util::FutureExt;
use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::time::timeout;

use crate::base::{Body, BoxIo, limits};

pub async fn serve_one_request<F>(io: BoxIo, answer: impl Fn(Request<Incoming>) -> F)
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let service = service_fn(move |request| answer(request).map(Ok::<_, Infallible>).boxed());
    let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(io), service);
    let _ = timeout(limits::ANSWER, connection).await;
}
