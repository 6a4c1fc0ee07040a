//! The control socket: HTTP over a Unix socket that only the user can open, one for each listening address.

use std::{
    convert::Infallible,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use http::{Request, Response, StatusCode};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;

use super::Report;
use crate::{
    base::{
        BoxError, Fault, body, files,
        platform::{self, LocalListener},
        text,
    },
    config::Address,
    telemetry::Board,
};

/// Set for the command under `exec`, so that `argotether status` there means that daemon.
pub const VARIABLE: &str = "ARGOTETHER_CONTROL";
const DEADLINE: Duration = Duration::from_secs(5);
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
    let entries = files::runtime_folder()?.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> =
        entries.map(|entry| entry.path()).filter(|path| path.extension().is_some_and(|end| end == EXTENSION)).collect();
    paths.sort();
    Ok(paths)
}

pub async fn serve(listener: LocalListener, board: Arc<Board>) {
    loop {
        let Ok(io) = listener.accept().await else {
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        let board = board.clone();
        let service = service_fn(move |request: Request<_>| {
            let mut response = Response::new(body::empty());
            match (request.uri().path(), serde_json::to_vec(&Report::new(vec![board.snapshot()]))) {
                ("/status", Ok(json)) => *response.body_mut() = body::full(json),
                _ => *response.status_mut() = StatusCode::NOT_FOUND,
            }
            std::future::ready(Ok::<_, Infallible>(response))
        });
        tokio::spawn(timeout(
            DEADLINE,
            hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(io), service),
        ));
    }
}

/// `None` if no daemon is there.
pub async fn status(path: &Path) -> Result<Option<Report>, Fault> {
    let io = match platform::connect_local(path).await {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
            return Ok(None);
        }
        other => other,
    };
    let ask = async {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(io?)).await?;
        tokio::spawn(connection);
        let response = sender.send_request(Request::get("/status").body(body::empty())?).await?;
        Ok::<_, BoxError>(serde_json::from_slice(&body::read(body::boxed(response.into_body()), 16 << 20).await?)?)
    };
    let answer = timeout(DEADLINE, ask).await.unwrap_or_else(|_| Err("no answer within 5 s".into()));
    answer.map(Some).map_err(|error| {
        Fault::config(format!("the daemon at {} does not answer: {error}", path.display()), "restart it")
    })
}
