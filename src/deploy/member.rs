//! One application or set of the family: what was last read of it, its judgement, and its children.

use tokio::time::Instant;

use super::{
    judgement::{
        Applied, Judgement,
        MemberState::{Blocked, Waiting},
        NextCall,
    },
    set::SetTracker,
    tracker::AppTracker,
};
use crate::{
    base::Fault,
    client::{Application, ApplicationSet, Metadata, ObjectId},
};

#[derive(Default)]
pub struct FamilyMember {
    pub application: Option<Application>,
    pub set: Option<ApplicationSet>,
    pub was_read: bool,
    pub read_fault: Option<Fault>,
    pub tracker: AppTracker,
    pub set_tracker: SetTracker,
    pub judgement: Judgement,
    /// The judgement that is in its grace, and since when.
    doubt: Option<(String, Instant)>,
    /// It is not yet as its set generates it.
    pub is_behind: bool,
    /// The one through which the last round reached it.
    pub parent: Option<ObjectId>,
    pub children: Vec<ObjectId>,
}

impl FamilyMember {
    pub fn metadata(&self) -> Option<&Metadata> {
        self.application.as_ref().map(|app| &app.metadata).or(self.set.as_ref().map(|set| &set.metadata))
    }

    /// A judgement with a grace counts as waiting until it has lasted that long.
    pub fn conclude(&mut self, mut judgement: Judgement) {
        if !judgement.grace.is_zero() {
            self.doubt.take_if(|(detail, _)| *detail != judgement.detail);
            let (_, since) = self.doubt.get_or_insert_with(|| (judgement.detail.clone(), Instant::now()));
            if since.elapsed() < judgement.grace {
                judgement.state = Waiting;
            }
        } else if judgement.state != Blocked && judgement.action != Some(NextCall::Refresh) {
            // Being blocked or refreshed would not say that the trouble is over.
            self.doubt = None;
        }
        self.judgement = judgement;
        self.children = match (&self.application, &self.set) {
            // A hook, or a child that waits to be pruned, is no part of the release.
            (Some(app), _) => app.children().filter(|it| it.is_rendered()).map(|it| it.id.clone()).collect(),
            (None, Some(set)) => self.set_tracker.children(set),
            (None, None) => Vec::new(),
        };
    }

    /// Whether it has written this child as the wanted revision has it.
    pub fn has_applied(&self, child: &ObjectId) -> bool {
        match (self.judgement.applied, &self.application) {
            (Applied::Partly, Some(app)) => app.has_applied(child) && app.sync_results().any(|it| it.id.matches(child)),
            (applied, _) => applied == Applied::All,
        }
    }
}
