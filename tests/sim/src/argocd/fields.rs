//! The REST API's `fields` parameter.

use http::{Response, Uri};
use http_body_util::BodyExt;
use serde_json::Value;

use crate::{Body, boxed, parameter};

/// A List offers only some fields, and neither a UID nor a version (`appFields` in
/// `pkg/apiclient/application/forwarder_overwrite.go`).
const NOT_LISTED: [&str; 2] = ["items.metadata.uid", "items.metadata.resourceVersion"];

pub fn as_asked(uri: &Uri, response: Response<Body>) -> Response<Body> {
    let wanted = parameter(uri, "fields");
    if wanted.is_empty() || response.status() != 200 {
        return response;
    }
    let paths: Vec<_> = wanted.split(',').filter(|path| !NOT_LISTED.contains(path)).map(str::to_owned).collect();
    let select = move |bytes: bytes::Bytes| {
        let text = std::str::from_utf8(&bytes).unwrap();
        let json = text.trim_start_matches("data: ").trim_end();
        let mut value = serde_json::from_str(json).unwrap();
        prune(&mut value, "", &paths);
        bytes::Bytes::from(text.replace(json, &value.to_string()))
    };
    response.map(|body| boxed(body.map_frame(move |frame| frame.map_data(&select))))
}

fn prune(value: &mut Value, parent: &str, paths: &[String]) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| prune(item, parent, paths)),
        Value::Object(members) => members.retain(|name, member| {
            let (path, below) = (format!("{parent}{name}"), format!("{parent}{name}."));
            let is_on_the_way = paths.iter().any(|wanted| wanted.starts_with(&below));
            if is_on_the_way && !paths.contains(&path) {
                prune(member, &below, paths);
            }
            is_on_the_way || paths.contains(&path)
        }),
        _ => {}
    }
}
