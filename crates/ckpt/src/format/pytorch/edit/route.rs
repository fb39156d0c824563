//! From a path through values to a route through the graph that they were lowered from.
//!
//! This mirrors how `builtins` orders an object's children. Every step is held against the lowered
//! value, so a case that it does not know is refused and never mistaken.

use ckpt_pickle::{Construction, Graph, Node, NodeId, Object};
use foldhash::HashMap;

use crate::error::{Error, Result};
use crate::format::pytorch::storage::Storages;
use crate::format::pytorch::{Pickle, builtins, lower};
use crate::model::{Key, Value};

/// One edge out of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Edge {
    /// Of a sequence, or of what is appended to an object.
    Item(usize),
    /// Of a dict, or of what is set in an object.
    Key(usize),
    Value(usize),
    Args,
    Keywords,
    State(usize),
    /// Of a persistent reference.
    Id,
}

pub type Route = Vec<Edge>;

impl Edge {
    pub fn get(self, node: &Node) -> Option<NodeId> {
        match (self, node) {
            (Self::Item(at), Node::List(items) | Node::Set(items)) => items.get(at).copied(),
            (Self::Item(at), Node::Tuple(items) | Node::FrozenSet(items)) => items.get(at).copied(),
            (Self::Item(at), Node::Object(object)) => object.appended.get(at).copied(),
            (Self::Key(at), _) => Some(pairs(node).get(at)?.0),
            (Self::Value(at), _) => Some(pairs(node).get(at)?.1),
            (Self::Args, Node::Object(object)) => Some(object.args),
            (Self::State(at), Node::Object(object)) => object.states.get(at).copied(),
            (Self::Keywords, Node::Object(object)) => match object.construction {
                Construction::NewWithKeywords(keywords) => Some(keywords),
                _ => None,
            },
            (Self::Id, Node::Persistent(id)) => Some(*id),
            _ => None,
        }
    }
}

fn pairs(node: &Node) -> &[(NodeId, NodeId)] {
    match node {
        Node::Dict(items) => items,
        Node::Object(object) => &object.items,
        _ => &[],
    }
}

/// A child of a value, with the routes from its parent's node.
#[derive(Clone)]
pub struct RoutedChild {
    name: Key,
    pub value: Route,
    pub key: Option<Route>,
    /// What to take out in order to remove it. A constructor cannot lose an argument.
    pub entry: Option<Route>,
}

impl RoutedChild {
    fn under(self, base: &[Edge]) -> Self {
        let join = |route: Route| [base, &route].concat();
        Self {
            name: self.name,
            value: join(self.value),
            key: self.key.map(join),
            entry: self.entry.map(join),
        }
    }
}

pub struct Router<'a> {
    pub graph: &'a Graph,
    values: HashMap<NodeId, Value>,
    members: HashMap<NodeId, Vec<RoutedChild>>,
}

impl<'a> Router<'a> {
    pub fn new(pickle: &'a Pickle) -> Result<Self> {
        Ok(Self {
            graph: &pickle.graph,
            values: lower::each_node(pickle, &Storages::none())?,
            members: HashMap::default(),
        })
    }

    pub fn value(&self, id: NodeId) -> &Value {
        self.values.get(&id).unwrap_or(&Value::None)
    }

    pub fn follow(&self, from: NodeId, route: &[Edge]) -> Option<NodeId> {
        route.iter().try_fold(from, |id, slot| slot.get(&self.graph[id]))
    }

    /// The function or class of a call.
    pub fn callee(&self, id: NodeId) -> &str {
        match &self.graph[id] {
            Node::Object(object) => match self.value(object.callable) {
                Value::Symbol(name) => name,
                _ => "",
            },
            _ => "",
        }
    }

    /// The node at `path` from `from`, with the routes from there.
    pub fn find(&mut self, from: NodeId, path: &[usize]) -> Result<(NodeId, RoutedChild)> {
        let (mut id, mut found) =
            (from, RoutedChild { name: Value::None, value: Vec::new(), key: None, entry: None });
        for &position in path {
            if !self.members.contains_key(&id) {
                self.members.insert(id, self.checked_members(id).unwrap_or_default());
            }
            let unknown = || {
                Error::unsupported(format!(
                    "it is inside a {}, which cannot be edited",
                    self.callee(id)
                ))
            };
            let member = self.members[&id].get(position).ok_or_else(unknown)?.clone();
            let child = self.follow(id, &member.value).ok_or_else(unknown)?;
            (id, found) = (child, member.under(&found.value));
        }
        Ok((id, found))
    }

    fn checked_members(&self, id: NodeId) -> Option<Vec<RoutedChild>> {
        let all = self.members_of(id);
        let value = self.value(id);
        if let Some(items) = value.as_list() {
            return Some(all).filter(|all| all.len() == items.len());
        }
        let numbered =
            all.iter().zip(0..).map(|(member, at)| (member.name.clone(), Value::Int(at)));
        let distinct = builtins::dict(None, numbered.collect());
        let pairs = distinct.entries().iter().zip(value.entries());
        let member = |((name, at), (lowered, _)): (&(Key, Value), &(Key, Value))| {
            if name.as_key() != lowered.as_key() {
                return None;
            }
            all.get(at.as_u64()? as usize).cloned()
        };
        if distinct.entries().len() != value.entries().len() {
            return None;
        }
        pairs.map(member).collect()
    }

    fn members_of(&self, id: NodeId) -> Vec<RoutedChild> {
        let node = &self.graph[id];
        let items = (0..).map_while(|at| Edge::Item(at).get(node).map(|_| vec![Edge::Item(at)]));
        let items = items.map(|route| RoutedChild {
            name: Value::None,
            value: route.clone(),
            key: None,
            entry: Some(route),
        });
        let pair = |(at, &(key, _)): (usize, &(NodeId, NodeId))| RoutedChild {
            name: self.value(key).clone(),
            value: vec![Edge::Value(at)],
            key: Some(vec![Edge::Key(at)]),
            entry: Some(vec![Edge::Value(at)]),
        };
        let pairs = pairs(node).iter().enumerate().map(pair);
        let Node::Object(object) = node else { return items.chain(pairs).collect() };

        let first_argument = [Edge::Args, Edge::Item(0)];
        if self.callee(id).starts_with("torch.jit._pickle.") {
            return self.inside(id, &first_argument);
        }
        match self.value(id).class() {
            None if self.value(id).as_list().is_some() => {
                self.inside(id, &first_argument).into_iter().chain(items).collect()
            }
            None => {
                let attributes = self
                    .attributes(id, object)
                    .into_iter()
                    .filter(|member| member.name.as_str() != Some("_metadata"));
                let initial = self
                    .inside(id, &first_argument)
                    .into_iter()
                    .filter_map(|member| self.as_pair(id, member));
                initial.chain(pairs).chain(attributes).collect()
            }
            Some(_) => {
                let arguments = if self.callee(id).starts_with("copyreg.") {
                    Vec::new()
                } else {
                    self.inside(id, &[Edge::Args])
                };
                let positional = arguments
                    .into_iter()
                    .map(|member| RoutedChild { entry: None, ..member })
                    .chain(items);
                let positional = positional
                    .zip(0..)
                    .map(|(member, at)| RoutedChild { name: Value::Int(at), ..member });
                positional.chain(pairs).chain(self.attributes(id, object)).collect()
            }
        }
    }

    /// The members of the plain container at `route`.
    fn inside(&self, id: NodeId, route: &[Edge]) -> Vec<RoutedChild> {
        let inner = self.follow(id, route).filter(|&inner| {
            matches!(self.value(inner), Value::List(_) | Value::Map(_)) && inner != id
        });
        inner
            .map(|inner| self.members_of(inner))
            .unwrap_or_default()
            .into_iter()
            .map(|member| member.under(route))
            .collect()
    }

    /// Python 2 passes a dict's items as a list of pairs.
    fn as_pair(&self, id: NodeId, member: RoutedChild) -> Option<RoutedChild> {
        if member.key.is_some() {
            return Some(member);
        }
        let [key, value] = [0, 1].map(|at| [&member.value[..], &[Edge::Item(at)]].concat());
        Some(RoutedChild {
            name: self.value(self.follow(id, &key)?).clone(),
            value,
            key: Some(key),
            entry: member.entry,
        })
    }

    fn attributes(&self, id: NodeId, object: &Object) -> Vec<RoutedChild> {
        let states = [Edge::Keywords].into_iter().chain((0..object.states.len()).map(Edge::State));
        let of_state = |slot: Edge| {
            let state = self.follow(id, &[slot]).map_or(&Value::None, |state| self.value(state));
            match &builtins::fields(state)[..] {
                [(name, _)] if name.as_str() == Some("__state__") => {
                    vec![RoutedChild {
                        name: name.clone(),
                        value: vec![slot],
                        key: None,
                        entry: None,
                    }]
                }
                _ if state.as_list().is_some() => {
                    [0, 1].iter().flat_map(|&at| self.inside(id, &[slot, Edge::Item(at)])).collect()
                }
                _ => self.inside(id, &[slot]),
            }
        };
        states.flat_map(of_state).collect()
    }

    /// The `_metadata` of the state dict at `id`, which is no child of its value, and the route there.
    pub fn module_versions(&self, id: NodeId) -> Option<(NodeId, Route)> {
        let Node::Object(object) = &self.graph[id] else { return None };
        let mut attributes = self.attributes(id, object).into_iter();
        let route = attributes.find(|member| member.name.as_str() == Some("_metadata"))?.value;
        let metadata = self.follow(id, &route)?;
        self.value(id).class().is_none().then_some((metadata, route))
    }

    /// Where the new entries of the map at `id` go.
    pub fn entries_of(&self, id: NodeId) -> Option<Route> {
        let is_dict = |route: &Route| {
            self.follow(id, route).is_some_and(|inner| matches!(self.graph[inner], Node::Dict(_)))
        };
        match &self.graph[id] {
            Node::Dict(_) => Some(Vec::new()),
            Node::Object(object)
                if self.value(id).class().is_none() || !object.items.is_empty() =>
            {
                Some(Vec::new())
            }
            _ => [vec![Edge::State(0)], vec![Edge::State(0), Edge::Item(0)]]
                .into_iter()
                .find(is_dict),
        }
    }
}
