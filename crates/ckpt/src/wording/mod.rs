//! Messages that know which options they refer to.
//!
//! The command words an option as a flag, and Python as a keyword. Neither searches the message
//! for it, so what came from a file is shown as it is, whatever it looks like.

mod setting;

use std::cell::RefCell;
use std::fmt;
use std::ops::Range;

pub use self::setting::{Mention, Setting};

/// Makes a [`Text`], as `format!` makes a `String`.
///
/// Each `{}` takes a [`Setting`], a [`Mention`], another `Text` or a string, and keeps
/// the settings in it. A `{name}` is only displayed.
macro_rules! text {
    ($format:literal $(, $piece:expr)* $(,)?) => {{
        let draft = $crate::wording::TextWriter::default();
        draft.write(format_args!($format $(, draft.piece($piece))*));
        draft.finish()
    }};
}
pub(crate) use text;

/// Words for a person, with the settings among them. It has no `Display`, since `format!` would
/// lose the settings.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Text {
    with_flags: String,
    /// In order, each with the place of its flag.
    mentions: Vec<(Range<usize>, Mention)>,
}

impl Text {
    /// In the command's words, which are also those of the Rust API and of JSON.
    pub fn with_flags(&self) -> &str {
        &self.with_flags
    }

    /// In Python's words.
    pub fn with_keywords(&self) -> String {
        self.worded(Mention::as_keyword)
    }

    /// With each setting as `word` has it.
    pub fn worded(&self, word: impl Fn(&Mention) -> String) -> String {
        let mut worded = String::new();
        let mut done = 0;
        for (place, mention) in &self.mentions {
            worded.extend([&self.with_flags[done..place.start], &word(mention)]);
            done = place.end;
        }
        worded + &self.with_flags[done..]
    }

    fn push(&mut self, other: &Self) {
        let start = self.with_flags.len();
        self.with_flags.push_str(&other.with_flags);
        for (place, mention) in &other.mentions {
            self.mentions.push((start + place.start..start + place.end, mention.clone()));
        }
    }
}

impl From<String> for Text {
    fn from(words: String) -> Self {
        Self { with_flags: words, mentions: Vec::new() }
    }
}

impl From<&str> for Text {
    fn from(words: &str) -> Self {
        words.to_owned().into()
    }
}

impl From<&String> for Text {
    fn from(words: &String) -> Self {
        words.clone().into()
    }
}

impl From<&Self> for Text {
    fn from(text: &Self) -> Self {
        text.clone()
    }
}

impl From<Mention> for Text {
    fn from(mention: Mention) -> Self {
        let flag = mention.as_flag();
        Self { mentions: vec![(0..flag.len(), mention)], with_flags: flag }
    }
}

impl From<Setting> for Text {
    fn from(setting: Setting) -> Self {
        Mention::from(setting).into()
    }
}

// A text is compared and debugged as the string that the public API shows.

impl PartialEq for Text {
    fn eq(&self, other: &Self) -> bool {
        self.with_flags == other.with_flags
    }
}

impl Eq for Text {}

impl fmt::Debug for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with_flags.fmt(formatter)
    }
}

/// What [`text!`] writes to. The formatter adds the words, and each piece adds itself in its turn.
#[derive(Default)]
pub(crate) struct TextWriter(RefCell<Text>);

impl TextWriter {
    pub fn piece(&self, piece: impl Into<Text>) -> impl fmt::Display {
        let piece = piece.into();
        fmt::from_fn(move |_| {
            self.0.borrow_mut().push(&piece);
            Ok(())
        })
    }

    pub fn write(mut self: &Self, arguments: fmt::Arguments<'_>) {
        // Writing to a string does not fail.
        let _ = fmt::write(&mut self, arguments);
    }

    pub fn finish(self) -> Text {
        self.0.into_inner()
    }
}

impl fmt::Write for &TextWriter {
    fn write_str(&mut self, words: &str) -> fmt::Result {
        self.0.borrow_mut().with_flags.push_str(words);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::{Details, Error};

    #[test]
    fn only_settings_are_worded_anew() {
        let name = "é --force";
        let inner = text!("{} or {}", Setting::As.to("hf"), Setting::Rename.to_pattern(r"a\.b"));
        let text = text!("{name}: {} {}, {} ({})", "--add", Setting::Force, inner, Setting::Root);
        assert_eq!(
            text.with_flags(),
            r"é --force: --add --force, --as hf or --rename 'a\.b' (--root)"
        );
        assert_eq!(
            text.with_keywords(),
            r"é --force: --add force=True, as_='hf' or rename='a\\.b' (root=)"
        );
    }

    #[test]
    fn an_error_keeps_its_settings_between_processes() {
        let error = Error::invalid("no").with_help(text!("add {}", Setting::Force));
        let sent = postcard::to_stdvec(&error.details()).unwrap();
        let received = postcard::from_bytes::<Details>(&sent).unwrap().error();
        assert_eq!(received.remedy().with_keywords(), "add force=True");
    }
}
