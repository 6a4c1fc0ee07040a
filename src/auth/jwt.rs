//! What a JWT says of itself. Only the server that it is for can verify that.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

/// A token that is no JWT has none.
pub struct Claims(Value);

impl Claims {
    pub fn of(token: &str) -> Self {
        let payload = token.split('.').nth(1).unwrap_or_default().trim_end_matches('=');
        let json = URL_SAFE_NO_PAD.decode(payload).unwrap_or_default();
        Self(serde_json::from_slice(&json).unwrap_or_default())
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0[name].as_str().filter(|text| !text.is_empty())
    }

    pub fn expires_at(&self) -> Option<Timestamp> {
        self.time("exp")
    }

    pub fn issued_at(&self) -> Option<Timestamp> {
        self.time("iat")
    }

    /// RFC 7519 allows a fraction of a second, and some issuers quote the number.
    fn time(&self, name: &str) -> Option<Timestamp> {
        let seconds = self.0[name].as_f64().or_else(|| self.text(name)?.parse().ok())?;
        let time = SignedDuration::try_from_secs_f64(seconds).and_then(Timestamp::from_duration);
        Some(time.unwrap_or(if seconds > 0.0 { Timestamp::MAX } else { Timestamp::MIN }))
    }

    /// The account that it names, as `Username` in Argo CD's util/session/sessionmanager.go has it.
    pub fn account(&self) -> Option<&str> {
        let email = self.text("email").filter(|_| self.text("iss") != Some("argocd"));
        email.or_else(|| Some(self.text("sub")?.trim_end_matches(":apiKey").trim_end_matches(":login")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::auth::tests::jwt;

    #[test]
    fn an_expiry_is_read_in_every_form_that_issuers_write() {
        let expiry = |exp: Value| Claims::of(&jwt(&json!({ "exp": exp }))).expires_at();
        assert_eq!(expiry(json!(1000)), Timestamp::from_second(1000).ok());
        assert_eq!(expiry(json!(1000.5)), Timestamp::from_millisecond(1_000_500).ok());
        assert_eq!(expiry(json!("1000")), Timestamp::from_second(1000).ok());
        assert_eq!(expiry(json!(1e300)), Some(Timestamp::MAX));
        assert_eq!(expiry(json!([])), None);
        assert_eq!(Claims::of(&jwt(&json!([1]))).expires_at(), None);
        assert_eq!(Claims::of("opaque").expires_at(), None);
    }
}
