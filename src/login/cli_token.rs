//! Finds the Argo CD token where the CLI does, for calls that we make as the user.

use std::path::{Path, PathBuf};

use super::{
    cli_config::{Login, logins_in, users_config},
    own_part,
    saved::{is_another_targets, known_login},
};
use crate::base::text;

pub struct CliToken {
    pub value: String,
    pub origin: String,
}

fn option(flag: &str) -> Option<String> {
    let options = shlex::split(&std::env::var("ARGOCD_OPTS").ok()?)?;
    text::option_value(&options, flag).map(str::to_owned)
}

/// The user's own token in the environment, which the CLI prefers to any saved login.
pub fn given_token() -> Option<CliToken> {
    let given =
        [(option("--auth-token"), "ARGOCD_OPTS"), (std::env::var("ARGOCD_AUTH_TOKEN").ok(), "ARGOCD_AUTH_TOKEN")];
    given
        .into_iter()
        .find_map(|(value, origin)| Some(CliToken { value: own_part(value?.trim())?.into(), origin: origin.into() }))
}

/// Whether the environment says how to log in, which comes before a login of ours. Terraform reads the second.
pub fn has_own_credentials() -> bool {
    given_token().is_some() || std::env::var_os("ARGOCD_AUTH_USERNAME").is_some_and(|name| !name.is_empty())
}

/// The token that the CLI would send to `address`, unless it is known to be another target's. A saved login names its
/// server, so for a target that is a URL, one for any other server is.
pub fn cli_token(folder: Option<&Path>, address: &str, is_by_url: bool) -> Option<CliToken> {
    given_token().or_else(|| {
        let config = option("--config").map(PathBuf::from).or_else(users_config);
        let mut saved = config.map(|config| logins_in(&config)).unwrap_or_default();
        let mut take = |fits: &dyn Fn(&Login) -> bool| saved.extract_if(.., |login| fits(login)).next();
        let may_be_ours = |login: &Login| folder.is_none_or(|folder| !is_another_targets(login, folder));
        let login = match option("--argocd-context") {
            Some(name) => take(&|login| login.context == name),
            None => take(&|login| login.server == address && may_be_ours(login))
                .or_else(|| known_login(folder?))
                .or_else(|| take(&|login| login.is_current && !is_by_url && may_be_ours(login))),
        }?;
        Some(CliToken { value: login.token().to_owned(), origin: format!("the saved login {}", login.context) })
    })
}
