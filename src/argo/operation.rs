//! What an application says about its running or last operation.

use jiff::Timestamp;

use super::{
    Doc, Key,
    keys::app::{OPERATION, STATUS},
};
use crate::base::text;

const RECONCILED_AT: Key = Key(6, "reconciledAt");
const STATE: Key = Key(7, "operationState");
const STATE_OPERATION: Key = Key(1, "operation");
const PHASE: Key = Key(2, "phase");
const MESSAGE: Key = Key(3, "message");
const STARTED_AT: Key = Key(6, "startedAt");
const FINISHED_AT: Key = Key(7, "finishedAt");
const INITIATOR: Key = Key(2, "initiatedBy");
const INFO: Key = Key(3, "info");
const INFO_NAME: Key = Key(1, "name");
const INFO_VALUE: Key = Key(2, "value");
const SYNC_INFOS: Key = Key(9, "infos");
const TAG_NAME: &str = "argotether";

/// A Sync request with a tag beside its caller's own `infos`. The tag survives in the operation.
pub fn tagged(sync: &Doc, tag: &str) -> Doc {
    sync.appending(SYNC_INFOS, &Doc::empty(sync.encoding).with_text(INFO_NAME, TAG_NAME).with_text(INFO_VALUE, tag))
}

/// The running operation, or else the last.
fn latest(application: &Doc) -> Doc {
    application.get(OPERATION).unwrap_or_else(|| application.at(&[STATUS, STATE, STATE_OPERATION]))
}

fn tag_on(operation: &Doc) -> Option<String> {
    operation.all(INFO).iter().rfind(|info| info.text(INFO_NAME) == TAG_NAME).map(|info| info.text(INFO_VALUE))
}

pub fn tag(application: &Doc) -> Option<String> {
    tag_on(&latest(application))
}

pub fn phase(application: &Doc) -> String {
    application.at(&[STATUS, STATE]).text(PHASE)
}

/// The tag on the last operation, if that has ended. `finishedAt` would mislead: it is set between retries too.
pub fn ended_tag(application: &Doc) -> Option<String> {
    let has_ended = ["Succeeded", "Failed", "Error"].contains(&phase(application).as_str());
    tag_on(&application.at(&[STATUS, STATE, STATE_OPERATION])).filter(|_| has_ended)
}

pub fn is_automated(application: &Doc) -> bool {
    latest(application).at(&[INITIATOR]).flag(Key(2, "automated"))
}

pub fn describe(application: &Doc) -> String {
    match text::one_line(&latest(application).at(&[INITIATOR]).text(Key(1, "username"))).as_str() {
        _ if is_automated(application) => "an automated sync".to_owned(),
        "" => "an operation started elsewhere".to_owned(),
        user => format!("an operation that {user} started"),
    }
}

pub fn started_at(application: &Doc) -> Option<Timestamp> {
    Timestamp::from_second(application.at(&[STATUS, STATE]).time(STARTED_AT)?).ok()
}

pub fn finished_at(application: &Doc) -> Option<i64> {
    application.at(&[STATUS, STATE]).time(FINISHED_AT)
}

/// The CLI takes an operation's result only once the application has been compared again since.
pub fn is_settled(application: &Doc) -> bool {
    application.at(&[STATUS]).time(RECONCILED_AT) >= finished_at(application)
}

/// An application whose operation has ended, in a form from which the CLI will take that result.
pub fn as_settled(application: &Doc) -> Doc {
    let idle = application.without(OPERATION);
    match finished_at(application).filter(|_| !is_settled(application)) {
        Some(finished) => idle.with(STATUS, &idle.at(&[STATUS]).with_time(RECONCILED_AT, finished)),
        None => idle,
    }
}

/// The application as if its running operation had ended in an error.
pub fn as_error(application: &Doc, message: &str) -> Doc {
    let now = Timestamp::now().as_second();
    let state = Doc::empty(application.encoding)
        .with(STATE_OPERATION, &latest(application))
        .with_text(PHASE, "Error")
        .with_text(MESSAGE, message);
    let state = state.with_time(STARTED_AT, now).with_time(FINISHED_AT, now);
    as_settled(&application.with(STATUS, &application.at(&[STATUS]).with(STATE, &state)))
}
