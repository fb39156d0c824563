//! `--tokenizer`: another tokenizer in place of the source's.

use std::path::Path;

use crate::arch::tokenizer;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::export::side_files::SideFiles;
use crate::export::{Export, Fingerprint, Pass};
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
        model.side_files.take_tokenizer(&self.0)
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
