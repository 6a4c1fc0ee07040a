//! The way to the API server, as a kubeconfig describes it.

use super::Pinned;
use crate::{
    base::{Fault, Kind},
    net::{
        connect::{ApiDialer, PeerRole, TrustSettings, proxy::Proxy},
        tls,
    },
};

const API_SERVER: PeerRole = PeerRole {
    stranger: Kind::WrongCluster,
    if_untrusted: "check server, certificate-authority and tls-server-name in the kubeconfig; \
                   if the cluster was made anew, update them and restart argotether",
    if_proxy_is_untrusted: "check its name, and add its authority to the cluster's certificate-authority",
    if_client_is_refused: "check the user's client-certificate and that the server trusts its authority",
    if_name_is_unknown: "check that it serves this host name, or set tls-server-name",
    needs_keepalive: false,
};

impl Pinned {
    /// Reads the certificate authority once: it is part of what makes the cluster the pinned one.
    pub fn dialer(&self) -> Result<ApiDialer, Fault> {
        let cluster = &self.cluster;
        let malformed = || cluster.fault("proxy-url", "is not an http, https or socks5 URL");
        let proxy = match cluster.value.proxy_url.given() {
            Some(url) => Some(Proxy::parse(url, "proxy-url").ok_or_else(malformed)?),
            None if self.is_in_cluster() => None,
            None => Proxy::from_environment(&self.server)?,
        };
        let unusable = |problem| cluster.fault("certificate-authority", format!("is unusable: {problem}"));
        let pem = if self.server.scheme_str() == Some("https") { self.authority()? } else { None };
        let trust = TrustSettings {
            skips_verification: *cluster.value.insecure_skip_tls_verify && pem.is_none(),
            authorities: pem.map(|pem| tls::certificates(&pem).map_err(unusable)).transpose()?,
            server_name: cluster.value.tls_server_name.given(),
        };
        let description = format!("the Kubernetes API server {}", self.server_text());
        Ok(ApiDialer::new(&self.server, &API_SERVER, description, &trust, proxy))
    }
}
