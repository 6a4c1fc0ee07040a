//! Turns the pieces of upstream streams into the bytes for the client, with the fields that it asked for.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use bytes::Bytes;

use super::{ResumeState, catch_up::ReadResult};
use crate::{
    argo::{
        Content, Doc, Encoding, Framing, Protocol, event,
        framing::{Piece, RESULT},
        selection::Selection,
    },
    calls::{Call, StreamEnd},
};

pub struct StreamEncoder {
    pub state: Box<dyn ResumeState>,
    framing: Framing,
    selection: Option<Selection>,
    hasher: RandomState,
    /// argocd-server leaves out an event whose selected fields are those of the last one for that object. It cannot
    /// do that for fields that we added, so we do.
    last_by_object: HashMap<u64, u64>,
}

pub enum Encoded {
    /// What to send for one message, which may be nothing.
    Message(Vec<Bytes>),
    End(StreamEnd),
    Other(Bytes),
}

impl StreamEncoder {
    /// Widens the call's `fields`, so that what `state` needs arrives too.
    pub fn new(call: &mut Call, state: Box<dyn ResumeState>) -> Self {
        let fields = call.parameter("fields").filter(|_| call.protocol == Protocol::Rest);
        let selection = fields.and_then(|fields| Selection::parse(&fields));
        if let Some(selection) = &selection {
            call.set_parameter("fields", &selection.widened(&state.needed_fields()));
        }
        Self { state, framing: call.framing(), selection, hasher: RandomState::new(), last_by_object: HashMap::new() }
    }

    pub fn encode(&mut self, raw: Bytes) -> Encoded {
        let Piece { raw, content } = self.framing.read(raw);
        match content {
            Content::End(status) => Encoded::End(StreamEnd { last_piece: Some(raw), ..status.into() }),
            Content::Other => Encoded::Other(raw),
            Content::Message(message) => Encoded::Message(match self.state.filter(&message) {
                None if self.selection.is_none() => vec![raw],
                instead => self.frame(&instead.unwrap_or_else(|| vec![message])),
            }),
        }
    }

    pub fn catch_up(&mut self, result: &ReadResult, home_namespace: &str) -> Vec<Bytes> {
        let messages = self.state.catch_up(result, home_namespace);
        self.frame(&messages)
    }

    fn frame(&mut self, messages: &[Doc]) -> Vec<Bytes> {
        let frame = |message: &Doc| {
            let Some(selection) = &self.selection else { return Some(self.framing.message(message)) };
            let line = selection.apply(&Doc::empty(Encoding::Json).with(RESULT, message));
            if let Some(object) = event::subject(message) {
                let object = self.hasher.hash_one(object);
                let content = self.hasher.hash_one(&line);
                if event::is_deletion(message) {
                    self.last_by_object.remove(&object);
                } else if self.last_by_object.insert(object, content) == Some(content) {
                    return None;
                }
            }
            Some(self.framing.line(&line.bytes))
        };
        messages.iter().filter_map(frame).collect()
    }
}
