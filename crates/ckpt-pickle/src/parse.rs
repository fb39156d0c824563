//! The pickle machine, with calls recorded instead of made.

use std::io::{BufRead, Cursor, Seek};

use foldhash::HashMap;

use crate::input::Input;
use crate::opcode::*;
use crate::{Construction, Error, Global, Graph, Node, NodeId, Object, text};

const HIGHEST_PROTOCOL: u8 = 5;
/// Far above any real pickle, and low enough that a `NodeId` cannot overflow.
const MAX_NODES: usize = 1 << 29;

/// Parses the pickle at the start of `bytes`, keeping every byte string in the graph.
pub fn parse_slice(bytes: &[u8]) -> Result<Graph, Error> {
    parse(Cursor::new(bytes), bytes.len() as u64, u64::MAX).map(|(graph, _)| graph)
}

/// Parses one pickle from the next `len` bytes of `reader`, and returns it with its length.
///
/// Byte strings longer than `defer_over` are stepped over and become
/// [`Payload::Deferred`](crate::Payload::Deferred).
pub fn parse(
    reader: impl BufRead + Seek,
    len: u64,
    defer_over: u64,
) -> Result<(Graph, u64), Error> {
    let Survey { graph, outcome, .. } = survey(reader, len, defer_over, u64::MAX);
    Ok((graph, outcome?))
}

/// All that was learned of a pickle, whether or not it is sound.
#[derive(Debug)]
#[non_exhaustive]
pub struct Survey {
    /// What it makes. Python would make as much of a broken one before it gave up.
    pub graph: Graph,
    /// The distinct opcodes that it uses.
    pub opcodes: Vec<u8>,
    /// Its length, or why it has no end.
    pub outcome: Result<u64, Error>,
}

/// As [`parse`], but keeps what came before an error, and stops once it has read `limit` bytes.
/// Those stepped over do not count.
pub fn survey(reader: impl BufRead + Seek, len: u64, defer_over: u64, limit: u64) -> Survey {
    survey_with(reader, len, Options { defer_over, max_bytes: limit, ..Options::default() })
}

/// How to parse. By default nothing is deferred, limited or shared.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Longer byte strings are stepped over.
    pub defer_over: u64,
    /// The most bytes to read. Those stepped over do not count.
    pub max_bytes: u64,
    /// The most opcodes to carry out. Each may be one byte, and take dozens in memory.
    pub max_opcodes: u64,
    /// Let equal integers, truth values, `None`s and empty tuples be one node, where that is quick
    /// to see. It can halve the graph, but such a node must then be replaced, and not changed.
    pub shares_constants: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            defer_over: u64::MAX,
            max_bytes: u64::MAX,
            max_opcodes: u64::MAX,
            shares_constants: false,
        }
    }
}

/// As [`survey`], with every option.
pub fn survey_with(reader: impl BufRead + Seek, len: u64, options: Options) -> Survey {
    let graph = Graph::new(0);
    let mut machine = Machine {
        input: Input::new(reader, len, options.defer_over, options.max_bytes),
        constants: options.shares_constants.then_some([graph.root(); 256]),
        graph,
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Memo::default(),
        opcode_offset: 0,
        is_used: [false; 256],
    };
    let outcome = machine.run(options.max_opcodes).map(|()| machine.input.position());
    let opcodes = (0..=u8::MAX).filter(|&opcode| machine.is_used[usize::from(opcode)]).collect();
    Survey { graph: machine.graph, opcodes, outcome }
}

struct Machine<R> {
    input: Input<R>,
    graph: Graph,
    stack: Vec<NodeId>,
    /// The height of the stack at each open `MARK`.
    marks: Vec<usize>,
    memo: Memo,
    /// The latest constant with each hash, if constants are shared.
    constants: Option<[NodeId; 256]>,
    opcode_offset: u64,
    is_used: [bool; 256],
}

/// Python numbers its entries from 0, and a list takes millions of those far faster than a map.
#[derive(Default)]
struct Memo {
    in_order: Vec<NodeId>,
    others: HashMap<u64, NodeId>,
}

impl Memo {
    fn len(&self) -> usize {
        self.in_order.len() + self.others.len()
    }

    #[inline]
    fn get(&self, key: &u64) -> Option<&NodeId> {
        self.in_order.get(*key as usize).or_else(|| self.others.get(key))
    }

    #[inline]
    fn insert(&mut self, key: u64, id: NodeId) {
        if let Some(entry) = self.in_order.get_mut(key as usize) {
            *entry = id;
        } else if key == self.in_order.len() as u64 && self.others.is_empty() {
            self.in_order.push(id);
        } else {
            self.others.insert(key, id);
        }
    }
}

#[inline]
fn hash_of_constant(node: &Node) -> Option<u8> {
    match node {
        // A prime, since sizes are mostly multiples of powers of two.
        Node::Int(value) => Some((*value as u64 % 251) as u8),
        Node::Bool(value) => Some(251 + u8::from(*value)),
        Node::None => Some(253),
        Node::Tuple(items) if items.is_empty() => Some(254),
        _ => None,
    }
}

impl<R: BufRead + Seek> Machine<R> {
    fn run(&mut self, max_opcodes: u64) -> Result<(), Error> {
        for _ in 0..max_opcodes {
            self.make_room()?;
            self.opcode_offset = self.input.position();
            let [opcode] = self.input.array()?;
            self.is_used[usize::from(opcode)] = true;
            if opcode == STOP {
                self.graph.root = self.pop()?;
                return Ok(());
            }
            if let Some(node) = self.step(opcode)? {
                let id = self.add(node);
                self.stack.push(id);
            }
        }
        Err(Error::TooManyOpcodes { limit: max_opcodes })
    }

    fn add(&mut self, node: Node) -> NodeId {
        let Some((constants, hash)) = self.constants.as_mut().zip(hash_of_constant(&node)) else {
            return self.graph.push(node);
        };
        let latest = &mut constants[usize::from(hash)];
        if self.graph[*latest] != node {
            *latest = self.graph.push(node);
        }
        *latest
    }

    /// Grows the graph towards what the rest of the input seems to need, since each doubling would
    /// copy it. Running out of memory is an error, where a plain push would abort.
    fn make_room(&mut self) -> Result<(), Error> {
        let made = self.graph.nodes.len();
        let nodes = &mut self.graph.nodes;
        // An opcode makes at most three.
        if nodes.capacity() - made >= 3 {
            return Ok(());
        }
        if made >= MAX_NODES {
            return Err(self.malformed(format!("it makes more than {MAX_NODES} objects")));
        }
        let rest = self.input.left() as f64 / self.input.position().max(1) as f64;
        let more = (made as f64 * (rest * 1.1).clamp(0.5, 3.0)) as usize + 16;
        nodes.try_reserve_exact(more).map_err(|error| Error::Io(error.into()))
    }

    /// Carries out one opcode, and returns the object that it makes, if any.
    fn step(&mut self, opcode: u8) -> Result<Option<Node>, Error> {
        let input = &mut self.input;
        Ok(Some(match opcode {
            NONE => Node::None,
            NEWTRUE => Node::Bool(true),
            NEWFALSE => Node::Bool(false),
            BININT1 => Node::Int(input.unsigned::<1>()? as i64),
            BININT2 => Node::Int(input.unsigned::<2>()? as i64),
            BININT => Node::Int(i32::from_le_bytes(input.array()?).into()),
            LONG1 => text::int_from_bytes(&input.counted::<1>()?),
            LONG4 => text::int_from_bytes(&input.counted::<4>()?),
            INT => self.line("an integer", |line| match line {
                b"00" => Some(Node::Bool(false)),
                b"01" => Some(Node::Bool(true)),
                digits => text::int_from_text(digits),
            })?,
            LONG => self.line("an integer", text::int_from_text)?,
            BINFLOAT => Node::Float(f64::from_be_bytes(input.array()?)),
            FLOAT => Node::Float(self.line("a float", text::number)?),

            SHORT_BINUNICODE => Node::Str(input.counted::<1>()?),
            BINUNICODE => Node::Str(input.counted::<4>()?),
            BINUNICODE8 => Node::Str(input.counted::<8>()?),
            UNICODE => Node::Str(self.line("a string", text::unescape_unicode)?),
            SHORT_BINSTRING => Node::Py2Str(input.counted::<1>()?),
            BINSTRING => Node::Py2Str(input.counted::<4>()?),
            STRING => Node::Py2Str(self.line("a quoted string", text::unquote)?),
            SHORT_BINBYTES => Node::Bytes(input.payload::<1>()?),
            BINBYTES => Node::Bytes(input.payload::<4>()?),
            BINBYTES8 => Node::Bytes(input.payload::<8>()?),
            BYTEARRAY8 => Node::ByteArray(input.payload::<8>()?),

            EMPTY_TUPLE => Node::Tuple(Box::default()),
            TUPLE1..=TUPLE3 => Node::Tuple(self.pop_many(usize::from(opcode - TUPLE1) + 1)?.into()),
            TUPLE => Node::Tuple(self.pop_to_mark()?.into()),
            EMPTY_LIST => Node::List(Vec::new()),
            LIST => Node::List(self.pop_to_mark()?),
            EMPTY_DICT => Node::Dict(Vec::new()),
            DICT => Node::Dict(self.pop_pairs_to_mark()?),
            EMPTY_SET => Node::Set(Vec::new()),
            FROZENSET => Node::FrozenSet(self.pop_to_mark()?.into()),

            GLOBAL => self.global_from_lines()?,
            STACK_GLOBAL => self.global_from_stack()?,
            EXT1 => Node::Extension(input.unsigned::<1>()? as u32),
            EXT2 => Node::Extension(input.unsigned::<2>()? as u32),
            EXT4 => Node::Extension(input.unsigned::<4>()? as u32),
            BINPERSID => Node::Persistent(self.pop()?),
            PERSID => Node::Persistent(self.graph.push(Node::Str(input.line()?.into()))),

            REDUCE => self.call(Construction::Call)?,
            NEWOBJ => self.call(Construction::New)?,
            NEWOBJ_EX => {
                let keywords = self.pop()?;
                self.call(Construction::NewWithKeywords(keywords))?
            }
            INST => {
                let class = self.global_from_lines()?;
                let class = self.graph.push(class);
                let args = self.pop_to_mark()?;
                self.object(Construction::Instance, class, &args)
            }
            OBJ => match self.pop_to_mark()?.split_first() {
                Some((&class, args)) => self.object(Construction::Instance, class, args),
                None => return Err(self.underflow()),
            },
            _ => return self.step_in_place(opcode).map(|()| None),
        }))
    }

    /// Carries out an opcode that makes no object.
    fn step_in_place(&mut self, opcode: u8) -> Result<(), Error> {
        match opcode {
            PROTO => match self.input.array()? {
                [protocol @ ..=HIGHEST_PROTOCOL] => self.graph.protocol = protocol,
                [protocol] => return Err(self.malformed(format!("unknown protocol {protocol}"))),
            },
            // Frames only tell a reader how much to fetch at once.
            FRAME => drop(self.input.array::<8>()?),
            MARK => self.marks.push(self.stack.len()),
            POP if self.marks.last() == Some(&self.stack.len()) => drop(self.marks.pop()),
            POP => drop(self.pop()?),
            POP_MARK => drop(self.pop_to_mark()?),
            DUP => self.stack.push(self.top()?),
            READONLY_BUFFER => drop(self.top()?),
            NEXT_BUFFER => return Err(self.malformed("its buffers were saved outside it")),

            PUT | BINPUT | LONG_BINPUT | MEMOIZE => {
                let key = self.memo_key(opcode)?;
                self.memo.insert(key, self.top()?);
            }
            GET | BINGET | LONG_BINGET => {
                let key = self.memo_key(opcode)?;
                let missing = || self.malformed(format!("memo entry {key} was never set"));
                self.stack.push(*self.memo.get(&key).ok_or_else(missing)?);
            }

            APPEND | APPENDS => {
                let values = if opcode == APPEND { self.pop_many(1)? } else { self.pop_to_mark()? };
                match self.top_node()? {
                    Node::List(list) => list.extend(values),
                    _ => self.top_object()?.appended.extend(values),
                }
            }
            SETITEM | SETITEMS => {
                let items = if opcode == SETITEM {
                    let (value, key) = (self.pop()?, self.pop()?);
                    vec![(key, value)]
                } else {
                    self.pop_pairs_to_mark()?
                };
                match self.top_node()? {
                    Node::Dict(dict) => dict.extend(items),
                    _ => self.top_object()?.items.extend(items),
                }
            }
            ADDITEMS => {
                let values = self.pop_to_mark()?;
                match self.top_node()? {
                    Node::Set(set) => set.extend(values),
                    _ => self.top_object()?.added.extend(values),
                }
            }
            BUILD => {
                let state = self.pop()?;
                self.top_object()?.states.push(state);
            }
            _ => return Err(self.malformed(format!("unknown opcode {opcode:#04x}"))),
        }
        Ok(())
    }

    #[inline]
    fn memo_key(&mut self, opcode: u8) -> Result<u64, Error> {
        match opcode {
            MEMOIZE => Ok(self.memo.len() as u64),
            BINPUT | BINGET => self.input.unsigned::<1>(),
            LONG_BINPUT | LONG_BINGET => self.input.unsigned::<4>(),
            _ => self.line("a memo index", text::number),
        }
    }

    fn line<T>(&mut self, expected: &str, read: impl Fn(&[u8]) -> Option<T>) -> Result<T, Error> {
        read(&self.input.line()?).ok_or_else(|| self.malformed(format!("expected {expected}")))
    }

    fn global_from_lines(&mut self) -> Result<Node, Error> {
        let mut name = || self.line("a name", |line| str::from_utf8(line).ok().map(Box::from));
        Ok(Node::Global(Box::new(Global { module: name()?, name: name()? })))
    }

    fn global_from_stack(&mut self) -> Result<Node, Error> {
        let (name, module) = (self.pop()?, self.pop()?);
        let (Some(module), Some(name)) = (self.graph.text(module), self.graph.text(name)) else {
            return Err(self.malformed("a global must be named by two strings"));
        };
        Ok(Node::Global(Box::new(Global { module: module.into(), name: name.into() })))
    }

    fn call(&mut self, construction: Construction) -> Result<Node, Error> {
        let (args, callable) = (self.pop()?, self.pop()?);
        Ok(Node::Object(Box::new(Object::new(construction, callable, args))))
    }

    fn object(&mut self, construction: Construction, callable: NodeId, args: &[NodeId]) -> Node {
        let args = self.graph.push(Node::Tuple(args.into()));
        Node::Object(Box::new(Object::new(construction, callable, args)))
    }

    /// How many entries lie above the innermost mark, which nothing may reach below.
    fn reachable(&self) -> usize {
        self.stack.len() - self.marks.last().unwrap_or(&0)
    }

    fn top(&self) -> Result<NodeId, Error> {
        match self.stack.last() {
            Some(&top) if self.reachable() > 0 => Ok(top),
            _ => Err(self.underflow()),
        }
    }

    fn top_node(&mut self) -> Result<&mut Node, Error> {
        let top = self.top()?;
        Ok(&mut self.graph.nodes[top.index()])
    }

    /// The top of the stack as something on which changes can be recorded.
    fn top_object(&mut self) -> Result<&mut Object, Error> {
        if !matches!(self.top_node()?, Node::Object(_)) {
            let target = self.pop()?;
            let wrapper = self.object(Construction::Existing, target, &[]);
            self.stack.push(self.graph.push(wrapper));
        }
        match self.top_node()? {
            Node::Object(object) => Ok(object),
            _ => unreachable!("the top was just made an object"),
        }
    }

    fn pop(&mut self) -> Result<NodeId, Error> {
        let top = self.top()?;
        self.stack.pop();
        Ok(top)
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<NodeId>, Error> {
        if count > self.reachable() {
            return Err(self.underflow());
        }
        Ok(self.stack.drain(self.stack.len() - count..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<NodeId>, Error> {
        let mark =
            self.marks.pop().ok_or_else(|| self.malformed("there is no MARK to go back to"))?;
        Ok(self.stack.drain(mark..).collect())
    }

    fn pop_pairs_to_mark(&mut self) -> Result<Vec<(NodeId, NodeId)>, Error> {
        match self.pop_to_mark()?.as_chunks() {
            (pairs, []) => Ok(pairs.iter().map(|&[key, value]| (key, value)).collect()),
            _ => Err(self.malformed("a key has no value")),
        }
    }

    fn underflow(&self) -> Error {
        self.malformed("the stack is empty")
    }

    fn malformed(&self, reason: impl Into<String>) -> Error {
        Error::Malformed { offset: self.opcode_offset, reason: reason.into() }
    }
}
