//! Sends a write at most once. If its reply is lost, reads the outcome back or says that it is unknown.

mod change;
mod likeness;

use std::time::Duration;

use http::header::ACCEPT_ENCODING;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use self::change::Intent;
use super::{
    Call, Calls, Patience,
    call::Question,
    reply::{Answer, Reply},
};
use crate::{
    argo::{Code, Doc, Key, Status, keys::query, methods::Rpc, operation},
    base::{Fault, Kind, clock},
    core_server::REPLY_LOST,
    pool::Undelivered,
};

/// The write may still be running in the server, so it is looked for after each of these pauses.
const LOOK_AFTER_MS: [u64; 6] = [0, 200, 400, 800, 1600, 3200];
const LOOK_DEADLINE: Duration = Duration::from_secs(10);

/// What would prove that a write happened. Nothing proves that it did not.
pub enum Evidence {
    /// A Sync leaves this tag in its operation.
    Tag {
        tag: String,
        application: Question,
    },
    State(Box<Intent>),
    None,
}

pub async fn write(calls: &Calls, mut call: Call) -> Result<Answer, Status> {
    let evidence = Evidence::prepare(calls, &mut call).await?;
    send(calls, &call, &evidence).await.inspect(|answer| calls.note_issued(&call, answer))
}

pub async fn send(calls: &Calls, call: &Call, evidence: &Evidence) -> Result<Answer, Status> {
    let failure = match calls.deliver(call).await.and_then(Reply::into_answer) {
        Ok(answer) if was_lost_beyond_the_server(&answer, call) => Undelivered::lost(Fault::new(
            Kind::Unreachable,
            "the connection to the API server broke",
            "check your network",
        )),
        Ok(answer) => return Ok(answer),
        Err(failure) if failure.may_have_arrived => failure,
        Err(failure) => return Err(super::undelivered(call, &failure.fault)),
    };
    let status = unknown(call, &failure.fault);
    if let Some(message) = evidence.read_back(calls, call).await {
        info!("the reply to {} was lost, but reading back shows that it succeeded", describe(call));
        calls.status_store.update(|status| status.writes_read_back += 1);
        return Ok(Answer::success(call.protocol, &message));
    }
    calls.status_store.update(|status| status.writes_unknown += 1);
    warn!("{}", status.message.trim_start_matches("argotether: "));
    Err(status)
}

/// In core mode, the network is between argocd-server and the cluster, and our proxy there marks what it lost.
fn was_lost_beyond_the_server(answer: &Answer, call: &Call) -> bool {
    answer.message(call.protocol).is_err_and(|status| status.message.contains(REPLY_LOST))
}

/// Unknown is a code that no client repeats a call on.
pub fn unknown(call: &Call, fault: &Fault) -> Status {
    let argument = call.argument().unwrap_or_else(|| Doc::empty(call.protocol.encoding()));
    let check = match call.rpc {
        Rpc::Sync | Rpc::Rollback => format!("`argocd app get {} --show-operation`", argument.text(query::NAME)),
        Rpc::Change(resource, change) => change::how_to_check(resource, change, &argument),
        _ => "the `list` or `get` command for what it changes".to_owned(),
    };
    let lost = format!(
        "the outcome of {} is unknown: {} after it was sent, and it was not sent again",
        describe(call),
        fault.cause
    );
    Status::ours(Code::Unknown, format!("{lost}; check with {check} before you repeat it"))
}

/// Without the names in a REST path, which can be repository URLs with passwords in them.
fn describe(call: &Call) -> String {
    match call.protocol {
        crate::argo::Protocol::Rest => {
            format!("{} {}", call.method, call.uri.path().split('/').take(4).collect::<Vec<_>>().join("/"))
        }
        _ => call.uri.path().rsplit('.').next().unwrap_or_default().to_owned(),
    }
}

/// The application that a Sync or Rollback is about.
pub fn application_of(rpc: Rpc, argument: &Doc) -> Question {
    let (namespace, project) = if rpc == Rpc::Sync { (12, 13) } else { (6, 7) };
    let arguments = vec![
        (query::NAME, argument.text(query::NAME)),
        (query::NAMESPACE, argument.text(Key(namespace, "appNamespace"))),
        (query::PROJECT, argument.text(Key(project, "project"))),
    ];
    Question { grpc: "/application.ApplicationService/Get", rest: "applications/{}", arguments }
}

impl Evidence {
    /// Tags a Sync; for a change, notes how things stand before it.
    pub async fn prepare(calls: &Calls, call: &mut Call) -> Result<Self, Status> {
        // An error in the reply may have to be read.
        call.headers.remove(ACCEPT_ENCODING);
        let Some((argument, body)) = call.argument().zip(call.body()) else { return Ok(Self::None) };
        match call.rpc {
            Rpc::Sync => {
                let tag = format!("{:016x}", fastrand::u64(..));
                call.set_body(&operation::tagged(&body, &tag));
                Ok(Self::Tag { tag, application: application_of(call.rpc, &argument) })
            }
            Rpc::Change(resource, change) => {
                let link = calls.link(&mut Patience::default(), call.deadline).await;
                link.map_err(|fault| super::undelivered(call, &fault))?;
                let Some(mut intent) = Intent::new(resource, change, &argument, &calls.home_namespace()) else {
                    return Ok(Self::None);
                };
                if let Ok(answer) = timeout(LOOK_DEADLINE, calls.ask(call, &intent.question)).await {
                    intent.note_before(&answer);
                }
                Ok(Self::State(Box::new(intent)))
            }
            _ => Ok(Self::None),
        }
    }

    /// The message that the server would have sent, if the write can be shown to have happened.
    async fn read_back(&self, calls: &Calls, call: &Call) -> Option<Doc> {
        let question = match self {
            Self::Tag { application, .. } => application,
            Self::State(intent) => &intent.question,
            Self::None => return None,
        };
        let mut patience = Patience::default();
        let look = async {
            for pause in LOOK_AFTER_MS {
                sleep(clock::scaled(Duration::from_millis(pause))).await;
                calls.link(&mut patience, call.deadline).await.ok()?;
                let Ok(answer) = timeout(LOOK_DEADLINE, calls.ask(call, question)).await else { continue };
                let proof = match self {
                    Self::Tag { tag, .. } => {
                        answer.ok().filter(|application| operation::tag(application).as_ref() == Some(tag))
                    }
                    Self::State(intent) => intent.proof(&answer),
                    Self::None => None,
                };
                if proof.is_some() {
                    return proof;
                }
            }
            None
        };
        // The caller should hear "unknown" from us, not a timeout that invites a retry.
        match call.deadline.and_then(|deadline| deadline.checked_sub(super::DEADLINE_MARGIN)) {
            Some(deadline) => tokio::time::timeout_at(deadline, look).await.ok().flatten(),
            None => look.await,
        }
    }
}
