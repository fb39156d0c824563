//! Merging one LoRA of a diffusion model.

use std::ops::Range;

use ckpt_numeric::DType;
use indexmap::IndexMap;

use super::OpenAdapter;
use super::weights::{BaseTensor, BaseTensors};
use crate::arch::diffusion::lora::{self, Factors};
use crate::arch::diffusion::{Base, ComponentKind, Rows};
use crate::error::{Error, Note, Result};
use crate::model::Tensor;
use crate::text::{count, some_of};
use crate::transform::elementwise::cast;
use crate::transform::low_rank;

/// What a pair of factors adds to one weight. A fused pair has a share for each of several.
struct Share<'a> {
    factors: &'a Factors,
    /// The first of the product's rows that go to `rows`.
    first: u64,
    rows: &'a Rows,
}

pub fn merge(
    adapter: &OpenAdapter,
    weights: &mut BaseTensors,
    notes: &mut Vec<Note>,
) -> Result<()> {
    let all = lora::factors(&adapter.entries, adapter.settings_in_header()?.as_ref())?;
    let base = Base::of(&weights.entries(), &all);
    let mut shares = IndexMap::<&str, Vec<Share<'_>>>::new();
    let mut left_out = IndexMap::<ComponentKind, usize>::new();
    for factors in &all {
        if !base.has(factors.component) {
            *left_out.entry(factors.component).or_default() += 1;
            continue;
        }
        let placed = place(factors, &base, weights).map_err(|error| error.at_key(&factors.name))?;
        for share in placed {
            shares.entry(&share.rows.weight).or_default().push(share);
        }
    }
    if shares.is_empty() {
        let error = Error::invalid(format!(
            "it changes nothing that the base has, only: {}",
            some_of(left_out.keys(), 5)
        ));
        return Err(error.with_help("the adapter is for another model"));
    }
    for (name, shares) in &mut shares {
        let site = BaseTensor::Stored((*name).to_owned());
        let merged = add(&weights.get(&site)?, shares, adapter.scale);
        weights.put(&site, merged.map_err(|error| error.at_key(name))?)?;
    }
    weights.end_adapter();

    notes.push(Note::new(format!("merged the adapter into {}", count(shares.len(), "weight"))));
    for (component, modules) in left_out {
        notes.push(Note::warning(format!(
            "the base has no {component}, so the adapter's factors for {} of it are left out",
            count(modules, "module")
        )));
    }
    Ok(())
}

fn place<'a>(
    factors: &'a Factors,
    base: &'a Base,
    weights: &BaseTensors,
) -> Result<Vec<Share<'a>>> {
    let Factors { down, up, .. } = factors;
    let all = base.rows_of(factors)?;
    let mut shares = Vec::new();
    let mut first = 0u64;
    let mut fits = true;
    for rows in all {
        let weight = weights.get(&BaseTensor::Stored(rows.weight.clone()))?;
        // A matrix may stand for a flattened kernel, but two kernels must agree.
        let are_kernels = weight.shape().len() > 2 && down.shape().len() > 2;
        fits &= rows.width == factors.width()
            && (!are_kernels || weight.shape()[1..] == down.shape()[1..]);
        shares.push(Share { factors, first, rows });
        first = first.saturating_add(rows.range.end - rows.range.start);
    }
    if !fits || first != up.shape()[0] {
        let error = Error::invalid(format!(
            "its factors are {up} and {down}, and the base has [{first}, {}] for it in {}",
            all[0].width,
            some_of(all.iter().map(|rows| &rows.weight), 4)
        ));
        return Err(error.with_help("the adapter is for another model"));
    }
    Ok(shares)
}

/// `weight` with each share added to its rows, as F32.
fn add(weight: &Tensor, shares: &mut [Share<'_>], strength: f64) -> Result<Tensor> {
    let axis = usize::from(shares[0].rows.is_transposed);
    let between = |start: u64, end: u64| weight.narrow(axis, start, end - start);
    shares.sort_by_key(|share| share.rows.range.start);
    let mut pieces = Vec::new();
    let mut done = 0;
    for Share { factors, first, rows } in shares.iter() {
        let Range { start, end } = rows.range;
        if start < done {
            return Err(Error::invalid(format!(
                "the adapter has two pairs of factors for it, one of them {}",
                factors.name
            )));
        } else if start > done {
            pieces.push(cast(&between(done, start)?, DType::F32)?);
        }
        let rank = factors.rank();
        let up = factors.up.cut(first * rank, &[end - start, rank])?;
        let down = factors.down.cut(0, &[rank, rows.width])?;
        let scale = (factors.scale * strength) as f32;
        // Turning the thin factors costs far less than turning their sum.
        let (left, right) = match rows.is_transposed {
            true => (down.permuted(&[1, 0])?, up.permuted(&[1, 0])?),
            false => (up, down),
        };
        pieces.push(low_rank::add(&between(start, end)?, &left, &right, scale)?);
        done = end;
    }
    if done < weight.shape()[axis] {
        pieces.push(cast(&between(done, weight.shape()[axis])?, DType::F32)?);
    }
    if pieces.len() == 1 { Ok(pieces.remove(0)) } else { Tensor::concat(&pieces, axis) }
}
