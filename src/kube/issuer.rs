//! HTTP to an OpenID issuer: its discovery document, and the forms that its endpoints take.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use http::{Request, Response, StatusCode, Uri, header, request::Builder};
use rustls::pki_types::CertificateDer;
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::api_connections::USER_AGENT;
use crate::{
    base::{Fault, Kind, body},
    net::connect::ApiDialer,
};

const REQUEST_DEADLINE: Duration = Duration::from_secs(30);
pub const REPLY_LIMIT: usize = 1 << 20;
const REDIRECT_LIMIT: usize = 10;

pub struct IssuerClient {
    /// The system's, if absent.
    pub authorities: Option<Vec<CertificateDer<'static>>>,
    /// What to do about a certificate that they do not vouch for, unless that is the kubeconfig's business.
    pub trust_remedy: Option<&'static str>,
    /// Makes the fault for an answer that waiting will not mend.
    pub failed: Box<dyn Fn(String) -> Fault + Send + Sync>,
}

impl IssuerClient {
    pub async fn discover(&self, issuer: &str) -> Result<Response<Bytes>, Fault> {
        let mut url = self.parse_url(&format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/')))?;
        for _ in 0..REDIRECT_LIMIT {
            let reply = self.send(&url, Request::builder(), String::new()).await?;
            let location = reply.headers().get(header::LOCATION).and_then(|value| value.to_str().ok());
            url = match (reply.status(), location) {
                (StatusCode::OK, _) => return Ok(reply),
                (status, Some(path)) if status.is_redirection() && path.starts_with('/') => {
                    let (scheme, authority) = (url.scheme_str(), url.authority().map(http::uri::Authority::as_str));
                    self.parse_url(&format!(
                        "{}://{}{path}",
                        scheme.unwrap_or_default(),
                        authority.unwrap_or_default()
                    ))?
                }
                (status, Some(location)) if status.is_redirection() => self.parse_url(location)?,
                (status, _) if status.is_server_error() => return Err(self.failing(&url, status)),
                (status, _) => return Err((self.failed)(format!("{url} answers {status}"))),
            };
        }
        Err((self.failed)("the issuer redirects without end".into()))
    }

    /// The URL under this name in a discovery document.
    pub fn endpoint(&self, document: &Response<Bytes>, name: &str) -> Result<Uri, Fault> {
        self.parse_url(
            &fields(document).remove(name).ok_or_else(|| (self.failed)(format!("the issuer names no {name}")))?,
        )
    }

    pub fn parse_url(&self, text: &str) -> Result<Uri, Fault> {
        let url = text.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")));
        url.ok_or_else(|| (self.failed)(format!("{text} is not an http or https URL")))
    }

    /// The fault for an answer that another try may mend.
    pub fn failing(&self, url: &Uri, status: StatusCode) -> Fault {
        self.dialer(url).map_or_else(|fault| fault, |dialer| dialer.failing(&status.to_string()))
    }

    fn dialer(&self, url: &Uri) -> Result<ApiDialer, Fault> {
        ApiDialer::for_issuer(url, self.authorities.clone())
    }

    pub async fn post(
        &self,
        url: &Uri,
        form: &[(&str, &str)],
        login: Option<String>,
    ) -> Result<Response<Bytes>, Fault> {
        let (mut head, content) = form_post(form);
        if let Some(login) = login {
            head = head.header(header::AUTHORIZATION, login);
        }
        self.send(url, head, content).await
    }

    async fn send(&self, url: &Uri, head: Builder, content: String) -> Result<Response<Bytes>, Fault> {
        let (dialer, began) = (self.dialer(url)?, Instant::now());
        let request = head
            .uri(url.path_and_query().map_or("/", http::uri::PathAndQuery::as_str))
            .header(header::HOST, url.authority().map_or("", http::uri::Authority::as_str))
            .header(header::USER_AGENT, USER_AGENT)
            .body(body::full(content))
            .map_err(|error| (self.failed)(error.to_string()))?;
        let explained = |fault: Fault| match self.trust_remedy.filter(|_| fault.kind == Kind::Tls) {
            Some(remedy) => Fault { remedy: remedy.into(), ..fault },
            None => fault,
        };
        let io = dialer.connect(None, false).await.map_err(explained)?.io;
        let fetched = timeout(REQUEST_DEADLINE, body::fetch(io, request, REPLY_LIMIT)).await;
        fetched.map_err(|_| dialer.no_answer(began))?.map_err(|error| dialer.fault(&*error))
    }
}

/// The head and the body of a request that posts this form.
pub fn form_post(form: &[(&str, &str)]) -> (Builder, String) {
    let head = Request::builder().method("POST").header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
    (head, form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish())
}

/// The text fields of a reply, which is JSON or, from some issuers, a form.
pub fn fields(reply: &Response<Bytes>) -> BTreeMap<String, String> {
    match serde_json::from_slice::<BTreeMap<String, Value>>(reply.body()) {
        Ok(json) => json.into_iter().filter_map(|(key, value)| Some((key, value.as_str()?.to_owned()))).collect(),
        Err(_) => form_urlencoded::parse(reply.body()).into_owned().collect(),
    }
}

/// What a token endpoint has given.
pub struct Grant {
    pub id_token: String,
    pub refresh_token: Option<String>,
}

/// Why a token endpoint has given nothing.
pub enum GrantError {
    /// Another try may pass.
    Failing(StatusCode),
    /// With OAuth's name for the error, if it gave one, and a clause that says it all.
    Refused { error: String, words: String },
}

impl Grant {
    /// `spent` is the secret that was sent, which some issuers repeat in an error.
    pub fn read(reply: &Response<Bytes>, spent: &str) -> Result<Self, GrantError> {
        let (status, mut fields) = (reply.status(), fields(reply));
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            return Err(GrantError::Failing(status));
        }
        let error = fields.get("error").cloned().unwrap_or_default();
        if !status.is_success() || fields.contains_key("error") {
            let words: Vec<_> = ["error", "error_description"].iter().filter_map(|key| fields.remove(*key)).collect();
            let words = format!("the issuer answers {status} {}", words.join(": ").replace(spent, "***"));
            return Err(GrantError::Refused { error, words });
        }
        let lacking = || GrantError::Refused { error, words: "the issuer's answer has no id_token".into() };
        let id_token = fields.remove("id_token").ok_or_else(lacking)?;
        Ok(Self { id_token, refresh_token: fields.remove("refresh_token").filter(|token| !token.is_empty()) })
    }
}
