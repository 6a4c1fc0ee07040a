//! Gives the `argocd` CLI a config folder for each target, holding that target's login and nothing else.
//!
//! The CLI's own config cannot be used under `exec` or `env`: a context saved by `argocd login --core` overrides any
//! address, and any other context's token is sent to whatever address is given. The user's files are only ever read.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Mutex,
};

use serde_json::{Value, json};

use super::LOCAL_TOKEN_PREFIX;
use crate::base::{files, lock, platform, text};

/// Digests of tokens and addresses that were this target's, oldest first.
const RECORD: &str = "known";
const RECORD_LIMIT: usize = 256;
const CONTEXT: &str = "argotether";

/// One target's folder.
pub struct Logins {
    pub folder: PathBuf,
    /// What this process has already put on record.
    noted: Mutex<Vec<String>>,
}

impl Logins {
    /// `identity` is whatever tells this Argo CD from every other.
    pub fn open(identity: &str) -> io::Result<Self> {
        let folder = files::state_folder()?.join("logins").join(text::digest(identity));
        platform::create_private_folder(&folder)?;
        Ok(Self { folder, noted: Mutex::default() })
    }

    /// Records that this target issued or accepted a token.
    pub fn note(&self, token: &str) {
        let mut noted = lock(&self.noted);
        if noted.len() < RECORD_LIMIT && !noted.iter().any(|known| known == token) {
            noted.push(token.to_owned());
            let _ = record(&self.folder, token);
        }
    }
}

fn records(folder: &Path) -> Vec<String> {
    files::read_text(&folder.join(RECORD)).unwrap_or_default().lines().map(str::to_owned).collect()
}

fn record(folder: &Path, fact: &str) -> io::Result<()> {
    let (mut known, digest) = (records(folder), text::digest(fact));
    if known.contains(&digest) {
        return Ok(());
    }
    known.push(digest);
    files::write_private(&folder.join(RECORD), known[known.len().saturating_sub(RECORD_LIMIT)..].join("\n").as_bytes())
}

/// Where the CLI keeps its config when left to itself.
fn users_config() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let home = std::env::home_dir()?;
    let legacy = Some(home.join(".argocd")).filter(|folder| folder.exists());
    let usual = || variable("XDG_CONFIG_HOME").unwrap_or(home.join(".config")).join("argocd");
    Some(variable("ARGOCD_CONFIG_DIR").or(legacy).unwrap_or_else(usual).join("config"))
}

struct Login {
    context: String,
    server: String,
    user: Value,
    is_current: bool,
}

impl Login {
    fn token(&self) -> &str {
        self.user["auth-token"].as_str().unwrap_or_default()
    }

    /// Whether a target other than the one with this folder has issued or accepted it.
    fn is_another_targets(&self, folder: &Path) -> bool {
        let digest = text::digest(self.token());
        let mut siblings = folder.parent().and_then(|all| all.read_dir().ok()).into_iter().flatten().flatten();
        siblings.any(|sibling| sibling.path() != folder && records(&sibling.path()).contains(&digest))
    }
}

/// The saved contexts that have a token.
fn logins_in(config: &Path) -> Vec<Login> {
    let config: Value =
        files::read_text(config).ok().and_then(|text| serde_saphyr::from_str(&text).ok()).unwrap_or_default();
    let list = |name: &str| config[name].as_array().cloned().unwrap_or_default();
    let login = |context: Value| {
        let user =
            list("users").into_iter().find(|user| user["name"] == context["user"] && user["auth-token"].is_string())?;
        Some(Login {
            context: context["name"].as_str().unwrap_or_default().to_owned(),
            server: context["server"].as_str()?.to_owned(),
            user,
            is_current: context["name"] == config["current-context"],
        })
    };
    list("contexts").into_iter().filter_map(login).collect()
}

/// The token in a folder that has been prepared.
pub fn token_in(folder: &Path) -> Option<String> {
    Some(logins_in(&folder.join("config")).pop()?.token().to_owned())
}

/// The newest login that is known to be this target's.
fn known_login(folder: &Path) -> Option<Login> {
    let known = records(folder);
    let rank = |fact: &str| known.iter().position(|digest| *digest == text::digest(fact));
    // An SSO login or refresh never passes through us; it is ours if it was made for an address that we handed out.
    let ours = logins_in(&folder.join("config")).into_iter().filter_map(|login| {
        let is_for_us = login.is_current
            && (login.server == CONTEXT || rank(&login.server).is_some())
            && !login.is_another_targets(folder);
        Some((rank(login.token()).or(is_for_us.then_some(usize::MAX))?, login))
    });
    let theirs = users_config().map(|config| logins_in(&config)).unwrap_or_default();
    let theirs = theirs.into_iter().filter_map(|login| Some((rank(login.token())?, login)));
    theirs.chain(ours).max_by_key(|(rank, _)| *rank).map(|(_, login)| login)
}

/// Leaves the folder's config with this target's login, for a CLI sent to `address`.
pub fn prepare(folder: &Path, address: &str) -> io::Result<()> {
    let mut user = known_login(folder).map_or_else(|| json!({}), |login| login.user);
    user["name"] = CONTEXT.into();
    let config = json!({
        "current-context": CONTEXT,
        "contexts": [{ "name": CONTEXT, "server": CONTEXT, "user": CONTEXT }],
        "servers": [{ "server": CONTEXT }],
        "users": [user],
    });
    record(folder, address)?;
    files::write_private(&folder.join("config"), format!("{config:#}\n").as_bytes())
}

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
        let may_be_ours = |login: &Login| folder.is_none_or(|folder| !login.is_another_targets(folder));
        let login = match option("--argocd-context") {
            Some(name) => take(&|login| login.context == name),
            None => take(&|login| login.server == address && may_be_ours(login))
                .or_else(|| known_login(folder?))
                .or_else(|| take(&|login| login.is_current && may_be_ours(login))),
        }?;
        Some(CliToken { value: login.token().to_owned(), origin: format!("the saved login {}", login.context) })
    })
}
