//! Keyword arguments as the library's options.

use std::path::PathBuf;
use std::str::FromStr;

use ckpt::{
    Assignment, CheckOptions, ConvertOptions, DType, DiffOptions, EditOptions, EditTarget,
    ExportAs, Format, Grouping, Int8, Matching, OpenOptions, Patterns, ReshardOptions, Scope,
    StatsOptions, View, Weights, WritePolicy,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::Result;
use crate::values;

/// A dict that has every key that is asked of it.
#[derive(FromPyObject)]
pub struct Options<'py>(Bound<'py, PyDict>);

impl<'py> Options<'py> {
    pub fn get<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<T> {
        self.0.as_any().get_item(name)?.extract().map_err(|error: T::Error| {
            let py = self.0.py();
            let error: PyErr = error.into();
            PyErr::from_type(error.get_type(py), format!("{name}: {}", error.value(py)))
        })
    }

    fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> PyResult<Option<T>> {
        let Some(given) = self.get::<Option<String>>(name)? else { return Ok(None) };
        let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(&given));
        found.map(|(_, choice)| Some(*choice)).ok_or_else(|| {
            let words = Vec::from_iter(choices.iter().map(|(word, _)| word));
            PyValueError::new_err(format!("{name} is one of {words:?}, and not {given:?}"))
        })
    }

    fn size(&self, name: &str) -> PyResult<Option<u64>> {
        let size = self.get::<Option<String>>(name)?.map(|size| size.parse());
        let size = size.transpose().map_err(|_: String| {
            PyValueError::new_err(format!("{name} is a number of bytes, or such as \"5GB\""))
        })?;
        Ok(size.map(|bytesize::ByteSize(bytes)| bytes))
    }

    pub fn patterns(&self, name: &str, otherwise: Matching) -> PyResult<Patterns> {
        let matching = if self.get("regex")? { Matching::Regex } else { otherwise };
        Ok(Patterns::new(self.get::<Vec<String>>(name)?, matching))
    }

    /// A list of texts, each parsed as the command parses it.
    pub fn rules<T: FromStr<Err = ckpt::Error>>(&self, name: &str) -> Result<Vec<T>> {
        let rules: Vec<String> = self.get(name)?;
        Ok(rules.iter().map(|rule| rule.parse()).collect::<ckpt::Result<_>>()?)
    }

    fn dtype(&self, name: &str) -> PyResult<Option<DType>> {
        self.get::<Option<String>>(name)?.as_deref().map(dtype).transpose()
    }

    fn policy(&self) -> PyResult<WritePolicy> {
        let mut policy = WritePolicy::default();
        policy.force = self.get("force")?;
        policy.sync = self.get("sync")?;
        Ok(policy)
    }

    pub fn open(&self) -> PyResult<OpenOptions> {
        let mut options = OpenOptions::default();
        options.variant = self.get("variant")?;
        options.tag = self.get("tag")?;
        options.weights =
            self.choice("weights", &[("master", Weights::Master), ("half", Weights::Half)])?;
        options.merge_rules = self.get("merge_rules")?;
        options.salvage = self.get("salvage")?;
        Ok(options)
    }

    pub fn scope(&self) -> PyResult<Scope> {
        let views =
            [("model", View::Model), ("optimizer", View::Optimizer), ("stored", View::Stored)];
        let mut scope = Scope::from(self.choice("view", &views)?.unwrap_or_default());
        scope.root = self.get("root")?;
        scope.int8_as = self.choice("int8_as", &[("int8", Int8::Integer), ("fp8", Int8::Fp8)])?;
        scope.dequantize = self.get("dequantize")? || scope.int8_as.is_some();
        Ok(scope)
    }

    fn grouping(&self) -> PyResult<Option<Grouping>> {
        self.choice("by", &[("layer", Grouping::Layer), ("kind", Grouping::Kind)])
    }

    pub fn memory(&self) -> PyResult<ckpt::MemoryOptions> {
        let mut options = ckpt::MemoryOptions::default();
        options.context = self.get("context")?;
        options.fit = self.size("fit")?;
        options.cache_dtype = self.dtype("cache_dtype")?;
        Ok(options)
    }

    pub fn stats(&self) -> PyResult<StatsOptions> {
        let mut options = StatsOptions::default();
        options.group_by = self.grouping()?;
        options.histogram = self.get("bins")?;
        Ok(options)
    }

    pub fn check(&self) -> PyResult<CheckOptions> {
        let mut options = CheckOptions::default();
        options.quick = self.get("quick")?;
        options.strict = self.get("strict")?;
        options.config = self.get("config")?;
        options.base = self.get("base")?;
        options.open = self.open()?;
        Ok(options)
    }

    pub fn diff(&self, scope: &Scope) -> Result<DiffOptions> {
        let mut options = DiffOptions::default();
        options.scope = scope.clone();
        options.renames = self.rules("rename")?;
        options.include = self.patterns("include", Matching::Strict)?;
        options.atol = self.get("atol")?;
        options.rtol = self.get("rtol")?;
        if !(options.atol >= 0.0 && options.rtol >= 0.0) {
            return Err(PyValueError::new_err("a tolerance is a number from 0 up").into());
        }
        options.transposes = self.rules("transpose")?;
        options.structure_only = self.get("structure")?;
        options.skip_metadata = !self.get::<bool>("metadata")?;
        options.group_by = self.grouping()?;
        options.list_same = self.get("same")?;
        Ok(options)
    }

    pub fn convert(&self, scope: &Scope) -> Result<ConvertOptions> {
        let mut options = ConvertOptions::default();
        options.scope = scope.clone();
        options.renames = self.rules("rename")?;
        options.config = self.get("config")?;
        options.tokenizer = self.get("tokenizer")?;
        options.merge_lora = self.get("merge_lora")?;
        options.lora_scales = self.get("lora_scale")?;
        options.salvage = self.get("salvage")?;
        let libraries = [
            ("hf", ExportAs::HuggingFace),
            ("adapter", ExportAs::Adapter),
            ("llama.cpp", ExportAs::LlamaCpp),
            ("megatron", ExportAs::Megatron),
            ("torchtitan", ExportAs::Torchtitan),
        ];
        options.export_as = self.choice("as_", &libraries)?;
        options.quantize = self.get("quantize")?;
        options.imatrix = self.get("imatrix")?;
        options.layers = self.get("layers")?;
        options.vocab_size = self.get("vocab_size")?;
        for (pattern, name) in self.get::<Vec<(String, String)>>("tensor_type")? {
            options.tensor_types.push((pattern, dtype(&name)?));
        }
        options.include = self.patterns("include", Matching::Strict)?;
        options.exclude = self.patterns("exclude", Matching::Strict)?;
        options.strip_prefixes = self.get("strip_prefix")?;
        options.dedup = self.get("dedup")?;
        options.dtype = self.dtype("dtype")?;
        let formats = [
            ("safetensors", Format::Safetensors),
            ("pytorch", Format::PyTorch),
            ("gguf", Format::Gguf),
            ("npz", Format::Npz),
            ("dcp", Format::Dcp),
        ];
        options.format = self.choice("format", &formats)?;
        options.max_shard_size = self.size("max_shard_size")?;
        options.part = self.get::<Option<String>>("part")?.map(|part| part.parse()).transpose()?;
        options.resume = self.get("resume")?;
        options.dry_run = self.get("dry_run")?;
        options.policy = self.policy()?;
        Ok(options)
    }

    pub fn edit(&self, scope: &Scope) -> Result<EditOptions> {
        let mut options = EditOptions::default();
        options.scope = scope.clone();
        options.renames = self.rules("rename")?;
        for (key, value) in self.get::<Vec<(String, Bound<'py, PyAny>)>>("values")? {
            options.assignments.push(Assignment::new(&key, values::from_python(&value)?));
        }
        options.learning_rate = self.get("lr")?;
        options.delete = self.patterns("delete", Matching::Strict)?;
        options.eos = self.get("eos")?;
        options.template = self.get("template")?;
        options.target = match self.get::<Option<PathBuf>>("output")? {
            Some(path) => EditTarget::Copy(path),
            None if self.get("in_place")? => EditTarget::InPlace,
            None => EditTarget::Nowhere,
        };
        options.add = self.get("add")?;
        options.dry_run = self.get("dry_run")?;
        options.policy = self.policy()?;
        Ok(options)
    }

    pub fn reshard(&self) -> PyResult<ReshardOptions> {
        let mut options = ReshardOptions::default();
        options.dry_run = self.get("dry_run")?;
        options.policy = self.policy()?;
        Ok(options)
    }
}

pub fn dtype(name: &str) -> PyResult<DType> {
    DType::parse(name).ok_or_else(|| PyValueError::new_err(format!("{name:?} is not a dtype")))
}
