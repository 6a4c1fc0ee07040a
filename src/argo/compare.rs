//! Compares two messages without their schema.

use bytes::Bytes;
use serde_json::Value;

use super::{Doc, Encoding, protobuf};

/// Deeper than any spec; past it, bytes are compared.
const DEPTH_LIMIT: u32 = 32;

pub fn is_identical(a: &Doc, b: &Doc) -> bool {
    a.bytes == b.bytes || (a.encoding == Encoding::Json && json(a).is_some_and(|a| Some(a) == json(b)))
}

/// Equal but for empty and zero fields, which clients and servers of different versions write or leave out.
pub fn is_equivalent(a: &Doc, b: &Doc) -> bool {
    match a.encoding {
        Encoding::Json => json(a).zip(json(b)).is_some_and(|(a, b)| normalize_json(a) == normalize_json(b)),
        Encoding::Protobuf => normalize(&a.bytes, DEPTH_LIMIT) == normalize(&b.bytes, DEPTH_LIMIT),
    }
}

fn json(doc: &Doc) -> Option<Value> {
    serde_json::from_slice(&doc.bytes).ok()
}

fn normalize_json(value: Value) -> Option<Value> {
    match value {
        Value::Object(members) => {
            let kept: serde_json::Map<_, _> =
                members.into_iter().filter_map(|(name, value)| Some((name, normalize_json(value)?))).collect();
            (!kept.is_empty()).then_some(kept.into())
        }
        Value::Array(items) => (!items.is_empty())
            .then(|| items.into_iter().map(|item| normalize_json(item).unwrap_or_default()).collect()),
        value => (!value.is_null() && value != false && value != 0 && value != "").then_some(value),
    }
}

/// Text that happens to parse as a message is treated as one, which is harmless: only NUL bytes could get lost.
fn normalize(bytes: &Bytes, depth: u32) -> Vec<u8> {
    let mut reader = protobuf::fields(bytes);
    let fields: Vec<_> = reader.by_ref().collect();
    if depth == 0 || !reader.is_exhausted() {
        return bytes.to_vec();
    }
    let mut kept = Vec::new();
    for field in fields {
        match field.value {
            protobuf::Value::Number(0) => {}
            protobuf::Value::Bytes(nested) => match normalize(&nested, depth - 1).as_slice() {
                [] => {}
                nested => protobuf::put_bytes(&mut kept, field.number, nested),
            },
            _ => kept.extend_from_slice(&field.raw),
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::argo::Key;

    #[test]
    fn fields_that_a_newer_version_leaves_empty_make_no_difference() {
        for encoding in [Encoding::Protobuf, Encoding::Json] {
            let source = |path| Doc::empty(encoding).with_text(Key(2, "path"), path);
            let spec = |source: &Doc| Doc::empty(encoding).with(Key(1, "source"), source);
            let newer = source("shop").with_text(Key(14, "name"), "").with_number(Key(15, "depth"), 0);
            assert!(is_equivalent(&spec(&source("shop")), &spec(&newer)));
            assert!(!is_identical(&spec(&source("shop")), &spec(&newer)));
            assert!(!is_equivalent(&spec(&source("shoq")), &spec(&newer)));
        }
    }
}
