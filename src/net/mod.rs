//! Byte streams to servers: the connector, proxies, TLS, HTTP/2, and the meter that tells slow from dead.

pub mod connect;
pub mod http2;
pub mod meter;
pub mod retry_after;
pub mod tls;

pub const USER_AGENT: &str = concat!("argotether/", env!("CARGO_PKG_VERSION"));
