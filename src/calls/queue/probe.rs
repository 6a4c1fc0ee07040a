//! Whether a request that waits behind an outside operation is worth sending early, to hear Argo CD's verdict.
//!
//! Argo CD makes every other check before it says "busy" (`Sync` and `Rollback` in server/application/application.go).
//! But a request that is sent early is accepted if the operation ends just then, and so cuts short the time in which
//! that one's caller reads its result. So one that nothing could be wrong with is not sent.

use std::time::Duration;

use super::SyncRequest;
use crate::{
    argo::{
        Doc, Key, Rpc,
        keys::{METADATA, app::STATUS, meta},
    },
    base::limits,
    calls::ArgoClient,
};

/// Most operations that end soon have ended by then.
pub const AFTER: Duration = limits::GRACE;

pub async fn could_be_refused(client: &ArgoClient, request: &SyncRequest, application: &Doc) -> bool {
    let choices = [Key(2, "revision"), Key(8, "manifests"), Key(11, "syncOptions"), Key(15, "revisions")];
    let has_choices = choices.into_iter().flat_map(|key| request.argument.texts(key)).any(|value| !value.is_empty());
    let is_leaving = application.at(&[METADATA]).time(meta::DELETED_AT).is_some();
    let has_conditions = application.at(&[STATUS]).has(Key(5, "conditions"));
    if request.call.rpc == Rpc::Rollback || has_choices || is_leaving || has_conditions {
        return true;
    }
    let windows = client.read(&request.call, &request.application.sync_windows()).await;
    windows.is_ok_and(|it| !it.flag(Key(3, "canSync")))
}
