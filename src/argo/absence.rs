//! Recognises the refusals that argocd-server gives only because repo-server or Redis is away.

use super::{Code, Status};

/// The steps of a write that ask repo-server or Redis. Each comes before anything is stored (`Sync`,
/// `validateAndUpdateApp` and `getAppLiveResource` in server/application/application.go).
const STEPS_BEFORE_WRITING: [&str; 4] =
    ["error resolving repo revision", "validating and normalizing app", "application spec for", CACHE_READ];
const CACHE_READ: &str = "error getting cached app";
const BROKEN_CONNECTION: [&str; 8] =
    ["dial tcp", "dial unix", "i/o timeout", "connection reset", "broken pipe", "EOF", "LOADING Redis", "READONLY"];
/// With these, a failed read of the cache only quotes the application's conditions, which may be about any connection.
const CONDITIONS: [&str; 2] = ["ComparisonError", "InvalidSpecError"];

/// The part that is away, if that is the reason for this refusal and nothing was written.
pub fn absent_part(status: &Status, is_read: bool) -> Option<&'static str> {
    let has = |words: &[&str]| words.iter().any(|word| status.message.contains(word));
    // Only `testRepo` in server/repository/repository.go passes a write this bare error, and it comes first too.
    let is_unreached = status.code == Code::Unavailable && status.message.starts_with("connection error:");
    let is_quotation = has(&["(cached)"]) || (has(&[CACHE_READ]) && has(&CONDITIONS));
    if is_quotation || !(is_read || is_unreached || has(&STEPS_BEFORE_WRITING)) {
        return None;
    }
    if is_unreached || has(&["rpc error: code = Unavailable"]) {
        return Some("repo-server");
    }
    (has(&[CACHE_READ]) && has(&BROKEN_CONNECTION)).then_some("Redis")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_that_came_before_any_write_and_that_waiting_can_mend_counts() {
        let away = "rpc error: code = Unavailable desc = connection error: transport: Error while dialing";
        let git = "rpc error: code = Unknown desc = failed to list refs: dial tcp 10.0.0.1:443: i/o timeout";
        for (message, is_read, expected) in [
            (format!("error resolving repo revision: {away}"), false, Some("repo-server")),
            (format!("error resolving repo revision: {git}"), false, None),
            (format!("application spec for shop is invalid: InvalidSpecError: {away}"), false, Some("repo-server")),
            (format!("error updating application: {away}"), false, None),
            (format!("error generating manifests: {away}"), true, Some("repo-server")),
            (format!("Manifest generation error (cached): {away}"), true, None),
            ("error getting cached app managed resources: dial tcp 10.0.0.2:6379: refused".into(), true, Some("Redis")),
            ("error getting cached app managed resources: cache: key is missing".into(), true, None),
            (format!("error getting cached app resource tree: ComparisonError: {git}"), true, None),
        ] {
            assert_eq!(absent_part(&Status::new(Code::Unknown, message.clone()), is_read), expected, "{message}");
        }
    }
}
