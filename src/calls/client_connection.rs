//! The connection that a call came on. It tells whether a caller is still there, and which specs it has read.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use crate::{
    argo::Doc,
    base::{Observable, push_within},
};

/// A connection remembers the specs of this many applications, and forgets the oldest.
const SPEC_LIMIT: usize = 64;

#[derive(Clone, Default)]
pub struct ClientConnection(Arc<Observable<Usage>>);

#[derive(Default)]
struct Usage {
    calls: u64,
    is_closed: bool,
    /// Each application's `namespace/name`, and a hash of the spec that it was last shown with.
    specs: VecDeque<(String, u64)>,
}

fn hash_of(spec: &Doc) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(spec)
}

/// One call's place on its connection.
#[derive(Clone, Default)]
pub struct CallOrigin {
    connection: ClientConnection,
    number: u64,
}

/// What has become of a call's connection since the call. It only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallerPresence {
    /// The connection is open, and has carried no later call.
    Idle,
    /// The connection has carried a later call.
    Reused,
    Closed,
}

impl ClientConnection {
    pub fn next_call(&self) -> CallOrigin {
        let number = self.0.update(|usage| {
            usage.calls += 1;
            usage.calls
        });
        CallOrigin { connection: self.clone(), number }
    }

    /// The connection counts as closed once the result is dropped.
    pub fn close_on_drop(&self) -> OpenConnection {
        OpenConnection(self.clone())
    }
}

pub struct OpenConnection(ClientConnection);

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.0.0.update(|usage| usage.is_closed = true);
    }
}

impl CallOrigin {
    pub fn is_first(&self) -> bool {
        self.number == 1
    }

    pub fn note_spec(&self, application: String, spec: &Doc) {
        self.connection.0.update(|usage| {
            usage.specs.retain(|(name, _)| *name != application);
            push_within(&mut usage.specs, (application, hash_of(spec)), SPEC_LIMIT);
        });
    }

    /// For when the client may have learned of newer specs in another way.
    pub fn forget_specs(&self, application: Option<&str>) {
        self.connection.0.update(|usage| usage.specs.retain(|(name, _)| application.is_some_and(|it| it != name)));
    }

    pub fn has_read_spec(&self, application: &str) -> bool {
        self.connection.0.read(|usage| usage.specs.iter().any(|(name, _)| name == application))
    }

    pub fn is_spec_as_read(&self, application: &str, spec: &Doc) -> bool {
        self.connection.0.read(|usage| usage.specs.contains(&(application.to_owned(), hash_of(spec))))
    }

    /// Returns the presence, once it is no longer `known`. Cancel safe.
    pub async fn changed_from(&self, known: CallerPresence) -> CallerPresence {
        let presence = |usage: &Usage| match usage {
            Usage { is_closed: true, .. } => CallerPresence::Closed,
            Usage { calls, .. } if *calls > self.number => CallerPresence::Reused,
            _ => CallerPresence::Idle,
        };
        self.connection.0.wait_for(|usage| Some(presence(usage)).filter(|now| *now != known)).await
    }
}
