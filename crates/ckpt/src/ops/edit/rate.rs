//! Setting the learning rate of a save, in every place that a resume reads it from.
//!
//! The rate is the one that a trainer is given, at which a schedule peaks. The whole schedule is
//! multiplied by one factor. So it keeps its shape, and groups keep their ratios.

use foldhash::HashSet;

use super::find::Spot;
use super::plan::Plan;
use super::request::SetRequest;
use super::set;
use crate::error::{Error, Note, Result};
use crate::layout::ShardName;
use crate::model::{Value, key};
use crate::text::some_of;
use crate::wording::{Setting, text};

/// The rates of a parameter group. The first that a group has is the one that it was given.
const OF_A_GROUP: [&str; 5] = ["max_lr", "initial_lr", "lr", "min_lr", "swa_lr"];
/// The rates in the state of the schedulers of torch, Megatron, timm and mmengine.
#[rustfmt::skip]
const OF_A_SCHEDULER: [&str; 15] = [
    "base_lrs", "_last_lr", "max_lrs", "min_lrs", "default_min_lr", "eta_min", "max_lr", "min_lr",
    "init_lr", "start_lr", "base_max_lr", "base_values", "_last_value", "lr_min", "warmup_lr_init",
];
/// What timm adds to each group's rate at each step of the warm-up. Others count steps by this name.
const WARM_UP_INCREMENTS: &str = "warmup_steps";
/// Where timm's and mmengine's schedulers say what they schedule, which may be the momentum.
const SCHEDULED_FIELDS: [&str; 2] = ["param_group_field", "param_name"];
/// What a trainer's settings call the rate. They are saved as a record, and no resume reads them.
const RECORDS: [&str; 2] = ["learning_rate", "lr"];

/// The places of a save that have to do with its rate.
#[derive(Default)]
struct Rates {
    of_groups: Vec<Spot>,
    of_schedulers: Vec<Spot>,
    records: Vec<Spot>,
    has_a_scheduler: bool,
    /// DeepSpeed's own schedulers save only how far they have come.
    is_scheduled_by_config: bool,
    is_scheduled_by_megatron: bool,
    /// torch's `LambdaLR` works each rate out anew. Most others go on from the group's own.
    is_scheduled_anew: bool,
}

impl Rates {
    fn of(plan: &Plan<'_>) -> Self {
        let mut rates = Self::default();
        let is_schedulers = |name: &str| name.contains("sched");
        plan.finder.walk(|spot, key, value| {
            let mut fields = SCHEDULED_FIELDS.iter().filter_map(|it| value.child(it)?.as_str());
            if is_schedulers(key) && fields.any(|field| field != "lr") {
                return false;
            }
            let name = key::split_leaf(key).1;
            let is_a_rate =
                OF_A_GROUP.iter().chain(&OF_A_SCHEDULER).chain(&RECORDS).any(|it| *it == name)
                    || name == WARM_UP_INCREMENTS
                        && matches!(value.nth_child(0), Some(Value::Float(_)));
            let is_a_counter = ["last_epoch", "last_batch_iteration"].contains(&name);
            rates.has_a_scheduler |= is_a_counter;
            rates.is_scheduled_anew |= name == "lr_lambdas";
            rates.is_scheduled_by_config |= name == "last_batch_iteration";
            rates.is_scheduled_by_megatron |= is_schedulers(key) && name.ends_with("decay_style");
            if is_a_rate && (value.is_array() || value.number().is_some()) {
                let spot = spot();
                let file = plan.finder.files[spot.file].name();
                if key.contains("param_groups.") && OF_A_GROUP.contains(&name) {
                    rates.of_groups.push(spot);
                } else if RECORDS.contains(&name) {
                    rates.records.push(spot);
                } else if is_schedulers(key)
                    || is_schedulers(file)
                    || ["base_lrs", "_last_lr"].contains(&name)
                {
                    rates.of_schedulers.push(spot);
                }
            }
            true
        });
        rates
    }

    /// The rate that each group was given.
    fn given(&self) -> Vec<f64> {
        let group_of =
            |spot: &Spot| (spot.file, spot.key.rsplit_once('.').map(|(group, _)| group.to_owned()));
        let rank =
            |spot: &&Spot| OF_A_GROUP.iter().position(|name| *name == key::split_leaf(&spot.key).1);
        let groups = self.of_groups.chunk_by(|a, b| group_of(a) == group_of(b));
        groups.filter_map(|group| group.iter().min_by_key(rank)?.value.number()).collect()
    }

    fn in_schedulers(&self, name: &'static str) -> impl Iterator<Item = &Spot> {
        self.of_schedulers.iter().filter(move |spot| key::split_leaf(&spot.key).1 == name)
    }

    /// Where a scheduler says that it peaks. A cyclic schedule starts at its lowest rate.
    fn peaks(&self) -> impl Iterator<Item = f64> {
        let stated = self.in_schedulers("max_lrs").chain(self.in_schedulers("max_lr"));
        stated.filter_map(|spot| spot.value.one_or_more().first()?.number())
    }

    /// The rate that the only optimizer's only scheduler last gave the group whose `lr` is at
    /// `spot`, if it would overrule one that was set by hand.
    fn scheduled(&self, spot: &Spot) -> Option<f64> {
        let (optimizer, group) = spot.key.strip_suffix(".lr")?.rsplit_once('.')?;
        let mut lists = self.in_schedulers("_last_lr");
        let last = lists.next()?;
        let decides = self.is_scheduled_anew
            && lists.all(|other| other.key == last.key)
            && self.of_groups.iter().all(|other| other.key.starts_with(optimizer));
        if decides { last.value.nth_child(group.parse().ok()?)?.number() } else { None }
    }
}

pub fn assign(plan: &mut Plan<'_>, new: f64) -> Result<()> {
    if !(new > 0.0 && new.is_finite()) {
        return Err(Error::invalid(text!("{} is a number above 0", Setting::LearningRate)));
    }
    let rates = Rates::of(plan);
    if rates.is_scheduled_by_config {
        let message = "its schedule is DeepSpeed's own, which takes the rate from the config at each resume, and not from the save";
        let help =
            "set it in the DeepSpeed config: under optimizer.params, and under scheduler.params";
        return Err(Error::unsupported(message).with_help(help));
    }
    require_the_whole_save(plan)?;
    let given = rates.given();
    let Some(old) = rates.peaks().chain(given.clone()).find(|rate| *rate > 0.0 && rate.is_finite())
    else {
        let error = Error::invalid(match given.is_empty() {
            true => "none of its files has an optimizer with a learning rate",
            false => "its learning rate is 0, so there is no schedule to scale",
        });
        return Err(error.with_help("`ckpt get PATH '*lr*'` shows what there is to set by name"));
    };
    // The ratio comes first, so that the old rate becomes exactly the new one.
    let scaled = |rate: f64| new * (rate / old);
    let records = rates.records.iter().filter(|spot| spot.value.number() == Some(old));
    let is_overruled =
        |spot: &&Spot| rates.scheduled(spot).is_some_and(|rate| Some(rate) != spot.value.number());
    if let Some(Spot { key, value, .. }) = rates.of_groups.iter().find(is_overruled) {
        plan.notes.push(Note::warning(format!(
            "{key} was {value}, which its scheduler did not set, and now follows the scheduler"
        )));
    }
    for spot in rates.of_groups.iter().chain(&rates.of_schedulers).chain(records) {
        for spot in numbers_at(spot) {
            let rate = rates.scheduled(&spot).or(spot.value.number());
            let Some(rate) = rate.filter(|rate| *rate != 0.0) else { continue };
            let request = SetRequest::for_number(scaled(rate), &spot);
            set::set_stored(plan, &spot, &request).map_err(|error| error.at_key(&spot.key))?;
        }
    }

    let mut seen = HashSet::default();
    let distinct: Vec<f64> = given.into_iter().filter(|rate| seen.insert(rate.to_bits())).collect();
    if distinct.len() > 1 {
        let rates = some_of(distinct.iter().map(|rate| format!("{:.3e}", scaled(*rate))), 5);
        plan.notes.push(Note::new(format!("the groups keep their ratios, at {rates}")));
    }
    if rates.of_schedulers.is_empty() {
        let doubt = "so a script that works out the rate at each step will set it again";
        let unsearched = some_of(plan.finder.checkpoint.other_pickles()?, 3);
        plan.notes.push(match rates.has_a_scheduler {
            true => Note::warning(format!("its scheduler keeps no rate that is known, {doubt}")),
            false if !unsearched.is_empty() => Note::warning(format!(
                "a scheduler in {unsearched} would not be changed, and would set the rate again"
            )),
            false => Note::new(format!("it has no scheduler, {doubt}")),
        });
    }
    if rates.is_scheduled_by_megatron {
        plan.notes.push(Note::warning(
            "Megatron holds its scheduler against its arguments, so resume with the same rates there",
        ));
    }
    Ok(())
}

/// An optimizer's file that was named by itself would be put out of step with its scheduler's.
fn require_the_whole_save(plan: &Plan<'_>) -> Result<()> {
    let location = &plan.finder.checkpoint.location;
    let name = location.name();
    if !ShardName::parse(&name).is_training_state() {
        return Ok(());
    }
    let pair = ["optimizer", "scheduler"];
    let others = [name.replace(pair[0], pair[1]), name.replace(pair[1], pair[0])];
    match others.iter().find(|other| **other != name && location.parent().join(other).is_file()) {
        Some(other) => Err(Error::invalid(format!("{other} beside it has the rate too"))
            .with_help("name their folder, so that both change")),
        None => Ok(()),
    }
}

/// The spot itself, or each item of its list.
fn numbers_at(spot: &Spot) -> Vec<Spot> {
    let Some(items) = spot.value.as_list() else { return vec![spot.clone()] };
    let item = |(at, value): (usize, &Value)| Spot {
        file: spot.file,
        path: [&spot.path[..], &[at]].concat(),
        key: format!("{}.{at}", spot.key),
        value: value.clone(),
    };
    items.iter().enumerate().map(item).collect()
}

/// A warning if a rate was set by its key, and a resume will not go by it.
pub fn if_unread(plan: &Plan<'_>) -> Option<Note> {
    let is_a_rate = |spot: &&Spot| RECORDS.contains(&key::split_leaf(&spot.key).1);
    let set = plan.assigned.values().map(|(spot, _)| spot).find(is_a_rate)?;
    let rates = Rates::of(plan);
    let is_set = |spot: &Spot| {
        plan.is_assigned(spot) || numbers_at(spot).iter().any(|it| plan.is_assigned(it))
    };
    let is_alone =
        plan.finder.files.len() == 1 && plan.finder.files[0].name() == "training_args.bin";
    let fault = if !rates.of_groups.iter().any(is_set) {
        (is_alone || !rates.of_groups.is_empty())
            .then_some("is only a record, which no resume reads")?
    } else if rates.is_scheduled_by_config {
        let key = &set.key;
        return Some(Note::warning(format!(
            "{key} will be set again from the DeepSpeed config, whose scheduler the run uses"
        )));
    } else if !rates.of_schedulers.is_empty() && !rates.of_schedulers.iter().any(is_set) {
        "may last for only one step, since the scheduler's base_lrs did not follow"
    } else {
        return None;
    };
    Some(Note::warning(text!(
        "{} {fault}; {} on the whole save sets the rate everywhere",
        &set.key,
        Setting::LearningRate
    )))
}
