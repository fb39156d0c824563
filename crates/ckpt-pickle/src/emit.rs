//! A graph back to bytes.
//!
//! The memo is numbered afresh, so an edge can change without leaving a dangling reference. The
//! walk keeps its own stack, since a graph can be nested deeper than the machine's stack allows.
//!
//! Opcodes are chosen as Python's pickler chooses them, so what `torch.save` wrote comes out as
//! the same bytes, and a small edit makes a small difference.

use num_bigint::BigInt;

use crate::opcode::*;
use crate::{Construction, Error, Global, Graph, Node, NodeId, Object, Payload};

/// Writes the part of `graph` that its root reaches, in the graph's protocol or else protocol 2.
///
/// A graph of protocol 2 comes out in the opcodes that `torch.load(weights_only=True)` knows.
pub fn emit(graph: &Graph) -> Result<Vec<u8>, Error> {
    match <[Payload; 1]>::try_from(emit_parts(graph)) {
        Ok([Payload::Inline(bytes)]) => Ok(bytes.into()),
        _ => Err(Error::Deferred),
    }
}

/// As [`emit`], in parts to be put end to end. A deferred part is that range of the graph's input.
pub fn emit_parts(graph: &Graph) -> Vec<Payload> {
    let mut emitter = Emitter {
        graph,
        parts: Vec::new(),
        out: vec![PROTO, graph.protocol().max(2)],
        memo: vec![None; graph.nodes().len()],
        memo_len: 0,
        pending: vec![Step::Opcode(STOP), Step::Save(graph.root())],
    };
    while let Some(step) = emitter.pending.pop() {
        match step {
            Step::Opcode(opcode) => emitter.out.push(opcode),
            Step::Save(id) => emitter.save(id),
            Step::Made(id) => emitter.made(id),
        }
    }
    emitter.parts.push(Payload::Inline(emitter.out.into()));
    emitter.parts
}

/// How many items Python sets or appends at once.
const BATCH: usize = 1000;

enum Step {
    Opcode(u8),
    Save(NodeId),
    /// The node is on top of the stack, and has yet to be memoized and filled.
    Made(NodeId),
}

struct Emitter<'a> {
    graph: &'a Graph,
    parts: Vec<Payload>,
    /// The part that is being written.
    out: Vec<u8>,
    memo: Vec<Option<u32>>,
    memo_len: u32,
    /// What is left to do, last first.
    pending: Vec<Step>,
}

impl Emitter<'_> {
    fn save(&mut self, id: NodeId) {
        if let Some(key) = self.memo[id.index()] {
            return self.memo_opcode(BINGET, LONG_BINGET, key);
        }
        let node = &self.graph[id];
        // Python does not memoize these: their identity means nothing.
        let has_identity = match node {
            Node::None | Node::Bool(_) | Node::Int(_) | Node::BigInt(_) | Node::Float(_) => false,
            Node::Persistent(_) => false,
            Node::Tuple(items) => !items.is_empty(),
            _ => true,
        };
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
            Node::Bytes(bytes) => {
                self.payload(&[(SHORT_BINBYTES, 1), (BINBYTES, 4), (BINBYTES8, 8)], bytes);
            }
            Node::ByteArray(bytes) => self.payload(&[(BYTEARRAY8, 8)], bytes),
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
    }

    fn construct(&mut self, object: &Object) {
        let callable = object.callable;
        let args = object.args;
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
            Node::List(items) => self.fill(items, 1, Some(APPEND), APPENDS),
            Node::Set(items) => self.fill(items, 1, None, ADDITEMS),
            Node::Dict(items) => self.fill_pairs(items),
            Node::Object(object) => {
                object.states.iter().rev().for_each(|&state| self.schedule([state], BUILD));
                self.fill_pairs(&object.items);
                self.fill(&object.added, 1, None, ADDITEMS);
                self.fill(&object.appended, 1, Some(APPEND), APPENDS);
            }
            _ => {}
        }
    }

    /// Each item is `width` of the operands. `one` is the opcode for a batch of one, if any.
    fn fill(&mut self, operands: &[NodeId], width: usize, one: Option<u8>, many: u8) {
        for batch in operands.chunks(BATCH * width).rev() {
            match one {
                Some(one) if batch.len() == width => self.schedule(batch.iter().copied(), one),
                _ => self.schedule_marked(batch.iter().copied(), many),
            }
        }
    }

    fn fill_pairs(&mut self, items: &[(NodeId, NodeId)]) {
        let operands: Vec<NodeId> = items.iter().flat_map(|&(key, value)| [key, value]).collect();
        self.fill(&operands, 2, Some(SETITEM), SETITEMS);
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
            _ => self.counted(&[(LONG1, 1)], &BigInt::from(value).to_signed_bytes_le()),
        }
    }

    fn text(&mut self, utf8: &[u8]) {
        let forms = [(SHORT_BINUNICODE, 1), (BINUNICODE, 4), (BINUNICODE8, 8)];
        self.counted(if self.graph.protocol() >= 4 { &forms } else { &forms[1..] }, utf8);
    }

    fn counted(&mut self, forms: &[(u8, usize)], bytes: &[u8]) {
        self.count(forms, bytes.len() as u64);
        self.out.extend(bytes);
    }

    fn payload(&mut self, forms: &[(u8, usize)], payload: &Payload) {
        match *payload {
            Payload::Inline(ref bytes) => self.counted(forms, bytes),
            Payload::Deferred { len, .. } => {
                self.count(forms, len);
                let before = Payload::Inline(std::mem::take(&mut self.out).into());
                self.parts.extend([before, payload.clone()]);
            }
        }
    }

    /// Writes `len` in the first of `forms`, each an opcode and a width, that can hold it.
    fn count(&mut self, forms: &[(u8, usize)], len: u64) {
        let len = len.to_le_bytes();
        let fits = |&&(_, width): &&(u8, usize)| len[width..].iter().all(|&byte| byte == 0);
        let (opcode, width) = *forms.iter().find(fits).unwrap_or(&forms[forms.len() - 1]);
        self.write(opcode, &len[..width]);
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
