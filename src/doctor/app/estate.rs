//! Every application that the token can see, and how they relate: who defines whom, and who lists what.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::model::{Application, ObjectId};
use crate::base::{Fault, text};

pub const LOCAL_CLUSTER: &str = "https://kubernetes.default.svc";
const TRACKING_ANNOTATION: &str = "argocd.argoproj.io/tracking-id";
const TRACKING_LABEL: &str = "app.kubernetes.io/instance";

pub struct Estate {
    /// Argo CD's own namespace.
    pub home: String,
    applications: BTreeMap<ObjectId, Application>,
    /// Each cluster's address, by its name.
    servers: HashMap<String, String>,
    /// The applications that list each object, on whichever cluster.
    listers: HashMap<ObjectId, Vec<ObjectId>>,
}

/// One line of the tree.
pub struct Branch<'a> {
    pub depth: usize,
    pub id: ObjectId,
    /// Absent for a child that is not in the List.
    pub application: Option<&'a Application>,
    /// It is further up in the tree too, with its children.
    pub is_repeat: bool,
}

impl Estate {
    pub fn new(home: String, applications: Vec<Application>, servers: HashMap<String, String>) -> Self {
        let applications: BTreeMap<_, _> = applications.into_iter().map(|app| (app.id(), app)).collect();
        let mut listers: HashMap<_, Vec<_>> = HashMap::new();
        for (id, app) in &applications {
            for resource in app.objects() {
                listers.entry(resource.id.clone()).or_default().push(id.clone());
            }
        }
        Self { home, applications, servers, listers }
    }

    pub fn get(&self, id: &ObjectId) -> Option<&Application> {
        self.applications.get(id)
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
        self.listing(object).filter(|other| self.cluster(other) == self.cluster(app)).collect()
    }

    fn listing(&self, object: &ObjectId) -> impl Iterator<Item = &Application> {
        self.listers.get(object).into_iter().flatten().filter_map(|id| self.get(id))
    }

    pub fn parents(&self, child: &ObjectId) -> Vec<&Application> {
        self.listing(child).filter(|parent| self.is_child(parent, child)).collect()
    }

    pub fn children<'a>(&'a self, parent: &'a Application) -> impl Iterator<Item = &'a ObjectId> {
        let listed = parent.status.resources.iter().map(|resource| &resource.id);
        listed.filter(move |id| id.is_application() && self.is_child(parent, id))
    }

    /// An Application on another cluster belongs to that cluster's Argo CD, unless its mark shows that the address
    /// is only another name for ours.
    fn is_child(&self, parent: &Application, id: &ObjectId) -> bool {
        let is_marked = |child: &Application| {
            let mark = child.metadata.annotations[TRACKING_ANNOTATION].as_str().and_then(|mark| mark.split(':').next());
            let mark = mark.or(child.metadata.labels[TRACKING_LABEL].as_str());
            mark == Some(&self.label(&parent.id()).replace('/', "_"))
        };
        self.cluster(parent) == LOCAL_CLUSTER || self.get(id).is_some_and(is_marked)
    }

    /// The application of that name; or, if the List lacks it, those that define it, since they can say why.
    pub fn named(&self, given: &str) -> Result<Vec<&Application>, Fault> {
        let (namespace, name) =
            given.split_once('/').map_or((None, given), |(namespace, name)| (Some(namespace), name));
        let fits =
            |id: &ObjectId| id.is_application() && id.name == name && namespace.is_none_or(|it| it == id.namespace);
        let mut found: Vec<_> = self.applications.iter().filter(|(id, _)| fits(id)).map(|(_, app)| app).collect();
        if let Some(at_home) = found.iter().find(|app| app.metadata.namespace == self.home) {
            return Ok(vec![at_home]);
        }
        if found.len() > 1 {
            let labels: Vec<_> = found.iter().map(|app| self.label(&app.id())).collect();
            let cause = format!("{} applications are called {name}", found.len());
            return Err(Fault::config(cause, format!("choose one: {}", labels.join(", "))));
        }
        if found.is_empty() {
            found.extend(self.applications.values().filter(|app| app.objects().any(|object| fits(&object.id))));
        }
        if !found.is_empty() {
            return Ok(found);
        }
        let labels: Vec<_> = self.applications.keys().map(|id| self.label(id)).collect();
        let remedy = match text::nearest(given, labels.iter().map(String::as_str), 5).as_slice() {
            [] => "it sees none at all, so check its permissions".to_owned(),
            near => format!("the nearest are: {}", near.join(", ")),
        };
        Err(Fault::config(format!("this token sees no application called {given}"), remedy))
    }

    /// Those with no parent but themselves come first. The rest follow, for the cycles that none of those leads to.
    pub fn roots(&self) -> Vec<&Application> {
        let mut all: Vec<_> = self.applications.values().collect();
        all.sort_by_cached_key(|app| self.parents(&app.id()).iter().any(|parent| parent.id() != app.id()));
        all
    }

    pub fn tree<'a>(&'a self, roots: &[&'a Application]) -> Vec<Branch<'a>> {
        let (mut tree, mut seen) = (Vec::new(), HashSet::new());
        let mut unvisited: Vec<_> = roots.iter().rev().map(|root| (0, root.id())).collect();
        while let Some((depth, id)) = unvisited.pop() {
            let (application, is_repeat) = (self.get(&id), !seen.insert(id.clone()));
            if let Some(parent) = application.filter(|_| !is_repeat) {
                let children: Vec<_> = self.children(parent).map(|child| (depth + 1, child.clone())).collect();
                unvisited.extend(children.into_iter().rev());
            }
            if depth > 0 || !is_repeat {
                tree.push(Branch { depth, id, application, is_repeat });
            }
        }
        tree
    }

    pub fn members<'a>(tree: &[Branch<'a>]) -> Vec<&'a Application> {
        tree.iter().filter(|branch| !branch.is_repeat).filter_map(|branch| branch.application).collect()
    }
}
