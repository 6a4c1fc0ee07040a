//! Where a call carries its Argo CD credentials.

use http::{HeaderMap, HeaderName, header};

pub const TOKEN: HeaderName = HeaderName::from_static("token");
const REST_TOKEN: HeaderName = HeaderName::from_static("grpc-metadata-token");
const GRPC_COOKIE: HeaderName = HeaderName::from_static("grpcgateway-cookie");

/// Every header that argocd-server may take a token from, directly or through its REST gateway.
pub const CREDENTIAL_HEADERS: [HeaderName; 8] = [
    TOKEN,
    REST_TOKEN,
    header::AUTHORIZATION,
    header::COOKIE,
    GRPC_COOKIE,
    HeaderName::from_static("grpc-metadata-authorization"),
    HeaderName::from_static("grpc-metadata-grpcgateway-cookie"),
    HeaderName::from_static("grpcgateway-authorization"),
];

/// Only the credentials. Two calls for which these are equal come from the same user.
pub fn credentials(headers: &HeaderMap) -> HeaderMap {
    let pairs = headers.iter().filter(|(name, _)| CREDENTIAL_HEADERS.contains(name));
    pairs.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// The credentials as gRPC metadata, renamed as the REST gateway would.
pub fn as_metadata(headers: &HeaderMap) -> HeaderMap {
    let renamed = |name: &HeaderName| match name.as_str().strip_prefix("grpc-metadata-") {
        Some(rest) => rest.parse().ok(),
        None => Some(if name == header::COOKIE { GRPC_COOKIE } else { name.clone() }),
    };
    credentials(headers).iter().filter_map(|(name, value)| Some((renamed(name)?, value.clone()))).collect()
}

/// The token in a header of its own, or in the one cookie that we set ourselves.
pub fn token(headers: &HeaderMap) -> Option<String> {
    let sources =
        [(TOKEN, ""), (REST_TOKEN, ""), (header::AUTHORIZATION, "Bearer "), (header::COOKIE, "argocd.token=")];
    sources.iter().find_map(|(name, prefix)| Some(headers.get(name)?.to_str().ok()?.strip_prefix(prefix)?.to_owned()))
}
