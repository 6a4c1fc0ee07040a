//! A client that costs as little as it can: it counts a reply's bytes, and decodes nothing.

use std::time::Duration;

use argotether_sim::{Body, full, messages::frame, pki};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{io::BufReader, net::TcpStream, time::Instant};

/// The widest that Go's gRPC grows its windows. A narrower one would hold a plain tunnel back on a long link.
const WINDOW: u32 = 16 << 20;
/// Left to itself, rustls makes a system call for every 4 KiB.
const READ_SIZE: usize = 64 << 10;
const LIST: &str = "application.ApplicationService/List";

pub enum Connection {
    Grpc(http2::SendRequest<Body>),
    Rest(http1::SendRequest<Body>),
}

impl Connection {
    /// Over TLS, as a client of argocd-server would by default.
    pub async fn open(address: &str, is_grpc: bool) -> std::io::Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let connector = pki::trusting_connector(if is_grpc { "h2" } else { "http/1.1" });
        let io = TokioIo::new(
            connector.connect("localhost".try_into().unwrap(), BufReader::with_capacity(READ_SIZE, stream)).await?,
        );
        if !is_grpc {
            let (sender, connection) = http1::handshake(io).await.map_err(std::io::Error::other)?;
            tokio::spawn(connection);
            return Ok(Self::Rest(sender));
        }
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(WINDOW).initial_connection_window_size(WINDOW);
        let (sender, connection) = builder.handshake(io).await.map_err(std::io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self::Grpc(sender))
    }

    /// Another caller on the same gRPC connection.
    pub fn share(&self) -> Self {
        let Self::Grpc(sender) = self else { panic!("an HTTP/1.1 connection cannot be shared") };
        Self::Grpc(sender.clone())
    }

    pub async fn version(&mut self) {
        self.call("version.VersionService/Version", &[], "/api/version", None).await;
    }

    /// Returns the size of the reply, and the time from its first byte to its last.
    pub async fn list(&mut self, selector: &str, token: &str) -> (usize, Duration) {
        let rest = format!("/api/v1/applications?selector={selector}");
        self.call(LIST, &text_field(5, selector), &rest, Some(token)).await
    }

    /// Returns the size of the reply.
    pub async fn list_one(&mut self, name: &str, token: &str) -> usize {
        self.call(LIST, &text_field(1, name), &format!("/api/v1/applications?name={name}"), Some(token)).await.0
    }

    /// Every application: over gRPC with a snapshot, and over REST as server-sent events from this path.
    pub async fn watch(&mut self, rest: &str, token: &str) -> Incoming {
        self.send("application.ApplicationService/Watch", &[], rest, Some(token)).await.into_body()
    }

    async fn send(&mut self, grpc: &str, message: &[u8], rest: &str, token: Option<&str>) -> Response<Incoming> {
        let mut request = Request::builder();
        if let Some(token) = token {
            request = match self {
                Self::Grpc(_) => request.header("token", token),
                Self::Rest(_) => request.header("cookie", format!("argocd.token={token}")),
            };
        }
        if rest.starts_with("/api/v1/stream/") {
            request = request.header("accept", "text/event-stream");
        }
        let response = match self {
            Self::Grpc(sender) => {
                let request = request.method("POST").uri(format!("https://localhost/{grpc}"));
                let request = request.header("content-type", "application/grpc").header("te", "trailers");
                sender.send_request(request.body(full(frame(0, message))).unwrap()).await
            }
            Self::Rest(sender) => {
                sender.ready().await.unwrap();
                sender.send_request(request.uri(rest).header("host", "localhost").body(full("")).unwrap()).await
            }
        };
        response.unwrap()
    }

    async fn call(&mut self, grpc: &str, message: &[u8], rest: &str, token: Option<&str>) -> (usize, Duration) {
        let (head, mut body) = self.send(grpc, message, rest, token).await.into_parts();
        let first_byte = Instant::now();
        let (mut size, mut is_ok) = (0, head.status == 200 && matches!(self, Self::Rest(_)));
        while let Some(frame) = body.frame().await.transpose().unwrap() {
            size += frame.data_ref().map_or(0, hyper::body::Bytes::len);
            is_ok |= frame.trailers_ref().is_some_and(|trailers| trailers["grpc-status"] == "0");
        }
        assert!(is_ok, "{grpc} failed: {head:?}");
        (size, first_byte.elapsed())
    }
}

fn text_field(number: u8, text: &str) -> Vec<u8> {
    [&[number << 3 | 2, text.len().try_into().unwrap()], text.as_bytes()].concat()
}
