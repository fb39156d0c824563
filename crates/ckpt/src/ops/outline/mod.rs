//! The structure of a checkpoint, with repetition folded away.

mod fold;
mod leaves;
mod ranges;
mod tidy;
mod trie;

use serde::Serialize;

use self::trie::Trie;
use super::get::{self, Found};
use crate::error::{Note, Result};
use crate::layout::{Checkpoint, Scope, View};
use crate::model::{Value, key};

/// One line of an outline, and those under it.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Outline {
    /// A part of a key. Braces stand for several: `blocks.{0..31}`, `{to_k,to_q}`.
    pub name: String,
    /// The class, if this is an object.
    pub class: Option<String>,
    /// Which of the folded things above have this, if not all do.
    pub only: Option<String>,
    /// What is here. There are several where folded things differ, the commonest first.
    pub values: Vec<OutlineValue>,
    /// How many tensors this line stands for, with all below it.
    pub tensor_count: u64,
    /// Their size.
    pub bytes: u64,
    /// How many of the things directly inside are not shown.
    pub omitted: usize,
    /// What is inside.
    pub children: Vec<Outline>,
    /// In a result of [`Self::of_leaves`], the positions of the leaves that are on this line.
    #[serde(skip)]
    pub leaves: Vec<usize>,
}

/// A value, or a tensor's dtype and shape, in one line.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OutlineValue {
    /// The description.
    pub text: String,
    /// Whether it describes a tensor.
    pub is_tensor: bool,
    /// Which of the folded things it holds for, unless it holds for all the rest.
    pub only: Option<String>,
    #[serde(skip)]
    is_empty: bool,
}

impl OutlineValue {
    /// Words that stand for several values.
    fn summary(text: String) -> Self {
        Self { text, is_tensor: false, only: None, is_empty: false }
    }
}

/// How much an outline shows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutlineOptions {
    /// Show numbered siblings that are alike as one. On by default.
    pub fold: bool,
    /// Show no more than this many levels.
    pub depth: Option<usize>,
}

impl Default for OutlineOptions {
    fn default() -> Self {
        Self { fold: true, depth: None }
    }
}

impl Value {
    /// The structure of this value.
    pub fn outline(&self, options: &OutlineOptions) -> Outline {
        fold::outline(&Trie::of(self), options)
    }
}

impl Checkpoint {
    /// The structure under `key`, or of everything if it is empty, with what should be said of it.
    ///
    /// The stored view has plain values as well as tensors, and a branch for each rank's file.
    pub fn outline(
        &self,
        key: &str,
        scope: impl Into<Scope>,
        options: &OutlineOptions,
    ) -> Result<(Outline, Vec<Note>)> {
        let scope = scope.into();
        if scope.view != View::Stored {
            let tensors = self.tensors(scope.clone())?;
            let tree = match get::subtree(&tensors.entries, key) {
                Some(tree) => Trie::of(&tree),
                None => Trie::of_found(&self.get(key, scope)?, options.fold),
            };
            return Ok((fold::outline(&tree, options), tensors.notes));
        }
        let found = self.stored_or_viewed(&key::join(scope.root.as_deref().unwrap_or(""), key))?;
        Ok((fold::outline(&Trie::of_found(&found, options.fold), options), Vec::new()))
    }

    fn stored_or_viewed(&self, key: &str) -> Result<Vec<Found>> {
        match self.stored_at(key) {
            stored if stored.is_empty() => self.get(key, View::Model),
            stored => Ok(stored),
        }
    }
}
