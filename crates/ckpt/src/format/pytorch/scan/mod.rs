//! What Python would import and call on loading a file.
//!
//! This goes by the pickles' graphs, and not by the values that they are lowered to. So it sees what
//! a pickle makes and then drops, and what a broken one does before it breaks.

pub mod danger;
mod inert;
mod vet;

use std::collections::BTreeMap;

use ckpt_pickle::{Construction, Graph, Node, NodeId, Payload};
use foldhash::HashSet;
use serde::Serialize;

pub use self::vet::{Vetted, vet};
use super::builtins::global_name;
use super::legacy;
use super::tensors::NESTED_LOADERS;
use crate::error::{Error, Result};
use crate::format::pytorch::PICKLE;
use crate::format::{Format, Signature, detect, numpy};
use crate::source::{Span, zip};
use crate::text::some_of;

const MAX_NESTING: usize = 4;
const MAX_IN_A_ROW: usize = 1000;
/// A legacy file's pickles, after which its storages start.
const LEGACY_PICKLES: usize = 5;
const TAR_HEADER_BYTES: usize = 512;

/// What can be said of loading a name, a file or a checkpoint with Python's `pickle`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Safety {
    /// It only builds data.
    #[default]
    Inert,
    /// It has not been shown to be safe.
    Unknown,
    /// It can run code.
    Unsafe,
}

#[derive(Default)]
pub struct Scan {
    pub has_pickles: bool,
    pub imports: BTreeMap<String, Safety>,
    /// Why the file may do more than `imports` show.
    pub doubt: Option<String>,
    /// Whether it is a file for `torch.load`, and if so, why `weights_only=True` refuses it.
    pub weights_only: Option<Result<(), String>>,
}

impl Scan {
    /// With `is_named_as_pickle`, a file of another format is also tried as a pickle: one can be both.
    /// Damage is a doubt. This fails only for trouble that says nothing of the file.
    pub fn of(file: &Span, is_named_as_pickle: bool) -> Result<Self> {
        let mut scan = Self::default();
        // torch and NumPy go by the first bytes alone, where `detect` tries safetensors first.
        let head = file.head(TAR_HEADER_BYTES)?;
        let signature =
            if head.starts_with(b"PK\x03\x04") { Ok(Signature::Zip) } else { detect(file) };
        if is_a_tar(&head) && (is_named_as_pickle || signature == Ok(PICKLE)) {
            scan.has_pickles = true;
            scan.doubt("torch would take it for a tar archive, whose pickles are not examined");
        }
        let read = match signature {
            Ok(Signature::Zip) => scan.archive(file),
            Ok(Signature::Bare(Format::Npy)) => scan.array(file),
            Ok(PICKLE) => {
                scan.weights_only = Some(Err("it is not a zip archive".to_owned()));
                scan.stream(file, 0)
            }
            _ if is_named_as_pickle => match scan.stream(file, 0) {
                Err(error) if error.is_circumstantial() => Err(error),
                _ if scan.imports.is_empty() && scan.doubt.is_none() => return Ok(Self::default()),
                read => read,
            },
            _ => Ok(()),
        };
        if let Err(error) = read {
            if error.is_circumstantial() {
                return Err(error.in_file(file.file()));
            }
            if is_named_as_pickle {
                // It is a file for `torch.load`, though too little of it was read to show that.
                scan.weights_only.get_or_insert(Ok(()));
            }
            scan.give_up();
        }
        Ok(scan)
    }

    /// Of bytes that could not be had.
    pub fn unread() -> Self {
        let mut scan = Self::default();
        scan.give_up();
        scan
    }

    /// The reader has said why.
    fn give_up(&mut self) {
        self.has_pickles = true;
        self.doubt("it could not be read to its end");
        self.refuse(Some("it is damaged".to_owned()));
    }

    pub fn safety(&self) -> Safety {
        let doubt = self.doubt.as_ref().map(|_| Safety::Unknown);
        self.imports.values().copied().chain(doubt).max().unwrap_or_default()
    }

    /// Each reason that it is not inert, the gravest first.
    pub fn reasons(&self) -> Vec<(Safety, String)> {
        let mut reasons = Vec::new();
        for (safety, wording) in [
            (Safety::Unsafe, "loading it with Python can run code, through"),
            (Safety::Unknown, "it is not shown to be safe, since it imports"),
        ] {
            let imports = self.imports.iter().filter(|(_, own)| **own == safety);
            let names = some_of(imports.map(|(name, _)| name), 8);
            if !names.is_empty() {
                reasons.push((safety, format!("{wording} {names}")));
            }
        }
        if let Some(doubt) = &self.doubt {
            reasons.push((Safety::Unknown, format!("it is not shown to be safe: {doubt}")));
        }
        reasons
    }

    fn doubt(&mut self, reason: impl Into<String>) {
        self.doubt.get_or_insert_with(|| reason.into());
    }

    fn refuse(&mut self, reason: Option<String>) {
        if let (Some(Ok(())), Some(reason)) = (&self.weights_only, reason) {
            self.weights_only = Some(Err(reason));
        }
    }

    fn archive(&mut self, file: &Span) -> Result<()> {
        let records = zip::records(file)?;
        if records.keys().any(|name| name.ends_with("data.pkl")) {
            let has_version = records.keys().any(|name| name.ends_with("/version"));
            self.weights_only =
                Some(has_version.then_some(()).ok_or("torch did not write it".to_owned()));
        }
        zip::expect_heads(&records);
        for (name, record) in &records {
            match name.to_ascii_lowercase().rsplit_once('.') {
                Some((_, "pkl")) => drop(self.pickle(&record.loaded()?, 0)?),
                Some((_, "py")) => {
                    self.doubt("it holds Python or TorchScript source, which is not examined");
                    self.refuse(Some("it is TorchScript".to_owned()));
                }
                _ => {}
            }
            // NumPy knows an array by its first bytes, and not by its name.
            self.array(record)?;
        }
        if let Some(reason) = zip::ambiguity(file)?
            && self.has_pickles
        {
            self.doubt(format!("zip readers may differ on it, since {reason}"));
        }
        Ok(())
    }

    fn array(&mut self, file: &Span) -> Result<()> {
        numpy::pickled_part(file)?.map_or(Ok(()), |pickle| self.stream(&pickle, 0))
    }

    /// Pickles in a row.
    fn stream(&mut self, file: &Span, nesting: usize) -> Result<()> {
        let mut position = 0;
        let mut is_legacy = false;
        for count in 1..=MAX_IN_A_ROW {
            let (graph, len) = self.pickle(&file.tail(position)?, nesting)?;
            position += len;
            is_legacy |= count == 1 && legacy::is_magic(&graph);
            if position == file.len() || is_legacy && count == LEGACY_PICKLES {
                return Ok(());
            }
        }
        Err(Error::unsupported("it has too many pickles in a row"))
    }

    fn pickle(&mut self, bytes: &Span, nesting: usize) -> Result<(Graph, u64)> {
        let survey = super::survey(bytes);
        self.has_pickles = true;
        self.refuse(inert::refusal(&survey));
        let graph = &survey.graph;
        let has_only_known_input = self.nested(graph, bytes, nesting);
        for global in danger::imports(graph) {
            let name = global_name(&global);
            let safety = match &*name {
                _ if danger::is_dangerous(&global) => Safety::Unsafe,
                loader if has_only_known_input && NESTED_LOADERS.contains(&loader) => Safety::Inert,
                _ if inert::is_inert(&name) || inert::is_only_filled_in(graph, &name) => {
                    Safety::Inert
                }
                _ => Safety::Unknown,
            };
            let known = self.imports.entry(name).or_default();
            *known = safety.max(*known);
        }
        for node in graph.nodes() {
            match node {
                Node::Extension(code) => self.doubt(format!("it names a class by the code {code}")),
                Node::Object(object)
                    if object.construction == Construction::Existing
                        && matches!(graph[object.callable], Node::Global(_)) =>
                {
                    self.doubt("it changes a class or a function that it imports");
                }
                _ => {}
            }
        }
        if survey.outcome.is_err() && super::has_joblib_arrays(graph) {
            self.doubt("what follows the first of joblib's arrays in it is not examined");
        }
        let len = survey.outcome.map_err(|error| super::pickle_error(error, bytes))?;
        Ok((survey.graph, len))
    }

    /// Scans what [`NESTED_LOADERS`] are called with, and says whether that was every use of them.
    fn nested(&mut self, graph: &Graph, source: &Span, nesting: usize) -> bool {
        let is_loader = |id: NodeId| NESTED_LOADERS.iter().any(|name| is_named(graph, id, name));
        let (mut unexplained, mut seen) =
            (usize::from(is_loader(graph.root())), HashSet::default());
        for node in graph.nodes() {
            node.for_each_edge(|id| unexplained += usize::from(is_loader(id)));
            let Node::Object(call) = node else { continue };
            if !is_loader(call.callable) || nesting >= MAX_NESTING {
                continue;
            }
            let Some(argument) = first_argument(graph, call.args) else { continue };
            let Some(literal) = literal(graph, argument) else { continue };
            let mut scan = || match payload(graph, literal, source) {
                Some(inner) if matches!(detect(&inner), Ok(PICKLE)) => {
                    self.stream(&inner, nesting + 1).is_ok()
                }
                _ => false,
            };
            // One that failed has been counted already.
            unexplained -= usize::from(!seen.insert(literal) || scan());
        }
        unexplained == 0
    }
}

/// Python's `tarfile` asks only that a header add up to the checksum in it.
fn is_a_tar(head: &[u8]) -> bool {
    if head.len() != TAR_HEADER_BYTES {
        return false;
    }
    let field = &head[148..156];
    let stated = match field {
        [0x80, rest @ ..] => rest.iter().fold(0, |sum, &byte| sum << 8 | i64::from(byte)),
        _ => {
            let digits =
                field.iter().take_while(|&&byte| byte != 0).filter(|byte| byte.is_ascii_digit());
            digits.fold(0, |sum, &digit| sum * 8 + i64::from(digit - b'0'))
        }
    };
    // The field counts as spaces, and some writers take the bytes as signed.
    let sum = |value: fn(&u8) -> i64| {
        256 + head[..148].iter().chain(&head[156..]).map(value).sum::<i64>()
    };
    sum(|&byte| byte.into()) == stated || sum(|&byte| (byte as i8).into()).abs() == stated
}

fn is_named(graph: &Graph, id: NodeId, name: &str) -> bool {
    matches!(&graph[id], Node::Global(global)
        if name.strip_prefix(&*global.module).and_then(|rest| rest.strip_prefix('.')) == Some(&*global.name))
}

fn first_argument(graph: &Graph, args: NodeId) -> Option<NodeId> {
    if let Node::Tuple(args) = &graph[args] { args.first().copied() } else { None }
}

/// The node that spells out the bytes at `id`. Protocol 2 has them as text, to be encoded.
fn literal(graph: &Graph, id: NodeId) -> Option<NodeId> {
    match &graph[id] {
        Node::Bytes(_) => Some(id),
        Node::Object(call) if is_named(graph, call.callable, "_codecs.encode") => {
            let Node::Tuple(args) = &graph[call.args] else { return None };
            let &[text, encoding] = &**args else { return None };
            (graph.text(encoding) == Some("latin1") && graph.text(text).is_some()).then_some(text)
        }
        _ => None,
    }
}

fn payload(graph: &Graph, literal: NodeId, source: &Span) -> Option<Span> {
    match &graph[literal] {
        Node::Bytes(Payload::Inline(bytes)) => Some(Span::new_bytes(&**bytes)),
        Node::Bytes(Payload::Deferred { offset, len }) => source.slice(*offset, *len).ok(),
        _ => {
            let bytes = graph.text(literal)?.chars().map(|c| u8::try_from(c).ok());
            bytes.collect::<Option<Vec<u8>>>().map(Span::new_bytes)
        }
    }
}
