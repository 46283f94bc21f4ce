//! Authentication by a fixed token in a header or in the query.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName};
use percent_encoding::percent_decode_str;

/// Each candidate costs a hash for each secret, and nothing legitimate repeats a token many times.
const MAX_CANDIDATES: usize = 8;

#[derive(Clone, Debug)]
pub struct TokenLocation {
    pub header: Option<HeaderName>,
    pub query: Option<String>,
}

impl TokenLocation {
    /// Every value in the request that may be the token. It is empty if the request has no token.
    pub(super) fn candidates<'a>(
        &self,
        headers: &'a HeaderMap,
        query: Option<&'a str>,
    ) -> Vec<Cow<'a, [u8]>> {
        let mut candidates = Vec::new();
        for value in self.header.iter().flat_map(|name| headers.get_all(name)) {
            let value = value.as_bytes();
            candidates.push(value.into());
            if let Some((scheme, token)) = value.split_at_checked("bearer ".len())
                && scheme.eq_ignore_ascii_case(b"bearer ")
            {
                candidates.push(token.trim_ascii().into());
            }
        }
        // A token that is pasted into a URL keeps its plus signs, and an encoded one has them for spaces.
        for value in query
            .into_iter()
            .flat_map(|query| query.split('&'))
            .filter_map(|pair| self.value_in(pair))
        {
            candidates.push(percent_decode_str(value).into());
            candidates.push(percent_decode_str(&value.replace('+', " ")).collect());
        }
        candidates.truncate(MAX_CANDIDATES);
        candidates
    }

    /// The value of `pair`, if it is the query parameter that holds the token.
    pub(super) fn value_in<'a>(&self, pair: &'a str) -> Option<&'a str> {
        let (name, value) = pair.split_once('=')?;
        (percent_decode_str(name).decode_utf8_lossy() == *self.query.as_ref()?).then_some(value)
    }

    pub fn describe(&self) -> String {
        let header = self.header.iter().map(|name| format!("the {name} header"));
        let query = self
            .query
            .iter()
            .map(|name| format!("the query parameter {name}"));
        header.chain(query).collect::<Vec<_>>().join(" or ")
    }
}

/// Whether `text` repeats the token, plainly or percent-encoded, as a proxy's `x-original-uri` header can.
/// No response waits for it before authentication, so its timing reveals nothing.
pub(super) fn appears_in(token: &[u8], text: &str) -> bool {
    let token = String::from_utf8_lossy(token);
    let prefixed = token
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let token = prefixed.map_or(&*token, |(_, token)| token);
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().contains(token);
    text.contains(token) || decoded(text) || decoded(&text.replace('+', " "))
}
