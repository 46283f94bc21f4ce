//! What a dry run counted. A client shows the counts, and passes the preview back as text once the user has agreed.

use std::fmt;
use std::ops::RangeInclusive;

use sha2::{Digest, Sha256};

use super::error::{Error, Result};
use super::paging::parse_cursor;
use crate::model::EventId;
use crate::time::Timestamp;

#[derive(Clone, Debug, PartialEq)]
pub struct Preview {
    /// Stands for the action and its filters, so that the preview confirms no other.
    pub request: i64,
    /// When the dry run began. A filter such as `since=2h` counts back from here, and nothing refused later is recovered.
    pub at: Timestamp,
    pub span: RangeInclusive<EventId>,
    /// A delivery that died later was not counted, although its event is in the span.
    pub died_by: Timestamp,
    pub counts: [usize; 3],
}

impl Preview {
    /// `request` is what a dry run and the action that follows it must have in common.
    pub fn digest(request: impl fmt::Debug) -> i64 {
        let digest = Sha256::digest(format!("{request:?}"));
        digest
            .first_chunk()
            .map_or(0, |&bytes| u32::from_be_bytes(bytes).into())
    }

    pub fn parse(text: &Option<String>, expected_request: i64) -> Result<Option<Self>> {
        if text.is_none() {
            return Ok(None);
        }
        match parse_cursor(text) {
            Ok(Some::<[i64; 8]>([request, at, first, last, died_by, counts @ ..]))
                if request == expected_request =>
            {
                Ok(Some(Self {
                    request,
                    at: Timestamp::from_millis(at),
                    span: EventId(first)..=EventId(last),
                    died_by: Timestamp::from_millis(died_by),
                    counts: counts.map(|count| count as usize),
                }))
            }
            _ => Err(Error::invalid(
                "`preview` is not valid: pass the one from a dry run of the same action, with the same filters",
            )),
        }
    }

    /// A reload, or a change of state, can let more match within the same bounds.
    pub fn require_no_more(&self, counts: [usize; 3]) -> Result<()> {
        let has_grown = counts
            .iter()
            .zip(self.counts)
            .any(|(&now, shown)| now > shown);
        if has_grown {
            Err(Error::PreviewOutdated)
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Preview {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (at, died_by, [first, second, third]) =
            (self.at.as_millis(), self.died_by.as_millis(), self.counts);
        write!(
            f,
            "{}.{at}.{}.{}.{died_by}.{first}.{second}.{third}",
            self.request,
            self.span.start(),
            self.span.end()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preview_survives_as_text_and_allows_only_what_it_counted() {
        let preview = Preview {
            request: 11,
            at: Timestamp::from_millis(9),
            span: EventId(2)..=EventId(5),
            died_by: Timestamp::from_millis(7),
            counts: [3, 4, 0],
        };
        assert_eq!(
            Preview::parse(&Some(preview.to_string()), 11)
                .unwrap()
                .as_ref(),
            Some(&preview)
        );
        assert!(Preview::parse(&Some(preview.to_string()), 12).is_err());
        assert!(Preview::parse(&Some(String::new()), 11).is_err());
        assert!(preview.require_no_more([3, 2, 0]).is_ok());
        assert!(matches!(
            preview.require_no_more([1, 1, 1]),
            Err(Error::PreviewOutdated)
        ));
    }
}
