//! Which call does what. Anything that is not listed here is taken for a write and never repeated.

use http::Method;
use percent_encoding::percent_decode_str;

use self::{
    Change::{Create, Delete, Update, UpdateSpec},
    Resource::{Application, ApplicationSet, Project, Repository},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Rpc {
    /// One request and one reply, with no effect beyond a refresh.
    Read,
    GetApplication,
    /// A read of which either body may be endless or huge: the UI's files, downloads, reflection.
    OpenRead,
    Stream(Stream),
    Sync,
    Rollback,
    /// A write whose outcome can be read back.
    Change(Resource, Change),
    PatchApplication,
    Write,
    /// Nothing is known, not even that it ends.
    #[default]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stream {
    Applications,
    ApplicationSets,
    ResourceTree,
    Logs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Application,
    ApplicationSet,
    Project,
    Repository,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Change {
    Create,
    Update,
    UpdateSpec,
    Delete,
}

impl Rpc {
    pub fn starts_operation(self) -> bool {
        matches!(self, Self::Sync | Self::Rollback)
    }

    pub fn is_safe_to_repeat(self) -> bool {
        matches!(self, Self::Read | Self::GetApplication | Self::OpenRead | Self::Stream(_))
    }
}

/// Classifies `/package.Service/Method`.
pub fn of_grpc(path: &str) -> Rpc {
    let Some((service, method)) = path.trim_start_matches('/').split_once('/') else { return Rpc::Unknown };
    let (reads, special): (&str, &[(&str, Rpc)]) = match service {
        "application.ApplicationService" => (
            "List ListResourceEvents GetApplicationSyncWindows RevisionMetadata RevisionChartDetails GetOCIMetadata \
             GetManifests GetManifestsWithFiles ManagedResources ServerSideDiff ResourceTree GetResource \
             ListResourceActions ListLinks ListResourceLinks",
            &[
                ("Get", Rpc::GetApplication),
                ("Watch", Rpc::Stream(Stream::Applications)),
                ("WatchResourceTree", Rpc::Stream(Stream::ResourceTree)),
                ("PodLogs", Rpc::Stream(Stream::Logs)),
                ("Sync", Rpc::Sync),
                ("Rollback", Rpc::Rollback),
                ("Create", Rpc::Change(Application, Create)),
                ("Update", Rpc::Change(Application, Update)),
                ("UpdateSpec", Rpc::Change(Application, UpdateSpec)),
                ("Delete", Rpc::Change(Application, Delete)),
                ("Patch", Rpc::PatchApplication),
            ],
        ),
        "applicationset.ApplicationSetService" => (
            "Get Generate List ResourceTree ListResourceEvents",
            &[
                ("Watch", Rpc::Stream(Stream::ApplicationSets)),
                ("Create", Rpc::Change(ApplicationSet, Create)),
                ("Delete", Rpc::Change(ApplicationSet, Delete)),
            ],
        ),
        "project.ProjectService" => (
            "List Get GetDetailedProject GetGlobalProjects ListEvents GetSyncWindowsState ListLinks",
            &[
                ("Create", Rpc::Change(Project, Create)),
                ("Update", Rpc::Change(Project, Update)),
                ("Delete", Rpc::Change(Project, Delete)),
            ],
        ),
        "repository.RepositoryService" => (
            "List Get GetWrite ListRepositories ListWriteRepositories ListRefs ListOCITags ListApps GetAppDetails \
             GetHelmCharts ValidateAccess ValidateWriteAccess",
            &[
                ("Create", Rpc::Change(Repository, Create)),
                ("CreateRepository", Rpc::Change(Repository, Create)),
                ("Update", Rpc::Change(Repository, Update)),
                ("UpdateRepository", Rpc::Change(Repository, Update)),
                ("Delete", Rpc::Change(Repository, Delete)),
                ("DeleteRepository", Rpc::Change(Repository, Delete)),
            ],
        ),
        "account.AccountService" => ("CanI ListAccounts GetAccount", &[]),
        "certificate.CertificateService" => ("ListCertificates", &[]),
        "cluster.ClusterService" | "gpgkey.GPGKeyService" => ("List Get", &[]),
        "cluster.SettingsService" => ("Get GetPlugins", &[]),
        "notification.NotificationService" => ("ListTriggers ListServices ListTemplates", &[]),
        "repocreds.RepoCredsService" => ("ListRepositoryCredentials ListWriteRepositoryCredentials", &[]),
        "session.SessionService" => ("GetUserInfo Delete", &[]),
        "version.VersionService" => ("Version", &[]),
        "grpc.health.v1.Health"
        | "grpc.reflection.v1.ServerReflection"
        | "grpc.reflection.v1alpha.ServerReflection" => {
            return Rpc::OpenRead;
        }
        _ => return Rpc::Unknown,
    };
    // A later Argo CD may add streams, so a new method is not waited for as if it had one reply.
    let verbs = ["Create", "Update", "Delete", "Patch", "Run", "Terminate", "Rotate", "Invalidate"];
    match special.iter().find(|(name, _)| *name == method) {
        Some((_, rpc)) => *rpc,
        None if reads.split_ascii_whitespace().any(|name| name == method) => Rpc::Read,
        None if verbs.iter().any(|verb| method.starts_with(verb)) => Rpc::Write,
        None => Rpc::Unknown,
    }
}

/// Classifies a REST call by its path without any root path. Also returns the name in the path, if we need it.
pub fn of_rest(method: &Method, path: &str) -> (Rpc, Option<String>) {
    let is_read = matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS);
    let Some(rest) = path.strip_prefix("/api/v1/") else {
        let rpc = match path {
            "/api/version" if is_read => Rpc::Read,
            // A login's code can be redeemed only once.
            _ if !is_read || path.starts_with("/auth/") || path.starts_with("/api/dex") => Rpc::Unknown,
            _ => Rpc::OpenRead,
        };
        return (rpc, None);
    };
    let segments: Vec<_> = rest.split('/').collect();
    let (rpc, name) = match (method.as_str(), segments.as_slice()) {
        ("GET", ["stream", "applications"]) => (Rpc::Stream(Stream::Applications), None),
        ("GET", ["stream", "applicationsets"]) => (Rpc::Stream(Stream::ApplicationSets), None),
        ("GET", ["stream", "applications", name, "resource-tree"]) => (Rpc::Stream(Stream::ResourceTree), Some(name)),
        ("GET", ["stream", ..]) => (Rpc::OpenRead, None),
        ("GET", ["applications", name, "logs"] | ["applications", name, "pods", _, "logs"]) => {
            (Rpc::Stream(Stream::Logs), Some(name))
        }
        ("GET", ["applications", name]) => (Rpc::GetApplication, Some(name)),
        ("POST", ["applications", name, "sync"]) => (Rpc::Sync, Some(name)),
        ("POST", ["applications", name, "rollback"]) => (Rpc::Rollback, Some(name)),
        ("PATCH", ["applications", name]) => (Rpc::PatchApplication, Some(name)),
        ("PUT", ["applications", name, "spec"]) => (Rpc::Change(Application, UpdateSpec), Some(name)),
        ("POST", ["applications", "manifestsWithFiles"] | ["applicationsets", "generate"])
        | ("POST", ["repositories", _, "appdetails"])
        | ("POST", ["repositories" | "write-repositories", _, "validate"])
        | ("DELETE", ["session"]) => (Rpc::Read, None),
        _ if is_read => (Rpc::Read, None),
        ("POST", [kind]) => (change(kind, Create), None),
        ("PUT", [kind, name]) => (change(kind, Update), Some(name)),
        ("DELETE", [kind, name]) => (change(kind, Delete), Some(name)),
        _ => (Rpc::Write, None),
    };
    (rpc, name.map(|name| percent_decode_str(name).decode_utf8_lossy().into_owned()))
}

/// For the path of a read, in any protocol. Application sets count too.
pub fn lists_applications(path: &str) -> bool {
    matches!(path, "/application.ApplicationService/List" | "/applicationset.ApplicationSetService/List")
        || matches!(path, "/api/v1/applications" | "/api/v1/applicationsets")
}

/// For the path of a read, in any protocol.
pub fn reads_manifests(path: &str) -> bool {
    let last = path.rsplit('/').next().unwrap_or_default();
    matches!(last, "GetManifests" | "GetManifestsWithFiles" | "ManagedResources" | "ServerSideDiff")
        || matches!(last, "manifests" | "manifestsWithFiles" | "managed-resources" | "server-side-diff")
}

fn change(collection: &str, change: Change) -> Rpc {
    match collection {
        "applications" => Rpc::Change(Application, change),
        "applicationsets" => Rpc::Change(ApplicationSet, change),
        "projects" => Rpc::Change(Project, change),
        "repositories" => Rpc::Change(Repository, change),
        _ => Rpc::Write,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grpc_and_rest_agree_on_what_may_be_repeated() {
        for (grpc, verb, rest, expected) in [
            ("application.ApplicationService/List", "GET", "applications", Rpc::Read),
            ("application.ApplicationService/Sync", "POST", "applications/a/sync", Rpc::Sync),
            ("application.ApplicationService/Patch", "PATCH", "applications/a", Rpc::PatchApplication),
            ("application.ApplicationService/TerminateOperation", "DELETE", "applications/a/operation", Rpc::Write),
            ("application.ApplicationService/PodLogs", "GET", "applications/a/pods/p/logs", Rpc::Stream(Stream::Logs)),
            ("applicationset.ApplicationSetService/Generate", "POST", "applicationsets/generate", Rpc::Read),
            ("project.ProjectService/CreateToken", "POST", "projects/p/roles/r/token", Rpc::Write),
            (
                "repository.RepositoryService/DeleteRepository",
                "DELETE",
                "repositories/a%2Fb",
                Rpc::Change(Repository, Delete),
            ),
            ("repository.RepositoryService/ValidateAccess", "POST", "repositories/r/validate", Rpc::Read),
            ("session.SessionService/Create", "POST", "session", Rpc::Write),
        ] {
            assert_eq!(of_grpc(&format!("/{grpc}")), expected, "{grpc}");
            assert_eq!(of_rest(&verb.parse().unwrap(), &format!("/api/v1/{rest}")).0, expected, "{rest}");
        }
    }

    #[test]
    fn what_is_not_listed_is_never_repeated() {
        assert!(!of_grpc("/application.ApplicationService/GetSomethingNew").is_safe_to_repeat());
        assert!(!of_grpc("/other.Service/Get").is_safe_to_repeat());
        assert!(!of_rest(&Method::GET, "/auth/callback").0.is_safe_to_repeat());
        assert!(!of_rest(&Method::POST, "/api/webhook").0.is_safe_to_repeat());
    }
}
