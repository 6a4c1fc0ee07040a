//! Who may borrow the daemon's access: whoever shows the local token, or a browser that followed a one-time link.

use std::{collections::VecDeque, path::Path, sync::Mutex, time::Duration};

use aws_lc_rs::hmac;
use http::{HeaderMap, HeaderName, HeaderValue, header};
use memchr::memmem;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    argo::caller,
    base::{Fault, files, lock, platform, push_within, text},
};

/// Lets `env` recognise a token that an earlier `env` left in the shell.
const LOCAL_TOKEN_PREFIX: &str = "argotether-";
/// Where only a gateway's login is lent, a client's own token follows the local one, after this.
const OWN_TOKEN_AFTER: char = '~';
const SHORTEST_TOKEN: usize = 16;
const LINK_LIFETIME: Duration = Duration::from_secs(120);
const LINK_LIMIT: usize = 8;

/// The one token that a client can send, for the daemon and for Argo CD. With an empty `own`, it passes as nobody.
pub fn join_tokens(local: &str, own: Option<&str>) -> String {
    own.map_or_else(|| local.to_owned(), |own| format!("{local}{OWN_TOKEN_AFTER}{own}"))
}

/// Whether it is some daemon's local token, with or without a client's own after it.
pub fn is_local_token(token: &str) -> bool {
    token.starts_with(LOCAL_TOKEN_PREFIX)
}

/// The user's own token, in a variable that `env` or `exec` may have set.
pub fn own_part(token: &str) -> Option<&str> {
    let own = if is_local_token(token) { token.split_once(OWN_TOKEN_AFTER)?.1 } else { token };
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
    /// Absent where any client may pass with a login of its own, and only a stored login is lent.
    pub loan: Option<Loan>,
    /// Browsers send a cookie to every port of localhost, so theirs is a second secret, with a name of its own.
    cookie: String,
    links: Mutex<VecDeque<(String, Instant)>>,
}

pub enum Unwrapped {
    /// It has shown no local secret.
    Stranger,
    /// It has shown the local token of another target, or of an earlier start.
    Stale,
    /// It has a local token where none is looked for, and from where it would reach Argo CD.
    Misplaced,
    /// It has shown the local token with one of its own.
    Own,
    /// It has shown the cookie of `argotether open`.
    Cookie,
    /// It has shown such a cookie from an earlier start.
    StaleCookie,
    /// This header had the local token alone, after that text.
    Bare(HeaderName, &'static str),
}

impl LocalAccess {
    /// A token that is already in `shared_file` is kept, so that the other container's copy outlives a restart.
    /// With `identity`, the token is the same at every start of that target, so that a prepared shell outlives one too.
    pub fn new(
        shared_file: Option<&Path>,
        identity: Option<&str>,
        address: &str,
        loan: Option<Loan>,
    ) -> Result<Self, Fault> {
        let fresh = format!("{LOCAL_TOKEN_PREFIX}{}", identity.and_then(lasting_secret).map_or_else(text::secret, Ok)?);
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
        self.is_shown_in(headers) || self.has_cookie(headers)
    }

    /// Whether the request's token is the local one alone.
    pub fn is_shown_in(&self, headers: &HeaderMap) -> bool {
        caller::token(headers).is_some_and(|token| text::is_same_secret(&token, &self.token))
    }

    fn has_cookie(&self, headers: &HeaderMap) -> bool {
        cookies(headers).any(|cookie| text::is_same_secret(cookie, &self.cookie))
    }

    /// Takes the local secrets out of a request, and leaves it the client's own token.
    pub fn unwrap_token(&self, headers: &mut HeaderMap) -> Unwrapped {
        let mut found = if self.has_cookie(headers) {
            Unwrapped::Cookie
        } else if cookies(headers).any(|cookie| cookie.starts_with(self.cookie_start().as_bytes())) {
            Unwrapped::StaleCookie
        } else {
            Unwrapped::Stranger
        };
        for (name, before) in caller::TOKEN_SOURCES {
            let Some(token) = headers.get(&name).and_then(|value| value.to_str().ok()?.strip_prefix(before)) else {
                continue;
            };
            let parts = token.split_at_checked(self.token.len());
            let Some((_, rest)) = parts.filter(|(local, _)| text::is_same_secret(local, &self.token)) else {
                if is_local_token(token) {
                    return Unwrapped::Stale;
                }
                continue;
            };
            let own = rest.strip_prefix(OWN_TOKEN_AFTER);
            found = if own.is_some() { Unwrapped::Own } else { Unwrapped::Bare(name.clone(), before) };
            match own.filter(|own| !own.is_empty()).and_then(|own| format!("{before}{own}").parse().ok()) {
                Some(own) => headers.insert(name, own),
                None => headers.remove(name),
            };
        }
        // A browser also sends those of the daemons on other ports.
        let is_local = |cookie: &[u8]| cookie.starts_with(LOCAL_TOKEN_PREFIX.as_bytes());
        if cookies(headers).any(is_local) {
            let kept: Vec<_> = cookies(headers).filter(|cookie| !is_local(cookie)).collect();
            match HeaderValue::from_bytes(&kept.join(&b"; "[..])).ok().filter(|kept| !kept.is_empty()) {
                Some(kept) => headers.insert(header::COOKIE, kept),
                None => headers.remove(header::COOKIE),
            };
        }
        let is_left = |(name, value): (&HeaderName, &HeaderValue)| {
            let has = |text: &str| memmem::find(value.as_bytes(), text.as_bytes()).is_some();
            caller::CREDENTIAL_HEADERS.contains(name)
                && has(LOCAL_TOKEN_PREFIX)
                && (name != header::COOKIE || has(&format!("argocd.token={LOCAL_TOKEN_PREFIX}")))
        };
        if headers.iter().any(is_left) { Unwrapped::Misplaced } else { found }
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
        format!("{}; Path=/; Max-Age=0", self.cookie_start())
    }

    fn cookie_start(&self) -> &str {
        self.cookie.split_inclusive('=').next().unwrap_or_default()
    }
}

fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(header::COOKIE).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|c| *c == b';')).map(<[u8]>::trim_ascii)
}

/// One key for the user gives each target a secret of its own. `None` where no state can be kept.
fn lasting_secret(identity: &str) -> Option<String> {
    let path = files::state_folder().ok()?.join("local-key");
    if !path.exists() {
        let _ = files::create_private(&path, text::secret().ok()?.as_bytes());
    }
    let key = files::read_token(&path).ok().filter(|key| key.len() >= SHORTEST_TOKEN)?;
    Some(text::hex(&hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), identity.as_bytes()).as_ref()[..24]))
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
