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

/// Each saved context's server and user entry, and whether it is the current one.
fn logins_in(config: &Path) -> Vec<(String, Value, bool)> {
    let config: Value =
        files::read_text(config).ok().and_then(|text| serde_saphyr::from_str(&text).ok()).unwrap_or_default();
    let list = |name: &str| config[name].as_array().cloned().unwrap_or_default();
    let login = |context: Value| {
        let user =
            list("users").into_iter().find(|user| user["name"] == context["user"] && user["auth-token"].is_string())?;
        Some((context["server"].as_str()?.to_owned(), user, context["name"] == config["current-context"]))
    };
    list("contexts").into_iter().filter_map(login).collect()
}

/// The token in a folder that has been prepared.
pub fn token_in(folder: &Path) -> Option<String> {
    Some(logins_in(&folder.join("config")).pop()?.1["auth-token"].as_str()?.to_owned())
}

/// Leaves the folder's config with the newest login that is known to be this target's, for a CLI sent to `address`.
pub fn prepare(folder: &Path, address: &str) -> io::Result<()> {
    let (path, known) = (folder.join("config"), records(folder));
    let rank = |fact: &str| known.iter().position(|digest| *digest == text::digest(fact));
    let token_rank = |user: &Value| rank(user["auth-token"].as_str().unwrap_or_default());
    let is_another_targets = |user: &Value| {
        let digest = text::digest(user["auth-token"].as_str().unwrap_or_default());
        let mut siblings = folder.parent().and_then(|all| all.read_dir().ok()).into_iter().flatten().flatten();
        siblings.any(|sibling| sibling.path() != folder && records(&sibling.path()).contains(&digest))
    };
    // An SSO login or refresh never passes through us; it is ours if it was made for an address that we handed out.
    let ours = logins_in(&path).into_iter().filter_map(|(server, user, is_current)| {
        let is_for_us = is_current && (server == CONTEXT || rank(&server).is_some()) && !is_another_targets(&user);
        Some((token_rank(&user).or(is_for_us.then_some(usize::MAX))?, user))
    });
    let theirs = users_config().map(|config| logins_in(&config)).unwrap_or_default();
    let theirs = theirs.into_iter().filter_map(|(_, user, _)| Some((token_rank(&user)?, user)));
    let mut user = theirs.chain(ours).max_by_key(|(rank, _)| *rank).map_or_else(|| json!({}), |(_, user)| user);
    user["name"] = CONTEXT.into();
    let config = json!({
        "current-context": CONTEXT,
        "contexts": [{ "name": CONTEXT, "server": CONTEXT, "user": CONTEXT }],
        "servers": [{ "server": CONTEXT }],
        "users": [user],
    });
    record(folder, address)?;
    files::write_private(&path, format!("{config:#}\n").as_bytes())
}
