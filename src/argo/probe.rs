//! The calls that we make in our own name. None needs a token.

use futures_util::future::BoxFuture;
use http::{Request, Response, uri::PathAndQuery};
use tonic::{Status, client::Grpc};

use crate::base::{Body, body};

pub type Exchange = BoxFuture<'static, Result<Response<Body>, Status>>;

/// Unlike an HTTP/2 ping, which argocd-server punishes, this may be asked as often as needed.
pub const VERSION: &str = "/version.VersionService/Version";
/// Begins with the `url` in `argocd-cm`.
pub const SETTINGS: &str = "/cluster.SettingsService/Get";

#[derive(Clone, PartialEq, prost::Message)]
struct FirstField {
    #[prost(string, tag = "1")]
    text: String,
}

/// Calls a method that takes nothing, and returns the string that its reply begins with.
pub async fn first_field(send: impl Fn(Request<Body>) -> Exchange, method: &'static str) -> Result<String, Status> {
    let service = tower::service_fn(move |request: Request<tonic::body::Body>| {
        let exchange = send(request.map(body::boxed));
        async move { Ok::<_, Status>(exchange.await?.map(tonic::body::Body::new)) }
    });
    let codec = tonic_prost::ProstCodec::<(), FirstField>::default();
    let reply = Grpc::new(service).unary(tonic::Request::new(()), PathAndQuery::from_static(method), codec).await?;
    Ok(reply.into_inner().text)
}
