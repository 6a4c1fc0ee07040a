//! Turns a kubeconfig's user into what goes on the wire: headers, and perhaps a client certificate.

mod oidc;
mod plugin;
mod renewals;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::sign::CertifiedKey;
use tokio::time::sleep_until;

use self::{oidc::Oidc, plugin::Plugin, renewals::Renewals};
use super::kubeconfig::{Entry, ExecPlugin, KubeUser, Pinned};
use crate::{
    base::{self, Fault, Kind, files},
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
const REREAD_AFTER: Duration = Duration::from_secs(60);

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
pub struct CredentialSource {
    pinned: Pinned,
    dialer: Arc<ApiDialer>,
    prompt: Arc<PluginPrompt>,
    /// Set when someone is waiting, which is what starts a plugin that keeps failing.
    is_asked_for: Arc<AtomicBool>,
    renewals: Renewals,
    /// The last credentials were issued for us, and the API server has not judged them yet.
    is_unproven: bool,
    plugin: Plugin,
    oidc: Oidc,
}

impl CredentialSource {
    pub fn new(
        pinned: Pinned,
        dialer: Arc<ApiDialer>,
        prompt: Arc<PluginPrompt>,
        is_asked_for: Arc<AtomicBool>,
    ) -> Self {
        let (renewals, plugin, oidc) = Default::default();
        Self { pinned, dialer, prompt, is_asked_for, renewals, is_unproven: false, plugin, oidc }
    }

    pub async fn obtain(&mut self) -> Result<Credentials, Fault> {
        let pinned = self.pinned.clone();
        let read = move || {
            let user = pinned.current_user();
            from_files(&user, &pinned).map(|credentials| (user, credentials))
        };
        let (user, mut credentials) = base::blocking(read).await?;
        // As in kubectl, a static secret outranks a plugin.
        if credentials.headers.contains_key(AUTHORIZATION) {
            return Ok(credentials);
        }
        if let Some(exec) = user.value.exec.as_ref().filter(|_| credentials.certificate.is_none()) {
            self.await_turn().await?;
            let outcome = self.run_plugin(exec, &user, &mut credentials).await;
            self.record(outcome).await?;
        } else if let Some(provider) = &user.value.auth_provider {
            if *provider.name != "oidc" {
                return Err(
                    user.fault("auth-provider", "is not `oidc`, the only one that kubectl still has; use `exec`")
                );
            }
            let mut tokens = self.oidc.newest(&user.value, &self.pinned);
            if !tokens.is_valid() {
                self.await_turn().await?;
                let outcome = self.oidc.refresh(&self.pinned).await;
                tokens = self.record(outcome).await?;
            }
            credentials
                .headers
                .insert(AUTHORIZATION, secret(&user, "auth-provider", &format!("Bearer {}", tokens.id))?);
            // A token that lives no longer than kubectl's margin still serves until the next may be asked for.
            credentials.renew_at = credentials.renew_at.min(tokens.renew_at().max(Timestamp::now() + renewals::GAP));
        }
        Ok(credentials)
    }

    /// Takes the API server's verdict on the last credentials. A plugin whose answers are refused is a failing one.
    pub fn note_verdict(&mut self, refusal: Option<&Fault>) {
        match (refusal, std::mem::take(&mut self.is_unproven)) {
            (None, _) => self.renewals.forget_failure(),
            (Some(fault), true) => self.renewals.fail(fault.clone(), false),
            (Some(_), false) => {}
        }
    }

    async fn await_turn(&mut self) -> Result<(), Fault> {
        if self.renewals.awaits_network() && self.outage().await.is_none() {
            self.renewals.forget_failure();
        }
        sleep_until(self.renewals.next_start(self.is_asked_for.load(Relaxed))?).await;
        self.renewals.begin();
        Ok(())
    }

    /// A plugin cannot say that it lacks the network. If the API server is out of reach too, that is taken for the cause.
    async fn record<T>(&mut self, outcome: Result<T, Fault>) -> Result<T, Fault> {
        self.is_asked_for.store(false, Relaxed);
        self.is_unproven = outcome.is_ok();
        let Err(mut fault) = outcome else { return outcome };
        if fault.kind == Kind::Unreachable {
            // The issuer is away. Asking it again prompts nobody, so only the gap applies.
            self.renewals.forget_failure();
            return Err(fault);
        }
        let outage = if fault.kind == Kind::Credentials { self.outage().await } else { None };
        if let Some(outage) = &outage {
            fault = Fault::new(outage.kind, format!("{}, and {}", outage.cause, fault.cause), &outage.remedy);
        }
        self.renewals.fail(fault.clone(), outage.is_some());
        Err(fault)
    }

    async fn outage(&self) -> Option<Fault> {
        self.dialer.connect(None, false).await.err().filter(|fault| fault.kind == Kind::Unreachable)
    }

    async fn run_plugin(
        &mut self,
        exec: &ExecPlugin,
        user: &Entry<KubeUser>,
        into: &mut Credentials,
    ) -> Result<(), Fault> {
        let issued = self.plugin.run(exec, user, &self.pinned, &self.prompt).await?;
        if let Some(token) = issued.token.given() {
            into.headers.insert(AUTHORIZATION, secret(user, "exec", &format!("Bearer {token}"))?);
        }
        if let Some((certificate, key)) = issued.client_certificate_data.given().zip(issued.client_key_data.given()) {
            let unusable = |problem| user.fault("exec", format!("gave an unusable certificate: {problem}"));
            into.certificate =
                Some(Arc::new(tls::certified_key(certificate.as_bytes(), key.as_bytes()).map_err(unusable)?));
        }
        into.renew_at = issued.expiry.map_or(Timestamp::MAX, shortly_before);
        Ok(())
    }
}

/// A tenth of the lifetime early, and at most half a minute: plugins hand out the same secret until near its end.
/// One that has expired by our clock may still be good by the server's, so it is used until it is refused.
fn shortly_before(expiry: Timestamp) -> Timestamp {
    let lifetime = Timestamp::now().duration_until(expiry);
    let margin = (lifetime / 10).min(jiff::SignedDuration::from_secs(30));
    if lifetime.is_positive() { expiry.checked_sub(margin).unwrap_or(expiry) } else { next_reread() }
}

fn next_reread() -> Timestamp {
    Timestamp::now().checked_add(REREAD_AFTER).unwrap_or(Timestamp::MAX)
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
    Ok(Credentials { headers, certificate, renew_at: next_reread() })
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
