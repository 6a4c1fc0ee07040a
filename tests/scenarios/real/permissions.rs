//! Real RBAC and real service accounts.

use super::lab;
use crate::support::{Protocol, World, assert_mentions};

/// Makes the user a service account that may read Services and pods, and use these verbs on `pods/portforward`.
pub async fn restrict(world: &World, verbs: &str) -> String {
    let name = format!("limited-{}", world.suffix);
    let token = world
        .admin(&format!(
            "{{ kubectl create serviceaccount {name}
            kubectl create role {name} --verb get,list,watch --resource pods,services
            kubectl create role {name}-forward --verb {verbs} --resource pods/portforward
            kubectl create rolebinding {name} --role {name} --serviceaccount argocd:{name}
            kubectl create rolebinding {name}-forward --role {name}-forward --serviceaccount argocd:{name}; }} >&2
            kubectl create token {name}"
        ))
        .await;
    world.user.write("token", token);
    world.user.shell(r#"kubectl config set-credentials limited --token "$(cat token)"; kubectl config set-context --current --user limited --namespace default"#).await.ok();
    name
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_namespaced_role_with_only_create_is_enough_and_its_absence_is_named() {
    let world = lab().await;
    let name = restrict(&world, "create").await;
    let daemon = world.user.start(&[]).await;
    let status = daemon.status().await;
    assert!(
        status["transport"] == "spdy" && status["identity"] == format!("system:serviceaccount:argocd:{name}"),
        "{status}"
    );
    let mut client = world.client(&daemon, Protocol::Grpc).await;
    client.list().await.unwrap();

    world.admin(&format!("kubectl delete rolebinding {name}-forward")).await;
    world.link.cut();
    assert_mentions(
        &client.list().await.unwrap_err().message,
        &["may not create pods/portforward in namespace argocd"],
    );
    assert_eq!(daemon.status().await["ready"], false);
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn the_pods_service_account_is_used_only_when_asked_for() {
    let world = lab().await;
    restrict(&world, "get,create").await;
    // In a mount namespace of its own, so that the machine's /var/run is left alone.
    let in_pod = |flags: &str| {
        format!(
            r#"rm -rf .kube; unshare --mount sh -ec '
            mount -t tmpfs none /var/run; account=/var/run/secrets/kubernetes.io/serviceaccount; mkdir -p $account
            cp token "$LAB_DIR/pki/ca.crt" $account; printf argocd > $account/namespace
            KUBERNETES_SERVICE_HOST=10.244.0.1 KUBERNETES_SERVICE_PORT=6443 "$ARGOTETHER" exec {flags} -- argocd app list'"#
        )
    };
    let user = world.user.clone().with("ARGOCD_AUTH_TOKEN", &world.token);
    user.shell(&in_pod("")).await.failed(125, &[".kube/config", "--in-cluster"]);
    assert_mentions(&user.shell(&in_pod("--in-cluster")).await.ok(), &["argocd/quick"]);
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_rotated_token_file_is_taken_up_without_a_failed_call() {
    let world = lab().await;
    let name = restrict(&world, "get,create").await;
    let bound = async |secret: &str| {
        let script = format!(
            "kubectl create secret generic {name}-{secret} >&2; kubectl create token {name} --bound-object-kind Secret --bound-object-name {name}-{secret}"
        );
        world.user.write("token", world.admin(&script).await + "\n");
    };
    bound("first").await;
    world
        .user
        .shell(r#"kubectl config unset users.limited.token; kubectl config set users.limited.tokenFile "$PWD/token""#)
        .await
        .ok();
    let daemon = world.user.start(&[]).await;
    world.admin(&format!("kubectl delete secret {name}-first")).await;
    crate::support::eventually("the old token is refused", async || {
        world.user.shell("kubectl auth whoami").await.code != Some(0)
    })
    .await;
    bound("second").await;
    world.link.cut();
    world.client(&daemon, Protocol::Rest).await.list().await.unwrap();
}
