//! Signs a session token with the install's own key, as argocd-server does at a login. It needs no password, only
//! the right to read `argocd-secret`, which already amounts to being Argo CD's administrator.

use std::collections::BTreeMap;

use aws_lc_rs::hmac;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde_json::json;

use super::LendingServer;
use crate::base::{Fault, Kind, text};

pub const SIGNING_KEY: &str = "server.secretkey";
const LIFETIME_SECONDS: i64 = 1200;

/// The account that `wanted` names, or else `admin`, or else the only other one that can log in.
pub fn account(settings: &BTreeMap<String, String>, wanted: Option<&str>) -> Result<String, Fault> {
    let is_off =
        |key: &str| settings.get(key).is_some_and(|value| ["false", "f", "0"].contains(&value.to_lowercase().as_str()));
    let others = settings.iter().filter(|(key, capabilities)| {
        capabilities.split(',').any(|it| it.trim() == "login") && !is_off(&format!("{key}.enabled"))
    });
    let others = others.filter_map(|(key, _)| key.strip_prefix("accounts.").filter(|name| !name.contains('.')));
    let able: Vec<_> = (!is_off("admin.enabled")).then_some("admin").into_iter().chain(others).collect();
    let add_one = "in the ConfigMap argocd-cm, set `admin.enabled: \"true\"`, or add `accounts.NAME: login` and give it a role in argocd-rbac-cm";
    match (wanted, able.as_slice()) {
        (_, []) => Err(Fault::new(Kind::Denied, "no Argo CD account can log in, and --core needs one", add_one)),
        (Some(name), _) if able.contains(&name) => Ok(name.to_owned()),
        (None, [name] | [name @ "admin", ..]) => Ok((*name).to_owned()),
        (Some(name), _) => Err(Fault::config(
            format!("the Argo CD account {name} cannot log in"),
            format!("name one of these with --username: {}", able.join(", ")),
        )),
        (None, _) => Err(Fault::config(
            "admin is disabled, and several other accounts can log in",
            format!("name one with --username: {}", able.join(", ")),
        )),
    }
}

pub(super) async fn token(server: &dyn LendingServer, wanted: Option<&str>) -> Result<String, Fault> {
    let (settings, secret) = tokio::try_join!(server.config_map("argocd-cm"), server.secret("argocd-secret"))?;
    let account = account(&settings, wanted)?;
    let no_key = || {
        Fault::new(
            Kind::Server,
            "argocd-secret has no signing key yet",
            "wait for the local argocd-server to write one",
        )
    };
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.get(SIGNING_KEY).ok_or_else(no_key)?);
    // A token older than its account's password is refused, and the cluster's clock may be ahead of ours.
    let changed = secret.get(&if account == "admin" {
        "admin.passwordMtime".to_owned()
    } else {
        format!("accounts.{account}.passwordMtime")
    });
    let changed = changed.and_then(|time| String::from_utf8_lossy(time).parse::<Timestamp>().ok()).unwrap_or_default();
    let issued = Timestamp::now().max(changed).as_second();
    let claims = json!({ "iss": "argocd", "sub": format!("{account}:login"), "jti": text::secret()?, "iat": issued, "exp": issued + LIFETIME_SECONDS });
    let signed = [json!({ "alg": "HS256", "typ": "JWT" }), claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(hmac::sign(&key, signed.as_bytes()))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn admin_comes_first_and_no_other_account_is_guessed_at() {
        let choose = |pairs: &[(&str, &str)], wanted| {
            account(&pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect(), wanted).ok()
        };
        let (no_admin, ci, ops) =
            (("admin.enabled", "false"), ("accounts.ci", "apiKey, login"), ("accounts.ops", "login"));
        assert_eq!(choose(&[ci], None).as_deref(), Some("admin"));
        assert_eq!(choose(&[no_admin, ci, ops, ("accounts.ops.enabled", "false")], None).as_deref(), Some("ci"));
        assert_eq!(choose(&[no_admin, ci, ops], Some("ops")).as_deref(), Some("ops"));
        assert_eq!(choose(&[no_admin, ci, ops], None), None);
        assert_eq!(choose(&[no_admin, ("accounts.ci", "apiKey")], None), None);
    }
}
