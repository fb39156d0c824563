//! One tensor from the DTensor or the ShardedTensor that each rank saved.
//!
//! Their fields are private to torch, and have moved between releases. Only those that have stayed
//! are used: above all each rank's own coordinate, and never the shape of the mesh.

use std::collections::{BTreeMap, BTreeSet};

use ckpt_numeric::DType;

use super::Held;
use crate::error::{Error, Result};
use crate::layout::File;
use crate::model::{Tensor, Value, key};
use crate::transform::replicas;

/// A whole tensor, and the identities of its pieces.
type JoinedTensor = (Tensor, Vec<usize>);

fn is_a(value: &Value, class: &str) -> bool {
    value
        .class()
        .is_some_and(|name| name.starts_with("torch.distributed.") && key::ends_with(name, class))
}

/// How many ranks the first distributed tensor under `root` shows there to be.
pub fn world_size(root: &Value) -> Option<u64> {
    let last = if is_a(root, "DTensor") {
        let mesh = root.at("_spec.mesh")?;
        let ranks = ["_flatten_rank_map", "_flatten_mesh_list"]
            .iter()
            .find_map(|field| mesh.child(field)?.as_sizes());
        ranks.and_then(|ranks| ranks.into_iter().max())
    } else if is_a(root, "ShardedTensor") {
        root.at("__state__.1.shards_metadata")?
            .as_list()?
            .iter()
            .filter_map(|shard| shard.at("placement._rank")?.as_u64())
            .max()
    } else {
        return root.branches().find_map(world_size);
    };
    Some(last.unwrap_or(0) + 1)
}

/// Joins what the ranks hold, or returns `None` if that is not a distributed tensor.
pub fn join(held: &Held<'_>) -> Option<Result<JoinedTensor>> {
    let (file, first) = held[0];
    let join = if is_a(first, "DTensor") {
        join_dtensor
    } else if is_a(first, "ShardedTensor") {
        join_sharded
    } else {
        return None;
    };
    let described = first
        .child("dtype")
        .and_then(|dtype| DType::parse(&dtype.as_key()))
        .zip(first.child("shape").and_then(Value::as_sizes));
    Some(
        described
            .ok_or_else(|| unknown_fields(file))
            .and_then(|(dtype, shape)| join(held, dtype, &shape)),
    )
}

fn unknown_fields(file: &File) -> Error {
    let error = Error::unsupported("its fields are not those of any known release of torch");
    error.in_file(&file.location).with_help("`ckpt tree` of the file shows them")
}

fn join_sharded(held: &Held<'_>, dtype: DType, shape: &[u64]) -> Result<JoinedTensor> {
    let mut boxes = Vec::new();
    for (file, value) in held {
        for shard in
            value.at("__state__.0").and_then(Value::as_list).ok_or_else(|| unknown_fields(file))?
        {
            let placed = shard
                .at("metadata.shard_offsets")
                .and_then(Value::as_sizes)
                .zip(shard.child("tensor").and_then(Value::as_tensor).cloned());
            boxes.push(placed.ok_or_else(|| unknown_fields(file))?);
        }
    }
    let identities = boxes.iter().map(|(_, piece)| piece.identity()).collect();
    Ok((replicas::tiled(dtype, shape, boxes)?, identities))
}

/// One rank's piece of a DTensor.
struct LocalPiece<'a> {
    file: &'a File,
    coordinate: Vec<u64>,
    tensor: &'a Tensor,
}

/// How one axis of the mesh cuts the tensor.
#[derive(Clone, Copy)]
struct Cut {
    mesh_axis: usize,
    dim: usize,
    /// For a `_StridedShard`, into how many parts the later axes had cut `dim` before it did.
    split_factor: Option<u64>,
}

fn join_dtensor(held: &Held<'_>, dtype: DType, shape: &[u64]) -> Result<JoinedTensor> {
    let placements = held[0]
        .1
        .at("_spec.placements")
        .and_then(Value::as_list)
        .ok_or_else(|| unknown_fields(held[0].0))?;
    let mut locals = Vec::new();
    for &(file, value) in held {
        let tensor = value
            .child("_local_tensor")
            .and_then(Value::as_tensor)
            .ok_or_else(|| unknown_fields(file))?;
        match value
            .at("_spec.mesh._coordinate_on_dim")
            .map(|coordinate| (coordinate, coordinate.as_sizes()))
        {
            // This rank is not in the mesh.
            Some((Value::None, _)) => {}
            Some((_, Some(coordinate))) if coordinate.len() == placements.len() => {
                locals.push(LocalPiece { file, coordinate, tensor })
            }
            _ => return Err(unknown_fields(file)),
        }
    }
    let cuts = cuts(placements, shape.len(), &locals)
        .map_err(|error| error.in_file(&held[0].0.location))?;
    let whole = match join_locals(&locals.iter().collect::<Vec<_>>(), &cuts)? {
        Some(whole) if whole.shape() == shape => whole,
        None if shape.contains(&0) => Tensor::grid(dtype, shape, Vec::new())?,
        other => {
            let made = other.map_or("nothing".to_owned(), |whole| format!("{:?}", whole.shape()));
            let mut seen = BTreeSet::new();
            let repeated = locals
                .iter()
                .find(|local| !seen.insert(&local.coordinate))
                .map_or(held[0].0, |local| local.file);
            let error = repeated
                .damaged(format!("the ranks' pieces make {made}, and should make {shape:?}"));
            return Err(error.with_help("a rank's file is a copy of another's, or is from a run with another number of ranks"));
        }
    };
    Ok((
        whole,
        locals
            .iter()
            .filter(|local| local.tensor.element_count() > 0)
            .map(|local| local.tensor.identity())
            .collect(),
    ))
}

/// The cuts in the order that they were made. A `_StridedShard`, as FSDP puts on top of tensor
/// parallelism, is listed before the cuts that it came after.
fn cuts(placements: &[Value], rank: usize, locals: &[LocalPiece<'_>]) -> Result<Vec<Cut>> {
    let mut cuts = Vec::new();
    for (mesh_axis, placement) in
        placements.iter().enumerate().filter(|(_, placement)| !is_a(placement, "Replicate"))
    {
        let is_a_shard = is_a(placement, "Shard") || is_a(placement, "_StridedShard");
        let dim = match placement.child("dim") {
            Some(&Value::Int(dim)) if is_a_shard => {
                usize::try_from(if dim < 0 { dim + rank as i64 } else { dim }).ok()
            }
            _ => None,
        };
        let dim = dim.ok_or_else(|| {
            Error::unsupported(format!("the placement {placement} cannot be undone"))
        })?;
        cuts.push(Cut {
            mesh_axis,
            dim,
            split_factor: placement
                .child("split_factor")
                .and_then(Value::as_u64)
                .filter(|&factor| factor > 1),
        });
    }
    let size = |cut: &Cut| {
        locals.iter().map(|local| local.coordinate[cut.mesh_axis]).max().unwrap_or(0) + 1
    };
    for (at, cut) in cuts.iter().enumerate() {
        let later = cuts[at + 1..]
            .iter()
            .filter(|later| later.dim == cut.dim)
            .map(size)
            .fold(1, u64::saturating_mul);
        if cut.split_factor.is_some_and(|factor| factor != later) {
            return Err(Error::unsupported(
                "a _StridedShard that does not follow from the other placements cannot be undone",
            ));
        }
    }
    let (strided, plain): (Vec<Cut>, Vec<Cut>) =
        cuts.into_iter().partition(|cut| cut.split_factor.is_some());
    Ok(plain.into_iter().chain(strided.into_iter().rev()).collect())
}

/// `None` if these ranks have no elements, in which case their shapes mean nothing.
fn join_locals(locals: &[&LocalPiece<'_>], cuts: &[Cut]) -> Result<Option<Tensor>> {
    let Some((cut, inner)) = cuts.split_first() else {
        let copies: Vec<Tensor> = locals
            .iter()
            .map(|local| local.tensor.clone())
            .filter(|copy| copy.element_count() > 0)
            .collect();
        return (!copies.is_empty()).then(|| replicas::agreed(&copies)).transpose();
    };
    let mut along = BTreeMap::<u64, Vec<&LocalPiece<'_>>>::new();
    locals
        .iter()
        .for_each(|local| along.entry(local.coordinate[cut.mesh_axis]).or_default().push(local));
    let parts = along
        .values()
        .filter_map(|locals| join_locals(locals, inner).transpose())
        .collect::<Result<Vec<_>>>()?;
    (!parts.is_empty()).then(|| Tensor::concat(&parts, cut.dim)).transpose()
}
