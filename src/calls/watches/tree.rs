//! Resumes a watch of an application's resource tree. Each message is a whole tree, so the newest is all it takes.

use std::hash::{BuildHasher, RandomState};

use super::{
    ResumeState,
    catch_up::{CatchUp, ReadResult},
};
use crate::{
    argo::{Doc, Rpc},
    calls::{AppRef, Call, ReadRequest},
};

pub struct Tree {
    current: ReadRequest,
    is_stale: bool,
    /// A hash of the tree that the client has.
    shown: Option<u64>,
    hasher: RandomState,
}

impl Tree {
    pub fn new(rpc: Rpc, argument: &Doc) -> Self {
        let current = AppRef::in_argument(rpc, argument).resource_tree();
        Self { current, is_stale: false, shown: None, hasher: RandomState::new() }
    }
}

impl ResumeState for Tree {
    fn needed_fields(&self) -> Vec<String> {
        Vec::new()
    }

    fn reopen(&mut self, _: &mut Call) {
        self.is_stale = true;
    }

    fn filter(&mut self, tree: &Doc) -> Option<Vec<Doc>> {
        self.is_stale = false;
        self.shown = Some(self.hasher.hash_one(tree));
        None
    }

    fn needed_read(&mut self) -> Option<CatchUp> {
        self.is_stale.then(|| CatchUp::Read(self.current.clone()))
    }

    /// A tree that the stream delivered meanwhile may be newer than this one.
    fn catch_up(&mut self, result: &ReadResult, _: &str) -> Vec<Doc> {
        let ReadResult::Message(tree) = result else { return Vec::new() };
        let hash = Some(self.hasher.hash_one(tree));
        if !std::mem::take(&mut self.is_stale) || self.shown == hash {
            return Vec::new();
        }
        self.shown = hash;
        vec![tree.clone()]
    }
}
