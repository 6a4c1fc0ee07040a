//! Keeps one working link to one argocd-server pod.

mod connector;
mod lane;
pub(super) mod link;
mod pod_selector;
mod pod_socket;
mod supervisor;

use self::link::Link;
pub use self::{connector::Connector, supervisor::supervise};
