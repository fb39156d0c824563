use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use ckpt::{Checkpoint, Found, OutlineOptions, Value};
use clap::Args;

use crate::args::{Decoding, Input, Writing};
use crate::console::Console;
use crate::progress;
use crate::render::escape::escaped_lines;
use crate::render::{array, nested, outline, style};

/// Longer lists are cut short, as NumPy cuts arrays.
const MAX_LIST_ITEMS: usize = 1000;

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
    #[arg(short, long, value_name = "FILE", help_heading = "Output")]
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
        shown.map_err(|error| {
            error
                .downcast()
                .map_or_else(|other| other, |error: ckpt::Error| error.at_key(&self.key).into())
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
        let is_a_tensor = found.iter().any(|found| found.value.as_tensor().is_some());
        let Some(mut tensors) =
            is_a_tensor.then(|| checkpoint.tensors(scope.clone()).ok()).flatten()
        else {
            return;
        };
        tensors.entries.retain(|entry| {
            self.key
                .strip_prefix(&entry.name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('['))
        });
        console.notes(&checkpoint.quantization_note(&tensors.entries, &scope));
        console.notes(tensors.notes.iter().filter(|_| scope.dequantize));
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
        let engine = progress::interruptible(self.input.engine())?;
        let note = progress::with_bar(engine, console, |engine| {
            checkpoint.save_npy(tensor, path, self.writing.policy(), engine)
        })?;
        if console.json {
            console.print_json(&serde_json::json!({"path": path.display().to_string()}))?;
        } else {
            console.aside(&format!("wrote {}  {tensor}", path.display()));
        }
        console.notes(checkpoint.notes().iter().chain(&note));
        Ok(())
    }
}

/// What tells this result from the others, if there are others.
fn label(found: &Found) -> Option<String> {
    match (&found.file, &found.key) {
        (Some(file), Some(key)) => Some(format!("{file}: {key}")),
        (file, key) => file.as_deref().or(key.as_deref()).map(str::to_owned),
    }
}

fn print_json(console: &mut Console, found: &[Found]) -> anyhow::Result<()> {
    Found::require_printable(found)?;
    let write = |console: &mut Console, value: &Value| match value {
        Value::Tensor(tensor) => nested::write(console, tensor),
        _ => Ok(console.write_json(value)?),
    };
    for (at, one) in found.iter().enumerate() {
        if let Some(label) = label(one) {
            console.out().write_all(if at == 0 { b"{" } else { b"," })?;
            console.write_json(&label)?;
            console.out().write_all(b":")?;
        }
        write(console, &one.value)?;
    }
    Ok(writeln!(
        console.out(),
        "{}",
        if found.first().and_then(label).is_some() { "}" } else { "" }
    )?)
}

fn print(console: &mut Console, key: &str, found: &Found) -> anyhow::Result<()> {
    let label = label(found);
    let is_flat = |items: &[Value]| {
        items.iter().all(|item| !item.is_container() && item.as_tensor().is_none())
    };
    let text = match &found.value {
        Value::Tensor(tensor) => array::format(tensor)?,
        // By itself, a string prints bare, so that it can be piped.
        Value::Str(text) if label.is_none() => text.to_string(),
        Value::List(items) if is_flat(items) && items.len() <= MAX_LIST_ITEMS => {
            format!("[{}]", items.iter().map(Value::to_string).collect::<Vec<_>>().join(", "))
        }
        value if value.is_container() && !value.as_list().is_some_and(is_flat) => {
            let tree = value.outline(&OutlineOptions::default());
            return Ok(outline::print(console, label.as_deref().unwrap_or(key), &tree, true)?);
        }
        value => value.to_string(),
    };
    if let Some(label) = &label {
        let label = console.paint(style::FAINT, label);
        write!(console.out(), "{label}:{}", if text.contains('\n') { "\n" } else { " " })?;
    }
    writeln!(console.out(), "{}", escaped_lines(&text))?;

    match &found.value {
        _ if label.is_some() => {}
        Value::Tensor(tensor) if array::is_abridged(tensor) => {
            console.note(&format!("{tensor} is cut short; a slice, --json or -o gives the rest"))
        }
        Value::Tensor(tensor) if !tensor.shape().is_empty() && std::io::stderr().is_terminal() => {
            console.aside(&tensor.to_string())
        }
        Value::List(items) if items.len() > MAX_LIST_ITEMS => {
            console.note("the list is cut short; a slice or --json gives the rest")
        }
        _ => {}
    }
    Ok(())
}
