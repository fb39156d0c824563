//! Random tensors, cut over random meshes as DTensor cuts them, come back whole.

use std::sync::Arc;

use proptest::prelude::*;

use super::*;
use crate::model::Map;
use crate::testing::{self, check_every_slice, dict, list, positions, sizes, tensor};

/// The size of one axis of the mesh, and the axis of the tensor that it cuts, if any.
type Axis = (u64, Option<usize>);

fn object(class: &str, fields: Value) -> Value {
    Value::Map(Arc::new(Map {
        class: Some(format!("torch.distributed.tensor.{class}").into()),
        entries: fields.entries().to_vec(),
    }))
}

/// What the rank at `coordinate` saves. With `strided`, the first axis of the mesh cuts last.
fn dtensor(shape: &[u64], mesh: &[Axis], coordinate: &[u64], strided: bool) -> Value {
    let mut indices: Vec<Vec<u64>> = shape.iter().map(|&size| (0..size).collect()).collect();
    let mut order: Vec<usize> = (0..mesh.len()).collect();
    order.rotate_left(usize::from(strided));
    for (axis, size, dim) in
        order.into_iter().filter_map(|axis| Some((axis, mesh[axis].0 as usize, mesh[axis].1?)))
    {
        let chunk = indices[dim].len().div_ceil(size).max(1);
        indices[dim] =
            indices[dim].chunks(chunk).nth(coordinate[axis] as usize).unwrap_or_default().to_vec();
    }
    let placement = |(axis, &(_, dim)): (usize, &Axis)| {
        let Some(dim) = dim else { return object("Replicate", dict([])) };
        let later: u64 =
            mesh[1..].iter().filter(|other| other.1 == Some(dim)).map(|other| other.0).product();
        match ("dim", Value::Int(dim as i64)) {
            dim if strided && axis == 0 => {
                object("_StridedShard", dict([dim, ("split_factor", Value::Int(later as i64))]))
            }
            dim => object("Shard", dict([dim])),
        }
    };
    let local_shape: Vec<u64> = indices.iter().map(|along| along.len() as u64).collect();
    let spec = dict([
        ("mesh", dict([("_coordinate_on_dim", sizes(coordinate))])),
        ("placements", list(mesh.iter().enumerate().map(placement))),
    ]);
    let local = Value::Tensor(tensor(&local_shape, &positions(shape, &indices)));
    object(
        "DTensor",
        dict([
            ("dtype", Value::text("torch.uint32")),
            ("shape", sizes(shape)),
            ("_local_tensor", local),
            ("_spec", spec),
        ]),
    )
}

fn shapes_and_meshes() -> impl Strategy<Value = (Vec<u64>, Vec<Axis>)> {
    let shapes = prop_oneof![
        prop::collection::vec(1..14u64, 1),
        prop::collection::vec(1..7u64, 2),
        prop::collection::vec(1..4u64, 3)
    ];
    shapes.prop_flat_map(|shape| {
        let axis = (1..4u64, prop::option::weighted(0.8, 0..shape.len()));
        (Just(shape), prop::collection::vec(axis, 1..4))
    })
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn every_slice_of_a_dtensor_is_right((shape, mesh) in shapes_and_meshes(), strided: bool) {
        let extend = |outer: Vec<Vec<u64>>, (size, _): &Axis| (0..*size).flat_map(|at| outer.iter().map(move |outer| [outer, &[at][..]].concat())).collect();
        let coordinates = mesh.iter().fold(vec![Vec::new()], extend);
        let files: Vec<File> = coordinates.iter().map(|at| testing::file("rank", dtensor(&shape, &mesh, at, strided))).collect();
        check_every_slice(merge_files(&files).unwrap().as_tensor().unwrap(), &shape, 0)?;
    }
}
