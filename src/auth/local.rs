//! Who may borrow the daemon's access: whoever shows the local token, or a browser that followed a one-time link.
//!
//! Both secrets can reach another program: the token goes to whoever takes the port while the daemon is down, and a
//! browser sends its cookie to every port of a host. So each carries a signed note of when it was handed out, and a
//! cookie also of to whom.

use std::{collections::VecDeque, path::Path, sync::Mutex};

use aws_lc_rs::hmac;
use http::{HeaderMap, HeaderName, HeaderValue, header};
use jiff::{SignedDuration, Timestamp};
use memchr::memmem;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::LoginFolder;
use crate::{
    argo::caller,
    base::{Fault, Kind, clock, files, limits, lock, platform, push_within, text},
};

/// Lets `env` recognise a token that an earlier `env` left in the shell.
const PREFIX: &str = "argotether-";
/// Where only a gateway's login is lent, a client's own token follows the local one, after this.
const OWN_TOKEN_AFTER: char = '~';
const SHORTEST_TOKEN: usize = 16;
const SIGNATURE_BYTES: usize = 24;
const LINK_LIMIT: usize = 8;
/// Where the system does not tell whose browser it is, only its age limits a cookie that another port has seen.
const UNBOUND_COOKIE_LASTS: SignedDuration = SignedDuration::from_hours(1);

/// The one token that a client can send, for the daemon and for Argo CD. With an empty `own`, it passes as nobody.
pub fn join_tokens(local: &str, own: Option<&str>) -> String {
    own.map_or_else(|| local.to_owned(), |own| format!("{local}{OWN_TOKEN_AFTER}{own}"))
}

/// Whether it is some daemon's local token, with or without a client's own after it.
pub fn is_local_token(token: &str) -> bool {
    token.starts_with(PREFIX)
}

/// The user's own token, in a variable that `env` or `exec` may have set.
pub fn own_part(token: &str) -> Option<&str> {
    let own = if is_local_token(token) { token.split_once(OWN_TOKEN_AFTER)?.1 } else { token };
    Some(own).filter(|own| !own.is_empty())
}

/// What the local token gives a client.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// Any client may pass with a login of its own. The token only borrows the stored login.
    Open,
    /// An Argo CD login, in place of the client's own.
    Login,
    /// The way through a gateway.
    Gateway,
    /// The same, and the processes that the daemon has started need no token for it.
    ChildProcesses,
}

/// What a local secret is worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Validity {
    /// This daemon handed it out, and has had the port ever since.
    Current,
    /// It is good only from a process of this user, or of the daemon's own if none is named.
    OnlyFrom(Option<u32>),
    LoggedOut,
    /// It is another target's, or has run out.
    Unknown,
}

/// The local secret that a request came with.
pub enum LocalCredential {
    Absent,
    /// It has a local token where none is looked for, and from where that would reach Argo CD.
    Misplaced,
    /// The cookie of `argotether open`.
    Cookie(Validity),
    /// The local token, with one of the client's own.
    Joined(Validity),
    /// The local token alone, in this header and after that text.
    Bare {
        validity: Validity,
        token: String,
        header: HeaderName,
        before: &'static str,
    },
}

impl LocalCredential {
    pub fn validity(&self) -> Validity {
        match self {
            Self::Absent | Self::Misplaced => Validity::Unknown,
            Self::Cookie(validity) | Self::Joined(validity) | Self::Bare { validity, .. } => *validity,
        }
    }
}

enum TokenKind {
    /// It dies with the process, or is the user's own choice.
    Fixed(String),
    /// Signed for a target's identity with a key that is kept, so that a prepared shell outlives a restart.
    Lasting(Signer),
}

struct Signer {
    key: hmac::Key,
    subject: String,
}

impl Signer {
    fn new(key: &str, subject: &str) -> Self {
        Self { key: hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), subject: subject.to_owned() }
    }

    /// A signature, and the note after it.
    fn sign(&self, note: &str) -> String {
        let signature = hmac::sign(&self.key, format!("{}{note}", self.subject).as_bytes());
        format!("{}{note}", text::hex(&signature.as_ref()[..SIGNATURE_BYTES]))
    }

    fn note_in<'a>(&self, signed: &'a str) -> Option<&'a str> {
        signed.get(SIGNATURE_BYTES * 2..).filter(|note| text::is_same_secret(signed, self.sign(note)))
    }
}

pub struct LocalSecrets {
    pub access: Access,
    token: TokenKind,
    /// Both are in microseconds since 1970, as the notes are.
    started_at: i64,
    logged_out_at: Mutex<i64>,
    cookie_name: String,
    cookies: Signer,
    links: Mutex<VecDeque<(String, Instant)>>,
}

impl LocalSecrets {
    /// A token that is already in `shared_file` is kept, so that the other container's copy outlives a restart.
    /// With `identity`, that target takes its tokens again after a restart.
    pub fn new(
        shared_file: Option<&Path>,
        identity: Option<&str>,
        address: &str,
        access: Access,
    ) -> Result<Self, Fault> {
        let fresh = format!("{PREFIX}{}", text::secret()?);
        let token = match (shared_file, identity) {
            (Some(path), _) => TokenKind::Fixed(keep_in(path, fresh).map_err(|error| {
                Fault::config(
                    format!("cannot use {} for the local token: {error}", path.display()),
                    "give --local-token-file a path that we can write, or remove the file",
                )
            })?),
            (None, Some(identity)) => TokenKind::Lasting(Signer::new(&lasting_key().unwrap_or(fresh), identity)),
            (None, None) => TokenKind::Fixed(fresh),
        };
        Ok(Self {
            access,
            token,
            started_at: clock::now().as_microsecond(),
            logged_out_at: Mutex::new(-1),
            cookie_name: format!("{PREFIX}{}=", text::digest(address)),
            cookies: Signer::new(&text::secret()?, ""),
            links: Mutex::default(),
        })
    }

    #[cfg(test)]
    pub(super) fn with_key(key: &str, identity: &str) -> Self {
        Self {
            token: TokenKind::Lasting(Signer::new(key, identity)),
            ..Self::new(None, None, "", Access::Open).unwrap()
        }
    }

    /// Whether the folder has a login. It also ends every token and cookie from before the folder's last logout.
    pub fn look_at(&self, folder: &LoginFolder) -> bool {
        let has_login = folder.has_login();
        // This comes second, so that no login is seen without the logout before it.
        if let Some(logout) = folder.logged_out_at() {
            let mut known = lock(&self.logged_out_at);
            *known = logout.as_microsecond().max(*known);
        }
        has_login
    }

    /// What the holder of a secret that a logout has ended is told.
    pub fn logged_out(remedy: impl std::fmt::Display) -> Fault {
        Fault::new(
            Kind::Login,
            "this client is not logged in to Argo CD, as `argotether logout` has ended its access",
            remedy,
        )
    }

    /// The time to note on a secret that is handed out now. It changes only with a logout, since the queue takes
    /// clients with the same token for one.
    fn epoch(&self) -> i64 {
        self.started_at.max(lock(&self.logged_out_at).saturating_add(1))
    }

    pub fn token(&self) -> String {
        match &self.token {
            TokenKind::Fixed(token) => token.clone(),
            TokenKind::Lasting(signer) => format!("{PREFIX}{}", signer.sign(&self.epoch().to_string())),
        }
    }

    pub fn is_token_lasting(&self) -> bool {
        matches!(self.token, TokenKind::Lasting(_))
    }

    pub fn judge(&self, token: &str) -> Validity {
        let signer = match &self.token {
            TokenKind::Fixed(own) if text::is_same_secret(token, own) => return Validity::Current,
            TokenKind::Fixed(_) => return Validity::Unknown,
            TokenKind::Lasting(signer) => signer,
        };
        let note = token.strip_prefix(PREFIX).and_then(|signed| signer.note_in(signed));
        // The tokens of format version 2 have an empty note, and so count as the oldest.
        match note.map(|note| note.parse::<i64>().unwrap_or_default()) {
            None => Validity::Unknown,
            Some(at) if at <= *lock(&self.logged_out_at) => Validity::LoggedOut,
            Some(at) if at == self.epoch() => Validity::Current,
            Some(_) => Validity::OnlyFrom(None),
        }
    }

    fn judge_cookie(&self, value: &str) -> Option<Validity> {
        let mut parts = self.cookies.note_in(value)?.split('.').map(str::parse::<i64>);
        let made_at = parts.next()?.ok()?;
        let user = parts.next().and_then(|user| user.ok()?.try_into().ok());
        let is_young = Timestamp::from_microsecond(made_at).ok()?.duration_until(clock::now()) < UNBOUND_COOKIE_LASTS;
        match user {
            _ if made_at <= *lock(&self.logged_out_at) => Some(Validity::LoggedOut),
            Some(user) => Some(Validity::OnlyFrom(Some(user))),
            None => is_young.then_some(Validity::Current),
        }
    }

    /// Takes the local secrets out of a request, and leaves it the client's own token.
    pub fn take_from(&self, headers: &mut HeaderMap) -> LocalCredential {
        let own_cookie = |cookie| str::from_utf8(cookie).ok()?.strip_prefix(&self.cookie_name);
        // Any other port of the host can set a cookie of our name, so the one that is ours is looked for.
        let validities: Vec<_> = cookies(headers).filter_map(own_cookie).map(|it| self.judge_cookie(it)).collect();
        let validity = validities.iter().flatten().next().copied().unwrap_or(Validity::Unknown);
        let mut found = if validities.is_empty() { LocalCredential::Absent } else { LocalCredential::Cookie(validity) };
        for (header, before) in caller::TOKEN_SOURCES {
            let value = headers.get(&header).and_then(|value| value.to_str().ok()?.strip_prefix(before));
            let Some((local, own)) = value.and_then(|value| self.split(value)) else { continue };
            let validity = self.judge(local);
            let replacement = own.filter(|own| !own.is_empty()).and_then(|own| format!("{before}{own}").parse().ok());
            found = match own {
                Some(_) => LocalCredential::Joined(validity),
                None => LocalCredential::Bare { validity, token: local.to_owned(), header: header.clone(), before },
            };
            match replacement {
                Some(own) => headers.insert(header, own),
                None => headers.remove(header),
            };
        }
        remove_local_cookies(headers);
        if headers.iter().any(has_local_token) { LocalCredential::Misplaced } else { found }
    }

    /// The local token in a header's value, and the client's own after it.
    fn split<'a>(&self, value: &'a str) -> Option<(&'a str, Option<&'a str>)> {
        // A token from the user's own file may have any form.
        let length = match &self.token {
            TokenKind::Fixed(own) if value.get(..own.len()).is_some_and(|it| text::is_same_secret(it, own)) => {
                own.len()
            }
            _ if is_local_token(value) => value.find([OWN_TOKEN_AFTER, ';']).unwrap_or(value.len()),
            _ => return None,
        };
        let (local, rest) = value.split_at(length);
        Some((local, rest.strip_prefix(OWN_TOKEN_AFTER)))
    }

    /// The code for a link that works once, for two minutes.
    pub fn invite(&self) -> Result<String, Fault> {
        let code = text::secret()?;
        push_within(&mut lock(&self.links), (code.clone(), Instant::now()), LINK_LIMIT);
        Ok(code)
    }

    /// The `Set-Cookie` value that a link's code earns the browser of this user.
    pub fn redeem(&self, code: &str, user: Option<u32>, is_tls: bool) -> Option<String> {
        let mut links = lock(&self.links);
        let place = links.iter().position(|(known, _)| text::is_same_secret(known, code))?;
        links.remove(place).filter(|(_, made)| made.elapsed() < limits::PERSON)?;
        let made_at = self.epoch().max(clock::now().as_microsecond());
        let note = user.map_or(made_at.to_string(), |user| format!("{made_at}.{user}"));
        let secure = if is_tls { "; Secure" } else { "" };
        Some(format!("{}{}; Path=/; HttpOnly; SameSite=Lax{secure}", self.cookie_name, self.cookies.sign(&note)))
    }

    pub fn sign_out(&self) -> String {
        format!("{}; Path=/; Max-Age=0", self.cookie_name)
    }
}

fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(header::COOKIE).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|c| *c == b';')).map(<[u8]>::trim_ascii)
}

/// A browser also sends those of the daemons on other ports.
fn remove_local_cookies(headers: &mut HeaderMap) {
    let (local, kept): (Vec<_>, Vec<_>) = cookies(headers).partition(|cookie| cookie.starts_with(PREFIX.as_bytes()));
    if local.is_empty() {
        return;
    }
    match HeaderValue::from_bytes(&kept.join(&b"; "[..])).ok().filter(|kept| !kept.is_empty()) {
        Some(kept) => headers.insert(header::COOKIE, kept),
        None => headers.remove(header::COOKIE),
    };
}

fn has_local_token((name, value): (&HeaderName, &HeaderValue)) -> bool {
    let start = if name == header::COOKIE { "argocd.token=argotether-" } else { PREFIX };
    caller::CREDENTIAL_HEADERS.contains(name) && memmem::find(value.as_bytes(), start.as_bytes()).is_some()
}

/// The user's one key. `None` where no state can be kept.
fn lasting_key() -> Option<String> {
    let path = files::state_folder().ok()?.join("local-key");
    if !path.exists() {
        let _ = files::create_private(&path, text::secret().ok()?.as_bytes());
    }
    files::read_token(&path).ok().filter(|key| key.len() >= SHORTEST_TOKEN)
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
