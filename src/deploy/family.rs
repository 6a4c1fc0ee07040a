//! Reads and judges the family from the top down, one round at a time.
//!
//! A child is read after its parent, and is left alone until the parent has applied it. Refreshed any sooner, it would
//! take the new commit with its old spec, and out of its parent's order.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::sync::Notify;

use super::{
    DeployOptions,
    api::{self, Api, Stored},
    application::{self, Situation, Syncer},
    judgement::{
        Action, Judgement,
        MemberState::{Blocked, Live, Superseded, Unchecked, Waiting},
    },
    member::{Edge, Member},
    report::MemberReport,
    revisions::{WantedRevisions, short},
    rollout::{self, Rollout},
    set,
};
use crate::{
    base::{Fault, text},
    client::session::ReadError,
    doctor::app::{
        is_marked_by,
        model::{Application, ApplicationSet, ObjectId},
    },
};

/// What a parent has just created can take a moment to be listed.
const ABSENCE_GRACE: Duration = Duration::from_secs(3);

pub struct Family<'a> {
    api: Arc<Api>,
    options: &'a DeployOptions,
    home: String,
    named: Vec<ObjectId>,
    /// The named ones that are below no other. Empty until the first round has shown which those are.
    roots: Vec<ObjectId>,
    pub wanted: Option<WantedRevisions>,
    members: BTreeMap<ObjectId, Member>,
    /// The sets outside the family that own a member, as this round has read them.
    owners: BTreeMap<ObjectId, Result<Option<ApplicationSet>, Fault>>,
    /// The members that the last round reached, each with the parent through which it did.
    reached: Vec<(ObjectId, Option<ObjectId>)>,
    /// Told when there is reason for another round at once.
    pub news: Arc<Notify>,
}

impl<'a> Family<'a> {
    pub fn new(api: Arc<Api>, options: &'a DeployOptions, home: String, named: Vec<ObjectId>) -> Self {
        let roots = if named.len() == 1 { named.clone() } else { Vec::new() };
        Self {
            api,
            options,
            home,
            named,
            roots,
            wanted: None,
            members: BTreeMap::new(),
            owners: BTreeMap::new(),
            reached: Vec::new(),
            news: Arc::default(),
        }
    }

    /// As the CLI spells it.
    fn label(&self, ObjectId { namespace, name, .. }: &ObjectId) -> String {
        text::one_line(&if *namespace == self.home { name.clone() } else { format!("{namespace}/{name}") })
    }

    pub fn root_labels(&self) -> Vec<String> {
        self.roots.iter().map(|root| self.label(root)).collect()
    }

    /// Unless `reads_all`, the members that are live or blocked are taken to be as they were.
    pub async fn round(&mut self, reads_all: bool) -> Result<(), Fault> {
        let (mut reached, mut seen) = (Vec::new(), BTreeSet::new());
        self.owners.clear();
        for tops in [self.roots.clone(), self.named.clone()] {
            let mut level: Vec<_> =
                tops.into_iter().map(|id| Edge { id, is_applied: !self.roots.is_empty(), ..Edge::default() }).collect();
            while !level.is_empty() {
                level.retain(|edge| seen.insert(edge.id.clone()));
                self.read(&level, reads_all).await.map_err(|error| error.fault)?;
                let mut next = Vec::new();
                for edge in level {
                    let mut member = self.members.remove(&edge.id).unwrap_or_default();
                    let judgement = self.judge(&edge, &mut member).await;
                    member.conclude(judgement.map_err(|error| error.fault)?);
                    if let Some(app) = &member.application {
                        member.tracker.act(&member.judgement, app, self.prunes(&app.object), &self.api, &self.news);
                    }
                    let edges = member.edges(&edge);
                    member.children = edges.iter().map(|edge| edge.id.clone()).collect();
                    next.extend(edges);
                    self.members.insert(edge.id.clone(), member);
                    reached.push((edge.id, edge.parent));
                }
                level = next;
            }
        }
        self.reached = reached;
        self.members.retain(|id, _| seen.contains(id));
        self.require_followers().await;
        self.prepare().await
    }

    /// A parent may have taken the last member off the branch that `--revision` is on. Then nothing shows it live.
    async fn require_followers(&mut self) {
        let is_all_live = self.members.values().all(|member| member.judgement.state == Live);
        let Some(wanted) = self.wanted.as_mut().filter(|_| is_all_live) else { return };
        let applications: Vec<_> =
            self.members.values().filter_map(|it| Some(&it.application.as_ref()?.object)).collect();
        if let Some(revision) = wanted.unfollowed(&applications).await
            && let Some(root) = self.roots.first().and_then(|root| self.members.get_mut(root))
        {
            root.judgement = Superseded.because(format!("has no application below it that is at {}", short(&revision)));
        }
    }

    async fn read(&mut self, level: &[Edge], reads_all: bool) -> Result<(), ReadError> {
        let mut due = Vec::new();
        for edge in level {
            let member = self.members.entry(edge.id.clone()).or_default();
            member.tracker.collect()?;
            if reads_all || !member.was_read || (edge.is_applied && member.judgement.state != Live) {
                due.push(edge);
            }
        }
        let read = async |edge: &&Edge| {
            if edge.id.is_set() {
                Ok((None, self.api.set(&edge.id, edge.parent.as_ref()).await?))
            } else {
                Ok::<_, ReadError>((self.api.application(&edge.id).await?, None))
            }
        };
        for (read, edge) in join_all(due.iter().map(read)).await.into_iter().zip(due) {
            let (application, set) = match read {
                Err(error) if api::is_lasting(&error) => return Err(error),
                Err(error) => {
                    self.members.entry(edge.id.clone()).or_default().read_fault = Some(error.fault);
                    continue;
                }
                Ok(found) => found,
            };
            let revisions =
                |app: &Option<Stored<Application>>| app.as_ref().map(|app| app.object.status.sync.at.clone());
            let member = self.members.entry(edge.id.clone()).or_default();
            let has_moved = member.was_read && revisions(&member.application) != revisions(&application);
            member.tracker.note_first_sight(application.as_ref());
            member.set_tracker.note_first_sight(set.as_ref());
            (member.application, member.set, member.was_read, member.read_fault) = (application, set, true, None);
            // A later commit has come, and those below have to show that they follow it too.
            if has_moved {
                self.below(&edge.id).iter().for_each(|id| self.distrust(id));
            }
        }
        Ok(())
    }

    async fn judge(&mut self, edge: &Edge, member: &mut Member) -> Result<Judgement, ReadError> {
        let unread = |fault: &Fault| Waiting.because(format!("cannot be read: {}", fault.cause));
        member.is_behind = false;
        if !edge.is_applied {
            return Ok(Blocked.because(
                edge.parent.as_ref().map(|it| format!("is waiting for {}", self.label(it))).unwrap_or_default(),
            ));
        }
        if let Some(fault) = &member.read_fault {
            return Ok(unread(fault));
        }
        let metadata = member
            .application
            .as_ref()
            .map(|it| &it.object.metadata)
            .or(member.set.as_ref().map(|it| &it.object.metadata));
        let is_ours = |metadata| edge.parent.as_ref().is_some_and(|parent| is_marked_by(metadata, &self.label(parent)));
        if edge.is_remote && !metadata.is_some_and(is_ours) {
            return Ok(Unchecked.because("is on another cluster, where this Argo CD cannot see how it fares"));
        }
        if let Some(set) = &member.set {
            let is_behind = member.children.iter().filter_map(|id| self.members.get(id)).any(|child| child.is_behind);
            return match member.set_tracker.judge(&self.api, set, is_behind).await {
                Err(error) if !api::is_lasting(&error) => Ok(unread(&error.fault)),
                judged => judged,
            };
        }
        member.is_behind = edge.generated.as_ref().is_some_and(|generated| match &member.application {
            Some(app) => !set::is_as_generated(&app.json["spec"], generated),
            None => !edge.is_listed,
        });
        let app = match &member.application {
            _ if member.is_behind => return Ok(Waiting.because("is waiting for its set's controller to write it")),
            Some(app) => app,
            None => {
                return Ok(Unchecked
                    .because("cannot be read with this token, or Argo CD does not know it")
                    .after(ABSENCE_GRACE));
            }
        };
        // A set that rolls out in steps turns auto-sync off, so an application that has it on is in no rollout.
        let owner = edge.parent.clone().filter(ObjectId::is_set).or(app.object.set());
        member.rollout = None;
        member.tracker.earlier_steps.clear();
        if let Some(owner) = owner.filter(|_| !app.object.is_automated()) {
            let set = match self.owner(&owner).await {
                Ok(set) => set,
                Err(fault) => return Ok(Waiting.because(format!("has a set that cannot be read: {}", fault.cause))),
            };
            member.rollout = Rollout::of(&app.object, set);
            if let Some(set) = set {
                member.tracker.earlier_steps = rollout::earlier_steps(set, &edge.id.name);
            }
        }
        let situation = self.situation(edge, app, member).await;
        let judgement = application::judge(&app.object, &situation);
        if judgement.action != Some(Action::Sync) {
            return Ok(judgement);
        }
        if let Some(wanted) = self.wanted.as_mut().filter(|_| !self.options.allows_older)
            && let Some(later) = wanted.would_undo(&app.object).await
        {
            let detail = format!(
                "runs {}, and a sync would take it back to an older commit; add --allow-older if that is meant",
                short(&later)
            );
            return Ok(Superseded.because(detail));
        }
        Ok(member.tracker.refusal(self.options.shows_messages).unwrap_or(judgement))
    }

    /// The set that owns a member, or `None` if the token may not read it.
    async fn owner(&mut self, id: &ObjectId) -> Result<Option<&ApplicationSet>, &Fault> {
        if let Some(set) = self.members.get(id).and_then(|member| member.set.as_ref()) {
            return Ok(Some(&set.object));
        }
        let read = match self.owners.entry(id.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unread) => {
                let read = self.api.set(id, None).await;
                unread.insert(read.map(|set| set.map(|set| set.object)).map_err(|error| error.fault))
            }
        };
        read.as_ref().map(Option::as_ref)
    }

    async fn situation(&mut self, edge: &Edge, app: &Stored<Application>, member: &Member) -> Situation {
        let (options, known) = (self.options, member.tracker.situation(app));
        let syncer = match (self.named.contains(&edge.id), options.syncs) {
            (true, false) => Syncer::SomebodyElse,
            (is_named, true) if is_named || options.syncs_children => Syncer::Us,
            _ => Syncer::Nobody,
        };
        let rollout = member.rollout.filter(|rollout| *rollout != Rollout::Unknown || syncer == Syncer::Us);
        let positions = match &mut self.wanted {
            // Git is not asked about a revision that is about to be replaced.
            Some(wanted) if known.freshness > application::Freshness::Stale => {
                Some(wanted.positions(&app.object).await)
            }
            _ => None,
        };
        let is_unsettled = |child: &Member| matches!(child.judgement.state, Waiting | Blocked);
        let is_applied = |id: &ObjectId| app.object.has_applied(id);
        let is_unsettled_below =
            |id: &ObjectId| self.below(id).iter().chain([id]).filter_map(|id| self.members.get(id)).any(is_unsettled);
        let below = member.children.iter().flat_map(|child| self.below(child).into_iter().chain([child.clone()]));
        Situation {
            positions,
            is_root: self.roots.contains(&edge.id),
            syncer,
            rollout,
            prunes: self.prunes(&app.object),
            is_exact: options.allows_older && options.revision.is_some(),
            is_waiting_for_degraded: app.object.degraded_in_sync().any(|id| is_applied(id) && is_unsettled_below(id)),
            parent_began: edge.parent_began,
            is_waiting_for_children: below.filter_map(|id| self.members.get(&id)).any(is_unsettled),
            degraded_grace: options.degraded_grace,
            ..known
        }
    }

    /// A sync of ours keeps auto-sync from that revision, so it has to prune where auto-sync would have.
    fn prunes(&self, app: &Application) -> bool {
        self.options.prunes || (app.is_automated() && app.spec.sync_policy["automated"]["prune"] == true)
    }

    fn below(&self, top: &ObjectId) -> BTreeSet<ObjectId> {
        let (mut found, mut unvisited) = (BTreeSet::new(), vec![top]);
        while let Some(id) = unvisited.pop() {
            let children = self.members.get(id).into_iter().flat_map(|member| &member.children);
            unvisited.extend(children.filter(|child| *child != top && found.insert((*child).clone())));
        }
        found
    }

    /// The first rounds show which of the named are roots, and then which revisions are wanted.
    async fn prepare(&mut self) -> Result<(), Fault> {
        if self.roots.is_empty() {
            let mut roots = self.named.clone();
            for named in &self.named {
                if roots.contains(named) {
                    let below = self.below(named);
                    roots.retain(|root| !below.contains(root));
                }
            }
            if self.members.values().all(|member| member.was_read) {
                self.roots = roots;
                self.news.notify_one();
            }
            return Ok(());
        }
        let is_resolved = |root: &ObjectId| self.members.get(root).is_some_and(|member| member.judgement.is_refreshed);
        if self.wanted.is_none() && self.roots.iter().all(is_resolved) {
            let applications = |ids: &[ObjectId]| -> Vec<_> {
                ids.iter().filter_map(|id| Some(&self.members.get(id)?.application.as_ref()?.object)).collect()
            };
            let (all, given) = (self.members.keys().cloned().collect::<Vec<_>>(), self.options.revision.as_deref());
            let wanted = WantedRevisions::choose(
                given,
                &applications(&self.roots),
                &applications(&self.named),
                &applications(&all),
            )
            .await?;
            self.wanted = Some(wanted);
            self.news.notify_one();
        }
        Ok(())
    }

    fn distrust(&mut self, id: &ObjectId) {
        if let Some(member) = self.members.get_mut(id) {
            member.tracker.distrust();
            member.set_tracker.distrust();
            member.judgement.state = Waiting;
        }
    }

    /// Has the roots refreshed again.
    pub fn distrust_roots(&mut self) {
        self.roots.clone().iter().for_each(|root| self.distrust(root));
    }

    /// Why a member could not be read in the last round.
    pub fn read_fault(&self) -> Option<&Fault> {
        self.members.values().find_map(|member| member.read_fault.as_ref())
    }

    pub fn notes(&self) -> Vec<String> {
        let unverified = self
            .members
            .iter()
            .filter(|(_, member)| member.set_tracker.is_unverified() && member.judgement.state == Live);
        let note = |(id, _)| {
            format!(
                "Argo CD could not be asked what the set {} should generate, so its applications were taken as its controller had left them",
                self.label(id)
            )
        };
        unverified.map(note).collect()
    }

    /// In the order of a tree.
    pub fn members(&self) -> Vec<MemberReport> {
        let mut by_parent = BTreeMap::<_, Vec<_>>::new();
        for (id, parent) in self.reached.iter().rev() {
            by_parent.entry(parent.as_ref()).or_default().push(id);
        }
        let children = |parent, depth| by_parent.get(&parent).into_iter().flatten().map(move |id| (*id, parent, depth));
        let (mut reports, mut unvisited) = (Vec::new(), children(None, 0).collect::<Vec<_>>());
        while let Some((id, parent, depth)) = unvisited.pop() {
            unvisited.extend(children(Some(id), depth + 1));
            let Some(Member { judgement, application, .. }) = self.members.get(id) else { continue };
            let status = application.as_ref().map(|app| &app.object.status);
            reports.push(MemberReport {
                name: self.label(id),
                kind: id.kind.clone(),
                parent: parent.map(|parent| self.label(parent)),
                depth,
                state: judgement.state,
                detail: text::one_line(&judgement.detail),
                sync: status.map(|status| text::one_line(&status.sync.status)),
                health: status.map(|status| text::one_line(&status.health.status)),
                revisions: status
                    .into_iter()
                    .flat_map(|status| status.sync.at.all())
                    .map(|it| text::one_line(it))
                    .collect(),
                is_routine: matches!(judgement.action, Some(Action::Refresh | Action::CompareHooks))
                    || judgement.is_refreshed,
            });
        }
        reports
    }
}
