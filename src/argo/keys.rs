//! The fields that we read or write, from Argo CD's `.proto` files. Their numbers are the same in 2.12 and 3.x.

use super::{Doc, Key};

// Any Kubernetes object, and any list of them.
pub const METADATA: Key = Key(1, "metadata");
pub const SPEC: Key = Key(2, "spec");
pub const ITEMS: Key = Key(2, "items");
/// A field of a request for logs.
pub const FOLLOW: Key = Key(8, "follow");
pub const LIST_VERSION: Key = Key(2, "resourceVersion");

pub mod meta {
    use super::Key;
    pub const NAME: Key = Key(1, "name");
    pub const NAMESPACE: Key = Key(3, "namespace");
    pub const UID: Key = Key(5, "uid");
    pub const VERSION: Key = Key(6, "resourceVersion");
    pub const CREATED_AT: Key = Key(8, "creationTimestamp");
    pub const DELETED_AT: Key = Key(9, "deletionTimestamp");
    pub const LABELS: Key = Key(11, "labels");
    pub const ANNOTATIONS: Key = Key(12, "annotations");
    pub const FINALIZERS: Key = Key(14, "finalizers");
}

pub mod app {
    use super::Key;
    pub const STATUS: Key = Key(3, "status");
    pub const PROJECT: Key = Key(3, "project");
    pub const OPERATION: Key = Key(4, "operation");
    /// A field of the status.
    pub const RESOURCES: Key = Key(1, "resources");
    /// A field of each resource in the status.
    pub const HEALTH: Key = Key(7, "health");
}

/// `ApplicationQuery`, for Get, List and Watch. The name is field 1 of nearly every other request too.
pub mod query {
    use super::Key;
    pub const NAME: Key = Key(1, "name");
    pub const PROJECTS: Key = Key(3, "projects");
    pub const VERSION: Key = Key(4, "resourceVersion");
    pub const SELECTOR: Key = Key(5, "selector");
    pub const NAMESPACE: Key = Key(7, "appNamespace");
    pub const PROJECT: Key = Key(8, "project");
}

/// The version of an object, as a number. Kubernetes calls it opaque, but Argo CD compares them this way too.
pub fn version(object: &Doc) -> u64 {
    object.at(&[METADATA]).text(meta::VERSION).parse().unwrap_or(0)
}

pub fn list_version(list: &Doc) -> u64 {
    list.at(&[METADATA]).text(LIST_VERSION).parse().unwrap_or(0)
}
