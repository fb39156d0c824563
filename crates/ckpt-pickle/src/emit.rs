//! A graph back to bytes.
//!
//! The memo is numbered afresh, so an edge can change without leaving a dangling reference. The
//! walk keeps its own stack, since a graph can be nested deeper than the machine's stack allows.

use crate::opcode::*;
use crate::{Construction, Error, Global, Graph, Node, NodeId, Object, Payload};

/// Writes the part of `graph` that its root reaches, in the graph's protocol or else protocol 2.
///
/// A graph of protocol 2 comes out in the opcodes that `torch.load(weights_only=True)` knows.
pub fn emit(graph: &Graph) -> Result<Vec<u8>, Error> {
    let mut emitter = Emitter {
        graph,
        out: vec![PROTO, graph.protocol().max(2)],
        memo: vec![None; graph.nodes().len()],
        memo_len: 0,
        pending: vec![Step::Opcode(STOP), Step::Save(graph.root())],
    };
    while let Some(step) = emitter.pending.pop() {
        match step {
            Step::Opcode(opcode) => emitter.out.push(opcode),
            Step::Save(id) => emitter.save(id)?,
            Step::Made(id) => emitter.made(id),
        }
    }
    Ok(emitter.out)
}

enum Step {
    Opcode(u8),
    Save(NodeId),
    /// The node is on top of the stack, and has yet to be memoized and filled.
    Made(NodeId),
}

struct Emitter<'a> {
    graph: &'a Graph,
    out: Vec<u8>,
    memo: Vec<Option<u32>>,
    memo_len: u32,
    /// What is left to do, last first.
    pending: Vec<Step>,
}

impl Emitter<'_> {
    fn save(&mut self, id: NodeId) -> Result<(), Error> {
        if let Some(key) = self.memo[id.index()] {
            self.memo_opcode(BINGET, LONG_BINGET, key);
            return Ok(());
        }
        let node = &self.graph[id];
        // Python does not memoize these: their identity means nothing.
        let has_identity = !matches!(
            node,
            Node::None | Node::Bool(_) | Node::Int(_) | Node::Float(_) | Node::Persistent(_)
        );
        if has_identity {
            self.pending.push(Step::Made(id));
        }
        match node {
            Node::None => self.out.push(NONE),
            Node::Bool(value) => self.out.push(if *value { NEWTRUE } else { NEWFALSE }),
            Node::Int(value) => self.int(*value),
            Node::BigInt(bytes) => self.counted(&[(LONG1, 1), (LONG4, 4)], bytes),
            Node::Float(value) => self.write(BINFLOAT, &value.to_be_bytes()),
            Node::Str(bytes) => self.text(bytes),
            Node::Py2Str(bytes) => self.counted(&[(SHORT_BINSTRING, 1), (BINSTRING, 4)], bytes),
            Node::Bytes(Payload::Inline(bytes)) => {
                self.counted(&[(SHORT_BINBYTES, 1), (BINBYTES, 4), (BINBYTES8, 8)], bytes);
            }
            Node::ByteArray(Payload::Inline(bytes)) => self.counted(&[(BYTEARRAY8, 8)], bytes),
            Node::Bytes(_) | Node::ByteArray(_) => return Err(Error::Deferred),
            Node::Tuple(items) => match items.len() {
                0 => self.out.push(EMPTY_TUPLE),
                len @ 1..=3 => self.schedule(items.iter().copied(), TUPLE1 + len as u8 - 1),
                _ => self.schedule_marked(items.iter().copied(), TUPLE),
            },
            Node::FrozenSet(items) => self.schedule_marked(items.iter().copied(), FROZENSET),
            Node::List(_) => self.out.push(EMPTY_LIST),
            Node::Dict(_) => self.out.push(EMPTY_DICT),
            Node::Set(_) => self.out.push(EMPTY_SET),
            Node::Global(global) => self.global(global),
            Node::Extension(code) => self.write(EXT4, &code.to_le_bytes()),
            Node::Persistent(key) => self.schedule([*key], BINPERSID),
            Node::Object(object) => self.construct(object),
        }
        Ok(())
    }

    fn construct(&mut self, object: &Object) {
        let (callable, args) = (object.callable, object.args);
        match object.construction {
            Construction::Call => self.schedule([callable, args], REDUCE),
            Construction::New => self.schedule([callable, args], NEWOBJ),
            Construction::NewWithKeywords(named) => {
                self.schedule([callable, args, named], NEWOBJ_EX)
            }
            Construction::Instance => {
                let args = match &self.graph[args] {
                    Node::Tuple(args) => &**args,
                    _ => &[],
                };
                self.schedule_marked([callable].into_iter().chain(args.iter().copied()), OBJ);
            }
            Construction::Existing => self.pending.push(Step::Save(callable)),
        }
    }

    fn made(&mut self, id: NodeId) {
        if let Some(key) = self.memo[id.index()] {
            // A cycle through its own arguments made this node already: keep that one.
            self.out.push(POP);
            return self.memo_opcode(BINGET, LONG_BINGET, key);
        }
        self.memo[id.index()] = Some(self.memo_len);
        self.memo_opcode(BINPUT, LONG_BINPUT, self.memo_len);
        self.memo_len += 1;

        // Contents follow the memo entry, so that they can refer to their container.
        match &self.graph[id] {
            Node::List(items) => self.fill(items, APPENDS),
            Node::Set(items) => self.fill(items, ADDITEMS),
            Node::Dict(items) => self.fill_pairs(items),
            Node::Object(object) => {
                object.states.iter().rev().for_each(|&state| self.schedule([state], BUILD));
                self.fill_pairs(&object.items);
                self.fill(&object.added, ADDITEMS);
                self.fill(&object.appended, APPENDS);
            }
            _ => {}
        }
    }

    fn fill(&mut self, items: &[NodeId], opcode: u8) {
        if !items.is_empty() {
            self.schedule_marked(items.iter().copied(), opcode);
        }
    }

    fn fill_pairs(&mut self, items: &[(NodeId, NodeId)]) {
        if !items.is_empty() {
            self.schedule_marked(items.iter().flat_map(|&(key, value)| [key, value]), SETITEMS);
        }
    }

    /// Next, save `operands` and then write `opcode`.
    fn schedule(&mut self, operands: impl IntoIterator<Item = NodeId>, opcode: u8) {
        self.pending.push(Step::Opcode(opcode));
        let first = self.pending.len();
        self.pending.extend(operands.into_iter().map(Step::Save));
        self.pending[first..].reverse();
    }

    fn schedule_marked(&mut self, operands: impl IntoIterator<Item = NodeId>, opcode: u8) {
        self.schedule(operands, opcode);
        self.pending.push(Step::Opcode(MARK));
    }

    fn global(&mut self, Global { module, name }: &Global) {
        if self.graph.protocol() >= 4 || module.contains('\n') || name.contains('\n') {
            self.text(module.as_bytes());
            self.text(name.as_bytes());
            self.out.push(STACK_GLOBAL);
        } else {
            self.write(GLOBAL, format!("{module}\n{name}\n").as_bytes());
        }
    }

    fn int(&mut self, value: i64) {
        let bytes = value.to_le_bytes();
        match value {
            0..=0xFF => self.write(BININT1, &bytes[..1]),
            0x100..=0xFFFF => self.write(BININT2, &bytes[..2]),
            _ if i32::try_from(value).is_ok() => self.write(BININT, &bytes[..4]),
            _ => self.counted(&[(LONG1, 1)], &bytes),
        }
    }

    fn text(&mut self, utf8: &[u8]) {
        let forms = [(SHORT_BINUNICODE, 1), (BINUNICODE, 4), (BINUNICODE8, 8)];
        self.counted(if self.graph.protocol() >= 4 { &forms } else { &forms[1..] }, utf8);
    }

    /// Writes `bytes` in the first of `forms`, each an opcode and a width, that can count them.
    fn counted(&mut self, forms: &[(u8, usize)], bytes: &[u8]) {
        let len = (bytes.len() as u64).to_le_bytes();
        let fits = |&&(_, width): &&(u8, usize)| len[width..].iter().all(|&byte| byte == 0);
        let (opcode, width) = *forms.iter().find(fits).unwrap_or(&forms[forms.len() - 1]);
        self.write(opcode, &len[..width]);
        self.out.extend(bytes);
    }

    fn memo_opcode(&mut self, short: u8, long: u8, key: u32) {
        match u8::try_from(key) {
            Ok(key) => self.write(short, &[key]),
            Err(_) => self.write(long, &key.to_le_bytes()),
        }
    }

    fn write(&mut self, opcode: u8, argument: &[u8]) {
        self.out.push(opcode);
        self.out.extend(argument);
    }
}
