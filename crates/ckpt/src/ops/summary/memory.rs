//! The memory that a model needs to run, and what fits in a given amount.

use ckpt_numeric::{Class, DType};
use serde::Serialize;

use super::{ModelKind, Summary};
use crate::arch::Config;
use crate::arch::cache::Cache;
use crate::arch::llama_cpp::{self, Estimate};
use crate::error::{Error, Note, Result};
use crate::layout::{Checkpoint, File, Foreign, Scope};
use crate::wording::{Setting, text};

/// The context that is reckoned with if none is given, unless the model's own is shorter.
const USUAL_CONTEXT: u64 = 4096;
/// Where the search for the largest context ends, for a model that states no limit.
const MAX_CONTEXT: u64 = 1 << 32;

/// What to size a model for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MemoryOptions {
    /// The tokens of one sequence. The default is 4,096, or the model's limit if that is less.
    pub context: Option<u64>,
    /// The bytes that there are to fit it in.
    pub fit: Option<u64>,
    /// The type of the cached keys and values. The default is `F16`.
    pub cache_dtype: Option<DType>,
}

/// The memory for the weights and for one sequence. A program's working buffers come on top.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// The bytes of the weights, as they are stored.
    pub weights: u64,
    /// The bytes of the keys and values that are kept of `context` tokens.
    pub kv_cache: u64,
    /// The bytes that llama.cpp allocates beyond those, for a GGUF.
    pub kv_padding: u64,
    /// The sum of the three.
    pub total: u64,
    /// The tokens that it is sized for.
    pub context: u64,
    /// The type of the keys and values.
    #[doc(hidden)]
    pub cache_dtype: &'static str,
    /// How it fits, if [`MemoryOptions::fit`] is set.
    pub fit: Option<Fitting>,
}

/// How a model fits in some memory.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Fitting {
    /// The bytes that there are.
    pub budget: u64,
    /// Whether it fits as it is, with [`Memory::context`] tokens.
    pub fits: bool,
    /// The most tokens that fit with it as it is, up to its own limit. It is 0 if the weights do not.
    pub largest_context: u64,
    /// If it does not fit, the first of `quantizations` that does.
    pub best_quantization: Option<&'static str>,
    /// The smaller forms of it, from the one that loses least.
    pub quantizations: Vec<Quantization>,
}

/// A model as one of `llama-quantize`'s mixes would make it, or as `BF16`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Quantization {
    /// Such as `Q4_K_M`.
    pub name: &'static str,
    /// The bytes of the weights.
    pub weights: u64,
    /// The same with llama.cpp's cache for [`Memory::context`] tokens.
    pub total: u64,
    /// As [`Fitting::largest_context`].
    pub largest_context: u64,
}

impl Checkpoint {
    /// As [`Self::summary`], with [`Summary::memory`]. It fails if nothing says how large the cache is.
    pub fn summary_with_memory(
        &self,
        scope: impl Into<Scope>,
        options: &MemoryOptions,
    ) -> Result<Summary> {
        let scope = scope.into();
        let mut summary = self.summary(scope.clone())?;
        let memory = self.memory(&mut summary, scope, options);
        summary.memory = Some(memory.map_err(|error| error.in_file(&self.location))?);
        Ok(summary)
    }

    fn memory(
        &self,
        summary: &mut Summary,
        scope: Scope,
        options: &MemoryOptions,
    ) -> Result<Memory> {
        let dtype = options.cache_dtype.unwrap_or(DType::F16);
        if !matches!(dtype.class(), Class::Float | Class::Minifloat | Class::Block) {
            return Err(Error::invalid(format!("no cache is kept as {dtype}")));
        } else if options.context == Some(0) {
            return Err(Error::invalid(text!("{} is at least 1", Setting::Context)));
        }
        let weights =
            summary.bytes.ok_or_else(|| Error::invalid("the size of its tensors is not known"))?;
        let (cache, estimate) = match summary.kind {
            ModelKind::Model | ModelKind::Tokenizer => {
                self.cache_and_estimate(scope, options.fit.is_some())?
            }
            ModelKind::Adapter => {
                return Err(Error::invalid("an adapter runs inside its base model, so size that"));
            }
            ModelKind::Optimizer | ModelKind::Other => {
                return Err(Error::invalid("it holds no model to run"));
            }
            ModelKind::Diffusion | ModelKind::Vae => (Cache::default(), None),
        };
        let limit = summary.architecture.context;
        let context = options.context.unwrap_or(limit.unwrap_or(MAX_CONTEXT).min(USUAL_CONTEXT));
        summary.notes.extend(cache.caveats());
        if let Some(limit) = limit.filter(|limit| *limit < context) {
            summary
                .notes
                .push(Note::warning(format!("the model was made for at most {limit} tokens")));
        }

        let sizing = Sizing { context, limit: limit.unwrap_or(MAX_CONTEXT), dtype };
        let kv_cache = cache.bytes(context, dtype);
        let total = sizing.total(weights, &cache);
        let fit = options.fit.map(|budget| {
            let mut quantizations = Vec::new();
            if let Some(estimate) = &estimate {
                quantizations = sizing.quantizations(estimate, &cache, budget);
                quantizations.retain(|smaller| smaller.weights < weights - weights / 100);
                if estimate.keys.is_none() {
                    summary.notes.push(Note::new(
                        "the quantized sizes are estimates, since ckpt does not write this model as a GGUF",
                    ));
                }
            }
            let best = quantizations.iter().find(|it| total > budget && it.total <= budget);
            Fitting {
                budget,
                fits: total <= budget,
                largest_context: sizing.largest_context(weights, &cache, budget),
                best_quantization: best.map(|best| best.name),
                quantizations,
            }
        });
        let kv_padding = total.saturating_sub(weights).saturating_sub(kv_cache);
        Ok(Memory { weights, kv_cache, kv_padding, total, context, cache_dtype: dtype.name(), fit })
    }

    fn cache_and_estimate(
        &self,
        scope: Scope,
        estimates: bool,
    ) -> Result<(Cache, Option<Estimate>)> {
        let entries = self.tensors(scope.clone())?.entries;
        if let Some(keys) = self.files().first().map(File::root)
            && let Some(cache) = llama_cpp::cache(keys)?
        {
            return Ok((cache, estimates.then(|| Estimate::of_keys(keys, &entries))));
        }
        let plain = self.tensors(Scope { dequantize: estimates, ..scope });
        let entries = plain.map_or(entries, |plain| plain.entries);
        let stated = self.config()?.cloned().map(Config::new);
        let config = stated.as_ref().filter(|config| config.model_type().is_some());
        let foreign = Foreign { checkpoint: self, entries: &entries, config, only_tensors: false };
        let (config, entries) = match (foreign.translate(), stated) {
            (Ok(Some(translation)), _) => (translation.config, translation.entries),
            (_, Some(config)) => (config, entries),
            (translated, None) => {
                return Err(translated.err().unwrap_or_else(|| {
                    Error::invalid("it has no config to size its cache by")
                        .with_help("open the model's folder, with its config.json")
                }));
            }
        };
        let estimate = estimates.then(|| Estimate::of_config(&config, &entries)).flatten();
        Ok((Cache::of_config(&config)?, estimate))
    }
}

struct Sizing {
    context: u64,
    /// The model's longest context.
    limit: u64,
    dtype: DType,
}

impl Sizing {
    fn total(&self, weights: u64, cache: &Cache) -> u64 {
        weights.saturating_add(cache.allocated_bytes(self.context, self.dtype))
    }

    fn largest_context(&self, weights: u64, cache: &Cache, budget: u64) -> u64 {
        let Some(room) = budget.checked_sub(weights) else { return 0 };
        let mut fitting = 0;
        let mut at_most = self.limit;
        while fitting < at_most {
            let middle = fitting + (at_most - fitting).div_ceil(2);
            match cache.allocated_bytes(middle, self.dtype) <= room {
                true => fitting = middle,
                false => at_most = middle - 1,
            }
        }
        fitting
    }

    /// `cache` is that of the model as it is, which stands in if its GGUF's is not known.
    fn quantizations(&self, estimate: &Estimate, cache: &Cache, budget: u64) -> Vec<Quantization> {
        let exact = estimate.keys.as_ref().and_then(|keys| llama_cpp::cache(keys).ok().flatten());
        let cache = exact
            .unwrap_or_else(|| Cache { allocates: Some(llama_cpp::allocates), ..cache.clone() });
        let sized = |(name, weights)| Quantization {
            name,
            weights,
            total: self.total(weights, &cache),
            largest_context: self.largest_context(weights, &cache, budget),
        };
        estimate.sizes().into_iter().map(sized).collect()
    }
}
