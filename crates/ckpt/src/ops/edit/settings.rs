//! The settings of a model that are not in its weights' files, or that are kept in several places.

use std::path::Path;

use indexmap::IndexMap;

use super::find::Finder;
use super::{Change, ChangeKind, EditOptions};
use crate::arch::amend::{self, Amendment, Amendments};
use crate::arch::llama_cpp::inside;
use crate::arch::{chat_template, peft, tokenizer};
use crate::error::{Error, Note, Result};
use crate::format::writer::Image;
use crate::format::{Body, json};
use crate::layout::{Checkpoint, File, Revised};
use crate::model::edit::{Action, Edit, Typing};
use crate::model::{Value, key};
use crate::ops::agree::agree;
use crate::source::{Location, Span};
use crate::wording::{Setting, text};

/// The files of a model's folder that a key is looked for in, if the model's own files lack it.
const CONFIGS: [&str; 4] =
    ["config.json", "generation_config.json", tokenizer::SETTINGS, peft::CONFIG];
/// Far more than any chat template takes.
const MAX_TEMPLATE_BYTES: u64 = 16 << 20;

/// The configs that have a key which is to be set, and which `finder` does not find.
pub fn configs_with_keys(finder: &Finder<'_>, options: &EditOptions) -> Vec<File> {
    let keys = options.assignments.iter().map(|assignment| {
        assignment.arithmetic.as_ref().map_or(&assignment.key, |arithmetic| &arithmetic.key)
    });
    let keys = Vec::from_iter(keys.filter(|key| finder.exactly(key).is_empty()));
    let checkpoint = finder.checkpoint;
    if keys.is_empty() || checkpoint.folder().is_none() {
        return Vec::new();
    }
    let Some(home) = checkpoint.home() else { return Vec::new() };
    // One that does not parse must not stand in the way of a glob, or of a new key.
    let configs = CONFIGS.iter().filter_map(|name| File::open_in(home, name).ok());
    configs.filter(|file| keys.iter().any(|key| key::locate(file.root(), key).is_some())).collect()
}

/// What a new EOS token and a new chat template come to.
#[derive(Default)]
pub struct Tokenizing {
    amendments: Amendments,
    /// The JSON files that those may be to.
    files: Vec<File>,
    /// The template's own file, with its old text and its new one.
    template_file: Option<(Location, Span, [String; 2])>,
}

impl Tokenizing {
    pub fn of(checkpoint: &Checkpoint, options: &EditOptions) -> Result<Self> {
        let mut all = Self::default();
        let template = options.template.as_deref().map(read_template).transpose()?;
        if options.eos.is_none() && template.is_none() {
            return Ok(all);
        }
        let keys =
            checkpoint.files().first().map(File::root).filter(|root| inside::are_a_models(root));
        let home = checkpoint.home();
        match (keys, home) {
            (Some(keys), _) => {
                options.eos.iter().try_for_each(|token| all.amendments.inner_eos(keys, token))?;
                template.iter().for_each(|template| all.amendments.inner_template(template));
            }
            (None, Some(home)) => all.in_folder(home, options.eos.as_deref(), template)?,
            (None, None) => {
                return Err(Error::invalid("it has no tokenizer").with_help(text!(
                    "{} and {} are for a model's folder, or a GGUF",
                    Setting::Eos,
                    Setting::Template
                )));
            }
        }
        Ok(all)
    }

    fn in_folder(
        &mut self,
        home: &Location,
        eos: Option<&str>,
        template: Option<String>,
    ) -> Result<()> {
        let mut names = Vec::new();
        if eos.is_some() {
            names.extend(tokenizer::JSON_FILES.into_iter().chain(amend::WITH_EOS));
        }
        if template.is_some() {
            names.extend(amend::WITH_TEMPLATE);
        }
        let mut roots = IndexMap::new();
        for name in names {
            if !roots.contains_key(name) && home.join(name).is_file() {
                let file = File::open_in(home, name)?;
                roots.insert(name, file.root().clone());
                self.files.push(file);
            }
        }
        if let Some(token) = eos {
            let pieces = home.join(tokenizer::SENTENCEPIECE);
            let is_needed = !roots.contains_key(tokenizer::WHOLE) && pieces.is_file();
            let pieces = is_needed.then(|| pieces.open()?.to_vec()).transpose()?;
            self.amendments.folder_eos(&roots, pieces.as_deref(), token)?;
        }
        if let Some(template) = template {
            let own = home.join(tokenizer::TEMPLATE);
            self.amendments.folder_template(&roots, own.is_file(), &template)?;
            if own.is_file() {
                let bytes = own.open()?;
                let old = String::from_utf8_lossy(&bytes.to_vec()?).into_owned();
                self.template_file = Some((own, bytes, [old, template]));
            }
        }
        Ok(())
    }

    /// Adds its edits to those of `files`, the first of which is the model's. It returns the
    /// revision of the template's file, which has no keys to edit.
    pub fn add_to<'a>(
        &'a self,
        files: &mut Vec<(&'a File, Vec<Edit>)>,
        changes: &mut Vec<Change>,
        notes: &mut Vec<Note>,
    ) -> Result<Option<Revised>> {
        notes.extend(self.amendments.notes.iter().cloned());
        for amendment in &self.amendments.list {
            let is_its = |file: &File| amendment.file.is_none_or(|name| name == file.name());
            if !files.iter().any(|(file, _)| is_its(file)) {
                files.extend(
                    self.files.iter().find(|file| is_its(file)).map(|file| (file, Vec::new())),
                );
            }
            if let Some((file, edits)) = files.iter_mut().find(|(file, _)| is_its(file)) {
                changes.push(amend(file, amendment, edits)?);
            }
        }
        let Some((location, bytes, [old, new])) = &self.template_file else { return Ok(None) };
        changes.push(change(
            "chat_template",
            tokenizer::TEMPLATE,
            Some(&Value::text(old)),
            &Value::text(new),
        ));
        if old == new {
            return Ok(None);
        }
        let image = Image::joined([Span::new_bytes(new.clone().into_bytes())])?;
        let revision = Body::Rewritten(image, "it is text".to_owned()).into();
        Ok(Some(Revised { location: location.clone(), old: bytes.clone(), revision }))
    }
}

fn amend(
    file: &File,
    Amendment { path, value, .. }: &Amendment,
    edits: &mut Vec<Edit>,
) -> Result<Change> {
    let mut positions = Vec::new();
    let mut reached = file.root();
    for step in path {
        let mut children = reached.children().enumerate();
        let Some((position, (_, child))) = children.find(|(_, (name, _))| name.as_key() == **step)
        else {
            break;
        };
        positions.push(position);
        reached = child;
    }
    let name = path.join(".");
    let (old, action) = match &path[positions.len()..] {
        // A value of the wrong type may be the very thing that is mended.
        [] if positions.len() == 1 => (Some(reached), Action::Put(value.clone(), Typing::Usual)),
        [] => (Some(reached), Action::Put(value.clone(), Typing::Kept)),
        [last] if matches!(reached, Value::Map(_)) => {
            (None, Action::Insert(Value::text(last), value.clone(), Typing::Usual))
        }
        _ => return Err(file.damaged("there is no place for this").at_key(&name)),
    };
    let change = change(&name, file.name(), old, value);
    if change.kind != ChangeKind::Unchanged {
        edits.push(Edit { path: positions, action });
    }
    Ok(change)
}

fn change(key: &str, file: &str, old: Option<&Value>, new: &Value) -> Change {
    let kind = match old {
        None => ChangeKind::Add,
        Some(old) if agree(old, new) => ChangeKind::Unchanged,
        Some(_) => ChangeKind::Set,
    };
    let key = key.to_owned();
    let file = Some(file.to_owned());
    Change { kind, key, file, old: old.cloned(), new: Some(new.clone()), first_values: None }
}

/// A Jinja file, or a tokenizer's settings that have a template.
fn read_template(path: &Path) -> Result<String> {
    let location = Location::parse(path)?;
    let file = location.open()?;
    let refuse = |message: String| Error::invalid(message).in_file(&location);
    if file.len() > MAX_TEMPLATE_BYTES {
        return Err(refuse("it is too large for a chat template".to_owned()));
    }
    let template = match location.name().ends_with(".json") {
        true => tokenizer::template_in(&json::parse(&file)?).unwrap_or_default().to_owned(),
        false => json::text(&file)?,
    };
    if !template.contains("{{") && !template.contains("{%") {
        return Err(refuse("it has no chat template".to_owned()));
    }
    match chat_template::fault(&template).filter(|fault| fault.is_certain) {
        Some(fault) => Err(refuse(format!("the template does not parse: {}", fault.reason))),
        None => Ok(template),
    }
}
