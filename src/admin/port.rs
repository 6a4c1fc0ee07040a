//! The admin port: probes, metrics, the quit endpoint and the status page.

use std::sync::Arc;

use futures_util::FutureExt;
use http::{HeaderValue, Response, StatusCode, header, request::Parts};
use serde_json::json;
use tokio::sync::Semaphore;

use super::{AdminCommand, Hub, http::serve_one_request, metrics};
use crate::{
    base::{Body, accepted, body, lock},
    listen::Listener,
    route::{Arrival, guard::Guard},
    telemetry::StatusStore,
};

const CONNECTION_LIMIT: usize = 256;
const TEXT: &str = "text/plain; charset=utf-8";
const PAGE_POLICY: &str =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; frame-ancestors 'none'";

pub async fn serve(listener: Listener, hub: Arc<Hub>) {
    let connections = Arc::new(Semaphore::new(CONNECTION_LIMIT));
    loop {
        let (io, arrival) = accepted(|| listener.accept()).await;
        let Ok(counted) = connections.clone().try_acquire_owned() else { continue };
        let hub = hub.clone();
        let served = serve_one_request(io, move |request| answer(hub.clone(), request.into_parts().0, arrival.clone()));
        tokio::spawn(served.map(|()| drop(counted)));
    }
}

async fn answer(hub: Arc<Hub>, request: Parts, arrival: Arrival) -> Response<Body> {
    // A kubelet or a scraper uses the pod's address. Anything else is for this machine's user, and no web page.
    let is_local = !arrival.is_remote && Guard::default().admit(&request, &arrival, "").is_ok();
    let (status, kind, text) = match (request.method.as_str(), request.uri.path()) {
        ("GET" | "HEAD", "/healthz") => (StatusCode::OK, TEXT, "ok\n".to_owned()),
        ("GET" | "HEAD", "/readyz") => {
            readiness(&hub, request.uri.query().and_then(|query| query.strip_prefix("target=")))
        }
        ("GET", "/metrics") => (StatusCode::OK, metrics::CONTENT_TYPE, metrics::render(&lock(&hub.status_stores))),
        _ if !is_local => {
            (StatusCode::FORBIDDEN, TEXT, "only /healthz, /readyz and /metrics are served beyond localhost\n".into())
        }
        ("POST", "/quitquitquit") => {
            let _ = hub.order(AdminCommand::Stop(None)).await;
            (StatusCode::OK, TEXT, "draining\n".into())
        }
        (_, "/quitquitquit") => (StatusCode::METHOD_NOT_ALLOWED, TEXT, "use POST\n".into()),
        ("GET", "/") => (StatusCode::OK, "text/html; charset=utf-8", include_str!("page/index.html").into()),
        ("GET", "/page.css") => (StatusCode::OK, "text/css", include_str!("page/page.css").into()),
        ("GET", "/page.js") => (StatusCode::OK, "text/javascript", include_str!("page/page.js").into()),
        ("GET", "/status.json") => {
            let describe = |store: &Arc<StatusStore>| json!({ "status": store.snapshot(), "history": store.history() });
            let targets: Vec<_> = lock(&hub.status_stores).iter().map(describe).collect();
            (StatusCode::OK, "application/json", json!(targets).to_string())
        }
        _ => (StatusCode::NOT_FOUND, TEXT, "there is /, /healthz, /readyz, /metrics and POST /quitquitquit\n".into()),
    };
    let mut response = Response::new(body::full(text));
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, PAGE_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn readiness(hub: &Hub, only: Option<&str>) -> (StatusCode, &'static str, String) {
    let mut targets: Vec<_> = lock(&hub.status_stores).iter().map(|store| store.snapshot()).collect();
    targets.retain(|target| only.is_none_or(|name| name == target.name));
    let unready = targets.iter().filter(|target| !target.ready);
    let reasons: String =
        unready.flat_map(|target| [target.name.clone(), ": ".into(), target.reason(), "\n".into()]).collect();
    match (targets.is_empty(), reasons.is_empty()) {
        (true, _) => (StatusCode::NOT_FOUND, TEXT, "there is no such target\n".into()),
        (_, true) => (StatusCode::OK, TEXT, "ok\n".into()),
        _ => (StatusCode::SERVICE_UNAVAILABLE, TEXT, reasons),
    }
}
