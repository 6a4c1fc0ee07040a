//! The layer that handles Argo CD credentials: ours are lent, and the clients' own are noted.

use std::{
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::{HeaderValue, Response, StatusCode};
use tokio::time::Instant;
use tower::{Service, ServiceExt};

use super::Attempt;
use crate::{
    argo::{Code, Protocol, Status, caller, methods::Rpc, unary},
    auth::{self, Lender, LocalAccess, saved::Logins},
    backend::{Undelivered, server_fault},
    base::{Body, Fault, Kind},
    calls::Call,
};

/// Anonymous access can be turned on at any time, so while calls flow the lent token is checked this often anyway.
const CHECK_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct CredentialSet {
    /// Lends to every call.
    pub lender: Option<Lender>,
    /// Set once the target has been found, where clients may bring their own tokens.
    pub logins: OnceLock<Logins>,
    /// Set with that. It lends the login of `argotether login` to the calls that have the local token for their own.
    pub stored: OnceLock<Lender>,
    pub local: OnceLock<Arc<LocalAccess>>,
}

impl CredentialSet {
    pub fn has_stored_login(&self) -> bool {
        self.stored.get().is_some_and(Lender::has_source)
    }

    fn lender_for(&self, call: &Call) -> Result<Option<&Lender>, Fault> {
        if self.lender.is_some() || !self.local.get().is_some_and(|local| local.is_shown_in(&call.headers)) {
            return Ok(self.lender.as_ref());
        }
        self.stored.get().map(Some).ok_or_else(auth::saved::no_folder)
    }
}

#[derive(Clone)]
pub struct Authorize<S> {
    inner: S,
    set: Arc<CredentialSet>,
}

impl<S> Authorize<S> {
    pub fn new(inner: S, set: Arc<CredentialSet>) -> Self {
        Self { inner, set }
    }
}

impl<S> Service<Attempt> for Authorize<S>
where
    S: Service<Attempt, Response = Response<Body>, Error = Undelivered, Future: Send> + Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Undelivered;
    type Future = BoxFuture<'static, Result<Response<Body>, Undelivered>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Undelivered>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, attempt: Attempt) -> Self::Future {
        let Self { inner, set } = self.clone();
        Box::pin(async move {
            if let Some(lender) = set.lender_for(&attempt.call).map_err(Undelivered::unsent)? {
                return Box::pin(lend(lender, inner, attempt)).await;
            }
            let call = attempt.call.clone();
            let response = inner.oneshot(attempt).await?;
            if let Some((logins, token)) = set.logins.get().zip(checked_token(&call))
                && refusal(&response) != Some(Code::Unauthenticated)
            {
                logins.note(token).await;
            }
            Ok(response)
        })
    }
}

/// Sends a call with the lent token, and passes the reply on only if that token was still alive.
async fn lend<S>(lender: &Lender, inner: S, mut attempt: Attempt) -> Result<Response<Body>, Undelivered>
where
    S: Service<Attempt, Response = Response<Body>, Error = Undelivered>,
{
    let (connection, call) = (attempt.connection.clone(), attempt.call.clone());
    let token = lender.token(&connection).await.map_err(Undelivered::unsent)?;
    caller::remove_credentials(attempt.request.headers_mut());
    auth::authorize(&mut attempt.request, &token).map_err(Undelivered::unsent)?;
    let send = async {
        let mut response = inner.oneshot(attempt).await?;
        auth::conceal(response.headers_mut());
        Ok(response)
    };
    if is_public(&call) {
        return send.await;
    }
    let is_valid = |since| lender.is_valid(&token, since, &connection);
    let recently = Instant::now().checked_sub(CHECK_EVERY).unwrap_or_else(Instant::now);
    let replace = async || {
        let again = || server_fault("the lent token was no longer valid");
        Undelivered::unsent(lender.replace(&token, &connection).await.err().unwrap_or_else(again))
    };

    let (is_open, is_read) = (lender.allows_anonymous(), matches!(call.rpc, Rpc::Read | Rpc::GetApplication));
    let (response, was_valid) = if is_read {
        let (response, was_valid) =
            tokio::join!(biased; send, async { is_open || is_valid(recently).await == Ok(true) });
        (response?, was_valid)
    } else {
        // A write must not be made as nobody, and nobody's watch may never be answered at all.
        if !is_valid(if is_open { Instant::now() } else { recently }).await.map_err(Undelivered::unsent)? {
            return Err(replace().await);
        }
        (send.await?, true)
    };

    let refused = refusal(&response);
    let has_written = !call.rpc.is_safe_to_repeat() && refused.is_none();
    if has_written || (was_valid && !is_open && refused != Some(Code::Unauthenticated)) {
        return Ok(response);
    }
    match is_valid(Instant::now()).await {
        Ok(true) => Ok(response),
        // A refused write never reached its handler, or stopped at its first check, so it may be sent again.
        Ok(false) => match replace().await {
            // Argo CD's own refusal would not say what to run.
            failure if failure.fault.kind == Kind::Login => Err(failure),
            failure if failure.fault.is_lasting() && refused == Some(Code::Unauthenticated) => Ok(response),
            failure => Err(failure),
        },
        Err(_) if refused.is_some() => Ok(response),
        Err(fault) => Err(Undelivered::lost(fault)),
    }
}

/// These are answered alike with any token.
fn is_public(call: &Call) -> bool {
    let path = call.uri.path();
    let is_file = call.protocol == Protocol::Rest
        && call.rpc == Rpc::OpenRead
        && !["/api/", "/extensions/", "/terminal"].iter().any(|guarded| path.starts_with(guarded));
    is_file || path == unary::VERSION.0 || path == "/api/version"
}

/// Unauthenticated or `PermissionDenied`, if the reply is one of them.
fn refusal(response: &Response<Body>) -> Option<Code> {
    match response.status() {
        StatusCode::UNAUTHORIZED => Some(Code::Unauthenticated),
        StatusCode::FORBIDDEN => Some(Code::PermissionDenied),
        _ => Status::from_headers(response.headers())
            .map(|status| status.code)
            .filter(|code| matches!(code, Code::Unauthenticated | Code::PermissionDenied)),
    }
}

/// These services check a token, unlike Version and Settings. Only the CLI's own header is of interest.
fn checked_token(call: &Call) -> Option<&str> {
    let services = ["/application", "/project.", "/repository.", "/account."];
    let token = call.headers.get(caller::TOKEN).map(HeaderValue::to_str)?.ok();
    token.filter(|_| services.iter().any(|service| call.uri.path().starts_with(service)))
}
