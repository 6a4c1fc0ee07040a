//! `auth-provider: oidc`, after client-go's `plugin/pkg/client/auth/oidc/oidc.go`.
//!
//! A refresh token is often good for one use. Its successor goes back into the kubeconfig, or kubectl is logged out.

use std::{collections::BTreeMap, fs::File, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::Bytes;
use http::{Request, Response, StatusCode, Uri, header};
use jiff::{SignedDuration, Timestamp};
use rustls::pki_types::CertificateDer;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::{
    base::{self, Fault, Kind, body, files, text, tls},
    discover::{
        api_connections::USER_AGENT,
        connect::{ApiDialer, proxy::basic_authorization},
        kubeconfig::{AuthProvider, Entry, KubeUser, OrEmpty, Pinned, save_provider_settings},
    },
};

/// kubectl renews a token this long before it expires.
const EXPIRY_MARGIN: SignedDuration = SignedDuration::from_secs(10);
const REQUEST_DEADLINE: Duration = Duration::from_secs(30);
const LOCK_DEADLINE: Duration = Duration::from_secs(30);
const REPLY_LIMIT: usize = 1 << 20;
const REDIRECT_LIMIT: usize = 10;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct OidcTokens {
    pub id: String,
    refresh: String,
}

impl OidcTokens {
    fn of(user: &KubeUser) -> Self {
        let setting = |key| user.auth_provider.as_ref().and_then(|it| it.setting(key)).unwrap_or_default().to_owned();
        Self { id: setting("id-token"), refresh: setting("refresh-token") }
    }

    pub fn renew_at(&self) -> Timestamp {
        let expiry = || {
            let claims = URL_SAFE_NO_PAD.decode(self.id.split('.').nth(1)?.trim_end_matches('=')).ok()?;
            let claims: Value = serde_json::from_slice(&claims).ok()?;
            let seconds = claims["exp"].as_f64().or_else(|| claims["exp"].as_str()?.parse().ok())?;
            let since_epoch = SignedDuration::try_from_secs_f64(seconds).ok()?.checked_sub(EXPIRY_MARGIN)?;
            Some(Timestamp::from_duration(since_epoch).unwrap_or(Timestamp::MAX))
        };
        expiry().unwrap_or(Timestamp::MIN)
    }

    pub fn is_valid(&self) -> bool {
        Timestamp::now() < self.renew_at()
    }
}

#[derive(Default)]
pub struct Oidc {
    /// What the file held at the last refresh, and what that refresh gave. They matter where it cannot be written.
    renewed: Option<(OidcTokens, OidcTokens)>,
}

impl Oidc {
    /// The file's tokens, unless we have spent them.
    pub fn newest(&self, user: &KubeUser, pinned: &Pinned) -> OidcTokens {
        let in_file = OidcTokens::of(user);
        match &self.renewed {
            Some((spent, newer)) if in_file == *spent || in_file == OidcTokens::of(&pinned.user.value) => newer.clone(),
            _ => in_file,
        }
    }

    pub async fn refresh(&mut self, pinned: &Pinned) -> Result<OidcTokens, Fault> {
        let _alone = lock_out_other_daemons(pinned).await;
        // Another daemon, or kubectl, may have refreshed it meanwhile.
        let copy = pinned.clone();
        let user = base::blocking(move || copy.current_user()).await;
        let old = self.newest(&user.value, pinned);
        if old.is_valid() {
            return Ok(old);
        }
        let new = Issuer::of(&user, &pinned.user_name)?.redeem(&old.refresh).await?;
        self.renewed = Some((OidcTokens::of(&user.value), new.clone()));
        let (file, name, tokens) = (user.file.clone(), pinned.user_name.clone(), new.clone());
        let save = move || {
            save_provider_settings(&file, &name, &[("id-token", &tokens.id), ("refresh-token", &tokens.refresh)])
        };
        if let Err(error) = base::blocking(save).await {
            let file = user.file.display();
            warn!("cannot save the renewed OIDC tokens in {file}: {error}; kubectl may need a new login");
        }
        Ok(new)
    }
}

/// Not kubectl's own lock: kubectl fails at once if that is held, and a killed daemon would leave it behind.
async fn lock_out_other_daemons(pinned: &Pinned) -> Option<File> {
    let name = format!("oidc-{}.lock", text::digest(&pinned.user.file.canonicalize().ok()?.to_string_lossy()));
    let (file, began) = (File::create(files::runtime_folder().ok()?.join(name)).ok()?, Instant::now());
    while matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) && began.elapsed() < LOCK_DEADLINE {
        sleep(Duration::from_millis(50)).await;
    }
    Some(file)
}

struct Issuer<'a> {
    url: &'a str,
    client_id: &'a str,
    client_secret: Option<&'a str>,
    authorities: Option<Vec<CertificateDer<'static>>>,
    user_name: &'a str,
}

impl<'a> Issuer<'a> {
    fn of(user: &'a Entry<KubeUser>, user_name: &'a str) -> Result<Self, Fault> {
        let setting = |key| user.value.auth_provider.as_ref().and_then(|it: &AuthProvider| it.setting(key));
        let required =
            |key| setting(key).ok_or_else(|| user.fault(&format!("auth-provider.config.{key}"), "is missing"));
        let field = "auth-provider.config.idp-certificate-authority";
        // kubectl takes this one path from the working folder, not from the kubeconfig's.
        let path = setting("idp-certificate-authority").map(|path| files::absolute(path.as_ref()));
        let path = OrEmpty(path.map(|path| path.display().to_string()).unwrap_or_default());
        let data = OrEmpty(setting("idp-certificate-authority-data").unwrap_or_default().to_owned());
        let parse =
            |pem: Vec<u8>| tls::certificates(&pem).map_err(|why| user.fault(field, format!("is unusable: {why}")));
        Ok(Self {
            url: required("idp-issuer-url")?,
            client_id: required("client-id")?,
            client_secret: setting("client-secret"),
            authorities: user.pem(field, &data, &path)?.map(parse).transpose()?,
            user_name,
        })
    }

    fn failed(&self, reason: impl std::fmt::Display) -> Fault {
        let cause = format!("the OIDC token of user {} cannot be renewed: {reason}", self.user_name);
        Fault::new(Kind::Credentials, cause, "log in to the cluster again; no restart is needed")
    }

    async fn redeem(&self, refresh_token: &str) -> Result<OidcTokens, Fault> {
        if refresh_token.is_empty() {
            return Err(self.failed("it has expired, and there is no refresh-token"));
        }
        let endpoint = self.token_endpoint().await?;
        let grant = [("grant_type", "refresh_token"), ("refresh_token", refresh_token)];
        // Issuers differ in where they want the client's name. Go's oauth2 tries a header, and then the form.
        let escaped = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect();
        let login = basic_authorization(&(escaped(self.client_id), escaped(self.client_secret.unwrap_or_default())));
        let mut reply = self.post(&endpoint, &grant, Some(login)).await?;
        if !reply.status().is_success() || fields(&reply).contains_key("error") {
            let secret = self.client_secret.map(|secret| ("client_secret", secret));
            let form: Vec<_> = grant.into_iter().chain([("client_id", self.client_id)]).chain(secret).collect();
            reply = self.post(&endpoint, &form, None).await?;
        }
        let mut fields = fields(&reply);
        if reply.status().is_server_error() || reply.status() == StatusCode::TOO_MANY_REQUESTS {
            return Err(self.dialer(&endpoint)?.failing(&reply.status().to_string()));
        }
        if !reply.status().is_success() || fields.contains_key("error") {
            let words: Vec<_> = ["error", "error_description"].iter().filter_map(|key| fields.remove(*key)).collect();
            let words = words.join(": ").replace(refresh_token, "***");
            return Err(self.failed(format!("the issuer answers {} {words}", reply.status())));
        }
        let id = fields.remove("id_token").ok_or_else(|| self.failed("the issuer's answer has no id_token"))?;
        let successor = fields.remove("refresh_token").filter(|token| !token.is_empty());
        Ok(OidcTokens { id, refresh: successor.unwrap_or_else(|| refresh_token.to_owned()) })
    }

    async fn token_endpoint(&self) -> Result<Uri, Fault> {
        let mut url =
            self.parse_url(&format!("{}/.well-known/openid-configuration", self.url.trim_end_matches('/')))?;
        for _ in 0..REDIRECT_LIMIT {
            let reply = self.send(&url, Request::builder(), String::new()).await?;
            let location = reply.headers().get(header::LOCATION).and_then(|value| value.to_str().ok());
            url = match (reply.status(), location) {
                (StatusCode::OK, _) => {
                    let endpoint = fields(&reply).remove("token_endpoint");
                    return self
                        .parse_url(&endpoint.ok_or_else(|| self.failed(format!("{url} names no token_endpoint")))?);
                }
                (status, Some(path)) if status.is_redirection() && path.starts_with('/') => {
                    let (scheme, authority) = (url.scheme_str(), url.authority().map(http::uri::Authority::as_str));
                    self.parse_url(&format!(
                        "{}://{}{path}",
                        scheme.unwrap_or_default(),
                        authority.unwrap_or_default()
                    ))?
                }
                (status, Some(location)) if status.is_redirection() => self.parse_url(location)?,
                (status, _) if status.is_server_error() => return Err(self.dialer(&url)?.failing(&status.to_string())),
                (status, _) => return Err(self.failed(format!("{url} answers {status}"))),
            };
        }
        Err(self.failed("the issuer redirects without end"))
    }

    fn parse_url(&self, text: &str) -> Result<Uri, Fault> {
        let url = text.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")));
        url.ok_or_else(|| self.failed(format!("{text} is not an http or https URL")))
    }

    fn dialer(&self, url: &Uri) -> Result<ApiDialer, Fault> {
        ApiDialer::for_issuer(url, self.authorities.clone())
    }

    async fn post(&self, url: &Uri, form: &[(&str, &str)], login: Option<String>) -> Result<Response<Bytes>, Fault> {
        let mut head =
            Request::builder().method("POST").header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        if let Some(login) = login {
            head = head.header(header::AUTHORIZATION, login);
        }
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        self.send(url, head, form).await
    }

    async fn send(&self, url: &Uri, head: http::request::Builder, content: String) -> Result<Response<Bytes>, Fault> {
        let (dialer, began) = (self.dialer(url)?, Instant::now());
        let request = head
            .uri(url.path_and_query().map_or("/", http::uri::PathAndQuery::as_str))
            .header(header::HOST, url.authority().map_or("", http::uri::Authority::as_str))
            .header(header::USER_AGENT, USER_AGENT)
            .body(body::full(content))
            .map_err(|error| self.failed(error))?;
        let io = dialer.connect(None, false).await?.io;
        let fetched = timeout(REQUEST_DEADLINE, body::fetch(io, request, REPLY_LIMIT)).await;
        fetched.map_err(|_| dialer.no_answer(began))?.map_err(|error| dialer.fault(&*error))
    }
}

/// The text fields of a reply, which is JSON or, from some issuers, a form.
fn fields(reply: &Response<Bytes>) -> BTreeMap<String, String> {
    match serde_json::from_slice::<BTreeMap<String, Value>>(reply.body()) {
        Ok(json) => json.into_iter().filter_map(|(key, value)| Some((key, value.as_str()?.to_owned()))).collect(),
        Err(_) => form_urlencoded::parse(reply.body()).into_owned().collect(),
    }
}
