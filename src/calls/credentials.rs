//! What happens to Argo CD credentials on a call's way: ours are lent, and the clients' own are noted.

use http::{HeaderMap, Request, Response, StatusCode};

use super::{Call, Calls, reply::Answer};
use crate::{
    argo::{Code, Key, Status, caller},
    base::Body,
    login,
    pool::{Link, Payload, Undelivered},
};

fn is_unauthenticated(status: StatusCode, headers: &HeaderMap) -> bool {
    status == StatusCode::UNAUTHORIZED
        || Status::from_headers(headers).is_some_and(|status| status.code == Code::Unauthenticated)
}

impl Calls {
    /// The one way by which a call reaches a link.
    pub(super) async fn exchange(
        &self,
        link: &Link,
        call: &Call,
        mut request: Request<Payload>,
    ) -> Result<Response<Body>, Undelivered> {
        let is_safe = call.rpc.is_safe_to_repeat();
        let Some(lender) = &self.lender else {
            let response = link.send(call.protocol, request, is_safe).await?;
            self.note_accepted(call, &response);
            return Ok(response);
        };
        Box::pin(lender.authorize(&mut request, link)).await.map_err(Undelivered::unsent)?;
        let lent = caller::credentials(request.headers());
        let mut response = link.send(call.protocol, request, is_safe).await?;
        if is_unauthenticated(response.status(), response.headers()) && Box::pin(lender.has_replaced(&lent, link)).await
        {
            return Err(Undelivered::unsent(
                link.explain(&std::io::Error::other("the lent token was no longer valid")),
            ));
        }
        login::conceal(response.headers_mut());
        Ok(response)
    }

    /// Never returns if we lend credentials.
    pub async fn keep_logged_in(&self) {
        if let Some(lender) = &self.lender {
            lender.keep_fresh(&self.pool).await;
        }
    }

    /// These services check a token, unlike Version and Settings. Only the CLI's own header is of interest.
    fn note_accepted(&self, call: &Call, response: &Response<Body>) {
        let checks_token = ["/application", "/project.", "/repository.", "/account."]
            .iter()
            .any(|service| call.uri.path().starts_with(service));
        if let (Some(logins), Some(Ok(token))) =
            (self.logins.get(), call.headers.get(caller::TOKEN).map(http::HeaderValue::to_str))
            && checks_token
            && !is_unauthenticated(response.status(), response.headers())
        {
            logins.note(token);
        }
    }

    pub(super) fn note_issued(&self, call: &Call, answer: &Answer) {
        if let Some(logins) = self.logins.get().filter(|_| call.uri.path() == "/session.SessionService/Create")
            && let Ok(session) = answer.message(call.protocol)
        {
            logins.note(&session.text(Key(1, "token")));
        }
    }
}
