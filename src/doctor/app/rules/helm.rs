//! Takes from Helm's and Kustomize's errors the parts that cannot hold a secret: files, lines and keys.

use crate::client::{Message, Source};

const DEMANDS: [&str; 5] = [" is required", " must be set", " is missing", " must be specified", " must be provided"];

/// What is wrong, and the fix.
pub fn cause(error: &Message, source: &Source<'_>) -> Option<(String, String)> {
    // Helm's command line comes first, and has every parameter's value in it.
    let reason = error.after("exit status ")?;
    let field = &source.field;
    if !error.has("helm template") {
        let file = reason.name_between("accumulating resources from '", "'").filter(|_| reason.has("no such file"))?;
        let fix = format!("Correct `resources` in the kustomization under {}.", source.folder());
        return Some((format!("Kustomize cannot find {file}"), fix));
    }
    let place = ["error at (", "template: ", "YAML parse error on "].into_iter().find_map(|opening| {
        let file = reason.name_between(opening, ":").filter(|file| file.contains("templates/"))?;
        let line = reason.name_between(&format!("{file}:"), ":").or(reason.name_between(&format!("{file}:"), ")"));
        Some(format!(" in {file}{}", line.map(|line| format!(":{line}")).unwrap_or_default()))
    });
    let place = place.unwrap_or_default();
    let set = |key| format!("Set {key} in {field}.helm or in the chart's values.");
    let demanded = DEMANDS.into_iter().find_map(|demand| key(reason.name_before(demand)?, source));
    // With no template named, the words are Helm's own, as in "Chart.yaml file is missing".
    let demanded = demanded.filter(|_| !place.is_empty());
    let dereferenced = reason.name_between("at <.Values.", ">").filter(|_| reason.has("nil pointer"));
    Some(if let Some(key) = demanded {
        (format!("Helm says that {key} is required{place}"), set(key))
    } else if let Some(key) = dereferenced {
        (format!("Helm reads {key}{place}, and the block above it is not set"), set(key))
    } else if let Some(function) = reason.name_between("function \"", "\" not defined") {
        (format!("Helm has no function {function}{place}"), "Correct that template.".to_owned())
    } else if reason.has("specifications of the schema") {
        let fix = format!("Correct the values in {field}.helm; --show-messages says which.");
        ("its values do not meet the chart's schema".to_owned(), fix)
    } else if reason.has("YAML parse error") {
        (format!("Helm renders broken YAML{place}"), "Correct that template's quotes and indentation.".to_owned())
    } else if place.is_empty() {
        return None;
    } else {
        (format!("Helm fails{place}"), "Add --show-messages to read the chart's reason.".to_owned())
    })
}

/// The word, if it is spelled as the path of a key is, and is not one of the source's values.
fn key<'a>(word: &'a str, source: &Source<'_>) -> Option<&'a str> {
    let word = word.trim_start_matches('.').trim_start_matches("Values.");
    let is_segment = |part: &str| {
        let count = |fits: fn(&char) -> bool| part.chars().filter(fits).count();
        part.starts_with(|c: char| c.is_ascii_lowercase())
            && part.len() <= 32
            && count(|c| !c.is_ascii_alphabetic() && *c != '_') <= 1
            && count(char::is_ascii_uppercase) <= 4
    };
    let helm = source.value["helm"].to_string();
    let is_value =
        ["\"value\":\"", "\":\"", ": ", ": \\\"", ": '"].iter().any(|it| helm.contains(&format!("{it}{word}")));
    let is_named = source.value["helm"]["parameters"].as_array().into_iter().flatten().any(|it| it["name"] == word);
    // A bare word such as "entry" or "value" says nothing.
    let is_prose = ["entry", "file", "value", "field", "it", "this", "one"].contains(&word);
    (word.split('.').all(is_segment) && !is_prose && (is_named || !is_value)).then_some(word)
}
