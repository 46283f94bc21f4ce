//! Lays out text that a person, a model or a tool wrote: its direction, its length and its control characters.

use super::format;
use crate::text;

/// Text that is longer than either of these is folded.
const UNFOLDED_CHARS: usize = 2000;
pub const UNFOLDED_LINES: usize = 24;
/// A line that starts with a Latin word is right-to-left if at least this share of its words are.
const RIGHT_TO_LEFT_PERCENT: usize = 40;

pub struct Prose {
    pub paragraphs: Vec<Paragraph>,
    pub is_long: bool,
    /// Whether the end of the text was omitted.
    pub truncated: bool,
}

/// Consecutive lines with the same direction.
pub struct Paragraph {
    pub text: String,
    /// The value of the `dir` attribute.
    pub direction: &'static str,
}

impl Prose {
    pub fn new(untrusted: &str, max_chars: usize) -> Self {
        let shown = start_of(untrusted, max_chars);
        let truncated = shown.len() < untrusted.len();
        let mut text = readable(shown);
        text.extend(truncated.then_some('…'));
        let is_long =
            text.chars().count() > UNFOLDED_CHARS || text.lines().count() > UNFOLDED_LINES;
        Self {
            paragraphs: paragraphs(&text),
            is_long,
            truncated,
        }
    }
}

fn start_of(text: &str, chars: usize) -> &str {
    text.char_indices()
        .nth(chars)
        .map_or(text, |(at, _)| &text[..at])
}

/// Removes terminal colours and control characters. Direction marks stay, because they cannot affect text outside
/// their own element. The two overrides go, because they make text read as something that it is not.
pub fn readable(untrusted: &str) -> String {
    let keep = |c| match c {
        '\u{202d}' | '\u{202e}' => None,
        '\r' | '\u{2028}' | '\u{2029}' => Some('\n'),
        '\n' | '\t' => Some(c),
        c => (!text::is_unprintable(c) || format::is_direction_control(c)).then_some(c),
    };
    console::strip_ansi_codes(untrusted)
        .replace("\r\n", "\n")
        .chars()
        .filter_map(keep)
        .collect()
}

fn paragraphs(text: &str) -> Vec<Paragraph> {
    let mut paragraphs = Vec::<Paragraph>::new();
    for line in text.split_inclusive('\n') {
        match (paragraphs.last_mut(), direction(line)) {
            (Some(last), direction) if direction.is_none_or(|known| known == last.direction) => {
                last.text += line
            }
            (_, direction) => paragraphs.push(Paragraph {
                text: line.into(),
                direction: direction.unwrap_or("ltr"),
            }),
        }
    }
    paragraphs
}

/// The value of `dir` for a line, or `None` if it has no letters.
///
/// `dir="auto"` looks only at the first letter, so it misjudges a Hebrew sentence that starts with a product's name.
pub fn direction(line: &str) -> Option<&'static str> {
    let is_right_to_left = |word: &str| {
        word.chars().find_map(|c| match c {
            '\u{200e}' => Some(false),
            '\u{200f}' | '\u{61c}' => Some(true),
            '\u{590}'..='\u{8ff}' | '\u{fb1d}'..='\u{fdff}' | '\u{fe70}'..='\u{fefc}' => {
                c.is_alphabetic().then_some(true)
            }
            c => c.is_alphabetic().then_some(false),
        })
    };
    let words: Vec<_> = line
        .split_whitespace()
        .filter_map(is_right_to_left)
        .collect();
    let share = 100 * words.iter().filter(|&&is_match| is_match).count() / words.len().max(1);
    let is_mostly = share >= RIGHT_TO_LEFT_PERCENT && !line.starts_with('\u{200e}');
    Some(if *words.first()? || is_mostly {
        "rtl"
    } else {
        "ltr"
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_line_gets_the_direction_of_its_language() {
        for (line, expected) in [
            ("הרץ git push origin main", Some("rtl")),
            ("GitHub لا يعمل اليوم", Some("rtl")),
            ("The word שלום means hello", Some("ltr")),
            ("\u{200f}GitHub is down", Some("rtl")),
            ("\u{200e}שלום עולם", Some("ltr")),
            ("12:30", None),
        ] {
            assert_eq!(direction(line), expected, "{line}");
        }
    }

    #[test]
    fn colours_and_overrides_go_and_direction_marks_stay() {
        let sent = "\u{1b}[1;31mred\u{1b}[0m\r\n\u{2067}א\u{2069}\u{202e}\u{7}";
        assert_eq!(readable(sent), "red\n\u{2067}א\u{2069}");
    }

    proptest! {
        #[test]
        fn any_escape_sequence_is_safe_to_show(sent in "[\u{1b}\u{9b}\\[\\];0mé\u{7}]{0,30}") {
            prop_assert!(!readable(&sent).contains(char::is_control));
        }
    }
}
