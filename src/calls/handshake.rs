//! Spares the CLI the round trips in which it only finds out that gRPC works.
//!
//! Each client that the CLI makes begins with a Version call, whose reply it discards (`NewClient` in
//! pkg/apiclient/apiclient.go). That call cannot be told from the one that `argocd version` makes next. So after one has
//! been answered here, no other is until Argo CD has answered something, and no command succeeds without that.

use std::sync::{Arc, Mutex};

use http::HeaderMap;

use super::{Answer, ArgoClient, Call};
use crate::{
    argo::{Protocol, Status, caller, unary},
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

    pub async fn answer(&self, client: &ArgoClient, call: Call) -> Result<Answer, Status> {
        if let Some(known) = client.backend().current().and_then(|connection| self.repeat(&call, &*connection)) {
            return Ok(known);
        }
        let call = Arc::new(call);
        let answer = client.answer(&call).await?;
        if let Ok(message) = answer.message(call.protocol) {
            let last = Some((caller::credentials(&call.headers), message.text(unary::VERSION.1), answer.clone()));
            *lock(&self.0) = HandshakeState { last, is_unconfirmed: false };
        }
        Ok(answer)
    }

    /// The last reply to this caller, if the connection's own probes still get the same version.
    fn repeat(&self, call: &Call, connection: &dyn Connection) -> Option<Answer> {
        let mut state = lock(&self.0);
        let (credentials, version, answer) = state.last.clone().filter(|_| !state.is_unconfirmed)?;
        if version != connection.probed_version()? || credentials != caller::credentials(&call.headers) {
            return None;
        }
        state.is_unconfirmed = true;
        Some(answer)
    }

    /// Notes that Argo CD has answered some other call.
    pub fn confirm(&self) {
        lock(&self.0).is_unconfirmed = false;
    }
}
