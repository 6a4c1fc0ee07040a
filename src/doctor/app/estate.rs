//! Every application and set that the token can see, and how they relate: who defines whom, and who lists what.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::model::{Application, ApplicationSet, Metadata, ObjectId};
use crate::base::{Fault, text};

pub const LOCAL_CLUSTER: &str = "https://kubernetes.default.svc";
const TRACKING_ANNOTATION: &str = "argocd.argoproj.io/tracking-id";
const TRACKING_LABEL: &str = "app.kubernetes.io/instance";

pub struct Estate {
    /// Argo CD's own namespace.
    pub home: String,
    applications: BTreeMap<ObjectId, Application>,
    sets: BTreeMap<ObjectId, ApplicationSet>,
    /// The applications of each set, also of one that the token cannot see.
    generated: BTreeMap<ObjectId, BTreeSet<ObjectId>>,
    /// Each cluster's address, by its name.
    servers: HashMap<String, String>,
    /// The applications that list each object, by their cluster.
    listers: HashMap<ObjectId, BTreeMap<String, Vec<ObjectId>>>,
}

/// One line of the tree.
pub struct Branch<'a> {
    pub depth: usize,
    pub id: ObjectId,
    /// Both are absent for a child that is in neither List.
    pub application: Option<&'a Application>,
    pub set: Option<&'a ApplicationSet>,
    /// It is further up in the tree too, with its children.
    pub is_repeat: bool,
}

/// Whether the object carries the tracking mark of the application with this label.
pub fn is_marked_by(object: &Metadata, label: &str) -> bool {
    let mark = object.annotations[TRACKING_ANNOTATION].as_str().and_then(|mark| mark.split(':').next());
    mark.or(object.labels[TRACKING_LABEL].as_str()) == Some(&label.replace('/', "_"))
}

impl Estate {
    pub fn new(
        home: String,
        applications: Vec<Application>,
        sets: Vec<ApplicationSet>,
        servers: HashMap<String, String>,
    ) -> Self {
        let applications: BTreeMap<_, _> = applications.into_iter().map(|app| (app.id(), app)).collect();
        let mut generated: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for (id, app) in &applications {
            if let Some(set) = app.set() {
                generated.entry(set).or_default().insert(id.clone());
            }
        }
        let estate = Self { home, applications, sets: BTreeMap::new(), generated, servers, listers: HashMap::new() };
        let mut listers: HashMap<_, BTreeMap<_, Vec<_>>> = HashMap::new();
        for (id, app) in &estate.applications {
            for resource in app.objects() {
                let by_cluster = listers.entry(resource.id.clone()).or_default();
                by_cluster.entry(estate.cluster(app).to_owned()).or_default().push(id.clone());
            }
        }
        Self { listers, ..estate }.with_sets(sets)
    }

    pub fn with_sets(mut self, sets: Vec<ApplicationSet>) -> Self {
        for set in sets {
            let id = set.id();
            let named =
                set.status.resources.iter().map(|it| ObjectId::of_argocd("Application", &id.namespace, &it.name));
            self.generated.entry(id.clone()).or_default().extend(named);
            self.sets.insert(id, set);
        }
        self
    }

    pub fn get(&self, id: &ObjectId) -> Option<&Application> {
        self.applications.get(id)
    }

    pub fn set(&self, id: &ObjectId) -> Option<&ApplicationSet> {
        self.sets.get(id)
    }

    pub fn applications(&self) -> impl Iterator<Item = &Application> {
        self.applications.values()
    }

    /// As the CLI spells it.
    pub fn label(&self, ObjectId { namespace, name, .. }: &ObjectId) -> String {
        if *namespace == self.home { name.clone() } else { format!("{namespace}/{name}") }
    }

    pub fn cluster<'a>(&'a self, app: &'a Application) -> &'a str {
        let destination = &app.spec.destination;
        let server = match self.servers.get(&destination.name) {
            _ if !destination.server.is_empty() => &destination.server,
            Some(server) => server,
            None if destination.name == "in-cluster" => LOCAL_CLUSTER,
            None => &destination.name,
        };
        server.trim_end_matches('/')
    }

    /// The applications that render this object on the same cluster as `app` does.
    pub fn owners<'a>(&'a self, app: &'a Application, object: &ObjectId) -> Vec<&'a Application> {
        let listers = self.listers.get(object).and_then(|by_cluster| by_cluster.get(self.cluster(app)));
        listers.into_iter().flatten().filter_map(|id| self.get(id)).collect()
    }

    pub fn parents(&self, child: &ObjectId) -> Vec<&Application> {
        let listers = self.listers.get(child).into_iter().flat_map(BTreeMap::values).flatten();
        listers.filter_map(|id| self.get(id)).filter(|parent| self.is_child(parent, child)).collect()
    }

    pub fn children<'a>(&'a self, parent: &'a Application) -> impl Iterator<Item = &'a ObjectId> {
        let listed = parent.status.resources.iter().map(|resource| &resource.id);
        listed.filter(move |id| id.is_application() && self.is_child(parent, id))
    }

    /// What stands under an application or a set in the tree.
    pub fn below<'a>(&'a self, id: &ObjectId) -> Vec<&'a ObjectId> {
        let Some(parent) = self.get(id) else { return self.generated.get(id).into_iter().flatten().collect() };
        let listed = parent.status.resources.iter().map(|resource| &resource.id);
        listed.filter(|id| (id.is_application() || id.is_set()) && self.is_child(parent, id)).collect()
    }

    /// An Application on another cluster belongs to that cluster's Argo CD, unless its mark shows that the address
    /// is only another name for ours.
    pub fn is_child(&self, parent: &Application, id: &ObjectId) -> bool {
        let is_marked = |child| is_marked_by(child, &self.label(&parent.id()));
        let child = self.get(id).map(|app| &app.metadata).or(self.set(id).map(|set| &set.metadata));
        self.cluster(parent) == LOCAL_CLUSTER || child.is_some_and(is_marked)
    }

    /// The application and the set of that name; or, if the Lists lack it, those that define it, since they can say
    /// why.
    pub fn named(&self, given: &str) -> Result<Vec<ObjectId>, Fault> {
        let (namespace, name) =
            given.split_once('/').map_or((None, given), |(namespace, name)| (Some(namespace), name));
        let fits = |id: &ObjectId| {
            (id.is_application() || id.is_set()) && id.name == name && namespace.is_none_or(|it| it == id.namespace)
        };
        let known = || self.applications.keys().chain(self.generated.keys());
        let mut found: Vec<_> = known().filter(|id| fits(id)).cloned().collect();
        if found.iter().any(|id| id.namespace == self.home) {
            found.retain(|id| id.namespace == self.home);
        }
        let labels: BTreeSet<_> = found.iter().map(|id| self.label(id)).collect();
        if labels.len() > 1 {
            let cause = format!("{} applications are called {name}", labels.len());
            return Err(Fault::config(cause, format!("choose one: {}", Vec::from_iter(labels).join(", "))));
        }
        if found.is_empty() {
            let definers = self.applications().filter(|app| app.objects().any(|object| fits(&object.id)));
            found.extend(definers.map(Application::id));
        }
        if !found.is_empty() {
            return Ok(found);
        }
        let labels: Vec<_> = known().map(|id| self.label(id)).collect();
        let remedy = match text::nearest(given, labels.iter().map(String::as_str), 5).as_slice() {
            [] => "it sees none at all, so check its permissions".to_owned(),
            near => format!("the nearest are: {}", near.join(", ")),
        };
        Err(Fault::config(format!("this token sees no application called {given}"), remedy))
    }

    /// Those with no parent but themselves come first. The rest follow, for the cycles that none of those leads to.
    pub fn roots(&self) -> Vec<ObjectId> {
        let mut all: Vec<_> = self.applications.keys().chain(self.generated.keys()).cloned().collect();
        all.sort_by_cached_key(|id| {
            self.parents(id).iter().any(|parent| parent.id() != *id)
                || self.get(id).is_some_and(|it| it.set().is_some())
        });
        all
    }

    pub fn tree(&self, roots: &[ObjectId]) -> Vec<Branch<'_>> {
        let (mut tree, mut seen) = (Vec::new(), HashSet::new());
        let mut unvisited: Vec<_> = roots.iter().rev().map(|root| (0, root)).collect();
        while let Some((depth, id)) = unvisited.pop() {
            let is_repeat = !seen.insert(id);
            if !is_repeat {
                unvisited.extend(self.below(id).into_iter().rev().map(|child| (depth + 1, child)));
            }
            if depth > 0 || !is_repeat {
                tree.push(Branch { depth, id: id.clone(), application: self.get(id), set: self.set(id), is_repeat });
            }
        }
        tree
    }

    pub fn members<'a>(tree: &[Branch<'a>]) -> Vec<&'a Application> {
        tree.iter().filter(|branch| !branch.is_repeat).filter_map(|branch| branch.application).collect()
    }
}
