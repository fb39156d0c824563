//! The tokenizer, chat template and generation settings that an adapter was trained with.

use crate::arch::Config;
use crate::arch::file_names::GENERATION;
use crate::arch::json::one_or_more_counts;
use crate::arch::sizes::whole_number;
use crate::arch::tokenizer::FolderTokenizer;
use crate::error::{Note, Result};
use crate::export::side_files::SideFiles;
use crate::model::Value;

#[derive(Default)]
pub struct Belongings {
    /// The base model's tokenizer, and the one that has taken its place.
    tokenizers: Option<[FolderTokenizer; 2]>,
}

impl Belongings {
    /// Gives the model what the adapter's folder has.
    pub fn take(
        &mut self,
        adapters: &SideFiles,
        models: &mut SideFiles,
        notes: &mut Vec<Note>,
    ) -> Result<()> {
        models.take(adapters, |name| {
            name == GENERATION || name.contains("processor") && name.ends_with(".json")
        });
        if !adapters.has_tokenizer() {
            return Ok(());
        }
        let mut with_theirs = models.clone();
        with_theirs.take_tokenizer(adapters)?;
        let theirs = with_theirs.tokenizer()?;
        let base = match self.tokenizers.take() {
            None => models.tokenizer()?,
            // Trainer saves the tokenizer with every adapter, changed or not.
            Some([base, earlier]) if theirs == base => {
                self.tokenizers = Some([base, earlier]);
                return Ok(());
            }
            Some([base, earlier]) => {
                if earlier != base && earlier != theirs {
                    notes.push(Note::warning(
                        "the adapters have different tokenizers, and the last one's is written",
                    ));
                }
                base
            }
        };
        *models = with_theirs;
        self.tokenizers = Some([base, theirs]);
        Ok(())
    }

    /// Has the configs give the special tokens the ids that the new tokenizer does, as Trainer does.
    pub fn align(
        self,
        mut config: Option<&mut Config>,
        files: &mut SideFiles,
        notes: &mut Vec<Note>,
    ) -> Result<()> {
        let Some([base, new]) = self.tokenizers else { return Ok(()) };
        let mut generation = files.json(GENERATION)?.map(Config::new);
        let mut changes =
            Vec::from_iter((new.template != base.template).then(|| "its chat template".to_owned()));
        for (role, (text, id)) in &new.special {
            let setting = format!("{role}_id");
            let ends_texts = *role == "eos_token";
            let is_new = base
                .special
                .get(role)
                .is_none_or(|(old, old_id)| old != text || old_id != id && old_id.is_some());
            let is_unstated =
                config.as_ref().is_some_and(|config| config.get_for_text(&setting).is_none());
            match id {
                // A classifier finds the last token of a sequence by the padding.
                Some(id) if is_new || is_unstated && *role == "pad_token" => {
                    if let Some(config) = &mut config {
                        set_id(config, &setting, *id, ends_texts && generation.is_none());
                    }
                    if let Some(generation) = &mut generation {
                        set_id(generation, &setting, *id, ends_texts);
                    }
                    if is_new {
                        changes.push(format!("its {role} {text} ({id})"));
                    }
                }
                None if is_new && base.special.contains_key(role) => notes.push(Note::warning(format!(
                    "the adapter's {role} is {text}, whose id no JSON file gives; set {setting} in the config by hand"
                ))),
                _ => {}
            }
        }
        if let Some(generation) = &generation {
            files.write(GENERATION, generation);
        }
        let with = if changes.is_empty() {
            String::new()
        } else {
            format!(", with {}", changes.join(" and "))
        };
        notes.push(Note::new(format!("a folder gets the adapter's tokenizer{with}")));

        let rows = config.and_then(|config| whole_number(config.get_for_text("vocab_size")?));
        if let Some(rows) = rows.filter(|rows| new.size > *rows && new.size > base.size) {
            notes.push(Note::warning(format!(
                "the adapter's tokenizer has {} tokens, and the embedding only {rows} rows; the adapter was saved without the grown embedding",
                new.size
            )));
        }
        Ok(())
    }
}

/// With `keeps_others`, the ids that are there stay, after the new one.
fn set_id(config: &mut Config, setting: &str, id: u64, keeps_others: bool) {
    let old = config.get_for_text(setting).and_then(one_or_more_counts).unwrap_or_default();
    if old.contains(&id) {
        return;
    }
    config.set_for_text(
        setting,
        match keeps_others && !old.is_empty() {
            true => Value::sizes(&[&[id], &old[..]].concat()),
            false => Value::integer(id.into()),
        },
    );
}
