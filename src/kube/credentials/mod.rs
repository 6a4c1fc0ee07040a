//! Turns a kubeconfig's user into what goes on the wire: headers, and perhaps a client certificate.

mod oidc;
mod plugin;

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::sign::CertifiedKey;

use self::{oidc::KubeOidc, plugin::Plugin};
use super::kubeconfig::{Entry, KubeUser, Pinned};
use crate::{
    auth::renewal::{Held, Issued, Pacing, Reception, Renewable, Renewer},
    base::{self, Fault, Kind, clock, files, limits},
    kube::api::PluginPrompt,
    net::{
        connect::{
            ApiDialer,
            proxy::{basic_authorization, decode_login},
        },
        tls,
    },
};

/// How long files are trusted not to have rotated. A refusal makes us read them sooner.
const REREAD_AFTER: Duration = limits::HOLD;

#[derive(Clone)]
pub struct Credentials {
    pub headers: HeaderMap,
    pub certificate: Option<Arc<CertifiedKey>>,
    /// On the wall clock, which goes on while a laptop sleeps.
    renew_at: Timestamp,
    /// Present if a plugin or an OIDC issuer gave them.
    issued: Option<Arc<Held<KubeLogin>>>,
}

impl Credentials {
    pub fn is_due(&self) -> bool {
        clock::now() >= self.renew_at
    }

    /// A plugin whose answers the API server refuses is a failing one.
    pub fn note_refused(&self, fault: &Fault) {
        if let Some(issued) = &self.issued {
            issued.note_refused(fault);
        }
    }

    pub fn same_secrets(&self, other: &Self) -> bool {
        let chain = |of: &Self| of.certificate.as_ref().map(|pair| pair.cert.clone());
        self.headers == other.headers && chain(self) == chain(other)
    }
}

/// Obtains credentials again and again, for one user.
pub struct CredentialSource {
    pinned: Pinned,
    dialer: Arc<ApiDialer>,
    oidc: KubeOidc,
    renewer: Renewer<LoginSource>,
}

impl CredentialSource {
    pub fn new(pinned: Pinned, dialer: Arc<ApiDialer>, prompt: Arc<PluginPrompt>) -> Self {
        let oidc = KubeOidc::new(pinned.clone());
        let source =
            LoginSource { plugin: Plugin::new(pinned.clone(), prompt), oidc: oidc.clone(), dialer: dialer.clone() };
        Self { pinned, dialer, oidc, renewer: Renewer::new(source, Pacing::PROMPTING) }
    }

    /// Says that someone is waiting, which is what starts a plugin that keeps failing.
    pub fn hasten(&self) {
        self.renewer.hasten();
    }

    pub fn note_accepted(&self, credentials: &Credentials) {
        if let Some(issued) = &credentials.issued {
            issued.note_accepted();
        }
        self.renewer.forget_failures();
    }

    /// The files are read each time, since a login in another terminal may have mended them.
    pub async fn obtain(&self) -> Result<Credentials, Fault> {
        let pinned = self.pinned.clone();
        let read = move || {
            let user = pinned.current_user();
            from_files(&user, &pinned).map(|credentials| (user, credentials))
        };
        let (user, mut credentials) = base::blocking(read).await?;
        // As in kubectl, a static secret outranks a plugin.
        let has_token = credentials.headers.contains_key(AUTHORIZATION);
        let uses_plugin = user.value.exec.is_some() && credentials.certificate.is_none();
        let (field, token) = match &user.value.auth_provider {
            _ if has_token => return Ok(credentials),
            _ if uses_plugin => {
                ("exec", self.issue(LoginMethod::Plugin(Box::new(user.clone())), &mut credentials).await?)
            }
            None => return Ok(credentials),
            Some(provider) if *provider.name != "oidc" => {
                let problem = "is not `oidc`, the only one that kubectl still has; use `exec`";
                return Err(user.fault("auth-provider", problem));
            }
            Some(_) => {
                let tokens = self.oidc.newest(&user.value);
                credentials.renew_at = credentials.renew_at.min(tokens.renew_at());
                let token = if tokens.is_valid() {
                    Some(tokens.id)
                } else {
                    self.issue(LoginMethod::Oidc, &mut credentials).await?
                };
                ("auth-provider", token)
            }
        };
        if let Some(token) = token {
            credentials.headers.insert(AUTHORIZATION, secret(&user, field, &format!("Bearer {token}"))?);
        }
        Ok(credentials)
    }

    /// Returns the token of a new login, and puts the rest of it into the credentials.
    async fn issue(&self, method: LoginMethod, into: &mut Credentials) -> Result<Option<String>, Fault> {
        let was_offline = self.renewer.failure().is_some_and(|fault| fault.kind == Kind::Unreachable);
        if was_offline && outage(&self.dialer).await.is_none() {
            self.renewer.forget_failures();
        }
        let issued = self.renewer.get(method).await?;
        into.certificate = issued.value.certificate.clone().or(into.certificate.take());
        into.renew_at = issued.expires_at;
        Ok(into.issued.insert(issued).value.token.clone())
    }
}

/// What a plugin or an OIDC issuer gives.
struct KubeLogin {
    token: Option<String>,
    certificate: Option<Arc<CertifiedKey>>,
}

enum LoginMethod {
    Plugin(Box<Entry<KubeUser>>),
    Oidc,
}

struct LoginSource {
    plugin: Plugin,
    oidc: KubeOidc,
    dialer: Arc<ApiDialer>,
}

impl Renewable for LoginSource {
    type Credential = KubeLogin;
    type Input = LoginMethod;

    async fn obtain(
        &mut self,
        method: LoginMethod,
        _: Option<Arc<Held<KubeLogin>>>,
    ) -> Result<Issued<KubeLogin>, Fault> {
        let outcome = match method {
            LoginMethod::Plugin(user) => self.plugin.run(&user).await,
            LoginMethod::Oidc => self.oidc.refresh().await,
        };
        let fault = match outcome {
            // A session is made anew for each login, so none is used beside its successor.
            Ok((value, until)) => {
                return Ok(Issued { value, renew_at: until, expires_at: until, reception: Reception::Untried });
            }
            Err(fault) => fault,
        };
        // A plugin cannot say that it lacks the network. If the API server is out of reach too, that is taken for the cause.
        if fault.kind == Kind::Credentials
            && let Some(outage) = outage(&self.dialer).await
        {
            return Err(Fault::new(outage.kind, format!("{}, and {}", outage.cause, fault.cause), outage.remedy));
        }
        Err(fault)
    }
}

async fn outage(dialer: &ApiDialer) -> Option<Fault> {
    dialer.connect(None, false).await.err().filter(|fault| fault.kind == Kind::Unreachable)
}

fn secret(user: &Entry<KubeUser>, field: &str, text: &str) -> Result<HeaderValue, Fault> {
    let mut value = HeaderValue::from_str(text).map_err(|_| user.fault(field, "has characters that no header may"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// Everything that needs no other program, which is also everything that can be checked at start.
pub fn from_files(user: &Entry<KubeUser>, pinned: &Pinned) -> Result<Credentials, Fault> {
    let info = &user.value;
    let mut headers = impersonation(user)?;
    let inline = info.token.given().map(str::to_owned);
    let token = match info.token_file.given().map(|path| user.path(path)) {
        Some(path) => Some(files::read_token(&path).or_else(|error| {
            inline.ok_or_else(|| {
                user.fault("tokenFile", format!("names {}, which cannot be read: {error}", path.display()))
            })
        })?),
        None => inline,
    };
    let in_url = pinned.server.authority().and_then(|all| Some(decode_login(all.as_str().rsplit_once('@')?.0)));
    let login = info.username.given().map(|name| (name.to_owned(), info.password.0.clone()));
    let login = login.or(in_url.filter(|_| info.exec.is_none() && info.auth_provider.is_none()));
    if let Some(token) = token {
        headers.insert(AUTHORIZATION, secret(user, "token", &format!("Bearer {token}"))?);
    } else if let Some(login) = &login {
        headers.insert(AUTHORIZATION, secret(user, "username", &basic_authorization(login))?);
    }
    if info.exec.as_ref().is_some_and(|exec| exec.command.given().is_none()) {
        return Err(user.fault("exec.command", "is missing or empty"));
    }

    let chain = user.pem("client-certificate", &info.client_certificate_data, &info.client_certificate)?;
    // A key that no certificate goes with is not read.
    let key = chain.as_ref().map(|_| user.pem("client-key", &info.client_key_data, &info.client_key));
    let certificate = match (chain, key.transpose()?.flatten()) {
        (Some(chain), Some(key)) => {
            let unusable = |problem| user.fault("client-certificate", format!("is unusable: {problem}"));
            Some(Arc::new(tls::certified_key(&chain, &key).map_err(unusable)?))
        }
        (Some(_), None) => return Err(user.fault("client-key", "is missing, though there is a client-certificate")),
        (None, _) => None,
    };
    Ok(Credentials { headers, certificate, renew_at: clock::after(REREAD_AFTER), issued: None })
}

fn impersonation(user: &Entry<KubeUser>) -> Result<HeaderMap, Fault> {
    let info = &user.value;
    let mut pairs = vec![("user".to_owned(), &info.r#as), ("uid".to_owned(), &info.as_uid)];
    pairs.extend(info.as_groups.iter().map(|group| ("group".to_owned(), group)));
    for (key, values) in info.as_user_extra.iter() {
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
