//! A login from the link to the stored file, on a paused clock against the simulated Argo CD and its Dex.

use std::{cell::RefCell, collections::VecDeque, fmt, future::pending, sync::Arc};

use argotether_sim::argocd::{self, DexMood, Store};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response, header};
use tokio::time::Instant;

use super::{
    Person, SsoOptions,
    browser::first_answer,
    keep,
    logout::revoke,
    new_login,
    sso::{CodeFlow, answer_in},
};
use crate::{
    auth::{
        CliToken, LoginFolder, LoginPlace, StoredLogin, sessions,
        sso::{Provider, Sso},
    },
    base::{Body, BoxError, Fault, Kind, body},
    client::{ApiClient, ArgoApi},
};

struct Simulated(Arc<Store>);

impl ArgoApi for Simulated {
    fn send(
        &self,
        mut request: Request<Body>,
        token: Option<&str>,
    ) -> BoxFuture<'_, Result<Response<Bytes>, BoxError>> {
        request.headers_mut().insert(header::AUTHORIZATION, format!("Bearer {}", token.unwrap()).parse().unwrap());
        Box::pin(async move {
            let reply = argocd::handle(self.0.clone(), String::new(), request.map(argotether_sim::boxed)).await;
            let (head, content) = reply.into_parts();
            Ok(Response::from_parts(head, body::read(body::boxed(content), 1 << 20).await?))
        })
    }

    fn users_token(&self) -> Option<&CliToken> {
        None
    }
}

impl fmt::Display for Simulated {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("the simulator")
    }
}

fn simulated() -> (Arc<Store>, ApiClient) {
    let store = Arc::<Store>::default();
    (store.clone(), ApiClient::new(Arc::new(Simulated(store))).as_nobody())
}

#[derive(Default)]
struct Typist {
    lines: VecDeque<String>,
    warnings: RefCell<Vec<String>>,
}

impl Person for Typist {
    async fn password(&self, _: String) -> Result<String, Fault> {
        Ok("password".into())
    }

    fn open(&self, _: &str, _: &str) {}

    async fn pasted(&mut self) -> Option<String> {
        self.lines.pop_front()
    }

    fn warn(&self, warning: &str) {
        self.warnings.borrow_mut().push(warning.into());
    }
}

async fn flow(callback: &str) -> CodeFlow {
    let options = SsoOptions { port: 0, callback: Some(callback.parse().unwrap()), issuer_ca: None };
    CodeFlow::prepare(&Sso::Dex("https://localhost:8080"), Provider::default(), &options).await.unwrap()
}

async fn sso_login(argocd: &ApiClient, fields: &str) -> Result<StoredLogin, Fault> {
    let flow = flow("https://ide.test").await;
    let answer = answer_in(format!("state={}&{fields}", flow.state).as_bytes(), &flow.state).unwrap();
    flow.finish(argocd, &answer, LoginPlace::default()).await
}

#[tokio::test(start_paused = true)]
async fn an_sso_login_is_stored_with_its_scopes_once_argocd_has_accepted_it() {
    let (store, argocd) = simulated();
    let scratch = tempfile::tempdir().unwrap();
    let folder = LoginFolder::at(scratch.path());
    let login = sso_login(&argocd, "code=good").await.unwrap();
    assert_eq!(store.accounts().dex.requests[0]["redirect_uri"], "https://ide.test/auth/callback");

    store.accounts().end_sessions();
    store.accounts().allows_anonymous = true;
    assert_eq!(keep(&argocd, &folder, &login).await.unwrap_err().kind, Kind::Rejected);
    assert!(!folder.has_login());

    store.accounts().revoked.clear();
    keep(&argocd, &folder, &login).await.unwrap();
    let stored = folder.read().unwrap().unwrap();
    assert_eq!(stored.refresh_token, store.accounts().dex.refresh_token);
    assert!(stored.provider.unwrap().scopes.unwrap().contains("groups"));
}

#[tokio::test(start_paused = true)]
async fn an_answer_or_a_token_of_another_issuer_gives_no_login() {
    let (store, argocd) = simulated();
    let cause = async |fields| sso_login(&argocd, fields).await.err().unwrap().cause;
    assert!(cause("code=good&iss=https://other.test").await.contains("came from https://other.test"));
    assert!(cause("error=access_denied").await.contains("access_denied"));
    assert!(store.accounts().dex.requests.is_empty(), "neither is shown to the issuer");
    assert!(cause("code=bad").await.contains("invalid_grant"));
    store.accounts().dex.mood = DexMood::Impostor("https://other.test");
    assert!(cause("code=good").await.contains("came from https://other.test"));
}

#[tokio::test(start_paused = true)]
async fn only_the_address_with_this_logins_state_can_be_pasted_and_the_wait_ends() {
    let lines =
        ["", "hello", "http://localhost:8085/auth/callback?code=evil&state=other", "https://provider.test/?state=ours"];
    let mut person = Typist { lines: lines.map(String::from).into(), ..Typist::default() };
    let began = Instant::now();
    assert_eq!(first_answer(pending(), "ours", &mut person).await.unwrap_err().kind, Kind::Login);
    assert_eq!(began.elapsed().as_secs(), 300);
    assert_eq!(person.warnings.borrow().len(), 3);

    person.lines.push_back(" localhost:8085/auth/callback?code=a%2Fb&state=ours#_=_\r".into());
    assert_eq!(first_answer(pending(), "ours", &mut person).await.unwrap()["code"], "a/b");
}

#[tokio::test(start_paused = true)]
async fn a_callback_is_taken_with_or_without_its_path() {
    for given in ["https://ide.test/8085", "https://ide.test/8085/", "https://ide.test/8085/auth/callback"] {
        let link = flow(given).await.link();
        assert!(link.contains("redirect_uri=https%3A%2F%2Fide.test%2F8085%2Fauth%2Fcallback&"), "{link}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_logout_says_that_a_token_is_revoked_only_once_argocd_refuses_it() {
    let (store, argocd) = simulated();
    assert_eq!(sessions::create(&argocd, "admin", "wrong").await.unwrap_err().kind, Kind::Rejected);
    let login = new_login(LoginPlace::default(), sessions::create(&argocd, "admin", "password").await.unwrap());
    // The simulator has no `/auth/logout`, so asking it revokes nothing.
    assert!(revoke(Some(&argocd), &login).await[0].contains("has not revoked"));
    assert!(revoke(None, &login).await[0].contains("could not be reached"));
    store.accounts().end_sessions();
    assert_eq!(revoke(Some(&argocd), &login).await, [""; 0]);
}
