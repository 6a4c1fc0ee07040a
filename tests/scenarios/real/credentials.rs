//! Where credentials go, and what they are worth to another program. `nobody` plays the other local user.

use super::{
    lab,
    login::{ENV, SsoLab, WHO},
};
use crate::support::{assert_mentions, eventually};

const LOGIN: &str = r#""$ARGOTETHER" login --username admin --password-stdin < "$LAB_DIR/password""#;
const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_local_secret_that_has_leaked_is_worthless_to_another_user_and_after_a_logout_to_all() {
    let world = lab().await;
    let user = &world.user;
    let mut daemon = user.start(&["--listen", "localhost:8080"]).await;
    user.shell(&format!(r#"{LOGIN}; "$ARGOTETHER" env > prepared"#)).await.ok();
    let prepared = async |script: &str| user.shell(&format!(". prepared; {script}")).await;
    let ask = async |who: &str, header: &str| {
        let url = "https://default.localhost:8080/api/v1/session/userinfo";
        prepared(&format!(r#"{who} /usr/bin/curl -sk -H "{header}" {url}"#)).await.ok()
    };
    let token = "Authorization: Bearer $ARGOCD_AUTH_TOKEN";
    let admin = r#""username":"admin""#;
    assert_mentions(&ask(AS_NOBODY, token).await, &[admin]);

    user.run(&["stop"]).await.ok();
    daemon.process.wait().await.unwrap();
    let _daemon = user.start(&["--listen", "localhost:8080"]).await;
    assert_mentions(&ask("", token).await, &[admin]);
    assert_mentions(&ask(AS_NOBODY, token).await, &["an earlier start's"]);

    let sign_in = r#"curl -sk -D - "$("$ARGOTETHER" open --print)" | sed -n 's/^set-cookie: \([^;]*\).*Secure.*/\1/p'"#;
    let cookie = format!("Cookie: {}", user.shell(sign_in).await.ok().trim());
    assert_mentions(&ask("", &cookie).await, &[admin]);
    assert!(!ask(AS_NOBODY, &cookie).await.contains(admin));

    user.run(&["logout"]).await.ok();
    prepared(WHO).await.failed(20, &["not logged in", "argotether login --listen localhost:8080"]);
    assert_mentions(&prepared(LOGIN).await.ok(), &["argotether env"]);
    prepared(WHO).await.failed(20, &["not logged in", "argotether env --listen localhost:8080"]);
    assert!(!ask("", &cookie).await.contains(admin));
    assert_mentions(&prepared(&format!("{ENV}; {WHO}")).await.ok(), &["Username: admin"]);
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_login_needs_no_localhost_and_is_not_lost_to_a_full_or_read_only_disk() {
    let mut sso = SsoLab::start().await;
    sso.configure(4, None).await;
    let script = r#"
        mkdir state; mount -t tmpfs -o size=1m tmpfs state; export XDG_STATE_HOME=$PWD/state
        mkfifo keys; exec 7<>keys
        "$ARGOTETHER" login --no-browser --issuer-ca "$LAB_DIR/pki/ca.crt" <keys >said 2>&1 &
        until address=$(grep -so 'https://.*client_id.*' said); do sleep 0.1; done
        while [[ $address == https* ]]; do address=$(curl -sk -o /dev/null -b jar -c jar -w '%{redirect_url}' "$address"); done
        echo "$address" >&7; wait $!
        list() { "$ARGOTETHER" exec -- argocd app list; }
        cat /dev/zero >state/filler || true
        until ! list >/dev/null 2>full; do sleep 0.5; done
        rm state/filler; mount -o remount,ro state
        ! list 2>read-only
        mount -o remount,rw state; list"#;
    sso.user.write("script", script);
    assert_mentions(&sso.user.shell("unshare -m bash -e script").await.ok(), &["argocd/quick"]);
    assert_mentions(&sso.user.read("full"), &["state/argotether/logins/", "No space left"]);
    assert_mentions(&sso.user.read("read-only"), &["state/argotether/logins/", "Read-only"]);
    assert_eq!(sso.count("refused"), 0);
    sso.end().await;
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn the_clis_own_sso_login_verifies_the_provider_and_carries_over_only_where_it_was_made() {
    let mut sso = SsoLab::start().await;
    sso.configure(600, None).await;
    let user = &sso.user;
    let key = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout own.key -out own.crt";
    user.shell(key).await.ok();
    let flags = ["--listen", "localhost:8080", "--tls-cert", "own.crt", "--tls-key", "own.key"];
    let mut daemon = user.start(&flags).await;
    let login = "timeout 60 argocd login localhost:8080 --sso --sso-launch-browser=false --skip-test-tls";
    user.shell(&format!("{ENV}; {login}")).await.failed(20, &["10.244.0.1:9443", "unknown authority"]);

    let browse = async {
        // The CLI prints its link twice, a second before it listens, and may be gone before its last page is whole.
        eventually("its callback listens", async || tokio::net::TcpStream::connect("localhost:8085").await.is_ok())
            .await;
        user.shell(r#"./browser "$(grep -m 1 -o "https://[^ ']*client_id[^ ']*" link)""#).await;
    };
    let insecure = format!("{login} --insecure > link 2>&1");
    tokio::join!(user.shell(&insecure), browse).0.ok();
    let doctor = ["doctor", "app", "quick"];
    assert!(user.run(&doctor).await.code < Some(2));
    // A Lease takes a tether of its own, and only a token that Argo CD accepts shows the names that are near.
    let misspelt = user.run(&["deploy", "quik", "--queue-lease"]).await;
    assert_mentions(&format!("{misspelt:?}"), &["nearest", "quick"]);

    // The address may have led anywhere before this start, and no call of the CLI has shown whose the token is.
    user.run(&["stop"]).await.ok();
    daemon.process.wait().await.unwrap();
    let issued = jiff::Timestamp::now().as_second();
    eventually("the token is of an earlier second", async || jiff::Timestamp::now().as_second() > issued).await;
    user.shell("rm -r .local/state/argotether/logins").await.ok();
    let _daemon = user.start(&flags).await;
    user.run(&doctor).await.failed(2, &["there is no Argo CD token"]);
    user.shell("argocd app list").await.ok();
    assert!(user.run(&doctor).await.code < Some(2));
    sso.end().await;
}
