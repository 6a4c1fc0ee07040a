//! The handful of calls that the simulated argocd-server answers.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::json;

use super::{Server, TOKEN, VIEWER_TOKEN};
use crate::{
    Body, full,
    messages::{Create, Event, Failure, Message, Nothing, Query, SyncRequest, Text, UserInfo, frame},
    parameter, streamed,
};

#[derive(Clone, Copy, PartialEq)]
enum Wire {
    Grpc,
    Web,
    Json,
    Events,
}

pub async fn handle(server: Arc<Server>, request: Request<Incoming>) -> Response<Body> {
    let header = |name| request.headers().get(name).map_or("", |value| value.to_str().unwrap());
    let wire = match (request.version() == http::Version::HTTP_2, header("content-type"), header("accept")) {
        (true, "application/grpc", _) => Wire::Grpc,
        (true, ..) => return plain(415, ""),
        (_, "application/grpc-web+proto", _) => Wire::Web,
        (_, _, "text/event-stream") => Wire::Events,
        _ => Wire::Json,
    };
    let token = [header("token"), header("authorization").trim_start_matches("Bearer ")].concat();
    let path = match request.uri().path() {
        "/healthz" => return plain(200, "ok"),
        path if wire == Wire::Grpc => path.to_owned(),
        path => path.strip_prefix(&server.root_path).unwrap_or("/missing").to_owned(),
    };
    match path.as_str() {
        "/" => return plain(200, "<title>Argo CD</title>"),
        "/terminal" => return crate::accept_websocket(request, echo),
        "/download" | "/api/v1/large" => {
            return Response::new(crate::pattern(parameter(request.uri(), "mebibytes").parse().unwrap()));
        }
        "/headers" => {
            let lines =
                request.headers().iter().flat_map(|(name, value)| [name.as_str(), ": ", value.to_str().unwrap(), "\n"]);
            return plain(200, &lines.collect::<String>());
        }
        // Both directions at once, as reflection needs.
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" | "/extensions/echo" => {
            let frames =
                http_body_util::BodyStream::new(request.into_body()).filter_map(|frame| std::future::ready(frame.ok()));
            return Response::new(streamed(
                frames.chain(stream::iter((wire == Wire::Grpc).then(|| Frame::trailers(status(0, ""))))),
            ));
        }
        _ => {}
    }
    let (head, body) = request.into_parts();
    let Ok(body) = body.collect().await.map(http_body_util::Collected::to_bytes) else { return plain(400, "") };
    let optional = |name| Some(parameter(&head.uri, name)).filter(|value| !value.is_empty());
    let mut query = Query { name: optional("name"), resource_version: optional("resourceVersion") };
    let segments: Vec<_> = path.split('/').skip(1).collect();
    let method = match (head.method.as_str(), segments.as_slice()) {
        (_, [_, method]) if matches!(wire, Wire::Grpc | Wire::Web) => {
            query = prost::Message::decode(&body[5..]).unwrap_or_default();
            method
        }
        ("GET", ["api", "version"]) => "Version",
        ("GET", ["api", "v1", "stream", "applications"]) => "Watch",
        ("GET", ["api", "v1", "session", "userinfo"]) => "GetUserInfo",
        ("GET", ["api", "v1", "account", "can-i", ..]) => "CanI",
        (verb, ["api", "v1", "applications", rest @ ..]) => {
            query.name = rest
                .first()
                .map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy().into())
                .or(query.name);
            match (verb, rest.len()) {
                ("GET", 0) => "List",
                ("GET", _) => "Get",
                ("POST", 0) => "Create",
                ("POST", _) => "Sync",
                ("DELETE", _) => "Delete",
                _ => "Patch",
            }
        }
        _ => return plain(404, "404 page not found"),
    };
    run(&server, method, &token, query, &body, wire).await.unwrap_or_else(|failure| wire.failure(&failure))
}

async fn run(
    server: &Server,
    method: &str,
    token: &str,
    query: Query,
    body: &[u8],
    wire: Wire,
) -> Result<Response<Body>, Failure> {
    let (store, name) = (&server.store, query.name.clone().unwrap_or_default());
    match (method, token) {
        ("Version", _) => return Ok(wire.reply(&Text { value: "v0.0.0+simulated".into() })),
        ("GetUserInfo", _) => return Ok(wire.reply(&UserInfo { logged_in: token == TOKEN, username: "ci".into() })),
        ("CanI", _) => return Ok(wire.reply(&Text { value: if token == TOKEN { "yes" } else { "no" }.into() })),
        (_, TOKEN) | ("List" | "Get" | "Watch", VIEWER_TOKEN) => {}
        (_, VIEWER_TOKEN) => return Err(Failure::new(Failure::PERMISSION_DENIED, "permission denied")),
        _ => return Err(Failure::new(Failure::UNAUTHENTICATED, "no session information")),
    }
    let is_json = matches!(wire, Wire::Json | Wire::Events);
    if ["Delete", "Sync", "Patch"].contains(&method) {
        store.record(format!("{method} {name}"));
    }
    Ok(match method {
        "List" => wire.reply(&store.list(query.name.as_ref())),
        "Get" | "Patch" => wire.reply(&store.get(&name)?),
        "Delete" => store.delete(&name).map(|_| wire.reply(&Nothing {}))?,
        "Sync" => wire.reply(&store.sync(&name, wire.decode::<SyncRequest>(body).infos)?),
        "Create" => {
            let app = if is_json { wire.decode(body) } else { wire.decode::<Create>(body).application };
            store.record(format!("Create {}", app.metadata.name));
            wire.reply(&store.create(app))
        }
        "Watch" => watch(server, query, wire).await,
        _ => return Err(Failure::new(12, "unimplemented")),
    })
}

/// `resourceVersion` is a floor, not a cursor, and no headers are sent before the first event.
async fn watch(server: &Server, query: Query, wire: Wire) -> Response<Body> {
    let floor = query.resource_version.as_ref().map_or(0, |version| version.parse().unwrap());
    let live =
        stream::unfold(server.store.subscribe(), |mut events| async { Some((events.recv().await.ok()?, events)) });
    let snapshot = if floor == 0 || query.name.is_some() { server.store.list(None).items } else { Vec::new() };
    let snapshot = snapshot.into_iter().map(|application| Event { kind: "ADDED".into(), application });
    let wanted = move |event: &Event| {
        let app = &event.application;
        std::future::ready(app.version() >= floor && query.name.as_ref().is_none_or(|name| *name == app.metadata.name))
    };
    let mut events = Box::pin(stream::iter(snapshot).chain(live).filter(wanted).peekable());
    events.as_mut().peek().await;
    wire.response(streamed(events.map(move |event| {
        Frame::data(match wire {
            Wire::Json => format!("{}\n", json!({ "result": event })).into(),
            Wire::Events => format!("data: {} \n\n\n", json!({ "result": event })).into(),
            _ => frame(0, &prost::Message::encode_to_vec(&event)),
        })
    })))
}

async fn echo(mut socket: tokio_tungstenite::WebSocketStream<Box<dyn crate::Io>>) {
    while let Some(Ok(message)) = socket.next().await {
        let _ = socket.send(message).await;
    }
}

fn plain(status: u16, text: &str) -> Response<Body> {
    Response::builder().status(status).body(full(text.to_owned())).unwrap()
}

fn status(code: i64, message: &str) -> HeaderMap {
    [("grpc-status", code.to_string()), ("grpc-message", message.into())]
        .into_iter()
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
        .collect()
}

impl Wire {
    fn decode<T: Message>(self, body: &[u8]) -> T {
        if matches!(self, Self::Json | Self::Events) {
            serde_json::from_slice(body).unwrap()
        } else {
            T::decode(&body[5..]).unwrap()
        }
    }

    fn response(self, body: Body) -> Response<Body> {
        let kind = match self {
            Self::Grpc => "application/grpc",
            Self::Web => "application/grpc-web+proto",
            Self::Json => "application/json",
            Self::Events => "text/event-stream",
        };
        Response::builder().header("content-type", kind).body(body).unwrap()
    }

    fn reply(self, message: &impl Message) -> Response<Body> {
        let framed: Bytes = frame(0, &message.encode_to_vec());
        self.response(match self {
            Self::Grpc => streamed(stream::iter([Frame::data(framed), Frame::trailers(status(0, ""))])),
            Self::Web => full([framed, frame(0x80, b"grpc-status: 0\r\n")].concat()),
            _ => full(serde_json::to_vec(message).unwrap()),
        })
    }

    fn failure(self, Failure { code, message }: &Failure) -> Response<Body> {
        let mut response = self.response(full(""));
        if matches!(self, Self::Grpc | Self::Web) {
            response.headers_mut().extend(status(*code, message));
        } else {
            *response.body_mut() = full(json!({ "error": message, "code": code, "message": message }).to_string());
            *response.status_mut() = match *code {
                Failure::PERMISSION_DENIED => http::StatusCode::FORBIDDEN,
                Failure::UNAUTHENTICATED => http::StatusCode::UNAUTHORIZED,
                _ => http::StatusCode::BAD_REQUEST,
            };
        }
        response
    }
}
