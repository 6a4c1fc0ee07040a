//! Accepts clients: TLS or plaintext, HTTP/1.1 or HTTP/2, all on one port.

mod bind;
pub mod certificate;

use std::{
    convert::Infallible,
    io::Cursor,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use http::Request;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{Instrument, Span, debug};

pub use self::bind::Listener;
use crate::{
    base::{BoxError, BoxIo, accepted, body, limits, lock},
    route::{Arrival, HEADER_LIMIT, Router},
};

const CLIENT_LIMIT: usize = 8192;
/// One HTTP/2 client cannot use up the calls that all share. Its further ones wait on its own side.
const STREAMS_PER_CLIENT: u32 = 2048;
const TLS_HANDSHAKE: u8 = 0x16;
const TOO_MANY_CLIENTS: &[u8] = b"HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\n\r\nargotether: 8192 clients are already connected; close some\n";

pub struct Server {
    pub router: Router,
    /// Absent if TLS is to be refused.
    pub tls: Mutex<Option<TlsAcceptor>>,
    /// The clients that are connected are asked to finish.
    pub closing: CancellationToken,
    pub clients: TaskTracker,
}

impl Server {
    /// Never returns.
    pub async fn accept_all(self: &Arc<Self>, listener: &Listener) {
        loop {
            let (mut io, arrival) = accepted(|| listener.accept()).await;
            if self.clients.len() >= CLIENT_LIMIT {
                let _ = timeout(Duration::from_millis(10), io.write_all(TOO_MANY_CLIENTS)).await;
                continue;
            }
            let counted = self.router.status_store.clients.enter();
            let server = self.clone();
            let serve = async move {
                match server.serve(io, arrival).await {
                    Err(error) if !is_disconnect(&*error) => debug!("a client's connection ended: {error}"),
                    _ => {}
                }
                drop(counted);
            };
            self.clients.spawn(serve.in_current_span());
        }
    }

    async fn serve(self: &Arc<Self>, io: BoxIo, mut arrival: Arrival) -> Result<(), BoxError> {
        let _on_close = arrival.connection.close_on_drop();
        // Only the handshake has a deadline. After it a client may idle for ever, since current ones never redial.
        let handshake = Box::pin(timeout(limits::HOLD, unwrap_tls(io, || lock(&self.tls).clone())));
        let Some(opened) = self.closing.run_until_cancelled(handshake).await else { return Ok(()) };
        let (io, is_tls) = opened??;
        arrival.is_tls = is_tls;
        speak_http(io, self.clone(), Arc::new(arrival)).await
    }
}

/// Also says whether the client began with TLS. With no acceptor, that is refused.
pub async fn unwrap_tls(mut io: BoxIo, tls: impl FnOnce() -> Option<TlsAcceptor>) -> std::io::Result<(BoxIo, bool)> {
    let first = io.read_u8().await?;
    let (reader, writer) = tokio::io::split(io);
    let io = tokio::io::join(Cursor::new([first]).chain(reader), writer);
    match tls() {
        _ if first != TLS_HANDSHAKE => Ok((Box::new(io), false)),
        Some(tls) => Ok((Box::new(tls.accept(io).await?), true)),
        None => Err(std::io::Error::other("it began with TLS, and --plaintext is set")),
    }
}

/// The CLI exits without closing its connections in good order, and a port check never begins to speak.
fn is_disconnect(error: &(dyn std::error::Error + 'static)) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, NotConnected, UnexpectedEof};
    std::iter::successors(Some(error), |error| error.source()).any(|error| {
        let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
        matches!(kind, Some(BrokenPipe | ConnectionAborted | ConnectionReset | NotConnected | UnexpectedEof))
            || error.downcast_ref::<hyper::Error>().is_some_and(hyper::Error::is_incomplete_message)
    })
}

/// Not an `async fn`: the compiler cannot prove hyper's connection `Send` inside one.
fn speak_http(io: BoxIo, server: Arc<Server>, arrival: Arc<Arrival>) -> BoxFuture<'static, Result<(), BoxError>> {
    let mut closing = Some(Box::pin(server.closing.clone().cancelled_owned()));
    let span = Span::current();
    let service = service_fn(move |request: Request<Incoming>| {
        let server = server.clone();
        let arrival = arrival.clone();
        let request = request.map(body::boxed);
        let answer = async move { Ok::<_, Infallible>(server.router.route(request, &arrival).await) };
        answer.instrument(span.clone()).boxed()
    });
    let connection = http_settings().serve_connection_with_upgrades(TokioIo::new(io), service).into_owned();
    let mut connection = Box::pin(connection);
    Box::pin(std::future::poll_fn(move |cx| {
        if closing.take_if(|closing| closing.as_mut().poll(cx).is_ready()).is_some() {
            connection.as_mut().graceful_shutdown();
        }
        connection.as_mut().poll(cx)
    }))
}

fn http_settings() -> Builder<TokioExecutor> {
    // Past twice the limit, hyper refuses by itself, with a bare 431.
    let hard_header_limit = 2 * HEADER_LIMIT;
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().title_case_headers(true).auto_date_header(false);
    builder.http1().header_read_timeout(None).max_buf_size(hard_header_limit);
    builder
        .http2()
        .auto_date_header(false)
        .max_header_list_size(u32::try_from(hard_header_limit).unwrap_or(u32::MAX))
        .max_concurrent_streams(STREAMS_PER_CLIENT)
        .max_send_buf_size(128 << 10)
        // A client that cancels many calls must not be sent GOAWAY: it would never connect again.
        .max_pending_accept_reset_streams(STREAMS_PER_CLIENT as usize)
        .max_local_error_reset_streams(None);
    builder
}
