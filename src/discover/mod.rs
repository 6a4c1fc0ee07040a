//! The pinned cluster and identity, and the ready pods behind a Service.

mod api;
mod api_connections;
mod connect;
mod credentials;
mod identity;
mod kube_pod;
pub mod kubeconfig;
mod plugin;
pub mod pods;
pub mod resources;
pub mod service;

pub use api::{Access, Cluster};
pub use pods::{Found, Pod};
