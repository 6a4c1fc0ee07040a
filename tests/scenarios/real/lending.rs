//! A lent session, where Argo CD serves anonymous callers too.

use super::lab;
use crate::support::{Client, Protocol, eventually};

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_session_that_a_new_password_ends_does_not_turn_anonymous() {
    let world = lab().await;
    let settings = |allows_anonymous: bool, password: &str| {
        format!(
            r#"kubectl patch configmap argocd-cm --type merge -p '{{"data": {{"users.anonymous.enabled": "{allows_anonymous}"}}}}'
            kubectl patch secret argocd-secret --type merge -p "{{\"stringData\": {{\"admin.password\": \"$(argocd account bcrypt --password "{password}")\", \"admin.passwordMtime\": \"$(date -u +%FT%TZ)\"}}}}""#
        )
    };
    let original = world.admin(r#"cat "$LAB_DIR/password""#).await;
    world.admin(&settings(true, original.trim())).await;
    let mut nobody = world.direct_client(Protocol::Grpc).await;
    nobody.token.clear();
    eventually("anonymous access is on", async || nobody.list().await.is_ok_and(|list| list.items.is_empty())).await;
    world.user.write("password", &original);
    let daemon = world.user.start(&["--password-file", "password", "--local-token-file", "local"]).await;
    let mut client = Client::connect(&daemon.address, Protocol::Grpc, true, &world.user.read("local")).await;
    assert!(!client.list().await.unwrap().items.is_empty());

    // A session of our own from after the daemon's shows when both have been ended.
    let log_in = r#"curl -sk https://10.96.0.10/api/v1/session -H 'Content-Type: application/json' -d "{\"username\": \"admin\", \"password\": \"$(cat "$LAB_DIR/password")\"}" | jq -j .token"#;
    let mut witness = Client::connect("10.96.0.10:443", Protocol::Grpc, true, &world.admin(log_in).await).await;
    world.user.write("password", "a-new-password");
    eventually("the sessions have ended", async || {
        world.admin(&settings(true, "a-new-password")).await;
        witness.list().await.unwrap().items.is_empty()
    })
    .await;
    let listed = client.list().await;
    world.admin(&settings(false, original.trim())).await;
    assert!(!listed.unwrap().items.is_empty());
}
