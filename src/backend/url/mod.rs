//! An Argo CD that is behind a URL: an Ingress, a load balancer or an authenticating proxy.
//!
//! Whatever answers at the URL is called the gateway here, even if it is argocd-server itself.

mod channel;
mod gateway;
mod header_source;
mod link;
mod negotiate;
mod origin;
mod probes;
mod rewrite;
mod socket;
mod web;

pub use self::{
    gateway::{Gateway, Route, UrlDriver, site},
    link::GatewayLink,
};
