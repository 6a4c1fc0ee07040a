//! What the unmodified CLI is told about its sync, when something gets between the sync and its reading.

use std::{process::Stdio, sync::Arc};

use argotether_sim::daemon::Finished;
use tokio::process::Child;

use super::{lab, release::Release, user_of};
use crate::support::{Daemon, Protocol, User, World, assert_mentions, eventually};

struct Pipeline {
    world: Arc<World>,
    release: Release,
    daemon: Daemon,
    cli: User,
}

async fn finished(process: Child) -> Finished {
    process.wait_with_output().await.unwrap().into()
}

impl Pipeline {
    async fn new(options: &str) -> Self {
        let world = lab().await;
        let release = Release::create(&world).await;
        world.user.write("settings.toml", "listen = \"127.0.0.1:0\"");
        let daemon = world.user.start(&["--config", "settings.toml"]).await;
        let cli = user_of(&world, &daemon).with("ARGOCD_OPTS", format!("--insecure {options}").trim());
        Self { cli: cli.with("app", &release.name), world, release, daemon }
    }

    fn spawn(&self, arguments: &str) -> Child {
        let mut command = self.cli.program("bash");
        command.args(["-c", &format!("exec argocd app {arguments}")]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Returns once the sync runs and its caller watches. It goes on until the release is no longer paused.
    async fn running(&self, revision: &str) -> Child {
        self.release.pause(true).await;
        let caller = self.spawn(&format!("sync $app --revision {revision} --timeout 80"));
        self.release.until_phase("Running").await;
        self.daemon.until("the caller watches", |status| status["calls"] == 1).await;
        caller
    }

    async fn queued(&self) -> Child {
        let caller = self.spawn("sync $app --info note=queued --timeout 80");
        self.daemon.until("it has its place", |status| status["queues"][0]["waiting"] == 1).await;
        caller
    }

    async fn signal(&self, name: &str, process: &Child) {
        self.world.admin(&format!("kill -{name} {}", process.id().unwrap())).await;
    }
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_failure_stays_one_though_a_patch_that_inherits_its_tag_succeeds_in_a_gap() {
    let pipeline @ Pipeline { world, release, daemon, .. } = &Pipeline::new("").await;
    let caller = pipeline.running("failing").await;
    let overwrite = async {
        release.pause(false).await;
        release.until_phase("Failed").await;
        release.patch(r#"{"operation": {"sync": {"revision": "main"}}}"#).await;
        release.until_phase("Succeeded").await;
    };
    crate::both::streams::in_a_gap(world, daemon, overwrite).await;
    let finished = finished(caller).await;
    assert!(finished.code != Some(0) && finished.stderr.contains("with phase: Error"), "{finished:?}");
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_stopped_caller_keeps_its_turn_across_a_reload_and_others_see_the_present_application() {
    let pipeline @ Pipeline { world, release, daemon, cli } = &Pipeline::new("").await;
    let (caller, next) = (pipeline.running("failing").await, pipeline.queued().await);
    pipeline.signal("STOP", &caller).await;
    release.pause(false).await;
    release.until_phase("Failed").await;
    world.user.write("settings.toml", "listen = \"127.0.0.1:0\"\nhold = \"90s\"");
    assert_mentions(&world.user.run(&["reload"]).await.ok(), &["1 changed in place"]);

    // With the caller's own token: the second `set` must keep the first, and `wait` must see the broken rollout.
    let never_ready = r#"printf -- '---\n{apiVersion: apps/v1, kind: Deployment, metadata: {name: %s}, spec: {selector: {matchLabels: {app: %s}}, template: {metadata: {labels: {app: %s}}, spec: {terminationGracePeriodSeconds: 0,
        containers: [{name: main, image: none, command: [sleep, "90"], readinessProbe: {tcpSocket: {port: 1}}}]}}}}\n' $app $app $app > two/rollout.yaml; commit"#;
    release.in_repository(never_ready).await;
    world.direct_client(Protocol::Grpc).await.sync(&release.name, "outside").await.unwrap();
    release.until_phase("Succeeded").await;
    cli.shell("argocd app set $app --path two; argocd app set $app --revision-history-limit 7").await.ok();
    assert_eq!(release.stored().await.spec.source.path, "two");
    eventually("the path has been compared", async || release.stored().await.status.resources.len() == 2).await;
    world.direct_client(Protocol::Grpc).await.sync(&release.name, "outside").await.unwrap();
    eventually("the rollout hangs", async || release.stored().await.status.health.status == "Progressing").await;
    assert_ne!(cli.shell("argocd app wait $app --health --timeout 3").await.code, Some(0));
    assert_eq!(daemon.status().await["queues"][0]["waiting"], 1);

    pipeline.signal("CONT", &caller).await;
    assert_mentions(&finished(caller).await.stderr, &["with phase: Failed"]);
    finished(next).await.ok();
    world.admin(&format!("kubectl delete deployment -n default {} --wait=false", release.name)).await;
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_success_stays_one_though_gets_were_refused_and_the_request_was_overwritten() {
    let pipeline @ Pipeline { world, release, .. } = &Pipeline::new("--grpc-web").await;
    let caller = pipeline.running("main").await;
    let policy = |value| {
        format!(
            r#"kubectl patch configmap argocd-rbac-cm --type merge -p '{{"data": {{"policy.test.csv": {value}}}}}'"#
        )
    };
    let refusals = async || {
        world
            .admin(r#"cat "$LAB_DIR"/log/argocd-server-*.log | grep -ac 'user tried to get application' || true"#)
            .await
            .trim()
            .parse::<u32>()
            .unwrap()
    };
    let before = refusals().await;
    world.admin(&policy(r#""p, ci, applications, get, */*, deny""#)).await;
    eventually("several Gets have been refused", async || refusals().await > before + 4).await;
    world.admin(&policy("null")).await;
    let mut direct = world.direct_client(Protocol::Grpc).await;
    eventually("Gets are answered again", async || direct.get(&release.name).await.is_ok()).await;
    release.patch(r#"{"operation": {"initiatedBy": {"username": "ops"}, "info": null}}"#).await;
    release.pause(false).await;
    assert_mentions(&finished(caller).await.ok(), &["Succeeded"]);
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn an_operation_that_is_removed_by_hand_fails_its_caller_and_the_next_runs() {
    let pipeline @ Pipeline { release, .. } = &Pipeline::new("").await;
    let (caller, next) = (pipeline.running("main").await, pipeline.queued().await);
    release.patch(r#"{"operation": null}"#).await;
    let removed = finished(caller).await;
    assert_ne!(removed.code, Some(0));
    assert_mentions(&removed.stdout, &["argotether: the operation was removed"]);
    release.pause(false).await;
    finished(next).await.ok();
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn sigterm_refuses_the_queued_sync_and_lets_the_running_one_be_read() {
    for options in ["", "--grpc-web"] {
        let mut pipeline = Pipeline::new(options).await;
        let (caller, queued) = (pipeline.running("main").await, pipeline.queued().await);
        pipeline.daemon.signal("TERM").await;
        let refused = finished(queued).await;
        assert!(refused.code != Some(0) && refused.stderr.contains("this sync was not run"), "{refused:?}");
        pipeline.release.pause(false).await;
        assert_mentions(&finished(caller).await.ok(), &["Succeeded"]);
        assert_eq!(pipeline.daemon.process.wait().await.unwrap().code(), Some(0));
        assert_eq!(pipeline.world.executions(&format!("Sync {}", pipeline.release.name)).await, 1);
    }
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_caller_whose_sync_outlasts_the_drain_fails_and_does_not_hang() {
    for options in ["", "--grpc-web"] {
        let pipeline @ Pipeline { world, release, daemon, .. } = &Pipeline::new(options).await;
        world.user.write("settings.toml", "listen = \"127.0.0.1:0\"\ndrain = \"1s\"");
        world.user.run(&["reload"]).await.ok();
        let caller = pipeline.running("main").await;
        daemon.signal("TERM").await;
        let ended = tokio::time::timeout(std::time::Duration::from_secs(60), finished(caller)).await;
        assert_ne!(ended.expect("the caller hangs").code, Some(0));
        release.pause(false).await;
    }
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_caller_whose_application_is_deleted_fails_at_once() {
    let pipeline @ Pipeline { world, release, daemon, .. } = &Pipeline::new("").await;
    let caller = pipeline.running("main").await;
    world.remove_app(&release.name).await;
    let finished = finished(caller).await;
    assert!(finished.code != Some(0) && !finished.stdout.contains("timed out"), "{finished:?}");
    daemon.until("the turn has ended", |status| status["queues"][0].is_null()).await;
    release.pause(false).await;
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_browsers_sync_gets_argo_cds_own_refusal_and_never_runs_later() {
    let pipeline @ Pipeline { world, release, daemon, .. } = &Pipeline::new("").await;
    let caller = pipeline.running("main").await;
    let through = world.client(daemon, Protocol::Browser).await.sync(&release.name, "browser").await.unwrap_err();
    let direct = world.direct_client(Protocol::Rest).await.sync(&release.name, "browser").await.unwrap_err();
    assert_mentions(&direct.message, &["another operation is already in progress"]);
    assert_eq!((through.code, through.message), (direct.code, direct.message));
    release.pause(false).await;
    finished(caller).await.ok();
    daemon.until("the turn has ended", |status| status["queues"][0].is_null()).await;
    // The server has had the CLI's call and the two that it refused, and its last operation is still the CLI's.
    assert_eq!(world.executions(&format!("Sync {}", release.name)).await, 3);
    let stored = release.stored().await;
    assert!(stored.operation.is_none());
    assert_eq!(stored.status.operation_state.unwrap().operation.note(), None);
}
