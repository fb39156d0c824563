//! Notes and findings in Python's words: `force=True` where the command says `--force`.

use ckpt::{Conversion, Diff, Edited, Note, Report, Scanned, Summary, Text};

/// A result that has something to say about options.
pub trait WithKeywords {
    fn with_keywords(self) -> Self;
}

macro_rules! with_notes {
    ($($result:ty),*) => {$(
        impl WithKeywords for $result {
            fn with_keywords(mut self) -> Self {
                self.notes.iter_mut().for_each(reword);
                self
            }
        }
    )*};
}

with_notes!(Scanned, Conversion, Diff, Edited, Summary);

fn reword(note: &mut Note) {
    note.message = note.text().with_keywords();
}

impl WithKeywords for Report {
    fn with_keywords(mut self) -> Self {
        for finding in self.checkpoints.iter_mut().flat_map(|checked| &mut checked.findings) {
            finding.message = finding.text().with_keywords();
            finding.help = finding.help_text().map(Text::with_keywords);
        }
        self
    }
}
