//! The config, tokenizer and code that go with the weights.

use indexmap::IndexMap;

use crate::arch::file_names::STAGES;
use crate::arch::tokenizer::{self, FolderTokenizer};
use crate::arch::{Config, meta};
use crate::error::Result;
use crate::format::json;
use crate::model::Value;
use crate::source::{Listing, Location, Span};

const PARTS: &[&str] = &["tokenizer", "tokens", "vocab", "chat_template", "config"];
const ENDS: &[&str] = &[".model", ".spm", ".codes", ".py", ".tiktoken"];
const NAMES: &[&str] = &[
    meta::PARAMS,
    "model_index.json",
    tokenizer::MERGES,
    "dict.txt",
    "normalizer.json",
    "tekken.json",
    STAGES,
];

pub fn is_side_file(name: &str) -> bool {
    let is_text = name.ends_with(".json")
        || name.ends_with(".txt")
        || name.ends_with(".jinja")
        || name.starts_with("tokenizer.");
    let is_known = NAMES.contains(&name)
        || is_text && PARTS.iter().any(|part| name.contains(part))
        || ENDS.iter().any(|end| name.ends_with(end));
    // DeepSpeed leaves its exporters in every run.
    is_known && !name.starts_with("zero_to_") && !name.starts_with('.')
}

/// By their paths from the model's folder.
#[derive(Clone, Default)]
pub struct SideFiles {
    files: IndexMap<String, SideFile>,
    /// What else the folder has.
    pub passed_over: Listing,
}

#[derive(Clone)]
pub struct SideFile {
    /// Where it was, if it is a copy or an edited one.
    pub origin: Option<Location>,
    /// Its text, if it is not that of its origin.
    edited: Option<String>,
}

impl SideFile {
    pub fn is_edited(&self) -> bool {
        self.edited.is_some()
    }

    pub fn open(&self) -> Result<Span> {
        match (&self.edited, &self.origin) {
            (None, Some(origin)) => origin.open(),
            (edited, _) => Ok(Span::new_bytes(edited.clone().unwrap_or_default().into_bytes())),
        }
    }
}

impl SideFiles {
    pub fn in_folder(folder: &Location) -> Result<Self> {
        let mut all = Self { passed_over: folder.list()?, ..Self::default() };
        let names = Vec::from_iter(all.passed_over.files.extract_if(.., |name| is_side_file(name)));
        for name in names {
            all.copy(&name, folder.join(&name));
        }
        let modules = all.json(STAGES)?.unwrap_or(Value::None);
        let stages = modules.children().filter_map(|(_, module)| module.child("path")?.as_str());
        for name in stages.chain([tokenizer::MORE_TEMPLATES]) {
            if all.passed_over.has_folder(name) {
                all.passed_over.folders.retain(|other| other != name);
                let inner = folder.join(name);
                let listing = inner.list()?;
                for file in listing.files.iter().filter(|file| !file.starts_with('.')) {
                    all.copy(&format!("{name}/{file}"), inner.join(file));
                }
                let deeper = listing.folders.into_iter().map(|deeper| format!("{name}/{deeper}"));
                all.passed_over.folders.extend(deeper);
            }
        }
        Ok(all)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &SideFile)> {
        self.files.iter().map(|(name, file)| (&**name, file))
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    pub fn open(&self, name: &str) -> Result<Option<Span>> {
        self.files.get(name).map(SideFile::open).transpose()
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.open(name)?.map(|file| json::text(&file)).transpose()
    }

    pub fn json(&self, name: &str) -> Result<Option<Value>> {
        self.open(name)?.map(|file| json::parse(&file)).transpose()
    }

    pub fn copy(&mut self, name: &str, origin: Location) {
        self.files.insert(name.to_owned(), SideFile { origin: Some(origin), edited: None });
    }

    /// Has the file `name` be `config`, unless it is so already.
    pub fn write(&mut self, name: &str, config: &Config) {
        if config.is_edited() {
            self.set_text(name, config.to_json());
        }
    }

    pub fn set_text(&mut self, name: &str, text: String) {
        let new = SideFile { origin: None, edited: None };
        self.files.entry(name.to_owned()).or_insert(new).edited = Some(text);
    }

    pub fn remove_where(&mut self, goes: impl Fn(&str) -> bool) {
        self.files.retain(|name, _| !goes(name));
    }

    /// Takes those of `other`'s files that are `wanted`, in place of any with the same names.
    pub fn take(&mut self, other: &Self, wanted: impl Fn(&str) -> bool) {
        let taken = other.files.iter().filter(|(name, _)| wanted(name));
        self.files.extend(taken.map(|(name, file)| (name.clone(), file.clone())));
    }

    pub fn has_tokenizer(&self) -> bool {
        self.files.keys().any(|name| tokenizer::is_file_of_one(name))
    }

    pub fn has_vocabulary(&self) -> bool {
        self.files.keys().any(|name| tokenizer::is_vocabulary(name))
    }

    /// Takes `other`'s tokenizer. A file of the old one that would overrule it goes.
    pub fn take_tokenizer(&mut self, other: &Self) -> Result<()> {
        let has_own_tokens = other.has_vocabulary();
        let has_own_template = other.template()?.is_some();
        let old_template = self.template()?;
        self.remove_where(|name| match name {
            _ if tokenizer::is_template(name) => has_own_template,
            tokenizer::SPECIAL_TOKENS if other.has(tokenizer::SETTINGS) => true,
            _ => has_own_tokens && tokenizer::is_file_of_one(name),
        });
        self.take(other, tokenizer::is_file_of_one);
        self.keep_template(old_template)
    }

    /// Leaves a text model's files. A template that only the processor had becomes the tokenizer's.
    pub fn remove_processor(&mut self) -> Result<()> {
        let template = self.template()?;
        self.remove_where(|name| {
            name.contains("processor") || name == tokenizer::PROCESSORS_TEMPLATE
        });
        self.keep_template(template)
    }

    fn keep_template(&mut self, old: Option<String>) -> Result<()> {
        if let (Some(template), None) = (old, self.template()?) {
            self.set_text(tokenizer::TEMPLATE, template);
        }
        Ok(())
    }

    /// The default chat template.
    pub fn template(&self) -> Result<Option<String>> {
        if self.has(tokenizer::TEMPLATE) {
            return self.text(tokenizer::TEMPLATE);
        }
        for name in [tokenizer::PROCESSORS_TEMPLATE, tokenizer::SETTINGS] {
            if let Some(template) = self.json(name)?.as_ref().and_then(tokenizer::template_in) {
                return Ok(Some(template.to_owned()));
            }
        }
        Ok(None)
    }

    /// Those of [`tokenizer::JSON_FILES`] that are here.
    pub fn tokenizer_json(&self) -> Result<IndexMap<&'static str, Value>> {
        let mut files = IndexMap::new();
        for name in tokenizer::JSON_FILES {
            files.extend(self.json(name)?.map(|root| (name, root)));
        }
        Ok(files)
    }

    pub fn tokenizer(&self) -> Result<FolderTokenizer> {
        Ok(FolderTokenizer::of(&self.tokenizer_json()?, self.template()?))
    }
}
