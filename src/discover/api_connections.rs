//! The connections of one session with the API server.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Request, Response, StatusCode, Uri, header};
use hyper::{body::Incoming, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{connect::ApiDialer, credentials::Credentials};
use crate::base::Fault;

pub const REQUEST_DEADLINE: Duration = Duration::from_secs(10);
const USER_AGENT: &str = concat!("argotether/", env!("CARGO_PKG_VERSION"));

type KubeRequest = Request<kube::client::Body>;

/// Sends requests with one set of credentials.
pub struct ApiConnections {
    pub dialer: Arc<ApiDialer>,
    server: Uri,
    credentials: Credentials,
    /// Absent behind a gateway that speaks only HTTP/1.1, where each request gets a connection of its own.
    h2: Option<conn::http2::SendRequest<kube::client::Body>>,
    pub broken: CancellationToken,
    pub refused: CancellationToken,
}

impl ApiConnections {
    pub fn new(dialer: Arc<ApiDialer>, server: Uri, credentials: Credentials) -> Self {
        Self {
            dialer,
            server,
            credentials,
            h2: None,
            broken: CancellationToken::new(),
            refused: CancellationToken::new(),
        }
    }

    pub fn is_sound(&self) -> bool {
        !self.broken.is_cancelled() && !self.refused.is_cancelled()
    }

    pub async fn connect(&mut self) -> Result<(), Fault> {
        let connected = self.dialer.connect(self.credentials.certificate.as_ref(), true).await?;
        if !connected.is_h2 {
            return Ok(());
        }
        let (sender, connection) = conn::http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(Duration::from_secs(10))
            .keep_alive_timeout(Duration::from_secs(10))
            .keep_alive_while_idle(true)
            .handshake(TokioIo::new(connected.io))
            .await
            .map_err(|error| self.dialer.fault(&error))?;
        let broken = self.broken.clone();
        tokio::spawn(async move {
            let _ = connection.await;
            broken.cancel();
        });
        self.h2 = Some(sender);
        Ok(())
    }

    pub async fn bounded<T>(&self, call: impl Future<Output = T>) -> Result<T, Fault> {
        match self.broken.run_until_cancelled(timeout(REQUEST_DEADLINE, call)).await {
            Some(Ok(outcome)) => Ok(outcome),
            Some(Err(_)) => {
                self.broken.cancel();
                Err(self.dialer.unreachable("no answer within 10 s"))
            }
            None => Err(self.dialer.unreachable("the connection was lost")),
        }
    }

    pub async fn send(&self, mut request: KubeRequest, may_share: bool) -> Result<Response<Incoming>, Fault> {
        let h2 = self.h2.clone().filter(|_| may_share);
        self.address(&mut request, h2.is_some()).map_err(|error| self.dialer.fault(&error))?;
        let sent = async {
            if let Some(mut sender) = h2 {
                return sender.send_request(request).await.map_err(|error| self.dialer.fault(&error));
            }
            let connected = self.dialer.connect(self.credentials.certificate.as_ref(), false).await?;
            let exchange = async {
                let (mut sender, connection) = conn::http1::handshake(TokioIo::new(connected.io)).await?;
                tokio::spawn(connection.with_upgrades());
                sender.send_request(request).await
            };
            exchange.await.map_err(|error| self.dialer.fault(&error))
        };
        let response = sent.await.inspect_err(|_| self.broken.cancel())?;
        if response.status() == StatusCode::UNAUTHORIZED {
            self.refused.cancel();
        }
        Ok(response)
    }

    /// Adds the server, any path that a gateway puts before the API, and the credentials.
    fn address(&self, request: &mut KubeRequest, is_h2: bool) -> Result<(), http::Error> {
        let authority = self.server.authority().and_then(|all| all.as_str().rsplit('@').next()).unwrap_or_default();
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let path = format!("{}{path}", self.server.path().trim_end_matches('/'));
        if is_h2 {
            *request.uri_mut() = format!("https://{authority}{path}").parse()?;
        } else {
            *request.uri_mut() = path.parse()?;
            request.headers_mut().insert(header::HOST, authority.parse()?);
        }
        request.headers_mut().insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        request.headers_mut().extend(self.credentials.headers.clone());
        Ok(())
    }
}
