//! The model file, and the state dict that it makes with the master weights.

use ckpt_numeric::DType;
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use crate::error::{Note, Result};
use crate::layout::{File, Tensors};
use crate::model::{Entry, Role, Tensor, Value, key};
use crate::text::{count, some_of};
use crate::transform::elementwise;

/// The parameters of one flat group, in the order that they lie in it.
pub type Group = Vec<(String, Vec<u64>)>;

pub struct ModelState<'a> {
    pub file: &'a File,
    /// The model's own state dict, in the dtype that it was trained in.
    module: Vec<Entry>,
}

impl<'a> ModelState<'a> {
    pub fn of(file: &'a File) -> Result<Self> {
        let module =
            file.root().child("module").ok_or_else(|| file.damaged("it has no `module`"))?;
        Ok(Self { file, module: file.claim(key::tensors(module)) })
    }

    pub fn counter(&self, name: &str) -> Option<u64> {
        self.file.root().child(name)?.counter()
    }

    /// `param_shapes` has the true order. `param_slice_mappings` does not, after a round robin.
    pub fn groups(&self) -> Result<Vec<Group>> {
        let group = |shapes: &Value| -> Option<Group> {
            shapes
                .entries()
                .iter()
                .map(|(name, shape)| Some((name.as_key().into_owned(), shape.as_sizes()?)))
                .collect()
        };
        let groups = self
            .file
            .root()
            .child("param_shapes")
            .and_then(|shapes| shapes.as_list()?.iter().map(group).collect());
        groups.ok_or_else(|| {
            self.file.damaged("it has no `param_shapes`, so the flat weights cannot be cut apart")
        })
    }

    /// The whole state dict: `masters`, the names tied to them, the buffers and what was frozen.
    pub fn with_masters(&self, masters: IndexMap<String, Tensor>) -> Result<Tensors> {
        let root = self.file.root();
        let buffers: HashSet<&str> = root
            .child("buffer_names")
            .and_then(Value::as_list)
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect();
        // `shared_params` can be empty though weights are tied, but then they share a storage.
        let owners = self
            .module
            .iter()
            .filter_map(|entry| Some((entry.tensor.identity(), masters.get(&entry.name)?)));
        let master_of: HashMap<usize, &Tensor> = owners.collect();

        let mut entries = IndexMap::<String, Entry>::new();
        for half in &self.module {
            let entry = match masters
                .get(&half.name)
                .or_else(|| master_of.get(&half.tensor.identity()).copied())
            {
                Some(master) => Entry::new(&half.name, master.clone()).with_role(Role::Trainable),
                None if buffers.contains(&*half.name) => {
                    Entry { tensor: widened(&half.tensor)?, ..half.clone() }.with_role(Role::Buffer)
                }
                None => half.clone().with_role(Role::Frozen),
            };
            entries.insert(half.name.clone(), entry);
        }
        for (name, master) in &masters {
            entries
                .entry(name.clone())
                .or_insert_with(|| Entry::new(name, master.clone()).with_role(Role::Trainable));
        }
        for (alias, owner) in root.child("shared_params").map(Value::entries).unwrap_or_default() {
            if let Some(owner) =
                entries.get(&*owner.as_key()).filter(|_| !masters.contains_key(&*alias.as_key()))
            {
                entries.insert(alias.as_key().into_owned(), owner.renamed(alias.as_key()));
            }
        }

        let entries: Vec<Entry> = entries.into_values().collect();
        let notes = frozen_note(&entries).into_iter().chain(self.mismatch_note(&masters)).collect();
        Ok(Tensors { entries, notes })
    }

    /// The 16-bit weights are the masters, rounded. If a sample is not, the files may be mixed.
    fn mismatch_note(&self, masters: &IndexMap<String, Tensor>) -> Option<Note> {
        const SAMPLE: u64 = 256;
        let (name, master) = masters.first()?;
        let half = &self.module.iter().find(|entry| entry.name == *name)?.tensor;
        let sample = |tensor: &Tensor| tensor.values(0..half.element_count().min(SAMPLE)).ok();
        let (stored, rounded) =
            (sample(half)?, sample(&elementwise::cast(master, half.dtype()).ok()?)?);
        let differing = stored.iter().zip(&rounded).filter(|(a, b)| a != b).count();
        (differing > stored.len() / 8).then(|| {
            let file = self.file.name();
            Note::warning(format!("the master weights of {name} do not round to those in {file}: it may be from another step"))
        })
    }
}

/// DeepSpeed's own exporter makes float buffers F32, like the masters.
fn widened(buffer: &Tensor) -> Result<Tensor> {
    match buffer.dtype() {
        DType::F16 | DType::BF16 => elementwise::cast(buffer, DType::F32),
        _ => Ok(buffer.clone()),
    }
}

fn frozen_note(entries: &[Entry]) -> Option<Note> {
    let frozen: Vec<&Entry> =
        entries.iter().filter(|entry| entry.role == Some(Role::Frozen)).collect();
    let (dtype, names) =
        (frozen.first()?.tensor.dtype(), some_of(frozen.iter().map(|entry| &entry.name), 3));
    Some(Note::new(format!(
        "{} with no fp32 master, kept as {dtype}: {names}",
        count(frozen.len(), "frozen tensor")
    )))
}
