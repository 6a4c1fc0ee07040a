//! The identity provider behind an Argo CD's SSO: an OpenID issuer of its own, or the bundled Dex.

use std::{net::IpAddr, path::Path};

use bytes::Bytes;
use http::{Response, Uri};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::StoredLogin;
use crate::{
    base::{Fault, Kind},
    config::Address,
    kube::issuer::IssuerClient,
    net::tls,
};

/// Where argocd-server passes requests on to Dex.
pub const DEX_PATH: &str = "/api/dex";
/// Providers know the CLI's callback, and so we use it (`oauth2Login` in cmd/argocd/commands/login.go).
pub const CALLBACK_PORT: u16 = 8085;

/// What it takes to renew a login.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Provider {
    pub client_id: String,
    /// Absent for Dex, which is reached through argocd-server.
    pub token_endpoint: Option<String>,
    pub revocation_endpoint: Option<String>,
    /// As PEM, where the system's are not the ones to trust.
    pub authorities: Option<String>,
}

impl Provider {
    /// One that is yet to be discovered, and that trusts what the last login in this folder did.
    pub fn trusting_as(folder: Option<&Path>) -> Self {
        let last = folder.and_then(|folder| StoredLogin::read(folder).ok()??.provider);
        Self { authorities: last.and_then(|provider| provider.authorities), ..Self::default() }
    }

    pub fn client(&self) -> Result<IssuerClient, Fault> {
        let failed = |reason| {
            let cause = format!("the identity provider cannot be used: {reason}");
            Fault::new(Kind::Credentials, cause, "check `oidc.config` in argocd-cm")
        };
        let authorities = self.authorities.as_ref().map(|pem| tls::certificates(pem.as_bytes())).transpose();
        let unusable = |why| Fault::config(format!("--issuer-ca is unusable: {why}"), "give it a PEM file");
        let trust_remedy = Some("name its authority with `argotether login --issuer-ca FILE`");
        Ok(IssuerClient { authorities: authorities.map_err(unusable)?, trust_remedy, failed: Box::new(failed) })
    }

    pub async fn post(&self, endpoint: &str, form: &[(&str, &str)]) -> Result<Response<Bytes>, Fault> {
        let client = self.client()?;
        client.post(&client.parse_url(endpoint)?, form, None).await
    }
}

/// What `/api/v1/settings` tells anyone about logging in.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SsoSettings {
    url: String,
    dex_config: Option<DexSettings>,
    oidc_config: Option<OidcSettings>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DexSettings {
    connectors: Option<Vec<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OidcSettings {
    pub issuer: String,
    #[serde(rename = "clientID")]
    pub client_id: String,
    #[serde(rename = "cliClientID")]
    pub cli_client_id: String,
    pub scopes: Vec<String>,
    #[serde(rename = "idTokenClaims")]
    pub claims: Map<String, Value>,
}

pub enum Sso<'a> {
    Issuer(&'a OidcSettings),
    /// With `url` from argocd-cm, from which alone Dex takes its issuer and its connectors' callback
    /// (`GenerateDexConfigYAML` in util/dex/config.go).
    Dex(&'a str),
}

impl SsoSettings {
    /// As the CLI chooses (`OIDCConfig` in pkg/apiclient/apiclient.go).
    pub fn sso(&self) -> Option<Sso<'_>> {
        let has_dex = self.dex_config.iter().flat_map(|dex| dex.connectors.iter().flatten()).next().is_some();
        let issuer = self.oidc_config.as_ref().filter(|oidc| !oidc.issuer.is_empty());
        issuer.map(Sso::Issuer).or(has_dex.then(|| Sso::Dex(self.url.trim_end_matches('/'))))
    }
}

/// How a browser on this machine gets to Dex.
pub enum DexRoute {
    /// `url` is this loopback address, where somebody has to serve.
    Loopback(Address),
    /// It answers at `url`.
    Direct,
}

impl DexRoute {
    /// A URL target's own address needs no check, and might not pass one without the gateway's login.
    pub async fn to(url: &str, target: &str, provider: &Provider) -> Result<Self, Fault> {
        let unusable = |why: String| {
            let remedy = "set `url` in argocd-cm to https://localhost:8080, and the connector's callback at your provider to https://localhost:8080/api/dex/callback; `additionalUrls` is not enough";
            Fault::config(format!("Dex takes logins only at `url` in argocd-cm, {why}"), remedy)
        };
        let parsed = url.parse::<Uri>().ok().filter(|parsed| parsed.scheme().is_some());
        let parsed = parsed.ok_or_else(|| unusable("which is not set to a URL".into()))?;
        if url == target {
            return Ok(Self::Direct);
        }
        let host = parsed.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
        let port = parsed.port_u16().unwrap_or(if parsed.scheme_str() == Some("http") { 80 } else { 443 });
        match host.parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() => return Ok(Self::Loopback(Address::Ip((ip, port).into()))),
            _ if host.rsplit('.').next() == Some("localhost") => return Ok(Self::Loopback(Address::Localhost(port))),
            _ => {}
        }
        match provider.client()?.discover(&format!("{url}{DEX_PATH}")).await {
            // A browser may have a certificate or a gateway's login that we lack.
            Err(fault) if !fault.is_lasting() => Err(unusable(format!("which is {url}, and {}", fault.cause))),
            _ => Ok(Self::Direct),
        }
    }
}
