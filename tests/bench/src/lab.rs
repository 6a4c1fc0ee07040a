//! The lab that the benchmark runs in, and what Linux knows of a process.

use std::time::Duration;

use argotether_sim::daemon::{Finished, User};
use serde_json::{Value, json};

pub const SERVICE: &str = "10.96.0.10:443";
const CONTROLLER: &str = "statefulset/argocd-application-controller";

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
    admin(&format!("curl -fsS -X POST http://127.0.0.1:7444/delay/{round_trip_ms}ms")).await;
    let kubeconfig = format!("{}/kubeconfig{}", folder(), if round_trip_ms > 0 { "-link" } else { "" });
    User::new(program()).with("KUBECONFIG", kubeconfig).with("ARGOCD_AUTH_TOKEN", token())
}

pub async fn admin(script: &str) -> String {
    Finished::of(tokio::process::Command::new("bash").args(["-euo", "pipefail", "-c", script])).await.ok()
}

/// Creates copies of the application `quick`, status and all, with the label `bench=LABEL`. The controller is stopped
/// until they are removed, since comparing thousands of applications would take most of a small machine.
pub async fn add_applications(label: &str, numbers: std::ops::Range<usize>, info: &Value) {
    admin("kubectl wait --for jsonpath={.status.sync.status} application/quick").await;
    admin(&format!("kubectl scale {CONTROLLER} --replicas 0")).await;
    let mut model: Value = serde_json::from_str(&admin("kubectl get application quick -o json").await).unwrap();
    model["spec"]["info"] = info.clone();
    let copy = |number| {
        model["metadata"] = json!({ "name": format!("{label}-{number}"), "labels": { "bench": label } });
        model.to_string()
    };
    let file = format!("{}/{label}.json", folder());
    std::fs::write(&file, numbers.map(copy).collect::<String>()).unwrap();
    admin(&format!("kubectl create --validate=false -f {file}")).await;
}

pub async fn remove_applications(label: &str) {
    let path = "/apis/argoproj.io/v1alpha1/namespaces/argocd/applications";
    admin(&format!("kubectl delete --raw '{path}?labelSelector=bench%3D{label}' >/dev/null")).await;
    admin(&format!("kubectl scale {CONTROLLER} --replicas 1")).await;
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
