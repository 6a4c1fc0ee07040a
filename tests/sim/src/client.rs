//! An Argo CD client as strict as the real ones: it has one connection, never redials and never retries.

use std::{fmt::Display, marker::PhantomData};

use bytes::{Buf, Bytes, BytesMut};
use futures_util::future::BoxFuture;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::client::conn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::net::TcpStream;

use crate::{
    Body, Io, boxed, full,
    messages::{
        App, AppList, Create, Event, Failure, Info, Message, Nothing, Query, ReadQuery, RollbackRequest, Spec,
        SyncRequest, UpdateSpec, frame,
    },
    pki,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    GrpcWeb,
    Rest,
    /// REST over HTTP/2 under a browser's name, with streams as server-sent events.
    Browser,
}

impl Protocol {
    pub const ALL: [Self; 4] = [Self::Grpc, Self::GrpcWeb, Self::Rest, Self::Browser];

    pub fn is_json(self) -> bool {
        matches!(self, Self::Rest | Self::Browser)
    }
}

type Handler = Box<dyn Fn(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send + Sync>;

enum Sender {
    Memory(Handler),
    Http1(conn::http1::SendRequest<Body>),
    Http2(conn::http2::SendRequest<Body>),
}

pub struct Client {
    pub protocol: Protocol,
    pub token: String,
    pub host: String,
    /// Added to every request.
    pub headers: HeaderMap,
    sender: Sender,
}

/// One call in both of its spellings.
pub struct Rpc<T> {
    /// After `/`.
    pub grpc: &'static str,
    pub message: T,
    /// Such as `GET /api/v1/applications`.
    pub rest: String,
    pub json: Option<Value>,
}

fn broken(error: impl Display) -> Failure {
    Failure::new(-1, error)
}

impl Client {
    pub async fn connect(address: &str, protocol: Protocol, tls: bool, token: &str) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self::over(Box::new(stream), address, protocol, tls, token).await
    }

    pub async fn over(mut io: Box<dyn Io>, host: &str, protocol: Protocol, tls: bool, token: &str) -> Self {
        let is_http2 = matches!(protocol, Protocol::Grpc | Protocol::Browser);
        if tls {
            let connector = pki::trusting_connector(if is_http2 { "h2" } else { "http/1.1" });
            io = Box::new(connector.connect("localhost".try_into().unwrap(), io).await.unwrap());
        }
        let sender = if is_http2 {
            let (sender, connection) = conn::http2::handshake(TokioExecutor::new(), TokioIo::new(io)).await.unwrap();
            tokio::spawn(connection);
            Sender::Http2(sender)
        } else {
            let (sender, connection) = conn::http1::handshake(TokioIo::new(io)).await.unwrap();
            tokio::spawn(connection.with_upgrades());
            Sender::Http1(sender)
        };
        Self::new(sender, host, protocol, token)
    }

    /// A client with no socket, whose connection is `handler` and closes with it.
    pub fn in_memory(protocol: Protocol, token: &str, handler: Handler) -> Self {
        Self::new(Sender::Memory(handler), "localhost", protocol, token)
    }

    fn new(sender: Sender, host: &str, protocol: Protocol, token: &str) -> Self {
        let client = Self { protocol, token: token.into(), host: host.into(), headers: HeaderMap::new(), sender };
        if protocol == Protocol::Browser { client.with("user-agent", "Mozilla/5.0") } else { client }
    }

    pub fn with(mut self, header: &'static str, value: &str) -> Self {
        self.headers.insert(header, value.parse().unwrap());
        self
    }

    /// Under the name of the `argocd` command.
    pub fn named_like_the_cli(self) -> Self {
        self.with("user-agent", "argocd-client/v3.4.3 grpc-go/1.79.3")
    }

    /// Another caller on the same HTTP/2 connection.
    pub fn share(&self) -> Self {
        let Sender::Http2(sender) = &self.sender else { panic!("an HTTP/1.1 connection cannot be shared") };
        Self {
            protocol: self.protocol,
            token: self.token.clone(),
            host: self.host.clone(),
            headers: self.headers.clone(),
            sender: Sender::Http2(sender.clone()),
        }
    }

    /// Adds the host and the token to a request with a bare path.
    pub async fn send(&mut self, mut request: Request<Body>) -> Result<Response<Body>, Failure> {
        request.headers_mut().extend(self.headers.clone());
        if !self.token.is_empty() {
            let (name, prefix) = if self.protocol.is_json() { ("authorization", "Bearer ") } else { ("token", "") };
            request.headers_mut().insert(name, format!("{prefix}{}", self.token).parse().unwrap());
        }
        let response = match &mut self.sender {
            Sender::Memory(handler) => {
                if self.protocol == Protocol::Grpc {
                    *request.version_mut() = http::Version::HTTP_2;
                }
                return Ok(handler(request).await);
            }
            Sender::Http2(sender) => {
                *request.uri_mut() = format!("https://{}{}", self.host, request.uri()).parse().unwrap();
                sender.send_request(request).await
            }
            Sender::Http1(sender) => {
                request.headers_mut().entry("host").or_insert(self.host.parse().unwrap());
                sender.ready().await.map_err(broken)?;
                sender.send_request(request).await
            }
        };
        Ok(response.map_err(broken)?.map(boxed))
    }

    pub async fn fetch(&mut self, request: http::request::Builder) -> Response<Bytes> {
        let (head, body) = self.send(request.body(full("")).unwrap()).await.unwrap().into_parts();
        Response::from_parts(head, body.collect().await.unwrap().to_bytes())
    }

    fn request(&self, rpc: &Rpc<impl Message>, is_stream: bool) -> Request<Body> {
        if !self.protocol.is_json() {
            let kind = if self.protocol == Protocol::Grpc { "application/grpc" } else { "application/grpc-web+proto" };
            let request = Request::post(format!("/{}", rpc.grpc)).header("content-type", kind).header("te", "trailers");
            return request.body(full(frame(0, &rpc.message.encode_to_vec()))).unwrap();
        }
        let (method, path) = rpc.rest.split_once(' ').unwrap();
        let accept = if is_stream && self.protocol == Protocol::Browser { "text/event-stream" } else { "*/*" };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", "application/json")
            .header("accept", accept);
        request.body(full(rpc.json.as_ref().map(Value::to_string).unwrap_or_default())).unwrap()
    }

    pub async fn call<R: Message>(&mut self, rpc: Rpc<impl Message>) -> Result<R, Failure> {
        let response = self.send(self.request(&rpc, false)).await?;
        if !self.protocol.is_json() {
            let mut replies = Replies::new(response, self.protocol)?;
            let reply = replies.next().await?.ok_or(broken("no message"))?;
            replies.next().await?;
            // hyper closes an HTTP/1.1 connection whose body is dropped before its very end.
            replies.body.collect().await.map_err(broken)?;
            return Ok(reply);
        }
        let status = response.status();
        let body = response.into_body().collect().await.map_err(broken)?.to_bytes();
        let json: Value = serde_json::from_slice(&body).map_err(|_| broken(format!("{status}: {body:?}")))?;
        if status == 200 { Ok(serde_json::from_value(json).unwrap()) } else { Err(json_failure(&json)) }
    }

    /// Returns once the server has sent its headers, which it does with the first message.
    pub async fn stream<R: Message>(&mut self, rpc: Rpc<impl Message>) -> Result<Replies<R>, Failure> {
        Replies::new(self.send(self.request(&rpc, true)).await?, self.protocol)
    }

    pub async fn list(&mut self) -> Result<AppList, Failure> {
        self.call(Rpc {
            grpc: "application.ApplicationService/List",
            message: Nothing {},
            rest: "GET /api/v1/applications".into(),
            json: None,
        })
        .await
    }

    pub async fn version(&mut self) -> Result<Nothing, Failure> {
        let rest = "GET /api/version".into();
        self.call(Rpc { grpc: "version.VersionService/Version", message: Nothing {}, rest, json: None }).await
    }

    pub async fn get(&mut self, name: &str) -> Result<App, Failure> {
        let rest = format!("GET /api/v1/applications/{name}");
        self.call(Rpc { grpc: "application.ApplicationService/Get", message: Query::named(name), rest, json: None })
            .await
    }

    pub async fn create(&mut self, application: App) -> Result<App, Failure> {
        let (json, rest) = (Some(serde_json::to_value(&application).unwrap()), "POST /api/v1/applications".into());
        self.call(Rpc { grpc: "application.ApplicationService/Create", message: Create { application }, rest, json })
            .await
    }

    pub async fn delete(&mut self, name: &str) -> Result<Nothing, Failure> {
        let rest = format!("DELETE /api/v1/applications/{name}");
        self.call(Rpc { grpc: "application.ApplicationService/Delete", message: Query::named(name), rest, json: None })
            .await
    }

    /// Has the application compared again first.
    pub async fn refresh(&mut self, name: &str) -> Result<App, Failure> {
        let message = ReadQuery { name: Some(name.into()), refresh: Some("normal".into()), ..ReadQuery::default() };
        let rest = format!("GET /api/v1/applications/{name}?refresh=normal");
        self.call(Rpc { grpc: "application.ApplicationService/Get", message, rest, json: None }).await
    }

    pub async fn update_spec(&mut self, name: &str, spec: Spec) -> Result<Spec, Failure> {
        let (json, rest) =
            (Some(serde_json::to_value(&spec).unwrap()), format!("PUT /api/v1/applications/{name}/spec"));
        let message = UpdateSpec { name: name.into(), spec };
        self.call(Rpc { grpc: "application.ApplicationService/UpdateSpec", message, rest, json }).await
    }

    /// The note travels in `infos`, and shows whose operation is whose.
    pub async fn sync(&mut self, name: &str, note: &str) -> Result<App, Failure> {
        self.sync_to(name, note, None).await
    }

    pub async fn sync_to(&mut self, name: &str, note: &str, revision: Option<&str>) -> Result<App, Failure> {
        let message = SyncRequest { name: name.into(), revision: revision.map(Into::into), infos: Info::note(note) };
        let (json, rest) =
            (Some(serde_json::to_value(&message).unwrap()), format!("POST /api/v1/applications/{name}/sync"));
        self.call(Rpc { grpc: "application.ApplicationService/Sync", message, rest, json }).await
    }

    pub async fn roll_back(&mut self, name: &str, id: i64) -> Result<App, Failure> {
        let message = RollbackRequest { name: name.into(), id };
        let (json, rest) =
            (Some(serde_json::to_value(&message).unwrap()), format!("POST /api/v1/applications/{name}/rollback"));
        self.call(Rpc { grpc: "application.ApplicationService/Rollback", message, rest, json }).await
    }

    pub async fn terminate(&mut self, name: &str) -> Result<Nothing, Failure> {
        let (message, rest) = (Query::named(name), format!("DELETE /api/v1/applications/{name}/operation"));
        self.call(Rpc { grpc: "application.ApplicationService/TerminateOperation", message, rest, json: None }).await
    }

    pub async fn watch(&mut self, query: Query) -> Result<Replies<Event>, Failure> {
        let pairs = [("name", &query.name), ("resourceVersion", &query.resource_version)];
        let pairs: Vec<_> =
            pairs.iter().filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?))).collect();
        let rest = format!("GET /api/v1/stream/applications?{}", pairs.join("&"));
        self.stream(Rpc { grpc: "application.ApplicationService/Watch", message: query, rest, json: None }).await
    }
}

fn json_failure(json: &Value) -> Failure {
    let error = if json["error"].is_object() { &json["error"] } else { json };
    Failure::new(
        error["code"].as_i64().or(error["grpc_code"].as_i64()).unwrap_or(-1),
        error["message"].as_str().unwrap_or_default(),
    )
}

fn grpc_outcome(headers: &HeaderMap) -> Option<Result<(), Failure>> {
    let code = headers.get("grpc-status")?.to_str().unwrap().parse().unwrap();
    let message =
        headers.get("grpc-message").map(|text| percent_encoding::percent_decode(text.as_bytes()).decode_utf8_lossy());
    Some(if code == 0 { Ok(()) } else { Err(Failure::new(code, message.unwrap_or_default())) })
}

pub struct Replies<R> {
    body: Body,
    protocol: Protocol,
    buffer: BytesMut,
    kind: PhantomData<R>,
}

impl<R: Message> Replies<R> {
    fn new(response: Response<Body>, protocol: Protocol) -> Result<Self, Failure> {
        grpc_outcome(response.headers()).unwrap_or(Ok(()))?;
        Ok(Self { body: response.into_body(), protocol, buffer: BytesMut::new(), kind: PhantomData })
    }

    /// `None` at an orderly end.
    pub async fn next(&mut self) -> Result<Option<R>, Failure> {
        loop {
            if let Some(found) = if self.protocol.is_json() { self.buffered_line() } else { self.buffered_frame() } {
                return found;
            }
            match self.body.frame().await.transpose().map_err(broken)?.map(http_body::Frame::into_data) {
                Some(Ok(bytes)) => self.buffer.extend_from_slice(&bytes),
                Some(Err(frame)) if self.protocol == Protocol::Grpc => {
                    return grpc_outcome(frame.trailers_ref().unwrap()).unwrap().map(|()| None);
                }
                _ if !self.protocol.is_json() => return Err(broken("the stream ended with no status")),
                _ if self.buffer.trim_ascii().is_empty() => return Ok(None),
                _ => return Err(json_failure(&serde_json::from_slice(&self.buffer).map_err(broken)?)),
            }
        }
    }

    fn buffered_line(&mut self) -> Option<Result<Option<R>, Failure>> {
        loop {
            let line = self.buffer.split_to(self.buffer.iter().position(|byte| *byte == b'\n')? + 1);
            let json = if self.protocol == Protocol::Browser { line.strip_prefix(b"data: ") } else { Some(&line[..]) };
            if let Some(json) = json {
                let mut json: Value = serde_json::from_slice(json).unwrap();
                return Some(match json["result"].take() {
                    Value::Null => Err(json_failure(&json)),
                    result => Ok(Some(serde_json::from_value(result).unwrap())),
                });
            }
        }
    }

    fn buffered_frame(&mut self) -> Option<Result<Option<R>, Failure>> {
        let length = 5 + self.buffer.get(1..5)?.get_u32() as usize;
        let frame = (self.buffer.len() >= length).then(|| self.buffer.split_to(length))?;
        if frame[0] == 0 {
            return Some(Ok(Some(R::decode(&frame[5..]).unwrap())));
        }
        let lines = std::str::from_utf8(&frame[5..]).unwrap().lines().filter_map(|line| line.split_once(':'));
        let trailers = lines.map(|(name, value)| (name.parse().unwrap(), value.trim().parse().unwrap())).collect();
        Some(grpc_outcome(&trailers).unwrap().map(|()| None))
    }
}
