//! What casting and quantizing have lost, which comes to light only as the tensors are written.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use ckpt_numeric::{Class, Loss};
use indexmap::IndexMap;

use super::{Export, Item};
use crate::arch::Place;
use crate::error::Note;
use crate::model::Entry;
use crate::source::lock;
use crate::text::{count, some_of};

impl Export {
    /// How many values of each tensor the cast has found beyond its range so far, where it has any.
    pub fn overflows(&self) -> BTreeMap<String, u64> {
        self.overflowing().map(|(item, values)| (item.entry.name.clone(), values)).collect()
    }

    /// Takes in what another process has counted.
    pub fn add_overflows(&self, counts: &BTreeMap<String, u64>) {
        if counts.is_empty() {
            return;
        }
        for item in &self.items {
            item.overflows
                .fetch_max(*counts.get(&item.entry.name).unwrap_or(&0), Ordering::Relaxed);
        }
    }

    fn overflowing(&self) -> impl Iterator<Item = (&Item, u64)> {
        let counted = self.items.iter().map(|item| (item, item.overflows.load(Ordering::Relaxed)));
        counted.filter(|(_, values)| *values > 0)
    }

    /// The error of what this process has quantized, for each kind of tensor and type.
    fn losses(&self) -> Vec<Note> {
        let mut by_kind = IndexMap::<_, (usize, Loss)>::new();
        for Item { entry: Entry { name, tensor, .. }, loss, scheme, .. } in &self.items {
            let loss = *lock(loss);
            if loss.squared_values > 0.0 {
                let kind = Place::of(name).map_or_else(|| name.clone(), |place| place.kind);
                let (tensors, sum) =
                    by_kind.entry((kind, scheme.unwrap_or(tensor.dtype().name()))).or_default();
                *tensors += 1;
                *sum += loss;
            }
        }
        let note = |((kind, dtype), (tensors, loss)): ((String, _), (usize, Loss))| {
            let percent = 100.0 * (loss.squared_error / loss.squared_values).sqrt();
            Note::new(format!("{kind}: {} as {dtype}, {percent:.2}% off", count(tensors, "tensor")))
        };
        by_kind.into_iter().map(note).collect()
    }

    /// The notes, with what only came to light in writing.
    pub fn into_notes(mut self) -> Vec<Note> {
        let overflowing: Vec<(&Item, u64)> = self.overflowing().collect();
        if let Some((first, _)) = overflowing.first() {
            let values =
                count(overflowing.iter().map(|(_, values)| *values as usize).sum(), "value");
            let places =
                overflowing.iter().map(|(item, values)| format!("{} ({values})", item.entry.name));
            let dtype = first.entry.tensor.dtype();
            let fate = if dtype.class() == Class::Float { "infinite" } else { "its largest" };
            let message =
                format!("{values} overflowed {dtype} and became {fate}, in {}", some_of(places, 5));
            self.notes.push(Note::warning(message));
        }
        self.notes.extend(self.losses());
        self.notes
    }
}
