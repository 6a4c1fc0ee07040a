//! Asks whether the controller, repo-server and Redis work, since an application can look green without them.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::{Collector, visit::Visit};
use crate::{
    client::session::ReadError,
    doctor::app::{estate::Estate, model::Application},
};

/// The controller stamps each of its clusters every 20 s (`clusterinfoupdater.go`: every second tick of 10 s).
const REPORT_DUE: SignedDuration = SignedDuration::from_secs(25);
const SILENT_AFTER: SignedDuration = SignedDuration::from_secs(45);
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// How many healthy applications are looked up in the cache, to see that it is there.
const CACHE_SAMPLE: usize = 3;
const CACHE_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ClusterReport {
    pub name: String,
    pub server: String,
    info: Value,
}

impl ClusterReport {
    fn stamped_at(&self) -> Option<Timestamp> {
        self.info["connectionState"]["attemptedAt"].as_str()?.parse().ok()
    }
}

impl Collector<'_> {
    pub(super) async fn check_components(&self, estate: &Estate, examined: &[&Application]) {
        tokio::join!(self.check_repo_server(), async {
            self.check_controller(estate, examined).await;
            self.check_cache(estate, examined).await;
        });
    }

    /// Listing the plugins is the one call to repo-server that renders nothing.
    async fn check_repo_server(&self) {
        match self.argocd.try_get::<IgnoredAny>("settings/plugins").await {
            Err(ReadError { words, .. }) if words.contains("sidecar plugins") || words.contains("connection error") => {
                self.components.borrow_mut().repo_server_error = Some(words.into());
            }
            Err(ReadError { fault, .. }) => self.skip(None, "repo-server", fault),
            Ok(_) => {}
        }
    }

    /// Waits for the next stamp where the last one is late, or where a comparison is overdue and so casts doubt on it.
    async fn check_controller(&self, estate: &Estate, examined: &[&Application]) {
        let began = self.now();
        let mut fresh_from = BTreeMap::new();
        for app in examined.iter().filter(|app| !app.is_reconcile_skipped()) {
            let allowed = if app.is_stale(began) { SignedDuration::ZERO } else { REPORT_DUE };
            let from = fresh_from.entry(estate.cluster(app)).or_insert(Timestamp::MIN);
            *from = began.checked_sub(allowed).unwrap_or(began).max(*from);
        }
        let mut has_told = false;
        loop {
            fresh_from.retain(|cluster, from| !self.judge_controller(estate, cluster, *from, began));
            if fresh_from.is_empty() {
                return;
            }
            if !std::mem::replace(&mut has_told, true) {
                (self.tell)("waiting for a sign of life from the application controller");
            }
            sleep(LOOK_EVERY).await;
            let Some(clusters) = self.list(None, "clusters", "clusters").await else { return };
            self.clusters.replace(clusters);
        }
    }

    /// Returns whether waiting would tell no more.
    fn judge_controller(&self, estate: &Estate, cluster: &str, fresh_from: Timestamp, began: Timestamp) -> bool {
        let clusters = self.clusters.borrow();
        let Some(report) = clusters.iter().find(|it| it.server.trim_end_matches('/') == cluster) else { return true };
        let on_cluster = estate.applications().filter(|app| estate.cluster(app) == cluster);
        let last_sign = on_cluster.filter_map(|app| app.status.reconciled_at).chain(report.stamped_at()).max();
        let (now, mut components) = (self.now(), self.components.borrow_mut());
        if last_sign >= Some(fresh_from) {
            components.reporting_clusters.insert(cluster.to_owned());
            return true;
        }
        // A restart of Redis takes the stamp with it, so then only the next one tells.
        let is_silent = now.duration_since(began) > REPORT_DUE
            || report.stamped_at().and(last_sign).is_some_and(|at| now.duration_since(at) > SILENT_AFTER);
        if is_silent {
            components.silent_clusters.insert(cluster.to_owned(), last_sign);
        }
        is_silent
    }

    async fn check_cache(&self, estate: &Estate, examined: &[&Application]) {
        // Without Redis the controller cannot report either, and then Redis is the cause.
        let has_no_stamps = self.clusters.borrow().iter().all(|cluster| cluster.stamped_at().is_none());
        let silent = self.components.borrow().silent_clusters.clone();
        if has_no_stamps {
            self.components.borrow_mut().silent_clusters.clear();
        }
        let visits = examined.iter().map(|app| Visit { collector: self, estate, app });
        let is_cached = |app: &Application| app.errors().next().is_none() && !app.is_deleting();
        let sample = visits.filter(|visit| is_cached(visit.app) && visit.cache_obstacle().is_none());
        let sample: Vec<_> = sample.take(CACHE_SAMPLE).collect();
        let reads = join_all(sample.iter().map(|visit| visit.read_cached::<IgnoredAny>("resource-tree")));
        if timeout(CACHE_DEADLINE, reads).await.is_err() && silent.is_empty() {
            self.skip(None, "resource-tree", "Argo CD did not answer within 30 s; is its controller overloaded?");
        }
        self.components.borrow_mut().silent_clusters = silent;
    }
}
