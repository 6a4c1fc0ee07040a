//! Who may borrow the daemon's access: whoever shows the local token, or a browser that followed a one-time link.

use std::{collections::VecDeque, path::Path, sync::Mutex, time::Duration};

use http::{HeaderMap, header};
use tokio::time::Instant;

use crate::{
    argo::caller,
    base::{Fault, files, lock, platform, push_within, text},
};

/// Lets `env` recognise a token that an earlier `env` left in the shell.
pub const LOCAL_TOKEN_PREFIX: &str = "argotether-";
const SHORTEST_TOKEN: usize = 16;
const LINK_LIFETIME: Duration = Duration::from_secs(120);
const LINK_LIMIT: usize = 8;

pub struct LocalAccess {
    pub token: String,
    /// Browsers send a cookie to every port of localhost, so theirs is a second secret, with a name of its own.
    cookie: String,
    links: Mutex<VecDeque<(String, Instant)>>,
}

impl LocalAccess {
    /// A token that is already in `shared_file` is kept, so that the other container's copy outlives a restart.
    pub fn new(shared_file: Option<&Path>, address: &str) -> Result<Self, Fault> {
        let fresh = format!("{LOCAL_TOKEN_PREFIX}{}", text::secret()?);
        let token = match shared_file {
            None => fresh,
            Some(path) => keep_in(path, fresh).map_err(|error| {
                Fault::config(
                    format!("cannot use {} for the local token: {error}", path.display()),
                    "give --local-token-file a path that we can write, or remove the file",
                )
            })?,
        };
        Ok(Self {
            token,
            cookie: format!("argotether-{}={}", text::digest(address), text::secret()?),
            links: Mutex::default(),
        })
    }

    pub fn admits(&self, headers: &HeaderMap) -> bool {
        let texts = |name| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
        let mut cookies = texts(header::COOKIE).flat_map(|all| all.split(';'));
        caller::token(headers).is_some_and(|token| text::is_same_secret(&token, &self.token))
            || cookies.any(|cookie| text::is_same_secret(cookie.trim(), &self.cookie))
    }

    /// The code for a link that works once, for two minutes.
    pub fn invite(&self) -> Result<String, Fault> {
        let code = text::secret()?;
        push_within(&mut lock(&self.links), (code.clone(), Instant::now()), LINK_LIMIT);
        Ok(code)
    }

    /// The `Set-Cookie` value that a link's code earns.
    pub fn redeem(&self, code: &str) -> Option<String> {
        let mut links = lock(&self.links);
        let place = links.iter().position(|(known, _)| text::is_same_secret(known, code))?;
        links
            .remove(place)
            .filter(|(_, made)| made.elapsed() < LINK_LIFETIME)
            .map(|_| format!("{}; Path=/; HttpOnly; SameSite=Lax", self.cookie))
    }

    pub fn sign_out(&self) -> String {
        format!("{}=; Path=/; Max-Age=0", self.cookie.split('=').next().unwrap_or_default())
    }
}

fn keep_in(path: &Path, fresh: String) -> std::io::Result<String> {
    if path.metadata().is_ok_and(|found| found.len() > 0) {
        platform::require_trusted_owner(path)?;
        let kept = Some(files::read_token(path)?).filter(|token| token.len() >= SHORTEST_TOKEN);
        return kept.ok_or_else(|| std::io::Error::other("the token in it is shorter than 16 characters"));
    }
    files::write_private(path, fresh.as_bytes())?;
    platform::share_with_pod(path)?;
    Ok(fresh)
}
