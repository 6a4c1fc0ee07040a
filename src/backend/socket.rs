//! What the HTTP/1.1 and HTTP/2 connections need from whatever carries them.

use futures_util::future::BoxFuture;
use http::Version;

use crate::{
    base::{BoxIo, Fault},
    net::meter::Network,
};

pub trait Socket: Send + Sync {
    /// Offered both versions, argocd-server picks HTTP/1.1, so each connection offers only its own.
    fn connect(&self, version: Version) -> BoxFuture<'_, Result<BoxIo, Fault>>;

    fn uses_tls(&self) -> bool;

    /// The fault behind an error on one of its connections.
    fn fault(&self, error: &(dyn std::error::Error + 'static)) -> Fault;

    /// Returns when all of its connections are to be closed. Cancel safe.
    fn failed(&self) -> BoxFuture<'_, Fault>;

    fn network(&self) -> &Network;
}
