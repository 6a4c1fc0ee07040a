//! Reads what the controller keeps in Redis of one application, and notices when that is lost.
//!
//! On a miss argocd-server refreshes the application and waits for that (`getCachedAppState` in its
//! `application.go`). So nothing is read that has probably expired, or once a miss has been seen.

use jiff::SignedDuration;
use serde::de::DeserializeOwned;

use super::visit::Visit;
use crate::{base::Fault, client::app_path};

/// Also the most refreshes that a lost cache can cost.
pub const CONCURRENCY: usize = 16;
/// Argo CD drops a comparison from its cache after an hour.
const COMPARISON_LIFETIME: SignedDuration = SignedDuration::from_mins(55);
/// The causes of "error getting cached app" that are not Redis's. A broken connection has too many wordings to list.
const OTHER_CAUSES: [&str; 3] = ["error getting application by query", "decode", "gzip"];

impl Visit<'_> {
    /// Why reading would start a refresh, or wait for one in vain.
    pub fn cache_obstacle(&self) -> Option<&'static str> {
        let components = self.collector.components.borrow();
        let now = self.collector.now();
        let age = self.app.status.reconciled_at.map(|at| now.duration_since(at));
        if components.redis_error.is_some() || !components.uncached.is_empty() {
            Some("Argo CD's cache is lost or away")
        } else if components.silent_clusters.contains_key(self.estate.cluster(self.app)) {
            Some("the controller is not running, so its cache is out of date")
        } else if age.is_none_or(|age| age > COMPARISON_LIFETIME) {
            Some("its last comparison is too old to read without causing a refresh; is the controller running?")
        } else {
            None
        }
    }

    pub async fn read_cached<T: DeserializeOwned>(&self, part: &'static str) -> Option<T> {
        let collector = self.collector;
        let _turn = self.collector.cache_turns.acquire().await;
        if let Some(reason) = self.cache_obstacle() {
            self.skip(part, reason);
            return None;
        }
        let error = match collector.argocd.get(&app_path(&self.app.id(), part, &[])).await {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let words = error.message().cloned().unwrap_or_default();
        let mut components = collector.components.borrow_mut();
        let is_missing = words.has("cache: key is missing");
        // The controller drops it from the cache on its last step, and it may have gone since the List.
        if self.app.is_deleting() && (is_missing || words.has("permission denied")) {
            return None;
        }
        if is_missing {
            components.uncached.insert(self.app.id(), words);
        } else if self.app.errors().next().is_none()
            && words.has("error getting cached app")
            && !words.has_any(&OTHER_CAUSES)
        {
            // With errors, the reply would quote those instead, and they may speak of other connections.
            components.redis_error = Some(words);
        } else {
            self.skip(part, Fault::from(error));
        }
        None
    }
}
