//! The messages of a watch of applications or application sets.

use super::{
    Doc, Key,
    keys::{METADATA, meta},
};

pub const TYPE: Key = Key(1, "type");
pub const APPLICATION: Key = Key(2, "application");
pub const APPLICATION_SET: Key = Key(2, "applicationSet");
pub const ADDED: &str = "ADDED";
pub const MODIFIED: &str = "MODIFIED";
pub const DELETED: &str = "DELETED";

/// Namespace and name.
pub type ObjectName = (String, String);

pub fn name_of(metadata: &Doc) -> ObjectName {
    (metadata.text(meta::NAMESPACE), metadata.text(meta::NAME))
}

pub fn is_deletion(event: &Doc) -> bool {
    event.text(TYPE) == DELETED
}

/// Which object an event is about.
pub fn subject(event: &Doc) -> Option<ObjectName> {
    let object = event.get(APPLICATION).or_else(|| event.get(APPLICATION_SET))?;
    Some(name_of(&object.at(&[METADATA])))
}
