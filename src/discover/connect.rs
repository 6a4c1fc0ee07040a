//! A byte stream to the API server: TCP, any proxy, then TLS.

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use http::Uri;
use hyper_util::{
    client::{
        legacy::connect::{
            HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioIo,
};
use rustls::{
    pki_types::ServerName,
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::{
    io::BufReader,
    time::{interval, timeout},
};
use tower::ServiceExt;

use super::kubeconfig::{Pinned, given};
use crate::base::{
    BoxError, BoxIo, Fault, Kind,
    fault::root_cause,
    tls::{self, Trust},
};

const DEADLINE: Duration = Duration::from_secs(10);
/// An attempt begun while the network was down may never finish, so another starts beside it this often.
const SECOND_ATTEMPT_AFTER: Duration = Duration::from_millis(1500);
/// Left to itself, rustls makes a system call for every 4 KiB.
const READ_SIZE: usize = 64 << 10;

pub struct ApiDialer {
    server: Uri,
    server_text: String,
    /// Absent for a plain-HTTP server.
    tls: Option<(ServerName<'static>, Arc<Trust>)>,
    proxy: Option<Intercept>,
}

pub struct Connected {
    pub io: BoxIo,
    pub is_h2: bool,
}

pub fn authority(pinned: &Pinned) -> Result<Option<Vec<u8>>, Fault> {
    let cluster = &pinned.cluster.value;
    let (data, path) = (cluster.certificate_authority_data.as_deref(), cluster.certificate_authority.as_deref());
    pinned.cluster.pem("certificate-authority", data, path)
}

impl ApiDialer {
    /// Reads the certificate authority once: it is part of what makes the cluster the pinned one.
    pub fn new(pinned: &Pinned) -> Result<Self, Fault> {
        let cluster = &pinned.cluster;
        let tls = if pinned.server.scheme_str() == Some("https") {
            let name = given(cluster.value.tls_server_name.as_deref()).unwrap_or(host(&pinned.server));
            let name = ServerName::try_from(name.to_owned());
            let name = name.map_err(|_| cluster.fault("server", "or tls-server-name is not a valid host name"))?;
            let trust = match authority(pinned)? {
                Some(pem) => {
                    let unusable = |problem| cluster.fault("certificate-authority", format!("is unusable: {problem}"));
                    Trust::roots(tls::certificates(&pem).map_err(unusable)?)
                }
                None if cluster.value.insecure_skip_tls_verify == Some(true) => Trust::Any,
                None => system_trust(),
            };
            Some((name, Arc::new(trust)))
        } else {
            None
        };
        Ok(Self { server: pinned.server.clone(), server_text: pinned.server_text(), tls, proxy: proxy(pinned)? })
    }

    pub async fn connect(&self, certificate: Option<&Arc<CertifiedKey>>, offer_h2: bool) -> Result<Connected, Fault> {
        let first_to_finish = async {
            let mut attempts = FuturesUnordered::new();
            let mut starts = interval(SECOND_ATTEMPT_AFTER);
            loop {
                tokio::select! {
                    _ = starts.tick() => attempts.push(self.attempt(certificate, offer_h2)),
                    Some(outcome) = attempts.next() => break outcome,
                }
            }
        };
        match timeout(DEADLINE, first_to_finish).await {
            Ok(outcome) => outcome.map_err(|error| self.fault(&*error)),
            Err(_) => Err(self.unreachable("no answer within 10 s")),
        }
    }

    async fn attempt(&self, certificate: Option<&Arc<CertifiedKey>>, offer_h2: bool) -> Result<Connected, BoxError> {
        let io = match &self.proxy {
            Some(proxy) => through_proxy(proxy, &self.server).await?,
            None => tcp(self.server.clone()).await?,
        };
        let Some((name, trust)) = &self.tls else { return Ok(Connected { io, is_h2: false }) };
        let builder = tls::client(trust.clone());
        let config = match certificate {
            Some(pair) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair.clone()))),
            None => builder.with_no_client_auth(),
        };
        let connector = tls::with_alpn(config, if offer_h2 { &["h2", "http/1.1"] } else { &["http/1.1"] });
        let stream = connector.connect(name.clone(), BufReader::with_capacity(READ_SIZE, io)).await?;
        Ok(Connected { is_h2: stream.get_ref().1.alpn_protocol() == Some(b"h2"), io: Box::new(stream) })
    }

    pub fn fault(&self, error: &(dyn std::error::Error + 'static)) -> Fault {
        let inner = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        match inner.and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
            Some(refusal @ rustls::Error::InvalidCertificate(_)) => Fault::new(
                Kind::WrongCluster,
                format!("{} is not the cluster that the kubeconfig trusts: {refusal}", self.server_text),
                "check your network or VPN; if the cluster was made anew, update the kubeconfig and restart argotether",
            ),
            _ => self.unreachable(&root_cause(error)),
        }
    }

    pub fn unreachable(&self, reason: &str) -> Fault {
        let route = self.proxy.as_ref().map(|proxy| format!(" through the proxy {}", host(proxy.uri())));
        Fault::new(
            Kind::Unreachable,
            format!(
                "cannot reach the Kubernetes API server {}{}: {reason}",
                self.server_text,
                route.unwrap_or_default()
            ),
            "check your network or VPN, and that the cluster is up",
        )
    }
}

fn host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn system_trust() -> Trust {
    Trust::roots(rustls_native_certs::load_native_certs().certs)
}

/// As in kubectl: `proxy-url` always applies; the variables spare loopback and whatever `NO_PROXY` lists.
fn proxy(pinned: &Pinned) -> Result<Option<Intercept>, Fault> {
    let is_supported =
        |proxy: &Intercept| matches!(proxy.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h"));
    let only =
        |url: &str| Matcher::builder().all(url.to_owned()).build().intercept(&pinned.server).filter(is_supported);
    if let Some(url) = given(pinned.cluster.value.proxy_url.as_deref()) {
        return only(url)
            .map(Some)
            .ok_or_else(|| pinned.cluster.fault("proxy-url", "is not an http, https or socks5 URL"));
    }
    let variable = |name: &str| {
        [name.to_owned(), name.to_lowercase()]
            .iter()
            .find_map(|name| std::env::var(name).ok().filter(|url| !url.is_empty()))
    };
    let name = if pinned.server.scheme_str() == Some("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let server = host(&pinned.server);
    let is_local = server == "localhost" || server.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
    let Some(url) = variable(name).filter(|_| !is_local && !pinned.is_in_cluster()) else { return Ok(None) };
    only(&url)
        .ok_or_else(|| Fault::config(format!("{name} is not an http, https or socks5 URL"), "correct or unset it"))?;
    let exempt = variable("NO_PROXY").unwrap_or_default();
    // The matcher knows no ports, and takes `*` for names only.
    let port = format!(":{}", pinned.server.port_u16().unwrap_or(443));
    let exempt: Vec<_> = exempt.split(',').map(|entry| entry.trim().trim_end_matches(&port)).collect();
    if exempt.contains(&"*") {
        return Ok(None);
    }
    let exempt = exempt.iter().map(|entry| entry.trim_start_matches('*')).collect::<Vec<_>>().join(",");
    Ok(Matcher::builder().all(url).no(exempt).build().intercept(&pinned.server))
}

async fn dial_proxy(url: Uri) -> io::Result<TokioIo<BoxIo>> {
    let mut io = tcp(url.clone()).await?;
    if url.scheme_str() == Some("https") {
        let config = tls::client(Arc::new(system_trust())).with_no_client_auth();
        let name = ServerName::try_from(host(&url).to_owned()).map_err(io::Error::other)?;
        io = Box::new(tls::with_alpn(config, &["http/1.1"]).connect(name, io).await?);
    }
    Ok(TokioIo::new(io))
}

async fn tcp(url: Uri) -> io::Result<BoxIo> {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    Ok(Box::new(
        connector.oneshot(url).boxed().await.map_err(|error| io::Error::other(root_cause(&error)))?.into_inner(),
    ))
}

async fn through_proxy(proxy: &Intercept, server: &Uri) -> Result<BoxIo, BoxError> {
    let to_proxy = tower::service_fn(|url: Uri| dial_proxy(url).boxed());
    let port = server.port_u16().unwrap_or(if server.scheme_str() == Some("http") { 80 } else { 443 });
    let destination: Uri = format!("https://{}:{port}", server.host().unwrap_or_default()).parse()?;
    if matches!(proxy.uri().scheme_str(), Some("http" | "https")) {
        let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
        if let Some(login) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(login.clone());
        }
        return Ok(tunnel.oneshot(destination).boxed().await?.into_inner());
    }
    let address =
        format!("socks5://{}:{}", proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16().unwrap_or(1080));
    let mut socks = SocksV5::new(address.parse()?, to_proxy);
    if let Some((user, password)) = proxy.raw_auth() {
        socks = socks.with_auth(user.to_owned(), password.to_owned());
    }
    Ok(socks.oneshot(destination).boxed().await.map_err(|error| error.to_string())?.into_inner())
}
