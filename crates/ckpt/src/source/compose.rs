//! Spans that are made of other spans, or of nothing.

use std::sync::Arc;

use super::{Source, Span};
use crate::error::Result;

impl Span {
    /// `parts` end to end, as if they were the file `file`.
    pub fn concat(file: &str, parts: impl IntoIterator<Item = Span>) -> Self {
        let mut len = 0;
        let place = |part: Span| {
            len += part.len();
            (len, part)
        };
        let parts = parts.into_iter().map(place).collect();
        Self::whole(Arc::new(Concat { file: file.to_owned(), parts, len }))
    }

    pub fn zeros(len: u64) -> Self {
        Self::whole(Arc::new(Zeros(len)))
    }
}

struct Concat {
    file: String,
    /// Each with the offset at which it ends.
    parts: Vec<(u64, Span)>,
    len: u64,
}

impl Source for Concat {
    fn file(&self) -> &str {
        &self.file
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        for (end, part) in &self.parts[self.parts.partition_point(|(end, _)| *end <= offset)..] {
            if buffer.is_empty() {
                break;
            }
            let len = (end - offset).min(buffer.len() as u64);
            let (now, later) = buffer.split_at_mut(len as usize);
            part.read_at(offset - (end - part.len()), now)?;
            (offset, buffer) = (offset + len, later);
        }
        Ok(())
    }
}

struct Zeros(u64);

impl Source for Zeros {
    fn file(&self) -> &str {
        ""
    }

    fn len(&self) -> u64 {
        self.0
    }

    fn read_at(&self, _: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.fill(0);
        Ok(())
    }
}
