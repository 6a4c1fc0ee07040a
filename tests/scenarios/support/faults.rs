//! Every fault, as the simulator and the lab each produce it.

use std::time::Duration;

use argotether_sim::kubernetes::{Cluster, server_service};
use tokio::time::{Instant, sleep};

use super::{Client, Daemon, Protocol, World, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Rollout,
    Eviction,
    Crash,
    ScaleToZero,
    Reinstall,
    RestartInPlace,
    Hang,
    StalledNode,
    WedgedTunnel,
    ApiServerRestart,
    LinkReset,
    Sleep,
    LinkDown,
}

impl Fault {
    pub const ALL: [Self; 13] = [
        Self::Rollout,
        Self::Eviction,
        Self::Crash,
        Self::ScaleToZero,
        Self::Reinstall,
        Self::RestartInPlace,
        Self::Hang,
        Self::StalledNode,
        Self::WedgedTunnel,
        Self::ApiServerRestart,
        Self::LinkReset,
        Self::Sleep,
        Self::LinkDown,
    ];
}

impl World {
    /// Returns once argotether has noticed the fault and the cluster could serve again, with the time at which it
    /// could. Only for the faults that the cluster itself heals, that time is as late as `kubectl` reports it.
    pub async fn inflict(&self, fault: Fault, daemon: &Daemon) -> Instant {
        let status = daemon.until("it is ready", |status| status["ready"] == true).await;
        let pod = status["pod"].as_str().unwrap_or_default();
        let outages = || daemon.log().matches("holding calls").count();
        let before = outages();
        let noticed = async || eventually("the fault is noticed", async || outages() > before).await;
        match fault {
            Fault::LinkReset => self.link.cut(),
            Fault::Sleep => self.link.freeze(),
            Fault::LinkDown => {
                self.link.set(|link| link.is_down = true);
                self.link.freeze();
                noticed().await;
                sleep(Duration::from_millis(500)).await;
                self.link.set(|link| link.is_down = false);
            }
            _ => match (&self.simulator, &self.gateway) {
                (Some(cluster), _) => self.in_simulator(cluster, fault, pod, noticed).await,
                (None, Some(front)) => front.inflict(self, fault, daemon, noticed).await,
                (None, None) => self.in_lab(fault, pod, daemon, noticed).await,
            },
        }
        let mended = Instant::now();
        // Argo CD 2.12 keeps its port and its connections when it restarts in place, so there is nothing to notice.
        let is_seamless =
            fault == Fault::RestartInPlace && status["argocd_version"].as_str().unwrap().starts_with("v2.12");
        if !is_seamless && self.gateway.is_none() {
            noticed().await;
        }
        if self.is_lab() {
            self.until_pods_settle().await;
            if fault == Fault::ApiServerRestart {
                self.until_servers_follow_kubernetes().await;
            }
        }
        mended
    }

    /// Seconds after the API server is back, argocd-server may list every application again, and tell each open watch
    /// of it with an unchanged version (`OnUpdate` in client-go's `tools/cache/shared_informer.go`). A later fault
    /// or test would take that for a repeat of ours.
    async fn until_servers_follow_kubernetes(&self) {
        let mark = fastrand::u32(..).to_string();
        self.admin(&format!("kubectl label application quick --overwrite mark={mark}")).await;
        let pods = "kubectl get pods -l app.kubernetes.io/name=argocd-server -o 'jsonpath={.items[*].status.podIP}'";
        for pod in self.admin(pods).await.split_whitespace() {
            let mut direct =
                Client::connect(&format!("{pod}:8080"), Protocol::Grpc, !self.setup.is_plaintext, &self.token).await;
            // A List is read from the server's cache, which a Get is not.
            eventually("argocd-server has caught up with Kubernetes", async || {
                direct.list().await.unwrap().items.iter().any(|app| app.metadata.labels.get("mark") == Some(&mark))
            })
            .await;
        }
    }

    async fn in_simulator(&self, cluster: &Cluster, fault: Fault, pod: &str, noticed: impl AsyncFn()) {
        let server = cluster.pod(pod).unwrap().server;
        match fault {
            Fault::Rollout => cluster.roll_out().await,
            Fault::Eviction => {
                cluster.delete_pod(pod).await;
                cluster.add_pod(|_| {});
            }
            Fault::Crash => {
                server.kill();
                noticed().await;
                cluster.change_pod(pod, |pod| (pod.is_running, pod.is_ready) = (false, false));
                server.listen();
                cluster.change_pod(pod, |pod| (pod.is_running, pod.is_ready) = (true, true));
            }
            Fault::ScaleToZero | Fault::Reinstall => {
                // A new install selects its pods by other labels.
                let label = if fault == Fault::Reinstall {
                    format!("after-{pod}")
                } else {
                    cluster.pod(pod).unwrap().app_label
                };
                cluster.state().services.clear();
                for pod in cluster.pod_names() {
                    cluster.delete_pod(&pod).await;
                }
                noticed().await;
                let mut service = server_service("argocd", "argocd-server");
                service["spec"]["selector"]["app.kubernetes.io/name"] = label.clone().into();
                cluster.state().services.push(service);
                cluster.state().app_label = label;
                for _ in 0..self.setup.replicas {
                    cluster.add_pod(|_| {});
                }
            }
            Fault::RestartInPlace => {
                tokio::time::timeout(Duration::from_secs(60), server.drain())
                    .await
                    .expect("an open stream holds the listener");
                server.listen();
            }
            Fault::Hang => {
                server.is_hung.send_replace(true);
                noticed().await;
                server.is_hung.send_replace(false);
            }
            Fault::StalledNode => {
                cluster.change_pod(pod, |pod| pod.is_stalled = true);
                noticed().await;
                cluster.change_pod(pod, |pod| pod.is_stalled = false);
            }
            Fault::WedgedTunnel => {
                let mut state = cluster.state();
                state.wedged_up_to = state.tunnels;
            }
            _ => {
                self.link.set(|link| link.refuses = true);
                self.link.cut();
                let before = self.link.connections_opened();
                eventually("it has tried again", async || self.link.connections_opened() > before + 2).await;
                self.link.set(|link| link.refuses = false);
            }
        }
    }

    async fn in_lab(&self, fault: Fault, pod: &str, daemon: &Daemon, noticed: impl AsyncFn()) {
        let (harm, cure) = lab_commands(fault, pod, self.setup.replicas);
        self.admin(&harm).await;
        if fault == Fault::Reinstall {
            self.install_server().await;
        }
        if !cure.is_empty() {
            noticed().await;
            if self.setup.replicas > 1 && matches!(fault, Fault::Hang | Fault::StalledNode) {
                daemon
                    .until("the other replica serves", |status| status["ready"] == true && status["pod"] != pod)
                    .await;
            }
            self.admin(&cure).await;
        }
    }

    /// With a gRPC-web call open, the real argocd-server crashes on SIGTERM, and a Sync in flight is rightly unknown.
    /// An operation that stays pending keeps the other Syncs in the queue during a rollout.
    pub async fn pause_operations(&self) {
        if self.simulator.is_none() {
            self.admin("lab signal STOP argocd-application-controller").await;
        }
    }

    pub async fn roll_out_and_resume_operations(&self, daemon: &Daemon) {
        self.inflict(Fault::Rollout, daemon).await;
        if self.gateway.is_none() {
            daemon.until_logged(&["serving again"]).await;
        }
        if self.simulator.is_none() {
            self.admin("lab signal CONT argocd-application-controller").await;
        }
    }
}

/// The script that causes a fault, and the one that ends it or waits for its end.
pub(super) fn lab_commands(fault: Fault, pod: &str, replicas: usize) -> (String, String) {
    let signal = |name| {
        format!(
            "kill -{name} $(kubectl get pod {pod} -o 'jsonpath={{.status.containerStatuses[0].containerID}}' | grep -oE '[1-9][0-9]*')"
        )
    };
    let available = "kubectl wait --timeout 80s --for 'jsonpath={.status.readyReplicas}' deployment/argocd-server";
    match fault {
            Fault::Rollout => ("kubectl rollout restart deployment/argocd-server".to_owned(), String::new()),
            Fault::Eviction => (format!("kubectl delete pod {pod} --wait=false"), available.into()),
            Fault::Crash => (signal("KILL"), available.into()),
            Fault::ScaleToZero => (
                "kubectl scale deployment/argocd-server --replicas 0; kubectl wait --for delete pod -l app.kubernetes.io/name=argocd-server".into(),
                format!("kubectl scale deployment/argocd-server --replicas {replicas}; {available}"),
            ),
            Fault::Reinstall => ("kubectl delete -f argocd/server.yaml --cascade=foreground".into(), String::new()),
            Fault::RestartInPlace => (format!(r#"kubectl patch configmap argocd-cm --type merge -p '{{"data":{{"url":"https://{}.test"}}}}'"#, fastrand::u32(..)), String::new()),
            Fault::Hang => (signal("STOP"), signal("CONT")),
            Fault::StalledNode => (format!("lab node stall {pod}"), "lab node unstall".into()),
            Fault::WedgedTunnel => ("lab node wedge".into(), String::new()),
            _ => ("lab restart-apiserver 2".into(), String::new()),
        }
}
