//! The older form of a save: `mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt`.
//!
//! The numbers are the tensor rank, the pipeline stage and the expert rank. Each of the last two is
//! there only if there are several, so `args` must say which a lone one is.

use std::collections::BTreeMap;

use foldhash::HashSet;
use indexmap::IndexMap;

use super::common;
use crate::arch::megatron::{self, EMBEDDING, HEAD, Local, MegatronSettings};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::layout::assembly::Assembly;
use crate::layout::merge::{self, Rules, Split};
use crate::layout::{File, Layout, OpenOptions, Tensors, shards};
use crate::model::{Entry, Tensor, Value, key};
use crate::source::{Listing, Location};
use crate::text::count;
use crate::transform::merge::MergeRule;
use crate::transform::replicas;

pub const WEIGHTS: &str = "model_optim_rng.pt";
pub const OPTIMIZER: &str = "distrib_optim.pt";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Coordinates {
    tensor: u64,
    stage: u64,
    expert: u64,
}

/// How many ranks there are of each kind.
struct Degrees {
    tensor: u64,
    stages: u64,
    expert: u64,
    /// How many ranks share one expert.
    expert_tensor: u64,
}

/// For each name, the copies of each of its pieces.
type PiecesByName = IndexMap<String, BTreeMap<u64, Vec<Tensor>>>;

/// The numbers in the name of a rank's folder or file.
fn numbers(name: &str) -> Option<Vec<u64>> {
    let numbers = name.split('/').next()?.strip_prefix("mp_rank_")?.split('_');
    numbers.map(|number| number.parse::<u32>().ok().map(u64::from)).collect()
}

pub fn note_if_alone(file: &File) -> Option<Note> {
    let degrees = Degrees::stated(&common::settings(std::slice::from_ref(file))?);
    let is_a_part = file.location.name() == WEIGHTS
        && degrees.tensor.max(degrees.stages).max(degrees.expert) > 1;
    is_a_part.then(|| {
        Note::warning("this holds one rank's part of the model; open the folder of the save for whole tensors")
    })
}

/// Whether `file` is a rank's, of a save whose optimizer has copies of the weights.
pub fn has_masters(file: &File) -> bool {
    file.location.name() == WEIGHTS
        && (file.root().at("optimizer.fp32_from_fp16_params").is_some()
            || file.root().at("optimizer.0.fp32_from_fp16_params").is_some()
            || file.location.parent().join(OPTIMIZER).is_file())
}

pub fn open(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let folders = listing.folders.iter().filter(|name| numbers(name).is_some());
    let names: Vec<String> = folders.map(|name| format!("{name}/{WEIGHTS}")).collect();
    let mut files = Vec::new();
    let mut unread = Vec::new();
    for opened in options.engine.map(&names, |name| Ok(options.open_in(folder, name)))? {
        match opened {
            Ok(file) => files.push(file),
            Err(error) if error.kind() == ErrorKind::MissingFile => {}
            Err(error) => unread.push(error),
        }
    }
    if files.is_empty() {
        return unread.into_iter().next().map_or(Ok(None), Err);
    }
    let rules = options.rules()?;
    let model = match unread.first() {
        Some(error) => Err(error.clone()),
        None => model(folder, &files, &rules).map(Tensors::from),
    };
    let description = format!("Megatron's rank files, {}", count(files.len(), "rank"));
    let assembly = Assembly::new(Layout::Megatron, description, files, model);
    Ok(Some(assembly.with_files_apart(None).with_unread(unread)))
}

fn model(folder: &Location, files: &[File], rules: &Rules) -> Result<Vec<Entry>> {
    require_one_iteration(files)?;
    let settings = common::settings(files).ok_or_else(|| {
        files[0].damaged("it has no args, and only those say how the ranks fit together")
    })?;
    let degrees = Degrees::stated(&settings);
    let ranks: Vec<Coordinates> =
        files.iter().map(|file| degrees.rank_of(file)).collect::<Result<_>>()?;
    degrees.require_all(&ranks, folder)?;

    let mut pieces = PiecesByName::new();
    let mut layers = 0;
    // With virtual stages, the layers go through each stage's first chunk, then each one's second.
    for chunk in chunks(&files[0])? {
        for stage in 0..degrees.stages {
            let first_layer = layers;
            for (file, rank) in files.iter().zip(&ranks).filter(|(_, rank)| rank.stage == stage) {
                let state = file.root().child(&chunk);
                let state = state.ok_or_else(|| file.damaged(format!("it has no {chunk}")))?;
                let own = gather(state, *rank, first_layer, &degrees, &settings, &mut pieces);
                layers =
                    layers.max(first_layer + own.map_err(|error| error.in_file(&file.location))?);
            }
        }
    }
    if let Some(stated) =
        settings.size("num_layers").filter(|&stated| layers > 0 && stated != layers)
    {
        let message = format!("its stages hold {layers} layers, but args.num_layers is {stated}");
        return Err(Error::damaged(message).with_help("the files may be from different saves"));
    }

    let split = |(name, pieces): (String, BTreeMap<u64, Vec<Tensor>>)| {
        let whole = if name.contains(".experts.") { degrees.expert_tensor } else { degrees.tensor };
        if pieces.len() as u64 != whole {
            return Err(
                Error::damaged("it is on some of its ranks and not on others").at_key(&name)
            );
        }
        let pieces = pieces.values().map(|copies| replicas::agreed(copies));
        let pieces = pieces.collect::<Result<Vec<_>>>().map_err(|error| error.at_key(&name))?;
        let usual = if whole == 1 {
            Some(MergeRule::First)
        } else {
            megatron::cut(&name, settings.is_gated())
        };
        Ok(Split {
            rule: rules.find(&name).or(usual),
            entry: Entry::new(name, pieces[0].clone()),
            pieces,
        })
    };
    merge::all(pieces.into_iter().map(split).collect::<Result<_>>()?)
}

/// The keys of a rank's state dicts.
fn chunks(file: &File) -> Result<Vec<String>> {
    let has = |name: &String| file.root().child(name).is_some();
    let mut names: Vec<String> =
        (0..).map(|chunk| format!("model{chunk}")).take_while(has).collect();
    names.extend(Some("model".to_owned()).filter(has));
    if names.is_empty() { Err(file.damaged("it has no model")) } else { Ok(names) }
}

/// Adds one state dict to `pieces`, and says how many layers it has.
fn gather(
    state: &Value,
    rank: Coordinates,
    first_layer: u64,
    degrees: &Degrees,
    settings: &MegatronSettings<'_>,
    pieces: &mut PiecesByName,
) -> Result<u64> {
    let experts = settings.size("num_experts").unwrap_or(0) / degrees.expert;
    let mut layers = 0;
    for stored in key::tensors(state).into_iter().filter(|it| !megatron::is_extra_state(&it.name)) {
        for Entry { name, tensor, .. } in megatron::ungrouped(stored, experts)? {
            let local = Local::of(&name);
            if local.is_in_another_list() && degrees.stages.max(degrees.expert) > 1 {
                let message = "it is not named as Megatron-Core's GPTModel has it, so its place among the ranks is not known";
                return Err(Error::unsupported(message).at_key(&name));
            } else if local.expert.is_some_and(|expert| expert >= experts) {
                let message = format!("by args, each rank has only {experts} experts");
                return Err(Error::damaged(message).at_key(&name));
            }
            layers = layers.max(local.layer.map_or(0, |layer| layer + 1));
            let name = match &*name {
                // The last stage has a copy of the embedding.
                HEAD if settings.is_tied() => EMBEDDING.to_owned(),
                _ => local.in_model(first_layer, rank.expert * experts),
            };
            let is_an_expert = name.contains(".experts.");
            let piece =
                if is_an_expert { rank.tensor % degrees.expert_tensor } else { rank.tensor };
            pieces.entry(name).or_default().entry(piece).or_default().push(tensor);
        }
    }
    Ok(layers)
}

fn require_one_iteration(files: &[File]) -> Result<()> {
    let iteration =
        |file: &File| file.root().child("iteration").map(|it| format!("iteration {it}"));
    let Some(usual) = iteration(&files[0]) else { return Ok(()) };
    match files.iter().find_map(|file| Some((file, iteration(file).filter(|own| *own != usual)?))) {
        Some((file, own)) => Err(file.mixed_steps(&own, &files[0], &usual)),
        None => Ok(()),
    }
}

impl Degrees {
    fn stated(settings: &MegatronSettings<'_>) -> Self {
        let tensor = settings.size("tensor_model_parallel_size").unwrap_or(1);
        Self {
            tensor,
            stages: settings.size("pipeline_model_parallel_size").unwrap_or(1),
            expert: settings.size("expert_model_parallel_size").unwrap_or(1),
            expert_tensor: settings.size("expert_tensor_parallel_size").unwrap_or(tensor),
        }
    }

    fn rank_of(&self, file: &File) -> Result<Coordinates> {
        let mut numbers = numbers(file.name()).unwrap_or_default().into_iter();
        let mut next =
            |is_named: bool| if is_named { numbers.next().unwrap_or(u64::MAX) } else { 0 };
        let rank = Coordinates {
            tensor: next(true),
            stage: next(self.stages > 1),
            expert: next(self.expert > 1),
        };
        let is_inside =
            rank.tensor < self.tensor && rank.stage < self.stages && rank.expert < self.expert;
        if is_inside && self.file_of(rank) == file.name() {
            return Ok(rank);
        }
        let Self { tensor, stages, expert, .. } = self;
        let message = format!(
            "by args, the save has TP {tensor}, PP {stages} and EP {expert}, so this is none of its ranks"
        );
        Err(file.damaged(message).with_help("it may be left from another save; move it away"))
    }

    fn file_of(&self, rank: Coordinates) -> String {
        let part = |degree: u64, number: u64| {
            if degree > 1 { format!("_{number:03}") } else { String::new() }
        };
        let stage = part(self.stages, rank.stage);
        let expert = part(self.expert, rank.expert);
        format!("mp_rank_{:02}{stage}{expert}/{WEIGHTS}", rank.tensor)
    }

    /// Each stage needs every piece of its experts, and every piece of the rest. Where experts are
    /// cut less finely than the rest, that takes fewer files than there are pairs of ranks.
    fn require_all(&self, ranks: &[Coordinates], folder: &Location) -> Result<()> {
        if !self.tensor.is_multiple_of(self.expert_tensor) {
            return Err(Error::unsupported(format!(
                "its experts are cut into {} pieces, which the files of {} tensor ranks cannot all hold",
                self.expert_tensor, self.tensor
            )));
        }
        let of_experts: HashSet<Coordinates> = ranks
            .iter()
            .map(|rank| Coordinates { tensor: rank.tensor % self.expert_tensor, ..*rank })
            .collect();
        let of_the_rest: HashSet<Coordinates> =
            ranks.iter().map(|rank| Coordinates { expert: 0, ..*rank }).collect();
        let absent = |held: &HashSet<Coordinates>, tensors: u64, experts: u64| {
            let all =
                (0..self.stages).flat_map(|stage| (0..experts).map(move |expert| (stage, expert)));
            let mut all = all.flat_map(|(stage, expert)| {
                (0..tensors).map(move |tensor| Coordinates { tensor, stage, expert })
            });
            all.find(|rank| !held.contains(rank))
        };
        let absent = absent(&of_experts, self.expert_tensor, self.expert)
            .or_else(|| absent(&of_the_rest, self.tensor, 1));
        let Some(rank) = absent else { return Ok(()) };
        let mut which = format!("the file of tensor rank {}", rank.tensor);
        if self.expert > 1 {
            which += &format!(" and expert rank {}", rank.expert);
        }
        if self.stages > 1 {
            which += &format!(" in pipeline stage {}", rank.stage);
        }
        Err(shards::missing(folder, &self.file_of(rank), &which))
    }
}
