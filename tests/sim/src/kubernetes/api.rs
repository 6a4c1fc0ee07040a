//! The API server's routes.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use hyper::body::Incoming;
use serde_json::{Value, json};

use super::{Cluster, Pod, forward};
use crate::{Body, full, parameter, streamed};

pub fn handle(cluster: &Arc<Cluster>, certificate: Option<&str>, request: Request<Incoming>) -> Response<Body> {
    let mut state = cluster.state();
    let token =
        request.headers().get("authorization").map(|value| value.to_str().unwrap().trim_start_matches("Bearer "));
    let user = certificate.or(token).map_or(Some("anonymous".into()), |secret| state.users.get(secret).cloned());
    let Some(path) = request.uri().path().strip_prefix(&state.prefix).map(str::to_owned) else {
        return refusal(400, "no such cluster");
    };
    let segments: Vec<_> = path.split('/').skip(1).collect();
    let is_watch = parameter(request.uri(), "watch") == "true";
    let action = match segments.as_slice() {
        [.., "selfsubjectreviews"] => "create selfsubjectreviews",
        ["api", "v1", "namespaces", _] => "get namespaces",
        ["api", "v1", "services"] => "list services everywhere",
        [.., "services"] => "list services",
        [.., "services", _] => "get services",
        [.., "pods"] if is_watch => "watch pods",
        [.., "pods"] => "list pods",
        [.., "portforward"] if request.method() == "POST" => "create pods/portforward",
        [.., "portforward"] => "get pods/portforward",
        _ => "do something else",
    };
    state.requests.push(format!("{} {action}", user.as_deref().unwrap_or("nobody")));
    let Some(user) = user.filter(|user| user != "anonymous") else { return refusal(401, "Unauthorized") };
    if state.denied.contains(&action) {
        let words: Vec<_> = action.split(' ').collect();
        let (verb, resource) = (words[0], words[1]);
        return refusal(
            403,
            &format!(r#"forbidden: User "{user}" cannot {verb} resource "{resource}" in API group """#),
        );
    }
    if let Some((_, canned)) = state.canned.iter().find(|(part, _)| action.contains(part)) {
        let mut response = Response::builder().status(canned.status);
        if let Some(seconds) = canned.retry_after {
            response = response.header("retry-after", seconds);
        }
        return response.body(full(canned.body)).unwrap();
    }

    let namespace = segments.get(3).copied();
    let (selector, by_name) = (parameter(request.uri(), "labelSelector"), parameter(request.uri(), "fieldSelector"));
    let mut services = state.services.iter().filter(|service| {
        let metadata = &service["metadata"];
        namespace.is_none_or(|name| metadata["namespace"] == name)
            && by_name.strip_prefix("metadata.name=").is_none_or(|name| metadata["name"] == name)
            && selector
                .split(',')
                .filter_map(|pair| pair.split_once('='))
                .all(|(key, value)| metadata["labels"][key] == value)
    });
    let (wanted, in_argocd) = (selector.clone(), namespace == Some("argocd"));
    let is_selected = move |pod: &Pod| in_argocd && wanted == format!("app.kubernetes.io/name={}", pod.app_label);
    let list = |items: Vec<Value>| ok(&json!({ "metadata": { "resourceVersion": "1" }, "items": items }));
    match action {
        "create selfsubjectreviews" => ok(&json!({ "status": { "userInfo": { "username": user } } })),
        "get namespaces" => ok(&json!({ "metadata": { "uid": state.uid } })),
        "list services" | "list services everywhere" => list(services.cloned().collect()),
        "get services" => {
            services.find(|service| service["metadata"]["name"] == segments[5]).map_or_else(|| missing("services"), ok)
        }
        "list pods" => list(state.pods.iter().filter(|pod| is_selected(pod)).map(Pod::to_json).collect()),
        "watch pods" => {
            // The pods are sent again first, which covers whatever happened since the list.
            let present: Vec<_> = state.pods.iter().map(|pod| ("MODIFIED", pod.clone())).collect();
            let live = stream::unfold(cluster.pod_events.subscribe(), |mut events| async {
                Some((events.recv().await.ok()?, events))
            });
            let events = stream::iter(present).chain(live).filter(move |(_, pod)| std::future::ready(is_selected(pod)));
            Response::new(streamed(events.map(|(kind, pod)| {
                Frame::data(format!("{}\n", json!({ "type": kind, "object": pod.to_json() })).into())
            })))
        }
        "create pods/portforward" | "get pods/portforward" => {
            let form = match request.headers().get("sec-websocket-protocol").map(http::HeaderValue::as_bytes) {
                Some(b"v4.channel.k8s.io") => "legacy",
                Some(_) => "websocket",
                None => "spdy",
            };
            let Some(pod) = state.pods.iter().find(|pod| pod.name == segments[5]).cloned() else {
                return missing("pods");
            };
            if state.blocked_forms.contains(&form) {
                return refusal(400, "Upgrade request required");
            }
            state.tunnels += 1;
            forward::upgrade(request, form, forward::Node { cluster: cluster.clone(), pod, tunnel: state.tunnels })
        }
        _ => missing(segments.iter().rev().nth(1).unwrap_or(&"")),
    }
}

fn ok(value: &Value) -> Response<Body> {
    Response::new(full(value.to_string()))
}

fn refusal(code: u16, message: &str) -> Response<Body> {
    let status = json!({ "kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": message });
    Response::builder().status(code).body(full(status.to_string())).unwrap()
}

fn missing(resource: &str) -> Response<Body> {
    let status = json!({ "kind": "Status", "code": 404, "message": "not found", "details": { "kind": resource } });
    Response::builder().status(404).body(full(status.to_string())).unwrap()
}
