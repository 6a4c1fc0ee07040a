//! Spells the commands that a fix suggests, so that each reaches the very Argo CD that was examined.

/// The words that come before a command's own.
#[derive(Default)]
pub struct Commands {
    /// Such as `argotether exec --target prod --`.
    pub wrapper: Vec<String>,
    /// The flags that lead kubectl to Argo CD's cluster.
    pub cluster_flags: Vec<String>,
}

impl Commands {
    pub fn argocd(&self, arguments: &[&str]) -> String {
        quoted(self.wrapper.iter().map(String::as_str).chain(["argocd"]).chain(arguments.iter().copied()))
    }

    pub fn kubectl(&self, namespace: &str, arguments: &[&str]) -> String {
        let flags = self.cluster_flags.iter().map(String::as_str).chain(["-n", namespace]);
        quoted(["kubectl"].into_iter().chain(flags).chain(arguments.iter().copied()))
    }
}

fn quoted<'a>(words: impl Iterator<Item = &'a str>) -> String {
    // `shlex` would also quote `=`, which means nothing to a shell after the first word.
    let quote = |word: &'a str| {
        let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=".contains(c));
        if is_plain && !word.starts_with('=') { word.into() } else { shlex::try_quote(word).unwrap_or_default() }
    };
    format!("`{}`", words.map(quote).collect::<Vec<_>>().join(" "))
}
