//! `--vocab-size`: adding rows for more tokens, or dropping the last.

use foldhash::HashMap;

use super::{edit_configs, whole_model};
use crate::arch::llama_cpp;
use crate::arch::vocabulary::Vocabulary;
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::{Export, Fingerprint, Item, Model, Pass};
use crate::model::{Tensor, Value};
use crate::text::count;
use crate::transform::rows;
use crate::wording::{Setting, text};

/// Far more than any tokenizer has. A GGUF gets a token in memory for each row.
const MAX_ROWS: u64 = 1 << 23;

pub struct VocabSize<'a> {
    pub rows: u64,
    /// The keys that the result starts from, if the model is in llama.cpp's naming by now.
    pub source_keys: Option<&'a Value>,
}

impl VocabSize<'_> {
    /// Whether the model has more rows than it is to have.
    pub fn trims(&self, export: &mut Export) -> Result<bool> {
        Ok(self.rows < self.vocabulary(export)?.rows)
    }

    fn vocabulary(&self, export: &mut Export) -> Result<Vocabulary> {
        if !(1..=MAX_ROWS).contains(&self.rows) {
            return Err(Error::invalid(text!("{} is from 1 to {MAX_ROWS}", Setting::VocabSize)));
        }
        let entries = export.entries();
        Vocabulary::of(whole_model(&mut export.models, &entries)?.config.as_ref(), &entries)
    }
}

impl Pass for VocabSize<'_> {
    fn apply(&self, export: &mut Export, engine: &Engine) -> Result<()> {
        let rows = self.rows;
        let vocabulary = self.vocabulary(export)?;
        let old = vocabulary.rows;
        let Export { models, items, keys, notes, .. } = export;
        let model = &mut models[0];
        if let Some(item) =
            items.iter().find(|it| it.is_quantized && vocabulary.owns(&it.entry.name))
        {
            let error = Error::invalid("it is quantized, and its rows go with their scales");
            return Err(error
                .at_key(&item.entry.name)
                .with_help(text!("add {}", Setting::Dequantize)));
        }
        match self.source_keys {
            Some(source) => notes.extend(llama_cpp::resize_vocabulary(source, rows, keys)?),
            None => {
                edit_configs(model, notes, |config| vocabulary.follow(config, rows))?;
                notes.extend(rowless_tokens(model, rows, old)?);
            }
        }

        // By identity, so that tied tensors stay tied.
        let mut resized = HashMap::<usize, Tensor>::default();
        for Item { entry, .. } in items.iter_mut().filter(|it| vocabulary.owns(&it.entry.name)) {
            let identity = entry.tensor.identity();
            let new = match (resized.get(&identity), entry.tensor.shape()) {
                (Some(new), _) => new.clone(),
                (None, &[1, columns]) if columns == old => {
                    let column = entry.tensor.cut(0, &[old])?;
                    rows::resized(&column, rows, engine)?.cut(0, &[1, rows])?
                }
                (None, &[first, ..]) if first == old => rows::resized(&entry.tensor, rows, engine)
                    .map_err(|error| error.at_key(&entry.name))?,
                (None, _) => {
                    notes.push(Note::warning(format!(
                        "{} is left as it is, since it is {} and the embedding has {old} rows",
                        entry.name, entry.tensor
                    )));
                    continue;
                }
            };
            resized.insert(identity, new.clone());
            entry.tensor = new;
        }
        let start = if rows > old { "; the new ones are the mean of the others" } else { "" };
        let rows = count(rows as usize, "row");
        notes.push(Note::new(format!("the vocabulary has {rows} in place of {old}{start}")));
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::VocabSize, self.rows);
        Ok(())
    }
}

fn rowless_tokens(model: &Model, rows: u64, old: u64) -> Result<Option<Note>> {
    if rows >= old || !model.side_files.has_tokenizer() {
        return Ok(None);
    }
    let how_many = match model.side_files.tokenizer()?.size {
        // Its files are of a kind that is not read here.
        0 => "any".to_owned(),
        size if size > rows => format!("its last {}", size - rows),
        _ => return Ok(None),
    };
    Ok(Some(Note::warning(format!(
        "the tokenizer is left as it is, and the model fails on {how_many} tokens, from the id {rows} up"
    ))))
}
