//! What a layout makes of its files.

use std::sync::Arc;

use serde::Serialize;

use super::{File, Layout, ShardName, weights};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Value, key};
use crate::source::Location;

/// How training was spread over processes.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Distribution {
    /// The number of ranks.
    pub world_size: Option<u64>,
    /// DeepSpeed's ZeRO stage.
    pub zero_stage: Option<u64>,
    /// How many ranks each layer is cut over.
    pub tensor_parallel: Option<u64>,
    /// How many stages the layers are dealt to.
    pub pipeline_parallel: Option<u64>,
    /// How many ranks a layer's experts are dealt to.
    pub expert_parallel: Option<u64>,
    /// The save that was opened.
    pub tag: Option<String>,
    /// All the saves in the run's folder.
    pub tags: Vec<String>,
}

impl Distribution {
    /// The run's saves, less the one that was opened.
    pub(crate) fn other_tags(&self) -> impl Iterator<Item = &String> {
        self.tags.iter().filter(|tag| Some(*tag) != self.tag.as_ref())
    }
}

/// The tensors of a view, and what the user should know about them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Tensors {
    /// The tensors, in the checkpoint's own order.
    pub entries: Vec<Entry>,
    /// What the view leaves out or had to infer.
    pub notes: Vec<Note>,
}

impl From<Vec<Entry>> for Tensors {
    fn from(entries: Vec<Entry>) -> Self {
        Self { entries, notes: Vec::new() }
    }
}

/// One model within a checkpoint. Only a pipeline has more than one.
#[derive(Clone)]
pub struct Component {
    /// What its tensors' names start with, and the subfolder that it is exported to.
    pub prefix: String,
    /// The folder with its config and tokenizer, if one is known to belong to it.
    pub home: Option<Location>,
    /// What its weight files are called: `model`, `adapter_model`, `diffusion_pytorch_model`.
    pub stem: &'static str,
}

/// The index that lists a model's shards.
pub struct IndexFile {
    pub name: String,
    /// What it states the tensors to take.
    pub total_size: Option<u64>,
}

/// A layout starts one with [`Assembly::new`], and adds what it knows with the other constructors.
pub struct Assembly {
    layout: Layout,
    description: String,
    files: Vec<File>,
    trees: Trees,
    index: Option<IndexFile>,
    views: Views,
    components: Vec<Component>,
    distribution: Distribution,
    real_class: Option<String>,
    remarks: Remarks,
}

/// How the files' trees relate.
enum Trees {
    /// Each key is in one file.
    Together,
    /// Each file is a tree of its own, with the same keys as others, as rank files are.
    Apart { joined: Option<Value> },
}

struct Views {
    model: Result<Tensors>,
    optimizer: Option<Result<Tensors>>,
    other_precision: Option<Result<Tensors>>,
}

#[derive(Default)]
struct Remarks {
    problems: Vec<Error>,
    unread: Vec<Error>,
    notes: Vec<Note>,
}

/// The files, and how they belong together.
impl Assembly {
    pub fn new(
        layout: Layout,
        description: impl Into<String>,
        files: Vec<File>,
        model: Result<Tensors>,
    ) -> Self {
        Self {
            layout,
            description: description.into(),
            files,
            trees: Trees::Together,
            index: None,
            views: Views { model, optimizer: None, other_precision: None },
            components: vec![Component { prefix: String::new(), home: None, stem: "model" }],
            distribution: Distribution::default(),
            real_class: None,
            remarks: Remarks::default(),
        }
    }

    pub fn single(file: File) -> Self {
        let model = weights::of_file(&file);
        Self::new(Layout::Single, "one file", vec![file], model)
    }

    pub fn described_as(self, description: String) -> Self {
        Self { description, ..self }
    }

    /// The same files, found to be of another layout.
    pub fn in_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    pub fn listed_in(self, index: IndexFile) -> Self {
        Self { index: Some(index), ..self }
    }

    /// Says that the files have the same keys, and gives the one tree that they make, if there is one.
    pub fn with_files_apart(self, joined: Option<Value>) -> Self {
        Self { trees: Trees::Apart { joined }, ..self }
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The layout in a few words, for people only.
    pub fn description(&self) -> &str {
        &self.description
    }

    pub fn files(&self) -> &[File] {
        &self.files
    }

    pub fn into_files(self) -> Vec<File> {
        self.files
    }

    pub fn files_mut(&mut self) -> &mut [File] {
        &mut self.files
    }

    /// Adds a file that no tensor is in, or else the reason that it did not open.
    pub fn add_file(&mut self, opened: Result<File>) {
        match opened {
            Ok(file) => self.files.push(file),
            Err(error) => self.remarks.unread.push(error),
        }
    }

    pub fn index(&self) -> Option<&IndexFile> {
        self.index.as_ref()
    }

    /// Whether each file is a tree of its own, with the same keys as others, as rank files are.
    pub fn files_apart(&self) -> bool {
        matches!(self.trees, Trees::Apart { .. })
    }

    /// The one tree that such files make together, if the layout has one.
    pub fn joined(&self) -> Option<&Value> {
        match &self.trees {
            Trees::Apart { joined } => joined.as_ref(),
            Trees::Together => None,
        }
    }
}

/// The views, and the training that they are from.
impl Assembly {
    pub fn with_model(mut self, model: Result<Tensors>) -> Self {
        self.views.model = model;
        self
    }

    pub fn with_training_views(
        mut self,
        optimizer: Option<Result<Tensors>>,
        other_precision: Option<Result<Tensors>>,
    ) -> Self {
        self.views = Views { optimizer, other_precision, ..self.views };
        self
    }

    pub fn with_distribution(self, distribution: Distribution) -> Self {
        Self { distribution, ..self }
    }

    pub fn over_ranks(mut self, world_size: Option<u64>) -> Self {
        self.distribution.world_size = world_size;
        self
    }

    pub fn model(&self) -> &Result<Tensors> {
        &self.views.model
    }

    /// Leaves the model view empty, unless it is an error.
    pub fn take_model(&mut self) -> Option<Tensors> {
        self.views.model.as_mut().ok().map(std::mem::take)
    }

    pub fn optimizer(&self) -> Option<&Result<Tensors>> {
        self.views.optimizer.as_ref()
    }

    /// Where training keeps the weights in two precisions, those that the model view is not.
    pub fn other_precision(&self) -> Option<&Result<Tensors>> {
        self.views.other_precision.as_ref()
    }

    pub fn distribution(&self) -> &Distribution {
        &self.distribution
    }
}

/// The models, and their configs.
impl Assembly {
    /// Says that the config in `folder` is this model's, whose weights are in files like `name`.
    pub fn at_home(mut self, folder: &Location, name: &str) -> Self {
        let stem = ShardName::parse(name).export_stem();
        self.components =
            vec![Component { prefix: String::new(), home: Some(folder.clone()), stem }];
        self
    }

    pub fn with_real_class(self, real_class: Option<String>) -> Self {
        Self { real_class, ..self }
    }

    /// Adds a component that has no weights, such as a tokenizer.
    pub fn mount_folder(&mut self, name: String, home: Location) {
        self.components.push(Component { prefix: name, home: Some(home), stem: "model" });
    }

    /// Puts everything of `model` under `name`.
    pub fn mount(&mut self, name: &str, model: Self) {
        let path = |file: &str| Arc::from(format!("{name}/{file}"));
        match (&mut self.views.model, model.views.model) {
            (Ok(all), Ok(Tensors { entries, notes })) => {
                all.notes.extend(notes);
                all.entries.extend(entries.iter().map(|entry| Entry {
                    file: entry.file.as_deref().map(path),
                    ..entry.renamed(key::join(name, &entry.name))
                }));
            }
            (all, Err(error)) => *all = Err(error),
            (Err(_), Ok(_)) => {}
        }
        for file in model.files {
            self.files.push(File { name: path(&file.name), prefix: name.to_owned(), ..file });
        }
        for component in model.components {
            self.components.push(Component { prefix: name.to_owned(), ..component });
        }
        self.remarks.problems.extend(model.remarks.problems);
        for note in model.remarks.notes {
            self.add_note(note.about(name));
        }
    }

    pub fn components(&self) -> &[Component] {
        &self.components
    }

    /// The class that `config.json` should name, where it names a wrapper.
    pub fn real_class(&self) -> Option<&str> {
        self.real_class.as_deref()
    }
}

/// What is wrong, and what was chosen or left out.
impl Assembly {
    /// Puts `problems` first, since a problem that is found later explains the earlier ones.
    pub fn with_problems(mut self, problems: impl IntoIterator<Item = Error>) -> Self {
        self.remarks.problems.splice(0..0, problems);
        self
    }

    pub fn with_unread(mut self, unread: Vec<Error>) -> Self {
        self.remarks.unread = unread;
        self
    }

    pub fn with_notes(mut self, notes: impl IntoIterator<Item = Note>) -> Self {
        self.remarks.notes.extend(notes);
        self
    }

    pub fn add_note(&mut self, note: Note) {
        self.remarks.notes.push(note);
    }

    /// Damage to the set of files, beyond what each file reports of itself.
    pub fn problems(&self) -> &[Error] {
        &self.remarks.problems
    }

    /// Why each file that did not open is left out. Only the views that need one fail.
    pub fn unread(&self) -> &[Error] {
        &self.remarks.unread
    }

    pub fn notes(&self) -> &[Note] {
        &self.remarks.notes
    }
}
