//! Who may borrow the daemon's access: whoever shows the local token, or a browser that followed a one-time link.

use std::{collections::VecDeque, path::Path, sync::Mutex, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue, header};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    argo::caller,
    base::{Fault, files, lock, platform, push_within, text},
};

/// Lets `env` recognise a token that an earlier `env` left in the shell.
pub const LOCAL_TOKEN_PREFIX: &str = "argotether-";
/// Where only a gateway's login is lent, a client's own token follows the local one, after this.
const OWN_TOKEN_AFTER: char = '~';
const SHORTEST_TOKEN: usize = 16;
const LINK_LIFETIME: Duration = Duration::from_secs(120);
const LINK_LIMIT: usize = 8;

/// The one token that a client can send, for the daemon and for Argo CD.
pub fn join_tokens(local: &str, own: Option<&str>) -> String {
    own.map_or_else(|| local.to_owned(), |own| format!("{local}{OWN_TOKEN_AFTER}{own}"))
}

/// The user's own token, in a variable that `env` or `exec` may have set.
pub fn own_part(token: &str) -> Option<&str> {
    let own = if token.starts_with(LOCAL_TOKEN_PREFIX) { token.split_once(OWN_TOKEN_AFTER)?.1 } else { token };
    Some(own).filter(|own| !own.is_empty())
}

/// What the daemon lends.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loan {
    /// An Argo CD login, in place of the clients' own.
    #[default]
    Login,
    /// Only the way through a gateway.
    Passage,
    /// The same, and the processes that it has started need no local token for it.
    PassageToOwnCommand,
}

pub struct LocalAccess {
    pub token: String,
    pub loan: Loan,
    /// Browsers send a cookie to every port of localhost, so theirs is a second secret, with a name of its own.
    cookie: String,
    links: Mutex<VecDeque<(String, Instant)>>,
}

pub enum Unwrapped {
    /// It has shown no local secret.
    Stranger,
    /// Any credentials that it has left are its own.
    Own,
    /// This header had the local token alone, after that text.
    Bare(HeaderName, &'static str),
}

impl LocalAccess {
    /// A token that is already in `shared_file` is kept, so that the other container's copy outlives a restart.
    pub fn new(shared_file: Option<&Path>, address: &str, loan: Loan) -> Result<Self, Fault> {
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
            loan,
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

    /// Takes the local secrets out of a request, and leaves it the client's own token.
    pub fn unwrap_token(&self, headers: &mut HeaderMap) -> Unwrapped {
        let mut found = if self.admits(headers) { Unwrapped::Own } else { Unwrapped::Stranger };
        for (name, before) in caller::TOKEN_SOURCES {
            let token = headers.get(&name).and_then(|value| value.to_str().ok()?.strip_prefix(before));
            let parts = token.and_then(|token| token.split_at_checked(self.token.len()));
            let Some((_, rest)) = parts.filter(|(local, _)| text::is_same_secret(local, &self.token)) else { continue };
            let own = rest.strip_prefix(OWN_TOKEN_AFTER).and_then(|own| format!("{before}{own}").parse().ok());
            found = if let Some(own) = own {
                headers.insert(name, own);
                Unwrapped::Own
            } else {
                headers.remove(&name);
                Unwrapped::Bare(name, before)
            };
        }
        let lines = headers.get_all(header::COOKIE).iter().flat_map(|line| line.as_bytes().split(|c| *c == b';'));
        // A browser also sends those of the daemons on other ports.
        let kept: Vec<_> =
            lines.map(<[u8]>::trim_ascii).filter(|it| !it.starts_with(LOCAL_TOKEN_PREFIX.as_bytes())).collect();
        match HeaderValue::from_bytes(&kept.join(&b"; "[..])).ok().filter(|kept| !kept.is_empty()) {
            Some(kept) => headers.insert(header::COOKIE, kept),
            None => headers.remove(header::COOKIE),
        };
        found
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
