//! The lab that the benchmark runs in, and what Linux knows of a process.

use std::time::Duration;

use argotether_sim::{
    daemon::{Finished, User},
    estate,
};
use serde_json::{Value, json};

pub const SERVICE: &str = "10.96.0.10:443";
pub const SLOW_LINK_KILOBITS: f64 = 20_000.0;
const CONTROLLERS: &str = "statefulset/argocd-application-controller deployment/argocd-applicationset-controller";

pub fn folder() -> String {
    std::env::var("LAB_DIR").expect("this needs the lab: run it with tests/lab/bench")
}

pub fn token() -> String {
    std::fs::read_to_string(format!("{}/token", folder())).unwrap().trim().to_owned()
}

pub fn program() -> String {
    std::env::var("ARGOTETHER_UNDER_TEST").expect("ARGOTETHER_UNDER_TEST names the binary to measure")
}

pub fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Someone whose way to the API server has this round trip. With none, it does not cross the lab's link at all.
pub async fn user(round_trip_ms: u64) -> User {
    link(&format!("delay/{round_trip_ms}ms")).await;
    link("rate/0").await;
    let kubeconfig = format!("{}/kubeconfig{}", folder(), if round_trip_ms > 0 { "-link" } else { "" });
    User::new(program()).with("KUBECONFIG", kubeconfig).with("ARGOCD_AUTH_TOKEN", token())
}

/// 20 Mbit/s and 50 ms, as behind a VPN.
pub async fn user_behind_slow_link() -> User {
    let user = user(50).await;
    link(&format!("rate/{SLOW_LINK_KILOBITS}")).await;
    user
}

/// Sets a condition or causes a fault on the lab's link.
pub async fn link(order: &str) -> String {
    admin(&format!("curl -fsS -X POST http://127.0.0.1:7444/{order}")).await
}

/// All that has come back over the lab's link, TLS and pings included.
pub async fn bytes_received() -> usize {
    link("received").await.trim().parse().unwrap()
}

pub fn free_address() -> String {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

pub async fn admin(script: &str) -> String {
    Finished::of(tokio::process::Command::new("bash").args(["-euo", "pipefail", "-c", script])).await.ok()
}

/// Creates copies of the application `quick`, status and all, with the label `bench=LABEL`.
pub async fn add_applications(label: &str, numbers: std::ops::Range<usize>, info: &Value) {
    admin("kubectl wait --for jsonpath={.status.sync.status} application/quick").await;
    let mut model: Value = serde_json::from_str(&admin("kubectl get application quick -o json").await).unwrap();
    model["spec"]["info"] = info.clone();
    let copy = |number| {
        model["metadata"] = json!({ "name": format!("{label}-{number}"), "labels": { "bench": label } });
        model.to_string()
    };
    create(numbers.map(copy).collect()).await;
}

/// Applications of 30 kB, with the label `bench=estate`. Returns once argocd-server has them all.
pub async fn add_estate(numbers: std::ops::Range<usize>) {
    let (size, labels) = (numbers.end, json!({ "bench": "estate" }));
    create(numbers.map(|number| estate::application(number, &labels).to_string()).collect()).await;
    until_listed("bench=estate", size).await;
}

/// The controllers are stopped until they are removed, since comparing thousands of applications would take most of a
/// small machine.
async fn create(manifests: String) {
    admin("kubectl wait --for jsonpath={.status.sync.status} application/quick").await;
    admin(&format!("kubectl scale {CONTROLLERS} --replicas 0")).await;
    admin("kubectl wait --for delete pod/argocd-application-controller-0").await;
    let file = format!("{}/applications.json", folder());
    std::fs::write(&file, manifests).unwrap();
    admin(&format!("kubectl create --validate=false -f {file}")).await;
}

async fn names(selector: &str) -> Value {
    let url = format!("https://{SERVICE}/api/v1/applications?selector={selector}&fields=items.metadata.name");
    serde_json::from_str(&admin(&format!("curl -fsSk -H 'Authorization: Bearer {}' '{url}'", token())).await).unwrap()
}

pub async fn until_listed(selector: &str, count: usize) {
    let has_all = async || names(selector).await["items"].as_array().map(Vec::len) == Some(count);
    argotether_sim::eventually("argocd-server has them all", has_all).await;
}

/// The version from which the UI would watch.
pub async fn list_version() -> String {
    names("bench=none").await["metadata"]["resourceVersion"].as_str().unwrap().to_owned()
}

pub async fn remove_applications(label: &str) {
    let path = "/apis/argoproj.io/v1alpha1/namespaces/argocd/applications";
    // The API server gives one request a minute, which is not enough for thousands.
    let delete = format!("kubectl delete --raw '{path}?labelSelector=bench%3D{label}' >/dev/null");
    admin(&format!("for _ in {{1..9}}; do {delete} && exit; done; exit 1")).await;
    admin(&format!("kubectl scale {CONTROLLERS} --replicas 1")).await;
}

/// The time that all of its threads have spent on a processor.
pub fn cpu_time(process: u32) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
    let times = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(times.map(|line| line.split(' ').next().unwrap().parse::<u64>().unwrap()).sum())
}

/// A line of `/proc/PID/status` in MiB: `VmRSS` is resident memory now, and `VmHWM` its peak.
pub fn memory(process: u32, name: &str) -> f64 {
    argotether_sim::daemon::resource(process, name) as f64 / 1024.0
}
