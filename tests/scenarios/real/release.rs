//! An application with a repository of its own, whose sync takes a moment and fails or succeeds by revision.

use std::sync::Arc;

use argotether_sim::messages::App;

use crate::support::{World, eventually};

pub struct Release {
    pub name: String,
    world: Arc<World>,
}

/// Shell functions for a script in the repository. Each hook has a name of its own, so none waits for an earlier one.
const HELPERS: &str = r#"
commit() { git add .; git -c user.name=lab -c user.email=lab@example.com commit -qm change; }
hook() {
  for folder in one two; do
    echo "{apiVersion: v1, kind: Pod, metadata: {generateName: $app-, annotations: {argocd.argoproj.io/hook: PreSync,
      argocd.argoproj.io/hook-delete-policy: 'HookSucceeded,HookFailed'}}, spec: {restartPolicy: Never, terminationGracePeriodSeconds: 0,
      containers: [{name: hook, image: none, command: [sh, -c, 'while [ -e $PWD/.git/gate ]; do sleep 0.1; done; $1']}]}}" | sed '1i ---' > $folder/hook.yaml
  done
}
settings() { printf -- '---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: %s}, data: {value: "%s"}}\n' "$app" "$1" | tee one/settings.yaml > two/settings.yaml; }
"#;

impl Release {
    /// It tracks `main`, and fails at the revision `failing`. Its paths are `one` and `two`.
    pub async fn create(world: &Arc<World>) -> Self {
        let release = Self { name: format!("release-{}", world.suffix), world: world.clone() };
        world.admin(&format!(r#"git init -q -b main "$LAB_DIR/{}""#, release.name)).await;
        let script = r#"mkdir one two; settings 0; hook true; commit
            git checkout -qb failing; hook false; commit; git checkout -q main
            kubectl create -f - <<< "{apiVersion: argoproj.io/v1alpha1, kind: Application, metadata: {name: $app, labels: {test: 'true'}}, spec: {project: default,
              source: {repoURL: 'file://$PWD', path: one, targetRevision: main}, destination: {server: 'https://kubernetes.default.svc', namespace: default}}}"
            kubectl wait --for 'jsonpath={.status.reconciledAt}' "application/$app""#;
        release.in_repository(script).await;
        release
    }

    /// The script has the application's name in `$app`.
    pub async fn in_repository(&self, script: &str) -> String {
        self.world.admin(&format!("app={}; cd \"$LAB_DIR/$app\"; {HELPERS}\n{script}", self.name)).await
    }

    /// While it is paused, no hook ends.
    pub async fn pause(&self, is_paused: bool) {
        self.in_repository(if is_paused { "touch .git/gate" } else { "rm .git/gate" }).await;
    }

    /// A JSON merge patch, by `kubectl`.
    pub async fn patch(&self, patch: &str) {
        self.world.admin(&format!("kubectl patch application {} --type merge -p '{patch}'", self.name)).await;
    }

    pub async fn stored(&self) -> App {
        serde_json::from_str(&self.world.admin(&format!("kubectl get application {} -o json", self.name)).await)
            .unwrap()
    }

    pub async fn until_phase(&self, phase: &str) {
        eventually(phase, async || self.stored().await.phase() == phase).await;
    }
}
