//! The parts of Argo CD's messages that the tests use, in protobuf and JSON alike.

use std::collections::BTreeMap;

use bytes::{BufMut, Bytes};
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
    }
    Info {
        #[prost(string, tag = "1")] name: String,
        #[prost(string, tag = "2")] value: String,
    }
    Operation {
        #[prost(message, repeated, tag = "3")] info: Vec<Info>,
    }
    OperationState {
        #[prost(message, required, tag = "1")] operation: Operation,
        #[prost(string, tag = "2")] phase: String,
    }
    AppStatus {
        #[prost(message, optional, tag = "7")] operation_state: Option<OperationState>,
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
        #[prost(message, repeated, tag = "9")] infos: Vec<Info>,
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
        Self { metadata, spec: Spec { source, destination, project: "default".into() }, ..Self::default() }
    }

    pub fn version(&self) -> u64 {
        self.metadata.resource_version.parse().unwrap_or(0)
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
    pub const UNKNOWN: i64 = 2;
    pub const PERMISSION_DENIED: i64 = 7;
    pub const FAILED_PRECONDITION: i64 = 9;
    pub const UNAVAILABLE: i64 = 14;
    pub const UNAUTHENTICATED: i64 = 16;

    pub fn new(code: i64, message: impl std::fmt::Display) -> Self {
        Self { code, message: message.to_string() }
    }
}
