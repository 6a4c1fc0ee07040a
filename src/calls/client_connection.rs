//! The connection that a call came on. The queue reads from it whether a caller is still there.

use std::sync::Arc;

use crate::base::Observable;

#[derive(Clone, Default)]
pub struct ClientConnection(Arc<Observable<Usage>>);

#[derive(Default)]
struct Usage {
    calls: u64,
    is_closed: bool,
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
    /// It is open, and has carried no later call.
    Idle,
    /// It has carried a later call.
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
