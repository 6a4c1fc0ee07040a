//! Who we are and where, as the API server reports it, so that neither can change unnoticed.

use k8s_openapi::api::{
    authentication::v1::SelfSubjectReview,
    core::v1::{Namespace, Service},
};
use kube::{
    Api,
    api::{ListParams, PostParams},
};
use tracing::warn;

use super::refusal::Refusal;
use crate::base::{Fault, Kind};

/// Each part is absent where the cluster will not tell: an old version, a gateway, or a namespaced Role.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub username: Option<String>,
    user_uid: Option<String>,
    /// The UID of `kube-system`, which lasts exactly as long as the cluster does.
    cluster_uid: Option<String>,
    /// The cluster no longer tells that UID, and was recognised in another way.
    does_without_cluster_uid: bool,
}

/// Argo CD's Service as it was last read. Its UID tells the cluster apart too, for as long as it is not made anew.
#[derive(Clone)]
pub struct KnownService {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl KnownService {
    /// `None` if that cannot be told: no Service is known, it may not be read, or it is gone.
    pub async fn is_still_there(known: Option<Self>, client: kube::Client) -> Result<Option<bool>, kube::Error> {
        let Some(Self { namespace, name, uid }) = known else { return Ok(None) };
        let services = Api::<Service>::namespaced(client, &namespace);
        let mut found = if_told(services.get(&name).await)?;
        if found.is_none() {
            let listed = services.list(&ListParams::default().fields(&format!("metadata.name={name}"))).await;
            found = if_told(listed)?.and_then(|mut list| list.items.pop());
        }
        Ok(found.and_then(|service| service.metadata.uid).map(|found| found == uid))
    }
}

impl Identity {
    pub async fn ask(client: kube::Client) -> Result<Self, kube::Error> {
        let reviews = Api::<SelfSubjectReview>::all(client.clone());
        let namespaces = Api::<Namespace>::all(client);
        let params = PostParams::default();
        let question = SelfSubjectReview::default();
        let (review, namespace) = tokio::join!(reviews.create(&params, &question), namespaces.get("kube-system"));
        let user = if_told(review)?.and_then(|review| review.status?.user_info).unwrap_or_default();
        Ok(Self {
            username: user.username,
            user_uid: user.uid.filter(|uid| !uid.is_empty()),
            cluster_uid: if_told(namespace)?.and_then(|namespace| namespace.metadata.uid),
            does_without_cluster_uid: false,
        })
    }

    pub fn has_lost_cluster_uid(&self, now: &Self) -> bool {
        self.cluster_uid.is_some() && now.cluster_uid.is_none() && !self.does_without_cluster_uid
    }

    /// `is_recognised` says whether something else has shown that this is still the same cluster.
    pub fn go_on_without_cluster_uid(&mut self, is_recognised: bool, server: &str) -> Result<(), Fault> {
        let lost = format!("{server} no longer lets us get the namespace kube-system");
        if !is_recognised {
            let cause = format!("{lost}, and Argo CD's Service does not show that it is the same cluster");
            return Err(Fault::new(Kind::WrongCluster, cause, "if it is the one that you mean, restart argotether"));
        }
        warn!("{lost}, so another cluster at this address can be told only by its certificate");
        self.does_without_cluster_uid = true;
        Ok(())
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
        self.username = self.username.take().or(now.username);
        self.user_uid = self.user_uid.take().or(now.user_uid);
        self.does_without_cluster_uid &= now.cluster_uid.is_none();
        self.cluster_uid = self.cluster_uid.take().or(now.cluster_uid);
        Ok(())
    }
}

/// kubectl asks none of these questions, so a gateway that cannot answer one must not stop us.
fn if_told<T>(answer: Result<T, kube::Error>) -> Result<Option<T>, kube::Error> {
    let is_withheld = |refusal: &Refusal| !matches!(refusal.status.as_u16(), 401 | 408 | 429 | 502..);
    match answer {
        Ok(value) => Ok(Some(value)),
        Err(kube::Error::SerdeError(_)) => Ok(None),
        Err(error) if Refusal::within(&error).is_some_and(is_withheld) => Ok(None),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(name: &str, uid: &str, cluster: &str) -> Identity {
        let known = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        Identity { username: known(name), user_uid: known(uid), cluster_uid: known(cluster), ..Identity::default() }
    }

    #[test]
    fn only_the_same_user_on_the_same_cluster_is_confirmed() {
        for (before, now, accepted) in [
            (identity("ci", "", "a"), identity("ci", "", "a"), true),
            (identity("", "", ""), identity("ci", "", "a"), true),
            (identity("role/session-1", "u", ""), identity("role/session-2", "u", ""), true),
            (identity("ci", "", "a"), identity("admin", "", "a"), false),
            (identity("ci", "", "a"), identity("ci", "", "b"), false),
        ] {
            assert_eq!(before.clone().confirm(now.clone(), "server").is_ok(), accepted, "{before:?} then {now:?}");
        }
    }
}
