//! Where a base model keeps the rows of each module, whichever naming asks for it.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;

use super::components::{self, ComponentKind, flat};
use super::lora::Factors;
use super::namings::{Naming, Pair};
use crate::error::{Error, Result};
use crate::model::Entry;

/// What the layers of a CLIP text encoder start with, in a file of its own.
const CLIP_LAYERS: &[&str] =
    &["text_model.encoder.layers.", "encoder.layers.", "transformer.resblocks."];
/// OpenCLIP has it as a bare parameter, with the outputs along its second axis.
const PROJECTION: &str = "text_projection";

/// Some of the outputs of a weight.
#[derive(Clone, PartialEq, Eq)]
pub struct Rows {
    /// The name of the base model's tensor.
    pub weight: String,
    pub range: Range<u64>,
    /// How many inputs each output has.
    pub width: u64,
    /// Whether the tensor has them as its columns.
    pub is_transposed: bool,
}

/// The models of a pipeline or a single file.
pub struct Base {
    models: HashMap<ComponentKind, Modules>,
}

/// Every flat name of every module of one model. `None` is for a name that could mean two.
#[derive(Default)]
struct Modules(HashMap<String, Option<Vec<Rows>>>);

impl Base {
    /// `factors` decide which text encoder a lone CLIP is.
    pub fn of(entries: &[Entry], factors: &[Factors]) -> Self {
        let whole = || entries.iter().map(|entry| (&*entry.name, entry));
        let is_of_clip = |name: &str| CLIP_LAYERS.iter().any(|start| name.starts_with(start));
        let mut models = HashMap::default();
        if whole().any(|(name, _)| components::is_of_t5(name)) {
            models.insert(ComponentKind::T5, Modules::of(ComponentKind::T5, whole()));
        } else if whole().any(|(name, _)| is_of_clip(name)) {
            let modules = Modules::of(ComponentKind::FirstEncoder, whole());
            models.insert(modules.which_clip(factors), modules);
        } else {
            for (component, tensors) in by_component(entries) {
                models.insert(component, Modules::of(component, tensors.into_iter()));
            }
        }
        Self { models }
    }

    pub fn has(&self, component: ComponentKind) -> bool {
        self.models.contains_key(&component)
    }

    /// The rows that the product of `factors` is added to, in the order of its own.
    pub fn rows_of(&self, factors: &Factors) -> Result<&[Rows]> {
        let component = factors.component;
        match self.models.get(&component).and_then(|modules| modules.0.get(&flat(&factors.module)))
        {
            Some(Some(rows)) => Ok(rows),
            Some(None) => {
                Err(Error::invalid(format!("it could mean two weights of the base's {component}")))
            }
            None => Err(Error::invalid(format!("the base's {component} has no weight for it"))
                .with_help("the adapter is for another model")),
        }
    }
}

/// The tensors of each model, by their names within it.
fn by_component(entries: &[Entry]) -> HashMap<ComponentKind, Vec<(&str, &Entry)>> {
    let names = || entries.iter().filter_map(|entry| components::split(&entry.name));
    // Only the layers say that a text encoder is T5, and its embedding must go with them.
    let t5 = names().find(|name| name.component == ComponentKind::T5).map(|name| name.prefix);
    let mut models = HashMap::<ComponentKind, Vec<_>>::default();
    let mut unprefixed = Vec::new();
    for entry in entries {
        match components::split(&entry.name) {
            Some(name) => {
                let component =
                    if Some(name.prefix) == t5 { ComponentKind::T5 } else { name.component };
                models.entry(component).or_default().push((name.rest, entry));
            }
            None => unprefixed.push((&*entry.name, entry)),
        }
    }
    if !unprefixed.is_empty() {
        models.entry(ComponentKind::Denoiser).or_insert(unprefixed);
    }
    models
}

impl Modules {
    fn of<'a>(
        component: ComponentKind,
        tensors: impl Iterator<Item = (&'a str, &'a Entry)>,
    ) -> Self {
        let mut modules = Self::default();
        let mut own = BTreeMap::new();
        for (module, rows) in tensors.filter_map(|(name, entry)| weight(name, entry)) {
            modules.add(module, vec![rows.clone()]);
            own.insert(module.strip_prefix("text_model.").unwrap_or(module).to_owned(), rows);
        }
        let has = |start: &str| {
            own.range(start.to_owned()..).next().is_some_and(|(name, _)| name.starts_with(start))
        };
        let naming = Naming::of(component, has);
        for (module, rows) in &own {
            match naming.pair_of(module) {
                Some(pair) if pair.original == *module => modules.add_apart(&pair, rows),
                Some(pair) => modules.add_together(&pair, &own),
                None => {}
            }
        }
        modules
    }

    fn add(&mut self, module: &str, rows: Vec<Rows>) {
        let rows = Some(rows);
        let known = self.0.entry(flat(module)).or_insert_with(|| rows.clone());
        if *known != rows {
            *known = None;
        }
    }

    /// Adds diffusers' names for a weight of the original. Queries, keys and values are square, and
    /// the last module has the rows that are left.
    fn add_apart(&mut self, pair: &Pair, whole: &Rows) {
        let mut start = 0u64;
        for (at, module) in pair.diffusers.iter().enumerate() {
            let is_last = at + 1 == pair.diffusers.len();
            let end = if is_last { whole.range.end } else { start.saturating_add(whole.width) };
            if end > whole.range.end {
                return;
            }
            self.add(module, in_order(pair, Rows { range: start..end, ..whole.clone() }));
            start = end;
        }
    }

    /// Adds the original's name for weights of diffusers.
    fn add_together(&mut self, pair: &Pair, own: &BTreeMap<String, Rows>) {
        let all: Option<Vec<Rows>> = pair.diffusers.iter().map(|it| own.get(it).cloned()).collect();
        if let Some(all) = all {
            self.add(&pair.original, all.into_iter().flat_map(|it| in_order(pair, it)).collect());
        }
    }

    /// The second always has a projection. The first may, but is then of another width.
    fn which_clip(&self, factors: &[Factors]) -> ComponentKind {
        let has_its_width = |factors: &Factors| match self.0.get(&flat(&factors.module)) {
            Some(Some(rows)) => rows[0].width == factors.width(),
            _ => false,
        };
        let fits =
            |component| factors.iter().any(|it| it.component == component && has_its_width(it));
        match self.0.contains_key(PROJECTION) && fits(ComponentKind::SecondEncoder) {
            true => ComponentKind::SecondEncoder,
            false => ComponentKind::FirstEncoder,
        }
    }
}

/// The module and the rows of a tensor that is a matrix or a kernel.
fn weight<'a>(name: &'a str, entry: &Entry) -> Option<(&'a str, Rows)> {
    let is_transposed = name == PROJECTION;
    let module = match is_transposed {
        true => name,
        false => name.strip_suffix(".weight").or_else(|| name.strip_suffix("_weight"))?,
    };
    let outputs = match (entry.tensor.shape(), is_transposed) {
        ([_, outputs], true) | ([outputs, _, ..], false) => *outputs,
        _ => return None,
    };
    let width = entry.tensor.element_count().checked_div(outputs)?;
    Some((module, Rows { weight: entry.name.clone(), range: 0..outputs, width, is_transposed }))
}

/// `rows` in the order that the other naming has them.
fn in_order(pair: &Pair, rows: Rows) -> Vec<Rows> {
    if !pair.has_swapped_halves() {
        return vec![rows];
    }
    let Range { start, end } = rows.range;
    let middle = start.midpoint(end);
    vec![Rows { range: middle..end, ..rows.clone() }, Rows { range: start..middle, ..rows }]
}
