//! Which revision is to be live on which branch, and how an application stands to that.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

use super::git::{self, Checkout, Relation};
use crate::{base::Fault, client::Application};

/// A repository, or one chart in it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct SourceOrigin {
    repository: String,
    chart: String,
}

/// What a source follows: a branch, tag or commit of a repository, or versions of a chart.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Followed {
    origin: SourceOrigin,
    target: String,
}

#[derive(Clone, Serialize)]
pub struct WantedRevision {
    pub repository: String,
    /// The source's `targetRevision`.
    pub target: String,
    pub revision: String,
    #[serde(skip)]
    followed: Followed,
    /// The source has been seen to resolve to it, so any other revision has come after it.
    #[serde(skip)]
    was_resolved: bool,
    /// It comes from `--revision`.
    #[serde(skip)]
    is_given: bool,
}

#[derive(Default)]
pub struct WantedRevisions {
    pub all: Vec<WantedRevision>,
    checkout: Checkout,
}

/// How one source of an application stands to the revision that is wanted of it.
#[derive(Clone, Debug)]
pub struct Position {
    pub revision: String,
    pub wanted: String,
    pub target: String,
    pub relation: Relation,
    pub was_reached: bool,
}

impl Followed {
    fn is_git(&self) -> bool {
        self.origin.chart.is_empty()
    }

    /// Whether it seems to be a commit or a version's tag, which no push moves.
    fn looks_pinned(&self) -> bool {
        git::is_hash(&self.target) || self.target.trim_start_matches('v').starts_with(|c: char| c.is_ascii_digit())
    }

    fn of(source: &Value) -> Self {
        let text = |key: &str| source[key].as_str().unwrap_or_default();
        let target = Some(text("targetRevision").trim_start_matches("refs/heads/")).filter(|target| !target.is_empty());
        let origin = SourceOrigin { repository: git::normalize_url(text("repoURL")), chart: text("chart").to_owned() };
        Self { origin, target: target.unwrap_or("HEAD").to_owned() }
    }
}

/// A hash as people quote it.
pub fn short(revision: &str) -> &str {
    revision.get(..7).filter(|_| git::is_hash(revision)).unwrap_or(revision)
}

/// Each source, with what it resolved to in the last comparison.
fn resolved(app: &Application) -> impl Iterator<Item = WantedRevision> {
    app.sources().into_iter().enumerate().map(|(place, source)| {
        let followed = Followed::of(source.value);
        WantedRevision {
            repository: source.repository(),
            target: followed.target.clone(),
            revision: app.status.sync.at.all().get(place).cloned().unwrap_or_default(),
            followed,
            was_resolved: true,
            is_given: false,
        }
    })
}

fn relate_versions(version: &str, other: &str) -> Relation {
    let numbers =
        |text: &str| text.trim_start_matches('v').split('.').map(str::parse).collect::<Result<Vec<u64>, _>>().ok();
    match numbers(version).zip(numbers(other)) {
        _ if version.trim_start_matches('v') == other.trim_start_matches('v') => Relation::Same,
        Some((version, other)) if version < other => Relation::Earlier,
        _ => Relation::Apart,
    }
}

impl WantedRevisions {
    /// `roots` have just been refreshed. `named` are all that were asked for, and `family` all that were found.
    pub async fn choose(
        given: Option<&str>,
        roots: &[&Application],
        named: &[&Application],
        family: &[&Application],
    ) -> Result<Self, Fault> {
        let mut wanted = Self::default();
        let is_branch = |given: &str| roots.iter().all(|app| resolved(app).any(|source| source.target == given));
        if let Some(given) = given.filter(|given| git::is_hash(given) || *given == "HEAD" || !is_branch(given)) {
            wanted.all = wanted.sources_for(given, named, family).await?;
        }
        wanted.all.extend(roots.iter().flat_map(|app| resolved(app)));
        let mut seen = BTreeSet::new();
        wanted.all.retain(|revision| seen.insert(revision.followed.clone()));
        Ok(wanted)
    }

    /// The sources that `--revision` is about.
    async fn sources_for(
        &mut self,
        given: &str,
        named: &[&Application],
        family: &[&Application],
    ) -> Result<Vec<WantedRevision>, Fault> {
        let has_git = named.iter().flat_map(|app| resolved(app)).any(|source| source.followed.is_git());
        let commit = git::resolve(given).await.or(git::is_hash(given).then(|| given.to_lowercase()));
        let commit = commit.filter(|_| has_git || git::is_hash(given));
        let revision = commit.clone().unwrap_or(given.to_owned());
        let is_of_kind = |source: &WantedRevision| source.followed.is_git() == commit.is_some();
        let candidates = |apps: &[&Application]| -> Vec<Vec<_>> {
            apps.iter().map(|app| resolved(app).filter(is_of_kind).collect()).collect()
        };
        let mut by_application = self.in_this_repository(candidates(named), &revision).await;
        if by_application.iter().all(Vec::is_empty) {
            by_application = self.in_this_repository(vec![candidates(family).concat()], &revision).await;
        }
        if by_application.iter().all(Vec::is_empty) {
            by_application = candidates(named);
            let origins: BTreeSet<_> = by_application.iter().flatten().map(|it| &it.followed.origin).collect();
            let remedy = "run it in a checkout of that repository, or leave --revision out";
            let unclear = |why: String| Err(Fault::config(format!("--revision {given} {why}"), remedy));
            match origins.len() {
                0 => return unclear("is no commit or chart version of these applications".into()),
                1 => {}
                count => return unclear(format!("may be meant for any of {count} sources")),
            }
        }
        let mut chosen = Vec::new();
        for sources in by_application {
            // One application may follow both a branch and a tag of the repository.
            let mut containing = Vec::new();
            for source in sources.iter().filter(|_| sources.len() > 1) {
                if self.contains(source, &revision).await {
                    containing.push(source.clone());
                }
            }
            if containing.is_empty() {
                containing.extend(sources.iter().filter(|source| !source.followed.looks_pinned()).cloned());
            }
            chosen.extend(if containing.is_empty() { sources } else { containing });
        }
        let with_revision =
            |source| WantedRevision { revision: revision.clone(), was_resolved: false, is_given: true, ..source };
        Ok(chosen.into_iter().map(with_revision).collect())
    }

    /// Keeps the sources of the repository that has this revision, as far as anything shows which that is.
    async fn in_this_repository(
        &mut self,
        mut by_application: Vec<Vec<WantedRevision>>,
        revision: &str,
    ) -> Vec<Vec<WantedRevision>> {
        let is_local = git::is_hash(revision) && git::resolve(revision).await.is_some();
        let distinct: BTreeSet<_> =
            by_application.iter().flatten().map(|it| (&it.followed.origin, &it.revision)).collect();
        let mut ours = BTreeSet::new();
        for (origin, resolved) in distinct {
            if resolved.starts_with(revision) || (is_local && self.checkout.is_of(&origin.repository, resolved).await) {
                ours.insert(origin.clone());
            }
        }
        for sources in &mut by_application {
            sources.retain(|source| ours.contains(&source.followed.origin));
        }
        by_application
    }

    /// What the revision that a source has resolved to is to another.
    async fn relate(&mut self, WantedRevision { followed, revision, .. }: &WantedRevision, other: &str) -> Relation {
        match () {
            () if revision == other => Relation::Same,
            () if followed.is_git() => self.checkout.relate(&followed.origin.repository, revision, other).await,
            () => relate_versions(revision, other),
        }
    }

    async fn contains(&mut self, source: &WantedRevision, other: &str) -> bool {
        matches!(self.relate(source, other).await, Relation::Same | Relation::Later)
    }

    /// One for each source that follows what a revision is wanted of.
    pub async fn positions(&mut self, app: &Application) -> Vec<Position> {
        let mut positions = Vec::new();
        for source in resolved(app) {
            // `HEAD` and `main` are the same branch, which only their revision shows.
            let is_there = |it: &WantedRevision| {
                it.followed.origin == source.followed.origin && source.revision.starts_with(&it.revision)
            };
            let place = self.all.iter().position(|wanted| wanted.followed == source.followed);
            let Some(place) = place.or_else(|| self.all.iter().position(is_there)) else { continue };
            let wanted = self.all[place].revision.clone();
            let relation = self.relate(&source, &wanted).await;
            self.all[place].was_resolved |= relation == Relation::Same && self.all[place].followed == source.followed;
            let was_deployed = app.status.history.iter().flat_map(|it| it.at.all()).any(|it| it.starts_with(&wanted));
            let was_reached = self.all[place].was_resolved || was_deployed;
            positions.push(Position {
                revision: source.revision,
                wanted,
                target: source.target,
                relation,
                was_reached,
            });
        }
        positions
    }

    /// The revision that was given, if no source of these applications is at it or past it.
    pub async fn unfollowed(&mut self, family: &[&Application]) -> Option<String> {
        let given: Vec<_> = self.all.iter().filter(|wanted| wanted.is_given).cloned().collect();
        let revision = &given.first()?.revision;
        for source in family.iter().flat_map(|app| resolved(app)) {
            let is_of_given = given.iter().any(|wanted| wanted.followed.origin == source.followed.origin);
            if is_of_given && self.contains(&source, revision).await {
                return None;
            }
        }
        Some(revision.clone())
    }

    /// The commit that the application runs, if a sync would take it back from there on the same branch. Whoever
    /// changes the branch or pins a commit has asked for that.
    pub async fn would_undo(&mut self, app: &Application) -> Option<String> {
        let (last, before) = app.status.history.split_last()?;
        for source in resolved(app).filter(|source| source.followed.is_git()) {
            let mut deployed = last.of.all().iter().zip(last.at.all());
            let Some((_, deployed)) = deployed.find(|(of, _)| Followed::of(of) == source.followed) else { continue };
            let was_left = || before.iter().any(|earlier| earlier.at.all().contains(&source.revision));
            match self.relate(&source, deployed).await {
                Relation::Earlier => return Some(deployed.clone()),
                Relation::Unknown if was_left() => return Some(deployed.clone()),
                _ => {}
            }
        }
        None
    }
}
