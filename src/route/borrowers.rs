//! The second guard, which stands only while the daemon lends its own access.

use http::{Response, StatusCode, header, request::Parts};

use super::Arrival;
use crate::{
    argo::{Code, Status, caller},
    base::{self, Body, body, platform},
    login::{
        Loan, LocalAccess, Unwrapped,
        saved::{self, Logins},
    },
};

pub const INVITATION_PATH: &str = "/argotether/open";

/// Lets a request pass without its local secrets, and without any credentials if ours replace them; or answers it here.
pub async fn admit(
    access: &LocalAccess,
    head: &mut Parts,
    arrival: &Arrival,
    logins: Option<&Logins>,
) -> Result<Option<Response<Body>>, Status> {
    let redirect = |cookie: String| {
        let response = Response::builder()
            .status(StatusCode::SEE_OTHER)
            .header(header::LOCATION, "/")
            .header(header::SET_COOKIE, cookie);
        response.header(header::CACHE_CONTROL, "no-store").body(body::empty()).ok()
    };
    let path = head.uri.path();
    if path == INVITATION_PATH {
        let spent = || {
            Status::ours(Code::Unauthenticated, "this link has been used or has expired; run `argotether open` again")
        };
        return access.redeem(head.uri.query().unwrap_or_default()).map(redirect).ok_or_else(spent);
    }
    let is_open = path == "/healthz";
    if access.loan != Loan::Login {
        match access.unwrap_token(&mut head.headers) {
            Unwrapped::Stranger if !is_open && !is_own_command(access, arrival).await => return Err(stranger()),
            Unwrapped::Stranger | Unwrapped::Own => {}
            // The variable that holds the local token hides the CLI's saved login from it, so we put that back.
            Unwrapped::Bare(name, before) => {
                let folder = logins.map(|logins| logins.folder.clone());
                let saved = base::blocking(move || saved::token_in(&folder?)).await;
                head.headers.extend(saved.and_then(|token| Some((name, format!("{before}{token}").parse().ok()?))));
            }
        }
        return Ok(None);
    }
    if !is_open && !access.admits(&head.headers) {
        return Err(stranger());
    }
    // Passed on, a logout would revoke the token that every client depends on.
    if path.ends_with("/auth/logout") {
        return Ok(redirect(access.sign_out()));
    }
    for name in caller::CREDENTIAL_HEADERS {
        head.headers.remove(name);
    }
    Ok(None)
}

fn stranger() -> Status {
    let remedy = "run the client under `argotether exec`, or after `eval \"$(argotether env)\"`; for a browser, run `argotether open`";
    Status::ours(
        Code::Unauthenticated,
        format!("this address lends its own access, and needs its local token; {remedy}"),
    )
}

/// A client that is given its token in a flag or a file has no way to send the local one too.
async fn is_own_command(access: &LocalAccess, arrival: &Arrival) -> bool {
    let Some((client, server)) = arrival.ends.filter(|_| access.loan == Loan::PassageToOwnCommand) else {
        return false;
    };
    let check = || base::blocking(move || platform::is_descendants_connection(client, server));
    *arrival.is_from_descendant.get_or_init(check).await
}
