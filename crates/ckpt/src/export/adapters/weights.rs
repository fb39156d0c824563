//! The base model's tensors while adapters are folded in. They keep the names and the form that
//! they are stored in, and are found and changed by those that they have in memory.

use ckpt_numeric::{Class, DType};
use foldhash::HashMap;
use indexmap::IndexMap;

use crate::arch::names::Wrappers;
use crate::arch::transformers::{Link, Naming};
use crate::error::{Error, Result};
use crate::export::Item;
use crate::model::{Entry, Tensor, key};
use crate::transform::elementwise::cast;
use crate::wording::{Setting, text};

pub struct BaseTensors {
    /// By their names less any wrapper's prefix.
    items: IndexMap<String, Item>,
    wrappers: Wrappers,
    originals: HashMap<String, Original>,
    links: Vec<Link>,
    /// For each name in memory, its link and its position there.
    loaded: IndexMap<String, (usize, usize)>,
}

/// What a tensor that has been changed was in the base model.
#[derive(Clone)]
struct Original {
    tensor: Tensor,
    /// Whether an adapter before this one has changed its values.
    is_superseded: bool,
}

/// A tensor of the base model.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum BaseTensor {
    /// By its name in memory.
    Loaded(String),
    /// One of several on disk that make one in memory, as adapters from older libraries name it.
    Stored(String),
}

impl BaseTensor {
    pub fn name(&self) -> &str {
        let (Self::Loaded(name) | Self::Stored(name)) = self;
        name
    }
}

impl BaseTensors {
    pub fn of(all: Vec<Item>) -> Result<Self> {
        let wrappers = Wrappers::of(all.iter().map(|item| &*item.entry.name));
        let mut items = IndexMap::new();
        for item in all {
            if let Some(first) = items.insert(wrappers.strip(&item.entry.name), item) {
                return Err(Error::invalid("the base model has two tensors of this name")
                    .at_key(&first.entry.name));
            }
        }
        let (originals, links, loaded) = Default::default();
        Ok(Self { items, wrappers, originals, links, loaded })
    }

    /// From now on, the names in memory are those that `naming` gives.
    pub fn use_naming(&mut self, naming: &Naming) -> Result<()> {
        self.links = naming.links(self.items.keys().map(String::as_str))?;
        self.loaded.clear();
        for (at, link) in self.links.iter().enumerate() {
            for (position, name) in link.loaded.iter().enumerate() {
                if self.loaded.insert(name.clone(), (at, position)).is_some() {
                    return Err(
                        Error::invalid("the base model has it under two names").at_key(name)
                    );
                }
            }
        }
        Ok(())
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.items.iter().map(|(name, item)| item.entry.renamed(name)).collect()
    }

    pub fn loaded_names(&self) -> impl Iterator<Item = &str> + Clone {
        self.loaded.keys().map(String::as_str)
    }

    pub fn by_loaded_name(&self, name: &str) -> Option<BaseTensor> {
        self.loaded.contains_key(name).then(|| BaseTensor::Loaded(name.to_owned()))
    }

    pub fn by_stored_name(&self, name: &str) -> Option<BaseTensor> {
        self.items.contains_key(name).then(|| BaseTensor::Stored(name.to_owned()))
    }

    fn link(&self, name: &str) -> (&Link, usize) {
        let (at, position) = self.loaded[name];
        (&self.links[at], position)
    }

    /// The name on disk of a tensor that is the same there as in memory.
    fn stored_name<'a>(&'a self, site: &'a BaseTensor) -> Option<&'a str> {
        match site {
            BaseTensor::Stored(name) => Some(name),
            BaseTensor::Loaded(name) => self.link(name).0.as_plain(),
        }
    }

    /// Whether its last two axes may be the other way round than in memory.
    pub fn is_either_way(&self, site: &BaseTensor) -> bool {
        matches!(site, BaseTensor::Loaded(name) if self.link(name).0.is_either_way())
    }

    pub fn get(&self, site: &BaseTensor) -> Result<Tensor> {
        match self.stored_name(site) {
            Some(name) => self.stored(name),
            None => {
                let (link, position) = self.link(site.name());
                Ok(self.load(link)?.swap_remove(position))
            }
        }
    }

    fn stored(&self, name: &str) -> Result<Tensor> {
        let item @ Item { entry, .. } = &self.items[name];
        entry.fault().map_or(Ok(()), Err)?;
        if item.has_codes() {
            return Err(quantized().at_key(name));
        }
        Ok(entry.tensor.clone())
    }

    /// As F32, since tensors of several dtypes cannot be joined.
    fn load(&self, link: &Link) -> Result<Vec<Tensor>> {
        link.load(|name| cast(&self.stored(name)?, DType::F32))
    }

    /// What it was in the base model, if an adapter before this one has changed it.
    pub fn before_earlier_adapters(&self, site: &BaseTensor) -> Option<&Tensor> {
        let stored = match site {
            BaseTensor::Stored(name) => name,
            BaseTensor::Loaded(name) => self.link(name).0.stored().next()?,
        };
        let original = self.originals.get(stored).filter(|original| original.is_superseded)?;
        Some(&original.tensor)
    }

    pub fn end_adapter(&mut self) {
        self.originals.values_mut().for_each(|original| original.is_superseded = true);
    }

    pub fn put(&mut self, site: &BaseTensor, tensor: Tensor) -> Result<()> {
        let changes: Vec<(String, Tensor)> = match self.stored_name(site) {
            Some(name) => vec![(name.to_owned(), tensor)],
            None => {
                let (link, position) = self.link(site.name());
                let mut loaded = self.load(link)?;
                loaded[position] = cast(&tensor, DType::F32)?;
                let stored = link.store(loaded)?;
                if stored
                    .iter()
                    .any(|(name, new)| new.shape() != self.items[*name].entry.tensor.shape())
                {
                    return Err(Error::invalid(format!(
                        "as {tensor}, it cannot be stored as the base model has it"
                    )));
                }
                stored.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)).collect()
            }
        };
        for (name, tensor) in changes {
            let old = std::mem::replace(&mut self.items[&name].entry.tensor, tensor);
            self.originals.entry(name).or_insert(Original { tensor: old, is_superseded: false });
        }
        Ok(())
    }

    /// Adds a tensor that the model has in memory and the files lack.
    pub fn add(&mut self, loaded: &str, stored: &str, tensor: Tensor) -> BaseTensor {
        let model = self.items.first().map_or(0, |(_, item)| item.model);
        self.items.insert(
            stored.to_owned(),
            Item::new(Entry::new(self.wrappers.wrap(stored), tensor), model),
        );
        self.loaded.insert(loaded.to_owned(), (self.links.len(), 0));
        self.links.push(Link::plain(stored, loaded));
        BaseTensor::Loaded(loaded.to_owned())
    }

    /// Adds a second name for the tensor at `twin`, which has been changed if that has.
    pub fn add_twin(&mut self, loaded: &str, stored: &str, twin: &BaseTensor) {
        let Some(twin) = self.stored_name(twin).map(str::to_owned) else { return };
        let Item { entry, is_quantized, .. } = self.items[&twin].clone();
        self.add(loaded, stored, entry.tensor);
        self.items[stored].is_quantized = is_quantized;
        if let Some(original) = self.originals.get(&twin).cloned() {
            self.originals.insert(stored.to_owned(), original);
        }
    }

    /// Returns the names on disk of what has gone.
    pub fn remove(&mut self, loaded: &str) -> Vec<String> {
        let Some((at, _)) = self.loaded.shift_remove(loaded) else { return Vec::new() };
        let stored: Vec<String> = self.links[at].stored().cloned().collect();
        stored.iter().for_each(|name| drop(self.items.shift_remove(name)));
        stored
    }

    /// Gives the tensors the names that transformers saves them by.
    pub fn respell(&mut self, naming: &Naming) -> Result<()> {
        let mut items = IndexMap::new();
        for (at, entry) in naming.saved(&self.entries())? {
            let (old_name, old) = self.items.get_index(at).expect("it is the index of an entry");
            if let Some(original) = self.originals.get(old_name).cloned() {
                self.originals.insert(entry.name.clone(), original);
            }
            let wrapped = entry.renamed(self.wrappers.wrap(&entry.name));
            items.insert(entry.name, old.with_entry(wrapped));
        }
        self.items = items;
        self.use_naming(naming)
    }

    /// The error for a weight of `module` that the base model lacks.
    pub fn lacks(&self, module: &str, name: &str) -> Error {
        let is_packed = |stored: &String| {
            stored
                .rsplit_once('.')
                .is_some_and(|(own, _)| key::ends_with(own, module) || key::ends_with(module, own))
        };
        match self.items.iter().any(|(stored, item)| item.is_quantized && is_packed(stored)) {
            true => quantized(),
            false => {
                key::unknown(format!("the base model has no {name}"), name, self.loaded_names())
            }
        }
    }

    /// Unless they are cast later, the changed tensors get their old dtypes back. So each sum is
    /// rounded once, however many adapters add to it.
    pub fn into_items(mut self, is_cast_later: bool) -> Result<Vec<Item>> {
        let mut rounded = HashMap::<(usize, DType), (Tensor, Tensor)>::default();
        for (name, Item { entry, .. }) in &mut self.items {
            let Some(dtype) = self.originals.get(name).map(|original| original.tensor.dtype())
            else {
                continue;
            };
            let are_floats =
                [dtype, entry.tensor.dtype()].iter().all(|it| it.class() == Class::Float);
            if are_floats && !is_cast_later {
                // Tied tensors stay tied. The first of each pair keeps its identity from being reused.
                let pair = (entry.tensor.clone(), cast(&entry.tensor, dtype)?);
                entry.tensor =
                    rounded.entry((entry.tensor.identity(), dtype)).or_insert(pair).1.clone();
            }
        }
        Ok(self.items.into_values().collect())
    }
}

fn quantized() -> Error {
    Error::invalid("the base model's weight is quantized")
        .with_help(text!("add {}", Setting::Dequantize))
}
