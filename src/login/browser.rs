//! Gets the provider's answer from the browser: at the callback, or in the address that the person pastes.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use http::{Request, Response, StatusCode, request::Parts};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{
    Person,
    dex::DexRedirect,
    sso::{CALLBACK_PATH, CodeFlow, ProviderAnswer, answer_in, code_in},
};
use crate::{
    auth::sso::Sso,
    base::{Body, Fault, Kind, accepted, body, clock, limits, lock},
    config::Address,
    control::ClientConfig,
    listen::{Listener, unwrap_tls},
    route::pages::page,
    telemetry::Snapshot,
};

/// A login can take a person several steps.
const LOGIN_DEADLINE: Duration = Duration::from_mins(5);
const FORM_LIMIT: usize = 64 << 10;
const CLIENT_LIMIT: usize = 64;

pub async fn ask(
    flow: &mut CodeFlow,
    sso: &Sso<'_>,
    target: &ClientConfig,
    status: &Snapshot,
    person: &mut impl Person,
) -> Result<ProviderAnswer, Fault> {
    let remedy = "end the other login, or move what is there; --sso-port names another port, if the provider allows it";
    let (listener, address) = Listener::bind(&Address::Localhost(flow.port), false)
        .map_err(|fault| Fault::config(format!("the login's callback cannot listen: {}", fault.cause), remedy))?;
    flow.callback.get_or_insert_with(|| format!("http://{address}{CALLBACK_PATH}"));
    let redirect = DexRedirect::start(sso, &flow.provider, target, status).await?;
    person.open(&flow.link(), &status.place());
    let state = flow.state.clone();
    let at_callback = serve(listener, None, move |head, form| callback_page(head, form, &state));
    let answer = first_answer(at_callback, &flow.state, person).await;
    redirect.end().await;
    answer
}

pub async fn first_answer(
    at_callback: impl Future<Output = ProviderAnswer>,
    state: &str,
    person: &mut impl Person,
) -> Result<ProviderAnswer, Fault> {
    let pasted = async {
        while let Some(line) = person.pasted().await {
            let query = line.trim().split(['?', '#']).nth(1).unwrap_or_default();
            match answer_in(query.as_bytes(), state).filter(|it| it.contains_key("code") || it.contains_key("error")) {
                Some(answer) => return answer,
                None if line.trim().is_empty() => {}
                None => person.warn("that is not the address at which this login ends; paste the whole of it"),
            }
        }
        std::future::pending().await
    };
    let answer = async {
        tokio::select! {
            answer = at_callback => answer,
            answer = pasted => answer,
        }
    };
    let late = |_| Fault::new(Kind::Login, "nobody logged in within 5 minutes", "run the command again");
    timeout(clock::scaled(LOGIN_DEADLINE), answer).await.map_err(late)
}

fn callback_page(head: &Parts, form: &[u8], state: &str) -> (Response<Body>, Option<ProviderAnswer>) {
    let fields = [head.uri.query().unwrap_or_default().as_bytes(), form].join(&b'&');
    // A hosted IDE may put a path of its own before ours.
    let answer = answer_in(&fields, state).filter(|_| head.uri.path().ends_with(CALLBACK_PATH));
    let shown = match answer.as_ref().map(code_in) {
        Some(Ok(_)) => {
            page(StatusCode::OK, "Back to the terminal", "It says how the login ended. You can close this page.")
        }
        Some(Err(fault)) => page(StatusCode::BAD_REQUEST, "Not logged in", &fault.to_string()),
        None => {
            let message =
                "this is not the login that is being waited for; use the link that `argotether login` printed";
            page(StatusCode::BAD_REQUEST, "Unknown login", message)
        }
    };
    (shown, answer)
}

/// Serves pages until one comes with an outcome, and returns that once its page has been sent.
pub async fn serve<T: Send + 'static>(
    listener: Listener,
    tls: Option<TlsAcceptor>,
    respond: impl Fn(&Parts, &[u8]) -> (Response<Body>, Option<T>) + Send + Sync + 'static,
) -> T {
    let respond = Arc::new(respond);
    let serve_one = |io| {
        let outcome = Arc::new(Mutex::new(None));
        let shared = (respond.clone(), outcome.clone());
        let service = service_fn(move |request: Request<Incoming>| {
            let (respond, outcome) = shared.clone();
            let (head, content) = request.into_parts();
            let answered = body::read(body::boxed(content), FORM_LIMIT).map(move |form| {
                let (response, found) = respond(&head, &form.unwrap_or_default());
                *lock(&outcome) = found;
                Ok::<_, Infallible>(response)
            });
            answered.boxed()
        });
        let tls = tls.clone();
        let served = async move {
            let Ok((io, _)) = unwrap_tls(io, || tls).await else { return };
            let mut server = Builder::new(TokioExecutor::new());
            server.http1().keep_alive(false);
            let _ = server.serve_connection(TokioIo::new(io), service).await;
        };
        timeout(limits::SLOW_ANSWER, served).map(move |_| lock(&outcome).take())
    };
    let mut clients = FuturesUnordered::new();
    loop {
        tokio::select! {
            (io, _) = accepted(|| listener.accept()), if clients.len() < CLIENT_LIMIT => clients.push(serve_one(io)),
            Some(outcome) = clients.next() => {
                if let Some(outcome) = outcome {
                    return outcome;
                }
            }
        }
    }
}
