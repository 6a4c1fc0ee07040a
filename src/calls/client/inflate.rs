//! Undoes the compression of a reply as it arrives, a block at a time.

use std::future::poll_fn;

use bytes::{Buf, Bytes};
use flate2::{Decompress, FlushDecompress};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::BodyExt;

use crate::{
    argo::framing::{self, GRPC_HEADER, MESSAGE_LIMIT},
    base::{Body, BoxError, Fault, body},
    calls::{buffer::Spool, reply::no_room},
};

/// Other clients get their turn after this much output, which takes a fraction of a millisecond.
const BLOCK: usize = 256 << 10;
const COMPRESSED: u8 = 1;
const CUT_SHORT: &str = "its compressed data is cut short";

/// For a body that is one gzip stream. What it may inflate to is limited where it is then kept.
pub fn gzip_body(body: Body) -> Body {
    let next = |(mut input, mut gzip): (CompressedInput, Gzip)| async move {
        let block = gzip.next(&mut input).await?;
        // Only a body that was read to its end leaves its connection usable.
        if block.is_none() && input.fill().await? {
            return Err("data follows its compressed data".into());
        }
        Ok(block.map(|block| (Frame::data(block), (input, gzip))))
    };
    body::from_frames(futures_util::stream::try_unfold((CompressedInput::new(body), Gzip::new(usize::MAX)), next))
}

/// For a gRPC or gRPC-web body, in which each message may be compressed.
pub fn grpc_body(body: Body) -> Body {
    let messages = GrpcMessages { input: CompressedInput::new(body), plain_left: 0, inflated: Spool::default() };
    let next = |mut messages: GrpcMessages| async move { Ok(messages.next().await?.map(|frame| (frame, messages))) };
    body::from_frames(futures_util::stream::try_unfold(messages, next))
}

struct CompressedInput {
    body: Option<Body>,
    bytes: Bytes,
    trailers: Option<HeaderMap>,
}

impl CompressedInput {
    fn new(body: Body) -> Self {
        Self { body: Some(body), bytes: Bytes::new(), trailers: None }
    }

    /// Waits until there are bytes. Returns `false` at the end.
    async fn fill(&mut self) -> Result<bool, BoxError> {
        while self.bytes.is_empty()
            && let Some(body) = &mut self.body
        {
            match body.frame().await.transpose()?.map(Frame::into_data) {
                Some(Ok(bytes)) => self.bytes = bytes,
                Some(Err(frame)) => self.trailers = frame.into_trailers().ok(),
                None => self.body = None,
            }
        }
        Ok(!self.bytes.is_empty())
    }

    async fn take(&mut self, at_most: usize) -> Result<Bytes, BoxError> {
        if !self.fill().await? {
            return Err("it ends within a message".into());
        }
        Ok(self.bytes.split_to(at_most.min(self.bytes.len())))
    }
}

struct Gzip {
    decoder: Decompress,
    input_left: usize,
    /// The last block was full, so more may come out with no more input.
    has_backlog: bool,
    is_done: bool,
    since_turn: usize,
}

impl Gzip {
    fn new(input_left: usize) -> Self {
        Self { decoder: Decompress::new_gzip(15), input_left, has_backlog: false, is_done: false, since_turn: 0 }
    }

    async fn next(&mut self, input: &mut CompressedInput) -> Result<Option<Bytes>, BoxError> {
        while !self.is_done {
            if self.since_turn >= BLOCK {
                self.since_turn = 0;
                tokio::task::yield_now().await;
            }
            if !self.has_backlog && (self.input_left == 0 || !input.fill().await?) {
                return Err(CUT_SHORT.into());
            }
            let given = &input.bytes[..input.bytes.len().min(self.input_left)];
            let mut block = Vec::with_capacity(given.len().saturating_mul(32).clamp(BLOCK / 16, BLOCK));
            let before = self.decoder.total_in();
            let status = self.decoder.decompress_vec(given, &mut block, FlushDecompress::None)?;
            let used = usize::try_from(self.decoder.total_in() - before)?;
            input.bytes.advance(used);
            self.input_left -= used;
            self.has_backlog = block.len() == block.capacity();
            self.is_done = status == flate2::Status::StreamEnd;
            self.since_turn += block.len() + used;
            if !block.is_empty() {
                // A spool counts a block by its length.
                return Ok(Some(block.into_boxed_slice().into()));
            }
        }
        Ok(None)
    }
}

struct GrpcMessages {
    input: CompressedInput,
    /// What is still to come of a message that is not compressed.
    plain_left: usize,
    /// A message's length goes before it, so it waits here until that is known.
    inflated: Spool,
}

impl GrpcMessages {
    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, BoxError> {
        if let Some(block) = poll_fn(|cx| self.inflated.poll_pop(cx)).await.map_err(|error| no_room(&error))? {
            return Ok(Some(Frame::data(block)));
        }
        if self.plain_left > 0 {
            let bytes = self.input.take(self.plain_left).await?;
            self.plain_left -= bytes.len();
            return Ok(Some(Frame::data(bytes)));
        }
        if !self.input.fill().await? {
            return Ok(self.input.trailers.take().map(Frame::trailers));
        }
        let mut header = Vec::new();
        while header.len() < GRPC_HEADER {
            header.extend(self.input.take(GRPC_HEADER - header.len()).await?);
        }
        let length = (&header[1..]).get_u32() as usize;
        if header[0] != COMPRESSED {
            self.plain_left = length;
            return Ok(Some(Frame::data(header.into())));
        }
        Ok(Some(Frame::data(framing::grpc_header(self.inflate(length).await?))))
    }

    async fn inflate(&mut self, length: usize) -> Result<usize, BoxError> {
        let mut gzip = Gzip::new(length);
        let mut size = 0;
        while let Some(block) = gzip.next(&mut self.input).await? {
            size += block.len();
            if size > MESSAGE_LIMIT {
                let cause = "a message from argocd-server inflates to more than 256 MiB";
                return Err(Fault::config(cause, "ask for less, or make the object smaller").into());
            }
            self.inflated.push(block).map_err(|error| no_room(&error))?;
            poll_fn(|cx| self.inflated.poll_flush(cx)).await.map_err(|error| no_room(&error))?;
        }
        if gzip.input_left > 0 {
            return Err("data follows a compressed message".into());
        }
        Ok(size)
    }
}

#[cfg(test)]
mod tests {
    use argotether_sim::{argocd::gzip, messages::frame};
    use futures_util::{StreamExt, stream};

    use super::*;

    fn in_pieces(bytes: &[u8], size: usize) -> Vec<Result<Frame<Bytes>, BoxError>> {
        bytes.chunks(size).map(|piece| Ok(Frame::data(Bytes::copy_from_slice(piece)))).collect()
    }

    async fn inflated(undo: fn(Body) -> Body, bytes: &[u8], size: usize) -> Result<Bytes, BoxError> {
        body::read(undo(body::from_frames(stream::iter(in_pieces(bytes, size)))), usize::MAX).await
    }

    #[tokio::test]
    async fn the_plain_bytes_come_out_wherever_the_input_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        let noise: Vec<_> = std::iter::repeat_with(|| random.u8(..)).take(3000).collect();
        let (long, trailer) = (vec![7; 3 * BLOCK], frame(0x80, b"grpc-status: 0\r\n"));
        let messages = [&noise[..], &[], &long];
        let mixed = [&messages.map(|it| frame(1, &gzip(it)))[..], &[frame(0, b"plain"), trailer.clone()]].concat();
        let plain = [&messages.map(|it| frame(0, it))[..], &[frame(0, b"plain"), trailer]].concat().concat();
        for size in [1, 2, 7, 1000, usize::MAX] {
            assert!(inflated(grpc_body, &mixed.concat(), size).await.unwrap() == plain);
            assert!(inflated(gzip_body, &gzip(&plain), size).await.unwrap() == plain);
        }
    }

    #[tokio::test]
    async fn a_reply_that_is_cut_short_or_damaged_never_looks_whole() {
        let whole = gzip(b"all is well");
        let (mut damaged, framed) = (whole.clone(), frame(1, &whole));
        damaged[whole.len() - 6] ^= 1;
        let padded = [&whole[..], b"x"].concat();
        for bad in (1..whole.len()).map(|length| &whole[..length]).chain([&damaged[..], &padded]) {
            assert!(
                inflated(gzip_body, bad, 3).await.is_err() && inflated(grpc_body, &frame(1, bad), 3).await.is_err()
            );
        }
        for length in 1..framed.len() {
            assert!(inflated(grpc_body, &framed[..length], 3).await.is_err());
        }
    }

    #[tokio::test]
    async fn a_message_that_inflates_past_the_limit_is_a_lasting_fault() {
        let mut bomb = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        std::io::copy(&mut std::io::Read::take(std::io::repeat(0), MESSAGE_LIMIT as u64 + 1), &mut bomb).unwrap();
        let error = inflated(grpc_body, &frame(1, &bomb.finish().unwrap()), BLOCK).await.unwrap_err();
        let fault: &Fault = error.downcast_ref().unwrap();
        assert!(fault.is_lasting() && fault.cause.contains("inflates to more than 256 MiB"), "{fault}");
    }

    #[tokio::test]
    async fn all_that_a_stream_has_flushed_comes_out_before_it_sends_more() {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        std::io::Write::write_all(&mut encoder, &vec![b'x'; 2 * BLOCK + 1]).unwrap();
        std::io::Write::flush(&mut encoder).unwrap();
        let open = stream::iter(in_pieces(encoder.get_ref(), usize::MAX)).chain(stream::pending());
        let (mut body, mut size) = (gzip_body(body::from_frames(open)), 0);
        let read = async {
            while size <= 2 * BLOCK {
                size += body.frame().await.unwrap().unwrap().into_data().unwrap().len();
            }
        };
        tokio::time::timeout(std::time::Duration::from_secs(60), read).await.unwrap();
    }
}
