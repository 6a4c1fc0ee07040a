//! Joins an upgraded connection, such as the web terminal's WebSocket, to argocd-server's end of it.

use std::{io, time::Duration};

use bytes::{Buf, BytesMut};
use http::{Response, header::UPGRADE};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio_tungstenite::tungstenite::protocol::frame::{
    CloseFrame, Frame, FrameHeader,
    coding::{CloseCode, Control, OpCode},
};
use tokio_util::sync::CancellationToken;

use super::{
    Reply,
    buffer::{BodySender, Spool, body_channel},
};
use crate::base::{Body, Fault, body};

const CLOSE_REASON_LIMIT: usize = 123;

pub fn join(client: OnUpgrade, mut reply: Reply, draining: CancellationToken) -> Response<Body> {
    let is_websocket =
        reply.head.headers.get(UPGRADE).is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let server = reply.head.extensions.remove::<OnUpgrade>();
    let connection = reply.connection;
    tokio::spawn(async move {
        let (client, server) = tokio::try_join!(client, server?).ok()?;
        let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
        let (from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
        let (sender, mut backlog) = body_channel(Spool::default());
        let write = async move {
            while let Some(Ok(frame)) = backlog.frame().await {
                to_client.write_all(frame.data_ref()?).await.ok()?;
                to_client.flush().await.ok()?;
            }
            to_client.shutdown().await.ok()
        };
        let relay = async move {
            let mut frames = Frames { is_websocket, ..Frames::default() };
            let cause = tokio::select! {
                _ = frames.copy(from_server, &sender) => {
                    let said = tokio::time::timeout(Duration::from_millis(100), connection.lifecycle().retired()).await;
                    said.map_or("the connection to argocd-server was closed".to_owned(), |fault| fault.cause)
                }
                fault = connection.lifecycle().dead() => fault.cause,
                () = draining.cancelled() => Fault::shutting_down().cause,
                _ = tokio::io::copy(&mut from_client, &mut to_server) => return,
                () = sender.abandoned() => return,
            };
            drop((to_server, connection));
            if is_websocket && !frames.has_closed && frames.payload_left == 0 {
                let _ = sender.send(close_frame(&format!("argotether: {cause}")).into()).await;
            }
            sender.finish(None).await;
        };
        tokio::select! {
            written = write => written,
            () = relay => None,
        }
    });
    Response::from_parts(reply.head, body::empty())
}

/// Follows the server's WebSocket frames just enough to know where one of ours may be put.
#[derive(Default)]
struct Frames {
    is_websocket: bool,
    payload_left: u64,
    has_closed: bool,
}

impl Frames {
    async fn copy(&mut self, mut server: impl AsyncRead + Unpin, sender: &BodySender) -> io::Result<()> {
        let mut buffer = BytesMut::new();
        loop {
            buffer.reserve(8 << 10);
            if server.read_buf(&mut buffer).await? == 0 {
                return Ok(());
            }
            let length = if self.is_websocket { self.passable(&buffer)? } else { buffer.len() };
            sender.send(buffer.split_to(length).freeze()).await?;
        }
    }

    /// How many bytes can be passed on: all but a frame's header that is not complete yet.
    fn passable(&mut self, all: &[u8]) -> io::Result<usize> {
        let mut rest = all;
        loop {
            let payload = usize::try_from(self.payload_left).unwrap_or(usize::MAX).min(rest.len());
            self.payload_left -= payload as u64;
            rest.advance(payload);
            let mut cursor = io::Cursor::new(rest);
            let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(io::Error::other)? else { break };
            self.payload_left = length;
            self.has_closed |= header.opcode == OpCode::Control(Control::Close);
            rest.advance(rest.len() - cursor.remaining());
        }
        Ok(all.len() - rest.len())
    }
}

fn close_frame(reason: &str) -> Vec<u8> {
    let reason = &reason[..reason.floor_char_boundary(CLOSE_REASON_LIMIT)];
    let mut bytes = Vec::new();
    // Writing to memory cannot fail.
    let _ = Frame::close(Some(CloseFrame { code: CloseCode::Away, reason: reason.into() })).format(&mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_header_is_held_back_and_a_close_is_noticed() {
        let mut frames = Frames::default();
        assert_eq!(frames.passable(&[0x81, 2, b'h', b'i', 0x82, 126, 0]).unwrap(), 4);
        assert_eq!(frames.passable(&[0x82, 126, 0, 3, 1]).unwrap(), 5);
        assert_eq!((frames.payload_left, frames.has_closed), (2, false));
        assert_eq!(frames.passable(&[2, 3, 0x88, 0]).unwrap(), 4);
        assert_eq!((frames.payload_left, frames.has_closed), (0, true));
    }
}
