use std::io::{self, Write};

use std::path::PathBuf;

use ckpt::{ModelKind, Safety, ScanOptions, Scanned, ScannedModel};
use clap::{Args, ValueHint};

use crate::args::Threads;
use crate::console::Console;
use crate::progress;
use crate::render::identity::kind;
use crate::render::style;
use crate::render::table::{self, Column};
use crate::render::units::{counted, listed, size};

/// List the models under a folder, with kind, size and safety
///
/// It knows the Hugging Face cache and Ollama's store. Only headers and pickles are read, and
/// links to folders are not followed.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt scan ~/models
  ckpt scan ~ --duplicates
  ckpt scan ~/.cache/huggingface --json | jq '.models[] | select(.safety != \"inert\")'")]
pub struct Scan {
    /// A folder, by its path or its URL
    #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
    path: PathBuf,

    /// Find the models whose weights are equal, in any format. Only the likely ones are read in full
    #[arg(long)]
    duplicates: bool,

    #[command(flatten)]
    threads: Threads,
}

impl Scan {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        let mut options = ScanOptions::default();
        options.duplicates = self.duplicates;
        let engine = self.threads.engine();
        let scanned =
            progress::with_bar(engine, console, |it| ckpt::scan(&self.path, &options, it))?;
        if console.json {
            console.print_json(&scanned)?;
        } else {
            print_models(console, &scanned.models)?;
            if self.duplicates {
                print_duplicates(console, &scanned)?;
            }
        }
        console.notes(&scanned.notes);
        Ok(())
    }
}

fn print_models(console: &mut Console, models: &[ScannedModel]) -> io::Result<()> {
    let row = |model: &ScannedModel| {
        let safety = match model.safety {
            Safety::Inert => "safe",
            Safety::Unsafe => "UNSAFE",
            _ => "not shown safe",
        };
        let has_name = model.name.is_some() && model.kind == ModelKind::Model;
        let what = listed([(!has_name).then(|| kind(model.kind)), model.name.as_deref()]);
        let training = (model.training_bytes > 0)
            .then(|| format!("{} of training state", size(model.training_bytes)));
        let linked = model.same_files_as.as_ref().map(|other| format!("the same files as {other}"));
        let format = model.format.map(|format| format.to_string()).unwrap_or_default();
        let remarks = listed([model.problem.clone(), linked, training]);
        [model.path.clone(), what, format, size(model.bytes), safety.to_owned(), remarks]
    };
    let [plain, faint] = [style::PLAIN, style::FAINT].map(Column::Left);
    let columns = [
        plain,
        Column::Left(style::TENSOR),
        faint,
        Column::Right(style::PLAIN),
        plain,
        Column::Left(style::EXCEPTION),
    ];
    table::print(console, columns, &Vec::from_iter(models.iter().map(row)))?;

    let own = models.iter().filter(|model| model.same_files_as.is_none());
    let bytes = own.map(|model| model.bytes + model.training_bytes).sum();
    let share = |label: &str, is_one: fn(&ScannedModel) -> bool| {
        let number = models.iter().filter(|model| is_one(model)).count();
        (number > 0).then(|| format!("{number} {label}"))
    };
    let totals = listed([
        Some(format!("{} in {}", counted(models.len(), "model"), size(bytes))),
        share("unsafe", |model| model.safety == Safety::Unsafe),
        share("damaged", |model| model.problem.is_some()),
    ]);
    writeln!(console.out(), "{totals}")
}

fn print_duplicates(console: &mut Console, scanned: &Scanned) -> io::Result<()> {
    let mut spare = 0;
    for paths in &scanned.duplicates {
        writeln!(console.out(), "\nequal weights:")?;
        let copies =
            Vec::from_iter(scanned.models.iter().filter(|model| paths.contains(&model.path)));
        let sizes = copies.iter().map(|model| model.bytes);
        spare += sizes.clone().sum::<u64>() - sizes.max().unwrap_or(0);
        let rows = copies.iter().map(|model| [format!("  {}", model.path), size(model.bytes)]);
        let columns = [Column::Left(style::PLAIN), Column::Right(style::PLAIN)];
        table::print(console, columns, &Vec::from_iter(rows))?;
    }
    match scanned.duplicates.is_empty() {
        true => writeln!(console.out(), "no two have equal weights"),
        false => writeln!(console.out(), "\nkeeping one of each would free {}", size(spare)),
    }
}
