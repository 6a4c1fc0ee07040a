//! Which Argo CD credentials the daemon lends, if any.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{Concealed, options::LendingOptions};
use crate::base::{Fault, files};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lending {
    Token(Origin),
    Command(Concealed),
    Password {
        user: String,
        password: Origin,
    },
    /// Signed by us, in core mode.
    Minted {
        account: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    File(PathBuf),
    Secret { name: String, key: String },
}

impl Lending {
    pub(super) fn chosen(options: &LendingOptions, is_core: bool) -> Result<Option<Self>, Fault> {
        let file = |path: &PathBuf| Origin::File(files::absolute(path));
        let with_password =
            |password| Self::Password { user: options.username.clone().unwrap_or("admin".into()), password };
        let initial = Origin::Secret { name: "argocd-initial-admin-secret".into(), key: "password".into() };
        let given = [
            ("--core", is_core.then(|| Self::Minted { account: options.username.clone() })),
            ("--token-file", options.token_file.as_ref().map(file).map(Self::Token)),
            ("--token-secret", options.token_secret.as_deref().map(secret).transpose()?.map(Self::Token)),
            ("--token-command", options.token_command.clone().map(Self::Command)),
            ("--password-file", options.password_file.as_ref().map(file).map(with_password)),
            ("--password-secret", options.password_secret.as_deref().map(secret).transpose()?.map(with_password)),
            ("--initial-admin", (options.initial_admin == Some(true)).then(|| with_password(initial))),
        ];
        let (flags, mut sources): (Vec<_>, Vec<_>) =
            given.into_iter().filter_map(|(flag, source)| Some((flag, source?))).unzip();
        match sources.pop() {
            _ if flags.len() > 1 => {
                Err(Fault::config(format!("{} each say how to log in", flags.join(" and ")), "give only one"))
            }
            None | Some(Self::Token(_) | Self::Command(_)) if options.username.is_some() => Err(Fault::config(
                "--username has no password to go with it",
                "add --password-file or --password-secret, or drop it",
            )),
            source => Ok(source),
        }
    }
}

fn secret(reference: &str) -> Result<Origin, Fault> {
    let is_name =
        |part: &str| !part.is_empty() && part.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c));
    match reference.split_once(['/', ':']) {
        Some((name, key)) if is_name(name) && is_name(key) => Ok(Origin::Secret { name: name.into(), key: key.into() }),
        _ => Err(Fault::config(
            format!("{reference:?} does not name a key of a Secret"),
            "write it as NAME/KEY, like ci-login/token",
        )),
    }
}

impl fmt::Display for Lending {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Token(Origin::File(path)) => write!(out, "{}", path.display()),
            Self::Token(Origin::Secret { name, key }) => write!(out, "the Secret {name}/{key}"),
            Self::Command(_) => write!(out, "--token-command"),
            Self::Password { user, .. } => write!(out, "logging in as {user}"),
            Self::Minted { .. } => write!(out, "the key in argocd-secret"),
        }
    }
}
