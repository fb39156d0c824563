//! The user's own changes to names. After it, each tensor has a plain name that no other has.

use foldhash::HashMap;

use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::{Export, Fingerprint, Pass};
use crate::model::{Entry, key};
use crate::transform::rename::Rename;
use crate::wording::{Mention, Setting, text};

pub struct Renames<'a> {
    pub prefixes: &'a [String],
    pub rules: &'a [Rename],
}

impl Pass for Renames<'_> {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        let originals = export.entries();
        for prefix in self.prefixes.iter().map(|prefix| prefix.trim_end_matches('.')) {
            rename(export, Setting::StripPrefix.to_pattern(prefix), |name| {
                key::under(name, prefix).map(str::to_owned)
            });
        }
        for rule in self.rules {
            rename(export, Setting::Rename.to_pattern(rule.pattern()), |name| rule.apply(name));
        }
        let mut owners = HashMap::default();
        for (item, original) in export.items.iter_mut().zip(&originals) {
            // Quoting tells keys apart on a command line, and is no part of a name.
            if let Some(plain) = item.entry.plain_name.take() {
                item.entry.name = plain;
            }
            if let Some(first) = owners.insert(item.entry.name.clone(), original) {
                return Err(collision(first, original, &item.entry.name));
            }
        }
        if owners.contains_key("") {
            export.notes.push(Note::new(text!(
                "the tensor has an empty name; {} gives it one",
                Setting::Rename.to_pattern("^$=>NAME")
            )));
        }
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        let rules = self.rules.iter().map(|rule| [rule.pattern(), rule.replacement()]);
        fingerprint.option(Setting::StripPrefix, self.prefixes);
        fingerprint.option(Setting::Rename, Vec::from_iter(rules));
        Ok(())
    }
}

fn rename(export: &mut Export, rule: Mention, new_name: impl Fn(&str) -> Option<String>) {
    let mut has_matched = false;
    for item in &mut export.items {
        if let Some(name) = new_name(&item.entry.name) {
            item.entry = item.entry.renamed(name);
            has_matched = true;
        }
    }
    if !has_matched {
        export.notes.push(Note::warning(text!("{} matches no name", rule)));
    }
}

pub(super) fn collision(first: &Entry, second: &Entry, name: &str) -> Error {
    let (message, help) = match (&first.file, &second.file) {
        (Some(a), Some(b)) if first.name == second.name && a != b => (
            format!("{a} and {b} both hold {name}"),
            "convert one of the files, or the model view".into(),
        ),
        _ => (
            format!("{} and {} would both be named {name:?}", first.name, second.name),
            text!("{} or {} one of them", Setting::Rename, Setting::Exclude),
        ),
    };
    Error::invalid(format!("names collide: {message}")).with_help(help)
}
