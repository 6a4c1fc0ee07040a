//! Keeps one change to an application from silently undoing another.
//!
//! `argocd app set` is a Get and then an `UpdateSpec` with no version check, so it writes back whatever the Get showed
//! (`updateApp` in server/application/application.go). The Terraform provider reads by List, and so is never refused.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, timeout},
};

use crate::{
    argo::{
        Change, Code, Doc, Key, Resource, Rpc, Status, StatusOrigin, compare, event,
        keys::{METADATA, SPEC, query},
    },
    base::{self, Fault, KeyedMutex, Kind, limits, lock, text},
    calls::{
        Answer, AppRef, ArgoClient, ArrivalTime, Call, CallOrigin, Lease, Leases, ReadFailure, WriteFence, call::OBJECT,
    },
    config::QueueSettings,
};

/// Longer than the round trips between a check and its write usually are.
const CHECK_LASTS: Duration = Duration::from_millis(500);

pub struct SpecGuard {
    client: ArgoClient,
    leases: Leases,
    gates: KeyedMutex,
}

/// No other change to the application is sent until this is dropped.
#[derive(Default)]
pub struct ChangePermit {
    _gate: Option<OwnedMutexGuard<()>>,
    lease: Option<Lease>,
    /// The client's connection, and the application's `namespace/name`.
    reader: Option<(CallOrigin, String)>,
}

/// Compares the present spec with the one that a write was built on.
struct SpecCheck {
    client: ArgoClient,
    call: Call,
    application: AppRef,
    name: String,
    wanted: Doc,
    passed_at: Mutex<Option<Instant>>,
}

fn name_of(application: &Doc) -> AppRef {
    AppRef::named(event::name_of(&application.at(&[METADATA])))
}

/// The application that a call changes, and the whole spec that it puts in place of the present one.
fn change_in(call: &Call) -> Option<(AppRef, Option<Doc>)> {
    let (change, argument) = match call.rpc {
        Rpc::Change(Resource::Application, change) => (Some(change), call.argument()?),
        Rpc::PatchApplication => (None, call.argument()?),
        _ => return None,
    };
    let named = |field| AppRef::named((argument.text(Key(field, "appNamespace")), argument.text(query::NAME)));
    Some(match change {
        Some(Change::UpdateSpec) => (named(4), argument.get(SPEC)),
        Some(Change::Update) => (name_of(&argument.at(&[OBJECT])), argument.at(&[OBJECT]).get(SPEC)),
        Some(Change::Create) => (name_of(&argument.at(&[OBJECT])), None),
        Some(Change::Delete) => (named(4), None),
        None => (named(5), None),
    })
}

impl SpecGuard {
    pub fn new(client: ArgoClient, leases: Leases) -> Self {
        Self { client, leases, gates: KeyedMutex::default() }
    }

    /// Notes on the call's connection which spec its Get was answered with.
    pub fn note_read(call: &Call, answer: &Answer) {
        if call.is_observer() {
            return;
        }
        let Some(body) = base::body::plain(&answer.head, answer.body.clone()) else { return };
        if let Ok(application) = (Answer { body, ..answer.clone() }).message(call.protocol)
            && let Some(spec) = application.get(SPEC)
        {
            call.origin.note_spec(name_of(&application).qualified(""), &spec);
        }
    }

    /// Waits for earlier changes to the application, and refuses a call that would undo one.
    pub async fn admit(&self, call: &mut Call, queue: QueueSettings) -> Result<ChangePermit, Status> {
        let copy = call.clone();
        let change = base::offload(call.size(), move || change_in(&copy)).await;
        let Some((application, wanted)) = change.filter(|_| queue.is_on) else { return Ok(ChangePermit::default()) };
        let name = application.qualified(&self.client.home_namespace());
        let wanted = wanted.filter(|_| call.origin.has_read_spec(&name));
        call.waits.note_queued();
        let wait = async {
            let gate = self.gates.lock(&application.name).await;
            let mut lease = None;
            if queue.uses_lease && wanted.is_some() {
                // This is not the turn's Lease, which a sync holds for minutes.
                let subject = format!("{name}/spec");
                let claim = self.leases.as_new_holder().claim(&self.client, &subject, ArrivalTime::now(), None);
                lease.insert(claim).until_held(|_| ()).await.map_err(|fault| call.undelivered(&fault))?;
            }
            Ok(ChangePermit { _gate: Some(gate), lease, reader: Some((call.origin.clone(), name.clone())) })
        };
        let limit = queue.wait + self.client.hold();
        let permit = timeout(limit, wait).await.unwrap_or_else(|_| {
            let cause = format!("this change to {name} was not sent: it waited {} for others", text::duration(limit));
            Err(Status::explained(Code::Aborted, cause, "try again"))
        })?;
        let Some(wanted) = wanted else { return Ok(permit) };
        let client = self.client.clone();
        let check = SpecCheck { client, call: call.clone(), application, name, wanted, passed_at: Mutex::default() };
        if let Err(status) = check.run().await {
            permit.release().await;
            return Err(status);
        }
        call.fence = Some(Arc::new(check));
        Ok(permit)
    }
}

impl SpecCheck {
    async fn run(&self) -> Result<(), Status> {
        let Self { client, call, application, name, wanted, passed_at } = self;
        let present = match client.read(call, &application.get()).await {
            Ok(found) => found.at(&[SPEC]),
            // This connection could read it before, so the write would fail too, or else overwrite unchecked.
            Err(ReadFailure::Refused(status)) => return Err(status),
            Err(ReadFailure::Undelivered(fault)) => return Err(call.undelivered(&fault)),
        };
        if call.origin.is_spec_as_read(name, &present) || compare::is_identical(&present, wanted) {
            *lock(passed_at) = Some(Instant::now());
            return Ok(());
        }
        let cause = format!("{name} has changed since this client read it, and this write would undo that change");
        let remedy =
            format!("nothing was written; run it again, or take turns with `argotether exec --lock {name} -- COMMAND`");
        Err(Status::explained(Code::Aborted, cause, remedy))
    }
}

/// A write that has been held is checked again before it is sent.
impl WriteFence for SpecCheck {
    fn confirm(&self, _: Duration) -> BoxFuture<'_, Result<(), Fault>> {
        Box::pin(async move {
            if lock(&self.passed_at).is_some_and(|at| at.elapsed() < CHECK_LASTS) {
                return Ok(());
            }
            self.run().await.map_err(|status| match status.origin {
                StatusOrigin::Tether(Some(fault)) => Fault { kind: Kind::Denied, ..*fault },
                _ => Fault::new(Kind::Denied, status.words(), "nothing was written; run it again"),
            })
        })
    }
}

impl ChangePermit {
    /// The reply to its own write is the client's next reading. After any other answer, it may send the same again.
    pub fn note_written(&self) {
        if let Some((origin, name)) = &self.reader {
            origin.forget_specs(Some(name));
        }
    }

    /// Returns once any Lease has been given back, so that a command which ends next leaves none behind.
    pub async fn release(self) {
        if let Some(lease) = self.lease {
            let _ = timeout(limits::GRACE, lease.release()).await;
        }
    }
}
