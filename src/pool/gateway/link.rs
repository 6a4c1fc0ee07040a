//! Everything that is open to one gateway. Its replies are Argo CD's; whatever the gateway says itself is a fault.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response, StatusCode, response::Parts};
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout};

use super::{
    Gateway, Route,
    channel::{Carrier, Channel},
    header_source::LentHeaders,
    monitor::Monitor,
    origin::{self, ReplyOrigin},
    socket::gateway_fault,
};
use crate::{
    argo::Protocol,
    backend::{
        Buffering, Connection, LeaseStore, Lifecycle, LinkSpeed, MayBeLarge, Payload, Site, Undelivered, server_fault,
    },
    base::{self, Body, BoxError, Fault, Kind, Task, body, text},
    discover::Cluster,
    pool::{About, Socket},
};

/// From a connection to a first answer.
const ANSWER_DEADLINE: Duration = Duration::from_secs(10);
/// Some gateways never answer native gRPC. This is how long it may take once gRPC-web has got through.
const NATIVE_GRACE: Duration = Duration::from_secs(1);
/// A replica that happens to be down must not make the link use gRPC-web for good.
const NATIVE_TRIES: usize = 3;
/// A call that is cut off sooner than this has met no time limit.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(900);

pub struct GatewayLink {
    pub about: About,
    site: Site,
    speed: LinkSpeed,
    monitor: Arc<Monitor>,
    _monitoring: Task,
}

/// A Version call that got through.
struct Greeting {
    carrier: Carrier,
    version: String,
    round_trip: Duration,
}

async fn greet(channel: &Channel, protocol: Protocol, is_native: bool, lent: &LentHeaders) -> Result<Greeting, Fault> {
    let (mut carrier, asked) = (channel.checkout(is_native, false).await?, Instant::now());
    let (version, round_trip) = tokio::select! {
        answer = channel.ask_version(&mut carrier, protocol, lent) => answer?,
        () = channel.socket.network().deadline(ANSWER_DEADLINE) => return Err(channel.socket.route.dialer.no_answer(asked)),
    };
    Ok(Greeting { carrier, version, round_trip })
}

/// Native gRPC where it gets through, and gRPC-web otherwise.
async fn negotiate(channel: &Channel, lent: &LentHeaders) -> Result<Greeting, Fault> {
    let mut native = Box::pin(async {
        // Native gRPC has no root path, so a gateway that routes by path could hand it to another Argo CD.
        for _ in (0..NATIVE_TRIES).filter(|_| channel.gateway.settings.root_path.is_empty()) {
            match greet(channel, Protocol::Grpc, true, lent).await {
                Err(fault) if fault.kind == Kind::Gateway && channel.admission().await.is_ok() => {}
                outcome => return outcome.ok(),
            }
        }
        None
    });
    let mut web = Box::pin(greet(channel, Protocol::Grpc, false, lent));
    let outcome = tokio::select! {
        greeting = &mut native => match greeting {
            Some(greeting) => Ok(greeting),
            None => web.await,
        },
        outcome = &mut web => {
            let grace = NATIVE_GRACE + channel.socket.network().readings().round_trip * 8;
            timeout(grace, native).await.ok().flatten().map_or(outcome, Ok)
        }
    };
    match outcome {
        Err(fault) if fault.is_lasting() && greet(channel, Protocol::Rest, false, lent).await.is_ok() => {
            Err(Fault::new(
                Kind::Denied,
                format!("the gateway passes REST, but neither gRPC nor gRPC-web: {}", fault.cause),
                "have it pass POST requests of the type application/grpc-web+proto, on every path",
            ))
        }
        Err(fault) if fault.kind == Kind::Rejected && lent.note_refused() => Err(gateway_fault(fault.cause)),
        outcome => outcome,
    }
}

impl GatewayLink {
    /// Reads the certificates again, so that a link after their rotation has the new ones.
    pub async fn establish(gateway: Arc<Gateway>) -> Result<Self, Fault> {
        let settings = gateway.settings.clone();
        let (site, root_path) = (super::site(&settings), settings.root_path.clone());
        let channel = Channel::new(gateway, base::blocking(move || Route::load(&settings)).await?);
        let Greeting { carrier, version, round_trip } = negotiate(&channel, &*channel.admission().await?).await?;
        let is_native = matches!(carrier, Carrier::Http2(_));
        let transport = if is_native { "grpc" } else { "grpc-web" };
        let about =
            About { pod: None, transport, uses_tls: channel.socket.uses_tls(), root_path, version: version.clone() };
        let monitor = Arc::new(Monitor::new(channel, is_native, version, round_trip));
        let watched = monitor.clone();
        let monitoring = base::spawn(async move {
            if base::survive(watched.clone().run(carrier)).await.is_none() {
                watched.lifecycle.kill(Fault::task_died("watching the link"));
            }
        });
        Ok(Self { about, site, speed: LinkSpeed::default(), monitor, _monitoring: monitoring })
    }

    /// Whether REST gets through too, which a link that has native gRPC does not depend on.
    pub async fn check_rest(&self) -> Result<(), Fault> {
        let channel = &self.monitor.channel;
        greet(channel, Protocol::Rest, false, &*channel.admission().await?).await.map(drop)
    }

    /// A connection for this protocol. With `confirm`, Argo CD has just answered on it, with these very headers.
    async fn carrier(
        &self,
        protocol: Protocol,
        is_large: bool,
        confirm: Option<&LentHeaders>,
    ) -> Result<Carrier, Fault> {
        let Monitor { channel, is_native, lifecycle, .. } = &*self.monitor;
        let checked_out = async {
            let mut carrier = channel.checkout(*is_native && protocol == Protocol::Grpc, is_large).await?;
            let Some(lent) = confirm else { return Ok(carrier) };
            let protocol = if protocol == Protocol::Rest { protocol } else { Protocol::Grpc };
            channel.ask_version(&mut carrier, protocol, lent).await?;
            channel.unless_closed(carrier, is_large).await
        };
        tokio::select! {
            biased;
            fault = lifecycle.retired(), if confirm.is_some() => Err(fault),
            carrier = checked_out => carrier,
        }
    }

    async fn deliver(
        &self,
        protocol: Protocol,
        request: Request<Payload>,
        is_safe_to_repeat: bool,
    ) -> Result<Response<Body>, Undelivered> {
        let (monitor, channel) = (&self.monitor, &self.monitor.channel);
        let lent = channel.admission().await.map_err(|fault| Undelivered::unsent(monitor.judge(fault, None)))?;
        let is_large = request.extensions().get::<MayBeLarge>().is_some();
        let carrier = self.carrier(protocol, is_large, (!is_safe_to_repeat).then_some(&lent)).await;
        let mut carrier = carrier.map_err(|fault| Undelivered::unsent(self.judge(fault, protocol, &lent)))?;
        let (path, sent_at) = (request.uri().path().to_owned(), Instant::now());
        let outcome = channel.exchange(&mut carrier, protocol, request, &lent).await;
        channel.release(carrier);
        let aged = |failure: Undelivered| Undelivered { fault: aged(monitor, failure.fault, sent_at), ..failure };
        let response = match outcome.map_err(aged)? {
            ReplyOrigin::ArgoCd(_, Some(error)) if origin::is_cut_off(&error, is_safe_to_repeat) => {
                let cause = format!("{} answers {:?}: {}", channel.gateway.settings.url(), error.code, error.message);
                return Err(aged(Undelivered::lost(server_fault(cause))));
            }
            ReplyOrigin::ArgoCd(response, Some(error)) if origin::may_be_login_refusal(&error) => {
                if protocol != Protocol::Rest && !lent.map.is_empty() {
                    self.unless_login_is_refused(protocol, &lent).await?;
                }
                response
            }
            ReplyOrigin::ArgoCd(response, _) => response,
            ReplyOrigin::Unknown(head, content) => {
                Box::pin(self.examine(head, content, (protocol, &path), &lent)).await.map_err(aged)?
            }
        };
        let monitor = monitor.clone();
        let explain = move |error: BoxError| -> BoxError {
            self::aged(&monitor, monitor.channel.socket.fault(&*error), sent_at).into()
        };
        Ok(response.map(|content| body::boxed(content.map_err(explain))))
    }

    /// A gateway that passes nothing but native gRPC fails the other protocols, and the link is sound all the same.
    fn judge(&self, fault: Fault, protocol: Protocol, lent: &LentHeaders) -> Fault {
        if self.monitor.is_native && protocol != Protocol::Grpc && fault.kind == Kind::NoService {
            return fault;
        }
        self.monitor.judge(fault, Some(lent))
    }

    async fn unless_login_is_refused(&self, protocol: Protocol, lent: &LentHeaders) -> Result<(), Undelivered> {
        match self.carrier(protocol, false, Some(lent)).await {
            Ok(carrier) => self.monitor.channel.release(carrier),
            Err(fault) if fault.kind == Kind::Rejected => {
                return Err(Undelivered::unsent(self.judge(fault, protocol, lent)));
            }
            Err(_) => {}
        }
        Ok(())
    }

    /// For a reply that lacks Argo CD's form. Only another call shows whether it is about this request or about all.
    async fn examine(
        &self,
        head: Parts,
        content: Bytes,
        (protocol, path): (Protocol, &str),
        lent: &LentHeaders,
    ) -> Result<Response<Body>, Undelivered> {
        let (channel, status) = (&self.monitor.channel, head.status);
        let is_page = protocol == Protocol::Rest && !origin::is_api(path);
        // Argo CD's own proxies, for extensions and Dex, fail as a gateway does, and its pages fail with a plain 500.
        let may_be_own = is_page
            && (status == StatusCode::INTERNAL_SERVER_ERROR
                || path.starts_with("/extensions/")
                || path.starts_with("/api/dex"));
        let fault = channel.explain(&head, &content, path);
        let was_forwarded =
            status.is_success() || (origin::is_failure(status) && status != StatusCode::TOO_MANY_REQUESTS);
        if origin::is_failure(status) && !may_be_own {
            return Err(Undelivered { fault, may_have_arrived: was_forwarded });
        }
        match self.carrier(protocol, false, Some(lent)).await {
            Ok(carrier) => channel.release(carrier),
            Err(fault) => {
                let may_have_arrived = was_forwarded || (is_page && fault.kind != Kind::Rejected);
                return Err(Undelivered { fault: self.judge(fault, protocol, lent), may_have_arrived });
            }
        }
        // Argo CD answers an unknown route, method or content type in plain text.
        let is_plain_refusal = matches!(status.as_u16(), 404 | 405 | 415) && !is_html(&head);
        if is_page || (protocol == Protocol::Rest && is_plain_refusal) {
            return Ok(Response::from_parts(head, body::full(content)));
        }
        let url = channel.gateway.settings.url();
        let cause = format!("the gateway at {url} answers this call with {status}, and lets others through");
        let fault =
            Fault::new(Kind::Denied, cause, "check its limits and rules for this path, and for requests of this size");
        Err(Undelivered { fault, may_have_arrived: was_forwarded })
    }
}

fn is_html(head: &Parts) -> bool {
    head.headers.get(http::header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"))
}

/// A call that is cut off after a while, with every probe answered meanwhile, has met a time limit.
fn aged(monitor: &Monitor, fault: Fault, sent_at: Instant) -> Fault {
    let is_alone = monitor.lifecycle.is_ready() && monitor.readings().troubled_at.is_none_or(|at| at < sent_at);
    let least = SHORTEST_TIMEOUT + monitor.readings().round_trip * 2;
    if !matches!(fault.kind, Kind::Gateway | Kind::Server) || !is_alone || sent_at.elapsed() < least {
        return fault;
    }
    let cause = format!(
        "the call was cut off after {}, while others got through ({})",
        text::duration(sent_at.elapsed()),
        fault.cause
    );
    Fault::new(Kind::Timeout, cause, "if it always takes that long, raise the gateway's timeout")
}

impl Connection for GatewayLink {
    fn send(
        &self,
        protocol: Protocol,
        request: Request<Payload>,
        is_safe_to_repeat: bool,
    ) -> BoxFuture<'_, Result<Response<Body>, Undelivered>> {
        Box::pin(self.deliver(protocol, request, is_safe_to_repeat))
    }

    fn request_probe(&self) {
        self.monitor.probe_requested.notify_one();
    }

    fn lifecycle(&self) -> &Lifecycle {
        &self.monitor.lifecycle
    }

    fn site(&self) -> &Site {
        &self.site
    }

    fn round_trip(&self) -> Duration {
        self.monitor.readings().round_trip
    }

    fn shortest_round_trip(&self) -> Option<Duration> {
        let handshake = self.monitor.channel.socket.network().readings().round_trip;
        Some(self.monitor.readings().shortest_round_trip.min(handshake))
    }

    fn speed(&self) -> &LinkSpeed {
        &self.speed
    }

    fn cluster(&self) -> Option<&Arc<Cluster>> {
        None
    }

    fn leases(&self) -> Result<Arc<dyn LeaseStore>, Fault> {
        self.monitor.channel.gateway.leases()
    }

    fn probed_version(&self) -> Option<String> {
        self.monitor.recent_version()
    }

    fn spans_replicas(&self) -> bool {
        true
    }

    /// A gateway that knows gRPC knows streams.
    fn buffering(&self, protocol: Protocol) -> Option<&Buffering> {
        (protocol != Protocol::Grpc || !self.monitor.is_native).then_some(&self.monitor.channel.gateway.buffering)
    }
}

impl Drop for GatewayLink {
    fn drop(&mut self) {
        self.monitor.channel.socket.close(gateway_fault("the link was closed"));
    }
}
