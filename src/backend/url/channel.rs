//! A link's connections, and single exchanges over them.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Uri, response::Parts};
use http_body_util::BodyExt;
use tokio::{sync::SetOnce, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    Gateway, Route,
    header_source::LentHeaders,
    origin::{self, ReplyOrigin},
    rewrite,
    socket::{GatewaySocket, gateway_fault},
    web,
};
use crate::{
    argo::{Code, Doc, Encoding, Protocol, unary},
    backend::{
        Payload, Undelivered,
        http::{H2Connection, H2Pool, Http1Connection, Http1Pool, Socket},
        own_reply, own_request,
    },
    base::{Body, Fault, body, text},
};

const VERSION_LIMIT: usize = 1 << 20;

pub struct Channel {
    pub gateway: Arc<Gateway>,
    pub socket: Arc<GatewaySocket>,
    pub http: Http1Pool,
    /// For small calls, and for those that may be downloads.
    grpc: [H2Pool; 2],
}

/// A connection, for one exchange after another.
pub enum CheckedOut {
    Http1(Http1Connection),
    Http2(Arc<H2Connection>),
}

impl CheckedOut {
    /// Cancelled once it takes no new requests.
    pub fn closed(&self) -> &CancellationToken {
        match self {
            Self::Http1(sender) => &sender.closed,
            Self::Http2(connection) => &connection.leaving,
        }
    }
}

impl Channel {
    pub fn new(gateway: Arc<Gateway>, route: Route) -> Self {
        let socket = Arc::new(GatewaySocket { route, url: gateway.settings.url(), failure: SetOnce::new() });
        let http = Http1Pool::new(socket.clone());
        let grpc = [(); 2].map(|()| H2Pool::new(socket.clone()));
        Self { gateway, socket, http, grpc }
    }

    pub async fn checkout(&self, is_native: bool, may_be_large: bool) -> Result<CheckedOut, Fault> {
        Ok(if is_native {
            CheckedOut::Http2(self.grpc[usize::from(may_be_large)].checkout().await?)
        } else {
            CheckedOut::Http1(self.http.checkout().await?)
        })
    }

    /// The same connection for another exchange, or a new one if the gateway has closed it since the last.
    pub async fn unless_closed(&self, carrier: CheckedOut) -> Result<CheckedOut, Fault> {
        match carrier {
            CheckedOut::Http1(mut sender) => match sender.ready().await {
                Ok(()) => Ok(CheckedOut::Http1(sender)),
                Err(_) => self.http.open().await.map(CheckedOut::Http1),
            },
            CheckedOut::Http2(_) if carrier.closed().is_cancelled() => self.checkout(true, false).await,
            CheckedOut::Http2(_) => Ok(carrier),
        }
    }

    pub fn release(&self, carrier: CheckedOut) {
        if let CheckedOut::Http1(sender) = carrier {
            self.http.recycle(sender);
        }
    }

    /// Waits out any pause that the gateway has asked for, and gets the headers for the next request.
    pub async fn admission(&self) -> Result<LentHeaders, Fault> {
        let lent = self.gateway.headers.get().await?;
        self.gateway.retry_after.wait(Instant::now()).await?;
        Ok(lent)
    }

    /// Over HTTP/1.1, gRPC goes as gRPC-web, and its reply comes back as gRPC.
    pub async fn exchange(
        &self,
        carrier: &mut CheckedOut,
        protocol: Protocol,
        mut request: Request<Payload>,
        lent: &LentHeaders,
    ) -> Result<ReplyOrigin, Undelivered> {
        let is_translated = protocol == Protocol::Grpc && matches!(carrier, CheckedOut::Http1(_));
        let sent_as = if is_translated { Protocol::GrpcWeb } else { protocol };
        let path = request.uri().path().to_owned();
        if is_translated {
            web::adapt_request(request.headers_mut());
        }
        rewrite::request(&mut request, sent_as, &self.gateway.settings, lent.map()).map_err(Undelivered::unsent)?;
        let response = match carrier {
            CheckedOut::Http1(sender) => self.http.exchange(sender, request).await?,
            CheckedOut::Http2(connection) => keeping(connection.send(request).await?, connection.clone()),
        };
        let origin = origin::of(response, protocol, &path).await;
        Ok(match origin.map_err(|error| Undelivered::lost(self.socket.fault(&*error)))? {
            ReplyOrigin::ArgoCd(response, error) if is_translated => ReplyOrigin::ArgoCd(web::to_grpc(response), error),
            origin => origin,
        })
    }

    /// Also begins any pause that the reply asks for.
    pub fn explain(&self, head: &Parts, content: &[u8], path: &str) -> Fault {
        let fault = origin::explain(head, content, path, &self.gateway.settings);
        if let Some(pause) = origin::pause_for(head) {
            self.gateway.retry_after.pause(pause, fault.clone());
        }
        fault
    }

    /// Argo CD tells its version to anyone, so every refusal of this call is the gateway's. Also returns the time
    /// that it took.
    pub async fn ask_version(
        &self,
        carrier: &mut CheckedOut,
        protocol: Protocol,
        lent: &LentHeaders,
    ) -> Result<(String, Duration), Fault> {
        let (method, key) = unary::VERSION;
        let (path, request) = if protocol == Protocol::Rest {
            let mut request = Request::new(Payload::Whole(Bytes::new()));
            *request.uri_mut() = Uri::from_static("/api/version");
            ("/api/version", request)
        } else {
            (method, own_request(method, HeaderMap::new(), &Doc::empty(Encoding::Protobuf)))
        };
        let asked = Instant::now();
        let settings = &self.gateway.settings;
        let answer = match self.exchange(carrier, protocol, request, lent).await.map_err(|failure| failure.fault)? {
            ReplyOrigin::Unknown(head, content) => return Err(self.explain(&head, &content, path)),
            ReplyOrigin::ArgoCd(_, Some(error)) => Ok(Err(error)),
            ReplyOrigin::ArgoCd(response, None) if protocol == Protocol::Rest => {
                body::read(response.into_body(), VERSION_LIMIT).await.map(|json| Ok(Doc::new(Encoding::Json, json)))
            }
            ReplyOrigin::ArgoCd(response, None) => own_reply(response).await,
        };
        let version = answer.map_err(|error| self.socket.fault(&*error))?.map_err(|status| {
            if origin::may_be_login_refusal(&status) {
                return origin::login_refusal(settings, &format!("answers {:?} in Argo CD's place", status.code));
            }
            if status.code == Code::Unimplemented {
                return origin::not_argocd(settings, "it does not know the Version call");
            }
            gateway_fault(format!("{} fails the Version call: {}", settings.url(), status.message))
        })?;
        let version = Some(text::one_line(&version.text(key))).filter(|version| !version.is_empty());
        let version = version.ok_or_else(|| origin::not_argocd(settings, "it names no version"))?;
        lent.note_accepted();
        Ok((version, asked.elapsed()))
    }
}

/// The stream counts against its connection's limit for as long as its body lives.
fn keeping(response: Response<Body>, connection: Arc<H2Connection>) -> Response<Body> {
    response.map(|content| {
        body::boxed(content.map_frame(move |frame| {
            let _counted = &connection;
            frame
        }))
    })
}
