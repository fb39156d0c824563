//! The call by which torch saves an ordinary tensor, read straight from the graph.
//!
//! Nearly all of a large pickle is such calls, and lowering their twenty parts to values would take
//! most of the time to open it. Any call that differs at all is left to the general way.

use ckpt_pickle::{Construction, Graph, Node, NodeId, Object};

use super::storage::{StorageId, short_text};

/// `_rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, OrderedDict())`.
pub struct Ordinary<'a> {
    /// The node that refers to the storage.
    pub reference: NodeId,
    pub storage: StorageId<'a>,
    pub offset: u64,
    pub shape: Vec<u64>,
    pub strides: Vec<u64>,
}

impl<'a> Ordinary<'a> {
    pub fn of(graph: &'a Graph, call: &Object) -> Option<Self> {
        let args = arguments(graph, call, ["torch._utils", "_rebuild_tensor_v2"])?;
        let &[reference, offset, shape, strides, requires_grad, hooks] = args else { return None };
        let (Node::Persistent(storage), Node::Bool(_), Node::Object(hooks)) =
            (&graph[reference], &graph[requires_grad], &graph[hooks])
        else {
            return None;
        };
        arguments(graph, hooks, ["collections", "OrderedDict"]).filter(|args| args.is_empty())?;
        Some(Self {
            reference,
            storage: storage_id(graph, *storage)?,
            offset: size(graph, offset)?,
            shape: sizes(graph, shape)?,
            strides: sizes(graph, strides)?,
        })
    }

    /// About how many values the general way would have made of it.
    pub fn value_count(&self) -> u64 {
        (16 + self.shape.len() + self.strides.len()) as u64
    }
}

/// Those of a call of `function`, if nothing is done to its result.
fn arguments<'a>(graph: &'a Graph, call: &Object, function: [&str; 2]) -> Option<&'a [NodeId]> {
    let Node::Global(global) = &graph[call.callable] else { return None };
    let is_untouched = *call == Object::new(Construction::Call, call.callable, call.args);
    if !is_untouched || [&*global.module, &*global.name] != function {
        return None;
    }
    tuple(graph, call.args)
}

fn storage_id(graph: &Graph, id: NodeId) -> Option<StorageId<'_>> {
    let (&[kind, class, key, device, count], rest) = tuple(graph, id)?.split_first_chunk()?;
    // A legacy file has a sixth field, for a part of the storage.
    if rest.len() > 1 || rest.iter().any(|&part| graph[part] != Node::None) {
        return None;
    }
    let (Node::Str(kind), Node::Global(class), Node::Str(_)) =
        (&graph[kind], &graph[class], &graph[device])
    else {
        return None;
    };
    if **kind != *b"storage" {
        return None;
    }
    let key = short_text(graph, key)?;
    StorageId::whole(&class.name, key.into(), size(graph, count)?).ok()
}

fn sizes(graph: &Graph, id: NodeId) -> Option<Vec<u64>> {
    tuple(graph, id)?.iter().map(|&id| size(graph, id)).collect()
}

fn size(graph: &Graph, id: NodeId) -> Option<u64> {
    if let Node::Int(size) = graph[id] { size.try_into().ok() } else { None }
}

fn tuple(graph: &Graph, id: NodeId) -> Option<&[NodeId]> {
    if let Node::Tuple(items) = &graph[id] { Some(items) } else { None }
}
