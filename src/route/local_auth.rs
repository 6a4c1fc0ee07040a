//! The second guard: who may borrow what the daemon lends.

use http::{HeaderMap, HeaderValue, Response, StatusCode, header, request::Parts};

use super::{Arrival, pages};
use crate::{
    argo::{Code, Status, caller},
    auth::{DEX_PATH, Loan, LocalAccess, Unwrapped, saved},
    base::{self, Body, platform},
    calls::CredentialSet,
};

pub const INVITATION_PATH: &str = "/argotether/open";

pub struct LocalAuth<'a> {
    pub access: &'a LocalAccess,
    pub credentials: &'a CredentialSet,
    /// The flags that choose this target, each after a blank.
    pub flags: &'a str,
    /// The request is for the target's own host name, which only `argotether open` and the status page give out.
    pub is_at_own_host: bool,
}

impl LocalAuth<'_> {
    /// Lets a request pass or answers it here. One that borrows the stored login is left with the local token for its
    /// only credentials, and any other with no local secret at all.
    pub async fn admit(&self, head: &mut Parts, arrival: &Arrival) -> Result<Option<Response<Body>>, Status> {
        let with_cookie = |cookie: String| {
            let mut response = pages::redirect(StatusCode::SEE_OTHER, "/");
            response.headers_mut().extend(cookie.parse().ok().map(|cookie| (header::SET_COOKIE, cookie)));
            response
        };
        if head.uri.path() == INVITATION_PATH {
            let spent = format!("this link has been used or has expired; run `argotether open{}` again", self.flags);
            let cookie = self.access.redeem(head.uri.query().unwrap_or_default());
            return cookie.map(with_cookie).map(Some).ok_or_else(|| Status::ours(Code::Unauthenticated, spent));
        }
        let borrows = if self.access.loan == Some(Loan::Login) {
            if head.uri.path() != "/healthz" && !self.access.admits(&head.headers) {
                return Err(self.stranger(&head.headers));
            }
            true
        } else {
            self.borrows_stored_login(head, arrival).await?
        };
        if !borrows {
            return Ok(None);
        }
        // Passed on, a logout would revoke the token that every client depends on.
        if head.uri.path().ends_with("/auth/logout") {
            return Ok(Some(with_cookie(self.access.sign_out())));
        }
        caller::remove_credentials(&mut head.headers);
        if self.access.loan != Some(Loan::Login)
            && let Ok(mut bearer) = HeaderValue::try_from(format!("Bearer {}", self.access.token))
        {
            bearer.set_sensitive(true);
            head.headers.insert(header::AUTHORIZATION, bearer);
        }
        Ok(None)
    }

    async fn borrows_stored_login(&self, head: &mut Parts, arrival: &Arrival) -> Result<bool, Status> {
        let (path, headers) = (head.uri.path(), &mut head.headers);
        let (is_guarded, has_login) = (self.access.loan.is_some(), self.credentials.has_stored_login());
        // Dex's pages are where a person gets a login.
        let needs_login = path != "/healthz" && !path.contains(DEX_PATH);
        match self.access.unwrap_token(headers) {
            Unwrapped::Own => Ok(false),
            Unwrapped::Stale => {
                Err(self.refusal("this local token is another target's, or an earlier start's", headers))
            }
            Unwrapped::Misplaced => Err(Status::ours(
                Code::Unauthenticated,
                "the local token is not taken in this form; send it as `Authorization: Bearer TOKEN`",
            )),
            // Until the target has been found, there is no telling whether it has a login.
            Unwrapped::Cookie => {
                Ok(needs_login && (has_login || (!is_guarded && self.credentials.stored.get().is_none())))
            }
            Unwrapped::Bare(..) if has_login || !is_guarded => Ok(needs_login),
            // The variable that holds the local token hides the CLI's saved login from it, so we put that back.
            Unwrapped::Bare(name, before) => {
                let folder = self.credentials.logins.get().map(|logins| logins.folder.clone());
                let saved = base::blocking(move || saved::token_in(&folder?)).await;
                headers.extend(saved.and_then(|token| Some((name, format!("{before}{token}").parse().ok()?))));
                Ok(false)
            }
            _ if is_guarded && path != "/healthz" && !self.is_own_command(arrival).await => Err(self.stranger(headers)),
            // Argo CD's login page would ask a person who has logged in to do it again, and may have no form for that.
            found if has_login && needs_login && caller::is_browser(headers) && !caller::has_token(headers) => {
                if self.is_at_own_host || matches!(found, Unwrapped::StaleCookie) {
                    return Err(self.stranger(headers));
                }
                Ok(false)
            }
            _ => Ok(false),
        }
    }

    fn stranger(&self, headers: &HeaderMap) -> Status {
        if caller::is_browser(headers) {
            return self.refusal("this browser is not signed in here, or the daemon has restarted since", headers);
        }
        self.refusal("this address lends its own access, and needs its local token", headers)
    }

    fn refusal(&self, cause: &str, headers: &HeaderMap) -> Status {
        let flags = self.flags;
        let remedy = if caller::is_browser(headers) {
            format!("run `argotether open{flags}`")
        } else {
            format!("run the client under `argotether exec`, or after `eval \"$(argotether env{flags})\"`")
        };
        Status::ours(Code::Unauthenticated, format!("{cause}; {remedy}"))
    }

    /// A client that is given its token in a flag or a file has no way to send the local one too.
    async fn is_own_command(&self, arrival: &Arrival) -> bool {
        let Some((client, server)) = arrival.ends.filter(|_| self.access.loan == Some(Loan::PassageToOwnCommand))
        else {
            return false;
        };
        let check = || base::blocking(move || platform::is_descendants_connection(client, server));
        *arrival.is_from_descendant.get_or_init(check).await
    }
}
