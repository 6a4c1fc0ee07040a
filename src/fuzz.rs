//! What must hold for each parser that we wrote, whatever it is fed. The property tests below and the fuzzers in
//! `fuzz/` both call these; they are in no other build.
#![allow(clippy::unwrap_used)]

use bytes::Bytes;

use crate::{
    argo::{
        Doc, Encoding, Key,
        framing::{Framing, Piece, Splitter},
        protobuf,
    },
    kube::port_forward::spdy::frame::{Decoder, Frame},
};

/// The first byte says how large the reads are, and the rest is the stream.
fn split(input: &[u8]) -> (usize, &[u8]) {
    input.split_first().map_or((1, input), |(size, stream)| (usize::from(*size) + 1, stream))
}

fn spdy_frames(stream: &[u8], read_size: usize) -> (Vec<Frame>, bool) {
    let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
    for mut read in stream.chunks(read_size).map(Bytes::copy_from_slice) {
        loop {
            match (decoder.next(&mut read), frames.last_mut()) {
                (Ok(None), _) => break,
                (Err(_), _) => return (frames, false),
                (
                    Ok(Some(Frame::Data { stream, payload, fin })),
                    Some(Frame::Data { stream: same, payload: before, fin: ended @ false }),
                ) if stream == *same => {
                    (*before, *ended) = ([&before[..], &payload[..]].concat().into(), fin);
                }
                (Ok(Some(frame)), _) => frames.push(frame),
            }
        }
        assert!(read.is_empty());
    }
    (frames, true)
}

/// How the bytes are split makes no difference.
pub fn spdy(input: &[u8]) {
    let (read_size, stream) = split(input);
    assert_eq!(spdy_frames(stream, read_size), spdy_frames(stream, usize::MAX));
}

fn pieces(framing: Framing, stream: &[u8], read_size: usize) -> Vec<Piece> {
    let (mut splitter, mut pieces) = (Splitter::new(framing), Vec::new());
    for read in stream.chunks(read_size) {
        splitter.push(read);
        pieces.extend(std::iter::from_fn(|| splitter.next().ok().flatten()));
    }
    pieces
}

/// How the bytes are split makes no difference, and none is lost, added or moved.
fn framing(framing: Framing, input: &[u8]) {
    let (read_size, stream) = split(input);
    let found = pieces(framing, stream, read_size);
    assert_eq!(found, pieces(framing, stream, usize::MAX));
    assert!(stream.starts_with(&found.iter().map(|piece| &piece.raw[..]).collect::<Vec<_>>().concat()));
}

pub fn grpc_framing(input: &[u8]) {
    framing(Framing::Grpc, input);
}

pub fn event_streams(input: &[u8]) {
    framing(Framing::JsonLines, input);
    framing(Framing::ServerSentEvents, input);
}

/// Fields are the input's own bytes, and changing one leaves the others alone.
pub fn fields(input: &[u8]) {
    let (bytes, changed, other) = (Bytes::copy_from_slice(input), Key(1, "a"), Key(2, "b"));
    assert!(input.starts_with(&protobuf::fields(&bytes).map(|field| field.raw).collect::<Vec<_>>().concat()));
    for encoding in [Encoding::Protobuf, Encoding::Json] {
        let doc = Doc::new(encoding, bytes.clone());
        let read =
            |doc: &Doc| (doc.texts(other), doc.number(other), doc.flag(other), doc.time(other), doc.entries(other));
        let edited = doc.with_text(changed, "new");
        assert_eq!((edited.text(changed).as_str(), read(&edited)), ("new", read(&doc)));
        assert!(edited.is_well_formed() && doc.without(changed).get(changed).is_none());
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;
    use crate::{argo::framing::Content, kube::port_forward::spdy::frame::Encoder};

    fn damaged(mut bytes: Vec<u8>, damage: &[(Index, u8)]) -> Vec<u8> {
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = *byte;
        }
        bytes
    }

    fn message(encoding: Encoding, text: &str) -> Doc {
        Doc::empty(encoding)
            .with_text(Key(1, "a"), text)
            .with(Key(2, "b"), &Doc::empty(encoding).with_text(Key(1, "c"), text))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn spdy_frames_survive_splitting_and_damage_does_no_harm(
            payloads in vec(vec(any::<u8>(), 0..40), 1..6), size: u8, damage in vec(any::<(Index, u8)>(), 1..4),
        ) {
            let (mut encoder, mut expected) = (Encoder::default(), Vec::new());
            for (stream, payload) in (1..).zip(payloads) {
                encoder.open(stream, &[("skipped", "by the decoder")]);
                encoder.data(stream, &payload);
                encoder.ping(stream);
                encoder.reset(stream);
                expected.extend([Frame::Data { stream, payload: payload.into(), fin: false }, Frame::Ping(stream), Frame::Reset { stream }]);
            }
            let stream = encoder.take();
            prop_assert_eq!(spdy_frames(&stream, usize::from(size) + 1), (expected, true));
            spdy(&damaged([&[size], &stream[..]].concat(), &damage));
        }

        #[test]
        fn messages_survive_splitting_in_every_framing_and_damage_does_no_harm(
            texts in vec("(?s).{0,20}", 1..6), size: u8, damage in vec(any::<(Index, u8)>(), 1..4),
        ) {
            for (kind, encoding) in [(Framing::Grpc, Encoding::Protobuf), (Framing::JsonLines, Encoding::Json), (Framing::ServerSentEvents, Encoding::Json)] {
                let messages: Vec<_> = texts.iter().map(|text| message(encoding, text)).collect();
                let stream = messages.iter().map(|message| kind.message(message)).collect::<Vec<_>>().concat();
                let found = pieces(kind, &stream, usize::from(size) + 1).into_iter().map(|piece| piece.content);
                prop_assert!(found.filter(|content| *content != Content::Other).eq(messages.into_iter().map(Content::Message)));
                let input = damaged([&[size], &stream[..]].concat(), &damage);
                grpc_framing(&input);
                event_streams(&input);
            }
        }

        #[test]
        fn fields_read_back_and_damage_does_no_harm(text in "(?s).{0,20}", number: u64, damage in vec(any::<(Index, u8)>(), 0..3)) {
            for encoding in [Encoding::Protobuf, Encoding::Json] {
                let doc = message(encoding, &text).with_number(Key(300, "n"), number);
                prop_assert_eq!((doc.at(&[Key(2, "b")]).text(Key(1, "c")), doc.number(Key(300, "n"))), (text.clone(), number));
                fields(&damaged(doc.bytes.to_vec(), &damage));
            }
        }
    }
}
