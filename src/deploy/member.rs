//! One application or set of the family: what was last read of it, its judgement, and its children.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::Value;
use tokio::time::Instant;

use super::{
    api::Stored,
    judgement::{
        Action, Applied, Judgement,
        MemberState::{Blocked, Waiting},
    },
    rollout::Rollout,
    set::{self, SetTracker},
    tracker::{AppTracker, began_applying},
};
use crate::{
    base::Fault,
    doctor::app::{
        LOCAL_CLUSTER,
        model::{Application, ApplicationSet, ObjectId},
    },
};

#[derive(Default)]
pub struct Member {
    pub application: Option<Stored<Application>>,
    pub set: Option<Stored<ApplicationSet>>,
    pub was_read: bool,
    pub read_fault: Option<Fault>,
    pub tracker: AppTracker,
    pub set_tracker: SetTracker,
    pub judgement: Judgement,
    /// The judgement that is in its grace, and since when.
    doubt: Option<(String, Instant)>,
    /// It is not yet as its set generates it.
    pub is_behind: bool,
    pub children: Vec<ObjectId>,
    /// Why its set's controller is to sync it, and not we.
    pub rollout: Option<Rollout>,
}

/// A member, as its parent sees it.
#[derive(Default)]
pub struct Edge {
    pub id: ObjectId,
    pub parent: Option<ObjectId>,
    pub is_applied: bool,
    pub parent_began: Option<Timestamp>,
    /// The parent puts it on another cluster, where this Argo CD may have nothing to do with it.
    pub is_remote: bool,
    pub generated: Option<Value>,
    /// Its set says that it exists.
    pub is_listed: bool,
}

impl Member {
    /// A judgement with a grace counts as waiting until it has lasted that long.
    pub fn conclude(&mut self, judgement: Judgement) {
        if judgement.grace.is_zero() {
            // Neither of these says that the trouble is over.
            if judgement.state != Blocked && judgement.action != Some(Action::Refresh) {
                self.doubt = None;
            }
            self.judgement = judgement;
            return;
        }
        self.doubt.take_if(|(detail, _)| *detail != judgement.detail);
        let (_, since) = self.doubt.get_or_insert_with(|| (judgement.detail.clone(), Instant::now()));
        let state = if since.elapsed() < judgement.grace { Waiting } else { judgement.state };
        self.judgement = Judgement { state, ..judgement };
    }

    /// Its children, as its last judgement leaves them.
    pub fn edges(&self, own: &Edge) -> Vec<Edge> {
        let (parent, applied) = (Some(own.id.clone()), self.judgement.applied);
        if let Some(Stored { object: set, .. }) = &self.set {
            let listed: BTreeSet<_> = set::listed(set).collect();
            let edge = |(id, generated)| Edge {
                is_listed: listed.contains(&id),
                id,
                parent: parent.clone(),
                is_applied: applied == Applied::All,
                parent_began: own.parent_began,
                is_remote: false,
                generated,
            };
            return self.set_tracker.children(set).into_iter().map(edge).collect();
        }
        let Some(Stored { object: app, .. }) = &self.application else { return Vec::new() };
        let (destination, results) = (&app.spec.destination, &app.status.operation_state.sync_result.resources);
        let is_in_sync = |id: &ObjectId| app.has_applied(id) && results.iter().any(|result| result.id.matches(id));
        let edge = |id: &ObjectId| Edge {
            id: id.clone(),
            parent: parent.clone(),
            is_applied: applied == Applied::All || (applied == Applied::Partly && is_in_sync(id)),
            parent_began: began_applying(app),
            is_remote: destination.server.trim_end_matches('/') != LOCAL_CLUSTER && destination.name != "in-cluster",
            ..Edge::default()
        };
        app.objects().map(|object| &object.id).filter(|id| id.is_application() || id.is_set()).map(edge).collect()
    }
}
