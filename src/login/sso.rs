//! An SSO login: OAuth's authorization code flow with PKCE, under the client and the callback of the `argocd` CLI.

use std::{collections::HashMap, path::PathBuf};

use aws_lc_rs::digest;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::Uri;
use serde_json::json;

use super::new_login;
use crate::{
    auth::{
        LoginPlace, StoredLogin,
        jwt::Claims,
        oidc::{IssuerRoute, OidcError, is_same_issuer},
        sso::{DEX_PATH, GrantProof, OidcSettings, Provider, Sso, unusable_provider},
    },
    base::{Fault, Kind, files, text},
};

pub const CALLBACK_PATH: &str = "/auth/callback";
/// The CLI's own (`OIDCConfig` in pkg/apiclient/apiclient.go).
const USUAL_SCOPES: [&str; 4] = ["openid", "profile", "email", "groups"];
const DEX_CLIENT: &str = "argo-cd-cli";
const OFFLINE_SCOPE: &str = "offline_access";

pub struct SsoOptions {
    pub port: u16,
    /// Where the browser reaches that port, if not at localhost.
    pub callback: Option<Uri>,
    pub issuer_ca: Option<PathBuf>,
}

/// The fields that the provider sends back with the browser.
pub type ProviderAnswer = HashMap<String, String>;

pub struct CodeFlow {
    pub provider: Provider,
    pub port: u16,
    /// Absent until the port is open, unless the user has named one.
    pub callback: Option<String>,
    /// Any page can send a browser to the callback, so only an answer with this is believed.
    pub state: String,
    verifier: String,
    issuer: String,
    endpoint: String,
    scopes: String,
    parameters: Vec<(&'static str, String)>,
}

impl CodeFlow {
    pub async fn prepare(sso: &Sso<'_>, mut provider: Provider, options: &SsoOptions) -> Result<Self, Fault> {
        if let Some(path) = &options.issuer_ca {
            let pem = files::read_pem(path).map_err(|error| {
                Fault::config(format!("cannot read {}: {error}", path.display()), "give --issuer-ca a PEM file")
            })?;
            provider.authorities = Some(String::from_utf8_lossy(&pem).into_owned());
        }
        // The CLI's `--callback` leaves the path out, and a provider's settings have it.
        let with_path = |url: &Uri| {
            format!("{}{CALLBACK_PATH}", url.to_string().trim_end_matches('/').trim_end_matches(CALLBACK_PATH))
        };
        let mut flow = Self {
            provider,
            port: options.port,
            callback: options.callback.as_ref().map(with_path),
            state: text::secret()?,
            verifier: text::secret()?,
            issuer: String::new(),
            endpoint: String::new(),
            scopes: String::new(),
            parameters: Vec::new(),
        };
        match sso {
            Sso::Issuer(settings) => flow.discover(settings).await?,
            Sso::Dex(url) => {
                flow.provider.client_id = DEX_CLIENT.into();
                flow.issuer = format!("{url}{DEX_PATH}");
                flow.endpoint = format!("{url}{DEX_PATH}/auth");
                flow.scopes = [&USUAL_SCOPES[..], &["federated:id", OFFLINE_SCOPE]].concat().join(" ");
            }
        }
        Ok(flow)
    }

    async fn discover(&mut self, settings: &OidcSettings) -> Result<(), Fault> {
        let document = self.provider.discover(&settings.issuer).await?;
        let endpoint = |name| document.endpoint(name).map_err(|error| error.into_fault(unusable_provider));
        let id = if settings.cli_client_id.is_empty() { &settings.client_id } else { &settings.cli_client_id };
        self.provider.client_id.clone_from(id);
        self.provider.token_endpoint = Some(endpoint("token_endpoint")?);
        self.provider.revocation_endpoint = endpoint("revocation_endpoint").ok();
        self.issuer.clone_from(&settings.issuer);
        self.endpoint = endpoint("authorization_endpoint")?;

        let mut scopes: Vec<_> = settings.scopes.iter().map(String::as_str).collect();
        if scopes.is_empty() {
            scopes.extend(USUAL_SCOPES);
        }
        // Google refuses that scope, and takes `access_type` for it.
        let offered = document.0["scopes_supported"].as_array();
        if offered.is_none_or(|all| all.contains(&OFFLINE_SCOPE.into())) && !scopes.contains(&OFFLINE_SCOPE) {
            scopes.push(OFFLINE_SCOPE);
        }
        self.scopes = scopes.join(" ");
        self.parameters.push(("access_type", "offline".into()));
        if !settings.claims.is_empty() {
            self.parameters.push(("claims", json!({ "id_token": settings.claims }).to_string()));
        }
        Ok(())
    }

    pub fn link(&self) -> String {
        let challenge = URL_SAFE_NO_PAD.encode(digest::digest(&digest::SHA256, self.verifier.as_bytes()));
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(&self.parameters).extend_pairs([
            ("scope", self.scopes.as_str()),
            ("response_type", "code"),
            ("client_id", &self.provider.client_id),
            ("redirect_uri", self.callback.as_deref().unwrap_or_default()),
            ("state", &self.state),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
        ]);
        format!("{}{}{}", self.endpoint, if self.endpoint.contains('?') { '&' } else { '?' }, query.finish())
    }

    /// Exchanges the answer's code for a login. `argocd` is the way to Dex.
    pub async fn finish(
        mut self,
        argocd: &dyn IssuerRoute,
        answer: &ProviderAnswer,
        place: LoginPlace,
    ) -> Result<StoredLogin, Fault> {
        let code = code_in(answer)?;
        // RFC 9207: a code that another issuer has made must not be shown to this one.
        answer.get("iss").map(|issuer| self.require_issuer(issuer)).transpose()?;
        let callback = self.callback.as_deref().unwrap_or_default();
        let proof = GrantProof::Code { code, verifier: &self.verifier, callback };
        let grant = self.provider.exchange(argocd, proof).await.map_err(|error| {
            let remedy = match &error {
                OidcError::Refused { code, .. } if ["invalid_client", "unauthorized_client"].contains(&&**code) => {
                    "set `cliClientID` in `oidc.config` to a client that has no secret"
                }
                _ => "try again, or see whether `argocd login --sso` works",
            };
            error.into_fault(|words| Fault::new(Kind::Rejected, format!("the login failed: {words}"), remedy))
        })?;
        self.require_issuer(Claims::of(&grant.id_token).text("iss").unwrap_or("no issuer"))?;
        // Some providers list only the scopes of the access token, and without `openid` a renewal gives no ID token.
        let granted = grant.scopes.unwrap_or(self.scopes);
        let has_openid = granted.split(' ').any(|scope| scope == "openid");
        self.provider.scopes = Some(if has_openid { granted } else { format!("openid {granted}") });
        Ok(StoredLogin {
            provider: Some(self.provider),
            refresh_token: grant.refresh_token,
            ..new_login(place, grant.id_token)
        })
    }

    fn require_issuer(&self, named: &str) -> Result<(), Fault> {
        if is_same_issuer(named, &self.issuer) {
            return Ok(());
        }
        let cause = format!("the login came from {named}, and not from Argo CD's issuer {}", self.issuer);
        Err(Fault::new(Kind::Rejected, cause, "nothing was saved; check `oidc.config` and `url` in argocd-cm"))
    }
}

pub fn code_in(answer: &ProviderAnswer) -> Result<&str, Fault> {
    let field = |name| answer.get(name).map_or("", String::as_str);
    if !field("code").is_empty() {
        return Ok(field("code"));
    }
    let cause = format!("the provider refused the login: {} {}", field("error"), field("error_description"));
    Err(Fault::new(Kind::Rejected, cause, "run `argotether login` to try again"))
}

/// The answer in a query or a form, if it is the one for this state.
pub fn answer_in(encoded: &[u8], state: &str) -> Option<ProviderAnswer> {
    let answer: ProviderAnswer = form_urlencoded::parse(encoded).into_owned().collect();
    text::is_same_secret(answer.get("state")?, state).then_some(answer)
}
