//! Turns a kubeconfig's user into what goes on the wire: headers, and perhaps a client certificate.

use std::{sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use futures_util::FutureExt;
use http::{HeaderMap, HeaderName, HeaderValue, Request, header::AUTHORIZATION};
use jiff::Timestamp;
use kube::{client::ConfigExt, config::AuthInfo};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::sign::CertifiedKey;
use secrecy::ExposeSecret;
use tower::{Layer, ServiceExt};

use super::{
    kubeconfig::{Entry, Pinned, given},
    plugin::Plugin,
};
use crate::{
    base::{self, Fault, Kind, fault::root_cause, files, tls},
    telemetry::StatusStore,
};

/// How long files are trusted not to have rotated. A refusal makes us read them sooner.
const REREAD_AFTER: Duration = Duration::from_secs(60);
const OIDC_DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Credentials {
    pub headers: HeaderMap,
    pub certificate: Option<Arc<CertifiedKey>>,
    /// On the wall clock, which goes on while a laptop sleeps.
    renew_at: Timestamp,
}

impl Credentials {
    pub fn is_due(&self) -> bool {
        Timestamp::now() >= self.renew_at
    }

    pub fn same_secrets(&self, other: &Self) -> bool {
        let chain = |of: &Self| of.certificate.as_ref().map(|pair| pair.cert.clone());
        self.headers == other.headers && chain(self) == chain(other)
    }
}

/// Obtains credentials again and again, for one user.
#[derive(Default)]
pub struct CredentialSource {
    plugin: Plugin,
    oidc: Option<kube::client::middleware::AuthLayer>,
}

impl CredentialSource {
    pub async fn obtain(&mut self, pinned: &Pinned, status_store: &StatusStore) -> Result<Credentials, Fault> {
        let copy = pinned.clone();
        let read = move || {
            let user = copy.current_user();
            from_files(&user).map(|credentials| (user, credentials))
        };
        let (user, mut credentials) = base::blocking(read).await?;
        // As in kubectl, a static secret outranks a plugin.
        if credentials.headers.contains_key(AUTHORIZATION) {
            return Ok(credentials);
        }
        if let Some(exec) = user.value.exec.as_ref().filter(|_| credentials.certificate.is_none()) {
            let issued = self.plugin.run(exec, &user, pinned, status_store).await?;
            if let Some(token) = &issued.token {
                credentials.headers.insert(AUTHORIZATION, secret(&user, "exec", &format!("Bearer {}", token.trim()))?);
            }
            if let (Some(certificate), Some(key)) = (&issued.client_certificate_data, &issued.client_key_data) {
                let unusable = |problem| user.fault("exec", format!("gave an unusable certificate: {problem}"));
                let pair = tls::certified_key(certificate.as_bytes(), key.as_bytes()).map_err(unusable)?;
                credentials.certificate = Some(Arc::new(pair));
            }
            credentials.renew_at = issued.expiration_timestamp.map_or(Timestamp::MAX, shortly_before);
        } else if user.value.auth_provider.is_some() {
            let header = self.oidc_header(&user, pinned).await;
            credentials.headers.insert(AUTHORIZATION, header.inspect_err(|_| self.oidc = None)?);
        }
        Ok(credentials)
    }

    /// kube keeps its OIDC refresh private, so its layer is run over a service that hands back the header.
    async fn oidc_header(&mut self, user: &Entry<AuthInfo>, pinned: &Pinned) -> Result<HeaderValue, Fault> {
        if user.value.auth_provider.as_ref().is_none_or(|provider| provider.name != "oidc") {
            return Err(user.fault("auth-provider", "is not `oidc`, the only one that kubectl still has; use `exec`"));
        }
        let failed = |reason: String| {
            let cause = format!("the OIDC token of user {} cannot be renewed: {reason}", pinned.user_name);
            Fault::new(Kind::Credentials, cause, "log in to the cluster again")
        };
        if self.oidc.is_none() {
            let mut config = kube::Config::new(pinned.server.clone());
            config.auth_info.auth_provider.clone_from(&user.value.auth_provider);
            self.oidc = config.auth_layer().map_err(|error| failed(root_cause(&error)))?;
        }
        let layer = self.oidc.as_ref().ok_or_else(|| failed("there is no id-token".into()))?;
        let echo = tower::service_fn(|request: Request<String>| {
            std::future::ready(Ok::<_, crate::base::BoxError>(http::Response::new(
                request.headers().get(AUTHORIZATION).cloned(),
            )))
        });
        match tokio::time::timeout(OIDC_DEADLINE, layer.layer(echo).oneshot(Request::new(String::new())).boxed()).await
        {
            Ok(Ok(echoed)) => echoed.into_body().ok_or_else(|| failed("there is no id-token".into())),
            Ok(Err(error)) => Err(failed(root_cause(&*error))),
            Err(_) => Err(failed("the issuer does not answer".into())),
        }
    }
}

/// A tenth of the lifetime early, and at most half a minute: plugins hand out the same secret until near its end.
fn shortly_before(expiry: Timestamp) -> Timestamp {
    let margin = (Timestamp::now().duration_until(expiry) / 10).min(jiff::SignedDuration::from_secs(30));
    expiry.checked_sub(margin).unwrap_or(expiry)
}

fn secret(user: &Entry<AuthInfo>, field: &str, text: &str) -> Result<HeaderValue, Fault> {
    let mut value = HeaderValue::from_str(text).map_err(|_| user.fault(field, "has characters that no header may"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// Everything that needs no other program, which is also everything that can be checked at start.
pub fn from_files(user: &Entry<AuthInfo>) -> Result<Credentials, Fault> {
    let info = &user.value;
    let mut headers = impersonation(user)?;
    let inline = given(info.token.as_ref().map(ExposeSecret::expose_secret)).map(str::to_owned);
    let token = match given(info.token_file.as_deref()).map(|path| user.path(path)) {
        Some(path) => Some(files::read_token(&path).or_else(|error| {
            inline.ok_or_else(|| {
                user.fault("tokenFile", format!("names {}, which cannot be read: {error}", path.display()))
            })
        })?),
        None => inline,
    };
    if let Some(token) = token {
        headers.insert(AUTHORIZATION, secret(user, "token", &format!("Bearer {token}"))?);
    } else if let Some(name) = given(info.username.as_deref()) {
        let password = info.password.as_ref().ok_or_else(|| user.fault("password", "is missing"))?;
        let pair = STANDARD.encode(format!("{name}:{}", password.expose_secret()));
        headers.insert(AUTHORIZATION, secret(user, "username", &format!("Basic {pair}"))?);
    }
    if info.exec.as_ref().is_some_and(|exec| given(exec.command.as_deref()).is_none()) {
        return Err(user.fault("exec.command", "is missing or empty"));
    }

    let chain =
        user.pem("client-certificate", info.client_certificate_data.as_deref(), info.client_certificate.as_deref())?;
    let key_data = info.client_key_data.as_ref().map(ExposeSecret::expose_secret);
    let certificate = match (chain, user.pem("client-key", key_data, info.client_key.as_deref())?) {
        (Some(chain), Some(key)) => {
            let unusable = |problem| user.fault("client-certificate", format!("is unusable: {problem}"));
            Some(Arc::new(tls::certified_key(&chain, &key).map_err(unusable)?))
        }
        (Some(_), None) => return Err(user.fault("client-key", "is missing, though there is a client-certificate")),
        (None, _) => None,
    };
    let renew_at = Timestamp::now().checked_add(REREAD_AFTER).unwrap_or(Timestamp::MAX);
    Ok(Credentials { headers, certificate, renew_at })
}

fn impersonation(user: &Entry<AuthInfo>) -> Result<HeaderMap, Fault> {
    let info = &user.value;
    let mut pairs = Vec::new();
    pairs.extend(info.impersonate.iter().map(|name| ("user".to_owned(), name)));
    pairs.extend(info.impersonate_uid.iter().map(|uid| ("uid".to_owned(), uid)));
    pairs.extend(info.impersonate_groups.iter().flatten().map(|group| ("group".to_owned(), group)));
    for (key, values) in info.impersonate_user_extra.iter().flatten() {
        pairs.extend(
            values.iter().map(|value| (format!("extra-{}", utf8_percent_encode(key, NON_ALPHANUMERIC)), value)),
        );
    }
    let mut headers = HeaderMap::new();
    for (suffix, value) in pairs.into_iter().filter(|(_, value)| !value.is_empty()) {
        let name = HeaderName::try_from(format!("impersonate-{suffix}"));
        let name = name.map_err(|_| user.fault("as-user-extra", "has a key that no header may"))?;
        headers.append(name, secret(user, "as", value)?);
    }
    Ok(headers)
}
