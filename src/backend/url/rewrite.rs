//! Makes a request fit for the gateway's address, and its reply fit for ours.

use http::{HeaderMap, HeaderValue, Request, Uri, header};

use crate::{
    argo::{Protocol, caller},
    base::Fault,
    config::GatewaySettings,
};

/// `protocol` is the one in which it is about to be sent.
pub fn request<T>(
    request: &mut Request<T>,
    protocol: Protocol,
    settings: &GatewaySettings,
    lent: &HeaderMap,
) -> Result<(), Fault> {
    let GatewaySettings { origin, root_path, .. } = settings;
    let unfit = |error: http::Error| Fault::config(format!("the request cannot be sent: {error}"), "check its path");
    let text = |text: &str| HeaderValue::from_str(text).map_err(|error| unfit(error.into()));
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    let before = if protocol == Protocol::Grpc { origin } else { root_path };
    *request.uri_mut() = format!("{before}{path}").parse::<Uri>().map_err(|error| unfit(error.into()))?;
    let headers = request.headers_mut();
    headers.remove(header::HOST);
    if protocol != Protocol::Grpc {
        headers.insert(header::HOST, text(origin.split_once("://").unwrap_or_default().1)?);
    }
    // Our own guard has checked the Origin already.
    if headers.contains_key(header::ORIGIN) {
        headers.insert(header::ORIGIN, text(origin)?);
    }
    headers.remove(header::REFERER);
    // An error has to be read to know whose it is, and gzip is the one compression that we read.
    if headers
        .remove(header::ACCEPT_ENCODING)
        .is_some_and(|it| it.to_str().is_ok_and(|it| it.contains("gzip") && !it.contains("gzip;q=0")))
    {
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
    }
    // Common firewall rules refuse a request that has none.
    headers.entry(header::USER_AGENT).or_insert(HeaderValue::from_static(crate::net::USER_AGENT));
    lend(headers, protocol, lent);
    Ok(())
}

fn lend(headers: &mut HeaderMap, protocol: Protocol, lent: &HeaderMap) {
    if lent.contains_key(header::AUTHORIZATION) {
        caller::prefer_own_token(protocol, headers);
    }
    let cookies =
        [lent, headers].map(|it| it.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect::<Vec<_>>());
    let joined = lent.contains_key(header::COOKIE).then(|| HeaderValue::from_bytes(&cookies.concat().join(&b"; "[..])));
    headers.extend(lent.clone());
    if let Some(Ok(mut joined)) = joined {
        joined.set_sensitive(true);
        headers.insert(header::COOKIE, joined);
    }
}

pub fn reply(headers: &mut HeaderMap, settings: &GatewaySettings) {
    // A browser would apply these to every port of localhost.
    headers.remove(header::STRICT_TRANSPORT_SECURITY);
    headers.remove(header::ALT_SVC);
    if let Some(path) = headers.get(header::LOCATION).and_then(|location| own_path(location, settings)) {
        headers.insert(header::LOCATION, path);
    }
    let cookies: Vec<_> = headers.get_all(header::SET_COOKIE).iter().filter_map(local_cookie).collect();
    headers.remove(header::SET_COOKIE);
    headers.extend(cookies.into_iter().map(|cookie| (header::SET_COOKIE, cookie)));
}

/// The path, if the location is at the gateway's host. Behind TLS that has ended early, the scheme is often wrong and
/// the port is missing.
fn own_path(location: &HeaderValue, settings: &GatewaySettings) -> Option<HeaderValue> {
    let location = location.to_str().ok()?;
    let origin = settings.origin.parse::<Uri>().ok()?;
    let url = location.parse::<Uri>().ok()?;
    let rest = location.split_once("://")?.1.strip_prefix(url.authority()?.as_str())?;
    let is_own = url.host()?.eq_ignore_ascii_case(origin.host()?)
        && url.port_u16().is_none_or(|it| Some(it) == origin.port_u16() || it == 443);
    // More than one slash at the start would name a host.
    is_own.then(|| format!("/{}", rest.trim_start_matches(['/', '\\'])).parse().ok())?
}

/// Only Argo CD's own cookies pass: the gateway's stand for the access that we lend.
fn local_cookie(cookie: &HeaderValue) -> Option<HeaderValue> {
    let parts = cookie.to_str().ok().filter(|text| text.starts_with("argocd."))?.split(';');
    let kept: Vec<_> = parts.filter(|part| !part.trim().to_lowercase().starts_with("domain=")).collect();
    kept.join(";").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Concealed;

    fn settings() -> GatewaySettings {
        GatewaySettings {
            origin: "https://cd.test".into(),
            root_path: "/argo".into(),
            authorities: None,
            skips_verification: false,
            client_certificate: None,
            headers: Concealed(String::new()),
            header_command: None,
        }
    }

    fn map(pairs: &[(&str, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn the_gateways_login_leaves_room_for_the_clients() {
        let lent = map(&[("authorization", "Bearer gate"), ("cookie", "gate=1")]);
        for own in [("authorization", "Bearer own"), ("cookie", "argocd.token=2:o; argocd.token-1=wn")] {
            let mut sent = Request::get("https://localhost:8080/api/v1/a%2Fb?c").body(()).unwrap();
            *sent.headers_mut() =
                map(&[own, ("origin", "https://localhost:8080"), ("accept-encoding", "deflate, gzip")]);
            request(&mut sent, Protocol::Rest, &settings(), &lent).unwrap();
            let headers = sent.headers();
            assert!(sent.uri() == "/argo/api/v1/a%2Fb?c" && headers["host"] == "cd.test");
            assert!(headers["grpc-metadata-token"] == "own" && headers["authorization"] == "Bearer gate");
            assert!(headers["origin"] == "https://cd.test" && headers["cookie"].as_bytes().starts_with(b"gate=1"));
            assert_eq!(headers["accept-encoding"], "gzip");
            assert_eq!(headers["cookie"].len() > 6, own.0 == "cookie");
        }
    }

    #[test]
    fn a_browser_is_kept_at_our_address_and_gets_only_argo_cds_cookies() {
        for (location, expected) in [
            ("https://CD.test/argo/login?a=b#c", "/argo/login?a=b#c"),
            ("http://cd.test", "/"),
            ("https://cd.test//evil.test", "/evil.test"),
            ("https://cd.test.evil.test/a", "https://cd.test.evil.test/a"),
            ("https://cd.test:5556/dex", "https://cd.test:5556/dex"),
            ("/argo/", "/argo/"),
        ] {
            let mut headers = map(&[
                ("location", location),
                ("set-cookie", "gate=1; Path=/"),
                ("set-cookie", "argocd.token=a; Domain=cd.test; path=/argo"),
                ("strict-transport-security", "max-age=1"),
            ]);
            reply(&mut headers, &settings());
            assert_eq!(headers, map(&[("location", expected), ("set-cookie", "argocd.token=a; path=/argo")]));
        }
    }
}
