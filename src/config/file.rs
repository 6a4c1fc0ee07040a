//! The TOML file, and the layering of flags over it.

use std::path::Path;

use config::Config;
use serde::Deserialize;
use serde_json::{Map, Value};
use toml::de::{DeTable, ValueDeserializer};

use super::{Options, Settings};
use crate::base::{Fault, files, text};

/// Keys whose values are paths, which start at the file's own folder.
const PATH_KEYS: [&str; 6] = ["kubeconfig", "token-file", "password-file", "local-token-file", "tls-cert", "tls-key"];

type Layer = Map<String, Value>;

/// `flags` already has the variables in it.
pub fn load(file: Option<&Path>, flags: &Options) -> Result<Settings, Fault> {
    let from_file = file.map(read).transpose()?.unwrap_or_default();
    Settings::new("default", merge(&[from_file, layer(flags)])?)
}

/// Every key, with null for those that are not set.
fn all_keys(options: &Options) -> Layer {
    match serde_json::to_value(options) {
        Ok(Value::Object(keys)) => keys,
        _ => Layer::new(),
    }
}

fn layer(options: &Options) -> Layer {
    all_keys(options).into_iter().filter(|(_, value)| !value.is_null()).collect()
}

/// Later layers win.
fn merge(layers: &[Layer]) -> Result<Options, Fault> {
    let builder =
        layers.iter().try_fold(Config::builder(), |builder, layer| Ok(builder.add_source(Config::try_from(layer)?)));
    builder
        .and_then(|builder| builder.build()?.try_deserialize())
        .map_err(|error: config::ConfigError| Fault::config(error, "correct that setting"))
}

fn read(path: &Path) -> Result<Layer, Fault> {
    let path = &files::absolute(path);
    let text = files::read_text(path)
        .map_err(|error| Fault::config(format!("cannot read {}: {error}", path.display()), "check --config"))?;
    let source = Source { path, text: &text };
    let table = DeTable::parse(&text).map_err(|error| {
        source.fault(error.span().unwrap_or_default().start, error.message(), "correct the TOML there")
    })?;
    source.layer(table.get_ref())
}

struct Source<'a> {
    path: &'a Path,
    text: &'a str,
}

impl Source<'_> {
    fn fault(&self, offset: usize, problem: impl std::fmt::Display, remedy: impl std::fmt::Display) -> Fault {
        let line = 1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        Fault::config(format!("{}, line {line}: {problem}", self.path.display()), remedy)
    }

    /// Each key is checked on its own, so that an error can name its line.
    fn layer(&self, table: &DeTable<'_>) -> Result<Layer, Fault> {
        let known = all_keys(&Options::default());
        let mut layer = Layer::new();
        for (written, value) in table {
            let fault = |problem: String, remedy: String| self.fault(written.span().start, problem, remedy);
            let key = written.get_ref().to_lowercase().replace('_', "-");
            if !known.contains_key(&key) {
                let nearest = text::nearest(&key, known.keys().map(String::as_str), 1).concat();
                return Err(fault(format!("unknown key `{written}`"), format!("did you mean `{nearest}`?")));
            }
            let wrong = |problem: String| {
                fault(format!("`{written}`: {problem}"), format!("see --{key} in `argotether run --help`"))
            };
            let value = Value::deserialize(ValueDeserializer::from(value.clone()))
                .map_err(|error| wrong(error.message().to_owned()))?;
            let value = self.as_meant(&key, value);
            Options::deserialize(Value::Object(Layer::from_iter([(key.clone(), value.clone())])))
                .map_err(|error| wrong(error.to_string()))?;
            if layer.insert(key.clone(), value).is_some() {
                return Err(fault(format!("`{key}` is set twice"), "remove one".into()));
            }
        }
        Ok(layer)
    }

    fn as_meant(&self, key: &str, value: Value) -> Value {
        match value {
            Value::String(path)
                if PATH_KEYS.contains(&key) || (key == "argocd-bin" && path.contains(std::path::is_separator)) =>
            {
                files::resolve(path.as_ref(), self.path.parent().unwrap_or(Path::new(""))).to_string_lossy().into()
            }
            Value::String(host) if key == "allow-host" => vec![host].into(),
            Value::Number(number) if key != "queue-limit" => number.to_string().into(),
            value => value,
        }
    }
}
