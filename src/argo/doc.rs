//! One of Argo CD's messages in either of its encodings, so that a rule is written once for gRPC and REST.

use std::{borrow::Cow, fmt};

use bytes::Bytes;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::protobuf::{self, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    Protobuf,
    Json,
}

/// A field's number in protobuf and its name in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub u32, pub &'static str);

/// Parsed only as far as it is asked. Whatever is absent or malformed reads as empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Doc {
    pub encoding: Encoding,
    pub bytes: Bytes,
}

impl Doc {
    pub fn new(encoding: Encoding, bytes: impl Into<Bytes>) -> Self {
        Self { encoding, bytes: bytes.into() }
    }

    pub fn empty(encoding: Encoding) -> Self {
        Self::new(encoding, if encoding == Encoding::Json { "{}" } else { "" })
    }

    /// A message of those texts that are not empty.
    pub fn of_texts(encoding: Encoding, fields: impl IntoIterator<Item = (Key, String)>) -> Self {
        let given = fields.into_iter().filter(|(_, text)| !text.is_empty());
        given.fold(Self::empty(encoding), |doc, (key, text)| doc.with_text(key, &text))
    }

    /// A copy that does not keep the larger buffer around it alive.
    pub fn detached(&self) -> Self {
        Self::new(self.encoding, Bytes::copy_from_slice(&self.bytes))
    }

    pub fn is_well_formed(&self) -> bool {
        match self.encoding {
            Encoding::Json => members(&self.bytes).is_some(),
            Encoding::Protobuf => {
                let mut fields = protobuf::fields(&self.bytes);
                fields.by_ref().for_each(drop);
                fields.is_exhausted()
            }
        }
    }

    /// Every element of a repeated field.
    pub fn all(&self, key: Key) -> Vec<Self> {
        if self.encoding == Encoding::Protobuf {
            let nested = |field: protobuf::Field| match field.value {
                Value::Bytes(bytes) if field.number == key.0 => Some(Self::new(Encoding::Protobuf, bytes)),
                _ => None,
            };
            return protobuf::fields(&self.bytes).filter_map(nested).collect();
        }
        let Some(value) = self.get(key) else { return Vec::new() };
        match serde_json::from_slice::<Vec<&RawValue>>(&value.bytes) {
            Ok(items) => items.iter().map(|item| value.json_part(item)).collect(),
            Err(_) => vec![value.clone()],
        }
    }

    pub fn get(&self, key: Key) -> Option<Self> {
        if self.encoding == Encoding::Protobuf {
            return self.all(key).pop();
        }
        // As in Go, letter case does not matter and the last one wins.
        let (_, value) = members(&self.bytes)?.into_iter().rfind(|(name, _)| name.eq_ignore_ascii_case(key.1))?;
        (value.get() != "null").then(|| self.json_part(value))
    }

    /// Whether the field is there at all, even as zero.
    pub fn has(&self, key: Key) -> bool {
        match self.encoding {
            Encoding::Protobuf => protobuf::fields(&self.bytes).any(|field| field.number == key.0),
            Encoding::Json => self.get(key).is_some(),
        }
    }

    /// The field at the end of a path, or an empty message.
    pub fn at(&self, path: &[Key]) -> Self {
        path.iter().try_fold(self.clone(), |doc, key| doc.get(*key)).unwrap_or_else(|| Self::empty(self.encoding))
    }

    pub fn text(&self, key: Key) -> String {
        self.all(key).pop().map(|value| value.as_text()).unwrap_or_default()
    }

    pub fn texts(&self, key: Key) -> Vec<String> {
        self.all(key).iter().map(Self::as_text).collect()
    }

    fn as_text(&self) -> String {
        let plain = || String::from_utf8_lossy(&self.bytes).into_owned();
        match self.encoding {
            Encoding::Json => serde_json::from_slice(&self.bytes).unwrap_or_else(|_| plain()),
            Encoding::Protobuf => plain(),
        }
    }

    pub fn number(&self, key: Key) -> u64 {
        if self.encoding == Encoding::Json {
            return self.text(key).parse().unwrap_or(0);
        }
        match protobuf::fields(&self.bytes).filter(|field| field.number == key.0).last().map(|field| field.value) {
            Some(Value::Number(number)) => number,
            _ => 0,
        }
    }

    pub fn flag(&self, key: Key) -> bool {
        self.number(key) != 0
            || (self.encoding == Encoding::Json && ["true", "t"].contains(&&*self.text(key).to_lowercase()))
    }

    /// A Kubernetes time, in seconds since 1970.
    pub fn time(&self, key: Key) -> Option<i64> {
        match self.encoding {
            Encoding::Json => self.text(key).parse().ok().map(jiff::Timestamp::as_second),
            Encoding::Protobuf => i64::try_from(self.get(key)?.number(Key(1, "seconds"))).ok().filter(|time| *time > 0),
        }
    }

    /// The entries of a map of strings, such as labels.
    pub fn entries(&self, key: Key) -> Vec<(String, String)> {
        if self.encoding == Encoding::Protobuf {
            let pair = |entry: &Self| (entry.text(Key(1, "key")), entry.text(Key(2, "value")));
            return self.all(key).iter().map(pair).collect();
        }
        let map = self.at(&[key]);
        let entries = members(&map.bytes).unwrap_or_default();
        entries.into_iter().map(|(name, value)| (name.into_owned(), map.json_part(value).as_text())).collect()
    }

    pub fn without(&self, key: Key) -> Self {
        self.replacing(key, None)
    }

    pub fn with(&self, key: Key, value: &Self) -> Self {
        self.replacing(key, Some(&value.bytes))
    }

    pub fn with_text(&self, key: Key, text: &str) -> Self {
        match self.encoding {
            Encoding::Protobuf => self.replacing(key, Some(text.as_bytes())),
            Encoding::Json => self.replacing(key, Some(serde_json::Value::from(text).to_string().as_bytes())),
        }
    }

    pub fn with_number(&self, key: Key, number: u64) -> Self {
        if self.encoding == Encoding::Json {
            return self.replacing(key, Some(number.to_string().as_bytes()));
        }
        let mut bytes = self.without(key).bytes.to_vec();
        protobuf::put_number(&mut bytes, key.0, number);
        Self::new(self.encoding, bytes)
    }

    pub fn with_time(&self, key: Key, seconds: i64) -> Self {
        if self.encoding == Encoding::Json {
            return self.with_text(key, &jiff::Timestamp::from_second(seconds).unwrap_or_default().to_string());
        }
        self.with(key, &Self::empty(self.encoding).with_number(Key(1, "seconds"), seconds.cast_unsigned()))
    }

    /// Adds an element to a repeated field.
    pub fn appending(&self, key: Key, value: &Self) -> Self {
        if self.encoding == Encoding::Protobuf {
            let mut bytes = self.bytes.to_vec();
            protobuf::put_bytes(&mut bytes, key.0, &value.bytes);
            return Self::new(self.encoding, bytes);
        }
        let items: Vec<_> = self.all(key).iter().chain([value]).map(|item| item.bytes.clone()).collect();
        self.replacing(key, Some(&[b"[", items.join(&b',').as_slice(), b"]"].concat()))
    }

    /// Every other field keeps its bytes.
    fn replacing(&self, key: Key, value: Option<&[u8]>) -> Self {
        if self.encoding == Encoding::Protobuf {
            let others = protobuf::fields(&self.bytes).filter(|field| field.number != key.0);
            let mut bytes = others.map(|field| field.raw).collect::<Vec<_>>().concat();
            if let Some(value) = value {
                protobuf::put_bytes(&mut bytes, key.0, value);
            }
            return Self::new(self.encoding, bytes);
        }
        let member =
            |name: &str, value: &[u8]| [serde_json::Value::from(name).to_string().as_bytes(), b":", value].concat();
        let mut parts = Vec::new();
        let mut unplaced = value;
        for (name, old) in members(&self.bytes).unwrap_or_default() {
            if name.eq_ignore_ascii_case(key.1) {
                parts.extend(unplaced.take().map(|value| member(key.1, value)));
            } else {
                parts.push(member(&name, old.get().as_bytes()));
            }
        }
        parts.extend(unplaced.map(|value| member(key.1, value)));
        Self::new(self.encoding, [b"{", parts.join(&b',').as_slice(), b"}"].concat())
    }

    fn json_part(&self, part: &RawValue) -> Self {
        Self::new(Encoding::Json, self.bytes.slice_ref(part.get().as_bytes()))
    }
}

/// An object's members in order, with their values unparsed.
fn members(json: &[u8]) -> Option<Vec<(Cow<'_, str>, &RawValue)>> {
    #[derive(serde::Deserialize)]
    struct MemberName<'a>(#[serde(borrow)] Cow<'a, str>);
    struct MemberVisitor;
    impl<'de> Visitor<'de> for MemberVisitor {
        type Value = Vec<(Cow<'de, str>, &'de RawValue)>;

        fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
            out.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let entries = std::iter::from_fn(|| map.next_entry::<MemberName<'de>, &'de RawValue>().transpose());
            entries.map(|entry| entry.map(|(name, value)| (name.0, value))).collect()
        }
    }
    serde_json::Deserializer::from_slice(json).deserialize_map(MemberVisitor).ok()
}
