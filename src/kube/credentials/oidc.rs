//! `auth-provider: oidc`, after client-go's `plugin/pkg/client/auth/oidc/oidc.go`.
//!
//! A refresh token is often good for one use. Its successor goes back into the kubeconfig, or kubectl is logged out.

use std::{fs::File, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tracing::warn;

use crate::{
    base::{self, Fault, Kind, files, text},
    kube::{
        issuer::{Grant, GrantError, IssuerClient, fields},
        kubeconfig::{AuthProvider, Entry, KubeUser, OrEmpty, Pinned, save_provider_settings},
    },
    net::{connect::proxy::basic_authorization, tls},
};

/// kubectl renews a token this long before it expires.
const EXPIRY_MARGIN: SignedDuration = SignedDuration::from_secs(10);
const LOCK_DEADLINE: Duration = Duration::from_secs(30);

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
    files::lock(&files::runtime_folder().ok()?.join(name), LOCK_DEADLINE).await.ok()
}

struct Issuer<'a> {
    url: &'a str,
    client_id: &'a str,
    client_secret: Option<&'a str>,
    http: IssuerClient,
}

impl<'a> Issuer<'a> {
    fn of(user: &'a Entry<KubeUser>, user_name: &str) -> Result<Self, Fault> {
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
        let subject = format!("the OIDC token of user {user_name}");
        let failed = move |reason| {
            let cause = format!("{subject} cannot be renewed: {reason}");
            Fault::new(Kind::Credentials, cause, "log in to the cluster again; no restart is needed")
        };
        Ok(Self {
            url: required("idp-issuer-url")?,
            client_id: required("client-id")?,
            client_secret: setting("client-secret"),
            http: IssuerClient {
                authorities: user.pem(field, &data, &path)?.map(parse).transpose()?,
                trust_remedy: None,
                failed: Box::new(failed),
            },
        })
    }

    async fn redeem(&self, refresh_token: &str) -> Result<OidcTokens, Fault> {
        if refresh_token.is_empty() {
            return Err((self.http.failed)("it has expired, and there is no refresh-token".into()));
        }
        let endpoint = self.http.endpoint(&self.http.discover(self.url).await?, "token_endpoint")?;
        let grant = [("grant_type", "refresh_token"), ("refresh_token", refresh_token)];
        // Issuers differ in where they want the client's name. Go's oauth2 tries a header, and then the form.
        let escaped = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect();
        let login = basic_authorization(&(escaped(self.client_id), escaped(self.client_secret.unwrap_or_default())));
        let mut reply = self.http.post(&endpoint, &grant, Some(login)).await?;
        if !reply.status().is_success() || fields(&reply).contains_key("error") {
            let secret = self.client_secret.map(|secret| ("client_secret", secret));
            let form: Vec<_> = grant.into_iter().chain([("client_id", self.client_id)]).chain(secret).collect();
            reply = self.http.post(&endpoint, &form, None).await?;
        }
        match Grant::read(&reply, refresh_token) {
            Ok(new) => Ok(OidcTokens {
                id: new.id_token,
                refresh: new.refresh_token.unwrap_or_else(|| refresh_token.to_owned()),
            }),
            Err(GrantError::Failing(status)) => Err(self.http.failing(&endpoint, status)),
            Err(GrantError::Refused { words, .. }) => Err((self.http.failed)(words)),
        }
    }
}
