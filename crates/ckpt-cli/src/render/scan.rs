//! The models under a folder, and their duplicates.

use std::io::{self, Write};

use ckpt::{ModelKind, Safety, Scanned, ScannedModel};

use super::identity::kind;
use super::style;
use super::table::{self, Column};
use super::units::{counted, listed, size};
use crate::console::Console;

pub fn print_models(console: &mut Console, models: &[ScannedModel]) -> io::Result<()> {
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

pub fn print_duplicates(console: &mut Console, scanned: &Scanned) -> io::Result<()> {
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
