//! `--tokenizer`: another tokenizer in place of the source's.

use std::path::Path;

use crate::arch::file_names::GENERATION;
use crate::arch::json::one_or_more_counts;
use crate::arch::{Config, tokenizer};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::side_files::SideFiles;
use crate::export::{Export, Fingerprint, Model, Pass};
use crate::source::Location;
use crate::wording::{Setting, text};

pub struct TakeTokenizer(SideFiles);

impl TakeTokenizer {
    /// `path` is a folder with a tokenizer, or the one file that has its vocabulary.
    pub fn open(path: &Path) -> Result<Self> {
        let given = Location::parse(path)?;
        let mut files = SideFiles::default();
        if given.unless_cut_off(|| Ok(given.is_folder()))? {
            files = SideFiles::in_folder(&given)?;
            files.remove_where(|name| !tokenizer::is_file_of_one(name));
        } else {
            given.open()?;
            let name = given.name();
            files.copy(
                if name.ends_with(".model") { tokenizer::SENTENCEPIECE } else { &name },
                given.clone(),
            );
        }
        if !files.has_vocabulary() {
            let error = Error::invalid("it has no tokenizer's vocabulary").in_file(given);
            return Err(
                error.with_help("name a tokenizer.json, a tokenizer.model, or their folder")
            );
        }
        Ok(Self(files))
    }
}

impl Pass for TakeTokenizer {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        let [model] = &mut export.models[..] else {
            let error = Error::invalid("a pipeline keeps its tokenizers in folders of their own");
            return Err(error.with_help(text!("leave out {}", Setting::Tokenizer)));
        };
        model.side_files.take_tokenizer(&self.0)?;
        export.notes.extend(unknown_end(model)?);
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        for (name, file) in self.0.iter() {
            if let Some(origin) = &file.origin {
                fingerprint.input(format!("{} {name}", Setting::Tokenizer.flag()), origin.clone());
            }
        }
        Ok(())
    }
}

/// A warning if the tokenizer ends a text with a token at which generation would not stop.
fn unknown_end(model: &Model) -> Result<Option<Note>> {
    let special = model.side_files.tokenizer()?.special;
    let Some((text, Some(id))) = special.get("eos_token") else { return Ok(None) };
    let generation = model.side_files.json(GENERATION)?.map(Config::new);
    let configs = generation.iter().chain(&model.config);
    let stated = configs.filter_map(|config| config.get_for_text("eos_token_id"));
    let ends = Vec::from_iter(stated.filter_map(one_or_more_counts).flatten());
    Ok((!ends.is_empty() && !ends.contains(id)).then(|| {
        Note::warning(format!(
            "the tokenizer ends a text with {text} ({id}), which no config has as an eos_token_id; `ckpt set --eos` mends that"
        ))
    }))
}
