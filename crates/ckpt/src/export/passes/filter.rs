//! Which tensors go out. All that are left can be read.

use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Note, Result};
use crate::export::{Export, Fingerprint, Item, Pass};
use crate::model::{Budget, Encoding, Matching, Patterns, Role};
use crate::text::{count, some_of};
use crate::wording::{Setting, text};

pub struct Filter<'a> {
    pub include: &'a Patterns,
    pub exclude: &'a Patterns,
    pub excludes_frozen: bool,
    /// Whether to leave out what is cut off, missing or corrupt, in place of failing.
    pub salvages: bool,
}

impl Pass for Filter<'_> {
    fn apply(&self, export: &mut Export, engine: &Engine) -> Result<()> {
        let before = export.items.len();
        if let Some(miss) = keep(&mut export.items, self.include, true)?.into_iter().next() {
            return Err(miss);
        }
        if self.excludes_frozen {
            export.items.retain(|item| item.entry.role != Some(Role::Frozen));
        }
        let unused = keep(&mut export.items, self.exclude, false)?;
        let left_out = before - export.items.len();
        if self.salvages {
            drop_damaged(export, engine)?;
        }
        for miss in unused {
            export.notes.push(Note::warning(text!(
                "{}: {miss}; {}",
                Setting::Exclude,
                miss.remedy()
            )));
        }
        if export.items.is_empty() {
            return Err(Error::invalid(if before == 0 {
                "it holds no tensors".into()
            } else {
                text!("{} leaves no tensors", Setting::Exclude)
            }));
        }
        if left_out > 0 {
            export
                .notes
                .push(Note::new(format!("the filters leave out {left_out} of {before} tensors")));
        }
        require_readable(&export.items)?;
        note_encodings(export);
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        for (setting, patterns) in
            [(Setting::Include, self.include), (Setting::Exclude, self.exclude)]
        {
            fingerprint.option(
                setting,
                Vec::from_iter(patterns.each().map(|(text, how)| (text, how == Matching::Regex))),
            );
        }
        Ok(())
    }
}

/// Returns an error for each pattern that matches nothing.
fn keep(items: &mut Vec<Item>, patterns: &Patterns, keeps_matches: bool) -> Result<Vec<Error>> {
    if patterns.is_empty() {
        return Ok(Vec::new());
    }
    let (matches, misses) =
        patterns.select(&Vec::from_iter(items.iter().map(|item| &*item.entry.name)))?;
    let mut matches = matches.into_iter();
    items.retain(|_| matches.next() == Some(keeps_matches));
    Ok(misses)
}

/// Takes out the tensors that cannot be read or that fail a checksum.
fn drop_damaged(export: &mut Export, engine: &Engine) -> Result<()> {
    // A record's checksum is known only once all of it has been read, whichever tensors are in it.
    let are_intact = engine.map(&export.items, |item| {
        engine.require_running()?;
        let tensor = &item.entry.tensor;
        match tensor.require_data().and_then(|()| tensor.verify_storage()) {
            Err(error) if error.is_circumstantial() => Err(error),
            verdict => Ok(verdict.is_ok()),
        }
    })?;
    let mut are_intact = are_intact.into_iter();
    let lost = export.items.extract_if(.., |_| are_intact.next() != Some(true));
    export.lost = lost.map(|item| item.entry.name).collect();
    let how_many = count(export.lost.len(), "tensor");
    if export.lost.is_empty() {
        export.notes.push(Note::new(text!("{} found every tensor intact", Setting::Salvage)));
    } else if export.items.is_empty() {
        return Err(Error::new(ErrorKind::Damaged, format!("none of its {how_many} is intact")));
    } else {
        export.notes.push(Note::warning(format!("{how_many} lost: {}", some_of(&export.lost, 50))));
    }
    Ok(())
}

fn require_readable(items: &[Item]) -> Result<()> {
    let entries = items.iter().map(|item| &item.entry);
    if let Some(fault) = entries.clone().find_map(|entry| entry.fault()) {
        let can_be_excluded =
            !matches!(fault.kind(), ErrorKind::Damaged | ErrorKind::InvalidRequest)
                && entries.clone().any(|entry| entry.tensor.fault().is_none());
        return Err(if can_be_excluded {
            fault.with_help(text!("{} it to export the rest", Setting::Exclude))
        } else {
            fault
        });
    }
    let mut budget = Budget::of(entries.clone().map(|entry| &entry.tensor));
    for entry in entries {
        budget.admit(&entry.tensor).map_err(|error| error.at_key(&entry.name))?;
    }
    Ok(())
}

fn note_encodings(export: &mut Export) {
    let names_of = |encoding| {
        let encoded =
            export.items.iter().filter(|item| item.entry.tensor.encoding() == Some(encoding));
        Some(some_of(encoded.map(|item| &item.entry.name), 3)).filter(|names| !names.is_empty())
    };
    let sparse = names_of(Encoding::Sparse)
        .map(|names| Note::new(format!("sparse tensors are written dense: {names}")));
    let quantized = names_of(Encoding::TorchQuantized).map(|names| {
        Note::warning(text!("torch's quantized tensors are written as their integers, without scales or zero points ({} applies those): {names}", Setting::Dequantize))
    });
    export.notes.extend(sparse.into_iter().chain(quantized));
}
