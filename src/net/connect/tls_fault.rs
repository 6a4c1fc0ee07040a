//! Says why TLS failed. The peer was reached, so the network is never the remedy.

use std::io;

use rustls::{AlertDescription, Error};

use crate::{
    base::{Fault, Kind},
    net::tls::CertificateProblem,
};

/// What differs between kinds of server. Each remedy names the settings of its kind.
pub struct PeerRole {
    /// Of the fault for a certificate that belongs to someone else.
    pub stranger: Kind,
    pub if_untrusted: &'static str,
    pub if_proxy_is_untrusted: &'static str,
    pub if_client_is_refused: &'static str,
    pub if_name_is_unknown: &'static str,
    /// Nothing but TCP would notice that one of its connections has been dropped.
    pub needs_keepalive: bool,
}

pub const ISSUER: PeerRole = PeerRole {
    stranger: Kind::Tls,
    if_untrusted: "check idp-issuer-url and idp-certificate-authority in the kubeconfig",
    if_proxy_is_untrusted: "check its name, and add its authority to the cluster's certificate-authority",
    if_client_is_refused: "check the user's client-certificate and that the server trusts its authority",
    if_name_is_unknown: "check that it serves this host name",
    needs_keepalive: false,
};

/// Whom TLS was tried with.
pub struct TlsPeer<'a> {
    /// Such as `the proxy squid.test`.
    pub description: &'a str,
    pub role: &'a PeerRole,
    /// It is the proxy on the way to a server of that role.
    pub is_proxy: bool,
}

/// `None` if the error is not one of TLS.
pub fn explain(error: &(dyn std::error::Error + 'static), peer: &TlsPeer<'_>) -> Option<Fault> {
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    let cause =
        causes.find_map(|it| it.downcast_ref::<io::Error>().or_else(|| it.downcast_ref::<h2::Error>()?.get_io()))?;
    let TlsPeer { description: who, role, is_proxy } = *peer;
    let check_client = role.if_client_is_refused;
    let if_untrusted = if is_proxy { role.if_proxy_is_untrusted } else { role.if_untrusted };
    let failed = |what: &str, remedy: &str| Fault::new(Kind::Tls, format!("TLS with {who} failed: {what}"), remedy);
    let Some(refusal) = cause.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) else {
        // In TLS 1.3 a server judges the client after the handshake, and by then h2 has kept only the error's text.
        let is_tls = cause.kind() == io::ErrorKind::InvalidData;
        return is_tls.then(|| failed(&cause.to_string(), check_client));
    };
    if let Some(problem) = CertificateProblem::within(refusal) {
        let (is_another, remedy) = match problem {
            CertificateProblem::UnknownIssuer(_) | CertificateProblem::OtherName { .. } => (true, if_untrusted),
            CertificateProblem::OutOfDate(_) => (false, "check this machine's clock, or have the certificate renewed"),
            CertificateProblem::Unusable(_) => (false, "have a new certificate issued"),
        };
        let kind = if is_another && !is_proxy { role.stranger } else { Kind::Tls };
        return Some(Fault::new(kind, format!("{who} is not trusted: its certificate {problem}"), remedy));
    }
    let update = "it must offer TLS 1.3, or TLS 1.2 with ECDHE and AES-GCM or ChaCha20";
    Some(match refusal {
        Error::InvalidMessage(_) => {
            failed("it does not answer in TLS", "check the port, and whether the URL should be http")
        }
        Error::InvalidCertificate(_) => failed("its signature does not fit its certificate", if_untrusted),
        Error::PeerIncompatible(_)
        | Error::AlertReceived(AlertDescription::ProtocolVersion | AlertDescription::InsufficientSecurity) => {
            failed("it has no TLS version or cipher in common with argotether", update)
        }
        Error::AlertReceived(AlertDescription::HandshakeFailure) => failed(
            "it has no cipher in common with argotether, or wants a client certificate",
            &format!("{update}; or {check_client}"),
        ),
        Error::AlertReceived(AlertDescription::UnrecognisedName | AlertDescription::InternalError) => {
            failed(&refusal.to_string(), role.if_name_is_unknown)
        }
        Error::AlertReceived(_) => failed(&refusal.to_string(), check_client),
        _ => failed(&refusal.to_string(), "check any gateway before it"),
    })
}
