//! What a dry run counted. A client shows the counts, and passes the preview back as text once the user has agreed.

use std::fmt;
use std::ops::RangeInclusive;

use super::error::{Error, Result};
use super::paging::parse_cursor;
use crate::model::EventId;
use crate::time::Timestamp;

#[derive(Clone, Debug, PartialEq)]
pub struct Preview {
    /// When the dry run began. A filter such as `since=2h` counts back from here, and nothing refused later is recovered.
    pub at: Timestamp,
    pub span: RangeInclusive<EventId>,
    /// A delivery that died later was not counted, although its event is in the span.
    pub died_by: Timestamp,
    pub counts: [usize; 3],
}

impl Preview {
    pub fn parse(text: &Option<String>) -> Result<Option<Self>> {
        let numbers = parse_cursor(text)
            .map_err(|_| Error::invalid("`preview` is not valid: pass the one from a dry run"))?;
        Ok(
            numbers.map(|[at, first, last, died_by, counts @ ..]: [i64; 7]| Self {
                at: Timestamp::from_millis(at),
                span: EventId(first)..=EventId(last),
                died_by: Timestamp::from_millis(died_by),
                counts: counts.map(|count| count as usize),
            }),
        )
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
            "{at}.{}.{}.{died_by}.{first}.{second}.{third}",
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
            at: Timestamp::from_millis(9),
            span: EventId(2)..=EventId(5),
            died_by: Timestamp::from_millis(7),
            counts: [3, 4, 0],
        };
        assert_eq!(
            Preview::parse(&Some(preview.to_string())).unwrap().as_ref(),
            Some(&preview)
        );
        assert!(preview.require_no_more([3, 2, 0]).is_ok());
        assert!(matches!(
            preview.require_no_more([1, 1, 1]),
            Err(Error::PreviewOutdated)
        ));
    }
}
