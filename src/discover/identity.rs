//! Who we are and where, as the API server reports it, so that neither can change unnoticed.

use k8s_openapi::api::{authentication::v1::SelfSubjectReview, core::v1::Namespace};
use kube::{Api, api::PostParams};

use crate::base::{Fault, Kind};

/// Each part is absent where the cluster will not tell: an old version, a gateway, or a namespaced Role.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub username: Option<String>,
    user_uid: Option<String>,
    /// The UID of `kube-system`, which lasts exactly as long as the cluster does.
    cluster_uid: Option<String>,
}

impl Identity {
    pub async fn ask(client: kube::Client) -> Result<Self, kube::Error> {
        let (reviews, namespaces) = (Api::<SelfSubjectReview>::all(client.clone()), Api::<Namespace>::all(client));
        let (params, question) = (PostParams::default(), SelfSubjectReview::default());
        let (review, namespace) = tokio::join!(reviews.create(&params, &question), namespaces.get("kube-system"));
        let user = if_told(review)?.and_then(|review| review.status?.user_info).unwrap_or_default();
        Ok(Self {
            username: user.username,
            user_uid: user.uid.filter(|uid| !uid.is_empty()),
            cluster_uid: if_told(namespace)?.and_then(|namespace| namespace.metadata.uid),
        })
    }

    /// Fails if `now` is another cluster or user; otherwise learns whatever was unknown so far.
    pub fn confirm(&mut self, now: Self, server: &str) -> Result<(), Fault> {
        let restart = "if that is intended, restart argotether";
        if let (Some(pinned), Some(found)) = (&self.cluster_uid, &now.cluster_uid)
            && pinned != found
        {
            let cause = format!("{server} now leads to another cluster (kube-system has UID {found}, not {pinned})");
            return Err(Fault::new(Kind::WrongCluster, cause, restart));
        }
        // On EKS the name ends in a session's id, which every renewal changes; the UID stays.
        let same_uid = self.user_uid.is_some() && self.user_uid == now.user_uid;
        if let (Some(pinned), Some(found)) = (&self.username, &now.username)
            && pinned != found
            && !same_uid
        {
            let cause = format!("the credentials now belong to {found}, not to {pinned} as at start");
            return Err(Fault::new(Kind::WrongCluster, cause, format!("log in as {pinned} again, or, {restart}")));
        }
        // What told the cluster apart before must do so again. An API server that has just started may refuse once.
        if self.cluster_uid.is_some() && now.cluster_uid.is_none() {
            let cause =
                format!("{server} no longer lets us get the namespace kube-system, so it may be another cluster");
            return Err(Fault::new(Kind::WrongCluster, cause, restart));
        }
        self.username = self.username.take().or(now.username);
        self.user_uid = self.user_uid.take().or(now.user_uid);
        self.cluster_uid = now.cluster_uid;
        Ok(())
    }
}

fn if_told<T>(answer: Result<T, kube::Error>) -> Result<Option<T>, kube::Error> {
    match answer {
        Ok(value) => Ok(Some(value)),
        Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403..=405) => Ok(None),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(name: &str, uid: &str, cluster: &str) -> Identity {
        let known = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        Identity { username: known(name), user_uid: known(uid), cluster_uid: known(cluster) }
    }

    #[test]
    fn only_the_same_user_on_the_same_cluster_is_confirmed() {
        for (before, now, accepted) in [
            (identity("ci", "", "a"), identity("ci", "", "a"), true),
            (identity("", "", ""), identity("ci", "", "a"), true),
            (identity("role/session-1", "u", ""), identity("role/session-2", "u", ""), true),
            (identity("ci", "", "a"), identity("admin", "", "a"), false),
            (identity("ci", "", "a"), identity("ci", "", "b"), false),
            (identity("ci", "", "a"), identity("ci", "", ""), false),
        ] {
            assert_eq!(before.clone().confirm(now.clone(), "server").is_ok(), accepted, "{before:?} then {now:?}");
        }
    }
}
