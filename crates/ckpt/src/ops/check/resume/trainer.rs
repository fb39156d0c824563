//! A `checkpoint-N` of transformers' `Trainer`.
//!
//! This follows `_load_from_checkpoint`, `_load_optimizer_and_scheduler`, `_init_training_state`
//! and `_load_rng_state` in `trainer.py` of transformers 5.27.

use foldhash::HashSet;

use super::agreement::most_skipped;
use super::{Assessment, Metric, SaveFiles, Scores, first_gap, own_loop};
use crate::arch::names::Wrappers;
use crate::error::{Error, Severity};
use crate::layout::{Checkpoint, File, TRAINER_STATE, View, is_looked_for, step_number};
use crate::model::Value;
use crate::ops::check::FindingKind;
use crate::ops::check::loading::read_object;
use crate::ops::summary::Training;
use crate::text::some_of;

const ARGUMENTS: &str = "training_args.bin";
const SCHEDULER: &str = "scheduler.pt";
const OPTIMIZER: &str = "optimizer.pt";
/// Under FSDP, the optimizer is this file, or a distributed checkpoint in this folder.
const GATHERED_OPTIMIZER: &str = "optimizer.bin";
const SHARDED_OPTIMIZER: &str = "optimizer_0";
/// The start of the name of the file or the folder in which FSDP keeps its copy of the weights.
const FSDP_WEIGHTS: &str = "pytorch_model_fsdp";
/// The fields of `TrainerState`, which takes no others.
#[rustfmt::skip]
const STATE_KEYS: &[&str] = &[
    "epoch", "global_step", "max_steps", "logging_steps", "eval_steps", "save_steps", "train_batch_size",
    "num_train_epochs", "num_input_tokens_seen", "total_flos", "log_history", "best_metric", "best_global_step",
    "best_model_checkpoint", "is_local_process_zero", "is_world_process_zero", "is_hyper_param_search", "trial_name",
    "trial_params", "stateful_callbacks",
];

pub fn read(save: &SaveFiles<'_>) -> Option<Assessment> {
    let is_random_state = |name: &&String| name.starts_with("rng_state");
    let random_states: Vec<&String> = save.listing.files.iter().filter(is_random_state).collect();
    let is_named_so = save.location.name().starts_with("checkpoint-");
    let has_own_files = save.has(ARGUMENTS) || save.has(SCHEDULER) || !random_states.is_empty();
    if !(save.has(TRAINER_STATE) || is_named_so && has_own_files) {
        return None;
    }
    let engine = save.checkpoint.filter(|checkpoint| checkpoint.distribution().tag.is_some());
    let has_optimizer = engine.is_some()
        || save.has(OPTIMIZER)
        || save.has(GATHERED_OPTIMIZER)
        || save.listing.has_folder(SHARDED_OPTIMIZER);

    let mut reading = Assessment::by(super::TRAINER);
    reading.is_bare = !has_optimizer && !save.has(SCHEDULER) && random_states.is_empty();
    read_state(save, &mut reading);
    if reading.is_bare {
        return Some(reading);
    }
    reading.needed.push(save.location.join("config.json"));
    reading.needed.extend(random_states.iter().map(|name| save.location.join(name)));
    if let Some(file) = random_states.first().and_then(|name| reading.open(save, name))
        && let Some(key) =
            ["python", "numpy", "cpu"].iter().find(|key| file.root().child(key).is_none())
    {
        let error =
            Error::damaged(format!("it is not the random generators' state: it has no {key}"));
        reading.misfit(Severity::Warning, error.in_file(&file.location));
    }
    let gap = first_gap(&save.listing.files, "rng_state_", ".pth");
    if let Some(rank) = gap {
        reading.lacks_random_state(save, &format!("rng_state_{rank}.pth"));
    } else if random_states.is_empty() {
        reading.lacks_random_state(save, "rng_state.pth");
    }
    match engine {
        Some(checkpoint) => read_engine(save, checkpoint, &mut reading),
        None if has_optimizer => {
            require_usual_file(save, &mut reading);
            require_fsdp_weights(save, &mut reading);
            read_optimizer(save, &mut reading);
            read_names(save, &mut reading);
        }
        None => reading.lacks(save, OPTIMIZER, "Trainer would start the optimizer afresh"),
    }
    reading.step = reading.step.or_else(|| step_number(&save.location.name()));
    Some(reading)
}

/// Trainer writes this file last.
fn read_state(save: &SaveFiles<'_>, reading: &mut Assessment) {
    if !save.has(TRAINER_STATE) {
        reading.is_bare = false;
        return reading.lacks(save, TRAINER_STATE, "Trainer would start again from step 0");
    }
    let file = save.location.join(TRAINER_STATE);
    let state = match read_object(&file) {
        Ok(state) => state,
        Err(error) => {
            let severity = if reading.is_bare { Severity::Warning } else { Severity::Error };
            let error = error.with_help("the save may be unfinished; resume from an earlier one");
            return reading.obstacles.push((severity, FindingKind::Damaged, error));
        }
    };
    let keys = state.entries().iter().map(|(key, _)| key.as_key());
    let unknown = Vec::from_iter(keys.filter(|key| !STATE_KEYS.contains(&&**key)));
    if !unknown.is_empty() && !reading.is_bare {
        let unknown = some_of(unknown, 3);
        let error =
            Error::invalid(format!("Trainer fails on a key that it does not know: {unknown}"));
        let help = "resume with the release or the subclass that saved it, or delete the key";
        reading.caveats.push((Severity::Warning, error.in_file(&file).with_help(help)));
        reading.condition = Some(format!("its Trainer knows {unknown}"));
    }
    reading.step = state.child("global_step").and_then(Value::as_u64);
    let Some(step) = reading.step else {
        let error = Error::invalid("it has no whole number as its global_step");
        return reading.misfit(Severity::Warning, error.in_file(&file));
    };
    // No resume reads the arguments.
    let arguments = save.has(ARGUMENTS).then(|| save.open(ARGUMENTS).ok());
    reading.progress = progress(&state, step, arguments.flatten().as_ref().map(File::root));
}

/// Under FSDP, and for several adapters, the weights go by other names.
fn require_usual_file(save: &SaveFiles<'_>, reading: &mut Assessment) {
    let is_plain =
        save.checkpoint.is_some() && save.has(OPTIMIZER) && save.listing.folders.is_empty();
    if is_plain && !save.listing.files.iter().any(|name| is_looked_for(name)) {
        reading.lacks(
            save,
            "model.safetensors or pytorch_model.bin",
            "Trainer would find no weights",
        );
    }
}

/// Only FSDP reads an optimizer of another name, and then it does not read a model's usual file.
fn require_fsdp_weights(save: &SaveFiles<'_>, reading: &mut Assessment) {
    let has_own = save.has(&format!("{FSDP_WEIGHTS}.bin"))
        || save.listing.folders.iter().any(|name| name.contains(FSDP_WEIGHTS));
    let has_usual = save.has("model.safetensors") || save.has("pytorch_model.bin");
    if has_usual && !has_own && !save.has(OPTIMIZER) {
        let names = format!("{OPTIMIZER} or {FSDP_WEIGHTS}.bin");
        reading.lacks(save, &names, "Trainer would fail, with FSDP or without");
    }
}

fn read_optimizer(save: &SaveFiles<'_>, reading: &mut Assessment) {
    let scheduler = read_scheduler(save, reading, "Trainer would load no optimizer either");
    let scaler = reading.open(save, "scaler.pt");
    let skipped = most_skipped(scaler.as_ref().map(File::root), reading.step.unwrap_or(0));
    let name = if save.has(OPTIMIZER) { OPTIMIZER } else { GATHERED_OPTIMIZER };
    let file = reading.open(save, name);
    let state = file.as_ref().and_then(|file| Some((file, reading.optimizer_in(file)?)));
    if let Some((file, state)) = state {
        reading.progress.learning_rate = state.learning_rate();
        if let Some(step) = reading.step {
            reading.require_optimizer_step(file, state, step, skipped);
        }
        if let Some(model) = save.checkpoint
            && !save.has_further_weights()
        {
            reading.require_model(file, state, model);
        }
    } else if !save.has(name) {
        read_sharded_optimizer(save, reading, skipped);
    }
    let Some(scheduler) = scheduler else { return };
    // A schedule that waits for a plateau counts evaluations.
    let counts_steps = scheduler.root().child("lr_lambdas").is_some();
    let own = scheduler.root().child("last_epoch").and_then(Value::counter);
    if counts_steps && let Some((own, step)) = own.zip(reading.step) {
        reading.require_step(&scheduler, ("the scheduler", own), step, skipped);
    }
    if let Some((_, state)) = state {
        let are_in_step = own.is_some() && state.step() == own;
        reading.require_one_rate(&scheduler, scheduler.root(), state, are_in_step);
    }
}

/// `save_pretrained` respells some classes' weights, and `from_pretrained` undoes that. A resume
/// does not: it passes over each name that the model lacks, and only logs it.
fn read_names(save: &SaveFiles<'_>, reading: &mut Assessment) -> Option<()> {
    let checkpoint = save.checkpoint.filter(|own| own.layout_row().has_ordinary_files)?;
    let release = checkpoint.config().ok()??.child("transformers_version")?.as_str()?;
    let major: u32 = release.split('.').next()?.parse().ok()?;
    let stored = checkpoint.tensors(View::Model).ok()?.entries;
    let wrappers = Wrappers::of(stored.iter().map(|entry| &*entry.name)).list();
    let (fault, condition) = if let Some(wrapper) = wrappers.first() {
        let fault = format!("the weights have {wrapper} in their names");
        (fault, "the model is wrapped as it was")
    } else {
        if major < 5 {
            return None;
        }
        let (in_memory, _) = checkpoint.in_memory()?;
        let names: HashSet<&str> = stored.iter().map(|entry| &*entry.name).collect();
        let missed =
            in_memory.iter().map(|entry| &*entry.name).filter(|name| !names.contains(name));
        let missed = Some(some_of(missed, 2)).filter(|missed| !missed.is_empty())?;
        let fault = format!("the weights of {missed} are saved under other names");
        (fault, "the model is made from this save with from_pretrained")
    };
    let error =
        Error::invalid(format!("{fault}, and a resume passes over a name that the model lacks"));
    let error = error.in_file(save.location).with_help(format!("see that {condition}"));
    reading.caveats.push((Severity::Warning, error));
    reading.condition = Some(condition.to_owned());
    reading.is_wrapped = !wrappers.is_empty();
    Some(())
}

fn read_scheduler(save: &SaveFiles<'_>, reading: &mut Assessment, otherwise: &str) -> Option<File> {
    if !save.has(SCHEDULER) {
        reading.lacks(save, SCHEDULER, otherwise);
    }
    let file = reading.open(save, SCHEDULER)?;
    // torch takes any dict for a scheduler's state, and keeps what it does not find in it.
    let is_one = ["last_epoch", "_last_lr"].iter().any(|key| file.root().child(key).is_some());
    if !is_one {
        let error = Error::damaged("it is not a scheduler's state: it has no last_epoch");
        reading.misfit(Severity::Warning, error.in_file(&file.location));
    }
    is_one.then_some(file)
}

fn read_sharded_optimizer(save: &SaveFiles<'_>, reading: &mut Assessment, skipped: u64) {
    let Some(model) = save.checkpoint else { return };
    let state = match model.opened_with.open_at(&save.location.join(SHARDED_OPTIMIZER)) {
        Ok(state) => state,
        Err(error) => return reading.damaged(error),
    };
    state.problems().into_iter().for_each(|problem| reading.damaged(problem));
    let training = Training::of(&state);
    reading.progress.learning_rate = training.learning_rate;
    if let Some((own, step)) = training.optimizer_step.zip(reading.step) {
        reading.require_step(&state.files()[0], ("the optimizer", own), step, skipped);
    }
}

/// With DeepSpeed, the optimizer is the engine's, and so is the scheduler if its config has one.
fn read_engine(save: &SaveFiles<'_>, checkpoint: &Checkpoint, reading: &mut Assessment) {
    if !save.has("latest") {
        reading.lacks(save, "file named latest", "DeepSpeed would find nothing to load");
    }
    let has_own_scheduler =
        |file: &File| file.lookup("lr_scheduler.last_batch_iteration").is_some();
    if !checkpoint.files().iter().any(has_own_scheduler) {
        read_scheduler(save, reading, "Trainer would fail");
    }
    own_loop::hold_optimizer(checkpoint, &Training::of(checkpoint), reading);
}

fn progress(state: &Value, step: u64, arguments: Option<&Value>) -> Scores {
    let log = state.child("log_history").and_then(Value::as_list).unwrap_or_default();
    let logged = |key: &str, is_wanted: &dyn Fn(u64) -> bool| {
        let is_due =
            |line: &&Value| line.child("step").and_then(Value::as_u64).is_some_and(is_wanted);
        log.iter().rev().filter(is_due).find_map(|line| line.child(key)?.number())
    };
    let argument = |key: &str| arguments?.child(key);
    let chosen = argument("metric_for_best_model").and_then(Value::as_str);
    let chosen = chosen.map(|name| format!("eval_{}", name.trim_start_matches("eval_")));
    // Without the arguments, it is the one that has had the best value.
    let best_value = state.child("best_metric").and_then(Value::number);
    let had_best_value = || {
        let best = best_value?;
        let (name, _) = log.iter().flat_map(Value::entries).find(|(name, value)| {
            name.as_key().starts_with("eval_") && value.number() == Some(best)
        })?;
        Some(name.as_key().into_owned())
    };
    let name = chosen.or_else(had_best_value).unwrap_or_else(|| "eval_loss".to_owned());
    let is_higher_better = match argument("greater_is_better") {
        Some(Value::Bool(stated)) => *stated,
        _ => !name.ends_with("loss"),
    };
    let best = state.child("best_model_checkpoint").and_then(Value::as_str);
    Scores {
        loss: logged("loss", &|at| at <= step),
        learning_rate: logged("learning_rate", &|at| at <= step),
        metric: logged(&name, &|_| true).map(|_| Metric {
            value: logged(&name, &|at| at == step),
            name: name.clone(),
            is_higher_better,
        }),
        best: best.map(super::file_name),
    }
}
