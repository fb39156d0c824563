//! Where a tensor's bytes are, worked out from its recipe with nothing read.

use std::ops::Range;

use indexmap::IndexMap;

use super::{Recipe, Tensor, links};
use crate::error::Result;
use crate::source::Span;

impl Tensor {
    /// How many bytes come from each file, in the order that the files are first needed.
    pub(crate) fn bytes_by_file(&self) -> IndexMap<&str, u64, foldhash::fast::RandomState> {
        let mut files = IndexMap::default();
        self.extents(0..self.byte_len(), &mut |file, bytes| {
            *files.entry(file).or_default() += bytes
        });
        files
    }

    /// The tensors that it was made of end to end, or else itself.
    pub(crate) fn runs(&self) -> Vec<Self> {
        match &self.0.recipe {
            Recipe::Window { base, .. } if base.byte_len() == self.byte_len() => base.runs(),
            Recipe::Chain(parts) => parts.iter().map(|(_, part)| part.clone()).collect(),
            _ => vec![self.clone()],
        }
    }

    /// The first of those files, for a message.
    pub(crate) fn file(&self) -> &str {
        self.bytes_by_file().first().map_or("", |(file, _)| file)
    }

    /// For a tensor that is one stored range, an identity of its source and its offset there.
    pub(crate) fn place(&self) -> Option<(usize, u64)> {
        if let Recipe::Stored(span) = &self.0.recipe { Some(span.place()) } else { None }
    }

    /// Its row-major bytes, if they lie in a source just so.
    pub(crate) fn stored_bytes(&self) -> Option<Span> {
        match &self.0.recipe {
            Recipe::Stored(span) => span.slice(0, self.byte_len()).ok(),
            Recipe::Window { base, offset } => {
                base.stored_bytes()?.slice(*offset, self.byte_len()).ok()
            }
            _ => None,
        }
    }

    /// For a view of one stored range, that range.
    pub(crate) fn span(&self) -> Option<&Span> {
        match &self.0.recipe {
            Recipe::Stored(span) => Some(span),
            Recipe::Window { base, .. } => base.span(),
            Recipe::Strided(view) => view.base.span(),
            Recipe::Computed(computed) => computed.inputs().first()?.span(),
            _ => None,
        }
    }

    /// For a view of one stored range, an identity of its source, and a range there that has it all.
    pub(crate) fn hull(&self) -> Option<(usize, Range<u64>)> {
        let span = self.span()?;
        Some(span.place()).map(|(source, start)| (source, start..start + span.len()))
    }

    /// Fails if a record that it is read from fails its checksum. Nothing is read twice for this.
    pub(crate) fn verify_storage(&self) -> Result<()> {
        let mut spans = Vec::new();
        self.for_each_span(&mut |span| spans.push(span));
        spans.into_iter().try_for_each(Span::verify)
    }

    /// Visits every stored range in its recipe.
    pub(crate) fn for_each_span<'a>(&'a self, visit: &mut dyn FnMut(&'a Span)) {
        let mut inside = |input: &'a Self| input.for_each_span(visit);
        match &self.0.recipe {
            Recipe::Window { base, .. } => inside(base),
            Recipe::Strided(view) => inside(&view.base),
            Recipe::Chain(parts) => parts.iter().for_each(|(_, part)| inside(part)),
            Recipe::Grid(grid) => grid.tensors().for_each(inside),
            Recipe::Computed(computed) => computed.inputs().iter().for_each(inside),
            Recipe::Stored(span) => visit(span),
            Recipe::Absent(_) => {}
        }
    }

    /// Exact for stored bytes, windows and chains. A grid or a computed tensor counts all of its
    /// inputs, and a view with very many runs counts the start of its base.
    fn extents<'a>(&'a self, range: Range<u64>, found: &mut dyn FnMut(&'a str, u64)) {
        let len = range.end - range.start;
        let mut whole = |input: &'a Tensor| input.extents(0..input.byte_len(), found);
        match &self.0.recipe {
            _ if len == 0 => {}
            Recipe::Absent(_) => {}
            Recipe::Grid(grid) => grid.tensors().for_each(&mut whole),
            Recipe::Computed(computed) => computed.inputs().iter().for_each(&mut whole),
            Recipe::Stored(span) => found(span.file(), len),
            Recipe::Window { base, offset } => {
                base.extents(offset + range.start..offset + range.end, found)
            }
            Recipe::Chain(parts) => {
                links(parts, range).for_each(|(part, range, _)| part.extents(range, found))
            }
            Recipe::Strided(view) => {
                let in_one_place = matches!(view.base.0.recipe, Recipe::Stored(_));
                match (!in_one_place).then(|| view.runs(range)).flatten() {
                    Some(runs) => runs.into_iter().for_each(|run| view.base.extents(run, found)),
                    None => view.base.extents(0..len.min(view.base.byte_len()), found),
                }
            }
        }
    }
}
