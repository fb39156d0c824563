//! The model files of one model-parallel rank, and the state dict that they make with the masters.

use ckpt_numeric::DType;
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use super::agreement::rounds_to;
use super::names::FileKind;
use super::{RankFiles, module};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::layout::{File, Tensors};
use crate::model::{Entry, Role, Tensor, Value, key};
use crate::text::{count, some_of};
use crate::transform::elementwise;
use crate::wording::{Setting, text};

/// The parameters of one flat group, in the order that they lie in it.
pub type Group = Vec<(String, Vec<u64>)>;

/// The master weights by name.
pub type Masters = IndexMap<String, Tensor>;

pub struct ModelState<'a> {
    pub file: &'a File,
    /// In stage 3, the model file of every rank, or why there is not one for each.
    each_rank: Option<Result<Vec<&'a File>>>,
    /// The model's own state dict, in the dtype that it was trained in.
    pub module: Vec<Entry>,
}

impl<'a> ModelState<'a> {
    pub fn of(files: &'a RankFiles<'_>, rank: u64) -> Result<Self> {
        let found = files.picked(|kind| {
            if let FileKind::Model { mp, dp } = kind { (mp == rank).then_some(dp) } else { None }
        })?;
        let is_partitioned = files.names.has_model_file_for_each_rank();
        let Some(&(None | Some(0), file)) = found.first() else {
            let kind = FileKind::Model { mp: rank, dp: is_partitioned.then_some(0) };
            return Err(files
                .names
                .missing(kind, "the model file, which has the parameters' names and shapes,"));
        };
        let module =
            file.root().child("module").ok_or_else(|| file.damaged("it has no `module`"))?;
        let mut state = Self { file, each_rank: None, module: file.claim(key::tensors(module)) };
        if ["ds_autoep_layers", "autoep_layers"]
            .iter()
            .any(|key| file.root().child(key).is_some_and(Value::is_container))
        {
            let error =
                Error::unsupported("AutoEP's experts cannot be put together by this version");
            return Err(error
                .in_file(&file.location)
                .with_help("each of the files opens by itself"));
        }
        if is_partitioned {
            let (ranks, each): (Vec<u64>, Vec<&File>) =
                found.iter().filter_map(|&(dp, file)| Some((dp?, file))).unzip();
            let world_size = state.counter("dp_world_size").unwrap_or(0).max(ranks.len() as u64);
            let complete = files
                .names
                .require_ranks(&ranks, world_size, |dp| FileKind::Model { mp: rank, dp: Some(dp) });
            state.each_rank = Some(complete.map(|()| each));
        }
        state.module.extend(module::layers(files, rank)?);
        state.module.extend(module::experts(files, rank, file)?);
        Ok(state)
    }

    pub fn counter(&self, name: &str) -> Option<u64> {
        self.file.root().child(name)?.counter()
    }

    /// Whether ZeRO was on, which is when `param_shapes` is filled in.
    pub fn is_zero(&self) -> bool {
        self.file.root().child("param_shapes").is_some_and(Value::is_container)
    }

    /// Whether this is stage 3, where `module` has only placeholders for the parameters.
    pub fn is_partitioned(&self) -> bool {
        self.each_rank.is_some()
    }

    pub fn stated_stage(&self) -> Option<u64> {
        self.file.root().at("ds_config.zero_optimization.stage").and_then(Value::as_u64)
    }

    /// `param_shapes` has the true order. `param_slice_mappings` does not, after a round robin.
    pub fn groups(&self) -> Result<Vec<Group>> {
        let groups =
            self.file.root().child("param_shapes").and_then(|shapes| match shapes.as_list() {
                Some(groups) => groups.iter().map(group).collect(),
                // Early releases have one dict for all.
                None => group(shapes).filter(|group| !group.is_empty()).map(|group| vec![group]),
            });
        groups.ok_or_else(|| {
            let error = Error::unsupported(
                "it has no `param_shapes`, so the flat fp32 weights cannot be cut apart",
            );
            error
                .in_file(&self.file.location)
                .with_help(text!("{} takes the 16-bit ones", Setting::Weights.to("half")))
        })
    }

    fn buffers(&self) -> HashSet<&str> {
        module::buffer_names(self.file).iter().filter_map(Value::as_str).collect()
    }

    /// The state dict as the model itself had it.
    pub fn half(&self) -> Result<Tensors> {
        if self.is_partitioned() {
            let error = Error::new(
                ErrorKind::NoData,
                "ZeRO stage 3 saves no 16-bit weights, only the fp32 masters",
            );
            return Err(error.with_help(text!(
                "leave out {}, and cast with {}",
                Setting::Weights.to("half"),
                Setting::DType
            )));
        }
        let buffers = self.buffers();
        let with_role = |entry: &Entry| Entry {
            role: buffers.contains(&*entry.name).then_some(Role::Buffer),
            ..entry.clone()
        };
        Ok(self.module.iter().map(with_role).collect::<Vec<_>>().into())
    }

    /// The whole state dict, in the order of DeepSpeed's own exporter: the buffers, what was
    /// frozen, `masters`, and the names that are tied to those.
    pub fn with_masters(&self, masters: Masters) -> Result<Tensors> {
        let buffers = self.buffers();
        let ties = self.ties(&masters);
        let mut entries = IndexMap::<&str, Entry>::new();
        let mut frozen = Vec::new();
        for half in self
            .module
            .iter()
            .filter(|half| !masters.contains_key(&half.name) && !ties.contains_key(&*half.name))
        {
            if buffers.contains(&*half.name) {
                entries.insert(
                    &half.name,
                    Entry { tensor: widened(&half.tensor)?, ..half.clone() }
                        .with_role(Role::Buffer),
                );
            } else {
                frozen.push((
                    &*half.name,
                    self.frozen(half)
                        .map_err(|error| error.at_key(&half.name))?
                        .with_role(Role::Frozen),
                ));
            }
        }
        let unsaved: Vec<_> = frozen
            .extract_if(.., |(_, entry)| !entry.tensor.has_shape())
            .map(|(name, _)| name)
            .collect();
        let left_out = Note::warning(format!(
            "left out {}, of which only a placeholder was saved",
            some_of(&unsaved, 3)
        ));
        let notes = frozen_note(&frozen)
            .into_iter()
            .chain((!unsaved.is_empty()).then_some(left_out))
            .collect();
        entries.extend(frozen);
        entries.extend(masters.iter().map(|(name, master)| {
            (&**name, Entry::new(name, master.clone()).with_role(Role::Trainable))
        }));
        for (alias, owner) in ties.into_iter().filter(|(_, owner)| !unsaved.contains(owner)) {
            let owner = entries.get(owner).ok_or_else(|| {
                self.file
                    .damaged(format!("it is tied to {owner}, which was not saved"))
                    .at_key(alias)
            })?;
            entries.insert(alias, owner.renamed(alias));
        }
        Ok(Tensors { entries: entries.into_values().collect(), notes })
    }

    /// From each second name of a parameter to its first.
    fn ties<'s>(&'s self, masters: &'s Masters) -> IndexMap<&'s str, &'s str> {
        let declared =
            self.file.root().child("shared_params").map(Value::entries).unwrap_or_default();
        let declared =
            declared.iter().filter_map(|(alias, owner)| Some((alias.as_str()?, owner.as_str()?)));
        // `shared_params` can be empty though weights are tied, but then they share a storage.
        let owners = self.module.iter().filter(|half| masters.contains_key(&half.name));
        let owners: HashMap<usize, &str> =
            owners.map(|half| (half.tensor.identity(), &*half.name)).collect();
        // A pipeline trains a tied layer as `tied_modules.KEY`, and saves it under its number.
        let shared_layers: Vec<_> =
            masters.iter().filter(|(name, _)| name.starts_with("tied_modules.")).collect();
        let shared_layer = |half: &Entry| {
            let inner = half.name.split_once('.')?.1;
            let is_it = |(name, master): &&(&String, &Tensor)| {
                name.ends_with(inner) && rounds_to(master, &half.tensor) == Some(true)
            };
            shared_layers.iter().find(is_it).map(|(name, _)| name.as_str())
        };
        let others = self.module.iter().filter(|half| !masters.contains_key(&half.name));
        let found = others.filter_map(|half| {
            Some((
                &*half.name,
                owners.get(&half.tensor.identity()).copied().or_else(|| shared_layer(half))?,
            ))
        });
        let is_known = |name: &str| {
            masters.contains_key(name) || self.module.iter().any(|half| half.name == name)
        };
        declared
            .filter(|(alias, owner)| !masters.contains_key(*alias) && is_known(owner))
            .chain(found)
            .collect()
    }

    /// In stage 3, each rank's model file has a padded piece of a frozen parameter.
    fn frozen(&self, half: &Entry) -> Result<Entry> {
        let each_rank = match &self.each_rank {
            Some(each_rank) if half.tensor.element_count() == 0 => each_rank,
            _ => return Ok(half.clone()),
        };
        let field = |file: &'a File, name: &str| {
            file.root().child(name).map(Value::entries).unwrap_or_default()
        };
        let is_it = |(name, _): &&(Value, Value)| name.as_key() == half.name;
        // It is at the same position on every rank, which spares a search in each.
        let position =
            field(self.file, "frozen_param_fragments").iter().position(|entry| is_it(&entry));
        let of = |file: &'a File, name: &str| {
            let entries = field(file, name);
            Some(&entries.get(position?).filter(is_it).or_else(|| entries.iter().find(is_it))?.1)
        };
        let Some(shape) = of(self.file, "frozen_param_shapes").and_then(Value::as_sizes) else {
            let reason = Error::new(
                ErrorKind::NoData,
                "only a placeholder was saved, as with exclude_frozen_parameters",
            );
            return Ok(Entry::new(
                &half.name,
                Tensor::undescribed(reason.in_file(&self.file.location)),
            ));
        };
        let piece = |file: &&'a File| {
            of(file, "frozen_param_fragments")
                .and_then(Value::as_tensor)
                .cloned()
                .ok_or_else(|| file.damaged("its piece is missing"))
        };
        let pieces = each_rank
            .as_ref()
            .map_err(Error::clone)?
            .iter()
            .map(piece)
            .collect::<Result<Vec<_>>>()?;
        Ok(Entry::new(&half.name, Tensor::chain(&pieces)?.cut(0, &shape)?))
    }

    /// Fails unless stage 3's model files are all there.
    pub fn require_each_rank(&self) -> Result<()> {
        self.each_rank
            .as_ref()
            .and_then(|each| each.as_ref().err())
            .map_or(Ok(()), |error| Err(error.clone()))
    }

    pub fn half_of(&self, name: &str) -> Option<&Tensor> {
        self.module.iter().find(|entry| entry.name == name).map(|entry| &entry.tensor)
    }

    /// Without ZeRO, an optimizer that is not fused keeps a master for each parameter, and no names.
    pub fn unflattened_masters(&self) -> Option<Masters> {
        let mut masters = Masters::new();
        for master in key::tensors(self.file.root().at("optimizer.fp32_groups")?) {
            let is_it = |half: &&Entry| {
                half.tensor.shape() == master.tensor.shape()
                    && !masters.contains_key(&half.name)
                    && rounds_to(&master.tensor, &half.tensor) != Some(false)
            };
            masters.insert(self.module.iter().find(is_it)?.name.clone(), master.tensor);
        }
        Some(masters)
    }
}

fn group(shapes: &Value) -> Option<Group> {
    shapes
        .entries()
        .iter()
        .map(|(name, shape)| Some((name.as_key().into_owned(), shape.as_sizes()?)))
        .collect()
}

/// DeepSpeed's own exporter makes float buffers F32, like the masters.
fn widened(buffer: &Tensor) -> Result<Tensor> {
    match buffer.dtype() {
        DType::F16 | DType::BF16 => elementwise::cast(buffer, DType::F32),
        _ => Ok(buffer.clone()),
    }
}

fn frozen_note(frozen: &[(&str, Entry)]) -> Option<Note> {
    let (dtype, names) =
        (frozen.first()?.1.tensor.dtype(), some_of(frozen.iter().map(|(name, _)| name), 3));
    Some(Note::new(format!(
        "{} with no fp32 master, stored as {dtype}: {names}",
        count(frozen.len(), "frozen tensor")
    )))
}
