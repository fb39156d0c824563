//! From a pickle's graph to a tree of values.
//!
//! A shared node is lowered once and shared again, and a reference to a node that is still being
//! lowered becomes [`Value::Cycle`]. So the work is linear in the graph. What the tree would
//! *unfold* to is counted as well, and refused if a small file describes a huge one.

use std::sync::Arc;

use ckpt_pickle::{Node, NodeId, Object, Payload};
use foldhash::{HashMap, HashSet};

use super::ordinary::Ordinary;
use super::scan::danger;
use super::storage::{Storages, repeated_keys};
use super::tensors::Rebuilder;
use super::{Pickle, builtins, contents_of, max_values, numpy};
use crate::error::{Error, Result};
use crate::format::Contents;
use crate::model::{Bytes, Key, MAX_DEPTH, Map, Value};
use crate::source::Span;

/// A recorded call, with its parts lowered.
pub struct Call {
    /// Such as `collections.OrderedDict`.
    pub class: Arc<str>,
    pub args: Arc<[Value]>,
    pub appended: Vec<Value>,
    pub items: Vec<(Key, Value)>,
    pub states: Vec<Value>,
}

/// Lowers a whole pickle that lies `depth` values deep in another, if any.
pub fn contents(pickle: &Pickle, storages: &Storages<'_>, depth: usize) -> Result<Contents> {
    let mut lowering = Lowering::new(pickle, storages, shared_nodes(pickle), depth);
    let root = lowering.value(pickle.graph.root())?;
    let dangers =
        [danger::names(&pickle.graph), lowering.rebuilder.nested_dangers.clone()].concat();
    Ok(Contents { notes: lowering.rebuilder.notes(), dangers, ..contents_of(root) })
}

/// What each node that the root reaches is lowered to.
pub fn each_node(pickle: &Pickle, storages: &Storages<'_>) -> Result<HashMap<NodeId, Value>> {
    let mut lowering = Lowering::new(pickle, storages, vec![true; pickle.graph.nodes().len()], 0);
    lowering.value(pickle.graph.root())?;
    Ok(lowering.done.into_iter().map(|(id, lowered)| (id, lowered.value)).collect())
}

/// Which nodes are referred to more than once. Only those need remembering.
fn shared_nodes(pickle: &Pickle) -> Vec<bool> {
    let mut references = vec![0u8; pickle.graph.nodes().len()];
    let mut count = |id: NodeId| references[id.index()] = references[id.index()].saturating_add(1);
    count(pickle.graph.root());
    pickle.graph.nodes().iter().for_each(|node| node.for_each_edge(&mut count));
    references.into_iter().map(|references| references > 1).collect()
}

struct Lowering<'a> {
    pickle: &'a Pickle,
    rebuilder: Rebuilder<'a>,
    file: Arc<str>,
    shared: Vec<bool>,
    repeated_keys: HashSet<&'a str>,
    done: HashMap<NodeId, Lowered>,
    /// The items so far of the lists that are being lowered, so that each list is allocated once.
    items: Vec<Value>,
    unfolded: u64,
    max_unfolded: u64,
    depth: usize,
    deepest: usize,
}

#[derive(Clone)]
struct Lowered {
    value: Value,
    unfolded: u64,
    height: usize,
}

impl<'a> Lowering<'a> {
    fn new(
        pickle: &'a Pickle,
        storages: &'a Storages<'a>,
        shared: Vec<bool>,
        depth: usize,
    ) -> Self {
        let file: Arc<str> = pickle.bytes.file().into();
        Self {
            pickle,
            rebuilder: Rebuilder::new(storages, file.clone()),
            file,
            shared,
            repeated_keys: repeated_keys(&pickle.graph),
            done: HashMap::default(),
            items: Vec::new(),
            unfolded: 0,
            max_unfolded: max_values(&pickle.bytes),
            depth,
            deepest: depth,
        }
    }

    fn value(&mut self, id: NodeId) -> Result<Value> {
        let is_shared = self.shared[id.index()];
        if let Some(done) = is_shared.then(|| self.done.get(&id).cloned()).flatten() {
            return self.charge(done.unfolded, done.height).map(|()| done.value);
        }
        if is_shared {
            self.done.insert(id, Lowered { value: Value::Cycle, unfolded: 1, height: 0 });
        }
        let unfolded = self.unfolded;
        let deepest = std::mem::replace(&mut self.deepest, self.depth);
        self.charge(1, 1)?;
        self.depth += 1;
        let value = self.convert(&self.pickle.graph[id])?;
        self.depth -= 1;
        if is_shared {
            let unfolded = self.unfolded - unfolded;
            let height = self.deepest - self.depth;
            self.done.insert(id, Lowered { value: value.clone(), unfolded, height });
        }
        self.deepest = self.deepest.max(deepest);
        Ok(value)
    }

    fn charge(&mut self, unfolded: u64, height: usize) -> Result<()> {
        self.unfolded += unfolded;
        self.deepest = self.deepest.max(self.depth + height);
        if self.deepest > MAX_DEPTH {
            return Err(Error::unsupported(format!(
                "the pickle nests values more than {MAX_DEPTH} deep"
            )));
        }
        if self.unfolded > self.max_unfolded {
            let limit = self.max_unfolded;
            return Err(Error::unsupported(format!(
                "the pickle's shared references unfold to more than {limit} values"
            )));
        }
        Ok(())
    }

    /// Long text that is used many times is copied as often by whatever uses it.
    fn charge_text(&mut self, len: usize) -> Result<()> {
        self.charge(len as u64 / 64, 0)
    }

    fn convert(&mut self, node: &Node) -> Result<Value> {
        Ok(match node {
            Node::Bool(value) => Value::Bool(*value),
            Node::Int(value) => Value::Int(*value),
            Node::Float(value) => Value::Float(*value),
            Node::BigInt(bytes) => match ckpt_pickle::big_int_to_decimal(bytes) {
                Some(digits) => {
                    self.charge_text(digits.len()).map(|()| Value::BigInt(digits.into()))?
                }
                None => Value::Bytes(Bytes(Span::memory(&self.file, &**bytes))),
            },
            Node::Str(bytes) | Node::Py2Str(bytes) => {
                self.charge_text(bytes.len())?;
                Value::text_or_bytes(&self.file, bytes)
            }
            Node::Bytes(payload) | Node::ByteArray(payload) => Value::Bytes(Bytes(match payload {
                Payload::Inline(bytes) => Span::memory(&self.file, &**bytes),
                Payload::Deferred { offset, len } => self.pickle.bytes.slice(*offset, *len)?,
                _ => {
                    return Err(Error::unsupported(
                        "the pickle has an unknown kind of byte string",
                    ));
                }
            })),
            Node::Tuple(items) | Node::FrozenSet(items) => Value::List(self.values(items)?),
            Node::List(items) | Node::Set(items) => Value::List(self.values(items)?),
            Node::Dict(items) => builtins::dict(None, self.pairs(items)?),
            Node::Global(global) => {
                let name = builtins::global_name(global);
                self.charge_text(name.len())?;
                Value::Symbol(name.into())
            }
            Node::Extension(code) => Value::Symbol(format!("<extension {code}>").into()),
            Node::Persistent(id) => {
                let id = self.value(*id)?;
                self.rebuilder.persistent(&id).unwrap_or_else(|| {
                    Value::Map(Arc::new(Map {
                        class: Some("<persistent id>".into()),
                        entries: vec![(Value::Int(0), id)],
                    }))
                })
            }
            Node::Object(object) => self.object(object)?,
            _ => Value::None,
        })
    }

    fn object(&mut self, object: &Object) -> Result<Value> {
        // An edit wants a value for every node, and so takes them all as shared.
        if !self.shared[object.args.index()]
            && let Some(call) = Ordinary::of(&self.pickle.graph, object)
        {
            self.charge(call.value_count(), 4)?;
            let is_alone = !self.shared[call.reference.index()]
                && !self.repeated_keys.contains(&*call.storage.key);
            return Ok(Value::Tensor(self.rebuilder.ordinary(call, is_alone)));
        }
        let class = match self.value(object.callable)? {
            Value::Symbol(name) => name,
            other => other.to_string().into(),
        };
        let args = match self.value(object.args)? {
            Value::List(args) => args,
            other => [other].into(),
        };
        let mut call = Call {
            class,
            args,
            appended: self.values(object.appended.iter().chain(&object.added))?,
            items: self.pairs(&object.items)?,
            states: self.values(&object.states)?,
        };
        if let ckpt_pickle::Construction::NewWithKeywords(keywords) = object.construction {
            call.states.insert(0, self.value(keywords)?);
        }
        let known =
            self.rebuilder.rebuild(&call, self.depth).or_else(|| numpy::rebuild(&call, &self.file));
        Ok(known.unwrap_or_else(|| builtins::rebuild(call, &self.file)))
    }

    fn values<'i, C: FromIterator<Value>>(
        &mut self,
        ids: impl IntoIterator<Item = &'i NodeId>,
    ) -> Result<C> {
        let start = self.items.len();
        for &id in ids {
            let item = self.value(id)?;
            self.items.push(item);
        }
        Ok(self.items.drain(start..).collect())
    }

    fn pairs(&mut self, pairs: &[(NodeId, NodeId)]) -> Result<Vec<(Key, Value)>> {
        pairs.iter().map(|&(key, value)| Ok((self.value(key)?, self.value(value)?))).collect()
    }
}
