//! A GGUF in parts, as `llama-gguf-split` writes it. Only the first has the model's keys.

use super::assembly::Assembly;
use super::{File, OpenOptions, ShardName, shards};
use crate::error::{Error, Note, Result};
use crate::format::Format;
use crate::model::{Value, key};

fn field(file: &File, name: &str) -> Option<u64> {
    file.root().child(name).and_then(Value::as_u64)
}

/// A merged file keeps `split.count`, as 0.
pub fn is_part(file: &File) -> bool {
    file.format() == Format::Gguf && field(file, "split.count").is_some_and(|count| count > 1)
}

/// The first part opens the whole, and any other opens as itself.
pub fn open(part: File, options: &OpenOptions) -> Result<Assembly> {
    let number = field(&part, "split.no").unwrap_or(0) + 1;
    let total = field(&part, "split.count").unwrap_or(1);
    let name = ShardName::parse(part.name());
    if number == 1 && name.position == Some((1, total)) {
        return open_whole(part, &name, total, options);
    }
    let assembly =
        Assembly::single(part).described_as(format!("part {number} of {total}, by itself"));
    let how = match number {
        1 => format!("the parts are found by names that end in -00001-of-{total:05}.gguf"),
        _ => "open the first for the whole model".to_owned(),
    };
    Ok(assembly.with_notes([Note::new(format!("this is part {number} of {total}; {how}"))]))
}

fn open_whole(
    first: File,
    name: &ShardName,
    total: u64,
    options: &OpenOptions,
) -> Result<Assembly> {
    let folder = first.location.parent();
    let stated = field(&first, "split.tensors.count");
    let numbers: Vec<u64> = (2..=total.min(u16::MAX.into())).collect();
    let open_part = |&number: &u64| {
        let name = name.sibling(number);
        if folder.join(&name).kind()?.is_none() {
            return Err(shards::missing(&folder, &name, &format!("part {number} of {total}")));
        }
        let mut part = File::open_in(&folder, &name)?;
        if (field(&part, "split.no"), field(&part, "split.count"))
            != (Some(number - 1), Some(total))
        {
            return Err(part.damaged(format!(
                "its split.no and split.count are not those of part {number} of {total}"
            )));
        }
        let tensors = part.root().entries().iter().filter(|(_, value)| value.as_tensor().is_some());
        part.contents.root = Value::map(tensors.cloned());
        Ok(part)
    };
    // The first part's metadata is worth showing even if another part is not there.
    let mut files = vec![first];
    let mut problems = Vec::new();
    for part in options.engine.map(&numbers, |number| Ok(open_part(number)))? {
        match part {
            Ok(part) => files.push(part),
            Err(problem) => problems.push(problem),
        }
    }
    let found: usize = files.iter().map(|file| key::tensors(file.root()).len()).sum();
    if let Some(stated) = stated.filter(|&stated| problems.is_empty() && stated != found as u64) {
        let error: Error = files[0]
            .damaged(format!("split.tensors.count is {stated}, but the parts hold {found}"));
        problems
            .push(error.with_help("the parts come from different splits; fetch them all again"));
    }
    Ok(shards::join(files)?.described_as(format!("{total} parts")).with_problems(problems))
}
