//! The config, the tokenizer and the other files that are written beside a model's weights.

use super::{Content, Output, Target};
use crate::arch::Config;
use crate::arch::file_names::CONFIG;
use crate::error::{Note, Result};
use crate::export::Model;
use crate::export::side_files::SideFile;
use crate::format::{Safety, Vetted, json, vet};
use crate::layout::ShardName;
use crate::text::some_of;

pub fn outputs(
    target: &Target<'_>,
    model: &mut Model,
    subfolder: &str,
    notes: &mut Vec<Note>,
) -> Result<Vec<Output>> {
    if let Some(config) = &model.config {
        model.side_files.write(CONFIG, config);
    }
    let mut outputs = Vec::new();
    for (name, file) in model.side_files.iter() {
        let name = format!("{subfolder}{name}");
        let there = target.folder.join(&name).canonical();
        match &file.origin {
            _ if target.replaces_input => outputs.extend(vetted(name, file, notes)?),
            Some(origin) if origin.canonical() == there && file.is_edited() => notes.push(Note::warning(format!(
                "{origin} is the input's, and is left as it is, though it does not describe the new weights"
            ))),
            Some(origin) if origin.canonical() == there => {}
            _ => outputs.extend(vetted(name, file, notes)?),
        }
    }
    let code = outputs.iter().map(|output| &output.name).filter(|name| name.ends_with(".py"));
    if let code @ [_, ..] = &Vec::from_iter(code)[..] {
        notes.push(Note::warning(format!(
            "copied Python code, which ckpt has not examined and which trust_remote_code runs: {}",
            some_of(code, 8)
        )));
    }
    Ok(outputs)
}

/// The file as an output, unless it is a pickle that is not shown to be safe.
fn vetted(name: String, file: &SideFile, notes: &mut Vec<Note>) -> Result<Option<Output>> {
    let content = file.open()?;
    let mut bytes = content.to_vec()?;
    if let Vetted::Pickles(scan) = vet(&content)?
        && let Some((Safety::Unsafe | Safety::Unknown, reason)) = scan.reasons().into_iter().next()
    {
        notes.push(Note::warning(format!(
            "{name} is not copied, since it is a pickle and {reason}"
        )));
        return Ok(None);
    }
    if name.ends_with(CONFIG) && !is_json_to_python(&bytes) {
        match json::parse(&content) {
            Ok(root) => bytes = Config::new(root).to_json().into(),
            Err(error) => notes.push(Note::warning(format!("{error}; it is copied as it is"))),
        }
    }
    Ok(Some(Output { name, content: Content::Bytes(bytes) }))
}

/// ckpt reads more than Python does: a byte-order mark, comments, trailing commas.
fn is_json_to_python(bytes: &[u8]) -> bool {
    let finite = String::from_utf8_lossy(bytes).replace("Infinity", "0").replace("NaN", "0");
    serde_json::from_str::<serde::de::IgnoredAny>(&finite).is_ok()
}

/// A model can need more than what is known to go with one.
pub fn not_copied(target: &Target<'_>, model: &Model) -> Option<Note> {
    let checkpoint = target.source;
    let home = checkpoint.components()[model.component].home.as_ref();
    let own = checkpoint.files().iter().filter_map(|file| file.location.relative_to(home?));
    let own: Vec<String> = own.collect();
    let is_own = |name: &String| own.iter().any(|path| path.split('/').next() == Some(name));
    let is_read_folder = |name: &String| {
        is_own(name)
            || checkpoint.distribution().tags.contains(name)
            || checkpoint.components().iter().any(|it| it.prefix == *name)
    };
    let is_read_file = |name: &String| {
        let is_a_source = name.ends_with(".distcp")
            || name.trim_end_matches(".json").ends_with("metadata")
            || name.starts_with("latest");
        is_a_source && !checkpoint.layout_row().is_one_file
            || ShardName::parse(name).format.is_some()
            || is_own(name)
            || checkpoint.assembly.index().is_some_and(|index| index.name == *name)
    };
    let others = &model.side_files.passed_over;
    let folders =
        others.folders.iter().filter(|name| !is_read_folder(name)).map(|name| format!("{name}/"));
    let files = others.files.iter().filter(|name| !is_read_file(name)).cloned();
    let names: Vec<String> = folders.chain(files).filter(|name| !name.starts_with('.')).collect();
    (!names.is_empty()).then(|| Note::new(format!("not copied: {}", some_of(names, 8))))
}
