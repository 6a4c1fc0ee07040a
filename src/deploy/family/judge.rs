//! Judges one member in the light of the rest of its family.

use super::Family;
use crate::{
    argo::Code,
    base::Fault,
    client::{ApiError, Application, Branch, ObjectId},
    deploy::{
        SyncScope,
        application::{self, CACHE_LAG, Freshness, Situation, Syncer},
        judgement::{
            Judgement,
            MemberState::{Blocked, Superseded, Unchecked, Waiting},
            NextCall,
        },
        member::FamilyMember,
        revisions::short,
        rollout::{self, Rollout},
    },
};

impl Family<'_> {
    /// Judges a member, and starts the call that its judgement asks for.
    pub(super) async fn advance(&mut self, branch: &Branch) -> Result<(), ApiError> {
        let mut member = self.members.remove(&branch.id).unwrap_or_default();
        member.parent.clone_from(&branch.parent);
        let judgement = match self.judge(branch, &mut member).await {
            Err(error) if !error.is_lasting() => unread(&error.into()),
            judged => judged?,
        };
        member.conclude(judgement);
        if let Some(app) = &member.application {
            member.tracker.act(&member.judgement, app, self.prunes(app), &self.refresher, &self.news);
        }
        self.members.insert(branch.id.clone(), member);
        Ok(())
    }

    async fn judge(&mut self, branch: &Branch, member: &mut FamilyMember) -> Result<Judgement, ApiError> {
        member.is_behind = false;
        if !self.is_applied(branch) {
            let detail = branch.parent.as_ref().map(|parent| format!("is waiting for {}", self.label(parent)));
            return Ok(Blocked.because(detail.unwrap_or_default()));
        }
        if let Some(fault) = &member.read_fault {
            return Ok(unread(fault));
        }
        if self.is_foreign(member).await? {
            return Ok(Unchecked.because("is on another cluster, where this Argo CD cannot see how it fares"));
        }
        if let Some(set) = &member.set {
            let is_behind = member.children.iter().filter_map(|id| self.members.get(id)).any(|child| child.is_behind);
            return member.set_tracker.judge(&self.refresher, set, is_behind).await;
        }
        if let Some(FamilyMember { set: Some(set), set_tracker, .. }) = self.parent(branch.parent.as_ref())
            && set_tracker.is_behind(set, &branch.id, member.application.as_ref())
        {
            member.is_behind = true;
            return Ok(Waiting.because("is waiting for its set's controller to write it"));
        }
        let Some(app) = &member.application else {
            // What a parent has just created can take a moment to be listed.
            return Ok(Unchecked
                .because("cannot be read with this token, or Argo CD does not know it")
                .after(CACHE_LAG));
        };
        let (rollout, earlier_steps) = self.rollout(branch, app).await?;
        member.tracker.earlier_steps = earlier_steps;
        member.tracker.is_left_to_set = rollout.is_some();
        let judgement = application::judge(app, &self.situation(app, member, rollout).await);
        if judgement.action != Some(NextCall::Sync) {
            return Ok(judgement);
        }
        if let Some(wanted) = self.wanted.as_mut().filter(|_| !self.options.allows_older)
            && let Some(later) = wanted.would_undo(app).await
        {
            let why = "a sync would take it back to an older commit; add --allow-older if that is meant";
            return Ok(Superseded.because(format!("runs {}, and {why}", short(&later))));
        }
        Ok(member.tracker.refusal(self.options.shows_messages).unwrap_or(judgement))
    }

    /// Whether its parent puts it on a cluster where this Argo CD may have nothing to do with it.
    async fn is_foreign(&mut self, member: &FamilyMember) -> Result<bool, ApiError> {
        let parent = member.parent.as_ref().and_then(|id| self.members.get(id)?.application.as_ref());
        let Some(parent) = parent else { return Ok(false) };
        if self.installation.is_child(parent, member.metadata()) {
            return Ok(false);
        }
        // The parent may know our own cluster by any name. Most give an address, so the clusters are listed only now.
        if parent.spec.destination.server.is_empty() && !self.has_listed_clusters {
            self.installation.clusters = match self.argocd.list("clusters").await {
                Err(error) if error.is_hidden() => Vec::new(),
                listed => listed?,
            };
            self.has_listed_clusters = true;
        }
        Ok(!self.installation.is_child(parent, member.metadata()))
    }

    /// Why its set is to sync the application, and which applications have to be refreshed before it.
    async fn rollout(
        &mut self,
        branch: &Branch,
        app: &Application,
    ) -> Result<(Option<Rollout>, Vec<Vec<ObjectId>>), ApiError> {
        let owner = branch.parent.clone().filter(ObjectId::is_set).or(app.set());
        // A set that rolls out in steps turns auto-sync off, so an application that has it on is in no rollout.
        let Some(owner) = owner.filter(|_| !app.is_automated()) else { return Ok((None, Vec::new())) };
        let mut set = self.members.get(&owner).and_then(|member| member.set.as_ref());
        if set.is_none() {
            if !self.owners.contains_key(&owner) {
                self.owners.insert(owner.clone(), self.argocd.set(&owner, None).await);
            }
            set = match &self.owners[&owner] {
                Ok(set) => set.as_ref(),
                Err(error) if error.is_lasting() || error.code() == Code::Unavailable => return Err(error.clone()),
                // The application is then never synced, but one that needs no sync can still be judged.
                Err(_) => None,
            };
        }
        Ok((Rollout::of(app, set), set.map(|set| rollout::earlier_steps(set, &branch.id.name)).unwrap_or_default()))
    }

    async fn situation(&mut self, app: &Application, member: &FamilyMember, rollout: Option<Rollout>) -> Situation {
        let known = member.tracker.situation(app);
        let syncer = match (self.options.syncs, self.named.contains(&app.id())) {
            (SyncScope::Nothing, true) => Syncer::SomebodyElse,
            (SyncScope::Named, true) | (SyncScope::Family, _) => Syncer::Us,
            _ => Syncer::Nobody,
        };
        let positions = match &mut self.wanted {
            // Git is not asked about a revision that is about to be replaced.
            Some(wanted) if known.freshness > Freshness::Stale => Some(wanted.positions(app).await),
            _ => None,
        };
        // A set applies nothing of its own, so what counts is when the application above it began.
        let parent = self.parent(member.parent.as_ref());
        let applier = parent.and_then(|it| if it.set.is_some() { self.parent(it.parent.as_ref()) } else { Some(it) });
        Situation {
            positions,
            is_root: self.roots.contains(&app.id()),
            syncer,
            rollout: rollout.filter(|rollout| *rollout != Rollout::Unknown || syncer == Syncer::Us),
            prunes: self.prunes(app),
            is_exact: self.options.allows_older && self.options.revision.is_some(),
            parent_began: applier.and_then(|applier| applier.application.as_ref()?.began_applying()),
            is_waiting_for_children: member.children.iter().any(|id| self.is_unsettled(id)),
            is_waiting_for_degraded: app.degraded_in_sync().any(|id| app.has_applied(id) && self.is_unsettled(id)),
            degraded_grace: self.options.degraded_grace,
            ..known
        }
    }

    /// Whether this member, or one below it, has no verdict yet.
    fn is_unsettled(&self, top: &ObjectId) -> bool {
        let is_open = |id| self.members.get(id).is_some_and(|it| matches!(it.judgement.state, Waiting | Blocked));
        self.below(top).iter().chain([top]).any(is_open)
    }

    /// A sync of ours keeps auto-sync from that revision, so it has to prune where auto-sync would have.
    fn prunes(&self, app: &Application) -> bool {
        self.options.prunes || (app.is_automated() && app.spec.sync_policy["automated"]["prune"] == true)
    }
}

fn unread(fault: &Fault) -> Judgement {
    Waiting.because(format!("cannot be read: {}", fault.cause))
}
