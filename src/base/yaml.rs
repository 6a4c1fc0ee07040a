//! YAML as Go's tools read it (`sigs.k8s.io/yaml`), which is how kubeconfigs and the CLI's config are meant.

use serde::de::DeserializeOwned;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

/// Counted after aliases are expanded. A kubeconfig has about 60 for each context.
const EVENT_LIMIT: usize = 2_000_000;

/// The first document, or the default if there is none. Of two equal keys the last counts, so two files that were
/// joined with `cat` read as the second.
pub fn first_document<T: DeserializeOwned + Default>(text: &str) -> Result<T, String> {
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        strict_indentation: false,
        emit_comments: false,
        leading_zero_numbers_as_strings: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        budget: serde_saphyr::budget! {
            max_events: EVENT_LIMIT,
            max_nodes: EVENT_LIMIT,
            max_aliases: EVENT_LIMIT,
            max_anchors: EVENT_LIMIT,
            max_merge_keys: EVENT_LIMIT,
            enforce_alias_anchor_ratio: false,
        },
    };
    let first = serde_saphyr::read_with_options(&mut text.as_bytes(), options).next();
    // The parser's excerpt would quote neighbouring lines, which hold secrets. Its plain messages advise programmers.
    first
        .unwrap_or_else(|| Ok(T::default()))
        .map_err(|error| error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter))
}
