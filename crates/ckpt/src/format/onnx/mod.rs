//! ONNX: one protobuf message, as `onnx.proto` of onnx 1.24 defines it.
//!
//! ```text
//! model    1 ir_version | 2 producer | 7 graph | 8 opsets | 14 metadata | 20 training | 25 functions
//! graph    1 nodes | 5 initializers | 11 inputs | 12 outputs | 15 sparse initializers
//! node     2 outputs | 4 operator | 5 attributes, which may hold tensors and graphs | 7 domain
//! tensor   1 dims | 2 type | 8 name | 9 raw bytes | 13 external data | typed values
//! ```

mod tensor;
mod varints;
mod walk;

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use self::tensor::{STRING, type_name};
use self::walk::{Enclosure, FoundTensor, GraphWalk, TensorValues};
use super::data_files::DataFiles;
use super::protobuf::{Protobuf, WireField};
use super::safetensors::METADATA;
use super::{Contents, Format, FormatRow, Graph, Likeness, Port};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::model::{Encoding, Tensor, Value, element_count};
use crate::source::{Location, Span};
use crate::text::some_of;
use crate::transform::sparse;

const DEFAULT_DOMAIN: &str = "ai.onnx";
const GRAPH: u64 = 7;
/// From this version on, a model must name its opsets.
const FIRST_WITH_OPSETS: u64 = 3;
const TEXT_FIELDS: [(u64, &str); 4] =
    [(2, "producer_name"), (3, "producer_version"), (4, "domain"), (6, "doc_string")];

pub static ROW: FormatRow = FormatRow {
    sniff,
    read_in_folder: Some(read),
    metadata_section: Some(METADATA),
    carries_over: |_, _| false,
    ..FormatRow::read_only("ONNX", &["onnx"])
};

/// There is no magic. A model starts with a small version, and a few short fields lead to its graph.
fn sniff(file: &Span, head: &[u8]) -> Option<Likeness> {
    let &[0x08, version @ 1..=63, ..] = head else { return None };
    if file.file().ends_with(".onnx") {
        return Some(Likeness::Likely);
    }
    let start = Protobuf::new(&Span::new_bytes(head));
    let mut position = 2;
    loop {
        match start.field(&mut position).ok()? {
            (GRAPH, WireField::Bytes(_)) => {
                return (u64::from(version) >= FIRST_WITH_OPSETS).then_some(Likeness::Faint);
            }
            (2..=4 | 6 | 8, WireField::Bytes(_)) | (5, WireField::Varint(_)) => {}
            _ => return None,
        }
    }
}

/// The fields of a model that are not in its graph.
#[derive(Default)]
struct ModelFields {
    version: u64,
    has_graph: bool,
    has_training_graphs: bool,
    opsets: IndexMap<String, u64>,
    plain: IndexMap<String, Value>,
    /// Where the last field that was reached ends.
    end: u64,
}

impl ModelFields {
    fn read(&mut self, walk: &mut GraphWalk<'_>) -> Result<()> {
        let proto = walk.proto;
        while self.end < proto.file.len() {
            match proto.field(&mut self.end)? {
                (1, WireField::Varint(version)) => self.version = version,
                (GRAPH, WireField::Bytes(graph)) => {
                    self.has_graph = true;
                    walk.graph(graph, &Enclosure::default())?;
                }
                (8, WireField::Bytes(opset)) => {
                    let domain = proto.find_text(opset.clone(), 1)?;
                    let domain = if domain.is_empty() { DEFAULT_DOMAIN.to_owned() } else { domain };
                    self.opsets.insert(domain, proto.find_integer(opset, 2)?.unwrap_or(0));
                }
                (14, WireField::Bytes(entry)) => {
                    let value = Value::text(&proto.find_text(entry.clone(), 2)?);
                    self.plain.insert(proto.find_text(entry, 1)?, value);
                }
                (20, WireField::Bytes(_)) => self.has_training_graphs = true,
                (25, WireField::Bytes(function)) => walk.function(function)?,
                (number, WireField::Bytes(text)) if !text.is_empty() => {
                    if let Some((_, key)) = TEXT_FIELDS.iter().find(|row| row.0 == number) {
                        self.plain.insert((*key).to_owned(), Value::text(&proto.text(text)?));
                    }
                }
                _ => {}
            }
        }
        proto.file.require(0, self.end)?;
        match (self.has_graph, self.opsets.is_empty() && self.version >= FIRST_WITH_OPSETS) {
            (false, _) => Err(Error::truncated("it ends before its graph")),
            (true, true) => {
                Err(Error::truncated("it ends before the opsets that follow its graph"))
            }
            (true, false) => Ok(()),
        }
    }
}

fn read(file: &Span, location: &Location) -> Result<Contents> {
    let proto = Protobuf::new(file);
    let mut model = ModelFields::default();
    let mut walk = GraphWalk::new(&proto);
    let truncation = match model.read(&mut walk) {
        Err(error) if error.kind() == ErrorKind::Truncated && model.has_graph => {
            Some(file.require(0, model.end).err().unwrap_or(error))
        }
        whole => whole.map(|()| None)?,
    };
    let graph = truncation.is_none().then(|| graph(&walk, model.opsets)).transpose()?;
    let is_text = |found: &FoundTensor| found.values.parts()[0].data_type == STRING;
    let (texts, mut found): (Vec<_>, Vec<_>) = walk.found.into_iter().partition(is_text);
    found.sort_by_key(|found| (found.scope.depth, !found.is_initializer));
    make_names_distinct(&mut found);

    let extents = found.iter().flat_map(|found| {
        let parts = found.values.parts().into_iter();
        parts.filter_map(|part| Some((&*found.name, part.external.as_ref()?)))
    });
    let outside = DataFiles::open(location, extents)?;
    let explain = |error: Error| match &truncation {
        Some(truncation)
            if error.file() == Some(file.file()) && error.kind() == truncation.kind() =>
        {
            truncation.clone()
        }
        _ => error.in_file(file.file()),
    };
    let plain = model.plain.into_iter().map(|(key, value)| (Value::text(&key), value));
    let mut entries = vec![(Value::text(METADATA), Value::map(plain))];
    for FoundTensor { name, values, .. } in &found {
        let tensor = dense(values, &|part| part.tensor(file, &outside, &explain));
        entries
            .push((Value::text(name), Value::Tensor(tensor.map_err(|error| error.at_key(name))?)));
    }
    let mut notes = notes(&texts, &found);
    if model.has_training_graphs {
        notes.push(Note::new("the graphs of its training_info are left out"));
    }
    let contents = Contents {
        problem: truncation,
        notes,
        graph,
        ..Contents::new(Format::Onnx, Value::map(entries))
    };
    Ok(outside.add_to(contents.in_form(format!("IR version {}", model.version))))
}

fn dense(
    values: &TensorValues,
    tensor: &dyn Fn(&tensor::TensorProto) -> Result<Tensor>,
) -> Result<Tensor> {
    let (values, indices, shape) = match values {
        TensorValues::Dense(only) => return tensor(only),
        TensorValues::Sparse { values, indices, shape } => {
            (tensor(values)?, tensor(indices)?, shape)
        }
    };
    match *indices.shape() {
        // Positions in the flat tensor.
        [count] => {
            let flat = [element_count(shape)?];
            let dense = sparse::from_coordinates(&indices.cut(0, &[1, count])?, &values, &flat)?;
            Ok(dense.cut(0, shape)?.with_encoding(Encoding::Sparse, None))
        }
        _ => sparse::from_coordinates(&indices.permuted(&[1, 0])?, &values, shape),
    }
}

/// Two branches may use one name. The first keeps it, and a later one is put under its scope.
fn make_names_distinct(found: &mut [FoundTensor]) {
    const MAX_SCOPE_CHARS: usize = 100;
    let mut taken: HashSet<String> = found.iter().map(|found| found.name.clone()).collect();
    let mut uses = HashMap::<String, u64>::default();
    for found in found {
        let uses = uses.entry(found.name.clone()).or_default();
        *uses += 1;
        if *uses == 1 {
            continue;
        }
        let scoped = match &*found.scope.name {
            "" => found.name.clone(),
            scope => format!("{scope:.MAX_SCOPE_CHARS$}/{}", found.name),
        };
        found.name.clone_from(&scoped);
        while !taken.insert(found.name.clone()) {
            found.name = format!("{scoped}#{uses}");
            *uses += 1;
        }
    }
}

fn notes(texts: &[FoundTensor], tensors: &[FoundTensor]) -> Vec<Note> {
    let narrow = tensors.iter().filter(|found| found.values.parts()[0].is_of_two_bits());
    let lists = [
        ("tensors of strings are left out", some_of(texts.iter().map(|it| &it.name), 3)),
        ("integers of 2 bits are read as a byte each", some_of(narrow.map(|it| &it.name), 3)),
    ];
    let lists = lists.into_iter().filter(|(_, names)| !names.is_empty());
    lists.map(|(what, names)| Note::new(format!("{what}: {names}"))).collect()
}

fn graph(walk: &GraphWalk<'_>, opsets: IndexMap<String, u64>) -> Result<Graph> {
    let ports = |messages: &[Range<u64>]| {
        messages.iter().map(|message| port(walk.proto, message.clone())).collect::<Result<Vec<_>>>()
    };
    // Older models list each initializer among the inputs too.
    let own = walk.found.iter().filter(|found| found.scope.depth == 0);
    let given: HashSet<&str> = own.map(|found| &*found.name).collect();
    let mut inputs = ports(&walk.inputs)?;
    inputs.retain(|input| !given.contains(&*input.name));
    let mut operators = Vec::from_iter(walk.operators.clone());
    operators.sort_by_cached_key(|(name, count)| (Reverse(*count), name.clone()));
    Ok(Graph {
        opsets,
        inputs,
        outputs: ports(&walk.outputs)?,
        operators: operators.into_iter().collect(),
    })
}

/// A `ValueInfoProto`.
fn port(proto: &Protobuf, message: Range<u64>) -> Result<Port> {
    let mut port = Port { name: proto.find_text(message.clone(), 1)?, dtype: None, shape: None };
    let kind = proto.find(message, 2)?.unwrap_or(0..0);
    let Some(tensor) = proto.find(kind, 1)? else { return Ok(port) };
    port.dtype = proto.find_integer(tensor.clone(), 1)?.map(type_name);
    if let Some(shape) = proto.find(tensor, 2)? {
        let axes = port.shape.insert(Vec::new());
        proto.fields(shape, &mut |_, field| {
            let WireField::Bytes(axis) = field else { return Ok(()) };
            axes.push(match (proto.find_integer(axis.clone(), 1)?, proto.find_text(axis, 2)?) {
                (Some(size), _) => size.cast_signed().to_string(),
                (None, symbol) if symbol.is_empty() => "?".to_owned(),
                (None, symbol) => symbol,
            });
            Ok(())
        })?;
    }
    Ok(port)
}
