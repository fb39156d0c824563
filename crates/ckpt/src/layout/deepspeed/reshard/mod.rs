//! A ZeRO save for another number of ranks.
//!
//! Each new file is an old one with some values edited, so whatever else DeepSpeed or the training
//! script has put in it carries over. The flat groups are cut into parameters, and laid out again
//! as DeepSpeed will lay them out when it starts on that many ranks.

mod each_parameter;
mod whole_groups;

use foldhash::HashMap;

use super::model::ModelState;
use super::names::Names;
use super::partitions::{Partitions, as_moment};
use super::ranks::{INNER_OPTIMIZER, MASTERS, Rank};
use super::{RankFiles, agreement, universal};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::format::{self, Revision};
use crate::layout::{Checkpoint, File, Layout, OpenOptions};
use crate::model::edit::{Edit, Typing};
use crate::model::{Tensor, Value, key};
use crate::source::{Location, Overlay, Span};
use crate::text::around_number;

const FIELDS: &str = "optimizer_state_dict";

/// Takes the name of a new file, the old file that it is a revision of, and that revision.
type Emit<'a> = &'a mut dyn FnMut(String, &File, Revision) -> Result<()>;

pub struct Resharding {
    names: Names,
    world_size: u64,
}

impl Resharding {
    pub fn new(checkpoint: &Checkpoint, world_size: u64) -> Result<Self> {
        let first = match checkpoint.layout() {
            Layout::DeepSpeed => checkpoint.files().first(),
            _ => None,
        };
        let first = first.ok_or_else(|| {
            Error::invalid("this is not the folder of a DeepSpeed run").with_help(match checkpoint
                .layout()
            {
                Layout::Dcp => {
                    "torch.distributed.checkpoint loads this on any number of ranks as it is"
                }
                _ => "reshard takes a ZeRO run's folder, or one of its saves",
            })
        })?;
        let folder = first.location.parent();
        let listing = folder.list()?;
        let names = Names::of(&folder, &listing)?;
        if names.has_experts() {
            return Err(Error::unsupported("a run with expert parallelism cannot be resharded"));
        }
        let is_universal = listing.has_folder(universal::FOLDER);
        if is_universal || checkpoint.distribution().zero_stage == Some(0) {
            let kind = if is_universal { "a universal save" } else { "a save without ZeRO" };
            let error = Error::invalid(format!("{kind} is not cut over ranks"));
            return Err(error.with_help("DeepSpeed resumes it on any number of ranks as it is"));
        }
        Ok(Self { names, world_size })
    }

    /// The save's own folder.
    pub fn folder(&self) -> &Location {
        &self.names.folder
    }

    /// Works out the new files one at a time, since there can be thousands.
    pub fn run(&self, engine: &Engine, emit: Emit<'_>) -> Result<Vec<Note>> {
        let files = RankFiles::open(
            &self.names,
            &OpenOptions { engine: engine.clone(), ..OpenOptions::default() },
        )?;
        agreement::require_one_model_step(&files)?;
        let mut notes = Vec::new();
        for mp in 0..self.names.model_parallel_ranks() {
            let model = ModelState::of(&files, mp)?;
            agreement::require_one_optimizer_step(&files, model.counter("global_steps"))?;
            let partitions = Partitions::of(&files, mp, &model)?;
            let doubt =
                agreement::check_weights(&partitions, &partitions.masters()?, &model, false)?;
            let job = ShardState::new(&model, &partitions, self.world_size)?;
            let more = match partitions.stage {
                3 => each_parameter::reshard(&job, &files, mp, emit)?,
                _ => whole_groups::reshard(&job, emit)?,
            };
            if mp == 0 {
                notes.extend(doubt.into_iter().chain(more).chain(job.batch_note()));
            }
        }
        Ok(notes)
    }
}

/// The state of one model-parallel rank, by parameter.
struct ShardState<'a> {
    model: &'a ModelState<'a>,
    partitions: &'a Partitions<'a>,
    /// The first rank's, which every new rank's is made from.
    template: Rank<'a>,
    old_size: u64,
    world_size: u64,
    masters: HashMap<String, Tensor>,
    /// By parameter and field.
    moments: HashMap<(String, String), Tensor>,
}

impl<'a> ShardState<'a> {
    fn new(
        model: &'a ModelState<'a>,
        partitions: &'a Partitions<'a>,
        world_size: u64,
    ) -> Result<Self> {
        let ranks = &partitions
            .flats
            .first()
            .ok_or_else(|| model.file.damaged("it has no parameters"))?
            .ranks;
        let old_size = ranks.len() as u64;
        if model.counter("dp_world_size").is_some_and(|stated| stated != old_size) {
            return Err(Error::unsupported(
                "its state is cut over only some of the ranks, as MiCS does it",
            ));
        }
        let mut moments = HashMap::default();
        for flat in &partitions.flats {
            for (field, value) in ranks[0].state(flat.index).map(Value::entries).unwrap_or_default()
            {
                let (field, Some(moment)) = (field.as_key(), as_moment(value)) else { continue };
                if !partitions.is_flat_like_the_weights(flat, moment)? {
                    let message = format!(
                        "the optimizer's {field} is not laid out as the weights are, so it cannot be cut anew"
                    );
                    return Err(Error::unsupported(message).in_file(&ranks[0].file.location));
                }
                let cut = partitions.cut(flat, |rank| rank.moment(flat.index, &field))?;
                moments.extend(
                    cut.into_iter().map(|(name, tensor)| ((name, field.to_string()), tensor)),
                );
            }
        }
        let masters = partitions.masters()?.into_iter().collect();
        Ok(Self { model, partitions, template: ranks[0], old_size, world_size, masters, moments })
    }

    /// A ZeRO setting. Not every save has its config.
    fn setting(&self, name: &str) -> Option<&Value> {
        self.model.file.root().at("ds_config.zero_optimization")?.child(name)
    }

    fn has_config(&self) -> bool {
        self.model.file.root().child("ds_config").is_some_and(Value::is_container)
    }

    /// A parameter's masters, or its part of a field of the optimizer's state.
    fn values(&self, name: &str, field: Option<&str>) -> Result<&Tensor> {
        let found = field.map_or_else(
            || self.masters.get(name),
            |field| self.moments.get(&(name.to_owned(), field.to_owned())),
        );
        found.ok_or_else(|| {
            self.template
                .file
                .damaged(format!("it has no {} for {name}", field.unwrap_or("masters")))
        })
    }

    /// The optimizer's state for a new group: that of the old `group`, with each moment from `cut`.
    fn state(&self, group: usize, cut: impl Fn(&str) -> Result<Tensor>) -> Result<Option<Value>> {
        let field = |(name, value): &(Value, Value)| match as_moment(value) {
            Some(_) => Ok((name.clone(), Value::Tensor(cut(&name.as_key())?))),
            None => Ok((name.clone(), value.clone())),
        };
        let state = self
            .template
            .state(group)
            .map(|state| state.entries().iter().map(field).collect::<Result<Vec<_>>>());
        Ok(state.transpose()?.map(Value::map))
    }

    /// The key of the inner optimizer in the template.
    fn inner_key(&self) -> String {
        self.field_key(&INNER_OPTIMIZER)
    }

    fn field_key(&self, names: &[&str]) -> String {
        key::join(
            FIELDS,
            names
                .iter()
                .find(|name| self.template.fields.child(name).is_some())
                .unwrap_or(&names[0]),
        )
    }

    /// Emits the optimizer file of `rank`, with the masters and the state of each group.
    fn emit_optimizer(
        &self,
        rank: u64,
        groups: Vec<(Tensor, Option<Value>)>,
        mut values: Vec<(String, Value)>,
        emit: Emit<'_>,
    ) -> Result<()> {
        let (masters, states): (Vec<_>, Vec<_>) =
            groups.into_iter().map(|(master, state)| (Value::Tensor(master), state)).unzip();
        let states =
            (0..).map(Value::Int).zip(states).filter_map(|(number, state)| Some((number, state?)));
        let size = Value::integer(self.world_size.into());
        let counts = self.template.fields.child("partition_count").and_then(Value::as_list);
        values.extend([
            (self.field_key(&MASTERS), Value::List(masters.into())),
            (
                key::join(FIELDS, "partition_count"),
                counts.map_or(size.clone(), |counts| Value::List(vec![size; counts.len()].into())),
            ),
            match self.is_elastic() {
                true => (self.inner_key(), Value::List(states.map(|(_, state)| state).collect())),
                false => (key::join(&self.inner_key(), "state"), Value::map(states)),
            },
        ]);
        emit(
            renumbered(self.template.file, rank),
            self.template.file,
            revised(self.template.file, values)?,
        )
    }

    /// An elastic checkpoint has a plain list of the groups' states, without their padding.
    fn is_elastic(&self) -> bool {
        self.template
            .file
            .root()
            .at(&self.inner_key())
            .is_some_and(|inner| inner.as_list().is_some())
    }

    /// The values that change in every model file. `groups` are the names in the new flat groups.
    fn model_values(&self, groups: &[Vec<&str>]) -> Result<Vec<(String, Value)>> {
        let mut values = vec![("dp_world_size".to_owned(), Value::integer(self.world_size.into()))];
        let old = self
            .partitions
            .flats
            .iter()
            .map(|flat| flat.parameters.iter().map(|(name, _)| &**name).collect::<Vec<_>>());
        if !old.eq(groups.iter().cloned()) {
            let shape = |name: &&str| {
                let sizes = self
                    .values(name, None)?
                    .shape()
                    .iter()
                    .map(|&size| Value::integer(size.into()));
                Ok((
                    Value::text(name),
                    Value::object("torch.Size", (0..).map(Value::Int).zip(sizes)),
                ))
            };
            let shapes = |names: &Vec<&str>| {
                Ok(ordered_dict(names.iter().map(shape).collect::<Result<Vec<_>>>()?))
            };
            values.push((
                "param_shapes".to_owned(),
                Value::List(groups.iter().map(shapes).collect::<Result<_>>()?),
            ));
        }
        Ok(values)
    }

    fn batch_note(&self) -> Option<Note> {
        (self.old_size != self.world_size).then(|| {
            Note::new(format!(
                "with a data-parallel size of {} and not {}, the batch changes size unless the micro-batch or the accumulation steps make up for it",
                self.world_size, self.old_size
            ))
        })
    }
}

fn ordered_dict(entries: impl IntoIterator<Item = (Value, Value)>) -> Value {
    Value::object("collections.OrderedDict", entries)
}

/// `file` with new values under those of the keys that it has.
fn revised(file: &File, values: Vec<(String, Value)>) -> Result<Revision> {
    let put = |(key, value): (String, Value)| {
        Some(Edit::put(key::locate(file.root(), &key)?, value, Typing::Usual))
    };
    let edits: Vec<Edit> = values.into_iter().filter_map(put).collect();
    format::revise(Overlay::new(file.require_bytes()?.clone()), file.root(), &edits, false)
}

/// The name that `file` has on another data-parallel rank.
fn renumbered(file: &File, rank: u64) -> String {
    let (before, after) = around_number(file.name(), usize::from(file.name().starts_with("bf16_")));
    format!("{before}{rank}{after}")
}

/// `parts` end to end, each followed by so many zeros.
fn padded(parts: impl IntoIterator<Item = (Tensor, u64)>) -> Result<Tensor> {
    let mut all = Vec::new();
    for (part, padding) in parts {
        let zeros = Span::zeros(Tensor::size_of(part.dtype(), &[padding])?);
        all.extend([Tensor::flat(part.dtype(), &zeros)?, part].into_iter().rev());
    }
    Tensor::chain(&all)
}
