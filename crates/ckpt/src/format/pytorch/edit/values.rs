//! The nodes for new values, made like the nodes that they replace.

use ckpt_pickle::{Construction, Node, NodeId, Payload};
use foldhash::{HashMap, HashSet};

use super::route::{Edge, Route, Router};
use super::splice::Splice;
use crate::error::{Error, Result};
use crate::format::pytorch::build::{Builder, Storage};
use crate::format::pytorch::numpy;
use crate::model::edit::{Action, Edit, Typing};
use crate::model::{Key, Map, Tensor, Value};
use crate::source::{Overlay, Span};
use crate::transform::fit;

const FIRST_ARGUMENT: [Edge; 2] = [Edge::Args, Edge::Item(0)];

/// Where a pickle's tensors keep their data.
#[derive(Clone, Copy, PartialEq)]
pub enum Container {
    Zip,
    Legacy,
    Bare,
}

type RoutedSplices = Vec<(Route, Splice)>;

pub struct Maker<'a> {
    pub router: Router<'a>,
    pub builder: Builder,
    container: Container,
    taken_keys: HashSet<String>,
    /// The new storages, by key.
    pub storages: Vec<(String, Tensor)>,
    /// What has been done to a node, so that keys which share it can go on sharing.
    done: HashMap<(NodeId, String), RoutedSplices>,
}

impl<'a> Maker<'a> {
    pub fn new(router: Router<'a>, container: Container, taken_keys: HashSet<String>) -> Self {
        let builder = Builder::new(router.graph.clone());
        Self {
            router,
            builder,
            container,
            taken_keys,
            storages: Vec::new(),
            done: HashMap::default(),
        }
    }

    /// The changes that make `edit`, by their routes from the root.
    pub fn changes(&mut self, edit: &Edit) -> Result<RoutedSplices> {
        let (id, member) = self.router.find(self.router.graph.root(), &edit.path)?;
        let fixed = |what: &str| {
            Error::invalid(format!(
                "its place is fixed by its object's class, so it cannot be {what}"
            ))
        };
        let (key, value, typing) = match &edit.action {
            Action::Remove => {
                return Ok(vec![(member.entry.ok_or_else(|| fixed("deleted"))?, Splice::Remove)]);
            }
            Action::Rename(key) => {
                return Ok(vec![(
                    member.key.ok_or_else(|| fixed("renamed"))?,
                    Splice::Replace(self.plain(key)?),
                )]);
            }
            Action::Put(value, typing) => (None, value, *typing),
            Action::Insert(key, value, typing) => (Some(key), value, *typing),
        };
        let signature =
            if value.holds_tensors() { None } else { serde_json::to_string(&(key, value)).ok() };
        let changes = match signature.clone().and_then(|signature| self.done.get(&(id, signature)))
        {
            Some(changes) => changes.clone(),
            None => match key {
                Some(key) => self.insert(id, key, value)?,
                None => self.put(id, value, typing)?,
            },
        };
        self.done.extend(signature.map(|signature| ((id, signature), changes.clone())));
        Ok(under(&member.value, changes))
    }

    fn insert(&mut self, id: NodeId, key: &Key, value: &Value) -> Result<RoutedSplices> {
        let route = self.router.entries_of(id);
        let route =
            route.ok_or_else(|| Error::unsupported("its object keeps no fields to add to"))?;
        Ok(vec![(route, Splice::Insert(self.plain(key)?, self.plain(value)?))])
    }

    fn put(&mut self, id: NodeId, value: &Value, typing: Typing) -> Result<RoutedSplices> {
        let old = self.router.value(id).clone();
        let callee = self.router.callee(id).to_owned();
        let new = match (&self.router.graph[id], value) {
            (_, Value::Tensor(tensor)) if old.as_tensor().is_some() => {
                return self.put_tensor(id, tensor);
            }
            _ if typing != Typing::Kept => self.plain(value)?,
            (_, Value::List(items))
                if old.as_list().is_some_and(|old| old.len() == items.len()) =>
            {
                let mut changes = Vec::new();
                for (at, item) in items.iter().enumerate() {
                    let (child, member) = self.router.find(id, &[at])?;
                    changes.extend(under(&member.value, self.put(child, item, typing)?));
                }
                return Ok(changes);
            }
            (Node::Tuple(_), Value::List(items)) => {
                self.all(items).map(|items| self.push(Node::Tuple(items.into())))?
            }
            (Node::Set(_), Value::List(items)) => {
                self.all(items).map(|items| self.push(Node::Set(items)))?
            }
            (Node::FrozenSet(_), Value::List(items)) => {
                self.all(items).map(|items| self.push(Node::FrozenSet(items.into())))?
            }
            (Node::Py2Str(_), _) => self.push(Node::Py2Str(bytes_of(value)?.into())),
            (Node::ByteArray(_), _) => {
                self.push(Node::ByteArray(Payload::Inline(bytes_of(value)?.into())))
            }
            (Node::Object(_), _) if callee.ends_with("multiarray.scalar") => {
                return self.put_numpy_scalar(id, value);
            }
            (Node::Object(_), Value::Bytes(_)) if callee != "builtins.bytearray" => {
                self.plain(value)?
            }
            (Node::Object(_), Value::Bytes(_)) => {
                self.plain(value).map(|bytes| self.builder.call(&callee, vec![bytes]))?
            }
            (Node::Object(object), _) => {
                // `torch.Size`, and a set in protocol 2, wrap a sequence.
                let inner = self
                    .router
                    .follow(id, &FIRST_ARGUMENT)
                    .filter(|&inner| self.router.value(inner).as_list().is_some());
                if !object.appended.is_empty() || callee.starts_with("numpy.") {
                    return Err(cannot_keep(&callee));
                }
                return Ok(under(
                    &FIRST_ARGUMENT,
                    self.put(inner.ok_or_else(|| cannot_keep(&callee))?, value, typing)?,
                ));
            }
            _ => self.plain(value)?,
        };
        Ok(vec![(Vec::new(), Splice::Replace(new))])
    }

    fn put_numpy_scalar(&mut self, id: NodeId, value: &Value) -> Result<RoutedSplices> {
        let argument = |at| self.router.follow(id, &[Edge::Args, Edge::Item(at)]);
        let descr = argument(0).and_then(|dtype| numpy::descr(self.router.value(dtype)));
        let (Some(crate::format::numpy::Descr::Number { dtype, big_endian }), Some(data)) =
            (descr, argument(1))
        else {
            return Err(cannot_keep("NumPy scalar"));
        };
        let mut bytes = fit::number(value, dtype)?;
        if big_endian {
            ckpt_numeric::swap_bytes(dtype, &mut bytes);
        }
        Ok(under(&[Edge::Args, Edge::Item(1)], self.put_bytes(data, bytes)?))
    }

    fn put_bytes(&mut self, id: NodeId, bytes: Vec<u8>) -> Result<RoutedSplices> {
        self.put(id, &Value::Bytes(crate::model::Bytes(Span::new_bytes(bytes))), Typing::Kept)
    }

    fn put_tensor(&mut self, id: NodeId, tensor: &Tensor) -> Result<RoutedSplices> {
        if let Some((route, data, old)) = self.embedded_data(id, 0) {
            let target = self
                .router
                .value(id)
                .as_tensor()
                .filter(|old| (old.dtype(), old.shape()) == (tensor.dtype(), tensor.shape()));
            let target = target.ok_or_else(|| {
                Error::invalid("an array inside a pickle must keep its dtype and shape")
            })?;
            let bytes =
                Overlay::after(&old, target.overwrite(0, &tensor.bytes())?)?.span()?.to_vec()?;
            return Ok(under(&route, self.put_bytes(data, bytes)?));
        }
        if let Some(data) = self.router.follow(id, &FIRST_ARGUMENT)
            && self.router.callee(id).contains("._rebuild_parameter")
        {
            return Ok(under(&FIRST_ARGUMENT, self.put_tensor(data, tensor)?));
        }
        let at = |route: &[Edge]| {
            self.router.follow(id, route).map(|node| self.router.value(node).clone())
        };
        let device = at(&[Edge::Args, Edge::Item(0), Edge::Id, Edge::Item(3)]);
        let requires_grad = matches!(at(&[Edge::Args, Edge::Item(4)]), Some(Value::Bool(true)));
        let new = self.tensor(
            tensor,
            device.as_ref().and_then(Value::as_str).unwrap_or("cpu"),
            requires_grad,
        )?;
        Ok(vec![(Vec::new(), Splice::Replace(new))])
    }

    /// For a NumPy array, or a tensor in a bare pickle, the byte string that has its values.
    fn embedded_data(&self, id: NodeId, depth: usize) -> Option<(Route, NodeId, Span)> {
        const PLACES: [&[Edge]; 3] = [
            &FIRST_ARGUMENT,
            &[Edge::State(0), Edge::Item(4)],
            &[Edge::Args, Edge::Item(2), Edge::Item(0)],
        ];
        PLACES.into_iter().rev().find_map(|place| {
            let inner = self.router.follow(id, place)?;
            match self.router.value(inner) {
                Value::Bytes(bytes) => Some((place.to_vec(), inner, bytes.0.clone())),
                Value::Tensor(_) if depth < 4 => {
                    let (route, data, bytes) = self.embedded_data(inner, depth + 1)?;
                    Some(([place, &route].concat(), data, bytes))
                }
                _ => None,
            }
        })
    }

    fn tensor(&mut self, tensor: &Tensor, device: &str, requires_grad: bool) -> Result<NodeId> {
        if self.container == Container::Bare {
            return Err(Error::unsupported("a bare pickle has no place for a new tensor"));
        }
        let numbers = self.taken_keys.len()..;
        let key = numbers
            .map(|number| number.to_string())
            .find(|key| !self.taken_keys.contains(key))
            .unwrap_or_default();
        self.taken_keys.insert(key.clone());
        let storage = Storage { key: &key, device, is_legacy: self.container == Container::Legacy };
        let node = self.builder.tensor(tensor, &storage, requires_grad)?;
        self.storages.push((key, tensor.clone()));
        Ok(node)
    }

    pub fn plain(&mut self, value: &Value) -> Result<NodeId> {
        match value {
            Value::List(items) => self.all(items).map(|items| self.push(Node::List(items))),
            Value::Tensor(tensor) => self.tensor(tensor, "cpu", false),
            Value::Map(map) => self.map(map),
            leaf => self.builder.plain(leaf),
        }
    }

    /// An object has its arguments under numbers, and its attributes under names.
    fn map(&mut self, map: &Map) -> Result<NodeId> {
        if map.class() == Some("torch.Size") {
            let sizes = self
                .builder
                .ints(map.entries().iter().filter_map(|(_, size)| Some(size.as_u64()? as i64)));
            return Ok(self.builder.call("torch.Size", vec![sizes]));
        }
        let pair = |(key, value): &(Key, Value)| Ok((self.plain(key)?, self.plain(value)?));
        let pairs = map.entries().iter().map(pair).collect::<Result<Vec<_>>>()?;
        Ok(match map.class() {
            None => self.push(Node::Dict(pairs)),
            Some("collections.OrderedDict") => self.builder.ordered_dict(pairs),
            Some(class) => {
                let (args, fields) = pairs.split_at(
                    map.entries().iter().take_while(|(key, _)| key.as_u64().is_some()).count(),
                );
                let state = (!fields.is_empty()).then(|| self.push(Node::Dict(fields.to_vec())));
                let args = args.iter().map(|&(_, value)| value).collect();
                self.builder
                    .object(Construction::New, class, args, |object| object.states.extend(state))
            }
        })
    }

    fn all(&mut self, items: &[Value]) -> Result<Vec<NodeId>> {
        items.iter().map(|item| self.plain(item)).collect()
    }

    fn push(&mut self, node: Node) -> NodeId {
        self.builder.graph.push(node)
    }
}

fn under(base: &[Edge], changes: RoutedSplices) -> RoutedSplices {
    changes.into_iter().map(|(route, splice)| ([base, &route].concat(), splice)).collect()
}

fn bytes_of(value: &Value) -> Result<Vec<u8>> {
    match value {
        Value::Bytes(bytes) => bytes.to_vec(),
        other => Ok(other.as_key().into_owned().into()),
    }
}

fn cannot_keep(class: &str) -> Error {
    Error::unsupported(format!("it is a {class}, which cannot be given this value"))
        .with_help("to change its type, state one, as in KEY:json=VALUE")
}
