//! Two checkpoints in different namings, brought to one.

use foldhash::HashSet;

use crate::arch::{Anatomy, Config, Fit, llama_cpp, pairing, text_model};
use crate::error::{Note, Result};
use crate::layout::{Checkpoint, Foreign, Recognized, Translation, View};
use crate::model::Entry;
use crate::text::some_of;
use crate::wording::{Setting, text};

const LABELS: [&str; 2] = ["A", "B"];

/// One checkpoint, and the tensors of it that are compared.
pub struct Side<'a> {
    pub checkpoint: &'a Checkpoint,
    pub entries: Vec<Entry>,
    /// Its own Hugging Face config. It is read only if the namings may differ.
    pub config: Option<Config>,
    pub is_translated: bool,
}

impl<'a> Side<'a> {
    pub fn new(checkpoint: &'a Checkpoint, entries: Vec<Entry>) -> Self {
        Self { checkpoint, entries, config: None, is_translated: false }
    }

    fn own_config(&self) -> Option<Config> {
        match self.checkpoint.llama_cpp_keys() {
            Some(_) => None,
            None => self.checkpoint.transformers_config(),
        }
    }

    fn recognize(&self, config: Option<&Config>) -> Option<Recognized> {
        let Self { checkpoint, entries, .. } = self;
        Foreign { checkpoint, entries, config, only_tensors: true }.recognize()
    }

    /// A save that has no config is read by the other side's, if that fits it.
    fn recognize_beside(&self, others: Option<&Config>) -> Option<Recognized> {
        let first = self.recognize(self.config.as_ref().or(others))?;
        if first.translation.is_ok() || self.config.is_some() || others.is_none() {
            return Some(first);
        }
        Some(self.recognize(None).filter(|alone| alone.translation.is_ok()).unwrap_or(first))
    }
}

/// Gives both sides Hugging Face's names, unless they have one naming already.
pub fn reconcile(sides: &mut [Side<'_>; 2], view: View, notes: &mut Vec<Note>) {
    let are_models = view == View::Model
        || view == View::Stored && sides.iter().all(|side| side.checkpoint.stores_tensors_whole());
    if !are_models {
        return;
    }
    if share_most_names(sides) {
        if let Err(error) = spell_as_in_memory(sides) {
            notes.push(Note::warning(text!("some names may not pair: {}", error.text())));
        }
        return;
    }
    for side in sides.iter_mut() {
        side.config = side.own_config();
    }
    let Some(translations) = translations(sides, notes) else { return };
    let mut last = None;
    for (at, translation) in translations.into_iter().enumerate() {
        let Some(Translation { entries, config, .. }) = translation else { continue };
        sides[at].entries = entries;
        sides[at].is_translated = true;
        notes.push(Note::new(format!(
            "{} is compared under Hugging Face's names, and in its order of rows and experts",
            LABELS[at]
        )));
        last = Some((at, config));
    }
    let Some((at, config)) = last else { return };
    let [a, b] = sides;
    let (translated, other) = if at == 0 { (a, b) } else { (b, a) };
    match spell_alike(translated, other, config) {
        Ok(said) => notes.extend(said.into_iter().map(|note| note.about(LABELS[1 - at]))),
        Err(error) => notes.push(Note::warning(text!("some names may not pair: {}", error.text()))),
    }
}

/// A trainer's ranks save the model as it is in memory, with fused experts and every name of a tied
/// weight. An export that is held against such a save gets the same spelling.
fn spell_as_in_memory([a, b]: &mut [Side<'_>; 2]) -> Result<()> {
    let is_of_ranks = |side: &Side<'_>| side.checkpoint.distribution().world_size.is_some();
    let (save, export) = match (is_of_ranks(a), is_of_ranks(b)) {
        (true, false) => (a, b),
        (false, true) => (b, a),
        _ => return Ok(()),
    };
    let Some(config) = export.own_config() else { return Ok(()) };
    let anatomy = Anatomy::for_entries(&config, &export.entries);
    export.entries = pairing::spell_like(&anatomy, &export.entries, &save.entries)?;
    pairing::add_tied(&anatomy, &mut export.entries, &save.entries, false)
}

fn share_most_names([a, b]: &[Side<'_>; 2]) -> bool {
    let in_a: HashSet<&str> = a.entries.iter().map(|entry| &*entry.name).collect();
    let shared = b.entries.iter().filter(|entry| in_a.contains(&*entry.name)).count();
    2 * shared > a.entries.len().min(b.entries.len())
}

/// `None` if the two have the same naming, or if one cannot be translated.
fn translations(sides: &[Side<'_>; 2], notes: &mut Vec<Note>) -> Option<[Option<Translation>; 2]> {
    let mut found = [0, 1].map(|at| sides[at].recognize_beside(sides[1 - at].config.as_ref()));
    if let [Some(a), Some(b)] = &found
        && a.naming == b.naming
    {
        return None;
    }
    // The other side may have a config only now that it is translated.
    for at in 0..2 {
        if let (Some(own), Some(other)) = (&found[at], &found[1 - at])
            && let (Err(_), Ok(other)) = (&own.translation, &other.translation)
        {
            found[at] = sides[at].recognize_beside(Some(&other.config));
        }
    }
    match found.map(|found| found.map(|found| found.translation).transpose()) {
        [Ok(a), Ok(b)] => Some([a, b]),
        [Err(error), _] | [_, Err(error)] => {
            let message = text!("{}; {} can pair tensors up", error.text(), Setting::Rename);
            notes.push(Note::warning(message));
            None
        }
    }
}

/// `config` is the translation's. Returns what there is to say about `other`.
fn spell_alike(
    translated: &mut Side<'_>,
    other: &mut Side<'_>,
    config: Config,
) -> Result<Vec<Note>> {
    let mut notes = Vec::new();
    if let (Some(whole), None) = (&other.config, config.text_section())
        && let Some(text) = text_model::take(whole, &other.entries)?
    {
        other.config = Some(text.config);
        other.entries = text.entries;
        notes.push(Note::new("only its language model is compared"));
    }
    let own = if other.is_translated { None } else { other.config.as_ref() };
    let anatomy = Anatomy::for_entries(own.unwrap_or(&config), &other.entries);
    translated.entries = pairing::spell_like(&anatomy, &translated.entries, &other.entries)?;
    pairing::add_tied(&anatomy, &mut translated.entries, &other.entries, true)?;
    pairing::add_tied(&anatomy, &mut other.entries, &translated.entries, other.is_translated)?;
    if translated.checkpoint.llama_cpp_keys().is_some() {
        let own = own.unwrap_or(&config);
        // A class that llama.cpp does not have is left whole.
        let unneeded = llama_cpp::back::unneeded(own, &other.entries).unwrap_or_default();
        let names = pairing::drop_unpaired(&mut other.entries, &translated.entries, &unneeded);
        notes.extend(left_out("llama.cpp does not need", names));
    }
    let obsolete = Fit::of(&anatomy, &other.entries)?.obsolete.into_iter();
    let obsolete = obsolete.map(|at| other.entries[at].name.clone()).collect();
    let names = pairing::drop_unpaired(&mut other.entries, &translated.entries, &obsolete);
    notes.extend(left_out("transformers no longer saves", names));
    Ok(notes)
}

fn left_out(reason: &str, names: Vec<String>) -> Option<Note> {
    (!names.is_empty()).then(|| Note::new(format!("left out what {reason}: {}", some_of(names, 3))))
}
