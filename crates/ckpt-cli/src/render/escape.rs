//! Keeping text from a file from acting on a terminal.

use std::borrow::Cow;
use std::io;

use unicode_width::UnicodeWidthStr;

/// Control characters, and the marks that reorder the text around them.
fn is_active(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Whether `text` is printable ASCII, as nearly all is. With no early exit, the loop is vectorized.
fn is_plain(text: &str) -> bool {
    text.bytes().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~'))
}

/// `text` on one line, with every active character spelled out.
pub fn escaped(text: &str) -> Cow<'_, str> {
    escape_unless(text, |_| false)
}

/// As [`escaped`], but lines and tabs stay.
pub fn escaped_lines(text: &str) -> Cow<'_, str> {
    escape_unless(text, |character| matches!(character, '\n' | '\t'))
}

fn escape_unless(text: &str, stays: impl Fn(char) -> bool) -> Cow<'_, str> {
    let must_go = |character| is_active(character) && !stays(character);
    if is_plain(text) || !text.contains(must_go) {
        return text.into();
    }
    text.chars()
        .map(|c| if must_go(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// How many columns `text` takes once it is escaped.
pub fn width(text: &str) -> usize {
    if is_plain(text) { text.len() } else { escaped(text).width() }
}

/// Compact JSON that also escapes the active characters which JSON itself allows.
pub struct Json;

impl serde_json::ser::Formatter for Json {
    fn write_string_fragment<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        fragment: &str,
    ) -> io::Result<()> {
        fragment.split_inclusive(is_active).try_for_each(|part| {
            match part.chars().next_back().filter(|&last| is_active(last)) {
                Some(last) => write!(
                    out,
                    "{}\\u{:04x}",
                    &part[..part.len() - last.len_utf8()],
                    u32::from(last)
                ),
                None => out.write_all(part.as_bytes()),
            }
        })
    }
}
