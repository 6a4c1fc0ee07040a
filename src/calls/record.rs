//! What each call leaves behind: a count in the metrics and, for a write, one log line.

use http::{Method, Response};
use tokio::time::Instant;
use tracing::info;

use super::{Call, CredentialSet};
use crate::{
    argo::{Code, Doc, Key, Protocol, Rpc, Status, caller, keys::query, subject},
    auth::jwt::Claims,
    base::{Body, clock, text},
    telemetry::{StatusStore, WriteEntry},
};

const NAME_LIMIT: usize = 200;

/// The record is written when dropped, so that a call whose client has left is on record too.
pub struct CallRecord<'a> {
    status_store: &'a StatusStore,
    credentials: &'a CredentialSet,
    rpc: Rpc,
    began: Instant,
    write: Option<Call>,
    outcome: Option<Status>,
}

fn short(words: &str) -> String {
    text::one_line(&text::redact_urls(words)).chars().take(NAME_LIMIT).collect()
}

/// The label in the metrics.
fn kind_of(rpc: Rpc) -> &'static str {
    match rpc {
        Rpc::Read | Rpc::GetApplication => "read",
        Rpc::Stream(_) => "stream",
        Rpc::Sync | Rpc::Rollback => "sync",
        Rpc::Change(..) | Rpc::PatchApplication | Rpc::Write => "write",
        Rpc::OpenRead | Rpc::Unknown => "other",
    }
}

impl<'a> CallRecord<'a> {
    pub fn begin(status_store: &'a StatusStore, credentials: &'a CredentialSet, call: &Call) -> Self {
        let write = (!call.rpc.is_safe_to_repeat() && call.method != Method::GET).then(|| call.clone());
        Self { status_store, credentials, rpc: call.rpc, began: Instant::now(), write, outcome: None }
    }

    pub fn end(&mut self, refusal: Option<Status>) {
        self.outcome = Some(refusal.unwrap_or(Status::OK));
    }

    /// A stream is counted by how it began.
    pub fn opened(mut self, response: Response<Body>) -> Response<Body> {
        let code = response.status();
        let refusal = (!code.is_success()).then(|| Status::from_http(code, &bytes::Bytes::new()));
        self.end(refusal.or_else(|| Status::from_headers(response.headers())));
        response
    }

    fn entry(&self, call: &Call) -> WriteEntry {
        let body = call.body().unwrap_or_else(|| Doc::empty(call.protocol.encoding()));
        let tally = call.waits.tally();
        let (name, object) = if call.protocol == Protocol::Rest {
            let namespace = call.parameter(query::NAMESPACE.1).unwrap_or_else(|| body.text(Key(0, query::NAMESPACE.1)));
            let (path, object) = subject::of_rest(call.uri.path(), &namespace, &body);
            (format!("{} {path}", call.method), object)
        } else {
            (call.describe(), subject::of_grpc(&call.describe(), &body))
        };
        let outcome = match &self.outcome {
            None if tally.sent_at.is_some() => "unknown, as the client left".to_owned(),
            None => "not sent, as the client left".to_owned(),
            // How the operation ends is another matter.
            Some(status) if status.is_ok() && self.rpc.starts_operation() => "accepted".to_owned(),
            Some(status) if status.is_ok() => "done".to_owned(),
            Some(status) if status.is_ours() && status.code == Code::Unknown => "unknown".to_owned(),
            Some(status) if status.is_ours() => format!("not made ({:?})", status.code),
            Some(status) => format!("failed ({:?})", status.code),
        };
        let is_rejected = self.outcome.as_ref().is_some_and(|status| status.code == Code::Unauthenticated);
        let claims = Claims::of(&caller::token(&call.headers).unwrap_or_default());
        let claimed = claims.account().filter(|_| !is_rejected).map(str::to_owned);
        let account = self.credentials.lent_user(&call.headers).or(claimed);
        let milliseconds = |duration: std::time::Duration| duration.as_millis().try_into().unwrap_or(u64::MAX);
        WriteEntry {
            at: clock::now(),
            account: short(account.as_deref().unwrap_or("unknown")),
            call: short(&name),
            object: short(&object),
            outcome,
            held_ms: milliseconds(tally.held),
            queued_ms: milliseconds(tally.queued().unwrap_or_default()),
        }
    }
}

impl Drop for CallRecord<'_> {
    fn drop(&mut self) {
        let result = self.outcome.as_ref().map_or("abandoned", |status| if status.is_ok() { "ok" } else { "error" });
        // A stream is answered when there is something to say, so its time tells nothing.
        let latency = (self.outcome.is_some() && !matches!(self.rpc, Rpc::Stream(_))).then(|| self.began.elapsed());
        self.status_store.count(|traffic| traffic.note_call(kind_of(self.rpc), result, latency));
        let Some(write) = &self.write else { return };
        if let Some(queued) = write.waits.tally().queued().filter(|_| self.rpc.starts_operation()) {
            self.status_store.count(|traffic| traffic.note_queue_wait(queued));
        }
        let entry = self.entry(write);
        let WriteEntry { account, call, object, outcome, held_ms, queued_ms, .. } = &entry;
        info!(account, call, object, outcome, held_ms, queued_ms, "write");
        self.status_store.record(|history| history.write(entry));
    }
}
