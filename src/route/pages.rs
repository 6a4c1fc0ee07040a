//! What a browser is shown in place of an error of ours.

use http::{HeaderValue, Method, Response, StatusCode, Uri, header, request::Parts};
use serde_json::json;

use crate::{
    argo::{Code, Status, caller},
    base::{Body, body, text},
};

const TEMPLATE: &str = include_str!("page.html");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'";

/// What is needed of a browser's request once it has been answered.
pub struct BrowserRequest {
    uri: Uri,
    wants_page: bool,
}

impl BrowserRequest {
    pub fn of(head: &Parts) -> Option<Self> {
        let is_browser = caller::is_browser(&head.headers) && head.method != Method::HEAD;
        is_browser.then(|| Self { uri: head.uri.clone(), wants_page: caller::wants_page(&head.headers) })
    }

    pub fn starts_sso(&self) -> bool {
        self.wants_page && self.uri.path().ends_with("/auth/login")
    }

    /// The same start of an SSO login, at another address of this listener.
    pub fn sso_at(&self, origin: &str) -> Response<Body> {
        let path = self.uri.path();
        let home = format!("{origin}{}applications", path.trim_end_matches("auth/login"));
        let query = form_urlencoded::Serializer::new(String::new()).append_pair("return_url", &home).finish();
        redirect(StatusCode::SEE_OTHER, &format!("{origin}{path}?{query}"))
    }

    pub fn present(&self, response: Response<Body>) -> Response<Body> {
        let Some(status) = response.extensions().get::<Status>() else { return response };
        let is_signed_out = status.code == Code::Unauthenticated;
        if self.wants_page {
            let title = if is_signed_out { "Not signed in" } else { "Argo CD cannot be shown" };
            return page(response.status(), title, status.words());
        }
        // After a 401 the open UI asks these two how to log in. With no answer it shows a login page without a form;
        // with these it loads `/auth/login`, and so our page (`subscribeUnauthorized` in ui/src/app/app.tsx).
        let answer = match self.uri.path() {
            path if is_signed_out && path.ends_with("/api/v1/session/userinfo") => {
                json!({ "loggedIn": false, "iss": "argotether" })
            }
            path if is_signed_out && path.ends_with("/api/v1/settings") => {
                json!({ "userLoginsDisabled": true, "oidcConfig": { "name": "argotether" } })
            }
            _ => return response,
        };
        uncached(StatusCode::OK, "application/json", answer.to_string())
    }
}

fn uncached(status: StatusCode, content_type: &'static str, content: String) -> Response<Body> {
    let mut response = Response::new(body::full(content));
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

pub fn redirect(status: StatusCode, location: &str) -> Response<Body> {
    let mut response = uncached(status, "text/plain", String::new());
    response.headers_mut().extend(location.parse().ok().map(|location| (header::LOCATION, location)));
    response
}

/// A short page. What stands between backticks in the message is set as code.
pub fn page(status: StatusCode, title: &'static str, message: &str) -> Response<Body> {
    let escaped = text::escape_markup(message);
    let mut letters = escaped.chars();
    let sentence: String = letters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(letters).collect();
    let part = |(place, part): (usize, &str)| match place % 2 {
        0 => part.to_owned(),
        _ => format!("<code>{part}</code>"),
    };
    let message: String = sentence.split('`').enumerate().map(part).collect();
    uncached(status, "text/html; charset=utf-8", TEMPLATE.replace("{title}", title).replace("{message}", &message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_message_stays_text() {
        let response = page(StatusCode::OK, "Title", "the <script> & {title}; run `a <b>`");
        let html = String::from_utf8(body::read(response.into_body(), 1 << 20).await.unwrap().to_vec()).unwrap();
        assert!(html.contains("The &lt;script&gt; &amp; {title}; run <code>a &lt;b&gt;</code>"), "{html}");
    }
}
