//! The settings and tokenizers of two models in different namings.
//!
//! The keys that the Hugging Face model would get as a GGUF are compared with those that the GGUF has.

use super::{Side, ValueChange};
use crate::arch::file_names::GENERATION;
use crate::arch::llama_cpp::Keys;
use crate::arch::llama_cpp::back::{Comparison, Mismatch, Stored};
use crate::arch::{Anatomy, Config};
use crate::error::{Note, Result};
use crate::export::SideFiles;
use crate::export::passes::add_tokenizer_keys;
use crate::layout::{Checkpoint, View};
use crate::model::Value;
use crate::wording::text;

pub fn changes(sides: &[Side<'_>; 2], notes: &mut Vec<Note>) -> Vec<ValueChange> {
    let at = usize::from(sides[1].is_translated);
    let translated = &sides[at];
    let original = &sides[1 - at];
    let keys = translated.checkpoint.llama_cpp_keys();
    let (Some(keys), Some(config), false) = (keys, &original.config, original.is_translated) else {
        notes.push(Note::new("the settings are not compared, since they are of different kinds"));
        return Vec::new();
    };
    let tensors = translated.checkpoint.tensors(View::Model).unwrap_or_else(|_| Vec::new().into());
    let stored = Stored { keys, entries: &tensors.entries };
    let mut config = config.clone();
    if let Some(class) = Anatomy::for_entries(&config, &original.entries).class_name() {
        config.set_class(class);
    }

    let mut changes = Vec::new();
    for (what, compared) in [
        ("settings", stored.compare_settings(&config)),
        ("tokenizers", compare_tokenizers(stored, original.checkpoint, &config)),
    ] {
        let change = |Mismatch { key, implied, found }| match at {
            0 => ValueChange { key, a: found, b: implied },
            _ => ValueChange { key, a: implied, b: found },
        };
        match compared {
            Ok(comparison) => {
                changes.extend(comparison.mismatches.into_iter().map(change));
                notes.extend(comparison.notes);
            }
            Err(error) => {
                notes.push(Note::warning(text!("the {what} are not compared: {}", error.text())))
            }
        }
    }
    changes
}

fn compare_tokenizers(
    stored: Stored<'_>,
    original: &Checkpoint,
    config: &Config,
) -> Result<Comparison> {
    let home = original.home();
    let files = home.map(SideFiles::in_folder).transpose()?.unwrap_or_default();
    let generation = files.json(GENERATION)?;
    let mut implied = Keys::default();
    let compared =
        add_tokenizer_keys(&mut implied, &files, generation.as_ref(), config, stored.token_count())
            .and_then(|_| stored.compare_tokenizer(&implied));
    let Err(error) = compared else { return compared };

    let tokenizer = files.tokenizer()?;
    let mut ends = Vec::from_iter(tokenizer.special.get("eos_token").and_then(|(_, id)| *id));
    for settings in [Some(config.root()), generation.as_ref()].into_iter().flatten() {
        let Some(stated) = settings.child("eos_token_id") else { continue };
        let listed = stated.one_or_more();
        ends.extend(listed.iter().filter_map(Value::as_u64));
    }
    let mut comparison = stored.compare_eos(&ends);
    comparison.notes.push(match files.has_tokenizer() {
        true => {
            Note::warning(text!("of the tokenizers, only the EOS is compared: {}", error.text()))
        }
        false => Note::new("only one side has a tokenizer, so only the EOS is compared"),
    });
    Ok(comparison)
}
