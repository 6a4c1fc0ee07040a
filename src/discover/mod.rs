//! The pinned cluster and identity, and the ready pods behind a Service.

mod api;
mod connect;
mod credentials;
mod identity;
pub mod kubeconfig;
mod plugin;
pub mod pods;
pub mod resources;
pub mod service;
mod wire;

pub use api::{Access, Cluster};
pub use pods::{Found, Pod};
