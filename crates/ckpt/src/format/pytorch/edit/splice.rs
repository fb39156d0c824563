//! Changing edges of a graph so that only the keys that were named see the change.
//!
//! A node that two keys share is copied before it is changed. If both keys get the same change,
//! they get the same copy, and so go on sharing. A reference back to an enclosing node is no key.

use ckpt_pickle::{Construction, Graph, Node, NodeId};
use foldhash::HashMap;
use indexmap::IndexMap;

use super::route::{Edge, Route};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Splice {
    Replace(NodeId),
    Remove,
    /// Sets a new key in the node that the route ends at.
    Insert(NodeId, NodeId),
}

type SlotSplices<'a> = Vec<(&'a [Edge], Splice)>;

/// Makes the changes, and returns whether that parted keys which shared something mutable.
pub fn apply(graph: &mut Graph, changes: &[(Route, Splice)]) -> bool {
    let root = graph.root();
    let mut splicer = Splicer { references: references(graph), graph, copies: HashMap::default() };
    let root = splicer.change(
        root,
        changes.iter().map(|(route, splice)| (&route[..], *splice)).collect(),
        false,
    );
    let Splicer { graph, copies, .. } = splicer;
    graph.set_root(root);
    let left = references(graph);
    copies.keys().any(|(old, _)| left[old.index()] > 0 && !matches!(graph[*old], Node::Tuple(_)))
}

/// How many edges lead to each node that the root reaches, less those that close a cycle.
pub fn references(graph: &Graph) -> Vec<u8> {
    let (mut counts, mut is_open) =
        (vec![0u8; graph.nodes().len()], vec![false; graph.nodes().len()]);
    let mut pending = vec![(graph.root(), true)];
    while let Some((id, is_entering)) = pending.pop() {
        let at = id.index();
        if !is_entering {
            is_open[at] = false;
        } else if !is_open[at] {
            counts[at] = counts[at].saturating_add(1);
            if counts[at] == 1 {
                is_open[at] = true;
                pending.push((id, false));
                graph[id].for_each_edge(|child| pending.push((child, true)));
            }
        }
    }
    counts
}

struct Splicer<'a> {
    graph: &'a mut Graph,
    references: Vec<u8>,
    copies: HashMap<(NodeId, SlotSplices<'a>), NodeId>,
}

impl<'a> Splicer<'a> {
    /// The node that is to stand in the place of `id`.
    fn change(
        &mut self,
        mut id: NodeId,
        changes: SlotSplices<'a>,
        is_under_shared: bool,
    ) -> NodeId {
        let whole = changes.iter().rev().find_map(|change| match change {
            ([], Splice::Replace(new)) => Some(*new),
            _ => None,
        });
        if let Some(new) = whole {
            return new;
        }
        let is_shared = is_under_shared || self.references[id.index()] > 1;
        if is_shared {
            if let Some(&copy) = self.copies.get(&(id, changes.clone())) {
                return copy;
            }
            let copy = self.graph.push(self.graph[id].clone());
            self.copies.insert((id, changes.clone()), copy);
            id = copy;
        }

        let (mut by_slot, mut removed) =
            (IndexMap::<Edge, SlotSplices<'a>>::new(), foldhash::HashSet::default());
        for (route, splice) in changes {
            match (route, splice, &mut self.graph[id]) {
                ([slot], Splice::Remove, _) => drop(removed.insert(*slot)),
                ([slot, rest @ ..], ..) => by_slot.entry(*slot).or_default().push((rest, splice)),
                ([], Splice::Insert(key, value), Node::Dict(items)) => items.push((key, value)),
                ([], Splice::Insert(key, value), Node::Object(object)) => {
                    object.items.push((key, value))
                }
                ([], ..) => {}
            }
        }
        for (slot, changes) in by_slot {
            if let Some(child) = slot.get(&self.graph[id]) {
                let child = self.change(child, changes, is_shared);
                set(&mut self.graph[id], slot, child);
            }
        }
        if !removed.is_empty() {
            remove(&mut self.graph[id], |slot| removed.contains(&slot));
        }
        id
    }
}

/// `slot` is one that the node has.
fn set(node: &mut Node, slot: Edge, child: NodeId) {
    match (node, slot) {
        (Node::List(items) | Node::Set(items), Edge::Item(at)) => items[at] = child,
        (Node::Tuple(items) | Node::FrozenSet(items), Edge::Item(at)) => items[at] = child,
        (Node::Dict(items), Edge::Key(at)) => items[at].0 = child,
        (Node::Dict(items), Edge::Value(at)) => items[at].1 = child,
        (Node::Persistent(id), _) => *id = child,
        (Node::Object(object), _) => match slot {
            Edge::Item(at) => object.appended[at] = child,
            Edge::Key(at) => object.items[at].0 = child,
            Edge::Value(at) => object.items[at].1 = child,
            Edge::State(at) => object.states[at] = child,
            Edge::Keywords => object.construction = Construction::NewWithKeywords(child),
            Edge::Args | Edge::Id => object.args = child,
        },
        _ => {}
    }
}

fn remove(node: &mut Node, is_removed: impl Fn(Edge) -> bool) {
    fn kept<T: Copy, C: FromIterator<T>>(all: &[T], is_removed: impl Fn(usize) -> bool) -> C {
        all.iter().enumerate().filter(|(at, _)| !is_removed(*at)).map(|(_, item)| *item).collect()
    }
    let (item, pair) = (|at| is_removed(Edge::Item(at)), |at| is_removed(Edge::Value(at)));
    match node {
        Node::List(items) | Node::Set(items) => *items = kept(items, item),
        Node::Tuple(items) | Node::FrozenSet(items) => *items = kept(items, item),
        Node::Dict(items) => *items = kept(items, pair),
        Node::Object(object) => {
            (object.appended, object.items) =
                (kept(&object.appended, item), kept(&object.items, pair))
        }
        _ => {}
    }
}
