//! Gets at the `ApplicationSets` that the List leaves out, or says that they were not examined.

use futures_util::future::join_all;

use super::{Collector, visit::Visit};
use crate::client::{ApplicationSet, Branch, Estate, ObjectId};

impl Collector<'_> {
    pub async fn unlisted_sets(&self, estate: &Estate, roots: &[ObjectId]) -> Vec<ApplicationSet> {
        let tree = estate.tree(roots);
        let unlisted = tree.iter().filter(|it| it.id.is_set() && estate.set(&it.id).is_none() && !it.is_repeat);
        let read = async |branch: &Branch| {
            let parent = *estate.parents(&branch.id).first()?;
            let visit = Visit { collector: self, estate, app: parent };
            if visit.cache_obstacle().is_some() {
                return None;
            }
            visit.unless_gone("resource", self.argocd.set_in(&parent.id(), &branch.id).await)?
        };
        join_all(unlisted.map(read)).await.into_iter().flatten().collect()
    }

    /// The sets that exist and could not be read, and the applications of a set that are not listed.
    pub(super) fn skip_hidden(&self, estate: &Estate, tree: &[Branch]) {
        let is_applied = |id: &ObjectId| estate.parents(id).iter().any(|parent| parent.has_applied(id));
        for branch in tree.iter().filter(|branch| branch.id.is_set()) {
            let below = estate.below(&branch.id);
            if estate.set(&branch.id).is_none() && (!below.is_empty() || is_applied(&branch.id)) {
                let reason = "Argo CD does not list it; let this token `get` applicationsets";
                self.skip(Some(&estate.label(&branch.id)), "applicationset", reason);
            }
            for child in below.into_iter().filter(|child| estate.get(child).is_none()) {
                let reason = "its set has generated it, but this token may not read it, or it has just been deleted";
                self.skip(Some(&estate.label(child)), "all", reason);
            }
        }
    }
}
