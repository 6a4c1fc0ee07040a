//! Checks who is asking, then hands each request to `calls` in the form that argocd-server expects.

pub mod borrowers;
pub mod guard;

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use bytes::Bytes;

use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri, Version, header, request::Parts};
use http_body::{Frame, SizeHint};
use hyper::upgrade::OnUpgrade;

pub use self::guard::Arrival;
use self::guard::Guard;
use crate::{
    argo::{Code, Protocol, Status},
    base::{Body, BoxError, body, lock},
    calls::{Call, Calls},
    login::LocalAccess,
    telemetry::{Count, StatusStore},
};

/// Calls in progress, whether held, streaming or being answered.
const CALL_LIMIT: usize = 8192;
/// Twice what the largest SSO tokens need.
pub const HEADER_LIMIT: usize = 128 << 10;

pub struct Router {
    pub guard: Mutex<Guard>,
    /// Present while the daemon lends its access.
    pub local: Option<Arc<LocalAccess>>,
    pub calls: Arc<Calls>,
    pub status_store: Arc<StatusStore>,
}

/// A reply's body. Its call counts as in progress until it is dropped.
pub struct CountedBody {
    body: Body,
    _count: Option<Count>,
}

impl http_body::Body for CountedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Router {
    pub async fn route(&self, request: Request<Body>, arrival: &Arrival) -> Response<CountedBody> {
        let protocol = Protocol::of(request.version(), request.headers());
        let Some(counted) = self.status_store.calls.enter_below(CALL_LIMIT) else {
            let refusal = format!("{CALL_LIMIT} calls are already in progress; wait for some to finish");
            return Status::ours(Code::ResourceExhausted, refusal)
                .to_response(protocol)
                .map(|body| CountedBody { body, _count: None });
        };
        let mut response =
            self.pass(request, protocol, arrival).await.unwrap_or_else(|status| status.to_response(protocol));
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            remove_hop_headers(response.headers_mut());
        }
        response.map(|body| CountedBody { body, _count: Some(counted) })
    }

    async fn pass(
        &self,
        request: Request<Body>,
        protocol: Protocol,
        arrival: &Arrival,
    ) -> Result<Response<Body>, Status> {
        let (mut head, content) = request.into_parts();
        lock(&self.guard).admit(&head, arrival)?;
        let size: usize = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        if size > HEADER_LIMIT {
            return Err(Status::ours(
                Code::OutOfRange,
                "the request's headers are larger than 128 KiB; clear your cookies for localhost",
            ));
        }
        if head.method == Method::CONNECT {
            return Err(Status::ours(
                Code::InvalidArgument,
                "this is not a forward proxy; use it as Argo CD's own address",
            ));
        }
        if let Some(access) = &self.local
            && let Some(answer) =
                borrowers::admit(access, &mut head, arrival, self.calls.credentials.logins.get()).await?
        {
            return Ok(answer);
        }
        let upgrade = head.extensions.remove::<OnUpgrade>().filter(|_| wants_upgrade(&head.headers));
        if protocol != Protocol::Grpc {
            adapt_for_http1(&mut head, upgrade.is_some());
            if let Some(redirect) = self.remove_root_path(&mut head).await? {
                return Ok(redirect);
            }
        }
        let call = Call::receive(head, content, arrival.connection.next_call()).await;
        let call = call
            .map_err(|error| Status::ours(Code::InvalidArgument, format!("the request's body broke off: {error}")))?;
        Ok(self.calls.handle(call, upgrade).await)
    }

    /// Clients may leave the root path out or put it in. A browser is sent to it, since the UI's links need it.
    async fn remove_root_path(&self, head: &mut Parts) -> Result<Option<Response<Body>>, Status> {
        let path = head.uri.path();
        let is_bare_api =
            path.starts_with("/api/") || path.split('/').nth(1).is_some_and(|first| first.ends_with("Service"));
        let site = self.calls.site(!is_bare_api).await.map_err(|fault| Status::undelivered(&fault))?;
        let Some(root) = Some(&*site.root_path).filter(|root| !root.is_empty()) else { return Ok(None) };
        let whole = head.uri.path_and_query().map_or("/", |whole| whole.as_str());
        if let Some(rest) = whole.strip_prefix(root).filter(|rest| rest.starts_with('/')) {
            let mut parts = head.uri.clone().into_parts();
            parts.path_and_query = rest.parse().ok();
            head.uri = Uri::from_parts(parts).unwrap_or_default();
            return Ok(None);
        }
        let is_page =
            head.headers.get(header::ACCEPT).is_some_and(|accept| accept.as_bytes().starts_with(b"text/html"));
        if head.method != Method::GET || is_bare_api || !(is_page || path == "/" || path == root) {
            return Ok(None);
        }
        let location = if path == root { format!("{root}/") } else { format!("{root}{whole}") };
        Ok(Response::builder()
            .status(StatusCode::TEMPORARY_REDIRECT)
            .header(header::LOCATION, location)
            .body(body::empty())
            .ok())
    }
}

/// `h2c` is an offer to us, which we may decline; anything else is meant for argocd-server.
fn wants_upgrade(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|name| !name.as_bytes().eq_ignore_ascii_case(b"h2c"))
}

fn adapt_for_http1(head: &mut Parts, is_upgrade: bool) {
    if !is_upgrade {
        remove_hop_headers(&mut head.headers);
    }
    head.headers.remove(header::EXPECT);
    // HTTP/2 lets a browser send each cookie on its own.
    if head.version == Version::HTTP_2 && head.headers.contains_key(header::COOKIE) {
        let cookies: Vec<_> = head.headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..])) {
            head.headers.insert(header::COOKIE, joined);
        }
    }
}

/// Those that describe one connection rather than the message.
fn remove_hop_headers(headers: &mut HeaderMap) {
    if let Some(listed) = headers.remove(header::CONNECTION) {
        for name in listed.to_str().unwrap_or_default().split(',') {
            headers.remove(name.trim());
        }
    }
    for name in [header::TRANSFER_ENCODING, header::UPGRADE, header::PROXY_AUTHORIZATION] {
        headers.remove(name);
    }
    headers.remove("keep-alive");
}
