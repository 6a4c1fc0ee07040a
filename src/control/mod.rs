//! The control socket: HTTP over a Unix socket that only the user can open, one for each listening address.

mod client_config;

use std::{
    convert::Infallible,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use http::{Request, Response, StatusCode};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::timeout;
use tracing::Instrument;

pub use self::client_config::ClientConfig;
use crate::{
    admin::{AdminCommand, Hub, Report, Target},
    auth::saved::Logins,
    base::{
        self, Body, BoxError, Fault, Task, accepted, body, files,
        platform::{self, LocalListener},
        text,
    },
    config::Address,
};

/// Set for the command under `exec`, so that `argotether status` there means that daemon.
pub const VARIABLE: &str = "ARGOTETHER_CONTROL";
const DEADLINE: Duration = Duration::from_secs(10);
const EXTENSION: &str = "sock";
/// Daemons that belong to one command are left out when `status` looks for what is running.
const PRIVATE_EXTENSION: &str = "exec";

pub fn path_for(address: &Address, is_private: bool) -> Result<PathBuf, Fault> {
    let name = match address {
        Address::Unix(path) => format!("unix-{}", text::digest(&path.to_string_lossy())),
        address => address.to_string().replace(':', "-").replace(['[', ']'], ""),
    };
    Ok(files::runtime_folder()?.join(format!("{name}.{}", if is_private { PRIVATE_EXTENSION } else { EXTENSION })))
}

/// The sockets of all of this user's daemons, some perhaps stale.
pub fn all_paths() -> Result<Vec<PathBuf>, Fault> {
    paths_ending(&[EXTENSION])
}

fn paths_ending(extensions: &[&str]) -> Result<Vec<PathBuf>, Fault> {
    let entries = files::runtime_folder()?.read_dir().into_iter().flatten().flatten();
    let fits = |path: &PathBuf| path.extension().is_some_and(|end| extensions.iter().any(|it| end == *it));
    Ok(entries.map(|entry| entry.path()).filter(fits).collect())
}

/// Has every daemon that uses this folder of logins look at it now, those under `exec` too. One that is not reached
/// finds out by itself within half a minute.
pub async fn announce_login(folder: &Path) {
    let request = format!("POST /login/{}", folder.file_name().unwrap_or_default().display());
    let paths = paths_ending(&[EXTENSION, PRIVATE_EXTENSION]).unwrap_or_default();
    join_all(paths.iter().map(|path| ask::<String>(path, &request))).await;
}

/// Serves under a name of the process's own, since the address's name may belong to whoever has taken the port.
pub fn serve_standby(hub: Arc<Hub>) -> Option<Task> {
    let path = files::runtime_folder().ok()?.join(format!("standby-{}.{EXTENSION}", std::process::id()));
    Some(base::spawn(serve(LocalListener::bind(&path).ok()?, hub, None)))
}

pub async fn serve(listener: LocalListener, hub: Arc<Hub>, target: Option<Arc<Target>>) {
    loop {
        let io = accepted(|| listener.accept()).await;
        let (hub, target) = (hub.clone(), target.clone());
        let service = service_fn(move |request: Request<_>| {
            answer(hub.clone(), target.clone(), format!("{} {}", request.method(), request.uri().path()))
                .map(Ok::<_, Infallible>)
                .boxed()
        });
        let served = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(io), service);
        tokio::spawn(timeout(DEADLINE, served).in_current_span());
    }
}

async fn answer(hub: Arc<Hub>, target: Option<Arc<Target>>, request: String) -> Response<Body> {
    let started = target.as_ref().ok_or_else(|| Fault::config("the target has not started", "see `argotether status`"));
    let outcome = match request.as_str() {
        "GET /status" => {
            // A target that could not start has no socket of its own, so its siblings speak for it.
            let status_stores = target.iter().map(|target| target.status_store.clone()).chain(hub.unstarted());
            Ok(json!(Report::new(status_stores.map(|status_store| status_store.snapshot()).collect())))
        }
        "POST /reload" => hub.order(AdminCommand::Reload).await.map(|summary| json!(summary)),
        stop if stop.starts_with("POST /stop/") => {
            hub.order(AdminCommand::Stop(last_part(stop))).await.map(|summary| json!(summary))
        }
        "GET /handout" => started.map(|target| json!(target.client_config())),
        "GET /settings" => started.map(|target| json!(*base::lock(&target.settings))),
        "POST /retry" => started.map(|target| {
            target.pool.request_retry();
            json!("retrying")
        }),
        "POST /invite" => started.and_then(|target| target.invite()).map(|path| json!(path)),
        login if login.starts_with("POST /login/") => {
            let is_meant = |logins: &Logins| logins.folder.ends_with(last_part(login).unwrap_or_default());
            if let Some(target) = target.as_ref().filter(|it| it.calls.credentials.logins.get().is_some_and(is_meant)) {
                target.calls.reread_login().await;
            }
            Ok(json!("read"))
        }
        detour if detour.starts_with("POST /detour/") => started.map(|target| {
            target.detour.set(last_part(detour));
            json!("set")
        }),
        _ => Err(Fault::config(
            "the running daemon does not know that command",
            "restart it, so that it is of this version",
        )),
    };
    let status = if outcome.is_ok() { StatusCode::OK } else { StatusCode::BAD_REQUEST };
    let mut response = Response::new(body::full(outcome.unwrap_or_else(|fault| json!(fault)).to_string()));
    *response.status_mut() = status;
    response
}

fn last_part(request: &str) -> Option<String> {
    let part = request.rsplit('/').next().filter(|part| !part.is_empty())?;
    Some(percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned())
}

/// Sends a request such as `GET /status`. `None` if no daemon is there.
pub async fn ask<T: DeserializeOwned>(path: &Path, request: &str) -> Result<Option<T>, Fault> {
    let io = match platform::connect_local(path).await {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
            return Ok(None);
        }
        other => other,
    };
    let exchange = async {
        let (method, uri) = request.split_once(' ').unwrap_or_default();
        let request = Request::builder().method(method).uri(uri).body(body::empty())?;
        let (head, json) = body::fetch(io?, request, 16 << 20).await?.into_parts();
        Ok::<_, BoxError>(if head.status.is_success() {
            Ok(Some(serde_json::from_slice(&json)?))
        } else {
            Err(serde_json::from_slice(&json)?)
        })
    };
    let answer = timeout(DEADLINE, exchange).await.unwrap_or_else(|_| Err("no answer within 10 s".into()));
    answer.map_err(|error| {
        Fault::config(format!("the daemon at {} does not answer: {error}", path.display()), "restart it")
    })?
}
