//! The commands of the example pipelines, taken from their files.

use super::lab;
use crate::support::{World, assert_mentions};

/// The lines that call argotether or argocd, aimed at the lab's application.
fn commands(example: &str) -> Vec<String> {
    let text = std::fs::read_to_string(format!("{}/examples/{example}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let command = |line: &str| {
        let line = ["- ", "run: ", "sh '"].iter().fold(line.trim(), |line, prefix| line.trim_start_matches(prefix));
        let is_command = line.starts_with("argotether ") || line.starts_with("argocd ");
        is_command.then(|| line.trim_end_matches('\'').replace("shop", "quick"))
    };
    text.lines().filter_map(command).collect()
}

async fn run(world: &World, token: &str, script: &str) {
    let script = format!("set -e; argotether() {{ \"$ARGOTETHER\" \"$@\"; }}\n{script}");
    let printed = world.user.clone().with("ARGOCD_AUTH_TOKEN", token).shell(&script).await.ok();
    assert_mentions(&printed, &["Succeeded", "Healthy"]);
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn the_commands_of_each_example_pipeline_work() {
    let world = lab().await;
    for example in ["gitlab-ci/.gitlab-ci.yml", "jenkins/Jenkinsfile"] {
        run(&world, &world.token, &commands(example).join("\n")).await;
    }
    // Before each step, the runner exports what earlier ones wrote to this file.
    let next_step = r#"
        while IFS= read -r line; do export "$line"; done < "$GITHUB_ENV"
        "#;
    let steps = commands("github-actions/deploy.yaml").join(next_step);
    let runner = r#"RUNNER_TEMP=$PWD GITHUB_ENV=$PWD/github-env; touch "$GITHUB_ENV"; cp .kube/config kubeconfig"#;
    run(&world, "", &format!("{runner}\n{steps}")).await;
}
