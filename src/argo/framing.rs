//! Splits a stream's bytes into messages, and frames messages, for each way that Argo CD sends them.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use http::{HeaderMap, header::ACCEPT};

use super::{Code, Doc, Encoding, Key, Protocol, Status};

/// Argo CD's own limit is 200 MiB; JSON is given the same and a margin.
pub const MESSAGE_LIMIT: usize = 256 << 20;
pub const GRPC_HEADER: usize = 5;
pub const WEB_TRAILER: u8 = 0x80;
pub const RESULT: Key = Key(0, "result");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// Length-prefixed, in gRPC and gRPC-web alike.
    Grpc,
    JsonLines,
    ServerSentEvents,
}

impl Framing {
    pub fn of(protocol: Protocol, request: &HeaderMap) -> Self {
        match protocol {
            Protocol::Rest if request.get(ACCEPT).is_some_and(|accept| accept == "text/event-stream") => {
                Self::ServerSentEvents
            }
            Protocol::Rest => Self::JsonLines,
            Protocol::Grpc | Protocol::GrpcWeb => Self::Grpc,
        }
    }

    /// For bytes from [`Splitter::next_raw`].
    pub fn read(self, raw: Bytes) -> Piece {
        Piece { content: if self == Self::Grpc { frame_content(&raw) } else { line_content(&raw) }, raw }
    }

    pub fn message(self, message: &Doc) -> Bytes {
        match self {
            Self::Grpc => grpc_frame(&message.bytes),
            _ => self.line(&Doc::empty(Encoding::Json).with(RESULT, message).bytes),
        }
    }

    /// One line of JSON, spaced as argocd-server does.
    pub fn line(self, json: &[u8]) -> Bytes {
        match self {
            Self::ServerSentEvents => [b"data: ", json, b" \n\n\n"].concat().into(),
            _ => [json, b"\n"].concat().into(),
        }
    }
}

/// What goes before a message of this length that is not compressed.
pub fn grpc_header(length: usize) -> Bytes {
    let mut header = Vec::with_capacity(GRPC_HEADER);
    header.put_u8(0);
    header.put_uint(length as u64, 4);
    header.into()
}

pub fn grpc_frame(message: &[u8]) -> Bytes {
    [&grpc_header(message.len()), message].concat().into()
}

/// What the last frame of a gRPC-web reply holds.
pub fn web_trailers(payload: &[u8]) -> HeaderMap {
    let header = |line: &str| {
        let (name, value) = line.split_once(':')?;
        Some((name.trim().parse().ok()?, value.trim().parse().ok()?))
    };
    String::from_utf8_lossy(payload).lines().take(100).filter_map(header).collect()
}

/// The pieces of a gRPC or gRPC-web body that is complete. Nothing is copied.
pub fn grpc_pieces(mut body: Bytes) -> impl Iterator<Item = Piece> {
    std::iter::from_fn(move || {
        let raw = body.split_to(frame_length(&body).filter(|length| *length <= body.len())?);
        Some(Piece { content: frame_content(&raw), raw })
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Exactly as it arrived.
    pub raw: Bytes,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    Message(Doc),
    /// A gRPC-web trailer, or an error line.
    End(Status),
    /// A comment, a blank line, or a compressed message.
    Other,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a message of this stream is larger than 256 MiB")]
pub struct TooLarge;

impl From<TooLarge> for Status {
    fn from(cause: TooLarge) -> Self {
        Self::explained(Code::Internal, cause, "ask for less, or make the object smaller")
    }
}

pub struct Splitter {
    framing: Framing,
    buffer: BytesMut,
    /// How much of the buffer is known to hold no delimiter.
    searched: usize,
}

impl Splitter {
    pub fn new(framing: Framing) -> Self {
        Self { framing, buffer: BytesMut::new(), searched: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    pub fn next(&mut self) -> Result<Option<Piece>, TooLarge> {
        Ok(self.next_raw()?.map(|raw| self.framing.read(raw)))
    }

    /// The next piece's bytes, for [`Framing::read`]. Finding them takes no parsing.
    pub fn next_raw(&mut self) -> Result<Option<Bytes>, TooLarge> {
        let length = if self.framing == Framing::Grpc { frame_length(&self.buffer) } else { self.line_length() };
        if length.unwrap_or(self.buffer.len()) > MESSAGE_LIMIT {
            return Err(TooLarge);
        }
        let Some(length) = length.filter(|length| *length <= self.buffer.len()) else { return Ok(None) };
        let raw = self.buffer.split_to(length).freeze();
        self.searched = 0;
        if self.buffer.is_empty() {
            // An idle stream should not keep the memory of its largest message.
            self.buffer = BytesMut::new();
        }
        Ok(Some(raw))
    }

    /// An event is kept together with the blank line that ends it: half of one must never reach the client.
    fn line_length(&mut self) -> Option<usize> {
        let is_event = self.framing == Framing::ServerSentEvents && self.buffer.starts_with(b"data:");
        let delimiter: &[u8] = if is_event { b"\n\n" } else { b"\n" };
        let from = self.searched.saturating_sub(1);
        self.searched = self.buffer.len();
        memchr::memmem::find(&self.buffer[from..], delimiter).map(|at| from + at + delimiter.len())
    }
}

pub fn frame_length(bytes: &[u8]) -> Option<usize> {
    let mut length = bytes.get(1..GRPC_HEADER)?;
    Some(GRPC_HEADER.saturating_add(length.get_u32() as usize))
}

fn frame_content(raw: &Bytes) -> Content {
    let payload = raw.slice(GRPC_HEADER..);
    match raw[0] {
        0 => Content::Message(Doc::new(Encoding::Protobuf, payload)),
        WEB_TRAILER => Status::from_web_trailer(&payload).map_or(Content::Other, Content::End),
        _ => Content::Other,
    }
}

fn line_content(raw: &Bytes) -> Content {
    let line = Doc::new(Encoding::Json, raw.slice_ref(raw.strip_prefix(b"data:").unwrap_or(raw)));
    match line.get(RESULT) {
        Some(message) => Content::Message(message),
        None => line.get(Key(0, "error")).map_or(Content::Other, |_| Content::End(Status::from_json(&line))),
    }
}
