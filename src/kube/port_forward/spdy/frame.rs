//! SPDY/3.1 frames.
//!
//! Header blocks form one zlib stream per direction. We write ours as stored blocks, which any inflater reads, and
//! need nothing from theirs, so there is neither a compressor nor SPDY's dictionary here.

use bytes::{Buf, BufMut, Bytes, BytesMut};

pub const LAST_STREAM_ID: u32 = 0x7fff_ffff;
const CONTROL_VERSION_3: u16 = 0x8003;
const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const PING: u16 = 6;
const GOAWAY: u16 = 7;
const FIN: u8 = 1;
const CANCEL: u32 = 5;

#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    /// A piece of a data frame: payloads are passed on as they arrive, never collected.
    Data {
        stream: u32,
        payload: Bytes,
        fin: bool,
    },
    Reply {
        stream: u32,
        fin: bool,
    },
    Reset {
        stream: u32,
    },
    Ping(u32),
    GoAway,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it carried something that is not SPDY/3.1")]
pub struct Malformed;

/// Holds twelve bytes at most, whatever it is fed.
#[derive(Default)]
pub struct Decoder {
    /// The frame's header and, for a control frame, the first word after it.
    head: [u8; 12],
    filled: usize,
    /// Payload still to come, once the head is complete.
    remaining: Option<usize>,
}

impl Decoder {
    /// Consumes `input` up to the end of the next frame. `None` means that all of it was consumed.
    pub fn next(&mut self, input: &mut Bytes) -> Result<Option<Frame>, Malformed> {
        loop {
            let remaining = match self.remaining {
                Some(remaining) => remaining,
                None => match self.read_head(input)? {
                    Some(length) => length,
                    None => return Ok(None),
                },
            };
            let payload = input.split_to(remaining.min(input.len()));
            let is_complete = payload.len() == remaining;
            self.remaining = (!is_complete).then_some(remaining - payload.len());
            if is_complete {
                self.filled = 0;
            }
            let fin = is_complete && self.head[4] & FIN != 0;
            if !self.is_control() && (is_complete || !payload.is_empty()) {
                return Ok(Some(Frame::Data { stream: self.word(0), payload, fin }));
            }
            if !is_complete {
                return Ok(None);
            }
            let stream = self.word(8) & LAST_STREAM_ID;
            match u16::from_be_bytes([self.head[2], self.head[3]]) {
                SYN_REPLY => return Ok(Some(Frame::Reply { stream, fin })),
                RST_STREAM => return Ok(Some(Frame::Reset { stream })),
                PING => return Ok(Some(Frame::Ping(self.word(8)))),
                GOAWAY => return Ok(Some(Frame::GoAway)),
                _ => {}
            }
        }
    }

    /// Returns the length of what follows the head, once that is complete.
    fn read_head(&mut self, input: &mut Bytes) -> Result<Option<usize>, Malformed> {
        if !self.fill(8, input) {
            return Ok(None);
        }
        let length = (self.word(4) & 0x00ff_ffff) as usize;
        if !self.is_control() {
            return Ok(Some(length));
        }
        if self.head[..2] != CONTROL_VERSION_3.to_be_bytes() || length < 4 {
            return Err(Malformed);
        }
        Ok(self.fill(12, input).then_some(length - 4))
    }

    fn fill(&mut self, wanted: usize, input: &mut Bytes) -> bool {
        let count = wanted.saturating_sub(self.filled).min(input.len());
        input.copy_to_slice(&mut self.head[self.filled..self.filled + count]);
        self.filled += count;
        self.filled >= wanted
    }

    fn is_control(&self) -> bool {
        self.head[0] & 0x80 != 0
    }

    fn word(&self, at: usize) -> u32 {
        (&self.head[at..]).get_u32()
    }
}

/// Frames waiting to be sent.
#[derive(Default)]
pub struct Encoder {
    output: BytesMut,
    has_zlib_header: bool,
}

impl Encoder {
    pub fn len(&self) -> usize {
        self.output.len()
    }

    pub fn take(&mut self) -> BytesMut {
        self.output.split()
    }

    pub fn open(&mut self, stream: u32, headers: &[(&str, &str)]) {
        let mut block = Vec::new();
        block.put_uint(headers.len() as u64, 4);
        for text in headers.iter().flat_map(|(name, value)| [name, value]) {
            block.put_uint(text.len() as u64, 4);
            block.put_slice(text.as_bytes());
        }
        let mut payload = stream.to_be_bytes().to_vec();
        payload.put_bytes(0, 6); // no associated stream, priority or credential slot
        if !std::mem::replace(&mut self.has_zlib_header, true) {
            payload.put_slice(&[0x78, 0x01]);
        }
        // The empty block is zlib's sync flush, without which the reader would wait for more.
        for stored in [block.as_slice(), &[]] {
            let length = stored.len() as u64;
            payload.put_u8(0);
            payload.put_uint_le(length, 2);
            payload.put_uint_le(length ^ 0xffff, 2);
            payload.put_slice(stored);
        }
        self.control(SYN_STREAM, &payload);
    }

    pub fn data(&mut self, stream: u32, payload: &[u8]) {
        self.output.put_u32(stream);
        self.flags_and(payload);
    }

    pub fn reset(&mut self, stream: u32) {
        self.control(RST_STREAM, [stream.to_be_bytes(), CANCEL.to_be_bytes()].as_flattened());
    }

    pub fn ping(&mut self, id: u32) {
        self.control(PING, &id.to_be_bytes());
    }

    fn control(&mut self, kind: u16, payload: &[u8]) {
        self.output.put_u16(CONTROL_VERSION_3);
        self.output.put_u16(kind);
        self.flags_and(payload);
    }

    fn flags_and(&mut self, payload: &[u8]) {
        self.output.put_u8(0);
        self.output.put_uint(payload.len() as u64, 3);
        self.output.put_slice(payload);
    }
}
