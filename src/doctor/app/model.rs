//! The parts of an Application that the rules read.

use std::fmt;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[serde(default)]
pub struct ObjectId {
    pub group: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Application {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: AppStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub creation_timestamp: Option<Timestamp>,
    pub annotations: Value,
    pub labels: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub project: String,
    pub source: Value,
    pub sources: Vec<Value>,
    pub destination: Destination,
    pub sync_policy: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Destination {
    pub server: String,
    pub name: String,
    pub namespace: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AppStatus {
    pub resources: Vec<AppResource>,
    pub conditions: Vec<Condition>,
    pub sync: SyncStatus,
    pub health: Health,
    pub history: Vec<Deployment>,
    pub operation_state: LastOperation,
    pub reconciled_at: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AppResource {
    #[serde(flatten)]
    pub id: ObjectId,
    pub status: String,
    pub hook: bool,
    pub requires_pruning: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub message: Message,
}

/// Argo CD's own words. They may quote a secret, so they can be searched, but neither printed nor logged.
#[derive(Default, Deserialize)]
pub struct Message(String);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SyncStatus {
    pub status: String,
    #[serde(flatten)]
    pub at: Revisions,
    pub compared_to: SourceFields,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Revisions {
    revision: String,
    revisions: Vec<String>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct SourceFields {
    source: Value,
    sources: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Health {
    pub status: String,
}

/// A full sync that succeeded.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Deployment {
    #[serde(flatten)]
    pub at: Revisions,
    #[serde(flatten)]
    pub of: SourceFields,
    pub deployed_at: Option<Timestamp>,
    pub initiated_by: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LastOperation {
    pub phase: String,
    #[serde(rename = "operation")]
    pub request: Value,
    pub started_at: Option<Timestamp>,
    pub sync_result: SyncResult,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SyncResult {
    #[serde(flatten)]
    pub at: Revisions,
    pub resources: Vec<ResourceResult>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourceResult {
    #[serde(flatten)]
    pub id: ObjectId,
    pub status: String,
    pub message: Message,
    pub hook_type: String,
    pub hook_phase: String,
}

/// One of an application's sources, and where in its spec that is.
pub struct Source<'a> {
    pub field: String,
    pub value: &'a Value,
}

impl ObjectId {
    pub fn is_application(&self) -> bool {
        self.group == "argoproj.io" && self.kind == "Application"
    }

    /// A result gives even a cluster-wide object the destination's namespace, and a manifest may have none.
    pub fn matches(&self, other: &Self) -> bool {
        (&self.group, &self.kind, &self.name) == (&other.group, &other.kind, &other.name)
            && (self.namespace == other.namespace || self.namespace.is_empty() || other.namespace.is_empty())
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.namespace.as_str(), self.name.as_str()) {
            (_, "") => write!(out, "a nameless {}", self.kind),
            ("", name) => write!(out, "{} {name}", self.kind),
            (namespace, name) => write!(out, "{} {namespace}/{name}", self.kind),
        }
    }
}

impl Message {
    pub fn has(&self, fragment: &str) -> bool {
        self.0.contains(fragment)
    }

    pub fn ends_with(&self, fragment: &str) -> bool {
        self.0.ends_with(fragment)
    }

    /// What stands between two fragments, if that could be a file's name or a number and nothing more.
    pub fn name_between(&self, before: &str, after: &str) -> Option<&str> {
        let name = self.0.split_once(before)?.1.split_once(after)?.0;
        let is_plain = name.len() <= 128 && name.chars().all(|c| c.is_alphanumeric() || "-_./+".contains(c));
        is_plain.then_some(name)
    }
}

impl SourceFields {
    /// Argo CD writes an empty `source` beside `sources`, or leaves it out.
    pub fn as_spec(&self) -> Value {
        let (key, value) = if self.sources.is_empty() {
            ("source", self.source.clone())
        } else {
            ("sources", self.sources.clone().into())
        };
        serde_json::json!({ "spec": { key: value } })
    }
}

impl Source<'_> {
    pub fn text(&self, key: &str) -> &str {
        self.value[key].as_str().unwrap_or_default()
    }

    pub fn has(&self, block: &str) -> bool {
        self.value[block].is_object()
    }

    pub fn folder(&self) -> &str {
        match self.text("path").trim_start_matches("./").trim_matches('/') {
            "" => ".",
            path => path,
        }
    }

    pub fn recurses(&self) -> bool {
        self.value["directory"]["recurse"] == true
    }

    /// Without any user and password in it.
    pub fn repository(&self) -> String {
        without_login(self.text("repoURL"))
    }
}

pub fn without_login(url: &str) -> String {
    match url.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?))) {
        Some((scheme, (login, place))) if login != "git" => format!("{scheme}://***@{place}"),
        _ => url.to_owned(),
    }
}

impl Application {
    pub fn id(&self) -> ObjectId {
        let Metadata { namespace, name, .. } = &self.metadata;
        ObjectId {
            group: "argoproj.io".into(),
            kind: "Application".into(),
            namespace: namespace.clone(),
            name: name.clone(),
        }
    }

    pub fn sources(&self) -> Vec<Source<'_>> {
        let several = self.spec.sources.iter().enumerate();
        let several = several.map(|(place, value)| Source { field: format!("spec.sources[{place}]"), value });
        let only = (self.spec.sources.is_empty() && self.spec.source.is_object())
            .then(|| Source { field: "spec.source".into(), value: &self.spec.source });
        several.chain(only).collect()
    }

    /// The objects that its sources render, hooks aside.
    pub fn objects(&self) -> impl Iterator<Item = &AppResource> {
        self.status.resources.iter().filter(|resource| !resource.hook && !resource.requires_pruning)
    }

    pub fn condition(&self, fragment: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.message.has(fragment))
    }

    pub fn errors(&self) -> impl Iterator<Item = &Condition> {
        self.status.conditions.iter().filter(|condition| condition.kind.ends_with("Error"))
    }

    pub fn render_error(&self) -> Option<&Message> {
        let found = self.condition("failed to generate manifest");
        found.filter(|condition| condition.kind == "ComparisonError").map(|condition| &condition.message)
    }

    /// The source that failed to render.
    pub fn failing_source(&self) -> Option<Source<'_>> {
        let number = self.render_error()?.name_between("for source ", " of").and_then(|number| number.parse().ok());
        self.sources().into_iter().nth(number.unwrap_or(1_usize).saturating_sub(1))
    }

    /// Whether it deploys nothing, though nobody has said that it may.
    pub fn looks_empty(&self) -> bool {
        let is_bare = self.status.sync.status == "Synced" && self.status.resources.is_empty();
        (is_bare || self.condition("auto-sync will wipe out all resources").is_some())
            && self.spec.sync_policy["automated"]["allowEmpty"] != true
    }

    /// Whether its last full sync was of the very revision and sources that it is compared with now.
    pub fn has_synced_as_it_is(&self) -> bool {
        let SyncStatus { at, compared_to, .. } = &self.status.sync;
        let is_from_elsewhere = self.status.operation_state.request["sync"]["manifests"].is_array();
        self.status.history.last().is_some_and(|last| last.at == *at && last.of.as_spec() == compared_to.as_spec())
            && !is_from_elsewhere
    }

    /// What its last sync could not apply, and has not been mended since. A failing automated sync stays `Running`
    /// through its retries, so the phase says nothing.
    pub fn failures(&self) -> impl Iterator<Item = (&ObjectId, &ResourceResult)> {
        let result = &self.status.operation_state.sync_result;
        let failed = result.resources.iter().filter(|outcome| {
            outcome.status == "SyncFailed" || (!outcome.hook_type.is_empty() && outcome.hook_phase == "Failed")
        });
        failed.filter_map(move |outcome| {
            let is_current = result.at == self.status.sync.at || self.status.operation_state.phase == "Running";
            let listed = self.status.resources.iter().find(|resource| resource.id.matches(&outcome.id));
            let id = match listed {
                _ if !outcome.hook_type.is_empty() => Some(&outcome.id),
                listed => listed.filter(|resource| resource.status != "Synced").map(|resource| &resource.id),
            };
            id.filter(|_| is_current).map(|id| (id, outcome))
        })
    }
}
