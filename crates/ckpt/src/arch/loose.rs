//! What can be said of shapes from the usual sizes alone: for a GGUF, and for a model whose family
//! is not known but whose names are the usual ones.

use foldhash::HashMap;

use super::family::Module;
use super::fit::{Misfit, is_comparable, reason};
use super::llama_cpp::{self, Spelled};
use super::sizes::Size;
use super::{Architecture, Family, Place};
use crate::model::{Entry, key};

/// Most families have the names of these.
const USUAL_FAMILIES: [&str; 2] = ["llama", "mixtral"];

/// Says which role a tensor has.
struct Roles {
    /// By name, with a `*` for each number.
    by_kind: HashMap<String, &'static str>,
    modules: HashMap<&'static str, &'static Module>,
}

impl Roles {
    fn of(family: Option<&'static Family>) -> Self {
        let mut roles = Self { by_kind: HashMap::default(), modules: HashMap::default() };
        let usual = USUAL_FAMILIES.iter().filter_map(|model_type| Family::named(model_type));
        for family in family.map_or_else(|| usual.collect(), |own| vec![own]) {
            for (role, module) in family.modules() {
                let prefix = if family.slots.contains_key(role) { &*family.trunk } else { "" };
                let name = module.name.replace("{layer}", "*").replace("{expert}", "*");
                roles.by_kind.insert(key::join(prefix, &name), role);
                roles.modules.insert(role, module);
            }
        }
        roles
    }

    /// The role of a weight, and whether it has all the experts of its layer.
    fn find(&self, name: &str) -> Option<(&'static str, bool)> {
        let module = name.strip_suffix(".weight")?;
        match Spelled::parse(name) {
            Some(spelled) => Some((spelled.role, spelled.is_stacked())),
            None => Some((*self.by_kind.get(&key::kind(module))?, false)),
        }
    }
}

/// The weights with an axis that is not the size that `sizes` states for it.
pub fn misfits(
    entries: &[Entry],
    sizes: &Architecture,
    family: Option<&'static Family>,
) -> Vec<Misfit> {
    let roles = Roles::of(family);
    let is_gguf = llama_cpp::is_naming_of(entries);
    let misfit = |(at, Entry { name, tensor, .. }): (usize, &Entry)| {
        if !is_comparable(tensor) {
            return None;
        }
        let (role, is_stacked) = roles.find(name)?;
        let module = roles.modules.get(role)?;
        let mut axes: Vec<&str> = module.shape.iter().map(String::as_str).collect();
        if module.is_transposed && !is_gguf {
            axes.reverse();
        }
        // The gate may be fused with it, and other families state the size of an expert apart.
        let may_differ = role.ends_with("up") || role.starts_with("expert") && family.is_none();
        // llama.cpp's converter drops an axis of size 1.
        axes.retain(|axis| *axis != "1" || !is_gguf || tensor.shape().len() > 1);
        axes.splice(..0, is_stacked.then_some("experts"));
        if axes.len() != tensor.shape().len() {
            let shape = tensor.shape();
            let reason = format!("its shape is {shape:?}, and it should have {} axes", axes.len());
            return Some(Misfit::new(at, reason));
        }
        axes.iter().zip(tensor.shape()).find_map(|(axis, &found)| {
            if may_differ && *axis == "feed_forward" {
                return None;
            }
            let size = Size::named(axis)?;
            let stated = (size.get)(sizes).filter(|&stated| stated != found)?;
            Some(Misfit::new(at, reason(tensor, size.label, stated)))
        })
    };
    entries.iter().enumerate().filter_map(misfit).collect()
}

/// A query head and a key head are of one size, whatever that is.
pub fn unequal_heads(
    entries: &[Entry],
    sizes: &Architecture,
    family: &'static Family,
) -> Option<Misfit> {
    let roles = Roles::of(Some(family));
    let first_rows = |wanted: &str| {
        entries.iter().enumerate().find_map(|(at, Entry { name, tensor, .. })| {
            let is_first =
                matches!(Place::split(name), Some((_, 0, _))) && roles.find(name)?.0 == wanted;
            let &[rows, _] = tensor.shape() else { return None };
            (is_first && is_comparable(tensor)).then_some((at, u128::from(rows)))
        })
    };
    let (at, keys) = first_rows("key")?;
    let (_, queries) = first_rows("query")?;
    let (heads, kv_heads) = sizes.heads.zip(sizes.kv_heads)?;
    let reason = format!(
        "it has {keys} rows to the queries' {queries}, but the model's heads are given as {kv_heads} to {heads}"
    );
    (keys * u128::from(heads) != queries * u128::from(kv_heads)).then(|| Misfit::new(at, reason))
}
