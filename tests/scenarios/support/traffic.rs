//! Readers and watchers in every protocol, with applications changing behind their backs.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use argotether_sim::{
    client::Replies,
    messages::{App, Event},
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{Client, Daemon, Protocol, Query, World, eventually};

/// By name: UID and version.
type View = BTreeMap<String, (String, u64)>;

fn view_of<'a>(apps: impl IntoIterator<Item = &'a App>) -> View {
    apps.into_iter().map(|app| (app.metadata.name.clone(), (app.metadata.uid.clone(), app.version()))).collect()
}

/// Follows one stream, and panics on any event that contradicts or repeats an earlier one.
pub struct Watcher {
    view: Arc<Mutex<View>>,
    task: AbortOnDropHandle<()>,
}

impl Watcher {
    pub fn start(mut client: Client) -> Self {
        let view = Arc::new(Mutex::new(View::new()));
        let shared = view.clone();
        let task = tokio::spawn(async move {
            follow(client.watch(Query::default()).await.unwrap(), &shared, client.protocol).await;
        });
        Self { view, task: AbortOnDropHandle::new(task) }
    }

    pub async fn until_it_has_the_truth(&self, world: &World) {
        let mut tries = 0;
        eventually("a watcher's view is the server's", async || {
            assert!(!self.task.is_finished(), "the watch ended");
            let (truth, view) = (view_of(world.apps().await.values()), self.view.lock().unwrap().clone());
            tries += 1;
            if tries % 100 == 0 {
                eprintln!(
                    "differences: {:?}",
                    truth
                        .iter()
                        .chain(&view)
                        .filter(|(name, _)| truth.get(*name) != view.get(*name))
                        .collect::<Vec<_>>()
                );
            }
            view == truth
        })
        .await;
    }
}

async fn follow(mut events: Replies<Event>, view: &Mutex<View>, protocol: Protocol) {
    let mut showed_health = HashMap::new();
    while let Some(Event { kind, application }) =
        events.next().await.unwrap_or_else(|failure| panic!("{protocol:?}: {failure:?}"))
    {
        let (name, now) = (&application.metadata.name, (application.metadata.uid.clone(), application.version()));
        let mut view = view.lock().unwrap();
        let before = if kind == "DELETED" { view.remove(name) } else { view.insert(name.clone(), now.clone()) };
        // Argo CD 3 gives resources their health in a Watch only, so a version told from a List comes again with it.
        let shows_health = application.status.resources.iter().any(|resource| resource.health.is_some());
        let adds_health = showed_health.insert(name.clone(), shows_health) == Some(false) && shows_health;
        let may_repeat = kind == "DELETED" || adds_health;
        let is_consistent = match &before {
            None => kind == "ADDED",
            Some(before) => {
                kind != "ADDED" && before.0 == now.0 && (before.1 < now.1 || (may_repeat && before.1 == now.1))
            }
        };
        assert!(is_consistent, "{protocol:?}: {kind} {name} {now:?} after {before:?}");
    }
}

pub struct Traffic {
    world: Arc<World>,
    watchers: Vec<Watcher>,
    /// When each read began and ended.
    reads: Arc<Mutex<Vec<(Instant, Instant)>>>,
    workers: JoinSet<()>,
    stop: CancellationToken,
}

impl Traffic {
    pub async fn start(world: &Arc<World>, daemon: &Daemon) -> Self {
        let (mut workers, mut watchers) = (JoinSet::new(), Vec::new());
        let (reads, stop) = (Arc::new(Mutex::new(Vec::new())), CancellationToken::new());
        for protocol in Protocol::ALL {
            let watcher = Watcher::start(world.client(daemon, protocol).await);
            watcher.until_it_has_the_truth(world).await;
            watchers.push(watcher);
            let (mut client, reads, stop) = (world.client(daemon, protocol).await, reads.clone(), stop.clone());
            workers.spawn(async move {
                while !stop.is_cancelled() {
                    let began = Instant::now();
                    let list =
                        client.list().await.unwrap_or_else(|failure| panic!("a {protocol:?} read failed: {failure:?}"));
                    assert!(
                        list.items.iter().any(|app| app.metadata.name == "quick"),
                        "a {protocol:?} read came back incomplete"
                    );
                    reads.lock().unwrap().push((began, Instant::now()));
                    sleep(Duration::from_millis(40)).await;
                }
            });
        }
        workers.spawn(churn(world.clone(), stop.clone()));
        Self { world: world.clone(), watchers, reads, workers, stop }
    }

    /// Waits until every reader has been answered again. Returns the longest read since `since`, and how long after
    /// `mended` the last read that was waiting then got its answer.
    pub async fn recovered(&mut self, since: Instant, mended: Instant) -> (Duration, Duration) {
        let now = Instant::now();
        eventually("reads succeed again", async || {
            if let Some(ended) = self.workers.try_join_next() {
                ended.unwrap();
            }
            self.reads.lock().unwrap().iter().filter(|(began, _)| *began > now).count() >= 5 * Protocol::ALL.len()
        })
        .await;
        let reads = self.reads.lock().unwrap();
        let longest = reads.iter().filter(|(_, ended)| *ended > since).map(|(began, ended)| *ended - *began).max();
        let lag = reads
            .iter()
            .filter(|(began, _)| *began < mended)
            .map(|(_, ended)| ended.saturating_duration_since(mended))
            .max();
        (longest.unwrap_or_default(), lag.unwrap_or_default())
    }

    /// Returns how many reads were made. None failed, or this panics.
    pub async fn finish(self) -> usize {
        self.stop.cancel();
        self.workers.join_all().await;
        for watcher in &self.watchers {
            watcher.until_it_has_the_truth(&self.world).await;
        }
        self.reads.lock().unwrap().len()
    }
}

/// Each application's last change falls at another moment, so that no later event can cover for a lost one.
async fn churn(world: Arc<World>, stop: CancellationToken) {
    let name = |number: u32| format!("churn-{}-{number}", world.suffix);
    for number in 10.. {
        world.put_app(&name(number), "new").await;
        world.put_app(&name(number - 1), "changed").await;
        world.remove_app(&name(number - 10)).await;
        if stop
            .run_until_cancelled(sleep(Duration::from_millis(if world.is_lab() { 700 } else { 150 })))
            .await
            .is_none()
        {
            return;
        }
    }
}
