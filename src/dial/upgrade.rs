//! The three ways to ask the API server for a port-forward.

use std::{io, pin::Pin, time::Duration};

use bytes::Bytes;
use futures_util::{Sink, SinkExt, Stream, StreamExt, TryStreamExt};
use http::{Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        handshake::{client::generate_key, derive_accept_key},
        protocol::{Role, WebSocketConfig},
    },
};
use tokio_util::codec::{BytesCodec, FramedRead, FramedWrite};

use crate::{
    base::{Fault, Kind, body},
    config::Transport,
    discover::{Cluster, Pod},
};

const READ_BUFFER: usize = 32 << 10;
/// Kubernetes sends 32 KiB at a time.
const MESSAGE_LIMIT: usize = 4 << 20;

/// An upgraded connection. Raw SPDY has no messages of its own, so its bytes arrive as binary ones.
pub struct Carrier {
    pub incoming: Pin<Box<dyn Stream<Item = io::Result<Message>> + Send>>,
    pub outgoing: Pin<Box<dyn Sink<Message, Error = io::Error> + Send>>,
}

/// The form was not accepted; another may be.
#[derive(Debug, thiserror::Error)]
#[error("{status} {message}")]
pub struct Refusal {
    status: StatusCode,
    message: String,
}

impl Refusal {
    /// A 403 from RBAC, unlike one from a gateway or a failed handshake, names the resource.
    pub fn is_denial(&self) -> bool {
        self.status == StatusCode::FORBIDDEN && self.message.contains("pods/portforward")
    }
}

pub async fn request(cluster: &Cluster, pod: &Pod, form: Transport) -> Result<Result<Carrier, Refusal>, Fault> {
    let path = format!("/api/v1/namespaces/{}/pods/{}/portforward", pod.namespace, pod.name);
    let key = generate_key();
    let websocket = |path: String, protocol: &str| {
        Request::get(path)
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, &key)
            .header(header::SEC_WEBSOCKET_PROTOCOL, protocol)
    };
    let raw = |method: &str| {
        let request = Request::builder().method(method).uri(&path).header(header::UPGRADE, "SPDY/3.1");
        request.header("x-stream-protocol-version", "portforward.k8s.io")
    };
    let send = |request: http::request::Builder| async move {
        let request = request.header(header::CONNECTION, "Upgrade").body(()).map_err(super::broken)?;
        cluster.upgrade(request).await
    };
    let (response, protocol) = match form {
        Transport::Websocket => (send(websocket(path.clone(), TUNNELLED)).await?, Some(TUNNELLED)),
        Transport::Legacy => (send(websocket(format!("{path}?ports={}", pod.port), LEGACY)).await?, Some(LEGACY)),
        _ => match send(raw("POST")).await? {
            // Up to Kubernetes 1.34 the verb follows the method, so this serves a Role that has only `get`.
            denied if denied.status() == StatusCode::FORBIDDEN => {
                let second = send(raw("GET")).await?;
                (if second.status() == StatusCode::SWITCHING_PROTOCOLS { second } else { denied }, None)
            }
            response => (response, None),
        },
    };
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return refusal(response, pod).await.map(Err);
    }
    let says = |name, wanted: &str| {
        response.headers().get(name).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(wanted.as_bytes()))
    };
    let is_intact = match protocol {
        Some(protocol) => {
            says(header::SEC_WEBSOCKET_PROTOCOL, protocol)
                && says(header::SEC_WEBSOCKET_ACCEPT, &derive_accept_key(key.as_bytes()))
        }
        None => says(header::UPGRADE, "SPDY/3.1"),
    };
    if !is_intact {
        return Ok(Err(Refusal { status: response.status(), message: "to a protocol that we did not ask for".into() }));
    }
    let io = TokioIo::new(hyper::upgrade::on(response).await.map_err(super::broken)?);
    Ok(Ok(if protocol.is_some() { Carrier::websocket(io).await } else { Carrier::raw(io) }))
}

const TUNNELLED: &str = "SPDY/3.1+portforward.k8s.io";
const LEGACY: &str = "v4.channel.k8s.io";

/// Fails where no other form could do better.
async fn refusal(response: Response<Incoming>, pod: &Pod) -> Result<Refusal, Fault> {
    let status = response.status();
    let read = tokio::time::timeout(Duration::from_secs(2), body::read(body::boxed(response.into_body()), 64 << 10));
    let text = read.await.ok().and_then(Result::ok).unwrap_or_default();
    let json: serde_json::Value = serde_json::from_slice(&text).unwrap_or_default();
    let message = json["message"].as_str().map_or_else(|| String::from_utf8_lossy(&text), Into::into);
    if status == StatusCode::NOT_FOUND && (json["kind"] == "Status" || message.contains("pod")) {
        return Err(Fault::new(Kind::NoPod, format!("pod {} is gone", pod.name), "wait for its replacement"));
    }
    Ok(Refusal { status, message: message.trim().chars().take(300).collect() })
}

impl Carrier {
    pub fn raw(io: impl crate::base::Io + 'static) -> Self {
        let (reader, writer) = tokio::io::split(io);
        let incoming = FramedRead::with_capacity(reader, BytesCodec::new(), READ_BUFFER);
        let outgoing = SinkExt::<Bytes>::with(FramedWrite::new(writer, BytesCodec::new()), |message: Message| {
            std::future::ready(Ok::<_, io::Error>(message.into_data()))
        });
        Self {
            incoming: Box::pin(incoming.map_ok(|bytes| Message::Binary(bytes.freeze()))),
            outgoing: Box::pin(outgoing),
        }
    }

    async fn websocket(io: impl crate::base::Io + 'static) -> Self {
        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BUFFER)
            .max_message_size(Some(MESSAGE_LIMIT))
            .max_frame_size(Some(MESSAGE_LIMIT));
        let (outgoing, incoming) = WebSocketStream::from_raw_socket(io, Role::Client, Some(config)).await.split();
        Self {
            incoming: Box::pin(incoming.map_err(io::Error::other)),
            outgoing: Box::pin(outgoing.sink_map_err(io::Error::other)),
        }
    }
}
