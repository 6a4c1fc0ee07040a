//! Reads and judges the family from the top down, one round at a time.
//!
//! A child is read after its parent, and is left alone until the parent has applied it. Refreshed any sooner, it would
//! take the new commit with its old spec, and out of its parent's order.

mod judge;

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures_util::future::join_all;
use tokio::{sync::Notify, time::Instant};

use super::{
    DeployOptions,
    judgement::MemberState::{Live, Superseded, Waiting},
    member::FamilyMember,
    refresh::Refresher,
    report::MemberReport,
    revisions::{WantedRevisions, short},
};
use crate::{
    base::{Fault, text},
    client::{ApiClient, ApiError, Application, ApplicationSet, Branch, Installation, ObjectId, family::walk},
    config::AppName,
};

pub struct Family<'a> {
    argocd: &'a ApiClient,
    options: &'a DeployOptions,
    refresher: Arc<Refresher>,
    installation: Installation,
    has_listed_clusters: bool,
    named: Vec<ObjectId>,
    /// The named ones that are below no other. Empty until the first round has shown which those are.
    roots: Vec<ObjectId>,
    pub wanted: Option<WantedRevisions>,
    members: BTreeMap<ObjectId, FamilyMember>,
    /// The sets outside the family that own a member, as this round has read them.
    owners: BTreeMap<ObjectId, Result<Option<ApplicationSet>, ApiError>>,
    /// When Argo CD last answered a read.
    pub answered_at: Cell<Instant>,
    /// Told when there is reason for another round at once.
    pub news: Arc<Notify>,
}

impl<'a> Family<'a> {
    pub fn new(
        argocd: &'a ApiClient,
        options: &'a DeployOptions,
        installation: Installation,
        named: Vec<ObjectId>,
    ) -> Self {
        Self {
            argocd,
            options,
            refresher: Arc::new(Refresher::new(argocd.clone())),
            installation,
            has_listed_clusters: false,
            roots: if named.len() == 1 { named.clone() } else { Vec::new() },
            named,
            wanted: None,
            members: BTreeMap::new(),
            owners: BTreeMap::new(),
            answered_at: Cell::new(Instant::now()),
            news: Arc::default(),
        }
    }

    fn label(&self, id: &ObjectId) -> String {
        text::one_line(&self.installation.name_of(id).to_string())
    }

    pub fn root_names(&self) -> Vec<AppName> {
        self.roots.iter().map(|root| self.installation.name_of(root)).collect()
    }

    /// Unless `reads_all`, the members that are live or blocked are taken to be as they were.
    pub async fn round(&mut self, reads_all: bool) -> Result<(), Fault> {
        let mut judged = BTreeSet::new();
        self.owners.clear();
        for tops in [self.roots.clone(), self.named.clone()] {
            loop {
                // Only its judgement tells which children a member has now.
                let mut level = walk(&tops, |id| if judged.contains(id) { self.children(id) } else { Vec::new() });
                level.retain(|branch| !branch.is_repeat && !judged.contains(&branch.id));
                if level.is_empty() {
                    break;
                }
                self.read(&level, reads_all).await?;
                for branch in level {
                    self.advance(&branch).await?;
                    judged.insert(branch.id);
                }
            }
        }
        self.members.retain(|id, _| judged.contains(id));
        self.require_followers().await;
        if self.roots.is_empty() {
            self.choose_roots()
        } else {
            self.choose_revisions().await?
        }
        Ok(())
    }

    async fn read(&mut self, level: &[Branch], reads_all: bool) -> Result<(), ApiError> {
        let mut due = Vec::new();
        for branch in level {
            let is_applied = self.is_applied(branch);
            let member = self.members.entry(branch.id.clone()).or_default();
            member.tracker.collect()?;
            if reads_all || !member.was_read || (is_applied && member.judgement.state != Live) {
                due.push(branch);
            }
        }
        let read = async |Branch { id, parent, .. }: &Branch| {
            let found = if id.is_set() {
                (None, self.argocd.set(id, parent.as_ref()).await?)
            } else {
                (self.argocd.application(id).await?, None)
            };
            self.answered_at.set(Instant::now());
            Ok::<_, ApiError>(found)
        };
        for (read, branch) in join_all(due.iter().copied().map(read)).await.into_iter().zip(due) {
            let member = self.members.entry(branch.id.clone()).or_default();
            match read {
                Err(error) if error.is_lasting() => return Err(error),
                Err(error) => member.read_fault = Some(error.into()),
                Ok((application, set)) => {
                    let revisions = |app: &Option<Application>| app.as_ref().map(|app| app.status.sync.at.clone());
                    let has_moved = member.was_read && revisions(&member.application) != revisions(&application);
                    member.tracker.note_first_sight(application.as_ref());
                    member.set_tracker.note_first_sight(set.as_ref());
                    member.application = application;
                    member.set = set;
                    member.was_read = true;
                    member.read_fault = None;
                    // A later commit has come, and those below have to show that they follow it too.
                    if has_moved {
                        self.distrust(self.below(&branch.id));
                    }
                }
            }
        }
        Ok(())
    }

    fn is_applied(&self, branch: &Branch) -> bool {
        self.parent(branch.parent.as_ref()).map_or(!self.roots.is_empty(), |parent| parent.has_applied(&branch.id))
    }

    fn parent(&self, id: Option<&ObjectId>) -> Option<&FamilyMember> {
        self.members.get(id?)
    }

    fn children(&self, id: &ObjectId) -> Vec<&ObjectId> {
        self.members.get(id).into_iter().flat_map(|member| &member.children).collect()
    }

    fn below(&self, top: &ObjectId) -> BTreeSet<ObjectId> {
        let tree = walk(std::slice::from_ref(top), |id| self.children(id));
        tree.into_iter().map(|branch| branch.id).filter(|id| id != top).collect()
    }

    /// A parent may have taken the last member off the branch that `--revision` is on. Then nothing shows it live.
    async fn require_followers(&mut self) {
        let is_all_live = self.members.values().all(|member| member.judgement.state == Live);
        let Some(wanted) = self.wanted.as_mut().filter(|_| is_all_live) else { return };
        let applications: Vec<_> = self.members.values().filter_map(|it| it.application.as_ref()).collect();
        if let Some(revision) = wanted.unfollowed(&applications).await
            && let Some(root) = self.roots.first().and_then(|root| self.members.get_mut(root))
        {
            root.judgement = Superseded.because(format!("has no application below it that is at {}", short(&revision)));
        }
    }

    fn choose_roots(&mut self) {
        if self.members.values().any(|member| !member.was_read) {
            return;
        }
        self.roots = self.named.clone();
        for named in &self.named {
            if self.roots.contains(named) {
                let below = self.below(named);
                self.roots.retain(|root| !below.contains(root));
            }
        }
        self.news.notify_one();
    }

    async fn choose_revisions(&mut self) -> Result<(), Fault> {
        let is_resolved = |root| self.members.get(root).is_some_and(|member| member.judgement.is_refreshed);
        if self.wanted.is_none() && self.roots.iter().all(is_resolved) {
            let application = |id| self.members.get(id)?.application.as_ref();
            let roots: Vec<_> = self.roots.iter().filter_map(application).collect();
            let named: Vec<_> = self.named.iter().filter_map(application).collect();
            let all: Vec<_> = self.members.keys().filter_map(application).collect();
            self.wanted = Some(WantedRevisions::choose(self.options.revision.as_deref(), &roots, &named, &all).await?);
            self.news.notify_one();
        }
        Ok(())
    }

    fn distrust(&mut self, ids: impl IntoIterator<Item = ObjectId>) {
        for id in ids {
            let Some(member) = self.members.get_mut(&id) else { continue };
            member.tracker.distrust();
            member.set_tracker.distrust();
            member.judgement.state = Waiting;
        }
    }

    /// Has the roots refreshed again.
    pub fn distrust_roots(&mut self) {
        self.distrust(self.roots.clone());
    }

    /// Why a member could not be read in the last round.
    pub fn read_fault(&self) -> Option<&Fault> {
        self.members.values().find_map(|member| member.read_fault.as_ref())
    }

    pub fn notes(&self) -> Vec<String> {
        let unverified =
            self.members.iter().filter(|(_, it)| it.set_tracker.is_unverified() && it.judgement.state == Live);
        let how = "so its applications were taken as its controller had left them";
        let note =
            |(id, _)| format!("Argo CD could not be asked what the set {} should generate, {how}", self.label(id));
        unverified.map(note).collect()
    }

    /// In the order of a tree. Each member stands once, under the parent by which it was judged.
    pub fn members(&self) -> Vec<MemberReport> {
        let is_under = |id: &ObjectId, parent| self.members.get(id).is_some_and(|it| it.parent == parent);
        let tops: Vec<_> = self.roots.iter().chain(&self.named).filter(|id| is_under(id, None)).cloned().collect();
        let tree =
            walk(&tops, |id| self.children(id).into_iter().filter(|it| is_under(it, Some(id.clone()))).collect());
        let report =
            |branch: &Branch| Some(MemberReport::new(branch, self.members.get(&branch.id)?, |id| self.label(id)));
        tree.iter().filter(|branch| !branch.is_repeat).filter_map(report).collect()
    }
}
