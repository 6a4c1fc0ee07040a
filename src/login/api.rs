//! What `auth` needs of an Argo CD to log in, done over REST through a tether.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response, header};

use crate::{
    argo::{Doc, Encoding, Status, StatusOrigin},
    auth::{
        oidc::IssuerRoute,
        sessions::{SessionMethod, SessionReply, SessionService},
    },
    base::{Fault, Kind, body, limits},
    client::ApiClient,
};

/// The tether may hold the call before Argo CD, or Dex behind it, takes its time.
const DEADLINE: std::time::Duration = limits::HOLD.saturating_add(limits::SLOW_ANSWER);

/// An error of the tether's own is no reply of Argo CD's, so it comes back as its fault.
async fn send(argocd: &ApiClient, head: http::request::Builder, content: Bytes) -> Result<Response<Bytes>, Fault> {
    let reply = argocd.send(head, body::full(content), DEADLINE).await?;
    let status = Status::from_http(reply.status(), reply.body());
    match status.origin {
        StatusOrigin::ArgoCd => Ok(reply),
        StatusOrigin::Tether(Some(fault)) => Err(*fault),
        StatusOrigin::Tether(None) => Err(Fault::new(Kind::Tunnel, status.words(), "see `argotether doctor`")),
    }
}

impl SessionService for ApiClient {
    fn encoding(&self) -> Encoding {
        Encoding::Json
    }

    fn call_session<'a>(
        &'a self,
        method: SessionMethod,
        token: Option<&'a str>,
        request: Doc,
    ) -> BoxFuture<'a, Result<SessionReply, Fault>> {
        let (head, content) = match method {
            SessionMethod::Create => {
                (Request::post("/api/v1/session").header(header::CONTENT_TYPE, "application/json"), request.bytes)
            }
            SessionMethod::GetUserInfo => (Request::get("/api/v1/session/userinfo"), Bytes::new()),
        };
        Box::pin(async move {
            let (head, json) = send(&self.with_token(token.unwrap_or_default()), head, content).await?.into_parts();
            let message = if head.status.is_success() {
                Ok(Doc::new(Encoding::Json, json))
            } else {
                Err(Status::from_http(head.status, &json))
            };
            Ok(SessionReply { message, renewed_token: None })
        })
    }
}

impl IssuerRoute for ApiClient {
    fn fetch(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Bytes>, Fault>> {
        let (parts, content) = request.into_parts();
        let head = Request::builder().method(parts.method).uri(parts.uri);
        Box::pin(send(self, parts.headers.iter().fold(head, |head, (name, value)| head.header(name, value)), content))
    }
}
