//! Reads the evidence that the rules need, and no more: a quiet, healthy application costs no call of its own.
//!
//! Nothing here passes `refresh` or `noCache`. The second would replace the cached render, and a self-heal would
//! then rotate whatever the chart makes at random.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    compare::{Compared, Presence, States},
    estate::Estate,
    loops::{self, KubeEvent, Loop},
    model::{Application, ObjectId, Source},
    report::Skipped,
    rules,
};
use crate::{
    base::Fault,
    doctor::{ArgoCd, argocd::escaped},
};

const LOOK_EVERY: Duration = Duration::from_millis(300);
/// Argo CD drops a comparison from its cache after an hour, and asking for one that is gone starts a refresh.
const COMPARISON_LIFETIME: SignedDuration = SignedDuration::from_mins(55);
/// From this many applications on, each tenth of the way is reported.
const PROGRESS_FROM: usize = 100;

/// What is known of one application beyond the List. Whatever was not needed, or not allowed, is absent.
#[derive(Default)]
pub struct Facts {
    pub now: Timestamp,
    pub rendered: Option<Vec<Rendered>>,
    /// The fields, such as `spec.source`, of sources whose `directory` block lies over a Helm chart.
    pub hidden_charts: Vec<String>,
    pub compared: Vec<Compared>,
    pub looping: Option<Loop>,
    /// The spec of its project.
    pub project: Value,
}

/// One object as its source spells it.
pub struct Rendered {
    pub id: ObjectId,
    /// It is labelled as part of Argo CD's own configuration.
    pub configures_argocd: bool,
}

pub type Evidence = HashMap<ObjectId, Facts>;

#[derive(Deserialize)]
struct List<T> {
    #[serde(alias = "manifests")]
    items: Option<Vec<T>>,
}

pub struct Collector<'a> {
    argocd: &'a ArgoCd,
    tell: &'a dyn Fn(&str),
    skipped: RefCell<Vec<Skipped>>,
    /// argocd-server's time when it sent the List, and ours.
    began: Cell<(Timestamp, Instant)>,
}

impl<'a> Collector<'a> {
    pub fn new(argocd: &'a ArgoCd, tell: &'a dyn Fn(&str)) -> Self {
        Self { argocd, tell, skipped: RefCell::default(), began: Cell::new((Timestamp::now(), Instant::now())) }
    }

    pub fn into_skipped(self) -> Vec<Skipped> {
        self.skipped.into_inner()
    }

    fn now(&self) -> Timestamp {
        let (theirs, ours) = self.began.get();
        theirs.checked_add(ours.elapsed()).unwrap_or(theirs)
    }

    fn skip(&self, application: Option<&str>, check: &'static str, reason: impl std::fmt::Display) {
        self.skipped.borrow_mut().push(Skipped::new(application, check, &reason.to_string()));
    }

    pub async fn estate(&self, wants_all: bool) -> Result<Estate, Fault> {
        let argocd = self.argocd;
        let (list, settings) =
            tokio::try_join!(argocd.get::<List<Application>>("applications"), argocd.get::<Value>("settings"))?;
        self.began.set((list.at, Instant::now()));
        let (applications, mut servers) = (list.value.items.unwrap_or_default(), HashMap::new());
        if applications.iter().any(|app| !["", "in-cluster"].contains(&app.spec.destination.name.as_str())) {
            let text = |cluster: &Value, key| cluster[key].as_str().unwrap_or_default().to_owned();
            let clusters = self.list::<Value>(None, "clusters", "clusters").await.unwrap_or_default();
            servers.extend(clusters.iter().map(|cluster| (text(cluster, "name"), text(cluster, "server"))));
        }
        if wants_all {
            let answer = self.read::<Value>(None, "applications", "account/can-i/applications/get/*%2F*").await;
            if answer.is_some_and(|answer| answer["value"] != "yes") {
                self.skip(None, "applications", "this token may not read all of them, so some may be left out");
            }
        }
        let home = settings.value["controllerNamespace"].as_str().filter(|name| !name.is_empty());
        Ok(Estate::new(home.unwrap_or("argocd").to_owned(), applications, servers))
    }

    /// Also of those that share an object with these, since either side may be the one that shows the difference.
    pub async fn evidence(&self, estate: &Estate, examined: &[&Application]) -> Evidence {
        let mut involved = BTreeMap::new();
        for &app in examined {
            let sharers = app.objects().flat_map(|object| estate.owners(app, &object.id));
            let parents = Some(estate.parents(&app.id())).filter(|parents| parents.len() > 1).unwrap_or_default();
            involved.extend(sharers.chain(parents).chain([app]).map(|app| (app.id(), app)));
        }
        let (total, done) = (involved.len(), Cell::new(0));
        let each = involved.into_iter().map(async |(id, app)| {
            let facts = Visit { collector: self, estate, app }.facts().await;
            done.set(done.get() + 1);
            if total >= PROGRESS_FROM && done.get() * 10 / total > (done.get() - 1) * 10 / total {
                (self.tell)(&format!("examined {} of {total} applications", done.get()));
            }
            (id, facts)
        });
        join_all(each).await.into_iter().collect()
    }

    async fn read<T: DeserializeOwned>(&self, label: Option<&str>, check: &'static str, path: &str) -> Option<T> {
        self.argocd.get(path).await.map(|reply| reply.value).map_err(|fault| self.skip(label, check, fault)).ok()
    }

    async fn list<T: DeserializeOwned>(&self, label: Option<&str>, check: &'static str, path: &str) -> Option<Vec<T>> {
        Some(self.read::<List<T>>(label, check, path).await?.items.unwrap_or_default())
    }
}

struct Visit<'a> {
    collector: &'a Collector<'a>,
    estate: &'a Estate,
    app: &'a Application,
}

impl Visit<'_> {
    fn label(&self) -> String {
        self.estate.label(&self.app.id())
    }

    async fn list<T: DeserializeOwned>(&self, part: &'static str) -> Option<Vec<T>> {
        let ObjectId { namespace, name, .. } = self.app.id();
        let path = format!("applications/{}/{part}?appNamespace={}", escaped(&name), escaped(&namespace));
        self.collector.list(Some(&self.label()), part, &path).await
    }

    async fn facts(&self) -> Facts {
        let (app, mut facts) = (self.app, Facts { now: self.collector.now(), ..Facts::default() });
        if app.status.sync.status.is_empty() {
            self.collector.skip(
                Some(&self.label()),
                "all",
                "Argo CD has not compared it yet; is its controller running?",
            );
            return facts;
        }
        if app.looks_empty() || !rules::suspect_workloads(self.estate, app).is_empty() {
            facts.rendered =
                self.list::<String>("manifests").await.map(|all| all.iter().map(|json| rendered(json)).collect());
        }
        let is_unreadable = app.render_error().is_some_and(|error| error.has("Failed to unmarshal"));
        if is_unreadable || facts.rendered.as_ref().is_some_and(Vec::is_empty) {
            for source in app.sources().into_iter().filter(|source| source.has("directory")) {
                if self.is_chart(&source).await {
                    facts.hidden_charts.push(source.field);
                }
            }
        }
        if app.failures().any(|(_, outcome)| outcome.message.has("is not permitted in project")) {
            let path = format!("projects/{}", escaped(&app.spec.project));
            let project = self.collector.read::<Value>(Some(&self.label()), "project", &path).await;
            facts.project = project.unwrap_or_default()["spec"].clone();
        }
        if app.status.sync.status != "Unknown" {
            self.compare(&mut facts).await;
        }
        facts
    }

    async fn is_chart(&self, source: &Source<'_>) -> bool {
        let query = [
            ("revision", source.text("targetRevision")),
            ("appName", &self.label()),
            ("appProject", &self.app.spec.project),
        ];
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let path = format!("repositories/{}/apps?{query}", escaped(source.text("repoURL")));
        let found = self.collector.list::<Value>(Some(&self.label()), "repository", &path).await.unwrap_or_default();
        found.iter().any(|folder| folder["type"] == "Helm" && folder["path"] == source.folder())
    }

    async fn compare(&self, facts: &mut Facts) {
        let (app, now) = (self.app, facts.now);
        let events = if Loop::may_be_healing(app, now) { self.list::<KubeEvent>("events").await } else { None };
        let heals = events.and_then(|events| Loop::of_heals(app, &events, now));
        let unlisted: Vec<_> = self.estate.children(app).filter(|child| self.estate.get(child).is_none()).collect();
        let has_drifted = app.objects().any(|object| object.status == "OutOfSync") && !app.status.history.is_empty();
        if heals.is_some() || has_drifted || !unlisted.is_empty() {
            let Some(compared) = self.compared().await else { return };
            facts.compared = compared;
        }
        facts.looping = match heals {
            Some(heals) => self.is_still_turning(&heals, facts).await.then_some(heals),
            None => Loop::of_full_syncs(app, now).filter(|found| now < found.due_by()),
        };
        let is_hidden = |object: &&Compared| match object.presence {
            Presence::Live { has_status, .. } => has_status || object.id.namespace == self.estate.home,
            Presence::Missing => false,
        };
        // In a loop, a child that is not listed has more likely just been deleted.
        let hidden = facts.compared.iter().filter(|object| unlisted.contains(&&object.id) && facts.looping.is_none());
        for child in hidden.filter(is_hidden) {
            self.collector.skip(
                Some(&self.estate.label(&child.id)),
                "all",
                "it exists, but this token may not read it",
            );
        }
    }

    async fn compared(&self) -> Option<Vec<Compared>> {
        let age = self.app.status.reconciled_at.map(|at| self.collector.now().duration_since(at));
        if age.is_none_or(|age| age > COMPARISON_LIFETIME) {
            let reason = "its last comparison is too old to read without causing a refresh; is the controller running?";
            self.collector.skip(Some(&self.label()), "managed-resources", reason);
            return None;
        }
        Some(self.list::<States>("managed-resources").await?.into_iter().map(Compared::of).collect())
    }

    /// Each sync takes a field back and erases its rival's name, so that shows only while the object differs.
    async fn is_still_turning(&self, found: &Loop, facts: &mut Facts) -> bool {
        let until = found.due_by().min(facts.now.checked_add(loops::WATCH).unwrap_or(facts.now));
        // Where another application lists the same object, the rival is known already.
        let is_shared = self.app.objects().any(|object| self.estate.owners(self.app, &object.id).len() > 1);
        let mut has_told = false;
        while !facts.compared.iter().any(Compared::differs) {
            if is_shared || self.collector.now() >= until {
                return self.collector.now() < found.due_by();
            }
            if !std::mem::replace(&mut has_told, true) {
                (self.collector.tell)(&format!("watching {} for its next turn", self.label()));
            }
            sleep(LOOK_EVERY).await;
            let Some(compared) = self.compared().await else { break };
            facts.compared = compared;
        }
        true
    }
}

fn rendered(json: &str) -> Rendered {
    let object: Value = serde_json::from_str(json).unwrap_or_default();
    let (text, metadata) = (|value: &Value| value.as_str().unwrap_or_default().to_owned(), &object["metadata"]);
    let group = text(&object["apiVersion"]).rsplit_once('/').map(|(group, _)| group.to_owned()).unwrap_or_default();
    let labels = &metadata["labels"];
    Rendered {
        id: ObjectId {
            group,
            kind: text(&object["kind"]),
            namespace: text(&metadata["namespace"]),
            name: text(&metadata["name"]),
        },
        configures_argocd: labels["app.kubernetes.io/part-of"] == "argocd"
            || labels["argocd.argoproj.io/secret-type"].is_string(),
    }
}
