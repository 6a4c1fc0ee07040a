//! Where kubectl connects and the CLI works directly, they do through us.

use super::{core::core_install, lab};
use crate::support::{Protocol, World, assert_mentions};

pub async fn compare_with_kubectl(world: &World, filter: &str) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/parity/run");
    print!("{}", world.user.shell(&format!("{script} '{filter}'")).await.ok());
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn kubectl_and_argotether_agree_on_a_sample_of_kubeconfigs() {
    let world = lab().await;
    compare_with_kubectl(
        &world,
        "cat$|P-521|own authority|@ in the login|under the authority|YAML|public client|not allowed",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn the_cli_under_exec_keeps_its_prompts_and_can_relogin_and_log_out() {
    let world = lab().await;
    let name = format!("asked-{}", world.suffix);
    world.user.write(".config/argocd/config", "prompts-enabled: true\n");
    let user = world
        .user
        .clone()
        .with("ARGOCD_OPTS", "--grpc-web-root-path /elsewhere")
        .with("ALL_PROXY", "socks5://127.0.0.1:1");
    let exec = async |script: &str| {
        user.shell(&format!(r#"PASSWORD=$(cat "$LAB_DIR/password") "$ARGOTETHER" exec -- bash -ec '{script}' 2>&1"#))
            .await
    };
    exec(r#"argocd login "$ARGOCD_SERVER" --username admin --password "$PASSWORD""#).await.ok();
    assert_mentions(&exec(r#"argocd relogin --password "$PASSWORD""#).await.ok(), &["updated"]);
    let version = user.shell("argocd version --client --short").await.ok();
    // Argo CD 2.12 has no such preference.
    if !version.contains("v2.12") {
        let listed = async || exec("argocd proj list -o name").await.ok().contains(&name);
        exec(&format!("argocd proj create {name}; echo n | argocd proj delete {name}")).await.ok();
        assert!(listed().await);
        exec(&format!("echo y | argocd proj delete {name}")).await.ok();
        assert!(!listed().await);
    }
    // The server is asked directly, since the CLI also warns of a failure when it cannot follow the redirect to `url`.
    exec(r#"jq -r ".users[0][\"auth-token\"]" "$ARGOCD_CONFIG_DIR/config" >token"#).await.ok();
    let ask =
        r#"curl -sk -o /dev/null -w '%{http_code}' --oauth2-bearer "$(cat token)" https://10.96.0.10/api/v1/projects"#;
    assert_eq!(world.user.shell(ask).await.ok(), "200");
    let said = exec(r#"echo y | argocd logout "$ARGOCD_SERVER""#).await.ok();
    assert_mentions(&said, &["Logged out"]);
    // Before 3.4, logout does not call the server.
    if version.contains("v2.12") || version.contains("v3.1.") {
        assert!(!said.contains("failed"), "{said}");
    } else {
        assert_eq!(world.user.shell(ask).await.ok(), "401");
    }
    assert_mentions(&exec("argocd app list").await.stdout, &["Unauthenticated"]);
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn the_cli_under_exec_verifies_the_identity_provider() {
    let world = lab().await;
    let script = r#"
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=idp \
          -addext subjectAltName=IP:10.244.0.1 -keyout idp.key -out idp.crt 2>/dev/null
        exec 3< <(exec standin issuer -cert idp 2>/dev/null); issuer=$!; read -r address <&3
        configure() { kubectl patch configmap argocd-cm --type merge -p "{\"data\": {\"oidc.config\": $1}}" >/dev/null; }
        trap 'kill $issuer; configure null' EXIT
        configure "\"{name: a, issuer: 'https://$address', clientID: a}\""
        until curl -sk https://10.96.0.10/api/v1/settings | grep -q "$address"; do sleep 0.1; done
        # Argo CD 2.12 always opens a browser.
        mkdir browser; ln -s /bin/true browser/xdg-open; PATH=$PWD/browser:$PATH
        login='argocd login "$ARGOCD_SERVER" --sso >said 2>&1 </dev/null &
          until grep -sE "^Error|fatal|flow login" said; do sleep 0.1; done; kill $! 2>/dev/null; rm said'
        "$ARGOTETHER" exec -- sh -c "$login"
        SSL_CERT_FILE=$PWD/idp.crt "$ARGOTETHER" exec -- sh -c "$login"
    "#;
    let printed = world.user.shell(script).await.ok();
    let (untrusted, trusted) = printed.split_once('\n').unwrap();
    assert_mentions(&untrusted.to_lowercase(), &["failed to query provider", "unknown authority"]);
    assert_mentions(trusted, &["flow login"]);
    world
        .admin("until curl -sk https://10.96.0.10/api/v1/settings | jq -e '.oidcConfig == null'; do sleep 0.1; done")
        .await;
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_validating_policy_that_forbids_port_forward_fails_calls_at_once() {
    let world = lab().await;
    let policy = r#"---
{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: no-tunnels}, spec: {
  matchConstraints: {resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CONNECT], resources: [pods/portforward]}]},
  validations: [{expression: "false", message: "ask the platform team"}]}}
---
{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: no-tunnels},
  spec: {policyName: no-tunnels, validationActions: [Deny]}}"#;
    let forward = "(timeout 1 kubectl port-forward service/argocd-server :443 2>&1 || true)";
    world.admin(&format!("kubectl apply -f - <<< '{policy}'; until {forward} | grep platform; do :; done")).await;
    let daemon = world.user.launch(&["--hold", "10m"]).await;
    let outcome = world.client(&daemon, Protocol::Grpc).await.list().await;
    world.admin(&format!("kubectl delete -f - <<< '{policy}'; until {forward} | grep Forwarding; do :; done")).await;
    assert_mentions(&outcome.unwrap_err().message, &["ask the platform team", "admission policy"]);
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn core_mode_reaches_a_cluster_through_argocd_k8s_auth() {
    let world = core_install().await;
    // The stand-in answers in place of the real plugin, if it is called under that plugin's name.
    let script = r#"
        kubectl create serviceaccount far; kubectl create clusterrolebinding far --clusterrole cluster-admin --serviceaccount argocd:far
        trap 'kubectl delete serviceaccount/far clusterrolebinding/far secret/far --ignore-not-found' EXIT
        cat >argocd <<END
#!/bin/sh
[ "\${ARGOCD_BINARY_NAME:-}" = argocd-k8s-auth ] || exec $(command -v argocd) "\$@"
echo "\$*" >>$PWD/asked
echo '{"apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential", "status": {"token": "$(kubectl create token far)"}}'
END
        chmod +x argocd
        jq -n --arg ca "$(base64 -w0 "$LAB_DIR/pki/ca.crt")" '{server: "https://10.244.0.1:6443", name: "far", config: {
          tlsClientConfig: {caData: $ca}, execProviderConfig: {apiVersion: "client.authentication.k8s.io/v1beta1",
          command: "argocd-k8s-auth", args: ["stand-in", "a b"]}}}' >cluster.json
        "$ARGOTETHER" exec --core --argocd-bin ./argocd -- sh -ec '
          rest() { curl -sSk --fail-with-body -H "Authorization: Bearer $ARGOCD_AUTH_TOKEN" -H "Content-Type: application/json" "$@"; }
          rest "https://$ARGOCD_SERVER/api/v1/clusters" -d @cluster.json
          rest -X DELETE "https://$ARGOCD_SERVER/api/v1/clusters/far?id.type=name"'
    "#;
    assert_mentions(&world.user.shell(script).await.ok(), &["Successful"]);
    assert_mentions(&world.user.read("asked"), &["stand-in a b"]);
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn core_mode_names_a_redis_out_of_reach_and_a_missing_cluster_role() {
    let world = core_install().await;
    let roles = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/roles");
    let script = format!(
        r#"
        model() {{ kubectl apply -f - <<< "---
          {{apiVersion: v1, kind: Pod, metadata: {{name: model}}, spec: {{nodeName: nowhere, containers: [{{name: a, image: a, command: [argocd-server, $1]}}]}}}}"; }}
        forget() {{ kubectl delete pod/model --force --ignore-not-found; }}
        trap 'forget; kubectl delete serviceaccount/tenant rolebinding/tenant clusterrolebinding/tenant --ignore-not-found' EXIT
        model '--redis, argocd-redis.cache.example.com:6379'
        "$ARGOTETHER" exec --core -- true 2>>said || echo "exit $?"
        forget; model '--application-namespaces, team'
        kubectl apply -k {roles}; kubectl apply -f {roles}/core-any-namespace.yaml; kubectl create serviceaccount tenant
        kubectl create rolebinding tenant --role argotether-core --serviceaccount argocd:tenant
        kubectl config view --raw -o json | jq --arg token "$(kubectl create token tenant)" '.users[0].user = {{$token}}' >tenant
        "$ARGOTETHER" exec --core --kubeconfig tenant -- true 2>>said || echo "exit $?"
        kubectl create clusterrolebinding tenant --clusterrole argotether-core-any-namespace --serviceaccount argocd:tenant
        until kubectl --kubeconfig tenant auth can-i watch applications -A; do sleep 0.1; done
        "$ARGOTETHER" exec --core --kubeconfig tenant -- argocd app list -o name"#
    );
    let printed = world.user.shell(&script).await.ok();
    assert!(printed.matches("exit 125").count() == 2 && printed.contains("argocd/quick"), "{printed}");
    assert_mentions(
        &world.user.read("said"),
        &[
            "the Redis at argocd-redis.cache.example.com:6379",
            "may not list and watch applications.argoproj.io across the cluster",
        ],
    );
}
