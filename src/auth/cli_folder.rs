//! Gives the `argocd` CLI a config folder for each target, holding that target's login and nothing else.
//!
//! The CLI's own config cannot be used under `exec` or `env`: a context saved by `argocd login --core` overrides any
//! address, and any other context's token is sent to whatever address is given. The user's files are only ever read.

use std::{
    collections::HashSet,
    io,
    path::{Path, PathBuf},
    sync::Mutex,
};

use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    LoginFolder,
    cli_config::{CliLogin, logins_in, users_config, wants_prompts},
    jwt::Claims,
    sessions::{self, SessionService},
};
use crate::base::{self, Fault, files, limits, lock, text};

/// Digests of tokens and addresses that were this target's, oldest first.
const RECORD: &str = "known";
const RECORD_LIMIT: usize = 256;
/// What the config calls the server. Given no name, the CLI takes `ARGOCD_SERVER` even for `relogin`, so commands on
/// different ports can share one folder. Format version 1 wrote the second.
const OUR_SERVER: [&str; 2] = ["", "argotether"];

/// A record is read and written back whole, so two threads must not do that at once.
static RECORDING: Mutex<()> = Mutex::new(());

/// The CLI's part of one target's folder.
pub struct CliLogins {
    pub folder: LoginFolder,
    /// The tokens that this process has already looked into.
    judged: Mutex<HashSet<String>>,
    judging: tokio::sync::Mutex<()>,
}

impl CliLogins {
    pub fn new(folder: LoginFolder) -> Self {
        Self { folder, judged: Mutex::default(), judging: tokio::sync::Mutex::default() }
    }

    /// Records that this target has issued a token.
    pub async fn note(&self, token: &str) {
        let folder = self.folder.clone();
        let token = token.to_owned();
        let _ = base::blocking(move || {
            let _alone = lock(&RECORDING);
            record(folder.path(), &token)
        })
        .await;
    }

    pub fn is_new(&self, token: &str) -> bool {
        let judged = lock(&self.judged);
        judged.len() < RECORD_LIMIT && !judged.contains(token)
    }

    /// Records a client's token if Argo CD knows its user. That a call is not refused shows nothing, since with
    /// anonymous access on not even another server's token is.
    pub async fn note_if_accepted(&self, token: &str, argocd: &dyn SessionService) {
        // One token is looked into at a time. Another is still new at its next call.
        let Ok(_alone) = self.judging.try_lock() else { return };
        let folder = self.folder.clone();
        if !base::blocking(move || records(folder.path())).await.contains(&text::digest(token)) {
            match timeout(limits::GRACE, sessions::user_of(argocd, token)).await {
                Ok(Ok(Some(_))) => self.note(token).await,
                Ok(Ok(None)) => {}
                _ => return,
            }
        }
        lock(&self.judged).insert(token.to_owned());
    }
}

fn interim_root() -> Result<PathBuf, Fault> {
    Ok(files::runtime_folder()?.join("interim"))
}

/// The CLI's folder for the target with this name and address, while that has not been found or needs no folder. A
/// login that is made in it is taken over by the target that has issued or accepted it.
pub fn interim_folder(target: &str) -> Result<PathBuf, Fault> {
    Ok(interim_root()?.join(text::digest(target)))
}

/// Removes the CLI's login from a target's folder. Returns whether there was one.
pub fn forget(folder: &Path) -> io::Result<bool> {
    let Some(login) = logins_in(&folder.join("config")).into_iter().next() else { return Ok(false) };
    write_config(folder, &login.context, Security::Verified, json!({})).map(|()| true)
}

fn records(folder: &Path) -> Vec<String> {
    files::read_text(&folder.join(RECORD)).unwrap_or_default().lines().map(str::to_owned).collect()
}

fn record(folder: &Path, fact: &str) -> io::Result<()> {
    let mut known = records(folder);
    let digest = text::digest(fact);
    if known.contains(&digest) {
        return Ok(());
    }
    known.push(digest);
    files::write_private(&folder.join(RECORD), known[known.len().saturating_sub(RECORD_LIMIT)..].join("\n").as_bytes())
}

/// The token of the target with this folder.
pub fn token_in(folder: &Path) -> Option<String> {
    Some(known_login(folder)?.token().to_owned())
}

/// Whether the CLI would renew that login at an identity provider.
pub fn is_renewable(folder: &Path) -> bool {
    known_login(folder).is_some_and(|login| login.user["refresh-token"].as_str().is_some_and(|token| !token.is_empty()))
}

/// Whether the target with this folder has issued or accepted it, or is at the URL that it was saved for.
pub(super) fn is_known(login: &CliLogin, folder: &Path) -> bool {
    records(folder).contains(&text::digest(login.token())) || is_for_url(login, folder)
}

fn is_for_url(login: &CliLogin, folder: &Path) -> bool {
    folder.ends_with(text::digest(&LoginFolder::url_identity(&login.url)))
}

/// Whether a target other than the one with this folder has issued or accepted it.
fn is_another_targets(login: &CliLogin, folder: &Path) -> bool {
    let digest = text::digest(login.token());
    let mut siblings = folder.parent().and_then(|all| all.read_dir().ok()).into_iter().flatten().flatten();
    siblings.any(|sibling| sibling.path() != folder && records(&sibling.path()).contains(&digest))
}

/// The newest login that is known to be this target's.
pub(super) fn known_login(folder: &Path) -> Option<CliLogin> {
    let known = records(folder);
    let rank = |fact: &str| known.iter().position(|digest| *digest == text::digest(fact));
    // An SSO login or refresh never passes through us; it is ours if it was made for an address that we handed out.
    let ours = logins_in(&folder.join("config")).into_iter().filter_map(|login| {
        let is_for_us = login.is_current
            && (OUR_SERVER.contains(&login.server.as_str()) || rank(&login.server).is_some())
            && !is_another_targets(&login, folder);
        Some((rank(login.token()).or(is_for_us.then_some(usize::MAX))?, login))
    });
    let theirs = users_config()
        .filter(|config| !config.starts_with(folder))
        .map(|config| logins_in(&config))
        .unwrap_or_default();
    let (direct, theirs): (Vec<_>, Vec<_>) = theirs.into_iter().partition(|login| is_for_url(login, folder));
    // A refresh token is spent by its use, so it stays in the one config that has it.
    let without_refresh = |login: CliLogin| CliLogin { user: json!({ "auth-token": login.token() }), ..login };
    // Format version 1 copied it here too.
    let originals: Vec<_> =
        theirs.iter().map(|login| login.user["refresh-token"].clone()).filter(Value::is_string).collect();
    let is_copy = |login: &CliLogin| originals.contains(&login.user["refresh-token"]);
    let ours = ours.map(|(rank, login)| (rank, if is_copy(&login) { without_refresh(login) } else { login }));
    let interim = interim_root().ok().and_then(|root| root.read_dir().ok()).into_iter().flatten().flatten();
    let others = theirs.into_iter().chain(interim.flat_map(|entry| logins_in(&entry.path().join("config"))));
    let others = others.filter_map(|login| Some((rank(login.token())?, without_refresh(login))));
    let recorded = others.chain(ours).max_by_key(|(rank, _)| *rank).map(|(_, login)| login);
    let direct = direct.into_iter().map(without_refresh);
    recorded.into_iter().chain(direct).max_by_key(|login| Claims::of(login.token()).issued_at())
}

/// How the CLI is to treat the listener.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Security {
    Verified,
    Insecure,
    Plaintext,
}

/// Leaves the folder's config with this target's login, for a CLI sent to `address`.
pub fn prepare(folder: &Path, address: &str, security: Security) -> io::Result<()> {
    let user = known_login(folder).map_or_else(|| json!({}), |login| login.user);
    record(folder, address)?;
    write_config(folder, address, security, user)
}

pub fn prepare_without_login(folder: &Path, address: &str, security: Security) -> io::Result<()> {
    write_config(folder, address, security, json!({}))
}

/// `argocd logout` dials the context's name (`cmd/argocd/commands/logout.go`), so that is the address.
fn write_config(folder: &Path, address: &str, security: Security, mut user: Value) -> io::Result<()> {
    user["name"] = address.into();
    // `relogin` takes these two from here alone, and not from `ARGOCD_OPTS`.
    let insecure = security == Security::Insecure;
    let plain_text = security == Security::Plaintext;
    let config = json!({
        "current-context": address,
        "contexts": [{ "name": address, "server": OUR_SERVER[0], "user": address }],
        "servers": [{ "server": OUR_SERVER[0], "insecure": insecure, "plain-text": plain_text }],
        "users": [user],
        "prompts-enabled": wants_prompts(),
    });
    files::write_private(&folder.join("config"), format!("{config:#}\n").as_bytes())
}
