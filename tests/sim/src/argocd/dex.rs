//! The bundled Dex's token endpoint. Its refresh tokens rotate, and a second use of one ends the whole login.

use std::{collections::HashMap, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::Response;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{Accounts, Store};
use crate::{Body, clock, full};

const DEX_ISSUER: &str = "https://localhost:8080/api/dex";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DexMood {
    #[default]
    Working,
    /// It rotates the token at once, and answers after this long.
    Slow(Duration),
    Silent,
    Answers(u16, &'static str),
    /// It refuses any request that names scopes.
    RefusesScopes,
    /// Its tokens name this issuer.
    Impostor(&'static str),
}

#[derive(Default)]
pub struct Dex {
    pub mood: DexMood,
    /// The form of each request.
    pub requests: Vec<HashMap<String, String>>,
    /// The one that works.
    pub refresh_token: Option<String>,
    /// Each refresh token that has a successor, with when that was made and when it was sent.
    pub spent: HashMap<String, (Instant, Instant)>,
    /// Each one that was shown again.
    pub reused: Vec<String>,
}

impl Accounts {
    /// The reply that begins or continues the one login.
    pub fn grant(&mut self) -> Value {
        let now = clock::now();
        let expiry = (now + self.session_lifetime).as_second();
        let issuer = if let DexMood::Impostor(issuer) = self.dex.mood { issuer } else { DEX_ISSUER };
        let claims =
            json!({ "iss": issuer, "sub": "alice", "iat": now.as_second(), "exp": expiry, "jti": fastrand::u64(..) });
        let token = format!("header.{}.signature", URL_SAFE_NO_PAD.encode(claims.to_string()));
        self.sessions.push((token.clone(), expiry));
        self.dex.refresh_token = Some(format!("refresh-{}", fastrand::u64(..)));
        json!({ "id_token": token, "refresh_token": self.dex.refresh_token })
    }

    fn answer_token_request(&mut self, form: &HashMap<String, String>) -> (u16, Value) {
        let refusal = |status, error| (status, json!({ "error": error }));
        let delay = match self.dex.mood {
            DexMood::Answers(status, error) => return refusal(status, error),
            DexMood::RefusesScopes if form.contains_key("scope") => return refusal(400, "invalid_scope"),
            DexMood::Slow(delay) => delay,
            _ => Duration::ZERO,
        };
        let Some(shown) = form.get("refresh_token") else {
            return if form["code"] == "good" { (200, self.grant()) } else { refusal(400, "invalid_grant") };
        };
        if self.dex.spent.contains_key(shown) {
            self.dex.reused.push(shown.clone());
            self.dex.refresh_token = None;
        }
        if self.dex.refresh_token.as_ref() != Some(shown) {
            return refusal(400, "invalid_request");
        }
        self.dex.spent.insert(shown.clone(), (Instant::now(), Instant::now() + delay));
        (200, self.grant())
    }
}

pub async fn token_endpoint(store: &Arc<Store>, body: &[u8]) -> Response<Body> {
    let form: HashMap<_, _> = form_urlencoded::parse(body).into_owned().collect();
    store.accounts().dex.requests.push(form.clone());
    let mood = store.accounts().dex.mood;
    if mood == DexMood::Silent {
        return std::future::pending().await;
    }
    let (status, json) = store.accounts().answer_token_request(&form);
    if let DexMood::Slow(delay) = mood {
        sleep(delay).await;
    }
    Response::builder().status(status).body(full(json.to_string())).unwrap()
}
