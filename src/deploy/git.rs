//! Asks the Git checkout in the working folder how two commits relate. Argo CD's API cannot tell.

use std::collections::HashMap;

use crate::base::{limits, shell};

/// Far more than a list of remotes, which is the longest thing that is asked for.
const OUTPUT_LIMIT: u64 = 1 << 20;
/// By how many commits a shallow checkout is deepened.
const DEEPEN: u64 = 100;

/// What one revision is to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    Same,
    /// It is a later commit, which contains the other.
    Later,
    Earlier,
    /// Neither contains the other.
    Apart,
    Unknown,
}

#[derive(Default)]
pub struct Checkout {
    /// Each one's name and its normalised URL.
    remotes: Option<Vec<(String, String)>>,
    relations: HashMap<(String, String), Relation>,
}

pub fn is_hash(revision: &str) -> bool {
    (7..=64).contains(&revision.len()) && revision.bytes().all(|c| c.is_ascii_hexdigit())
}

/// The same for every way to write one repository's address, over HTTPS or SSH.
pub fn normalize_url(url: &str) -> String {
    let url = url.trim().to_lowercase();
    let place = url.split_once("://").map_or_else(|| url.replacen(':', "/", 1), |(_, place)| place.to_owned());
    let (host, path) = place.split_once('/').unwrap_or((&place, ""));
    let host = host.rsplit('@').next().unwrap_or_default().trim_end_matches(":22").trim_end_matches(":443");
    format!("{host}/{}", path.trim_end_matches('/').trim_end_matches(".git").trim_matches('/'))
}

/// Its output, if it succeeds.
async fn git(arguments: &[&str]) -> Option<String> {
    let mut command = shell::program("git");
    command.args(arguments).env("GIT_TERMINAL_PROMPT", "0");
    Some(shell::output(&mut command, limits::SLOW_ANSWER, OUTPUT_LIMIT).await.ok()?.trim().to_owned())
}

/// The full hash of the commit that a name stands for here.
pub async fn resolve(revision: &str) -> Option<String> {
    if revision.starts_with('-') {
        return None;
    }
    git(&["rev-parse", "--quiet", "--verify", &format!("{revision}^{{commit}}")]).await
}

impl Checkout {
    /// Whether it is a checkout of this repository, by a remote's address or by a commit that the repository has.
    pub async fn is_of(&mut self, repository: &str, commit: &str) -> bool {
        self.remote_for(repository).await.is_some() || (is_hash(commit) && resolve(commit).await.is_some())
    }

    /// The name of the remote that is this repository.
    async fn remote_for(&mut self, repository: &str) -> Option<String> {
        if self.remotes.is_none() {
            let listed = git(&["config", "--get-regexp", r"^remote\..*\.url$"]).await.unwrap_or_default();
            let remote = |line: &str| {
                let (key, url) = line.split_once(' ')?;
                Some((key.strip_prefix("remote.")?.strip_suffix(".url")?.to_owned(), normalize_url(url)))
            };
            self.remotes = Some(listed.lines().filter_map(remote).collect());
        }
        self.remotes.iter().flatten().find(|(_, url)| url == repository).map(|(name, _)| name.clone())
    }

    pub async fn relate(&mut self, repository: &str, revision: &str, other: &str) -> Relation {
        if !is_hash(revision) || !is_hash(other) {
            return Relation::Unknown;
        }
        if revision.starts_with(other) {
            return Relation::Same;
        }
        let pair = (revision.to_owned(), other.to_owned());
        if let Some(known) = self.relations.get(&pair) {
            return *known;
        }
        let mut relation = compare(revision, other).await;
        if relation == Relation::Unknown && self.fetch(repository, [revision, other]).await {
            relation = compare(revision, other).await;
        }
        self.relations.insert(pair, relation);
        relation
    }

    /// Fetches only objects, and only from a remote that the checkout has: never from an address that the cluster names.
    async fn fetch(&mut self, repository: &str, commits: [&str; 2]) -> bool {
        let remote = match self.remote_for(repository).await {
            Some(remote) => remote,
            // Argo CD may know the repository by another address, such as a mirror's.
            None if resolve(commits[0]).await.or(resolve(commits[1]).await).is_some() => "origin".to_owned(),
            None => return false,
        };
        let is_shallow = is_shallow().await;
        let mut has_fetched = false;
        // A depth counts from the fetched commit, and a smaller one than the checkout has would cut its history.
        let present = git(&["rev-list", "--count", "HEAD"]).await.and_then(|count| count.parse().ok()).unwrap_or(0);
        let depth = format!("--depth={}", DEEPEN + present);
        for commit in commits {
            if is_shallow || resolve(commit).await.is_none() {
                let mut words =
                    vec!["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules"];
                words.extend(is_shallow.then_some(&*depth));
                words.extend(["--", &remote, commit]);
                has_fetched |= git(&words).await.is_some();
            }
        }
        has_fetched
    }
}

async fn is_shallow() -> bool {
    git(&["rev-parse", "--is-shallow-repository"]).await.as_deref() == Some("true")
}

async fn compare(revision: &str, other: &str) -> Relation {
    let Some((revision, other)) = resolve(revision).await.zip(resolve(other).await) else { return Relation::Unknown };
    match git(&["merge-base", &revision, &other]).await {
        _ if revision == other => Relation::Same,
        Some(base) if base == other => Relation::Later,
        Some(base) if base == revision => Relation::Earlier,
        // The commits that connect them may be missing.
        None if is_shallow().await => Relation::Unknown,
        _ => Relation::Apart,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_repository_is_the_same() {
        for url in ["https://me:pw@Git.test/a/b.git/", "git@git.test:a/b.git", "ssh://git@git.test:22/a/b"] {
            assert_eq!(normalize_url(url), "git.test/a/b", "{url}");
        }
        assert_eq!(normalize_url("file:///srv/b.git"), normalize_url("/srv/b"));
        assert_ne!(normalize_url("https://git.test:8443/a/b"), "git.test/a/b");
    }
}
