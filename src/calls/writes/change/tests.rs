use serde_json::{Value, json};

use super::*;
use crate::argo::Encoding;

fn doc(value: &Value) -> Doc {
    Doc::new(Encoding::Json, value.to_string())
}

fn object(version: u64, spec: &Value) -> Value {
    json!({ "metadata": { "name": "shop", "namespace": "argocd", "uid": "u", "resourceVersion": version.to_string() }, "spec": spec })
}

fn list(version: u64, items: &[Value]) -> Doc {
    doc(&json!({ "metadata": { "resourceVersion": version.to_string() }, "items": items }))
}

fn intent(resource: Resource, change: Change, argument: &Value, before: &[Value]) -> Intent {
    Intent::new(resource, change, &doc(argument), "argocd").unwrap().with_before(&Ok(list(5, before))).unwrap()
}

fn proves(change: Change, argument: &Value, before: &[Value], after: &Value) -> bool {
    intent(Resource::Application, change, argument, before).proof(&Ok(doc(after))).is_some()
}

#[test]
fn a_setting_that_is_empty_is_proved_by_nothing_less() {
    let plain = json!({ "project": "p" });
    for spec in [
        json!({ "project": "p", "syncPolicy": { "automated": {} } }),
        json!({ "project": "p", "revisionHistoryLimit": 0 }),
    ] {
        let update = json!({ "object": object(0, &spec) });
        assert!(!proves(Change::Update, &update, &[object(5, &json!({ "project": "q" }))], &object(9, &plain)));
        assert!(proves(Change::Update, &update, &[object(5, &plain)], &object(9, &spec)));
    }
}

#[test]
fn a_create_is_proved_by_its_own_object_and_not_by_a_namesake() {
    let create =
        json!({ "object": object(0, &json!({ "project": "p", "source": { "directory": { "recurse": false } } })) });
    let (ours, other) = (object(9, &json!({ "project": "p" })), object(5, &json!({ "project": "other" })));
    assert!(proves(Change::Create, &create, &[], &ours));
    assert!(!proves(Change::Create, &create, &[], &other));
    assert!(!proves(Change::Create, &create, &[other], &ours), "it would have been refused");
}

#[test]
fn an_object_that_was_as_wanted_already_proves_nothing() {
    let spec = json!({ "project": "p" });
    for change in [Change::Create, Change::Update] {
        let write = json!({ "object": object(0, &spec), "upsert": true });
        assert!(!proves(change, &write, &[object(5, &spec)], &object(9, &spec)));
    }
}

#[test]
fn an_upsert_replaces_finalizers_and_merges_labels() {
    let marked = |version, finalizers: &[&str]| {
        let mut marked = object(version, &json!({ "project": "p" }));
        (marked["metadata"]["finalizers"], marked["metadata"]["labels"]) =
            (json!(finalizers), json!({ "kept": "yes" }));
        marked
    };
    let upsert = json!({ "object": object(0, &json!({ "project": "p" })), "upsert": true });
    assert!(!proves(Change::Create, &upsert, &[marked(5, &["guard"])], &marked(9, &["guard"])));
    assert!(proves(Change::Create, &upsert, &[marked(5, &["guard"])], &marked(9, &[])));
}

#[test]
fn absence_proves_a_delete_only_of_what_was_visible_and_if_it_is_no_lag_or_refusal() {
    let (delete, shop) = (json!({ "name": "shop" }), [object(5, &json!({}))]);
    let set = |before, after| intent(Resource::ApplicationSet, Change::Delete, &delete, before).proof(&Ok(after));
    assert!(set(&shop, list(9, &[])).is_some());
    assert!(
        set(&[], list(9, &[])).is_none() && set(&shop, list(4, &[])).is_none() && set(&shop, list(9, &shop)).is_none()
    );

    let application = intent(Resource::Application, Change::Delete, &delete, &shop);
    let refused = |code| application.proof(&Err(Status::new(code, "")));
    assert!(refused(Code::NotFound).is_some() && refused(Code::PermissionDenied).is_none());
}

#[test]
fn a_repository_is_proved_by_what_a_list_shows_of_it() {
    let shown = [json!({ "repo": "r", "type": "git" })];
    let write = json!({ "object": { "repo": "r", "username": "ci", "password": "new" } });
    let proved = |change, before| intent(Resource::Repository, change, &write, before).proof(&Ok(list(0, &shown)));
    assert!(proved(Change::Update, &shown).is_none());
    assert!(proved(Change::Create, &[]).is_some());
}

#[test]
fn a_repositorys_proxy_is_field_19() {
    let empty = Doc::empty(Encoding::Protobuf);
    let repository = |proxy| empty.with_text(Key(1, ""), "r").with_text(Key(19, ""), proxy);
    let listed = |proxy| Ok(empty.with(ITEMS, &repository(proxy)));
    let update = Intent::new(Resource::Repository, Change::Update, &empty.with(OBJECT, &repository("new")), "");
    let update = update.unwrap().with_before(&listed("old")).unwrap();
    assert!(update.proof(&listed("new")).is_some() && update.proof(&listed("other")).is_none());
}
