//! Gets at the `ApplicationSets` that the List leaves out, or says that they were not examined.

use futures_util::future::join_all;

use super::{Collector, visit::Visit};
use crate::doctor::app::{
    estate::{Branch, Estate},
    model::{ApplicationSet, ObjectId},
};

impl Collector<'_> {
    /// On Argo CD 2, `role:readonly` may not list sets (`builtin-policy.csv`), but may read one as its parent's object.
    pub async fn unlisted_sets(&self, estate: &Estate, roots: &[ObjectId]) -> Vec<ApplicationSet> {
        let tree = estate.tree(roots);
        let unlisted = tree.iter().filter(|branch| branch.id.is_set() && branch.set.is_none() && !branch.is_repeat);
        let read = async |branch: &Branch<'_>| {
            let visit = Visit { collector: self, estate, app: estate.parents(&branch.id).first()? };
            visit.cache_obstacle().is_none().then_some(())?;
            serde_json::from_str(&visit.manifest(&branch.id, "v1alpha1").await?).ok()
        };
        join_all(unlisted.map(read)).await.into_iter().flatten().collect()
    }

    /// The sets that exist and could not be read, and the applications of a set that are not listed.
    pub(super) fn skip_hidden(&self, estate: &Estate, tree: &[Branch<'_>]) {
        let is_applied = |id: &ObjectId| estate.parents(id).iter().any(|parent| parent.has_applied(id));
        for branch in tree.iter().filter(|branch| branch.id.is_set()) {
            let below = estate.below(&branch.id);
            if branch.set.is_none() && (!below.is_empty() || is_applied(&branch.id)) {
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
