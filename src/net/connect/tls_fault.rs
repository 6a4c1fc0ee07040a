//! Says why TLS failed. The peer was reached, so the network is never the remedy.

use std::io;

use rustls::{AlertDescription, Error};

use crate::{
    base::{Fault, Kind},
    net::tls::CertificateProblem,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PeerRole {
    Cluster,
    Issuer,
    Gateway,
}

/// Whom TLS was tried with.
pub struct TlsPeer<'a> {
    /// Such as `the proxy squid.test`.
    pub description: &'a str,
    pub role: PeerRole,
    /// It is the proxy on the way to a server of that role.
    pub is_proxy: bool,
}

impl TlsPeer<'_> {
    /// What to do about a certificate that belongs to someone else.
    fn if_untrusted(&self) -> &'static str {
        match self.role {
            PeerRole::Gateway => "check its name, and give its authority with --server-ca",
            _ if self.is_proxy => "check its name, and add its authority to the cluster's certificate-authority",
            PeerRole::Cluster => {
                "check server, certificate-authority and tls-server-name in the kubeconfig; \
                 if the cluster was made anew, update them and restart argotether"
            }
            PeerRole::Issuer => "check idp-issuer-url and idp-certificate-authority in the kubeconfig",
        }
    }

    fn if_client_is_refused(&self) -> &'static str {
        match self.role {
            PeerRole::Gateway => "check --client-cert and that the server trusts its authority",
            _ => "check the user's client-certificate and that the server trusts its authority",
        }
    }
}

/// `None` if the error is not one of TLS.
pub fn explain(error: &(dyn std::error::Error + 'static), peer: &TlsPeer<'_>) -> Option<Fault> {
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    let cause =
        causes.find_map(|it| it.downcast_ref::<io::Error>().or_else(|| it.downcast_ref::<h2::Error>()?.get_io()))?;
    let (who, check_client) = (peer.description, peer.if_client_is_refused());
    let failed = |what: &str, remedy: &str| Fault::new(Kind::Tls, format!("TLS with {who} failed: {what}"), remedy);
    let Some(refusal) = cause.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) else {
        // In TLS 1.3 a server judges the client after the handshake, and by then h2 has kept only the error's text.
        let is_tls = cause.kind() == io::ErrorKind::InvalidData;
        return is_tls.then(|| failed(&cause.to_string(), check_client));
    };
    if let Some(problem) = CertificateProblem::within(refusal) {
        let (is_another, remedy) = match problem {
            CertificateProblem::UnknownIssuer(_) | CertificateProblem::OtherName { .. } => (true, peer.if_untrusted()),
            CertificateProblem::OutOfDate(_) => (false, "check this machine's clock, or have the certificate renewed"),
            CertificateProblem::Unusable(_) => (false, "have a new certificate issued"),
        };
        let kind =
            if is_another && peer.role == PeerRole::Cluster && !peer.is_proxy { Kind::WrongCluster } else { Kind::Tls };
        return Some(Fault::new(kind, format!("{who} is not trusted: its certificate {problem}"), remedy));
    }
    let update = "it must offer TLS 1.3, or TLS 1.2 with ECDHE and AES-GCM or ChaCha20";
    Some(match refusal {
        Error::InvalidMessage(_) => {
            failed("it does not answer in TLS", "check the port, and whether the URL should be http")
        }
        Error::InvalidCertificate(_) => failed("its signature does not fit its certificate", peer.if_untrusted()),
        Error::PeerIncompatible(_)
        | Error::AlertReceived(AlertDescription::ProtocolVersion | AlertDescription::InsufficientSecurity) => {
            failed("it has no TLS version or cipher in common with argotether", update)
        }
        Error::AlertReceived(AlertDescription::HandshakeFailure) => failed(
            "it has no cipher in common with argotether, or wants a client certificate",
            &format!("{update}; or {check_client}"),
        ),
        Error::AlertReceived(AlertDescription::UnrecognisedName | AlertDescription::InternalError) => {
            let other_name = if peer.role == PeerRole::Gateway { "" } else { ", or set tls-server-name" };
            failed(&refusal.to_string(), &format!("check that it serves this host name{other_name}"))
        }
        Error::AlertReceived(_) => failed(&refusal.to_string(), check_client),
        _ => failed(&refusal.to_string(), "check any gateway before it"),
    })
}
