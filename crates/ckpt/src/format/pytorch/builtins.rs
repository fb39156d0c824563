//! Python's own containers, and the fallback for every call that nothing else knows.

use std::sync::Arc;

use ckpt_pickle::Global;
use foldhash::{HashMap, HashMapExt};

use super::lower::Call;
use crate::model::{Bytes, Key, Map, Value};
use crate::source::Span;

/// The dotted name of a global, under the module names of Python 3.
pub fn global_name(global: &Global) -> String {
    let module = match &*global.module {
        "__builtin__" => "builtins",
        "copy_reg" => "copyreg",
        other => other,
    };
    format!("{module}.{}", global.name)
}

/// A map in which the last value of a repeated key counts, as in Python.
pub fn dict(class: Option<Arc<str>>, mut entries: Vec<(Key, Value)>) -> Value {
    let repeats = repeats(&entries);
    for &(first, later) in &repeats {
        entries[first].1 = entries[later].1.clone();
    }
    let mut later = repeats.iter().map(|&(_, later)| later).peekable();
    let mut positions = 0..;
    entries.retain(|_| positions.next().and_then(|at| later.next_if_eq(&at)).is_none());
    Value::Map(Arc::new(Map { class, entries }))
}

/// For each key that has come before, where it first is and where it is again.
fn repeats(entries: &[(Key, Value)]) -> Vec<(usize, usize)> {
    let mut firsts = HashMap::with_capacity(entries.len());
    let repeat = |at: usize| {
        let identity = match &entries[at].0 {
            Value::Str(text) => (Some(&**text), 0),
            Value::Int(number) => (None, *number),
            _ => return None,
        };
        Some((*firsts.entry(identity).or_insert(at), at)).filter(|(first, _)| *first != at)
    };
    (0..entries.len()).filter_map(repeat).collect()
}

pub fn rebuild(mut call: Call, file: &Arc<str>) -> Value {
    let bytes = |bytes: Vec<u8>| Value::Bytes(Bytes(Span::memory(file, bytes)));
    match (&*call.class, &call.args[..]) {
        (
            "collections.OrderedDict" | "collections.Counter" | "builtins.dict",
            [] | [Value::List(_) | Value::Map(_)],
        )
        | ("collections.defaultdict", [] | [Value::Symbol(_) | Value::None]) => ordinary_dict(call),
        (
            "builtins.set" | "builtins.frozenset" | "builtins.list" | "builtins.tuple"
            | "collections.deque" | "torch.Size",
            [] | [Value::List(_), ..],
        ) => {
            let initial = call.args.first().and_then(Value::as_list).unwrap_or_default();
            Value::List([initial, &call.appended].concat().into())
        }
        // How protocol 2 spells bytes.
        ("_codecs.encode" | "builtins.bytearray", [Value::Str(text), Value::Str(codec)])
            if matches!(&**codec, "latin1" | "latin-1") && text.chars().all(|c| c <= '\u{ff}') =>
        {
            bytes(text.chars().map(|c| c as u8).collect())
        }
        ("builtins.bytes" | "builtins.bytearray", []) => bytes(Vec::new()),
        ("builtins.bytearray", [value @ Value::Bytes(_)]) => value.clone(),
        // How protocols 0 and 1 spell an instance.
        ("copyreg._reconstructor" | "copyreg.__newobj__", [Value::Symbol(class), rest @ ..]) => {
            let base = usize::from(&*call.class == "copyreg._reconstructor").min(rest.len());
            let args = rest[base..]
                .iter()
                .filter(|arg| base == 0 || !matches!(arg, Value::None))
                .cloned()
                .collect();
            (call.class, call.args) = (class.clone(), args);
            object(call)
        }
        _ => object(call),
    }
}

fn ordinary_dict(call: Call) -> Value {
    // Python 2 passes a list of pairs.
    let pair = |pair: &Value| {
        pair.as_list()?.first_chunk().map(|[key, value]| (key.clone(), value.clone()))
    };
    let initial = call.args.iter().flat_map(|arg| {
        arg.as_list()
            .unwrap_or_default()
            .iter()
            .filter_map(pair)
            .chain(arg.entries().iter().cloned())
    });
    // A state dict's `_metadata` only holds the version of each module.
    let attributes =
        call.states.iter().flat_map(fields).filter(|(key, _)| key.as_str() != Some("_metadata"));
    dict(None, initial.chain(call.items).chain(attributes).collect())
}

/// An object of an unknown class: its arguments by position, then its items and attributes.
fn object(call: Call) -> Value {
    let positional = (0..).map(Value::Int).zip(call.args.iter().cloned().chain(call.appended));
    let entries = positional.chain(call.items).chain(call.states.iter().flat_map(fields));
    dict(Some(call.class), entries.collect())
}

/// The attributes that a state sets: it is a dict, or a pair of dicts when there are slots.
pub fn fields(state: &Value) -> Vec<(Key, Value)> {
    match (state, state.as_list()) {
        (Value::None, _) => Vec::new(),
        (Value::Map(map), _) if map.class().is_none() => map.entries().to_vec(),
        (_, Some([dict @ (Value::None | Value::Map(_)), slots @ Value::Map(_)]))
            if dict.class().or(slots.class()).is_none() =>
        {
            [dict.entries(), slots.entries()].concat()
        }
        _ => vec![(Value::text("__state__"), state.clone())],
    }
}
