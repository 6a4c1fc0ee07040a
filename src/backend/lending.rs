//! What `auth` needs of an Argo CD to lend a token for it, done over one connection.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Request, Response, header};
use tokio::time::timeout;

use super::{Connection, Payload, own_reply, own_request, server_fault};
use crate::{
    argo::{Doc, Encoding, Protocol, caller},
    auth::{
        LendingServer,
        oidc::{IssuerRoute, REPLY_LIMIT},
        sessions::{SessionMethod, SessionReply, SessionService},
    },
    base::{Fault, body, limits, text},
    kube::Cluster,
};

pub const RENEW_TOKEN: &str = "renew-token";

/// Puts a token on a request, where argocd-server looks for it.
pub fn authorize(request: &mut Request<Payload>, token: &str) -> Result<(), Fault> {
    let (name, text) = match request.uri().path() {
        // These two read nothing but the cookie.
        path if path == "/terminal" || path.starts_with("/extensions/") => {
            (header::COOKIE, format!("argocd.token={token}"))
        }
        path if path.starts_with("/api/") => (header::AUTHORIZATION, format!("Bearer {token}")),
        _ => (caller::TOKEN, token.to_owned()),
    };
    let unfit = |_| Fault::config("the Argo CD token has characters that no token has", "replace it");
    let mut value = HeaderValue::try_from(text).map_err(unfit)?;
    value.set_sensitive(true);
    request.headers_mut().insert(name, value);
    Ok(())
}

/// argocd-server may itself be waiting for an identity provider, so a connection that lives proves nothing here.
async fn bounded<T>(
    connection: &Arc<dyn Connection>,
    call: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let late = || server_fault(format!("a login got no answer within {}", text::duration(limits::SLOW_ANSWER)));
    timeout(limits::SLOW_ANSWER, connection.while_alive(call)).await.unwrap_or_else(|_| Err(late()))
}

impl SessionService for Arc<dyn Connection> {
    fn encoding(&self) -> Encoding {
        Encoding::Protobuf
    }

    fn call_session<'a>(
        &'a self,
        method: SessionMethod,
        token: Option<&'a str>,
        request: Doc,
    ) -> BoxFuture<'a, Result<SessionReply, Fault>> {
        let path = match method {
            SessionMethod::Create => "/session.SessionService/Create",
            SessionMethod::GetUserInfo => "/session.SessionService/GetUserInfo",
        };
        Box::pin(bounded(self, async move {
            let mut request = own_request(path, HeaderMap::new(), &request);
            token.map(|token| authorize(&mut request, token)).transpose()?;
            let reply = self.send(Protocol::Grpc, request, true).await.map_err(|failure| failure.fault)?;
            let renewed_token = reply.headers().get(RENEW_TOKEN).and_then(|it| Some(it.to_str().ok()?.to_owned()));
            let message = own_reply(reply).await.map_err(|error| self.explain(&*error))?;
            Ok(SessionReply { message, renewed_token })
        }))
    }
}

impl IssuerRoute for Arc<dyn Connection> {
    fn fetch(&self, mut request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Bytes>, Fault>> {
        request.headers_mut().insert(header::HOST, HeaderValue::from_static("localhost"));
        Box::pin(bounded(self, async move {
            let reply = self.send(Protocol::Rest, request.map(Payload::Whole), false).await;
            let (head, content) = reply.map_err(|failure| failure.fault)?.into_parts();
            let content = body::read(content, REPLY_LIMIT).await.map_err(|error| self.explain(&*error))?;
            Ok(Response::from_parts(head, content))
        }))
    }
}

fn cluster_of(connection: &Arc<dyn Connection>) -> Result<&Arc<Cluster>, Fault> {
    let no_cluster = || Fault::config("this target has no Kubernetes access to read a Secret with", "lend from a file");
    connection.cluster().ok_or_else(no_cluster)
}

impl LendingServer for Arc<dyn Connection> {
    fn namespace(&self) -> &str {
        &self.site().namespace
    }

    fn secret<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<BTreeMap<String, Vec<u8>>, Fault>> {
        Box::pin(async move { cluster_of(self)?.secret(self.namespace(), name).await })
    }

    fn config_map<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<BTreeMap<String, String>, Fault>> {
        Box::pin(async move { cluster_of(self)?.config_map(self.namespace(), name).await })
    }
}
