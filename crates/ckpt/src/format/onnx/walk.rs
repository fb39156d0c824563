//! Going through a graph, its nodes and the graphs inside those, for tensors and operators.

use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;

use super::tensor::{FLOAT, INT64, Repeated, TensorProto};
use crate::error::{Error, Result};
use crate::format::protobuf::{Protobuf, WireField};
use crate::format::require_tensor_count;

/// protobuf's own parsers stop at 100 messages, and each graph takes three.
const MAX_DEPTH: usize = 64;

pub enum TensorValues {
    Dense(TensorProto),
    Sparse { values: TensorProto, indices: TensorProto, shape: Vec<u64> },
}

impl TensorValues {
    pub fn parts(&self) -> Vec<&TensorProto> {
        match self {
            Self::Dense(tensor) => vec![tensor],
            Self::Sparse { values, indices, .. } => vec![values, indices],
        }
    }
}

pub struct FoundTensor {
    pub name: String,
    pub values: TensorValues,
    pub scope: Enclosure,
    pub is_initializer: bool,
}

/// The graph or the function that something is in.
#[derive(Clone, Default)]
pub struct Enclosure {
    /// The attribute that a graph is the value of, such as `then_branch`, or a function's name.
    pub name: Rc<str>,
    pub depth: usize,
}

pub struct GraphWalk<'a> {
    pub proto: &'a Protobuf,
    pub found: Vec<FoundTensor>,
    pub operators: HashMap<String, u64>,
    /// The main graph's `ValueInfoProto`s.
    pub inputs: Vec<Range<u64>>,
    pub outputs: Vec<Range<u64>>,
}

impl<'a> GraphWalk<'a> {
    pub fn new(proto: &'a Protobuf) -> Self {
        Self {
            proto,
            found: Vec::new(),
            operators: HashMap::default(),
            inputs: Vec::new(),
            outputs: Vec::new(),
        }
    }

    pub fn graph(&mut self, graph: Range<u64>, scope: &Enclosure) -> Result<()> {
        if scope.depth > MAX_DEPTH {
            return Err(Error::unsupported(format!(
                "graphs are nested more than {MAX_DEPTH} deep"
            )));
        }
        let proto = self.proto;
        proto.fields(graph, &mut |number, field| {
            let WireField::Bytes(message) = field else { return Ok(()) };
            match number {
                1 => self.node(message, scope)?,
                5 => {
                    self.add(None, TensorValues::Dense(TensorProto::read(proto, message)?), scope)?
                }
                11 if scope.depth == 0 => self.inputs.push(message),
                12 if scope.depth == 0 => self.outputs.push(message),
                15 => self.add(None, sparse(proto, message)?, scope)?,
                _ => {}
            }
            Ok(())
        })
    }

    pub fn function(&mut self, function: Range<u64>) -> Result<()> {
        let proto = self.proto;
        let scope = Enclosure { name: proto.find_text(function.clone(), 1)?.into(), depth: 1 };
        proto.fields(function, &mut |number, field| match (number, field) {
            (7, WireField::Bytes(node)) => self.node(node, &scope),
            _ => Ok(()),
        })
    }

    /// An initializer has its own name, and a constant has that of its node's `output`.
    fn add(&mut self, output: Option<&str>, values: TensorValues, scope: &Enclosure) -> Result<()> {
        let name = output.unwrap_or(&values.parts()[0].name).to_owned();
        let is_initializer = output.is_none();
        self.found.push(FoundTensor { name, values, scope: scope.clone(), is_initializer });
        require_tensor_count(self.found.len() as u64)
    }

    fn node(&mut self, node: Range<u64>, scope: &Enclosure) -> Result<()> {
        let proto = self.proto;
        let mut operator = String::new();
        let mut domain = String::new();
        let mut output = None;
        let mut attributes = Vec::new();
        proto.fields(node, &mut |number, field| {
            match (number, field) {
                (2, WireField::Bytes(name)) => output = output.take().or(Some(name)),
                (4, WireField::Bytes(name)) => operator = proto.text(name)?,
                (5, WireField::Bytes(attribute)) => attributes.push(attribute),
                (7, WireField::Bytes(name)) => domain = proto.text(name)?,
                _ => {}
            }
            Ok(())
        })?;
        if !matches!(&*domain, "" | super::DEFAULT_DOMAIN) {
            operator = format!("{domain}.{operator}");
        }
        let mut output = if operator == "Constant" { output } else { None };
        for attribute in attributes {
            let name = proto.find_text(attribute.clone(), 1)?;
            if let Some(range) = output.clone()
                && let Some(values) = constant(proto, &name, attribute.clone())?
            {
                self.add(Some(&proto.text(range)?), values, scope)?;
                output = None;
            }
            let inner = Enclosure { name: name.into(), depth: scope.depth + 1 };
            proto.fields(attribute, &mut |number, field| match (number, field) {
                (6 | 11, WireField::Bytes(graph)) => self.graph(graph, &inner),
                _ => Ok(()),
            })?;
        }
        *self.operators.entry(operator).or_default() += 1;
        Ok(())
    }
}

/// The tensor in an attribute of a Constant node.
fn constant(proto: &Protobuf, name: &str, attribute: Range<u64>) -> Result<Option<TensorValues>> {
    let (data_type, wanted, is_list) = match name {
        "value" => {
            let tensor = proto.find(attribute, 5)?.map(|it| TensorProto::read(proto, it));
            return Ok(tensor.transpose()?.map(TensorValues::Dense));
        }
        "sparse_value" => {
            return proto.find(attribute, 22)?.map(|it| sparse(proto, it)).transpose();
        }
        "value_float" => (FLOAT, 2, false),
        "value_int" => (INT64, 3, false),
        "value_floats" => (FLOAT, 7, true),
        "value_ints" => (INT64, 8, true),
        _ => return Ok(None),
    };
    let mut values = Repeated::default();
    let mut has_any = false;
    proto.fields(attribute, &mut |number, field| {
        has_any |= number == wanted;
        if number == wanted { values.push(proto, field) } else { Ok(()) }
    })?;
    // In a function, an attribute may only refer to one of the caller's.
    let tensor = has_any.then(|| TensorProto::of_numbers(&proto.file, data_type, values, is_list));
    Ok(tensor.transpose()?.map(TensorValues::Dense))
}

fn sparse(proto: &Protobuf, message: Range<u64>) -> Result<TensorValues> {
    let part =
        |number| TensorProto::read(proto, proto.find(message.clone(), number)?.unwrap_or(0..0));
    let mut dims = Repeated::default();
    proto.fields(message.clone(), &mut |number, field| {
        if number == 3 { dims.push(proto, field) } else { Ok(()) }
    })?;
    Ok(TensorValues::Sparse {
        values: part(1)?,
        indices: part(2)?,
        shape: dims.sizes(&proto.file)?,
    })
}
