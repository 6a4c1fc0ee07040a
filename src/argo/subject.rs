//! Names what a write is about, from fields that are known to hold no secret.

use percent_encoding::percent_decode_str;

use super::{
    Doc, Key,
    keys::{METADATA, meta},
};

const FIRST: Key = Key(1, "name");

fn object_name(object: &Doc) -> String {
    let metadata = object.at(&[METADATA]);
    within(&metadata.text(meta::NAMESPACE), &metadata.text(meta::NAME))
}

fn within(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.to_owned() } else { format!("{namespace}/{name}") }
}

/// For `Service/Method`. The numbers are those of the requests in Argo CD's `server/*/*.proto`.
pub fn of_grpc(method: &str, request: &Doc) -> String {
    let in_namespace = |number| within(&request.text(Key(number, "")), &request.text(FIRST));
    match method.split_once('/').unwrap_or_default() {
        ("ApplicationService" | "ApplicationSetService" | "ProjectService", "Create" | "Update") => {
            object_name(&request.at(&[FIRST]))
        }
        ("ApplicationService", "Sync") => in_namespace(12),
        ("ApplicationService", "Rollback") => in_namespace(6),
        ("ApplicationService", "UpdateSpec" | "Delete") => in_namespace(4),
        ("ApplicationService", "Patch") => in_namespace(5),
        ("ApplicationService", "TerminateOperation") | ("ApplicationSetService", "Delete") => in_namespace(2),
        ("ApplicationService", "PatchResource" | "DeleteResource" | "RunResourceAction" | "RunResourceActionV2")
        | ("ProjectService" | "AccountService", "CreateToken" | "DeleteToken")
        | ("ProjectService" | "GPGKeyService", "Delete") => request.text(FIRST),
        // Each of these objects begins with its URL.
        ("RepositoryService" | "RepoCredsService" | "ClusterService", verb) => match verb {
            _ if verb.starts_with("Create") || verb.starts_with("Update") => request.at(&[FIRST]).text(FIRST),
            _ => request.text(FIRST),
        },
        _ => String::new(),
    }
}

/// Returns the path with `*` for every name in it, and the first of those names or else the one in the body.
pub fn of_rest(path: &str, namespace: &str, body: &Doc) -> (String, String) {
    let is_verb = |word| {
        matches!(word, "sync" | "rollback" | "spec" | "operation" | "resource" | "actions" | "v2")
            || matches!(word, "token" | "roles" | "rotate-auth" | "invalidate-cache" | "password")
    };
    let Some(rest) = path.strip_prefix("/api/v1/") else {
        return (path.split('/').take(3).collect::<Vec<_>>().join("/"), String::new());
    };
    let mut segments = rest.split('/').take(8);
    let collection = segments.next().unwrap_or_default();
    let name = segments.clone().next().filter(|_| rest != "account/password");
    let shape = segments.enumerate().map(|(place, word)| {
        if is_verb(word) && (place > 0 || name.is_none()) { format!("/{word}") } else { "/*".into() }
    });
    let named = match (name, collection) {
        (Some(name), _) => within(namespace, &percent_decode_str(name).decode_utf8_lossy()),
        (None, "applications" | "applicationsets") => object_name(body),
        (None, "projects") => object_name(&body.at(&[Key(1, "project")])),
        (None, _) => ["repo", "url", "server"].map(|field| body.text(Key(0, field))).concat(),
    };
    (format!("/api/v1/{collection}{}", shape.collect::<String>()), named)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::argo::Encoding;

    #[test]
    fn a_write_is_named_by_its_object_and_never_by_a_value() {
        let first = |text| Doc::empty(Encoding::Protobuf).with_text(FIRST, text);
        assert_eq!(of_grpc("ApplicationService/Sync", &first("shop").with_text(Key(12, ""), "team")), "team/shop");
        assert_eq!(of_grpc("AccountService/UpdatePassword", &first("hunter2")), "");
        assert_eq!(of_grpc("ApplicationService/CreateSomethingNew", &first("hunter2")), "");
        let rest = |path, body: &'static str| of_rest(path, "", &Doc::new(Encoding::Json, body));
        assert_eq!(rest("/api/v1/applications/sync/sync", "{}"), ("/api/v1/applications/*/sync".into(), "sync".into()));
        assert_eq!(rest("/api/v1/repositories", r#"{"repo":"a","password":"b"}"#).1, "a");
        assert_eq!(
            rest("/api/v1/account/password", r#"{"newPassword":"b"}"#),
            ("/api/v1/account/password".into(), String::new())
        );
    }
}
