//! The REST API's `fields` parameter, applied on our side to messages that we fetched with more fields or made.

use serde_json::Value;

use super::{Doc, Encoding};

pub struct Selection {
    paths: Vec<String>,
    excludes: bool,
}

impl Selection {
    pub fn parse(parameter: &str) -> Option<Self> {
        let paths = parameter.strip_prefix('-').unwrap_or(parameter).split(',').map(str::to_owned).collect();
        (!parameter.is_empty()).then_some(Self { paths, excludes: parameter.starts_with('-') })
    }

    /// The parameter to send so that `needed` arrives too. Empty means everything.
    pub fn widened(&self, needed: &[String]) -> String {
        if self.excludes { String::new() } else { [&self.paths, needed].concat().join(",") }
    }

    /// Gives the bytes that argocd-server would: keys sorted, and HTML's characters escaped.
    pub fn apply(&self, line: &Doc) -> Doc {
        let mut value = serde_json::from_slice(&line.bytes).unwrap_or(Value::Null);
        self.prune(&mut value, "");
        value.sort_all_objects();
        let text = value.to_string().replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026");
        Doc::new(Encoding::Json, text)
    }

    fn prune(&self, value: &mut Value, parent: &str) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.prune(item, parent)),
            Value::Object(members) => members.retain(|name, member| {
                let path = format!("{parent}{name}");
                if self.paths.contains(&path) {
                    return !self.excludes;
                }
                self.prune(member, &format!("{path}."));
                self.excludes || self.paths.iter().any(|wanted| wanted.starts_with(&path))
            }),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_kept_or_excluded_through_lists() {
        let line = Doc::new(Encoding::Json, r#"{"z":{"b":[{"c":"<","d":2}],"a":1},"y":3}"#);
        let applied = |fields| Selection::parse(fields).unwrap().apply(&line).bytes;
        assert_eq!(applied("z.b.c,y"), r#"{"y":3,"z":{"b":[{"c":"\u003c"}]}}"#);
        assert_eq!(applied("-z.b,y"), r#"{"z":{"a":1}}"#);
    }
}
