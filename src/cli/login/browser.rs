//! What a login serves to the browser while it lasts: the provider's callback, and the address that Dex knows.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response, StatusCode, request::Parts};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use tokio::{sync::mpsc, task::JoinSet, time::timeout};
use tokio_rustls::TlsAcceptor;

use crate::{
    base::{self, Body, Fault, Kind, Task, accepted, body, text},
    cli::variables,
    config::Address,
    control::{self, ClientConfig, Running},
    listen::{Listener, certificate::Certificates, unwrap_tls},
    route::{
        detour::{DETOUR_LASTS, to_dex_at},
        pages::page,
    },
};

/// How long a person has to log in.
const LOGIN_DEADLINE: Duration = Duration::from_secs(300);
const CALLBACK_PATH: &str = "/auth/callback";
const FORM_LIMIT: usize = 64 << 10;
const CLIENT_LIMIT: usize = 64;
/// The browser's last page has to be written before the listener closes.
const FLUSH: Duration = Duration::from_millis(200);

pub struct Callback {
    listener: Listener,
    pub url: String,
}

impl Callback {
    pub fn listen(port: u16) -> Result<Self, Fault> {
        let remedy =
            "end the other login, or move what is there; --sso-port names another port, if the provider allows it";
        let (listener, address) = Listener::bind(&Address::Localhost(port), false)
            .map_err(|fault| Fault::config(format!("the login's callback cannot listen: {}", fault.cause), remedy))?;
        Ok(Self { listener, url: format!("http://{address}{CALLBACK_PATH}") })
    }

    /// Waits for the browser to bring the provider's code. Any page can send it here, so only `state` is believed.
    pub async fn code(self, state: String) -> Result<String, Fault> {
        let (sender, mut outcome) = mpsc::channel(1);
        let _serving = serve(self.listener, None, move |head, form| {
            let query = head.uri.query().unwrap_or_default().as_bytes();
            let fields: HashMap<_, _> = form_urlencoded::parse(query).chain(form_urlencoded::parse(form)).collect();
            let field = |name: &str| fields.get(name).map_or("", AsRef::as_ref);
            if head.uri.path() != CALLBACK_PATH || !text::is_same_secret(field("state"), &state) {
                let message =
                    "this is not the login that is being waited for; use the link that `argotether login` printed";
                return page(StatusCode::BAD_REQUEST, "Unknown login", message);
            }
            if field("code").is_empty() {
                let cause =
                    format!("the provider refused the login: {} {}", field("error"), field("error_description"));
                let fault = Fault::new(Kind::Rejected, cause, "run `argotether login` to try again");
                let _ = sender.try_send(Err(fault.clone()));
                return page(StatusCode::BAD_REQUEST, "Not logged in", &fault.to_string());
            }
            let _ = sender.try_send(Ok(field("code").to_owned()));
            page(StatusCode::OK, "Back to the terminal", "It says how the login ended. You can close this page.")
        });
        let late = || Fault::new(Kind::Login, "nobody logged in within 5 minutes", "run the command again");
        let outcome = timeout(base::clock::scaled(LOGIN_DEADLINE), outcome.recv()).await.ok().flatten();
        tokio::time::sleep(FLUSH).await;
        outcome.unwrap_or_else(|| Err(late()))
    }
}

/// Whoever sends the browser from Dex's loopback `url` on to the target.
pub struct DexRedirect {
    task: Task,
    /// The control socket of the target that has the address, if one has.
    holder: Option<Running>,
}

impl DexRedirect {
    /// `None` if the target is at that address itself.
    pub async fn start(address: &Address, target: &ClientConfig) -> Result<Option<Self>, Fault> {
        let is_there = |other: &Address| {
            other == address || (other.localhost_port().is_some() && other.localhost_port() == address.localhost_port())
        };
        if is_there(&target.address) {
            return Ok(None);
        }
        let destination = variables::server(target)?;
        let daemons = control::all_running().await.unwrap_or_default();
        let holder = daemons.iter().find(|it| it.has_started && it.status.listen.parse().is_ok_and(|it| is_there(&it)));
        if let Some(holder) = holder {
            holder.detour(Some(destination.clone())).await?;
            let renewing = holder.clone();
            let task = base::spawn(async move {
                loop {
                    tokio::time::sleep(DETOUR_LASTS / 4).await;
                    let _ = renewing.detour(Some(destination.clone())).await;
                }
            });
            return Ok(Some(Self { task, holder: Some(holder.clone()) }));
        }
        let (listener, _) = Listener::bind(address, false).map_err(|fault| {
            let cause = format!("Dex takes logins only at `url` in argocd-cm, and {}", fault.cause);
            Fault::config(cause, "free that address for the login, or set `url` to another port of localhost")
        })?;
        let tls = Certificates::load(None, &[])?.acceptor(None)?;
        let elsewhere = || page(StatusCode::NOT_FOUND, "Only for a login", "once it is done, run `argotether open`");
        let task = serve(listener, Some(tls), move |head, _| to_dex_at(&destination, head).unwrap_or_else(elsewhere));
        Ok(Some(Self { task, holder: None }))
    }

    pub async fn end(self) {
        drop(self.task);
        if let Some(holder) = self.holder {
            let _ = holder.detour(None).await;
        }
    }
}

fn serve(
    listener: Listener,
    tls: Option<TlsAcceptor>,
    answer: impl Fn(&Parts, &Bytes) -> Response<Body> + Send + Sync + 'static,
) -> Task {
    let answer = Arc::new(answer);
    let service = service_fn(move |request: Request<Incoming>| {
        let (answer, (head, content)) = (answer.clone(), request.into_parts());
        let read = body::read(body::boxed(content), FORM_LIMIT);
        read.map(move |form| Ok::<_, Infallible>(answer(&head, &form.unwrap_or_default()))).boxed()
    });
    base::spawn(async move {
        let mut clients = JoinSet::new();
        loop {
            let (io, _) = accepted(|| listener.accept()).await;
            while clients.try_join_next().is_some() {}
            let (tls, service) = (tls.clone(), service.clone());
            if clients.len() < CLIENT_LIMIT {
                clients.spawn(unwrap_tls(io, || tls).then(|opened| async move {
                    let Ok((io, _)) = opened else { return };
                    let _ = Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(io), service).await;
                }));
            }
        }
    })
}
