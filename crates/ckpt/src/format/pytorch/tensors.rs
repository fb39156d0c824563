//! The calls that rebuild tensors, as `torch/_utils.py` and `torch/_tensor.py` define them.
//!
//! A call that cannot be made sense of gives a tensor with a fault, so that it spoils only itself.

use std::sync::Arc;

use ckpt_numeric::DType;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::lower::Call;
use super::ordinary::Ordinary;
use super::storage::{StorageId, Storages};
use super::{Pickle, builtins, legacy};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::model::{Encoding, Tensor, Value};
use crate::text::count;
use crate::transform::{elementwise, quantized, sparse};

/// These load a whole legacy file from their argument. Importing Megatron-Core puts the second in
/// place of torch's, in `megatron/core/__init__.py` of 0.21, so a pickle made after that names it.
pub const NESTED_LOADERS: [&str; 2] =
    ["torch.storage._load_from_bytes", "megatron.core.safe_globals.safe_load_from_bytes"];

/// Everything that decides a tensor's values. Tensors that agree in it are tied.
#[derive(PartialEq, Eq, Hash)]
struct StorageView {
    storage: usize,
    dtype: DType,
    offset: u64,
    shape: Vec<u64>,
    strides: Vec<u64>,
    conjugated: bool,
    negated: bool,
}

pub struct Rebuilder<'a> {
    container: &'a Storages<'a>,
    file: Arc<str>,
    storages: IndexMap<(&'static str, Box<str>), Tensor, RandomState>,
    /// With each view, its storage: that keeps alive the address by which the view names it.
    views: IndexMap<StorageView, (Tensor, Tensor), RandomState>,
    hidden_attributes: usize,
    /// Those of the pickles inside this one.
    pub nested_dangers: Vec<String>,
}

impl<'a> Rebuilder<'a> {
    pub fn new(container: &'a Storages<'a>, file: Arc<str>) -> Self {
        Self {
            container,
            file,
            storages: IndexMap::default(),
            views: IndexMap::default(),
            hidden_attributes: 0,
            nested_dangers: Vec::new(),
        }
    }

    pub fn notes(&self) -> Vec<Note> {
        let hidden = count(self.hidden_attributes, "tensor");
        let note = Note::new(format!(
            "further tensors are attached as attributes to {hidden}, and are not shown"
        ));
        (self.hidden_attributes > 0).then_some(note).into_iter().collect()
    }

    /// What one of torch's persistent ids stands for.
    pub fn persistent(&mut self, id: &Value) -> Option<Value> {
        match id.as_list()? {
            // Legacy files save a module's source code with its class.
            [Value::Str(kind), class, ..] if &**kind == "module" => Some(class.clone()),
            fields @ [Value::Str(kind), Value::Symbol(_), _, ..] if &**kind == "storage" => {
                Some(Value::Tensor(match StorageId::parse(fields) {
                    Ok(id) => self.storage(&id),
                    Err(error) => spoiled(error, &self.file),
                }))
            }
            _ => None,
        }
    }

    fn storage(&mut self, id: &StorageId<'_>) -> Tensor {
        let identity = id.identity();
        self.storages.get(&identity).cloned().unwrap_or_else(|| {
            let storage = self.open(id);
            self.storages.insert(identity, storage.clone());
            storage
        })
    }

    fn open(&self, id: &StorageId<'_>) -> Tensor {
        self.container.open(id, &self.file).unwrap_or_else(|error| spoiled(error, &self.file))
    }

    /// A tensor that `is_alone` on its storage has no ties, and need not be remembered.
    pub fn ordinary(&mut self, call: Ordinary<'_>, is_alone: bool) -> Tensor {
        let Ordinary { storage: id, offset, shape, strides, .. } = call;
        let storage = if is_alone { self.open(&id) } else { self.storage(&id) };
        let dtype = storage.dtype();
        let conjugated = false;
        let negated = false;
        let view = StorageView {
            storage: storage.identity(),
            dtype,
            offset,
            shape,
            strides,
            conjugated,
            negated,
        };
        let tensor = if is_alone { self.build(&view, &storage) } else { self.tied(view, &storage) };
        tensor.unwrap_or_else(|error| spoiled(error, &self.file))
    }

    /// The result of `call`, if it is one of torch's. `depth` is how deep it lies in the pickle.
    pub fn rebuild(&mut self, call: &Call, depth: usize) -> Option<Value> {
        self.apply(&call.class, &call.args, depth)
    }

    fn apply(&mut self, function: &str, args: &[Value], depth: usize) -> Option<Value> {
        let function =
            if NESTED_LOADERS.contains(&function) { NESTED_LOADERS[0] } else { function };
        let function = function.strip_prefix("torch.")?;
        let tensor = match (function.strip_prefix("_utils.").unwrap_or(function), args) {
            ("_rebuild_tensor" | "_rebuild_tensor_v2", _) => self.view(args, None, args.get(6)),
            ("_rebuild_tensor_v3", _) => {
                dtype(args.get(6)).and_then(|dtype| self.view(args, Some(dtype), args.get(7)))
            }
            ("_rebuild_qtensor", _) => self.view(args, None, None).map(|integers| {
                let parameters = args.get(4).and_then(Value::as_list).unwrap_or_default();
                let values = quantized::torch::dequantize(&integers, parameters);
                let values = values.unwrap_or_else(|error| spoiled(error, &self.file));
                integers.with_encoding(Encoding::TorchQuantized, Some(values))
            }),
            (
                "_rebuild_sparse_tensor" | "_rebuild_sparse_csr_tensor",
                [layout, Value::List(parts)],
            ) => sparse_tensor(layout, parts),
            ("_rebuild_meta_tensor_no_storage", [kind, shape, ..]) => {
                dtype(Some(kind)).and_then(|dtype| {
                    let reason = Error::new(
                        ErrorKind::NoData,
                        "it was saved from the meta device, with no values",
                    );
                    Tensor::absent(dtype, &sizes(shape)?, reason.in_file(&self.file))
                })
            }
            (
                "_rebuild_device_tensor_from_cpu_tensor"
                | "_rebuild_device_tensor_from_numpy"
                | "_rebuild_xla_tensor",
                [Value::Tensor(data), kind, ..],
            ) => dtype(Some(kind)).and_then(|dtype| elementwise::cast(data, dtype)),
            ("storage._load_from_bytes", [Value::Bytes(bytes)]) => {
                let inner =
                    Pickle::parse(&bytes.0).and_then(|magic| legacy::read(&bytes.0, &magic, depth));
                self.nested_dangers.extend(inner.iter().flat_map(|inner| inner.dangers.clone()));
                // Anything but a storage would unfold, uncounted, wherever this call is shared.
                if inner.as_ref().is_ok_and(|inner| inner.root.is_container()) {
                    return None;
                }
                return Some(inner.map_or_else(
                    |error| Value::Tensor(spoiled(error, &self.file)),
                    |inner| inner.root,
                ));
            }
            ("_rebuild_parameter", [data, ..]) => return Some(data.clone()),
            ("_rebuild_parameter_with_state", [data, _, _, state]) => {
                return Some(self.with_attributes(data.clone(), state));
            }
            (
                "_tensor._rebuild_from_type" | "_tensor._rebuild_from_type_v2",
                [Value::Symbol(function), class, Value::List(args), state],
            ) => {
                return match (&**function, &args[..]) {
                    ("torch._utils._rebuild_wrapper_subclass", [_, dtype, shape, ..]) => {
                        Some(wrapper(class, dtype, shape, state))
                    }
                    _ => self
                        .apply(function, args, depth)
                        .map(|data| self.with_attributes(data, state)),
                };
            }
            ("serialization._get_layout", [Value::Str(name)]) => {
                return Some(Value::Symbol(name.clone()));
            }
            (helper, [value, ..]) if helper.starts_with("jit._pickle.") => {
                return Some(value.clone());
            }
            _ => return None,
        };
        Some(Value::Tensor(tensor.unwrap_or_else(|error| spoiled(error, &self.file))))
    }

    fn with_attributes(&mut self, data: Value, state: &Value) -> Value {
        self.hidden_attributes += usize::from(state.holds_tensors());
        data
    }

    /// `args` start with the storage, the offset, the shape and the strides.
    fn view(
        &mut self,
        args: &[Value],
        dtype: Option<DType>,
        flags: Option<&Value>,
    ) -> Result<Tensor> {
        let [Value::Tensor(storage), Value::Int(offset @ 0..), shape, strides, ..] = args else {
            return Err(malformed());
        };
        let flag =
            |name| matches!(flags.and_then(|flags| flags.child(name)), Some(Value::Bool(true)));
        let view = StorageView {
            storage: storage.identity(),
            dtype: dtype.unwrap_or(storage.dtype()),
            offset: *offset as u64,
            shape: sizes(shape)?,
            strides: sizes(strides)?,
            conjugated: flag("conj"),
            negated: flag("neg"),
        };
        self.tied(view, storage)
    }

    fn tied(&mut self, view: StorageView, storage: &Tensor) -> Result<Tensor> {
        if let Some((tied, _)) = self.views.get(&view) {
            return Ok(tied.clone());
        }
        let tensor = self.build(&view, storage)?;
        // Empty tensors would all seem tied.
        if tensor.element_count() > 0 {
            self.views.insert(view, (tensor.clone(), storage.clone()));
        }
        Ok(tensor)
    }

    fn build(&self, view: &StorageView, storage: &Tensor) -> Result<Tensor> {
        let tensor = view.build(storage, self.container.big_endian);
        tensor.or_else(|error| Tensor::absent(view.dtype, &view.shape, error.in_file(&self.file)))
    }
}

impl StorageView {
    fn build(&self, storage: &Tensor, big_endian: bool) -> Result<Tensor> {
        // torch's element of F4 is a byte that holds two values.
        let unit = if self.dtype == DType::F4 { DType::U8 } else { self.dtype };
        let mut flat = storage.clone();
        if unit != storage.dtype() {
            storage.require_data()?;
            flat = storage.window(unit, &[storage.byte_len() / unit.block_bytes()], 0)?;
            flat = if big_endian { elementwise::swap_bytes(&flat)? } else { flat };
        }
        let strides: Vec<i64> = self.strides.iter().map(|&stride| stride as i64).collect();
        let mut tensor = flat.strided(&self.shape, self.offset, &strides)?;
        if unit != self.dtype {
            let (last, outer) = self.shape.split_last().unwrap_or((&1, &[]));
            tensor = tensor.window(self.dtype, &[outer, &[last * 2]].concat(), 0)?;
        }
        if self.conjugated {
            tensor = elementwise::in_place(&tensor, ckpt_numeric::conjugate)?;
        }
        if self.negated {
            tensor = elementwise::in_place(&tensor, ckpt_numeric::negate)?;
        }
        Ok(tensor)
    }
}

fn sparse_tensor(layout: &Value, parts: &[Value]) -> Result<Tensor> {
    match (layout.as_key().trim_start_matches("torch.sparse_"), parts) {
        ("coo", [Value::Tensor(indices), Value::Tensor(values), shape, ..]) => {
            sparse::from_coordinates(indices, values, &sizes(shape)?)
        }
        (
            layout @ ("csr" | "csc" | "bsr" | "bsc"),
            [Value::Tensor(starts), Value::Tensor(others), Value::Tensor(values), shape],
        ) => sparse::from_compressed(
            [starts, others, values],
            &sizes(shape)?,
            layout.ends_with('c'),
            layout.starts_with('b'),
        ),
        ("coo" | "csr" | "csc" | "bsr" | "bsc", _) => Err(malformed()),
        (layout, _) => Err(Error::unsupported(format!("the sparse layout {layout} is unknown"))),
    }
}

/// A subclass with no storage of its own, such as a DTensor: an object whose fields are the tensors.
fn wrapper(class: &Value, dtype: &Value, shape: &Value, state: &Value) -> Value {
    let own = [(Value::text("dtype"), dtype.clone()), (Value::text("shape"), shape.clone())];
    builtins::dict(
        Some(class.as_key().into()),
        own.into_iter().chain(builtins::fields(state)).collect(),
    )
}

/// The dtype that a symbol such as `torch.bfloat16` names.
pub fn dtype(symbol: Option<&Value>) -> Result<DType> {
    let name = symbol.ok_or_else(malformed)?.as_key();
    let known = DType::parse(&name).filter(|dtype| dtype.torch_name().is_some());
    known.ok_or_else(|| Error::unsupported(format!("the dtype {name} is unknown")))
}

fn sizes(value: &Value) -> Result<Vec<u64>> {
    value.as_sizes().ok_or_else(malformed)
}

fn malformed() -> Error {
    Error::damaged("the call that rebuilds it has arguments that torch never writes")
}

fn spoiled(error: Error, file: &str) -> Tensor {
    Tensor::undescribed(error.in_file(file))
}
