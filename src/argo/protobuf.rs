//! Protobuf fields, read and written one at a time. Unlike a generated type, this keeps what it does not know.

use bytes::{Buf, BufMut, Bytes};
use prost::encoding::{decode_varint, encode_varint};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Number(u64),
    /// A string, bytes or a nested message.
    Bytes(Bytes),
    Fixed(Bytes),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub number: u32,
    pub value: Value,
    /// The field as it was encoded, tag included.
    pub raw: Bytes,
}

/// The fields of a message, up to its end or to the first one that is malformed.
pub struct Fields(Bytes);

pub fn fields(message: &Bytes) -> Fields {
    Fields(message.clone())
}

impl Fields {
    /// After the last field: whether that was really the end.
    pub fn is_exhausted(&self) -> bool {
        self.0.is_empty()
    }
}

impl Iterator for Fields {
    type Item = Field;

    fn next(&mut self) -> Option<Field> {
        let mut rest = self.0.as_ref();
        let tag = decode_varint(&mut rest).ok()?;
        let number = u32::try_from(tag >> 3).ok().filter(|number| *number > 0)?;
        let take = |rest: &mut &[u8], length: usize| {
            let taken = self.0.slice_ref(rest.get(..length)?);
            rest.advance(length);
            Some(taken)
        };
        let value = match tag & 7 {
            0 => Value::Number(decode_varint(&mut rest).ok()?),
            1 => Value::Fixed(take(&mut rest, 8)?),
            2 => {
                let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
                Value::Bytes(take(&mut rest, length)?)
            }
            5 => Value::Fixed(take(&mut rest, 4)?),
            _ => return None,
        };
        let length = self.0.len() - rest.len();
        Some(Field { number, value, raw: self.0.split_to(length) })
    }
}

pub fn put_bytes(message: &mut impl BufMut, number: u32, bytes: &[u8]) {
    encode_varint(u64::from(number) << 3 | 2, message);
    encode_varint(bytes.len() as u64, message);
    message.put_slice(bytes);
}

pub fn put_number(message: &mut impl BufMut, number: u32, value: u64) {
    encode_varint(u64::from(number) << 3, message);
    encode_varint(value, message);
}
