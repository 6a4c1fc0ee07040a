//! Resumes a watch of an application's resource tree. Each message is a whole tree, so the newest is all it takes.

use super::Memory;
use crate::{
    argo::{Doc, keys::query},
    calls::{Call, call::Question},
};

pub struct Tree {
    current: Question,
    is_stale: bool,
}

impl Tree {
    pub fn new(argument: &Doc) -> Self {
        let arguments = [query::NAME, query::NAMESPACE, query::PROJECT].map(|key| (key, argument.text(key))).into();
        let current = Question {
            grpc: "/application.ApplicationService/ResourceTree",
            rest: "applications/{}/resource-tree",
            arguments,
        };
        Self { current, is_stale: false }
    }
}

impl Memory for Tree {
    fn needed_fields(&self) -> Vec<String> {
        Vec::new()
    }

    fn reopen(&mut self, _: &mut Call) {
        self.is_stale = true;
    }

    fn filter(&mut self, _: &Doc, _: &str) -> Option<Vec<Doc>> {
        self.is_stale = false;
        None
    }

    fn question(&mut self) -> Option<Question> {
        self.is_stale.then(|| self.current.clone())
    }

    /// A tree that the stream delivered meanwhile may be newer than this one.
    fn absorb(&mut self, tree: &Doc, _: &str) -> Vec<Doc> {
        if std::mem::take(&mut self.is_stale) { vec![tree.clone()] } else { Vec::new() }
    }
}
