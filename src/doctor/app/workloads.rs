//! Finds the objects of a parent that look meant for a child.

use crate::client::{Application, Estate, ObjectId};

/// A parent's ordinary objects that look meant for a child, each with the child that has one like it, if any does.
pub fn suspect_workloads<'a>(
    estate: &'a Estate,
    parent: &'a Application,
) -> Vec<(&'a ObjectId, Option<&'a Application>)> {
    let children = estate.children(parent).filter(|id| **id != parent.id()).filter_map(|id| estate.get(id));
    let children: Vec<_> = children.collect();
    let are_all_remote =
        !children.is_empty() && children.iter().all(|child| estate.cluster(child) != estate.cluster(parent));
    let nested: Vec<_> = children.into_iter().filter(|child| lies_under(child, parent)).collect();
    let ordinary = parent.objects().map(|object| &object.id).filter(|id| id.kind != "Namespace" && !is_argocds(id));
    let suspect = |id: &'a ObjectId| {
        let has_twin = |child: &&Application| {
            child.objects().any(|object| (&object.id.kind, &object.id.name) == (&id.kind, &id.name))
        };
        let twin = nested.iter().copied().find(has_twin);
        (twin.is_some() || are_all_remote).then_some((id, twin))
    };
    ordinary.filter_map(suspect).collect()
}

fn is_argocds(id: &ObjectId) -> bool {
    id.group == "argoproj.io" && ["Application", "ApplicationSet", "AppProject"].contains(&id.kind.as_str())
}

/// Whether the parent's recursion reaches the child's own files.
fn lies_under(child: &Application, parent: &Application) -> bool {
    let repository = |url: &str| url.trim_end_matches('/').trim_end_matches(".git").to_lowercase();
    parent.sources().iter().filter(|outer| outer.recurses()).any(|outer| {
        child.sources().iter().any(|inner| {
            let is_inside =
                outer.folder() == "." || format!("{}/", inner.folder()).starts_with(&format!("{}/", outer.folder()));
            is_inside && repository(inner.text("repoURL")) == repository(outer.text("repoURL"))
        })
    })
}
