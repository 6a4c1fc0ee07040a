//! The parts of Argo CD's objects that our commands read.

mod application;
mod message;
mod metadata;
mod set;

pub use self::{
    application::{
        AppResource, Application, Deployment, Health, ResourceResult, Revisions, Source, Spec, without_login,
    },
    message::Message,
    metadata::{Condition, Metadata, ObjectId},
    set::ApplicationSet,
};
