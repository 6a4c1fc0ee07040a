//! Spares the CLI the round trips in which it only finds out that gRPC works.
//!
//! Each client that the CLI makes begins with a Version call, whose reply it discards (`NewClient` in
//! pkg/apiclient/apiclient.go). That call cannot be told from the one that `argocd version` makes next. So after one has
//! been answered here, no other is until Argo CD has answered something, and no command succeeds without that.

use std::sync::Mutex;

use http::HeaderMap;

use super::{Call, reply::Answer};
use crate::{
    argo::{Protocol, caller, unary},
    backend::Connection,
    base::lock,
};

#[derive(Default)]
pub struct Handshakes(Mutex<HandshakeState>);

#[derive(Default)]
struct HandshakeState {
    /// Argo CD's last reply, with the credentials that it was for and the version in it.
    last: Option<(HeaderMap, String, Answer)>,
    /// Argo CD has not answered since we did.
    is_unconfirmed: bool,
}

impl Handshakes {
    pub fn may_be_one(call: &Call) -> bool {
        call.protocol == Protocol::Grpc && call.is_cli_probe() && call.origin.is_first()
    }

    /// The last reply to this caller, if the connection's own probes still get the same version.
    pub fn answer(&self, call: &Call, connection: &dyn Connection) -> Option<Answer> {
        let (mut state, probed) = (lock(&self.0), connection.probed_version()?);
        let (credentials, version, answer) = state.last.clone()?;
        let fits = version == probed && credentials == caller::credentials(&call.headers);
        (fits && !std::mem::replace(&mut state.is_unconfirmed, true)).then_some(answer)
    }

    pub fn note_reply(&self, call: &Call, answer: &Answer) {
        if let Ok(message) = answer.message(call.protocol) {
            let last = Some((caller::credentials(&call.headers), message.text(unary::VERSION.1), answer.clone()));
            *lock(&self.0) = HandshakeState { last, is_unconfirmed: false };
        }
    }

    /// Notes that Argo CD has answered some other call.
    pub fn confirm(&self) {
        lock(&self.0).is_unconfirmed = false;
    }
}
