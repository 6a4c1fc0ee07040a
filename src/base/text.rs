//! Text from users and clusters, made safe and helpful to print.

use std::{fmt::Write, time::Duration};

use aws_lc_rs::{digest, rand};

const LINE_LIMIT: usize = 2000;

/// One line of at most 2,000 characters, with nothing that a terminal would obey.
pub fn one_line(text: &str) -> String {
    let is_direction_mark = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let words = text.split(|c: char| c.is_whitespace() || c.is_control() || is_direction_mark(c));
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ").chars().take(LINE_LIMIT).collect()
}

/// The text with `***` for the user and password of every URL in it, also of one that is percent-encoded in a path.
pub fn redact_urls(text: &str) -> String {
    let lower = text.to_ascii_lowercase();
    let plain = lower.match_indices("//").map(|(at, both)| (at + both.len(), "/"));
    let encoded = lower.match_indices("%2f%2f").map(|(at, both)| (at + both.len(), "%2f"));
    let mut starts: Vec<_> = plain.chain(encoded).collect();
    starts.sort_unstable();
    let mut redacted = String::new();
    let mut done = 0;
    for (start, slash) in starts {
        let word = lower[start..].split(|c: char| c.is_whitespace() || c == '"' || c == '/').next().unwrap_or_default();
        let authority = word.split(slash).next().unwrap_or_default();
        if let Some(length) = authority.rfind('@').max(authority.rfind("%40")).filter(|_| start >= done) {
            redacted.extend([&text[done..start], "***"]);
            done = start + length;
        }
    }
    redacted + &text[done..]
}

/// For the content of an element in HTML or XML.
pub fn escape_markup(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// Up to `count` of the known names, the most alike first.
pub fn nearest<'a>(wanted: &str, known: impl IntoIterator<Item = &'a str>, count: usize) -> Vec<&'a str> {
    let wanted = wanted.to_lowercase();
    let likeness = |name: &str| {
        let name = name.to_lowercase();
        strsim::jaro_winkler(&wanted, &name) + if name.contains(&wanted) { 1.0 } else { 0.0 }
    };
    let mut names: Vec<_> = known.into_iter().map(|name| (likeness(name), name)).collect();
    names.sort_by(|a, b| b.0.total_cmp(&a.0));
    names.into_iter().take(count).map(|(_, name)| name).collect()
}

/// The value of `--flag VALUE` or `--flag=VALUE` among a command's words; `true` for a flag that has none.
pub fn option_value<'a>(words: &'a [String], flag: &str) -> Option<&'a str> {
    let at = words.iter().rposition(|word| !word.is_empty() && word.split('=').next() == Some(flag))?;
    let next = words.get(at + 1).map(String::as_str).filter(|word| !word.starts_with('-'));
    Some(words[at].split_once('=').map(|(_, value)| value).or(next).unwrap_or("true"))
}

/// A duration as a person would say it: `40 ms`, `2.5 s`, `3 min`.
pub fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{} ms", duration.as_millis()),
        1..10 => format!("{:.1} s", duration.as_secs_f32()),
        seconds @ 10..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

/// 192 random bits.
pub fn secret() -> Result<String, super::Fault> {
    let lacking = |_| super::Fault::config("the system gives no random numbers", "check its sandbox");
    let random = rand::generate::<[u8; 24]>(&rand::SystemRandom::new()).map_err(lacking)?;
    Ok(hex(&random.expose()))
}

/// Takes as long wherever the two differ.
pub fn is_same_secret(a: impl AsRef<[u8]>, b: impl AsRef<[u8]>) -> bool {
    subtle::ConstantTimeEq::ct_eq(a.as_ref(), b.as_ref()).into()
}

/// A short, stable name for anything, fit for a file name.
pub fn digest(text: &str) -> String {
    hex(&digest::digest(&digest::SHA256, text.as_bytes()).as_ref()[..8])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_and_line_breaks_do_not_survive() {
        assert_eq!(one_line("a\x1b[2J\r\n b\u{202e}c\n"), "a [2J b c");
    }

    #[test]
    fn no_form_of_a_url_keeps_its_password() {
        for (text, redacted) in [
            (
                "at https://me:p@ss@git.test/a@b, and ssh://key@é.test",
                "at https://***@git.test/a@b, and ssh://***@é.test",
            ),
            (
                "/repositories/https%3A%2F%2Fme%3Ap%252Fw%40git.test%2Fa/refs",
                "/repositories/https%3A%2F%2F***%40git.test%2Fa/refs",
            ),
            (r#"{"a":"https://git.test","b":"me@home"}"#, r#"{"a":"https://git.test","b":"me@home"}"#),
        ] {
            assert_eq!(redact_urls(text), redacted);
        }
    }

    #[test]
    fn a_typo_or_a_fragment_finds_its_name() {
        let known = ["staging", "arn:aws:eks:eu-west-1:1:cluster/prod", "kind-dev"];
        assert_eq!(nearest("stagign", known, 1), ["staging"]);
        assert_eq!(nearest("PROD", known, 1), [known[1]]);
    }
}
