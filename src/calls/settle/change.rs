//! Whether a create, update or delete happened, judged by the object before and after it.

use super::likeness;
use crate::{
    argo::{
        Code, Doc, Key, Status,
        keys::{self, ITEMS, METADATA, SPEC, app::PROJECT, meta, query},
        methods::{Change, Resource},
    },
    calls::call::{OBJECT, Question},
};

const UPSERT: Key = Key(2, "upsert");
const REPOSITORY_URL: Key = Key(1, "repo");
const REPOSITORY_TYPE: Key = Key(11, "type");
const REPOSITORY_NAME: Key = Key(12, "name");
const REPOSITORY_PROJECT: Key = Key(20, "project");
/// What a List shows of a repository besides its type. Its secrets it does not.
const REPOSITORY_TEXTS: [Key; 4] = [Key(2, "username"), REPOSITORY_NAME, Key(18, "proxy"), REPOSITORY_PROJECT];
const REPOSITORY_FLAGS: [Key; 3] = [Key(7, "insecure"), Key(8, "enableLfs"), Key(14, "enableOCI")];

#[derive(Clone, Debug)]
enum Seen {
    Present(Doc),
    /// Not in a List as new as this version. That alone may only mean that the caller cannot see it.
    Absent(u64),
}

pub struct Intent {
    resource: Resource,
    change: Change,
    name: String,
    /// The namespace, or for a repository its project.
    scope: String,
    wanted: Doc,
    is_upsert: bool,
    before: Option<Seen>,
    pub question: Question,
}

fn name_in(resource: Resource, change: Change, argument: &Doc) -> String {
    match (resource, change) {
        (_, Change::Delete | Change::UpdateSpec) => argument.text(query::NAME),
        (Resource::Repository, _) => argument.at(&[OBJECT]).text(REPOSITORY_URL),
        _ => argument.at(&[OBJECT, METADATA]).text(meta::NAME),
    }
}

fn is_leaving(object: &Doc) -> bool {
    object.at(&[METADATA]).time(meta::DELETED_AT).is_some()
}

pub fn how_to_check(resource: Resource, change: Change, argument: &Doc) -> String {
    let name = name_in(resource, change, argument);
    match resource {
        Resource::Application => format!("`argocd app get {name}`"),
        Resource::ApplicationSet => format!("`argocd appset get {name}`"),
        Resource::Project => format!("`argocd proj get {name}`"),
        Resource::Repository => "`argocd repo list`".to_owned(),
    }
}

impl Intent {
    pub fn new(resource: Resource, change: Change, argument: &Doc, home: &str) -> Option<Self> {
        let name = Some(name_in(resource, change, argument)).filter(|name| !name.is_empty())?;
        let is_dry_run =
            resource == Resource::ApplicationSet && change == Change::Create && argument.flag(Key(3, "dryRun"));
        let wanted = match change {
            Change::UpdateSpec => Doc::empty(argument.encoding).with(SPEC, &argument.get(SPEC)?),
            Change::Delete => Doc::empty(argument.encoding),
            _ => argument.get(OBJECT).filter(|_| !is_dry_run)?,
        };
        // The one default that the server fills in.
        let lacks_project = resource == Resource::Application && wanted.at(&[SPEC]).text(PROJECT).is_empty();
        let wanted =
            if lacks_project { wanted.with(SPEC, &wanted.at(&[SPEC]).with_text(PROJECT, "default")) } else { wanted };
        let scope = match (resource, change) {
            (Resource::Repository, Change::Delete) => argument.text(Key(3, "appProject")),
            (Resource::Repository, _) => wanted.text(REPOSITORY_PROJECT),
            (Resource::Application, Change::Delete | Change::UpdateSpec) => argument.text(Key(4, "appNamespace")),
            (Resource::ApplicationSet, Change::Delete) => argument.text(Key(2, "appsetNamespace")),
            _ => wanted.at(&[METADATA]).text(meta::NAMESPACE),
        };
        let scope = if scope.is_empty() && resource != Resource::Repository { home.to_owned() } else { scope };
        // Get answers "permission denied" for an application that is absent, so these three are read by List.
        let named = vec![(query::NAME, name.clone())];
        let (grpc, rest, arguments) = match resource {
            Resource::Application => ("/application.ApplicationService/List", "applications", named),
            Resource::ApplicationSet => ("/applicationset.ApplicationSetService/List", "applicationsets", Vec::new()),
            Resource::Repository => ("/repository.RepositoryService/ListRepositories", "repositories", Vec::new()),
            Resource::Project => ("/project.ProjectService/Get", "projects/{}", named),
        };
        let is_upsert = change == Change::Create && argument.flag(UPSERT);
        Some(Self {
            resource,
            change,
            name,
            scope,
            wanted,
            is_upsert,
            before: None,
            question: Question { grpc, rest, arguments },
        })
    }

    pub fn note_before(&mut self, answer: &Result<Doc, Status>) {
        self.before = self.see(answer).map(|seen| match seen {
            Seen::Present(object) => Seen::Present(object.detached()),
            absent @ Seen::Absent(_) => absent,
        });
    }

    fn see(&self, answer: &Result<Doc, Status>) -> Option<Seen> {
        let list = match (self.resource, answer) {
            (Resource::Project, Ok(project)) => return Some(Seen::Present(project.clone())),
            (Resource::Project, Err(status)) if status.code == Code::NotFound => return Some(Seen::Absent(u64::MAX)),
            (_, answer) => answer.as_ref().ok()?,
        };
        let is_it = |item: &Doc| {
            if self.resource == Resource::Repository {
                let any_project = self.scope.is_empty() && self.change == Change::Delete;
                return item.text(REPOSITORY_URL) == self.name
                    && (any_project || item.text(REPOSITORY_PROJECT) == self.scope);
            }
            let metadata = item.at(&[METADATA]);
            metadata.text(meta::NAME) == self.name && metadata.text(meta::NAMESPACE) == self.scope
        };
        Some(list.all(ITEMS).into_iter().find(is_it).map_or(Seen::Absent(keys::list_version(list)), Seen::Present))
    }

    /// The reply that the server would have given, if `answer` proves that the write happened.
    pub fn proof(&self, answer: &Result<Doc, Status>) -> Option<Doc> {
        let after = self.see(answer)?;
        let nothing = Doc::empty(self.wanted.encoding);
        match (self.change, &after) {
            (Change::Delete, _) => self.is_deleted(&after).then_some(nothing),
            (_, Seen::Absent(_)) => None,
            (_, Seen::Present(repository)) if self.resource == Resource::Repository => {
                let summary = [REPOSITORY_URL, REPOSITORY_TYPE, REPOSITORY_NAME]
                    .into_iter()
                    .filter(|key| !repository.text(*key).is_empty());
                self.is_repository_written(repository)
                    .then(|| summary.fold(nothing, |reply, key| reply.with_text(key, &repository.text(key))))
            }
            (Change::UpdateSpec, Seen::Present(object)) => self.is_written(object).then(|| object.at(&[SPEC])),
            (_, Seen::Present(object)) => self.is_written(object).then(|| object.clone()),
        }
    }

    /// Only something that the caller could see before can be seen to be gone.
    fn is_deleted(&self, after: &Seen) -> bool {
        let Some(Seen::Present(before)) = &self.before else { return false };
        let uid = |object: &Doc| object.at(&[METADATA]).text(meta::UID);
        match after {
            Seen::Absent(_) if self.resource == Resource::Repository => true,
            Seen::Present(_) if self.resource == Resource::Repository => false,
            Seen::Absent(version) => *version >= keys::version(before),
            Seen::Present(now) if keys::version(now) < keys::version(before) => false,
            Seen::Present(now) => uid(now) != uid(before) || (is_leaving(now) && !is_leaving(before)),
        }
    }

    /// The server drops and adds empty fields, so likeness has to ignore them; yet `automated: {}` is not nothing.
    /// An object that is merely alike therefore counts only if it became so across our write.
    fn is_written(&self, after: &Doc) -> bool {
        let is_exact = likeness::identical(&self.wanted.at(&[SPEC]), &after.at(&[SPEC]));
        let has_changed = match &self.before {
            None => false,
            Some(Seen::Absent(_)) => true,
            Some(Seen::Present(before)) => {
                let differs =
                    !self.is_as_wanted(before) || !likeness::identical(&before.at(&[SPEC]), &after.at(&[SPEC]));
                differs && keys::version(after) > keys::version(before)
            }
        };
        let is_old_one = is_leaving(after) && self.change == Change::Create;
        self.is_as_wanted(after) && !is_old_one && (has_changed || (is_exact && self.before.is_some()))
    }

    fn is_as_wanted(&self, object: &Doc) -> bool {
        let marks = |object: &Doc| {
            let metadata = object.at(&[METADATA]);
            let finalizers = metadata.texts(meta::FINALIZERS).into_iter().map(|name| (name, String::new())).collect();
            [metadata.entries(meta::LABELS), metadata.entries(meta::ANNOTATIONS), finalizers]
        };
        let before = match &self.before {
            Some(Seen::Present(before)) if !self.is_upsert => marks(before),
            _ => Default::default(),
        };
        // Each mark that was asked for is there, and each that the write removes is gone.
        let agrees = |((wanted, found), before): ((&Vec<_>, &Vec<_>), &Vec<_>)| {
            wanted.iter().all(|mark| found.contains(mark))
                && before.iter().all(|mark| wanted.contains(mark) || !found.contains(mark))
        };
        let marks_agree = self.change == Change::UpdateSpec
            || marks(&self.wanted).iter().zip(&marks(object)).zip(&before).all(agrees);
        marks_agree && likeness::alike(&self.wanted.at(&[SPEC]), &object.at(&[SPEC]))
    }

    /// Secrets are redacted, so a repository that already looked as wanted proves nothing.
    fn is_repository_written(&self, after: &Doc) -> bool {
        let visible = |repository: &Doc| {
            let kind = Some(repository.text(REPOSITORY_TYPE)).filter(|kind| !kind.is_empty()).unwrap_or("git".into());
            let mut texts = REPOSITORY_TEXTS.map(|key| repository.text(key));
            if after.flag(Key(13, "inheritedCreds")) {
                texts[0].clear();
            }
            (kind, texts, REPOSITORY_FLAGS.map(|key| repository.flag(key)))
        };
        let has_changed = match &self.before {
            Some(Seen::Absent(_)) => true,
            Some(Seen::Present(before)) => visible(before) != visible(after),
            None => false,
        };
        has_changed && visible(after) == visible(&self.wanted)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::argo::Encoding;

    fn doc(value: &Value) -> Doc {
        Doc::new(Encoding::Json, value.to_string())
    }

    fn application(version: u64, spec: &Value) -> Value {
        json!({ "metadata": { "name": "shop", "namespace": "argocd", "uid": "u", "resourceVersion": version.to_string() }, "spec": spec })
    }

    fn is_proved(
        resource: Resource,
        change: Change,
        argument: &Value,
        before: &[Value],
        (version, after): (u64, &[Value]),
    ) -> bool {
        let list = |version: u64, items| {
            Ok(doc(&json!({ "metadata": { "resourceVersion": version.to_string() }, "items": items })))
        };
        let mut intent = Intent::new(resource, change, &doc(argument), "argocd").unwrap();
        intent.note_before(&list(5, before));
        intent.proof(&list(version, after)).is_some()
    }

    #[test]
    fn an_update_that_only_adds_an_empty_block_is_proved_by_nothing_less() {
        let (manual, automated) =
            (json!({ "project": "p" }), json!({ "project": "p", "syncPolicy": { "automated": {} } }));
        let update = json!({ "object": application(0, &automated) });
        let proved = |after| {
            is_proved(Resource::Application, Change::Update, &update, &[application(5, &manual)], (9, &[after]))
        };
        assert!(!proved(application(9, &manual)));
        assert!(proved(application(9, &automated)));
    }

    #[test]
    fn a_create_is_proved_by_its_own_object_and_not_by_a_namesake() {
        let create = json!({ "object": application(0, &json!({ "project": "p", "source": { "directory": { "recurse": false } } })) });
        let proved = |after: &[Value]| is_proved(Resource::Application, Change::Create, &create, &[], (9, after));
        assert!(proved(&[application(9, &json!({ "project": "p" }))]));
        assert!(!proved(&[application(9, &json!({ "project": "other" }))]));
        assert!(!proved(&[]));
    }

    #[test]
    fn absence_proves_a_delete_only_of_what_was_visible_and_in_a_list_that_has_caught_up() {
        let (delete, shop) = (json!({ "name": "shop" }), [application(5, &json!({}))]);
        let proved = |before, after| is_proved(Resource::Application, Change::Delete, &delete, before, after);
        assert!(proved(&shop, (9, &[])));
        assert!(!proved(&[], (9, &[])));
        assert!(!proved(&shop, (4, &[])));
        assert!(!proved(&shop, (9, &shop)));
    }

    #[test]
    fn a_new_password_cannot_be_read_back() {
        let shown = [json!({ "repo": "r", "type": "git", "username": "ci" })];
        let write = json!({ "object": { "repo": "r", "username": "ci", "password": "new" } });
        assert!(!is_proved(Resource::Repository, Change::Update, &write, &shown, (0, &shown)));
        assert!(is_proved(Resource::Repository, Change::Create, &write, &[], (0, &shown)));
    }
}
