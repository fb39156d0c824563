//! What `Accelerator.save_state` writes.
//!
//! This follows `load_accelerator_state` in `checkpointing.py` of accelerate 1.16. Only the script
//! knows which objects it has, and at which step it is, so a scheduler may rightly be absent.

use super::agreement::most_skipped;
use super::{Assessment, SaveFiles, first_gap, own_loop};
use crate::error::Severity;
use crate::layout::{File, step_number};
use crate::model::Value;
use crate::ops::summary::Training;
use crate::text::skeleton;

const OPTIMIZER: &str = "optimizer.bin";
const SCHEDULER: &str = "scheduler.bin";

pub fn read(save: &SaveFiles<'_>) -> Option<Assessment> {
    let is_random_state = |name: &String| skeleton(name).0 == "random_states_#.pkl";
    let has_random_state = save.listing.files.iter().any(is_random_state);
    if !(has_random_state || save.has(OPTIMIZER) || save.has(SCHEDULER)) {
        return None;
    }
    let mut reading = Assessment::by("accelerate");
    let gap = first_gap(&save.listing.files, "random_states_", ".pkl");
    if let Some(rank) = gap.or((!has_random_state).then_some(0)) {
        reading.lacks_random_state(save, &format!("random_states_{rank}.pkl"));
    }
    let is_read = |name: &&String| {
        ["optimizer_#.bin", "scheduler_#.bin", "custom_checkpoint_#.pkl"]
            .contains(&&*skeleton(name).0)
    };
    let further = save.listing.files.iter().filter(is_read);
    reading.needed.extend(further.map(|name| save.location.join(name)));
    let scheduler = reading.open(save, SCHEDULER);
    let scaler = reading.open(save, "scaler.pt");

    if let Some(engine) = save.checkpoint.filter(|own| own.distribution().tag.is_some()) {
        let training = Training::of(engine);
        reading.step = training.step;
        own_loop::hold_optimizer(engine, &training, &mut reading);
    } else if !save.has(OPTIMIZER) && !save.listing.has_folder("optimizer_0") {
        reading.lacks(save, OPTIMIZER, "load_state would fail");
    }
    let Some(file) = reading.open(save, OPTIMIZER) else { return Some(reading) };
    let Some(state) = reading.optimizer_in(&file) else { return Some(reading) };
    reading.step = state.step();
    reading.progress.learning_rate = state.learning_rate();
    if let Some(model) = save.checkpoint
        && !save.has_further_weights()
    {
        reading.require_model(&file, state, model);
    }
    // A scheduler may step once an epoch, or once for each process, so its count may differ.
    if let Some(scheduler) = scheduler
        && !save.has("optimizer_1.bin")
    {
        let own = scheduler.root().child("last_epoch").and_then(Value::counter);
        let are_in_step = own.is_some() && own == state.step();
        reading.require_one_rate(&scheduler, scheduler.root(), state, are_in_step);
    }
    // accelerate's examples take the step from this name. They may count batches, and not updates.
    let name = save.location.name();
    if name.starts_with("step_")
        && let Some(step) = step_number(&name)
    {
        let mut by_name = Assessment::default();
        let skipped = most_skipped(scaler.as_ref().map(File::root), step);
        by_name.require_optimizer_step(&file, state, step, skipped);
        for (severity, _, error) in by_name.obstacles {
            match severity {
                Severity::Error => reading.misfit(Severity::Warning, error),
                _ => reading.caveats.push((Severity::Note, error)),
            }
        }
    }
    Some(reading)
}
