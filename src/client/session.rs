//! Calls Argo CD's REST API through a tether: a running one, or one of our own.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode, header, request::Builder};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use tokio::{net::TcpStream, sync::Semaphore, time::timeout};

use crate::{
    admin::Hub,
    argo::{Code, Status, caller},
    auth::CliToken,
    base::{Body, BoxError, BoxIo, Fault, Kind, body, platform},
    config::{Address, Settings},
    control::ClientConfig,
    daemon::{Fleet, Progress, Purpose, Tether},
    telemetry::Snapshot,
};

const CONCURRENCY: usize = 16;
/// Longer than the default hold, so that the tether's own explanation comes first.
const DEADLINE: Duration = Duration::from_secs(120);
const REPLY_LIMIT: usize = 512 << 20;

pub struct ArgoCd {
    pub client_config: ClientConfig,
    pub token: Option<CliToken>,
    /// That token, with the local one where it is needed too.
    bearer: Option<String>,
    turns: Semaphore,
    own: Option<Fleet>,
}

pub struct DatedReply<T> {
    pub value: T,
    /// By argocd-server's clock, which is nearer than ours to the one that stamps Events.
    pub at: Timestamp,
}

pub struct ReadError {
    pub fault: Fault,
    /// Argo CD's own, if it answered. They can hold a secret.
    pub words: String,
    pub code: Code,
}

impl From<Fault> for ReadError {
    fn from(fault: Fault) -> Self {
        Self { fault, words: String::new(), code: Code::Unavailable }
    }
}

pub fn escaped(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

impl ArgoCd {
    pub fn through(client_config: ClientConfig) -> Self {
        let token = client_config.users_token();
        let bearer = client_config.token_for(token.as_ref().map(|token| token.value.as_str()));
        Self { client_config, token, bearer, turns: Semaphore::new(CONCURRENCY), own: None }
    }

    /// Makes later calls with this token, or with an empty one as nobody, in place of the user's.
    pub fn act_as(&mut self, token: &str) {
        self.bearer = self.client_config.token_for(Some(token)).filter(|bearer| !bearer.is_empty());
    }

    /// Returns once Argo CD has been found. The tether lasts as long as the result does.
    /// It changes nothing in the cluster.
    pub async fn connect(mut settings: Settings) -> Result<Self, Fault> {
        if let Some(core) = &mut settings.core {
            core.may_write_at_start = false;
        }
        Self::connect_within(settings, Duration::ZERO).await
    }

    /// Like [`Self::connect`], but outlasts an outage of this length, and may set up a core install as `exec` does.
    pub async fn connect_within(mut settings: Settings, patience: Duration) -> Result<Self, Fault> {
        (settings.is_lazy, settings.is_plaintext_only) = (false, true);
        let fleet = Fleet::start(vec![settings.into_private()], Hub::new().0, Purpose::Private, false)?;
        let gone = || Fault::new(Kind::Tunnel, "the tether ended as it began", "try again");
        let tether = fleet.tethers().next().ok_or_else(gone)?;
        if let Progress::Looking(fault) = Progress::settled(tether.progress.clone(), patience).await {
            return Err(fault.unwrap_or_else(gone));
        }
        let through = Self::through(tether.target.client_config());
        Ok(Self { own: Some(fleet), ..through })
    }

    pub fn own_tether(&self) -> Option<&Tether> {
        self.own.as_ref()?.tethers().next()
    }

    /// The state of our own tether.
    pub fn status(&self) -> Option<Snapshot> {
        Some(self.own_tether()?.target.status_store.snapshot())
    }

    /// No fault quotes Argo CD or its reply, since either can hold a secret.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<DatedReply<T>, Fault> {
        self.try_get(path).await.map_err(|error| error.fault)
    }

    pub async fn try_get<T: DeserializeOwned>(&self, path: &str) -> Result<DatedReply<T>, ReadError> {
        let _turn = self.turns.acquire().await;
        self.slow_get(path, DEADLINE).await
    }

    /// For a call that waits for something, and so must not keep the reads from their turns.
    pub async fn slow_get<T: DeserializeOwned>(&self, path: &str, limit: Duration) -> Result<DatedReply<T>, ReadError> {
        self.call(Request::get(format!("/api/v1/{path}")).header(caller::OBSERVER, "1"), body::empty(), limit).await
    }

    /// It is held and queued like any client's, for as long as the tether allows.
    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        json: &serde_json::Value,
    ) -> Result<DatedReply<T>, ReadError> {
        let request = Request::post(format!("/api/v1/{path}")).header(header::CONTENT_TYPE, "application/json");
        self.call(request, body::full(json.to_string()), Duration::MAX).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        request: Builder,
        content: Body,
        limit: Duration,
    ) -> Result<DatedReply<T>, ReadError> {
        let (head, json) = self.send(request, content, limit).await?.into_parts();
        if head.status != StatusCode::OK {
            let status = Status::from_http(head.status, &json);
            let fault = self.refusal(head.status, &status);
            return Err(ReadError {
                fault,
                code: status.code,
                words: if status.is_ours() { String::new() } else { status.message },
            });
        }
        let value = serde_json::from_slice(&json).map_err(|error| {
            let cause = format!("Argo CD's reply has an unknown form at byte {}", error.column());
            let fault = Fault::new(Kind::Server, cause, "check that it is Argo CD 2.12 or later, and --root-path");
            ReadError { code: Code::Internal, ..fault.into() }
        })?;
        let date = head.headers.get(header::DATE).and_then(|date| date.to_str().ok());
        let at = date.and_then(|date| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date).ok());
        Ok(DatedReply { value, at: at.unwrap_or_else(Timestamp::now) })
    }

    /// Any request, and whatever comes back.
    pub async fn send(&self, request: Builder, content: Body, limit: Duration) -> Result<Response<Bytes>, Fault> {
        let exchanged =
            timeout(limit, self.exchange(request, content)).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        exchanged.map_err(|error| {
            let cause = format!("{} does not answer: {error}", self.client_config.address);
            Fault::new(Kind::Tunnel, cause, "run `argotether doctor`")
        })
    }

    async fn exchange(&self, request: Builder, content: Body) -> Result<Response<Bytes>, BoxError> {
        let io: BoxIo = match &self.client_config.address {
            Address::Unix(socket) => platform::connect_local(socket).await?,
            Address::Ip(address) if !address.ip().is_unspecified() => Box::new(TcpStream::connect(address).await?),
            Address::Ip(any) => Box::new(TcpStream::connect(("localhost", any.port())).await?),
            Address::Localhost(port) => Box::new(TcpStream::connect(("127.0.0.1", *port)).await?),
        };
        let mut request = request.header(header::HOST, "localhost");
        if let Some(token) = &self.bearer {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        body::fetch(io, request.body(content)?, REPLY_LIMIT).await
    }

    fn refusal(&self, code: StatusCode, status: &Status) -> Fault {
        match code {
            _ if status.is_ours() => {
                let words = status.words();
                match words.rsplit_once("; ").filter(|_| code == StatusCode::UNAUTHORIZED) {
                    Some((cause, remedy)) => Fault::new(Kind::Login, cause, remedy),
                    None => Fault::new(Kind::Tunnel, words, "see `argotether doctor`"),
                }
            }
            StatusCode::UNAUTHORIZED => self.not_logged_in(),
            StatusCode::FORBIDDEN => Fault::new(Kind::Denied, "Argo CD denies it", "use a token with more access"),
            _ => Fault::new(Kind::Server, format!("Argo CD answers {code}"), "read argocd-server's log"),
        }
    }

    pub fn not_logged_in(&self) -> Fault {
        let cause = self.token.as_ref().map_or("there is no Argo CD token".to_owned(), |token| {
            format!("Argo CD does not accept the token from {}", token.origin)
        });
        let remedy = "run `argotether login`, set ARGOCD_AUTH_TOKEN to a current token, or add --core";
        Fault::new(Kind::Rejected, cause, remedy)
    }
}
