//! The parts of Argo CD's messages that the tests use, in protobuf and JSON alike.

use std::collections::BTreeMap;

use bytes::{BufMut, Bytes};
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub trait Message: prost::Message + Default + Clone + Serialize + DeserializeOwned + Send + 'static {}
impl<T: prost::Message + Default + Clone + Serialize + DeserializeOwned + Send + 'static> Message for T {}

macro_rules! messages {
    ($($name:ident { $($(#[$rule:meta])* $field:ident: $kind:ty,)* })*) => {$(
        #[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($(#[$rule])* pub $field: $kind,)* }
    )*};
}

messages! {
    Nothing {}
    Text {
        #[prost(string, tag = "1")] #[serde(alias = "Version", alias = "token")] value: String,
    }
    Metadata {
        #[prost(string, tag = "1")] name: String,
        #[prost(string, tag = "3")] namespace: String,
        #[prost(string, tag = "5")] uid: String,
        #[prost(string, tag = "6")] resource_version: String,
        #[prost(btree_map = "string, string", tag = "11")] labels: BTreeMap<String, String>,
    }
    Source {
        #[prost(string, tag = "1")] #[serde(rename = "repoURL")] repo_url: String,
        #[prost(string, tag = "2")] path: String,
    }
    Destination {
        #[prost(string, tag = "1")] server: String,
        #[prost(string, tag = "2")] namespace: String,
    }
    Spec {
        #[prost(message, required, tag = "1")] source: Source,
        #[prost(message, required, tag = "2")] destination: Destination,
        #[prost(string, tag = "3")] project: String,
        #[prost(int64, optional, tag = "7")] #[serde(skip_serializing_if = "Option::is_none")] revision_history_limit: Option<i64>,
    }
    Info {
        #[prost(string, tag = "1")] name: String,
        #[prost(string, tag = "2")] value: String,
    }
    Strategy {
        #[prost(message, optional, tag = "1")] apply: Option<Nothing>,
    }
    SyncOperation {
        #[prost(string, tag = "1")] revision: String,
        #[prost(message, optional, tag = "4")] sync_strategy: Option<Strategy>,
    }
    Initiator {
        #[prost(string, tag = "1")] username: String,
        #[prost(bool, tag = "2")] automated: bool,
    }
    Operation {
        #[prost(message, optional, tag = "1")] sync: Option<SyncOperation>,
        #[prost(message, required, tag = "2")] initiated_by: Initiator,
        #[prost(message, repeated, tag = "3")] info: Vec<Info>,
    }
    OperationState {
        #[prost(message, required, tag = "1")] operation: Operation,
        #[prost(string, tag = "2")] phase: String,
        #[prost(string, tag = "3")] message: String,
        #[prost(message, optional, tag = "6")] started_at: Option<Time>,
        #[prost(message, optional, tag = "7")] finished_at: Option<Time>,
    }
    Verdict {
        #[prost(string, tag = "1")] status: String,
    }
    Resource {
        #[prost(string, tag = "5")] name: String,
        #[prost(string, tag = "6")] status: String,
        #[prost(message, optional, tag = "7")] #[serde(skip_serializing_if = "Option::is_none")] health: Option<Verdict>,
    }
    AppStatus {
        #[prost(message, repeated, tag = "1")] resources: Vec<Resource>,
        #[prost(message, required, tag = "2")] sync: Verdict,
        #[prost(message, required, tag = "3")] health: Verdict,
        #[prost(message, optional, tag = "6")] reconciled_at: Option<Time>,
        #[prost(message, optional, tag = "7")] operation_state: Option<OperationState>,
    }
    Versioning {
        #[prost(string, tag = "6")] resource_version: String,
    }
    Completion {
        #[prost(message, required, tag = "2")] involved_object: Versioning,
        #[prost(string, tag = "3")] reason: String,
        #[prost(string, tag = "9")] #[serde(rename = "type")] kind: String,
    }
    Completions {
        #[prost(message, repeated, tag = "2")] items: Vec<Completion>,
    }
    App {
        #[prost(message, required, tag = "1")] metadata: Metadata,
        #[prost(message, required, tag = "2")] spec: Spec,
        #[prost(message, required, tag = "3")] status: AppStatus,
        #[prost(message, optional, tag = "4")] operation: Option<Operation>,
    }
    ListMetadata {
        #[prost(string, tag = "2")] resource_version: String,
    }
    AppList {
        #[prost(message, required, tag = "1")] metadata: ListMetadata,
        #[prost(message, repeated, tag = "2")] #[serde(deserialize_with = "null_as_empty")] items: Vec<App>,
    }
    Named {
        #[prost(message, required, tag = "1")] metadata: Metadata,
    }
    Event {
        #[prost(string, tag = "1")] #[serde(rename = "type")] kind: String,
        #[prost(message, required, tag = "2")] application: App,
    }
    SetEvent {
        #[prost(string, tag = "1")] #[serde(rename = "type")] kind: String,
        #[prost(message, required, tag = "2")] application_set: Named,
    }
    Query {
        #[prost(string, optional, tag = "1")] name: Option<String>,
        #[prost(string, optional, tag = "4")] resource_version: Option<String>,
    }
    ReadQuery {
        #[prost(string, optional, tag = "1")] name: Option<String>,
        #[prost(string, optional, tag = "2")] refresh: Option<String>,
        #[prost(string, optional, tag = "4")] resource_version: Option<String>,
        #[prost(string, repeated, tag = "8")] project: Vec<String>,
    }
    UpdateSpec {
        #[prost(string, tag = "1")] name: String,
        #[prost(message, required, tag = "2")] spec: Spec,
    }
    RollbackRequest {
        #[prost(string, tag = "1")] name: String,
        #[prost(int64, required, tag = "2")] id: i64,
    }
    Login {
        #[prost(string, tag = "2")] password: String,
    }
    Create {
        #[prost(message, required, tag = "1")] application: App,
    }
    UserInfo {
        #[prost(bool, tag = "1")] logged_in: bool,
        #[prost(string, tag = "2")] username: String,
    }
    LogQuery {
        #[prost(string, tag = "1")] name: String,
        #[prost(int64, tag = "7")] tail_lines: i64,
        #[prost(bool, tag = "8")] follow: bool,
    }
    LogEntry {
        #[prost(string, tag = "1")] content: String,
    }
    Reference {
        #[prost(string, tag = "6")] uid: String,
    }
    Node {
        #[prost(message, required, tag = "1")] #[serde(flatten)] reference: Reference,
    }
    Tree {
        #[prost(message, repeated, tag = "1")] nodes: Vec<Node>,
    }
    SyncRequest {
        #[prost(string, tag = "1")] name: String,
        #[prost(string, optional, tag = "2")] revision: Option<String>,
        #[prost(message, repeated, tag = "9")] infos: Vec<Info>,
    }
}

/// Kubernetes keeps whole seconds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message, Serialize, Deserialize)]
#[serde(from = "Timestamp", into = "Timestamp")]
pub struct Time {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
}

impl Time {
    pub fn now() -> Self {
        crate::clock::now().into()
    }
}

impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        Self { seconds: time.as_second() }
    }
}

impl From<Time> for Timestamp {
    fn from(time: Time) -> Self {
        Self::from_second(time.seconds).unwrap()
    }
}

fn null_as_empty<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Vec<App>, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

impl App {
    pub fn new(name: &str, repository: &str) -> Self {
        let source = Source { repo_url: repository.into(), path: "quick".into() };
        let destination = Destination { server: "https://kubernetes.default.svc".into(), namespace: "default".into() };
        let metadata = Metadata { name: name.into(), ..Metadata::default() };
        Self {
            metadata,
            spec: Spec { source, destination, project: "default".into(), ..Spec::default() },
            ..Self::default()
        }
    }

    pub fn version(&self) -> u64 {
        self.metadata.resource_version.parse().unwrap_or(0)
    }

    /// That of the last operation, or empty.
    pub fn phase(&self) -> &str {
        self.status.operation_state.as_ref().map_or("", |state| &state.phase)
    }

    /// As the CLI judges it: an operation is over once the application has been compared after it.
    pub fn is_at_rest(&self) -> bool {
        let is_over =
            |state: &OperationState| state.finished_at.is_some() && self.status.reconciled_at >= state.finished_at;
        self.operation.is_none() && self.status.operation_state.as_ref().is_none_or(is_over)
    }
}

impl Operation {
    pub fn by(username: &str) -> Self {
        let initiated_by = Initiator { username: username.into(), automated: false };
        Self { sync: Some(SyncOperation::default()), initiated_by, info: Vec::new() }
    }

    /// With the strategy that skips hooks, as a rollback has.
    pub fn applying(mut self) -> Self {
        self.sync.get_or_insert_default().sync_strategy = Some(Strategy { apply: Some(Nothing {}) });
        self
    }

    /// What a test put in `infos`, to show whose operation is whose.
    pub fn note(&self) -> Option<&str> {
        self.info.iter().find(|info| info.name == "note").map(|info| info.value.as_str())
    }
}

impl Info {
    pub fn note(value: &str) -> Vec<Self> {
        vec![Self { name: "note".into(), value: value.into() }]
    }
}

impl OperationState {
    pub fn has_ended(&self) -> bool {
        ["Succeeded", "Failed", "Error"].contains(&self.phase.as_str())
    }

    pub fn has_succeeded(&self) -> bool {
        self.phase == "Succeeded"
    }
}

impl Tree {
    pub fn has_live_nodes(&self) -> bool {
        self.nodes.iter().any(|node| !node.reference.uid.is_empty())
    }
}

impl Query {
    pub fn named(name: &str) -> Self {
        Self { name: Some(name.into()), resource_version: None }
    }
}

pub fn frame(flag: u8, payload: &[u8]) -> Bytes {
    let mut frame = vec![flag];
    frame.put_uint(payload.len() as u64, 4);
    frame.put_slice(payload);
    frame.into()
}

/// A failed call: its gRPC code, or -1 where the connection itself failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub code: i64,
    pub message: String,
}

impl Failure {
    pub const CANCELLED: i64 = 1;
    pub const UNKNOWN: i64 = 2;
    pub const DEADLINE_EXCEEDED: i64 = 4;
    pub const NOT_FOUND: i64 = 5;
    pub const PERMISSION_DENIED: i64 = 7;
    pub const FAILED_PRECONDITION: i64 = 9;
    pub const UNAVAILABLE: i64 = 14;
    pub const UNAUTHENTICATED: i64 = 16;

    pub fn new(code: i64, message: impl std::fmt::Display) -> Self {
        Self { code, message: message.to_string() }
    }
}
