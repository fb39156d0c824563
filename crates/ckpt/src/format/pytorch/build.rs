//! Adding to a pickle's graph the nodes that Python would have pickled.

use ckpt_numeric::DType;
use ckpt_pickle::{Construction, Global, Graph, Node, NodeId, Object, Payload};
use foldhash::HashMap;

use super::storage;
use crate::error::{Error, Result};
use crate::model::{Tensor, Value, row_major_strides};

pub struct Builder {
    pub graph: Graph,
    /// Strings and globals, which are written once and then fetched from the memo.
    strings: HashMap<String, NodeId>,
    globals: HashMap<String, NodeId>,
}

/// How a tensor's pickle names its storage.
pub struct Storage<'a> {
    pub key: &'a str,
    pub device: &'a str,
    pub is_legacy: bool,
}

impl Builder {
    pub fn new(graph: Graph) -> Self {
        Self { graph, strings: HashMap::default(), globals: HashMap::default() }
    }

    /// The call that rebuilds `tensor` from a storage that holds its bytes and no others.
    pub fn tensor(
        &mut self,
        tensor: &Tensor,
        storage: &Storage<'_>,
        requires_grad: bool,
    ) -> Result<NodeId> {
        let dtype = tensor.dtype();
        let mut shape = tensor.shape().to_vec();
        let name = dtype
            .torch_name()
            .ok_or_else(|| Error::unsupported(format!("torch has no {dtype}")))?;
        // torch's element of F4 is a byte that holds two values.
        if dtype == DType::F4 {
            let last = shape.last_mut().filter(|last| last.is_multiple_of(2));
            *last
                .ok_or_else(|| Error::unsupported("torch cannot hold F4 rows of odd length"))? /= 2;
        }
        let class = storage::class(dtype).unwrap_or("storage.UntypedStorage");
        let mut id = vec![
            self.text("storage"),
            self.global(&format!("torch.{class}")),
            self.text(storage.key),
            self.text(storage.device),
            self.graph.push(Node::Int(storage::count(tensor) as i64)),
        ];
        id.extend(storage.is_legacy.then(|| self.graph.push(Node::None)));
        let id = self.graph.push(Node::Tuple(id.into()));
        let mut args = vec![
            self.graph.push(Node::Persistent(id)),
            self.graph.push(Node::Int(0)),
            self.ints(shape.iter().map(|&size| size as i64)),
            self.ints(row_major_strides(&shape).into_iter()),
            self.graph.push(Node::Bool(requires_grad)),
            self.ordered_dict(Vec::new()),
        ];
        if storage::class(dtype).is_some() {
            return Ok(self.call("torch._utils._rebuild_tensor_v2", args));
        }
        args.push(self.global(&format!("torch.{name}")));
        Ok(self.call("torch._utils._rebuild_tensor_v3", args))
    }

    /// A value with no tensors and no objects in it.
    pub fn plain(&mut self, value: &Value) -> Result<NodeId> {
        let node = match value {
            Value::None => Node::None,
            Value::Bool(value) => Node::Bool(*value),
            Value::Int(value) => Node::Int(*value),
            Value::Float(value) => Node::Float(*value),
            Value::Float32(value) => Node::Float((*value).into()),
            Value::BigInt(digits) => ckpt_pickle::int_from_decimal(digits)
                .ok_or_else(|| Error::invalid("it has too many digits"))?,
            Value::Str(text) => return Ok(self.text(text)),
            Value::Symbol(name) => return Ok(self.global(name)),
            Value::Bytes(bytes) => return Ok(self.bytes(bytes.to_vec()?)),
            Value::List(_) | Value::Packed(_) => {
                let items = value.as_list().unwrap_or_default();
                Node::List(items.iter().map(|item| self.plain(item)).collect::<Result<_>>()?)
            }
            Value::Map(map) if map.class().is_none() => {
                let pair =
                    |(key, value): &(Value, Value)| Ok((self.plain(key)?, self.plain(value)?));
                Node::Dict(map.entries().iter().map(pair).collect::<Result<_>>()?)
            }
            Value::Map(_) | Value::Tensor(_) => {
                return Err(Error::unsupported(format!("{value} is not a plain value")));
            }
            Value::Cycle => {
                return Err(Error::unsupported("a value that holds itself cannot be copied"));
            }
        };
        Ok(self.graph.push(node))
    }

    pub fn ordered_dict(&mut self, items: Vec<(NodeId, NodeId)>) -> NodeId {
        self.object(Construction::Call, "collections.OrderedDict", Vec::new(), |object| {
            object.items = items
        })
    }

    pub fn call(&mut self, function: &str, args: Vec<NodeId>) -> NodeId {
        self.object(Construction::Call, function, args, |_| {})
    }

    pub fn object(
        &mut self,
        construction: Construction,
        class: &str,
        args: Vec<NodeId>,
        fill: impl FnOnce(&mut Object),
    ) -> NodeId {
        let mut object = Object::new(
            construction,
            self.global(class),
            self.graph.push(Node::Tuple(args.into())),
        );
        fill(&mut object);
        self.graph.push(Node::Object(Box::new(object)))
    }

    pub fn global(&mut self, path: &str) -> NodeId {
        let (module, name) = path.rsplit_once('.').unwrap_or(("builtins", path));
        let new = || {
            self.graph
                .push(Node::Global(Box::new(Global { module: module.into(), name: name.into() })))
        };
        *self.globals.entry(path.to_owned()).or_insert_with(new)
    }

    pub fn text(&mut self, text: &str) -> NodeId {
        let new = || self.graph.push(Node::Str(text.as_bytes().into()));
        *self.strings.entry(text.to_owned()).or_insert_with(new)
    }

    /// Protocol 2 has no opcode for bytes, and spells them as text.
    pub fn bytes(&mut self, bytes: Vec<u8>) -> NodeId {
        if self.graph.protocol() >= 3 {
            return self.graph.push(Node::Bytes(Payload::Inline(bytes.into())));
        }
        let text: String = bytes.into_iter().map(char::from).collect();
        let args = vec![self.graph.push(Node::Str(text.into_bytes().into())), self.text("latin1")];
        self.call("_codecs.encode", args)
    }

    pub fn ints(&mut self, values: impl Iterator<Item = i64>) -> NodeId {
        let items = values.map(|value| self.graph.push(Node::Int(value))).collect();
        self.graph.push(Node::Tuple(items))
    }
}
