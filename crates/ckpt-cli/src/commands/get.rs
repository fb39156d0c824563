use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use ckpt::{Checkpoint, Found};
use clap::{Args, ValueHint};

use crate::args::{Decoding, Input, Writing};
use crate::console::Console;
use crate::interrupt::interruptible;
use crate::progress;
use crate::render::found::{print, print_json};

/// Print one value, subtree or tensor
///
/// The key is looked for in the view, and then in what is stored. Where ranks' files agree it
/// prints once, and where they do not, file by file. A slice reads only the bytes that it needs.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt get run/ global_steps
  ckpt get run/ '*.state.*.step'                 A glob
  ckpt get model.gguf tokenizer.chat_template
  ckpt get model/ 'lm_head.weight[0:4, -1]'      Slices are NumPy's
  ckpt get model/ lm_head.weight -o head.npy")]
pub struct Get {
    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    decoding: Decoding,

    /// The key, with or without a slice. A file that is one tensor needs none
    #[arg(default_value = "", hide_default_value = true)]
    key: String,

    /// Save the tensor as a .npy file
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Output")]
    output: Option<PathBuf>,

    #[command(flatten)]
    writing: Writing,
}

impl Get {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        let checkpoint = self.input.open()?;
        let found = checkpoint.get(&self.key, self.decoding.scope(&self.input))?;
        self.explain_codes(console, &checkpoint, &found);
        let shown = match &self.output {
            Some(path) => return self.save(console, &checkpoint, &found, path),
            None if console.json => print_json(console, &found),
            None => found.iter().try_for_each(|found| print(console, &self.key, found)),
        };
        shown.map_err(|error| match error.downcast::<ckpt::Error>() {
            Ok(error) => error.at_key(&self.key).into(),
            Err(other) => other,
        })?;
        console.notes(&checkpoint.notes());
        if let Some(problem) = checkpoint.problems().first() {
            console.warn(&problem.to_string());
        }
        Ok(())
    }

    /// Says how a quantized weight was read.
    fn explain_codes(&self, console: &mut Console, checkpoint: &Checkpoint, found: &[Found]) {
        let scope = self.decoding.scope(&self.input);
        if found.iter().all(|found| found.value.as_tensor().is_none()) {
            return;
        }
        let Ok(mut tensors) = checkpoint.tensors(scope.clone()) else { return };
        tensors.entries.retain(|entry| {
            self.key
                .strip_prefix(&entry.name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('['))
        });
        console.notes(&checkpoint.quantization_note(&tensors.entries, &scope));
        if scope.dequantize {
            console.notes(&tensors.notes);
        }
    }

    fn save(
        &self,
        console: &mut Console,
        checkpoint: &Checkpoint,
        found: &[Found],
        path: &Path,
    ) -> anyhow::Result<()> {
        let [Found { value, .. }] = found else {
            bail!("-o saves one tensor, and {} stands for {}", self.key, found.len())
        };
        let tensor = value.as_tensor().with_context(|| {
            format!("-o saves a tensor, and {:?} is not one; use --json and >", self.key)
        })?;
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy")) {
            bail!("-o writes a .npy file; for other formats, use `ckpt convert --include`");
        }
        let policy = self.writing.policy();
        let note = if self.writing.dry_run {
            checkpoint.plan_npy(tensor, path, policy)?
        } else {
            let engine = interruptible(self.input.engine())?;
            progress::with_bar(engine, console, |engine| {
                checkpoint.save_npy(tensor, path, policy, engine)
            })?
        };
        if console.json {
            console.print_json(&serde_json::json!({"path": path.display().to_string()}))?;
        } else {
            console.aside(&format!("{} {}  {tensor}", self.writing.verb(), path.display()));
        }
        console.notes(checkpoint.notes().iter().chain(&note));
        Ok(())
    }
}
