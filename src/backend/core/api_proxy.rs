//! The Kubernetes API, as the child sees it: on loopback, behind a random token, and always the pinned cluster.
//!
//! Given a kubeconfig of its own, the child would run credential plugins itself, keep a rotated token, and take most
//! of a minute to notice a dead link.

use std::{convert::Infallible, path::Path, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use futures_util::{FutureExt, StreamExt};
use http::{Method, Request, Response, StatusCode, Version, header};
use http_body_util::BodyStream;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::{relay::Relay, skew::SkewGuard};
use crate::{
    backend::PROBE_AFTER,
    base::{self, Body, BoxError, Fault, Task, body, clock, files, limits, text},
    kube::Cluster,
    net::tls,
};

/// In the error for a write that may have happened. argocd-server quotes it in its own.
pub const REPLY_LOST: &str = "the API server's reply was lost";
/// Kubernetes itself takes 3 MiB.
const REQUEST_LIMIT: usize = 4 << 20;

pub struct ApiProxy {
    pub cluster: Arc<Cluster>,
    pub relays: [Arc<Relay>; 2],
    pub skew: Arc<SkewGuard>,
    pub hold: Duration,
    pub token: String,
}

impl ApiProxy {
    /// Listens, and writes the kubeconfig that leads here. Go's client sends a token only over TLS.
    pub fn start(self, kubeconfig: &Path, namespace: &str) -> Result<Task, BoxError> {
        let (certificate, key) = tls::self_signed(vec!["127.0.0.1".into()])?;
        let pair = rustls::sign::SingleCertAndKey::from(tls::certified_key(certificate.as_bytes(), key.as_bytes())?);
        let acceptor = tls::acceptor(Arc::new(pair))?;
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let cluster = json!({ "server": format!("https://{}", listener.local_addr()?), "certificate-authority-data": STANDARD.encode(certificate) });
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "pinned",
            "contexts": [{ "name": "pinned", "context": { "cluster": "pinned", "user": "pinned", "namespace": namespace } }],
            "clusters": [{ "name": "pinned", "cluster": cluster }],
            "users": [{ "name": "pinned", "user": { "token": self.token } }],
        });
        files::write_private(kubeconfig, config.to_string().as_bytes())?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let proxy = Arc::new(self);
        Ok(base::spawn(async move {
            loop {
                let (stream, _) = base::accepted(|| listener.accept()).await;
                let _ = stream.set_nodelay(true);
                tokio::spawn(proxy.clone().serve(acceptor.accept(stream)));
            }
        }))
    }

    async fn serve(self: Arc<Self>, handshake: tokio_rustls::Accept<tokio::net::TcpStream>) {
        let Ok(Ok(io)) = timeout(limits::ANSWER, handshake).await else { return };
        let service = service_fn(move |request| self.clone().answer(request).map(Ok::<_, Infallible>).boxed());
        let builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
        let _ = builder.serve_connection_with_upgrades(TokioIo::new(io), service).await;
    }

    async fn answer(self: Arc<Self>, mut request: Request<Incoming>) -> Response<Body> {
        let shown = request.headers_mut().remove(header::AUTHORIZATION);
        if !shown.is_some_and(|shown| text::is_same_secret(shown, format!("Bearer {}", self.token))) {
            return refusal(StatusCode::UNAUTHORIZED, "this port is only for argotether's own argocd-server");
        }
        let keep_probing = async {
            loop {
                sleep(PROBE_AFTER).await;
                self.relays.iter().for_each(|relay| relay.request_probe());
            }
        };
        tokio::select! {
            outcome = self.pass_on(request) => outcome.unwrap_or_else(|fault| refusal(StatusCode::BAD_GATEWAY, &fault.to_string())),
            never = keep_probing => never,
        }
    }

    async fn pass_on(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Fault> {
        let child_side = request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
        let (mut head, content) = request.into_parts();
        head.version = Version::HTTP_11;
        head.headers.remove(header::HOST);
        if let Some(child_side) = child_side {
            let mut response = self.cluster.upgrade(Request::from_parts(head, ())).await?;
            let cluster_side = hyper::upgrade::on(&mut response);
            tokio::spawn(async move {
                let (child, cluster) = tokio::try_join!(child_side, cluster_side).ok()?;
                tokio::io::copy_bidirectional(&mut TokioIo::new(child), &mut TokioIo::new(cluster)).await.ok()
            });
            return Ok(response);
        }
        let content =
            body::read(body::boxed(content), REQUEST_LIMIT).await.map_err(|error| Fault::config(error, "send less"))?;
        let is_watch = head.uri.query().is_some_and(|query| query.contains("watch=true"));
        let request = Request::from_parts(head, content);
        if let Err(fault) = self.skew.check(&request).await {
            // This becomes FailedPrecondition, which no client retries (`kubeErrToGRPC` in `util/grpc/errors.go`).
            return Ok(refusal(StatusCode::BAD_REQUEST, &fault.to_string()));
        }
        let began = Instant::now();
        let mut failures = 0;
        loop {
            // A session that cannot be made has sent nothing, so even a write may wait for one.
            let fault = match self.cluster.session_end().await {
                Err(fault) => fault,
                Ok(_) => match self.cluster.pass(&request).await {
                    // A watch over a dead connection would otherwise stay open and silent.
                    Ok((response, ended)) if is_watch => {
                        let cut =
                            |content| body::from_frames(BodyStream::new(content).take_until(ended.cancelled_owned()));
                        return Ok(response.map(cut));
                    }
                    Ok((response, _)) => return Ok(response),
                    Err(fault) if request.method() == Method::GET => fault,
                    Err(fault) => {
                        return Err(Fault::new(fault.kind, format!("{REPLY_LOST}: {}", fault.cause), fault.remedy));
                    }
                },
            };
            if began.elapsed() > self.hold {
                return Err(fault);
            }
            failures += 1;
            sleep(clock::backoff(failures, limits::POLL)).await;
        }
    }
}

fn refusal(code: StatusCode, message: &str) -> Response<Body> {
    let message = crate::argo::Status::ours(crate::argo::Code::Unknown, message).message;
    let status =
        json!({ "apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code.as_u16(), "message": message });
    let mut response = Response::new(body::full(status.to_string()));
    *response.status_mut() = code;
    response.headers_mut().insert(header::CONTENT_TYPE, crate::argo::Protocol::Rest.content_type());
    response
}
