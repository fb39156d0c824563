//! What a file says of the computation that its tensors are for.

use indexmap::IndexMap;
use serde::Serialize;

/// The graph in a file that has one, as ONNX does.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Graph {
    /// The version of each set of operators, by its domain.
    pub opsets: IndexMap<String, u64>,
    /// What a caller must give it.
    pub inputs: Vec<Port>,
    /// What it returns.
    pub outputs: Vec<Port>,
    /// How many nodes there are of each operator, the commonest first. Those of subgraphs count.
    pub operators: IndexMap<String, u64>,
}

/// An input or an output of a [`Graph`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// The type of its elements, if it is a tensor.
    pub dtype: Option<String>,
    /// Each axis as a number, a symbol such as `batch`, or `?`, if the file gives a shape.
    pub shape: Option<Vec<String>>,
}
