//! Finds the Argo CD token where the CLI does, for calls that we make as the user.

use std::path::{Path, PathBuf};

use super::{
    LOCAL_TOKEN_PREFIX,
    cli_config::{Login, logins_in, users_config},
    saved::{is_another_targets, known_login},
};
use crate::base::text;

pub struct CliToken {
    pub value: String,
    pub origin: String,
}

/// The token that the CLI would send to `address`, unless it is known to be another target's.
pub fn cli_token(folder: Option<&Path>, address: &str) -> Option<CliToken> {
    let options = std::env::var("ARGOCD_OPTS").ok().and_then(|options| shlex::split(&options)).unwrap_or_default();
    let option = |flag| text::option_value(&options, flag).map(str::to_owned);
    let given =
        [(option("--auth-token"), "ARGOCD_OPTS"), (std::env::var("ARGOCD_AUTH_TOKEN").ok(), "ARGOCD_AUTH_TOKEN")];
    let given = given.into_iter().find_map(|(value, origin)| {
        let value = value?.trim().to_owned();
        (!value.is_empty() && !value.starts_with(LOCAL_TOKEN_PREFIX)).then(|| CliToken { value, origin: origin.into() })
    });
    given.or_else(|| {
        let config = option("--config").map(PathBuf::from).or_else(users_config);
        let mut saved = config.map(|config| logins_in(&config)).unwrap_or_default();
        let mut take = |fits: &dyn Fn(&Login) -> bool| saved.extract_if(.., |login| fits(login)).next();
        let may_be_ours = |login: &Login| folder.is_none_or(|folder| !is_another_targets(login, folder));
        let login = match option("--argocd-context") {
            Some(name) => take(&|login| login.context == name),
            None => take(&|login| login.server == address && may_be_ours(login))
                .or_else(|| known_login(folder?))
                .or_else(|| take(&|login| login.is_current && may_be_ours(login))),
        }?;
        Some(CliToken { value: login.token().to_owned(), origin: format!("the saved login {}", login.context) })
    })
}
