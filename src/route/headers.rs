//! The headers that describe one connection, and so differ between the client's and ours.

use http::{HeaderMap, HeaderValue, Version, header, request::Parts};

/// `h2c` is an offer to us, which we may decline; anything else is meant for argocd-server.
pub fn wants_upgrade(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|name| !name.as_bytes().eq_ignore_ascii_case(b"h2c"))
}

pub fn adapt_for_http1(head: &mut Parts, is_upgrade: bool) {
    if !is_upgrade {
        remove_hop_headers(&mut head.headers);
    }
    head.headers.remove(header::EXPECT);
    // HTTP/2 lets a browser send each cookie on its own.
    if head.version == Version::HTTP_2 && head.headers.contains_key(header::COOKIE) {
        let cookies: Vec<_> = head.headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..])) {
            head.headers.insert(header::COOKIE, joined);
        }
    }
}

pub fn remove_hop_headers(headers: &mut HeaderMap) {
    if let Some(listed) = headers.remove(header::CONNECTION) {
        for name in listed.to_str().unwrap_or_default().split(',') {
            headers.remove(name.trim());
        }
    }
    for name in [header::TRANSFER_ENCODING, header::UPGRADE, header::PROXY_AUTHORIZATION] {
        headers.remove(name);
    }
    headers.remove("keep-alive");
}
