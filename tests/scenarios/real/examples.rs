//! The commands of the example pipelines, taken from their files.

use super::lab;
use crate::support::assert_mentions;

/// The lines that call argotether, aimed at the lab's application.
fn commands(file: &str) -> Vec<String> {
    let text = std::fs::read_to_string(format!("{}/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let command = |line: &str| {
        let line = ["- ", "run: ", "sh '"].iter().fold(line.trim(), |line, prefix| line.trim_start_matches(prefix));
        line.starts_with("argotether ").then(|| line.trim_end_matches('\'').replace("shop", "quick"))
    };
    text.lines().filter_map(command).collect()
}

/// They run at one time and as one user, as jobs on one host do.
#[tokio::test]
#[ignore = "needs the lab"]
async fn the_commands_of_each_example_pipeline_work() {
    let world = lab().await;
    let prepare = r#"git clone -q --depth 1 "file://$LAB_DIR/repo" checkout; cp .kube/config kubeconfig"#;
    world.user.shell(prepare).await.ok();
    let runner = r#"RUNNER_TEMP=$PWD KUBECONFIG=$PWD/kubeconfig; cd checkout; argotether() { "$ARGOTETHER" "$@"; }
        GITHUB_SHA=$(git rev-parse HEAD); CI_COMMIT_SHA=$GITHUB_SHA GIT_COMMIT=$GITHUB_SHA"#;
    let examples = [
        ("gitlab-ci/.gitlab-ci.yml", &*world.token),
        ("jenkins/Jenkinsfile", &world.token),
        ("github-actions/deploy.yaml", ""),
    ];
    let run = async |(example, token)| {
        let script = format!("{runner}\n{}", commands(&format!("examples/{example}")).join("\n"));
        world.user.clone().with("ARGOCD_AUTH_TOKEN", token).shell(&script).await.ok()
    };
    for printed in futures_util::future::join_all(examples.map(run)).await {
        assert_mentions(&printed, &["quick is Synced and Healthy", "Live after"]);
    }
}
