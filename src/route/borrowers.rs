//! The second guard, which stands only while the daemon lends its own access.

use http::{Response, StatusCode, header, request::Parts};

use crate::{
    argo::{Code, Status, caller},
    base::{Body, body},
    login::LocalAccess,
};

pub const INVITATION_PATH: &str = "/argotether/open";

/// Lets a request pass without whatever credentials it came with, or answers it here.
pub fn admit(access: &LocalAccess, head: &mut Parts) -> Result<Option<Response<Body>>, Status> {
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
    if path != "/healthz" && !access.admits(&head.headers) {
        let remedy = "run the client under `argotether exec`, or after `eval \"$(argotether env)\"`; for a browser, run `argotether open`";
        return Err(Status::ours(
            Code::Unauthenticated,
            format!("this address lends its own access, and needs its local token; {remedy}"),
        ));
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
