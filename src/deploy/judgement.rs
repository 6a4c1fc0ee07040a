//! What is made of one member of the family at one moment, and what is to be done about it.

use std::time::Duration;

use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum MemberState {
    Live,
    Waiting,
    /// Its parent has not applied it yet, so nothing about it counts.
    #[default]
    Blocked,
    Failed,
    Unchecked,
    Superseded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextCall {
    /// At once.
    Refresh,
    /// When the last refresh is a little while ago.
    RefreshAgain,
    CompareHooks,
    Sync,
}

/// How much of the wanted revision a parent has applied, which decides whether its children may be judged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Applied {
    #[default]
    Nothing,
    /// A sync is running, which may be waiting for a child.
    Partly,
    All,
}

#[derive(Clone, Debug, Default)]
pub struct Judgement {
    pub state: MemberState,
    /// Words that follow the member's name.
    pub detail: String,
    pub action: Option<NextCall>,
    pub applied: Applied,
    /// It counts as waiting until it has been judged so for this long.
    pub grace: Duration,
    /// Its sources have been resolved, and it waits only for the wanted revisions to be chosen.
    pub is_refreshed: bool,
}

impl MemberState {
    pub fn because(self, detail: impl Into<String>) -> Judgement {
        Judgement { state: self, detail: detail.into(), ..Judgement::default() }
    }
}

impl Judgement {
    pub fn then(self, action: NextCall) -> Self {
        Self { action: Some(action), ..self }
    }

    pub fn having(self, applied: Applied) -> Self {
        Self { applied, ..self }
    }

    pub fn after(self, grace: Duration) -> Self {
        Self { grace, action: self.action.or(Some(NextCall::RefreshAgain)), ..self }
    }
}
