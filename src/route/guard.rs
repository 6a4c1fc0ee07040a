//! Keeps web pages out. argocd-server checks neither Host nor Origin, so without this any site that the user visits
//! could reach it, by DNS rebinding or by a WebSocket.

use std::net::{IpAddr, SocketAddr};

use http::{header, request::Parts, uri::Authority};
use tokio::sync::OnceCell;

use crate::{
    argo::{Code, Status},
    calls::ClientConnection,
};

/// What is known of the connection that a request came on.
#[derive(Clone, Default)]
pub struct Arrival {
    /// The address that the client connected to. A Unix socket has none.
    pub local: Option<IpAddr>,
    /// The client is on another machine.
    pub is_remote: bool,
    pub connection: ClientConnection,
    /// The client's address and ours.
    pub ends: Option<(SocketAddr, SocketAddr)>,
    /// Found out when it first matters.
    pub is_from_descendant: OnceCell<bool>,
}

pub struct Guard {
    /// In lower case, each with or without a port.
    allowed: Vec<String>,
}

impl Guard {
    pub fn new(allowed: Vec<String>) -> Self {
        Self { allowed }
    }

    pub fn admit(&self, head: &Parts, arrival: &Arrival) -> Result<(), Status> {
        let text = |value: &http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let refusal = |what: &str, name: &str| {
            Status::ours(
                Code::PermissionDenied,
                format!("the {what} {name:?} is not this machine; if you trust it, start argotether with --allow-host"),
            )
        };
        let hosts = head
            .uri
            .authority()
            .map(Authority::to_string)
            .into_iter()
            .chain(head.headers.get_all(header::HOST).iter().map(text));
        let mut own = None;
        for host in hosts {
            let parsed = host.parse::<Authority>().ok();
            // No browser can open a Unix socket, and gRPC clients put its path where the host goes.
            if arrival.local.is_some_and(|local| {
                !parsed.as_ref().is_some_and(|host| is_local(host, local) || self.is_allowed(host))
            }) {
                return Err(refusal("Host", &host));
            }
            own = own.or(parsed);
        }
        for origin in head.headers.get_all(header::ORIGIN).iter().map(text) {
            // Another port of localhost is another site: it may be any dev server, showing anyone's code.
            let site = origin.split_once("://").and_then(|(_, site)| site.parse::<Authority>().ok());
            if !site.is_some_and(|site| Some(&site) == own.as_ref() || self.is_allowed(&site)) {
                return Err(refusal("Origin", &origin));
            }
        }
        Ok(())
    }

    fn is_allowed(&self, host: &Authority) -> bool {
        self.allowed
            .iter()
            .any(|allowed| host.host().eq_ignore_ascii_case(allowed) || host.as_str().eq_ignore_ascii_case(allowed))
    }
}

fn is_local(host: &Authority, local: IpAddr) -> bool {
    match host.host().trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.is_loopback() || address == local.to_canonical(),
        Err(_) => host.host().trim_end_matches('.').eq_ignore_ascii_case("localhost"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_and_named_hosts_get_in() {
        let guard = Guard::new(vec!["argocd.test".into(), "localhost:3000".into()]);
        for (host, origin, admitted) in [
            ("localhost:8080", "", true),
            ("[::1]:8080", "https://[::1]:8080", true),
            ("ArgoCD.test:8080", "", true),
            ("localhost:8080", "http://localhost:3000", true),
            ("localhost.evil.test", "", false),
            ("192.0.2.1:8080", "", false),
            ("localhost:8080", "http://localhost:3001", false),
            ("localhost:8080", "https://evil.test", false),
            ("localhost:8080", "null", false),
        ] {
            let request = http::Request::get("/").header("host", host);
            let request = if origin.is_empty() { request } else { request.header("origin", origin) };
            let arrival = Arrival { local: Some([127, 0, 0, 1].into()), ..Arrival::default() };
            assert_eq!(
                guard.admit(&request.body(()).unwrap().into_parts().0, &arrival).is_ok(),
                admitted,
                "{host} {origin}"
            );
        }
    }
}
