//! Serves the fake's state as argocd-server's REST API does.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use super::{FakeAppSpec, FakeFlaw, FakeOutage, FakeSetSpec, FakeState, controller::FakeApp};
use crate::{
    argo::{Code, Protocol, Status},
    auth::CliToken,
    base::{Body, BoxError, Fault, Kind, body, clock, lock},
    client::{LOCAL_CLUSTER, api::ArgoApi},
};

const ROUND_TRIP: Duration = Duration::from_millis(20);
const REFRESH_TIME: Duration = Duration::from_millis(300);
/// Argo CD's messages quote it, and no report may.
pub const SECRET: &str = "hunter2";

pub struct FakeApi(pub Arc<Mutex<FakeState>>);

impl ArgoApi for FakeApi {
    fn send(&self, request: Request<Body>, _: Option<&str>) -> BoxFuture<'_, Result<Response<Bytes>, BoxError>> {
        Box::pin(async move {
            let (head, content) = request.into_parts();
            let content = serde_json::from_slice(&body::read(content, 1 << 20).await?).unwrap_or_default();
            let path = percent_encoding::percent_decode_str(head.uri.path()).decode_utf8()?;
            let path: Vec<_> = path.trim_start_matches("/api/v1/").split('/').collect();
            let query: HashMap<_, _> =
                form_urlencoded::parse(head.uri.query().unwrap_or("").as_bytes()).into_owned().collect();
            sleep(if query.contains_key("refresh") { REFRESH_TIME } else { ROUND_TRIP }).await;
            let answer = self.pass_outage().await.and_then(|()| lock(&self.0).answer(&path, &query, &content));
            let (head, content) = match answer {
                Ok(json) => Response::new(body::full(json.to_string())).into_parts(),
                Err(status) => status.to_response(Protocol::Rest).into_parts(),
            };
            Ok(Response::from_parts(head, body::read(content, 1 << 20).await?))
        })
    }

    fn users_token(&self) -> Option<&CliToken> {
        None
    }
}

impl fmt::Display for FakeApi {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("the fake")
    }
}

impl FakeApi {
    async fn pass_outage(&self) -> Result<(), Status> {
        let silent_until = match lock(&self.0).outage.as_ref().filter(|(_, time)| time.contains(&Instant::now())) {
            Some((FakeOutage::Refused, _)) => {
                return Err(Status::undelivered(&Fault::new(Kind::NoPod, "no pod is ready", "wait")));
            }
            Some((FakeOutage::Silent, time)) => time.end,
            None => return Ok(()),
        };
        sleep_until(silent_until).await;
        Ok(())
    }
}

fn denied() -> Status {
    Status::new(Code::PermissionDenied, "permission denied")
}

fn namespace(owner: Option<&FakeSetSpec>) -> &'static str {
    owner.and_then(|set| set.namespace).unwrap_or("argocd")
}

/// No revision looks like a hash, so no command asks a real Git about it.
fn revision(number: usize) -> String {
    format!("r{number}")
}

fn definition(app: &FakeAppSpec, owner: Option<&FakeSetSpec>) -> Value {
    let owners = Vec::from_iter(owner.map(|set| json!({ "kind": "ApplicationSet", "name": set.name })));
    let labels = json!({ "app": app.name, "team": "shop" });
    json!({
        "metadata": { "name": app.name, "namespace": namespace(owner), "labels": labels, "ownerReferences": owners },
        "spec": {
            "project": "default",
            "source": { "repoURL": "https://git.test/shop", "path": app.name, "targetRevision": "main" },
            "destination": app.cluster.map_or(json!({ "server": LOCAL_CLUSTER }), |name| json!({ "name": name })),
            "syncPolicy": if app.is_automated { json!({ "automated": {} }) } else { json!({}) },
        },
    })
}

fn workload(app: &FakeApp) -> Value {
    json!({ "group": "apps", "kind": "Deployment", "namespace": "shop", "name": app.spec.name, "uid": "1", "health": { "status": app.health() } })
}

impl FakeState {
    fn may(&self, verb: &str, name: &str) -> bool {
        !self.denied.contains(&format!("{verb} {name}").as_str())
    }

    fn answer(&mut self, path: &[&str], query: &HashMap<String, String>, content: &Value) -> Result<Value, Status> {
        let is = |key: &str, value: &str| query.get(key).is_none_or(|given| given == value);
        Ok(match path {
            ["settings"] => json!({ "controllerNamespace": "argocd" }),
            _ if self.refuses_token => return Err(Status::new(Code::Unauthenticated, "invalid session")),
            _ if self.broken_path.is_some_and(|part| path.contains(&part)) => {
                return Err(Status::new(Code::Internal, "bug"));
            }
            ["settings", "plugins"] | ["projects"] => json!({}),
            ["account", "can-i", ..] => json!({ "value": if self.denied.is_empty() { "yes" } else { "no" } }),
            ["clusters"] => {
                let info = json!({ "connectionState": { "attemptedAt": clock::now() } });
                json!({ "items": [{ "name": "hub", "server": LOCAL_CLUSTER, "info": info }] })
            }
            ["applications"] => {
                let is_selected = |name| is("selector", "team=shop") || is("selector", &format!("app={name}"));
                let listed = self
                    .apps
                    .iter()
                    .filter(|(name, _)| self.may("get", name) && is("name", name) && is_selected(**name));
                json!({ "items": listed.map(|(_, app)| self.application(app)).collect::<Vec<_>>() })
            }
            ["applicationsets"] => {
                let listed = self.sets.values().filter(|set| self.may("get", set.name));
                json!({ "items": listed.map(|set| self.set(set)).collect::<Vec<_>>() })
            }
            ["applicationsets", "generate"] => {
                let set = &self.sets[content["applicationSet"]["metadata"]["name"].as_str().unwrap()];
                json!({ "applications": set.apps.iter().map(|app| definition(app, Some(set))).collect::<Vec<_>>() })
            }
            ["applicationsets", name] => {
                let set = self.sets.get(name).filter(|set| is("appsetNamespace", namespace(Some(set))));
                self.set(set.filter(|_| self.may("get", name)).ok_or_else(denied)?)
            }
            ["applications", name, part @ ..] => {
                let app = self.apps.get(name).filter(|app| is("appNamespace", namespace(app.owner.as_ref())));
                let name = app.filter(|_| self.may("get", name)).ok_or_else(denied)?.spec.name;
                self.answer_about(name, part, query)?
            }
            _ => panic!("the fake has no {path:?}"),
        })
    }

    fn answer_about(
        &mut self,
        name: &'static str,
        part: &[&str],
        query: &HashMap<String, String>,
    ) -> Result<Value, Status> {
        let app = &self.apps[name];
        Ok(match part {
            [] => {
                if query.contains_key("refresh") {
                    self.refreshed_by_client.push(name);
                    self.refresh(name);
                }
                self.application(&self.apps[name])
            }
            ["sync"] if !self.may("sync", name) => return Err(denied()),
            ["sync"] if app.is_syncing() => {
                return Err(Status::new(Code::FailedPrecondition, "another operation is already in progress"));
            }
            ["sync"] => {
                self.synced_by_client.push(name);
                self.start_sync(name, "ci");
                json!({})
            }
            ["manifests"] => {
                let at = query.get("revision").map_or(app.compared, |revision| revision[1..].parse().unwrap());
                let hook = |hook| json!({ "metadata": { "annotations": { "argocd.argoproj.io/hook": "PreSync" } }, "spec": hook });
                let objects = self.folder(name, at).hook.map(hook).into_iter().chain([json!({ "kind": "Deployment" })]);
                json!({ "manifests": objects.map(|object| object.to_string()).collect::<Vec<_>>() })
            }
            ["resource-tree"] => json!({ "nodes": [workload(app)] }),
            ["resource"] if query["kind"] == "ApplicationSet" => return Err(denied()),
            ["resource"] => json!({ "manifest": json!({ "metadata": {} }).to_string() }),
            ["events" | "managed-resources" | "syncwindows"] => json!({ "items": null }),
            _ => panic!("the fake has no {part:?} of an application"),
        })
    }

    fn application(&self, app: &FakeApp) -> Value {
        let mut json = definition(&app.spec, app.owner.as_ref());
        let source = json["spec"]["source"].clone();
        let folder = self.folder(app.spec.name, app.compared);
        let status = self.sync_status(app);
        let mut own = workload(app);
        own["status"] = status.into();
        let child = |kind, namespace, name| json!({ "group": "argoproj.io", "kind": kind, "namespace": namespace, "name": name, "status": "Synced" });
        let mut resources = vec![own];
        resources.extend(folder.apps.iter().map(|app| child("Application", "argocd", app.name)));
        resources.extend(folder.sets.iter().map(|set| child("ApplicationSet", namespace(Some(set)), set.name)));
        json["status"] = json!({
            "sync": { "status": status, "revision": revision(app.compared), "comparedTo": { "source": source } },
            "health": { "status": app.health(), "lastTransitionTime": app.operation.as_ref().map(|it| it.started_at) },
            "resources": resources,
            "history": app.history.iter().map(|at| json!({ "revision": revision(*at), "source": source })).collect::<Vec<_>>(),
            "reconciledAt": clock::now(),
        });
        if folder.flaw == Some(FakeFlaw::DoesNotRender) {
            let message =
                format!("Failed to load target state: failed to generate manifest: app path does not exist {SECRET}");
            json["status"]["conditions"] = json!([{ "type": "ComparisonError", "message": message }]);
        }
        if let Some(operation) = &app.operation {
            let mut result = workload(app);
            result["status"] = if operation.phase == "Failed" { "SyncFailed" } else { "Synced" }.into();
            result["message"] = format!("{SECRET} is invalid").into();
            json["status"]["operationState"] = json!({
                "phase": operation.phase,
                "startedAt": operation.started_at,
                "operation": { "initiatedBy": { "username": operation.by } },
                "syncResult": { "revision": revision(operation.revision), "source": source, "resources": [result] },
            });
        }
        json
    }

    fn set(&self, set: &FakeSetSpec) -> Value {
        let step = |name| json!({ "matchExpressions": [{ "key": "app", "operator": "In", "values": [name] }] });
        let entry = |app: &FakeAppSpec| {
            let step = set
                .steps
                .iter()
                .position(|name| *name == app.name)
                .map_or("-1".into(), |place| (place + 1).to_string());
            json!({ "application": app.name, "step": step })
        };
        let mut json = json!({
            "metadata": { "name": set.name, "namespace": namespace(Some(set)), "generation": 1 },
            "spec": { "generators": [{ "list": {} }] },
            "status": {
                "conditions": [{ "type": "ResourcesUpToDate", "status": "True" }],
                "resources": set.apps.iter().map(|app| json!({ "name": app.name })).collect::<Vec<_>>(),
            },
        });
        if !set.steps.is_empty() {
            let steps = set.steps.iter().map(step).collect::<Vec<_>>();
            json["spec"]["strategy"] = json!({ "type": "RollingSync", "rollingSync": { "steps": steps } });
            if !self.has_progressive_syncs_off {
                json["status"]["applicationStatus"] = set.apps.iter().map(entry).collect();
            }
        }
        json
    }
}
