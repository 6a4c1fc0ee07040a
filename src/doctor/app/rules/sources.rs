//! Rules about what an application's sources render.

use super::{Diagnosis, Subject, Topic, blocked::UNKNOWN_CAUSE, helm, listed};
use crate::client::{Message, Source};

const RENDERERS: [&str; 4] = ["helm", "kustomize", "directory", "plugin"];
/// A fragment of the error, what it means, and what to do. `SOURCE` stands for the source's field, and
/// `REFRESH` for the command that refreshes it.
const RENDER_ERRORS: [(&str, &str, &str); 8] = [
    ("unable to resolve", "its revision does not exist", "Correct SOURCE.targetRevision."),
    ("authentication required", "its repository wants a login", "Add credentials for it to Argo CD."),
    (
        "repository not found",
        "its repository is not found",
        "Correct SOURCE.repoURL, or add credentials for it to Argo CD.",
    ),
    ("failed to list refs", "its repository cannot be read", "Check SOURCE.repoURL, and its credentials in Argo CD."),
    (
        "code = Unavailable",
        "repo-server or a plugin did not answer at its last comparison",
        "See that they run, then run REFRESH.",
    ),
    (
        "kustomize build",
        "Kustomize fails",
        "Add --show-messages to read its reason, and correct the kustomization in SOURCE.path.",
    ),
    ("helm template", "Helm fails", "Add --show-messages to read its reason, and correct the chart or SOURCE.helm."),
    ("plugin", "its plugin fails", "Read the log of the plugin's container in argocd-repo-server."),
];

pub fn directory_mode_hides_renderer(subject: &Subject<'_>) -> Vec<Diagnosis> {
    let app = subject.app;
    let sources = app.sources();
    let found = if let Some(source) = sources.iter().find(|source| subject.facts.hidden_charts.contains(&source.field))
    {
        let field = &source.field;
        let folder = source.folder();
        let summary = format!(
            "The folder {folder} is a Helm chart, but the `directory` block makes Argo CD read it as plain files."
        );
        let fix = format!("Delete the whole block {field}.directory.");
        Some(subject.diagnosis(summary, fix).seen([format!("the repository has a chart at {folder}")]))
    } else {
        let stray = app.objects().find(|it| it.id.group == "kustomize.config.k8s.io" && it.id.kind == "Kustomization");
        let source = sources.iter().find(|source| source.has("directory")).or(sources.first());
        stray.zip(source).map(|(stray, source)| {
            let summary =
                "Argo CD reads the source as plain files, so it tries to apply a kustomization instead of building it.";
            let fix = kustomization_fix(source) + &subject.after_a_failed_sync();
            let seen = format!("its resources include {} of group kustomize.config.k8s.io", stray.id);
            subject.diagnosis(summary, fix).seen([seen])
        })
    };
    found.map(|found| found.explains(app, Topic::Source)).into_iter().collect()
}

fn kustomization_fix(source: &Source<'_>) -> String {
    let field = &source.field;
    let folder = source.folder();
    if !source.has("directory") {
        return format!("Rename the file in {folder} that has `kind: Kustomization` to kustomization.yaml.");
    }
    format!(
        "Delete the whole block {field}.directory, and list the subfolders under `resources` in {folder}/kustomization.yaml. \
         Or set {field}.directory.include so that it takes only the Application files."
    )
}

pub fn render_failed(subject: &Subject<'_>) -> Vec<Diagnosis> {
    let Some(error) = subject.app.render_error().filter(|_| subject.is_open(Topic::Source)) else { return Vec::new() };
    let hydrated = Source { field: "spec.sourceHydrator".into(), value: &serde_json::Value::Null };
    let source = subject.app.failing_source().unwrap_or(hydrated);
    let (cause, fix) = render_cause(error, &source).unwrap_or((UNKNOWN_CAUSE.0.into(), UNKNOWN_CAUSE.1.into()));
    let fix = fix.replace("REFRESH", &subject.refresh());
    let seen = format!("ComparisonError for {}, from {}", source.field, source.repository());
    let found = subject.diagnosis(format!("Its manifests cannot be rendered: {cause}."), fix);
    vec![found.seen([seen]).quoting([error]).explains(subject.app, Topic::Source)]
}

fn render_cause(error: &Message, source: &Source<'_>) -> Option<(String, String)> {
    let field = &source.field;
    let folder = source.folder();
    Some(if error.has("app path does not exist") {
        (format!("the repository has no folder {folder}"), format!("Correct {field}.path."))
    } else if error.has("multiple application sources defined") {
        let blocks = listed(RENDERERS.iter().filter(|block| source.has(block)));
        (format!("its source has both {blocks}"), format!("Keep only one of those blocks in {field}."))
    } else if error.has("Failed to unmarshal") {
        let file = error.name_between("Failed to unmarshal \"", "\"").unwrap_or("a file");
        let mut fix = format!("Repair {file} under {folder}, or name it in {field}.directory.exclude.");
        if source.has("directory") {
            fix += " If the folder is a Helm chart, delete the whole `directory` block instead.";
        }
        (format!("{file} is not a valid manifest"), fix)
    } else if error.has("Error: open ") && error.has("no such file") {
        let entries =
            source.value["helm"]["valueFiles"].as_array().into_iter().flatten().filter_map(|entry| entry.as_str());
        let is_meant =
            |entry: &&str| error.has(&format!("/{}: no such file", entry.rsplit('/').next().unwrap_or(entry)));
        let file = entries.filter(|entry| !entry.contains(':')).find(is_meant).unwrap_or("that it names");
        let fix = format!(
            "Correct {field}.helm.valueFiles. Its entries are relative to the chart's folder ({folder}), so a file beside that folder is ../NAME."
        );
        (format!("the values file {file} does not exist"), fix)
    } else if error.has("URL scheme") && error.has("is not allowed") {
        let scheme = error.name_between("URL scheme '", "'").unwrap_or("its scheme");
        let fix = format!(
            "Add {scheme} to helm.valuesFileSchemes in the ConfigMap argocd-cm, or give {field}.helm.valueFiles a plain path."
        );
        (format!("values files may not use the scheme {scheme}"), fix)
    } else if let Some(found) = helm::cause(error, source) {
        found
    } else {
        let (_, cause, fix) = RENDER_ERRORS.iter().find(|(fragment, ..)| error.has(fragment))?;
        ((*cause).to_owned(), fix.replace("SOURCE", field))
    })
}

pub fn renders_nothing(subject: &Subject<'_>) -> Vec<Diagnosis> {
    let is_empty = subject.app.looks_empty() && subject.facts.rendered.as_ref().is_some_and(Vec::is_empty);
    let sources = subject.app.sources();
    let source = sources.iter().find(|source| source.text("ref").is_empty()).or(sources.first());
    let Some(source) = source.filter(|_| is_empty && subject.is_open(Topic::Source)) else { return Vec::new() };
    let field = &source.field;
    let folder = source.folder();
    let fix = match ["include", "exclude"].into_iter().find(|key| source.value["directory"][key].is_string()) {
        Some(key) => format!(
            "Correct {field}.directory.{key}, which leaves no file. It is matched against the path below {folder}."
        ),
        None if source.has("helm") || !source.text("chart").is_empty() => {
            format!("Set the values in {field}.helm that turn the chart's templates on.")
        }
        None if source.recurses() => format!("Correct {field}.path, as no manifest lies under {folder}."),
        None => format!(
            "If its subfolders hold kustomizations, list them in {folder}/kustomization.yaml. If they hold plain files, add \
             `directory: {{recurse: true}}` to {field}."
        ),
    };
    let fix = fix + " If it is meant to be empty, set spec.syncPolicy.automated.allowEmpty.";
    let seen = match subject.app.status.resources.len() {
        0 => "it is Synced with no resources".to_owned(),
        count => format!("its automated sync refuses to prune all of its resources ({count})"),
    };
    let found = subject.diagnosis(format!("The folder {folder} renders no manifest at all."), fix);
    vec![found.seen(["Argo CD's render of it is empty".into(), seen]).explains(subject.app, Topic::Source)]
}
