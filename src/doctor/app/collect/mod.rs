//! Reads the evidence that the rules need, and no more: but for a sample of three, a quiet, healthy application costs
//! no call of its own.
//!
//! Nothing here passes `refresh` or `noCache`. The second would replace the cached render, and a self-heal would
//! then rotate whatever the chart makes at random.

mod cache;
mod components;
mod objects;
mod sets;
mod sync_windows;
mod visit;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
};

use futures_util::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{sync::Semaphore, time::Instant};

use self::{components::ClusterReport, sync_windows::WindowReads, visit::Visit};
use super::{
    estate::{Branch, Estate},
    evidence::{Components, Evidence},
    model::Application,
    report::Skipped,
};
use crate::{base::Fault, client::session::ArgoCd};

/// From this many applications on, each tenth of the way is reported.
const PROGRESS_FROM: usize = 100;

#[derive(Deserialize)]
struct List<T> {
    #[serde(alias = "manifests")]
    items: Option<Vec<T>>,
}

pub struct Collector<'a> {
    argocd: &'a ArgoCd,
    tell: &'a dyn Fn(&str),
    skipped: RefCell<Vec<Skipped>>,
    /// argocd-server's time when it sent the List, and ours.
    began: Cell<(Timestamp, Instant)>,
    clusters: RefCell<Vec<ClusterReport>>,
    components: RefCell<Components>,
    cache_turns: Semaphore,
    objects_read: Cell<usize>,
    windows: WindowReads,
}

impl<'a> Collector<'a> {
    pub fn new(argocd: &'a ArgoCd, tell: &'a dyn Fn(&str)) -> Self {
        Self {
            argocd,
            tell,
            skipped: RefCell::default(),
            began: Cell::new((Timestamp::now(), Instant::now())),
            clusters: RefCell::default(),
            components: RefCell::default(),
            cache_turns: Semaphore::new(cache::CONCURRENCY),
            objects_read: Cell::new(0),
            windows: WindowReads::default(),
        }
    }

    fn now(&self) -> Timestamp {
        let (theirs, ours) = self.began.get();
        theirs.checked_add(ours.elapsed()).unwrap_or(theirs)
    }

    fn skip(&self, application: Option<&str>, check: &'static str, reason: impl std::fmt::Display) {
        self.skipped.borrow_mut().push(Skipped::new(application, check, &reason.to_string()));
    }

    pub async fn estate(&self, wants_all: bool) -> Result<Estate, Fault> {
        let argocd = self.argocd;
        let (list, settings, sets, clusters) = tokio::try_join!(
            argocd.get::<List<Application>>("applications"),
            argocd.get::<Value>("settings"),
            async { Ok(self.list(None, "applicationsets", "applicationsets").await.unwrap_or_default()) },
            async { Ok(self.list::<ClusterReport>(None, "clusters", "clusters").await.unwrap_or_default()) },
        )?;
        self.began.set((list.at, Instant::now()));
        if wants_all {
            if self.is_restricted("applications").await {
                self.skip(None, "applications", "this token may not read all of them, so some may be left out");
            }
            // Argo CD 2 lets no read-only token list them. Any that has generated an application is noticed by that.
            if self.is_restricted("applicationsets").await {
                (self.tell)(
                    "this token may not list all ApplicationSets, so one that generates nothing may be left out",
                );
            }
        }
        let servers = clusters.iter().map(|cluster| (cluster.name.clone(), cluster.server.clone())).collect();
        self.clusters.replace(clusters);
        let home = settings.value["controllerNamespace"].as_str().filter(|name| !name.is_empty());
        Ok(Estate::new(home.unwrap_or("argocd").to_owned(), list.value.items.unwrap_or_default(), sets, servers))
    }

    /// Also of those that share an object with these, since either side may be the one that shows the difference.
    pub async fn evidence(self, estate: &Estate, tree: &[Branch<'_>]) -> (Evidence, Vec<Skipped>) {
        let (examined, mut involved) = (Estate::members(tree), BTreeMap::new());
        self.skip_hidden(estate, tree);
        self.check_components(estate, &examined).await;
        for &app in &examined {
            let sharers = app.objects().flat_map(|object| estate.owners(app, &object.id));
            let parents = Some(estate.parents(&app.id())).filter(|parents| parents.len() > 1).unwrap_or_default();
            involved.extend(sharers.chain(parents).chain([app]).map(|app| (app.id(), app)));
        }
        let (total, done) = (involved.len(), Cell::new(0));
        let each = involved.into_iter().map(async |(id, app)| {
            let facts = Visit { collector: &self, estate, app }.facts().await;
            done.set(done.get() + 1);
            if total >= PROGRESS_FROM && done.get() * 10 / total > (done.get() - 1) * 10 / total {
                (self.tell)(&format!("examined {} of {total} applications", done.get()));
            }
            (id, facts)
        });
        let facts = join_all(each).await.into_iter().collect();
        (Evidence { now: self.now(), facts, components: self.components.into_inner() }, self.skipped.into_inner())
    }

    async fn is_restricted(&self, kind: &'static str) -> bool {
        let answer = self.read::<Value>(None, kind, &format!("account/can-i/{kind}/get/*%2F*")).await;
        answer.is_some_and(|answer| answer["value"] != "yes")
    }

    async fn read<T: DeserializeOwned>(&self, label: Option<&str>, check: &'static str, path: &str) -> Option<T> {
        self.argocd.get(path).await.map(|reply| reply.value).map_err(|fault| self.skip(label, check, fault)).ok()
    }

    async fn list<T: DeserializeOwned>(&self, label: Option<&str>, check: &'static str, path: &str) -> Option<Vec<T>> {
        Some(self.read::<List<T>>(label, check, path).await?.items.unwrap_or_default())
    }
}
