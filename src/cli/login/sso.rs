//! An SSO login: OAuth's authorization code flow with PKCE, under the client and the callback of the `argocd` CLI.

use std::{path::PathBuf, time::Duration};

use aws_lc_rs::digest;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use clap::Args;
use serde_json::{Value, json};

use super::browser::{Callback, DexRedirect};
use crate::{
    argo::Status,
    auth::{CALLBACK_PORT, DEX_PATH, DexRoute, OidcSettings, Provider, Sso},
    base::{Fault, Kind, body, files, text},
    cli::open::start_browser,
    client::{ArgoClient, Session},
    kube::issuer::{self, Grant, GrantError},
    telemetry::Snapshot,
};

/// The CLI's own (`OIDCConfig` in pkg/apiclient/apiclient.go).
const USUAL_SCOPES: [&str; 4] = ["openid", "profile", "email", "groups"];
const DEX_CLIENT: &str = "argo-cd-cli";
const OFFLINE_SCOPE: &str = "offline_access";
const EXCHANGE_DEADLINE: Duration = Duration::from_secs(90);

#[derive(Args)]
#[command(next_help_heading = "SSO")]
pub struct SsoOptions {
    /// Only print the link, and start no browser
    #[arg(long, conflicts_with = "username")]
    no_browser: bool,
    /// The port on localhost that the provider sends the browser back to
    #[arg(long, value_name = "PORT", default_value_t = CALLBACK_PORT, conflicts_with = "username")]
    sso_port: u16,
    /// Trust the authorities in this PEM file for the provider [default: as at the last login, or the system's]
    #[arg(long, value_name = "FILE", conflicts_with = "username")]
    issuer_ca: Option<PathBuf>,
}

/// Where a browser is sent, and with what besides the parts of every such link.
struct Authorization {
    endpoint: String,
    parameters: Vec<(&'static str, String)>,
}

pub async fn log_in(
    session: &Session,
    status: &Snapshot,
    kind: Sso<'_>,
    mut provider: Provider,
    options: &SsoOptions,
) -> Result<(Provider, Grant), Fault> {
    let read = |path: &PathBuf| {
        files::read_pem(path).map(|pem| String::from_utf8_lossy(&pem).into_owned()).map_err(|error| {
            Fault::config(format!("cannot read {}: {error}", path.display()), "give --issuer-ca a PEM file")
        })
    };
    provider.authorities = options.issuer_ca.as_ref().map(read).transpose()?.or(provider.authorities);
    let callback = Callback::listen(options.sso_port)?;
    let (authorization, redirect) = match kind {
        Sso::Issuer(settings) => (discover(settings, &mut provider).await?, None),
        Sso::Dex(url) => {
            provider.client_id = DEX_CLIENT.into();
            let redirect = match DexRoute::to(url, if status.by_url { &status.server } else { "" }, &provider).await? {
                DexRoute::Loopback(address) => DexRedirect::start(&address, session.config()).await?,
                DexRoute::Direct => None,
            };
            let scope = [&USUAL_SCOPES[..], &["federated:id", OFFLINE_SCOPE]].concat().join(" ");
            (Authorization { endpoint: format!("{url}{DEX_PATH}/auth"), parameters: vec![("scope", scope)] }, redirect)
        }
    };
    let (state, verifier) = (text::secret()?, text::secret()?);
    let link = authorization.link(&provider, &callback.url, &state, &verifier);
    eprintln!("Log in to Argo CD {} at:\n\n{}\n", text::one_line(&status.place()), text::one_line(&link));
    if !options.no_browser {
        start_browser(&link);
    }
    let redirect_uri = callback.url.clone();
    let code = callback.code(state).await;
    if let Some(redirect) = redirect {
        redirect.end().await;
    }
    let grant = redeem(&session.argocd.as_nobody(), &provider, &code?, &verifier, &redirect_uri).await?;
    Ok((provider, grant))
}

async fn discover(settings: &OidcSettings, provider: &mut Provider) -> Result<Authorization, Fault> {
    let client = provider.client()?;
    let document = client.discover(&settings.issuer).await?;
    let endpoint = |name| client.endpoint(&document, name).map(|url| url.to_string());
    let id = if settings.cli_client_id.is_empty() { &settings.client_id } else { &settings.cli_client_id };
    provider.client_id.clone_from(id);
    provider.token_endpoint = Some(endpoint("token_endpoint")?);
    provider.revocation_endpoint = endpoint("revocation_endpoint").ok();

    let mut scopes: Vec<_> = settings.scopes.iter().map(String::as_str).collect();
    if scopes.is_empty() {
        scopes.extend(USUAL_SCOPES);
    }
    // Google refuses that scope, and takes `access_type` for it.
    let listed = serde_json::from_slice::<Value>(document.body()).unwrap_or_default();
    let is_offered = listed["scopes_supported"].as_array().is_none_or(|all| all.iter().any(|it| it == OFFLINE_SCOPE));
    if is_offered && !scopes.contains(&OFFLINE_SCOPE) {
        scopes.push(OFFLINE_SCOPE);
    }
    let mut parameters = vec![("scope", scopes.join(" ")), ("access_type", "offline".into())];
    if !settings.claims.is_empty() {
        parameters.push(("claims", json!({ "id_token": settings.claims }).to_string()));
    }
    Ok(Authorization { endpoint: endpoint("authorization_endpoint")?, parameters })
}

impl Authorization {
    fn link(&self, provider: &Provider, callback: &str, state: &str, verifier: &str) -> String {
        let challenge = URL_SAFE_NO_PAD.encode(digest::digest(&digest::SHA256, verifier.as_bytes()));
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(&self.parameters).extend_pairs([
            ("response_type", "code"),
            ("client_id", &provider.client_id),
            ("redirect_uri", callback),
            ("state", state),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
        ]);
        format!("{}{}{}", self.endpoint, if self.endpoint.contains('?') { '&' } else { '?' }, query.finish())
    }
}

async fn redeem(
    argocd: &ArgoClient,
    provider: &Provider,
    code: &str,
    verifier: &str,
    callback: &str,
) -> Result<Grant, Fault> {
    let form = [
        ("grant_type", "authorization_code"),
        ("client_id", &provider.client_id),
        ("code", code),
        ("code_verifier", verifier),
        ("redirect_uri", callback),
    ];
    let reply = if let Some(endpoint) = &provider.token_endpoint {
        provider.post(endpoint, &form).await?
    } else {
        let (head, content) = issuer::form_post(&form);
        argocd.send(head.uri(format!("{DEX_PATH}/token")), body::full(content), EXCHANGE_DEADLINE).await?
    };
    let own = Some(Status::from_http(reply.status(), reply.body())).filter(Status::is_ours);
    Grant::read(&reply, code).map_err(|error| {
        let (words, remedy) = match error {
            _ if own.is_some() => (own.map(|it| it.message).unwrap_or_default(), "try again"),
            GrantError::Failing(status) => (format!("the issuer answers {status}"), "try again"),
            GrantError::Refused { error, words } if ["invalid_client", "unauthorized_client"].contains(&&*error) => {
                (words, "set `cliClientID` in `oidc.config` to a client that has no secret")
            }
            GrantError::Refused { words, .. } => (words, "try again, or see whether `argocd login --sso` works"),
        };
        Fault::new(Kind::Rejected, format!("the login failed: {words}"), remedy)
    })
}
