//! How far training had come, found under the keys that training loops commonly use.

use serde::Serialize;

use crate::layout::{Checkpoint, File};
use crate::model::{Value, key};

/// Training state is never further down than this.
const MAX_DEPTH: usize = 8;

/// Counters and hyper-parameters.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Training {
    /// The training loop's own count of steps.
    pub step: Option<u64>,
    /// The optimizer's count, which drives Adam's bias correction. It need not equal `step`.
    pub optimizer_step: Option<u64>,
    /// Steps that were skipped because the gradients overflowed.
    pub skipped_steps: Option<u64>,
    /// The epoch.
    pub epoch: Option<f64>,
    /// The samples seen.
    pub samples: Option<u64>,
    /// The learning rate of the first parameter group.
    pub learning_rate: Option<f64>,
    /// That group's betas.
    pub betas: Option<Vec<f64>>,
    /// That group's epsilon.
    pub eps: Option<f64>,
    /// That group's weight decay.
    pub weight_decay: Option<f64>,
    /// The loss scale of mixed-precision training.
    pub loss_scale: Option<f64>,
    /// The release of the framework that saved it.
    pub saved_by: Option<String>,
    /// That framework.
    #[serde(skip)]
    pub(crate) framework: Option<&'static str>,
}

impl Training {
    pub(crate) fn of(checkpoint: &Checkpoint) -> Self {
        let mut training = Self::default();
        for file in checkpoint.one_file_of_each_kind() {
            training.search(file.root());
        }
        if let Some(trainer) = checkpoint.trainer_state() {
            training.search(&trainer);
        }
        // On a server it would take several requests, for a model that seldom has one.
        if training.learning_rate.is_none()
            && (training.step.is_some() || !checkpoint.location.is_remote())
            && let Ok(Some(optimizer)) = checkpoint.optimizer_beside()
        {
            training.search(optimizer.root());
        }
        training.step = training.step.or_else(|| step_by_folder(checkpoint));
        training
    }

    /// A save without its optimizer may still have the rate that training was started with.
    pub(super) fn or_stated_rate(self, checkpoint: &Checkpoint) -> Self {
        let stated =
            |file: &File| file.root().at("args.lr").or(file.root().at("optimizer.lr"))?.number();
        let stated = || checkpoint.files().iter().find_map(stated);
        Self { learning_rate: self.learning_rate.or_else(stated), ..self }
    }

    fn search(&mut self, root: &Value) {
        key::walk(root, &mut |key, value| {
            let path: Vec<&str> =
                if value.as_tensor().is_some_and(|tensor| tensor.element_count() > 1) {
                    Vec::new()
                } else {
                    key.split('.').collect()
                };
            self.observe(&path, value);
            let is_array = value.item(0).is_some_and(|first| !first.is_container());
            path.len() <= MAX_DEPTH && !is_array
        });
    }

    fn observe_release(&mut self, framework: &'static str, version: &Value) {
        if self.framework.is_none()
            && let Some(version) = version.as_str()
        {
            self.framework = Some(framework);
            self.saved_by = Some(format!("{framework} {version}"));
        }
    }

    /// The first of each that is seen counts.
    fn observe(&mut self, path: &[&str], value: &Value) {
        fn fill<T>(slot: &mut Option<T>, read: impl FnOnce() -> Option<T>) {
            if slot.is_none() {
                *slot = read();
            }
        }
        // safetensors metadata has only strings.
        let counter = || value.counter().or_else(|| value.as_str()?.parse().ok());
        let number = || value.number().or_else(|| value.as_str()?.parse().ok());
        match path.strip_prefix(&["__metadata__"]).unwrap_or(path) {
            // A script that counts for itself may leave its engine's count at 0.
            ["iteration"] if self.step == Some(0) => self.step = counter().or(self.step),
            [
                "global_steps" | "global_step" | "step" | "steps" | "iteration" | "iter_num"
                | "num_updates" | "ss_steps",
            ] => fill(&mut self.step, counter),
            ["train_state" | "trainer_state" | "app", "step" | "global_step"] => {
                fill(&mut self.step, counter)
            }
            ["skipped_steps"] => fill(&mut self.skipped_steps, counter),
            ["global_samples" | "consumed_train_samples"] | ["args", "consumed_train_samples"] => {
                fill(&mut self.samples, counter)
            }
            ["epoch" | "ss_epoch"] => fill(&mut self.epoch, number),
            ["ds_version"] => self.observe_release("DeepSpeed", value),
            ["pytorch-lightning_version"] => self.observe_release("Lightning", value),
            [.., "param_groups", _, "lr"] => fill(&mut self.learning_rate, number),
            [.., "param_groups", _, "eps"] => fill(&mut self.eps, number),
            [.., "param_groups", _, "weight_decay"] => fill(&mut self.weight_decay, number),
            [.., "param_groups", _, "betas"] => {
                fill(&mut self.betas, || value.as_list()?.iter().map(Value::number).collect())
            }
            // torchtitan has a group for each parameter, under the parameter's dotted name.
            [above, "param_groups", _, _, .., last] => {
                self.observe(&[above, "param_groups", "0", last], value)
            }
            [.., "cur_scale"] | ["scaler" | "grad_scaler", "scale"] => {
                fill(&mut self.loss_scale, number)
            }
            [above @ .., _, "step"]
                if above.iter().any(|part| part.ends_with("state"))
                    && !above.contains(&"param_groups") =>
            {
                fill(&mut self.optimizer_step, counter);
            }
            _ => {}
        }
    }
}

/// verl has the step only in the name of the folder, `global_step_20/actor`.
fn step_by_folder(checkpoint: &Checkpoint) -> Option<u64> {
    checkpoint.distribution().world_size?;
    let file = &checkpoint.files().first()?.location;
    let path = file.parent().canonical().unwrap_or_else(|| file.parent().path().to_owned());
    let mut folders = path.iter().rev().take(2);
    folders.find_map(|name| name.to_str()?.strip_prefix("global_step_")?.parse().ok())
}
