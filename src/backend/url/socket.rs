//! One link's connections to the gateway. Each resolves the name anew.

use futures_util::future::BoxFuture;
use http::Version;
use tokio::sync::SetOnce;

use super::Route;
use crate::{
    backend::http::Socket,
    base::{BoxIo, Fault, Kind, fault::root_cause},
    net::meter::Network,
};

pub struct GatewaySocket {
    pub route: Route,
    pub url: String,
    pub failure: SetOnce<Fault>,
}

pub fn gateway_fault(cause: impl std::fmt::Display) -> Fault {
    Fault::new(Kind::Gateway, cause, "argotether keeps trying; if this lasts, check the gateway and argocd-server")
}

impl Socket for GatewaySocket {
    fn connect(&self, version: Version) -> BoxFuture<'_, Result<BoxIo, Fault>> {
        Box::pin(async move {
            let Route { dialer, certificate } = &self.route;
            let is_h2 = version == Version::HTTP_2;
            let offer = [if is_h2 { "h2" } else { "http/1.1" }];
            let connected = dialer.connect_offering(certificate.as_ref(), &offer).await?;
            if is_h2 && self.uses_tls() && !connected.is_h2 {
                let cause = format!("{} does not offer HTTP/2", self.url);
                return Err(Fault::new(Kind::Unreachable, cause, "argotether uses gRPC-web in its place"));
            }
            Ok(connected.io)
        })
    }

    fn uses_tls(&self) -> bool {
        self.url.starts_with("https:")
    }

    fn fault(&self, error: &(dyn std::error::Error + 'static)) -> Fault {
        let of_tls = || Some(self.route.dialer.fault(error)).filter(|fault| fault.kind == Kind::Tls);
        let broke = || gateway_fault(format!("the connection to {} broke: {}", self.url, root_cause(error)));
        self.failure.get().or(error.downcast_ref()).cloned().or_else(of_tls).unwrap_or_else(broke)
    }

    fn failure(&self) -> &SetOnce<Fault> {
        &self.failure
    }

    fn network(&self) -> &Network {
        &self.route.dialer.network
    }
}
