//! One tensor from the copies that several ranks hold.

use ckpt_numeric::DType;
use indexmap::IndexMap;

use super::elementwise::cast;
use crate::error::{Error, Result};
use crate::model::{Computed, Tensor, with_scratch};
use crate::source::{Span, Write};
use crate::wording::{Setting, text};

/// The tensor that all `copies` should be. Whatever is read of it is read from each and compared,
/// so copies that have drifted apart are an error and never a silent choice.
pub fn agreed(copies: &[Tensor]) -> Result<Tensor> {
    let first = copies.iter().find(|copy| !copy.has_shape()).or(copies.first());
    let first = first.ok_or_else(|| Error::damaged("there is no copy of it"))?;
    if !first.has_shape() || copies.iter().all(|copy| copy.is_tied_to(first)) {
        return Ok(first.clone());
    }
    require_alike(copies)?;
    Tensor::computed(first.dtype(), first.shape(), Agreed(copies.to_vec()))
}

/// A tensor of boxes, each given with its origin. Boxes with the same origin are copies.
pub fn tiled(dtype: DType, shape: &[u64], boxes: Vec<(Vec<u64>, Tensor)>) -> Result<Tensor> {
    let mut copies = IndexMap::<Vec<u64>, Vec<Tensor>>::new();
    for (origin, piece) in boxes.into_iter().filter(|(_, piece)| piece.element_count() > 0) {
        copies.entry(origin).or_default().push(piece);
    }
    let boxes = copies.into_iter().map(|(origin, copies)| Ok((origin, agreed(&copies)?)));
    Tensor::grid(dtype, shape, boxes.collect::<Result<_>>()?)
}

/// The sum of some float tensors, rounded once.
pub fn summed(terms: &[Tensor]) -> Result<Tensor> {
    require_alike(terms)?;
    let wide = terms.iter().map(|term| cast(term, DType::F64)).collect::<Result<_>>()?;
    cast(&Tensor::computed(DType::F64, terms[0].shape(), SumOfPieces(wide))?, terms[0].dtype())
}

fn require_alike(copies: &[Tensor]) -> Result<()> {
    match copies.array_windows().find(|[a, b]| (a.dtype(), a.shape()) != (b.dtype(), b.shape())) {
        Some([a, b]) => {
            Err(Error::damaged(format!("its copies should be alike, but are {a} and {b}"))
                .in_file(b.file()))
        }
        None => Ok(()),
    }
}

struct SumOfPieces(Vec<Tensor>);

impl Computed for SumOfPieces {
    fn inputs(&self) -> &[Tensor] {
        &self.0
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.0[0].read(offset, out)?;
        with_scratch(out.len(), |term| {
            self.0[1..].iter().try_for_each(|other| {
                other.read(offset, term).map(|()| ckpt_numeric::add(DType::F64, out, term))
            })
        })
    }

    /// The first term takes it all, since equal shares would be rounded.
    fn overwrite(&self, offset: u64, bytes: &Span) -> Result<Vec<Write>> {
        let zeros = Span::zeros(bytes.len());
        let shares = std::iter::once(bytes).chain(std::iter::repeat(&zeros));
        let each = self.0.iter().zip(shares).map(|(term, share)| term.overwrite(offset, share));
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }
}

struct Agreed(Vec<Tensor>);

impl Computed for Agreed {
    fn inputs(&self) -> &[Tensor] {
        &self.0
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.0[0].read(offset, out)?;
        with_scratch(out.len(), |other| {
            for copy in &self.0[1..] {
                copy.read(offset, other)?;
                if other != out {
                    let error = Error::damaged(format!(
                        "its replicas disagree: this one is not the one in {}",
                        self.0[0].file()
                    ));
                    return Err(error.in_file(copy.file()).with_help(text!(
                        "the files may be from different saves; {} shows each copy",
                        Setting::View.to("stored")
                    )));
                }
            }
            Ok(())
        })
    }

    fn overwrite(&self, offset: u64, bytes: &Span) -> Result<Vec<Write>> {
        let each = self.0.iter().map(|copy| copy.overwrite(offset, bytes));
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }
}
