//! Which proxy leads to a server, by kubectl's rules, and the handshake with it.

use std::net::IpAddr;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{Request, StatusCode, Uri, header};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use tokio_socks::tcp::Socks5Stream;

use super::{host, port};
use crate::base::{BoxError, BoxIo, Fault, body};

pub struct Proxy {
    /// Without the login.
    pub url: Uri,
    login: Option<(String, String)>,
    /// The setting that names it.
    pub origin: &'static str,
}

pub enum ProxyError {
    /// It wants a login, or another one.
    Login,
    /// Its rules forbid the destination.
    Forbidden(String),
    Other(BoxError),
}

impl<E: std::error::Error + Send + Sync + 'static> From<E> for ProxyError {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

impl Proxy {
    /// The login ends at the last `@`, so a password may hold any character, escaped or not.
    pub fn parse(text: &str, origin: &'static str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        let (login, address) = rest.rsplit_once('@').map_or((None, rest), |(login, address)| (Some(login), address));
        let scheme = scheme.to_ascii_lowercase();
        let url: Uri = format!("{scheme}://{address}").parse().ok()?;
        let is_usable = ["http", "https", "socks5", "socks5h"].contains(&scheme.as_str()) && !host(&url).is_empty();
        is_usable.then(|| Self { url, login: login.map(decode_login), origin })
    }

    /// As `golang.org/x/net/http/httpproxy`: the variables spare loopback and whatever `NO_PROXY` lists.
    pub fn from_environment(server: &Uri) -> Result<Option<Self>, Fault> {
        let variable = |name: &str| {
            let value = |name: &str| std::env::var(name).ok().filter(|text| !text.is_empty());
            value(name).or_else(|| value(&name.to_lowercase()))
        };
        let name = if server.scheme_str() == Some("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" };
        let is_proxied = !is_loopback(server) && !is_exempt(server, &variable("NO_PROXY").unwrap_or_default());
        let malformed = || Fault::config(format!("{name} is not an http, https or socks5 URL"), "correct or unset it");
        variable(name).filter(|_| is_proxied).map(|text| Self::parse(&text, name).ok_or_else(malformed)).transpose()
    }

    /// Turns a connection to the proxy into one to the server.
    pub async fn tunnel(&self, io: BoxIo, server: &Uri) -> Result<BoxIo, ProxyError> {
        if self.url.scheme_str().is_some_and(|scheme| scheme.starts_with("socks")) {
            return self.socks(io, server).await;
        }
        let destination = format!("{}:{}", server.host().unwrap_or_default(), port(server));
        let mut request = Request::connect(&destination).header(header::HOST, &destination);
        if let Some(login) = &self.login {
            request = request.header(header::PROXY_AUTHORIZATION, basic_authorization(login));
        }
        let mut builder = hyper::client::conn::http1::Builder::new();
        let (mut sender, connection) = builder.title_case_headers(true).handshake(TokioIo::new(io)).await?;
        let _connection = crate::base::spawn(connection.with_upgrades());
        let response = sender.send_request(request.body(body::empty())?).await?;
        match response.status() {
            status if status.is_success() => Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?))),
            StatusCode::PROXY_AUTHENTICATION_REQUIRED => Err(ProxyError::Login),
            status @ (StatusCode::FORBIDDEN | StatusCode::METHOD_NOT_ALLOWED) => {
                Err(ProxyError::Forbidden(status.to_string()))
            }
            status => Err(ProxyError::Other(format!("the proxy answers {status}").into())),
        }
    }

    async fn socks(&self, io: BoxIo, server: &Uri) -> Result<BoxIo, ProxyError> {
        use tokio_socks::Error;
        let destination = (host(server), port(server));
        let connected = match &self.login {
            Some((user, password)) => {
                Socks5Stream::connect_with_password_and_socket(io, destination, user, password).await
            }
            None => Socks5Stream::connect_with_socket(io, destination).await,
        };
        connected.map(Socks5Stream::into_inner).map_err(|error| match error {
            Error::NoAcceptableAuthMethods
            | Error::AuthorizationRequired
            | Error::PasswordAuthFailure(_)
            | Error::InvalidAuthValues(_) => ProxyError::Login,
            Error::ConnectionNotAllowedByRuleset => ProxyError::Forbidden(error.to_string()),
            other => other.into(),
        })
    }
}

/// The user and password in `USER[:PASSWORD]`, as it stands in a URL.
pub fn decode_login(text: &str) -> (String, String) {
    let (user, password) = text.split_once(':').unwrap_or((text, ""));
    [user, password].map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned()).into()
}

pub fn basic_authorization((user, password): &(String, String)) -> String {
    format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))
}

pub fn is_loopback(url: &Uri) -> bool {
    host(url) == "localhost" || host(url).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn is_exempt(server: &Uri, list: &str) -> bool {
    let name = host(server).to_ascii_lowercase();
    let address = host(server).parse::<IpAddr>().ok();
    let own_port = format!(":{}", port(server));
    list.to_ascii_lowercase().split(',').map(str::trim).any(|entry| {
        if let Some(address) = address {
            let bare = entry.strip_suffix(&own_port).unwrap_or(entry).trim_matches(['[', ']']);
            let is_in_range = entry.parse::<ipnet::IpNet>().is_ok_and(|range| range.contains(&address));
            return entry == "*" || is_in_range || bare.parse() == Ok(address);
        }
        let domain = entry.strip_suffix(&own_port).unwrap_or(entry);
        // A leading dot or `*.` leaves the domain itself out.
        match domain.strip_prefix("*.").or(domain.strip_prefix('.')) {
            Some(parent) => name.ends_with(&format!(".{parent}")),
            None => entry == "*" || name == domain || (!domain.is_empty() && name.ends_with(&format!(".{domain}"))),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (server, list, expected) in [
            ("https://api.corp.test", "other, CORP.test", true),
            ("https://corp.test", ".corp.test", false),
            ("https://api.corp.test", "*.corp.test", true),
            ("https://notcorp.test", "corp.test,,", false),
            ("https://corp.test:6443", "corp.test:443", false),
            ("https://corp.test", "corp.test:443", true),
            ("https://10.1.2.3:6443", "10.0.0.0/8", true),
            ("https://10.1.2.3:6443", "2.3", false),
            ("https://[fd00::1]:6443", "[fd00::1]:6443", true),
            ("https://10.1.2.3", "*", true),
        ] {
            assert_eq!(is_exempt(&server.parse().unwrap(), list), expected, "{server} with {list}");
        }
    }
}
