//! The three ways to ask the API server for a port-forward.

use std::{io, pin::Pin};

use bytes::Bytes;
use futures_util::{Sink, SinkExt, Stream, StreamExt, TryStreamExt};
use http::{Request, Response, StatusCode, header};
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
    base::{Body, Fault, Kind},
    config::Transport,
    kube::{
        Cluster, KubeAction, Pod,
        refusal::{self, Refusal},
    },
    net::meter::Meter,
};

const READ_BUFFER: usize = 32 << 10;
/// Kubernetes sends 32 KiB at a time.
const MESSAGE_LIMIT: usize = 4 << 20;

/// An upgraded connection. Raw SPDY has no messages of its own, so its bytes arrive as binary ones.
pub struct Carrier {
    pub incoming: Pin<Box<dyn Stream<Item = io::Result<Message>> + Send>>,
    pub outgoing: Pin<Box<dyn Sink<Message, Error = io::Error> + Send>>,
    pub meter: Meter,
}

pub const RESOURCE: &str = "pods/portforward";

/// The inner error means that the form was not accepted; another may be.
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
        return read_refusal(response, cluster, pod).await.map(Err);
    }
    let headers = response.headers();
    let says = |name, wanted: &str| {
        headers.get(name).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(wanted.as_bytes()))
    };
    let is_intact = match protocol {
        Some(protocol) => {
            says(header::SEC_WEBSOCKET_PROTOCOL, protocol)
                && says(header::SEC_WEBSOCKET_ACCEPT, &derive_accept_key(key.as_bytes()))
        }
        None => says(header::UPGRADE, "SPDY/3.1"),
    };
    if !is_intact {
        return Ok(Err(Refusal::new(response.status(), "to a protocol that we did not ask for")));
    }
    let meter = response.extensions().get::<Meter>().cloned().ok_or_else(|| super::broken("it has no connection"))?;
    let io = TokioIo::new(hyper::upgrade::on(response).await.map_err(super::broken)?);
    Ok(Ok(if protocol.is_some() { Carrier::websocket(io, meter).await } else { Carrier::raw(io, meter) }))
}

const TUNNELLED: &str = "SPDY/3.1+portforward.k8s.io";
const LEGACY: &str = "v4.channel.k8s.io";

/// Fails where no other form could do better.
async fn read_refusal(response: Response<Body>, cluster: &Cluster, pod: &Pod) -> Result<Refusal, Fault> {
    let refusal = refusal::read(response).await;
    // The second is the kubelet's plain text, from `getPortForward` in `pkg/kubelet/server/server.go`.
    if refusal.is_missing("pods")
        || (refusal.status == StatusCode::NOT_FOUND && refusal.message.contains("pod does not exist"))
    {
        return Err(Fault::new(Kind::NoPod, format!("pod {} is gone", pod.name), "wait for its replacement"));
    }
    if refusal.is_admission_denial() {
        return Err(cluster.refused(KubeAction::to("create", RESOURCE, &pod.namespace), &refusal));
    }
    Ok(refusal)
}

impl Carrier {
    fn raw(io: impl crate::base::Io + 'static, meter: Meter) -> Self {
        let (reader, writer) = tokio::io::split(io);
        let incoming = FramedRead::with_capacity(reader, BytesCodec::new(), READ_BUFFER);
        let outgoing = SinkExt::<Bytes>::with(FramedWrite::new(writer, BytesCodec::new()), |message: Message| {
            std::future::ready(Ok::<_, io::Error>(message.into_data()))
        });
        Self {
            incoming: Box::pin(incoming.map_ok(|bytes| Message::Binary(bytes.freeze()))),
            outgoing: Box::pin(outgoing),
            meter,
        }
    }

    async fn websocket(io: impl crate::base::Io + 'static, meter: Meter) -> Self {
        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BUFFER)
            .max_message_size(Some(MESSAGE_LIMIT))
            .max_frame_size(Some(MESSAGE_LIMIT));
        let (outgoing, incoming) = WebSocketStream::from_raw_socket(io, Role::Client, Some(config)).await.split();
        Self {
            incoming: Box::pin(incoming.map_err(io::Error::other)),
            outgoing: Box::pin(outgoing.sink_map_err(io::Error::other)),
            meter,
        }
    }
}
