//! A `.ckpt` of PyTorch Lightning.
//!
//! This follows `restore_training_state` in `checkpoint_connector.py` of Lightning 2.6.

use super::agreement::most_skipped;
use super::{Assessment, Metric, SaveFiles, Scores, file_name};
use crate::error::{Error, Severity};
use crate::layout::optimizer::OptimizerState;
use crate::model::{Value, key};

const SCHEDULER_STEPS: &str = "fit_loop.epoch_loop.scheduler_progress.total.completed";

pub fn read(save: &SaveFiles<'_>) -> Option<Assessment> {
    let checkpoint = save.checkpoint.filter(|own| own.layout_row().is_one_file)?;
    let file = checkpoint.files().first()?;
    let root = file.root();
    root.child("pytorch-lightning_version")?;

    let mut reading = Assessment::by("Lightning");
    reading.step = root.child("global_step").and_then(Value::counter);
    reading.progress = progress(root, &save.location.name());
    let Some(optimizers) = root.child("optimizer_states").and_then(Value::as_list) else {
        reading.is_bare = true;
        return Some(reading);
    };
    // Releases before 1.6 wrote no `loops`, and are upgraded as they are loaded.
    let version = root.child("pytorch-lightning_version").and_then(Value::as_str);
    let has_loops = version.is_some_and(|version| version.starts_with("2."));
    let mut needed =
        vec![("state_dict", "Lightning would fail"), ("lr_schedulers", "Lightning would fail")];
    needed.extend(has_loops.then_some(("loops", "Lightning would start again from step 0")));
    for (key, consequence) in needed.into_iter().filter(|(key, _)| root.child(key).is_none()) {
        let error = Error::invalid(format!("it has no {key}, so {consequence}"));
        reading.misfit(Severity::Warning, error.in_file(save.location));
    }
    let states: Vec<OptimizerState<'_>> =
        optimizers.iter().filter_map(OptimizerState::of).collect();
    reading.progress.learning_rate = states.first().and_then(|state| state.learning_rate());
    states.iter().for_each(|state| reading.require_model(file, *state, checkpoint));
    // The run counts the steps of all its optimizers together.
    if let ([state], Some(step), 1) = (&states[..], reading.step, optimizers.len()) {
        let is_a_scaler = |value: &&Value| value.child("growth_interval").is_some();
        let scaler = root.entries().iter().map(|(_, value)| value).find(is_a_scaler);
        let skipped = most_skipped(scaler, step);
        match state.step().filter(|own| (1..step.saturating_sub(skipped)).contains(own)) {
            Some(own) => allow_for_skipped_batches(save, own, step, &mut reading),
            None => reading.require_optimizer_step(file, *state, step, skipped),
        }
        if let Some([scheduler]) = root.child("lr_schedulers").and_then(Value::as_list) {
            // A module that optimizes by hand steps its scheduler uncounted.
            let counted = root.child("loops").and_then(|loops| key::lookup(loops, SCHEDULER_STEPS));
            let counted = counted.as_ref().and_then(Value::counter).filter(|steps| *steps > 0);
            let own = scheduler.child("last_epoch").and_then(Value::counter);
            reading.require_one_rate(file, scheduler, *state, counted.is_none() || counted == own);
        }
    }
    Some(reading)
}

/// Lightning counts a step for which `training_step` returns `None`, and the optimizer does not.
fn allow_for_skipped_batches(save: &SaveFiles<'_>, own: u64, step: u64, reading: &mut Assessment) {
    let error = Error::invalid(format!("the optimizer is at step {own}, and the run at {step}"));
    let help =
        "that is right if training_step has skipped batches; if not, resume from another save";
    reading.caveats.push((Severity::Warning, error.in_file(save.location).with_help(help)));
    reading.condition = Some(format!("the script has skipped {} of its steps", step - own));
}

/// From the first `ModelCheckpoint` that watches a metric.
fn progress(root: &Value, name: &str) -> Scores {
    let callbacks = root.child("callbacks").map(Value::entries).unwrap_or_default();
    // A callback's key is its class with the `repr` of its settings, by `ModelCheckpoint.state_key`.
    let watcher = callbacks.iter().find_map(|(settings, state)| {
        Some((settings.as_key(), state, state.child("monitor")?.as_str()?))
    });
    let Some((settings, state, monitor)) = watcher else { return Scores::default() };
    let scores = state.child("best_k_models").map(Value::entries).unwrap_or_default();
    let own = scores.iter().find(|(path, _)| file_name(&path.as_key()) == name);
    let score = own.map(|(_, score)| score).or(state.child("current_score"));
    let metric = Metric {
        name: monitor.to_owned(),
        value: score.and_then(Value::number),
        is_higher_better: settings.contains("'mode': 'max'"),
    };
    let best = state.child("best_model_path").and_then(Value::as_str).map(file_name);
    Scores { metric: Some(metric), best, ..Scores::default() }
}
