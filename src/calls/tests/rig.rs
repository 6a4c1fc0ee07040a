//! One simulated Argo CD with one application, and any number of call paths that lead to it.

use std::{sync::Arc, time::Duration};

use argotether_sim::{
    argocd::{Store, TOKEN},
    client::{Client, Protocol},
    messages::{App, Failure, Info},
};
use tokio::time::{sleep, timeout};

use super::{backend::MemoryBackend, lease_store::MemoryLeases};
use crate::{
    auth::Lender,
    backend::Backend,
    base::{self, Task, body},
    calls::{Call, Calls, ClientConnection},
    config::{Lending, QueueSettings},
    telemetry::StatusStore,
};

pub const APP: &str = "shop";
pub const HOLD: Duration = Duration::from_secs(60);
pub const ROUND_TRIP: Duration = Duration::from_millis(20);
pub const QUEUE: QueueSettings =
    QueueSettings { is_on: true, wait: Duration::from_secs(900), limit: 100, uses_lease: false, is_timeout: false };
pub const LEASED: QueueSettings = QueueSettings { uses_lease: true, ..QUEUE };
pub const SCRIPTED: [Protocol; 3] = [Protocol::Grpc, Protocol::GrpcWeb, Protocol::Rest];

pub struct Rig {
    pub store: Arc<Store>,
    pub leases: Arc<MemoryLeases>,
}

#[derive(Clone)]
pub struct CallPath {
    pub calls: Arc<Calls>,
    pub link: Arc<MemoryBackend>,
    pub status_store: Arc<StatusStore>,
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Waits for a state, for up to an hour of the paused clock.
pub async fn until(what: &str, holds: impl Fn() -> bool) {
    let wait = async {
        while !holds() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    assert!(timeout(seconds(3600), wait).await.is_ok(), "timed out waiting until {what}");
}

impl Rig {
    pub fn new(seed: u64) -> Self {
        argotether_sim::clock::restart();
        fastrand::seed(seed);
        let store = Arc::<Store>::default();
        store.create(App::new(APP, "file:///repo"));
        store.compare(APP);
        Self { store, leases: Arc::default() }
    }

    pub async fn with_path(queue: QueueSettings) -> (Self, CallPath) {
        let rig = Self::new(0);
        let path = rig.path(queue, ROUND_TRIP, None).await;
        (rig, path)
    }

    /// Returns once it is connected.
    pub async fn path(&self, queue: QueueSettings, round_trip: Duration, lending: Option<Lending>) -> CallPath {
        let (link, status_store) =
            (MemoryBackend::start(self.store.clone(), self.leases.clone(), round_trip), Arc::<StatusStore>::default());
        let lender = lending.map(|source| Lender::configured(source, status_store.clone()));
        let calls = Calls::new(link.clone(), &status_store, HOLD, queue, lender);
        let renewing = calls.clone();
        tokio::spawn(async move { renewing.keep_logged_in().await });
        link.ready().await;
        CallPath { calls, link, status_store }
    }

    pub fn app(&self) -> App {
        self.store.get(APP).unwrap()
    }

    pub fn pause(&self, is_paused: bool) {
        self.store.is_paused.send_replace(is_paused);
    }

    pub fn sync_outside(&self, note: &str) {
        self.store.sync(APP, Info::note(note)).unwrap();
    }

    /// The note of each operation that was accepted.
    pub fn operations(&self) -> Vec<String> {
        self.store.journal().iter().filter_map(|entry| Some(entry.strip_prefix("shop: ")?.to_owned())).collect()
    }

    pub async fn until_phase(&self, phase: &str) {
        until(phase, || self.app().phase() == phase && (phase == "Running" || self.app().is_at_rest())).await;
    }
}

impl CallPath {
    pub fn client(&self, protocol: Protocol) -> Client {
        self.client_with(protocol, TOKEN)
    }

    pub fn cli(&self) -> Client {
        self.client(Protocol::Grpc).named_like_the_cli()
    }

    pub fn client_with(&self, protocol: Protocol, token: &str) -> Client {
        let (calls, connection) = (self.calls.clone(), ClientConnection::default());
        let open = connection.close_on_drop();
        let handler = move |request: http::Request<argotether_sim::Body>| {
            let (calls, origin, (head, content), _) =
                (calls.clone(), connection.next_call(), request.into_parts(), &open);
            Box::pin(async move {
                let call = Call::receive(head, body::boxed(content), origin).await.unwrap();
                calls.handle(call, None).await.map(argotether_sim::boxed)
            }) as futures_util::future::BoxFuture<'static, _>
        };
        Client::in_memory(protocol, token, Box::new(handler))
    }

    pub fn waiting(&self) -> usize {
        self.status_store.snapshot().queued()
    }

    pub fn is_idle(&self) -> bool {
        self.status_store.snapshot().queues.is_empty()
    }

    /// Returns once the sync has its place. Its caller leaves as soon as it is answered.
    pub async fn enqueue(&self, note: &'static str) -> Task<Result<App, Failure>> {
        let (before, mut client) = (self.waiting(), self.cli());
        let sync = base::spawn(async move { client.sync(APP, note).await });
        until("it has its place", || self.waiting() > before).await;
        sync
    }
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(outcome: Result<T, Failure>, code: i64, words: &str) {
    let failure = outcome.unwrap_err();
    assert!(failure.code == code && failure.message.contains(words), "{failure:?}");
}
