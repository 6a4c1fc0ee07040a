//! The oldest WebSocket form of port-forward: one connection per upgrade, each message led by its channel's number.

use std::sync::{Arc, Mutex};

use futures_util::{SinkExt, StreamExt};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    sync::Notify,
};
use tokio_tungstenite::tungstenite::Message;

use super::{
    heartbeat::{Heartbeat, Probe, TunnelHealth, keep_watch},
    upgrade::Carrier,
};
use crate::base::{BoxIo, lock};

const DATA: u8 = 0;
const ERRORS: u8 = 1;
const CHUNK: usize = 32 << 10;

pub fn open(carrier: Carrier, tunnel_health: Arc<TunnelHealth>) -> BoxIo {
    let (ours, theirs) = tokio::io::duplex(2 * CHUNK);
    tokio::spawn(relay(carrier, ours, tunnel_health));
    Box::new(theirs)
}

async fn relay(
    Carrier { mut incoming, mut outgoing, meter }: Carrier,
    pipe: DuplexStream,
    tunnel_health: Arc<TunnelHealth>,
) {
    let (mut from_caller, mut to_caller) = tokio::io::split(pipe);
    let heartbeat = Mutex::new(Heartbeat::new(tunnel_health.clone(), meter));
    let ping_due = Notify::new();
    let receive = async {
        // Each channel begins with the port's number.
        let mut preamble = [2_usize; 2];
        while let Some(Ok(message)) = incoming.next().await {
            match message {
                Message::Binary(bytes) => {
                    let Some((&channel @ (DATA | ERRORS), payload)) = bytes.split_first() else { continue };
                    let skipped = preamble[usize::from(channel)].min(payload.len());
                    preamble[usize::from(channel)] -= skipped;
                    let payload = &payload[skipped..];
                    if channel == ERRORS && !payload.is_empty() {
                        return tracing::debug!("the pod says: {}", String::from_utf8_lossy(payload));
                    }
                    if to_caller.write_all(payload).await.is_err() {
                        return;
                    }
                }
                Message::Pong(id) => {
                    let id = id.as_ref().try_into().map_or(0, u32::from_be_bytes);
                    lock(&heartbeat).answered(Probe::Ping(id));
                }
                Message::Close(_) => return,
                _ => {}
            }
        }
    };
    let send = async {
        let mut buffer = vec![DATA; 1 + CHUNK];
        loop {
            // With nothing read, the empty message keeps the runtime's idle timer from running out.
            let (length, ping) = tokio::select! {
                read = from_caller.read(&mut buffer[1..]) => match read {
                    Ok(length @ 1..) => (length, lock(&heartbeat).wrote(length)),
                    _ => break,
                },
                () = ping_due.notified() => (0, Some(lock(&heartbeat).ping())),
            };
            outgoing.feed(Message::binary(buffer[..=length].to_vec())).await?;
            if let Some(id) = ping {
                outgoing.feed(Message::Ping(id.to_be_bytes().to_vec().into())).await?;
            }
            outgoing.flush().await?;
        }
        outgoing.send(Message::Close(None)).await
    };
    tokio::select! {
        () = receive => {}
        _ = send => {}
        verdict = keep_watch(&tunnel_health, &heartbeat, || ping_due.notify_one()) => {
            tunnel_health.fail(super::broken(verdict));
        }
        _ = tunnel_health.failed() => {}
    }
}
